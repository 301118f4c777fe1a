"""CF decoding in every container format, compared with netCDF4."""

import shutil
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from reading import read_values

from chunkpca import PCA, source

xr = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated", "ignore:variable 'v' has multiple")

f4, i2 = np.float32, np.int16
CASES = {
    "no attributes": ("f4", {}),
    "integers": ("i4", {}),
    "bytes": ("u1", {}),
    "fill": ("f4", {"_FillValue": f4(7)}),
    "missing values": ("f8", {"missing_value": [3.0, 4.0]}),
    "fill and missing value": ("i2", {"_FillValue": i2(7), "missing_value": i2(-3)}),
    "range": ("f4", {"valid_range": f4([-5, 12])}),
    "minimum": ("i2", {"valid_min": i2(-5)}),
    "maximum": ("f8", {"valid_max": 12.0, "_FillValue": np.nan}),
    "packed": ("i2", {"scale_factor": f4(0.1), "add_offset": f4(280), "valid_range": i2([-5, 12])}),
    "negative scale": ("i2", {"scale_factor": -0.3, "valid_min": i2(-5), "_FillValue": i2(7)}),
    "unpacked range": ("i2", {"scale_factor": 0.1, "valid_range": [-0.5, 1.2]}),
    "unsigned": (
        "i1",
        {"_Unsigned": "true", "_FillValue": np.int8(-1), "valid_range": np.int8([2, -6])},
    ),
}


def write_netcdf(path, dtype, attrs, format="NETCDF4", **options):
    """Write a variable `v`, and leave its last row unwritten."""
    attrs = dict(attrs)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("time", 9)
        file.createDimension("x", 5)
        fill = attrs.pop("_FillValue", None)
        variable = file.createVariable("v", dtype, ("time", "x"), fill_value=fill, **options)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:8] = np.arange(-20, 20).reshape(8, 5).astype(dtype)
    return path


def read_with_netcdf4(path):
    with netCDF4.Dataset(path) as file, warnings.catch_warnings(action="ignore"):
        return file["v"][:].astype(float).filled(np.nan)


OPENERS = {
    "netcdf": lambda path: path,
    "hdf5": lambda path: shutil.copy(path, path.with_suffix(".h5")),
    "lazy xarray": xr.open_dataset,
    "dask": lambda path: xr.open_dataarray(path, chunks={"time": 4}),
    "sliced dask": lambda path: xr.open_mfdataset([path]).chunk(time=3).isel(time=slice(99)),
    "undecoded xarray": lambda path: xr.open_dataset(path, mask_and_scale=False),
}


@pytest.mark.parametrize("case", CASES)
def test_decoding_matches_netcdf4(tmp_path, case):
    path = write_netcdf(tmp_path / "x.nc", *CASES[case])
    expected = read_with_netcdf4(path)
    for name, open_input in OPENERS.items():
        assert_allclose(read_values(open_input(path)), expected, rtol=1e-7, err_msg=name)
    has_range = any(key.startswith("valid") for key in CASES[case][1]) and case != "unpacked range"
    for is_decoded in (True, False):
        with pytest.raises(ValueError, match="valid_range") if has_range else nullcontext():
            actual = read_values(xr.load_dataset(path, mask_and_scale=is_decoded))
            assert_allclose(actual, expected, rtol=1e-7)
    classic = write_netcdf(tmp_path / "classic.nc", *CASES[case], format="NETCDF3_64BIT_DATA")
    assert_allclose(read_values(classic), expected, rtol=1e-7)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "case", ["fill", "fill and missing value", "range", "negative scale", "unsigned"]
)
def test_zarr_decoding_matches_netcdf4(tmp_path, case, version):
    path = write_netcdf(tmp_path / "x.nc", *CASES[case])
    stored = xr.load_dataset(path, decode_cf=False).isel(time=slice(8))
    stored.to_zarr(tmp_path / "x.zarr", zarr_format=version)
    assert_allclose(read_values(tmp_path / "x.zarr"), read_with_netcdf4(path)[:8], rtol=1e-7)


def test_plain_hdf5_has_no_default_fill(tmp_path):
    saturated = np.full((3, 2), 65535, "u2")
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file["counts"] = saturated
    assert_array_equal(read_values(tmp_path / "x.h5"), saturated)


def test_ome_zarr_fill_value_is_not_masked(tmp_path):
    image = np.arange(24, dtype="u1").reshape(2, 3, 4) % 5
    attributes = {"multiscales": [{"version": "0.3", "datasets": [{"path": "0"}]}]}
    group = zarr.open_group(tmp_path / "x.zarr", zarr_format=2, attributes=attributes)
    group.create_array("0", data=image, attributes={"_ARRAY_DIMENSIONS": ["c", "y", "x"]})
    for path in (tmp_path / "x.zarr", tmp_path / "x.zarr" / "0"):
        assert_array_equal(read_values(source(path, samples="c")), image.reshape(2, -1))


def test_attributes_are_not_trusted_after_arithmetic(tmp_path):
    field = xr.load_dataarray(write_netcdf(tmp_path / "a.nc", *CASES["range"]))[:8]
    assert_array_equal(read_values(field + 10), field + 10)

    raw = xr.load_dataarray(write_netcdf(tmp_path / "b.nc", *CASES["packed"]), mask_and_scale=False)
    scaled = raw * raw.scale_factor
    with pytest.raises(ValueError, match=r"scaled already.*drop_attrs\(deep=False\)"):
        PCA(2).fit(scaled)
    assert_array_equal(read_values(scaled.drop_attrs(deep=False)), scaled)


@pytest.mark.parametrize("chunks", [None, {"time": 4}])
def test_stale_valid_range_is_an_error(tmp_path, chunks):
    path = write_netcdf(tmp_path / "x.nc", "f4", {"valid_range": f4([-50, 50])})
    field = xr.open_dataarray(path, chunks=chunks)[:8]
    expected = field.to_numpy() - 40
    assert_array_equal(read_values(field.copy(data=field.data + 1)), expected + 41)
    copied = field.copy(data=field.data - 40)
    field -= 40
    for modified in (field, copied):
        with pytest.raises(ValueError, match=r"holds -60.*valid_range.*drop_encoding"):
            read_values(modified)
        assert_array_equal(read_values(modified.drop_encoding()), expected)


def test_unpacked_copy_is_not_scaled_again(tmp_path):
    raw = xr.load_dataarray(write_netcdf(tmp_path / "x.nc", *CASES["packed"]), mask_and_scale=False)
    with pytest.raises(ValueError, match="scaled already"):
        PCA(2).fit(raw.copy(data=raw.data * raw.scale_factor))
