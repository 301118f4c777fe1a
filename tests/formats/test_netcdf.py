"""The storage layouts and the coordinates of NetCDF files."""

import os
import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data
from reading import read_values

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

xr = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

CLASSIC_FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
X = generate_data(40, 3)


def write_netcdf(
    path, values=X, format="NETCDF4", length=None, units=None, time_count=40, **options
):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.history = "test history " * 50
        file.createDimension("time", length)
        file.createDimension("x", 3)
        if units:
            file.createVariable("time", "i2", ("time",)).units = units
            file["time"][:] = np.arange(time_count)
        file.createVariable("v", values.dtype, ("time", "x"), **options)[:] = values
    return path


@pytest.mark.parametrize("format", CLASSIC_FORMATS)
@pytest.mark.parametrize("length", [None, 40])
@pytest.mark.parametrize("units", [None, "days since 2000-01-01"])
def test_classic_file_is_read_and_truncation_raises(tmp_path, format, length, units):
    values = (10 * X).astype("i2")  # Rows of six bytes are padded if there are other records.
    path = write_netcdf(tmp_path / "x.nc", values, format, length, units)
    assert_array_equal(read_values(path), values)
    last_value_offset = path.read_bytes().rindex(values[-1].astype(">i2").tobytes()) + 5
    for size in (last_value_offset, 300):
        os.truncate(path, size)
        with pytest.raises(OSError, match=r"x\.nc .*(truncated|damaged)"):
            PCA(2).fit(path)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 40},
        {},
        {"compression": "zlib", "chunksizes": (400, 3)},
        {"compression": "zstd"},
        {"fletcher32": True},
        {"units": "days since 2000-01-01", "time_count": 45},
    ],
    ids=["contiguous", "unlimited", "zlib", "zstd", "checksum", "shorter than its dimension"],
)
def test_storage_layouts_match_netcdf4(tmp_path, options):
    if options.get("compression") == "zstd" and not netCDF4.__has_zstandard_support__:
        pytest.skip("netCDF4 was built without Zstandard")
    path = write_netcdf(tmp_path / "x.nc", **options)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].filled(np.nan)
    assert_array_equal(read_values(path), expected)


def test_uncompressed_chunks_support_column_ranges(tmp_path):
    field = xr.DataArray(
        generate_data(4, 6 * 1024).reshape(4, 6, 1024), dims=("time", "y", "x"), name="v"
    )
    field.to_netcdf(tmp_path / "x.nc", unlimited_dims="time")
    dataset = open_dataset(source(tmp_path / "x.nc", samples="time"))
    assert_array_equal(dataset.column_edges, np.arange(7) * 1024)
    (block,) = dataset.read_blocks([dataset.create_partition((slice(1, 4),), slice(1024, 3072))])
    assert_array_equal(block.values, field[1:, 1:3].to_numpy().reshape(3, -1))


def test_undecodable_times_stay_numeric(tmp_path):
    result = PCA(2).fit_transform(write_netcdf(tmp_path / "x.nc", units="months since 1960-01-01"))
    assert_allclose(result, compute_scores(X, 2), atol=1e-9)
    assert_array_equal(result.time, np.arange(40))
    assert result.time.units == "months since 1960-01-01"


def test_nonconforming_attributes_emit_no_warning(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", format="NETCDF3_CLASSIC", units="days since 1-1-1")
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("other", "i2", ("time", "x")).longer_name = np.nan
        file["other"].renameAttribute("longer_name", "_FillValue")
    with warnings.catch_warnings(action="error"):
        assert_fits(PCA(2).fit(source(path, variable="v")), X)
        assert np.isnan(read_values(source(path, variable="other"))).all()


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_string_coordinates_and_units_are_preserved(tmp_path, format):
    names = ["Oslo", "Tromsø", "Bergen"]
    field = xr.DataArray(X, {"station": names}, ("time", "station"), "t", {"units": "K"})
    field.to_netcdf(tmp_path / "x.nc", format=format)
    features = open_dataset(tmp_path / "x.nc").schema.features
    assert (features.name, features.units) == ("t", "K")
    assert features.coords["station"].values.tolist() == names


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_coordinates_are_inherited_from_ancestor_groups(tmp_path, suffix):
    def write_tree(name, lat):
        inner = xr.Dataset({"v": (("time", "lat"), X)})
        tree = xr.DataTree.from_dict({"/": xr.Dataset(coords={"lat": lat}), "/a/b": inner})
        (tree.to_netcdf if suffix == ".nc" else tree.to_zarr)(tmp_path / f"{name}{suffix}")
        return tmp_path / f"{name}{suffix}"

    pca = PCA(2).fit(write_tree("north", [-60, 0, 60]))
    assert_array_equal(pca.loadings().lat, [-60, 0, 60])
    actual = pca.transform(source(write_tree("south", [60, 0, -60]), variable="a/b/v"))
    assert_allclose(actual, (X[:, ::-1] - pca.mean_) @ pca.components_.T, atol=1e-5)


def test_scalar_time_becomes_the_sample_axis(tmp_path):
    times = xr.date_range("2000-01-01", periods=5)
    field = xr.DataArray(
        generate_data(5, 6).reshape(5, 2, 3), {"time": times}, ("time", "y", "x"), "v"
    )
    for step, snapshot in enumerate(field):
        snapshot.to_netcdf(tmp_path / f"{step}.nc")
    pca, expected = PCA(2), compute_scores(generate_data(5, 6), 2)
    result = pca.fit_transform(source(tmp_path / "*.nc", samples="time"))
    assert_allclose(result, expected, atol=1e-9)
    assert_array_equal(result.time, times)
    for single in (field[3], field[3].chunk(), field[3].drop_vars("time"), tmp_path / "3.nc"):
        assert_allclose(pca.transform(single), expected[3:4], atol=1e-9)


def test_provenance_lists_the_files_of_xarray_objects(tmp_path):
    paths = [write_netcdf(tmp_path / f"{index}.nc") for index in range(2)]
    combined = xr.open_mfdataset(paths, combine="nested", concat_dim="time")
    assert set(open_dataset(2 * combined.v).provenance.local_paths) == set(map(str, paths))
    single = xr.open_dataset(paths[1]).v.assign_attrs(history=str(paths[0]))
    assert open_dataset(single[5:]).provenance.local_paths == (str(paths[1]),)
    single.to_zarr(tmp_path / "x.zarr")
    for chunks in (None, {}):
        stored = xr.open_zarr(tmp_path / "x.zarr", chunks=chunks).v
        assert str(tmp_path / "x.zarr" / "v") in open_dataset(stored).provenance.local_paths


XARRAY_OPENERS = {
    "lazy": xr.open_dataset,
    "loaded": xr.load_dataarray,
    "dask": lambda path: 2 * xr.open_dataarray(path, chunks={}),
    "several files": lambda path: xr.open_mfdataset(
        [write_netcdf(path.with_stem("first")), path], combine="nested", concat_dim="time"
    ),
}


@pytest.mark.parametrize("opener", XARRAY_OPENERS)
def test_truncated_classic_file_is_rejected_through_xarray(tmp_path, opener):
    path = write_netcdf(tmp_path / "x.nc", format="NETCDF3_CLASSIC", length=40)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(OSError, match=r"x\.nc is truncated"):
        PCA(2).fit(XARRAY_OPENERS[opener](path))


def test_loaded_array_outlives_its_file(tmp_path):
    array = xr.load_dataarray(write_netcdf(tmp_path / "x.nc", format="NETCDF3_CLASSIC"))
    (tmp_path / "x.nc").unlink()
    assert_fits(PCA(2).fit(array), X)


@pytest.mark.parametrize("wrap", [lambda variable: variable, da.from_array])
def test_netcdf4_variable_protects_its_file_from_overwrite(tmp_path, wrap):
    path, pca = tmp_path / "scores.nc", PCA().fit(X)
    pca.transform(X, out=path)
    with netCDF4.Dataset(path) as file:
        assert open_dataset(wrap(file["scores"])).provenance.local_paths == (str(path),)
        with pytest.raises(ValueError, match="overlaps the input"):
            pca.transform(wrap(file["scores"]), out=path, overwrite=True)
