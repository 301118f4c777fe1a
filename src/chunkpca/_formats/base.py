"""Helpers that several formats share: redirects, variable selection, and lazily read results."""

import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from chunkpca._data.labels import create_variable_error
from chunkpca._data.provenance import FileVersions, check_versions
from chunkpca._math.arrays import Array, DType, Region
from chunkpca._storage.location import Location

if TYPE_CHECKING:
    import dask.array

Key = TypeVar("Key")

NETCDF_LOCK = threading.RLock()
"""Serializes calls to the NetCDF library, and to unknown array types, which may wrap it."""


@dataclass(frozen=True)
class FormatRedirect:
    """Returned instead of a dataset if another format must open `data`, such as AnnData in HDF5."""

    format: str
    data: object


def select_variable(container: str, noun: str, names: Sequence[str], requested: str | None) -> str:
    """Return `requested` if it is among `names`, or the only name if none was requested."""
    if requested is not None and requested in names:
        return requested
    if requested is None and len(names) == 1:
        return names[0]
    if not names:
        raise ValueError(f"{container} holds no {noun} of two or more dimensions.")
    raise create_variable_error(container, noun, requested, names)


def check_no_variable(variable: str | None) -> None:
    """Raise if `variable` was passed for an input that is not a container of arrays."""
    if variable is not None:
        raise ValueError(f"variable={variable!r} was given, but the input is a single array.")


def create_lazy_array(
    read: Callable[[Region], Array],
    file: Location,
    shape: tuple[int, ...],
    dtype: DType,
    chunks: tuple[int, ...] | None = None,
) -> "dask.array.Array":
    """Return a dask array that calls `read` for each chunk, and raises if `file` has changed."""
    import dask.array

    if 0 in shape:
        return dask.array.empty(shape, dtype=dtype, chunks=-1)
    return dask.array.map_blocks(
        partial(_read_chunk, read, {file: file.get_version()}),
        name=f"read-result-{uuid.uuid4().hex}",
        chunks=dask.array.empty(shape, dtype=dtype, chunks=chunks or "auto").chunks,
        dtype=dtype,
        meta=np.empty((0,) * len(shape), dtype),
    )


def create_lazy_partitions(
    read: Callable[[Key], object], file: Location, keys: Iterable[Key]
) -> list[object]:
    """Return a delayed `read(key)` for each of `keys`, which raises if `file` has changed."""
    import dask

    read_key = partial(_read_partition, read, {file: file.get_version()})
    return [dask.delayed(partial(read_key, key), pure=False)() for key in keys]


def _read_chunk(
    read: Callable[[Region], Array], versions: FileVersions, block_info: Any = None
) -> Array:
    check_versions(versions)
    return read(tuple(slice(*edges) for edges in block_info[None]["array-location"]))


def _read_partition(read: Callable[[Key], object], versions: FileVersions, key: Key) -> object:
    check_versions(versions)
    return read(key)
