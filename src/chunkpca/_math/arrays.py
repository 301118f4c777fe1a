"""Array types, index ranges, and the conversion of input arrays to block values."""

import itertools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Values: TypeAlias = Any
"""A matrix of rows by features, in any representation that `get_kernels` supports."""
Region: TypeAlias = tuple[slice, ...]
"""One index range per axis."""

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

ROW_ALIGNMENT = 64
"""Tiles whose row count is a multiple of this are summed fastest."""


def split_range(length: int, step: int) -> list[slice]:
    """Split `range(length)` into slices of `step` elements. The last may be shorter."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def split_evenly(length: int, max_length: int) -> Iterator[slice]:
    """Split `range(length)` into slices of similar length, so that no short one is left over."""
    if not length:
        return
    step = math.ceil(length / math.ceil(length / max_length))
    if max_length % ROW_ALIGNMENT == 0:
        step += -step % ROW_ALIGNMENT
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def compute_cache_rows(n_features: int, dtype: DType) -> int:
    """Return the row count of a tile that fits in the CPU cache, for memory-bound work."""
    row_bytes = max(n_features, 1) * dtype.itemsize
    n_rows = min(max(2**21 // row_bytes, 256), max(2**24 // row_bytes, 1))
    return n_rows - n_rows % ROW_ALIGNMENT or n_rows


def find_chunk_overlaps(
    region: Region, chunk_shape: tuple[int, ...]
) -> list[tuple[tuple[int, ...], Region, Region]]:
    """List the chunks that intersect `region`.

    Each item is the chunk index, the intersection relative to the chunk, and the intersection
    relative to `region`.
    """
    axis_overlaps = []
    for span, step in zip(region, chunk_shape, strict=True):
        overlaps = []
        for index in range(span.start // step, -(-span.stop // step)):
            start, stop = max(span.start, index * step), min(span.stop, (index + 1) * step)
            in_chunk = slice(start - index * step, stop - index * step)
            overlaps.append((index, in_chunk, slice(start - span.start, stop - span.start)))
        axis_overlaps.append(overlaps)
    return [
        (tuple(x[0] for x in axes), tuple(x[1] for x in axes), tuple(x[2] for x in axes))
        for axes in itertools.product(*axis_overlaps)
    ]


def to_array_range(span: slice, chunk_index: int, chunk_length: int) -> slice:
    """Convert `span` from offsets in a chunk to indices in the array."""
    offset = chunk_index * chunk_length
    return slice(offset + span.start, offset + span.stop)


def is_column_major(values: Array) -> bool:
    """Return whether the elements of a column are closer in memory than those of a row."""
    return abs(values.strides[0]) < abs(values.strides[1])


def compress_rows(values: Array, mask: Array) -> Array:
    """Return `values[mask]`, faster than indexing and without a copy if all rows are selected."""
    if mask.all():
        return values
    if is_column_major(values):
        return values.T.compress(mask, axis=1).T
    return values.compress(mask, axis=0)


def fill_nan(values: Array, mask: Array) -> Array:
    """Copy `values` to the narrowest float dtype that holds them, with NaN where `mask` is set."""
    result = values.astype(np.result_type(values.dtype, np.float32))
    np.copyto(result, np.nan, where=mask)
    return result


def is_sparse(data: object) -> bool:
    """Return whether `data` is a SciPy sparse array or matrix, without importing SciPy."""
    if isinstance(data, np.ndarray) or "scipy.sparse" not in sys.modules:
        return False
    from scipy.sparse import issparse

    return bool(issparse(data))


def check_dtype(dtype: DType) -> None:
    """Raise ValueError unless `dtype` is a real number type."""
    if dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Pass the real and imaginary parts as separate features."
        )
    if get_block_dtype(dtype).kind not in "biuf":
        actual = "text" if dtype.kind in "SUT" else f"values of dtype {dtype}"
        raise ValueError(f"The input holds {actual}, but PCA needs real numbers. Convert it first.")


def get_block_dtype(stored_dtype: DType) -> DType:
    """Return `stored_dtype`, or float32 for an extension type such as bfloat16."""
    is_extension = stored_dtype.isbuiltin == 2 and np.can_cast(stored_dtype, FLOAT32)
    return FLOAT32 if is_extension else stored_dtype


def as_values(data: Values) -> Values:
    """Convert `data` to a NumPy array, or to a canonical CSR array, without modifying it."""
    if is_sparse(data):
        return _as_csr(data)
    if hasattr(data, "to_scipy_sparse"):  # Arrays of the package `sparse` reject `np.asarray`.
        is_matrix = data.ndim == 2 and data.fill_value == 0
        return as_values(data.to_scipy_sparse() if is_matrix else data.todense())
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.stack(data)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            "The items of the input differ in shape. Pass rows of equal length, or blocks of such "
            f"rows, without labels. NumPy reports: {error}"
        ) from None
    if values.dtype == object:
        try:
            values = values.astype(np.float64)
        except ValueError as error:
            # NumPy quotes the value, and a URL may contain credentials.
            reason = re.sub(r"://.*", "://...", str(error))
            raise ValueError(f"The input holds text, but PCA needs numbers: {reason}") from None
        except TypeError as error:
            raise TypeError(f"The input holds objects that are not numbers: {error}") from None
    check_dtype(values.dtype)
    values = values.astype(get_block_dtype(values.dtype), copy=False)
    if np.ma.is_masked(data):
        return fill_nan(values, np.ma.getmaskarray(data))
    return values


def _as_csr(data: Values) -> Values:
    from scipy.sparse import csr_array

    check_dtype(data.dtype)
    if not getattr(data, "has_canonical_format", True):
        # Summing duplicate entries could overflow a narrow integer dtype.
        data = data.copy()
        data.data = data.data.astype(np.result_type(data.dtype, np.float32), copy=False)
    elif isinstance(data, csr_array):
        return data
    values = csr_array(data)
    values.sum_duplicates()
    return values
