"""The covariance solver, for tall data."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate

from chunkpca._data.dataset import Dataset
from chunkpca._math.arrays import FLOAT32, DType
from chunkpca._math.kernels import is_numba_available
from chunkpca._math.moments import CenteredMoments, is_valid_precision
from chunkpca._solvers.base import Cost, Solver, Workload, logger
from chunkpca._solvers.convergence import ConvergenceCriterion, Solution, solve_matrix
from chunkpca._solvers.reductions import MomentsReduction, refine_by_rotation
from chunkpca._solvers.regression import count_trailing_regressions, fit_fused_regression

_MIN_PROBE_PARTITIONS = 2
# With fewer rows per feature, a probe greatly underestimates the small variances.
_PROBE_ROWS_PER_FEATURE = 4
# With fewer rows per feature in the entire dataset, a probe costs more than it can save.
_MIN_ROWS_PER_FEATURE = 40
# Sparser rows are multiplied in float64 by the numba kernel, and so need no probe.
_MAX_KERNEL_DENSITY = 0.15


class CovarianceSolver(Solver):
    """Accumulates the d x d covariance in one pass, and decomposes it in memory.

    Requires that about a dozen d x d matrices fit in `memory`. It is the only solver that accepts
    an input that can be read only once.

    Equivalent to `scipy.linalg.eigh(numpy.cov(X.T))`.
    """

    keeps_covariance = True
    count_fused_steps = staticmethod(count_trailing_regressions)

    @staticmethod
    def estimate_cost(workload: Workload) -> Cost:
        n, d = workload.n_rows, workload.n_features
        fills_missing = workload.settings.effective_missing == "mean"
        matrix_bytes = 8 * d * d
        state_bytes = (3 if fills_missing else 1) * matrix_bytes
        tile_bytes = 8 * d * min(n, max(workload.block_rows, 2**21 // d), max(8192, 2**20 // d))
        tile_count = 5 if fills_missing else 3
        product_flops = n * d * d * workload.flop_cost
        if workload.density is not None:
            product_flops = min(11 * n * (d * workload.density) ** 2, product_flops)
        return Cost(
            passes=1,
            block_shape=(workload.block_rows, d),
            flops=product_flops + workload.estimate_eigen_flops(d) + workload.read_flops,
            worker_bytes=workload.block_bytes + tile_count * tile_bytes + 5 * state_bytes,
            shared_bytes=(14 if workload.is_dask_graph else 2) * state_bytes + 4 * matrix_bytes,
            solve_bytes=state_bytes + 11 * matrix_bytes,
        )

    def solve(self) -> Solution:
        if not self.problem.fused_steps:
            return super().solve()
        states, moments = fit_fused_regression(self.problem, diagonal_only=False)
        if not self.problem.raw.provenance.is_repeatable:
            if moments is None:
                raise ValueError(
                    "RegressOut needs a second pass if values are missing, which an iterator does "
                    "not allow. Pass a callable that returns a fresh iterator, or use "
                    "missing='drop'."
                )
            return replace(solve_moments(moments, self.criterion), states=states)
        if moments is not None and is_valid_precision(moments.precision):
            solution = replace(solve_moments(moments, self.criterion), states=states)
            if self.criterion.is_met(solution):
                return solution
        logger.info("Reading the residuals of RegressOut, due to missing values or cancellation.")
        solution = CovarianceSolver(self.problem.with_fitted_states(states)).solve()
        return replace(solution, states=states)

    def solve_in_dtype(self, dtype: DType) -> Solution | None:
        rows = self.problem.prepare_rows(dtype)
        reduction = MomentsReduction(rows.schema.n_features, self.settings.effective_missing, dtype)
        probe_count = _count_probe_partitions(rows) if dtype == FLOAT32 else 0
        if probe_count:
            # The precision probe detects that float32 is insufficient without wasting a pass.
            head = self.engine.reduce(rows, reduction, "Fitting", slice(probe_count))
            if not self._is_float32_sufficient(head):
                return None
            tail = self.engine.reduce(rows, reduction, "Fitting", slice(probe_count, None))
            moments = reduction.merge(head, tail)
            del head, tail
        else:
            moments = self.engine.reduce(rows, reduction, "Fitting")
        if dtype == FLOAT32 and not is_valid_precision(moments.precision):
            return None
        self.criterion.check_moments(moments)
        return self.add_step_errors(solve_moments(moments, self.criterion), dtype)

    def refine(self, solution: Solution) -> Solution:
        return refine_by_rotation(self.problem, solution)

    def _is_float32_sufficient(self, moments: CenteredMoments) -> bool:
        if moments.n_rows < 2:
            return True
        if not is_valid_precision(moments.precision):
            return False
        solution = solve_moments(moments, self.criterion, is_probe=True)
        return self.criterion.is_met(self.add_step_errors(solution, FLOAT32))


def solve_moments(
    moments: CenteredMoments, criterion: ConvergenceCriterion, is_probe: bool = False
) -> Solution:
    """Scale the cross-product matrix of `moments`, and decompose it."""
    scaling = criterion.compute_scaling(moments)
    matrix = moments.matrix if scaling.center else moments.compute_uncentered()
    matrix = matrix * scaling.multiplier
    matrix *= scaling.multiplier[:, None]
    return solve_matrix(matrix, moments.precision, moments, scaling, criterion, is_probe)


def _count_probe_partitions(dataset: Dataset) -> int:
    """Count the partitions to probe. Return zero if a probe is not worth its cost."""
    schema = dataset.schema
    if schema.n_rows < _MIN_ROWS_PER_FEATURE * schema.n_features:
        return 0
    if schema.density is not None and schema.density < _MAX_KERNEL_DENSITY and is_numba_available():
        return 0
    stops = list(accumulate(partition.n_rows for partition in dataset.partitions))
    count = bisect_left(stops, _PROBE_ROWS_PER_FEATURE * schema.n_features) + 1
    count = max(count, _MIN_PROBE_PARTITIONS)
    return count if 2 * count < len(stops) else 0


SOLVER = CovarianceSolver
