"""Zarr v2 and v3 input: a path, a URL, a store, an array or a group.

Dimensions and CF attributes follow xarray's Zarr encoding specification. `xarray.open_zarr` cannot
be used: it lists the group, which a web server cannot do, and it rejects a group that holds any
array without dimension names.
"""

import base64
import struct
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from posixpath import basename
from typing import Any

import numpy as np
import zarr

from chunkpca._data.block import create_full_region
from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._formats import cf
from chunkpca._formats.base import FormatRedirect, check_no_variable, select_variable
from chunkpca._formats.zarr.decoder import create_checked_reader, create_local_decoder
from chunkpca._formats.zarr.store import (
    Node,
    ZarrArray,
    get_file_shape,
    get_node_name,
    get_zarr_provenance,
    open_node,
    open_parent_group,
)

OPTIONS = ("variable", "samples", "features")


def open_dataset(options: ReadOptions) -> Dataset | FormatRedirect:
    """Open one array of a zarr store, or redirect if the store holds AnnData."""
    node = open_node(options.data)
    if _is_anndata(node):
        return FormatRedirect("anndata", node)
    stored = _select_array(node, options.variable)
    name, dims = get_node_name(stored), _get_dims(stored)
    cf.check_ploidy(dims or ())
    array, provenance = open_zarr_array(stored, name), get_zarr_provenance(stored)
    group = open_parent_group(stored) if dims else None
    attrs = _read_cf_attrs(stored, group)
    if dims and find_spec("xarray"):
        coords = _list_coordinates(stored, group)
        array = cf.attach_coordinates(replace(array, dims=dims), coords, options)
    dataset = create_array_dataset(array, options, provenance, name)
    if array.dims:
        dataset = cf.describe_features(dataset, None if group is None else basename(name), attrs)
    return cf.create_decoder(attrs, array.dtype).append_to(dataset)


def open_zarr_array(array: ZarrArray, name: str) -> ChunkedArray:
    """Open `array` without CF decoding. `name` identifies it in error messages."""
    read, dtype = create_checked_reader(array, name), np.dtype(array.dtype)
    if get_file_shape(array) is None:
        # An irregular grid is partitioned as if every chunk had the maximum size.
        lengths = array.read_chunk_sizes  # type: ignore[attr-defined,unused-ignore]
        return ChunkedArray(read, array.shape, dtype, tuple(map(max, lengths)))
    return ChunkedArray(create_local_decoder(array) or read, array.shape, dtype, array.chunks)


def _is_anndata(node: Node) -> bool:
    if encoding := node.attrs.get("encoding-type"):
        return encoding in ("anndata", "csr_matrix", "csc_matrix")
    # anndata 0.7 did not set the attribute on the root group.
    table = node.get("var") if isinstance(node, zarr.Group) else None
    return table is not None and "_index" in table.attrs


def _select_array(node: Node, variable: str | None) -> ZarrArray:
    if isinstance(node, zarr.Array):
        check_no_variable(variable)
        return node
    if variable is not None and isinstance(requested := node.get(variable), zarr.Array):
        return requested
    members = node.members(max_depth=None)
    arrays = {name: member for name, member in members if isinstance(member, zarr.Array)}
    names = list(arrays)
    if all(_get_dims(array) or not array.ndim for array in arrays.values()):
        metadata = {name: (array.ndim, array.attrs) for name, array in arrays.items()}
        names = cf.list_data_variables(metadata, node.attrs) or names
    return arrays[select_variable("The zarr group", "array", sorted(names), variable)]


def _get_dims(array: ZarrArray) -> tuple[str, ...] | None:
    """Return the dimension names of `array`, if every axis has a distinct one."""
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) and len(set(names)) == array.ndim else None


def _read_cf_attrs(array: ZarrArray, group: zarr.Group | None) -> dict[str, object]:
    """Return the attributes of `array`, with `_FillValue` as a NetCDF file would store it."""
    attrs: dict[str, object] = dict(array.attrs)
    # OME-Zarr names its dimensions as xarray does, but its fill value is a black pixel.
    is_ome = group is not None and isinstance(group.attrs.get("multiscales"), list)
    if attrs.pop("_ARRAY_DIMENSIONS", None) and array.metadata.zarr_format == 2 and not is_ome:
        if array.metadata.fill_value is not None:
            attrs["_FillValue"] = array.metadata.fill_value
    elif isinstance(encoded := attrs.get("_FillValue"), str) and encoded.endswith("="):
        (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(encoded))
    return attrs


def _list_coordinates(array: ZarrArray, group: zarr.Group | None) -> dict[str, cf.LazyCoordinate]:
    """Return the coordinates of `array`, each from the nearest enclosing group that has it."""
    coords: dict[str, cf.LazyCoordinate] = {}
    while group is not None:
        for name in [*(_get_dims(array) or ()), *cf.list_references(array.attrs, group.attrs)]:
            member = None if name in coords else group.get(name)
            if isinstance(member, zarr.Array) and (_get_dims(member) or not member.ndim):
                reader = create_checked_reader(member, get_node_name(member))
                read = partial(reader, create_full_region(member.shape))
                attrs = _read_cf_attrs(member, group)
                coords[name] = cf.create_stored_coordinate(_get_dims(member) or (), read, attrs)
        group = open_parent_group(group) if group.path else None
    return coords
