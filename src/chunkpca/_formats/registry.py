"""The registry of formats. A format's module is imported when it is first used.

The module defines `open_dataset(options)`, and `OPTIONS`, the options of `source` that it applies.
If the format can be written, it also defines `WRITER`. A larger format is a package with the
modules `reader` and `writer`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from types import ModuleType

from chunkpca._extras import import_optional


@dataclass(frozen=True)
class Format:
    """A registry entry: the module of a format, and the inputs and outputs that select it."""

    name: str
    module: str  # relative to `_formats`
    extra: str | None = None  # the extra that installs its dependencies
    suffixes: tuple[str, ...] = ()  # of the files that it reads
    output_suffixes: tuple[str, ...] = ()  # of the files that it writes
    packages: tuple[str, ...] = ()  # that define the objects that it reads

    def import_reader(self) -> ModuleType:
        """Import the module that defines `open_dataset` and `OPTIONS`."""
        return self._import(self.module)

    def import_writer(self) -> ModuleType:
        """Import the module that defines `WRITER`."""
        return self._import(self.module.replace(".reader", ".writer"))

    def _import(self, module: str) -> ModuleType:
        name = f"chunkpca._formats.{module}"
        return import_optional(name, self.extra) if self.extra else import_module(name)


_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".data", ".dat", ".vec")
_RASTER_SUFFIXES = (
    *(".tif", ".tiff", ".btf", ".stk", ".lsm", ".jp2", ".j2k", ".vrt", ".img", ".hdr", ".bil"),
    *(".bsq", ".bip", ".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".asc", ".ntf", ".hgt"),
    *(".dem", ".ers", ".rst", ".sdat", ".pix", ".gpkg"),
)
FORMATS = (
    Format("memory", "memory"),
    Format("npy", "npy", None, (".npy",), (".npy",)),
    Format("zarr", "zarr.reader", None, (".zarr",), (".zarr",), packages=("zarr",)),
    Format("parquet", "parquet", "tables", (".parquet", ".pq", ".parq"), (".parquet",)),
    Format("csv", "csv.reader", "tables", _TEXT_SUFFIXES, (".csv", ".tsv")),
    Format("excel", "excel", "tables", (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")),
    Format("arrow", "arrow", "tables", (".arrow", ".arrows", ".feather", ".ipc")),
    Format("netcdf", "netcdf", "xarray", (".nc", ".nc4", ".cdf", ".netcdf"), (".nc",)),
    Format("hdf5", "hdf5", "hdf5", (".h5", ".hdf5", ".he5", ".hdf"), packages=("h5py",)),
    Format("anndata", "anndata", "anndata", (".h5ad",), packages=("anndata",)),
    Format("cellranger", "cellranger", "hdf5"),
    Format("npz", "npz", None, (".npz",)),
    Format("plink", "plink", "genotypes", (".bed",)),
    Format("raster", "raster.reader", "raster", _RASTER_SUFFIXES, (".tif", ".tiff")),
    Format("xarray", "xarray", "xarray", packages=("xarray",)),
    Format("dask array", "dask_array", packages=("dask.array",)),
    Format("dask frame", "dask_frames", "tables", packages=("dask.dataframe",)),
    Format("frame", "frames", "tables"),
)
BY_NAME = {entry.name: entry for entry in FORMATS}
BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}
WRITERS = {suffix: entry for entry in FORMATS for suffix in entry.output_suffixes}

CONVERSIONS = {
    **dict.fromkeys(
        (".grib", ".grib1", ".grib2", ".grb", ".grb1", ".grb2"),
        "xarray.open_dataset(path, engine='cfgrib')",
    ),
    ".hdf4": "pyhdf.SD.SD(path).select(name).get(), or the HDF5 file that `h4toh5` writes",
    ".mat": "scipy.io.loadmat(path)[name], or format='hdf5' for a file saved with -v7.3",
    ".mtx": "scipy.io.mmread(path), or scanpy.read_10x_mtx(path) for Cell Ranger's files",
    ".loom": "anndata.io.read_loom(path)",
    ".vcf": "the .bed file that `plink2 --vcf FILE --make-bed` writes",
    ".bcf": "the .bed file that `plink2 --bcf FILE --make-bed` writes",
    ".pgen": "the .bed file that `plink2 --pfile NAME --make-bed` writes",
    ".rds": "the file that R writes with arrow::write_parquet(readRDS(path), 'data.parquet')",
    ".rdata": "pyreadr.read_r(path)[name]",
    ".rda": "pyreadr.read_r(path)[name]",
    ".sav": "pandas.read_spss(path)",
    ".dta": "pandas.read_stata(path)",
    ".sas7bdat": "pandas.read_sas(path)",
    ".xpt": "pandas.read_sas(path)",
    ".fits": "astropy.io.fits.getdata(path)",
    ".nii": "nibabel.load(path).dataobj",
    ".pt": "torch.load(path, weights_only=True)",
    ".safetensors": "safetensors.numpy.load_file(path)[name]",
}
"""What to pass instead of a file whose format is not supported, by its suffix."""

# The Arrow C stream, a pyarrow dataset or scanner, a polars LazyFrame, a Hugging Face dataset.
_TABLE_METHODS = ("__arrow_c_stream__", "to_batches", "collect_batches", "with_format")


def find_object_format(data: object) -> Format | None:
    """Return the format that reads objects of the type of `data`, without importing a library."""
    data_type: type = type(data)
    return _find_by_package(data_type) or (BY_NAME["frame"] if is_table(data) else None)


@lru_cache(64)
def _find_by_package(data_type: type) -> Format | None:
    for base in data_type.__mro__:
        # A slice of an AnnData holds ordinary arrays and frames, as subclasses from this module.
        if base.__module__ == "anndata._core.views":
            continue
        for entry in FORMATS:
            if any(f"{base.__module__}.".startswith(f"{package}.") for package in entry.packages):
                return entry
    return None


def is_table(data: object) -> bool:
    """Return whether `data` has the interface of a table. A Series is only a column."""
    if is_in_memory_table(data) and len(getattr(data, "shape", ())) == 1:
        return False
    return any(hasattr(type(data), method) for method in _TABLE_METHODS)


def is_in_memory_table(table: object) -> bool:
    """Return whether `table`, which may be a dict of arrays, holds its rows in memory."""
    return isinstance(table, Mapping) or hasattr(type(table), "__array__")
