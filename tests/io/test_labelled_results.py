"""Stored results keep the labels of their rows, and the names and units of their variables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_scores, generate_data, generate_gaussian

from chunkpca import PCA, source, steps, target

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
pytest.importorskip("pyarrow")

tables = pytest.mark.parametrize("name", ["s.csv", "s.parquet"])
datasets = pytest.mark.parametrize("name", ["r.nc", "r.zarr"])


def read_table(path):
    return pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)


def read_dataset(path):
    return xr.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else None)


def create_field(name="sst", lat=(0.0, 10.0), seed=0, calendar="standard"):
    time = xr.date_range("2001-01-01", periods=30, freq="MS", calendar=calendar)
    coords = {"lat": list(lat), "time": time, "lon": [5.0, 6.0, 7.0]}
    values = generate_gaussian(len(lat), 30, 3, seed=seed)
    return xr.DataArray(values, coords, name=name, attrs={"units": "K"})


def flatten_rows(array):
    return array.transpose("time", ...).to_numpy().reshape(30, -1)


@tables
def test_scores_include_row_coordinates(tmp_path, name):
    array = create_field().assign_coords(season=("time", ["wet", "dry"] * 15), level=500)
    lazy = PCA(2).fit_transform(source(array.chunk(time=7), samples="time"), out=tmp_path / name)
    table = read_table(tmp_path / name)
    assert list(table) == list(lazy) == ["time", "season", "pca0", "pca1"]
    assert_array_equal(pd.to_datetime(table["time"]), array["time"])
    assert_array_equal(lazy.compute()["time"], array["time"])
    assert_array_equal(table["season"], array["season"])
    assert_allclose(table[["pca0", "pca1"]], compute_scores(flatten_rows(array), 2), atol=1e-12)


@tables
def test_nonstandard_calendar_dates_are_strings(tmp_path, name):
    PCA(2).fit_transform(
        source(create_field(calendar="360_day"), samples="time"), out=tmp_path / name
    )
    assert read_table(tmp_path / name)["time"][1] == "2001-02-01 00:00:00"


@tables
def test_rows_on_several_axes(tmp_path, name):
    image = xr.DataArray(
        generate_data().reshape(40, 50, 5), {"y": np.arange(40) / 2}, ("y", "x", "band")
    )
    PCA(2).fit_transform(source(image.chunk(y=15, x=20), features="band"), out=tmp_path / name)
    table = read_table(tmp_path / name).set_index(["y", "x"]).sort_index()
    assert table.index.equals(pd.MultiIndex.from_product([image.y.to_numpy(), range(50)]))
    assert_allclose(table, compute_scores(generate_data(), 2), atol=1e-12)


@datasets
@pytest.mark.parametrize("compress", [False, True])
def test_reconstruction_preserves_name_units_and_axis_order(tmp_path, name, compress):
    pca, out = (
        PCA().fit(source(create_field(), samples="time")),
        target(tmp_path / name, compress=compress),
    )
    series = pca.transform(create_field())
    results = [pca.inverse_transform(series), pca.reconstruct(create_field(), out=out).compute()]
    for result in (*results, read_dataset(out.path)["sst"]):
        xr.testing.assert_allclose(result, create_field())
        assert (result.name, result.attrs) == ("sst", {"units": "K"})


@datasets
def test_multiple_variables_give_dataset(tmp_path, name):
    winds = xr.Dataset({"u": create_field(), "v": create_field(seed=1).isel(lon=0, drop=True).T})
    data = source(winds, variable=["u", "v"], samples="time")
    pca = PCA().fit(data)
    results = [pca.reconstruct(data), pca.inverse_transform(pca.transform(data))]
    results += [pca.reconstruct(data, out=tmp_path / name), read_dataset(tmp_path / name)]
    for result in results:
        xr.testing.assert_allclose(result.compute(), winds)
        assert result["v"].attrs == {"units": "K"}
    pca.transform(data, out=tmp_path / name, overwrite=True)
    assert list(read_dataset(tmp_path / name)) == ["scores"]


@datasets
def test_conflicting_dimensions_are_renamed(tmp_path, name):
    arrays = [create_field("u"), create_field("v", lat=(1.0, 2.0, 3.0), seed=1)]
    data = source(arrays, samples="time", join="features")
    PCA().fit(data).reconstruct(data, out=tmp_path / name)
    expected = xr.Dataset({"u": arrays[0], "v": arrays[1].rename(lat="lat_v")})
    xr.testing.assert_allclose(read_dataset(tmp_path / name), expected)


def create_image():
    values = generate_data(300 * 600, 3).T.reshape(3, 300, 600).copy()
    values[:, 0, 0] = np.nan
    coords = {"y": 100.0 - np.arange(300), "x": np.arange(600.0)}
    return xr.DataArray(values, coords, ("band", "y", "x"))


def test_compressed_geotiff_is_tiled_with_overviews(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    out = target(tmp_path / "s.tif", dtype="float32", compress=True)
    lazy = PCA(2).fit_transform(source(create_image(), features="band"), out=out)
    with rasterio.open(out.path) as file:
        values, half = file.read(), file.read(out_shape=(2, 150, 300))
        assert (file.block_shapes[0], file.overviews(1)) == ((256, 256), [2, 4])
        assert (file.profile["compress"], file.descriptions) == ("zstd", ("pca0", "pca1"))
        assert file.transform == rasterio.Affine(1, 0, -0.5, 0, -1, 100.5)
        assert np.isnan(file.nodata)
    assert_array_equal(lazy, values)
    assert_allclose(
        values.reshape(2, -1).T[1:], compute_scores(generate_data(300 * 600, 3)[1:], 2), atol=1e-5
    )
    assert_allclose(half, np.nanmean(values.reshape(2, 150, 2, 300, 2), (2, 4)), atol=1e-5)
    assert list(tmp_path.iterdir()) == [out.path]


def test_geotiff_does_not_inherit_statistics(tmp_path):
    rasterio, out = pytest.importorskip("rasterio"), tmp_path / "s.tif"
    pca = PCA(2).fit(source(create_image(), features="band"))
    for factor in (1, 1000):
        pca.transform(factor * create_image(), out=out, overwrite=True)
        with rasterio.open(out) as file:
            assert_allclose(file.stats()[0].max, np.nanmax(file.read(1)))


def test_truncated_compressed_geotiff_is_not_committed(tmp_path, monkeypatch):
    library = pytest.importorskip("rasterio.shutil")

    def copy_and_truncate(plain, path, driver, copy=library.copy, **options):
        copy(plain, path, driver, **options)
        path.write_bytes(path.read_bytes()[:-10])

    monkeypatch.setattr(library, "copy", copy_and_truncate)
    out = target(tmp_path / "s.tif", compress=True)
    with pytest.raises(OSError, match="disk has room"):
        PCA(2).fit_transform(source(create_image(), features="band"), out=out)
    assert not list(tmp_path.iterdir())


@datasets
@pytest.mark.parametrize(
    ("input_name", "stored_name"), [("m/s", "m_s"), ("time", "time_reconstruction")]
)
def test_invalid_variable_name_is_sanitized(tmp_path, name, input_name, stored_name):
    data = source(create_field(input_name), samples="time")
    assert PCA().fit(data).reconstruct(data, out=tmp_path / name).name == input_name
    assert list(read_dataset(tmp_path / name)) == [stored_name]


def create_yearly_stream(array):
    return source(
        lambda: (array.isel(time=slice(start, start + 12)) for start in (0, 12, 24)), samples="time"
    )


@tables
@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_table_from_stream_includes_coordinates(tmp_path, monkeypatch, name, calendar):
    monkeypatch.setattr("chunkpca._model.transform._MAX_RESULT_BYTES", 80)  # Splits each block.
    array = create_field(calendar=calendar).assign_coords(season=("time", ["wet", "dry"] * 15))
    lazy = PCA(2).fit_transform(create_yearly_stream(array), out=tmp_path / name)
    for table in (read_table(tmp_path / name), lazy.compute()):
        assert [str(time)[:10] for time in table.time] == list(array.time.dt.strftime("%Y-%m-%d"))
        assert list(table.season) == list(array.season)
        assert_allclose(table[["pca0", "pca1"]], compute_scores(flatten_rows(array), 2), atol=1e-12)


@datasets
def test_dataset_from_stream_preserves_axes(tmp_path, name):
    array = create_field().assign_coords(season=("time", ["wet", "dry"] * 15))
    pca = PCA().fit(create_yearly_stream(array))
    for _ in range(2):
        lazy = pca.reconstruct(create_yearly_stream(array), out=tmp_path / name, overwrite=True)
        xr.testing.assert_allclose(read_dataset(tmp_path / name).sst, array)
        xr.testing.assert_allclose(lazy, array)


def test_npy_from_stream_has_samples_first(tmp_path):
    array = create_field()
    PCA().fit(create_yearly_stream(array)).reconstruct(
        create_yearly_stream(array), out=tmp_path / "r.npy"
    )
    assert_allclose(np.load(tmp_path / "r.npy"), array.transpose("time", ...))


def test_missing_coordinate_error_has_block_index(tmp_path):
    blocks = source(iter([create_field(), create_field().drop_vars("time")]), samples="time")
    with pytest.raises(ValueError, match="Block 1 lacks the first block's coordinate 'time'"):
        PCA(2).fit(source(create_field(), samples="time")).transform(blocks, out=tmp_path / "s.csv")


def test_reconstructed_anomalies_keep_only_their_units():
    array = (290 + create_field()).assign_attrs(
        standard_name="air_temperature", long_name="T", units="K"
    )
    pca = PCA(2, prepare=[steps.RegressOut(groups="time.month")])
    scores = pca.fit_transform(source(array, samples="time"))
    assert pca.reconstruct(array).attrs == pca.inverse_transform(scores).attrs == {"units": "K"}


@pytest.mark.parametrize("dim", ["component", "statistic"])
def test_input_dimension_that_conflicts_with_result_is_renamed(tmp_path, dim):
    X = generate_data(40, 5)
    array = xr.DataArray(X, {dim: 10 * np.arange(40), "station": list("abcde")})
    pca = PCA(2).fit(source(array, samples=dim))
    method = pca.transform if dim == "component" else pca.outliers
    for result in (method(array), method(array, out=tmp_path / "result.nc")):
        assert result.dims == (f"{dim}_input", dim)
        assert_array_equal(result[f"{dim}_input"], array[dim])
    assert_allclose(pca.transform(array), compute_scores(X, 2), atol=1e-12)
