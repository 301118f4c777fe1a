"""`Provenance`: where a dataset is stored, who can read it, and whether it has changed."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from chunkpca._storage.location import MAX_CONCURRENT_REQUESTS, LocalPath, Location

FileVersions: TypeAlias = dict[Location, str | None]
"""The result of `Location.get_version` for each file or directory."""

_DELETED = "deleted"
_MAX_TRACKED_GRAPH_CHUNKS = 10_000


class StorageKind(Enum):
    """How the blocks of a dataset can be accessed."""

    MEMORY = auto()
    FILES = auto()  # which any worker can open
    HANDLE = auto()  # an open object that only this process can read
    GRAPH = auto()  # a dask collection
    STREAM = auto()  # sequential, and can be restarted
    ITERATOR = auto()  # sequential, and can be read once


@dataclass(frozen=True, eq=False)
class Provenance:
    """The storage kind of a dataset, and its files with the versions first observed."""

    kind: StorageKind
    files: tuple[Location, ...] = ()
    token: str = ""  # identifies the contents within the files, such as a variable name
    graph: Mapping[object, object] | None = None  # defines the `keys` of the partitions
    has_unlisted_files: bool = False  # such as the chunks of a store on an HTTP server
    options: Mapping[str, object] = field(default_factory=dict)  # of `source`, for checkpoints
    versions: FileVersions = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A directory can contain very many files, so it is not listed until a pass starts.
        new_files = (file for file in self.files if file not in self.versions)
        self._record_versions(file for file in new_files if not file.is_directory())

    @classmethod
    def from_files(cls, *files: Location, token: str = "") -> "Provenance":
        """Return the provenance of data in `files`. Without any, the files count as unlisted."""
        kind = StorageKind.FILES if all(file.is_portable for file in files) else StorageKind.HANDLE
        return cls(kind, files, token, has_unlisted_files=not files)

    @classmethod
    def combine(cls, inputs: Sequence["Provenance"]) -> "Provenance":
        """Return the provenance of a dataset that reads all of `inputs`."""
        kinds = {item.kind for item in inputs}
        return cls(
            kinds.pop() if len(kinds) == 1 else StorageKind.HANDLE,
            tuple(dict.fromkeys(file for item in inputs for file in item.files)),
            " ".join(item.token for item in inputs),
            has_unlisted_files=any(item.has_unlisted_files for item in inputs),
            versions=dict(entry for item in inputs for entry in item.versions.items()),
        )

    @property
    def is_portable(self) -> bool:
        """Whether the workers of a cluster can read the partitions."""
        return self.kind in (StorageKind.FILES, StorageKind.GRAPH)

    @property
    def is_repeatable(self) -> bool:
        return self.kind is not StorageKind.ITERATOR

    @property
    def is_stream(self) -> bool:
        return self.kind in (StorageKind.STREAM, StorageKind.ITERATOR)

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.files)

    @property
    def local_paths(self) -> tuple[str, ...]:
        return tuple(str(file) for file in self.files if isinstance(file, LocalPath))

    @contextmanager
    def check_unchanged(self) -> Iterator[None]:
        """Raise `OSError` on exit if a file differs from its recorded version."""
        # A graph may read a small slice of a store that is too large to list.
        max_chunks = _MAX_TRACKED_GRAPH_CHUNKS if self.kind is StorageKind.GRAPH else math.inf
        self._record_versions(file for file in self.files if file.n_chunks <= max_chunks)
        try:
            yield
        except Exception:
            # A modified file is the likely cause, and is more informative than a decoding error.
            with suppress(ConnectionError):
                check_versions(self.versions)
            raise
        check_versions(self.versions)

    def compute_fingerprint(self) -> list[str] | None:
        """Return strings that change with the files, or None if a change could go undetected."""
        self._record_versions(self.files)
        versions = [self.versions[file] for file in self.files]
        if self.has_unlisted_files or None in versions:
            return None
        return [self.token, *map(str, self.files), *map(str, versions)]

    def _record_versions(self, files: Iterable[Location]) -> None:
        self.versions.update(_fetch_versions([file for file in files if file not in self.versions]))


def check_versions(expected: FileVersions) -> None:
    """Raise `OSError` if a file no longer has its `expected` version."""
    actual = _fetch_versions([file for file, version in expected.items() if version is not None])
    for file, version in actual.items():
        if version != expected[file]:
            change = "was deleted" if version == _DELETED else "has changed"
            raise OSError(
                f"{file} {change} since it was opened. Repeat the call when nothing writes to it."
            )


def _fetch_versions(files: Sequence[Location]) -> FileVersions:
    if sum(file.is_remote for file in files) < 2:
        return {file: _fetch_version(file) for file in files}
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return dict(zip(files, pool.map(_fetch_version, files), strict=True))


def _fetch_version(file: Location) -> str | None:
    try:
        return file.get_version()
    except FileNotFoundError:
        return _DELETED
    except PermissionError:  # A bucket may permit reading but not listing.
        return None


IN_MEMORY = Provenance(StorageKind.MEMORY)
