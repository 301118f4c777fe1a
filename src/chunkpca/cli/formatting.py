"""The output of the commands: `format_*` returns text, and `describe_*` a JSON object."""

import json
from collections.abc import Mapping

from chunkpca._data.labels import format_count, format_list
from chunkpca._data.schema import Alignment, Schema
from chunkpca._model.export import Summary
from chunkpca._model.model import Model
from chunkpca._model.moments import Moments
from chunkpca._model.serialization import encode_omissions, get_stored_parameters

_MAX_LISTED_COLUMNS = 40
_MAX_LISTED_CAUSES = 3


def format_json(content: Mapping[str, object]) -> str:
    """Serialize `content`, which may include NumPy values."""
    return json.dumps(content, indent=2, default=lambda value: value.tolist())


def format_input(schema: Schema) -> str:
    """Return the size of the input, and which of its columns are features."""
    rows = f"{format_count(schema.n_rows, 'row')} of " if schema.n_rows >= 0 else ""
    features = format_count(schema.n_features, "feature")
    lines = [f"Input: {rows}{features}, {schema.dtype.name}", *schema.notes]
    if schema.features.names is not None:
        lines.append(f"Features: {format_list(schema.features.names, _MAX_LISTED_COLUMNS)}")
    return "\n".join(lines + _format_excluded_columns(schema.excluded_columns))


def _format_excluded_columns(reasons: Mapping[str, str]) -> list[str]:
    lines = [f"Left out: {column!r} ({reason})" for column, reason in reasons.items()]
    if len(lines) > _MAX_LISTED_COLUMNS:
        lines[_MAX_LISTED_COLUMNS:] = [
            f"Left out: {len(lines) - _MAX_LISTED_COLUMNS:,} more columns"
        ]
    return lines


def format_alignment(alignment: Alignment) -> str:
    """Return how many of the model's features the input has."""
    return (
        f"Features: {alignment.matched_count:,} of {alignment.index.size:,} matched, "
        f"{alignment.recoded_count:,} recoded, {alignment.absent_count:,} absent"
    )


def describe_alignment(alignment: Alignment) -> dict[str, int]:
    """Return the "features" object of `transform --json`."""
    return {
        "matched": alignment.matched_count,
        "recoded": alignment.recoded_count,
        "absent": alignment.absent_count,
    }


def format_model(model: Model, n_effective: float | None = None) -> str:
    """Return the steps, the excluded data and the variance table of `model`."""
    decomposition, omissions = model.decomposition, model.omissions
    lines = []
    if model.pipeline.steps:
        lines.append(f"Steps: {', '.join(map(repr, model.pipeline.steps))}")
    if omissions.empty_feature_count:
        features = format_count(omissions.empty_feature_count, "feature")
        lines.append(f"Left out {features} with no values.")
    if omissions.dropped_row_count:
        counts = list(omissions.missing_counts.items())[:_MAX_LISTED_CAUSES]
        causes = ", ".join(f"{name!r} ({format_count(count, 'row')})" for name, count in counts)
        reason = f"for missing values, most often in {causes}" if causes else "with no values"
        lines.append(f"Dropped {format_count(omissions.dropped_row_count, 'row')} {reason}.")
    method = f"{model.solver} solver, {format_count(model.n_passes, 'pass', 'passes')}"
    if decomposition.rotation:
        method += f", {decomposition.rotation.method} rotation"
    components = format_count(decomposition.variances.size, "component")
    shape = _format_shape(decomposition.n_samples, model.features.size)
    lines.append(f"{components} of {shape} ({method})")
    return "\n".join([*lines, "", repr(Summary(decomposition, n_effective)), ""])


def format_stored_model(model: Model, n_effective: float | None) -> str:
    """Return `format_model`, preceded by the parameters and the excluded columns of the fit."""
    parameters = [f"{name}={value!r}" for name, value in get_stored_parameters(model).items()]
    lines = [f"Fitted with {', '.join(parameters)}"]
    lines += _format_excluded_columns(model.omissions.columns)
    return "\n".join([*lines, format_model(model, n_effective)])


def describe_model(model: Model, n_effective: float | None) -> dict[str, object]:
    """Return the object of `fit --json` and `info --json`."""
    decomposition = model.decomposition
    summary = Summary(decomposition, n_effective)
    columns = {"component": model.component_axis.names or (), **summary, "tied": summary.tied}
    rows = zip(*columns.values(), strict=True)
    return {
        "n_components": decomposition.variances.size,
        "n_samples": decomposition.n_samples,
        "n_features": model.inputs.size,
        "features": model.features.names,
        "solver": model.solver,
        "passes": model.n_passes,
        "parameters": get_stored_parameters(model),
        "steps": [repr(step) for step in model.pipeline.steps],
        "rotation": decomposition.rotation and decomposition.rotation.method,
        "variance": [dict(zip(columns, row, strict=True)) for row in rows],
        "left_out": encode_omissions(model.omissions),
    }


def format_moments(moments: Moments) -> str:
    """Return the shape of the data that `moments` summarize."""
    return f"Moments of {_format_shape(moments.count, moments.mean.size)}"


def describe_moments(moments: Moments) -> dict[str, object]:
    """Return the object of `info --json` for a moments file."""
    size = moments.mean.size
    return {"count": moments.count, "n_features": size, "features": moments.feature_names}


def _format_shape(row_count: float, feature_count: int) -> str:
    return f"{format_count(row_count, 'row')} by {format_count(feature_count, 'feature')}"
