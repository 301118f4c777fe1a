"""`missing="impute"`: predict the missing values from the model and refit, up to a fixed point.

This is the iteration of DINEOF (Beckers and Rixen, 2003), accelerated by SQUAREM (Varadhan and
Roland, 2008). Predictions are never stored: each pass recomputes them from the previous model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._math.arrays import FLOAT64, Array
from chunkpca._math.decomposition import Decomposition
from chunkpca._solvers.base import Problem, logger
from chunkpca.steps._imputation import Impute

_MAX_ITERATIONS = 300
# Noise components converge very slowly, so after the first period of this many iterations the
# default tolerance grows tenfold per period.
_DEFAULT_RTOL, _RELAXATION_PERIOD = 1e-5, 60
_STEP_GROWTH = 4
_MAX_DAMPING = 0.1  # as a fraction of the smallest variance
_NEGLIGIBLE_VARIANCE = 1e-10  # as a fraction of the largest variance


def iterate_imputation(
    problem: Problem, model: Decomposition, solve: Callable[[Problem], Decomposition]
) -> Decomposition:
    """Iterate from `model`, the fit with mean-filled values, and add the remaining error."""
    rtol, parameterization = problem.criterion.settings.rtol, _Parameterization(model)
    if rtol is not None:
        problem = replace(problem, dtype=FLOAT64)  # The iteration amplifies rounding errors.

    def refit(point: Array, damping: float) -> tuple[Array, Decomposition]:
        step = Impute(parameterization.build_model(point, damping))
        fitted = solve(replace(problem, pipeline=problem.pipeline.with_step(step, {})))
        return parameterization.flatten(fitted, point), fitted

    start = parameterization.flatten(model)
    damping, max_step, amplification = 0.0, 4.0, 1.0
    for iteration in range(2, _MAX_ITERATIONS + 1, 3):
        middle, _ = refit(start, damping)
        end, model = refit(middle, damping)
        change, curvature = middle - start, end - 2 * middle + start
        # For a linear iteration with contraction factor r, this is 1 / (1 - r).
        step = float(np.linalg.norm(change) / (np.linalg.norm(curvature) or np.inf))
        amplification = max(amplification, step)

        residual = float(np.linalg.norm(end - middle))
        distance = amplification * residual + np.sqrt(damping) * (damping > end[-1] ** 2)
        # A singular value changes by no more than the matrix does (Weyl's inequality).
        errors = np.minimum(model.errors + 2 * distance * model.inverse_stds, 1)
        is_significant = model.variances > _NEGLIGIBLE_VARIANCE * model.variances.max(initial=0)
        error = errors[is_significant].max(initial=0)
        logger.info("After %d imputation iterations, the error estimate is %.1e.", iteration, error)
        default_rtol = _DEFAULT_RTOL * 10 ** max(iteration / _RELAXATION_PERIOD - 1, 0)
        is_rounding_error = (residual * model.inverse_stds <= model.errors)[is_significant].all()
        if error <= (rtol or default_rtol) or is_rounding_error:
            return replace(model, errors=errors)

        step = min(max(step, 1), max_step)
        if step == max_step:
            max_step *= _STEP_GROWTH
        extrapolation = 2 * step * change + step**2 * curvature
        # With little noise, a component can fit the errors of earlier predictions and preserve
        # them for thousands of iterations. So the uncertainty of the model counts as noise.
        damping = float(extrapolation @ extrapolation)
        target = start + extrapolation
        target[-1] = np.clip(target[-1], end[-1] / 2, end[-1] * 2)
        start, _ = refit(target, damping)
    raise RuntimeError(
        f"missing='impute' had not converged after {_MAX_ITERATIONS} iterations: the estimated "
        f"relative error is {error:.0e}. That happens if the last components are noise, or if rows "
        "have too few values. Lower n_components, or pass an `rtol` above that error."
    )


@dataclass(frozen=True, eq=False)
class _Parameterization:
    """Converts a model to a vector of the parameters that its predictions depend on, and back.

    In units of scaled features, the vector holds the mean and the log scale relative to
    `reference`, the d x k components times their standard deviations, and the noise's standard
    deviation.
    """

    reference: Decomposition

    def flatten(self, model: Decomposition, neighbor: Array | None = None) -> Array:
        """Return the vector of `model`, with its factors rotated towards those of `neighbor`."""
        scaling, reference = model.scaling, self.reference.scaling
        factors = model.components.T * np.sqrt(model.variances)
        if neighbor is not None:
            # Sign flips and rotations among tied components must not count as change.
            left, _, right = np.linalg.svd(factors.T @ self._split(neighbor)[2])
            factors = factors @ (left @ right)
        shift = (scaling.mean - reference.mean) * reference.multiplier
        log_scale = np.log(scaling.scale / reference.scale)
        noise_std = np.sqrt([model.isotropic_variance])
        return np.concatenate([shift, log_scale, factors.ravel(), noise_std])

    def build_model(self, point: Array, damping: float) -> Decomposition:
        """Invert `flatten`, and raise the noise variance to `damping` if it is lower."""
        model, scaling = self.reference, self.reference.scaling
        shift, log_scale, factors = self._split(point)
        mean = scaling.mean + shift / np.where(scaling.multiplier, scaling.multiplier, np.inf)
        vectors, stds, _ = np.linalg.svd(factors, full_matrices=False)
        damping = min(damping, _MAX_DAMPING * stds.min(initial=np.inf) ** 2)
        discarded_count = max(model.n_present_features - stds.size, 1)
        residual_variance = max(point[-1] ** 2, damping) * discarded_count
        return replace(
            model,
            scaling=replace(scaling, mean=mean, scale=scaling.scale * np.exp(log_scale)),
            components=vectors.T,
            variances=stds**2,
            residual_power_sums=np.array([residual_variance / (model.total_variance or 1), 0, 0]),
        )

    def _split(self, point: Array) -> tuple[Array, Array, Array]:
        count, width = self.reference.components.shape
        return point[:width], point[width : 2 * width], point[2 * width : -1].reshape(width, count)
