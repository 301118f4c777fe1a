"""Orchestration of a fit: plan, fit the steps, solve, and impute."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from itertools import islice

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import label_feature_errors
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import UNKNOWN, Schema
from chunkpca._execution import resources
from chunkpca._execution.checkpoint import Checkpoint, compute_digest
from chunkpca._execution.engine import Engine
from chunkpca._execution.rechunk import rechunk_to_rows
from chunkpca._io.weights import resolve_feature_weights
from chunkpca._math.arrays import FLOAT64, Array
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.moments import CenteredMoments
from chunkpca._solvers.base import Plan, Problem, logger, select_initial_dtype
from chunkpca._solvers.convergence import ConvergenceCriterion, check_component_count, check_range
from chunkpca._solvers.covariance import solve_moments
from chunkpca._solvers.imputation import iterate_imputation
from chunkpca._solvers.krylov import NotConvergedError
from chunkpca._solvers.planner import (
    SOLVERS,
    create_plan,
    limit_regression_cells,
    requires_row_pass,
)
from chunkpca._solvers.reductions import MomentsReduction
from chunkpca._solvers.regression import count_trailing_regressions, estimate_regression_errors
from chunkpca._solvers.settings import Settings, SolverName
from chunkpca._storage.location import PathLike
from chunkpca.steps._pipeline import FittedPipeline, fit_pipeline, plan_prepared_dataset
from chunkpca.steps._regression import CellLimitError


@dataclass(frozen=True)
class FitResult:
    """The fitted steps and components, and how they were computed."""

    pipeline: FittedPipeline
    decomposition: Decomposition
    moments: CenteredMoments
    solver: SolverName
    n_passes: int
    scores: Array | None  # the principal scores of the rows, if they are a by-product of the solver


def fit_dataset(raw: Dataset, settings: Settings, checkpoint: PathLike | None) -> FitResult:
    """Fit `raw`. Restart with fewer threads if `RegressOut` finds more groups than planned."""
    while True:
        try:
            with _open_problem(raw, settings.limit_to_cluster(raw), checkpoint) as problem:
                return _fit_problem(problem)
        except CellLimitError as error:
            if settings.n_jobs == 1 or not raw.provenance.is_repeatable:
                raise
            logger.info("Restarting with fewer threads. %s", error)
        settings = replace(settings, n_jobs=max(settings.n_jobs // 4, 1))


def accumulate_moments(
    rows: Dataset, settings: Settings, checkpoint: PathLike | None = None
) -> CenteredMoments:
    """Compute the moments of prepared `rows` in exactly one pass, in float64."""
    settings = settings.limit_to_cluster(rows)
    single_pass = replace(rows, provenance=Provenance(StorageKind.ITERATOR, rows.provenance.files))
    plan = create_plan(single_pass, replace(settings, prepare=()))
    reduction = MomentsReduction(rows.schema.n_features, settings.effective_missing)
    with (
        _open_engine(rows, settings, plan, checkpoint) as engine,
        rechunk_to_rows(rows, settings.max_block_bytes, engine) as full_rows,
        label_feature_errors(rows.schema.features),
    ):
        moments = engine.reduce(full_rows, reduction, "Accumulating")
    check_range(moments)
    return moments


def decompose_moments(moments: CenteredMoments, criterion: ConvergenceCriterion) -> Decomposition:
    """Compute the components from `moments`, without reading any data."""
    criterion.check_moments(moments)
    return criterion.build_model(solve_moments(moments, criterion))


def resolve_prepared_weights(pipeline: FittedPipeline, settings: Settings) -> Array | None:
    """Return one weight per prepared feature. `feature_weight` may refer to the raw features."""
    feature_weight, indices = settings.feature_weight, pipeline.selected_indices
    if indices is None or isinstance(feature_weight, str):
        return resolve_feature_weights(feature_weight, pipeline.features)
    with suppress(ValueError):
        return resolve_feature_weights(feature_weight, pipeline.features)
    weights = resolve_feature_weights(feature_weight, pipeline.input_features)
    return None if weights is None else weights[indices]


@contextmanager
def _open_problem(raw: Dataset, settings: Settings, path: PathLike | None) -> Iterator[Problem]:
    """Plan the fit, start its engine, rechunk, and fit the steps that precede the solver."""
    schema = plan_prepared_dataset(raw, settings.prepare).schema
    _check_settings(schema, settings)
    plan = create_plan(raw, settings)
    # Validate the feature weights before any pass, unless the steps change the features.
    keeps_features = schema.features is raw.schema.features
    weights = None
    if keeps_features:
        weights = resolve_feature_weights(settings.feature_weight, raw.schema.features)
    # A checkpoint depends on the values of the weights, which may come from a file or a graph.
    resolved_settings = settings if weights is None else replace(settings, feature_weight=weights)
    with ExitStack() as stack:
        engine = stack.enter_context(_open_engine(raw, resolved_settings, plan, path))
        may_reread = settings.missing == "impute" or count_trailing_regressions(settings.prepare)
        if plan.passes > 1 or may_reread:
            raw = engine.add_checksum(raw)
        if SOLVERS[plan.solver].reads_columns:
            raw, plan = _replan_with_row_count(raw, settings, engine)
        _log_plan(plan, schema.n_features, settings)

        solver = SOLVERS[plan.solver]
        steps, fused_steps = solver.split_steps(limit_regression_cells(plan, raw, settings))
        if requires_row_pass(solver, settings):
            raw = stack.enter_context(rechunk_to_rows(raw, settings.max_block_bytes, engine))
        pipeline = fit_pipeline(steps, raw, settings.effective_missing, engine)
        if not keeps_features:
            weights = resolve_prepared_weights(pipeline, settings)
        rtol = settings.get_rtol(schema.dtype)
        criterion = ConvergenceCriterion(settings, weights, rtol, pipeline.states)
        dtype = select_initial_dtype(plan_prepared_dataset(raw, settings.prepare), settings)
        with label_feature_errors(pipeline.features):
            yield Problem(raw, pipeline, fused_steps, criterion, plan, engine, dtype)


def _fit_problem(problem: Problem) -> FitResult:
    problem, result = _solve(problem)
    model, scores = result.decomposition, result.scores
    has_missing = result.moments.observed_weights is not None
    if has_missing and problem.criterion.settings.missing == "impute":
        model = iterate_imputation(problem, model, lambda imputed: _solve(imputed)[1].decomposition)
        observed_weight = result.moments.feature_counts[model.scaling.present].mean()
        model = replace(model, imputed_fraction=float(1 - observed_weight / result.moments.weight))
        scores = None
    errors = model.errors + estimate_regression_errors(problem, model)
    model = replace(model, errors=np.minimum(errors, 1))
    return replace(result, decomposition=model, scores=scores, n_passes=problem.engine.pass_count)


def _solve(problem: Problem) -> tuple[Problem, FitResult]:
    """Run the solver. Also return `problem` with the solver that succeeded and all steps fitted."""
    try:
        solution = SOLVERS[problem.plan.solver](problem).solve()
    except NotConvergedError as error:
        problem = _replan_with_other_solver(problem, error)
        logger.info("Switching to the %s solver. %s", problem.plan.solver, error)
        solution = SOLVERS[problem.plan.solver](problem).solve()
    problem = problem.with_fitted_states(solution.states)
    pipeline, model = problem.pipeline, problem.criterion.build_model(replace(solution, states=()))
    step_errors = pipeline.estimate_rounding_errors(
        model.scaling, model.variances, model.components, FLOAT64
    )
    model = replace(model, errors=np.minimum(model.errors + step_errors * model.inverse_stds**2, 1))

    scores, count = None, model.variances.size
    if solution.scores is not None and model.rank >= count:
        # The model may have flipped the signs of the solver's vectors.
        overlaps = np.einsum("kd,dk->k", model.components, solution.spectrum.vectors[:, :count])
        scores = solution.scores[:, :count] * np.sign(overlaps)
    solver, n_passes = problem.plan.solver, problem.engine.pass_count
    return problem, FitResult(pipeline, model, solution.moments, solver, n_passes, scores)


def _check_settings(schema: Schema, settings: Settings) -> None:
    is_weighted = schema.weights is not None or schema.weight_column is not None
    n_rows = None if is_weighted or schema.n_rows == UNKNOWN else schema.n_rows
    check_component_count(settings.n_components, n_rows, schema.n_features)
    if settings.missing == "impute" and settings.fixed_count is None:
        raise ValueError(
            "missing='impute' predicts missing values from a fixed number of components. Pass a "
            f"count as `n_components`; got {settings.n_components!r}."
        )


def _replan_with_row_count(
    raw: Dataset, settings: Settings, engine: Engine
) -> tuple[Dataset, Plan]:
    counted = engine.count_rows(raw)
    check_component_count(None, counted.schema.n_rows, counted.schema.n_features)
    plan = create_plan(counted, settings)
    engine.worker_count = plan.workers
    return counted if SOLVERS[plan.solver].reads_columns else raw, plan


def _replan_with_other_solver(problem: Problem, error: NotConvergedError) -> Problem:
    """Select the cheapest other solver that fits in `memory`, or raise `error`."""
    counted, plans = problem.engine.count_rows(problem.raw), []
    for name in SOLVERS.keys() - {problem.plan.solver}:
        with suppress(MemoryError):
            plans.append(create_plan(counted, replace(problem.criterion.settings, solver=name)))
    if not plans:
        raise error
    plan = min(plans, key=lambda plan: (plan.flops, plan.solver))
    problem.engine.worker_count = plan.workers
    return replace(problem, raw=counted, plan=plan)


def _log_plan(plan: Plan, n_features: int, settings: Settings) -> None:
    if settings.solver != "auto":
        reason = "it was requested"
    elif SOLVERS[plan.solver].keeps_covariance:
        reason = f"the covariance of {n_features:,} features fits in `memory`"
    else:
        reason = f"it is the cheapest for {n_features:,} features within `memory`"
    message = "Using the %s solver, because %s. Passes planned: %d."
    logger.info(message, plan.solver, reason, plan.passes)


@contextmanager
def _open_engine(
    dataset: Dataset, settings: Settings, plan: Plan, path: PathLike | None
) -> Iterator[Engine]:
    """Create an engine with a checkpoint at `path`: saved on failure, and removed on success."""
    engine, schema = Engine(plan.workers, settings.progress), dataset.schema
    order = schema.n_rows if SOLVERS[plan.solver].reads_columns else schema.n_features
    # The rounding of threaded BLAS depends on its thread count, and so on the CPU affinity.
    is_single_threaded = order <= resources.MAX_SINGLE_THREADED_ORDER
    with resources.limit_blas_threads() if is_single_threaded else nullcontext():
        if path is None:
            yield engine
            return
        identity = _compute_fit_digest(dataset, settings, plan)
        engine.checkpoint = checkpoint = Checkpoint(path, dataset.provenance.files, identity)
        try:
            yield engine
        except BaseException:
            with suppress(OSError):
                checkpoint.save()
            raise
        checkpoint.remove()


def _compute_fit_digest(dataset: Dataset, settings: Settings, plan: Plan) -> str:
    """Hash everything that determines the result or its order of summation."""
    from importlib.metadata import version  # This import takes as long as a small fit.

    provenance, schema = dataset.provenance, dataset.schema
    if not provenance.is_repeatable:
        raise ValueError("An iterator cannot be resumed. Pass a callable that returns one.")
    fingerprint = provenance.compute_fingerprint()
    if fingerprint is None:
        raise ValueError(
            "A checkpoint cannot detect changes to this input, because its store does not list "
            "its files with their versions. Omit `checkpoint`, or download the data."
        )
    ignored = {field.name for field in fields(resources.Resources)}
    parameters = {name: value for name, value in vars(settings).items() if name not in ignored}
    data = (fingerprint, provenance.options, schema.samples.shape, schema.features, schema.dtype)
    order = (plan.solver, plan.block_shape, len(dataset.partitions), resources.uses_dask(dataset))
    metadata = compute_digest((parameters, data, schema.weights, order, version("chunkpca")))
    return compute_digest([metadata, *_compute_block_digests(dataset)])


def _compute_block_digests(dataset: Dataset) -> Iterator[str]:
    """Hash all blocks of data that exists only in this process, and otherwise the first block."""
    provenance = dataset.provenance
    is_unnamed_handle = provenance.kind is StorageKind.HANDLE and not provenance.files
    limit = None if provenance.kind is StorageKind.MEMORY or is_unnamed_handle else 1
    partitions = dataset.partitions[:limit]
    if provenance.graph is None:
        return map(_compute_block_digest, islice(dataset.read_blocks(partitions), limit))
    sample = replace(dataset, partitions=partitions, schema=replace(dataset.schema, weights=None))
    return Engine(1).map(sample, _compute_block_digest, "Checking")


def _compute_block_digest(block: Block) -> str:
    return compute_digest((block.values, block.covariates, block.weights))
