"""Remote zarr stores that read through `Url`, which retries requests and redacts credentials."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from fsspec.asyn import AsyncFileSystem
from zarr.storage import FsspecStore

from chunkpca._storage.location import LocalPath, Location
from chunkpca._storage.url import Url

Result = TypeVar("Result")

_MAX_REQUESTS = 64


def open_url_store(url: Url) -> FsspecStore:
    """Open a read-only store at `url`."""
    return FsspecStore(_UrlFileSystem(url), read_only=True, path=url.path)


def get_fsspec_location(store: FsspecStore) -> Location:
    """Return the location of a store from `open_url_store`, or of one that the user opened."""
    filesystem = getattr(store.fs, "sync_fs", store.fs)
    if isinstance(filesystem, _UrlFileSystem):
        return filesystem.url.with_path(store.path)
    if "local" in filesystem.protocol:
        return LocalPath.from_path(store.path)
    options = {**filesystem.storage_options, "asynchronous": False}
    if store.path.startswith(("http://", "https://")):
        return Url.parse(store.path, options)
    if filesystem.async_impl:
        filesystem = type(filesystem)(*filesystem.storage_args, **options)
    return Url(filesystem, store.path.rstrip("/"))


class _UrlFileSystem(AsyncFileSystem):  # type: ignore[misc]
    """The read methods of fsspec's asynchronous interface that `FsspecStore` calls."""

    cachable = False

    def __init__(self, url: Url) -> None:
        super().__init__(asynchronous=True)
        self.url = url

    async def _cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        return await _run_in_thread(self.url.with_path(path).read, start or 0, end)

    async def _exists(self, path: str) -> bool:
        return await _run_in_thread(self.url.with_path(path).exists)

    async def _ls(self, path: str, detail: bool = False) -> list[str]:
        return await self._list_paths(path, "ls")

    async def _find(self, path: str, **options: object) -> list[str]:
        return await self._list_paths(path, "find")

    async def _list_paths(self, path: str, method: str) -> list[str]:
        if not self.url.can_list:
            raise ValueError(
                f"A web server cannot list the group {self.url}. Give the URL of an array in it, "
                "or consolidate its metadata with zarr.consolidate_metadata."
            )
        entries = await _run_in_thread(self.url.with_path(path).list_entries, method)
        return [entry.path for entry in entries]


async def _run_in_thread(function: Callable[..., Result], *args: object) -> Result:
    # The event loop's default executor has few threads, and zarr needs them for decoding.
    return await asyncio.wrap_future(_get_executor(os.getpid()).submit(function, *args))


@cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """Return one thread pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_REQUESTS, "chunkpca-request")
