"""Fusion of `RegressOut` into the first pass of a solver, and its rounding errors.

As the last step, `RegressOut` needs no extra pass: its statistics are accumulated together with
the moments of the rows, and the explained cross-products are subtracted afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from chunkpca._data.block import Block
from chunkpca._math.arrays import FLOAT64, Array
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.moments import CenteredMoments, compute_outer_product, get_diagonal
from chunkpca._math.regression import Regression
from chunkpca._solvers.base import Problem
from chunkpca._solvers.reductions import MomentsReduction
from chunkpca.steps import Scale
from chunkpca.steps._base import State, Step
from chunkpca.steps._regression import RegressionSummary, RegressOut, count_regressed_dimensions

_FusedState: TypeAlias = tuple[CenteredMoments | None, RegressionSummary | None]

# If no second pass is possible, a variance below this multiple of its error counts as zero.
_MIN_VARIANCE_TO_ERROR = 1e3


@dataclass(frozen=True)
class _FusedReduction:
    """Computes the moments of the rows and the summary of `step` together.

    The summary is None if there are no rows. The moments are None once a block has missing values,
    because the residuals then need a second pass anyway.
    """

    moments_reduction: MomentsReduction
    step: RegressOut

    def fold(self, blocks: Iterator[Block]) -> _FusedState:
        missing = self.moments_reduction.missing
        summary: RegressionSummary | None = None
        has_missing = False

        def summarize_blocks() -> Iterator[Block]:
            nonlocal summary, has_missing
            for block in blocks:
                if block.n_rows:
                    current = self.step.summarize(block, missing)
                    summary = current if summary is None else self.step.merge(summary, current)
                    has_missing |= missing == "mean" and current.statistics.moments.has_missing
                if not has_missing:
                    yield block

        moments = self.moments_reduction.fold(summarize_blocks())
        return None if has_missing else moments, summary

    def merge(self, left: _FusedState, right: _FusedState) -> _FusedState:
        (left_moments, left_summary), (right_moments, right_summary) = left, right
        moments, summary = None, left_summary or right_summary
        if left_moments is not None and right_moments is not None:
            moments = self.moments_reduction.merge(left_moments, right_moments)
        if left_summary is not None and right_summary is not None:
            summary = self.step.merge(left_summary, right_summary)
        return moments, summary


def count_trailing_regressions(steps: Sequence[Step]) -> int:
    """Return 1 if the last of `steps` is a `RegressOut`, and otherwise 0."""
    return int(bool(steps) and isinstance(steps[-1], RegressOut))


def fit_fused_regression(
    problem: Problem, diagonal_only: bool
) -> tuple[tuple[State, ...], CenteredMoments | None]:
    """Fit the fused `RegressOut` in one pass. Return its state, and the moments of the residuals.

    The moments are None if values are missing, since each feature then has its own design.
    """
    [step], rows = problem.fused_steps, problem.prepare_rows(FLOAT64)
    assert isinstance(step, RegressOut)
    missing = problem.criterion.settings.effective_missing
    reduction = MomentsReduction(rows.schema.n_features, missing, FLOAT64, diagonal_only)
    moments, summary = problem.engine.reduce(rows, _FusedReduction(reduction, step), "Fitting")
    if moments is not None:
        problem.criterion.check_moments(moments)
    assert summary is not None
    state, regression = step.solve_regression(summary)
    if moments is None or moments.observed_weights is not None:
        return (state,), None
    is_single_pass = not problem.raw.provenance.is_repeatable
    return (state,), _subtract_explained(moments, regression, is_single_pass)


def _subtract_explained(
    moments: CenteredMoments, regression: Regression, is_single_pass: bool
) -> CenteredMoments:
    """Return the moments of the residuals, with the precision that remains after cancellation."""
    matrix = moments.matrix - regression.compute_explained(moments.diagonal_only)
    # The rounding of the group means is proportional to their magnitude, and not to their spread.
    # That of the factorization is proportional to the slopes' terms before they cancel.
    magnitudes = np.abs(moments.mean) * np.sqrt(moments.weight) + regression.amplitude / 8
    errors = 2 * moments.precision * (moments.squares + magnitudes * np.sqrt(moments.squares))
    is_nonzero = moments.squares > 0
    if is_single_pass:
        is_nonzero &= get_diagonal(matrix) > _MIN_VARIANCE_TO_ERROR * errors
    matrix *= compute_outer_product(is_nonzero, moments.diagonal_only)
    relative_errors = errors[is_nonzero] / np.maximum(get_diagonal(matrix), errors)[is_nonzero]
    precision, zeros = float(relative_errors.max(initial=0)), np.zeros_like(moments.shift)
    return replace(moments, shift=zeros, residual=zeros, matrix=matrix, precision=precision)


def estimate_regression_errors(problem: Problem, model: Decomposition) -> Array | float:
    """Return the relative error that the rounding in `RegressOut` adds to each variance.

    Raise `ValueError` if nearly collinear covariates put a variance outside `rtol`.
    """
    pipeline, rtol = problem.pipeline, problem.criterion.rtol
    # Propagate `Regression.rounding` through the later steps.
    rounding = None
    for step, state in zip(pipeline.steps, pipeline.states, strict=True):
        if isinstance(step, RegressOut):
            rounding = state["rounding"] + (0 if rounding is None else rounding)
        elif rounding is not None and step.selects_features:
            rounding = rounding[:, state["chosen"]]
        elif rounding is not None and isinstance(step, Scale):
            rounding = rounding / state["deviation"]
        elif not step.preserves_units:
            rounding = None
    if rounding is None:
        return 0.0
    rounding = np.where(model.scaling.rms > 0, rounding * model.scaling.multiplier, 0)
    evaluation, bias, conditioning = rounding @ np.abs(model.components).T * model.inverse_stds
    # The residuals are orthogonal to the design, so errors of the coefficients are second-order.
    errors: Array = 2 * evaluation + bias**2
    rank = max(model.n_samples - count_regressed_dimensions(pipeline.states), 0)
    is_inaccurate = ((errors > rtol) & (2 * conditioning > bias))[:rank]
    if is_inaccurate.any():
        raise ValueError(
            "The `linear` covariates of RegressOut are so nearly collinear that a variance may "
            f"have a relative error of {errors[:rank][is_inaccurate].max():.0e}, above "
            f"rtol={rtol:.0e}. Subtract a covariate's mean before taking its powers, remove a "
            "redundant one, or raise `rtol`."
        )
    return errors
