"""The executor that runs tasks as a dask graph, on a local scheduler or on a cluster."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import local_callbacks
from dask.core import literal
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from chunkpca._data.block import BLOCK_BYTES, Block, Partition, get_region_shape, split_region
from chunkpca._data.dataset import BlockReader, Dataset, ReadFunction
from chunkpca._data.provenance import StorageKind
from chunkpca._execution.resources import CPU_COUNT, get_active_client, limit_thread_local_blas
from chunkpca._execution.tasks import (
    NOMINAL_CPU_COUNT,
    TASK_BYTES,
    ProgressCallback,
    Reduction,
    Result,
    SpillFile,
    State,
    Task,
    TaskFunction,
    count_rows,
    group_partitions,
)
from chunkpca._math.arrays import split_range

if TYPE_CHECKING:
    from distributed import Client

Key: TypeAlias = tuple[str | int, ...]

_SEGMENT_COUNT = 32
_MIN_DIVISOR, _MAX_DIVISOR = 8, 256  # of guided scheduling
_MAX_TASK_COUNT = 2048


def create_unique_name(label: str) -> str:
    """Return a random layer name. A deterministic token would be stale after a store's rewrite."""
    return f"{label}-{uuid.uuid4().hex}"


class TaskGraph:
    """A layer of tasks that call `function` on blocks, on top of the dataset's graph, if any.

    `strict` verifies the row counts. `prioritize` makes a cluster run earlier tasks first.
    """

    def __init__(
        self,
        dataset: Dataset,
        name: str,
        function: TaskFunction[object],
        strict: bool,
        prioritize: bool = False,
    ) -> None:
        self._name, self._upstream, self._strict = name, dataset.provenance.graph, strict
        # With an upstream graph, priorities would let its chunks accumulate before these tasks run.
        self._prioritize = prioritize and self._upstream is None
        # The function and the operators can hold large matrices. As a separate key, they are sent
        # to each worker once.
        self._setup_key = create_unique_name("setup")
        self._layer: dict[Key | str, object] = {
            self._setup_key: (literal((function, dataset.reader)),)
        }

    def add_task(self, index: tuple[int, ...], task: Task) -> Key:
        """Add a task that reads the partitions of `task`."""
        key: Key = (self._name, *index)
        input_keys = [partition.keys for partition in task]
        self._layer[key] = (partial(_run_task, task, self._strict), self._setup_key, input_keys)
        return key

    def add_merge_tree(self, merge: Callable[[State, State], State], keys: list[Key]) -> Key:
        """Add a binary tree of tasks that merge the results of `keys`, and return its root."""
        while len(keys) > 1:
            parents: list[Key] = []
            for left, right in zip(keys[::2], keys[1::2], strict=False):
                parents.append((f"merge-{self._name}", len(self._layer)))
                self._layer[parents[-1]] = (merge, left, right)
            keys = parents + keys[2 * len(parents) :]
        return keys[0]

    def add_sink(self, key: Key, previous: Key | None) -> Key:
        """Add a task that drops the result of `key`, so that requesting it retains no memory."""
        sink = (f"discard-{self._name}", *key)
        # With a single dependency, dask would fuse the two tasks.
        self._layer[sink] = (_discard_results, key, previous or self._setup_key)
        return sink

    def to_high_level_graph(self) -> HighLevelGraph:
        """Return the layer together with the upstream graph."""
        upstream = self._upstream
        if not isinstance(upstream, HighLevelGraph):
            layers = {} if upstream is None else {f"input-{self._name}": dict(upstream)}
            upstream = HighLevelGraph(layers, {name: set() for name in layers})
        annotations = {"priority": partial(_get_priority, self._name)} if self._prioritize else None
        output_layers = {name for name, dependents in upstream.dependents.items() if not dependents}
        return HighLevelGraph(
            {**upstream.layers, self._name: MaterializedLayer(self._layer, annotations)},
            {**upstream.dependencies, self._name: output_layers},
        )

    def to_delayed(self, keys: Sequence[Key]) -> list[Delayed]:
        """Return one `Delayed` per key, over a common optimized graph."""
        graph = self.to_high_level_graph()
        if isinstance(self._upstream, HighLevelGraph):
            from dask.array.optimization import optimize

            graph = HighLevelGraph({self._name: optimize(graph, list(keys))}, {self._name: set()})
        return [Delayed(key, graph, layer=self._name) for key in keys]


def _run_task(
    task: Task, strict: bool, setup: tuple[TaskFunction[object], BlockReader], inputs: list[object]
) -> object:
    function, reader = setup

    def read_blocks() -> Iterator[Block]:
        for partition, values in zip(task, inputs, strict=True):
            yield from reader.read_blocks(replace(partition, inputs=values), strict)

    with limit_thread_local_blas():
        return function(read_blocks())


def _get_priority(name: str, key: Key) -> int:
    return -int(key[1]) if key[0] == name else 1


def _discard_results(*results: object) -> None:
    pass


def create_graph_dataset(
    dataset: Dataset,
    read: ReadFunction,
    partitions: Sequence[Partition],
    graph: Mapping[object, object],
) -> Dataset:
    """Return a dataset that reads the transformed blocks of `dataset` from keys of `graph`."""
    provenance = replace(dataset.provenance, kind=StorageKind.GRAPH, graph=graph)
    return dataset.replace_source(read, partitions, provenance)


def split_partitions(dataset: Dataset, max_rows: int) -> Dataset:
    """Return the dataset with partitions of at most `max_rows` rows, if its blocks are longer.

    One task reads a long partition, and the short partitions slice its blocks.
    """
    has_regions = all(partition.region is not None for partition in dataset.partitions)
    if dataset.max_block_rows <= max_rows or not has_regions:
        return dataset
    graph = TaskGraph(replace(dataset, stages=()), create_unique_name("read"), list, strict=True)
    max_shape, partitions = dataset.compute_split_shape(max_rows), []
    for index, parent in enumerate(dataset.partitions):
        assert parent.region is not None
        key, rows = graph.add_task((index,), [parent]), slice(0, 0)
        for region in split_region(parent.region, max_shape) or [parent.region]:
            rows = slice(rows.stop, rows.stop + math.prod(get_region_shape(region)))
            row_offset = parent.row_offset + rows.start
            partitions.append(Partition(region, parent.name, row_offset, parent.columns, rows, key))
    result = create_graph_dataset(dataset, _slice_inputs, partitions, graph.to_high_level_graph())
    return replace(result, stages=dataset.stages)


def _slice_inputs(partition: Partition) -> Iterator[Block]:
    start, rows = 0, partition.locator
    for block in partition.inputs:
        if start < rows.stop and rows.start < start + block.n_rows:
            yield block.slice_rows(slice(max(rows.start - start, 0), rows.stop - start))
        start += block.n_rows


def is_scheduler_in_process() -> bool:
    """Return whether the current dask scheduler runs its tasks in this process."""
    scheduler = dask.config.get("scheduler", None)
    if isinstance(scheduler, Executor):
        return isinstance(scheduler, ThreadPoolExecutor)
    # Querying dask's default scheduler would import `distributed`, which is slow.
    if scheduler is None:
        return get_active_client() is None
    return get_scheduler() in (dask.threaded.get, dask.get)


@dataclass(frozen=True)
class DaskExecutor:
    """Runs one pass on the current dask scheduler, with the interface of `ThreadExecutor`."""

    worker_count: int
    report_progress: ProgressCallback

    def reduce(
        self,
        dataset: Dataset,
        reduction: Reduction[State],
        start: int,
        consume: Callable[[int, State], None],
    ) -> None:
        # Each segment of tasks is merged by the workers. A checkpoint can fall between segments.
        name = create_unique_name("fold")
        graph = TaskGraph(dataset, name, reduction.fold, strict=False, prioritize=True)
        tasks = _create_tasks(dataset, dataset.get_partition_size, math.inf)
        partition_counts: dict[Key, int] = {}
        for segment in split_range(len(tasks), math.ceil(len(tasks) / _SEGMENT_COUNT) or 1):
            partition_count = sum(map(len, tasks[segment]))
            if start > 0:
                start -= partition_count
                continue
            indices = range(segment.start, segment.stop)
            leaves = [graph.add_task((index,), tasks[index]) for index in indices]
            partition_counts[graph.add_merge_tree(reduction.merge, leaves)] = partition_count

        keys = list(partition_counts)
        pending_keys = deque(keys)
        finished_states: dict[Key, State] = {}

        def receive_state(key: Key, state: State) -> None:
            finished_states[key] = state
            while pending_keys and pending_keys[0] in finished_states:
                next_key = pending_keys.popleft()
                consume(partition_counts[next_key], finished_states.pop(next_key))

        if client := get_active_client():
            with closing(self._compute_on_cluster(client, graph, keys)) as states:
                for key, state in zip(keys, states, strict=True):
                    receive_state(key, state)
        else:
            self._compute_locally(graph, keys, receive_state, is_ordered=True)

    def map(
        self, dataset: Dataset, function: TaskFunction[Result], max_rows: int
    ) -> Generator[Result, None, None]:
        dataset = split_partitions(dataset, max_rows)
        tasks = _create_tasks(dataset, attrgetter("n_rows"), max_rows)
        return self._run_tasks(dataset, function, tasks)

    def count_rows(self, dataset: Dataset) -> list[int]:
        tasks = [[partition] for partition in dataset.partitions]
        return list(self._run_tasks(replace(dataset, stages=()), count_rows, tasks))

    def _run_tasks(
        self, dataset: Dataset, function: TaskFunction[Result], tasks: Sequence[Task]
    ) -> Generator[Result, None, None]:
        name = create_unique_name("map")
        graph = TaskGraph(dataset, name, function, strict=True, prioritize=True)
        keys = [graph.add_task((index,), task) for index, task in enumerate(tasks)]
        if client := get_active_client():
            yield from self._compute_on_cluster(client, graph, keys)
            return
        # A local scheduler returns only when all tasks have finished, so the results are spilled.
        offsets: dict[Key, int] = {}
        with closing(SpillFile[Result]()) as spill:

            def spill_result(key: Key, result: Result) -> None:
                offsets[key] = spill.write(result)

            self._compute_locally(graph, keys, spill_result, is_ordered=False)
            yield from (spill.read(offsets[key]) for key in keys)

    def _compute_locally(
        self,
        graph: TaskGraph,
        keys: Sequence[Key],
        receive: Callable[[Key, Any], None],
        is_ordered: bool,
    ) -> None:
        """Compute all `keys` in one call, so that their common dependencies run once.

        Each result goes to `receive` as soon as it is ready, and is then released. `is_ordered`
        makes dask prefer the order of `keys`.
        """
        scheduler, requested_keys = dask.config.get("scheduler", None), set(keys)
        options: dict[str, Any] = {"scheduler": scheduler or "threads"}
        if not isinstance(scheduler, Executor):  # An Executor has a fixed number of workers.
            configured_count = dask.config.get("num_workers", 0) or CPU_COUNT
            options["num_workers"] = min(self.worker_count, configured_count)
        # A scheduler function from another package may not support callbacks.
        if callable(scheduler) and not getattr(scheduler, "__module__", "").startswith("dask."):
            results = dask.compute(*graph.to_delayed(keys), **options)
            for key, result in zip(keys, results, strict=True):
                receive(key, result)
            return

        def on_task_finished(key: Key, result: object, _: object, state: Any, __: object) -> None:
            if key in requested_keys:
                receive(key, result)
            counts = [len(state[status]) for status in ("finished", "ready", "waiting", "running")]
            self.report_progress(counts[0] / max(sum(counts), 1))

        sinks: list[Key] = []
        for key in keys:
            sinks.append(graph.add_sink(key, sinks[-1] if sinks and is_ordered else None))
        outputs = graph.to_delayed(sinks[-1:] if is_ordered else sinks)
        with local_callbacks() as user_callbacks:
            callbacks = [*user_callbacks, (None, None, None, on_task_finished, None)]
            dask.compute(*outputs, callbacks=callbacks, **options)

    def _compute_on_cluster(
        self, client: "Client", graph: TaskGraph, keys: Sequence[Key]
    ) -> Generator[Any, None, None]:
        """Yield the results of `keys` in order, and release each one afterwards."""
        from distributed import KilledWorker, get_worker, worker_client

        with ExitStack() as stack:
            # Inside a task, secede from the worker's thread pool, which these tasks may need.
            with suppress(ValueError):
                get_worker()
                stack.enter_context(worker_client())
            futures = deque(client.compute(graph.to_delayed(keys), optimize_graph=False))
            try:
                while futures:
                    yield futures[0].result()
                    futures.popleft()
                    self.report_progress(1 - len(futures) / len(keys))
            except KilledWorker as error:
                raise MemoryError(
                    "A task killed every worker that ran it, which usually means insufficient "
                    "memory. Give the workers more memory or fewer threads, or store the data in "
                    "smaller chunks. `plan` shows the memory per thread."
                ) from error
            finally:
                if futures and client.status == "running":
                    client.cancel(list(futures))


def _create_tasks(
    dataset: Dataset, get_size: Callable[[Partition], float], max_rows: float
) -> list[Task]:
    n_rows, row_bytes = dataset.schema.n_rows, dataset.schema.row_bytes
    if dataset.provenance.graph is not None:
        # All upstream chunks of a task are in memory at once.
        divisor, task_rows = 8 * NOMINAL_CPU_COUNT, BLOCK_BYTES / row_bytes
    else:
        task_rows = max(TASK_BYTES / row_bytes, n_rows / _MAX_TASK_COUNT)
        # A small dataset gets few tasks, since each has a scheduling overhead.
        divisor = min(max(int(n_rows / task_rows), _MIN_DIVISOR), _MAX_DIVISOR)
    return list(group_partitions(dataset.partitions, get_size, divisor, min(task_rows, max_rows)))
