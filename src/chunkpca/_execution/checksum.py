"""Checksums of the input, which detect that its values differ between two passes of a fit.

A checksum is a sum of one term per row, so it does not depend on the shapes of the blocks. Each
row is hashed as the dot product of its bit patterns with odd keys, in wrapping integer arithmetic.

The hash is taken before the preprocessing steps, where a reduction does not see the blocks. So it
is an operator, which reports to the running task through a context variable.
"""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Literal, TypeAlias

import numpy as np

from chunkpca._data.block import Block, get_region_shape
from chunkpca._data.dataset import Dataset
from chunkpca._data.operators import Operator
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import UNKNOWN, Schema
from chunkpca._execution.tasks import Reduction, State, TaskFunction
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType, Region, Values, split_range
from chunkpca._math.kernels import get_kernels

_MAX_ROW_STRIDE = 61  # A prime, so that it does not alias with the shape of an image.
_SAMPLE_BYTES = 2**20
_TILE_BYTES = 2**18
_MAX_NARROW_WIDTH = 8  # Narrow rows are hashed faster column by column.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_task_checksums: ContextVar[list["Checksum"]] = ContextVar("task_checksums")


@dataclass(frozen=True)
class Checksum:
    """The sum of the hashes of some blocks, and the number of entries in them."""

    value: int = 0
    entry_count: int = 0

    def __add__(self, other: "Checksum") -> "Checksum":
        return Checksum((self.value + other.value) % 2**64, self.entry_count + other.entry_count)


_WithChecksum: TypeAlias = tuple[State, Checksum]


def run_with_checksum(
    function: TaskFunction[State], blocks: Iterator[Block]
) -> _WithChecksum[State]:
    """Return `function(blocks)`, and the checksum that `HashBlock` reports during the call."""
    checksums: list[Checksum] = []
    token = _task_checksums.set(checksums)
    try:
        return function(blocks), sum(checksums, Checksum())
    finally:
        _task_checksums.reset(token)


@dataclass(frozen=True)
class ChecksumReduction(Generic[State]):
    """A reduction whose state is that of `inner` paired with the checksum of its input."""

    inner: Reduction[State]

    def fold(self, blocks: Iterator[Block]) -> _WithChecksum[State]:
        return run_with_checksum(self.inner.fold, blocks)

    @property
    def merge(self) -> Callable[[_WithChecksum[State], _WithChecksum[State]], _WithChecksum[State]]:
        return partial(_merge_pairs, self.inner.merge)


def _merge_pairs(
    merge: Callable[[State, State], State], left: _WithChecksum[State], right: _WithChecksum[State]
) -> _WithChecksum[State]:
    return merge(left[0], right[0]), left[1] + right[1]


@dataclass
class ChecksumHistory:
    """The checksums of the completed passes of one fit."""

    is_length_known: bool = True
    _expected: dict[int, Checksum] = field(default_factory=dict)

    def verify(self, actual: Checksum) -> None:
        """Raise if an earlier pass over the same entries had another checksum."""
        # A pass over a temporary copy reads no entries, and one over selected features reads fewer.
        key = actual.entry_count if self.is_length_known else min(actual.entry_count, 1)
        if self._expected.setdefault(key, actual) != actual:
            raise create_changed_input_error()


def create_changed_input_error() -> ValueError:
    """Return the error for an input whose values differ between two passes."""
    return ValueError(
        "The values of X have changed between two passes of the fit. A callable, query or "
        "dask graph must return the same rows each time, and nothing may write to X during "
        "the fit. Seed any random operation, or write X to a file and fit that."
    )


@dataclass(frozen=True)
class HashBlock(Operator):
    """Report the checksum of each block to the running task, and return the block unchanged."""

    dtype: DType
    sample_shape: tuple[int, ...] | None  # None if the rows may arrive in any order
    row_stride: int  # Every `row_stride`-th row is hashed.
    hashes_covariates: bool

    @classmethod
    def for_dataset(cls, dataset: Dataset) -> "HashBlock":
        """Choose the entries of `dataset` to hash."""
        schema = dataset.schema
        is_stream = schema.n_rows == UNKNOWN
        dtype = FLOAT32 if np.can_cast(schema.dtype, FLOAT32) else FLOAT64
        sample_shape = None if is_stream and schema.weights is None else schema.samples.shape
        return cls(dtype, sample_shape, _choose_row_stride(dataset), hashes_covariates=is_stream)

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def apply(self, block: Block) -> Block:
        checksums = _task_checksums.get(None)
        if checksums is not None and block.n_rows:
            checksums.append(Checksum(self._hash_block(block), math.prod(block.values.shape)))
        return block

    def _hash_block(self, block: Block) -> int:
        values, row_keys = block.values, None
        if self.sample_shape is not None and block.region is not None:
            values, row_indices = self._sample_rows(values, block.region, self.sample_shape)
            row_keys = _mix_bits(row_indices.astype(np.uint64) + 1) >> 16 | 1
        hashes = _hash_rows(values, block.columns.start if block.columns else 0, self.dtype)
        if self.hashes_covariates:
            for column in (*block.covariates.values(), block.weights):
                if column is not None:
                    hashes = _mix_bits(hashes) + _hash_covariate(column).astype(hashes.dtype)
        # A plain sum of the hashes would miss values that move between rows.
        terms = _mix_bits(hashes) if row_keys is None else hashes * row_keys
        # A float32 row's hash wraps at 32 bits, so the sum must wrap at the same width.
        return int(terms.sum(dtype=terms.dtype)) << (64 - 8 * self.dtype.itemsize) & (2**64 - 1)

    def _sample_rows(
        self, values: Values, region: Region, sample_shape: tuple[int, ...]
    ) -> tuple[Values, Array]:
        """Return the rows at multiples of the stride on the last axis, and their flat indices."""
        *outer, last = region
        stride, offset = self.row_stride, -last.start % self.row_stride
        row_indices = np.arange(last.start + offset, last.stop, stride)
        for axis in reversed(range(len(outer))):
            indices = np.arange(outer[axis].start, outer[axis].stop)
            row_indices = np.add.outer(indices * math.prod(sample_shape[axis + 1 :]), row_indices)
        if stride > 1 and outer:
            rows = np.arange(values.shape[0]).reshape(get_region_shape(region))
            values = values[rows[..., offset::stride].ravel()]
        elif stride > 1:
            values = values[offset::stride]
        return values, row_indices.ravel()


def _choose_row_stride(dataset: Dataset) -> int:
    """Subsample large local data, whose passes are so fast that hashing would dominate them."""
    provenance, schema = dataset.provenance, dataset.schema
    if schema.n_rows <= 0 or provenance.is_remote:
        return 1
    stride = min(math.ceil(schema.n_rows * schema.row_bytes / _SAMPLE_BYTES), _MAX_ROW_STRIDE)
    if provenance.kind not in (StorageKind.MEMORY, StorageKind.FILES):
        # Chunks can change independently, so each must contain a hashed row.
        stride = min(stride, dataset.chunk_grid.row_steps[-1] if dataset.chunk_grid else 1)
    return max(stride, 1)


def _hash_rows(values: Values, first_feature: int, dtype: DType) -> Array:
    """Return a hash of each row as `dtype`. It is additive over disjoint features."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    keys = 2 * np.arange(first_feature, first_feature + values.shape[1], dtype=unsigned) + 1
    kernels = get_kernels(values)
    if kernels.is_sparse:
        return np.asarray(kernels.with_entries(_get_bits(kernels.entries, dtype)) @ keys)
    hashes = np.empty(len(values), unsigned)
    for rows in split_range(len(values), _TILE_BYTES // (keys.nbytes + 1) + 1):
        np.einsum("ij,j->i", _get_bits(values[rows], dtype), keys, out=hashes[rows])
    return hashes


def _get_bits(values: Array, dtype: DType) -> Array:
    # Swapping the bytes moves the sign from the top bit, where two changes would cancel.
    order: Literal["F", "K"] = "F" if values.shape[-1] <= _MAX_NARROW_WIDTH else "K"
    with np.errstate(over="ignore"):
        return values.astype(dtype.newbyteorder(), order).view(f"u{dtype.itemsize}")


def _hash_covariate(column: Array) -> Array:
    if column.dtype.kind in "biufmM":
        return _hash_rows(column.astype(FLOAT64)[:, None].view(np.uint16), 0, FLOAT32)
    return _hash_rows(np.array(column.tolist(), str)[:, None].view(np.uint32), 0, FLOAT32)


def _mix_bits(values: Array) -> Array:
    """Apply a nonlinear bijection to unsigned integers, without changing their width."""
    mixed: Array = values * _MULTIPLIER.astype(values.dtype)
    mixed ^= mixed >> 4 * values.itemsize
    mixed *= _MULTIPLIER.astype(values.dtype)
    return mixed
