"""`Engine`: runs passes on an executor, with progress bars, checkpoints and checksums."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from chunkpca._data.block import Block, RowColumns
from chunkpca._data.dataset import Dataset
from chunkpca._data.schema import UNKNOWN, create_weight_count_error
from chunkpca._execution.checkpoint import Checkpoint
from chunkpca._execution.checksum import (
    Checksum,
    ChecksumHistory,
    ChecksumReduction,
    HashBlock,
    run_with_checksum,
)
from chunkpca._execution.resources import ProgressOption, limit_blas_threads, uses_dask
from chunkpca._execution.tasks import ProgressCallback, Reduction, Result, State
from chunkpca._execution.threads import ThreadExecutor

if TYPE_CHECKING:
    from rich.progress import Progress

    from chunkpca._execution.dask import DaskExecutor

_ALL_PARTITIONS = slice(None)
_PROGRESS_DELAY = 0.5  # seconds before an automatic progress bar appears


@dataclass
class Engine:
    """Runs and counts the passes of one fit or transform.

    Each pass uses `DaskExecutor` for a dask collection or with an active cluster, and otherwise
    `ThreadExecutor`. Results are bitwise independent of `worker_count`.
    """

    worker_count: int
    progress: ProgressOption = False
    checkpoint: Checkpoint | None = None
    pass_count: int = 0
    _history: ChecksumHistory = field(default_factory=ChecksumHistory)
    _pass_checksum: Checksum = field(default_factory=Checksum)  # of the completed stages

    def add_checksum(self, dataset: Dataset) -> Dataset:
        """Return `dataset` such that a pass raises if its values differ from an earlier pass."""
        if not dataset.provenance.is_repeatable:
            return dataset
        self._history = ChecksumHistory(is_length_known=dataset.schema.n_rows != UNKNOWN)
        return dataset.apply(HashBlock.for_dataset(dataset))

    def reduce(
        self,
        dataset: Dataset,
        reduction: Reduction[State],
        label: str,
        partitions: slice = _ALL_PARTITIONS,
    ) -> State:
        """Reduce the blocks to one state. `label` is shown in the progress bar.

        A pass may run in stages over consecutive ranges of `partitions`. The last stage counts it.
        """
        dataset = self._attach_weights(dataset)
        start, stop, _ = partitions.indices(len(dataset.partitions))
        is_last_stage = stop == len(dataset.partitions)
        self.pass_count += is_last_stage
        dataset = replace(dataset, partitions=dataset.partitions[partitions])
        checked = ChecksumReduction(reduction)
        completed, total = self.checkpoint.start_pass() if self.checkpoint else (0, None)

        def merge_state(count: int, state: tuple[State, Checksum]) -> None:
            nonlocal completed, total
            completed += count
            total = state if total is None else checked.merge(total, state)
            if self.checkpoint:
                self.checkpoint.record(completed, total)

        with self._open_executor(dataset, label) as executor:
            executor.reduce(dataset, checked, completed, merge_state)
            result: State
            result, checksum = total or checked.fold(iter(()))
            self._pass_checksum = self._pass_checksum + checksum if start else checksum
            if is_last_stage:
                self._history.verify(self._pass_checksum)
            return result

    def map(
        self,
        dataset: Dataset,
        function: Callable[[Block], Result],
        label: str,
        max_rows: int | None = None,
    ) -> Generator[Result, None, None]:
        """Yield `function(block)` in order. Blocks are split into at most `max_rows` rows."""
        dataset = self._attach_weights(dataset)
        self.pass_count += 1
        run_task, total = partial(run_with_checksum, partial(_map_to_list, function)), Checksum()
        with self._open_executor(dataset, label) as executor:
            outputs = executor.map(dataset, run_task, max_rows or dataset.max_block_rows)
            with closing(outputs):
                for results, checksum in outputs:
                    total += checksum
                    yield from results
                    del results  # Release them while waiting for the next task.
            self._history.verify(total)

    def count_rows(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with a known length. That takes a pass if it was unknown."""
        schema = dataset.schema
        if schema.n_rows != UNKNOWN:
            return dataset
        self.pass_count += 1
        with self._open_executor(dataset, label=None) as executor:
            offsets = list(accumulate(executor.count_rows(dataset), initial=0))
        if schema.weights is not None and schema.weights.size != offsets[-1]:
            raise create_weight_count_error(schema.weights.shape, offsets[-1])
        partitions = [
            replace(partition, region=(slice(*bounds),))
            for partition, bounds in zip(dataset.partitions, pairwise(offsets), strict=True)
        ]
        schema = replace(schema, samples=replace(schema.samples, shape=(offsets[-1],)))
        block_rows = dataset.max_block_rows
        return replace(dataset, schema=schema, partitions=partitions, block_rows=block_rows)

    def _attach_weights(self, dataset: Dataset) -> Dataset:
        """Give each partition its rows of `schema.weights`, which requires their offsets."""
        weights = dataset.schema.weights
        # Threads read a dataset of unknown length sequentially, and assign the weights then.
        if weights is None or (dataset.schema.n_rows == UNKNOWN and not uses_dask(dataset)):
            return dataset
        dataset = self.count_rows(dataset)
        return dataset.attach(RowColumns(weights=weights.reshape(dataset.schema.samples.shape)))

    @contextmanager
    def _open_executor(
        self, dataset: Dataset, label: str | None
    ) -> Iterator["ThreadExecutor | DaskExecutor"]:
        """Yield the executor for one pass. It has a progress bar unless `label` is None."""
        with (
            dataset.provenance.check_unchanged(),
            limit_blas_threads(),
            _show_progress(label or "", label is not None and self.progress) as report_progress,
        ):
            if uses_dask(dataset):
                from chunkpca._execution.dask import DaskExecutor

                yield DaskExecutor(self.worker_count, report_progress)
            else:
                yield ThreadExecutor(self.worker_count, report_progress)


def _map_to_list(function: Callable[[Block], Result], blocks: Iterator[Block]) -> list[Result]:
    return list(map(function, blocks))


@contextmanager
def _show_progress(label: str, option: ProgressOption) -> Iterator[ProgressCallback]:
    """Yield the callback of a progress bar. With "auto", only slow interactive passes show it."""
    is_automatic = option == "auto"
    is_enabled = _is_interactive() if is_automatic else option
    start_time = time.monotonic() + (_PROGRESS_DELAY if is_automatic else 0)
    progress: Progress | None = None

    def report_progress(fraction: float | None) -> None:
        nonlocal progress
        if is_enabled and progress is None and time.monotonic() >= start_time:
            progress = _start_progress_bar(label, transient=is_automatic)
        if progress is not None and fraction is not None:
            progress.update(progress.task_ids[0], total=1, completed=fraction)

    try:
        yield report_progress
    finally:
        if progress is not None:
            progress.stop()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _start_progress_bar(label: str, transient: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # rich requires ipywidgets in a notebook, which can also render terminal output.
    if console.is_jupyter and find_spec("ipywidgets") is None:
        console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    progress = Progress(console=console, transient=transient, redirect_stdout=False)
    progress.add_task(label, total=None)
    progress.start()
    return progress
