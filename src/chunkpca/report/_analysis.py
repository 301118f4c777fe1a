"""The computation behind a report: a fit in few passes, and one pass for the row statistics."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.schema import UNKNOWN, Axes, Schema
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, Values, split_evenly
from chunkpca._math.control_limits import compute_q_limit, compute_t2_limit
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.kernels import to_dense
from chunkpca._math.parallel_analysis import count_significant_components
from chunkpca._math.projection import Outliers, Transform
from chunkpca._model.fitting import fit_model, plan_fit
from chunkpca._model.model import Model
from chunkpca._model.transform import open_prepared_input
from chunkpca._solvers.settings import parse_settings
from chunkpca.plot._collectors import (
    MAX_BATCH_ROWS,
    Batch,
    PointCloud,
    ScoreImage,
    ScoreSeries,
    TopRows,
    is_image,
    iter_batches,
)
from chunkpca.steps._imputation import Impute
from chunkpca.steps._pipeline import infer_prepared_schema
from chunkpca.steps._regression import count_regressed_dimensions

ALPHA = 0.01  # the significance level of the control limits
_RTOL = 1e-7  # rules out float32 arithmetic, which can miss the tolerance and so cost a pass
_MAX_NARROW_FEATURES = 1024
_WIDE_COMPONENT_COUNT = 30
_MAX_PLOTTED_COMPONENTS = 4
_EXTREME_ROW_COUNT = 10
_MAX_ID_CANDIDATES = 8
_MIN_ID_ROWS = 10
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key)($|[\W_]))|[a-z]I[Dd]$")
# The columns of `_RowStatistics`. The ID candidates follow the scores.
_T2_AND_Q, _MISSING_COUNT, _FIRST_SCORE = slice(0, 2), 2, 3


def analyze_data(data: object, schema: Schema, parameters: Mapping[str, object]) -> "Analysis":
    """Fit `data`, which has the raw `schema`, and collect its row statistics."""
    settings = parse_settings(**{"rtol": _RTOL, **parameters})
    if settings.n_components == 0:
        raise ValueError("A report needs at least one component, but n_components=0.")
    selects_count = settings.n_components in (None, "parallel")
    if selects_count:
        # Fit all components where that is cheap, or where the rows may be too few for a count.
        prepared = infer_prepared_schema(schema, settings.prepare)
        is_long = prepared.n_rows != UNKNOWN and prepared.n_rows > 2 * _WIDE_COMPONENT_COUNT
        is_large = is_long and prepared.n_features > _MAX_NARROW_FEATURES
        settings = replace(settings, n_components=_WIDE_COMPONENT_COUNT if is_large else None)
    if settings.solver == "auto":
        # The iterative solver may be faster, but it reads the data many times.
        settings = replace(settings, solver=plan_fit(data, settings, few_passes=True).solver)
    model = fit_model(data, settings)

    # The scaling's policy never imputes, so the missing values can still be counted.
    missing = model.decomposition.scaling.missing
    dataset = open_prepared_input(model, data, passthrough=True, missing=missing)
    analysis = Analysis(dataset.schema, model, _count_significant(model) if selects_count else None)
    for batch in iter_batches(dataset, _RowStatistics(analysis), model.settings):
        analysis.add(batch)
    return analysis


def _count_significant(model: Model) -> int:
    full = model.decomposition
    feature_variances = full.bessel_correction * full.scaling.rms**2
    removed_dof = max(full.scaling.center, count_regressed_dimensions(model.pipeline.states))
    dof = max(full.effective_count - removed_dof, 0)
    return count_significant_components(full.variances, feature_variances, dof)


class Analysis:
    """A fitted model, and the collectors for everything that the report says about its rows.

    `schema` describes the prepared rows. `significant_count` is the result of parallel analysis,
    or None if the number of components was requested.
    """

    def __init__(self, schema: Schema, model: Model, significant_count: int | None) -> None:
        self.schema, self.model, self.significant_count = schema, model, significant_count
        full = model.decomposition
        self.selected = full  # the leading components, which T² and Q refer to
        if significant_count is not None:
            self.selected = full.truncate(max(min(significant_count, full.variances.size), 1))
        has_pixels = is_image(schema.samples)
        count = np.clip(
            self.selected.variances.size, 3 if has_pixels else 2, _MAX_PLOTTED_COMPONENTS
        )
        self.plotted = list(range(min(count, full.variances.size)))
        self.score_columns = slice(_FIRST_SCORE, _FIRST_SCORE + len(self.plotted))
        self.cloud = PointCloud(schema, full, [0, min(1, len(self.plotted) - 1)])
        self.image = ScoreImage(schema, full, self.plotted) if has_pixels else None
        self.series = ScoreSeries(schema, full, self.plotted)
        self.id_detector = IdDetector(self.selected)
        self.t2 = ExtremeRows(compute_t2_limit(self.selected, ALPHA, fitted=True))
        self.q = ExtremeRows(compute_q_limit(self.selected, ALPHA, fitted=True))
        self.empty_row_count = self.incomplete_row_count = 0

    def add(self, batch: Batch) -> None:
        scores = replace(batch, values=batch.values[:, self.score_columns])
        self.cloud.add(replace(batch, values=scores.values[:, self.cloud.components]))
        if self.image is not None:
            self.image.add(scores)
        if self.series.is_chronological:
            self.series.add(scores)
        statistics = replace(batch, values=batch.values[:, _T2_AND_Q])
        t2, q = statistics.values.T
        self.t2.add(statistics, t2)
        self.q.add(statistics, q)
        self.id_detector.add(batch.values[~np.isnan(t2), self.score_columns.stop :])
        missing_counts = batch.values[:, _MISSING_COUNT]
        empty_count = int(np.count_nonzero(missing_counts == self.selected.n_present_features))
        self.empty_row_count += empty_count
        self.incomplete_row_count += int(np.count_nonzero(missing_counts)) - empty_count


class ExtremeRows(TopRows):
    """The T² and Q of the rows that are highest in one of them, and the count above `limit`."""

    def __init__(self, limit: float) -> None:
        super().__init__(_EXTREME_ROW_COUNT, 2)
        self.limit, self.outlier_count = limit, 0

    def add(self, batch: Batch, priorities: Array) -> None:
        super().add(batch, priorities)
        self.outlier_count += int(np.count_nonzero(priorities > self.limit))


class IdDetector:
    """Detects features that identify rows, among those that may be distinct integers."""

    def __init__(self, model: Decomposition) -> None:
        # Of all sets of n distinct integers, consecutive ones have the smallest deviation.
        relative_stds = model.scaling.std / math.sqrt((model.n_samples**2 - 1) / 12)
        candidates = np.flatnonzero((relative_stds > 0.99) & (model.n_samples >= _MIN_ID_ROWS))
        if candidates.size > _MAX_ID_CANDIDATES:
            # IDs are usually at either end of a table, and row numbers have the smallest deviation.
            narrowest = candidates[np.argsort(relative_stds[candidates])[:3]]
            candidates = np.unique(np.concatenate([candidates[:3], candidates[-2:], narrowest]))
        self.candidates = candidates
        self._is_consecutive = np.abs(relative_stds[candidates] - 1) < 1e-6
        flags = np.ones((3, candidates.size), bool)
        self._is_integer, self._is_increasing, self._is_decreasing = flags
        self._last_row = np.empty((0, candidates.size))

    def add(self, values: Array) -> None:
        """Process the next rows of the candidates. A missing value rules a candidate out."""
        self._is_integer &= (values == np.floor(values)).all(axis=0)
        values = np.concatenate([self._last_row, values])
        self._is_increasing &= (values[1:] > values[:-1]).all(axis=0)
        self._is_decreasing &= (values[1:] < values[:-1]).all(axis=0)
        self._last_row = values[-1:].copy()

    def iter_ids(self, features: Axes) -> Iterator[tuple[int, str]]:
        """Yield the index of each feature that looks like an ID, with the evidence."""
        for index in np.flatnonzero(self._is_integer):
            feature = int(self.candidates[index])
            if self._is_increasing[index] or self._is_decreasing[index]:
                direction = "increase" if self._is_increasing[index] else "decrease"
                yield feature, f"its values are integers that {direction} with every row"
            elif self._is_consecutive[index]:
                yield feature, "it has exactly the standard deviation of consecutive integers"
            elif features.names and _ID_NAME.search(features.names[feature]):
                yield feature, "it is named like one, and holds integers with a wide range"


class _RowStatistics(Outliers):
    """Maps a row to T², Q, its number of missing values, its scores and its ID candidates."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis.selected, FLOAT64)
        model = analysis.model
        self._outliers = Outliers(analysis.selected, FLOAT64)  # of width 2, unlike `self`
        self._transform = Transform(model.decomposition, FLOAT64, analysis.plotted)
        self._impute = Impute(model.decomposition) if model.settings.missing == "impute" else None
        self._score_columns = analysis.score_columns
        self._id_candidates = analysis.id_detector.candidates
        self.width = self._score_columns.stop + self._id_candidates.size
        # A block can have millions of rows of a few bytes. float32 halves their results.
        self.dtype = FLOAT32 if analysis.schema.dtype.itemsize <= 2 else FLOAT64

    def __call__(self, values: Values) -> Array:
        result = np.empty((values.shape[0], self.width), self.dtype)
        # Q needs dense rows, so sparse ones are densified one tile at a time.
        tile_rows = min(self._tile_rows or MAX_BATCH_ROWS, MAX_BATCH_ROWS)
        for rows in split_evenly(values.shape[0], tile_rows):
            tile = to_dense(values[rows])
            missing_mask = np.isnan(tile) & self._scaling.present
            result[rows, _T2_AND_Q] = self._outliers(tile)
            result[rows, _MISSING_COUNT] = np.count_nonzero(missing_mask, axis=1)
            result[rows, self._score_columns] = self._transform(self._fill_missing(tile))
            result[rows, self._score_columns.stop :] = tile[:, self._id_candidates]
        return result

    def _fill_missing(self, tile: Array) -> Values:
        if self._impute is None:
            return tile
        with np.errstate(all="ignore"):
            return self._impute.apply(Block(tile.astype(FLOAT64)), {})
