"""Limits of memory, CPUs and BLAS threads."""

import sys
import threading

import psutil
import pytest
from dask import utils

from chunkpca import PCA
from chunkpca._execution import resources

JOB = "slurm/job_7/step_0"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            f"0::/{JOB}",
            {
                "slurm/job_7/memory.max": "1000000",
                "slurm/job_7/cpu.max": "50000 100000",
                f"{JOB}/memory.max": "max",
                f"{JOB}/cpu.max": "max 100000",
            },
        ),
        (
            f"4:memory:/{JOB}\n2:cpu,cpuacct:/{JOB}",
            {
                "memory/slurm/memory.limit_in_bytes": "1000000",
                "cpu,cpuacct/slurm/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
                f"cpu,cpuacct/{JOB}/cpu.cfs_quota_us": "-1",
                f"cpu,cpuacct/{JOB}/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_ancestor_cgroup_limits_apply(tmp_path, monkeypatch, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    assert (resources.get_default_memory.__wrapped__(), resources.count_cpus()) == (500_000, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_address_space_limit_applies(monkeypatch):
    limit = psutil.Process().memory_info().vms + 2**28
    monkeypatch.setattr("resource.getrlimit", lambda kind: (limit, limit))
    assert resources.get_default_memory.__wrapped__() == pytest.approx(2**27, rel=0.2)


class FakeMkl(threading.local):
    internal_api = "mkl"
    count = 8

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_thread_local_blas_limit_is_applied_and_restored(B, monkeypatch, n_jobs):
    def generate_blocks():
        for _ in range(2):
            counts.append(library.count)
            yield B

    library, counts = FakeMkl(), []
    monkeypatch.setattr(resources, "_find_blas_libraries", lambda is_scipy_loaded: [library])
    PCA(2, n_jobs=n_jobs).fit(generate_blocks())
    assert (counts[-1], library.count) == (1, 8)


@pytest.mark.parametrize("text", ["100", "1e6", "2GB", "1.5 GiB", "5 kb", "3M", "7Mi", "10 B", 2e9])
def test_byte_sizes_match_dask(text):
    size = resources.parse_bytes(text)
    assert (size, resources.format_bytes(size)) == (
        utils.parse_bytes(text),
        utils.format_bytes(size),
    )


BITS_SCRIPT = """
import hashlib, os, sys
os.environ.pop("OPENBLAS_NUM_THREADS", None)
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import dask.array, numpy as np
from chunkpca import PCA
X = np.random.default_rng(0).standard_normal((6000, 511)) / np.arange(1, 512)
lazy = dask.array.from_array(X[:, :20], (50, 20))
for count, solver, data in [
    (3, "auto", lazy), (None, "auto", X), (40, "krylov", X), (None, "gram", X[:1500].T)
]:
    print(hashlib.sha256(PCA(count, solver=solver).fit(data).components_.tobytes()).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux" or resources.CPU_COUNT < 2, reason="requires two CPUs")
def test_small_fits_are_bitwise_independent_of_cpu_affinity(python):
    assert python("-c", BITS_SCRIPT, 1).split() == python("-c", BITS_SCRIPT, 2).split()


def test_sparse_fit_with_numba_jit_disabled(python, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    script = """
import numpy as np, scipy.sparse
from chunkpca import PCA
X = scipy.sparse.random_array((20_000, 400), density=0.02, format="csr", rng=0)
expected = np.linalg.eigvalsh(np.cov(X.toarray().T))[:-4:-1]
for solver in ("covariance", "krylov"):
    print(np.allclose(PCA(3, solver=solver).fit(X).explained_variance_, expected, 1e-9, 0))
"""
    assert python("-c", script).split() == ["True", "True"]


@pytest.mark.filterwarnings("error")
def test_notebook_without_ipywidgets_shows_progress(B, monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    PCA(2, progress=True).fit(B)
    assert "100%" in capsys.readouterr().err
