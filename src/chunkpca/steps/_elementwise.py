"""Steps that transform each value, given at most its row and statistics of its feature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from chunkpca._data.block import Block
from chunkpca._math.arrays import Array, Values, as_values
from chunkpca._math.kernels import Kernels, get_kernels, to_dense
from chunkpca.steps._base import (
    FeatureMoments,
    FeatureStatistics,
    State,
    StatisticsStep,
    Step,
    check_choice,
    check_positive,
    check_range,
    invert_nonzero,
)

# If zero has a larger z-score than this, the column has almost no zeros and is stored densely.
_MAX_ZERO_SCORE = 100
_TFIDF_SCALE = 1e4


@dataclass(frozen=True)
class Log1p(Step):
    """Replace each value x by log(1 + x). Sparse rows stay sparse.

    A value of -1 or less is an error.
    """

    is_well_conditioned = True

    def apply(self, block: Block, state: State) -> Values:
        # Outside this range the logarithm is NaN, which would be taken for a missing value.
        low = float(np.nextafter(block.values.dtype.type(-1), 0))
        check_range(block, low, np.inf, "is not above -1, so Log1p cannot take its logarithm.")
        kernels = get_kernels(block.values)
        return kernels.with_entries(np.log1p(kernels.entries))

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        # Two distributions have these log-moments: a lognormal one, which suits large counts, and
        # one of zero and a single other value, which suits small counts. Each underestimates the
        # mean in the other's regime.
        log_value = np.maximum(mean + variance * invert_nonzero(mean), 0)
        probability, value = mean * invert_nonzero(log_value), np.expm1(log_value)
        lognormal_mean = np.expm1(mean + variance / 2)
        lognormal_variance = np.expm1(variance) * (1 + lognormal_mean) ** 2
        is_small = (mean > 0) & (probability * value > lognormal_mean)
        return (
            np.where(is_small, probability * value, lognormal_mean),
            np.where(is_small, probability * (1 - probability) * value**2, lognormal_variance),
        )


@dataclass(frozen=True)
class Scale(StatisticsStep):
    """Replace each value by its z-score, as `scanpy.pp.scale` does. This takes a pass.

    The standard deviation has the divisor n - 1. A constant feature becomes zero. Sparse rows stay
    sparse. Without `clip`, `PCA(standardize="sample")` gives the same result and needs no pass.

    Parameters
    ----------
    clip : float, optional
        Z-scores are limited to the range from `-clip` to `clip`.
    """

    clip: float | None = None

    adds_offset = True

    def __post_init__(self) -> None:
        if self.clip is not None:
            check_positive(self, "clip")

    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        std = np.sqrt(np.where(statistics.variance > 0, statistics.variance, 1))
        # A feature without observed values stays missing.
        mean = np.where(statistics.count > 0, statistics.mean, np.nan)
        return {"mean": mean, "deviation": std}

    def apply(self, block: Block, state: State) -> Values:
        mean, std, limit = state["mean"], state["deviation"], self.clip or np.inf
        zero_scores = np.clip(-mean / std, -limit, limit)
        kernels = get_kernels(block.values)
        if not (np.abs(zero_scores) <= _MAX_ZERO_SCORE).all():
            kernels = get_kernels(kernels.to_dense())
        scores = kernels.entries - kernels.broadcast_columns(mean)
        scores /= kernels.broadcast_columns(std)
        if self.clip is not None:
            # Infinite values are preserved, so that they raise an error later.
            np.clip(scores, -limit, limit, out=scores, where=~np.isinf(kernels.entries))
        if not kernels.is_sparse:
            return scores
        scores -= kernels.broadcast_columns(zero_scores)
        differences = get_kernels(kernels.with_entries(scores))
        return differences.add_low_rank(np.ones((block.n_rows, 1)), zero_scores[None])

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        return state["mean"], np.where(variance == 0, 0, state["deviation"] ** 2)


@dataclass(frozen=True)
class Patterson(StatisticsStep):
    """Divide allele counts by sqrt(p (1 - p)), where p is half a variant's observed mean.

    This is the scaling of Patterson, Price and Reich (2006). The values must be between 0 and 2. A
    constant variant becomes zero. With the Gram solver, which is used for wide data, this takes no
    additional pass.
    """

    is_well_conditioned = True

    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        frequency = np.clip(statistics.mean / 2, 0, 1) * (statistics.variance > 0)
        return {"factor": invert_nonzero(np.sqrt(frequency * (1 - frequency)))}

    def apply(self, block: Block, state: State) -> Values:
        reason = "is not an allele count from 0 to 2. If it marks a missing call, set `nodata`."
        check_range(block, 0, 2, reason)
        kernels = get_kernels(block.values)
        return kernels.with_entries(kernels.entries * kernels.broadcast_columns(state["factor"]))


@dataclass(frozen=True)
class Normalize(Step):
    """Scale each row to the same norm, computed over its observed features.

    A row of zeros stays zero. Sparse rows stay sparse. If fitted features are absent from an input,
    its rows get the average norm that the remaining features had in the fit.

    Parameters
    ----------
    norm : {"l2", "l1"}
        "l2" is the Euclidean norm, as for embeddings. "l1" is the sum of the absolute values,
        as for counts.
    to : float
        The norm of each output row.
    """

    norm: Literal["l1", "l2"] = "l2"
    to: float = 1

    requires_full_rows = is_well_conditioned = True

    def __post_init__(self) -> None:
        check_choice(self, "norm", "l1", "l2")
        check_positive(self, "to")

    @property
    def _order(self) -> int:
        return 1 if self.norm == "l1" else 2

    def apply(self, block: Block, state: State) -> Values:
        kernels = get_kernels(block.values)
        target = self.to * _compute_present_fraction(block, state) ** (1 / self._order)
        norms = self._compute_norms(kernels)
        factors = target * invert_nonzero(norms)
        limits = np.finfo(block.values.dtype)
        is_extreme = (norms < limits.tiny**0.4) | (norms > limits.max**0.4)
        if is_extreme.any() and get_kernels(block.values[is_extreme]).entries.any():
            # The squares overflowed or underflowed. Rescale such rows to about 1, and repeat.
            maxima = kernels.reduce_rows(np.maximum, np.fmax(np.abs(kernels.entries), 0))
            factors = np.where(is_extreme & np.isfinite(maxima), invert_nonzero(maxima), 1)
            kernels = get_kernels(_scale_rows(kernels, factors))
            norms = self._compute_norms(kernels)
            factors = np.where(np.isinf(norms), 1, target * invert_nonzero(norms))
        return _scale_rows(kernels, factors)

    def _compute_norms(self, kernels: Kernels) -> Array:
        if self.norm == "l1":
            return kernels.sum_rows(np.abs(kernels.entries))
        return np.asarray(np.sqrt(kernels.sum_row_squares()))

    def add_output_moments(self, state: State, mean: Array, variance: Array) -> State:
        contributions = mean**2 + variance
        if self.norm == "l1":
            # The mean absolute value is the mean for non-negative data. Otherwise assume normality.
            contributions = np.sqrt(contributions * 2 / np.pi) if (mean < 0).any() else mean
        # The remainder of the norm is divided equally among the features with unknown moments.
        remainder = max(self.to**self._order - np.nansum(contributions), 0)
        is_unknown = np.isnan(contributions)
        fill_value = remainder / max(int(is_unknown.sum()), 1)
        return {"contributions": np.where(is_unknown, fill_value, contributions)}


def _scale_rows(kernels: Kernels, factors: Array) -> Values:
    return kernels.with_entries(kernels.entries * kernels.broadcast_rows(factors))


def _compute_present_fraction(block: Block, state: State) -> float:
    """Return the fraction of a typical row's sum that the features present in `block` account for.

    `state["contributions"]` holds each feature's mean term in that sum, over the fitted rows.
    """
    if block.absent_mask is None or "contributions" not in state:
        return 1
    present = state["contributions"][~block.absent_mask]
    return float(present.sum() / state["contributions"].sum()) if present.any() else 1


@dataclass(frozen=True)
class TfIdf(StatisticsStep):
    """Replace chromatin counts by log(1 + 10,000 TF IDF), as Signac does. This takes a pass.

    TF is a count divided by the total of its row. IDF is the number of rows divided by the total
    of its feature. Sparse rows stay sparse.
    """

    requires_full_rows = is_well_conditioned = True

    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        return {"idf": invert_nonzero(statistics.mean)}

    def apply(self, block: Block, state: State) -> Values:
        check_range(block, 0, np.inf, "is negative, but TfIdf needs counts.")
        kernels = get_kernels(block.values)
        scale = _TFIDF_SCALE * _compute_present_fraction(block, state)
        row_factors = scale * invert_nonzero(kernels.sum_rows(kernels.entries))
        products = kernels.entries * kernels.broadcast_rows(row_factors)
        products *= kernels.broadcast_columns(state["idf"])
        return kernels.with_entries(np.log1p(products, out=products))

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        return invert_nonzero(state["idf"]), np.nan

    def add_output_moments(self, state: State, mean: Array, variance: Array) -> State:
        return {**state, "contributions": invert_nonzero(state["idf"])}


@dataclass(frozen=True)
class PearsonResiduals(StatisticsStep):
    """Replace counts by their analytic Pearson residuals (Lause, Berens and Kobak, 2021).

    The expected count m is the total of the row times the feature's fraction of all counts. The
    residual is (x - m) / sqrt(m + m² / theta), clipped to plus and minus the square root of the
    number of rows, as in scanpy. This takes a pass, and makes sparse rows dense.

    Parameters
    ----------
    theta : float
        The overdispersion of the negative binomial model. Infinity gives the Poisson model.
    """

    theta: float = 100

    requires_full_rows = densifies = True

    def __post_init__(self) -> None:
        check_positive(self, "theta")

    @property
    def global_state_keys(self) -> tuple[str, ...]:
        return ("clip",)

    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        return {"mean": statistics.mean, "clip": np.array(np.sqrt(statistics.count.max()))}

    def apply(self, block: Block, state: State) -> Values:
        check_range(block, 0, np.inf, "is negative, but PearsonResiduals needs counts.")
        counts, mean, limit = block.values, state["mean"], float(state["clip"])
        totals, mean_totals = counts.sum(axis=1), np.full(block.n_rows, mean.sum())
        is_incomplete = np.isnan(totals)
        if is_incomplete.any():
            # The size factor of an incomplete row is estimated from its observed features.
            totals[is_incomplete] = np.nansum(counts[is_incomplete], axis=1)
            mean_totals[is_incomplete] = ~np.isnan(counts[is_incomplete]) @ mean
        size_factors = totals * invert_nonzero(mean_totals)
        expected = np.outer(size_factors, mean).astype(counts.dtype, copy=False)
        residuals = invert_nonzero(np.sqrt(expected + expected**2 / self.theta))
        residuals *= counts - expected
        return np.clip(residuals, -limit, limit, out=residuals)

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        return state["mean"], np.nan


@dataclass(frozen=True)
class Map(Step):
    """Apply a user-defined function to each block of rows.

    A model with a `Map` cannot be saved, because model files hold no code.

    Parameters
    ----------
    function : callable
        Takes a float array of shape (n_rows, n_features), with NaN for missing values, and returns
        an array with as many rows. The result for a row must not depend on the other rows. The
        function is also called on rows of ones, to determine the number of output features.
    """

    function: Callable[[Array], ArrayLike]

    requires_full_rows = densifies = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Map needs a function, but got {self.function!r}.")

    def get_parameters(self) -> dict[str, object]:
        raise ValueError(
            "A Map step cannot be saved, because the file holds no code. Use pickle, or apply the "
            "function to the data before the fit."
        )

    def count_output_features(self, n_features: int) -> int:
        with np.errstate(all="ignore"):
            return int(self._call_function(np.ones((2, n_features))).shape[1])

    def apply(self, block: Block, state: State) -> Values:
        return self._call_function(block.values)

    def propagate_absent_mask(self, absent_mask: Array) -> Array:
        probe = np.ones((2, absent_mask.size))
        complete_output = self._call_function(probe)[0]
        incomplete_output = self._call_function(np.where(absent_mask, np.nan, probe))[0]
        return np.asarray(np.isnan(incomplete_output) & ~np.isnan(complete_output))

    def _call_function(self, values: Array) -> Array:
        # The copy allows the function to work in place.
        result = to_dense(as_values(self.function(values.copy())))
        if result.ndim != 2 or len(result) != len(values):
            raise ValueError(
                f"The function of Map returned shape {result.shape} for an array of shape "
                f"{values.shape}. It must return a 2-D array with as many rows."
            )
        return result.astype(values.dtype, copy=False)
