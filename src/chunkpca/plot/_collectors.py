"""Collectors, which reduce the scores of one pass to what a plot needs, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.block import get_region_shape
from chunkpca._data.dataset import Dataset
from chunkpca._data.schema import Axes, Schema, create_result_axes
from chunkpca._execution.resources import Resources
from chunkpca._math.arrays import FLOAT64, Array, split_evenly
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.projection import RowMap
from chunkpca._model.transform import Projection, iter_projected_blocks
from chunkpca.plot._artists import compute_map_stride, select_map_axes
from chunkpca.plot._labels import take_rows, to_plottable

if TYPE_CHECKING:
    import pyarrow as pa

MAX_BATCH_ROWS = 2**16  # bounds the temporaries where a block has millions of narrow rows
MAX_POINTS = 5000
_HISTOGRAM_BINS = 1024  # per axis; merged for drawing, once the occupied range is known
_HISTOGRAM_STDS = 8  # the minimum range on each side of zero
_MAX_SERIES_BINS = 4096


@dataclass(frozen=True)
class Batch:
    """The float64 results for some rows, with their C-order indices and passthrough columns."""

    values: Array
    row_indices: Array
    passthrough: "pa.Table | None"


def iter_batches(dataset: Dataset, row_map: RowMap, resources: Resources) -> Iterator[Batch]:
    """Apply `row_map` to `dataset` in one pass, and yield the results in block order."""
    columns = create_result_axes("column", [str(index) for index in range(row_map.width)])
    projection = Projection.for_dataset(dataset, row_map, columns)
    shape, row_count = dataset.schema.samples.shape, 0
    for block in iter_projected_blocks(dataset, projection, resources):
        for rows in split_evenly(block.n_rows, MAX_BATCH_ROWS):
            indices = np.arange(rows.start, rows.stop)
            if block.region is None or len(shape) == 1:
                indices += row_count
            else:
                origin = np.array([[span.start] for span in block.region])
                positions = origin + np.unravel_index(indices, get_region_shape(block.region))
                indices = np.ravel_multi_index(tuple(positions), shape)
            passthrough = None if block.passthrough is None else block.passthrough[rows]
            yield Batch(block.values[rows].astype(FLOAT64, copy=False), indices, passthrough)
        row_count += block.n_rows


class TopRows:
    """The `size` rows of highest priority so far, in descending order. NaN is never selected."""

    def __init__(self, size: int, width: int) -> None:
        self.values = np.empty((0, width))
        self.row_indices = np.empty(0, np.int64)
        self.records: list[dict[str, object]] = []  # the passthrough columns of each row
        self._size = size
        self._priorities = np.empty(0)

    def add(self, batch: Batch, priorities: Array) -> None:
        threshold = self._priorities[-1] if self._priorities.size == self._size else -np.inf
        new = np.flatnonzero(priorities > threshold)
        if not new.size:
            return
        new = new[np.argsort(-priorities[new], kind="stable")[: self._size]]
        records, table = list(self.records), batch.passthrough
        records += [{}] * new.size if table is None else table.take(new).to_pylist()
        priorities = np.concatenate([self._priorities, priorities[new]])
        top = np.argsort(-priorities, kind="stable")[: self._size]
        self._priorities = priorities[top]
        self.values = np.concatenate([self.values, batch.values[new]])[top]
        self.row_indices = np.concatenate([self.row_indices, batch.row_indices[new]])[top]
        self.records = [records[index] for index in top]


class PointCloud:
    """The scores of two components, as a histogram of all rows and a uniform sample of them.

    The border bins count the rows outside the range, so `counts` sums to `row_count`.
    """

    def __init__(self, schema: Schema, model: Decomposition, components: list[int]) -> None:
        self.schema, self.model, self.components = schema, model, components
        self.row_count = self.dropped_count = 0
        self.sample = TopRows(MAX_POINTS, 2)
        self.counts = np.zeros((_HISTOGRAM_BINS + 2, _HISTOGRAM_BINS + 2), np.int64)
        self.lower_edge, self.bin_width = np.zeros(2), np.ones(2)
        self._rng = np.random.default_rng(0)
        # The standard deviations of the scores in the fit, with 1 for a constant score.
        variances = model.explained_variances
        stds = np.where(model.whiten | (variances == 0), 1.0, np.sqrt(variances))
        self.score_stds = stds[components] / (np.linalg.norm(stds) if model.unit_length else 1)

    def add(self, batch: Batch) -> None:
        is_valid = ~np.isnan(batch.values[:, 0])
        self.sample.add(batch, np.where(is_valid, self._rng.random(is_valid.size), np.nan))
        points = batch.values if is_valid.all() else batch.values[is_valid]
        self.dropped_count += is_valid.size - len(points)
        if not len(points):
            return
        if not self.row_count:
            self._set_range(points)
        self.row_count += len(points)
        positions = (points - self.lower_edge) / self.bin_width + 1
        bins = np.clip(positions, 0, _HISTOGRAM_BINS + 1).astype(np.intp)
        np.add.at(self.counts.ravel(), bins[:, 0] * (_HISTOGRAM_BINS + 2) + bins[:, 1], 1)

    def _set_range(self, points: Array) -> None:
        """Cover the fitted distribution and the bulk of `points`, which may differ from it."""
        lower, upper = np.quantile(points, [0.05, 0.95], axis=0, method="nearest")
        margin = np.maximum(upper - lower, self.score_stds)
        self.lower_edge = np.minimum(lower - margin, -_HISTOGRAM_STDS * self.score_stds)
        upper_edge = np.maximum(upper + margin, _HISTOGRAM_STDS * self.score_stds)
        self.bin_width = (upper_edge - self.lower_edge) / _HISTOGRAM_BINS


def _find_time_coordinate(samples: Axes) -> str | None:
    """Return the name of a time coordinate or dimension that varies between rows."""
    sizes = zip(samples.dims or (), samples.shape, strict=False)
    dims = [dim for dim, size in sizes if size != 1]
    for name, coord in samples.coords.items():
        if coord.is_datetime and not set(coord.dims).isdisjoint(dims):
            return name
    return next((dim for dim in dims if dim.lower() in ("time", "year")), None)


class ScoreSeries:
    """The minimum and maximum scores in bins of consecutive rows. Bins double as rows arrive.

    A bin is narrower than a pixel, so a line through all rows would look the same.
    """

    def __init__(self, schema: Schema, model: Decomposition, components: list[int]) -> None:
        self.model, self.components = model, components
        self._samples = schema.samples
        fields = schema.passthrough.schema if schema.passthrough else ()
        dates = (
            field.name for field in fields if str(field.type).startswith(("timestamp", "date"))
        )
        self._time_column = next(dates, None)
        self.time_name = _find_time_coordinate(schema.samples) or self._time_column
        self.row_count, self.bin_size = 0, 1
        self.minima, self.maxima = np.full((2, _MAX_SERIES_BINS, len(components)), np.nan)
        self.start_times: Array = np.empty(0)
        self._last_time: Array = np.empty(0)
        has_times = len(schema.samples.shape) == 1 and bool(self.time_name)
        self._is_increasing = self._is_decreasing = has_times

    @property
    def is_chronological(self) -> bool:
        """Whether the rows have times, and those so far are strictly monotonic."""
        return self._is_increasing or self._is_decreasing

    def add(self, batch: Batch) -> None:
        times = self._get_times(batch)
        if not self.row_count:
            self.start_times, self._last_time = np.zeros(_MAX_SERIES_BINS, times.dtype), times[:0]
        sequence = np.concatenate([self._last_time, times])
        self._is_increasing &= bool((sequence[1:] > sequence[:-1]).all())
        self._is_decreasing &= bool((sequence[1:] < sequence[:-1]).all())
        self._last_time = times[-1:]

        rows = self.row_count + np.arange(times.size)
        self.row_count += times.size
        while self.row_count > _MAX_SERIES_BINS * self.bin_size:
            self._merge_bins()
        bins, is_start = rows // self.bin_size, rows % self.bin_size == 0
        self.start_times[bins[is_start]] = times[is_start]
        offsets = np.flatnonzero(np.diff(bins, prepend=-1))
        scores = batch.values[:, : len(self.components)]
        for extrema, ufunc in ((self.minima, np.fmin), (self.maxima, np.fmax)):
            extrema[bins[offsets]] = ufunc(extrema[bins[offsets]], ufunc.reduceat(scores, offsets))

    def _merge_bins(self) -> None:
        half = _MAX_SERIES_BINS // 2
        self.bin_size *= 2
        self.start_times[:half] = self.start_times[::2]
        for extrema, ufunc in ((self.minima, np.fmin), (self.maxima, np.fmax)):
            extrema[:half] = ufunc(extrema[::2], extrema[1::2])
            extrema[half:] = np.nan

    def _get_times(self, batch: Batch) -> Array:
        coord = self._samples.coords.get(self.time_name) if self.time_name else None
        if coord is not None:
            return to_plottable(take_rows(coord, self._samples, batch.row_indices))
        if self._time_column is not None and batch.passthrough is not None:
            return np.asarray(batch.passthrough.column(self._time_column).to_numpy())
        return batch.row_indices


def is_image(samples: Axes) -> bool:
    """Return whether the rows are pixels: they span two axes, and neither is time."""
    is_planar = sum(size > 1 for size in samples.shape) == 2 and min(samples.shape) > 0
    return is_planar and _find_time_coordinate(samples) is None


class ScoreImage:
    """The mean scores in the cells of a map, for rows that are pixels."""

    def __init__(self, schema: Schema, model: Decomposition, components: list[int]) -> None:
        self.samples, self.model, self.components = schema.samples, model, components
        sizes = {axis: self.samples.shape[axis] for axis in select_map_axes(self.samples)}
        self._strides = {axis: compute_map_stride(size) for axis, size in sizes.items()}
        self._shape = [math.ceil(size / self._strides[axis]) for axis, size in sizes.items()]
        self._counts = np.zeros(math.prod(self._shape))
        self._sums = np.zeros((len(components), self._counts.size))

    def add(self, batch: Batch) -> None:
        is_valid = ~np.isnan(batch.values[:, 0])
        positions = np.unravel_index(batch.row_indices[is_valid], self.samples.shape)
        y, x = (positions[axis] // stride for axis, stride in self._strides.items())
        cells = y * self._shape[1] + x
        np.add.at(self._counts, cells, 1.0)
        for sums, scores in zip(self._sums, batch.values[is_valid].T, strict=True):
            np.add.at(sums, cells, scores)

    def compute_means(self, components: Sequence[int]) -> Array:
        """Return an array of shape (y, x, len(components)), with NaN in cells without rows."""
        sums = self._sums[[self.components.index(component) for component in components]]
        means = sums / np.where(self._counts, self._counts, np.nan)
        return means.T.reshape(*self._shape, -1)
