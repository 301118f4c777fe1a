"""The colors and matplotlib elements that the plots share: text, arrows and maps."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkpca._data.coordinates import rate_latitude
from chunkpca._data.schema import Axes as DataAxes
from chunkpca._math.arrays import Array
from chunkpca.plot._labels import format_axis, get_axis_name, get_axis_values, wrap_text

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

BLUE, RED, GRAY, LIGHT_GRAY, BLACK = "#33689e", "#c2452d", "#5c6470", "#d5d9de", "#1d232b"
# Text properties that disable mathtext and TeX. Any text that comes from the data needs them.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

# Point labels, with sizes in typographic points.
_FONT_SIZE, _CHAR_WIDTH, _LINE_HEIGHT = 7.5, 4.5, 9
_LABEL_DISTANCES = np.array([3, 11, 20, 30])
_LABEL_ANGLES = np.deg2rad([0, 40, -40, 90, -90, 140, -140, 180])

_MAX_MAP_SIZE = 800  # cells per axis
_MAX_ASPECT_RATIO = 6
_LATITUDE_DIMS = {"lat", "latitude"}
_VERTICAL_DIMS = _LATITUDE_DIMS | {"y"}
_SPATIAL_DIMS = _VERTICAL_DIMS | {"lon", "longitude", "x"}


def label_axes(ax: "Axes", x_label: str = "", y_label: str = "") -> None:
    """Set the axis labels that are not empty, and hide the top and right spines."""
    if x_label:
        ax.set_xlabel(x_label, **PLAIN_TEXT)
    if y_label:
        ax.set_ylabel(y_label, **PLAIN_TEXT)
    ax.spines[["top", "right"]].set_visible(False)


def set_title(ax: "Axes", text: str) -> None:
    """Set the left title, which leaves the center title to the caller."""
    ax.set_title(text, loc="left", fontsize="medium", **PLAIN_TEXT)


def set_caption(ax: "Axes", text: str) -> None:
    """Set the right title to a note in small type."""
    ax.set_title(text, loc="right", fontsize="small", color=GRAY, **PLAIN_TEXT)


def draw_legend(ax: "Axes", handles: Sequence["Artist"], labels: Sequence[str], title: str) -> None:
    """Draw a legend to the right of `ax`."""
    style = {"frameon": False, "alignment": "left", "handletextpad": 0.2}
    # matplotlib skips labels that start with an underscore, so the text is set afterwards.
    placeholders = ["label"] * len(labels)
    legend = ax.legend(handles, placeholders, loc="upper left", bbox_to_anchor=(1, 1), **style)
    legend.set_title(wrap_text(title))
    legend.get_title().set(**PLAIN_TEXT)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=wrap_text(label), **PLAIN_TEXT)


def draw_arrow(ax: "Axes", tip: Array) -> None:
    """Draw an arrow from the origin to `tip`."""
    style = {"arrowstyle": "-|>", "color": RED, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", tuple(tip), (0, 0), arrowprops=style, annotation_clip=False)


def label_points(ax: "Axes", points: Array, labels: Sequence[str], radial: bool = False) -> None:
    """Label `points` greedily, each at the nearest offset with the smallest overlap.

    The preferred direction is to the right. If `radial`, the points are the tips of arrows, so it
    is away from the origin, and the arrows are obstacles too.
    """
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()  # The layout determines the size of `ax`.
    points_per_pixel = 72 / figure.dpi
    frame = ax.bbox.get_points()[None] * points_per_pixel
    markers = np.vstack([points * scale for scale in np.linspace(1, 0, 15 if radial else 1)])
    markers = ax.transData.transform(markers) * points_per_pixel
    obstacles = np.stack([markers - 2, markers + 2], axis=1)
    leader = {"arrowstyle": "-", "color": GRAY, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 2}
    style = {"ha": "center", "va": "center", "size": _FONT_SIZE, "color": BLACK, **PLAIN_TEXT}
    style |= {"bbox": {"pad": 0, "visible": False}, "in_layout": False}

    for point, label in zip(points, map(wrap_text, labels), strict=True):
        lines = label.split("\n")
        half_size = np.array([_CHAR_WIDTH * max(map(len, lines)), _LINE_HEIGHT * len(lines)]) / 2
        angles = _LABEL_ANGLES + radial * np.arctan2(point[1], point[0])
        directions = np.c_[np.cos(angles), np.sin(angles)]
        clearance = half_size * np.clip(2 * directions, -1, 1)
        offsets = (_LABEL_DISTANCES[:, None, None] * directions + clearance).reshape(-1, 2)
        centers = ax.transData.transform(point) * points_per_pixel + offsets
        candidates = np.stack([centers - half_size, centers + half_size], axis=1)
        area_outside = 4 * half_size.prod() - _compute_overlaps(candidates, frame)
        best = int(np.argmin((_compute_overlaps(candidates, obstacles) + area_outside).round()))
        obstacles = np.concatenate([obstacles, candidates[[best]]])
        line = leader if best >= len(_LABEL_ANGLES) else None
        offset = tuple(offsets[best])
        ax.annotate(label, tuple(point), offset, "data", "offset points", line, **style)


def _compute_overlaps(rectangles: Array, others: Array) -> Array:
    """Return each rectangle's total overlap with `others`. A rectangle is its two corners."""
    lower = np.maximum(rectangles[:, None, 0], others[:, 0])
    upper = np.minimum(rectangles[:, None, 1], others[:, 1])
    return np.asarray(np.maximum(upper - lower, 0).prod(axis=2).sum(axis=1))


def select_map_axes(grid: DataAxes) -> tuple[int, int]:
    """Return the vertical and the horizontal axis of a map: the spatial or the longest axes."""
    names = [get_axis_name(grid, axis).lower() for axis in range(len(grid.shape))]

    def rank_axis(axis: int) -> tuple[bool, bool, int]:
        return grid.shape[axis] > 1, names[axis] in _SPATIAL_DIMS, grid.shape[axis]

    first, second = sorted(sorted(range(len(names)), key=rank_axis)[-2:])
    first_step, second_step = (abs(_compute_latitude_step(grid, axis)) for axis in (first, second))
    is_transposed = names[second] in _VERTICAL_DIMS or (
        names[first] not in _VERTICAL_DIMS and second_step > first_step
    )
    return (second, first) if is_transposed else (first, second)


def compute_map_stride(size: int) -> int:
    """Return the number of elements per map cell, for an axis of length `size`."""
    return math.ceil(size / _MAX_MAP_SIZE)


def draw_map(
    ax: "Axes", cells: Array, grid: DataAxes, limit: float | None = None, quantity: str = ""
) -> None:
    """Draw `cells`, which are laid out by `select_map_axes` and `compute_map_stride`.

    The color scale spans `-limit` to `limit`. Without `limit`, the cells hold RGBA colors.
    """
    y_axis, x_axis = select_map_axes(grid)
    y, has_y_coordinate = _get_cell_centers(grid, y_axis)
    x, _ = _get_cell_centers(grid, x_axis)
    mesh = ax.pcolormesh(x, y, cells, rasterized=True)
    if limit is not None:
        mesh.set(cmap="RdBu_r", clim=(-limit, limit))
        colorbar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.035, 1)))
        colorbar.set_label(wrap_text(quantity), **PLAIN_TEXT)
    # North is at the top. Without any coordinate, the first row is, as in an image.
    step = _compute_latitude_step(grid, y_axis)
    ax.yaxis.set_inverted(step * (y[-1] - y[0]) < 0 if step else not has_y_coordinate)
    ax.set_facecolor(LIGHT_GRAY)
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.locator_params(nbins=5)
    ax.set_xlabel(format_axis(grid, x_axis), **PLAIN_TEXT)
    ax.set_ylabel(format_axis(grid, y_axis), **PLAIN_TEXT)
    names = {get_axis_name(grid, axis).lower() for axis in (y_axis, x_axis)}
    is_spatial = grid.dims is None or names <= _SPATIAL_DIMS
    if is_spatial and 1 / _MAX_ASPECT_RATIO < ax.get_data_ratio() < _MAX_ASPECT_RATIO:
        ax.set_aspect("equal")


def _get_cell_centers(grid: DataAxes, axis: int) -> tuple[Array, bool]:
    """Return the strided coordinate and True if it is monotonic, or else indices and False."""
    size = grid.shape[axis]
    stride = compute_map_stride(size)
    values = get_axis_values(grid, axis)
    if values is not None and values.dtype.kind in "iuf":
        steps = np.diff(values.astype(float))
        if (steps > 0).all() or (steps < 0).all():
            return values[::stride].astype(float), True
    return np.arange(0, size, stride), False


def _compute_latitude_step(grid: DataAxes, axis: int) -> float:
    """Return the mean step of the latitude along `axis`, or 0 if it has no main direction."""
    dim = get_axis_name(grid, axis)
    for name, coord in grid.coords.items():
        is_latitude = name.lower() in _LATITUDE_DIMS or rate_latitude(name, coord)
        if is_latitude and dim in coord.dims and coord.values.dtype.kind in "iuf":
            steps = np.diff(coord.values.astype(float), axis=coord.dims.index(dim))
            steps = steps[np.isfinite(steps)]
            if abs(np.sign(steps).sum()) > steps.size / 2:
                return float(steps.mean())
    return 0
