"""The numerical result of a fit, independent of the input format and of the solver.

In shapes, k is the number of components and d is the number of features.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np

from chunkpca._math.arrays import Array
from chunkpca._math.eigen import Spectrum
from chunkpca._math.moments import CenteredMoments
from chunkpca._math.scaling import Scaling

LoadingKind: TypeAlias = Literal["unit", "regression", "correlation", "contribution"]

# Dividing a loading by a smaller fraction of the largest weight would amplify its error too much.
_LOW_WEIGHT_FRACTION = 1e-3
# Loadings within this relative distance of the largest are tied. It far exceeds their rounding.
_SIGN_RTOL = 1e-4


@dataclass(frozen=True, eq=False)
class MeasuredCovariances:
    """Covariances between m features and the principal scores, measured on the data.

    For all other features they follow from the components, which are eigenvectors.
    """

    features: Array  # m indices
    covariances: Array  # k x m, about the means


@dataclass(frozen=True, eq=False)
class Rotation:
    """Maps the principal scores, after any whitening, to `scores @ matrix + offset`."""

    method: Literal["varimax", "procrustes"]
    matrix: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The principal components, and the map from rows to scores.

    `components` and `variances` are always the principal ones. `directions` and
    `explained_variances` are their counterparts after any rotation.
    """

    scaling: Scaling
    components: Array  # k x d, zero for features that are missing in all rows
    variances: Array
    errors: Array  # relative error of each variance
    total_variance: float
    residual_power_sums: Array  # sums of the discarded variance ratios to the powers 1, 2 and 3
    rank: int
    n_samples: int
    effective_count: int  # see `CenteredMoments.effective_count`
    divisor: float
    whiten: bool
    unit_length: bool = False
    next_variance: float = 0.0  # the largest discarded variance, if it was computed
    measured: MeasuredCovariances | None = None
    rotation: Rotation | None = None
    is_truncated: bool = False
    regressed_count: int = 0  # degrees of freedom that RegressOut removed, with the intercept
    imputed_fraction: float = 0.0  # of the fitted values, under missing="impute"

    @cached_property
    def inverse_stds(self) -> Array:
        """The reciprocal of each component's standard deviation, or zero where that is zero."""
        inverse = np.zeros_like(self.variances)
        np.divide(1, np.sqrt(self.variances), out=inverse, where=self.variances > 0)
        return inverse

    @cached_property
    def projector(self) -> Array:
        """The k x d matrix P in `scores = (x - origin) @ P.T + offset`, before `unit_length`."""
        return self.whiten_and_rotate(self.components * self.scaling.multiplier)

    @property
    def offset(self) -> Array:
        return np.zeros_like(self.variances) if self.rotation is None else self.rotation.offset

    @cached_property
    def patterns(self) -> Array:
        """The change of a scaled row per unit of each score, k x d."""
        stds = np.sqrt(self.variances)[:, None]
        patterns = self.components * stds if self.whiten else self.components
        if self.rotation is None:
            return patterns
        return np.linalg.solve(self.rotation.matrix, patterns)

    @cached_property
    def directions(self) -> Array:
        """The patterns, scaled to unit norm."""
        if self.rotation is None:
            return self.components
        norms = np.linalg.norm(self.patterns, axis=1, keepdims=True)
        return np.asarray(
            np.divide(self.patterns, norms, out=self.components.copy(), where=norms > 0)
        )

    @cached_property
    def explained_variances(self) -> Array:
        """The variance that each score explains. A rotation preserves their sum."""
        if self.rotation is None:
            return self.variances
        factors = self.whiten_and_rotate(np.diag(np.sqrt(self.variances)))
        return np.asarray(np.square(factors).sum(axis=1) * np.square(self.patterns).sum(axis=1))

    @property
    def explained_errors(self) -> Array:
        """The relative errors of `explained_variances`."""
        if self.rotation is None:
            return self.errors
        # A rotated variance is a combination of all principal variances.
        max_error = self.errors[self.variances > 0].max(initial=0)
        return np.where(self.explained_variances > 0, max_error, 1.0)

    @property
    def variance_ratios(self) -> Array:
        return self.explained_variances / (self.total_variance or 1)

    @property
    def singular_values(self) -> Array:
        return np.sqrt(self.explained_variances * self.divisor)

    @property
    def bessel_correction(self) -> float:
        """The total row weight over `divisor`, which is n / (n - 1) for unweighted rows."""
        return self.total_variance / float(self.scaling.rms @ self.scaling.rms or 1)

    @cached_property
    def feature_covariances(self) -> Array:
        """The covariance of each score with each feature, k x d, in the units of the feature.

        It is NaN for a feature of weight zero that is not in `measured`.
        """
        scaling, multiplier = self.scaling, self.scaling.multiplier
        means = np.where(scaling.present, scaling.mean - scaling.origin, 0)
        mean_scores = self.components @ (means * multiplier)
        covariances = self.variances[:, None] * self.components
        covariances /= np.where(multiplier, multiplier, np.nan)
        covariances -= self.bessel_correction * np.outer(mean_scores, means)
        if self.measured is not None:
            covariances[:, self.measured.features] = self.measured.covariances
        covariances[self.variances == 0] = 0
        covariances[:, ~scaling.present | (scaling.std == 0)] = 0
        return self.whiten_and_rotate(covariances)

    @cached_property
    def score_stds(self) -> Array:
        """The standard deviation of each score about its mean, before `unit_length`."""
        variances = np.nansum(self.feature_covariances * self.projector, axis=1)
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    @property
    def n_present_features(self) -> int:
        return int(np.count_nonzero(self.scaling.present))

    @property
    def residual_variance(self) -> float:
        """The sum of the discarded variances."""
        return float(self.residual_power_sums[0] * self.total_variance)

    @property
    def noise_variance(self) -> float:
        """The mean of the discarded variances, as scikit-learn defines it."""
        discarded_count = min(self.n_samples, self.n_present_features) - self.variances.size
        return self.residual_variance / discarded_count if discarded_count > 0 else 0.0

    @property
    def isotropic_variance(self) -> float:
        """The residual variance per discarded dimension: the noise of probabilistic PCA.

        It is smaller than `noise_variance` if there are more features than rows.
        """
        return self.residual_variance / max(self.n_present_features - self.variances.size, 1)

    def compute_covariance(self, inverse: bool = False) -> Array:
        """Return the covariance under probabilistic PCA, or its pseudo-inverse."""
        noise = self.noise_variance
        eigenvalues = np.maximum(self.variances, noise)
        if inverse:
            noise = 1 / noise if noise else 0.0
            eigenvalues = self.inverse_stds**2
        matrix: Array = (self.components.T * (eigenvalues - noise)) @ self.components
        matrix[np.diag_indices_from(matrix)] += noise
        matrix[~self.scaling.present] = matrix[:, ~self.scaling.present] = np.nan
        return matrix

    def compute_affine(self) -> tuple[Array, Array]:
        """Return W and b such that the scores are `x @ W.T + b`, before `unit_length`."""
        return self.projector.copy(), self.offset - self.projector @ self.scaling.origin

    def truncate(self, count: int) -> "Decomposition":
        """Return the `count` leading principal components, without a rotation."""
        discarded, measured = self.variances[count:], self.measured
        power_sums = _compute_power_sums(discarded, self.total_variance)
        return replace(
            self,
            components=self.components[:count].copy(),
            variances=self.variances[:count],
            errors=self.errors[:count],
            residual_power_sums=self.residual_power_sums + power_sums,
            next_variance=float(discarded.max(initial=self.next_variance)),
            measured=measured and replace(measured, covariances=measured.covariances[:count]),
            rotation=None,
            is_truncated=True,
        )

    def whiten_and_rotate(self, matrix: Array) -> Array:
        """Whiten and rotate `matrix`, which has one row per principal score."""
        if self.whiten:
            matrix = matrix * self.inverse_stds[:, None]
        return matrix if self.rotation is None else self.rotation.matrix.T @ matrix


def build_decomposition(
    spectrum: Spectrum,
    count: int,
    moments: CenteredMoments,
    scaling: Scaling,
    whiten: bool,
    unit_length: bool = False,
    low_weight_products: Array | None = None,
    regressed_count: int = 0,
) -> Decomposition:
    """Build a decomposition from the `count` leading eigenpairs of `spectrum`.

    `spectrum.vectors` must cover only the resolved eigenvalues. If `moments` is diagonal,
    `low_weight_products` has one column per eigenvector; see `measure_covariances`.
    """
    divisor = moments.compute_divisor()
    max_rank = min(moments.n_rows - scaling.center, int(np.count_nonzero(scaling.present)))
    rank = min(int(spectrum.resolved.sum()), max_rank)
    nonzero_count = min(rank, count)
    values, absolute_errors = spectrum.values[:nonzero_count], spectrum.errors[:nonzero_count]
    variances, errors = np.zeros(count), np.ones(count)
    variances[:nonzero_count] = values / divisor
    errors[:nonzero_count] = absolute_errors / (values - absolute_errors)
    components = _complete_basis(spectrum.vectors[:, :nonzero_count], count, scaling.present)
    signs = compute_signs(components)
    components *= signs[:, None]
    if low_weight_products is not None:
        padding = [(0, 0), (0, count - nonzero_count)]
        low_weight_products = np.pad(low_weight_products[:, :nonzero_count], padding) * signs
    # Missing values and nonlinear steps can raise the rank above that of the regression residuals.
    max_rank = min(max_rank, max(moments.n_rows - regressed_count, rank + 1))
    discarded = _estimate_discarded_eigenvalues(spectrum, nonzero_count, rank, max_rank)
    return Decomposition(
        scaling=scaling,
        components=components,
        variances=variances,
        errors=errors,
        total_variance=spectrum.total / divisor,
        residual_power_sums=_compute_power_sums(discarded, spectrum.total),
        rank=rank,
        n_samples=moments.n_samples,
        effective_count=moments.effective_count,
        divisor=divisor,
        whiten=whiten,
        unit_length=unit_length,
        next_variance=float(spectrum.values[nonzero_count:rank].max(initial=0) / divisor),
        measured=measure_covariances(components, scaling, moments, low_weight_products),
        regressed_count=regressed_count,
    )


def _complete_basis(vectors: Array, count: int, present: Array) -> Array:
    """Extend the columns of `vectors` to `count` orthonormal rows, determined by their span."""
    vectors = vectors * present[:, None]
    if vectors.shape[1] < count:
        shape = (count - vectors.shape[1], len(vectors))
        extra = np.random.default_rng(0).standard_normal(shape).T * present[:, None]
        for _ in range(2):
            extra = np.linalg.qr(extra - vectors @ (vectors.T @ extra)).Q
        vectors = np.hstack([vectors, extra * present[:, None]])
    return np.ascontiguousarray(vectors.T)


def compute_signs(components: Array) -> Array:
    """Return the sign for each component that makes its largest loading positive."""
    signs = np.ones(len(components))
    for index, component in enumerate(components):
        magnitudes = np.abs(component)
        is_largest = magnitudes >= magnitudes.max() * (1 - _SIGN_RTOL)
        if component[is_largest.argmax()] < 0:
            signs[index] = -1
    return signs


def _estimate_discarded_eigenvalues(
    spectrum: Spectrum, count: int, rank: int, max_rank: int
) -> Array:
    discarded = np.zeros(max_rank - count)
    discarded[: rank - count] = spectrum.values[count:rank]
    deficit = spectrum.total - spectrum.values[:rank].sum()
    if discarded.size and deficit > 10 * spectrum.precision * spectrum.total:
        # Eigenvalues that were not computed or had not converged are underestimated. Water-filling
        # distributes the deficit of the trace over the smallest ones.
        tail_sums = deficit + discarded[::-1].cumsum()
        discarded = np.maximum(discarded, (tail_sums / np.arange(1, tail_sums.size + 1)).min())
    return discarded


def _compute_power_sums(values: Array, total: float) -> Array:
    """Sum the powers of `values / total`. Unlike powers of `values`, they cannot overflow."""
    return np.array([((values / (total or 1)) ** power).sum() for power in (1, 2, 3)])


def find_low_weight_features(scaling: Scaling) -> Array:
    """Return the indices of the features whose weight is about zero, such as at a pole."""
    weights = np.abs(scaling.feature_weight)
    return np.flatnonzero(scaling.present & (weights <= _LOW_WEIGHT_FRACTION * weights.max()))


def measure_covariances(
    components: Array,
    scaling: Scaling,
    moments: CenteredMoments,
    low_weight_products: Array | None = None,
) -> MeasuredCovariances | None:
    """Compute the feature covariances that cannot be derived accurately from `components`.

    If `moments` is diagonal, they come from `low_weight_products[j, i]`: the weighted sum over the
    rows of the j-th low-weight feature minus its origin, times the score on `components[i]`.
    """
    features = find_low_weight_features(scaling)
    projector = components * scaling.multiplier
    if not moments.diagonal_only:
        if not scaling.center:
            # Removing the means from uncentered components would cancel if the means are large.
            features = np.flatnonzero(scaling.present)
        products = projector @ moments.matrix[:, features]
    elif low_weight_products is None:
        return None
    else:
        means = scaling.mean - scaling.origin
        mean_products = np.outer(projector @ means, means[features])
        products = low_weight_products.T - moments.weight * mean_products
    if not features.size:
        return None
    return MeasuredCovariances(features, products / moments.compute_divisor())


def compute_loadings(decomposition: Decomposition, kind: LoadingKind) -> Array:
    """Return the k x d loadings of `kind`, with NaN for features that are missing in all rows."""
    if kind == "unit":
        loadings = decomposition.directions
    elif kind == "contribution":
        loadings = 100 * decomposition.directions**2
    elif kind in ("regression", "correlation"):
        stds = decomposition.score_stds
        loadings = decomposition.feature_covariances / np.where(stds, stds, np.inf)[:, None]
        if kind == "correlation":
            stds = decomposition.scaling.std * np.sqrt(decomposition.bessel_correction)
            loadings = np.clip(loadings / np.where(stds, stds, np.nan), -1, 1)
    else:
        raise ValueError(f"`kind` must be one of {get_args(LoadingKind)}; got {kind!r}.")
    return np.where(decomposition.scaling.present, loadings, np.nan)
