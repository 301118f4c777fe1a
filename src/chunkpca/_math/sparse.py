"""Kernels for CSR arrays, with and without a low-rank offset.

Column indices are sorted and distinct within each row. Large products use the loops in `simd` if
numba is installed, and otherwise SciPy.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csc_array, csr_array, hstack, vstack

from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType, Values
from chunkpca._math.kernels import (
    Kernels,
    concatenate_columns,
    get_kernels,
    is_numba_available,
    to_dense,
)

# A product with fewer multiplications does not repay loading the compiled loops.
_MIN_JIT_MULTIPLICATIONS = 2**20
# A column is shifted if its mean accounts for more than this fraction of its sum of squares.
_MAX_MEAN_FRACTION = 0.9
# The cost of multiplying two entries, relative to two dense float64 entries in BLAS.
_SPARSE_DENSE_COST = 3
_SPARSE_SPARSE_COST = 11
# The number of entries from which the density of each column is estimated.
_DENSITY_SAMPLE_SIZE = 2**16


class CsrKernels(Kernels):
    """The kernels for SciPy CSR arrays."""

    is_sparse = can_concatenate = True

    def to_dense(self) -> Array:
        return np.asarray(self.values.toarray())

    @property
    def nbytes(self) -> int:
        values = self.values
        return int(values.data.nbytes + values.indices.nbytes + values.indptr.nbytes)

    def astype(self, dtype: DType) -> Values:
        return self.with_entries(self.entries.astype(dtype, copy=False))

    def slice_rows(self, rows: slice) -> Values:
        # SciPy's slicing would copy the entries one by one.
        values = self.values
        indptr = values.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        result = csr_array((len(indptr) - 1, values.shape[1]), dtype=values.dtype)
        result.data, result.indices = values.data[entries], values.indices[entries]
        result.indptr = indptr - indptr[0]
        return result

    def select_columns(self, indices: Array) -> Values:
        result = self.values[:, indices]
        result.sort_indices()
        return result

    def split_columns(self, ranges: Iterable[slice]) -> Iterator[Values]:
        by_column = self.values.tocsc()
        return (by_column[:, columns].tocsr() for columns in ranges)

    def insert_columns(self, mask: Array) -> Values:
        values = self.values
        indices = np.flatnonzero(~mask).astype(values.indices.dtype)[values.indices]
        dtype = np.result_type(values.dtype, np.float32)
        return csr_array((values.data, indices, values.indptr), (values.shape[0], mask.size), dtype)

    def replace_columns(self, mask: Array, left: Array, right: Array) -> Values:
        remaining = self.with_entries(np.where(mask[self.values.indices], 0, self.entries))
        return OffsetSparse(remaining, left, right * mask)

    def add_low_rank(self, left: Values, right: Array) -> Values:
        return OffsetSparse(self.values, left, right)

    @classmethod
    def concatenate_rows(cls, matrices: Sequence[Values]) -> Values:
        return vstack(matrices, format="csr")

    @classmethod
    def concatenate_columns(cls, matrices: Sequence[Values]) -> Values:
        # SciPy's sparse arrays do not support float16.
        dtype = np.result_type(np.float32, *(matrix.dtype for matrix in matrices))
        return hstack([csr_array(matrix.astype(dtype, copy=False)) for matrix in matrices], "csr")

    @property
    def entries(self) -> Array:
        entries: Array = self.values.data
        return entries

    def with_entries(self, entries: Array) -> Values:
        # SciPy's constructor would validate or copy the indices.
        result = copy(self.values)
        result.data = entries
        return result

    def broadcast_columns(self, vector: Array) -> Array:
        return np.asarray(super().broadcast_columns(vector).take(self.values.indices))

    def broadcast_rows(self, vector: Array) -> Array:
        return np.repeat(vector.astype(self.values.dtype, copy=False), np.diff(self.values.indptr))

    def reduce_rows(self, ufunc: np.ufunc, terms: Array) -> Array:
        indptr = self.values.indptr
        result, has_entries = np.zeros(len(indptr) - 1), np.diff(indptr) > 0
        result[has_entries] = ufunc.reduceat(terms, indptr[:-1][has_entries], dtype=FLOAT64)
        return result

    def multiply(self, matrix: Array, use_jit: bool = False) -> Array:
        return self._multiply(matrix, use_jit, transposed=False)

    def multiply_transposed(self, matrix: Values, use_jit: bool = False) -> Array:
        return self._multiply(matrix, use_jit, transposed=True)

    def _multiply(self, matrix: Values, use_jit: bool, transposed: bool) -> Array:
        values = self.values
        is_large = values.nnz * matrix.shape[1] >= _MIN_JIT_MULTIPLICATIONS
        if use_jit and is_large and is_numba_available():
            from chunkpca._math import simd

            return simd.multiply(values, matrix, transposed)
        return to_dense((_transpose(values) if transposed else values) @ matrix)

    def supports_native_products(self, is_finite: bool = False) -> bool:
        return is_finite or bool(np.isfinite(self.entries).all())

    def supports_native_moments(self, dtype: DType, diagonal_only: bool) -> bool:
        if not self.supports_native_products():
            return False
        if diagonal_only:
            return True
        values = self.values
        counts = np.bincount(values.indices[:_DENSITY_SAMPLE_SIZE], minlength=values.shape[1])
        densities = counts * (values.nnz / max(counts.sum() * values.shape[0], 1))
        costs = _estimate_row_costs(np.sort(densities)[::-1])
        return bool(costs.min() < 0.8 * costs[-1] * dtype.itemsize / 8) and is_numba_available()

    def compute_tile_rows(self) -> int:
        # A tile needs enough entries to outweigh the work that is done once per column.
        n_rows, n_columns = self.values.shape
        entry_count = max(2**19, 64 * n_columns)
        return max(1, int(entry_count * n_rows / max(self.values.nnz, 1)))

    def center(self, origin: Array, max_offset: Array, dtype: DType) -> tuple[Values, Array]:
        # A column whose mean is large relative to its spread has almost no zeros to fill in.
        shift = np.where(np.abs(origin) > max_offset, origin, 0).astype(dtype)
        return _subtract_row(self.values, shift).astype(dtype, copy=False), origin - shift

    def add_moments(self, weights: Array, out: Array) -> tuple[Array, Array, int]:
        values = self.astype(FLOAT64)
        shift, sums, squares = _sum_columns(values, weights)
        if out.ndim == 1:
            out += squares
            return shift, sums, values.shape[0]
        from chunkpca._math import simd

        values = _subtract_row(values, shift)
        counts = np.bincount(values.indices, minlength=shift.size)
        order = np.argsort(-counts, kind="stable")
        dense_count = _estimate_row_costs(counts[order] / values.shape[0]).argmin()
        simd.add_cross_products(values, weights, np.sort(order[:dense_count]), out)
        return shift, sums, int(counts.max())


def _transpose(values: csr_array) -> csc_array:
    """Return `values.T`. SciPy would copy arrays that are views of larger ones."""
    result = csc_array(values.shape[::-1], dtype=values.dtype)
    result.data, result.indices, result.indptr = values.data, values.indices, values.indptr
    return result


def _subtract_row(values: csr_array, row: Array) -> csr_array:
    """Subtract `row`, which is zero in most columns, from every row of `values`."""
    columns = np.flatnonzero(row)
    if not columns.size:
        return values
    n_rows = values.shape[0]
    indptr = np.arange(n_rows + 1) * columns.size
    arrays = (np.tile(row[columns], n_rows), np.tile(columns, n_rows), indptr)
    return values - csr_array(arrays, shape=values.shape)


def _sum_columns(values: csr_array, weights: Array) -> tuple[Array, Array, Array]:
    """Return a shift, and the weighted sums and sums of squares of the columns less that shift.

    Only a column with almost no zeros can have a mean large enough to cancel. Only such columns
    are shifted, so the matrix stays sparse.
    """
    total_weight = weights.sum()
    squared = CsrKernels(values).with_entries(np.square(values.data))
    sums, squares = _transpose(values) @ weights, _transpose(squared) @ weights
    shift = np.zeros(values.shape[1])
    is_shifted = sums * (sums / total_weight) > _MAX_MEAN_FRACTION * squares
    if is_shifted.any():
        # Averaging differences keeps a constant column exactly constant.
        columns = values[:, is_shifted].toarray()
        reference = columns[weights.argmax()]
        shift[is_shifted] = reference + np.dot(weights / total_weight, columns - reference)
        columns -= shift[is_shifted]
        sums[is_shifted] = np.dot(weights, columns)
        squares[is_shifted] = np.dot(weights, columns**2)
    return shift, sums, squares


def _estimate_row_costs(densities: Array) -> Array:
    """Return the cost of one row's cross-products if the first 0, 1, 2, ... columns use BLAS."""
    n_dense = np.arange(densities.size + 1)
    n_sparse = np.append(densities[::-1].cumsum()[::-1], 0)
    costs: Array = (n_dense**2 + _SPARSE_SPARSE_COST * n_sparse**2) / 2
    return np.asarray(costs + _SPARSE_DENSE_COST * n_dense * n_sparse)


@dataclass(frozen=True, eq=False)
class OffsetSparse:
    """The matrix `sparse + left @ right`, with the two terms stored separately.

    For z-scores, `left` is a column of ones. For regression residuals, it is the design matrix.
    """

    sparse: csr_array  # n x d
    left: Array | csr_array  # n x p
    right: Array  # p x d, float64

    @property
    def shape(self) -> tuple[int, int]:
        return self.sparse.shape[0], self.sparse.shape[1]

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.sparse.dtype == FLOAT32 else FLOAT64

    def __getitem__(self, rows: slice | Array) -> "OffsetSparse":
        return OffsetSparse(self.sparse[rows], self.left[rows], self.right)


class OffsetSparseKernels(Kernels):
    """The kernels for `OffsetSparse`. Elementwise arithmetic needs `to_dense` first."""

    is_sparse = has_offset = True

    def __init__(self, values: OffsetSparse) -> None:
        super().__init__(values)
        self._csr = CsrKernels(values.sparse)
        self._left, self._right = values.left, values.right

    def to_dense(self) -> Array:
        # The two terms may cancel, so add them before rounding.
        result = np.asarray(self._left @ self._right)
        result += self._csr.to_dense()
        return result.astype(self.values.dtype, copy=False)

    @property
    def nbytes(self) -> int:
        return self._csr.nbytes + get_kernels(self._left).nbytes + self._right.nbytes

    def astype(self, dtype: DType) -> Values:
        return replace(self.values, sparse=self._csr.astype(dtype))

    def slice_rows(self, rows: slice) -> Values:
        return OffsetSparse(self._csr.slice_rows(rows), self._left[rows], self._right)

    def select_columns(self, indices: Array) -> Values:
        return OffsetSparse(self._csr.select_columns(indices), self._left, self._right[:, indices])

    def split_columns(self, ranges: Iterable[slice]) -> Iterator[Values]:
        for columns in ranges:
            yield OffsetSparse(self._csr.values[:, columns], self._left, self._right[:, columns])

    def replace_columns(self, mask: Array, left: Array, right: Array) -> Values:
        replaced = OffsetSparseKernels(self._csr.replace_columns(mask, left, right))
        return replaced.add_low_rank(self._left, np.where(mask, 0, self._right))

    def add_low_rank(self, left: Values, right: Array) -> Values:
        left = concatenate_columns([self._left, left])
        return OffsetSparse(self._csr.values, left, np.vstack([self._right, right]))

    def multiply(self, matrix: Array, use_jit: bool = False) -> Array:
        product = self._csr.multiply(matrix)
        product += self._left @ (self._right @ matrix)
        return product

    def multiply_transposed(self, matrix: Values, use_jit: bool = False) -> Array:
        product = self._csr.multiply_transposed(matrix)
        product += ((matrix.T @ self._left) @ self._right).T
        return product

    def supports_native_products(self, is_finite: bool = False) -> bool:
        if is_finite:
            return True
        arrays = (self._csr.entries, get_kernels(self._left).entries, self._right)
        return all(np.isfinite(array).all() for array in arrays)

    def supports_native_moments(self, dtype: DType, diagonal_only: bool) -> bool:
        if not (self._has_constant_offset() and np.isfinite(self._right).all()):
            return False
        return self._csr.supports_native_moments(dtype, diagonal_only)

    def compute_tile_rows(self) -> int:
        return self._csr.compute_tile_rows()

    def center(self, origin: Array, max_offset: Array, dtype: DType) -> tuple[Values, Array]:
        if self._has_constant_offset():
            return self._csr.center(origin - self._right[0], max_offset, dtype)
        # Where the root mean square of the low-rank term is large, the sparse term may cancel it.
        # Products treat the terms separately, so such columns are moved to the sparse term.
        sparse, left, right = self._csr.values, self._left.astype(FLOAT64, copy=False), self._right
        squares = np.einsum("pj,pj->j", right, (left.T @ left) @ right)
        is_large = squares > sparse.shape[0] * max_offset**2
        if is_large.any():
            sparse = sparse + (csr_array(left) @ csr_array(right * is_large)).sorted_indices()
            right = right * ~is_large
        sparse, offset = CsrKernels(sparse).center(origin, max_offset, dtype)
        return OffsetSparse(sparse, self._left, right), offset

    def add_moments(self, weights: Array, out: Array) -> tuple[Array, Array, int]:
        # A constant offset changes only the mean.
        shift, sums, term_count = self._csr.add_moments(weights, out)
        return shift + self._right[0], sums, term_count

    def _has_constant_offset(self) -> bool:
        """Return whether the low-rank term adds `right[0]` to every row."""
        return bool(self._left.shape[1] == 1 and (to_dense(self._left) == 1).all())
