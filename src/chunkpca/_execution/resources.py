"""The resources available to a call: memory, CPUs, BLAS threads and dask workers."""

import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

import psutil
from threadpoolctl import LibController, ThreadpoolController

from chunkpca._data.dataset import Dataset
from chunkpca._data.provenance import Provenance

if TYPE_CHECKING:
    from distributed import Client

ProgressOption: TypeAlias = bool | Literal["auto"]

MAX_SINGLE_THREADED_ORDER = 511
"""Eigenproblems up to this order gain little from BLAS threads, whose count affects rounding.

A thread count that ignores the CPU affinity would make larger ones reproducible too, but OpenBLAS
is about 60 times slower with more threads than CPUs.
"""

_IO_THREADS_PER_CPU = 4
_PROC_CGROUP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_UNIT_PREFIXES = "kMGTP"
_SIZE_PATTERN = re.compile(rf"(.*?)(?:([{_UNIT_PREFIXES}])(i)?)?B?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Resources:
    """The options of a call that depend on the machine and do not affect the model."""

    memory: int
    n_jobs: int
    progress: ProgressOption

    def get_max_threads(self, provenance: Provenance) -> int:
        """Return the size of the thread pool. By default it is larger for remote data."""
        is_io_bound = provenance.is_remote and self.n_jobs == CPU_COUNT
        return self.n_jobs * (_IO_THREADS_PER_CPU if is_io_bound else 1)

    def get_thread_counts(self, dataset: Dataset) -> range:
        """Return the possible thread counts, descending. A dask worker uses all its threads."""
        if not is_on_cluster(dataset):
            return range(self.get_max_threads(dataset.provenance), 0, -1)
        _, thread_count = get_worker_limits()
        return range(thread_count, thread_count + 1)

    def limit_to_cluster(self, dataset: Dataset) -> Self:
        """Lower an automatic `memory` to half of the smallest worker that will read `dataset`."""
        if self.memory != get_default_memory() or not is_on_cluster(dataset):
            return self
        worker_memory, _ = get_worker_limits()
        return replace(self, memory=int(min(self.memory, worker_memory / 2)))


def parse_bytes(size: str | float) -> int:
    """Parse a size such as "2GB", "1.5 GiB" or 1e9, like `dask.utils`, which is slow to import."""
    match = _SIZE_PATTERN.fullmatch("".join(str(size).split()))
    assert match is not None
    number, prefix, is_binary = match.groups()
    power = _UNIT_PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def format_bytes(size: float) -> str:
    """Format `size` with a binary unit, like `dask.utils`."""
    for power in range(len(_UNIT_PREFIXES), 0, -1):
        if size >= 0.9 * 1024**power:
            return f"{size / 1024**power:.2f} {_UNIT_PREFIXES[power - 1]}iB"
    return f"{size:.0f} B"


@cache
def get_default_memory() -> int:
    """Return half of the memory limit. Free memory is ignored, so that plans are reproducible."""
    limits = [psutil.virtual_memory().total, *_get_address_space_limits()]
    for directory in _list_cgroups("memory"):
        limits += _read_integers(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
    return max(int(min(limits)) // 2, 1)


def count_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quotas allow."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for directory in _list_cgroups("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its ancestors."""
    with suppress(OSError):
        for line in _PROC_CGROUP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # cgroup v2 has a single hierarchy, which names no controller.
            if not controllers or controller in controllers.split(","):
                leaf = PurePosixPath(path.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / group for group in (leaf, *leaf.parents))


def _read_integers(directory: Path, *names: str) -> list[int]:
    """Return the integers in the files `names`. Skip a file that is absent or contains "max"."""
    values = []
    for name in names:
        with suppress(OSError, ValueError):
            values += [int(word) for word in (directory / name).read_text().split()]
    return values


def _get_address_space_limits() -> Iterator[int]:
    """Yield the bytes that remain under `ulimit -v` and `ulimit -d`, which count libraries too."""
    if sys.platform == "linux":
        import resource

        for kind, usage in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                yield limit - getattr(psutil.Process().memory_info(), usage)


CPU_COUNT = count_cpus()


def get_active_client() -> "Client | None":
    """Return the `dask.distributed` client that dask would use now, if any."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import Client

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def get_worker_limits() -> tuple[float, int]:
    """Return the minimum memory limit, in bytes, and the maximum thread count of the workers."""
    client = get_active_client()
    assert client is not None
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    memory = min((worker["memory_limit"] or math.inf for worker in workers), default=math.inf)
    return memory, max((worker["nthreads"] for worker in workers), default=1)


def is_on_cluster(dataset: Dataset) -> bool:
    """Return whether passes over `dataset` run on a `dask.distributed` cluster."""
    return dataset.provenance.is_portable and get_active_client() is not None


def uses_dask(dataset: Dataset) -> bool:
    """Return whether passes over `dataset` run on any dask scheduler."""
    return dataset.provenance.graph is not None or is_on_cluster(dataset)


def limit_thread_local_blas() -> AbstractContextManager[None]:
    """Limit MKL and OpenMP builds of BLAS, whose setting is thread-local, to one thread."""
    return _limit_libraries(thread_local=True)


class _BlasLimiter:
    """Limits BLAS to one thread. The process-wide limit is reference counted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._stack = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._stack.enter_context(_limit_libraries(thread_local=False))
            self._reference_count += 1
        try:
            with limit_thread_local_blas():
                yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._stack.close()


limit_blas_threads = _BlasLimiter()


@contextmanager
def _limit_libraries(thread_local: bool) -> Iterator[None]:
    loaded = _find_blas_libraries("scipy.linalg" in sys.modules)
    libraries = [library for library in loaded if _is_thread_local(library) == thread_local]
    previous_counts = [library.get_num_threads() for library in libraries]
    try:
        for library in libraries:
            _set_thread_count(library, 1)
        yield
    finally:
        for library, count in zip(libraries, previous_counts, strict=True):
            _set_thread_count(library, count)


@cache
def _find_blas_libraries(is_scipy_loaded: bool) -> list[LibController]:
    """Return the loaded BLAS libraries. The argument is a cache key: SciPy loads another one."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _is_thread_local(library: LibController) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _set_thread_count(library: LibController, count: int) -> None:
    library.set_num_threads(count)
    # Otherwise threadpoolctl ignores a later call from another thread.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()
