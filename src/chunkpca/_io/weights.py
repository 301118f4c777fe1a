"""Convert `sample_weight` and `feature_weight`, in any of their forms, to aligned arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.coordinates import Coordinate, rate_latitude
from chunkpca._data.covariates import check_covariates
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import find_unique_indices, format_list
from chunkpca._data.operators import Operator
from chunkpca._data.options import ReadOptions
from chunkpca._data.schema import UNKNOWN, Axes, Schema, create_weight_count_error
from chunkpca._io.alignment import align_array, align_schemas, get_labels
from chunkpca._io.detection import is_paths
from chunkpca._io.opening import open_request
from chunkpca._io.requests import Request, prefix_errors
from chunkpca._math.arrays import Array, as_values, split_range
from chunkpca._math.kernels import to_dense

_BATCH_ROWS = 2**22
_PASS_ARRAY = "Pass the weights as an array."


def attach_sample_weights(dataset: Dataset, sample_weight: object) -> Dataset:
    """Weight the rows by `sample_weight`, or by the column that the `source` names in `weight`.

    `sample_weight` is loaded completely, at eight bytes per row, to validate it before a pass.
    """
    schema, samples = dataset.schema, dataset.schema.samples
    if schema.weight_column is not None:
        if sample_weight is not None:
            raise ValueError("`weight` and `sample_weight` both give weights. Use one of them.")
        check_covariates(schema, [schema.weight_column])
        return dataset.apply(_SetWeights(schema.weight_column))
    if sample_weight is None:
        return dataset
    if samples.conflict:
        raise ValueError(
            f"sample_weight cannot be aligned with these inputs: {samples.conflict}. "
            "Call partial_fit on each, with its own weights."
        )
    weights = _load_sample_weights(sample_weight, samples)
    if weights.ndim == 0 and samples.size != UNKNOWN:
        weights = np.full(samples.size, weights)
    row_count = weights.size if samples.size == UNKNOWN else samples.size
    if weights.shape not in (samples.shape, (row_count,)):
        raise create_weight_count_error(weights.shape, samples.size)
    weights = weights.ravel()
    _check_sample_weights(weights, "sample_weight", "row {}".format)
    return replace(dataset, schema=replace(schema, weights=weights))


@dataclass(frozen=True)
class _SetWeights(Operator):
    """Set `Block.weights` from the covariate `column`."""

    column: str

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def apply(self, block: Block) -> Block:
        name, values = f"The weight {self.column!r}", block.covariates[self.column]
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold numbers or booleans, but holds {values.dtype}.")
        weights = values.astype(np.float64)
        _check_sample_weights(weights, name, block.describe_row)
        return replace(block, weights=weights)


def _check_sample_weights(weights: Array, name: str, describe_row: Callable[[int], str]) -> None:
    # The extremes need no temporary mask, and NaN fails both comparisons.
    if not (weights.min(initial=0) >= 0 and weights.max(initial=0) < np.inf):
        row = int(np.argmin(np.isfinite(weights) & (weights >= 0)))
        raise ValueError(
            f"{name} is {weights[row]} at {describe_row(row)}. "
            "Weights must be finite, and neither negative nor NaN."
        )


def _load_sample_weights(value: Any, samples: Axes) -> Array:
    if is_paths(value):
        return _read_weights_file(open_weights_file(value))
    if samples.dims is not None and hasattr(value, "dims"):
        return align_array(value, samples, "sample_weight").astype(np.float64, order="C")
    if not getattr(value, "chunks", None) or np.isnan(value.shape).any():
        return np.array(_compute_array(value), np.float64)
    weights = np.empty(value.shape)
    for rows in split_range(len(weights), _BATCH_ROWS):
        weights[rows] = _compute_array(value[rows])
    return weights


def _compute_array(value: object) -> Array:
    return to_dense(as_values(value.compute() if hasattr(value, "compute") else value))


def open_weights_file(paths: object) -> Dataset:
    """Open a stored `sample_weight`: an array, or a table with one numeric column."""
    with prefix_errors("sample_weight cannot be read"):
        return open_request(Request(ReadOptions(paths, samples=0, join="rows", is_joined=True)))


def _read_weights_file(dataset: Dataset) -> Array:
    features = dataset.schema.features
    if features.names and features.size > 1:
        raise ValueError(
            f"sample_weight has the numeric columns {format_list(features.names)}; expected one. "
            'To use a column of the input, pass source(X, weight="name").'
        )
    blocks = [to_dense(block.values) for block in dataset.read_blocks()]
    weights = np.concatenate([np.empty((0, features.size)), *blocks])
    return weights.reshape(len(weights), *(features.shape if features.size > 1 else ()))


def resolve_feature_weights(feature_weight: object, features: Axes) -> Array | None:
    """Return one weight per feature. NaN is allowed, since the feature may be missing too."""
    if feature_weight is None:
        return None
    weights = _flatten_weights(feature_weight, features)
    if ((weights < 0) | np.isinf(weights)).any():
        raise ValueError("feature_weight must be finite, and not negative.")
    return weights


def _flatten_weights(value: Any, features: Axes) -> Array:
    has_dims = hasattr(value, "dims")
    if features.variables and (isinstance(value, str | Mapping) or has_dims):
        arrays = [_flatten_variable_weights(value, variable) for variable in features.variables]
        return np.concatenate(arrays)
    if features.cells:
        is_grid = tuple(value.dims) != features.dims if has_dims else np.ndim(value) > 1
        if is_grid or isinstance(value, str):
            return _flatten_weights(value, features.grid)[features.cells.index]
    if isinstance(value, str):
        weights = _compute_latitude_weights(features)
    elif features.dims is not None and hasattr(value, "coords") and not isinstance(value, Mapping):
        weights = align_array(value, features, "feature_weight")
    else:
        weights = _broadcast_weights(_compute_array(_align_by_label(value, features)), features)
    return weights.astype(np.float64).ravel()


def _flatten_variable_weights(value: object, variable: Axes) -> Array:
    """Use the entry for `variable` of a Dataset or a mapping. Other values apply to all."""
    if not isinstance(value, Mapping):
        return _flatten_weights(value, variable)
    find_unique_indices(list(value), [str(variable.name)], "feature_weight must cover")
    entry = value[variable.name]
    is_scalar = not isinstance(entry, str) and np.ndim(entry) == 0
    return np.full(variable.size, float(entry)) if is_scalar else _flatten_weights(entry, variable)


def _align_by_label(weights: Any, features: Axes) -> object:
    """Reorder a mapping or a Series by the labels of `features`. Return other values unchanged."""
    if not hasattr(weights, "keys"):
        return weights
    labels = get_labels(features)
    if isinstance(weights, Mapping):
        if labels is None or not labels.is_text:
            raise ValueError("feature_weight is a mapping, but the input has no feature names.")
        keys = np.array([*map(str, weights)], object)
    else:
        keys = np.asarray(weights.keys())
        # A default index holds labels only if the features are numbered in the same way.
        is_default = keys.tolist() == [*range(keys.size)]
        if labels is None or (is_default and not {*map(str, labels.values)} <= {*map(str, keys)}):
            return weights
    actual = Axes((keys.size,), (1,), None, ("key",), {"key": Coordinate(("key",), keys)})
    alignment = align_schemas(
        features, actual, expected_name="the input", actual_name="feature_weight", allow_absent=True
    )
    if alignment.absent_count:
        absent = [features.get_label(int(index)) for index in np.flatnonzero(alignment.is_absent)]
        raise ValueError(f"feature_weight must cover {format_list(absent)}. Add a weight for each.")
    return np.array([weight for _, weight in weights.items()])[alignment.index]


def _broadcast_weights(weights: Array, features: Axes) -> Array:
    """Broadcast weights of shape (lat, 1), or reduce (time, lat, lon) if constant in time."""
    original_shape, ndim = weights.shape, len(features.shape)
    if original_shape == (features.size,):
        return weights
    if extra_axes := tuple(range(weights.ndim - ndim)):
        maximum = np.fmax.reduce(weights, extra_axes)
        if np.array_equal(np.fmin.reduce(weights, extra_axes), maximum, equal_nan=True):
            weights = maximum
    # A vector is not broadcast over a grid: on a square grid, its axis would be ambiguous.
    sizes = zip(weights.shape, features.shape, strict=True)
    if weights.shape == features.shape or (
        weights.ndim == ndim > 1 and all(actual in (1, expected) for actual, expected in sizes)
    ):
        return np.broadcast_to(weights, features.shape)
    raise ValueError(
        f"feature_weight has shape {original_shape}, but the features have shape {features.shape}. "
        "Pass one weight per feature, or an array with length 1 on each axis of constant weights."
    )


def _compute_latitude_weights(features: Axes) -> Array:
    """Return sqrt(cos(latitude)), which weights the variance of each grid cell by its area."""
    coords = features.coords
    is_geographic = any(map(_is_geographic_crs, coords.values()))
    ratings = {name: rate_latitude(name, coord, is_geographic) for name, coord in coords.items()}
    if not any(ratings.values()):
        raise ValueError(
            "feature_weight='coslat' needs a latitude coordinate on the features, but they have "
            f"{list(coords) or 'none'}. Name it 'lat', in degrees, or pass an array."
        )
    names = [name for name in ratings if ratings[name] == max(ratings.values())]
    degrees, *others = (
        coords[name].broadcast_to(features.dims or (), features.shape).astype(np.float64)
        for name in names
    )
    if not all(np.allclose(degrees, other, atol=1e-3, equal_nan=True) for other in others):
        raise ValueError(
            f"feature_weight='coslat' found the latitudes {format_list(names)}, which differ. "
            + _PASS_ARRAY
        )
    if (np.abs(degrees) > 90.001).any():
        raise ValueError(f"The coordinate {names[0]!r} is not a latitude in degrees. {_PASS_ARRAY}")
    return np.asarray(np.sqrt(np.maximum(np.cos(np.radians(degrees)), 0)))


def _is_geographic_crs(coord: Coordinate) -> bool:
    """Return whether `coord` is a grid mapping whose axes are angles in degrees."""
    is_angular = str(coord.attrs.get("grid_mapping_name")).endswith("latitude_longitude")
    return is_angular and 'unit["grad' not in str(coord.attrs.get("crs_wkt")).lower()
