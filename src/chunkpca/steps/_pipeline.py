"""Sequences of steps: how they are applied to blocks, planned, and fitted in few passes."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import label_feature_errors
from chunkpca._data.operators import Operator, SelectColumns
from chunkpca._data.schema import Axes, Schema, create_column_axes
from chunkpca._execution.engine import Engine
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.kernels import get_kernels
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.scaling import Scaling
from chunkpca.steps._base import FeatureStatistics, State, StatisticsStep, Step, TrainableStep
from chunkpca.steps._elementwise import Log1p, Scale
from chunkpca.steps._selection import MostVariable

# `Scale` computes in float32 only if each mean is within this many standard deviations of zero.
_MAX_FLOAT32_OFFSET = 8
# The limit on the relative error that float32 steps may cause in a score's variance or in Q.
_FLOAT32_TRANSFORM_RTOL = 1e-5
_MAX_WORKING_BYTES = 3 * 2**24

_log = logging.getLogger("chunkpca")


@dataclass(frozen=True, eq=False)
class FittedPipeline:
    """The steps of a model, with their states.

    Attributes
    ----------
    input_features, features : Axes
        The features before and after the steps.
    steps : tuple of Step
        In the user's order. `sort_steps` gives the execution order.
    states : tuple of State
        One per step.
    source_options : mapping
        The options of `source` that define `input_features`.
    """

    input_features: Axes
    features: Axes
    steps: tuple[Step, ...] = ()
    states: tuple[State, ...] = ()
    source_options: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def from_steps(cls, input_features: Axes, steps: Sequence[Step] = ()) -> "FittedPipeline":
        """Return the pipeline of `steps`, none of which is trainable."""
        pipeline = cls(input_features, input_features)
        for step in steps:
            pipeline = pipeline.with_step(step, step.create_state(pipeline.features))
        return pipeline

    def with_step(self, step: Step, state: State) -> "FittedPipeline":
        """Return the pipeline with `step` appended."""
        features = self.features
        if step.selects_features:
            features = features.take(state["chosen"])
        elif (n_features := step.count_output_features(features.size)) != features.size:
            features = create_column_axes(n_features)
        elif not step.preserves_units or step.adds_offset:
            # Residuals have the units of the input, but are a different quantity.
            features = _filter_attributes(features, ("units",) if step.preserves_units else ())
        steps, states = (*self.steps, step), (*self.states, state)
        return replace(self, features=features, steps=steps, states=states)

    @cached_property
    def selected_indices(self) -> Array | None:
        """The input features that remain. None without a selection, or if `Map` changes them."""
        indices = np.arange(self.input_features.size)
        for step, state in zip(self.steps, self.states, strict=True):
            if step.selects_features:
                indices = indices[state["chosen"]]
            elif step.count_output_features(indices.size) != indices.size:
                return None
        return indices if any(step.selects_features for step in self.steps) else None

    @property
    def changes_values(self) -> bool:
        """Whether a step does more than select features."""
        return not all(step.selects_features for step in self.steps)

    def transform_dataset(self, dataset: Dataset, dtype: DType = FLOAT64) -> Dataset:
        """Return `dataset`, which has the input features, with an operator that applies the steps.

        `dtype=FLOAT32` allows steps to compute in float32. The caller must then account for
        `estimate_rounding_errors`.
        """
        if not self.steps:
            return dataset
        planned = plan_prepared_dataset(dataset, self.steps)
        operator = ApplyPipeline(self, np.result_type(dtype, planned.schema.dtype))
        prepared = _limit_block_rows(dataset, self.steps).apply(operator)
        return replace(prepared, block_bytes=planned.block_bytes)

    def apply(self, block: Block, dtype: DType = FLOAT64) -> Block:
        """Apply the steps to `block`. `dtype` is as for `transform_dataset`."""
        if not (np.can_cast(block.values.dtype, FLOAT32) and self.supports_float32):
            dtype = FLOAT64
        for index in sort_steps(self.steps):
            block = _apply_step(self.steps[index], self.states[index], block, dtype)
        return block

    @cached_property
    def _arithmetic_steps(self) -> list[tuple[Step, State]]:
        pairs = zip(self.steps, self.states, strict=True)
        return [(step, state) for step, state in pairs if not step.selects_features]

    @cached_property
    def supports_float32(self) -> bool:
        """Whether the steps may compute in float32."""
        return _is_stable_in_float32(self._arithmetic_steps)

    def estimate_rounding_errors(
        self, scaling: Scaling, variances: Array, components: Array | None, dtype: DType
    ) -> Array:
        """Estimate the absolute error that steps computing in `dtype` cause in each variance.

        Each step rounds a value relative to its magnitude before centering. `components` has one
        row per variance, or is None to assume the worst direction.
        """
        step_count = len(self._arithmetic_steps)
        if not step_count:
            return np.zeros_like(variances)
        offset = _compute_max_offset(*self._arithmetic_steps[-1])
        if dtype == FLOAT32:
            offset = min(offset, _MAX_FLOAT32_OFFSET)
        elif step_count == 1:
            offset = 0  # The subtraction of a nearby mean from an exact value is exact.
        magnitudes = np.hypot(np.hypot(scaling.mean, scaling.std), offset)
        magnitudes *= np.finfo(dtype).eps * step_count * scaling.multiplier
        # All values of a constant feature have the same rounding error.
        squares = np.where(scaling.rms > 0, magnitudes, 0) ** 2
        noise = np.full(variances.size, squares.max())
        if components is not None:
            noise[: len(components)] = np.einsum("kd,kd,d->k", components, components, squares)
        return np.asarray(2 * np.sqrt(noise * variances) + noise)

    def select_dtype(self, model: Decomposition) -> DType:
        """Return float32 if steps in float32 keep the scores and residuals of `model` accurate."""
        if not self.changes_values:
            return FLOAT64
        variances = np.append(model.variances, model.isotropic_variance)
        errors = self.estimate_rounding_errors(model.scaling, variances, model.components, FLOAT32)
        is_accurate = (errors <= _FLOAT32_TRANSFORM_RTOL * variances) | (variances == 0)
        return FLOAT32 if is_accurate.all() else FLOAT64

    def add_feature_moments(self, scaling: Scaling) -> "FittedPipeline":
        """Give each step the moments of its fitted output, inferred from the last step backwards.

        Row-wise steps need them to correct for absent features. `scaling` describes the output
        of the last step.
        """
        order = sort_steps(self.steps)
        input_widths = [self.input_features.size]
        for index in order[:-1]:
            input_widths.append(self.steps[index].count_output_features(input_widths[-1]))
        states = list(self.states)
        moments = np.where(scaling.present, [scaling.mean, scaling.std**2], 0)
        for index in reversed(order):
            step, state = self.steps[index], states[index]
            inferred = np.empty((2, input_widths.pop()))
            with np.errstate(all="ignore"):
                states[index] = step.add_output_moments(state, *moments)
                inferred[0], inferred[1] = step.infer_input_moments(state, *moments)
            if step.selects_features and "mean" not in state:
                inferred[:, state["chosen"]] = moments
            moments = np.where(np.isfinite(inferred), inferred, np.nan)
        return replace(self, states=tuple(states))


@dataclass(frozen=True, eq=False)
class ApplyPipeline(Operator):
    """Apply the steps of `pipeline`, computing in `dtype` where that is accurate."""

    pipeline: FittedPipeline
    dtype: DType

    @property
    def requires_full_rows(self) -> bool:
        for step, state in zip(self.pipeline.steps, self.pipeline.states, strict=True):
            if step.requires_full_rows:
                return True
            if step.selects_features and SelectColumns(state["chosen"]).requires_full_rows:
                return True
        return False

    @property
    def selected_columns(self) -> Array | None:
        return self.pipeline.selected_indices

    def infer_schema(self, schema: Schema) -> Schema:
        # If the steps do not change the features, the dataset's own labels are preserved.
        is_unchanged = self.pipeline.features is self.pipeline.input_features
        features = schema.features if is_unchanged else self.pipeline.features
        return replace(infer_prepared_schema(schema, self.pipeline.steps), features=features)

    def apply(self, block: Block) -> Block:
        return self.pipeline.apply(block, self.dtype)


def sort_steps(steps: Sequence[Step]) -> list[int]:
    """Return the indices of `steps` in execution order.

    Dispersion is measured on counts, so `Log1p` moves after the selection, with which it commutes.
    """
    order: list[int] = []
    for index, step in enumerate(steps):
        order.append(index)
        if not (isinstance(step, MostVariable) and step.by == "dispersion"):
            continue
        trainable = None
        for position in reversed(range(len(order) - 1)):
            earlier = steps[order[position]]
            if earlier.requires_full_rows:
                break
            if isinstance(earlier, TrainableStep):
                trainable = earlier
            elif isinstance(earlier, Log1p):
                if trainable is not None:
                    raise ValueError(
                        f"{step!r} measures the counts from before Log1p, but {trainable!r} "
                        "lies between the two. Move it directly after Log1p, or before it."
                    )
                order.append(order.pop(position))
                break
    return order


def _apply_step(step: Step, state: State, block: Block, dtype: DType) -> Block:
    absent_mask = block.absent_mask
    if step.selects_features:
        block = SelectColumns(state["chosen"]).apply(block)
        return block if absent_mask is None else _mark_absent(block, absent_mask[state["chosen"]])
    if step.can_skip(block):
        return block
    if block.columns is not None:
        state = {
            key: array if key in step.global_state_keys else array[..., block.columns]
            for key, array in state.items()
        }
    kernels = get_kernels(block.values)
    if step.densifies or (kernels.has_offset and not step.accepts_offset):
        kernels = get_kernels(kernels.to_dense())
    with np.errstate(all="ignore"):
        values = kernels.astype(dtype)
        if absent_mask is not None and not kernels.is_sparse:
            # Row-wise steps skip NaN. To other steps, it would make each row look incomplete.
            values = np.where(absent_mask, np.nan if step.requires_full_rows else 0, values)
        block = replace(block, values=step.apply(replace(block, values=values), state))
        if absent_mask is not None:
            block = _mark_absent(block, step.propagate_absent_mask(absent_mask))
    return block


def _mark_absent(block: Block, mask: Array | None) -> Block:
    return replace(block, absent_mask=mask if mask is not None and mask.any() else None)


def _is_stable_in_float32(arithmetic_steps: Sequence[tuple[Step, State]]) -> bool:
    """Return whether no step amplifies rounding beyond what `estimate_rounding_errors` assumes."""
    if not arithmetic_steps:
        return False
    *earlier, (step, state) = arithmetic_steps
    if step.is_well_conditioned or isinstance(step, Scale):
        is_stable = all(other.is_well_conditioned for other, _ in earlier)
        return is_stable and _compute_max_offset(step, state) <= _MAX_FLOAT32_OFFSET
    # `RegressOut` subtracts in float64, so it is accurate if its input is exact.
    return step.adds_offset and not earlier


def _compute_max_offset(step: Step, state: State) -> float:
    """Return the largest mean that a `Scale` subtracts, in standard deviations."""
    if not isinstance(step, Scale):
        return 0
    return float(np.fmax.reduce(np.abs(state["mean"] / state["deviation"]), initial=0))


def _filter_attributes(features: Axes, names: tuple[str, ...]) -> Axes:
    """Return `features` with only the attributes in `names`."""
    if features.variables:
        variables = tuple(_filter_attributes(variable, names) for variable in features.variables)
        return replace(features, variables=variables)
    if features.attrs.keys() <= set(names):
        return features
    attrs = {name: value for name, value in features.attrs.items() if name in names}
    cells = features.cells
    if cells is not None:
        cells = replace(cells, grid=_filter_attributes(cells.grid, names))
    return replace(features, attrs=attrs, cells=cells)


def get_covariate_names(steps: Iterable[Step]) -> tuple[str, ...]:
    """Return the distinct covariates that `steps` read."""
    return tuple(dict.fromkeys(name for step in steps for name in step.covariate_names))


def reject_trainable_steps(steps: Iterable[Step], context: str, remedy: str) -> None:
    """Raise ValueError if a step needs a pass of its own, which `context` does not allow."""
    for step in steps:
        if isinstance(step, TrainableStep):
            raise ValueError(
                f"The step {type(step).__name__} must see all rows before it can be applied, "
                f"which {context} does not allow. {remedy}"
            )


def infer_prepared_schema(schema: Schema, steps: Sequence[Step]) -> Schema:
    """Return the width, dtype and density of the output of `steps`, which need not be fitted."""
    n_features, density, has_offset = schema.n_features, schema.density, False
    for step in steps:
        n_features = step.count_output_features(n_features)
        if step.densifies or (has_offset and not step.accepts_offset):
            density = None
        has_offset |= step.adds_offset
    dtype, features = schema.dtype, schema.features
    if not all(step.selects_features for step in steps):
        dtype = FLOAT32 if dtype.kind == "f" and dtype.itemsize <= 4 else FLOAT64
    if n_features != schema.n_features or any(step.selects_features for step in steps):
        features = create_column_axes(n_features)
    return replace(schema, features=features, dtype=dtype, density=density)


def plan_prepared_dataset(dataset: Dataset, steps: Sequence[Step]) -> Dataset:
    """Return a dataset with the sizes of the output of `steps`. It is for planning, not reading."""
    if not steps:
        return dataset
    limited = _limit_block_rows(dataset, steps)
    working_bytes = int(limited.max_block_rows * _estimate_row_bytes(dataset.schema, steps))
    return replace(
        limited,
        schema=infer_prepared_schema(dataset.schema, steps),
        block_bytes=dataset.block_bytes + working_bytes,
        chunk_grid=None if any(step.requires_full_rows for step in steps) else dataset.chunk_grid,
    )


def _estimate_row_bytes(schema: Schema, steps: Sequence[Step]) -> float:
    """Return the working memory per row: a step's input, output and one temporary, in float64."""
    schemas = (infer_prepared_schema(schema, steps[:count]) for count in range(len(steps) + 1))
    return 3 * max(replace(stage, dtype=FLOAT64).row_bytes for stage in schemas)


def _limit_block_rows(dataset: Dataset, steps: Sequence[Step]) -> Dataset:
    """Split blocks to bound the working memory. Blocks of column ranges are already sized."""
    max_rows = max(int(_MAX_WORKING_BYTES / _estimate_row_bytes(dataset.schema, steps)), 1)
    has_column_ranges = any(partition.columns is not None for partition in dataset.partitions[:1])
    if has_column_ranges or max_rows >= dataset.max_block_rows:
        return dataset
    return dataset.split_rows(max_rows)


def _group_by_pass(steps: Sequence[Step], missing: MissingPolicy) -> list[list[Step]]:
    """Group `steps` in execution order. A group that starts with a trainable step takes one pass.

    A selection can be deferred while later steps treat each feature independently. Those steps are
    then fitted on all features in the same pass, and their statistics are subset afterwards. Under
    missing="drop" that is invalid, because the selection determines which rows are dropped.
    """
    groups: list[list[Step]] = []
    can_extend = False
    for index in sort_steps(steps):
        step = steps[index]
        is_trainable = isinstance(step, TrainableStep)
        is_elementwise = not (step.requires_full_rows or step.selects_features or is_trainable)
        if can_extend and (is_elementwise or isinstance(step, StatisticsStep)):
            groups[-1].append(step)
        else:
            groups.append([step])
            can_extend = is_trainable and missing != "drop"
        can_extend &= step.selects_features or not is_trainable
    return groups


def count_passes(steps: Sequence[Step], missing: MissingPolicy) -> int:
    """Return the number of passes that `fit_pipeline` takes."""
    return sum(isinstance(group[0], TrainableStep) for group in _group_by_pass(steps, missing))


def fit_pipeline(
    steps: Sequence[Step], dataset: Dataset, missing: MissingPolicy, engine: Engine
) -> FittedPipeline:
    """Fit `steps` on `dataset`."""
    pipeline = FittedPipeline.from_steps(dataset.schema.features)
    for group in _group_by_pass(steps, missing):
        summaries: list[Any] = []
        if trainable := [step for step in group if isinstance(step, TrainableStep)]:
            _log.info("Reading the data once to fit %s.", " and ".join(map(repr, trainable)))
            prepared = pipeline.transform_dataset(dataset)
            reduction = StepReduction(tuple(group), missing)
            with label_feature_errors(pipeline.features):
                summaries += engine.reduce(prepared, reduction, "Preparing")
            if not summaries:
                raise ValueError("PCA needs at least 2 rows, but the input has 0 sample(s).")
        # The indices, among the summarized features, of those that the group has selected so far.
        selected = np.arange(pipeline.features.size)
        for step in group:
            with np.errstate(all="ignore"):
                if isinstance(step, StatisticsStep):
                    statistics = FeatureStatistics.from_moments(summaries.pop(0), selected)
                    state = step.fit_statistics(statistics)
                elif isinstance(step, TrainableStep):
                    state = step.fit(summaries.pop(0))
                else:
                    state = step.create_state(pipeline.features)
            if step.selects_features:
                selected = selected[state["chosen"]]
            pipeline = pipeline.with_step(step, state)
    # Restore the user's order.
    states = tuple(pipeline.states[index] for index in np.argsort(sort_steps(steps)))
    return replace(pipeline, steps=tuple(steps), states=states)


def fit_column_block(
    steps: Sequence[Step], block: Block, dtype: DType
) -> tuple[Block, tuple[State, ...]]:
    """Fit and apply `steps` on a `block` that has all rows of a range of columns."""
    states = []
    columns, block = block.columns, replace(block, columns=None)
    for step in steps:
        state: State = {}
        if isinstance(step, TrainableStep):
            with np.errstate(all="ignore"):
                state = step.fit(step.summarize(block, "mean"))
        states.append(state)
        # Only the last step may round to `dtype`, because later steps are fitted on the output.
        may_round = len(states) == len(steps) and np.can_cast(block.values.dtype, dtype)
        uses_dtype = may_round and _is_stable_in_float32([(step, state)])
        block = _apply_step(step, state, block, dtype if uses_dtype else FLOAT64)
    return replace(block, columns=columns), tuple(states)


def concatenate_states(step: Step, states: Sequence[State]) -> State:
    """Combine the `states` that `fit_column_block` returned for consecutive column ranges."""
    combined = dict(states[0])
    for key in combined.keys() - step.global_state_keys:
        combined[key] = np.concatenate([state[key] for state in states], axis=-1)
    return combined


@dataclass(frozen=True)
class StepReduction:
    """The `Reduction` for a group of `steps`. Its state has one summary per trainable step.

    The state is empty if there are no rows. Selections are deferred, and other steps are applied
    as far as a trainable step needs their output.
    """

    steps: tuple[Step, ...]
    missing: MissingPolicy

    def fold(self, blocks: Iterator[Block]) -> tuple[Any, ...]:
        total: tuple[Any, ...] = ()
        for block in blocks:
            if block.n_rows:
                total = self.merge(total, tuple(self._summarize(block)))
        return total

    def _summarize(self, block: Block) -> Iterator[Any]:
        pending: list[Step] = []
        for step in self.steps:
            if isinstance(step, TrainableStep):
                while pending:
                    block = _apply_step(pending.pop(0), {}, block, FLOAT64)
                yield step.summarize(block, self.missing)
            else:
                pending.append(step)

    def merge(self, a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (a and b):
            return a or b
        trainable = [step for step in self.steps if isinstance(step, TrainableStep)]
        return tuple(step.merge(x, y) for step, x, y in zip(trainable, a, b, strict=True))
