"""The executor that runs tasks on a local thread pool."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeAlias

from chunkpca._data.block import BLOCK_BYTES, Block, Partition, batch_by_size
from chunkpca._data.dataset import BlockReader, Dataset
from chunkpca._data.operators import apply_operators
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import UNKNOWN
from chunkpca._execution.resources import limit_thread_local_blas
from chunkpca._execution.tasks import (
    NOMINAL_CPU_COUNT,
    TASK_BYTES,
    ProgressCallback,
    Reduction,
    Result,
    State,
    TaskFunction,
    count_rows,
    get_batch_size,
    group_partitions,
    read_sequentially,
)

# Partitions for the worker to read, or blocks that were read sequentially.
_Task: TypeAlias = Sequence[Partition | Block]


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs one pass on threads. A dataset of unknown length is read by the calling thread."""

    worker_count: int
    report_progress: ProgressCallback

    def reduce(
        self,
        dataset: Dataset,
        reduction: Reduction[State],
        start: int,
        consume: Callable[[int, State], None],
    ) -> None:
        """Call `consume(count, state)` in order, for all but the first `start` units of work.

        A unit is a partition, or a block if the length is unknown. `state` covers `count` units.
        """
        schema, partitions = dataset.schema, dataset.partitions
        tasks: Iterable[_Task]
        if schema.n_rows == UNKNOWN:
            blocks = islice(read_sequentially(dataset), start, None)
            tasks = batch_by_size(blocks, 2 * BLOCK_BYTES, get_batch_size)
        else:
            get_size, divisor = dataset.get_partition_size, 2 * NOMINAL_CPU_COUNT
            # Each task allocates a tile and a d x d state, which small tasks do not amortize.
            min_rows = max(8 * schema.n_features, 4 * BLOCK_BYTES / schema.row_bytes)
            min_rows = min(min_rows, sum(map(get_size, partitions)) / divisor)
            max_rows = TASK_BYTES / schema.row_bytes
            tasks = group_partitions(partitions[start:], get_size, divisor, max_rows, min_rows)
        with closing(self._run_tasks(dataset, reduction.fold, tasks, strict=False)) as states:
            for task, state in states:
                start += len(task)
                consume(len(task), state)
                del task, state  # Release them while waiting for the next task.
                self.report_progress(None if schema.n_rows == UNKNOWN else start / len(partitions))

    def map(
        self, dataset: Dataset, function: TaskFunction[Result], max_rows: int
    ) -> Generator[Result, None, None]:
        """Yield the results of `function` in order, on tasks of at most about `max_rows` rows."""
        n_rows, partitions = dataset.schema.n_rows, dataset.partitions
        longest = max((partition.n_rows for partition in partitions), default=0)
        is_balanced = longest <= dataset.max_block_rows or len(partitions) >= 2 * self.worker_count
        items: Iterable[Partition | Block] = partitions
        if n_rows == UNKNOWN or longest > max_rows or not is_balanced:
            items = blocks = read_sequentially(dataset, max_rows)
            # The calling thread writes the results. Only files may be read from another thread.
            if self.worker_count > 1 and dataset.provenance.kind is StorageKind.FILES:
                items = _prefetch_blocks(blocks)
        tasks, completed_rows = ([item] for item in items), 0
        with closing(self._run_tasks(dataset, function, tasks, strict=True)) as results:
            for task, result in results:
                completed_rows += task[0].n_rows
                del task
                yield result
                del result
                self.report_progress(completed_rows / n_rows if n_rows > 0 else None)

    def count_rows(self, dataset: Dataset) -> list[int]:
        """Return the number of rows in each partition."""
        reader = BlockReader(dataset.read)
        return [count_rows(reader.read_blocks(partition)) for partition in dataset.partitions]

    def _run_tasks(
        self, dataset: Dataset, function: TaskFunction[Result], tasks: Iterable[_Task], strict: bool
    ) -> Generator[tuple[_Task, Result], None, None]:
        """Yield each task with its result, in order, with at most two per worker in flight."""
        reader, cancelled = dataset.reader, threading.Event()

        def read_task(task: _Task) -> Iterator[Block]:
            for item in task:
                if isinstance(item, Block):
                    blocks = apply_operators(reader.operators, [item])
                else:
                    blocks = reader.read_blocks(item, strict)
                for block in blocks:
                    if cancelled.is_set():
                        raise CancelledError
                    yield block
                    del block  # Release it before the next block is read.

        def run_task(task: _Task) -> tuple[_Task, Result]:
            with limit_thread_local_blas():
                return task, function(read_task(task))

        # A single task needs no pool. The peeked tasks are popped, so that they can be released.
        tasks = iter(tasks)
        peeked = deque(islice(tasks, 2))
        tasks = chain((peeked.popleft() for _ in range(len(peeked))), tasks)
        if self.worker_count == 1 or len(peeked) < 2:
            yield from map(run_task, tasks)
            return
        futures: deque[Future[tuple[_Task, Result]]] = deque()
        with ThreadPoolExecutor(self.worker_count, "chunkpca") as pool:
            try:
                for task in tasks:
                    futures.append(pool.submit(run_task, task))
                    if len(futures) >= 2 * self.worker_count:
                        yield futures.popleft().result()
                while futures:
                    yield futures.popleft().result()
            finally:
                cancelled.set()
                pool.shutdown(cancel_futures=True)


def _prefetch_blocks(blocks: Iterator[Block]) -> Iterator[Block]:
    with ThreadPoolExecutor(1, "chunkpca-reader") as pool:
        futures = deque(pool.submit(next, blocks, None) for _ in range(2))
        while block := futures.popleft().result():
            futures.append(pool.submit(next, blocks, None))
            yield block
