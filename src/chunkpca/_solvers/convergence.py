"""The convergence criterion of all solvers, and the in-memory eigensolver that satisfies it."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._execution.resources import MAX_SINGLE_THREADED_ORDER, limit_blas_threads
from chunkpca._math import eigen
from chunkpca._math.arrays import Array
from chunkpca._math.decomposition import Decomposition, build_decomposition
from chunkpca._math.eigen import NComponents, Spectrum
from chunkpca._math.krylov import compute_leading_eigenpairs
from chunkpca._math.moments import CenteredMoments, is_float32_precision
from chunkpca._math.parallel_analysis import count_significant_components
from chunkpca._math.rounding import FLOAT64_PRECISION, estimate_dithered_errors
from chunkpca._math.scaling import Scaling
from chunkpca._solvers.settings import Settings
from chunkpca.steps._base import State
from chunkpca.steps._regression import count_regressed_dimensions

# Outlier scores depend on the discarded variance, so it must exceed its error by this factor.
_MIN_RESIDUAL_TO_ERROR = 1e3
_UNDERFLOW_SQUARES, _UNDERFLOW_MEAN = 1e-290, 1e-130
# A pass always follows a precision probe, and idle BLAS threads would spin on its cores.
_MAX_SINGLE_THREADED_PROBE_ORDER = 1024
_ALL_FEATURES = slice(None)


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of a solver."""

    spectrum: Spectrum
    moments: CenteredMoments
    scaling: Scaling
    low_weight_products: Array | None = None  # see `measure_covariances`
    states: tuple[State, ...] = ()  # of the steps that were fitted in the solver's passes
    scores: Array | None = None  # of the rows, if they are a by-product of the solver

    @property
    def max_components(self) -> int:
        return min(self.moments.n_samples, int(np.count_nonzero(self.scaling.present)))

    @property
    def max_rank(self) -> int:
        dof = self.moments.n_rows - self.scaling.center
        return min(dof, int(np.count_nonzero(self.scaling.rms)))


@dataclass(frozen=True, eq=False)
class ConvergenceCriterion:
    """Selects the number of components, and checks their error estimates against `rtol`."""

    settings: Settings
    feature_weight: Array | None  # one per prepared feature
    rtol: float
    states: tuple[State, ...] = ()  # of the steps that were fitted before the solver

    def compute_scaling(self, moments: CenteredMoments, features: slice = _ALL_FEATURES) -> Scaling:
        """Compute the centering and scaling from the `moments` of a range of `features`."""
        settings = self.settings
        weights = None if self.feature_weight is None else self.feature_weight[features]
        if weights is not None and np.isnan(weights).any():
            if np.isnan(weights[moments.present]).any():
                raise ValueError(
                    "feature_weight is NaN for a feature that has data. A weight may be NaN only "
                    "if the feature is missing in every row."
                )
            weights = np.nan_to_num(weights)
        scaling = Scaling.from_moments(moments, settings.center, settings.standardize, weights)
        return replace(scaling, missing=settings.effective_missing)

    def check_moments(self, moments: CenteredMoments) -> None:
        """Raise `ValueError` if `moments` have too few rows or features, or are out of range."""
        if moments.compute_divisor() <= 0:
            raise ValueError(
                f"PCA needs at least 2 rows, but got {moments.n_rows} sample(s), excluding rows "
                "that have no values, were dropped for missing values, or have weight zero."
            )
        n_features = int(moments.present.sum())
        check_component_count(self.settings.n_components, moments.n_samples, n_features)
        check_range(moments, per_feature=bool(self.settings.standardize))

    def count_components(self, solution: Solution) -> int:
        """Resolve `n_components` to the number of components to return."""
        requested, max_count = self.settings.n_components, solution.max_components
        if requested is None or isinstance(requested, int):
            return max_count if requested is None else requested
        spectrum, moments, scaling = solution.spectrum, solution.moments, solution.scaling
        if isinstance(requested, float):
            count = eigen.count_for_fraction(spectrum.values, spectrum.total, requested)
            return min(count, max_count)
        regressed_count = count_regressed_dimensions(self.states + solution.states)
        if requested == "parallel":
            diagonal = moments.weight * scaling.rms**2
            dof = max(moments.effective_count - max(scaling.center, regressed_count), 0)
            return min(count_significant_components(spectrum.values, diagonal, dof), max_count)
        if regressed_count > 1 and moments.n_rows - regressed_count < max_count:
            raise ValueError(
                "n_components='mle' needs at least as many degrees of freedom as features; got "
                f"{max_count} features, and RegressOut removes {regressed_count} of the "
                f"{moments.n_rows} rows' degrees of freedom. Use n_components='parallel'."
            )
        variances = np.zeros(max_count)
        rank = min(int(spectrum.resolved.sum()), solution.max_rank)
        variances[:rank] = spectrum.values[:rank]
        n_samples = moments.effective_count - max(regressed_count - 1, 0)
        return eigen.estimate_mle_count(variances, max(n_samples, 1))

    def count_required(self, solution: Solution) -> int:
        """Count the eigenvalues that must be accurate. Those beyond the rank are exactly zero."""
        if self.settings.n_components == "mle":
            return solution.max_rank
        # Parallel analysis also depends on the first eigenvalue that it rejects.
        count = self.count_components(solution) + (self.settings.n_components == "parallel")
        return min(count, solution.max_rank)

    def is_met(self, solution: Solution) -> bool:
        """Return whether the required eigenvalues and the discarded variance are accurate."""
        spectrum, count = solution.spectrum, self.count_required(solution)
        if spectrum.is_float32 and count < solution.max_rank:
            residual = spectrum.total - spectrum.values[:count].sum()
            if residual < _MIN_RESIDUAL_TO_ERROR * spectrum.precision * spectrum.total:
                return False
        return spectrum.is_accurate(self.rtol, count)

    def build_model(self, solution: Solution) -> Decomposition:
        """Truncate `solution` to the requested components."""
        return build_decomposition(
            solution.spectrum,
            self.count_components(solution),
            solution.moments,
            solution.scaling,
            self.settings.whiten,
            self.settings.unit_length,
            solution.low_weight_products,
            count_regressed_dimensions(self.states + solution.states),
        )


def check_component_count(n_components: NComponents, n_rows: int | None, n_features: int) -> None:
    """Raise `ValueError` if the input is too small for `n_components`. `n_rows` may be unknown."""
    if n_rows is not None and n_rows < 2:
        raise ValueError(f"PCA needs at least 2 rows, but the input has {n_rows} sample(s).")
    max_count = n_features if n_rows is None else min(n_rows, n_features)
    if isinstance(n_components, int) and n_components > max_count:
        rows = "" if n_rows is None else f"{n_rows} rows and "
        raise ValueError(
            f"n_components={n_components} is too large: the input has {rows}{n_features} "
            f"feature(s). Request at most {max_count}."
        )
    if n_components == "mle" and max_count < n_features:
        raise ValueError(
            "n_components='mle' needs at least as many rows as features; got "
            f"{n_rows} rows and {n_features} features."
        )


def check_range(moments: CenteredMoments, per_feature: bool = False) -> None:
    """Raise `ValueError` on overflow, or on underflow of all features (`per_feature`: of any)."""
    squares, magnitudes = moments.squares, np.abs(moments.mean)
    if not np.isfinite(squares.sum()):
        raise ValueError("The values are so large that their squares overflow. Rescale them.")
    underflow = (squares < _UNDERFLOW_SQUARES) & (magnitudes > 0) & (magnitudes < _UNDERFLOW_MEAN)
    if underflow.any() and (per_feature or squares.max() < _UNDERFLOW_SQUARES):
        raise ValueError("The values are so small that their squares underflow. Rescale them.")


def solve_matrix(
    matrix: Array,
    precision: float,
    moments: CenteredMoments,
    scaling: Scaling,
    criterion: ConvergenceCriterion,
    is_probe: bool = False,
) -> Solution:
    """Decompose a covariance or Gram `matrix` by the cheapest method that meets `criterion`.

    `precision` is the relative rounding error of `matrix`. A precision probe stops early, because
    it needs only the error estimates.
    """
    # Zero rows, from constant or absent features, would only cost time and accuracy.
    size, nonzero = len(matrix), np.flatnonzero(matrix.diagonal() > 0)
    if nonzero.size < size:
        matrix = matrix[np.ix_(nonzero, nonzero)]
    # Measured rounding statistics replace `precision` in the estimate for float32 products.
    is_float32 = is_float32_precision(precision)
    statistics = moments.rounding_statistics if is_float32 else None
    matrix_precision = precision if statistics is None else FLOAT64_PRECISION

    def build_solution(spectrum: Spectrum) -> Solution:
        values, vectors = spectrum.values, spectrum.vectors
        if nonzero.size < size:
            vectors = np.zeros((size, vectors.shape[1]))
            vectors[nonzero] = spectrum.vectors
        if statistics is not None:
            errors = estimate_dithered_errors(
                statistics, moments.squares, scaling.multiplier, values, vectors, is_probe
            )
            spectrum = replace(spectrum.add_errors(errors), precision=precision)
        return Solution(replace(spectrum, vectors=vectors), moments, scaling)

    def accept(spectrum: Spectrum) -> bool:
        # A more accurate eigensolver cannot undo the rounding of float32 products.
        return is_float32 or criterion.is_met(Solution(spectrum, moments, scaling))

    max_order = _MAX_SINGLE_THREADED_PROBE_ORDER if is_probe else MAX_SINGLE_THREADED_ORDER
    with limit_blas_threads() if nonzero.size <= max_order else nullcontext():
        count, rtol = criterion.settings.fixed_count, criterion.rtol
        if count:
            spectrum = compute_leading_eigenpairs(matrix, matrix_precision, count, rtol, is_probe)
            if spectrum is not None and accept(spectrum):
                return build_solution(spectrum)
        if is_probe:
            solution = build_solution(eigen.compute_eigenvalues(matrix, matrix_precision))
            if criterion.is_met(solution):
                return solution
        return build_solution(eigen.decompose(matrix, matrix_precision, accept))
