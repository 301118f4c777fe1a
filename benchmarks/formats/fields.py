"""NetCDF, xarray's zarr and GeoTIFF."""

from functools import partial

import rasterio
import xarray as xr

from chunkpca import source
from formats.case import Case

_PACKED = {"dtype": "int16", "_FillValue": -32768}
_WIDTH = 1000


def write_field(name, directory, X, packed=False, **encoding):
    """Each row is a map, eight cells high if the features allow."""
    lats = 1 if X.shape[1] % 8 else 8
    field = xr.Dataset({"sst": (("time", "lat", "lon"), X.reshape(len(X), lats, -1))})
    if packed:
        low, high = X.min(), X.max()
        encoding |= _PACKED | {"scale_factor": (high - low) / 65000, "add_offset": (high + low) / 2}
    chunks = (min(len(X), 4000), *field.sst.shape[1:])
    if name.endswith(".zarr"):
        encoding["chunks"] = chunks
        field.to_zarr(directory / name, encoding={"sst": encoding}, zarr_format=2)
    else:
        encoding |= {"chunksizes": chunks} if encoding.get("zlib") else {}
        field.to_netcdf(directory / name, encoding={"sst": encoding})
    return directory / name


def read_field(path):
    return xr.load_dataarray(path, engine="zarr" if path.suffix == ".zarr" else "netcdf4")


def write_scene(directory, X, **options):
    """Each row is a pixel."""
    bands, path = X.T.reshape(X.shape[1], -1, _WIDTH), directory / "scene.tif"
    georeference = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_100_000),
    }
    size = {"count": len(bands), "height": bands.shape[1], "width": _WIDTH, "dtype": X.dtype}
    with rasterio.open(
        path, "w", "GTiff", bigtiff="if_safer", **size, **georeference, **options
    ) as file:
        file.write(bands)
    return path


def read_scene(path):
    with rasterio.open(path) as file:
        return file.read()


def _create_field_case(name, **options):
    return Case(partial(write_field, name, **options), read_field, partial(source, samples="time"))


def _create_scene_case(**options):
    return Case(partial(write_scene, **options), read_scene, source)


CASES = {
    "NetCDF": _create_field_case("sst.nc"),
    "NetCDF, packed and compressed": _create_field_case(
        "sst.nc", packed=True, zlib=True, complevel=1
    ),
    "xarray's zarr, packed": _create_field_case("sst.zarr", packed=True),
    "GeoTIFF, strips": _create_scene_case(),
    "GeoTIFF, compressed tiles": _create_scene_case(
        tiled=True, interleave="band", compress="deflate"
    ),
}
