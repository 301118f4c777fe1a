"""The file format of models, moments and checkpoints: an uncompressed `.npz` with a JSON header."""

import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from chunkpca._math.arrays import Array
from chunkpca._storage.listing import parse_location
from chunkpca._storage.location import Location, PathLike
from chunkpca._storage.staging import check_target, stage_output

FORMAT_VERSION = 3


def write_archive(path: PathLike | Location, kind: str, entries: Mapping[str, object]) -> None:
    """Write the arrays in `entries` as members, and the other values to the header.

    An existing file is replaced only if it is an archive of the same `kind`.
    """
    location = parse_location(path)
    check = partial(check_archive_target, location, kind)
    check()
    arrays: Any = {name: value for name, value in entries.items() if isinstance(value, np.ndarray)}
    header = {"format": f"chunkpca-{kind}", "version": FORMAT_VERSION, "arrays": list(arrays)}
    metadata = {name: value for name, value in entries.items() if name not in arrays}
    text = json.dumps(header | metadata, default=lambda value: value.tolist())
    with stage_output(location, True, check) as staging, staging.open("wb") as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def check_archive_target(
    path: PathLike | Location, kind: str, overwrite: bool = True, inputs: Iterable[Location] = ()
) -> None:
    """Raise if the overwrite rule forbids writing an archive of `kind` to `path`."""
    location = parse_location(path)
    check_target(location, overwrite, inputs, kind, lambda file: read_archive_kind(file) == kind)


def read_archive_kind(path: PathLike | Location) -> str | None:
    """Return "model", "moments" or "checkpoint", or None if `path` is not an archive."""
    try:
        with parse_location(path).open() as file, zipfile.ZipFile(file) as archive:
            return str(_read_header(archive)["format"]).removeprefix("chunkpca-")
    except Exception:
        return None


@contextmanager
def open_archive(path: PathLike | Location, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the entries. An error in the `with` block is reported as a damaged file."""
    location = parse_location(path)
    with location.open() as file:
        with _translate_errors(location):
            archive = zipfile.ZipFile(file)
            header = _read_header(archive)
            format_name, version = header.pop("format"), int(header.pop("version"))
        if format_name != f"chunkpca-{kind}":
            raise ValueError(
                f"{location} is a {format_name} file; expected a chunkpca-{kind} file."
            )
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{location} has format version {version}, which is newer than this chunkpca. It "
                f"reads up to version {FORMAT_VERSION}. Upgrade chunkpca."
            )
        with _translate_errors(location):
            yield header | {name: _read_array(archive, name) for name in header["arrays"]}


@contextmanager
def _translate_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ConnectionError):
        raise
    except Exception as error:  # zipfile, json and NumPy raise many types for a corrupt file.
        raise ValueError(f"{location} is damaged, or is not a chunkpca file: {error}") from None


def _read_header(archive: zipfile.ZipFile) -> dict[str, Any]:
    return dict(json.loads(_read_array(archive, "header").tobytes()))


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read a member. Its declared size is verified first, to bound the allocation."""
    member = archive.getinfo(f"{name}.npy")
    assert archive.fp is not None
    if member.file_size > archive.fp.seek(0, os.SEEK_END):
        raise ValueError(f"{name} declares {member.file_size} bytes, more than the file has")
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError(f"{name} is not in version 1.0 of the npy format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{name} declares shape {shape}, but has {member.file_size} bytes")
    with archive.open(member) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)
