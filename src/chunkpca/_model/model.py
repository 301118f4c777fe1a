"""`Model`: the fitted state that the estimator, the plots, the report and the command line use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import TypeAlias

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.schema import Alignment, Axes, create_component_axes, get_identity
from chunkpca._io.alignment import align_schemas, find_difference
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.moments import CenteredMoments
from chunkpca._math.projection import RowMap
from chunkpca._math.rotation import rotate_procrustes, rotate_varimax
from chunkpca._solvers.settings import (
    MissingOption,
    Settings,
    SolverName,
    is_narrow_float,
    parse_settings,
)
from chunkpca.steps import Map, Patterson, Scale
from chunkpca.steps._pipeline import FittedPipeline

RowMapFactory: TypeAlias = Callable[[Decomposition, DType], RowMap]


@dataclass(frozen=True)
class Omissions:
    """The columns, features and rows of the input that a fit excluded, for reporting."""

    columns: Mapping[str, str] = field(default_factory=dict)  # the reason, by column name
    empty_feature_count: int = 0  # features that are missing in all rows
    dropped_row_count: int = 0  # rows that were dropped for their missing values
    missing_counts: Mapping[str, int] = field(default_factory=dict)  # the highest, by feature


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted model. It is immutable, so a lazy result is not affected by a later fit."""

    pipeline: FittedPipeline
    decomposition: Decomposition
    settings: Settings  # at the time of the fit
    solver: SolverName
    n_passes: int
    centered_moments: CenteredMoments | None  # if the solver computed the full covariance
    omissions: Omissions
    sample_axis_count: int | None  # of the fitted input; None after a fit from moments
    _row_maps: dict[object, RowMap] = field(default_factory=dict, init=False)

    @property
    def inputs(self) -> Axes:
        """The features of the raw input."""
        return self.pipeline.input_features

    @property
    def features(self) -> Axes:
        """The features after the steps, which the components refer to."""
        return self.pipeline.features

    @cached_property
    def component_axis(self) -> Axes:
        return create_component_axes(self.decomposition.variances.size)

    def truncate(self, count: int) -> "Model":
        """Return the model with its `count` leading components. See `PCA.truncate`."""
        max_count = self.decomposition.variances.size
        is_integer = isinstance(count, Integral) and not isinstance(count, bool)
        if not (is_integer and 0 <= count <= max_count):
            raise ValueError(
                f"The number of components to keep must be from 0 to {max_count}; got {count!r}."
            )
        if self.decomposition.rotation:
            raise ValueError(
                "A rotated model cannot be truncated, because each of its components combines all "
                "principal components. Truncate first, then rotate."
            )
        settings = replace(self.settings, n_components=int(count))
        return replace(self, decomposition=self.decomposition.truncate(count), settings=settings)

    def rotate(self, method: str | None = None, to: "Model | None" = None) -> "Model":
        """Return the model rotated by `method` or towards `to`. See `PCA.rotate`."""
        if to is None:
            if method not in (None, "varimax"):
                raise ValueError(
                    f"The rotation method must be 'varimax'; got {method!r}. To rotate towards "
                    "another model, call rotate(to=other)."
                )
            return replace(self, decomposition=rotate_varimax(self.decomposition))
        if method is not None:
            raise ValueError("Rotate by 'varimax' or towards another model, but not both.")
        if self.pipeline.steps != to.pipeline.steps:
            raise ValueError("The other model has other steps. Fit both with the same `prepare`.")
        alignment = align_pipelines(self.pipeline, to.pipeline, "this model", "the other model")
        if self.component_axis.size != to.component_axis.size:
            raise ValueError(
                f"This model has {self.component_axis.size} components and the other has "
                f"{to.component_axis.size}. Fit or truncate them to the same number."
            )
        target = replace(
            to.decomposition,
            scaling=to.decomposition.scaling.select_features(alignment.index),
            components=to.decomposition.components[:, alignment.index],
            measured=None,
        )
        slope, shift = _compute_rescaling(self.pipeline, to.pipeline, alignment)
        rotated = rotate_procrustes(self.decomposition, target, slope, shift)
        return replace(self, decomposition=rotated)

    def with_min_overlap(self, min_overlap: float) -> "Model":
        """Return the model with another `min_overlap`, which the fit does not depend on."""
        if min_overlap == self.settings.min_overlap:
            return self
        min_overlap = parse_settings(min_overlap=min_overlap).min_overlap
        return replace(self, settings=replace(self.settings, min_overlap=min_overlap))

    def get_row_map(
        self, factory: RowMapFactory, input_dtype: DType, missing: MissingOption | None = None
    ) -> RowMap:
        """Return the row map for `input_dtype`. It is cached, because creating it is O(k d)."""
        dtype = FLOAT32 if is_narrow_float(input_dtype) else FLOAT64
        key = (factory, dtype, missing)
        if key not in self._row_maps:
            decomposition = self.decomposition
            if missing is not None:
                # Imputation precedes the row map, so only empty rows and features remain NaN.
                policy = "mean" if missing == "impute" else missing
                scaling = replace(decomposition.scaling, missing=policy)
                decomposition = replace(decomposition, scaling=scaling)
            self._row_maps[key] = factory(decomposition, dtype)
        return self._row_maps[key]


def align_pipelines(
    expected: FittedPipeline, actual: FittedPipeline, expected_name: str, actual_name: str
) -> Alignment:
    """Align the prepared features of two pipelines that have equal steps, or raise ValueError."""
    if expected.features is actual.features:  # The fast path for partial_fit.
        return get_identity(expected.features.size)
    has_map = any(isinstance(step, Map) for step in expected.steps)
    if has_map and (difference := find_difference(expected.input_features, actual.input_features)):
        raise ValueError(
            f"The step Map may depend on the feature order, and {actual_name} has {difference}. "
            "Use the same features in the same order."
        )
    alignment = align_schemas(
        expected.features,
        actual.features,
        expected_name=expected_name,
        actual_name=actual_name,
        allow_extra=False,
    )
    can_recode = all(
        step.selects_features or isinstance(step, Patterson) for step in expected.steps
    )
    if alignment.recoded_count and not can_recode:
        variant = expected.features.get_label(int(alignment.is_recoded.argmax()))
        raise ValueError(
            f"Variant {variant} has swapped alleles in {actual_name}, which cannot be recoded "
            f"after the steps {list(expected.steps)}. Use the same counted alleles in both."
        )
    return alignment


def _compute_rescaling(
    source: FittedPipeline, target: FittedPipeline, alignment: Alignment
) -> tuple[Array | float, Array | float]:
    """Return the slope and shift from the prepared features of `source` to those of `target`.

    They account for swapped alleles and for a final `Scale`. The fitted state of other steps is
    assumed to be equal.
    """
    index, is_recoded = alignment.index, alignment.is_recoded
    if is_recoded.any():
        homozygous_row = Block(np.full((1, target.input_features.size), 2.0))
        shift = target.apply(homozygous_row).values[0, index]
        return np.where(is_recoded, -1.0, 1.0), np.where(is_recoded, shift, 0.0)
    if not (source.steps and isinstance(source.steps[-1], Scale)):
        return 1.0, 0.0
    source_state, target_state = source.states[-1], target.states[-1]
    mean, std = target_state["mean"][index], target_state["deviation"][index]
    return source_state["deviation"] / std, np.nan_to_num(source_state["mean"] - mean) / std
