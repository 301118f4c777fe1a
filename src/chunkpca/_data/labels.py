"""Feature labels: selecting features by them, attaching them to results, and listing them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.coordinates import Coordinate, create_data_array
from chunkpca._data.schema import Axes
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array
from chunkpca._math.missing import NonFiniteError

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def select_indices(
    names: Sequence[str] | None, size: int, columns: object, exclude: object
) -> Array:
    """Return the indices of `columns`, by default all `size`, without those of `exclude`."""
    index = np.arange(size)
    if columns is not None:
        index = resolve_selector(names, size, columns, "columns")
        if np.unique(index).size < index.size:
            raise ValueError("`columns` names a feature twice.")
    if exclude is not None:
        index = index[~np.isin(index, resolve_selector(names, size, exclude, "exclude"))]
    return index


def resolve_selector(
    names: Sequence[str] | None, size: int, selector: object, option: str
) -> Array:
    """Convert names, indices, a slice or a mask to indices. `option` names it in errors."""
    if isinstance(selector, slice):
        return np.arange(size)[selector]
    items = np.asarray(sorted(selector) if isinstance(selector, Set) else selector).ravel()
    if items.dtype == bool:
        if hasattr(selector, "keys"):  # a pandas Series
            labels, numbers = [*map(str, selector.keys())], [*map(str, range(size))]
            if _is_selected_by_label(labels, names, numbers):
                selected = [labels[index] for index in np.flatnonzero(items)]
                subject = f"The `{option}` mask names"
                return np.sort(find_unique_indices(names or numbers, selected, subject))
        if items.size != size:
            raise ValueError(f"The `{option}` mask has {items.size} entries for {size} features.")
        return np.flatnonzero(items)
    if items.dtype.kind in "iu" or not items.size:
        if invalid := [index for index in items.tolist() if not -size <= index < size]:
            raise ValueError(
                f"`{option}` has {format_list(invalid)}, but there are {size} features."
            )
        return items.astype(np.intp) % max(size, 1)
    if names is None:
        raise ValueError(f"The input has no feature names. Pass `{option}` as indices or a mask.")
    return _find_all_indices(names, [*map(str, items)], f"`{option}` names")


def _is_selected_by_label(
    labels: list[str], names: Sequence[str] | None, numbers: list[str]
) -> bool:
    """Return whether a mask's `labels` can be matched, and differ from matching by position."""
    if names is None:
        return set(labels) == set(numbers)
    is_default_index = labels == numbers and set(labels) != set(names)
    return not is_default_index and labels != list(names)


def find_unique_indices(names: Sequence[str], requested: Sequence[str], subject: str) -> Array:
    """Return the index in `names` of each requested name. `subject` starts the error message."""
    index = _find_all_indices(names, requested, subject)
    if index.size > len(requested):
        counts = Counter(names)
        duplicates = format_list([name for name in requested if counts[name] > 1])
        raise ValueError(f"{subject} {duplicates}, which the input has twice. Rename one.")
    return index


def _find_all_indices(names: Sequence[str], requested: Sequence[str], subject: str) -> Array:
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices.setdefault(name, []).append(index)
    if absent := [name for name in requested if name not in indices]:
        raise ValueError(
            f"{subject} {format_list(absent)}, which the input does not have. "
            f"It has {format_list(names)}."
        )
    return np.array([index for name in requested for index in indices[name]], np.intp)


def make_unique(names: Sequence[str]) -> list[str]:
    """Append "-1", "-2", ... to repeated names, as anndata's `var_names_make_unique` does."""
    used, suffixes, unique_names = set(names), dict[str, int](), []
    for name in names:
        candidate = name
        while name in suffixes and candidate in used:
            suffixes[name] += 1
            candidate = f"{name}-{suffixes[name]}"
        suffixes.setdefault(name, 0)
        used.add(candidate)
        unique_names.append(candidate)
    return unique_names


def label_feature_values(
    values: Array,
    rows: Axes,
    features: Axes,
    name: str,
    attrs: Callable[[Axes], Mapping[str, object]] = lambda variable: {},
) -> "xr.DataArray | xr.Dataset | pd.DataFrame | Array":
    """Label a NumPy or dask array of shape (*rows.shape, features.size), such as loadings.

    Named axes give a DataArray called `name`, and several variables a Dataset. Named features
    give a DataFrame with one row per feature. `attrs` returns the attributes of one variable.
    """

    def label_variable(variable: Axes, span: slice) -> "xr.DataArray":
        variable = rename_conflicts(add_name_coordinate(variable), rows)
        dims = (*(rows.dims or ("sample",) * len(rows.shape)), *(variable.dims or ()))
        # The features may come from a model, whose scalar coordinates describe other data.
        coords = {**variable.coords, **rows.coords}
        coords |= {key: coord for key, coord in variable.coords.items() if coord.dims}
        array = values[..., span].reshape(*values.shape[:-1], *variable.shape)
        return create_data_array(array, name, dims, coords, attrs(variable))

    if features.variables:
        variables = disambiguate_variables(features)
        arrays = {variable.name: label_variable(variable, span) for variable, span in variables}
        dataset: xr.Dataset = import_optional("xarray", "xarray").Dataset(arrays)
        return dataset
    if features.dims is not None:
        return label_variable(features, slice(None))
    if features.names is not None:
        pandas = import_optional("pandas", "tables")
        frame: pd.DataFrame = pandas.DataFrame(values.T, features.names, rows.names)
        return frame
    return values.reshape(*values.shape[:-1], *features.shape)


def add_name_coordinate(features: Axes) -> Axes:
    """Return `features` with their names as the coordinate of their dimension, if it has none."""
    dims = features.dims or ()
    if features.names is None or len(dims) != 1 or dims[0] in features.coords:
        return features
    names = Coordinate(dims, np.array(features.names, object))
    return replace(features, coords={dims[0]: names, **features.coords})


def drop_positions(features: Axes) -> Axes:
    """Return `features` such that a result does not interleave them with the sample axes."""
    return replace(features, positions=(), variables=tuple(map(drop_positions, features.variables)))


def scatter_to_grid(values: Array, features: Axes) -> tuple[Array, Axes]:
    """Expand `values` of shape (..., features.size) to the full grid, with NaN in other cells."""
    if features.variables:
        variables = features.split_by_variable()
        pairs = [scatter_to_grid(values[..., span], variable) for variable, span in variables]
        arrays, grids = zip(*pairs, strict=True)
        return np.concatenate(arrays, axis=-1), Axes.from_variables(grids)
    if features.cells is None:
        return values, features
    shape = (*values.shape[:-1], features.grid.size)
    expanded = np.full(shape, np.nan, np.result_type(values, np.float32))
    expanded[..., features.cells.index] = values
    return expanded, features.grid


def rename_conflicts(axes: Axes, other: Axes) -> Axes:
    """Append "_input" to each name in `axes` that is a dimension of `other` in the same result."""
    names = {*(axes.dims or ()), *(name for name, coord in axes.coords.items() if coord.dims)}
    conflicts, suffix = names.intersection(other.dims or ()), "_input"
    while any(name + suffix in names for name in conflicts):
        suffix += "_input"
    return _append_suffix(axes, conflicts, suffix)


def disambiguate_variables(features: Axes) -> list[tuple[Axes, slice]]:
    """Split `features` into variables that can share a Dataset: v's own `lat` becomes `lat_v`."""
    variables: list[tuple[Axes, slice]] = []
    for variable, span in features.split_by_variable():
        conflicts = {name for other, _ in variables for name in _find_conflicts(variable, other)}
        # A coordinate along a renamed dimension must be renamed too.
        conflicts |= {name for name, coord in variable.coords.items() if conflicts & {*coord.dims}}
        variables.append((_append_suffix(variable, conflicts, f"_{variable.name}"), span))
    return variables


def _find_conflicts(left: Axes, right: Axes) -> Iterator[str]:
    """Yield the dimensions and coordinates that have the same name but different contents."""
    right_sizes = dict(zip(right.dims or (), right.shape, strict=False))
    for dim, size in zip(left.dims or (), left.shape, strict=False):
        if right_sizes.get(dim, size) != size:
            yield dim
    for name, coord in left.coords.items():
        if name in right.coords and not coord.equals(right.coords[name]):
            yield name


def _append_suffix(axes: Axes, names: set[str], suffix: str) -> Axes:
    """Append `suffix` to the dimensions and coordinates of `axes` that are in `names`."""
    if not names:
        return axes

    def rename(old_names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name + suffix if name in names else name for name in old_names)

    coords = [replace(coord, dims=rename(coord.dims)) for coord in axes.coords.values()]
    renamed = dict(zip(rename(axes.coords), coords, strict=True))
    return replace(axes, dims=rename(axes.dims or ()), coords=renamed)


@contextmanager
def label_feature_errors(features: Axes) -> Iterator[None]:
    """Replace the feature index in a `NonFiniteError` by the feature's label."""
    try:
        yield
    except NonFiniteError as error:
        if isinstance(error.feature, int):
            error.feature = features.get_label(error.feature)
        raise


class NoSuchVariableError(ValueError):
    """A container does not have the requested variable. Another input may have it."""


def create_variable_error(
    container: str, noun: str, requested: str | None, choices: Sequence[object]
) -> ValueError:
    """Return the error for a `variable` that identifies none of the `choices` in `container`."""
    remedy = f"Choose one of {format_list(choices)} with `variable`."
    if requested is None:
        return ValueError(f"{container} holds several {noun}s. {remedy}")
    return NoSuchVariableError(f"{container} has no {noun} {requested!r}. {remedy}")


def format_list(items: Sequence[object], max_count: int = 12) -> str:
    """Format the first `max_count` of `items` for a message."""
    text = ", ".join(repr(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count} more"


def format_count(count: float, noun: str, plural: str | None = None) -> str:
    """Format `count` with `noun` in the singular or the plural."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
