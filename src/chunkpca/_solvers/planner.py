"""Selection of a solver and a thread count. The solver never depends on the number of cores."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from typing import get_args

from chunkpca._data.covariates import count_levels
from chunkpca._data.dataset import Dataset
from chunkpca._data.schema import UNKNOWN
from chunkpca._execution.resources import format_bytes
from chunkpca._math.regression import MAX_DENSE_ENTRIES
from chunkpca._solvers.base import Cost, Plan, Solver, Workload
from chunkpca._solvers.gram import CACHE_ENTRIES
from chunkpca._solvers.settings import Settings, SolverName
from chunkpca.steps._base import Step
from chunkpca.steps._pipeline import count_passes, infer_prepared_schema, reject_trainable_steps
from chunkpca.steps._regression import MAX_CELLS, RegressOut

SOLVERS: dict[SolverName, type[Solver]] = {
    name: import_module(f"chunkpca._solvers.{name}").SOLVER for name in get_args(SolverName)
}

# Up to this many features the covariance is preferred, so that `partial_fit` can continue from it.
_MAX_PREFERRED_FEATURES, _MAX_PREFERRED_FEATURES_IF_TALL = 1024, 4096
_DEFAULT_CELL_COUNT = 16
# Copies of the statistics of `RegressOut`: in a worker that merges two states, and queued.
_WORKER_COPIES, _SHARED_COPIES = 8, 3


def create_plan(raw: Dataset, settings: Settings, prefer_direct: bool = False) -> Plan:
    """Return the cheapest plan that fits in `memory`, or raise `MemoryError`.

    With `prefer_direct`, an iterative solver is selected only if no other one fits.
    """
    settings = settings.limit_to_cluster(raw)
    workload, thread_counts = Workload(raw, settings), settings.get_thread_counts(raw)
    candidates, min_peaks = [], []
    for name in _list_applicable_solvers(raw, settings):
        solver = SOLVERS[name]
        cost = _estimate_total_cost(solver, workload)
        for workers in thread_counts:  # in descending order
            peak = cost.estimate_peak_bytes(workers)
            if peak <= settings.memory:
                break
        else:
            min_peaks.append((peak, name))
            continue
        plan = Plan(name, cost.passes, cost.block_shape, workers, peak, cost.flops, cost.guesses)
        if solver.keeps_covariance and _is_covariance_preferred(workload):
            return plan
        flops = cost.flops
        if solver.is_iterative:
            # Its number of passes is uncertain, especially if the component count is.
            flops *= math.inf if settings.fixed_count is None else 2
        candidates.append((prefer_direct and solver.is_iterative, flops, plan))
    if not candidates:
        raise _create_memory_error(workload, *min(min_peaks))
    return min(candidates, key=lambda candidate: candidate[:2])[2]


def requires_row_pass(solver: type[Solver], settings: Settings) -> bool:
    """Return whether any pass of a fit with `solver` reads full rows."""
    steps, _ = solver.split_steps(settings.prepare)
    if not solver.reads_columns or any(step.requires_full_rows for step in steps):
        return True
    return count_passes(steps, settings.effective_missing) > 0


def _is_covariance_preferred(workload: Workload) -> bool:
    n_rows, n_features = workload.prepared.schema.n_rows, workload.n_features
    limit = _MAX_PREFERRED_FEATURES_IF_TALL if n_rows >= n_features else _MAX_PREFERRED_FEATURES
    return n_features <= limit or n_rows == UNKNOWN


def _list_applicable_solvers(raw: Dataset, settings: Settings) -> list[SolverName]:
    names = list(SOLVERS) if settings.solver == "auto" else [settings.solver]
    if not raw.provenance.is_repeatable:
        reason = "Data that can be read only once (an iterator, partial_fit, moments)"
        remedy = "Pass a callable that returns a fresh iterator."
        steps, _ = SOLVERS["covariance"].split_steps(settings.prepare)
        reject_trainable_steps(steps, "an iterator", remedy)
        if settings.missing == "impute":
            raise ValueError(f"missing='impute' reads the data many times. {remedy}")
    elif settings.n_components == "mle":
        reason = "n_components='mle'"
    else:
        return names
    names = [name for name in names if SOLVERS[name].keeps_covariance]
    if not names:
        raise ValueError(f"{reason} needs the full covariance. Use solver='covariance' or 'auto'.")
    return names


def _estimate_total_cost(solver: type[Solver], workload: Workload) -> Cost:
    """Add the cost of rechunking, counting rows and fitting steps to that of `solver`."""
    settings, cost = workload.settings, solver.estimate_cost(workload)
    extra_passes = count_passes(solver.split_steps(settings.prepare)[0], settings.effective_missing)
    guesses = list(cost.guesses)
    if requires_row_pass(solver, settings):
        extra_passes += workload.row_copy_count
        cost = replace(cost, setup_bytes=max(cost.setup_bytes, workload.block_bytes))
    if workload.prepared.schema.n_rows == UNKNOWN and not solver.keeps_covariance:
        extra_passes += solver.reads_columns
        guesses.append("the number of rows")
    if workload.is_dask_graph and workload.density is not None:
        guesses.append("the density of the sparse blocks")
    if settings.missing == "impute":
        guesses.append("the number of passes until the imputed values converge")

    worker_bytes = shared_bytes = 0
    for memory in _estimate_regression_memory(solver, cost.block_shape, workload.raw, settings):
        worker_bytes += memory.design_bytes + memory.cell_count * memory.worker_bytes_per_cell
        shared_bytes += memory.cell_count * memory.shared_bytes_per_cell
        if memory.is_guessed:
            guesses.append("the number of groups")
    return replace(
        cost,
        passes=cost.passes + extra_passes,
        flops=cost.flops + extra_passes * workload.read_flops,
        worker_bytes=cost.worker_bytes + worker_bytes,
        shared_bytes=cost.shared_bytes + shared_bytes,
        solve_bytes=cost.solve_bytes + shared_bytes,
        setup_bytes=cost.setup_bytes + worker_bytes + shared_bytes,
        guesses=tuple(guesses),
    )


@dataclass(frozen=True)
class _RegressionMemory:
    """The memory of one `RegressOut`, which grows with its cells: the combinations of groups."""

    step: RegressOut
    index: int  # in `settings.prepare`
    cell_count: int
    is_guessed: bool
    design_bytes: int  # per worker
    worker_bytes_per_cell: int
    shared_bytes_per_cell: int


def _estimate_regression_memory(
    solver: type[Solver], block_shape: tuple[int, int], raw: Dataset, settings: Settings
) -> list[_RegressionMemory]:
    steps, (block_rows, block_width), estimates = settings.prepare, block_shape, []
    for index, step in enumerate(steps):
        if not isinstance(step, RegressOut):
            continue
        level_counts = [count_levels(raw.schema, name) for name in step.group_names]
        is_guessed = len(level_counts) > 1 or None in level_counts
        cell_count = max((count or _DEFAULT_CELL_COUNT for count in level_counts), default=1)
        cell_count, slope_count = min(cell_count, MAX_CELLS), len(step.linear_names)
        row_entries = block_rows * (12 + 4 * len(level_counts) + 12 * slope_count)
        design_bytes = 8 * (row_entries + 2 * min(block_rows * cell_count, MAX_DENSE_ENTRIES))

        # With missing values, each feature has its own weight and covariate means in each cell.
        feature_bytes = 8 * (2 + slope_count if settings.effective_missing == "mean" else 1)
        width = infer_prepared_schema(raw.schema, steps[:index]).n_features
        shared_bytes = width * feature_bytes
        if solver.reads_columns and index >= len(solver.split_steps(steps)[0]):
            # Only the coefficients outlive a block of columns.
            shared_bytes = 8 * width
            width = min(block_width, CACHE_ENTRIES // max(block_rows, 1) + 1)
        worker_bytes = width * feature_bytes + 32 * (1 + slope_count)
        sizes = (design_bytes, _WORKER_COPIES * worker_bytes, _SHARED_COPIES * shared_bytes)
        estimates.append(_RegressionMemory(step, index, cell_count, is_guessed, *sizes))
    return estimates


def limit_regression_cells(plan: Plan, raw: Dataset, settings: Settings) -> tuple[Step, ...]:
    """Return `settings.prepare`, with each `RegressOut` limited to the cells that fit in memory."""
    estimates = _estimate_regression_memory(SOLVERS[plan.solver], plan.block_shape, raw, settings)
    steps, bytes_per_cell = list(settings.prepare), 0
    for memory in estimates:
        bytes_per_cell += memory.shared_bytes_per_cell + plan.workers * memory.worker_bytes_per_cell
    for memory in estimates:
        extra_cells = (settings.memory - plan.peak_memory) // bytes_per_cell
        steps[memory.index] = memory.step.limit_cells(memory.cell_count + extra_cells)
    return tuple(steps)


def _create_memory_error(workload: Workload, peak_bytes: int, solver: SolverName) -> MemoryError:
    settings, is_repeatable = workload.settings, workload.raw.provenance.is_repeatable
    remedies = ["raise `memory`"]
    if workload.block_bytes > settings.memory / 2:
        remedies.append("store the data in smaller chunks")
    if solver != "covariance" or (is_repeatable and settings.solver == "auto"):
        remedies.append("set n_components to a small count")
    if any(isinstance(step, RegressOut) and step.groups for step in settings.prepare):
        remedies.append("give RegressOut fewer groups")
    if settings.solver != "auto":
        remedies.append("use solver='auto'")
    if not is_repeatable:
        remedies.append("call `fit` on data that can be read again, which needs no d x d matrix")
    return MemoryError(
        f"This fit of {workload.n_features:,} features needs {format_bytes(peak_bytes)} "
        f"({peak_bytes:,} bytes) with the {solver} solver, but `memory` is "
        f"{format_bytes(settings.memory)}. You can {', or '.join(remedies)}, or select fewer "
        "features."
    )
