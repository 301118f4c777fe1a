"""Reading the pixels of a raster through GDAL, with NaN for masked values."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import rasterio
import tifffile
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.session import DummySession
from rasterio.windows import Window

from chunkpca._data.block import get_region_shape
from chunkpca._data.chunked_array import ChunkedArray
from chunkpca._data.options import ReadOptions
from chunkpca._formats.base import select_variable
from chunkpca._formats.npy import open_contiguous_array
from chunkpca._math.arrays import Array, DType, Region, fill_nan
from chunkpca._math.missing import mask_nodata
from chunkpca._storage.location import LocalPath

# Disable the fast paths of GDAL that return values for the missing end of a truncated file.
_GDAL_OPTIONS = {"GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO", "GDAL_ONE_BIG_READ": "NO"}
_PAGE_AXES = "SYX"  # tifffile's codes for the axes band, y and x
_UNNAMED_AXES = "IQ"  # its codes for a plain sequence and for an unknown axis
_MIN_PAGE_READ_BYTES = 2**16  # Opening a page takes about as long as decoding this many bytes.


@contextmanager
def open_raster_file(
    path: Path | str, mode: str = "r", page_offset: int | None = None, **options: object
) -> Iterator[rasterio.DatasetReader]:
    """Open a raster, or the TIFF page at byte `page_offset`, with or without georeferencing."""
    name = Path(path) if page_offset is None else f"GTIFF_DIR:off:{page_offset}:{path}"
    # `warnings.catch_warnings` is not thread-safe, so one filter is added and then removed.
    filters = cast("list[object]", warnings.filters)
    entry = ("ignore", None, NotGeoreferencedWarning, None, 0)
    filters.insert(0, entry)
    try:
        # The default session loads AWS credentials, which takes 10 ms.
        with (
            rasterio.Env(session=DummySession(), **_GDAL_OPTIONS),
            rasterio.open(name, mode, **options) as file,
        ):
            yield file
    except rasterio.RasterioIOError as error:
        problem = "is truncated, damaged or not a raster" if mode == "r" else "cannot be written"
        raise OSError(f"{path} {problem}: {error.__cause__ or error}") from error
    finally:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(entry)


class BandReader:
    """Reads regions on the axes band, y and x. Band numbers start at 1, as in GDAL.

    Every read opens the file, because a handle is not thread-safe, and closing it frees the cache.
    """

    def __init__(self, file: rasterio.DatasetReader, path: str, options: ReadOptions) -> None:
        self.path = path
        self.alpha_bands = _find_alpha_bands(file, options)
        self.bands = (
            tuple(band for band in file.indexes if band not in self.alpha_bands) or file.indexes
        )
        self._bad_bands = _read_bad_bands(file)
        # NumPy has no complex integers, and rasterio reads them as complex64.
        self._stored_dtype = np.result_type(*(name.replace("_int16", "64") for name in file.dtypes))
        scaling = [(file.scales[band - 1], file.offsets[band - 1]) for band in self.bands]
        self._scaling = scaling if set(scaling) != {(1, 0)} else None
        self.dtype = (
            np.result_type(self._stored_dtype, np.float64) if self._scaling else self._stored_dtype
        )

        # GDAL compares floats with a tolerance, but integers exactly, which NumPy does faster.
        flags = {flag for band_flags in file.mask_flag_enums for flag in band_flags}
        is_uniform = flags == {MaskFlags.nodata} and len(set(file.nodatavals)) == 1
        is_integer = self._stored_dtype.kind in "iu" and float(file.nodata or 0).is_integer()
        gdal_masks_nodata = MaskFlags.nodata in flags and not (is_uniform and is_integer)
        has_mask_band = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        self._reads_masks = gdal_masks_nodata or has_mask_band
        # GDAL ignores nodata if the file has a mask band. The user's value refers to packed data.
        nodata = [
            None if gdal_masks_nodata else file.nodata,
            options.nodata if self._scaling else None,
        ]
        self._nodata_values = [value for value in nodata if value is not None]
        # The CRS lookup dominates the time to open a GeoTIFF.
        is_tiff = file.driver == "GTiff"
        self._open_options = {"driver": "GTiff", "GEOREF_SOURCES": "PAM"} if is_tiff else {}

    @property
    def needs_decoding(self) -> bool:
        """Whether the stored values are masked or scaled."""
        return bool(self._reads_masks or self._nodata_values or self.alpha_bands or self._scaling)

    def read(self, region: Region, page_offset: int | None = None) -> Array:
        """Read, mask and scale `region` of the image, or of the TIFF page at `page_offset`."""
        bands, window = self.bands[region[0]], Window.from_slices(*region[1:])
        values = np.empty(get_region_shape(region), self._stored_dtype)
        with open_raster_file(self.path, "r", page_offset, **self._open_options) as file:
            if len(set(file.dtypes)) == 1:
                file.read(bands, values, window)
            else:
                values[:] = [file.read(band, window=window) for band in bands]
            valid_masks = [file.read(band, window=window) for band in self.alpha_bands]
            if self._reads_masks:
                valid_masks.append(file.read_masks(bands, window=window))
        if self._bad_bands:
            is_good = ~np.isin(bands, self._bad_bands)
            valid_masks.append(np.broadcast_to(is_good[:, None, None], values.shape))
        for nodata in self._nodata_values:
            values = mask_nodata(nodata, values)
        for mask in valid_masks:
            if not mask.all():
                values = fill_nan(values, mask == 0)
        if self._scaling:
            scales, offsets = np.transpose(self._scaling[region[0]])[..., None, None]
            values = values * scales
            values += offsets
        return values


def _read_bad_bands(file: rasterio.DatasetReader) -> list[int]:
    """Return the numbers of the bands that are 0 in an ENVI header's bad band list, `bbl`."""
    flags = file.tags(ns="ENVI").get("bbl", "").strip("{} ").replace(",", " ").split()
    if flags and len(flags) != file.count:
        raise ValueError(
            f"The ENVI header of {file.name} has {len(flags)} entries in `bbl`; expected one for "
            f"each of its {file.count} bands."
        )
    return [band for band, flag in enumerate(flags, start=1) if not float(flag)]


def _find_alpha_bands(file: rasterio.DatasetReader, options: ReadOptions) -> list[int]:
    """Return the numbers of the bands that are masks and not data."""
    bands = [band for band in file.indexes if file.colorinterp[band - 1] == ColorInterp.alpha]
    # GDAL and tifffile mark the last of four bands as alpha, even if it holds infrared data.
    requested = np.asarray(options.columns)
    if requested.dtype.kind in "iu" and (requested >= file.count - len(bands)).any():
        return []
    # GDAL uses alpha bands of only these two dtypes, except in images that it has warped.
    return bands if file.crs or file.dtypes[0] in ("uint8", "uint16") else []


@dataclass(frozen=True, eq=False)
class PageStack:
    """The pages of a multi-page TIFF. tifffile determines their layout, and GDAL reads them."""

    sizes: dict[str, int]  # of the dimensions that index the pages
    page_axes: tuple[int, ...]  # the axes of a page, as indices into (band, y, x)
    page_offsets: Array  # Only the first page may have a header, if the pixels are contiguous.
    data_offset: int | None  # of the pixels, if they are contiguous and uncompressed
    stored_dtype: DType

    def create_array(self, page: ChunkedArray, reader: BandReader) -> ChunkedArray:
        """Return the array of all pages, given the array and the reader of the first page."""
        assert page.dims is not None and page.chunks is not None
        shape = (*self.sizes.values(), *(page.shape[axis] for axis in self.page_axes))
        dims = (*self.sizes, *(page.dims[axis] for axis in self.page_axes))
        if self.data_offset is not None and (
            self.page_offsets.size == 1 or not reader.needs_decoding
        ):
            location = LocalPath.from_path(reader.path)
            array = open_contiguous_array(location, self.data_offset, shape, self.stored_dtype)
            return replace(array, dims=dims, coords=page.coords)
        _, height, width = page.chunks
        height *= math.ceil(_MIN_PAGE_READ_BYTES / (height * page.shape[2] * page.dtype.itemsize))
        page_chunks = (page.shape[0], height, width)
        chunks = (1,) * len(self.sizes) + tuple(page_chunks[axis] for axis in self.page_axes)
        return ChunkedArray(
            partial(self._read, reader), shape, page.dtype, chunks, dims, page.coords
        )

    def _read(self, reader: BandReader, region: Region) -> Array:
        outer_ndim = len(self.sizes)
        offsets = self.page_offsets.reshape(tuple(self.sizes.values()))[region[:outer_ndim]]
        spans = dict(zip(self.page_axes, region[outer_ndim:], strict=True))
        page_region = (spans.get(0, slice(0, 1)), spans[1], spans[2])
        pages = np.stack([reader.read(page_region, int(offset)) for offset in offsets.flat])
        if self.page_axes[-1] == 0:
            pages = np.moveaxis(pages, 1, -1)
        return pages.reshape(get_region_shape(region))


def find_page_stack(path: str, variable: str | None) -> PageStack | None:
    """Return the pages of a TIFF, or None if it holds one image besides overviews and masks."""
    try:
        with tifffile.TiffFile(path) as file:
            if not any(series.is_multifile for series in file.series):
                return _read_page_stack(file, path, variable)
        # The metadata also describes other files, but only this file's pages are read.
        with tifffile.TiffFile(path, is_ome=False, is_mmstack=False) as file:
            return _read_page_stack(file, path, variable)
    except tifffile.TiffFileError as error:
        raise OSError(f"{path} is truncated or damaged: {error}") from error


def _read_page_stack(file: tifffile.TiffFile, path: str, variable: str | None) -> PageStack | None:
    images = [
        series
        for series in file.series
        if not (series.keyframe.is_reduced or series.keyframe.is_mask)
    ]
    page_count = sum(series.size // series.keyframe.size for series in images)
    # Each page points to the next. tifffile and GDAL silently stop at a pointer past the end.
    file.filehandle.seek(file.pages.next_page_offset or 0)
    has_last_page = file.filehandle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)
    # ImageJ writes a header for only the first page of a large stack, and so no pointer.
    if not has_last_page or page_count == 1 < (file.imagej_metadata or {}).get("images", 1):
        raise OSError(f"{path} is truncated: it ends before its last page.")
    if any("Z" in series.keyframe.axes for series in images):
        raise ValueError(f"{path} has pages that are volumes. Convert it with tifffile.imread.")
    if page_count <= 1:
        return None
    # Pages that were written one at a time are separate series.
    if variable is not None or len({(series.shape, series.dtype) for series in images}) > 1:
        numbers = [str(number) for number in range(len(images))]
        images = [images[int(select_variable(path, "image stack", numbers, variable))]]
    return _create_page_stack(images, path)


def _create_page_stack(images: Sequence[tifffile.TiffPageSeries], path: str) -> PageStack:
    first, keyframe = images[0], images[0].keyframe
    outer_axes = first.axes[: first.axes.index("Y") - keyframe.axes.index("Y")]
    sizes: dict[str, int] = {}
    for axis, length in [("I", len(images)), *zip(outer_axes, first.shape, strict=False)]:
        name = "page" if axis in _UNNAMED_AXES else tifffile.TIFF.AXES_NAMES.get(axis, "page")
        if length > 1:
            sizes[f"{name}{len(sizes) + 1}" if name in sizes else name] = length
    data_offset = first.dataoffset if len(images) == 1 else None
    pages = [page for series in images for page in series.pages]
    expected_count = math.prod(sizes.values())
    is_consistent = expected_count * keyframe.size == len(images) * first.size
    if not is_consistent or None in pages or (data_offset is None and len(pages) != expected_count):
        raise OSError(f"{path} is missing some of the pages that its metadata describes.")
    page_offsets = np.array([page.offset for page in pages if page is not None])
    page_axes = tuple(map(_PAGE_AXES.index, keyframe.axes))
    dtype = first.dtype.newbyteorder(keyframe.parent.byteorder)
    return PageStack(sizes, page_axes, page_offsets, data_offset, dtype)
