"""Steps that select features."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np

from chunkpca._data.labels import format_list, select_indices
from chunkpca._data.options import ColumnSelector
from chunkpca._data.schema import Axes
from chunkpca._math.arrays import Array
from chunkpca.steps._base import (
    FeatureMoments,
    FeatureStatistics,
    State,
    StatisticsStep,
    Step,
    check_choice,
)

_DISPERSION_BIN_COUNT = 20


@dataclass(frozen=True)
class Select(Step):
    """Select features, after the earlier steps have used all of them.

    To exclude features before any step, use `source(columns=...)`.

    Parameters
    ----------
    columns : names, indices, a slice or a boolean mask
        The features to select, in output order. A boolean Series is matched by its labels.
    """

    columns: ColumnSelector

    selects_features = accepts_offset = True

    def __post_init__(self) -> None:
        # Convert to plain values, which can be compared and saved.
        columns = self.columns
        if isinstance(columns, dict):
            columns = slice(*columns["slice"])
        elif not isinstance(columns, slice):
            items = np.asarray(columns).ravel()
            labels = list(getattr(columns, "keys", list)())
            if items.dtype == bool and labels and isinstance(labels[0], str):
                items = np.array(labels)[items]
            columns = tuple(items.tolist())
        object.__setattr__(self, "columns", columns)

    def get_parameters(self) -> dict[str, object]:
        if isinstance(span := self.columns, slice):
            return {"columns": {"slice": [span.start, span.stop, span.step]}}
        return super().get_parameters()

    def count_output_features(self, n_features: int) -> int:
        if isinstance(self.columns, slice):
            return len(range(n_features)[self.columns])
        items = np.asarray(self.columns)
        return int(items.sum() if items.dtype == bool else items.size)

    def validate_names(self, features: Axes) -> None:
        """Raise ValueError if `columns` has a name that is not among `features`."""
        if not (isinstance(self.columns, tuple) and features.names):
            return
        known = set(features.names)
        unknown = [name for name in self.columns if isinstance(name, str) and name not in known]
        if unknown:
            raise ValueError(
                f"Select names {format_list(unknown)}, which the input lacks. Its features are "
                f"{format_list(features.names)}. To select by a boolean column of AnnData's `var`, "
                f"pass the column itself: Select(adata.var[{unknown[0]!r}])."
            )

    def create_state(self, features: Axes) -> State:
        self.validate_names(features)
        indices = select_indices(features.names, features.size, self.columns, None)
        if not indices.size:
            raise ValueError("Select's columns match no feature; expected at least one.")
        return {"chosen": indices}


@dataclass(frozen=True)
class MostVariable(StatisticsStep):
    """Select the features that vary most, in their original order. This takes a pass.

    Parameters
    ----------
    n : int
        The number of features to select, or all if there are fewer. Ties go to the first feature.
    by : {"variance", "dispersion"}
        "dispersion" selects the same genes as scanpy's `highly_variable_genes` does by default.
        It is computed on normalized counts: those from before `Log1p`, if that step precedes it.
    """

    n: int
    by: Literal["variance", "dispersion"] = "variance"

    selects_features = accepts_offset = True

    def __post_init__(self) -> None:
        if isinstance(self.n, bool) or not isinstance(self.n, Integral) or self.n < 1:
            raise ValueError(f"MostVariable's n must be a positive integer, but it is {self.n!r}.")
        check_choice(self, "by", "variance", "dispersion")

    def count_output_features(self, n_features: int) -> int:
        return min(int(self.n), n_features)

    def fit_statistics(self, statistics: FeatureStatistics) -> State:
        scores = statistics.variance if self.by == "variance" else _score_dispersions(statistics)
        # NaN sorts last.
        order = np.argsort(-np.where(statistics.count > 0, scores, np.nan), kind="stable")
        indices = np.sort(order[: self.n])
        return {"chosen": indices, "mean": statistics.mean, "variance": statistics.variance}

    def infer_input_moments(self, state: State, mean: Array, variance: Array) -> FeatureMoments:
        # Model files of version 2 store only the indices.
        return state.get("mean", np.nan), state.get("variance", np.nan)


def _score_dispersions(statistics: FeatureStatistics) -> Array:
    """Return z-scores of log(variance / mean) within bins of the mean (Satija et al., 2015)."""
    if (statistics.mean < 0).any():
        raise ValueError(
            "MostVariable(by='dispersion') needs counts, but a feature has a negative mean. "
            "Put it before Scale, or use by='variance'."
        )
    varies = statistics.variance * statistics.mean > 0
    log_dispersions = np.log(statistics.variance[varies] / statistics.mean[varies])
    log_means = np.log1p(statistics.mean)
    edges = np.linspace(log_means.min(), log_means.max(), _DISPERSION_BIN_COUNT + 1)[1:-1]
    bins = np.searchsorted(edges, log_means[varies])
    bin_counts = np.bincount(bins)[bins]
    centered = log_dispersions - np.bincount(bins, log_dispersions)[bins] / bin_counts
    stds = np.sqrt(np.bincount(bins, centered**2)[bins] / (bin_counts - 1))
    scores = np.full(varies.size, np.nan)
    # A feature that is alone in its bin has no z-score.
    scores[varies] = np.where(bin_counts == 1, 1, centered / stds)
    return scores
