"""`Location`, the interface of local paths and URLs, and its local implementation.

Local paths do not go through fsspec, whose import takes longer than a small fit.
"""

import hashlib
import os
import posixpath
import re
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Self, TypeAlias

import numpy as np

from chunkpca._math.arrays import Array

PathLike: TypeAlias = str | os.PathLike[str]

MAX_CONCURRENT_REQUESTS = 16

# A password may contain a slash, as an S3 secret does. Digits after the colon are a port.
USERINFO_PATTERN = re.compile(r"://([^/?]*|[^/:?]*:(?!:|\d+[/?])[^@]*)@")
# The text after the scheme, without trailing punctuation. `pathlib` collapses "//" to "/".
_URL_PATTERN = re.compile(r"""(?<=\w\w)://?(\S+?)(?=['")\].,]*(?:\s|$))""")

_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 2**13


def strip_credentials(url: str) -> str:
    """Remove the user, password and query from `url`."""
    return USERINFO_PATTERN.sub("://", url).partition("?")[0]


def redact_urls(text: str) -> str:
    """Remove the user, password and query from every URL in `text`."""
    return _URL_PATTERN.sub(lambda match: strip_credentials(f"://{match[1]}"), text)


class Location(ABC):
    """A file or directory, which need not exist. Its `str` contains no credentials."""

    is_remote = False
    is_portable = True  # whether other processes can open it
    can_list = True  # False on an HTTP server
    n_chunks = 0  # if it is known to be the directory of a zarr array

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def join(self, name: str) -> Self: ...

    @abstractmethod
    def list_directory(self) -> list[Self]: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_directory(self) -> bool: ...

    @abstractmethod
    def get_version(self) -> str | None:
        """Return a token that changes with the file or any file below it, or None if unknown."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open the file for reading."""

    @abstractmethod
    def read_ranges(self, offsets: Sequence[int], length: int) -> Array:
        """Return one row of `length` bytes per offset. Raise `OSError` if the file is too short."""

    @abstractmethod
    def check_parent(self) -> None:
        """Raise if the bucket or the parent directory is absent or not writable."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Create or replace the file, and create its parent directories."""

    @abstractmethod
    def upload(self, source: Path) -> None:
        """Create or replace the file with a copy of the local file `source`."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file or the directory tree, if it exists."""


@dataclass(frozen=True)
class LocalPath(Location):
    """A location in the local file system."""

    path: Path  # absolute, so that it is independent of a worker's working directory

    @classmethod
    def from_path(cls, path: PathLike) -> Self:
        return cls(Path(path).expanduser().absolute())

    def __str__(self) -> str:
        return str(self.path)

    __fspath__ = __str__

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def join(self, name: str) -> Self:
        return type(self)(self.path / name)

    def list_directory(self) -> list[Self]:
        # A symbolic link to an ancestor is skipped, because it would recurse infinitely.
        resolved = self.path.resolve()
        return [
            type(self)(entry)
            for entry in self.path.iterdir()
            if not (entry.is_symlink() and resolved.is_relative_to(os.path.realpath(entry)))
        ]

    def exists(self) -> bool:
        return self.path.exists()

    def is_directory(self) -> bool:
        return self.path.is_dir()

    def get_version(self) -> str:
        if self.is_directory():
            return hash_strings(sorted(_stat_tree(str(self))))
        status = self.path.stat()
        checksum = _compute_sample_checksum(self.path, status.st_size, status.st_ctime_ns)
        return f"{format_stat(status)} {checksum}"

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def read_ranges(self, offsets: Sequence[int], length: int) -> Array:
        # A memory map would save this copy, but causes SIGBUS if the file is truncated.
        buffers = np.empty((len(offsets), length), np.uint8)
        with self.path.open("rb") as file:
            for offset, buffer in zip(offsets, buffers, strict=True):
                file.seek(offset)
                if file.readinto(buffer.data) < length:
                    raise OSError(f"{self} is truncated.")
        return buffers

    def check_parent(self) -> None:
        directory = self.path.resolve().parent
        if not directory.is_dir():
            raise FileNotFoundError(f"The directory {self.parent} does not exist. Create it first.")
        if not os.access(directory, os.W_OK):
            raise PermissionError(f"The directory {directory} is not writable. Use another path.")

    def write(self, data: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(data)

    def upload(self, source: Path) -> None:
        shutil.copyfile(source, self.path)

    def remove(self) -> None:
        if self.is_directory():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


def require_local_path(location: Location, format_name: str) -> str:
    """Return the path of `location`, for a format whose library opens only local files."""
    if not isinstance(location, LocalPath):
        raise ValueError(
            f"{location} is {format_name}, which is not read by URL or from a pipe. "
            "Save it to a local file first."
        )
    return str(location)


def hash_strings(strings: Iterable[str]) -> str:
    """Return the SHA-256 digest of `strings`."""
    return hashlib.sha256("\0".join(strings).encode(errors="surrogateescape")).hexdigest()


def format_stat(status: os.stat_result) -> str:
    """Identify a version of a file.

    The ctime is omitted, since chmod and link change it. The inode number is omitted, since FUSE
    and FAT file systems reassign it, and it can differ between the hosts of a cluster.
    """
    return f"{status.st_size} {status.st_mtime_ns}"


def _stat_tree(directory: str) -> Iterator[str]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _stat_tree(entry.path)
            else:
                yield f"{entry.path} {format_stat(entry.stat())}"


@lru_cache(maxsize=2**14)
def _compute_sample_checksum(path: Path, size: int, ctime_ns: int) -> int:
    """Checksum evenly spaced ranges, to detect a rewrite that restores the mtime.

    `ctime_ns` only invalidates the cache.
    """
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // _SAMPLE_COUNT, _SAMPLE_BYTES)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum
