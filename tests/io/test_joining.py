"""Feature joins, and the compatibility checks of row concatenation."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_fits,
    compute_components,
    compute_scores,
    compute_variances,
    generate_data,
    generate_gaussian,
    write_zarr,
)
from scipy import sparse

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

X = generate_data(600, 7)
COLUMN_GROUPS = [X[:, :2], X[:, 2:3], X[:, 3:]]


def create_table(values, prefix, **extra_columns):
    return pd.DataFrame(values).add_prefix(prefix).assign(**extra_columns)


def create_input(values, kind, directory, index):
    path, rows = directory / f"{index}.{kind}", (70, 250, 33)[index]
    if kind == "zarr":
        write_zarr(path, values, chunks=(rows, 1))
    elif kind == "parquet":
        create_table(values, f"t{index}_").to_parquet(path, row_group_size=rows)
    elif kind == "csv":
        create_table(values, f"t{index}_").to_csv(path, index=False)
    else:
        return {
            "array": values,
            "sparse": sparse.csc_array(values),
            "dask": da.from_array(values, (rows, 1)),
            "stream": lambda: iter(np.array_split(values, index + 4)),
        }[kind]
    return path


@pytest.mark.parametrize(
    "kinds",
    [
        *([kind] * 3 for kind in ["array", "zarr", "parquet", "csv", "dask", "sparse"]),
        ["dask", "zarr", "array"],
        ["parquet", "sparse", "zarr"],
        ["csv", "parquet", "array"],
        ["array", "stream", "stream"],
    ],
    ids="-".join,
)
def test_join_concatenates_features_of_any_formats(kinds, tmp_path):
    inputs = [
        create_input(COLUMN_GROUPS[index], kind, tmp_path, index)
        for index, kind in enumerate(kinds)
    ]
    joined = source(inputs, join="features")
    pca = PCA(3).fit(joined)
    assert_fits(pca, X)
    result = pca.transform(joined)
    result = np.vstack(list(result)) if "stream" in kinds else np.asarray(result)
    assert_allclose(result, compute_scores(X, 3), atol=1e-9)


def test_joined_stores_support_column_ranges(tmp_path):
    wide = generate_gaussian(30, 900)
    for index, subset in enumerate(np.split(wide, [200, 650], axis=1)):
        write_zarr(tmp_path / f"chr{index}.zarr", subset.T, chunks=(64, 10 + index))
    joined = source(str(tmp_path / "chr*.zarr"), samples=1, join="features", exclude=[3, 300])
    wide = np.delete(wide, [3, 300], axis=1)
    assert_fits(PCA(4, solver="gram").fit(joined), wide)
    dataset = open_dataset(joined)
    span = slice(*dataset.column_edges[[2, 7]])
    [block] = dataset.read_blocks([dataset.create_partition((slice(5, 25),), span)])
    assert_array_equal(block.values, wide[5:25, span])


def test_concatenated_stores_support_column_ranges(tmp_path):
    for index, subset in enumerate(np.split(X, [100, 350])):
        write_zarr(tmp_path / f"{index}.zarr", subset, chunks=(40, (2, 4, 1)[index]))
    dataset = open_dataset(str(tmp_path / "*.zarr"))
    assert dataset.column_edges.tolist() == [0, 4, 7]
    [block] = dataset.read_blocks([dataset.create_partition((slice(80, 400),), slice(4, 7))])
    assert_array_equal(block.values, X[80:400, 4:])


def write_bands(directory, scene, bands, left=5e5):
    georeferencing = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, left, 0, -30, 4e6)}
    for index, band in enumerate(bands):
        tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16} if index % 2 else {}
        path = directory / f"{scene}_B{index + 1}.TIF"
        with rasterio.open(
            path, "w", "GTiff", 30, 20, 1, dtype="float64", **georeferencing, **tiles
        ) as file:
            file.write(band, 1)
    return str(directory / f"{scene}_B*.TIF")


def test_single_band_files_are_joined(tmp_path):
    bands = X.T.reshape(7, 20, 30)
    files, other = write_bands(tmp_path, "june", bands), write_bands(tmp_path, "may", bands, 6e5)
    with pytest.raises(ValueError, match=r'one band each.*join="features"'):
        PCA().fit(files)
    pca = PCA(3).fit(source(files, join="features"))
    assert pca.feature_names_in_.tolist() == [f"B{index}" for index in range(1, 8)]
    images = pca.transform(source(other, join="features"))
    assert images.dims == ("component", "y", "x")
    assert_allclose(images.values.reshape(3, -1).T, compute_scores(X, 3), atol=1e-9)
    with pytest.raises(ValueError, match="coordinate 'x'"):
        PCA().fit(source([tmp_path / "june_B1.TIF", tmp_path / "may_B2.TIF"], join="features"))


@pytest.fixture
def winds():
    time = xr.date_range("2001-01-01", periods=24, freq="MS")
    u = (("time", "lat", "lon"), generate_gaussian(24, 3, 4), {"units": "m/s"})
    v = (("time", "edge", "lon"), generate_gaussian(24, 2, 4, seed=1), {"units": "m/s"})
    edge = ("edge", [-15.0, 15], {"units": "degrees_north"})
    coords = {"time": time, "lat": [-30.0, 0, 30], "edge": edge, "lon": np.arange(4.0)}
    return xr.Dataset({"u": u, "v": v}, coords)


def flatten_fields(*fields):
    return np.hstack([field.values.reshape(len(field), -1) for field in fields])


@pytest.mark.parametrize("storage", ["memory", "dask", "files", "list"])
def test_variables_on_different_grids_are_joined(winds, storage, tmp_path):
    data, options = winds, {"variable": ["u", "v"]}
    if storage == "dask":
        data = winds.assign(u=winds.u.chunk(time=5), v=winds.v.chunk(time=7))
    elif storage == "files":
        for year, subset in winds.groupby("time.year"):
            subset.to_netcdf(tmp_path / f"{year}.nc")
        data = str(tmp_path / "*.nc")
    elif storage == "list":
        data, options = [winds.u, winds.v], {"join": "features"}
    PCA(3).fit(source(data, samples="time", **options)).save(tmp_path / "model.npz")
    pca, combined = PCA.load(tmp_path / "model.npz"), flatten_fields(winds.u, winds.v)
    loadings = pca.loadings()
    assert loadings.v.dims == ("component", "edge", "lon")
    assert_allclose(
        flatten_fields(loadings.u, loadings.v), compute_components(combined, 3), atol=1e-9
    )
    result = pca.transform(data)
    assert_array_equal(result.time, winds.time)
    assert_allclose(result, compute_scores(combined, 3), atol=1e-9)


def test_weights_and_error_labels_are_per_variable(winds):
    combined = source(winds, variable=["u", "v"], samples="time")
    u, v = (
        winds[name] * np.cos(np.radians(winds[dim])) ** 0.5
        for name, dim in [("u", "lat"), ("v", "edge")]
    )
    assert_allclose(
        PCA(2, feature_weight="coslat").fit(combined).explained_variance_,
        compute_variances(flatten_fields(u, v))[:2],
    )
    pca = PCA(2, feature_weight={"v": 3, "u": "coslat"}).fit(combined)
    assert_allclose(pca.explained_variance_, compute_variances(flatten_fields(u, 3 * winds.v))[:2])
    winds.v[3, 1, 2] = np.nan
    with pytest.raises(ValueError, match="v at edge=15, lon=2"):
        PCA().fit(combined)


@pytest.mark.parametrize("chunks", [None, [(7, 30), (20, 11)]])
def test_variable_without_feature_axis_is_one_feature(chunks):
    image = xr.Dataset(
        {f"b{index}": (("y", "x"), X[:, index].reshape(20, 30)) for index in range(2)}
    )
    if chunks:
        image = image.assign(
            {
                name: image[name].chunk(y=shape[0], x=shape[1])
                for name, shape in zip(image, chunks, strict=True)
            }
        )
    result = PCA().fit_transform(source(image, variable=["b0", "b1"], samples=("y", "x")))
    assert_allclose(result.values.reshape(-1, 2), compute_scores(X[:, :2]), atol=1e-9)


def test_join_rejects_different_rows(winds, tmp_path):
    def fit(*inputs, **options):
        return PCA().fit(source(inputs, join="features", **options))

    with pytest.raises(ValueError, match=r"rows of shape \(599,\)"):
        fit(X, X[1:])
    with pytest.raises(ValueError, match="Input 1 has fewer rows"):
        fit(X, iter([X[1:]]))
    with pytest.raises(ValueError, match="'time' in another order"):
        fit(winds.u, winds.v[::-1], samples="time")
    a, b = (
        create_table(X[:, :3], "a", id=np.arange(600)),
        create_table(X[:, 3:], "b", id=np.arange(600)),
    )
    assert_fits(fit(a, b, keep="id"), X)
    assert_fits(fit(source(a, exclude="id"), source(b, exclude="id")), X)
    with pytest.raises(ValueError, match="another index"):
        fit(a, b[::-1])
    with pytest.raises(ValueError, match="other values of 'id'"):
        fit(a, b[::-1].reset_index(drop=True), keep="id")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda u: u[12:].rename("w"), "the variable 'w'"),
        (lambda u: u[12:].assign_attrs(units="knots"), "the units 'knots'"),
        (lambda u: u[11:23], "both have time 2001-12-01"),
    ],
)
def test_incompatible_fields_require_join_rows(winds, change, message):
    fields = [winds.u[:12], change(winds.u)]
    with pytest.raises(ValueError, match=f'{message}.*join="rows"'):
        PCA().fit(source(fields, samples="time"))
    assert PCA().fit(source(fields, samples="time", join="rows")).n_samples_ == 24


def test_tuple_of_values_and_mask_is_rejected():
    for data in [(X, X > 0), iter([(X, X > 0)]), iter([(X, X[:, 0])])]:
        with pytest.raises(ValueError, match="only the values"):
            PCA().fit(data)
    assert_fits(PCA().fit([subset] for subset in np.split(X, 3)), X)


def test_scalar_time_becomes_sample_axis(winds, tmp_path):
    for index in range(5):
        winds.u[index].to_netcdf(tmp_path / f"{index}.nc")
    result = PCA(2).fit_transform(str(tmp_path / "*.nc"))
    assert_array_equal(result.time, winds.time[:5])
    assert_allclose(result, compute_scores(flatten_fields(winds.u[:5]), 2), atol=1e-9)
    with pytest.raises(ValueError, match="samples='time'"):
        PCA().fit(iter(list(winds.u)))
    assert_fits(PCA(2).fit(source(iter(list(winds.u)), samples="time")), flatten_fields(winds.u))


def test_unnamed_fields_keep_separate_grids(winds):
    field = winds.u.rename(None)
    loadings = PCA(2).fit(source([field, field**2], samples="time", join="features")).loadings()
    assert_allclose(
        flatten_fields(loadings["0"], loadings["1"]),
        compute_components(flatten_fields(field, field**2), 2),
        atol=1e-9,
    )
    halves = source([winds.u[:, :1], winds.u[:, 1:]], samples="time", join="features")
    assert_array_equal(PCA(2).fit(halves).loadings().lat, winds.lat)


def test_vector_is_joined_and_dicts_are_concatenated():
    assert_fits(PCA().fit(source([X[:, :6], X[:, 6]], join="features")), X)
    assert_fits(
        PCA().fit([dict(zip("abcdefg", subset.T, strict=True)) for subset in np.split(X, 3)]), X
    )


@pytest.mark.parametrize("is_left_stream", [True, False])
@pytest.mark.parametrize("kind", ["index", "column", "coordinate"])
def test_row_labels_of_streams_are_compared(kind, is_left_stream):
    labels = pd.Index([f"id{index}" for index in range(len(X))], name="id")

    def create_labelled(values, prefix, index):
        if kind == "coordinate":
            return xr.DataArray(values, {"id": index}, ("id", "column"), prefix)
        table = create_table(values, prefix).set_index(index)
        return table if kind == "index" else table.reset_index()

    def create_stream(data, size):
        return lambda: (data[start : start + size] for start in range(0, len(X), size))

    left = create_labelled(X[:, :3], "a", labels)
    left = create_stream(left, 250) if is_left_stream else left
    right = create_stream(create_labelled(X[:, 3:], "b", labels), 70)
    assert_fits(PCA(2).fit(source([left, right], join="features")), X)
    right = create_stream(create_labelled(X[::-1, 3:], "b", labels[::-1]), 70)
    with pytest.raises(ValueError, match="Input 1 has another index than Input 0"):
        PCA(2).fit(source([left, right], join="features"))


@pytest.mark.parametrize("is_file", [True, False])
def test_table_and_array_with_disjoint_dates_are_rejected(tmp_path, is_file):
    dates = pd.date_range("2001", periods=len(X), name="date")
    table = create_table(X[:, :3], "a").set_index(dates)
    if is_file:
        table.to_csv(tmp_path / "table.csv")
        table = tmp_path / "table.csv"
    array = xr.DataArray(X[:, 3:], {"time": dates.to_numpy()}, ("time", "column"))
    assert_fits(PCA(2).fit(source([table, array], join="features")), X)
    array = array.assign_coords(time=pd.date_range("1950", periods=len(X)))
    with pytest.raises(ValueError, match="another index"):
        PCA(2).fit(source([table, array], join="features"))


def test_streams_of_different_grids_are_rejected():
    image = xr.DataArray(X.reshape(20, 30, 7), {"y": np.arange(20.0)}, ("y", "x", "band"))

    def join_streams(*images):
        return source([source(iter([item]), features="band") for item in images], join="features")

    assert_fits(PCA(2).fit(join_streams(image[..., :3], image[..., 3:])), X)
    with pytest.raises(ValueError, match="'y' in another order"):
        PCA(2).fit(join_streams(image[..., :3], image[::-1, :, 3:]))


@pytest.mark.parametrize("is_labelled", [False, True])
def test_join_allocates_no_memory_per_row(is_labelled):
    bands = np.broadcast_to(np.float32(0), (2, 4000, 5000))
    if is_labelled:
        coords = {"y": np.arange(4000.0), "x": np.arange(5000.0)}
        bands = xr.DataArray(bands, coords, ("band", "y", "x"))
    tracemalloc.start()
    try:
        dataset = open_dataset(source([bands, bands], features=0, join="features"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < dataset.schema.n_rows
