"""The operations on block values, with one implementation per representation.

`get_kernels(values)` selects the implementation. To add a representation, subclass `Kernels` in a
new module and add a line to `_BACKENDS`.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import ClassVar

import numpy as np

from chunkpca._math.arrays import FLOAT64, Array, DType, Values

# From "package.class", for the values' class or a base class, to the kernels. A back end is
# imported when its first block appears, so it may import slow or optional packages.
_BACKENDS = {
    "numpy.ndarray": "chunkpca._math.kernels:DenseKernels",
    "scipy.sparray": "chunkpca._math.sparse:CsrKernels",
    "scipy.spmatrix": "chunkpca._math.sparse:CsrKernels",
    "chunkpca.OffsetSparse": "chunkpca._math.sparse:OffsetSparseKernels",
}

# The rounding error of a float32 dot product grows with its length.
_MAX_FLOAT32_DOT_LENGTH = 4096


class Kernels(ABC):
    """The operations on one matrix of block values. None of them modifies the matrix.

    The defaults compute on the result of `to_dense`, so a back end overrides only what it can do
    faster or in less memory.

    Parameters
    ----------
    values : Values
        A matrix that has `shape` and `dtype`, and whose rows can be selected by `values[rows]`.
    """

    is_sparse: ClassVar[bool] = False  # whether zeros are implicit
    has_offset: ClassVar[bool] = False  # whether a low-rank term is stored separately
    can_concatenate: ClassVar[bool] = False  # whether `concatenate_rows` keeps the representation

    def __init__(self, values: Values) -> None:
        self.values = values

    # Structure

    @abstractmethod
    def to_dense(self) -> Array:
        """Return the matrix as a NumPy array, which may share its memory."""

    @property
    def nbytes(self) -> int:
        """The memory that the matrix occupies."""
        return int(self.values.nbytes)

    def astype(self, dtype: DType) -> Values:
        """Cast to `dtype`, without a copy if possible."""
        return self.to_dense().astype(dtype, copy=False)

    def to_contiguous(self) -> Values:
        """Return the matrix, copied if it is a strided view."""
        return self.values

    def slice_rows(self, rows: slice) -> Values:
        """Return the rows from `rows.start` to `rows.stop`, as a view if possible."""
        return self.values[rows]

    def select_columns(self, indices: Array) -> Values:
        """Return the columns at `indices`, in that order."""
        values = self.to_dense()
        return values.take(indices, axis=1) if values.flags.c_contiguous else values[:, indices]

    def split_columns(self, ranges: Iterable[slice]) -> Iterator[Values]:
        """Yield the columns in each of `ranges`."""
        values = self.to_dense()
        return (values[:, columns] for columns in ranges)

    def insert_columns(self, mask: Array) -> Values:
        """Add a column wherever `mask` is set: implicit zeros if sparse, and otherwise NaN."""
        dtype = np.result_type(self.values.dtype, np.float32)
        result = np.full((self.values.shape[0], mask.size), np.nan, dtype)
        result[:, np.flatnonzero(~mask)] = self.to_dense()
        return result

    def replace_columns(self, mask: Array, left: Array, right: Array) -> Values:
        """Replace the columns where `mask` is set by those of `left @ right`."""
        result = self.to_dense().copy()
        result[:, mask] = left @ right[:, mask]
        return result

    def add_low_rank(self, left: Values, right: Array) -> Values:
        """Add `left @ right`."""
        return self.to_dense() + left @ right

    @classmethod
    def concatenate_rows(cls, matrices: Sequence[Values]) -> Values:
        """Stack `matrices`, which all have this representation, vertically."""
        return np.concatenate([to_dense(matrix) for matrix in matrices])

    @classmethod
    def concatenate_columns(cls, matrices: Sequence[Values]) -> Values:
        """Stack `matrices`, which may have any representation, horizontally."""
        arrays = [to_dense(matrix) for matrix in matrices]
        if not any(array.flags.c_contiguous and array.shape[1] > 1 for array in arrays):
            # Column-major input is several times faster to copy to column-major output.
            return np.concatenate([array.T for array in arrays]).T
        return np.concatenate(arrays, axis=1)

    # Elementwise arithmetic. A formula on `entries` that maps zero to zero serves every back end.

    @property
    def entries(self) -> Array:
        """The stored elements."""
        return self.to_dense()

    def with_entries(self, entries: Array) -> Values:
        """Return a matrix of the same structure that stores `entries`."""
        return entries

    def broadcast_columns(self, vector: Array) -> Array:
        """Align `vector`, which has one value per column, with `entries`, in their dtype."""
        return vector.astype(self.values.dtype, copy=False)

    def broadcast_rows(self, vector: Array) -> Array:
        """Align `vector`, which has one value per row, with `entries`, in their dtype."""
        return vector.astype(self.values.dtype, copy=False)[:, None]

    def reduce_rows(self, ufunc: np.ufunc, terms: Array) -> Array:
        """Reduce `terms`, which are aligned with `entries`, over each row in float64."""
        return np.asarray(ufunc.reduce(terms, axis=1, dtype=FLOAT64))

    def sum_rows(self, terms: Array) -> Array:
        """Sum `terms`, which are aligned with `entries`, over each row in float64. Skip NaN."""
        sums = self.reduce_rows(np.add, terms)
        if np.isnan(sums).any():
            return self.reduce_rows(np.add, np.where(np.isnan(terms), 0, terms))
        return sums

    def sum_row_squares(self) -> Array:
        """Return the sum of the squares of each row. Skip NaN."""
        return self.sum_rows(np.square(self.entries))

    # Products

    def is_blas_compatible(self, dtype: DType) -> bool:
        """Return whether the matrix is a contiguous NumPy array of `dtype`."""
        return False

    def multiply(self, matrix: Array, use_jit: bool = False) -> Array:
        """Return `X @ matrix`. `use_jit` allows compiled loops, which are slow to load."""
        product: Array = self.to_dense() @ matrix
        return product

    def multiply_transposed(self, matrix: Values, use_jit: bool = False) -> Array:
        """Return `X.T @ matrix`. Without `use_jit`, `matrix` may be a SciPy sparse array."""
        product: Array = matrix.T @ self.to_dense()
        return product.T

    # Native passes. If a back end declines one, its rows are converted to dense tiles, and the
    # caller shifts them and handles their missing values.

    def supports_native_products(self, is_finite: bool = False) -> bool:
        """Return whether `center` can be used. `is_finite` promises that all values are."""
        return False

    def supports_native_moments(self, dtype: DType, diagonal_only: bool) -> bool:
        """Return whether `add_moments` can be used, and is faster than dense tiles of `dtype`."""
        return False

    def compute_tile_rows(self) -> int:
        """Return the row count of a tile in a native pass."""
        raise NotImplementedError

    def center(self, origin: Array, max_offset: Array, dtype: DType) -> tuple[Values, Array]:
        """Return `values` of `dtype` and a row `offset` with `values - offset == X - origin`.

        `max_offset` bounds each element of `offset`, to limit cancellation in products.
        """
        raise NotImplementedError

    def add_moments(self, weights: Array, out: Array) -> tuple[Array, Array, int]:
        """Add the weighted cross-products of the rows, less a shift, to `out`.

        Only the upper triangle of `out` is updated, or only the diagonal if it has one axis.
        Returns the shift, the weighted column sums less the shift, and the largest number of terms
        that were added sequentially.
        """
        raise NotImplementedError


class DenseKernels(Kernels):
    """The kernels for NumPy arrays."""

    can_concatenate = True

    def to_dense(self) -> Array:
        values: Array = self.values
        return values

    def to_contiguous(self) -> Values:
        return self.values if self.values.flags.forc else self.values.copy("K")

    def sum_row_squares(self) -> Array:
        values = self.values
        if values.dtype == FLOAT64 or values.shape[1] <= _MAX_FLOAT32_DOT_LENGTH:
            squares: Array = np.vecdot(values, values)
            if not np.isnan(squares).any():
                return squares
        return super().sum_row_squares()

    def is_blas_compatible(self, dtype: DType) -> bool:
        return bool(self.values.dtype == dtype and self.values.flags.forc)


def get_kernels(values: Values) -> Kernels:
    """Return the operations on `values`."""
    values_type: type = type(values)
    return _import_backend(values_type)(values)


@cache
def _import_backend(values_type: type) -> type[Kernels]:
    for base in values_type.__mro__:
        package = base.__module__.partition(".")[0]
        if name := _BACKENDS.get(f"{package}.{base.__name__}"):
            backend: type[Kernels] = pkgutil.resolve_name(name)
            return backend
    raise TypeError(f"Block values have type {values_type}; expected one of {list(_BACKENDS)}.")


def to_dense(values: Values) -> Array:
    """Return `values` as a NumPy array, which may share their memory."""
    return get_kernels(values).to_dense()


def concatenate_rows(matrices: Sequence[Values]) -> Values:
    """Stack `matrices` vertically. The result is dense unless they have one representation."""
    if len(matrices) == 1:
        return matrices[0]
    backends = {type(get_kernels(matrix)) for matrix in matrices}
    backend = backends.pop() if len(backends) == 1 else DenseKernels
    return backend.concatenate_rows(matrices)


def concatenate_columns(matrices: Sequence[Values]) -> Values:
    """Stack `matrices` horizontally. The result is sparse if any of them is."""
    if len(matrices) == 1:
        return matrices[0]
    kernels = max(map(get_kernels, matrices), key=lambda kernels: kernels.is_sparse)
    return kernels.concatenate_columns(matrices)


@cache
def is_numba_available() -> bool:
    """Return whether numba is installed with its compiler enabled."""
    try:
        from numba.core import config
    except ImportError:
        return False
    return not config.DISABLE_JIT
