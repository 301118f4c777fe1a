"""GeoTIFF output, with one band per component and NaN as nodata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Never

import numpy as np
import rasterio.shutil
import xarray as xr
from rasterio.enums import Resampling
from rasterio.transform import Affine
from rasterio.windows import Window
from rioxarray.raster_array import RasterArray

from chunkpca._data.block import Block
from chunkpca._data.coordinates import Coordinate, get_geotransform, get_projection
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.schema import UNKNOWN, Axes
from chunkpca._formats.base import create_lazy_array
from chunkpca._formats.npy import write_raw_block
from chunkpca._formats.raster.bands import open_raster_file
from chunkpca._math.arrays import Array, Region
from chunkpca._storage.location import Location
from chunkpca._storage.staging import read_signature

_SIGNATURE_TAGS = {"TIFFTAG_SOFTWARE": "chunkpca"}
_X_DIMS = {"x", "lon", "longitude"}
_DERIVED_SUFFIXES = (".aux.xml", ".ovr")  # sidecar files that GDAL computes from the pixels
_PIXEL_TOLERANCE = 1e-3  # as a fraction of the pixel size
_CACHE_BYTES = 2**26
_TILE_SIZE = 256
_COMPRESSION_OPTIONS = {
    "tiled": True,
    "blockxsize": _TILE_SIZE,
    "blockysize": _TILE_SIZE,
    "interleave": "band",
    "compress": "zstd",  # as small as deflate, in a third of the time
    "zstd_level": 1,
    "predictor": 3,  # floating point
    "copy_src_overviews": True,
    "bigtiff": "if_safer",
    "num_threads": "all_cpus",
}


class GeoTiffWriter(Writer[Never]):
    """GDAL creates an uncompressed file, and workers write raw bytes into it.

    Writing through GDAL takes three times as long, and only logs a failure to flush its cache.
    Compression copies the finished file, because it needs complete tiles.
    """

    supported_options = ("compress",)
    writes_to_staging = True

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        self._file_schema = _order_as_bands(schema)
        _create_file(path, self._file_schema)
        self._data_offset = _find_data_offset(path, self._file_schema)

    @property
    def write_block(self) -> Callable[[Block], Sequence[Never]]:
        return partial(write_raw_block, self.path, self._data_offset, self._file_schema)

    def commit(self, schema: OutputSchema) -> None:
        if self.options.compress:
            _compress_file(self.path)
        # GDAL would apply the statistics and the overviews of a previous file to the new pixels.
        target = Path(str(self.options.location))
        for path, suffix in product({target, target.resolve()}, _DERIVED_SUFFIXES):
            path.with_name(path.name + suffix).unlink(missing_ok=True)

    @staticmethod
    def validate(schema: OutputSchema, options: WriteOptions) -> None:
        _compute_georeferencing(_order_as_bands(schema))

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        if read_signature(location, 2) not in (b"II", b"MM"):
            return False
        with open_raster_file(str(location)) as file:
            # A sidecar mask or world file was made by the user, and describes the previous pixels.
            has_user_files = not all(name.endswith(_DERIVED_SUFFIXES) for name in file.files[1:])
            return not has_user_files and _SIGNATURE_TAGS.items() <= file.tags().items()

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        location, file_schema = options.location, _order_as_bands(schema)
        array = create_lazy_array(
            partial(_read_region, location), location, file_schema.shape, schema.dtype
        )
        axes = [file_schema.axis_order.index(axis) for axis in schema.axis_order]
        return schema.label_array(array.transpose(axes))


WRITER = GeoTiffWriter


def _read_region(location: Location, region: Region) -> Array:
    with open_raster_file(str(location)) as file:
        return np.asarray(
            file.read(file.indexes[region[0]], window=Window.from_slices(*region[1:]))
        )


def _order_as_bands(schema: OutputSchema) -> OutputSchema:
    """Return `schema` with the axis order of the file: band, y, x."""
    samples, columns = schema.samples, schema.columns
    ndims = (len(samples.shape), len(columns.shape))
    if ndims not in ((2, 1), (1, 2)) or samples.size == UNKNOWN or columns.variables:
        raise ValueError(
            f"A GeoTIFF holds bands of an image, but this result has the axes "
            f"{schema.dims or schema.shape}. Write to .nc, .zarr or .npy."
        )
    samples, columns = (
        replace(axes, positions=(1, 2) if len(axes.shape) == 2 else (0,))
        for axes in (samples, columns)
    )
    return replace(schema, samples=samples, columns=columns)


def _get_band_and_image_axes(schema: OutputSchema) -> list[Axes]:
    return sorted([schema.samples, schema.columns], key=lambda axes: len(axes.shape))


def _compute_georeferencing(schema: OutputSchema) -> dict[str, Any]:
    """Return the arguments `crs`, and `gcps` or `transform`, of `rasterio.open`."""
    _, image = _get_band_and_image_axes(schema)
    if image.dims and image.dims[0].lower() in _X_DIMS:
        raise ValueError(f"A GeoTIFF needs y before x, not {image.dims}. Transpose the input.")
    attrs = get_projection(schema.coords)
    crs = attrs.get("crs_wkt") or None
    if "grid_mapping_name" in attrs and not crs:
        raise ValueError("The input's grid mapping has no `crs_wkt`. Write to .nc or .zarr.")
    if "gcps" in attrs:
        template = xr.DataArray(0, {"spatial_ref": ((), 0, attrs)})
        return {"crs": crs, "gcps": RasterArray(template).get_gcps()}

    # The coordinates take precedence, because cropping leaves the stored geotransform stale.
    geotransform = get_geotransform(schema.coords)
    is_rotated = geotransform and (geotransform[2] or geotransform[4])
    y, x = (image.coords.get(dim) for dim in image.dims or ("", ""))
    if x is not None and y is not None and not is_rotated:
        left, width = _fit_regular_grid(x, geotransform[0:2] if geotransform else None)
        top, height = _fit_regular_grid(y, geotransform[3::2] if geotransform else None)
        geotransform = [left, width, 0, top, 0, height]
    return {"crs": crs, "transform": Affine.from_gdal(*geotransform) if geotransform else None}


def _fit_regular_grid(coord: Coordinate, stored: Sequence[float] | None) -> Sequence[float]:
    """Return the edge and the step of the pixel centres `coord`: `stored` if that fits them.

    rioxarray's `transform(recalc=True)` rounds the stored values, and accepts uneven spacing.
    """
    centres, candidates = coord.values, [stored] if stored else []
    if centres.dtype.kind in "iuf":
        first, last = float(centres[0]), float(centres[-1])
        step = (last - first) / (centres.size - 1) if centres.size > 1 else stored and stored[1]
        if step:
            candidates.append((first - step / 2, step))
        rounding = 2 * np.spacing(np.abs(centres).max()) if centres.dtype.kind == "f" else 0
        for edge, step in candidates:
            error = np.abs(edge + step * (np.arange(centres.size) + 0.5) - centres).max()
            if error <= _PIXEL_TOLERANCE * abs(step) + float(rounding):
                return edge, step
    raise ValueError(
        f"A GeoTIFF needs evenly spaced pixels, but the coordinate {coord.dims[0]!r} is not. "
        "Write to .nc or .zarr."
    )


def _create_file(path: Path, schema: OutputSchema) -> None:
    count, height, width = schema.shape
    bands, _ = _get_band_and_image_axes(schema)
    profile = _compute_georeferencing(schema)
    profile.update(count=count, height=height, width=width, dtype=schema.dtype.name)
    profile.update(driver="GTiff", interleave="band", blockysize=1)
    sidecar = path.with_name(f"{path.name}.aux.xml")
    try:
        with open_raster_file(path, "w", **profile) as file:
            file.update_tags(**_SIGNATURE_TAGS)
            file.descriptions = bands.names or [None] * count
            file.units = [schema.attrs.get("units", "")] * count
            if "units" in bands.coords:
                file.units = np.broadcast_to(bands.coords["units"].values, count).tolist()
        # If nodata were set at creation, GDAL would write it to every pixel.
        with open_raster_file(path, "r+") as file:
            file.nodata = np.nan
        if sidecar.exists():
            raise ValueError("A GeoTIFF cannot hold the input's CRS. Write to .nc or .zarr.")
    finally:
        sidecar.unlink(missing_ok=True)


def _get_block_tag(file: rasterio.DatasetReader, tag: str, band: int, x: int, y: int) -> int:
    """Return the "OFFSET" or the "SIZE" in bytes of a tile or strip, or 0 if it is absent."""
    return int(file.get_tag_item(f"BLOCK_{tag}_{x}_{y}", "TIFF", band) or 0)


def _find_data_offset(path: Path, schema: OutputSchema) -> int:
    """Return the offset of the pixels, after checking that they are allocated contiguously."""
    count, height, width = schema.shape
    row_bytes = width * schema.dtype.itemsize
    strips = list(product(range(count), (0, height - 1)))
    with open_raster_file(path) as file:
        actual = [_get_block_tag(file, "OFFSET", band + 1, 0, row) for band, row in strips]
        has_nodata = file.nodata is not None and math.isnan(file.nodata)
    expected = [actual[0] + (band * height + row) * row_bytes for band, row in strips]
    if not has_nodata or actual != expected or path.stat().st_size < actual[-1] + row_bytes:
        raise OSError(f"{path} cannot be written. Check that the disk has room for it.")
    return actual[0]


def _compress_file(path: Path) -> None:
    """Replace `path` by a tiled and compressed copy with overviews."""
    tiled_path = path.with_suffix(".tiled.partial")
    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            with open_raster_file(path, "r+") as file:
                level_count = max(math.ceil(math.log2(max(file.shape) / _TILE_SIZE)), 1)
                factors = [2 << level for level in range(level_count)]
                file.build_overviews(factors, Resampling.average)
            rasterio.shutil.copy(path, tiled_path, "GTiff", **_COMPRESSION_OPTIONS)
        _check_tiles(tiled_path, level_count)
        tiled_path.replace(path)
    except Exception as error:  # rasterio does not export the base class of GDAL's errors.
        raise OSError(f"{path} cannot be written: {error}") from error
    finally:
        tiled_path.unlink(missing_ok=True)


def _check_tiles(path: Path, level_count: int) -> None:
    """Raise if a tile is missing. GDAL's compression threads only log a failed write."""
    file_size = path.stat().st_size
    for level in range(-1, level_count):  # Level -1 is the full resolution.
        with open_raster_file(path, overview_level=level) as file:
            rows, columns = (range(math.ceil(length / _TILE_SIZE)) for length in file.shape)
            for tile in product(file.indexes, columns, rows):
                size = _get_block_tag(file, "SIZE", *tile)
                if not size or _get_block_tag(file, "OFFSET", *tile) + size > file_size:
                    raise OSError("A tile is missing. Check that the disk has room.")
