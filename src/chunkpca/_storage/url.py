"""`Url`: a location in an fsspec file system, with retries and errors that omit credentials."""

import io
import posixpath
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeVar, cast

import fsspec
import numpy as np
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array
from chunkpca._storage.location import (
    MAX_CONCURRENT_REQUESTS,
    LocalPath,
    Location,
    hash_strings,
    strip_credentials,
)

Result = TypeVar("Result")

_RETRY_DELAYS = (0.1, 0.5, 2.0)  # seconds
_TRANSIENT_STATUSES = (408, 429)
_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
_HTTP_SCHEMES = ("http://", "https://")
# The keys of fsspec's `info` that identify a version of an object, most reliable first.
_VERSION_KEYS = (
    "ETag", "etag", "generation", "CRC", "LastModified", "Last-Modified", "mtime", "created"
)  # fmt: skip
_READ_AHEAD_BYTES = 2**16
# Only asynchronous file systems are thread-safe. Others, such as tar, use one file handle.
_SYNC_FILESYSTEM_LOCK = threading.RLock()


class _FileInfo(NamedTuple):
    is_directory: bool
    size: int | None = None
    version: str | None = None


_DIRECTORY = _FileInfo(is_directory=True)


def _parse_info(info: Mapping[str, Any]) -> _FileInfo:
    if info["type"] == "directory":
        return _DIRECTORY
    size = info.get("size")
    versions = (f"{size} {info[key]}" for key in _VERSION_KEYS if info.get(key) is not None)
    return _FileInfo(False, size, next(versions, None))


@dataclass(unsafe_hash=True, repr=False)
class Url(Location):
    """A location in an fsspec file system. Only `filesystem` holds credentials."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    archive: str = ""  # the end of a chained URL, such as "::s3://bucket/data.zip"
    _info: _FileInfo | None = field(default=None, compare=False)  # cached from the last request
    n_chunks: int = field(default=0, compare=False)

    is_remote = True

    @classmethod
    def parse(cls, url: str, options: Mapping[str, object]) -> "Url":
        """Create the file system for `url`, with fsspec's storage `options`."""
        redacted = strip_credentials(url)
        if redacted.startswith(_HTTP_SCHEMES):
            http = import_optional("chunkpca._storage.http", "remote")
            create_filesystem = partial(http.create_http_filesystem, url, options)
            return cls(_call_with_retries(redacted, create_filesystem), redacted.rstrip("/"))
        filesystem, path = _call_with_retries(redacted, partial(fsspec.url_to_fs, url, **options))
        member, _, archive = redacted.partition("::")
        is_chained = archive and "://" in member
        return cls(filesystem, path.rstrip("/"), f"::{archive}" if is_chained else "")

    def __repr__(self) -> str:
        return strip_credentials(self.filesystem.unstrip_protocol(self.path)) + self.archive

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).removesuffix(self.archive))

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return not self.path.startswith(_HTTP_SCHEMES)

    @property
    def parent(self) -> "Url":
        return self.with_path(posixpath.dirname(self.path))

    def join(self, name: str) -> "Url":
        return self.with_path(posixpath.join(self.path, name))

    def with_path(self, path: str, info: _FileInfo | None = None) -> "Url":
        """Return another `path` in the same file system."""
        return Url(self.filesystem, path.rstrip("/"), self.archive, info)

    def as_zarr_array(self, n_chunks: int) -> "Url":
        """Mark the URL as an array's directory, which saves requests that may be denied."""
        return replace(self, _info=_DIRECTORY, n_chunks=n_chunks)

    def to_local_path(self) -> LocalPath | None:
        """Return the local path that this URL addresses, through any caches and prefixes."""
        filesystem, path = self.filesystem, self.path
        while isinstance(filesystem, CachingFileSystem | DirFileSystem):
            if isinstance(filesystem, DirFileSystem):
                path = posixpath.join(filesystem.path, path)
            filesystem = filesystem.fs
        return LocalPath.from_path(path) if isinstance(filesystem, LocalFileSystem) else None

    def list_directory(self) -> list["Url"]:
        return self.list_entries("ls")

    def list_entries(self, method: str) -> list["Url"]:
        """List the directory with the file system's `method`: "ls", or "find" to recurse."""
        listing = self._request(method, self.path, detail=True)
        entries = listing.values() if isinstance(listing, dict) else listing
        urls = [self.with_path(entry["name"], _parse_info(entry)) for entry in entries]
        # An empty object may represent the directory itself.
        return [url for url in urls if url.path != self.path]

    def exists(self) -> bool:
        try:
            return bool(not self.path or self._fetch_info())
        except FileNotFoundError:
            return False

    def is_directory(self) -> bool:
        return not self.path or (self._info or self._fetch_info()).is_directory

    def get_version(self) -> str | None:
        info = self._info if self._info == _DIRECTORY else self._fetch_info()
        if not info.is_directory:
            return info.version
        versions = {str(url): url._info and url._info.version for url in self.list_entries("find")}
        return hash_strings(sorted(map(str, versions.items()))) if all(versions.values()) else None

    def open(self) -> BinaryIO:
        size = (self._info or self._fetch_info()).size
        if size is None:
            raise OSError(f"The server does not report the size of {self}. Download the file.")
        return cast(BinaryIO, _BufferedFile(self, size))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Read a byte range, by default to the end. A negative `start` counts from the end."""
        if start == stop:
            return b""
        return _call_with_retries(str(self), partial(self._read_range, start, stop))

    def read_ranges(self, offsets: Sequence[int], length: int) -> Array:
        data = b"".join([self.read(offset, offset + length) for offset in offsets])
        return np.frombuffer(data, np.uint8).reshape(len(offsets), length)

    def check_parent(self) -> None:
        if not self.can_list:
            raise ValueError(f"An HTTP server cannot store {self}. Use a path or object storage.")
        bucket = self.with_path(self.path.partition("/")[0])
        with suppress(PermissionError):  # Credentials may be limited to a prefix in the bucket.
            if not bucket.exists():
                raise FileNotFoundError(f"The bucket {bucket} does not exist. Create it first.")

    def write(self, data: bytes, overwrite: bool = True) -> None:
        self._put_object("pipe_file", (self.path, data), overwrite)

    def upload(self, source: Path, overwrite: bool = True) -> None:
        self._put_object("put_file", (str(source), self.path), overwrite)

    def remove(self) -> None:
        with suppress(FileNotFoundError), ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            # fsspec's `rm` would expand a name such as "data[1]" as a glob.
            files = self.list_entries("find") if self._fetch_info().is_directory else [self]
            list(pool.map(partial(self._request, "rm_file"), [file.path for file in files]))
        self._info = None

    def _read_range(self, start: int, stop: int | None) -> bytes:
        data: bytes = self._call_filesystem("cat_file", self.path, start=start, end=stop)
        if stop is not None or start < 0:
            expected_length = (stop or 0) - start
            if len(data) != expected_length:
                raise EOFError if len(data) < expected_length else io.UnsupportedOperation
        return data

    def _put_object(self, method: str, arguments: tuple[object, ...], overwrite: bool) -> None:
        """Without `overwrite`, write conditionally, so that only one concurrent writer succeeds."""
        try:
            self._request(method, *arguments, **({} if overwrite else {"mode": "create"}))
        except NotImplementedError:  # Some S3-compatible servers reject conditional writes.
            self._request(method, *arguments)
        self._info = None

    def _fetch_info(self) -> _FileInfo:
        self._info = _parse_info(self._request("info", self.path))
        return self._info

    def _request(self, method: str, *arguments: object, **options: object) -> Any:
        self.filesystem.invalidate_cache()  # Cached listings may be stale.
        request = partial(self._call_filesystem, method, *arguments, **options)
        return _call_with_retries(str(self), request)

    def _call_filesystem(self, method: str, *arguments: object, **options: object) -> Any:
        with nullcontext() if self.filesystem.async_impl else _SYNC_FILESYSTEM_LOCK:
            return getattr(self.filesystem, method)(*arguments, **options)


class _BufferedFile(fsspec.spec.AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, url: Url, size: int) -> None:
        super().__init__(None, str(url), block_size=_READ_AHEAD_BYTES, size=size)
        self._url = url

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._url.read(start, end)


def _call_with_retries(redacted_url: str, request: Callable[[], Result]) -> Result:
    """Call `request`, retry transient failures, and translate its errors."""
    for delay in (*_RETRY_DELAYS, None):
        try:
            return request()
        except MemoryError:
            raise
        except Exception as error:
            translated = _translate_error(redacted_url, error)
        if delay is None or not isinstance(translated, ConnectionError):
            break
        time.sleep(delay)
    # Raised outside the handler, so that it is not chained to an error that quotes credentials.
    raise translated


def _translate_error(url: str, error: Exception) -> Exception:
    """Return a replacement for `error` without credentials: a `ConnectionError` if transient."""
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    response = getattr(cause, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    reason = f"HTTP {status}" if status else code or type(cause).__name__
    if isinstance(error, ImportError):
        return ImportError(f"{url} requires another package: {error} See chunkpca[remote].")
    if isinstance(error, FileExistsError) or code in _CONFLICT_CODES:
        return FileExistsError(f"{url} was created by another writer, and was not replaced.")
    if isinstance(error, NotImplementedError) or code == "NotImplemented":
        return NotImplementedError(f"The server of {url} does not support the request.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in reason:
        return PermissionError(
            f"Access to {url} was denied ({reason}). Check the credentials in "
            "`storage_options`, or pass {'anon': True} there for a public bucket."
        )
    # fsspec reports every HTTP failure as FileNotFoundError, with the actual error as its cause.
    is_not_found = code or status == 404 or isinstance(cause, FileNotFoundError)
    if isinstance(error, FileNotFoundError) and is_not_found:
        return FileNotFoundError(f"{url} does not exist. Check the bucket and the path.")
    if isinstance(error, io.UnsupportedOperation) or "support range requests" in str(error):
        return OSError(f"The server of {url} ignores range requests. Download the data.")
    if isinstance(error, EOFError) or status == 416 or code == "InvalidRange":
        return OSError(f"{url} is truncated.")
    is_client_error = status in range(400, 500) and status not in _TRANSIENT_STATUSES
    if is_client_error or isinstance(error, TypeError | ValueError) or "Validation" in reason:
        return OSError(f"Invalid request for {url} ({reason}). Check it and `storage_options`.")
    return ConnectionError(
        f"The request for {url} failed ({reason}) after {len(_RETRY_DELAYS)} retries."
    )


class Pipe(Url):
    """A seekable copy of a stream, such as standard input, in an unnamed temporary file."""

    is_remote = is_portable = False

    @classmethod
    def from_stream(cls, stream: IO[bytes], name: str) -> "Pipe":
        """Copy `stream` to its end. `name` is shown in error messages."""
        return cls(_SingleFileSystem(stream), name)

    def __repr__(self) -> str:
        return self.path


class _SingleFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    cachable = False
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        shutil.copyfileobj(stream, self._file)
        self._size = self._file.tell()

    def info(self, path: str) -> dict[str, object]:
        return {"type": "file", "size": self._size}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)
