"""Parsing of paths and URLs, and expansion of globs and directories into lists of files."""

import glob
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from natsort import natsorted

from chunkpca._storage.location import LocalPath, Location, PathLike, redact_urls, strip_credentials

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# Spark and Hadoop write files such as _SUCCESS and .part-0.crc next to the data. Excel creates
# ~$NAME.xlsx while a workbook is open, and the root of an ext4 volume has an unreadable lost+found.
_HIDDEN_PREFIXES = (".", "_", "~$", "lost+found")


def is_path(data: object) -> bool:
    """Return whether `data` is a path, a URL or a `Location`."""
    return isinstance(data, str | os.PathLike | Location)


def is_url(path: str) -> bool:
    """Return whether `path` has a scheme and is not the name of a local file."""
    return "://" in path and not os.path.lexists(path)


def is_pipe(path: object) -> bool:
    """Return whether `path` is a named pipe, or "-" for standard input."""
    with suppress(OSError):  # A long URL is not a valid file name.
        return isinstance(path, str | os.PathLike) and (path == "-" or Path(path).is_fifo())
    return False


def format_path(path: str) -> str:
    """Return a path or URL for display, without user, password and query."""
    return strip_credentials(path).removeprefix("file://") if is_url(path) else path


def parse_location(
    path: PathLike | Location, storage_options: Mapping[str, object] | None = None
) -> Location:
    """Return the location of a path or URL, which need not exist. Globs are not expanded."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if not is_url(text):
        if (scheme := re.match(r"\w{2,}:/", text)) and not LocalPath.from_path(scheme[0]).exists():
            raise FileNotFoundError(
                f"{redact_urls(text)} is a URL in a `pathlib.Path`. Pass it as a string."
            )
        return LocalPath.from_path(text)
    if file_url := re.fullmatch(r"file://(?:localhost(?=/))?(.*)", text, re.DOTALL):
        return LocalPath.from_path(unquote(file_url[1]))
    from chunkpca._storage.url import Url

    url = Url.parse(text, storage_options or {})
    return url.to_local_path() or url


def expand_path(
    path: PathLike | Location, storage_options: Mapping[str, object] | None = None
) -> list[Location]:
    """Expand a file, directory or glob into files and zarr stores, in natural sort order."""
    if isinstance(path, Location):
        return [path]
    if path == "-":
        return [_copy_standard_input(sys.stdin.buffer)]
    location = parse_location(path, storage_options)
    is_glob = glob.has_magic(str(location))
    if not location.can_list and "*" in str(location):
        raise ValueError(f"An HTTP server cannot expand the glob {location}. Pass a list of URLs.")
    if not location.can_list or (_has_store_suffix(location) and not is_glob):
        return [location]
    if matches := expand_glob(location):
        return list(dict.fromkeys(file for match in matches for file in _walk_files(match)))
    if location.is_remote:
        problem = f"Nothing matches {location}" if is_glob else f"{location} does not exist"
        raise FileNotFoundError(f"{problem}. Check the bucket and the path.")
    problem = "No file matches" if glob.has_magic(str(path)) else "There is no file or directory"
    name = redact_urls(str(path))
    raise FileNotFoundError(f"{problem} {name!r}. Check the path and the working directory.")


def expand_glob(pattern: Location) -> list[Location]:
    """Return the matches of `pattern`. A path component that exists is taken literally."""
    if pattern.exists():
        return [pattern]
    if not glob.has_magic(str(pattern)) or pattern.parent == pattern:
        return []
    matches: list[Location] = []
    for directory in expand_glob(pattern.parent):
        if not directory.is_directory():
            continue
        if pattern.name == "**":
            matches += _walk_directories(directory)
        elif (literal := directory.join(pattern.name)).exists():
            matches.append(literal)
        elif glob.has_magic(pattern.name):
            matches += _list_visible(directory, pattern.name)
    return natsorted(matches, key=str)


def _walk_directories(directory: Location) -> Iterator[Location]:
    yield directory
    for entry in _list_visible(directory):
        if entry.is_directory() and not _is_zarr_store(entry):
            yield from _walk_directories(entry)


def _walk_files(location: Location) -> Iterator[Location]:
    if is_pipe(location):
        with location.open() as stream:
            yield _copy_pipe(stream, str(location))
    elif not location.is_directory() or _is_zarr_store(location):
        yield location
    else:
        for entry in _list_visible(location):
            yield from _walk_files(entry)


def _list_visible(directory: Location, pattern: str = "*") -> list[Location]:
    """List the entries that match `pattern`, without hidden ones unless it selects those."""
    entries = [entry for entry in directory.list_directory() if fnmatch(entry.name, pattern)]
    if pattern.startswith(_HIDDEN_PREFIXES):
        return natsorted(entries, key=str)
    visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN_PREFIXES)]
    suffixes = {entry.suffix for entry in visible} - {""}
    for entry in entries:
        if entry.name.startswith("_") and entry.suffix in suffixes:
            message = f"{entry} is skipped, because its name starts with an underscore."
            warnings.warn(f"{message} To read it, pass a list of the files.", stacklevel=1)
    return natsorted(visible, key=str)


def _is_zarr_store(location: Location) -> bool:
    """Detect a store by its suffix or metadata file, since listing its chunks is slow."""
    return _has_store_suffix(location) or any(location.join(name).exists() for name in ZARR_MARKERS)


def _has_store_suffix(location: Location) -> bool:
    """Trust the suffix of a URL, since a bucket may permit reading but not listing."""
    return location.is_remote and location.suffix == ".zarr"


@cache
def _copy_standard_input(stream: IO[bytes]) -> Location:
    return _copy_pipe(stream, "standard input")


def _copy_pipe(stream: IO[bytes], name: str) -> Location:
    from chunkpca._storage.url import Pipe

    return Pipe.from_stream(stream, name)
