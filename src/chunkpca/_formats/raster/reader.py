"""Any raster that GDAL reads, with the dimensions band, y and x. Bands are the default features."""

import glob
import gzip
import io
import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
import xarray as xr
from rioxarray.raster_array import RasterArray

from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance
from chunkpca._formats import cf, netcdf3
from chunkpca._formats.raster.bands import BandReader, find_page_stack, open_raster_file
from chunkpca._storage.location import LocalPath, require_local_path

OPTIONS = ("variable", "samples", "features")

# These drivers decode from the first row each time that they open a file, and a VRT does not
# expose the tiles of its sources.
_MIN_CHUNK_ROWS = dict.fromkeys(["AAIGrid", "GIF", "JPEG", "PNG", "WEBP"], 4096) | {"VRT": 512}
_ENVI_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bil", ".bip", ".bsq")


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a raster, or a stack of TIFF pages."""
    path = _find_data_file(require_local_path(options.data, "a raster"))
    file_paths: set[str] = set()
    with open_raster_file(path) as file:
        _check_files(file, file_paths)
        stack = find_page_stack(path, options.variable) if file.driver == "GTiff" else None
        if stack is None:
            _check_single_image(file, path, options.variable)
    with open_raster_file(path, "r", int(stack.page_offsets[0]) if stack else None) as file:
        reader = BandReader(file, path, options)
        array = _create_image_array(file, reader)
        descriptions = [file.descriptions[band - 1] or "" for band in reader.bands]
        units = [file.units[band - 1] or "" for band in reader.bands]
    if stack:
        array = stack.create_array(array, reader)

    files = map(LocalPath.from_path, sorted(file_paths))
    provenance = Provenance.from_files(*files, token=options.variable or "")
    options = _set_default_features(options, array.dims or ())
    dataset = create_array_dataset(array, options, provenance, path)
    features = cf.label_bands(dataset.schema.features, descriptions, units)
    excluded = {f"band {band}": "alpha, used as the mask" for band in reader.alpha_bands}
    schema = replace(dataset.schema, features=features, excluded_columns=excluded)
    # A read also holds GDAL's cached copy of the block, and a floating-point copy for NaN.
    block_bytes = dataset.block_bytes * max(4 // array.dtype.itemsize, 2)
    return replace(dataset, schema=schema, block_bytes=block_bytes)


def _find_data_file(path: str) -> str:
    """Return the file of pixels if `path` is an ENVI header, which GDAL does not open."""
    header = Path(path)
    if header.suffix.lower() == ".hdr":
        for sibling in sorted(header.parent.glob(f"{glob.escape(header.stem)}*")):
            if (
                sibling.name.removeprefix(header.stem).lower() in _ENVI_SUFFIXES
                and sibling.is_file()
            ):
                return str(sibling)
    return path


def _check_single_image(file: rasterio.DatasetReader, path: str, variable: str | None) -> None:
    if file.driver != "GTiff" and len(file.subdatasets) > 1:
        raise ValueError(
            f"{path} holds several images. Make a VRT of one, and read that: "
            f"gdal_translate -of VRT '{file.subdatasets[0]}' image.vrt"
        )
    if variable is not None:
        raise ValueError(f"`variable` does not apply to {path}. Choose its bands with `columns`.")


def _create_image_array(file: rasterio.DatasetReader, reader: BandReader) -> ChunkedArray:
    shape = (len(reader.bands), *file.shape)
    height, width = file.block_shapes[0]
    height *= math.ceil(_MIN_CHUNK_ROWS.get(file.driver, 1) / height)
    is_interleaved = file.interleaving not in (None, rasterio.enums.Interleaving.band)
    chunks = (shape[0] if is_interleaved else 1, min(height, file.height), width)
    coords = {"band": Coordinate(("band",), np.array(reader.bands))}
    coords |= _read_wavelengths(file, reader.bands) | _read_georeferencing(file)
    return ChunkedArray(reader.read, shape, reader.dtype, chunks, ("band", "y", "x"), coords)


def _read_wavelengths(
    file: rasterio.DatasetReader, bands: tuple[int, ...]
) -> dict[str, Coordinate]:
    """Return the coordinate `wavelength` if every band has a numeric tag of that name."""
    tags = [file.tags(band) for band in bands]
    try:
        wavelengths = np.array([float(band_tags["wavelength"]) for band_tags in tags])
    except (KeyError, ValueError):
        return {}
    attrs = {"units": units} if (units := tags[0].get("wavelength_units")) else {}
    return {"wavelength": Coordinate(("band",), wavelengths, attrs)}


def _read_georeferencing(file: rasterio.DatasetReader) -> dict[str, Coordinate]:
    """Return rioxarray's coordinates: the pixel centres `x` and `y`, and `spatial_ref`."""
    template, coords, transform = xr.DataArray(0), {}, file.transform
    if file.gcps[0]:
        RasterArray(template).write_gcps(*file.gcps, inplace=True)
    elif file.crs or not transform.is_identity:
        RasterArray(template).write_transform(transform, inplace=True)
        if file.crs:
            RasterArray(template).write_crs(file.crs, inplace=True)
        if not transform.b and not transform.d:
            y = transform.f + transform.e * (np.arange(file.height) + 0.5)
            x = transform.c + transform.a * (np.arange(file.width) + 0.5)
            coords["y"] = Coordinate(("y",), y, {"axis": "Y"})
            coords["x"] = Coordinate(("x",), x, {"axis": "X"})
    else:
        return {}
    attrs = {"crs_wkt": ""} | template.spatial_ref.attrs
    return coords | {"spatial_ref": Coordinate((), np.array(0), attrs)}


def _set_default_features(options: ReadOptions, dims: tuple[str, ...]) -> ReadOptions:
    """Make the bands, channels or pages the features, unless `options` has applicable defaults."""
    if options.default_features and set(options.default_features) < set(dims):
        return options
    features = [dim for dim in dims if dim not in ("y", "x")]
    if len(features) > 1:
        features = [dim for dim in features if dim in ("band", "channel")]
    return replace(options, default_features=tuple(features) or None)


def _check_files(file: rasterio.DatasetReader, checked_paths: set[str]) -> None:
    """Raise if GDAL would silently misread `file` or a source of it. Update `checked_paths`."""
    if file.driver == "GRIB":
        raise ValueError(
            f"{file.name} has the unsupported format GRIB: GDAL mixes its variables and converts "
            "their units. Pass xarray.open_dataset(path, engine='cfgrib')."
        )
    if file.files and Path(file.files[0]).is_file():
        netcdf3.check_complete(file.files[0])
        if _is_truncated(file, Path(file.files[0])):
            raise OSError(f"{file.name} is truncated: it holds fewer bytes than its header says.")
    unchecked_paths = set(file.files) - checked_paths - {file.name}
    checked_paths.update(file.files)
    for path in sorted(unchecked_paths) if file.driver == "VRT" else ():
        with ExitStack() as stack:
            try:
                source = stack.enter_context(open_raster_file(path))
            except OSError:  # The source of a raw band is not a raster.
                continue
            _check_files(source, checked_paths)


def _is_truncated(file: rasterio.DatasetReader, path: Path) -> bool:
    """Compare the file size with the header, for the drivers that read a missing end as zeros."""
    if file.driver == "ENVI":
        header = file.tags(ns="ENVI")
        pixel_bytes: int = file.count * math.prod(file.shape) * np.dtype(file.dtypes[0]).itemsize
        open_stream = gzip.open if header.get("file_compression") == "1" else open
        with suppress(EOFError), open_stream(path, "rb") as stream:
            return stream.seek(0, io.SEEK_END) < int(header.get("header_offset", 0)) + pixel_bytes
        return True
    if file.driver == "PCIDSK":
        with path.open("rb") as stream:
            fields = stream.read(512)
        # Bytes 360 to 368 hold the interleaving, and 16 to 32 the size in 512-byte blocks.
        if fields[360:368].strip() == b"FILE":
            raise ValueError(
                f"{file.name} is a tiled or file-interleaved PCIDSK raster, in which truncation "
                "cannot be detected. Convert it to GeoTIFF with gdal_translate."
            )
        return path.stat().st_size < 512 * int(fields[16:32])
    return file.driver == "VRT" and _has_truncated_raw_band(file, path.parent)


def _has_truncated_raw_band(file: rasterio.DatasetReader, directory: Path) -> bool:
    """Return whether a raw band of a VRT in `directory` extends beyond the end of its file."""
    document = ElementTree.fromstring(file.tags(ns="xml:VRT")["xml:VRT"])
    for band in document.findall("*[ImageOffset]"):
        [name] = band.findall("SourceFilename")
        path = Path(directory if name.get("relativeToVRT") == "1" else "", name.text or "")
        offset, line_stride, pixel_stride = (
            int(band.findtext(f"{key}Offset", "0")) for key in ("Image", "Line", "Pixel")
        )
        offset += max(line_stride, 0) * (file.height - 1) + max(pixel_stride, 0) * (file.width - 1)
        item_bytes = np.dtype(file.dtypes[int(band.attrib["band"]) - 1]).itemsize
        if path.is_file() and path.stat().st_size < offset + item_bytes:
            return True
    return False
