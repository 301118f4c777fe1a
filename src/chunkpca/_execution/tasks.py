"""Reductions, tasks, and the utilities that both executors use.

The grouping of partitions into tasks depends on the data only, and never on the number of workers,
so that the order of summation is reproducible.
"""

import math
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Generic, NoReturn, Protocol, TypeAlias, TypeVar

from chunkpca._data.block import BLOCK_BYTES, Block, Partition, batch_by_size, concatenate_blocks
from chunkpca._data.dataset import BlockReader, Dataset
from chunkpca._data.schema import UNKNOWN, create_weight_count_error
from chunkpca._math.arrays import Array
from chunkpca._math.kernels import get_kernels

State = TypeVar("State")
Result = TypeVar("Result")
Task: TypeAlias = Sequence[Partition]
TaskFunction: TypeAlias = Callable[[Iterator[Block]], Result]
ProgressCallback: TypeAlias = Callable[[float | None], None]
"""Receives the completed fraction of a pass, or None if that is unknown."""

TASK_BYTES = 2**28
"""Maximum size of the data that a task reads, which bounds the work that a crash can lose."""

NOMINAL_CPU_COUNT = 8
"""Determines the task size. The actual count would make rounding depend on the CPU affinity."""

_MAX_SPILL_MEMORY = 2**20


class Reduction(Protocol[State]):
    """A picklable computation over all blocks.

    Its state consists of dataclasses, tuples, arrays and scalars, so that a checkpoint can store
    it, and is never mutated.
    """

    def fold(self, blocks: Iterator[Block]) -> State:
        """Reduce the blocks of one task to a state."""

    @property
    def merge(self) -> Callable[[State, State], State]:
        """Merges consecutive states. A bound method would send the fold's matrices with it."""


def group_partitions(
    partitions: Sequence[Partition],
    get_size: Callable[[Partition], float],
    divisor: int,
    max_rows: float,
    min_rows: float = 0,
) -> Iterator[Task]:
    """Group `partitions` by guided scheduling: a task gets `1 / divisor` of the remaining rows."""
    remaining_rows = sum(map(get_size, partitions))
    task: list[Partition] = []
    task_rows = 0.0
    for partition in partitions:
        task.append(partition)
        task_rows += get_size(partition)
        target_rows = min(max(remaining_rows / divisor, min_rows), max_rows)
        if partition.n_rows == UNKNOWN or task_rows >= target_rows:
            yield task
            remaining_rows -= task_rows
            task, task_rows = [], 0
    if task:
        yield task


def read_sequentially(dataset: Dataset, max_rows: int | None = None) -> Iterator[Block]:
    """Yield the blocks in order, before the operators, split into at most `max_rows` rows."""
    reader = BlockReader(dataset.read)
    blocks: Iterator[Block] = chain.from_iterable(map(reader.read_blocks, dataset.partitions))
    if dataset.schema.n_rows == UNKNOWN:
        blocks = _assign_positions(blocks, dataset.schema.weights)
    if max_rows is None:
        return blocks
    max_shape = dataset.compute_split_shape(max_rows)
    return chain.from_iterable(block.split(max_shape) for block in blocks)


def _assign_positions(blocks: Iterator[Block], weights: Array | None) -> Iterator[Block]:
    """Set the region of each block of a dataset of unknown length, and its slice of `weights`."""
    rows = slice(0, 0)
    for block in blocks:
        rows = slice(rows.stop, rows.stop + block.n_rows)
        if weights is not None and rows.stop > weights.size:
            raise create_weight_count_error(weights.shape, f"at least {rows.stop}")
        block_weights = block.weights if weights is None else weights[rows]
        yield replace(block, region=(rows,), weights=block_weights)
    if weights is not None and rows.stop != weights.size:
        raise create_weight_count_error(weights.shape, rows.stop)


def consume_blocks(blocks: Iterable[Block], consume: Callable[[Block], object]) -> None:
    """Call `consume` on `blocks`, concatenating small ones to amortize the overhead of BLAS."""
    for batch in batch_by_size(blocks, BLOCK_BYTES // 4, get_batch_size):
        if len(batch) == 1:
            consume(batch[0])
        else:
            consume(replace(concatenate_blocks(batch), members=tuple(batch)))
        batch.clear()  # Release the blocks before the next one is read.


def get_batch_size(block: Block) -> float:
    """Return the bytes that `block` adds to a batch: infinity if it cannot be concatenated."""
    kernels = get_kernels(block.values)
    return kernels.nbytes if kernels.can_concatenate else math.inf


def count_rows(blocks: Iterator[Block]) -> int:
    """Return the total number of rows in `blocks`."""
    return sum(block.n_rows for block in blocks)


class SpillFile(Generic[Result]):
    """A thread-safe store of objects in an unnamed temporary file, which a crash cannot leak."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_SPILL_MEMORY)  # noqa: SIM115 (see `close`)
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)

    def write(self, value: Result) -> int:
        """Append `value`, and return its offset."""
        with self._lock:
            try:
                offset = self._file.seek(0, os.SEEK_END)
                # Protocol 5 writes and reads the buffer of a contiguous array without a copy.
                pickle.dump(value, self._file, protocol=5)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"Cannot write a temporary copy to {tempfile.gettempdir()}: {error}. "
                    "Set TMPDIR to a directory with more free space."
                ) from error
        return offset

    def read(self, offset: int) -> Result:
        """Return the value at `offset`."""
        with self._lock:
            self._file.seek(offset)
            value: Result = pickle.load(self._file)
        return value

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This lazy result requires a temporary file, which other processes cannot read. Start "
            "the dask client before creating the result, or write it with `out`."
        )
