"""Labels and coordinates of rows, features and components, in the form that figures need."""

import textwrap
from dataclasses import replace

import numpy as np

from chunkpca._data.coordinates import CALENDAR, Coordinate
from chunkpca._data.schema import Axes
from chunkpca._math.arrays import Array
from chunkpca._math.decomposition import Decomposition

_LINE_WIDTH = 32  # characters
_MAX_LINES = 4
_DAYS_PER_YEAR = {"360_day": 360, "365_day": 365, "noleap": 365, "366_day": 366, "all_leap": 366}
_MICROSECONDS_PER_DAY = 86_400e6


def wrap_text(value: object) -> str:
    """Return `value` as printable, wrapped text.

    Very long text is elided in the middle, because long names often differ only at the end.
    """
    text = "".join(char if char.isprintable() else " " for char in str(value))
    lines = textwrap.wrap(text, _LINE_WIDTH)
    if len(lines) > _MAX_LINES:
        return f"{text[: _LINE_WIDTH - 1]}…\n{text[-_LINE_WIDTH:]}"
    return "\n".join(lines)


def format_component(model: Decomposition, index: int) -> str:
    """Return the name and the variance ratio of a component, such as "PC1 (62.0%)"."""
    prefix = "rotated " if model.rotation else ""
    return f"{prefix}PC{index + 1} ({model.variance_ratios[index]:.1%})"


def format_feature(features: Axes, index: int) -> str:
    """Return the name of a feature, or else its coordinates, or else its index."""
    coord = features.coords.get(features.dims[0]) if features.dims else None
    if coord and len(features.shape) == 1 and coord.values.dtype.kind in "OUT":
        return coord.format_value(index)
    label = features.get_label(index)
    return label if isinstance(label, str) else f"feature {label}"


def format_column(name: str) -> str:
    """Return `name` with Arrow's placeholder for an unnamed pandas index replaced."""
    return name.replace("__index_level_0__", "index")


def get_axis_name(axes: Axes, axis: int) -> str:
    """Return the dimension name of `axis`, or else its position in the input."""
    return str(axes.dims[axis]) if axes.dims else f"axis {axes.positions[axis]}"


def format_axis(axes: Axes, axis: int) -> str:
    """Return the name of `axis` with the units of its coordinate."""
    name = get_axis_name(axes, axis)
    coord = axes.coords.get(name)
    units = coord.attrs.get("units") if coord and not coord.is_datetime else None
    return wrap_text(f"{name} ({str(units).replace('_', ' ')})" if units else name)


def get_axis_values(axes: Axes, axis: int) -> Array | None:
    """Return the plottable values of the dimension coordinate of `axis`, if it has one."""
    coord = axes.coords.get(axes.dims[axis]) if axes.dims else None
    return None if coord is None else to_plottable(coord)


def take_rows(coord: Coordinate, samples: Axes, row_indices: Array) -> Coordinate:
    """Return the values of `coord` at the C-order `row_indices` of the axes `samples`."""
    values = coord.broadcast_to(samples.dims or (), samples.shape)
    return replace(coord, dims=("row",), values=values[np.unravel_index(row_indices, values.shape)])


def to_plottable(coord: Coordinate) -> Array:
    """Return the values of `coord`, as decimal years if matplotlib cannot plot its calendar."""
    if CALENDAR not in coord.attrs:
        return coord.values
    days_per_year = _DAYS_PER_YEAR.get(coord.attrs[CALENDAR], 365.2425)
    return 1970 + coord.values / (_MICROSECONDS_PER_DAY * days_per_year)
