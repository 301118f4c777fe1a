"""Reading a dataset in blocks of full rows or of full columns, whatever its chunk layout.

If the chunks allow it, regions are read in the target shape. Otherwise the data is copied once:
each source block is split into its intersections with the target blocks. These fragments are
stored in a temporary file, or on a cluster are shuffled between the workers.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    compute_block_shape,
    create_full_region,
    split_region,
    write_region,
)
from chunkpca._data.dataset import Dataset
from chunkpca._data.operators import Operator
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import Schema
from chunkpca._execution.engine import Engine
from chunkpca._execution.resources import is_on_cluster, uses_dask
from chunkpca._execution.tasks import SpillFile
from chunkpca._math.arrays import Array, Region, split_range
from chunkpca._math.kernels import concatenate_columns, get_kernels, to_dense

_Origin: TypeAlias = tuple[int, ...]  # the first index of a target block on each axis

_MAX_BLOCK_BYTES = 4 * BLOCK_BYTES


@dataclass(frozen=True)
class ReadCost:
    """The cost of reading a dataset in a target shape, estimated from its metadata."""

    copy_count: int  # Each copy takes a pass, and the uncompressed size in TMPDIR.
    block_bytes: int  # peak memory per worker, to read a block or to copy one
    block_rows: int


def estimate_row_cost(dataset: Dataset, max_bytes: int) -> ReadCost:
    """Return the cost of `rechunk_to_rows`. It exceeds `max_bytes` if the chunks are too large."""
    unchanged = ReadCost(0, dataset.block_bytes, dataset.max_block_rows)
    source = dataset.remove_full_row_stages()
    if dataset.block_bytes <= max_bytes or not source.supports_regions:
        return unchanged
    operator_overhead = dataset.block_bytes / source.block_bytes
    source_bytes, n_features = int(max_bytes / operator_overhead), source.schema.n_features
    # Leave memory for four workers.
    affordable_rows = source_bytes / 4 / max(_estimate_read_bytes(source, n_features), 1)
    target_rows = max(int(min(affordable_rows, _MAX_BLOCK_BYTES / source.schema.row_bytes)), 1)
    # Without a copy, a block has at least the rows of one chunk.
    shape = compute_block_shape(source.row_steps, source.schema.samples.shape, target_rows)
    copy_count, block_rows, size = 0, math.prod(shape), math.prod(shape) * n_features
    if _estimate_read_bytes(source, size) > source_bytes:
        copy_size = _estimate_copy_size(source, target_rows * n_features)
        if copy_size < size:
            copy_count, block_rows, size = 1, target_rows, copy_size
    block_bytes = int(_estimate_read_bytes(source, size) * operator_overhead)
    if block_bytes >= dataset.block_bytes:
        return unchanged
    return ReadCost(copy_count, block_bytes, block_rows)


@contextmanager
def rechunk_to_rows(
    dataset: Dataset, max_bytes: int, engine: Engine, lazy: bool = False
) -> Iterator[Dataset]:
    """Yield `dataset` with blocks of full rows, which take at most `max_bytes` if possible.

    If `lazy`, a copy is deferred to a task in the graph of the result.
    """
    cost = estimate_row_cost(dataset, max_bytes)
    if cost.block_bytes == dataset.block_bytes:
        yield dataset
        return
    source = dataset.remove_full_row_stages()
    removed_stages = dataset.stages[len(source.stages) :]
    source, column_ranges = _partition_by_chunks(source, cost.block_rows * source.schema.n_features)
    with ExitStack() as stack:
        if cost.copy_count:
            layout = _RowLayout(source, cost.block_rows)
            rows = stack.enter_context(_copy_dataset(source, column_ranges, layout, engine, lazy))
        else:
            rows = source.apply(_MarkFullRows())
        stages = rows.stages + removed_stages
        yield replace(rows, schema=dataset.schema, block_bytes=cost.block_bytes, stages=stages)


def estimate_column_cost(dataset: Dataset, width: int, max_bytes: float = math.inf) -> ReadCost:
    """Return the cost of `rechunk_to_columns`."""
    schema, n_rows = dataset.schema, dataset.schema.n_rows
    size = n_rows * min(width, schema.n_features)
    if _can_read_columns(dataset, width, max_bytes):
        read_size = n_rows * _get_max_width(_group_columns(dataset, width))
        return ReadCost(0, _estimate_read_bytes(dataset, read_size), n_rows)
    if dataset.supports_regions:
        read_size = _estimate_copy_size(dataset, size)
        return ReadCost(1, _estimate_read_bytes(dataset, read_size), n_rows)
    row_cost = estimate_row_cost(dataset, _get_row_block_limit(dataset, width))
    block_bytes = max(row_cost.block_bytes, 2 * size * schema.dtype.itemsize)
    return ReadCost(row_cost.copy_count + 1, block_bytes, n_rows)


@contextmanager
def rechunk_to_columns(
    dataset: Dataset, width: int, engine: Engine, max_bytes: float = math.inf
) -> Iterator[Dataset]:
    """Yield `dataset` with blocks of all rows and at most `2 * width` consecutive columns.

    Wider chunks are split after each read, or copied if reading one takes more than `max_bytes`.
    """
    schema = dataset.schema
    if _can_read_columns(dataset, width, max_bytes):
        all_rows = create_full_region(schema.samples.shape)
        columns = _partition_by_regions(dataset, [all_rows], _group_columns(dataset, width))
        yield columns.apply(SplitColumns(width, 2 * width))
        return
    with ExitStack() as stack:
        if dataset.supports_regions:
            source, column_ranges = _partition_by_chunks(dataset, schema.n_rows * width)
        else:
            limit = _get_row_block_limit(dataset, width)
            source = stack.enter_context(rechunk_to_rows(dataset, limit, engine))
            column_ranges = [slice(0, schema.n_features)]
        layout = _ColumnLayout(source, width)
        yield stack.enter_context(_copy_dataset(source, column_ranges, layout, engine))


def _can_read_columns(dataset: Dataset, width: int, max_bytes: float) -> bool:
    """Return whether the chunks are narrow, or span all rows and fit in `max_bytes`."""
    if not dataset.supports_regions:
        return False
    n_rows, chunk_width = dataset.schema.n_rows, int(np.diff(dataset.column_edges).max())
    spans_all_rows = math.prod(dataset.row_steps) >= n_rows
    fits_in_memory = _estimate_read_bytes(dataset, n_rows * chunk_width) <= max_bytes
    return chunk_width <= 2 * width or (spans_all_rows and fits_in_memory)


def _estimate_read_bytes(dataset: Dataset, size: int) -> int:
    """Return the memory to read `size` entries, including encoded bytes and operators' copies."""
    row_bytes = dataset.schema.row_bytes
    overhead = max(dataset.block_bytes / (dataset.max_block_rows * row_bytes), 2)
    return int(overhead * size * row_bytes / dataset.schema.n_features)


def _estimate_copy_size(dataset: Dataset, size: int) -> int:
    """Return the entries in the largest source or target block of a copy into blocks of `size`."""
    row_shape, column_ranges = _choose_source_shape(dataset, size)
    return max(size, math.prod(row_shape) * _get_max_width(column_ranges))


def _get_row_block_limit(dataset: Dataset, width: int) -> int:
    """Allow a block of rows 16 times the bytes of a float32 block of `width` full columns."""
    return max(16 * dataset.schema.n_rows * width * 4, BLOCK_BYTES)


def _group_columns(dataset: Dataset, width: int) -> list[slice]:
    """Split the columns at chunk edges into ranges of about `width`, and at least one chunk."""
    edges = dataset.column_edges
    targets = np.append(np.arange(0, edges[-1], max(width, np.diff(edges).min(), 1)), edges[-1])
    bounds = np.unique(edges[np.searchsorted(edges, targets, side="right") - 1])
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]


def _get_max_width(column_ranges: Sequence[slice]) -> int:
    return int(max(span.stop - span.start for span in column_ranges))


def _choose_source_shape(dataset: Dataset, size: int) -> tuple[tuple[int, ...], list[slice]]:
    """Return the row shape and column ranges of chunk-aligned blocks of about `size` entries."""
    schema = dataset.schema
    shape = compute_block_shape(dataset.row_steps, schema.samples.shape, size // schema.n_features)
    return shape, _group_columns(dataset, size // math.prod(shape))


def _partition_by_chunks(dataset: Dataset, size: int) -> tuple[Dataset, list[slice]]:
    """Return `dataset` in chunk-aligned partitions of about `size`, and their column ranges."""
    row_shape, column_ranges = _choose_source_shape(dataset, size)
    row_regions = split_region(create_full_region(dataset.schema.samples.shape), row_shape)
    return _partition_by_regions(dataset, row_regions, column_ranges), column_ranges


def _partition_by_regions(
    dataset: Dataset, row_regions: Sequence[Region], column_ranges: Sequence[slice]
) -> Dataset:
    partitions = [
        dataset.create_partition(rows, columns) for rows in row_regions for columns in column_ranges
    ]
    return replace(dataset, partitions=partitions, block_rows=None, chunk_grid=None)


class _MarkFullRows(Operator):
    """Mark blocks whose column range covers all columns as full rows."""

    def apply(self, block: Block) -> Block:
        return replace(block, columns=None)


@dataclass(frozen=True)
class SplitColumns(Operator):
    """Split blocks that are wider than `max_width` at each multiple of `width`."""

    width: int
    max_width: int = 0

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def map_blocks(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            is_narrow = block.values.shape[1] <= self.max_width
            yield from [block] if is_narrow else _split_columns(block, self.width)
            del block  # Release it before the next block is read.


def _split_columns(block: Block, width: int) -> Iterator[Block]:
    """Split `block` at each column whose index in the dataset is a multiple of `width`."""
    start = block.columns.start if block.columns else 0
    stop = start + block.values.shape[1]
    bounds = [max(edge, start) for edge in range(start - start % width, stop, width)] + [stop]
    spans = [slice(low - start, high - start) for low, high in pairwise(bounds)]
    for span, values in zip(spans, get_kernels(block.values).split_columns(spans), strict=True):
        yield replace(block, values=values, columns=slice(start + span.start, start + span.stop))


def _get_origin(region: Region | None, first_column: int = 0) -> _Origin:
    return (*(span.start for span in region or ()), first_column)


class _RowLayout:
    """Target blocks of full rows, which subdivide the distinct row regions of the source."""

    def __init__(self, source: Dataset, max_rows: int) -> None:
        self._shape = source.compute_split_shape(max_rows)
        regions = [partition.region or () for partition in source.partitions]
        self.partitions: list[Partition] = []
        for region in {_get_origin(region): region for region in regions}.values():
            self.partitions += map(Partition, split_region(region, self._shape))

    def split(self, block: Block) -> Iterator[tuple[_Origin, Block]]:
        return ((_get_origin(fragment.region), fragment) for fragment in block.split(self._shape))

    def assemble(self, fragments: Iterable[Block], target: Partition) -> Block:
        blocks = list(fragments)
        return replace(blocks[0], values=concatenate_columns([block.values for block in blocks]))


class _ColumnLayout:
    """Dense target blocks of all rows and `width` columns."""

    def __init__(self, source: Dataset, width: int) -> None:
        self._shape, self._width = source.schema.samples.shape, width
        self._all_rows = create_full_region(self._shape)
        spans = split_range(source.schema.n_features, width)
        self.partitions = [Partition(self._all_rows, columns=span) for span in spans]

    def split(self, block: Block) -> Iterator[tuple[_Origin, Block]]:
        if block.n_rows:
            for fragment in _split_columns(replace(block, passthrough=None), self._width):
                assert fragment.columns is not None
                first_column = fragment.columns.start // self._width * self._width
                yield _get_origin(self._all_rows, first_column), fragment

    def assemble(self, fragments: Iterable[Block], target: Partition) -> Block:
        assert target.columns is not None
        offset, row_shape = target.columns.start, self._shape
        shape = (*row_shape, target.columns.stop - offset)
        values = weights = None
        covariates: dict[str, Array] = {}
        for fragment in fragments:
            rows, span = fragment.region, fragment.columns
            assert rows is not None and span is not None
            region = (*rows, slice(span.start - offset, span.stop - offset))
            values = write_region(values, shape, region, to_dense(fragment.values))
            if fragment.weights is not None:
                weights = write_region(weights, row_shape, rows, fragment.weights)
            for name, column in fragment.covariates.items():
                covariates[name] = write_region(covariates.get(name), row_shape, rows, column)
        assert values is not None
        return Block(
            values.reshape(math.prod(row_shape), -1),
            covariates={name: column.ravel() for name, column in covariates.items()},
            weights=None if weights is None else weights.ravel(),
        )


@contextmanager
def _copy_dataset(
    source: Dataset,
    column_ranges: Sequence[slice],
    layout: _RowLayout | _ColumnLayout,
    engine: Engine,
    lazy: bool = False,
) -> Iterator[Dataset]:
    """Yield a copy in `layout` of `source`, whose partitions cycle through `column_ranges`."""
    if is_on_cluster(source):
        from chunkpca._execution.lazy import rechunk_on_cluster

        if shuffled := rechunk_on_cluster(source, column_ranges, layout.partitions):
            yield shuffled
            return
    if lazy:
        from chunkpca._execution.dask import create_graph_dataset, create_unique_name

        key = create_unique_name("copy")
        partitions = [replace(partition, keys=key) for partition in layout.partitions]
        graph: dict[object, object] = {key: (partial(_TemporaryCopy, source, layout, engine),)}
        yield create_graph_dataset(source, _read_deferred_copy, partitions, graph)
        return
    with closing(_TemporaryCopy(source, layout, engine)) as copy:
        provenance = replace(source.provenance, kind=StorageKind.HANDLE, graph=None)
        yield source.replace_source(copy.read, layout.partitions, provenance)


class _TemporaryCopy:
    """The fragments of all target blocks in a temporary file. Creating it takes a pass."""

    def __init__(self, source: Dataset, layout: _RowLayout | _ColumnLayout, engine: Engine) -> None:
        self._layout, self._spill = layout, SpillFile[Block]()
        self._offsets: dict[_Origin, array[int]] = defaultdict(partial(array, "q"))
        self.close = self._spill.close
        # The engine attaches `schema.weights` again when the copy is read.
        source = replace(source, schema=replace(source.schema, weights=None))
        results: Iterable[list[tuple[_Origin, int]]]
        if _is_in_process(source):
            results = engine.map(source, self._write_fragments, "Copying")
        else:
            results = map(self._write_fragments, engine.map(source, replace, "Copying"))
        for offsets in results:
            for origin, offset in offsets:
                self._offsets[origin].append(offset)

    def read(self, partition: Partition) -> Iterator[Block]:
        origin = _get_origin(partition.region, partition.columns.start if partition.columns else 0)
        yield self._layout.assemble(map(self._spill.read, self._offsets[origin]), partition)

    def _write_fragments(self, block: Block) -> list[tuple[_Origin, int]]:
        offsets = []
        for origin, fragment in self._layout.split(block):
            # Copy strided values here, in parallel, and not under the lock of the file.
            values = get_kernels(fragment.values).to_contiguous()
            offsets.append((origin, self._spill.write(replace(fragment, values=values))))
        return offsets


def _read_deferred_copy(partition: Partition) -> Iterator[Block]:
    yield from partition.inputs.read(partition)


def _is_in_process(dataset: Dataset) -> bool:
    if not uses_dask(dataset):
        return True
    from chunkpca._execution.dask import is_scheduler_in_process

    return is_scheduler_in_process()
