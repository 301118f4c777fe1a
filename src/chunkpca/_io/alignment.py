"""Schema alignment: the one comparison of two sets of features, or of rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.coordinates import (
    Coordinate,
    are_same_units,
    compute_grid_tolerance,
    create_data_array,
    have_same_control_points,
    have_same_projection,
    is_vertical_level,
)
from chunkpca._data.labels import format_list, make_unique
from chunkpca._data.schema import Alignment, Axes, SchemaMismatchError, get_identity
from chunkpca._io.variants import has_alleles, match_variants
from chunkpca._math.arrays import Array

if TYPE_CHECKING:
    import xarray as xr

FITTED_DATA = "the data that PCA was fitted on"

# Names that dask, xarray and `reconstruct` generate do not identify a physical quantity.
_GENERATED_NAME = re.compile(r".*-[0-9a-f]{32}|__xarray_dataarray_variable__|reconstruction")
_CONVERT = "Convert it, and set its attribute 'units'."
_REGRID = "Select or interpolate it to the same coordinates, as xarray's `interp_like` does."


def align_schemas(
    expected: Axes,
    actual: Axes,
    *,
    expected_name: str = FITTED_DATA,
    actual_name: str = "X",
    allow_absent: bool = False,
    allow_extra: bool = True,
    compare_quantity: bool = True,
) -> Alignment:
    """Locate each expected feature among the actual features, by the labels that both have.

    Parameters
    ----------
    expected, actual : Axes
        The feature axes of two schemas. Without common labels, they are matched by position.
    expected_name, actual_name : str
        Their names in error messages.
    allow_absent, allow_extra : bool
        Whether labelled features may be absent from `actual`, and whether it may have others.
    compare_quantity : bool
        Whether the variable's name, units, standard name and vertical level must agree.

    Raises
    ------
    ValueError
        If the features cannot be aligned. The message names the feature and the remedy.
    """
    try:
        return _Matcher(allow_absent, allow_extra, compare_quantity).match(expected, actual)
    except SchemaMismatchError as error:
        difference, remedy = error.args
    if remedy is None and expected_name == FITTED_DATA:  # scikit-learn's wording
        raise ValueError(
            f"{actual_name} has {actual.size} features, but PCA is expecting {expected.size} "
            "features as input."
        )
    message = f"{actual_name} has {difference}, unlike {expected_name}. {remedy or ''}"
    raise ValueError(message.rstrip())


def find_difference(expected: Axes, actual: Axes, compare_quantity: bool = True) -> str | None:
    """Return a phrase that describes how `actual` differs, or None if it is already aligned."""
    try:
        alignment = _Matcher(False, False, compare_quantity).match(expected, actual)
    except SchemaMismatchError as error:
        return str(error.args[0])
    if alignment.is_identity:
        return None
    if alignment.recoded_count:
        return f"swapped alleles at {expected.get_label(int(alignment.is_recoded.argmax()))!r}"
    position = int((alignment.index != np.arange(expected.size)).argmax())
    subjects = (
        f"the coordinate {dim!r}"
        for dim in expected.dims or ()
        if dim in expected.coords and dim in actual.coords
        if not expected.coords[dim].equals(actual.coords[dim])
    )
    return (
        f"{next(subjects, 'the same labels')} in another order, with "
        f"{actual.get_label(position)!r} instead of {expected.get_label(position)!r}"
    )


def find_quantity_difference(expected: Axes, actual: Axes) -> tuple[str, str] | None:
    """Return the difference and its remedy, if two variables are different physical quantities."""
    if expected.units and actual.units and not are_same_units(expected.units, actual.units):
        return f"the units {actual.units!r} instead of {expected.units!r}", _CONVERT
    left, right = _describe_quantity(expected), _describe_quantity(actual)
    for key, value in left.items():
        if right.get(key, value) != value:
            remedy = f"If it is the same quantity, relabel it as {value}."
            return f"the {key} {right[key]} instead of {value}", remedy
    return None


def _describe_quantity(features: Axes) -> dict[str, str]:
    """Return the variable's name, its CF standard name and its scalar vertical coordinates."""
    description = {}
    if features.name and not _GENERATED_NAME.fullmatch(features.name):
        description["variable"] = repr(str(features.name))
    if standard_name := features.attrs.get("standard_name"):
        description["standard_name"] = repr(str(standard_name))
    for name, coord in features.coords.items():
        if is_vertical_level(name, coord):
            description[name] = f"{coord.values.item():g}"
    return description


def get_labels(axes: Axes) -> Coordinate | None:
    """Return the labels of a single axis: its names, or else its dimension coordinate."""
    if axes.names is not None:
        return Coordinate(("name",), np.array(axes.names, object))
    coord = axes.coords.get(axes.dims[0]) if axes.dims and len(axes.dims) == 1 else None
    return coord if coord and coord.dims else None


@dataclass(frozen=True)
class _Matcher:
    """The options of `align_schemas`. `match` raises `SchemaMismatchError`."""

    allow_absent: bool
    allow_extra: bool
    compare_quantity: bool

    def match(self, expected: Axes, actual: Axes) -> Alignment:
        if expected.variables and actual.variables:
            return self._match_variables(expected, actual)
        if self.compare_quantity and (mismatch := find_quantity_difference(expected, actual)):
            raise SchemaMismatchError(*mismatch)
        if not have_same_projection(expected.coords, actual.coords):
            remedy = "Reproject it, as rioxarray's `reproject_match` does."
            raise SchemaMismatchError("another map projection (CRS)", remedy)
        if not have_same_control_points(expected.coords, actual.coords):
            raise SchemaMismatchError("another geotransform or other control points", _REGRID)
        if has_alleles(expected) and has_alleles(actual):
            alignment = match_variants(expected, actual, self.allow_absent)
        else:
            index, alignment = _match_labels(expected, actual), get_identity(expected.size)
            if index is not alignment.index and not np.array_equal(index, alignment.index):
                alignment = Alignment(index, alignment.is_recoded)
        self._check_coverage(expected, actual, alignment)
        return alignment

    def _match_variables(self, expected: Axes, actual: Axes) -> Alignment:
        available = {axes.name: (axes, span) for axes, span in actual.split_by_variable()}
        names = [variable.name for variable in expected.variables]
        if set(names) - set(available) or (len(available) > len(names) and not self.allow_extra):
            difference = f"the variables {list(available)} instead of {names}"
            raise SchemaMismatchError(difference, "Add or rename variables so that they agree.")
        indexes, masks = [], []
        for variable in expected.variables:
            other, span = available[variable.name]
            try:
                alignment = self.match(variable, other)
            except SchemaMismatchError as error:
                difference = f"{error.args[0]} in {variable.name!r}"
                raise SchemaMismatchError(difference, error.args[1] or "") from None
            indexes.append(np.where(alignment.is_absent, -1, alignment.index + span.start))
            masks.append(alignment.is_recoded)
        alignment = Alignment(np.concatenate(indexes), np.concatenate(masks))
        return get_identity(expected.size) if alignment.is_identity else alignment

    def _check_coverage(self, expected: Axes, actual: Axes, alignment: Alignment) -> None:
        if alignment.absent_count and not (self.allow_absent and alignment.matched_count):
            absent = _format_labels(expected, np.flatnonzero(alignment.is_absent))
            remedy = (
                f"It lacks {alignment.absent_count} of the {expected.size} expected features, and "
                f"has {_format_labels(actual, np.arange(actual.size))}. Add or rename them."
            )
            if alignment.matched_count:
                remedy += ' In `transform`, missing="mean" predicts absent features.'
            raise SchemaMismatchError(f"no {absent}", remedy)
        if actual.size > alignment.matched_count and not self.allow_extra:
            extra = _format_labels(actual, np.setdiff1d(np.arange(actual.size), alignment.index))
            difference = f"{actual.size} features instead of {expected.size}, including {extra}"
            raise SchemaMismatchError(difference, "Remove them with `exclude`.")


def _format_labels(axes: Axes, index: Array, max_count: int = 6) -> str:
    text = format_list([axes.get_label(position) for position in index[:max_count].tolist()])
    return text if index.size <= max_count else f"{text} and {index.size - max_count} more"


def _match_labels(expected: Axes, actual: Axes) -> Array:
    """Return the index of each expected entry in `actual`, or -1 if it is absent."""
    left, right = expected.grid, actual.grid
    if len(left.shape) > 1 and len(right.shape) > 1:
        index = _match_grid(left, right)
    elif expected.cells and not right.dims and right.size == left.size:  # a flattened grid
        index = np.arange(left.size)
    else:
        index, is_by_label = _match_axis(expected, actual)
        _check_coordinates(expected, actual, index, is_by_label)
        return index
    _check_coordinates(left, right, index)
    if actual.cells:
        inverse = np.full(right.size, -1)
        inverse[actual.cells.index] = np.arange(actual.size)
        index = inverse[index]
    return index[expected.cells.index] if expected.cells else index


def _match_grid(expected: Axes, actual: Axes) -> Array:
    """Match grids that differ at most in the order of their dimensions and coordinate values."""
    identity = get_identity(actual.size).index
    index = identity.reshape(actual.shape)
    if expected.dims and actual.dims:
        if set(expected.dims) != set(actual.dims):
            difference = f"the feature dimensions {actual.dims} instead of {expected.dims}"
            raise SchemaMismatchError(difference, "Rename them.")
        index = index.transpose([actual.dims.index(dim) for dim in expected.dims])
    if index.shape != expected.shape:
        difference = f"features of shape {index.shape} instead of {expected.shape}"
        raise SchemaMismatchError(difference, _REGRID if index.size == expected.size else None)
    for axis, dim in enumerate(expected.dims or ()):
        left, right = expected.coords.get(dim), actual.coords.get(dim)
        if left and right and left.dims == right.dims == (dim,):
            order = _locate_values(left, right)
            if not _is_permutation(order, right.values.size):
                raise _create_coordinate_error(dim)
            if (np.diff(order) < 0).any():
                index = index.take(order, axis)
    return identity if index.base is identity and index.flags.c_contiguous else index.ravel()


def _match_axis(expected: Axes, actual: Axes) -> tuple[Array, bool]:
    """Return the index, and whether it follows from labels and not from positions."""
    if expected.names and expected.names == actual.names:
        return get_identity(expected.size).index, True
    left, right = get_labels(expected), get_labels(actual)
    if left and right and left.is_text and right.is_text:
        return _match_names([*map(str, left.values)], [*map(str, right.values)]), True
    if left and right and left.is_text != right.is_text:
        is_datetime = left.is_datetime or right.is_datetime
        left, right = (None, None) if is_datetime else map(_parse_numbers, (left, right))
    if left and right and (index := _match_numbers(left, right)) is not None:
        return index, True
    if expected.size != actual.size:
        raise SchemaMismatchError(f"{actual.size} features instead of {expected.size}", None)
    return get_identity(expected.size).index, False


def _parse_numbers(labels: Coordinate) -> Coordinate | None:
    """Convert column names such as "450" for comparison with a numeric coordinate."""
    try:
        return replace(labels, values=labels.values.astype(float)) if labels.is_text else labels
    except (TypeError, ValueError):
        return None


def _match_numbers(expected: Coordinate, actual: Coordinate) -> Array | None:
    """Match numeric or datetime labels. Return None if only their positions are comparable."""
    index, size = _locate_values(expected, actual), actual.values.size
    if _is_permutation(index, size):
        return index
    # Band numbers restart in each file, so a partial overlap with them is meaningless.
    is_counter = expected.is_counter or actual.is_counter
    if index.max() == size and not is_counter:
        value = expected.format_value(int(index.argmax()))
        difference = f"the coordinate value {value} more than once"
        raise SchemaMismatchError(difference, "Remove the duplicate.")
    is_subset = index.min() >= 0 and not expected.is_counter
    if _is_injective(index, size) and index.max() >= 0 and (is_subset or not is_counter):
        return index
    if index.size == size and (expected.dims == actual.dims or not is_counter):
        raise _create_coordinate_error(actual.dims[0])
    return None


def _match_names(expected: Sequence[str], actual: Sequence[str]) -> Array:
    """Match by name. Duplicates are numbered as anndata's `var_names_make_unique` does."""
    if len(set(expected)) == len(expected) and len(set(actual)) == len(actual):
        return _locate_names(expected, actual)
    index = _locate_names(make_unique(expected), make_unique(actual))
    matches = index[index >= 0]
    is_reordered = bool((np.diff(matches) < 0).any())
    _check_duplicates(expected, np.flatnonzero(index >= 0), is_reordered=False)
    _check_duplicates(actual, np.sort(matches), is_reordered)
    return index


def _locate_names(expected: Sequence[str], actual: Sequence[str]) -> Array:
    positions = {name: position for position, name in enumerate(actual)}
    return np.array([positions.get(name, -1) for name in expected], np.intp)


def _check_duplicates(names: Sequence[str], matches: Array, is_reordered: bool) -> None:
    """Raise if the numbering of a duplicate is unreliable, because one was dropped or moved."""
    counts = Counter(names)
    for name, match_count in Counter(names[index] for index in matches.tolist()).items():
        if counts[name] > 1 and (match_count < counts[name] or is_reordered):
            raise SchemaMismatchError(
                f"other features around {name!r}, a name that occurs twice or more",
                "The duplicates cannot be told apart. Make the names unique before selecting or "
                "reordering features (`var_names_make_unique`), or `exclude` that name.",
            )


def _locate_values(expected: Coordinate, actual: Coordinate) -> Array:
    """Return the index of each expected value in `actual`: -1 if absent, its size if duplicate."""
    left, right = expected.values, actual.values
    if not expected.has_same_scale(actual) or not right.size:
        return np.full(left.size, -1)
    if expected.is_text or actual.is_text:
        left, right = (np.array([*map(str, values)]) for values in (left, right))
    if replace(expected, values=left).equals(replace(actual, values=right)):
        return np.arange(left.size)
    lower = upper = left
    if "f" in (left.dtype.kind, right.dtype.kind):
        tolerance = compute_grid_tolerance(np.sort(left))
        lower, upper = left.astype(float) - tolerance, left.astype(float) + tolerance
    order = np.argsort(right)
    start = np.searchsorted(right[order], lower)
    counts = np.searchsorted(right[order], upper, "right") - start
    return np.select([counts == 1, counts > 1], [order.take(start, mode="clip"), right.size], -1)


def _is_injective(index: Array, size: int) -> bool:
    counts = np.bincount(index[index >= 0], minlength=size)
    return counts.size == size and bool(counts.max(initial=0) <= 1)


def _is_permutation(index: Array, size: int) -> bool:
    return index.size == size and index.min(initial=0) >= 0 and _is_injective(index, size)


def _create_coordinate_error(name: str) -> SchemaMismatchError:
    return SchemaMismatchError(f"other values of the coordinate {name!r}", _REGRID)


def _check_coordinates(
    expected: Axes, actual: Axes, index: Array, is_by_label: bool = False
) -> None:
    """Check that the matched entries agree in the coordinates that did not determine `index`."""
    for name, left in expected.coords.items():
        right = actual.coords.get(name)
        if not (right and left.dims and right.dims):
            continue
        if name == "units" and left.is_text and len(expected.shape) == len(actual.shape) == 1:
            _check_feature_units(expected, actual, index)
            continue
        if left.dims == right.dims == (name,):
            is_counter = is_by_label and (left.is_counter or right.is_counter)
            if len(expected.shape) > 1 or left.is_text != right.is_text or is_counter:
                continue
        if left.dims == right.dims and index is get_identity(index.size).index:
            is_equal = left.equals(right)
        else:
            is_matched = index >= 0
            left_values = left.broadcast_to(expected.dims or left.dims, expected.shape).ravel()
            right_values = right.broadcast_to(actual.dims or right.dims, actual.shape).ravel()
            matched = replace(left, values=left_values[is_matched])
            is_equal = matched.equals(replace(right, values=right_values[index[is_matched]]))
        if not is_equal and _is_reordered(left, right):
            raise SchemaMismatchError(f"the coordinate {name!r} in another order", "See `sortby`.")
        if not (is_equal and left.has_same_scale(right)):
            raise _create_coordinate_error(name)


def _is_reordered(left: Coordinate, right: Coordinate) -> bool:
    if left.is_text or right.is_text or left.equals(right):
        return False
    left, right = (replace(coord, values=np.sort(coord.values, None)) for coord in (left, right))
    return left.equals(right)


def _check_feature_units(expected: Axes, actual: Axes, index: Array) -> None:
    """Compare the coordinate `units`, which a join of one-feature variables has."""
    for position in np.flatnonzero(index >= 0).tolist():
        left = expected.coords["units"].format_value(position)
        right = actual.coords["units"].format_value(index[position])
        if left and right and not are_same_units(left, right):
            label = expected.get_label(position)
            difference = f"the units {right!r} instead of {left!r} in {label!r}"
            raise SchemaMismatchError(difference, _CONVERT)


def align_array(array: "xr.DataArray", axes: Axes, option: str) -> Array:
    """Match `array` to `axes` by its coordinates, and broadcast it. `option` names it in errors."""
    assert axes.dims is not None
    if extra_dims := [dim for dim in array.dims if str(dim) not in axes.dims]:
        minimum, array = array.min(extra_dims), array.max(extra_dims)
        if not minimum.equals(array):
            raise ValueError(f"{option} varies along {extra_dims}, which is not among {axes.dims}.")
    coords = {str(key): Coordinate((), var.values, var.attrs) for key, var in array.coords.items()}
    if not have_same_projection(axes.coords, coords):
        raise ValueError(f"{option} has another map projection (CRS) than the input. Reproject it.")
    template = create_data_array(np.broadcast_to(0, axes.shape), option, axes.dims, axes.coords)
    for dim in array.dims:
        if dim in template.indexes and dim in array.indexes:
            expected = Coordinate((), template[dim].values, template[dim].attrs)
            index = _locate_values(expected, coords[str(dim)])
            if ((index < 0) | (index == array.sizes[dim])).any():
                raise ValueError(f"{option} must have each of the input's {dim!r} values once.")
            array = array.isel({dim: index})
        if array.sizes[dim] != (size := template.sizes[dim]):
            raise ValueError(f"{option} has {array.sizes[dim]} entries along {dim!r}, not {size}.")
    aligned = Coordinate(tuple(map(str, array.dims)), array.to_numpy())
    return aligned.broadcast_to(axes.dims, axes.shape)
