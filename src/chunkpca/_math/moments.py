"""The mergeable state of a pass: total weight, mean and centered cross-products."""

import math
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._math.arrays import FLOAT64, Array, split_evenly
from chunkpca._math.missing import MissingPolicy, NonFiniteError
from chunkpca._math.rounding import FLOAT64_PRECISION


@dataclass(frozen=True, eq=False)
class CenteredMoments:
    """The weighted moments of a set of rows, about their mean.

    The mean is stored as `shift + residual`. A single float64 would round a mean of 1e9 by 1e-7,
    and merging would propagate that error to the variances.
    """

    n_rows: int
    weight: float
    weight_norm: float  # Euclidean norm of the weights, whose square could underflow
    shift: Array
    residual: Array
    matrix: Array  # the scatter matrix: d x d, or only its diagonal
    present: Array  # per feature: observed at least once
    precision: float  # rounding error of the matrix, relative to its diagonal
    missing: MissingPolicy
    first_row: str  # for the error if other rows have a feature that is missing in all of these
    # Missing values count as the mean, which changes in every merge. With Y the centered rows and
    # O the indicator of observed values, Y'O and O'O allow the update. None if nothing is missing.
    observed_sums: Array | None = None
    observed_weights: Array | None = None
    # Refines `precision`. None unless every float32 tile was dithered.
    rounding_statistics: Array | None = None
    n_dropped: int = 0  # rows that were dropped for missing values
    # Per feature: the dropped rows in which it is missing, not counting entirely missing rows.
    missing_counts: Array | None = None

    @classmethod
    def create_empty(
        cls, present: Array, diagonal_only: bool, missing: MissingPolicy
    ) -> "CenteredMoments":
        """Return the moments of no rows."""
        zeros = np.zeros(present.size)
        matrix = zeros if diagonal_only else np.broadcast_to(0.0, (present.size, present.size))
        return cls(0, 0.0, 0.0, zeros, zeros, matrix, present, 0.0, missing, "")

    @property
    def diagonal_only(self) -> bool:
        return self.matrix.ndim == 1

    @property
    def mean(self) -> Array:
        return self.shift + self.residual

    @property
    def mean_residual(self) -> Array:
        """The rounding error of `mean`."""
        return np.asarray((self.shift - self.mean) + self.residual)

    @property
    def squares(self) -> Array:
        """The sum of squared deviations of each feature."""
        return get_diagonal(self.matrix)

    @property
    def feature_counts(self) -> Array:
        """The total weight of the rows in which each feature is observed."""
        if self.observed_weights is None:
            return self.weight * self.present
        return get_diagonal(self.observed_weights)

    @property
    def n_samples(self) -> int:
        """The number of rows if each were repeated by its weight."""
        return max(self.n_rows, round(self.weight))

    @property
    def effective_count(self) -> int:
        """The number of independent rows: `n_samples` for integer weights, or else Kish's."""
        is_frequency = self.weight > self.n_rows and float(self.weight).is_integer()
        if is_frequency or not self.weight_norm:
            return self.n_samples
        return round((self.weight / self.weight_norm) ** 2)

    def compute_divisor(self, ddof: int = 1) -> float:
        """Return the divisor of an unbiased variance: n - 1 for unit and integer weights.

        If rows weigh less than 1 on average, so does a degree of freedom. That is the usual
        estimate for reliability weights, and it is positive for any total weight.
        """
        if not self.n_rows:
            return 0.0
        if self.n_rows == 1 and self.weight <= 1:
            return self.weight * (1 - ddof)
        return self.weight - ddof * min(1.0, self.weight_norm / self.weight * self.weight_norm)

    def with_row_weights(self, weights: Array) -> "CenteredMoments":
        """Return the same sums with the row count and total weight of `weights`."""
        return replace(
            self,
            n_rows=int(np.count_nonzero(weights)),
            weight=float(weights.sum()),
            weight_norm=compute_weight_norm(weights),
        )

    def compute_uncentered(self) -> Array:
        """Return the cross-products about zero, for `center=False`."""
        return self.matrix + self.weight * compute_outer_product(self.mean, self.diagonal_only)


def compute_weight_norm(weights: Array) -> float:
    """Return the Euclidean norm of `weights`, without underflow."""
    max_weight = float(weights.max(initial=0))
    return max_weight and max_weight * float(np.linalg.norm(weights / max_weight))


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal of `matrix`, which may be stored as only its diagonal."""
    return matrix if matrix.ndim == 1 else matrix.diagonal()


def compute_outer_product(vector: Array, diagonal_only: bool) -> Array:
    """Return the outer product of `vector` with itself, or its diagonal."""
    return vector * vector if diagonal_only else vector[:, None] * vector


def compute_cross_product(left: Array, right: Array, diagonal_only: bool) -> Array:
    """Return `left.T @ right`, or its diagonal."""
    product: Array = np.einsum("ij,ij->j", left, right) if diagonal_only else np.dot(left.T, right)
    return product


def subtract_means(a: CenteredMoments, b: CenteredMoments) -> Array:
    """Return `a.mean - b.mean` without rounding either mean."""
    return np.asarray((a.shift - b.shift) + (a.residual - b.residual))


def compute_imputed_moments(
    values: Array, missing_mask: Array, weights: Array | None, diagonal_only: bool
) -> CenteredMoments:
    """Return the moments of `values` with each missing value replaced by its feature's mean."""
    first_observed = values[missing_mask.argmin(axis=0), np.arange(values.shape[1])]
    present = ~np.isnan(first_observed)
    shift = np.where(present, first_observed, 0).astype(FLOAT64)
    tile = values.astype(FLOAT64)
    tile -= shift
    np.copyto(tile, 0, where=missing_mask)
    is_weighted = weights is not None
    if weights is None:
        weights = np.ones(len(values))
        counts = len(values) - missing_mask.sum(axis=0, dtype=np.int32)
    else:
        counts = weights @ ~missing_mask
    residual = np.dot(weights, tile) / np.where(present, counts, 1)
    tile -= residual
    np.copyto(tile, 0, where=missing_mask)
    if is_weighted:
        tile *= np.sqrt(weights)[:, None]
    if diagonal_only:
        # About its own mean, each feature sums to zero.
        observed_sums, observed_weights = np.zeros_like(shift), counts.astype(FLOAT64)
    else:
        observed = ~missing_mask * np.sqrt(weights)[:, None]
        observed_sums, observed_weights = np.dot(tile.T, observed), np.dot(observed.T, observed)
    return replace(
        CenteredMoments.create_empty(present, diagonal_only, "mean"),
        n_rows=len(values),
        weight=float(weights.sum()),
        weight_norm=compute_weight_norm(weights),
        shift=shift,
        residual=residual,
        matrix=compute_cross_product(tile, tile, diagonal_only),
        precision=FLOAT64_PRECISION,
        observed_sums=observed_sums,
        observed_weights=observed_weights,
    )


def merge_moments(a: CenteredMoments, b: CenteredMoments) -> CenteredMoments:
    """Return the moments of the rows of both `a` and `b`. Neither is modified."""
    present = a.present | b.present
    a, b = _apply_missing_policy(a, present), _apply_missing_policy(b, present)
    merged = _merge_nonempty(a, b, present) if a.n_rows and b.n_rows else b if b.n_rows else a
    counts = [moments.missing_counts for moments in (a, b) if moments.missing_counts is not None]
    return replace(
        merged,
        present=present,
        n_dropped=a.n_dropped + b.n_dropped,
        missing_counts=np.sum(counts, axis=0) if counts else None,
    )


def _apply_missing_policy(moments: CenteredMoments, present: Array) -> CenteredMoments:
    """Treat every row as incomplete if a feature in `present` is missing in all of them."""
    is_missing = present & ~moments.present
    if not moments.n_rows or moments.missing == "mean" or not is_missing.any():
        return moments
    if moments.missing == "raise":
        raise NonFiniteError(moments.first_row, int(is_missing.argmax()))
    counts = moments.n_rows * ~moments.present
    if moments.missing_counts is not None:
        counts = counts + moments.missing_counts
    empty = CenteredMoments.create_empty(present, moments.diagonal_only, moments.missing)
    return replace(empty, n_dropped=moments.n_dropped + moments.n_rows, missing_counts=counts)


def _merge_nonempty(a: CenteredMoments, b: CenteredMoments, present: Array) -> CenteredMoments:
    """Apply the pairwise update of Chan, Golub and LeVeque."""
    count_a, count_b = a.feature_counts, b.feature_counts
    in_both = a.present & b.present
    delta = np.where(in_both, subtract_means(b, a), 0.0)
    step = delta * count_b / np.where(in_both, count_a + count_b, 1.0)
    base = np.where(a.present, a.shift, b.shift)
    offset = np.where(a.present, a.residual + step, b.residual)
    shift = base + offset

    observed_sums = observed_weights = None
    if _has_missing(a, present) or _has_missing(b, present):
        pairs = zip(_recenter(a, -step), _recenter(b, delta - step), strict=True)
        matrix, observed_sums, observed_weights = (left + right for left, right in pairs)
    else:
        between = delta * np.sqrt(a.weight / (a.weight + b.weight) * b.weight)
        matrix = _pool_matrices(a.matrix, b.matrix, between)
    return replace(
        a,
        n_rows=a.n_rows + b.n_rows,
        weight=a.weight + b.weight,
        weight_norm=math.hypot(a.weight_norm, b.weight_norm),
        shift=shift,
        residual=offset - (shift - base),
        matrix=matrix,
        precision=merge_precisions(a.precision, a.squares, b.precision, b.squares),
        observed_sums=observed_sums,
        observed_weights=observed_weights,
        rounding_statistics=_merge_rounding_statistics(a, b),
    )


def _has_missing(moments: CenteredMoments, present: Array) -> bool:
    return moments.observed_weights is not None or not np.array_equal(moments.present, present)


def _recenter(moments: CenteredMoments, distance: Array) -> tuple[Array, Array, Array]:
    """Return `matrix`, `observed_sums` and `observed_weights` about `mean - distance`."""
    weights = moments.observed_weights
    if weights is None:
        weights = moments.weight * compute_outer_product(moments.present, moments.diagonal_only)
    sums = np.zeros_like(weights) if moments.observed_sums is None else moments.observed_sums
    increment = (weights * distance).T
    half_update = (sums + increment / 2) * distance
    return moments.matrix + (half_update + half_update.T), sums + increment, weights


def _pool_matrices(a: Array, b: Array, between: Array) -> Array:
    """Return `a + b + outer(between, between)`, computed in strips that stay in cache."""
    if a.ndim == 1:
        return np.asarray(between * between + a + b)
    matrix = np.empty(a.shape)
    for strip in split_evenly(len(a), max(2**15 // len(a), 1)):
        np.multiply(between[strip, None], between, out=matrix[strip])
        matrix[strip] += a[strip]
        matrix[strip] += b[strip]
    return matrix


def _merge_rounding_statistics(a: CenteredMoments, b: CenteredMoments) -> Array | None:
    total = None
    for moments in (a, b):
        if (statistics := moments.rounding_statistics) is not None:
            total = statistics if total is None else total + statistics
        elif is_float32_precision(moments.precision):
            return None
    return total


def merge_precisions(a: float, a_squares: Array, b: float, b_squares: Array) -> float:
    """Average the precisions `a` and `b` by each feature's sums of squares. Return the worst."""
    if a == b or not (is_valid_precision(a) and is_valid_precision(b)):
        return max(a, b)
    with np.errstate(invalid="ignore", over="ignore"):
        fractions = a_squares / (a_squares + b_squares)
    precisions = (b + (a - b) * fractions)[fractions >= 0]
    return float(precisions.max()) if precisions.size else max(a, b)


def is_float32_precision(precision: float) -> bool:
    """Return whether `precision` is too coarse to result from float64 products."""
    return precision > 1e-8


def is_valid_precision(precision: float) -> bool:
    """Return False if `precision` shows that float32 products overflowed or underflowed."""
    return precision < 1e-2
