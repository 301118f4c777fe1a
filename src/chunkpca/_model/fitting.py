"""Create a `Model` from an input, from `Moments`, or incrementally for `partial_fit`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from chunkpca._data.block import Block, concatenate_blocks
from chunkpca._data.dataset import Dataset
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import Axes
from chunkpca._execution.resources import limit_blas_threads
from chunkpca._io.detection import is_paths
from chunkpca._io.opening import open_dataset
from chunkpca._io.targets import TargetLike, resolve_target
from chunkpca._io.weights import attach_sample_weights, open_weights_file
from chunkpca._math.arrays import FLOAT64, Array
from chunkpca._math.moments import CenteredMoments
from chunkpca._model.model import Model, Omissions
from chunkpca._model.moments import Moments, accumulate_input, open_moments_input, reject_imputation
from chunkpca._model.transform import open_raw_input, prepare_small_array
from chunkpca._solvers.base import Plan
from chunkpca._solvers.convergence import ConvergenceCriterion, check_component_count
from chunkpca._solvers.fit import (
    accumulate_moments,
    decompose_moments,
    fit_dataset,
    resolve_prepared_weights,
)
from chunkpca._solvers.planner import create_plan
from chunkpca._solvers.reductions import MomentsReduction
from chunkpca._solvers.settings import Settings
from chunkpca._storage.location import PathLike
from chunkpca.steps import Select
from chunkpca.steps._pipeline import FittedPipeline, get_covariate_names, reject_trainable_steps

_MAX_REPORTED_FEATURES = 10
# Small batches are buffered up to these limits, because each merge of moments is O(d²).
_MAX_BUFFER_ROWS = 4096
_MAX_BUFFER_BYTES = 2**25
_MAX_BUFFERED_MAGNITUDE = 1e100  # whose square cannot overflow in a sum


def open_fit_input(X: object, settings: Settings, passthrough: bool = False) -> Dataset:
    """Open the raw input of a fit, with the covariates that the steps need."""
    covariate_names = get_covariate_names(settings.prepare)
    dataset = open_dataset(X, read_passthrough=passthrough, covariate_names=covariate_names)
    for step in settings.prepare:
        if isinstance(step, Select):  # The planner counts its names before they are resolved.
            step.validate_names(dataset.schema.features)
    return dataset


def plan_fit(X: object, settings: Settings, few_passes: bool = False) -> Plan:
    """Return the plan for fitting `X`, from its metadata alone."""
    return create_plan(open_fit_input(X, settings), settings, few_passes)


def check_scores_target(
    dataset: Dataset, sample_weight: object, out: TargetLike, overwrite: bool
) -> None:
    """Raise before a fit if the scores of `dataset` cannot be written to `out`."""
    if is_paths(sample_weight):
        files = dataset.provenance.files + open_weights_file(sample_weight).provenance.files
        dataset = replace(dataset, provenance=replace(dataset.provenance, files=files))
    resolve_target(out, overwrite, dataset)


def fit_model(
    X: object, settings: Settings, sample_weight: object = None, checkpoint: PathLike | None = None
) -> Model:
    """Fit a model to `X`, which is any input or a `Moments`."""
    return fit_with_scores(X, settings, sample_weight, checkpoint)[0]


def fit_with_scores(
    X: object, settings: Settings, sample_weight: object = None, checkpoint: PathLike | None = None
) -> tuple[Model, Array | None]:
    """Fit a model, and also return the principal scores of `X` if the solver computed them."""
    if isinstance(X, Moments):
        _reject_sample_weight(sample_weight)
        return _fit_moments(X, settings, pass_count=0, sample_axis_count=None), None
    dataset = attach_sample_weights(open_fit_input(X, settings), sample_weight)
    schema, result = dataset.schema, fit_dataset(dataset, settings, checkpoint)
    # Imputed values depend on the model, so their covariance cannot be updated.
    is_updatable = not result.moments.diagonal_only and settings.missing != "impute"
    model = Model(
        pipeline=replace(result.pipeline, source_options=schema.source_options),
        decomposition=result.decomposition,
        settings=settings,
        solver=result.solver,
        n_passes=result.n_passes,
        centered_moments=result.moments if is_updatable else None,
        omissions=_find_omissions(
            result.moments, result.pipeline.features, schema.excluded_columns
        ),
        sample_axis_count=len(schema.samples.shape),
    )
    return model, result.scores


def _fit_moments(
    moments: Moments, settings: Settings, pass_count: int, sample_axis_count: int | None
) -> Model:
    pipeline, centered_moments = moments.pipeline, moments.centered_moments
    return Model(
        pipeline=pipeline,
        decomposition=decompose_moments(centered_moments, _create_criterion(pipeline, settings)),
        settings=replace(settings, prepare=pipeline.steps),
        solver="covariance",
        n_passes=pass_count,
        centered_moments=centered_moments,
        omissions=_find_omissions(centered_moments, pipeline.features, {}),
        sample_axis_count=sample_axis_count,
    )


def _create_criterion(pipeline: FittedPipeline, settings: Settings) -> ConvergenceCriterion:
    """Return the criterion for a fit from moments, or raise if `settings` do not allow one."""
    if settings.solver not in ("auto", "covariance"):
        raise ValueError(
            f"A fit from moments needs solver='covariance' or 'auto'; got {settings.solver!r}."
        )
    if settings.prepare and settings.prepare != pipeline.steps:
        raise ValueError(
            f"The moments have the steps {list(pipeline.steps)}, but `prepare` is "
            f"{list(settings.prepare)}. Use the same steps for both."
        )
    reject_imputation(settings)
    check_component_count(settings.n_components, None, pipeline.features.size)
    feature_weight = resolve_prepared_weights(pipeline, settings)
    return ConvergenceCriterion(
        settings, feature_weight, settings.get_rtol(FLOAT64), pipeline.states
    )


def _reject_sample_weight(sample_weight: object) -> None:
    if sample_weight is not None:
        raise ValueError("sample_weight cannot be applied to a Moments. Pass it to moments().")


def _find_omissions(
    moments: CenteredMoments, features: Axes, excluded_columns: Mapping[str, str]
) -> Omissions:
    missing_counts = {}
    if moments.missing_counts is not None:
        counts = moments.missing_counts * moments.present
        for index in np.argsort(-counts, kind="stable")[:_MAX_REPORTED_FEATURES].tolist():
            if counts[index]:
                missing_counts[str(features.get_label(index))] = int(counts[index])
    empty_count = int(np.count_nonzero(~moments.present))
    return Omissions(dict(excluded_columns), empty_count, moments.n_dropped, missing_counts)


class NoMomentsError(ValueError, AttributeError):
    """A model has no moments. As an AttributeError, it makes `hasattr(pca, "moments_")` false."""


def get_model_moments(model: Model) -> Moments:
    """Return the moments that `model` was fitted from, or raise `NoMomentsError`."""
    if model.settings.missing == "impute":
        reason = "its imputed values depend on all rows. Fit it again to all rows"
    elif model.centered_moments is not None:
        return Moments(model.centered_moments, model.pipeline)
    elif model.solver == "covariance":
        reason = "it was saved without its moments. Fit it again, and save with moments=True"
    else:
        reason = (
            f"the {model.solver} solver does not compute the covariance. "
            "Fit with solver='covariance'"
        )
    raise NoMomentsError(f"This model has no moments to read or update, because {reason}.")


@dataclass(frozen=True, eq=False)
class IncrementalState:
    """The immutable state between calls of `partial_fit`. The model is solved on first use."""

    accumulated: Moments
    settings: Settings
    sample_axis_count: int | None = None
    buffer: tuple[Block, ...] = ()  # small batches that are not yet in `accumulated`
    buffered_row_count: int = 0

    @property
    def pipeline(self) -> FittedPipeline:
        return self.accumulated.pipeline

    @cached_property
    def moments(self) -> Moments:
        """The moments of all rows, including the buffered ones."""
        if not self.buffer:
            return self.accumulated
        missing = self.accumulated.centered_moments.missing
        reduction = MomentsReduction(self.pipeline.features.size, missing)
        with limit_blas_threads():
            return self.accumulated + Moments(reduction.fold(iter(self.buffer)), self.pipeline)

    @cached_property
    def model(self) -> Model:
        return _fit_moments(self.moments, self.settings, 1, self.sample_axis_count)


FittedState: TypeAlias = Model | IncrementalState


def read_increment(
    state: FittedState | None, X: object, settings: Settings, sample_weight: object = None
) -> IncrementalState | Block:
    """Read `X` for `add_increment`: as a state with its moments, or as a block if it is small."""
    reject_imputation(settings)
    if state is not None:
        reject_trainable_steps(state.pipeline.steps, "partial_fit", "Call fit on all the rows.")
        state = _to_incremental_state(state)
    if isinstance(X, Moments):
        _reject_sample_weight(sample_weight)
        return IncrementalState(X, settings)
    if state is None:
        dataset = open_moments_input(X, settings, sample_weight)
        moments = accumulate_input(dataset, settings)
        return IncrementalState(moments, settings, len(dataset.schema.samples.shape))
    pipeline = state.pipeline
    rows = prepare_small_array(pipeline, X) if sample_weight is None else None
    if rows is not None and _can_buffer(rows, state, settings):
        return Block(rows.copy())
    dataset = attach_sample_weights(open_raw_input(pipeline, X), sample_weight)
    if not pipeline.steps and _is_small_batch(dataset):
        rows = concatenate_blocks(list(dataset.read_blocks())).values
        if _can_buffer(rows, state, settings):
            return Block(rows.copy(), weights=dataset.schema.weights)
    centered_moments = accumulate_moments(pipeline.transform_dataset(dataset), settings)
    return IncrementalState(Moments(centered_moments, pipeline), settings)


def add_increment(
    state: FittedState | None, increment: IncrementalState | Block, settings: Settings
) -> IncrementalState:
    """Return `state` with the rows of `increment`, or raise if `settings` cannot be solved."""
    if state is None:
        assert isinstance(increment, IncrementalState)
        _create_criterion(increment.pipeline, settings)
        return increment
    state = _to_incremental_state(state)
    axis_count = state.sample_axis_count
    if isinstance(increment, Block):
        row_count = state.buffered_row_count + increment.n_rows
        buffer = (*state.buffer, increment)
        state = IncrementalState(state.accumulated, settings, axis_count, buffer, row_count)
        buffer_bytes = row_count * increment.values[0].nbytes
        if row_count >= _MAX_BUFFER_ROWS or buffer_bytes >= _MAX_BUFFER_BYTES:
            state = IncrementalState(state.moments, settings, axis_count)
    else:
        total = _set_policy(state.moments, settings) + _set_policy(increment.moments, settings)
        state = IncrementalState(total, settings, axis_count)
    _create_criterion(state.pipeline, settings)
    return state


def _to_incremental_state(state: FittedState) -> IncrementalState:
    if isinstance(state, IncrementalState):
        return state
    # Solving again from the moments would silently discard a rotation or a truncation.
    if state.decomposition.rotation or state.decomposition.is_truncated:
        raise ValueError(
            "Rows cannot be added to a rotated or truncated model. Call partial_fit on the "
            "original model, or fit a PCA to pca.moments_ + moments(X). Then rotate or truncate "
            "the result."
        )
    return IncrementalState(get_model_moments(state), state.settings, state.sample_axis_count)


def _set_policy(moments: Moments, settings: Settings) -> Moments:
    centered_moments = replace(moments.centered_moments, missing=settings.effective_missing)
    return Moments(centered_moments, moments.pipeline)


def _is_small_batch(dataset: Dataset) -> bool:
    schema = dataset.schema
    return (
        dataset.provenance.kind is StorageKind.MEMORY
        and len(dataset.partitions) == 1
        and 0 < schema.n_rows < _MAX_BUFFER_ROWS
        and schema.weight_column is None
        and schema.density is None
    )


def _can_buffer(rows: Array, state: IncrementalState, settings: Settings) -> bool:
    """Return whether accumulating `rows` later cannot fail. NaN fails the range check."""
    limit, moments = _MAX_BUFFERED_MAGNITUDE, state.accumulated.centered_moments
    is_in_range = -limit < float(rows.min()) <= float(rows.max()) < limit
    return bool(is_in_range and moments.missing == settings.missing and moments.present.all())
