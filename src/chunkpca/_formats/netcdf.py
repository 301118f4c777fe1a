"""NetCDF files. netCDF4 reads the metadata, and the faster raw and HDF5 readers read the values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import basename, join, normpath
from typing import Any, TypeAlias

import netCDF4
import numpy as np
from xarray.backends import NetCDF4DataStore

from chunkpca._data.block import Block
from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.output import OutputSchema, WriteOptions, Writer, get_default_dims
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import UNKNOWN
from chunkpca._formats import cf, netcdf3
from chunkpca._formats.base import NETCDF_LOCK, create_lazy_array, select_variable
from chunkpca._formats.hdf5 import has_known_filters, open_hdf5_array, open_hdf5_file
from chunkpca._formats.npy import StridedFile, compute_strides
from chunkpca._math.arrays import Array, Region, check_dtype
from chunkpca._storage.location import Location, require_local_path
from chunkpca._storage.staging import read_signature

OPTIONS = ("variable", "samples", "features")

_Variable: TypeAlias = "netCDF4.Variable[Any]"


def open_dataset(options: ReadOptions) -> Dataset:
    """Open the requested or the only data variable of a NetCDF file."""
    path = require_local_path(options.data, "NetCDF")
    with _open_file(path) as file:
        offsets = netcdf3.read_variable_offsets(path)
        variables = dict(_walk_variables(file))
        key = join("/", options.variable or "")
        if key not in variables:
            key = join(
                "/", select_variable(path, "variable", _list_data_variables(file), options.variable)
            )
        variable = variables[key]
        check_dtype(np.dtype(variable.dtype))
        if offsets:
            array = _open_classic_array(
                options.data, variable, *offsets[list(variables).index(key)]
            )
        else:
            array = _open_netcdf4_array(options.data, key, variable)
        if len(set(variable.dimensions)) == variable.ndim:
            array = replace(array, dims=variable.dimensions)
            array = cf.attach_coordinates(array, _list_coordinates(variable, variables), options)
        attrs = vars(variable)
    dataset = create_array_dataset(
        array, options, Provenance.from_files(options.data, token=key), path
    )
    dataset = cf.describe_features(dataset, basename(key), attrs)
    return cf.create_decoder(attrs, array.dtype, is_netcdf=True).append_to(dataset)


@contextmanager
def _open_file(path: object, mode: str = "r") -> Iterator[netCDF4.Dataset]:
    """Open the file at `str(path)`, with exclusive access to the library."""
    try:
        with NETCDF_LOCK, closing(NetCDF4DataStore.open(str(path), mode)) as store:
            file = store.ds
            with store.lock:  # xarray reads the user's own arrays under this lock.
                yield file
    except (OSError, RuntimeError) as error:
        problem = "is damaged, or cannot be read" if mode == "r" else "cannot be written"
        raise OSError(f"{path} {problem} as NetCDF: {error}") from error


def _walk_variables(group: netCDF4.Dataset) -> Iterator[tuple[str, _Variable]]:
    for name, variable in group.variables.items():
        yield join(group.path, name), variable
    for subgroup in group.groups.values():
        yield from _walk_variables(subgroup)


def _list_data_variables(group: netCDF4.Dataset) -> list[str]:
    """Return the paths of the data variables of `group`, or else of those of its subgroups."""
    metadata = {
        name: (variable.ndim, vars(variable))
        for name, variable in group.variables.items()
        if variable.dtype != "S1"
    }
    if names := cf.list_data_variables(metadata, vars(group)):
        return [join(group.path, name)[1:] for name in names]
    return [name for subgroup in group.groups.values() for name in _list_data_variables(subgroup)]


def _list_coordinates(
    variable: _Variable, variables: Mapping[str, _Variable]
) -> dict[str, cf.LazyCoordinate]:
    """Return the coordinates of `variable`, each from the nearest enclosing group that has it."""
    names = [*variable.dimensions, *cf.list_references(vars(variable), vars(variable.group()))]
    coords: dict[str, cf.LazyCoordinate] = {}
    group: netCDF4.Dataset | None = variable.group()
    while group is not None:
        for name in names:
            coord = variables.get(normpath(join(group.path, name)))
            if coord is None or coord is variable or basename(name) in coords:
                continue
            dims, read = coord.dimensions, partial(_read_raw, coord)
            is_char = coord.dtype == "S1" and not set(dims[-1:]) <= set(variable.dimensions)
            coords[basename(name)] = cf.create_stored_coordinate(dims, read, vars(coord), is_char)
        group = group.parent
    return coords


def _open_classic_array(
    location: Location, variable: _Variable, offset: int, stride: int
) -> ChunkedArray:
    dtype = variable.dtype.newbyteorder(">")
    strides = (stride, *compute_strides(variable.shape[1:], dtype))
    return ChunkedArray(StridedFile(location, offset, strides, dtype).read, variable.shape, dtype)


def _open_netcdf4_array(location: Location, key: str, variable: _Variable) -> ChunkedArray:
    """Use the parallel HDF5 reader if it gives the same values as the serial netCDF4 library."""
    with suppress(OSError, KeyError), open_hdf5_file(str(location)) as file:
        # A variable can be shorter than its unlimited dimension, in which case netCDF4 pads it.
        if getattr(file[key], "shape", None) == variable.shape and has_known_filters(file[key]):
            return open_hdf5_array(file[key])
    chunking = variable.chunking()
    chunks = tuple(chunking) if isinstance(chunking, list) else None
    read = partial(_read_region, location, key)
    return ChunkedArray(read, variable.shape, np.dtype(variable.dtype), chunks)


def _read_region(location: Location, key: str, region: Region) -> Array:
    with _open_file(location) as file:
        return _read_raw(file[key], region)


def _read_raw(variable: _Variable, region: Region = ()) -> Array:
    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    return np.asarray(variable[region or ...], variable.dtype)


class NetcdfWriter(Writer[Block]):
    """Writes a NetCDF-4 file, in the calling process because the library is not thread-safe.

    The file is closed after every block, which reports a failed write and frees the chunk cache.
    """

    supported_options = ("compress",)

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        self._variables = schema.split_variables()
        with NETCDF_LOCK:
            cf.create_coordinate_dataset(schema).to_netcdf(path, engine="netcdf4")
        with _open_file(path, "a") as file:
            file.set_fill_off()  # Every element will be written.
            for variable, _ in self._variables:
                _create_variable(file, variable, options.compress)

    @property
    def write_block(self) -> Callable[[Block], Sequence[Block]]:
        return _defer_block

    def append(self, pending: Block) -> None:
        with _open_file(self.path, "a") as file:
            for variable, columns in self._variables:
                block = replace(pending, values=pending.values[:, columns])
                file[variable.name][variable.get_region(block)] = variable.reshape_block(block)

    def commit(self, schema: OutputSchema) -> None:
        if self.schema.samples.size == UNKNOWN and schema.samples.coords:
            with NETCDF_LOCK:
                cf.create_coordinate_dataset(schema).to_netcdf(self.path, "a", engine="netcdf4")

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        if read_signature(location, 4) != b"\x89HDF":
            return False
        with _open_file(location) as file:
            return cf.has_signature(vars(file), [*file.variables, *file.groups])

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        arrays = []
        for variable, _ in schema.split_variables():
            with _open_file(options.location) as file:
                shape = file[variable.name].shape
            read = partial(_read_region, options.location, variable.name)
            arrays.append(create_lazy_array(read, options.location, shape, schema.dtype))
        return schema.label_variables(arrays)


WRITER = NetcdfWriter


def _defer_block(block: Block) -> Sequence[Block]:
    return [block] if block.n_rows else []


def _create_variable(file: netCDF4.Dataset, schema: OutputSchema, compress: bool) -> None:
    dims = schema.dims or schema.order_axes(
        get_default_dims("sample", schema.samples), get_default_dims("feature", schema.columns)
    )
    for dim, length in zip(dims, schema.shape, strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, None if length == UNKNOWN else length)
    is_chunked = compress or schema.samples.size == UNKNOWN
    variable = file.createVariable(
        schema.name,
        schema.dtype,
        dims,
        compression="zlib" if compress else None,
        complevel=1,
        fill_value=np.nan,
        chunksizes=schema.order_axes(schema.chunk_shape, schema.columns.shape)
        if is_chunked
        else None,
    )
    variable.setncatts(cf.create_result_attrs(schema))
