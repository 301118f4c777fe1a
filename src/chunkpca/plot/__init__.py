"""Plots of a fitted `PCA`, on matplotlib. Each draws on `ax`, or a new figure, and returns it.

Arguments number the components from 0, as results do. Figures call the first one PC1.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from chunkpca._data.dataset import Dataset
from chunkpca._data.options import Source
from chunkpca._extras import import_optional
from chunkpca._io.detection import is_readable_once
from chunkpca._io.opening import open_dataset
from chunkpca._math.arrays import FLOAT64
from chunkpca._math.decomposition import LoadingKind
from chunkpca._math.projection import Transform
from chunkpca._model.export import Summary
from chunkpca._model.model import Model
from chunkpca._model.transform import open_prepared_input
from chunkpca._solvers.settings import parse_settings
from chunkpca.plot import _components, _scores
from chunkpca.plot._collectors import PointCloud, ScoreImage, ScoreSeries, is_image, iter_batches
from chunkpca.plot._components import LoadingsPlotKind

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from chunkpca.estimator import PCA

__all__ = ["biplot", "correlation_circle", "loadings", "scores", "scree"]

ScoresPlotKind: TypeAlias = Literal["points", "series", "image"]


def scree(pca: "PCA", ax: "Axes | None" = None, *, n_effective: float | None = None) -> "Axes":
    """Draw the explained variance ratio of each component, with its sampling error.

    The cumulative ratio is a curve on a second axis, at the right.

    Parameters
    ----------
    pca : PCA
        A fitted model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    n_effective : float, optional
        The number of independent rows, as in `PCA.summary`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    summary = Summary(pca.model_.decomposition, n_effective)
    ax = ax or _create_axes()
    _components.draw_scree(ax, summary)
    return ax


def loadings(
    pca: "PCA",
    component: int = 0,
    ax: "Axes | None" = None,
    *,
    kind: LoadingsPlotKind | None = None,
    values: LoadingKind | None = None,
) -> "Axes":
    """Draw the loadings of one component, with one panel per variable.

    Parameters
    ----------
    pca, ax
        As in `scree`.
    component : int, default 0
        The component to draw.
    kind : {"bars", "spectrum", "map"}, optional
        The 20 largest loadings by name, all of them as a curve, or all of them on the grid of the
        features. The default depends on the shape and the labels of the input.
    values : {"unit", "regression", "correlation", "contribution"}, optional
        See `PCA.loadings`. By default "regression", which is in physical units, for a map with
        named axes, and otherwise "unit".

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check_choice("kind", kind, get_args(LoadingsPlotKind))
    _check_choice("values", values, get_args(LoadingKind))
    model = pca.model_
    [index] = _resolve_components(model, component)
    ax = ax or _create_axes(_components.compute_loadings_height(model.features))
    _components.draw_loadings(ax, model.decomposition, model.features, index, kind, values)
    return ax


def scores(
    pca: "PCA",
    X: object,
    components: int | Sequence[int] | None = None,
    color: ArrayLike | None = None,
    ax: "Axes | None" = None,
    *,
    kind: ScoresPlotKind | None = None,
    names: ArrayLike | bool = True,
) -> "Axes":
    """Draw the scores of `X`, from one pass in bounded memory.

    Parameters
    ----------
    pca, ax
        As in `scree`.
    X : data of shape (n_samples, n_features_in_)
        Raw rows, in any form that `PCA.transform` reads.
    components : int or sequence of int, optional
        Two for points, any number for a series, and one or three for an image. By default the
        first two for points, and otherwise the first.
    color : str or array-like of shape (n_samples,), optional
        A column, a coordinate or one value per row, which sets the color of the points. Above
        5,000 rows a seeded sample is drawn, as the caption says.
    kind : {"points", "series", "image"}, optional
        By default a series if the rows are in chronological order, and an image if they are
        pixels. Other rows, two components, `color` or `names` give points. More than 5,000 points
        without `color` are drawn as a density, with outlying rows marked on the border.
    names : bool, str or array-like of shape (n_samples,), default True
        A column, a coordinate or one value per row, which labels up to 60 points. True looks for
        unique strings in the index, the `keep` columns and the coordinates.

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check_choice("kind", kind, get_args(ScoresPlotKind))
    model = pca.model_
    selectors = {} if color is None else {"color": color}
    if not isinstance(names, bool):
        selectors["names"] = names
    if selectors and kind not in (None, "points"):
        raise ValueError(f"`color` and `names` apply to points, and not to kind={kind!r}.")
    columns = [selector for selector in selectors.values() if isinstance(selector, str)]
    dataset = open_prepared_input(model, _add_passthrough(X, model, columns), passthrough=True)
    schema, decomposition = dataset.schema, model.decomposition
    indices = _resolve_components(model, 0 if components is None else components)
    if kind is None and (selectors or len(indices) == 2):
        kind = "points"

    if kind == "image" or (kind is None and is_image(schema.samples)):
        if not is_image(schema.samples) or len(indices) not in (1, 3):
            raise ValueError(
                "An image needs rows on two spatial axes and 1 or 3 components, but got rows of "
                f"shape {schema.samples.shape} and the components {indices}."
            )
        image = ScoreImage(schema, decomposition, indices)
        _collect_scores(pca, dataset, [image])
        _scores.draw_image(ax := ax or _create_axes(), image, indices)
        return ax

    series = ScoreSeries(schema, decomposition, indices)
    may_be_series = kind is None and series.is_chronological
    has_one_component = kind is None and decomposition.variances.size == 1
    if kind == "series" or has_one_component or (may_be_series and components is not None):
        _collect_scores(pca, dataset, [series])
        _scores.draw_series(ax := ax or _create_axes(), series, indices)
        return ax

    pair = _resolve_pair(model, (0, 1) if components is None else components)
    cloud = PointCloud(schema, decomposition, pair)
    for option, selector in selectors.items():
        _scores.check_row_values(schema, option, selector)
    # Whether the times are monotonic is known only after the pass, so collect for both plots.
    _collect_scores(pca, dataset, [cloud, series] if may_be_series else [cloud])
    ax = ax or _create_axes()
    if may_be_series and series.is_chronological:
        _scores.draw_series(ax, series, indices)
    else:
        _scores.draw_points(ax, cloud, color, names)
    return ax


def biplot(
    pca: "PCA", X: object, ax: "Axes | None" = None, *, components: tuple[int, int] = (0, 1)
) -> "Axes":
    """Draw the scores as points, with arrows for the 10 features with the largest loadings.

    An arrow is proportional to the feature's covariance with the two scores, after any scaling.

    Parameters
    ----------
    pca, X, ax
        As in `scores`.
    components : pair of int, default (0, 1)
        The components along x and y.

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = pca.model_
    pair = _resolve_pair(model, components)
    dataset = open_prepared_input(model, X)
    cloud = PointCloud(dataset.schema, model.decomposition, pair)
    _collect_scores(pca, dataset, [cloud])
    ax = ax or _create_axes()
    _scores.draw_biplot(ax, cloud, model.features)
    return ax


def correlation_circle(
    pca: "PCA", components: tuple[int, int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """Draw the 20 features that correlate most with two components, as arrows in the unit circle.

    Parameters
    ----------
    pca, components, ax
        As in `biplot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = pca.model_
    pair = _resolve_pair(model, components)
    ax = ax or _create_axes()
    _components.draw_correlation_circle(ax, model.decomposition, model.features, pair)
    return ax


def _create_axes(min_height: float = 0) -> "Axes":
    figure = import_optional("matplotlib.pyplot", "plot").figure(layout="constrained")
    figure.set_figheight(max(figure.get_figheight(), min_height))
    ax: Axes = figure.add_subplot()
    return ax


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be one of {choices} or None, but it is {value!r}.")


def _resolve_components(model: Model, components: int | Sequence[int]) -> list[int]:
    count, indices = model.component_axis.size, np.ravel(components).tolist()
    for index in indices or [None]:
        if not isinstance(index, int) or not -count <= index < count:
            raise ValueError(
                f"There is no component {index!r}: the model has {count}, numbered from 0. "
                "Choose one of those, or fit with a larger n_components."
            )
    return [index % count for index in indices]


def _resolve_pair(model: Model, components: int | Sequence[int]) -> list[int]:
    indices = _resolve_components(model, components)
    if len(indices) != 2:
        raise ValueError(f"components must be a pair such as (0, 1), but it is {tuple(indices)}.")
    return indices


def _add_passthrough(X: object, model: Model, columns: list[str]) -> object:
    """Return `X` with `columns` added to its `keep` option, if it is a table."""
    if not columns or is_readable_once(X):
        return X
    schema = open_dataset(X, expected_features=model.inputs, allow_absent=True).schema
    if schema.features.names is None or schema.samples.dims is not None:
        return X
    source = X if isinstance(X, Source) else Source(X)
    keep = [source.keep] if isinstance(source.keep, str) else list(source.keep or ())
    return replace(source, keep=list(dict.fromkeys(keep + columns)))


def _collect_scores(
    pca: "PCA", dataset: Dataset, collectors: Sequence[PointCloud | ScoreImage | ScoreSeries]
) -> None:
    """Feed `collectors` in one pass, with the scores of the first one's components."""
    transform = Transform(pca.model_.decomposition, FLOAT64, collectors[0].components)
    resources = parse_settings(memory=pca.memory, n_jobs=pca.n_jobs, progress=pca.progress)
    for batch in iter_batches(dataset, transform, resources):
        for collector in collectors:
            collector.add(batch)
