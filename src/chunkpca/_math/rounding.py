"""Control and estimation of the rounding errors in the cross-products of dense tiles.

A tile is the few thousand rows that are cast, shifted and multiplied at a time. It is shifted to
near its mean, so that little cancels when the exact mean is removed.

Let S be the matrix of cross-products and E its rounding error. An eigenvalue with vector v changes
by v'Ev. The errors of all tiles can have the same sign, and do if rows repeat or columns are
copies. So in float32, a random *dither* is added to each column's shift. It redraws the low bits
of every product, so the errors of different elements and tiles are uncorrelated with mean zero.
This is the model of Higham and Mary (2019), "A new approach to probabilistic rounding error
analysis".

The size of the errors is measured on the diagonal of every tile. Let s_i be the standard deviation
of E_ii. It is the root of the sum of the tiles' squared errors, so relative to S_ii it falls with
the root of their number. No partial sum of element (i, j) exceeds the geometric mean of those of
(i, i) and (j, j), so the variance of E_ij is at most about s_i s_j. Hence

    var(v'Ev) <= 2 sum_ij v_i² v_j² s_i s_j = 2 (sum_i v_i² s_i)².

`estimate_dithered_errors` takes several standard deviations, and adds the terms that this omits.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from chunkpca._math.arrays import (
    FLOAT32,
    FLOAT64,
    ROW_ALIGNMENT,
    Array,
    DType,
    is_column_major,
    split_evenly,
)

# BLAS adds about `_BLAS_TERM_COUNT` terms sequentially. If they are equal, their errors add up.
FLOAT64_PRECISION = 1e-14
FLOAT32_PRECISION = 4e-7
_BLAS_TERM_COUNT = 512
_SQUARES_TERM_COUNT = 16  # terms that `sum_column_squares` adds in the tile's dtype
_MAX_FLOAT32_INTEGER = 2**24
_FLOAT32_LIMITS = np.finfo(FLOAT32)
_STRIP_ROWS = 128
# NumPy buffers an inner loop that is no longer than this, which slows it down.
_MAX_BUFFERED_LENGTH = 8191
# The factor by which a tile's sum of squares may exceed the estimate from a sample of its rows.
_MAX_SAMPLE_UNDERESTIMATE = 16

# The relative error of one tile's sum of squares: for typical values, and if all values are equal.
_TYPICAL_TILE_ERROR = 1e-7
_WORST_TILE_ERROR = 1e-5
_ERROR_STD_COUNT = 4
# Squares below the last bit of a running sum are always lost, so a small bias remains.
_SUMMATION_BIAS = 1e-8
# Subtracting the shift rounds each value once, and the sums for the mean are rounded too.
_VALUE_ERROR = 2e-7


class TileBuffer:
    """Memory of `dtype` that is reused for consecutive tiles."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._memory = np.empty(0, dtype)

    def round_shift(self, shift: Array, values: Array) -> Array:
        """Return `shift` in the precision in which `subtract` applies it to `values`."""
        return shift.astype(self.dtype if np.can_cast(values.dtype, self.dtype) else FLOAT64)

    def subtract(self, values: Array, shift: Array) -> Array:
        """Return `values - shift`, which is valid until the next call."""
        n_rows, n_features = values.shape
        if self._memory.size < values.size:
            self._memory = np.empty(values.size, self.dtype)
        is_fortran = n_rows > 1 and is_column_major(values)
        tile = self._memory[: values.size].reshape(values.shape, order="F" if is_fortran else "C")
        if not np.can_cast(values.dtype, self.dtype) and self.dtype == FLOAT32:
            # Casting first would lose the low digits of values with a large mean.
            return np.asarray(np.subtract(values, shift, out=tile, dtype=FLOAT64, casting="unsafe"))
        shift = shift.astype(tile.dtype, copy=False)
        if values.dtype == np.float16 and not is_fortran:
            # A lookup is twice as fast as NumPy's cast. It widens the indices, so batch the rows.
            table = _create_float16_table(tile.dtype)
            for rows in split_evenly(n_rows, max(2**16 // n_features, 1)):
                table.take(values[rows].view(np.uint16), out=tile[rows], mode="wrap")
            values = tile
        elif values.dtype != tile.dtype:
            # A plain cast is vectorized, unlike the cast inside a mixed-type subtraction.
            np.copyto(tile, values, casting="unsafe")
            values = tile
        # NumPy's inner loop runs along a row. Reshape several rows into one to avoid buffering.
        group_size, n_grouped = 1 << (_MAX_BUFFERED_LENGTH // n_features).bit_length(), 0
        if 1 < group_size <= n_rows // 4 and values.flags.c_contiguous and not is_fortran:
            n_grouped = n_rows - n_rows % group_size
            shape = (-1, group_size * n_features)
            shifts = shift[None].repeat(group_size, axis=0).ravel()
            out = tile[:n_grouped].reshape(shape)
            np.subtract(values[:n_grouped].reshape(shape), shifts, out=out)
        np.subtract(values[n_grouped:], shift, out=tile[n_grouped:])
        return tile


@cache
def _create_float16_table(dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(dtype)


def sum_columns(tile: Array) -> Array:
    """Return the float64 sum of each column, computed in two stages to limit rounding."""
    n_rows, n_features = tile.shape
    if not tile.flags.c_contiguous:
        return np.asarray(tile.sum(axis=0), FLOAT64)
    n_grouped = n_rows - n_rows % ROW_ALIGNMENT
    sums = np.asarray(tile[n_grouped:].sum(axis=0, dtype=FLOAT64))
    if n_grouped:
        groups = tile[:n_grouped].reshape(ROW_ALIGNMENT, -1)
        partial = np.dot(np.ones(ROW_ALIGNMENT, tile.dtype), groups).reshape(-1, n_features)
        sums += np.dot(np.ones(len(partial)), partial)
    return sums


def sum_column_squares(tile: Array) -> Array:
    """Return the float64 sum of squares of each column, computed in two stages."""
    n_rows, n_features = tile.shape
    n_grouped = n_rows - n_rows % _SQUARES_TERM_COUNT
    squares: Array = np.einsum("ij,ij->j", tile[n_grouped:], tile[n_grouped:]).astype(FLOAT64)
    if n_grouped and n_features:
        groups = tile[:n_grouped].reshape(_SQUARES_TERM_COUNT, -1, n_features)
        partial = np.einsum("kij,kij->ij", groups, groups)
        squares += np.dot(np.ones(len(partial)), partial)
    return squares


@dataclass(frozen=True, eq=False)
class ShiftedTile:
    """A tile from which `shift`, an approximation of its mean, has been subtracted."""

    values: Array
    shift: Array
    sums: Array  # per column
    squares: Array | None = None  # per column, if the shift is dithered


def shift_by_mean(buffer: TileBuffer, values: Array) -> ShiftedTile:
    """Subtract the mean of a sample of the rows."""
    return _shift_tile(buffer, values, _compute_mean(_sample_rows(values)))


def shift_by_rounded_mean(buffer: TileBuffer, values: Array) -> ShiftedTile:
    """Subtract an integer near the mean, so that small integers multiply exactly in float32."""
    return _shift_tile(buffer, values, _compute_mean(_sample_rows(values)).round())


def shift_by_weighted_mean(buffer: TileBuffer, values: Array, weights: Array) -> ShiftedTile:
    """Subtract the weighted mean of the rows. The resulting `sums` are weighted."""
    reference = values[weights.argmax()].astype(FLOAT64)
    fractions = (weights / weights.sum()).astype(buffer.dtype)
    mean = reference + np.dot(fractions, buffer.subtract(values, reference))
    shift = buffer.round_shift(mean, values)
    tile = buffer.subtract(values, shift)
    return ShiftedTile(tile, shift, np.dot(weights, tile))


def shift_by_dithered_mean(
    buffer: TileBuffer, values: Array, rng: np.random.Generator
) -> ShiftedTile:
    """Subtract the mean of a sample of the rows, plus a dither."""
    sample = _sample_rows(values)
    mean = _compute_mean(sample)
    variances = np.square(sample - mean).mean(axis=0)
    for _ in range(2):
        # The dither is large enough that no product vanishes in a running sum, even after an
        # outlier, and small enough that removing it cancels little.
        uniform = rng.uniform(-1, 1, mean.size)
        dither = np.sqrt(variances) * (uniform + np.sign(uniform)) / 8
        tile = _shift_tile(buffer, values, mean + dither)
        squares = sum_column_squares(tile.values)
        if not (squares > _MAX_SAMPLE_UNDERESTIMATE * len(values) * variances).any():
            break
        # The sample missed the largest values, which must determine the size of the dither.
        # After an overflow the dither must stay finite, or it would look like a missing value.
        mean = tile.shift + tile.sums / len(values)
        variances = np.minimum(squares / len(values), float(_FLOAT32_LIMITS.max))
    return replace(tile, squares=squares)


def has_underflow(values: Array, tile: ShiftedTile) -> bool:
    """Return whether a column of `values` varies by less than the dtype of `tile` can represent."""
    if values.dtype.itemsize <= tile.values.dtype.itemsize:
        return False
    is_zero = tile.sums == 0
    return bool((values[:, is_zero] != values[0, is_zero]).any())


def _shift_tile(buffer: TileBuffer, values: Array, shift: Array) -> ShiftedTile:
    shift = buffer.round_shift(shift, values)
    tile = buffer.subtract(values, shift)
    return ShiftedTile(tile, shift, sum_columns(tile))


def _sample_rows(values: Array) -> Array:
    return values[:: 2 * math.isqrt(len(values))].astype(FLOAT64)


def _compute_mean(rows: Array) -> Array:
    # Averaging differences keeps a constant column exactly constant.
    return np.asarray(rows[0] + (rows - rows[0]).sum(axis=0) / len(rows))


class CrossProductSum:
    """A float64 sum of `tile.T @ tile`, or of its diagonal, with an estimate of its precision.

    Until `finalize` is called, only the upper triangle of `matrix` is valid.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.matrix = np.zeros(shape)
        self._min_precision = FLOAT64_PRECISION
        # Per feature, over the float32 tiles: the sums of squares and their absolute errors.
        self._squares, self._errors = np.zeros(shape[0]), np.zeros(shape[0])
        self._product: Array | None = None
        self._max_exact_rows = 4096

    @property
    def precision(self) -> float:
        """The rounding error of the matrix, relative to its diagonal."""
        has_error = self._errors != 0
        with np.errstate(divide="ignore", invalid="ignore"):
            relative = np.nan_to_num(self._errors[has_error] / self._squares[has_error], nan=np.inf)
        return max(self._min_precision, 1.5 * float(relative.max(initial=0)))

    def add(self, tile: Array, squares: Array | None = None, factor: float = 1.0) -> Array:
        """Add `factor * tile.T @ tile`. `squares` is `sum_column_squares(tile)`, if known.

        Returns the error of each sum of squares. It is measured in every float32 tile, because
        repeated values and heavy tails can make it fifty times larger than usual.
        """
        errors = np.zeros(tile.shape[1])
        if self.matrix.ndim == 1:
            product = squares = sum_column_squares(tile) if squares is None else squares
            self.record_term_count(len(tile) // _SQUARES_TERM_COUNT)
        else:
            product = self._multiply(tile)
        if tile.dtype != FLOAT64:
            squares = sum_column_squares(tile) if squares is None else squares
            if product.ndim == 2:
                errors = product.diagonal() - squares
            self._squares += factor * squares
            self._errors += factor * (np.abs(errors) + _bound_underflow(tile, squares))
            self._min_precision = max(self._min_precision, FLOAT32_PRECISION)
        self.matrix += product if factor == 1 else np.float64(factor) * product
        return errors

    def add_integers(self, tile: Array) -> None:
        """Add a float32 tile of integers, in batches so small that no sum is rounded."""
        start = 0
        while start < len(tile):
            rows = tile[start : start + self._max_exact_rows]
            product = self._multiply(rows)
            # No partial sum, on or off the diagonal, exceeds the largest sum of squares.
            max_sum = float(product.diagonal().max())
            if max_sum < _MAX_FLOAT32_INTEGER:
                self.matrix += product
                start += len(rows)
            else:
                self._max_exact_rows = int(0.8 * len(rows) * _MAX_FLOAT32_INTEGER / max_sum)

    def update(self, added: Array, removed: Array) -> None:
        """Add the cross-products of the float64 rows `added`, and subtract those of `removed`."""
        left, right = np.vstack([added, -removed]), np.vstack([added, removed])
        if self.matrix.ndim == 1:
            self.matrix += np.einsum("ij,ij->j", left, right)
            return
        for strip in split_evenly(len(self.matrix), _STRIP_ROWS):
            self.matrix[strip, strip.start :] += left[:, strip].T @ right[:, strip.start :]

    def record_term_count(self, term_count: int) -> None:
        """Account for the rounding of `term_count` float64 terms that were added sequentially."""
        precision = FLOAT64_PRECISION * term_count / _BLAS_TERM_COUNT
        self._min_precision = max(self._min_precision, precision)

    def finalize(self) -> Array:
        """Mirror the upper triangle in place, and return the matrix."""
        matrix = self.matrix
        if matrix.ndim == 2:
            for strip in split_evenly(len(matrix), _STRIP_ROWS):
                matrix[strip, : strip.start] = matrix[: strip.start, strip].T
                corner = matrix[strip, strip]
                corner[:] = np.triu(corner) + np.triu(corner, 1).T
        return matrix

    def _multiply(self, tile: Array) -> Array:
        if self._product is None or self._product.dtype != tile.dtype:
            self._product = np.empty(self.matrix.shape, tile.dtype)
        # NumPy detects that both factors are one array, and calls syrk. Only `dot` releases the
        # GIL if the result is small, and only `matmul` accepts a strided view without a copy.
        multiply = np.dot if tile.flags.forc else np.matmul
        return np.asarray(multiply(tile.T, tile, out=self._product))


def _bound_underflow(tile: Array, squares: Array) -> Array:
    """Return an upper bound of what each column's sum of squares lost to float32 underflow."""
    max_loss = len(tile) * float(_FLOAT32_LIMITS.tiny)
    small_columns = np.flatnonzero(squares < max_loss / FLOAT32_PRECISION**2)
    losses = np.zeros(squares.size)
    losses[small_columns] = max_loss * tile[:, small_columns].any(axis=0)
    return losses


def compute_rounding_statistics(errors: Array, squares: Array) -> Array:
    """Return the additive statistics of one tile's sums of `squares` and their `errors`."""
    return np.array([errors, errors**2, squares**2])


def estimate_dithered_errors(
    statistics: Array,
    squares: Array,
    multiplier: Array,
    eigenvalues: Array,
    vectors: Array,
    is_partial: bool,
) -> Array:
    """Estimate the absolute errors of `eigenvalues`, for features scaled by `multiplier`.

    `statistics` and `squares` are summed over all tiles. An eigenvalue without a column in
    `vectors` gets the worst case. `is_partial` means that many more tiles will follow.
    """
    total_error, squared_errors, squared_squares = statistics
    inverse = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)
    scaled_squares = squares * multiplier * multiplier
    # The total error reveals any correlation between tiles that the dither did not remove.
    variances = squared_errors + total_error**2 + _TYPICAL_TILE_ERROR**2 * squared_squares
    relative_stds = np.sqrt(variances) * inverse
    contributions = vectors**2 * scaled_squares[:, None]
    n_vectors = vectors.shape[1]

    def sum_over_features(relative_errors: Array) -> Array:
        sums = np.full(eigenvalues.size, (relative_errors * scaled_squares).max(initial=0))
        sums[:n_vectors] = relative_errors @ contributions
        return sums

    sensitivity = sum_over_features(np.ones(squares.size))
    std_count = _ERROR_STD_COUNT / (2 if is_partial else 1)
    errors = sum_over_features(std_count * relative_stds + _SUMMATION_BIAS)
    if not is_partial:
        # With few features and few tiles there are few measurements, and all can be small by
        # chance. That matters only off the diagonal, where nothing is measured.
        fractions = contributions / np.where(sensitivity > 0, sensitivity, 1)[:n_vectors]
        inverse_tile_counts = squared_squares * inverse**2
        unmeasured = inverse_tile_counts @ (fractions**2 * (1 - fractions))
        errors[:n_vectors] += _WORST_TILE_ERROR * sensitivity[:n_vectors] * unmeasured
        errors *= np.sqrt((3 + _count_ties(eigenvalues, errors, *vectors.shape)) / 4)
    # With `standardize`, the error of the diagonal also enters through the scales.
    relative_error = _VALUE_ERROR + float((np.abs(total_error) * inverse).max(initial=0))
    value_errors = _VALUE_ERROR * np.sqrt(eigenvalues) * np.sqrt(sensitivity)
    return np.asarray(errors + relative_error * eigenvalues + value_errors)


def _count_ties(eigenvalues: Array, errors: Array, size: int, n_vectors: int) -> Array:
    """Count the eigenvalues that are indistinguishable from each one, including itself.

    Among m tied eigenvalues, E acts as a random m x m matrix, whose norm grows as the root of m.
    """
    window, ascending = errors * math.sqrt(size), eigenvalues[::-1]
    stops = np.searchsorted(ascending, eigenvalues + window, side="right")
    counts = stops - np.searchsorted(ascending, eigenvalues - window, side="left")
    if 0 < n_vectors < size:
        # A tie that reaches the last known vector may continue beyond it.
        counts[eigenvalues - window <= eigenvalues[n_vectors - 1]] = size
    return counts
