"""The Krylov solver, for data with many rows and many features."""

import operator
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.provenance import StorageKind
from chunkpca._execution.resources import limit_blas_threads
from chunkpca._execution.tasks import consume_blocks
from chunkpca._math import krylov
from chunkpca._math.accumulator import Accumulator
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType
from chunkpca._math.decomposition import find_low_weight_features
from chunkpca._math.eigen import Spectrum, estimate_eigh_error, estimate_relative_rounding
from chunkpca._math.krylov import Ritz, Subspace
from chunkpca._math.moments import (
    CenteredMoments,
    is_float32_precision,
    is_valid_precision,
    merge_moments,
    subtract_means,
)
from chunkpca._math.rounding import FLOAT32_PRECISION, FLOAT64_PRECISION
from chunkpca._math.scaling import NormalProduct, Scaling
from chunkpca._solvers.base import Cost, Problem, Solver, Workload, is_in_float32_range, logger
from chunkpca._solvers.convergence import Solution
from chunkpca._solvers.reductions import MomentsReduction, refine_by_rotation
from chunkpca._solvers.regression import count_trailing_regressions, fit_fused_regression

_MAX_ITERATIONS = 100
# Eigenvalues converge twice as fast as eigenvectors. This bound keeps the vectors accurate too.
_MAX_RESIDUAL_PER_RTOL = 300
# Rounding errors are measured by comparing the columns of a block, which needs this many.
_MIN_MEASURED_ORDER = 32
# A provisional origin more than this many standard deviations from the mean causes cancellation.
_MAX_ORIGIN_DISTANCE = 4


class NotConvergedError(RuntimeError):
    """The Krylov solver cannot meet the convergence criterion."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The krylov solver could not reach `rtol`: {cause}. Request fewer components, raise "
            "`rtol`, or raise `memory` so that a direct solver fits."
        )


@dataclass(frozen=True)
class _ProductReduction:
    """Computes `X.T @ (X @ vectors)` for the centered and weighted rows X."""

    scaling: Scaling
    vectors: Array
    is_finite: bool  # whether the rows are known to have no missing values

    merge = staticmethod(operator.add)

    def fold(self, blocks: Iterator[Block]) -> Array:
        product = NormalProduct(self.vectors)
        with np.errstate(over="ignore", invalid="ignore"):
            consume_blocks(blocks, partial(self.add_block, product))
            return product.get_result()

    def add_block(self, product: NormalProduct, block: Block) -> None:
        values, weights, dtype = block.values, block.weights, self.vectors.dtype
        for tile in self.scaling.iter_tiles(values, dtype, weights, is_finite=self.is_finite):
            product.add(tile, tile.get_weights(weights))


@dataclass(frozen=True, eq=False)
class _InitialState:
    """The moments of some rows, and their product with `vectors`."""

    moments: CenteredMoments
    vectors: Array
    product: Array  # centered on the mean of these rows, or NaN if cancellation made it inaccurate

    def compute_correction(self, offset: Array) -> Array:
        """Return the change in `product` if the rows are centered `offset` away from their mean."""
        return np.outer(offset, self.moments.weight * (offset @ self.vectors))


@dataclass(frozen=True)
class _InitialReduction:
    """Computes the means, the variances and the first product in one pass over complete rows.

    Each task centers its rows on the mean of its first block, and corrects the product afterwards.
    """

    vectors: Array

    def fold(self, blocks: Iterator[Block]) -> _InitialState:
        vectors = self.vectors
        accumulator = Accumulator(len(vectors), "raise", vectors.dtype, diagonal_only=True)
        product, head = NormalProduct(vectors), accumulator.get_result()
        reduction = None

        def add_block(block: Block) -> None:
            nonlocal head, reduction
            accumulator.add(block.values, block.weights, block.describe_row)
            if reduction is None:
                head = accumulator.get_result()
                if not head.n_rows:
                    return
                # The accumulator reports missing values with their row, so the product must not.
                scaling = Scaling.from_moments(replace(head, missing="mean"), True, False, None)
                reduction = _ProductReduction(scaling, vectors, is_finite=False)
            reduction.add_block(product, block)

        with np.errstate(over="ignore", invalid="ignore"):
            consume_blocks(blocks, add_block)
            moments = accumulator.get_result()
            state = _InitialState(moments, vectors, product.get_result())
            offset = subtract_means(moments, head)
            is_distant = moments.weight * offset**2 > _MAX_ORIGIN_DISTANCE**2 * moments.squares
            correction = np.nan if is_distant.any() else state.compute_correction(offset)
            return replace(state, product=state.product - correction)

    @staticmethod
    def merge(left: _InitialState, right: _InitialState) -> _InitialState:
        moments = merge_moments(left.moments, right.moments)
        with np.errstate(over="ignore", invalid="ignore"):
            first, second = (
                state.product + state.compute_correction(subtract_means(state.moments, moments))
                for state in (left, right)
            )
            return _InitialState(moments, left.vectors, first + second)


class KrylovSolver(Solver):
    """Runs a block Krylov iteration on the implicit covariance, with one pass per iteration.

    Requires an input that can be read repeatedly, and few components compared with the features.
    Raises `NotConvergedError` if it cannot reach `rtol`, and the fit then uses a direct solver.

    Comparable to `scipy.sparse.linalg.eigsh` on the operator `v -> X.T @ (X @ v)` for centered X.
    """

    is_iterative = True
    count_fused_steps = staticmethod(count_trailing_regressions)

    def __init__(self, problem: Problem, moments: CenteredMoments | None = None) -> None:
        super().__init__(problem)
        self._moments = moments  # the means and variances, if they are known already
        self._size = problem.pipeline.features.size
        self._iteration = 0
        self._vectors: Array | None = None  # the latest estimate, for a warm start
        self._bounds = np.empty(0)  # of the latest Ritz values
        # Passes over unprepared rows in memory are cheap, so minimize the arithmetic instead.
        self._use_narrow_blocks = (
            problem.raw.provenance.kind is StorageKind.MEMORY
            and not problem.pipeline.steps
            and self.settings.fixed_count is not None
        )

    @staticmethod
    def estimate_cost(workload: Workload) -> Cost:
        n, d = workload.n_rows, workload.n_features
        width = krylov.get_block_width(workload.component_count, d)
        vector_bytes, subspace_bytes = 8 * d * width, krylov.estimate_subspace_bytes(width, d)
        iterations = 8 if workload.dtype == FLOAT32 else 16
        sparse_cost = min(8 * (workload.density or 1), 1)
        product_flops = 4 * n * d * width * workload.flop_cost * sparse_cost
        # Orthogonalization against the basis is dense, even if the rows are sparse.
        orthogonalization_flops = width * subspace_bytes / 4
        is_in_memory = workload.raw.provenance.kind is StorageKind.MEMORY
        return Cost(
            # Narrow blocks take about three times the iterations, at a third of the arithmetic.
            passes=1 + iterations * (3 if is_in_memory else 1),
            block_shape=(workload.block_rows, d),
            flops=iterations * (product_flops + orthogonalization_flops + workload.read_flops),
            worker_bytes=workload.block_bytes + 3 * min(2**24, 8 * n * d) + 4 * vector_bytes,
            shared_bytes=subspace_bytes + (12 * vector_bytes if workload.is_dask_graph else 0),
            solve_bytes=subspace_bytes,
            guesses=("the number of passes until the components converge",),
        )

    def solve(self) -> Solution:
        if not self.problem.fused_steps:
            return self._add_low_weight_products(super().solve())
        states, moments = fit_fused_regression(self.problem, diagonal_only=True)
        if moments is not None and (
            moments.precision > self.criterion.rtol / 10 or is_float32_precision(moments.precision)
        ):
            moments = None  # Too much has cancelled, so compute them from the residuals.
        solution = KrylovSolver(self.problem.with_fitted_states(states), moments).solve()
        return replace(solution, states=states)

    def solve_in_dtype(self, dtype: DType) -> Solution | None:
        if self._size < _MIN_MEASURED_ORDER:
            dtype = FLOAT64
        moments, initial = self._moments, None
        if moments is None:
            moments, initial = self._compute_moments(dtype)
        if dtype == FLOAT32 and not is_valid_precision(moments.precision):
            return None
        self.criterion.check_moments(moments)
        scaling = self.criterion.compute_scaling(moments)
        if dtype == FLOAT32 and not is_in_float32_range(moments, scaling):
            return None
        # BLAS threads gain little on narrow blocks, and then spin on the cores that a pass needs.
        with limit_blas_threads() if self._use_narrow_blocks else nullcontext():
            solution = self._iterate(moments, scaling, dtype, initial)
        return None if solution is None else self.add_step_errors(solution, dtype)

    def refine(self, solution: Solution) -> Solution:
        refined = refine_by_rotation(self.problem, solution)
        if solution.spectrum.vectors.shape[1] == self._size:
            return refined  # The vectors span the entire space, so there is no iteration error.
        refined = self._add_iteration_errors(refined)
        if not self.criterion.is_met(refined):
            is_accurate = refined.spectrum.errors <= self.criterion.rtol * refined.spectrum.values
            count = np.logical_and.accumulate(is_accurate).sum()
            raise NotConvergedError(f"rounding errors exceed it after the first {count} variances")
        return refined

    def _compute_moments(self, dtype: DType) -> tuple[CenteredMoments, tuple[Array, Array] | None]:
        """Compute the means and variances, and if possible a first block and its product."""
        rows, block = self.problem.prepare_rows(dtype), self._create_initial_block()
        if block is None:
            missing = self.settings.effective_missing
            reduction = MomentsReduction(self._size, missing, dtype, diagonal_only=True)
            return self.engine.reduce(rows, reduction, "Means"), None
        weights = self.criterion.feature_weight
        vectors = (block if weights is None else weights[:, None] * block).astype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            state = self.engine.reduce(rows, _InitialReduction(vectors), self._start_iteration())
            product = state.product
            if not self.settings.center:
                product = product + state.compute_correction(state.moments.mean)
        return state.moments, (block, product) if np.isfinite(product).all() else None

    def _create_initial_block(self) -> Array | None:
        """Create a block to multiply in the first pass, unless the scaling depends on that pass."""
        settings = self.settings
        if settings.standardize or settings.effective_missing != "raise":
            return None
        if self._use_narrow_blocks or self._vectors is not None or settings.n_components is None:
            return None
        width = krylov.get_block_width(settings.fixed_count or 1, self._size)
        if 4 * width > self._size or not self._fits_in_memory(width):
            return None
        return krylov.create_start_block(self._size, width)

    def _iterate(
        self,
        moments: CenteredMoments,
        scaling: Scaling,
        dtype: DType,
        initial: tuple[Array, Array] | None,
    ) -> Solution | None:
        """Extend a subspace until it converges. Return None if a product overflows."""
        count = self.settings.fixed_count
        if count is None:
            count = min(moments.n_samples, self._size) if self.settings.n_components is None else 1
        diagonal, multiplier = moments.weight * scaling.rms**2, scaling.multiplier[:, None]
        subspace = self._create_subspace(diagonal, count)
        if initial is not None:
            subspace.block, product = initial
            subspace.extend(multiplier * product)
        # The iteration limit is inversely proportional to the block width.
        for iteration in range(_MAX_ITERATIONS * subspace.leading_count // subspace.width):
            label = self._start_iteration()
            product = self._multiply(moments, scaling, subspace.block, dtype, label)
            if not np.isfinite(product).all():
                return None
            ritz = subspace.extend(multiplier * product)
            spectrum = _build_spectrum(ritz, moments, scaling, dtype)
            count = self.criterion.count_required(Solution(spectrum, moments, scaling))
            is_complete = subspace.is_complete
            if not (iteration or is_complete) or ritz.residuals.size < subspace.leading_count:
                continue
            if krylov.get_block_width(count, self._size) > subspace.leading_count + 8:
                # The data-dependent number of components has outgrown the block.
                self._vectors = subspace.compute_vectors()
                subspace = self._create_subspace(diagonal, min(count, 2 * subspace.width))
            elif not is_complete and not self._has_converged(ritz, spectrum, count):
                continue
            elif not is_complete and ritz.has_saturated_cluster(count, spectrum.errors):
                logger.info("Restarting with wider blocks, because many variances are equal.")
                self._use_narrow_blocks, self._vectors = False, None
                subspace = self._create_subspace(diagonal, count)
            else:
                self._vectors, self._bounds = subspace.compute_vectors(), ritz.bounds
                spectrum = replace(spectrum, vectors=self._vectors)
                return self._add_iteration_errors(Solution(spectrum, moments, scaling))
        raise NotConvergedError(f"it had not converged after {self._iteration} passes")

    def _start_iteration(self) -> str:
        """Count an iteration, and return the label of its progress bar."""
        self._iteration += 1
        return f"Step {self._iteration}"

    def _fits_in_memory(self, width: int) -> bool:
        return krylov.estimate_subspace_bytes(width, self._size) <= self.settings.memory

    def _create_subspace(self, diagonal: Array, count: int) -> Subspace:
        width = krylov.get_block_width(count, self._size)
        if not self._fits_in_memory(width):
            raise NotConvergedError(f"{count} components do not fit in `memory`")
        if self._use_narrow_blocks and width < self._size:
            return Subspace(diagonal, count, krylov.get_narrow_width(max(count, 1)))
        return Subspace(diagonal, count, width, self._vectors)

    def _multiply(
        self, moments: CenteredMoments, scaling: Scaling, vectors: Array, dtype: DType, label: str
    ) -> Array:
        """Compute the cross-products of the centered features with the scores on `vectors`."""
        rows = self.problem.prepare_rows(dtype)
        has_all_values = moments.observed_weights is None and scaling.is_complete
        is_finite = has_all_values and moments.n_rows == rows.schema.n_rows
        scaled = np.ascontiguousarray(scaling.multiplier[:, None] * vectors, dtype)
        return self.engine.reduce(rows, _ProductReduction(scaling, scaled, is_finite), label)

    def _has_converged(self, ritz: Ritz, spectrum: Spectrum, count: int) -> bool:
        """Return whether `count` residuals prove `rtol` or have reached the rounding error."""
        tolerances, residuals = self.criterion.rtol * ritz.values[:count], ritz.residuals[:count]
        is_accurate = ritz.bounds[:count] <= tolerances / 4
        is_accurate &= residuals <= _MAX_RESIDUAL_PER_RTOL * tolerances
        return bool((is_accurate | (residuals <= 2 * spectrum.errors[:count])).all())

    def _add_iteration_errors(self, solution: Solution) -> Solution:
        """Add the remaining distance between each required Ritz value and its eigenvalue."""
        count, errors = self.criterion.count_required(solution), solution.spectrum.errors.copy()
        errors[:count] += self._bounds[:count]
        return replace(solution, spectrum=replace(solution.spectrum, errors=errors))

    def _add_low_weight_products(self, solution: Solution) -> Solution:
        """Measure the covariances of features of near-zero weight with the scores, in one pass."""
        features = find_low_weight_features(solution.scaling)
        if not features.size:
            return solution
        logger.info("Reading the data again for the loadings of features of near-zero weight.")
        vectors = solution.spectrum.vectors[:, : self.criterion.count_required(solution)]
        products = self._multiply(solution.moments, solution.scaling, vectors, FLOAT64, "Loadings")
        return replace(solution, low_weight_products=products[features])


def _build_spectrum(
    ritz: Ritz, moments: CenteredMoments, scaling: Scaling, dtype: DType
) -> Spectrum:
    """Return the Ritz values with their rounding errors, and without vectors."""
    precision = max(moments.precision, FLOAT64_PRECISION if dtype == FLOAT64 else FLOAT32_PRECISION)
    noise = np.full(ritz.values.size, ritz.noise.max())
    noise[: ritz.noise.size] = ritz.noise
    if ritz.size < _MIN_MEASURED_ORDER:
        noise += precision * ritz.values[0]
    errors = estimate_relative_rounding(precision) * ritz.values + 2 * noise
    errors += estimate_eigh_error(ritz.values, ritz.size)
    total = moments.weight * float(scaling.rms @ scaling.rms)
    return Spectrum(ritz.values, np.empty((ritz.size, 0)), errors, total, precision)


SOLVER = KrylovSolver
