"""Read and write model and moments files, as specified in docs/format.md.

Stored keys are literals in this module, and never derived from internal names. Steps and
parameters are stored under their public names.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias, get_args

import numpy as np

from chunkpca import steps
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.schema import Axes
from chunkpca._math.arrays import Array
from chunkpca._math.decomposition import (
    Decomposition,
    MeasuredCovariances,
    Rotation,
    measure_covariances,
)
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.moments import CenteredMoments
from chunkpca._math.scaling import Scaling
from chunkpca._model.model import Model, Omissions
from chunkpca._solvers.settings import parse_settings
from chunkpca._storage.archive import open_archive, write_archive
from chunkpca._storage.listing import parse_location
from chunkpca._storage.location import Location, PathLike
from chunkpca.steps._pipeline import FittedPipeline
from chunkpca.steps._regression import count_regressed_dimensions

Entries: TypeAlias = dict[str, Any]
"""The header keys and the array members of one file."""

# `memory`, `n_jobs` and `progress` depend on the machine, and are not stored.
_STORED_PARAMETERS = (
    "n_components",
    "center",
    "standardize",
    "whiten",
    "unit_length",
    "missing",
    "min_overlap",
    "solver",
    "rtol",
)
_POWERS = np.arange(1, 4)


def save_model(
    model: Model,
    path: PathLike,
    moments: bool = True,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Write `model` to `path`, with its covariance if it has one and `moments` is true."""
    is_weighted = model.settings.feature_weight is not None
    entries: Entries = {
        "solver": model.solver,
        "passes": model.n_passes,
        "sample_axis_count": model.sample_axis_count,
        "parameters": get_stored_parameters(model) | {"weighted": is_weighted},
        "left_out": encode_omissions(model.omissions),
    }
    entries |= _encode_pipeline(model.pipeline) | _encode_decomposition(model.decomposition)
    if moments and model.centered_moments is not None:
        entries |= _encode_moments(model.centered_moments)
    write_archive(parse_location(path, storage_options), "model", entries)


def load_model(path: PathLike, storage_options: Mapping[str, object] | None = None) -> Model:
    """Read a model file of any format version."""
    with open_archive(parse_location(path, storage_options), "model") as entries:
        pipeline = _decode_pipeline(entries)
        feature_count = pipeline.features.size
        moments = _decode_moments(entries, feature_count) if "moments_matrix" in entries else None
        decomposition = _decode_decomposition(entries, feature_count, moments)
        regressed_count = count_regressed_dimensions(pipeline.states)
        decomposition = replace(decomposition, regressed_count=regressed_count)
        stored = entries["parameters"]
        parameters = {name: stored[name] for name in _STORED_PARAMETERS if name in stored}
        if stored["weighted"]:
            parameters["feature_weight"] = decomposition.scaling.feature_weight.copy()
        return Model(
            pipeline=pipeline,
            decomposition=decomposition,
            settings=parse_settings(prepare=pipeline.steps, **parameters),
            solver=entries["solver"],
            n_passes=int(entries["passes"]),
            centered_moments=moments,
            omissions=_decode_omissions(entries.get("left_out", {})),
            sample_axis_count=entries.get("sample_axis_count"),
        )


def save_moments(
    moments: CenteredMoments,
    pipeline: FittedPipeline,
    path: PathLike,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Write `moments` and the `pipeline` that prepared their rows to `path`."""
    entries = _encode_pipeline(pipeline) | _encode_moments(moments)
    write_archive(parse_location(path, storage_options), "moments", entries)


def load_moments(
    path: PathLike | Location, storage_options: Mapping[str, object] | None = None
) -> tuple[CenteredMoments, FittedPipeline]:
    """Read a moments file of any format version."""
    with open_archive(parse_location(path, storage_options), "moments") as entries:
        pipeline = _decode_pipeline(entries)
        return _decode_moments(entries, pipeline.features.size), pipeline


def get_stored_parameters(model: Model) -> dict[str, object]:
    """Return the parameters of `PCA` that a model file stores."""
    return {name: getattr(model.settings, name) for name in _STORED_PARAMETERS}


def encode_omissions(omissions: Omissions) -> Entries:
    """Return `omissions` as a JSON object."""
    return {
        "columns": omissions.columns,
        "empty_features": omissions.empty_feature_count,
        "rows": omissions.dropped_row_count,
        "gaps": omissions.missing_counts,
    }


def _decode_omissions(header: Entries) -> Omissions:
    return Omissions(
        columns=header.get("columns", {}),
        empty_feature_count=header.get("empty_features", 0),
        dropped_row_count=header.get("rows", 0),
        missing_counts=header.get("gaps", {}),
    )


def _encode_pipeline(pipeline: FittedPipeline) -> Entries:
    entries: Entries = {"source_options": dict(pipeline.source_options), "steps": []}
    entries["features"] = _encode_features(pipeline.input_features, entries)
    for index, (step, state) in enumerate(zip(pipeline.steps, pipeline.states, strict=True)):
        entries["steps"].append(
            {"name": type(step).__name__, "parameters": step.get_parameters(), "state": list(state)}
        )
        entries |= {f"step_{index}_{name}": array for name, array in state.items()}
    return entries


def _decode_pipeline(entries: Entries) -> FittedPipeline:
    pipeline = FittedPipeline.from_steps(_decode_features(entries["features"], entries))
    for index, header in enumerate(entries.get("steps", ())):
        if header["name"] not in steps.__all__:
            raise ValueError(f"the step {header['name']!r} is unknown")
        step = getattr(steps, header["name"])(**header["parameters"])
        state = {name: np.asarray(entries[f"step_{index}_{name}"]) for name in header["state"]}
        for name in state.keys() - {"chosen", *step.global_state_keys}:
            width, expected = state[name].shape[-1], pipeline.features.size
            if width != expected:
                raise ValueError(f"step_{index}_{name} has {width} features; expected {expected}")
        pipeline = pipeline.with_step(step, state)
    return replace(pipeline, source_options=dict(entries.get("source_options", {})))


def _encode_features(features: Axes, arrays: Entries, prefix: str = "") -> Entries:
    """Return the header of `features`, and add their array members to `arrays`."""
    if features.variables:
        variables = [
            _encode_features(variable, arrays, f"variable_{index}_")
            for index, variable in enumerate(features.variables)
        ]
        return {"variables": variables}
    if features.cells is not None:
        arrays[f"{prefix}cells"] = features.cells.index
        return {"grid": _encode_features(features.cells.grid, arrays, prefix)}
    coords = []
    for index, (name, coord) in enumerate(features.coords.items()):
        coords.append({"name": name, "dims": coord.dims, "attrs": _encode_attrs(coord.attrs)})
        if coord.values.dtype.kind in "OT":
            # In a fixed-width array, one long allele would set the width of every entry.
            coords[-1]["values"] = np.vectorize(str, [object])(coord.values).tolist()
        else:
            arrays[f"{prefix}coord_{index}"] = coord.values
    return {
        "shape": features.shape,
        "positions": features.positions,
        "names": features.names,
        "dims": features.dims,
        "coords": coords,
        "name": features.name,
        "attrs": _encode_attrs(features.attrs),
    }


def _decode_features(header: Entries, arrays: Entries, prefix: str = "") -> Axes:
    if "variables" in header:
        variables = [
            _decode_features(variable, arrays, f"variable_{index}_")
            for index, variable in enumerate(header["variables"])
        ]
        return Axes.from_variables(variables)
    if "grid" in header:
        return _decode_features(header["grid"], arrays, prefix).take(arrays[f"{prefix}cells"])
    coords = {}
    for index, coord in enumerate(header["coords"]):
        if "values" in coord:
            values = np.array(coord["values"], object)
        else:
            values = arrays[f"{prefix}coord_{index}"]
        coords[coord["name"]] = Coordinate(tuple(coord["dims"]), values, dict(coord["attrs"]))
    shape, positions = tuple(map(int, header["shape"])), tuple(map(int, header["positions"]))
    names = None if header["names"] is None else tuple(map(str, header["names"]))
    dims = None if header["dims"] is None else tuple(map(str, header["dims"]))
    name, attrs = header.get("name"), dict(header.get("attrs", {}))  # Absent in version 1.
    features = Axes(shape, positions, names, dims, coords, name=name, attrs=attrs)
    if min(shape, default=1) < 1 or (names and len(names) != features.size):
        raise ValueError(f"{len(names or ())} feature names do not match the shape {shape}")
    return features


def _encode_attrs(attrs: Mapping[str, object]) -> object:
    """Convert xarray attributes to JSON values. Unsupported types become strings."""

    def convert_value(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps({str(key): attrs[key] for key in attrs}, default=convert_value))


def _encode_moments(moments: CenteredMoments) -> Entries:
    return {
        "moments_rows": moments.n_rows,
        "moments_weight": moments.weight,
        "moments_weight_norm": moments.weight_norm,
        "moments_squared_weight": moments.weight_norm * moments.weight_norm,
        "moments_shift": moments.shift,
        "moments_residual": moments.residual,
        "moments_matrix": moments.matrix,
        "moments_present": moments.present,
        "moments_precision": moments.precision,
        "moments_missing": moments.missing,
        "moments_first_row": moments.first_row,
        "moments_observed_sums": moments.observed_sums,
        "moments_observed_weights": moments.observed_weights,
        "moments_audit": moments.rounding_statistics,
    }


def _decode_moments(entries: Entries, feature_count: int) -> CenteredMoments:
    vector, matrix = (feature_count,), (feature_count, feature_count)
    if "moments_weight_norm" not in entries:  # Version 1 stores only its square.
        entries["moments_weight_norm"] = _read_scalar(entries, "moments_squared_weight") ** 0.5
    observed_sums = observed_weights = rounding_statistics = None
    if entries["moments_observed_weights"] is not None:
        observed_sums = _read_array(entries, "moments_observed_sums", matrix)
        observed_weights = _read_array(entries, "moments_observed_weights", matrix)
    if entries.get("moments_audit") is not None:
        rounding_statistics = _read_array(entries, "moments_audit", (3, feature_count))
    return CenteredMoments(
        n_rows=int(_read_scalar(entries, "moments_rows")),
        weight=_read_scalar(entries, "moments_weight"),
        weight_norm=_read_scalar(entries, "moments_weight_norm"),
        shift=_read_array(entries, "moments_shift", vector),
        residual=_read_array(entries, "moments_residual", vector),
        matrix=_read_array(entries, "moments_matrix", matrix),
        present=_read_array(entries, "moments_present", vector, bool),
        precision=_read_scalar(entries, "moments_precision"),
        missing=_read_policy(entries, "moments_missing"),
        first_row=str(entries["moments_first_row"]),
        observed_sums=observed_sums,
        observed_weights=observed_weights,
        rounding_statistics=rounding_statistics,
    )


def _encode_decomposition(decomposition: Decomposition) -> Entries:
    scaling = decomposition.scaling
    with np.errstate(over="ignore", invalid="ignore"):
        residual_powers = decomposition.residual_power_sums * decomposition.total_variance**_POWERS
    entries: Entries = {
        "mean": scaling.mean,
        "mean_residual": scaling.mean_residual,
        "deviation": scaling.std,
        "scale": scaling.scale,
        "feature_weight": scaling.feature_weight,
        "present": scaling.present,
        "center": scaling.center,
        "missing": scaling.missing,
        "components": decomposition.components,
        "variances": decomposition.variances,
        "errors": decomposition.errors,
        "total_variance": decomposition.total_variance,
        "residual_shares": decomposition.residual_power_sums,
        "residual_powers": residual_powers,
        "rank": decomposition.rank,
        "n_samples": decomposition.n_samples,
        "divisor": decomposition.divisor,
        "whiten": decomposition.whiten,
        "unit_length": decomposition.unit_length,
        "next_variance": decomposition.next_variance,
        "is_truncated": decomposition.is_truncated,
    }
    if decomposition.effective_count != decomposition.n_samples:
        entries["effective_count"] = decomposition.effective_count
    if decomposition.imputed_fraction:
        entries["imputed_fraction"] = decomposition.imputed_fraction
    if decomposition.measured is not None:
        entries["measured_features"] = decomposition.measured.features
        entries["measured_covariances"] = decomposition.measured.covariances
    if decomposition.rotation is not None:
        entries["rotation_method"] = decomposition.rotation.method
        entries["rotation_matrix"] = decomposition.rotation.matrix
        entries["rotation_offset"] = decomposition.rotation.offset
    return entries


def _decode_decomposition(
    entries: Entries, feature_count: int, moments: CenteredMoments | None
) -> Decomposition:
    component_count, vector = len(entries["variances"]), (feature_count,)
    scaling = Scaling(
        mean=_read_array(entries, "mean", vector),
        mean_residual=_read_array(entries, "mean_residual", vector),
        std=_read_array(entries, "deviation", vector),
        scale=_read_array(entries, "scale", vector),
        feature_weight=_read_array(entries, "feature_weight", vector),
        present=_read_array(entries, "present", vector, bool),
        center=bool(entries["center"]),
        missing=_read_policy(entries, "missing"),
    )
    components = _read_array(entries, "components", (component_count, feature_count))
    variances = _read_array(entries, "variances", (component_count,))
    if (variances < 0).any() or (scaling.scale <= 0).any():
        raise ValueError("variances must be non-negative, and scale must be positive")
    measured = _decode_measured(entries, component_count, feature_count)
    entries.setdefault("effective_count", entries["n_samples"])
    entries.setdefault("imputed_fraction", 0.0)
    is_version_1 = "next_variance" not in entries
    if is_version_1 and moments is not None:
        measured = measure_covariances(components, scaling, moments)
    return Decomposition(
        scaling=scaling,
        components=components,
        variances=variances,
        errors=_read_array(entries, "errors", (component_count,)),
        total_variance=_read_scalar(entries, "total_variance"),
        residual_power_sums=_decode_power_sums(entries),
        rank=int(_read_scalar(entries, "rank")),
        n_samples=int(_read_scalar(entries, "n_samples")),
        effective_count=int(_read_scalar(entries, "effective_count")),
        imputed_fraction=_read_scalar(entries, "imputed_fraction"),
        divisor=_read_scalar(entries, "divisor"),
        whiten=bool(entries["whiten"]),
        unit_length=bool(entries.get("unit_length")),
        next_variance=0.0 if is_version_1 else _read_scalar(entries, "next_variance"),
        measured=measured,
        rotation=_decode_rotation(entries, component_count),
        is_truncated=bool(entries.get("is_truncated")),
    )


def _decode_power_sums(entries: Entries) -> Array:
    if "residual_shares" in entries:
        return _read_array(entries, "residual_shares", (3,))
    powers = _read_array(entries, "residual_powers", (3,), check_finite=False)
    with np.errstate(all="ignore"):
        return np.asarray(powers / (_read_scalar(entries, "total_variance") or 1.0) ** _POWERS)


def _decode_measured(
    entries: Entries, component_count: int, feature_count: int
) -> MeasuredCovariances | None:
    if "measured_features" not in entries:
        return None
    indices = _read_array(entries, "measured_features", (len(entries["measured_features"]),), int)
    if ((indices < 0) | (indices >= feature_count)).any():
        raise ValueError(f"measured_features must be indices below {feature_count}")
    covariances = _read_array(entries, "measured_covariances", (component_count, indices.size))
    return MeasuredCovariances(indices, covariances)


def _decode_rotation(entries: Entries, component_count: int) -> Rotation | None:
    if "rotation_method" not in entries:
        return None
    matrix = _read_array(entries, "rotation_matrix", (component_count, component_count))
    if not np.linalg.slogdet(matrix).sign:
        raise ValueError("rotation_matrix is singular")
    offset = _read_array(entries, "rotation_offset", (component_count,))
    return Rotation(entries["rotation_method"], matrix, offset)


def _read_array(
    entries: Entries,
    key: str,
    shape: tuple[int, ...],
    dtype: type = float,
    check_finite: bool = True,
) -> Array:
    """Return the member `key`, after validating its `shape` and `dtype`."""
    array: Array = entries[key]
    if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
        raise ValueError(
            f"{key} is {array.dtype} of shape {array.shape}; expected {np.dtype(dtype)} of {shape}"
        )
    if check_finite and not np.isfinite(array).all():
        raise ValueError(f"{key} is not finite")
    return array


def _read_scalar(entries: Entries, key: str) -> float:
    if not 0 <= entries[key] < np.inf:
        raise ValueError(f"{key} is {entries[key]}; expected a finite, non-negative number")
    return float(entries[key])


def _read_policy(entries: Entries, key: str) -> MissingPolicy:
    policy: MissingPolicy = entries[key]
    if policy not in get_args(MissingPolicy):
        raise ValueError(f"{key} is {policy!r}; expected one of {get_args(MissingPolicy)}")
    return policy
