"""The base classes of steps, and helpers for implementing them.

To add a step, subclass `Step` or `StatisticsStep` and export the class from `chunkpca.steps`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.schema import Axes
from chunkpca._math.accumulator import Accumulator
from chunkpca._math.arrays import Array, Values
from chunkpca._math.kernels import get_kernels
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.moments import CenteredMoments, merge_moments
from chunkpca._math.scaling import estimate_noise_std

State: TypeAlias = Mapping[str, Array]
"""The fitted arrays of a step, under the keys that model files store.

The last axis of each is the feature axis, unless its key is in the step's `global_state_keys`.
A step that selects features stores their indices under "chosen".
"""

FeatureMoments: TypeAlias = tuple[Array | float, Array | float]
"""The mean and the variance of each feature. NaN means unknown."""

Summary = TypeVar("Summary")


@dataclass(frozen=True)
class Step:
    """A transformation of rows. The fields are its parameters, and its `State` is held separately.

    Attributes
    ----------
    requires_full_rows : bool
        An output value depends on other features of its row.
    selects_features : bool
        The step outputs the features in `state["chosen"]` unchanged. `apply` is not called.
    preserves_units : bool
        The output has the units of the input.
    densifies : bool
        Blocks are converted to dense arrays before `apply`.
    adds_offset : bool
        Sparse blocks become sparse blocks with a low-rank offset.
    accepts_offset : bool
        Such blocks are passed to `apply` as they are. Otherwise they are converted to dense.
    is_well_conditioned : bool
        The step adds about one rounding to the relative error of each value.
    """

    requires_full_rows: ClassVar[bool] = False
    selects_features: ClassVar[bool] = False
    preserves_units: ClassVar[bool] = False
    densifies: ClassVar[bool] = False
    adds_offset: ClassVar[bool] = False
    accepts_offset: ClassVar[bool] = False
    is_well_conditioned: ClassVar[bool] = False

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The covariates that the step reads from each block."""
        return ()

    @property
    def global_state_keys(self) -> tuple[str, ...]:
        """The keys of the state arrays that have no feature axis."""
        return ()

    def get_parameters(self) -> dict[str, object]:
        """Return the constructor's arguments in a JSON-serializable form."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def count_output_features(self, n_features: int) -> int:
        """Return the number of output features for `n_features` input features."""
        return n_features

    def create_state(self, features: Axes) -> State:
        """Return the state of a step that needs no pass over the data."""
        return {}

    def apply(self, block: Block, state: State) -> Values:
        """Return the transformed values in the dtype of `block`, which is float32 or float64."""
        return block.values

    def can_skip(self, block: Block) -> bool:
        """Return whether `apply` would leave `block` unchanged, so that it needs no conversion."""
        return False

    # The remaining methods serve input in which some fitted features are absent.

    def propagate_absent_mask(self, absent_mask: Array) -> Array | None:
        """Return the mask of the output features that are absent if these inputs are."""
        return absent_mask

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        """Estimate the moments of the fitted input from `state` and the moments of the output."""
        return np.nan, np.nan

    def add_output_moments(self, state: State, mean: Array, variance: Array) -> State:
        """Return `state` extended by what `apply` needs to know of the fitted output."""
        return state


class TrainableStep(Step, ABC, Generic[Summary]):
    """A step whose state depends on all rows. `StepReduction` computes its summary in a pass."""

    @abstractmethod
    def summarize(self, block: Block, missing: MissingPolicy) -> Summary:
        """Return the sufficient statistics of `block`."""

    @abstractmethod
    def merge(self, a: Summary, b: Summary) -> Summary:
        """Combine the summaries of disjoint rows, without modifying them."""

    @abstractmethod
    def fit(self, summary: Summary) -> State:
        """Return the state for the `summary` of all rows."""


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Statistics of each feature's observed values. All are zero for a feature without any."""

    count: Array
    mean: Array
    variance: Array  # with divisor n - 1

    @classmethod
    def from_moments(
        cls, moments: CenteredMoments, index: Array | slice = slice(None)
    ) -> "FeatureStatistics":
        """Return the statistics of the features at `index`."""
        count, mean = moments.feature_counts, moments.mean
        divisor = count - (moments.weight - moments.compute_divisor())
        variance = np.maximum(moments.squares, 0) / np.where(divisor > 0, divisor, np.inf)
        variance[np.sqrt(variance) <= estimate_noise_std(mean)] = 0
        return cls(count[index], mean[index], variance[index])


class StatisticsStep(TrainableStep[CenteredMoments]):
    """A step whose state depends only on each feature's count, mean and variance."""

    def summarize(self, block: Block, missing: MissingPolicy) -> CenteredMoments:
        accumulator = Accumulator(block.values.shape[1], missing, diagonal_only=True)
        accumulator.add(block.values, block.weights, block.describe_row)
        return accumulator.get_result()

    def merge(self, a: CenteredMoments, b: CenteredMoments) -> CenteredMoments:
        return merge_moments(a, b)

    def fit(self, summary: CenteredMoments) -> State:
        return self.fit_statistics(FeatureStatistics.from_moments(summary))

    @abstractmethod
    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        """Return the state for the `statistics` of all rows."""


def check_positive(step: Step, name: str) -> None:
    """Raise ValueError unless the parameter `name` of `step` is a positive number."""
    value = getattr(step, name)
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{type(step).__name__}'s {name} must be above 0, but it is {value!r}.")


def check_choice(step: Step, name: str, *choices: str) -> None:
    """Raise ValueError unless the parameter `name` of `step` is one of `choices`."""
    if (value := getattr(step, name)) not in choices:
        expected = " or ".join(map(repr, choices))
        raise ValueError(f"{type(step).__name__}'s {name} must be {expected}, but it is {value!r}.")


def check_range(block: Block, low: float, high: float, reason: str) -> None:
    """Raise ValueError for a value outside [low, high]. Ignore NaN and rows of weight zero."""
    kernels = get_kernels(block.values)
    entries = kernels.entries
    is_above_low = np.fmin.reduce(entries, axis=None, initial=low) >= low
    if is_above_low and (high == np.inf or np.fmax.reduce(entries, None, initial=high) <= high):
        return
    counts = kernels.sum_rows((entries < low) | (entries > high))
    rows = np.flatnonzero(counts if block.weights is None else counts * block.weights)
    if rows.size:
        row = get_kernels(block.values[rows[:1]]).entries
        value = row[(row < low) | (row > high)][0]
        raise ValueError(f"The value {value:g} in {block.describe_row(int(rows[0]))} {reason}")


def invert_nonzero(values: Array) -> Array:
    """Return `1 / values`, with zero where `values` is zero."""
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=values != 0))
