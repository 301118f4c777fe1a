"""Xarray's `DataArray` and `Dataset`: in memory, lazily opened, or backed by dask."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize

from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.coordinates import LEVEL_OF
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._formats import cf, netcdf3
from chunkpca._formats.base import check_no_variable, select_variable
from chunkpca._formats.dask_array import create_dask_dataset
from chunkpca._formats.introspection import find_provenance, get_backing_files
from chunkpca._math.arrays import Array, Region

OPTIONS = ("variable", "samples", "features")

# Name prefixes of the dask layers that read or rearrange values without changing them.
_READ_LAYERS = ("original-open_dataset", "open_dataset")
_REARRANGE_LAYERS = ("getitem", "concatenate", "rechunk", "transpose")


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a `DataArray`, or one variable of a `Dataset`."""
    array = _select_array(options.data, options.variable)
    samples, features = (
        _stringify_dims(options.samples, array),
        _stringify_dims(options.features, array),
    )
    options = replace(options, samples=samples, features=features)
    is_loaded = array.variable._in_memory  # xarray has no public API for this.
    chunks = None
    if not is_loaded and (chunk_lengths := array.encoding.get("preferred_chunks")):
        chunks = tuple(int(np.max(chunk_lengths.get(dim, 1))) for dim in array.dims)
    read, dims = partial(_read_region, array.variable), tuple(map(str, array.dims))
    chunked = ChunkedArray(read, array.shape, array.dtype, chunks, dims)
    chunked = cf.attach_coordinates(chunked, _list_coordinates(array), options)

    name = None if array.name is None else str(array.name)
    if array.chunks is not None:
        values = array.data if len(chunked.shape) == array.ndim else array.data[None]
        dataset = create_dask_dataset(values, options, chunked.dims, chunked.coords)
    elif is_loaded:
        provenance = Provenance(StorageKind.MEMORY, get_backing_files(array.data))
        dataset = create_array_dataset(chunked, options, provenance)
    else:
        # An attribute may name a file that is not read, so the search excludes attributes.
        provenance = find_provenance(array.drop_attrs().variable.drop_encoding())
        # The file identifies neither the variable nor the selection from it.
        token = tokenize(name, [coord.values for coord in chunked.coords.values()])
        dataset = create_array_dataset(chunked, options, replace(provenance, token=token))
    for path in {*dataset.provenance.local_paths, str(array.encoding.get("source", ""))}:
        netcdf3.check_complete(path)
    return _create_decoder(array).append_to(cf.describe_features(dataset, name, array.attrs))


def _read_region(variable: xr.Variable, region: Region) -> Array:
    return variable[region].to_numpy()


def _select_array(data: object, variable: str | None) -> xr.DataArray:
    """Return the requested or the only data variable, with its grid mapping as a coordinate."""
    if isinstance(data, xr.DataArray):
        if variable != data.name:
            check_no_variable(variable)
        return data
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"Cannot read a {type(data).__name__}. Pass a DataArray or a Dataset.")
    keys = {str(key): key for key in data.data_vars}
    metadata = {
        str(key): (member.ndim, {**member.encoding, **member.attrs})
        for key, member in data.variables.items()
    }
    if variable is None or variable not in keys:
        names = [name for name in cf.list_data_variables(metadata, data.attrs) if name in keys]
        variable = select_variable("The dataset", "variable", names or list(keys), variable)
    _, attrs = metadata[variable]
    auxiliary = [keys[name] for name in cf.list_references(attrs) if name in keys]
    return data.set_coords(auxiliary)[keys[variable]]


def _stringify_dims(selector: Any, array: xr.DataArray) -> Any:
    """Convert the dimension names in `selector` to strings. xarray allows any hashable."""
    if isinstance(selector, list | tuple) and selector not in array.dims:
        return [_stringify_dims(item, array) for item in selector]
    return str(selector) if selector is not None and selector in array.dims else selector


def _list_coordinates(array: xr.DataArray) -> dict[str, cf.LazyCoordinate]:
    """Return the coordinates of `array`. A MultiIndex is replaced by its levels, in order."""
    level_dims: dict[Hashable, str] = {}
    for index in array.xindexes.get_unique():
        if isinstance(index, xr.indexes.PandasMultiIndex):
            level_dims |= dict.fromkeys(index.index.names, str(index.dim))
    coords = {}
    for key in dict.fromkeys([*level_dims, *array.coords]):
        variable = array.coords[key].variable.copy(deep=False)
        dims = tuple(map(str, variable.dims))
        if key in level_dims:
            variable.attrs[LEVEL_OF] = level_dims[key]
        if variable.attrs.keys() & cf.PACKING_ATTRS:
            coords[str(key)] = cf.create_stored_coordinate(dims, variable.to_numpy, variable.attrs)
        elif str(key) not in level_dims.values():
            coords[str(key)] = cf.LazyCoordinate(dims, variable.to_base_variable)
    return coords


def _create_decoder(array: xr.DataArray) -> cf.DecodeCF:
    """Create the decoder of the attributes that xarray has not applied and moved to `encoding`."""
    attrs, encoding = array.attrs, array.encoding
    stored_dtype = np.dtype(encoding.get("dtype", array.dtype))
    is_unmodified = _has_stored_values(array)
    # `copy(data=...)` retains the encoding, even if the new values are the unpacked ones.
    may_be_unpacked = attrs.keys() & cf.PACKING_ATTRS and array.dtype != stored_dtype
    if encoding.keys() & {"source", "preferred_chunks"} and (is_unmodified or not may_be_unpacked):
        applied = {name: encoding[name] for name in cf.PACKING_ATTRS if name in encoding}
        is_netcdf = "original_shape" in encoding and "_FillValue" not in encoding
        decoder = cf.create_decoder(attrs | applied, stored_dtype, is_netcdf)
        if applied:
            decoder = decoder.adapt_to_unpacked(array.dtype)
        return replace(decoder, is_range_trusted=is_unmodified)

    # Arithmetic drops the encoding but retains the attributes, which may be stale.
    attrs = {name: value for name, value in attrs.items() if name not in cf.RANGE_ATTRS}
    decoder = cf.create_decoder(attrs, array.dtype)
    if decoder.is_scaled and array.dtype.kind == "f":
        raise ValueError(
            "The array has a scale_factor or an add_offset, but its values are not as they were "
            "read, so they may be scaled already. If they are, pass array.drop_attrs(deep=False). "
            "If they are not, open the file with `mask_and_scale` turned on."
        )
    return decoder


def _has_stored_values(array: xr.DataArray) -> bool:
    """Return whether the values are provably the file's. `array -= 1` retains the encoding."""
    if array.chunks is None:
        return not array.variable._in_memory
    layers = getattr(array.data.__dask_graph__(), "layers", ())
    prefixes = _READ_LAYERS + _REARRANGE_LAYERS
    return bool(layers) and all(str(name).startswith(prefixes) for name in layers)
