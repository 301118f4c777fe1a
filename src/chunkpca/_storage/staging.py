"""Safe replacement of outputs: the overwrite rule, write locks, and atomic commits.

An input is never overwritten. A dask graph, a callable or an array in memory can depend on files
that are not known here, so no other file is replaced either, unless it is a previous output.
"""

import ctypes
import glob
import operator
import os
import shutil
import socket
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, cast

import psutil

from chunkpca._storage.location import LocalPath, Location

if TYPE_CHECKING:
    from chunkpca._storage.url import Url

_ACL_ATTRIBUTE = "system.posix_acl_access"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # RENAME_SWAP on macOS
_LOCK_RETRY_DELAY = 0.5  # seconds

_held_locks: ContextVar[tuple[Location, ...]] = ContextVar("held_locks", default=())


def check_target(
    target: Location,
    overwrite: bool,
    inputs: Iterable[Location],
    kind: str,
    is_previous_output: Callable[[Location], bool],
) -> None:
    """Raise if the overwrite rule forbids writing to `target`. `kind` names the output."""
    check_disjoint(target, inputs)
    target.check_parent()
    if not target.exists():
        return
    if not overwrite:
        raise FileExistsError(f"{target} already exists. Use another path, or overwrite=True.")
    if not (_is_empty_file(target) or is_previous_output(target)):
        raise FileExistsError(
            f"{target} is not overwritten, because it holds no chunkpca {kind}, or more than that. "
            "Use another path, or remove it yourself."
        )
    if isinstance(target, LocalPath) and target.is_directory() and not os.access(target, os.W_OK):
        raise PermissionError(f"The directory {target} is read-only. Use another path, or chmod.")


def check_disjoint(target: Location, inputs: Iterable[Location]) -> None:
    """Raise if `target` is one of `inputs`, contains one or is contained in one."""
    for location in inputs:
        if _contains(location, target) or _contains(target, location):
            raise ValueError(f"{target} overlaps the input {location}. Write to another path.")


def read_signature(location: Location, length: int) -> bytes:
    """Return the first `length` bytes of a file, or no bytes for a directory."""
    if location.is_directory():
        return b""
    with location.open() as file:
        return file.read(length)


def _is_empty_file(location: Location) -> bool:
    """Detect a placeholder, such as `tempfile` creates."""
    is_local_file = isinstance(location, LocalPath) and location.path.is_file()
    return is_local_file and Path(str(location)).stat().st_size == 0


def _contains(outer: Location, inner: Location) -> bool:
    if not (isinstance(inner, LocalPath) and isinstance(outer, LocalPath)):
        return f"{inner}/".startswith(f"{outer}/")
    # Compare inodes: links, mounts and case-insensitive names give one file several paths.
    path = inner.path.resolve()
    for ancestor in (path, *path.parents):
        with suppress(OSError, ValueError):
            if ancestor.samefile(outer.path):
                return True
    return False


@contextmanager
def lock_location(location: Location) -> Iterator[None]:
    """Hold the reentrant write lock of `location`.

    Block while another writer holds the lock of a local path. Raise `FileExistsError` while
    another writer holds the lock of a URL.
    """
    if isinstance(location, LocalPath):
        location = LocalPath(location.path.resolve())
    lock = location.parent.join(f".{location.name}.lock")
    if lock in _held_locks.get():
        yield
        return
    location.check_parent()  # filelock would create a missing directory.
    with _lock_file(lock.path) if isinstance(lock, LocalPath) else _lock_object(cast("Url", lock)):
        token = _held_locks.set((*_held_locks.get(), lock))
        try:
            yield
        finally:
            _held_locks.reset(token)


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    from filelock import FileLock  # Slow to import.

    # Every user who can write to the directory must be able to open the lock file.
    lock = FileLock(path, mode=0o666)
    try:
        lock.acquire()
    except PermissionError:  # Another user has created the file, but has not yet set its mode.
        time.sleep(_LOCK_RETRY_DELAY)
        lock.acquire()
    try:
        yield
    finally:
        # filelock retries if it acquires an unlinked file. On Windows it unlinks by itself.
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def _lock_object(lock: "Url") -> Iterator[None]:
    """Create `lock` with a conditional write, replacing that of a dead process on this host."""
    hostname = socket.gethostname()
    with suppress(FileNotFoundError):
        owner_hostname, _, owner_pid = lock.read().decode().rpartition(" ")
        if owner_hostname == hostname and not psutil.pid_exists(int(owner_pid)):
            lock.remove()
    try:
        lock.write(f"{hostname} {os.getpid()}".encode(), overwrite=False)
    except FileExistsError:
        raise FileExistsError(
            f"Another writer holds the lock {lock}. Retry when it has finished, or delete the "
            "lock if its process was killed."
        ) from None
    try:
        yield
    finally:
        lock.remove()


@contextmanager
def stage_output(target: Location, overwrite: bool, check: Callable[[], None]) -> Iterator[Path]:
    """Yield a local path for a file or directory that becomes `target` if no error is raised.

    `check` raises if `target` must not be replaced. It is called just before the commit, which for
    a local path holds the lock. A file for a URL is uploaded in one request. A directory for a URL
    is left to the caller, because the safe upload order depends on the format.
    """
    is_local = isinstance(target, LocalPath)
    path = Path(str(target)).resolve() if is_local else Path(tempfile.gettempdir(), "chunkpca")
    prefix = f".{path.name}.{socket.gethostname()}."
    _remove_stale_directories(path.parent, prefix)
    directory = path.with_name(f"{prefix}{os.getpid()}.{uuid.uuid4().hex[:8]}.partial")
    staging = directory / "result"
    try:
        # The staged data is no more accessible than `target`.
        is_replacement = is_local and path.exists()
        directory.mkdir(mode=0o700 if is_replacement or not is_local else 0o777)
        if is_replacement:
            _copy_permissions(path, directory)
        yield staging
        if is_local:
            if staging.is_file():
                with staging.open("rb+") as file:
                    os.fsync(file.fileno())
            with lock_location(target):
                check()
                _replace_path(staging, path)
        elif staging.is_file():
            check()
            cast("Url", target).upload(staging, overwrite)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_stale_directories(parent: Path, prefix: str) -> None:
    """Remove the staging directories of dead processes on this host."""
    for directory in parent.glob(f"{glob.escape(prefix)}*.partial"):
        pid = directory.name.removeprefix(prefix).partition(".")[0]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(directory, ignore_errors=True)


def _replace_path(staging: Path, target: Path) -> None:
    if target.exists():
        _copy_tree_permissions(target, staging)
    if target.is_dir():
        _exchange_directories(staging, target)
        return
    if staging.is_dir():
        target.unlink(missing_ok=True)  # A directory cannot be renamed over an empty file.
    staging.replace(target)


def _exchange_directories(staging: Path, target: Path) -> None:
    """Exchange two directories: atomically if the system can, and otherwise by three renames."""
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    first, second, status = os.fsencode(staging), os.fsencode(target), None
    if libc and hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    elif libc and hasattr(libc, "renamex_np"):
        status = libc.renamex_np(first, second, _RENAME_EXCHANGE)
    if status == 0:
        return
    # The backup is outside the staging directory, so that it survives if the process is killed.
    backup = target.rename(staging.parent.with_suffix(".old"))
    try:
        staging.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    backup.rename(staging)


def _copy_tree_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the permissions of `source`.

    In a directory, each file gets the mode bits that all files of `source` have in common, and
    each subdirectory those of all subdirectories.
    """
    for has_type in (Path.is_file, Path.is_dir):
        if modes := [path.stat().st_mode for path in filter(has_type, source.rglob("*"))]:
            common_mode = reduce(operator.and_, modes)
            for path in filter(has_type, destination.rglob("*")):
                _copy_permissions(source, path, common_mode)
    _copy_permissions(source, destination)


def _copy_permissions(source: Path, destination: Path, mode: int | None = None) -> None:
    """Copy the owner, group, ACL and mode of `source` where permitted, or `mode` if set."""
    expected, actual = source.stat(), destination.stat()
    mode = expected.st_mode if mode is None else mode
    if stat.S_ISDIR(actual.st_mode) and not stat.S_ISDIR(mode):
        mode |= stat.S_IRWXU | (mode & 0o044) >> 2  # Read permission implies search permission.
    if expected.st_gid != actual.st_gid:
        try:
            os.chown(destination, -1, expected.st_gid)
        except OSError:  # The group differs, so it must not get more permissions than others.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if expected.st_uid != actual.st_uid:
        with suppress(OSError):
            os.chown(destination, expected.st_uid, -1)
    if sys.platform == "linux":
        # Both calls fail where there is no ACL.
        with suppress(OSError):
            os.removexattr(destination, _ACL_ATTRIBUTE)
        with suppress(OSError):
            os.setxattr(destination, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
    # File systems with fixed modes reject chmod.
    if stat.S_IMODE(mode) != stat.S_IMODE(destination.stat().st_mode):
        destination.chmod(stat.S_IMODE(mode))
