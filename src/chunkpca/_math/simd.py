"""Products of CSR arrays, compiled by numba. Import this module only if numba is available.

Column indices must be sorted and distinct within each row. The loops index with unsigned integers,
which avoids numba's check for negative indices.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ParamSpec, TypeAlias, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from scipy.sparse import csr_array

from chunkpca._math.arrays import FLOAT64, Array, DType

Arguments = ParamSpec("Arguments")
CsrArrays: TypeAlias = tuple[Array, Array, Array]  # indptr, indices, data

_LANES = 8  # columns of the dense factor that one vector instruction multiplies
_CACHE_LINE_BYTES = 64
_PANEL_BYTES = 2**19
_MIN_PANEL_ENTRIES_PER_ROW = 16


def multiply(values: csr_array, matrix: Array, transposed: bool) -> Array:
    """Return `values @ matrix`, or `values.T @ matrix`. Both must have the same dtype."""
    width = matrix.shape[1]
    padded = _allocate_aligned(len(matrix), width, values.dtype)
    padded[:, :width] = matrix
    product = _allocate_aligned(values.shape[transposed], width, values.dtype)
    _add_product((values.indptr, values.indices, values.data), padded, transposed, product)
    return product[:, :width]


def add_cross_products(values: csr_array, weights: Array, dense_columns: Array, out: Array) -> None:
    """Add X'WX to the upper triangle of `out`, with BLAS for the sorted `dense_columns`."""
    n_rows, n_columns = values.shape
    dense = _allocate_aligned(n_rows, dense_columns.size + 1, FLOAT64)
    destinations = np.full(n_columns, dense.shape[1] - 1, np.uint32)
    destinations[dense_columns] = np.arange(dense_columns.size)

    # The loop is bound by cache misses, so narrow indices make it faster.
    indices = np.empty(values.nnz, np.uint16 if n_columns <= 2**16 else np.uint32)
    remainder = (np.empty(n_rows + 1, np.int64), indices, np.empty(values.nnz))
    csr = (values.indptr, values.indices, values.data)
    _split_entries(csr, np.sqrt(weights), destinations, dense, remainder)
    _add_upper_products(remainder, out)
    if dense_columns.size:
        products = _allocate_aligned(n_columns, dense.shape[1], FLOAT64)
        _add_product(remainder, dense, True, products)
        products[dense_columns] = np.triu(np.dot(dense.T, dense))[: dense_columns.size]
        _scatter_to_upper(products, dense_columns, out)


def _allocate_aligned(n_rows: int, min_width: int, dtype: DType) -> Array:
    """Return zeros whose width is a multiple of `_LANES`, aligned to a cache line."""
    width = min_width + -min_width % _LANES
    memory = np.zeros(n_rows * width + _CACHE_LINE_BYTES, dtype)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // dtype.itemsize
    return memory[start : start + n_rows * width].reshape(n_rows, width)


def _compile(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Compile on first use, with a disk cache if numba finds a writable directory."""
    jit = partial(numba.njit, function, nogil=True, fastmath={"contract"})
    try:
        compiled = jit(cache=True)
    except RuntimeError:
        compiled = jit()
    return cast("Callable[Arguments, None]", compiled)


@intrinsic  # type: ignore[untyped-decorator]
def _add_lanes(
    typing_context: Context,
    out: types.Array,
    out_index: types.Integer,
    factor: types.Float,
    source: types.Array,
    source_index: types.Integer,
) -> tuple[Signature, Callable[..., None]] | None:
    """Add `factor` times `_LANES` elements of `source` to `out`, at unchecked flat indices.

    A short numba loop is no faster than SciPy's, because it checks overlap and length for every
    entry. An explicit vector instruction is about twice as fast.
    """
    if not (out.dtype == source.dtype == factor and out.layout == source.layout == "C"):
        return None  # numba then raises a typing error.

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        vector = ir.VectorType(context.get_value_type(factor), _LANES)

        def get_pointer(array_type: types.Array, array: ir.Value, index: ir.Value) -> ir.Value:
            start = context.make_array(array_type)(context, builder, array).data
            return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())

        out_pointer = get_pointer(out, *arguments[:2])
        source_pointer = get_pointer(source, *arguments[3:])
        factors = vector(None)
        for lane in range(_LANES):
            factors = builder.insert_element(factors, arguments[2], ir.IntType(32)(lane))
        product = builder.fmul(factors, builder.load(source_pointer, align=1), flags=["contract"])
        total = builder.fadd(builder.load(out_pointer, align=1), product, flags=["contract"])
        builder.store(total, out_pointer, align=1)

    return types.void(out, out_index, factor, source, source_index), generate_code


@_compile
def _add_product(csr: CsrArrays, matrix: Array, transposed: bool, out: Array) -> None:
    """Add `X @ matrix`, or `X.T @ matrix`, to `out`. The width is a multiple of `_LANES`."""
    # As a constant, the minimum width needs no inner loop, which halves the time.
    if out.shape[1] == _LANES:
        _sweep_panels(csr, matrix, transposed, out, np.uint64(_LANES))
    else:
        _sweep_panels(csr, matrix, transposed, out, np.uint64(out.shape[1]))


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sweep_panels(
    csr: CsrArrays, matrix: Array, transposed: bool, out: Array, width: np.uint64
) -> None:
    """Process X in panels of columns, so that the dense rows that they index stay in cache."""
    indptr, indices, data = csr
    n_rows, n_columns = len(indptr) - 1, len(out if transposed else matrix)
    min_panel_size = _MIN_PANEL_ENTRIES_PER_ROW * n_rows * n_columns // (indptr[-1] + 1) + 1
    panel_size = max(_PANEL_BYTES // 2 // (out.shape[1] * out.itemsize), min_panel_size)
    cursors = indptr[:-1].copy()
    for stop in range(panel_size, n_columns + panel_size, panel_size):
        for row in range(np.uint64(n_rows)):
            entry, end = np.uint64(cursors[row]), np.uint64(indptr[row + np.uint64(1)])
            while entry < end and indices[entry] < stop:
                column, value = np.uint64(indices[entry]), data[entry]
                source, target = (row, column) if transposed else (column, row)
                for lane in range(np.uint64(0), width, np.uint64(_LANES)):
                    _add_lanes(out, target * width + lane, value, matrix, source * width + lane)
                entry += np.uint64(1)
            cursors[row] = entry


@_compile
def _split_entries(
    csr: CsrArrays, row_factors: Array, destinations: Array, dense: Array, remainder: CsrArrays
) -> None:
    """Scale the rows, and write each entry to its column of `dense` or to `remainder`.

    `destinations` maps columns to columns of `dense`. The last of those is scratch space, and
    stands for `remainder`.
    """
    indptr, indices, data = csr
    remainder_indptr, remainder_indices, remainder_data = remainder
    count = remainder_indptr[0] = 0
    for row in range(len(row_factors)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            # Writing to both outputs is faster than an unpredictable branch.
            destination = destinations[np.uint64(indices[entry])]
            dense[row, destination] = remainder_data[count] = data[entry] * row_factors[row]
            remainder_indices[count] = indices[entry]
            count += destination == dense.shape[1] - 1
        remainder_indptr[row + 1] = count


@_compile
def _scatter_to_upper(products: Array, columns: Array, out: Array) -> None:
    """Add `products[i, k]` to the element for features i and `columns[k]` in the upper triangle."""
    for row in range(len(products)):
        for index, column in enumerate(columns):
            out[min(row, column), max(row, column)] += products[row, index]


@_compile
def _add_upper_products(csr: CsrArrays, out: Array) -> None:
    """Add X'X to the upper triangle of `out`.

    X is traversed once per panel of output rows, so that the panel stays in cache. Each panel is
    summed separately and then added, so rounding errors accumulate over one tile only.
    """
    indptr, indices, data = csr
    width = out.shape[0]
    height = max(8, _PANEL_BYTES // (8 * width))
    panel = np.zeros((height, width))
    cursors = indptr[:-1].copy()
    for start in range(0, width, height):
        for row in range(len(cursors)):
            entry, end = np.uint64(cursors[row]), np.uint64(indptr[row + 1])
            while entry < end and indices[entry] < start + height:
                target, value = panel[indices[entry] - start], data[entry]
                for other in range(entry, end):
                    target[np.uint64(indices[other])] += value * data[other]
                entry += np.uint64(1)
            cursors[row] = entry
        for row in range(min(height, width - start)):
            for column in range(start + row, width):
                out[start + row, column] += panel[row, column]
                panel[row, column] = 0.0
