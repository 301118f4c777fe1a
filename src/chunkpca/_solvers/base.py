"""The `Solver` base class, with its inputs for planning (`Workload`) and solving (`Problem`)."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from chunkpca._data.dataset import Dataset
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import UNKNOWN
from chunkpca._execution.engine import Engine
from chunkpca._execution.rechunk import estimate_row_cost
from chunkpca._execution.resources import format_bytes
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType
from chunkpca._math.krylov import get_block_width
from chunkpca._math.moments import CenteredMoments, is_valid_precision
from chunkpca._math.rounding import FLOAT32_PRECISION
from chunkpca._math.scaling import Scaling
from chunkpca._solvers.convergence import ConvergenceCriterion, Solution
from chunkpca._solvers.settings import Settings, SolverName
from chunkpca.steps._base import State, Step
from chunkpca.steps._pipeline import FittedPipeline, plan_prepared_dataset

_READ_FLOPS_PER_BYTE = 30
_WORKER_OVERHEAD_BYTES = 2**20
# Assumed where metadata does not determine them.
_DEFAULT_COMPONENT_COUNT = 48
_DEFAULT_ROW_COUNT = 1024
# For a cheaper pass or a tighter `rtol`, float32 is not worth trying.
_MIN_FLOAT32_FLOPS = 2**26
_MIN_FLOAT32_RTOL = 2e-6
# Products of numbers in this interval neither overflow nor underflow in float32.
_FLOAT32_RANGE = (1e-10, 1e10)

logger = logging.getLogger("chunkpca")


@dataclass(frozen=True)
class Plan:
    """The solver and resources of a fit, derived from metadata only.

    Attributes
    ----------
    solver : str
        "covariance", "gram" or "krylov".
    passes : int
        Reads of the data, including those for the steps. If rounding errors exceed `rtol`, the
        fit takes one or two more.
    block_shape : tuple of int
        The rows and features that a worker holds at a time.
    workers : int
        Threads on this machine.
    peak_memory : int
        Bytes of working memory, beyond Python and its libraries.
    guesses : tuple of str
        Quantities that metadata does not determine. If there are any, the figures are estimates.
    """

    solver: SolverName
    passes: int
    block_shape: tuple[int, int]
    workers: int
    peak_memory: int
    flops: float = field(repr=False)
    guesses: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"solver       {self.solver}",
            f"passes       {'about ' if self.guesses else ''}{self.passes}",
            f"block shape  {self.block_shape[0]:,} x {self.block_shape[1]:,}",
            f"workers      {self.workers}",
            f"peak memory  {format_bytes(self.peak_memory)}",
        ]
        return "\n".join(lines + [f"guessed      {guess}" for guess in self.guesses])


class Workload:
    """The sizes of the prepared data, from which a solver estimates its `Cost`."""

    def __init__(self, raw: Dataset, settings: Settings) -> None:
        prepared = plan_prepared_dataset(raw, settings.prepare)
        schema, row_cost = prepared.schema, estimate_row_cost(raw, settings.max_block_bytes)
        self.raw, self.prepared, self.settings = raw, prepared, settings
        self.n_rows = _DEFAULT_ROW_COUNT if schema.n_rows == UNKNOWN else schema.n_rows
        self.n_features, self.density = schema.n_features, schema.density
        self.dtype = select_initial_dtype(prepared, settings)
        self.is_dask_graph = raw.provenance.kind is StorageKind.GRAPH
        self.block_rows = min(prepared.max_block_rows, row_cost.block_rows)
        # The memory of one worker, to read and prepare a block of rows.
        self.block_bytes = row_cost.block_bytes + prepared.block_bytes - raw.block_bytes
        self.row_copy_count = row_cost.copy_count
        # The arithmetic that takes as long as reading the data once.
        self.read_flops = _READ_FLOPS_PER_BYTE * self.n_rows * schema.row_bytes
        # The cost of an operation in `dtype`, relative to float64.
        self.flop_cost = self.dtype.itemsize / 8

    @property
    def component_count(self) -> int:
        """The number of components, or an estimate if it depends on the data."""
        requested, max_count = self.settings.n_components, min(self.n_rows, self.n_features)
        if isinstance(requested, int):
            return requested
        return max_count if requested in (None, "mle") else min(_DEFAULT_COMPONENT_COUNT, max_count)

    def estimate_eigen_flops(self, order: int) -> float:
        """Estimate the cost of `solve_matrix` for a matrix of that `order`."""
        eigh_flops, count = 8 * float(order) ** 3, self.settings.fixed_count
        if count is None:
            return eigh_flops
        return min(eigh_flops, 60 * order**2 * get_block_width(count, order))


@dataclass(frozen=True)
class Cost:
    """The resources that a solver needs, independent of the number of workers."""

    passes: int
    block_shape: tuple[int, int]
    flops: float
    worker_bytes: float  # per worker, during a pass
    shared_bytes: float  # for all workers, during a pass
    solve_bytes: float  # between passes
    setup_bytes: float = 0  # per worker, while rechunking or fitting steps
    guesses: tuple[str, ...] = ()

    def estimate_peak_bytes(self, worker_count: int) -> int:
        """Estimate the peak memory with `worker_count` threads."""
        pass_bytes = self.shared_bytes + worker_count * (self.worker_bytes + _WORKER_OVERHEAD_BYTES)
        return int(max(pass_bytes, self.solve_bytes, worker_count * self.setup_bytes))


@dataclass(frozen=True, eq=False)
class Problem:
    """The data, steps and convergence criterion of one fit."""

    raw: Dataset
    pipeline: FittedPipeline  # the steps that are fitted already
    fused_steps: tuple[Step, ...]  # the remaining steps, which the solver fits in its own passes
    criterion: ConvergenceCriterion
    plan: Plan
    engine: Engine
    dtype: DType  # the arithmetic to try first

    def prepare_rows(self, dtype: DType) -> Dataset:
        """Apply the fitted steps, which may compute in `dtype`."""
        return self.pipeline.transform_dataset(self.raw, dtype)

    def with_fitted_states(self, states: tuple[State, ...]) -> "Problem":
        """Move `fused_steps` into `pipeline`, with their fitted `states`."""
        pipeline = self.pipeline
        for step, state in zip(self.fused_steps, states, strict=True):
            pipeline = pipeline.with_step(step, state)
        criterion = replace(self.criterion, states=pipeline.states)
        return replace(self, pipeline=pipeline, fused_steps=(), criterion=criterion)


class Solver(ABC):
    """An algorithm for the leading eigenpairs of a `Problem`, with error estimates.

    `solve` tries the cheapest arithmetic first, and escalates until the criterion is met: float32
    products, float64 products, and finally a pass over the data rotated by the eigenvectors.

    Attributes
    ----------
    keeps_covariance : bool
        Whether it computes the full covariance in one pass, as iterators and "mle" require.
    is_iterative : bool
        Whether its number of passes depends on convergence.
    reads_columns : bool
        Whether it reads blocks of full columns, and so requires the number of rows.
    """

    keeps_covariance: ClassVar[bool] = False
    is_iterative: ClassVar[bool] = False
    reads_columns: ClassVar[bool] = False

    def __init__(self, problem: Problem) -> None:
        self.problem, self.engine = problem, problem.engine
        self.criterion, self.settings = problem.criterion, problem.criterion.settings

    @staticmethod
    @abstractmethod
    def estimate_cost(workload: Workload) -> Cost:
        """Estimate the passes, arithmetic and memory of `solve`."""

    @staticmethod
    def count_fused_steps(steps: Sequence[Step]) -> int:
        """Count the trailing `steps` that this solver fits within its own passes."""
        return 0

    @classmethod
    def split_steps(cls, steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
        """Split `steps` into those that are fitted before this solver, and the fused ones."""
        index = len(steps) - cls.count_fused_steps(steps)
        return steps[:index], steps[index:]

    @abstractmethod
    def solve_in_dtype(self, dtype: DType) -> Solution | None:
        """Solve with products in `dtype` or better. Return None if `dtype` is insufficient."""

    @abstractmethod
    def refine(self, solution: Solution) -> Solution:
        """Solve again in float64, on the data rotated by the vectors of `solution`."""

    def solve(self) -> Solution:
        """Solve with as many passes as `rtol` requires and the input allows."""
        solution = self.solve_in_dtype(self.problem.dtype)
        if self.problem.dtype != FLOAT64 and self._requires_float64(solution):
            rtol = self.criterion.rtol
            logger.info("Restarting in float64: float32 cannot reach rtol=%g on this data.", rtol)
            del solution
            solution = self.solve_in_dtype(FLOAT64)
        if solution is None:
            raise ValueError("The values are so large that their products overflow. Rescale them.")
        if self.criterion.is_met(solution) or not self.problem.raw.provenance.is_repeatable:
            return solution
        logger.info("Reading the data again to refine the smallest variances.")
        return self.refine(solution)

    def _requires_float64(self, solution: Solution | None) -> bool:
        if solution is None:
            return True
        if not solution.spectrum.is_float32:
            return False
        # Only a full covariance applies the row weights and feature scales in float64.
        moments = solution.moments
        if moments.diagonal_only and not is_in_float32_range(moments, solution.scaling):
            return True
        return not self.criterion.is_met(solution)

    def add_step_errors(self, solution: Solution, dtype: DType) -> Solution:
        """Add the rounding errors of the steps, if they computed in float32."""
        if dtype != FLOAT32 or not self.problem.pipeline.supports_float32:
            return solution
        return self.add_float32_errors(solution, solution.spectrum.vectors.T)

    def add_float32_errors(self, solution: Solution, components: Array | None) -> Solution:
        """Add the errors of float32 steps along `components`, or along the worst direction.

        The solution then counts as float32, whatever the dtype of its products.
        """
        spectrum, moments = solution.spectrum, solution.moments
        pipeline = self.problem.with_fitted_states(solution.states).pipeline
        variances = np.maximum(spectrum.values, 0) / moments.weight
        errors = pipeline.estimate_rounding_errors(solution.scaling, variances, components, FLOAT32)
        precision = max(spectrum.precision, FLOAT32_PRECISION)
        if not spectrum.is_float32:
            moments = replace(moments, precision=precision)
        spectrum = replace(spectrum.add_errors(moments.weight * errors), precision=precision)
        return replace(solution, spectrum=spectrum, moments=moments)


def select_initial_dtype(prepared: Dataset, settings: Settings) -> DType:
    """Return float32 if it may be accurate enough and saves time, and otherwise float64."""
    schema = prepared.schema
    n_rows, n_features = schema.n_rows, schema.n_features
    use_float32 = (
        prepared.provenance.is_repeatable
        and n_rows > 0
        and n_rows * n_features * min(n_rows, n_features) >= _MIN_FLOAT32_FLOPS
        and settings.get_rtol(schema.dtype) >= _MIN_FLOAT32_RTOL
        and np.can_cast(schema.dtype, FLOAT32)
    )
    return FLOAT32 if use_float32 else FLOAT64


def is_in_float32_range(moments: CenteredMoments, scaling: Scaling) -> bool:
    """Return whether the row weights and the scaled values can be multiplied in float32."""
    low, high = _FLOAT32_RANGE
    magnitudes = (moments.weight / moments.n_rows, float(scaling.rms.max()))
    return is_valid_precision(moments.precision) and all(low < x < high for x in magnitudes)
