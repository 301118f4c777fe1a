"""Plots of the model alone: the scree plot, the loadings and the correlation circle."""

from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from chunkpca._data.labels import scatter_to_grid
from chunkpca._data.schema import Axes as DataAxes
from chunkpca._math.arrays import Array
from chunkpca._math.decomposition import Decomposition, LoadingKind, compute_loadings
from chunkpca._model.export import Summary
from chunkpca.plot import _artists as artists
from chunkpca.plot import _labels as labels
from chunkpca.plot._artists import BLACK, BLUE, GRAY, LIGHT_GRAY, PLAIN_TEXT, RED
from chunkpca.plot._labels import format_component, format_feature, wrap_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LoadingsPlotKind: TypeAlias = Literal["bars", "spectrum", "map"]

MAX_LABELED_FEATURES = 20
_MAX_SCREE_BARS = 60
_MAX_SCREE_TICKS = 10
_PANEL_FRACTION = 0.74  # of the height per variable; the rest is for its labels
_MIN_RELATIVE_ARROW_NORM = 0.3  # Shorter arrows would only crowd the center.


def draw_scree(
    ax: "Axes", summary: Summary, count: int | None = None, selected_count: int | None = None
) -> None:
    """Draw the first `count` variance ratios. Those after `selected_count` are gray."""
    percent = 100 * summary["ratio"][:count]
    errors = percent * summary["sampling"][:count]
    x = np.arange(percent.size) + 1
    has_bars = percent.size <= _MAX_SCREE_BARS
    if has_bars:
        colors = np.where(x <= (selected_count or percent.size), BLUE, LIGHT_GRAY).tolist()
        ax.bar(x, percent, color=colors, alpha=0.7)
        ax.errorbar(x, percent, errors, fmt="none", color=BLACK, linewidth=1, capsize=2)
    else:
        ax.plot(x, percent, color=BLUE)
        ax.fill_between(x, percent - errors, percent + errors, color=BLUE, alpha=0.3, lw=0)
    artists.label_axes(ax, y_label="explained variance (%) ± sampling error")
    ax.yaxis.label.set_color(BLUE)
    ax.set_ylim(bottom=0)
    if percent.size <= _MAX_SCREE_TICKS:
        ax.set_xticks(x)
    else:
        ax.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
        ax.set_xticks([1, *np.intersect1d(ax.get_xticks(), x[2:])])
    ax.xaxis.set_major_formatter("PC{x:.0f}")

    # On a second axis, the cumulative curve leaves the bars their full height.
    right = ax.twinx()
    right.plot(x, percent.cumsum(), marker="o" if has_bars else "", markersize=3, color=RED)
    right.set_ylabel("cumulative (%)", color=RED)
    right.set_ylim(0, 103)
    right.spines[["top", "left", "bottom"]].set_visible(False)


def find_top_features(model: Decomposition, magnitudes: Array, count: int) -> list[int]:
    """Return the `count` present features with the largest `magnitudes`, in descending order."""
    return _find_largest(np.where(model.scaling.present, magnitudes, np.nan), count)


def _find_largest(values: Array, count: int) -> list[int]:
    valid = np.flatnonzero(~np.isnan(values))
    return [int(index) for index in valid[np.argsort(-values[valid], kind="stable")[:count]]]


def draw_correlation_circle(
    ax: "Axes", model: Decomposition, features: DataAxes, components: list[int]
) -> None:
    """Draw the correlations of the features with two `components` as arrows in the unit circle."""
    tips = np.nan_to_num(compute_loadings(model, "correlation")[components].T)
    norms = np.hypot(*tips.T)
    shown = find_top_features(model, norms, MAX_LABELED_FEATURES)
    if len(shown) < model.n_present_features:
        shown = [index for index in shown if norms[index] >= _MIN_RELATIVE_ARROW_NORM * norms.max()]
        artists.set_caption(ax, f"the longest {len(shown)} of {model.n_present_features:,} arrows")
    angles = np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(angles), np.sin(angles), color=GRAY, linewidth=0.8)
    ax.axhline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    ax.axvline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    for tip in tips[shown]:
        artists.draw_arrow(ax, tip)
    limits, ticks = (-1.35, 1.35), np.linspace(-1, 1, 5)  # The margin is for the labels.
    ax.set(xlim=limits, ylim=limits, xticks=ticks, yticks=ticks, aspect="equal")
    x_name, y_name = (format_component(model, index) for index in components)
    artists.label_axes(ax, f"correlation with {x_name}", f"correlation with {y_name}")
    names = [format_feature(features, index) for index in shown]
    artists.label_points(ax, tips[shown], names, radial=True)


def infer_plot_kind(features: DataAxes) -> LoadingsPlotKind:
    """Return the kind of loadings plot that suits the shape and the labels of `features`."""
    for variable, _ in features.split_by_variable():
        grid = variable.cells.grid if variable.cells else variable
        if sum(size > 1 for size in grid.shape) > 1:
            return "map"
    if features.size <= MAX_LABELED_FEATURES or _get_spectral_axis(features) is None:
        return "bars"
    return "spectrum"


def compute_loadings_height(features: DataAxes) -> float:
    """Return the figure height that a loadings plot needs, in inches."""
    if features.variables or infer_plot_kind(features) != "bars":
        return 3.0 * max(len(features.variables), 1)
    longest_name = max(features.names or [""], key=len)
    bar_height = 0.2 + 0.12 * wrap_text(longest_name).count("\n")
    return 1 + min(max(features.size, 5), MAX_LABELED_FEATURES) * bar_height


def draw_loadings(
    ax: "Axes",
    model: Decomposition,
    features: DataAxes,
    component: int,
    plot_kind: LoadingsPlotKind | None = None,
    loading_kind: LoadingKind | None = None,
) -> None:
    """Draw the loadings of `component`, with one panel per variable."""
    if loading_kind is None:
        is_map = (plot_kind or infer_plot_kind(features)) == "map"
        loading_kind = "regression" if is_map and (features.dims or features.variables) else "unit"
    values = compute_loadings(model, loading_kind)[component]
    variables = features.split_by_variable()
    for index, (variable, columns) in enumerate(variables):
        panel, title = ax, format_component(model, component)
        if len(variables) > 1:
            ax.set_axis_off()
            height = 1 / (len(variables) - 1 + _PANEL_FRACTION)
            bottom = (len(variables) - 1 - index) * height
            panel = ax.inset_axes((0, bottom, 1, _PANEL_FRACTION * height))
            title += f": {wrap_text(variable.name)}"
        draw = _DRAW_FUNCTIONS[plot_kind or infer_plot_kind(variable)]
        draw(panel, values[columns], variable, _format_quantity(loading_kind, variable))
        artists.set_title(panel, title)


def _format_quantity(kind: LoadingKind, variable: DataAxes) -> str:
    if kind == "regression":
        return f"{variable.units or 'change'} per s.d. of the score"
    return {"unit": "loading", "contribution": "contribution (%)"}.get(kind, kind)


def _draw_bars(ax: "Axes", values: Array, features: DataAxes, quantity: str) -> None:
    shown = _find_largest(np.abs(values), MAX_LABELED_FEATURES)
    if len(shown) < np.count_nonzero(~np.isnan(values)):
        quantity += f" (the largest {len(shown)} of {values.size:,})"
    else:
        shown.sort()  # The input order makes the plots of several components comparable.
    y = np.arange(len(shown))
    ax.barh(y, values[shown], color=np.where(values[shown] > 0, RED, BLUE).tolist())
    names = [wrap_text(format_feature(features, index)) for index in shown]
    ax.set_yticks(y, names, fontsize="small", linespacing=0.9, **PLAIN_TEXT)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=6)
    ax.axvline(0, color=GRAY, linewidth=0.8)
    artists.label_axes(ax, quantity)


def _draw_spectrum(ax: "Axes", values: Array, features: DataAxes, quantity: str) -> None:
    x, x_label = _get_spectral_axis(features), "feature"
    if x is None:
        x = np.arange(values.size)
    elif features.dims is not None:
        x_label = labels.format_axis(features, int(np.argmax(features.shape)))
    order = np.argsort(x, kind="stable")
    ax.plot(x[order], values[order], color=BLUE, linewidth=1.2)
    ax.axhline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    artists.label_axes(ax, x_label, quantity)


def _get_spectral_axis(features: DataAxes) -> Array | None:
    """Return the x value of each feature, or None if they form a grid or have text labels."""
    if not features.shape or max(features.shape) < features.size:
        return None
    values = features.names or labels.get_axis_values(features, int(np.argmax(features.shape)))
    if values is None:
        return np.arange(features.size)
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return values
    try:
        return np.array(values, float)  # such as columns that are named by their wavelength
    except (ValueError, TypeError):
        return None


def _draw_map(ax: "Axes", values: Array, features: DataAxes, quantity: str) -> None:
    """Draw a map. If the grid has more axes, such as levels, draw the plane of largest norm."""
    values, grid = scatter_to_grid(values, features)
    if len(grid.shape) < 2:
        raise ValueError(
            f"A map needs features on two axes or more, but they have shape {grid.shape}. Use "
            "kind='spectrum', or fit the data in its original shape with source(data, samples=...)."
        )
    map_axes = artists.select_map_axes(grid)
    planes = np.moveaxis(values.reshape(grid.shape), map_axes, (-2, -1))
    squared_norms = np.nansum(planes**2, axis=(-2, -1))
    plane_index = np.unravel_index(squared_norms.argmax(), squared_norms.shape)
    plane = planes[plane_index]
    y_stride, x_stride = map(artists.compute_map_stride, plane.shape)
    limit = np.abs(np.nan_to_num(plane)).max() or 1
    artists.draw_map(ax, plane[::y_stride, ::x_stride], grid, limit, quantity)
    if squared_norms.size > 1:
        other_axes = [axis for axis in range(planes.ndim) if axis not in map_axes]
        positions = zip(other_axes, map(int, plane_index), strict=True)
        text = ", ".join(_format_position(grid, axis, index) for axis, index in positions)
        artists.set_caption(ax, f"at {wrap_text(text)}")


def _format_position(grid: DataAxes, axis: int, index: int) -> str:
    name = labels.get_axis_name(grid, axis)
    coord = grid.coords.get(name)
    if coord is None:
        return f"{name}[{index}]"
    return f"{name} {coord.format_value(index)} {coord.attrs.get('units', '')}".rstrip()


_DRAW_FUNCTIONS = {"bars": _draw_bars, "spectrum": _draw_spectrum, "map": _draw_map}
