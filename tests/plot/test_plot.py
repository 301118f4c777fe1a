"""The plots, checked through the artists that they add to the axes."""

import io
import re
import tracemalloc

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_data, generate_gaussian, write_zarr

from chunkpca import PCA, plot, source

Figure = pytest.importorskip("matplotlib.figure").Figure

SPECIAL_NAMES = ["$x^{$", "_private", r"\$ & <b>", "long " * 30 + "A", "long " * 30 + "B"]


@pytest.fixture
def ax():
    return Figure(layout="constrained").add_subplot()


@pytest.fixture
def pandas():
    pytest.importorskip("pyarrow")
    return pytest.importorskip("pandas")


def get_caption(ax):
    return ax.get_title("right")


def get_points(ax):
    return np.concatenate([collection.get_offsets() for collection in ax.collections])


def match_rows(drawn, scores):
    """Return the index of the row of `scores` that each point of `drawn` represents."""
    order = scores[:, 0].argsort()
    rows = order[np.searchsorted(scores[order, 0], drawn[:, 0] - 1e-10)]
    assert_allclose(drawn, scores[rows], atol=1e-9)
    return rows


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_plots_create_axes_or_return_ax(B):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pca = PCA(2).fit(B)
    for draw, data in [
        (plot.scree, ()),
        (plot.loadings, ()),
        (plot.scores, [B]),
        (plot.biplot, [B]),
        (plot.correlation_circle, ()),
    ]:
        ax = Figure().add_subplot()
        assert draw(pca, *data, ax=ax) is ax
        assert draw(pca, *data).has_data()
        pyplot.close()


def test_scree_draws_ratios_and_sampling_errors(B, ax):
    percent = 100 * oracle.compute_variances(B)[:3] / oracle.compute_variances(B).sum()
    plot.scree(PCA(3).fit(B), ax)
    assert_allclose([bar.get_height() for bar in ax.patches], percent)
    ends = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert_allclose(ends, np.outer(percent, 1 + np.sqrt(2 / len(B)) * np.array([-1, 1])))
    assert get_texts(ax.get_xticklabels()) == ["PC1", "PC2", "PC3"]
    assert ax.get_ylim()[1] < 1.2 * percent[0]
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), percent.cumsum())


def test_loadings_draws_bars_for_few_features(B, ax):
    plot.loadings(PCA(2).fit(B), 1, ax)
    assert_allclose(
        [bar.get_width() for bar in ax.patches], oracle.compute_components(B)[1], atol=1e-9
    )


def test_loadings_draws_spectrum_for_many_features(ax):
    X = generate_data(200, 40)
    plot.loadings(PCA(2).fit(X), ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), oracle.compute_components(X)[0], atol=1e-9)


def test_bars_show_largest_loadings(ax):
    X = generate_data(200, 40)
    plot.loadings(PCA(2).fit(X), ax=ax, kind="bars")
    largest = np.argsort(-np.abs(oracle.compute_components(X)[0]))[:20]
    assert get_texts(ax.get_yticklabels()) == [f"feature {index}" for index in largest]
    assert "largest 20 of 40" in ax.get_xlabel()


def test_loadings_draws_spectrum_for_numeric_column_names(pandas, ax):
    wavelengths = np.arange(400, 700, 10)
    frame = pandas.DataFrame(generate_data(100, 30), columns=wavelengths.astype(str))
    plot.loadings(PCA(1).fit(frame), ax=ax)
    assert_array_equal(ax.lines[0].get_xdata(), wavelengths)


def test_loadings_map_masks_missing_features(ax):
    field = generate_data(60, 12).reshape(60, 3, 4)
    field[:, 2, 3] = np.nan
    plot.loadings(PCA(1).fit(source(field, samples=0)), ax=ax)
    drawn = ax.collections[0].get_array().filled(np.nan)
    expected = np.append(oracle.compute_components(field.reshape(60, 12)[:, :11])[0], np.nan)
    assert_allclose(drawn, expected.reshape(3, 4), atol=1e-9)


def test_map_has_north_at_top_and_selects_level_of_largest_norm(ax):
    xarray = pytest.importorskip("xarray")
    coords = {"lon": [0, 10, 20, 30, 40], "lat": [30, 20, 10, 0]}
    values = generate_gaussian(60, 2, 5, 4) * np.array([1, 9])[:, None, None]
    field = xarray.DataArray(values, coords, ("time", "level", "lon", "lat"))
    plot.loadings(PCA(1).fit(source(field, samples="time")), ax=ax)
    assert (ax.get_xlim(), ax.get_ylim()) == ((-5, 45), (-5, 35))
    assert get_caption(ax) == "at level[1]"


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("direction", [1, -1])
def test_curvilinear_map_has_north_at_top(ax, direction, is_transposed, has_index):
    xarray = pytest.importorskip("xarray")
    latitudes = 40 + direction * 3 * np.arange(5)[:, None] + 0.1 * np.arange(7)
    coords = {"phi": (("j", "i"), latitudes, {"units": "degrees_north"})}
    coords |= {"j": np.arange(5), "i": np.arange(7)} if has_index else {}
    field = xarray.DataArray(generate_gaussian(30, 1, 1) * latitudes, coords, ("time", "j", "i"))
    field = field.transpose("time", "i", "j") if is_transposed else field
    plot.loadings(PCA(1).fit(source(field, samples="time")), ax=ax)
    cells = ax.collections[0].get_array()  # proportional to the latitude
    assert cells.shape == (5, 7)
    assert (cells[-1, 0] > cells[0, 0]) != ax.yaxis_inverted()


def test_scores_draws_all_rows_of_small_input(B, ax):
    plot.scores(PCA(3).fit(B), B, (2, 0), ax=ax)
    assert sorted(match_rows(get_points(ax), oracle.compute_scores(B)[:, [2, 0]])) == list(
        range(len(B))
    )


@pytest.mark.parametrize("whiten", [False, True])
def test_density_matches_histogram_of_all_rows(tmp_path, ax, whiten):
    X = generate_data(20_000)
    store = write_zarr(tmp_path / "x.zarr", X)
    plot.scores(PCA(2, whiten=whiten).fit(store), store, ax=ax)
    mesh, scores = ax.collections[0], oracle.compute_scores(X, 2)
    scores /= scores.std(0, ddof=1) if whiten else 1
    corners = mesh.get_coordinates()
    expected = np.histogram2d(*scores.T, (corners[0, :, 0], corners[:, 0, 1]))[0]
    assert_array_equal(mesh.get_array().filled(0), expected.T)
    assert expected.sum() == len(X)
    assert get_caption(ax) == "20,000 rows"


def test_caption_counts_outlying_and_dropped_rows(ax):
    X = generate_data(20_000)
    pca = PCA(2).fit(X)
    X[:3, 0], X[3:5, 1], X[5:12] = 1e30, -500, np.nan
    plot.scores(pca, X, ax=ax)
    assert ax.collections[0].get_array().sum() == 20_000 - 12
    assert re.findall(r"\d[\d,]*", get_caption(ax)) == ["19,993", "5", "7"]
    assert len(ax.collections[1].get_offsets()) >= 2


def test_density_covers_shifted_rows(ax):
    X = generate_data(20_000)
    plot.scores(PCA(2).fit(X), X + 1000, ax=ax)
    assert ax.collections[0].get_array().sum() == len(X)


def test_scores_memory_is_independent_of_row_count(B):
    pca, block = PCA(2, n_jobs=1).fit(B), generate_data(20_000)

    def measure_peak_memory(count):
        ax = Figure().add_subplot()
        tracemalloc.start()
        try:
            plot.scores(pca, (block for _ in range(count)), ax=ax)
            assert get_caption(ax) == f"{count * len(block):,} rows"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(100) < measure_peak_memory(10) + 2**21


def test_colored_sample_is_bounded_seeded_and_uniform(tmp_path, ax):
    X = generate_data(20_000)
    pca, color = PCA(2).fit(X), np.arange(len(X))
    plot.scores(pca, write_zarr(tmp_path / "x.zarr", X), color=color, ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(X, 2))
    assert_array_equal(ax.collections[-1].get_array(), rows)
    assert get_caption(ax) == "a random sample of 5,000 of 20,000 rows"
    assert_allclose(np.histogram(rows, 4)[0], 1250, rtol=0.1)
    repeated = plot.scores(pca, X, color=color, ax=Figure().add_subplot())
    assert_array_equal(repeated.collections[-1].get_array(), rows)


def test_colors_match_pixels_of_tiled_image(tmp_path, ax):
    image = generate_data(1200, 3).reshape(30, 40, 3)
    data = source(write_zarr(tmp_path / "x.zarr", image, chunks=(8, 8, 3)), features=2)
    plot.scores(PCA(2).fit(data), data, color=np.arange(1200).reshape(30, 40), ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(image.reshape(-1, 3), 2))
    assert_array_equal(ax.collections[-1].get_array(), rows)


@pytest.mark.parametrize("form", ["frame", "file", "keep"])
def test_color_by_column(pandas, tmp_path, B, ax, form):
    from matplotlib.colors import to_rgb

    groups = np.array(["_a", "$b^{$", None])[np.arange(len(B)) % 3]
    frame = pandas.DataFrame(B, columns=list("abcde")).assign(group=groups)
    frame.to_parquet(path := tmp_path / "x.parquet")
    data = {"frame": frame, "file": path, "keep": source(path, keep="group")}[form]
    plot.scores(PCA(2).fit(data), data, color="group", ax=ax)
    legend = ax.get_legend()
    colors = dict(zip(get_texts(legend.get_texts()), legend.legend_handles, strict=True))
    rows = match_rows(get_points(ax), oracle.compute_scores(B, 2))
    expected = [to_rgb(colors[group or "(missing)"].get_color()) for group in groups[rows]]
    assert_allclose(ax.collections[0].get_facecolors()[:, :3], expected)
    ax.figure.savefig(io.BytesIO())


def test_color_by_coordinate(B, ax):
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray(B, {"depth": ("cast", np.arange(len(B)) / 2)}, ("cast", "sensor"))
    plot.scores(PCA(2).fit(data), data, color="depth", ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(B, 2))
    assert_array_equal(ax.collections[-1].get_array(), rows / 2)


def test_color_by_date_component(B, ax):
    xarray, days = pytest.importorskip("xarray"), np.arange(300).astype("M8[D]").astype("M8[ns]")
    field = xarray.DataArray(B[:300, :4].reshape(300, 2, 2), {"time": days}, ("time", "y", "x"))
    plot.scores(PCA(2).fit(source(field, samples="time")), field, color="time.dayofyear", ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(B[:300, :4], 2))
    assert_array_equal(ax.collections[-1].get_array(), rows + 1)


def test_color_by_dates_uses_colorbar(B, ax):
    days = np.arange(len(B)).astype("datetime64[D]")
    days[7] = "NaT"
    plot.scores(PCA(2).fit(B), B, color=days, ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(B, 2))
    assert rows[0] == 7
    assert_array_equal(ax.collections[-1].get_array(), rows[1:])
    ax.figure.savefig(io.BytesIO())
    assert "1972" in get_texts(ax.collections[-1].colorbar.ax.get_yticklabels())


def test_color_by_feature(pandas, B, ax):
    frame = pandas.DataFrame(B, columns=list("abcde"))
    plot.scores(PCA(2).fit(frame), frame, color="c", ax=ax)
    rows = match_rows(get_points(ax), oracle.compute_scores(B, 2))
    assert_array_equal(ax.collections[-1].get_array(), B[rows, 2])


def test_legend_merges_rare_groups(B, ax):
    plot.scores(PCA(2).fit(B), B, color=[f"g{row % 25}" for row in range(len(B))], ax=ax)
    assert get_texts(ax.get_legend().get_texts())[10:] == ["15 more"]
    assert len(get_points(ax)) == len(B)


@pytest.mark.parametrize("whiten", [False, True])
def test_biplot_arrows_are_proportional_to_covariances(B, ax, whiten):
    X = B @ oracle.generate_rotation(5)
    plot.biplot(PCA(2, whiten=whiten).fit(X), X, ax)
    scores = oracle.compute_scores(X, 2)
    covariances = oracle.center_columns(X).T @ (scores / (scores.std(0) if whiten else 1))
    tips = np.array([arrow.xy for arrow in ax.texts[::2]])
    expected = covariances[[int(name.split()[1]) for name in get_texts(ax.texts[1::2])]]
    assert_allclose(tips / np.abs(tips).max(), expected / np.abs(expected).max(), atol=1e-9)


def create_field(calendar="standard"):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("cftime")
    time = xarray.date_range("2000", periods=36, freq="MS", calendar=calendar)
    coords = {"time": time, "lat": [90, 60, 30], "lon": np.arange(4)}
    return xarray.DataArray(
        generate_data(36, 12).reshape(36, 3, 4), coords, attrs={"units": "m"}, name="z"
    )


def test_loadings_map_uses_physical_units(ax):
    pca = PCA(2, feature_weight="coslat").fit(source(create_field(), samples="time"))
    score = pca.transform(create_field()).values[:, 1]
    expected = np.cov(score, create_field().values.reshape(36, 12).T)[0, 1:] / score.std(ddof=1)
    mesh = plot.loadings(pca, 1, ax).collections[0]
    assert_allclose(mesh.get_array().ravel(), expected, atol=1e-9)
    assert mesh.colorbar.ax.get_ylabel().startswith("m per s.d.")
    assert ax.get_title("left").startswith("PC2 (")


def test_loadings_draws_one_panel_per_variable(ax):
    dataset = create_field().to_dataset().assign(u=create_field().assign_attrs(units="m/s") ** 2)
    pca = PCA(2).fit(source(dataset, variable=["z", "u"], samples="time"))
    panels = plot.loadings(pca, ax=ax).child_axes
    for panel, (name, values) in zip(panels, pca.loadings("regression").items(), strict=True):
        assert_allclose(panel.collections[0].get_array(), values[0])
        assert panel.get_title("left").endswith(name)
        assert panel.collections[0].colorbar.ax.get_ylabel().startswith(dataset[name].units)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_time_coordinate_gives_series_or_colors(ax, calendar):
    data = source(create_field(calendar), samples="time")
    pca = PCA(2).fit(data)
    x, y = plot.scores(pca, data, ax=ax).lines[0].get_data()
    assert_allclose(y, oracle.compute_scores(generate_data(36, 12))[:, 0], atol=1e-9)
    assert x[12] == (np.datetime64("2001") if calendar == "standard" else 2001)
    colored = plot.scores(pca, data, color="time", ax=Figure().add_subplot())
    rows = match_rows(get_points(colored), oracle.compute_scores(generate_data(36, 12), 2))
    assert_array_equal(colored.collections[-1].get_array().argsort(), rows.argsort())


def test_long_series_preserves_bin_extrema(pandas, tmp_path, ax):
    X, days = generate_data(20_000), np.arange(20_000).astype("M8[D]").astype("M8[us]")
    frame = pandas.DataFrame(X, columns=list("abcde")).assign(day=days)
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=3001)
    data = source(tmp_path / "x.parquet", keep="day")
    x, y = plot.scores(PCA(2).fit(data), data, 1, ax=ax).lines[0].get_data()
    bins = oracle.compute_scores(X)[:, 1].reshape(-1, 8)
    assert_allclose(y, np.c_[bins.min(1), bins.max(1)].ravel(), atol=1e-9)
    assert_array_equal(x[::2], days[::8])


def test_scores_draws_points_for_duplicate_times(pandas, B, ax):
    frame = pandas.DataFrame(B, (np.arange(len(B)) // 2).astype("M8[D]"), list("abcde"))
    assert len(get_points(plot.scores(PCA(2).fit(frame), frame, ax=ax))) == len(B)


@pytest.mark.parametrize(("shape", "step"), [((30, 40), 1), ((9, 900), 2)])
def test_scores_draws_image_for_pixels(tmp_path, ax, shape, step):
    image = generate_data(np.prod(shape), 3).reshape(*shape, 3)
    image[0, :2] = np.nan
    data = source(write_zarr(tmp_path / "x.zarr", image, chunks=(8, 101, 3)), features=2)
    pca = PCA(3).fit(data)
    expected = np.asarray(pca.transform(data))[..., 1].reshape(shape[0], -1, step).mean(2)
    drawn = plot.scores(pca, data, 1, ax=ax).collections[0].get_array()
    assert_allclose(drawn.filled(np.nan), expected, atol=1e-9)
    colors = plot.scores(pca, data, (0, 1, 2), ax=Figure().add_subplot()).collections[0]
    assert_array_equal(colors.get_array()[..., 3], ~np.isnan(expected))


def test_point_labels_do_not_overlap(pandas, ax):
    frame = pandas.DataFrame(
        generate_data(30), [f"row {index}" for index in range(30)], list("abcde")
    )
    plot.scores(PCA(2).fit(frame), frame, ax=ax)
    rows = match_rows(np.array([text.xy for text in ax.texts]), oracle.compute_scores(frame, 2))
    assert get_texts(ax.texts) == list(frame.index[rows])
    ax.figure.draw_without_rendering()
    extents = [text.get_bbox_patch().get_window_extent().shrunk(0.9, 0.9) for text in ax.texts]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)


@pytest.mark.parametrize("change", [lambda pca: pca.truncate(2), lambda pca: pca.rotate("varimax")])
@pytest.mark.parametrize("unit_length", [False, True])
def test_plots_reflect_truncation_and_rotation(B, ax, change, unit_length):
    X = B @ oracle.generate_rotation(5)
    pca = change(PCA(3, unit_length=unit_length).fit(X))
    match_rows(get_points(plot.scores(pca, X, ax=ax)), pca.transform(X)[:, :2])
    bars = plot.loadings(pca, 1, Figure().add_subplot()).patches
    assert_allclose([bar.get_width() for bar in bars], pca.components_[1])


def test_correlation_circle_matches_correlations(B, ax):
    X = B @ oracle.generate_rotation(5)
    names = plot.correlation_circle(PCA(3).fit(X), (2, 0), ax).texts[5:]
    expected = np.corrcoef(X.T, oracle.compute_scores(X)[:, [2, 0]].T)[:5, 5:]
    order = [int(name.split()[1]) for name in get_texts(names)]
    assert_allclose([name.xy for name in names], expected[order], atol=1e-9)


@pytest.mark.filterwarnings("error")
def test_feature_names_are_drawn_as_plain_text(pandas, B, ax):
    frame = pandas.DataFrame(B, columns=SPECIAL_NAMES)
    pca = PCA(2).fit(frame)
    bars = get_texts(plot.loadings(pca, ax=ax).get_yticklabels())
    assert bars[:3] == SPECIAL_NAMES[:3]
    assert len(set(bars)) == 5
    ax.figure.savefig(io.BytesIO())
    assert ax.get_position().width > 0.5
    biplot = plot.biplot(pca, frame, Figure(layout="constrained").add_subplot())
    assert set(SPECIAL_NAMES[:3]) < set(get_texts(biplot.texts))
    biplot.figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda pca, X, ax: plot.loadings(pca, 2, ax), "no component 2: the model has 2"),
        (lambda pca, X, ax: plot.loadings(pca, ax=ax, kind="pie"), "kind must be one of"),
        (lambda pca, X, ax: plot.loadings(pca, ax=ax, kind="map"), "two axes or more"),
        (lambda pca, X, ax: plot.scores(pca, X, (0, 1, 1), ax=ax), "must be a pair"),
        (lambda pca, X, ax: plot.scores(pca, X, color="red", ax=ax), "not a passthrough column"),
        (lambda pca, X, ax: plot.scores(pca, X, color=[1, 2], ax=ax), "one value per row"),
        (lambda pca, X, ax: plot.scores(pca, iter([X]), color=[1], ax=ax), "one value per row"),
        (lambda pca, X, ax: plot.scores(pca, X, kind="image", ax=ax), "two spatial axes"),
        (lambda pca, X, ax: plot.scores(pca, X, names=X[:, 0], ax=ax), "60 points at most"),
        (lambda pca, X, ax: plot.scree(PCA(), ax), "not fitted"),
    ],
)
def test_invalid_arguments_raise_value_error(B, ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(PCA(2).fit(B), B, ax)
