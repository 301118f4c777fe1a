"""Arrays in this process: NumPy, memmaps, and any object with `shape`, `dtype` and slicing."""

import mmap
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._formats.base import NETCDF_LOCK
from chunkpca._formats.introspection import find_memmap, get_backing_files
from chunkpca._formats.npy import StridedFile
from chunkpca._math.arrays import Array, Region, as_values, get_block_dtype, is_sparse
from chunkpca._math.kernels import to_dense
from chunkpca._storage.location import LocalPath

OPTIONS = ("samples", "features")

_IN_MEMORY_PROTOCOLS = ("__dlpack__", "__array_interface__", "todense")
# Cached, because a stream can yield thousands of slices of one memory map.
_MAPPED_INODES: WeakKeyDictionary[object, int | None] = WeakKeyDictionary()


def open_dataset(options: ReadOptions) -> Dataset:
    """Open an array, a sparse matrix, a sliceable object, or anything that NumPy can convert."""
    array = options.data
    # Numeric arrays are converted block by block, which avoids a full copy.
    if not (is_sparse(array) or (isinstance(array, np.ndarray) and array.dtype != object)):
        if _is_sliceable(array):
            return _open_sliceable(array, options)
        array = as_values(array)
    if is_sparse(array):
        from chunkpca._formats.sparse import open_sparse_matrix

        return open_sparse_matrix(array, options)
    file = open_mapped_file(array)
    read = file.read if file else array.__getitem__
    chunked = ChunkedArray(read, array.shape, get_block_dtype(array.dtype))
    return create_array_dataset(
        chunked, options, Provenance(StorageKind.MEMORY, get_backing_files(array))
    )


def open_mapped_file(array: Array) -> StridedFile | None:
    """Return a reader of the file under a memmap view, which keeps its pages out of the RSS.

    Return None unless the file at the memmap's path provably holds the values of `array`.
    """
    memmap = find_memmap(array)
    if memmap is None or memmap.mode == "c" or type(array) not in (np.ndarray, np.memmap):
        return None
    if not array.size or min(array.strides, default=0) <= 0:
        return None
    location = LocalPath.from_path(memmap.filename or "")
    with suppress(OSError):  # The file was deleted, or the platform has no /proc.
        if location.path.stat().st_ino == _get_mapped_inode(memmap):
            # A slice inherits its parent's `offset`, so compute the actual one from the addresses.
            offset = memmap.offset + array.ctypes.data - memmap.ctypes.data
            return StridedFile(location, offset, array.strides, array.dtype)
    return None


def _get_mapped_inode(memmap: "np.memmap[Any, Any]") -> int | None:
    """Return the inode of the mapped file, according to Linux's table of memory mappings."""
    if memmap.base not in _MAPPED_INODES:
        address = memmap.ctypes.data - memmap.offset % mmap.ALLOCATIONGRANULARITY
        table = Path("/proc/self/maps").read_bytes()
        match = re.search(rb"^0*%x-\S+ \S+ \S+ \S+ (\d+)" % address, table, re.MULTILINE)
        _MAPPED_INODES[memmap.base] = int(match[1]) if match else None
    return _MAPPED_INODES[memmap.base]


def _is_sliceable(array: Any) -> bool:
    if isinstance(array, np.ndarray) or (hasattr(array, "to_scipy_sparse") and array.ndim == 2):
        return False
    return all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))


def _open_sliceable(array: Any, options: ReadOptions) -> Dataset:
    """Open an array of another library, such as a tensor or a `netCDF4.Variable`."""
    if any(length is None or np.isnan(length) for length in array.shape):
        raise ValueError(
            f"The array's shape, {array.shape}, is not known. Compute its sizes first."
        )
    shape = tuple(map(int, array.shape))
    is_in_memory = any(hasattr(type(array), name) for name in _IN_MEMORY_PROTOCOLS)
    is_thread_safe = is_in_memory or hasattr(type(array), "__dask_graph__")
    read = partial(_read_slice, array, is_thread_safe)
    # The declared dtype may not be a NumPy dtype, or may describe the packed values.
    dtype = read(tuple(slice(0, min(length, 1)) for length in shape)).dtype
    with NETCDF_LOCK:
        chunks = array.chunking() if hasattr(array, "chunking") else getattr(array, "chunks", None)
        files = get_backing_files(array)
    if isinstance(chunks, Sequence) and not isinstance(chunks, str):
        chunk_shape = tuple(int(np.max(lengths)) for lengths in chunks)
    else:
        chunk_shape = None
    kind = StorageKind.MEMORY if is_in_memory else StorageKind.HANDLE
    # The file does not identify the variable for a checkpoint.
    provenance = Provenance(kind, files, f"{array.group().path}/{array.name}" if files else "")
    return create_array_dataset(ChunkedArray(read, shape, dtype, chunk_shape), options, provenance)


def _read_slice(array: Any, is_thread_safe: bool, region: Region) -> Array:
    with nullcontext() if is_thread_safe else NETCDF_LOCK:
        values = array[region]
        if hasattr(values, "compute"):
            values = values.compute()
        values = detach_tensor(values)
        return values if np.ma.isMaskedArray(values) else to_dense(as_values(values))


def detach_tensor(values: Any) -> Any:
    """Return a torch tensor in a form that NumPy accepts, and any other object unchanged."""
    if not hasattr(values, "detach"):
        return values
    # NumPy rejects a tensor that requires a gradient, is on a GPU, or has the dtype bfloat16.
    values = values.detach().cpu()
    return values.float() if "bfloat16" in str(values.dtype) else values
