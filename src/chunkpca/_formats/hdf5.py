"""HDF5 files and h5py objects.

h5py serializes all threads with one lock. Two fast paths avoid it: contiguous data is read as raw
bytes, and gzip chunks are decompressed by ISA-L, which is also twice as fast as zlib.
"""

import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numcodecs
import numpy as np
from isal import isal_zlib

from chunkpca._data.block import get_region_shape
from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._formats import cf
from chunkpca._formats.base import FormatRedirect, check_no_variable, select_variable
from chunkpca._formats.npy import open_contiguous_array
from chunkpca._math.arrays import Array, Region, check_dtype, find_chunk_overlaps
from chunkpca._storage.location import LocalPath, Location, require_local_path

OPTIONS = ("variable", "samples", "features")

_GZIP_PIPELINES = ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])
_MIN_READ_BYTES = 2**13  # The cost of a smaller read is dominated by the overhead of the call.
_NETCDF_ATTRS = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_CELLRANGER_MEMBERS = {"barcodes", "data", "indices", "indptr", "shape"}


def open_dataset(options: ReadOptions) -> Dataset | FormatRedirect:
    """Open one array of an HDF5 file or group, or redirect to the format that the file follows."""
    with open_hdf5_node(options.data) as node:
        if _is_anndata(node):
            return FormatRedirect("anndata", options.data)
        if list_cellranger_groups(node):
            return FormatRedirect("cellranger", options.data)
        stored = _select_array(node, options.variable)
        array = open_hdf5_array(stored)
        dataset = create_array_dataset(
            array, options, get_hdf5_provenance(stored), get_hdf5_name(stored)
        )
        is_netcdf = not _NETCDF_ATTRS.isdisjoint([*stored.file.attrs, *stored.attrs])
        return cf.create_decoder(stored.attrs, array.dtype, is_netcdf).append_to(dataset)


@contextmanager
def open_hdf5_node(data: object) -> Iterator[h5py.HLObject]:
    """Yield the root group if `data` is a location. An h5py object is yielded and left open."""
    if isinstance(data, Location):
        with open_hdf5_file(require_local_path(data, "HDF5")) as file:
            yield file
    elif isinstance(data, h5py.HLObject) and not data.id.valid:
        raise ValueError("The HDF5 file is closed. Pass its path, or keep it open.")
    else:
        yield data


def open_hdf5_file(path: str, locking: bool | None = None) -> h5py.File:
    """Open `path` for reading, with the locking mode of any handle that is already open."""
    try:
        # No read revisits a chunk, and with a chunk cache HDF5 would read entire chunks.
        return h5py.File(path, "r", locking=locking, rdcc_nbytes=0)
    except OSError as error:
        if locking is None and "flag values don't match" in str(error):
            return open_hdf5_file(path, locking=False)
        message = f"{path} is truncated, is being written, or is not an HDF5 file: {error}"
        raise OSError(message) from None


def list_cellranger_groups(node: h5py.HLObject) -> list[str]:
    """Return the names of Cell Ranger's count matrices: "matrix", or one group per genome."""
    members = node.items() if isinstance(node, h5py.Group) else ()
    groups = {name: member for name, member in members if isinstance(member, h5py.Group)}
    return [name for name, group in groups.items() if _CELLRANGER_MEMBERS.issubset(group)]


def _is_anndata(node: h5py.HLObject) -> bool:
    if not isinstance(node, h5py.Group):
        return False
    encoding = str(np.asarray(node.attrs.get("encoding-type", ""), str))
    if encoding in ("anndata", "csr_matrix", "csc_matrix"):
        return True
    # Early versions of anndata did not set the attribute on the root group.
    return "obs" in node and "var" in node and "_index" in node["var"].attrs


def _select_array(node: h5py.HLObject, variable: str | None) -> h5py.Dataset:
    if isinstance(node, h5py.Dataset):
        check_no_variable(variable)
        return node
    if variable is not None and isinstance(node.get(variable), h5py.Dataset):
        return node[variable]
    names: list[str] = []
    node.visit_links(names.append)
    # A broken link may point to the data, and the only remaining array may be its mask.
    for name in names:
        if variable in (None, name) and node.get(name) is None:
            raise FileNotFoundError(
                f"The link {name!r} in {node.file.filename} has no target. Restore the file that "
                "it points to, or name another data set with `variable`."
            )
    candidates = [name for name in names if getattr(node.get(name), "ndim", 0) > 1]
    return node[select_variable(node.file.filename, "data set", candidates, variable)]


def get_hdf5_name(dataset: h5py.Dataset) -> str:
    """Return the file name and the path of `dataset`, for messages."""
    return f"{dataset.file.filename}:{dataset.name}"


def get_hdf5_provenance(dataset: h5py.Dataset) -> Provenance:
    """Return the provenance of `dataset`, including its virtual and external sources."""
    path = dataset.file.filename
    paths = [path, *_list_source_files(dataset)] if Path(path).is_file() else []
    kind = StorageKind.FILES if _can_reopen(dataset.file) else StorageKind.HANDLE
    return Provenance(kind, tuple(map(LocalPath.from_path, paths)))


def open_hdf5_array(dataset: h5py.Dataset) -> ChunkedArray:
    """Open `dataset` without CF decoding. The result does not hold the handle, if possible."""
    shape, dtype, file = dataset.shape or (), dataset.dtype, dataset.file
    source_files = _list_source_files(dataset)
    check_dtype(dtype)
    if not _can_reopen(file):
        return ChunkedArray(partial(_read_region, dataset), shape, dtype, dataset.chunks)
    location = LocalPath.from_path(file.filename)
    has_numpy_type = dataset.id.get_type() == h5py.h5t.py_create(dtype)
    is_raw_readable = has_numpy_type and dataset.id.get_storage_size() > 0
    if is_raw_readable and dataset.id.get_offset():
        return open_contiguous_array(location, dataset.id.get_offset(), shape, dtype)

    chunks, filters = dataset.chunks, _list_filters(dataset)
    min_size = _MIN_READ_BYTES / dtype.itemsize
    use_isal = is_raw_readable and filters in _GZIP_PIPELINES and math.prod(chunks) >= min_size
    if chunks and not filters:
        # HDF5 can read any contiguous range of an unfiltered chunk.
        lengths = [
            math.ceil(min_size / math.prod(chunks[axis + 1 :])) for axis in range(len(chunks))
        ]
        chunks = tuple(map(min, chunks, lengths))
    # After a soft link through an external link, `name` is a path in the linking file.
    name = dataset.name if file.get(dataset.name) == dataset else file[dataset.ref].name
    reader = _PathReader(str(location), name, source_files, use_isal)
    return ChunkedArray(reader.read, shape, dtype, chunks)


def has_known_filters(dataset: h5py.Dataset) -> bool:
    """Return whether h5py can decode every filter of `dataset`."""
    return all(map(h5py.h5z.filter_avail, _list_filters(dataset)))


def _list_filters(dataset: h5py.Dataset) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def _can_reopen(file: h5py.File) -> bool:
    """Return whether the path of `file` still refers to it, and it has no unflushed writes."""
    path = Path(file.filename)
    if file.driver != "sec2" or file.mode != "r" or file.swmr_mode or not path.is_file():
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), path.stat())


@dataclass(frozen=True)
class _PathReader:
    """Opens the file for every read, so that it holds no handle and can be pickled."""

    path: str
    name: str
    source_files: tuple[str, ...]
    use_isal: bool

    def read(self, region: Region) -> Array:
        for source in self.source_files:
            if not Path(source).is_file():
                raise _create_missing_source_error(f"{self.path}:{self.name}", source)
        with open_hdf5_file(self.path) as file:
            return _read_region(file[self.name], region, self.use_isal)


def _read_region(dataset: h5py.Dataset, region: Region, use_isal: bool = False) -> Array:
    if not dataset.id.valid:
        raise ValueError("The HDF5 file was closed before it was read. Pass its path instead.")
    if any(span.stop > length for span, length in zip(region, dataset.shape, strict=True)):
        raise OSError(f"{get_hdf5_name(dataset)} has shrunk since it was opened.")
    try:
        values: Array = _read_gzip_chunks(dataset, region) if use_isal else dataset[region]
    except (OSError, RuntimeError, ValueError) as error:
        raise OSError(
            f"{get_hdf5_name(dataset)} is damaged near index {region[0].start}, or needs a filter "
            f"from the package hdf5plugin to be imported: {error}"
        ) from error
    return values


def _read_gzip_chunks(dataset: h5py.Dataset, region: Region) -> Array:
    chunks, dtype = dataset.chunks, dataset.dtype
    shuffle = numcodecs.Shuffle(dtype.itemsize) if dataset.shuffle else None
    values = np.empty(get_region_shape(region), dtype)
    for index, in_chunk, in_region in find_chunk_overlaps(region, chunks):
        try:
            filter_mask, data = dataset.id.read_direct_chunk(
                tuple(map(operator.mul, index, chunks))
            )
            data = isal_zlib.decompress(data, bufsize=math.prod(chunks) * dtype.itemsize)
        except Exception:
            filter_mask = True
        if filter_mask:
            # Only HDF5 can tell whether this chunk is absent, unfiltered or damaged.
            return np.asarray(dataset[region])
        if shuffle:
            data = shuffle.decode(data)
        values[in_region] = np.frombuffer(data, dtype).reshape(chunks)[in_chunk]
    return values


def _list_source_files(dataset: h5py.Dataset) -> tuple[str, ...]:
    """Validate and list the other files that hold values. HDF5 reads absent values as the fill."""
    list_files = _list_virtual_sources if dataset.is_virtual else _list_external_files
    return tuple(dict.fromkeys(list_files(dataset)))


def _list_virtual_sources(dataset: h5py.Dataset) -> Iterator[str]:
    virtual_path, virtual_name = Path(dataset.file.filename).absolute(), get_hdf5_name(dataset)
    mappings_by_source = defaultdict(list)
    for mapping in dataset.virtual_sources():
        mappings_by_source[mapping.file_name, mapping.dset_name].append(mapping)
    for (file_name, name), mappings in mappings_by_source.items():
        directory = virtual_path.parent
        candidates = [directory / file_name, Path(file_name), directory / Path(file_name).name]
        path = virtual_path if file_name == "." else next(filter(Path.is_file, candidates), None)
        if path is None:
            raise _create_missing_source_error(virtual_name, file_name)
        with open_hdf5_file(str(path)) as file:
            if name not in file:
                raise _create_missing_source_error(virtual_name, f"{file_name}:{name}")
            if not all(_covers_mapping(file[name], mapping) for mapping in mappings):
                raise OSError(
                    f"{virtual_name} is virtual, and maps more values than its source "
                    f"{file_name}:{name} of shape {file[name].shape} holds."
                )
            yield str(path.absolute())
            yield from _list_source_files(file[name])


def _covers_mapping(source: h5py.Dataset, mapping: "h5py._hl.vds.VDSmap") -> bool:
    """Return whether `source` holds every value that a virtual data set maps from it."""
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= mapping.vspace.get_select_npoints())
    try:
        _, last_indices = mapping.src_space.get_select_bounds() or ((), ())
    except RuntimeError:  # An unlimited selection has no bounds, and follows the source's shape.
        return True
    return all(map(operator.lt, last_indices, source.shape))


def _list_external_files(dataset: h5py.Dataset) -> Iterator[str]:
    remaining_bytes = dataset.nbytes if dataset.external else 0
    for name, offset, reserved_bytes in dataset.external or ():
        byte_count = min(reserved_bytes, remaining_bytes)
        if not byte_count:
            continue
        path = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), name).absolute()
        if not path.is_file() or path.stat().st_size < offset + byte_count:
            raise OSError(
                f"{path} is truncated or missing: {get_hdf5_name(dataset)} stores {byte_count} "
                f"bytes in it at offset {offset}."
            )
        remaining_bytes -= byte_count
        yield str(path)


def _create_missing_source_error(name: str, source: str) -> FileNotFoundError:
    return FileNotFoundError(f"{name} is virtual or external, and its source {source} is missing.")
