"""Plots of collected scores: points or their density, the biplot, a series and an image."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import date
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from natsort import natsorted
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from chunkpca._data.coordinates import Coordinate
from chunkpca._data.covariates import DATE_PARTS, extract_date_part
from chunkpca._data.schema import Axes as DataAxes
from chunkpca._data.schema import Schema
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array
from chunkpca.plot import _artists as artists
from chunkpca.plot import _labels as labels
from chunkpca.plot._artists import BLUE, GRAY, LIGHT_GRAY, PLAIN_TEXT, RED
from chunkpca.plot._collectors import PointCloud, ScoreImage, ScoreSeries
from chunkpca.plot._components import find_top_features
from chunkpca.plot._labels import format_component, wrap_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

MAX_GROUPS = 10  # the number of colors that are easy to distinguish
_MAX_NAMED_POINTS = 60
_MISSING_LABEL = "(missing)"
_DENSITY_BIN_RANGE = (50, 160)  # per axis
_DENSITY_COLORS = ["#cfe0f0", "#7aa7d2", BLUE, "#10294a"]  # The first still shows a single row.
_SERIES_COLORS = [BLUE, RED, "tab:green", "tab:orange", "tab:purple", "tab:brown"]
_STRETCH_PERCENTILES = (2, 98)
_MAX_ARROWS = 10
# Sizes in the biplot, as fractions of the axis range.
_ARROW_LENGTH, _LINE_HEIGHT, _CHAR_WIDTH = 0.38, 0.055, 0.016


def check_row_values(schema: Schema, option: str, selector: ArrayLike) -> None:
    """Validate `selector`, the value of the argument `option`, before any data is read."""
    if not isinstance(selector, str):
        if schema.n_rows >= 0 and np.shape(selector) != schema.samples.shape:
            _check_row_count(option, np.shape(selector), schema.n_rows)
    elif selector not in _list_columns(schema) and not _find_coordinate(schema.samples, selector):
        available = [*_list_columns(schema), *schema.samples.coords]
        raise ValueError(
            f"{option}={selector!r} is not a passthrough column or a coordinate of the rows, which "
            f"have {available or 'none'}. Use one of those, or pass one value per row."
        )


def _check_row_count(option: str, shape: tuple[int, ...], row_count: int) -> None:
    if shape != (row_count,):
        raise ValueError(
            f"{option} has shape {shape}, but X has {row_count} rows. Pass one value per row."
        )


def _list_columns(schema: Schema) -> list[str]:
    return list(schema.passthrough.schema.names) if schema.passthrough else []


def _find_coordinate(samples: DataAxes, name: str) -> Coordinate | None:
    """Return the coordinate `name`, which may be a date component such as "time.month"."""
    base_name, _, field = name.rpartition(".")
    if name not in samples.coords and base_name in samples.coords and field in DATE_PARTS:
        dates = samples.coords[base_name]
        return Coordinate(dates.dims, extract_date_part(dates, field, base_name))
    return samples.coords.get(name)


def _get_row_values(cloud: PointCloud, option: str, selector: ArrayLike) -> Array:
    """Return the value of a column, a coordinate or an array for each sampled row."""
    samples, row_indices = cloud.schema.samples, cloud.sample.row_indices
    if not isinstance(selector, str):
        values = np.asarray(selector).ravel()
        _check_row_count(option, values.shape, cloud.row_count + cloud.dropped_count)
        return np.asarray(values[row_indices])
    if selector in _list_columns(cloud.schema):
        return np.array([record[selector] for record in cloud.sample.records])
    coord = _find_coordinate(samples, selector)
    assert coord is not None
    return labels.to_plottable(labels.take_rows(coord, samples, row_indices))


def _get_point_names(cloud: PointCloud, names: ArrayLike | bool) -> Array | None:
    """Resolve `names`. True selects the first column or coordinate of unique strings."""
    if not isinstance(names, bool):
        if cloud.row_count > _MAX_NAMED_POINTS:
            raise ValueError(
                f"`names` can label {_MAX_NAMED_POINTS} points at most, but X has "
                f"{cloud.row_count:,} rows. Plot fewer rows, or use `color`."
            )
        return _get_row_values(cloud, "names", names)
    if names and cloud.row_count <= _MAX_NAMED_POINTS:
        for name in (*_list_columns(cloud.schema), *cloud.schema.samples.coords):
            values = _get_row_values(cloud, "names", name)
            if all(isinstance(value, str) for value in values) and len(set(values)) == len(values):
                return values
    return None


def draw_points(
    ax: "Axes",
    cloud: PointCloud,
    color: ArrayLike | None = None,
    names: ArrayLike | bool = True,
    as_background: bool = False,
) -> None:
    """Draw `cloud` as points, or as a density if it exceeds its sample and `color` is None."""
    sample_size = len(cloud.sample.values)
    caption = f"{cloud.row_count:,} rows"
    if color is not None:
        title = color if isinstance(color, str) else ""
        _draw_colored_points(ax, cloud, _get_row_values(cloud, "color", color), title)
        if sample_size < cloud.row_count:
            caption = f"a random sample of {sample_size:,} of {caption}"
    elif sample_size == cloud.row_count:
        _scatter(ax, cloud, color=_DENSITY_COLORS[1] if as_background else BLUE)
    else:
        _draw_density(ax, cloud, _DENSITY_COLORS[:2] if as_background else _DENSITY_COLORS)
        if outside_count := _mark_border_bins(ax, cloud):
            caption += f"; {outside_count:,} beyond the range (red crosses)"
    if cloud.dropped_count:
        caption += f"\n{cloud.dropped_count:,} left out for missing values"
    artists.set_caption(ax, caption)
    artists.label_axes(ax, *(format_component(cloud.model, index) for index in cloud.components))
    point_names = _get_point_names(cloud, names)
    if point_names is not None:
        ax.margins(0.1)
        artists.label_points(ax, cloud.sample.values, [str(name) for name in point_names])


def _scatter(
    ax: "Axes", cloud: PointCloud, mask: Array | None = None, **colors: Any
) -> "PathCollection":
    points = cloud.sample.values
    x, y = (points if mask is None else points[mask]).T
    size = np.clip(900 / math.sqrt(len(points) + 1), 5, 60) / 2
    return ax.scatter(x, y, size, alpha=0.8, linewidths=0, rasterized=len(points) > 500, **colors)


def _draw_colored_points(ax: "Axes", cloud: PointCloud, values: Array, title: str) -> None:
    """Use a color scale for continuous `values`. A few dates or integers are categorical."""
    groups = [_format_group(value) for value in values]
    is_valid = np.array([group != _MISSING_LABEL for group in groups], bool)
    valid = values[is_valid]
    is_date = all(isinstance(value, date | np.datetime64) for value in valid)
    is_numeric = valid.dtype.kind != "m" and all(isinstance(value, Number) for value in valid)
    has_many_values = len(set(groups) - {_MISSING_LABEL}) > MAX_GROUPS
    has_fractions = is_numeric and not all(float(value).is_integer() for value in valid)
    if not (has_fractions or (has_many_values and (is_date or is_numeric))):
        _draw_groups(ax, cloud, groups, title)
        return
    dates = import_optional("matplotlib.dates", "plot")
    numbers = np.full(len(values), np.nan)
    numbers[is_valid] = dates.date2num(valid) if is_date else valid
    is_finite = np.isfinite(numbers)
    _scatter(ax, cloud, ~is_finite, color=LIGHT_GRAY)
    colorbar = ax.figure.colorbar(_scatter(ax, cloud, is_finite, c=numbers[is_finite]), ax=ax)
    colorbar.set_label(wrap_text(title), **PLAIN_TEXT)
    if is_date:
        colorbar.locator = dates.AutoDateLocator()
        colorbar.formatter = dates.AutoDateFormatter(colorbar.locator)


def _format_group(value: object) -> str:
    if isinstance(value, np.datetime64):
        value = None if np.isnat(value) else str(np.datetime_as_string(value, "auto"))
    # pandas' NA cannot be compared, so missing values are identified by their text.
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
    return _MISSING_LABEL if is_missing else str(value)


def _draw_groups(ax: "Axes", cloud: PointCloud, groups: list[str], title: str) -> None:
    counts = Counter(groups)
    names = natsorted(group for group, _ in counts.most_common(MAX_GROUPS))
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    # A single call keeps the random order of the sample, so that no group covers another.
    _scatter(ax, cloud, color=[colors.get(group, LIGHT_GRAY) for group in groups])
    handles = [ax.plot([], [], "o", color=color)[0] for color in colors.values()]
    if len(counts) > MAX_GROUPS:
        names.append(f"{len(counts) - MAX_GROUPS:,} more")
        handles += ax.plot([], [], "o", color=LIGHT_GRAY)
    artists.draw_legend(ax, handles, names, title)


def _draw_density(ax: "Axes", cloud: PointCloud, colors: list[str]) -> None:
    """Crop the histogram to the occupied bins, and merge those to suit the number of rows."""
    counts, edges = cloud.counts[1:-1, 1:-1], []
    bin_count = np.clip(math.sqrt(cloud.row_count) / 3, *_DENSITY_BIN_RANGE)
    for axis in (0, 1):
        occupied = np.flatnonzero(counts.any(axis=1 - axis))
        start, stop = (occupied[0], occupied[-1] + 1) if occupied.size else (0, counts.shape[axis])
        stride = math.ceil((stop - start) / bin_count)
        bounds = np.arange(start, stop + stride, stride)
        counts = np.add.reduceat(counts, bounds[:-1], axis)
        edges.append(cloud.lower_edge[axis] + cloud.bin_width[axis] * bounds)
    palettes = import_optional("matplotlib.colors", "plot")
    norm = palettes.LogNorm(1, float(counts.max(initial=10)))
    colormap = palettes.LinearSegmentedColormap.from_list("", colors)
    cells = np.ma.masked_equal(counts.T, 0)
    mesh = ax.pcolormesh(*edges, cells, norm=norm, cmap=colormap, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="rows per cell", format="{x:,.0f}").minorticks_off()
    ax.use_sticky_edges = False


def _mark_border_bins(ax: "Axes", cloud: PointCloud) -> int:
    """Mark the rows outside the range of the histogram, and return their number."""
    border = cloud.counts.copy()
    border[1:-1, 1:-1] = 0
    if border.any():
        x, y = (cloud.lower_edge + cloud.bin_width * (np.argwhere(border) - 0.5)).T
        ax.scatter(x, y, 16, RED, marker="x", linewidths=0.9, rasterized=True)
    return int(border.sum())


def draw_biplot(ax: "Axes", cloud: PointCloud, features: DataAxes) -> None:
    """Draw `cloud`, with arrows for the features that have the largest loadings."""
    draw_points(ax, cloud, names=False, as_background=True)
    model, components = cloud.model, cloud.components
    loadings = model.directions[components].T * np.sqrt(model.explained_variances[components])
    shown = find_top_features(model, np.hypot(*loadings.T), _MAX_ARROWS)
    ranges = np.ptp([(0, *ax.get_xlim()), (0, *ax.get_ylim())], axis=1)
    tips = loadings[shown] * cloud.score_stds
    tips *= _ARROW_LENGTH / (np.abs(tips / ranges).max() or 1)
    names = [wrap_text(labels.format_feature(features, index)) for index in shown]
    line_count = max(name.count("\n") + 1 for name in names)
    heights = _separate_labels(tips, _LINE_HEIGHT * ranges[1] * line_count)
    char_width = _CHAR_WIDTH * ranges[0]
    background = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    for name, tip, y in zip(names, tips, heights, strict=True):
        sign, align = (1, "left") if tip[0] >= 0 else (-1, "right")
        artists.draw_arrow(ax, tip)
        # Labels start beyond the longest arrow of their half-plane, so that they cover none.
        x = sign * (np.max(sign * tips[:, 0]) + 2 * char_width)
        ax.plot([tip[0], x], [tip[1], y], ":", color=GRAY, linewidth=0.7)
        ax.text(x, y, name, ha=align, va="center", size="small", bbox=background, **PLAIN_TEXT)
        ax.update_datalim([(0, 0), (x + sign * max(map(len, name.split("\n"))) * char_width, y)])
    ax.autoscale_view()


def _separate_labels(tips: Array, spacing: float) -> Array:
    """Return the y values closest to `tips` that are `spacing` apart within each half-plane."""
    heights = tips[:, 1].copy()
    order = np.argsort(heights)
    for indices in (order[tips[order, 0] >= 0], order[tips[order, 0] < 0]):
        if indices.size:
            offsets = spacing * np.arange(indices.size)
            heights[indices] = isotonic_regression(heights[indices] - offsets).x + offsets
    return heights


def draw_series(
    ax: "Axes", series: ScoreSeries, components: Sequence[int], standardize: bool = False
) -> None:
    """Draw the scores against time, or against the row index if the rows are not chronological."""
    bin_count = math.ceil(series.row_count / series.bin_size)
    if series.is_chronological and series.time_name:
        x, x_label = series.start_times[:bin_count], labels.format_column(series.time_name)
    else:
        x, x_label = np.arange(bin_count) * series.bin_size, "row"
    ax.set_prop_cycle(color=_SERIES_COLORS)
    names = [format_component(series.model, component) for component in components]
    for component, name in zip(components, names, strict=True):
        column = series.components.index(component)
        extrema = np.c_[series.minima[:bin_count, column], series.maxima[:bin_count, column]]
        if standardize:
            extrema /= series.model.score_stds[component] or 1
        line = (x, extrema[:, 0]) if series.bin_size == 1 else (x.repeat(2), extrema.ravel())
        ax.plot(*line, linewidth=1.2 if bin_count < 300 else 0.6, label=name, alpha=0.9)
    if len(names) == 1:
        artists.set_title(ax, names[0])
    else:
        artists.draw_legend(ax, ax.lines[-len(names) :], names, "")
    if x.dtype.kind == "M":
        dates = import_optional("matplotlib.dates", "plot")
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    ax.axhline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    ax.margins(x=0.01)
    artists.label_axes(ax, x_label, "score (s.d.)" if standardize else "score")


def draw_image(ax: "Axes", image: ScoreImage, components: Sequence[int]) -> None:
    """Draw one component on a color scale, or three as red, green and blue."""
    means = image.compute_means(components)
    is_valid = ~np.isnan(means[..., 0])
    if not is_valid.any():
        raise ValueError("Every pixel of X is missing, so there is nothing to draw.")
    lower, upper = np.percentile(means[is_valid], _STRETCH_PERCENTILES, axis=0)
    if len(components) == 1:
        artists.draw_map(ax, means[..., 0], image.samples, max(-lower[0], upper[0]) or 1, "score")
        artists.set_title(ax, format_component(image.model, components[0]))
    else:
        colors = np.clip((means - lower) / np.where(upper > lower, upper - lower, 1), 0, 1)
        artists.draw_map(ax, np.dstack([np.nan_to_num(colors), is_valid]), image.samples)
        red, green, blue = np.add(components, 1)
        artists.set_title(ax, f"PC{red} in red, PC{green} in green, PC{blue} in blue")
