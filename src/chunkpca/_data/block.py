"""Blocks, which are rows in memory, and the partitions of a dataset that they are read from."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from chunkpca._data.schema import UNKNOWN, Axes
from chunkpca._math.arrays import Array, Region, Values, split_range
from chunkpca._math.kernels import concatenate_rows

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

Item = TypeVar("Item")

BLOCK_BYTES = 2**23
"""Target size of a block: small relative to memory, large relative to Python's call overhead."""


@dataclass(frozen=True, eq=False)
class Block:
    """A matrix of rows by features, with its per-row columns and its position in the dataset.

    A format sets the first four fields, and never reuses the memory of a block that it has yielded.
    """

    values: Values  # dense or CSR, with NaN for missing values
    passthrough: "pa.Table | None" = None  # columns that are copied to the output
    covariates: Mapping[str, Array] = field(default_factory=dict)
    weights: Array | None = None
    region: Region | None = None  # on the sample axes
    columns: slice | None = None  # None for full rows
    name: str = ""  # of the file, for error messages
    row_offset: int = 0  # index of the first row in that file
    samples: Axes | None = None  # in a stream, the sample axes of the item
    index: "pd.Index | None" = None  # in a joined stream, the row labels of the item
    members: tuple["Block", ...] = ()  # the blocks that were concatenated into this one
    absent_mask: Array | None = None  # per fitted feature: this block's input does not have it

    @property
    def n_rows(self) -> int:
        return int(self.values.shape[0])

    def slice_rows(self, rows: slice, region: Region | None = None) -> "Block":
        """Return the consecutive `rows`, whose position in the dataset is `region`."""
        samples = None
        if self.samples and self.samples.dims and len(self.samples.dims) == 1:
            samples = self.samples.take(np.arange(*rows.indices(self.n_rows)))
        return replace(
            self,
            values=self.values[rows],
            passthrough=None if self.passthrough is None else self.passthrough[rows],
            covariates={name: values[rows] for name, values in self.covariates.items()},
            weights=None if self.weights is None else self.weights[rows],
            region=region,
            row_offset=self.row_offset + rows.start,
            samples=samples,
            index=None if self.index is None else self.index[rows],
        )

    def split(self, max_shape: Sequence[int]) -> Iterator["Block"]:
        """Split into blocks of consecutive rows of at most `max_shape` on the sample axes."""
        region = self.region or (slice(0, self.n_rows),)
        # Rows are consecutive only if every axis before the last split axis has length 1.
        is_split = np.less(max_shape, get_region_shape(region))
        if not is_split.any():
            yield self
            return
        last_axis, start = int(np.flatnonzero(is_split)[-1]), 0
        for subregion in split_region(region, [1] * last_axis + [*max_shape[last_axis:]]):
            rows = slice(start, start + math.prod(get_region_shape(subregion)))
            yield self.slice_rows(rows, None if self.region is None else subregion)
            start = rows.stop

    def describe_row(self, row: int) -> str:
        """Return the position in the input of the block's `row`, for an error message."""
        for member in self.members:
            if row < member.n_rows:
                return member.describe_row(row)
            row -= member.n_rows
        if self.region is not None and len(self.region) > 1:
            offsets = np.unravel_index(row, get_region_shape(self.region))
            index = np.add([span.start for span in self.region], offsets)
            return f"the row at {tuple(index.tolist())}" + (f" ({self.name})" if self.name else "")
        file_position = f"row {self.row_offset + row} of {self.name}"
        if self.region is None:
            return file_position
        global_row = self.region[0].start + row
        if not self.name or global_row == self.row_offset + row:
            return file_position if self.name else f"row {global_row}"
        return f"row {global_row} ({file_position})"


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate the rows of `blocks` and their per-row columns. The result has no position."""
    masks = {None if block.absent_mask is None else block.absent_mask.tobytes() for block in blocks}
    if len(masks) > 1:
        raise ValueError(
            "One item of the iterator combines inputs that lack different features. "
            "Yield each input as a separate item."
        )
    passthrough, weights = blocks[0].passthrough, None
    if passthrough is not None and len(blocks) > 1:
        from pyarrow import concat_tables

        passthrough = concat_tables([block.passthrough for block in blocks])
    covariates = {
        name: np.concatenate([block.covariates[name] for block in blocks])
        for name in blocks[0].covariates
        if all(name in block.covariates for block in blocks)
    }
    if any(block.weights is not None for block in blocks):
        weights = np.concatenate(
            [np.ones(block.n_rows) if block.weights is None else block.weights for block in blocks]
        )
    values = concatenate_rows([block.values for block in blocks])
    return Block(values, passthrough, covariates, weights, absent_mask=blocks[0].absent_mask)


def batch_by_size(
    items: Iterable[Item], min_size: float, get_size: Callable[[Item], float]
) -> Iterator[list[Item]]:
    """Group consecutive `items` into batches of about `min_size`. Larger items stay single."""
    batch: list[Item] = []
    batch_size = 0.0
    for item in items:
        item_size = get_size(item)
        if batch and item_size >= min_size:
            yield batch
            batch, batch_size = [], 0
        batch.append(item)
        batch_size += item_size
        del item  # Release it before the next item is produced.
        if batch_size >= min_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


@dataclass(frozen=True, eq=False, slots=True)
class RowColumns:
    """Per-row columns that are in memory before a pass, in the shape of the sample axes."""

    covariates: Mapping[str, Array] = field(default_factory=dict)
    passthrough: "pa.Table | None" = None
    weights: Array | None = None

    def select(self, region: Region) -> "RowColumns":
        """Return the rows in `region`."""
        table, rows = self.passthrough, region[0]
        return RowColumns(
            {name: values[region] for name, values in self.covariates.items()},
            # Pickling a slice of an Arrow table would serialize the whole table.
            None if table is None else table.take(np.arange(rows.start, rows.stop)),
            None if self.weights is None else self.weights[region],
        )

    def merge(self, other: "RowColumns | None") -> "RowColumns":
        """Return these columns, and those of `other` that are not among them."""
        if other is None:
            return self
        return RowColumns(
            {**other.covariates, **self.covariates},
            other.passthrough if self.passthrough is None else self.passthrough,
            other.weights if self.weights is None else self.weights,
        )

    def assign(self, block: Block, rows: slice) -> Block:
        """Return `block` with the flattened `rows` of these columns."""
        covariates = {name: values.reshape(-1)[rows] for name, values in self.covariates.items()}
        return replace(
            block,
            covariates={**block.covariates, **covariates},
            passthrough=block.passthrough if self.passthrough is None else self.passthrough[rows],
            weights=block.weights if self.weights is None else self.weights.reshape(-1)[rows],
        )


@dataclass(frozen=True, eq=False, slots=True)
class Partition:
    """The unit of scheduling, retry and resume: plain data that says what to read."""

    region: Region | None  # on the sample axes, if known; one block if there are several axes
    name: str = ""  # of the file, for error messages
    row_offset: int = 0  # index of the first row in that file
    columns: slice | None = None  # None for full rows
    locator: Any = None  # specific to the dataset, such as the indices of Parquet row groups
    keys: object = None  # dask keys that the partition depends on, in nested lists
    inputs: Any = None  # the computed values of `keys`, set by the task
    row_columns: RowColumns | None = None

    @property
    def n_rows(self) -> int:
        return UNKNOWN if self.region is None else math.prod(get_region_shape(self.region))

    @property
    def rows(self) -> slice:
        """The range on the first sample axis, which must be known."""
        assert self.region is not None
        return self.region[0]

    def attach(self, columns: RowColumns) -> "Partition":
        """Return the partition with its rows of `columns`, which cover the whole dataset."""
        assert self.region is not None
        return replace(self, row_columns=columns.select(self.region).merge(self.row_columns))


def get_region_shape(region: Region) -> tuple[int, ...]:
    """Return the length of `region` on each axis."""
    return tuple(span.stop - span.start for span in region)


def create_full_region(shape: Sequence[int]) -> Region:
    """Return the region that covers an array of `shape`."""
    return tuple(slice(0, size) for size in shape)


def write_region(
    target: Array | None, shape: Sequence[int], region: Region, values: Array
) -> Array:
    """Write `values` to `region` of `target`, and return `target`.

    `target` is allocated with `shape` if it is None, and promoted if its dtype is too narrow.
    """
    if target is None:
        target = np.empty(shape, values.dtype)
    with np.errstate(invalid="ignore"):  # Uninitialized entries may hold any bits.
        target = target.astype(np.result_type(target.dtype, values.dtype), copy=False)
    target[region] = values.reshape(get_region_shape(region))
    return target


def split_region(region: Region, block_shape: Sequence[int]) -> list[Region]:
    """Split `region` into regions of at most `block_shape`, in C order."""
    axis_ranges = [
        [slice(axis.start + span.start, axis.start + span.stop) for span in split_range(size, step)]
        for axis, size, step in zip(region, get_region_shape(region), block_shape, strict=True)
    ]
    return list(product(*axis_ranges))


def compute_block_shape(
    chunk_shape: Sequence[int], shape: Sequence[int], target_size: int
) -> tuple[int, ...]:
    """Return a multiple of `chunk_shape` with about `target_size` elements, last axis first."""
    lengths = [max(min(pair), 1) for pair in zip(chunk_shape, shape, strict=True)]
    for axis in reversed(range(len(lengths))):
        factor = max(target_size // math.prod(lengths), 1)
        lengths[axis] = max(min(lengths[axis] * factor, shape[axis]), 1)
        if lengths[axis] < shape[axis]:
            break
    return tuple(lengths)
