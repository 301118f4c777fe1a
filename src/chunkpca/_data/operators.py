"""Operators: the transformations that a dataset applies to each block after reading it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.schema import Schema
from chunkpca._math.arrays import Array
from chunkpca._math.kernels import get_kernels
from chunkpca._math.missing import mask_nodata


class Operator:
    """A picklable transformation of blocks, held as data so that the planner can inspect it.

    An operator never modifies its input, and is valid for any range of a block's rows.
    """

    @property
    def requires_full_rows(self) -> bool:
        """Whether it cannot be applied to a block that holds only a range of the columns."""
        return False

    @property
    def selected_columns(self) -> Array | None:
        """The indices of the input columns that it outputs, or None if it selects none."""
        return None

    def infer_schema(self, schema: Schema) -> Schema:
        """Return the schema of the output for an input with `schema`."""
        return schema

    def estimate_memory(self, schema: Schema) -> float:
        """Return the memory that it allocates, as a multiple of the size of the input block."""
        return 1

    def apply(self, block: Block) -> Block:
        """Transform one block."""
        return block

    def map_blocks(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Transform `blocks` lazily. An operator that splits blocks overrides this."""
        return map(self.apply, blocks)


def apply_operators(operators: Iterable[Operator], blocks: Iterable[Block]) -> Iterator[Block]:
    """Apply `operators` in order to each of `blocks`, lazily."""
    result = iter(blocks)
    for operator in operators:
        result = operator.map_blocks(result)
    return result


@dataclass(frozen=True)
class SplitRows(Operator):
    """Split blocks of full rows into blocks of at most `max_shape` on the sample axes."""

    max_shape: tuple[int, ...]

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def map_blocks(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            yield from block.split(self.max_shape) if block.columns is None else [block]
            del block  # Release it before the next block is read.


@dataclass(frozen=True, eq=False)
class SelectColumns(Operator):
    """Select the columns at `index`, in that order."""

    index: Array

    @property
    def requires_full_rows(self) -> bool:
        # A range of input columns maps to a range of output columns only if the order is kept.
        return not (np.diff(self.index) > 0).all()

    @property
    def selected_columns(self) -> Array:
        return self.index

    def infer_schema(self, schema: Schema) -> Schema:
        return replace(schema, features=schema.features.take(self.index))

    def apply(self, block: Block) -> Block:
        if block.columns is None:
            return replace(block, values=get_kernels(block.values).select_columns(self.index))
        start, stop = np.searchsorted(self.index, [block.columns.start, block.columns.stop])
        local_index = self.index[start:stop] - block.columns.start
        values = get_kernels(block.values).select_columns(local_index)
        return replace(block, values=values, columns=slice(int(start), int(stop)))


@dataclass(frozen=True)
class MaskNodata(Operator):
    """Replace the value `nodata` by NaN."""

    nodata: float

    def estimate_memory(self, schema: Schema) -> float:
        # The copy is at least float32, which is four times the size of uint8.
        return max(4 // schema.dtype.itemsize, 1)

    def apply(self, block: Block) -> Block:
        return replace(block, values=mask_nodata(self.nodata, block.values))
