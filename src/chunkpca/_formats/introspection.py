"""Discovery of the files that back another library's objects, so that they are not overwritten.

Lazy arrays and dask graphs have no common API that lists their files. They can be sent to other
processes, however, so their pickled state names the files. The search is best effort.
"""

import gc
import mmap
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from chunkpca._data.dataset import Dataset
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._storage.location import LocalPath, Location


def find_memmap(array: object) -> "np.memmap[Any, Any] | None":
    """Return the memmap of a named file that `array` is a view of, or None."""
    # NumPy's stride tricks insert an object that is not an array into the chain of bases.
    while hasattr(array, "__array_interface__"):
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap) and array.filename:
            return array
        array = base
    return None


def get_backing_files(array: Any) -> tuple[LocalPath, ...]:
    """Return the file of a memmap view or of a `netCDF4.Variable`, and none for other objects."""
    if isinstance(array, np.ndarray) and (memmap := find_memmap(array)) is not None:
        return (LocalPath.from_path(memmap.filename or ""),)
    if isinstance(array, _get_imported_class("netCDF4", "Variable")):
        with suppress(OSError, RuntimeError, ValueError):  # The file is closed.
            path = LocalPath.from_path(array.group().filepath())
            return (path,) if path.exists() else ()  # It may be diskless, or remote.
    return ()


def find_provenance(*lazy_objects: object) -> Provenance:
    """Return the provenance of the local files and zarr arrays that `lazy_objects` read."""
    provenances = []
    zarr_array = _get_imported_class("zarr", "Array")
    for reference in _list_references(lazy_objects, zarr_array):
        if isinstance(reference, zarr_array):
            from chunkpca._formats.zarr.store import get_zarr_provenance

            provenances.append(get_zarr_provenance(reference))
        elif os.path.isfile(reference):  # noqa: PTH113 (accepts any string)
            provenances.append(Provenance.from_files(LocalPath.from_path(reference)))
    return Provenance.combine(provenances)


def find_unlisted_inputs(dataset: Dataset, name: str) -> list[Location]:
    """Return the locations that `dataset` reads, beyond those in its provenance.

    A string in a dask graph counts as a path only if it contains `name`.
    """
    provenance = dataset.provenance
    if provenance.kind in (StorageKind.MEMORY, StorageKind.HANDLE) and provenance.graph is None:
        return list(set(_find_wrapped_files([dataset.read, dataset.partitions])))
    locations: set[Location] = set()
    for reference in _list_references([provenance.graph], Location):
        if isinstance(reference, Location):
            locations.add(reference)
        elif name in str(reference):
            path = re.sub(r"^(\w+::)*(file|local)://", "", str(reference))
            locations.add(LocalPath.from_path(path))
    return list(locations)


def _find_wrapped_files(stack: list[object]) -> Iterator[LocalPath]:
    """Traverse in-memory objects, such as a frame around a memmap. Pickling would copy them."""
    visited = set()
    while stack:
        value = stack.pop()
        if id(value) in visited or isinstance(value, type | ModuleType | FrameType):
            continue
        visited.add(id(value))
        yield from get_backing_files(value)
        if isinstance(value, FunctionType):
            stack += value.__closure__ or ()  # Its other referents include all globals.
        else:
            stack += gc.get_referents(value)


def _list_references(objects: Iterable[object], reference_class: Any) -> list[Any]:
    """Return the paths and the instances of `reference_class` in the pickled `objects`."""
    references: list[object] = []

    class Collector(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            """Record `value`. A result other than None stops the traversal at it."""
            if isinstance(value, str):
                # A plain word, such as the name of a variable, may also be the name of a file.
                if "." in value or os.sep in value:
                    references.append(value)
            elif isinstance(value, (os.PathLike, reference_class)):
                references.append(value)
            elif files := get_backing_files(value):
                references.extend(files)
            elif not isinstance(value, np.ndarray | bytes | FunctionType):
                return None
            return 0

    collector = Collector(SimpleNamespace(write=lambda data: None), pickle.HIGHEST_PROTOCOL)
    for value in objects:
        with suppress(Exception):  # Libraries raise various errors for unpicklable objects.
            collector.dump(value)
    return references


def _get_imported_class(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or an empty tuple if `module` has not been imported."""
    return getattr(sys.modules.get(module), name, ())
