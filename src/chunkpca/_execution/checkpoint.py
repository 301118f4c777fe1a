"""Checkpoints of a fit, and the digest that ties a checkpoint to its data and settings.

A fit is a deterministic sequence of reductions. A checkpoint stores the state of each one so far.
A resumed fit runs the same code, and its reductions start from those states.
"""

import hashlib
import pickle
import sysconfig
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pkgutil import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from chunkpca._math.arrays import Array
from chunkpca._storage.archive import check_archive_target, open_archive, write_archive
from chunkpca._storage.listing import parse_location
from chunkpca._storage.location import Location, PathLike

_MIN_SAVE_INTERVAL = 1.0  # seconds
_SAVE_INTERVAL_FACTOR = 100  # times the duration of the last save, to limit the overhead to 1%
_LIBRARY_PATHS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Checkpoint:
    """The progress of the fit with the digest `identity`, loaded from and saved to `path`."""

    def __init__(self, path: PathLike, inputs: Iterable[Location], identity: str) -> None:
        self._location, self._identity = parse_location(path), identity
        self._passes: list[tuple[int, Any]] = self._load() if self._location.exists() else []
        self._pass_index = -1
        check_archive_target(self._location, "checkpoint", inputs=inputs)
        self.save()  # Fail early if the path is not writable.

    def start_pass(self) -> tuple[int, Any]:
        """Advance to the next reduction. Return its completed units of work and their state."""
        self._pass_index += 1
        if self._pass_index == len(self._passes):
            self._passes.append((0, None))
        return self._passes[self._pass_index]

    def record(self, completed: int, state: object) -> None:
        """Update the current reduction, and save if the interval has elapsed."""
        self._passes[self._pass_index] = completed, state
        if time.monotonic() >= self._next_save_time:
            self.save()

    def save(self) -> None:
        """Replace the file atomically."""
        start_time = time.monotonic()
        arrays: dict[str, Array] = {}
        header = {"identity": self._identity, "passes": _encode_state(self._passes, arrays)}
        write_archive(self._location, "checkpoint", header | arrays)
        end_time = time.monotonic()
        interval = max(_MIN_SAVE_INTERVAL, _SAVE_INTERVAL_FACTOR * (end_time - start_time))
        self._next_save_time = end_time + interval

    def remove(self) -> None:
        """Delete the file."""
        self._location.remove()

    def _load(self) -> list[tuple[int, Any]]:
        with open_archive(self._location, "checkpoint") as entries:
            if entries["identity"] == self._identity:
                return list(_decode_state(entries["passes"], entries))
        raise ValueError(
            f"The checkpoint {self._location} belongs to other data, other settings or another "
            "version of chunkpca. Repeat the original call, or delete the file to restart."
        )


def _encode_state(value: object, arrays: dict[str, Array]) -> object:
    """Encode `value` as JSON, with lists tagged by type, and add its arrays to `arrays`."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["objects", value.dtype.char, value.shape, _encode_state(list(value.flat), arrays)]
    if isinstance(value, np.ndarray | np.generic):
        name = f"array{len(arrays)}"
        arrays[name] = np.asarray(value)
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]
    if isinstance(value, tuple | list):
        tag = "tuple" if isinstance(value, tuple) else "list"
        return [tag, *(_encode_state(item, arrays) for item in value)]
    if isinstance(value, dict):
        return ["dict", *(_encode_state(item, arrays) for item in value.items())]
    if is_dataclass(value):
        arguments = {item.name: getattr(value, item.name) for item in fields(value) if item.init}
        name = f"{type(value).__module__}:{type(value).__qualname__}"
        return ["dataclass", name, _encode_state(arguments, arrays)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A checkpoint cannot store a value of type {type(value).__name__}.")


def _decode_state(encoded: object, arrays: dict[str, Array]) -> Any:
    match encoded:
        case ["objects", str(dtype), shape, items]:
            return np.array(_decode_state(items, arrays), dtype).reshape(shape)
        case ["array", str(name)]:
            return arrays[name]
        case ["scalar", str(name)]:
            return arrays[name][()]
        case [("tuple" | "list" | "dict") as tag, *items]:
            container: Any = {"tuple": tuple, "list": list, "dict": dict}[tag]
            return container(_decode_state(item, arrays) for item in items)
        case ["dataclass", str(name), arguments]:
            return _resolve_dataclass(name)(**_decode_state(arguments, arrays))
    return encoded


def _resolve_dataclass(name: str) -> type:
    """Resolve only the dataclasses of this package, so that loading a file runs no other code."""
    cls = resolve_name(name) if name.startswith("chunkpca.") and "__" not in name else None
    if isinstance(cls, type) and is_dataclass(cls) and name.startswith(f"{cls.__module__}:"):
        return cls
    raise ValueError(f"{name} is not a dataclass of chunkpca")


def compute_digest(value: object) -> str:
    """Return a digest of `value` that is stable across processes.

    A function is identified by its code, defaults, closure and globals. `dask.base.tokenize` would
    identify an importable function by its name only.
    """
    digest = hashlib.sha256()
    for token in _tokenize(value, set()):
        digest.update(hashlib.sha256(token).digest())
    return digest.hexdigest()


def _tokenize(value: object, visited: set[FunctionType]) -> Iterator[bytes | memoryview]:
    yield type(value).__qualname__.encode()
    if value is None or isinstance(value, str | bytes | int | float | slice | range | np.dtype):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype} {value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif (children := _get_children(value, visited)) is not None:
        yield str(len(children)).encode()
        for child in children:
            yield from _tokenize(child, visited)
    else:
        yield _pickle_value(value)


def _get_children(value: object, visited: set[FunctionType]) -> list[object] | None:
    """Return the values that determine a compound `value`, or None for an unknown type."""
    match value:
        case tuple() | list():
            return list(value)
        case set() | frozenset():
            return [*sorted(map(compute_digest, value))]
        case Mapping():
            return list(value.items())
        case np.ndarray():
            return [value.tolist()]
        case ModuleType():
            return [value.__name__]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return _get_function_children(value, visited)
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    if hasattr(value, "indptr"):
        return [getattr(value, name) for name in ("shape", "indptr", "indices", "data")]
    if callable(value) and isinstance(type(value).__call__, FunctionType):
        return [type(value).__call__, _pickle_value(value)]
    return None


def _get_function_children(function: FunctionType, visited: set[FunctionType]) -> list[object]:
    code = function.__code__
    if function in visited:
        return [code]
    visited.add(function)
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    # Following the globals of an installed function would traverse its entire library.
    names = () if code.co_filename.startswith(_LIBRARY_PATHS) else _list_names(code)
    used_globals = {name: function.__globals__.get(name) for name in names}
    return [code, function.__defaults__, function.__kwdefaults__, closure, used_globals]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _pickle_value(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception as error:
        raise ValueError(
            f"A step or an option uses an object of type {type(value).__name__}, which cannot be "
            "pickled, so a checkpoint cannot detect that it changed. Omit `checkpoint`."
        ) from error
