"""Conversion between locations and zarr stores, and the provenance of zarr arrays."""

import math
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, starmap
from posixpath import basename, commonpath, dirname
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._storage.listing import ZARR_MARKERS, format_path
from chunkpca._storage.location import (
    LocalPath,
    Location,
    format_stat,
    hash_strings,
    require_local_path,
)

if TYPE_CHECKING:
    from chunkpca._storage.url import Url

ZarrArray: TypeAlias = "zarr.Array[Any]"
Node: TypeAlias = "ZarrArray | zarr.Group"


def open_store(location: Location) -> Store:
    """Open a read-only store at `location`."""
    if location.suffix == ".zip":
        return ZipStore(require_local_path(location, "a zipped zarr store"), mode="r")
    if isinstance(location, LocalPath):
        # zarr would parse a "#" or a "?" in a string as part of a URL.
        return LocalStore(location.path, read_only=True)
    from chunkpca._formats.zarr.remote import open_url_store

    return open_url_store(cast("Url", location))


def open_node(data: object) -> Node:
    """Open the array or group that a location, a store or a zarr object refers to."""
    if isinstance(data, Store | StorePath):
        store, path = (data, "") if isinstance(data, Store) else (data.store, data.path)
        return zarr.open(_redact_store(store), mode="r", path=path)
    if isinstance(data, zarr.Array | zarr.Group):
        store = _redact_store(data.store)
        if store is data.store:
            return data
        return zarr.open(store, mode="r", path=data.path, zarr_format=data.metadata.zarr_format)
    if not isinstance(data, Location):
        raise TypeError(f"Cannot read {type(data).__name__}. Pass a zarr Array, Group or Store.")
    try:
        store = open_store(data)
        return zarr.open(
            store, mode="r", path=_find_zip_root(data) if data.suffix == ".zip" else ""
        )
    except FileNotFoundError:
        remedy = "Check the bucket and the path." if data.is_remote else "Check the path."
        raise ValueError(f"{data} is not a zarr store. {remedy}") from None
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(f"zarr cannot open {data}: {error}") from error


def _find_zip_root(location: Location) -> str:
    """Return the path of the store in a zip file, which may have archived its directory."""
    with zipfile.ZipFile(str(location)) as archive:
        paths = [dirname(name) for name in archive.namelist() if basename(name) in ZARR_MARKERS]
    return commonpath(paths) if paths else ""


def _redact_store(store: Store) -> Store:
    """Replace a remote fsspec store, whose errors quote its credentials, by one on a `Url`."""
    location = get_store_location(store) if type(store) is FsspecStore else None
    return open_store(location) if location is not None and location.is_remote else store


def open_parent_group(node: Node) -> zarr.Group | None:
    """Open the group that contains `node`, even if `node` is the root of its store."""
    store = node.store
    if not node.path:
        location = get_store_location(store)
        if location is None or location.suffix == ".zip":
            return None
        store = open_store(location.parent)
    with suppress(FileNotFoundError, PermissionError):  # Access may be limited to the node.
        version = node.metadata.zarr_format
        return zarr.open_group(store, mode="r", path=dirname(node.path), zarr_format=version)
    return None


def _unwrap_store(store: Store) -> Store:
    while isinstance(store, WrapperStore):
        store = store._store
    return store


def get_store_location(store: Store) -> Location | None:
    """Return the location of `store`, or None if it is not a file-based store."""
    store = _unwrap_store(store)
    if isinstance(store, LocalStore):
        return LocalPath.from_path(store.root)
    if isinstance(store, ZipStore):
        return LocalPath.from_path(store.path)
    if not isinstance(store, FsspecStore):
        return None
    from chunkpca._formats.zarr.remote import get_fsspec_location

    return get_fsspec_location(store)


def can_reopen(store: Store) -> bool:
    """Return whether an unpickled copy of `store` reads the same data.

    A copy of a `ZipStore` reopens its path with the original mode, and "w" truncates the file.
    """
    store = _unwrap_store(store)
    if not isinstance(store, ZipStore):
        return True
    if not store.read_only or not store.path.exists():
        return False
    handle = store._zf.fp if store._is_open else None
    return handle is None or os.path.samestat(os.fstat(handle.fileno()), store.path.stat())


def _get_node_location(node: Node) -> Location | None:
    """Return the directory of `node`, or the zip file that contains it."""
    root = get_store_location(node.store)
    return root if root is None or root.suffix == ".zip" else root.join(node.path)


def get_local_path(node: Node) -> str | None:
    """Return the directory or the zip file of `node`, if it is on a local file system."""
    location = _get_node_location(node)
    return str(location) if isinstance(location, LocalPath) else None


def get_node_name(node: Node) -> str:
    """Return the path or URL of `node` without credentials, for messages."""
    root = get_store_location(node.store)
    return format_path(str(node.store_path)) if root is None else str(root.join(node.path))


def get_metadata_name(array: ZarrArray) -> str:
    """Return the name of the metadata file of `array`."""
    return "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"


def get_file_shape(array: ZarrArray) -> tuple[int, ...] | None:
    """Return the shape of a shard, or else of a chunk. Return None if the grid is irregular."""
    try:
        return array.shards or array.chunks
    except NotImplementedError:
        return None


def get_zarr_provenance(array: ZarrArray) -> Provenance:
    """Return the provenance of `array`: its metadata file, and its directory of chunks."""
    location = _get_node_location(array)
    if isinstance(array.store, MemoryStore):
        return Provenance(StorageKind.HANDLE)
    if location is None:
        return Provenance.from_files()
    if location.suffix == ".zip" or not can_reopen(array.store):
        kind = StorageKind.FILES if can_reopen(array.store) else StorageKind.HANDLE
        return Provenance(kind, (location,), token=array.path)
    # The metadata file is listed separately, because a lazy result does not check directories.
    metadata_file = location.join(get_metadata_name(array))
    if not location.can_list:
        return Provenance(StorageKind.FILES, (metadata_file,), has_unlisted_files=True)
    if file_shape := get_file_shape(array):
        lengths = zip(array.shape, file_shape, strict=True)
        grid_shape = tuple(math.ceil(length / max(step, 1)) for length, step in lengths)
        if isinstance(location, LocalPath):
            template = array.metadata.encode_chunk_key((0,) * array.ndim).replace("0", "{}")
            location = _ArrayDirectory(location.path, template, grid_shape, math.prod(grid_shape))
        else:
            location = cast("Url", location).as_zarr_array(math.prod(grid_shape))
    return Provenance.from_files(location, metadata_file)


@dataclass(frozen=True)
class _ArrayDirectory(LocalPath):
    """A local array. Calling `stat` on each chunk key is four times as fast as listing them."""

    key_template: str = ""  # with "{}" for each chunk index
    grid_shape: tuple[int, ...] = ()
    n_chunks: int = 0

    def get_version(self) -> str:
        indices = [list(map(str, range(length))) for length in self.grid_shape]
        prefix, versions = f"{self}/", []
        for key in starmap(self.key_template.format, product(*indices)):
            try:
                versions.append(format_stat(os.stat(prefix + key)))  # noqa: PTH116 (faster)
            except OSError:
                versions.append("absent")
        return hash_strings(versions)
