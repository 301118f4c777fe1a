"""The figures and tables of a report. All text is plain, and the template escapes it."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from chunkpca._data.labels import format_count
from chunkpca._data.schema import Axes, Schema
from chunkpca._math.decomposition import compute_loadings
from chunkpca._model.export import Summary
from chunkpca._storage.listing import format_path
from chunkpca.plot import _components, _labels, _scores
from chunkpca.plot._collectors import MAX_POINTS, TopRows
from chunkpca.plot._components import MAX_LABELED_FEATURES, find_top_features, infer_plot_kind
from chunkpca.plot._labels import format_feature
from chunkpca.report._analysis import ALPHA, Analysis

_MIN_VARIANCE_ROWS = 10
_MIN_SCREE_BARS = 20
_TOP_COMPONENT_COUNT, _TOP_FEATURE_COUNT = 10, 5
_MAX_LISTED_NAMES = 20
# A dominant feature exceeds this fraction of the total variance, and this multiple of the next.
_DOMINANT_FRACTION, _DOMINANT_RATIO = 0.5, 3
_FIGURE_WIDTH = 5.4  # inches
# Text is not converted to paths, so the browser's fonts render any script.
_FIGURE_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "chunkpca", "font.size": 9.5}


class _Image(NamedTuple):
    description: str
    uri: str


def render_page(paths: Sequence[str], raw: Schema, analysis: Analysis) -> str:
    """Return the HTML of the report. `raw` is the schema of the input before any steps."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("chunkpca.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quantity": format_count, "spec": format, "number": _format_number}
    model, selected = analysis.model, analysis.selected
    summary, count = Summary(model.decomposition), selected.variances.size
    inputs = [format_path(path) for path in paths]
    scree = (summary, max(count + 2, _MIN_SCREE_BARS), count)
    return environment.get_template("page.html.jinja").render(
        title=PurePath(inputs[0]).name,
        inputs=inputs,
        raw=raw,
        analysis=analysis,
        model=model,
        selected=selected,
        count=count,
        summary=summary,
        variance_row_count=min(max(count + 2, _MIN_VARIANCE_ROWS), summary.tied.size),
        alpha=ALPHA,
        rounding_error=selected.errors[selected.variances > 0].max(initial=0),
        warnings=list(_iter_warnings(analysis)),
        omissions=list(_iter_omissions(raw, analysis)),
        top_features=list(_iter_top_features(analysis)),
        t2_labels=_list_row_labels(analysis.t2, analysis.schema.samples),
        q_labels=_list_row_labels(analysis.q, analysis.schema.samples),
        scree_image=_render_image("The explained variance", 3.6, _components.draw_scree, *scree),
        component_images=list(_iter_component_images(analysis)),
        score_images=list(_iter_score_images(analysis)),
    )


def _format_number(value: float) -> str:
    return format(value, ",.0f" if 1e3 <= value < 1e9 else "#.4g")


def _iter_warnings(analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield the name of each feature that probably distorts the result, and the explanation."""
    features, selected = analysis.model.features, analysis.selected
    for index, evidence in analysis.id_detector.iter_ids(features):
        advice = "If it is one, remove it with --exclude, or with --keep in a table."
        yield format_feature(features, index), f"looks like a row id: {evidence}. {advice}"
    if analysis.model.settings.standardize or selected.n_present_features < 2:
        return
    variances = selected.scaling.rms**2
    first, second = find_top_features(selected, variances, 2)
    total = variances.sum()
    if variances[first] > max(_DOMINANT_FRACTION * total, _DOMINANT_RATIO * variances[second]):
        explanation = (
            f"dominates: it has {variances[first] / total:.1%} of the variance, so it largely "
            "determines the first component. If the features have different units, use "
            "--standardize."
        )
        yield format_feature(features, first), explanation


def _iter_omissions(raw: Schema, analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield the columns, features and rows that were excluded or imputed, with the reasons."""
    columns_by_reason: dict[str, list[str]] = {}
    for column, reason in raw.excluded_columns.items():
        columns_by_reason.setdefault(re.sub(r"`(\w+)`", r"--\1", reason), []).append(column)
    for reason, columns in columns_by_reason.items():
        yield _format_names("Column", columns[:_MAX_LISTED_NAMES], len(columns)), reason

    model, scaling = analysis.model, analysis.selected.scaling
    is_constant = scaling.present & (scaling.rms == 0)
    for mask, reason in (
        (~scaling.present, "all values missing"),
        (is_constant, "no variance, so zero in every component"),
    ):
        indices = np.flatnonzero(mask).tolist()
        if indices and infer_plot_kind(model.features) == "map":
            yield format_count(len(indices), "feature"), reason
        elif indices:
            names = [format_feature(model.features, index) for index in indices[:_MAX_LISTED_NAMES]]
            yield _format_names("Feature", names, len(indices)), reason

    if analysis.empty_row_count:
        yield format_count(analysis.empty_row_count, "row"), "all values missing"
    if not analysis.incomplete_row_count:
        return
    rows = format_count(analysis.incomplete_row_count, "row")
    if model.settings.missing == "drop":
        yield rows, "dropped for missing values"
        if counts := model.omissions.missing_counts:
            entries = [f"“{name}” ({count:,})" for name, count in counts.items()]
            yield "Most often missing", ", ".join(entries)
    else:
        fill = "feature's mean" if model.settings.missing == "mean" else "model's prediction"
        yield rows, f"used, with missing values replaced by the {fill}"


def _format_names(noun: str, names: list[str], count: int) -> str:
    quoted = ", ".join(f"“{name}”" for name in names)
    remainder = f" and {count - len(names):,} more" if count > len(names) else ""
    return f"{noun}{'' if count == 1 else 's'} {quoted}{remainder}"


def _iter_top_features(analysis: Analysis) -> Iterator[tuple[str, list[tuple[str, float]]]]:
    """Yield each component with its most correlated features, unless those are shown as maps."""
    features = analysis.model.features
    if infer_plot_kind(features) == "map":
        return
    count = max(analysis.selected.variances.size, len(analysis.plotted))
    model = analysis.model.decomposition.truncate(count)
    correlations = np.nan_to_num(compute_loadings(model, "correlation")[:_TOP_COMPONENT_COUNT])
    for component, row in enumerate(correlations):
        top = find_top_features(model, np.abs(row), _TOP_FEATURE_COUNT)
        entries = [(format_feature(features, index), float(row[index])) for index in top]
        yield _labels.format_component(model, component), entries


def _list_row_labels(rows: TopRows, samples: Axes) -> list[tuple[str, list[str]]]:
    """Return the heading and the cells of each index, coordinate and passthrough column."""
    columns = []
    if len(samples.shape) == 1:
        columns.append(("row", list(map(str, rows.row_indices))))
    else:
        for axis, indices in enumerate(np.unravel_index(rows.row_indices, samples.shape)):
            columns.append((f"{_labels.get_axis_name(samples, axis)} index", [*map(str, indices)]))
    for name, coord in samples.coords.items():
        if coord.dims:
            subset = _labels.take_rows(coord, samples, rows.row_indices)
            columns.append((name, list(map(subset.format_value, range(len(rows.values))))))
    for name in rows.records[0]:
        cells = ["" if record[name] is None else str(record[name]) for record in rows.records]
        columns.append((_labels.format_column(name), cells))
    return columns


def _iter_component_images(analysis: Analysis) -> Iterator[_Image]:
    """Yield the loadings of each component, and its scores if the rows are pixels or times."""
    model, image, series = analysis.model, analysis.image, analysis.series
    height = _components.compute_loadings_height(model.features)
    for index in analysis.plotted:
        description = f"The loadings of PC{index + 1}"
        arguments = (model.decomposition, model.features, index)
        yield _render_image(description, height, _components.draw_loadings, *arguments)
        description = f"The scores of PC{index + 1}"
        if image is not None:
            yield _render_image(description, 3.8, _scores.draw_image, image, [index])
        elif series.is_chronological:
            # A map is in units per standard deviation of the score, so the series matches it.
            standardize = not model.settings.unit_length
            yield _render_image(description, 3, _scores.draw_series, series, [index], standardize)


def _iter_score_images(analysis: Analysis) -> Iterator[_Image]:
    """Yield the plots that combine the first components."""
    if len(analysis.plotted) < 2:
        return
    cloud, image, features, height = analysis.cloud, analysis.image, analysis.model.features, 4.4
    if image is not None and len(analysis.plotted) >= 3:
        description = "The first three scores as colours"
        yield _render_image(description, height, _scores.draw_image, image, [0, 1, 2])
    group = _find_grouping_column(cloud.sample.records)
    if group is None or cloud.row_count > MAX_POINTS:
        description = "The rows on the first two components"
        yield _render_image(description, height, _scores.draw_points, cloud)
    if group is not None:
        description = f"The rows, coloured by {group}"
        yield _render_image(description, height, _scores.draw_points, cloud, group)
    if infer_plot_kind(features) == "bars" and features.size <= 2 * MAX_LABELED_FEATURES:
        description = "The correlations of the features with the first two components"
        arguments = (cloud.model, features, cloud.components)
        yield _render_image(description, height, _components.draw_correlation_circle, *arguments)
    if features.size <= MAX_LABELED_FEATURES and image is None:
        description = "The rows, with the features as arrows"
        yield _render_image(description, height, _scores.draw_biplot, cloud, features)


def _find_grouping_column(records: list[dict[str, object]]) -> str | None:
    """Return the first passthrough column that divides the rows into a few groups."""
    max_groups = min(_scores.MAX_GROUPS, len(records) // 2)
    for name in records[0]:
        if 1 < len({str(record[name]) for record in records}) <= max_groups:
            return name
    return None


def _render_image(
    description: str, height: float, draw: Callable[..., None], *arguments: object
) -> _Image:
    """Render `draw(ax, *arguments)` as an SVG data URI, `height` inches high, without pyplot."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _FIGURE_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((_FIGURE_WIDTH, height), layout="constrained")
        draw(figure.add_subplot(), *arguments)
        metadata = {"Date": None, "Creator": None}
        # The layout can leave labels outside the figure where a map has a fixed aspect ratio.
        figure.savefig(buffer, format="svg", dpi=200, bbox_inches="tight", metadata=metadata)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return _Image(description, f"data:image/svg+xml;base64,{encoded}")
