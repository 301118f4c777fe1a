"""`Dataset`: an opened input, with the list of operators to apply to its blocks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    RowColumns,
    compute_block_shape,
    get_region_shape,
)
from chunkpca._data.operators import Operator, SplitRows, apply_operators
from chunkpca._data.provenance import FileVersions, Provenance, StorageKind, check_versions
from chunkpca._data.schema import UNKNOWN, Schema
from chunkpca._math.arrays import Array, Region

ReadFunction: TypeAlias = Callable[[Partition], Iterable[Block]]
"""Reads a partition from storage. It holds paths and no open handles, so that it can be pickled."""


class ChunkGrid(Protocol):
    """The chunk layout of a dataset that can read any rows by any range of columns."""

    @property
    def row_steps(self) -> tuple[int, ...]:
        """The shape of a chunk on the sample axes."""

    @property
    def column_edges(self) -> Array:
        """The column indices of the chunk boundaries, from 0 to the number of columns."""

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        """Return a partition that is read as one block. `columns` starts and stops at an edge."""


class Stage(NamedTuple):
    """An operator with the sizes of its input, so that a rechunk can be inserted before it."""

    operator: Operator
    schema: Schema
    block_bytes: int
    block_rows: int | None


@dataclass(frozen=True, eq=False)
class BlockReader:
    """What a worker needs to read a dataset's partitions: its read function and its operators."""

    read: ReadFunction
    operators: tuple[Operator, ...] = ()

    def read_blocks(self, partition: Partition, strict: bool = True) -> Iterator[Block]:
        """Read `partition` and apply the operators. If `strict`, verify its row count."""
        return apply_operators(self.operators, self._read_positioned(partition, strict))

    def _read_positioned(self, partition: Partition, strict: bool) -> Iterator[Block]:
        start, region, row_columns = 0, partition.region, partition.row_columns
        strict = region is not None and (strict or row_columns is not None)
        for block in self.read(partition):
            stop = start + block.n_rows
            if strict and stop > partition.n_rows:
                raise _create_row_count_error(partition, f"at least {stop}")
            if region is not None and len(region) == 1:
                region = (slice(partition.rows.start + start, partition.rows.start + stop),)
            if row_columns is not None:
                block = row_columns.assign(block, slice(start, stop))
            yield replace(
                block,
                region=region,
                columns=partition.columns,
                name=partition.name,
                row_offset=partition.row_offset + start,
            )
            del block  # Release it before the next block is read.
            start = stop
        if strict and start != partition.n_rows:
            raise _create_row_count_error(partition, str(start))


def _create_row_count_error(partition: Partition, actual: str) -> ValueError:
    return ValueError(
        f"{partition.name or 'A block of the input'} has {actual} rows where it declared "
        f"{partition.n_rows}. Either it changed while being read, or a dask array's chunk sizes "
        "are wrong: call compute_chunk_sizes() on it."
    )


@dataclass(frozen=True, eq=False)
class Dataset:
    """An opened input: metadata, partitions, and the operators to apply to each block.

    Attributes
    ----------
    schema : Schema
        Describes the blocks after the operators.
    read : callable
        Reads one partition from storage.
    partitions : sequence of Partition
        Cover all rows, in order.
    provenance : Provenance
        Where the data is stored.
    block_bytes : int
        Upper bound of the memory needed to read and transform one block.
    block_rows : int, optional
        Upper bound of the rows in a block, if a partition can yield several blocks.
    chunk_grid : ChunkGrid, optional
        The layout in storage, before the operators, if arbitrary regions can be read.
    """

    schema: Schema
    read: ReadFunction
    partitions: Sequence[Partition]
    provenance: Provenance
    block_bytes: int
    block_rows: int | None = None
    chunk_grid: ChunkGrid | None = None
    row_columns: RowColumns | None = None
    stages: tuple[Stage, ...] = ()

    @cached_property
    def reader(self) -> BlockReader:
        return BlockReader(self.read, tuple(stage.operator for stage in self.stages))

    @cached_property
    def max_block_rows(self) -> int:
        lengths = (partition.n_rows for partition in self.partitions)
        rows = self.block_rows or max(lengths, default=1)
        return max(int(BLOCK_BYTES / self.schema.row_bytes), 1) if rows == UNKNOWN else rows

    def read_blocks(self, partitions: Iterable[Partition] | None = None) -> Iterator[Block]:
        """Read `partitions`, by default all, sequentially in this thread."""
        for partition in self.partitions if partitions is None else partitions:
            yield from self.reader.read_blocks(partition)

    def apply(self, operator: Operator) -> "Dataset":
        """Return the dataset with `operator` appended to its operators."""
        return replace(
            self,
            schema=operator.infer_schema(self.schema),
            block_bytes=int(self.block_bytes * (1 + operator.estimate_memory(self.schema))),
            stages=(*self.stages, Stage(operator, self.schema, self.block_bytes, self.block_rows)),
        )

    def attach(self, columns: RowColumns) -> "Dataset":
        """Return the dataset whose blocks have their rows of `columns`."""
        partitions = [partition.attach(columns) for partition in self.partitions]
        return replace(self, partitions=partitions, row_columns=columns.merge(self.row_columns))

    def replace_source(
        self, read: ReadFunction, partitions: Sequence[Partition], provenance: Provenance
    ) -> "Dataset":
        """Return a dataset that reads a copy of this dataset's transformed blocks."""
        return Dataset(self.schema, read, partitions, provenance, self.block_bytes)

    def split_rows(self, max_rows: int) -> "Dataset":
        """Return the dataset whose blocks have at most `max_rows` rows."""
        dataset = self.apply(SplitRows(self.compute_split_shape(max_rows)))
        return replace(dataset, block_rows=min(max_rows, self.max_block_rows))

    def compute_split_shape(self, max_rows: int) -> tuple[int, ...]:
        """Return a shape on the sample axes that splits every block into at most `max_rows`."""
        shape = self.schema.samples.shape
        if len(shape) == 1 or self.schema.n_rows == UNKNOWN:
            # Blocks without a region can be split along the first axis only.
            inner_size = max(math.prod(shape[1:]), 1)
            return (max(max_rows // inner_size, 1) * inner_size,)
        shapes = [get_region_shape(partition.region or ()) for partition in self.partitions]
        max_shape = [max(lengths) for lengths in zip(*shapes, strict=True)]
        return compute_block_shape([1] * len(max_shape), max_shape, max_rows)

    def get_partition_size(self, partition: Partition) -> float:
        """Return the size of `partition` in units of full rows."""
        if (columns := partition.columns) is None:
            return partition.n_rows
        start, stop = columns.start, columns.stop
        if self._selected_columns is not None:
            start, stop = np.searchsorted(self._selected_columns, [start, stop])
        return float(partition.n_rows * (stop - start) / self.schema.n_features)

    @property
    def supports_regions(self) -> bool:
        """Whether `row_steps`, `column_edges` and `create_partition` are available."""
        return self.chunk_grid is not None and self._column_stage_count == len(self.stages)

    @property
    def row_steps(self) -> tuple[int, ...]:
        """The shape of a chunk on the sample axes."""
        assert self.chunk_grid is not None
        return self.chunk_grid.row_steps

    @cached_property
    def column_edges(self) -> Array:
        """The chunk boundaries, as indices of the columns after the operators."""
        assert self.chunk_grid is not None
        edges, selected = self.chunk_grid.column_edges, self._selected_columns
        return edges if selected is None else np.unique(np.searchsorted(selected, edges))

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        """Return a partition that is read as one block, with `columns` extended to chunk edges."""
        assert self.chunk_grid is not None
        first, last = columns.start, columns.stop - 1
        if self._selected_columns is not None:
            first, last = self._selected_columns[[first, last]]
        edges = self.chunk_grid.column_edges
        start, stop = np.searchsorted(edges, [first, last], side="right")
        partition = self.chunk_grid.create_partition(
            rows, slice(int(edges[start - 1]), int(edges[stop]))
        )
        return partition if self.row_columns is None else partition.attach(self.row_columns)

    def remove_full_row_stages(self) -> "Dataset":
        """Return the dataset without the first operator that requires full rows and later ones."""
        if (count := self._column_stage_count) == len(self.stages):
            return self
        _, before, block_bytes, block_rows = self.stages[count]
        return replace(
            self,
            schema=replace(
                self.schema, features=before.features, dtype=before.dtype, density=before.density
            ),
            block_bytes=block_bytes,
            block_rows=block_rows,
            stages=self.stages[:count],
        )

    @cached_property
    def _column_stage_count(self) -> int:
        flags = [stage.operator.requires_full_rows for stage in self.stages]
        return [*flags, True].index(True)

    @cached_property
    def _selected_columns(self) -> Array | None:
        """The indices in storage of the columns that remain after the operators."""
        selected = None
        for stage in self.stages[: self._column_stage_count]:
            if (index := stage.operator.selected_columns) is not None:
                selected = index if selected is None else selected[index]
        return selected


def add_version_check(dataset: Dataset) -> Dataset:
    """Return `dataset` such that each block verifies that its files have not changed.

    This is for a lazy result, which is computed outside of any pass. Apply it to the dataset of
    one file or store, since each block checks all files of `dataset`.
    """
    if dataset.provenance.kind is not StorageKind.FILES:
        return dataset
    return dataset.apply(_CheckVersions(dict(dataset.provenance.versions)))


@dataclass(frozen=True, eq=False)
class _CheckVersions(Operator):
    versions: FileVersions

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def apply(self, block: Block) -> Block:
        check_versions(self.versions)
        return block
