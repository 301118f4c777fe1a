"""Reading regions of a zarr array, with errors for truncated chunks and for a deleted store.

Local chunks with common codecs are decoded in the calling thread. That saves 15% to 50% of the CPU
time of a fit, because zarr-python copies each chunk several times and runs on an event loop. All
other arrays are read through zarr-python.
"""

import math
import os
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from io import FileIO
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.abc import Codec
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.codecs import BytesCodec, ShardingCodec
from zarr.storage import LocalStore, StorePath, WrapperStore, ZipStore

from chunkpca._data.block import get_region_shape
from chunkpca._formats.zarr.store import (
    ZarrArray,
    can_reopen,
    get_file_shape,
    get_metadata_name,
    get_store_location,
)
from chunkpca._math.arrays import Array, DType, Region, find_chunk_overlaps, to_array_range

_SUPPORTED_CODECS = {"zstd", "blosc", "gzip", "zlib", "lz4", "crc32c"}
_IN_PLACE_CODECS = {"zstd", "blosc", "lz4"}
_MIN_IN_PLACE_BYTES = 2**18
_SENTINEL = np.frombuffer(b"chunkpca sentinel", np.uint8)
_ABSENT_CHUNK = 2**64 - 1  # the offset and the length of an absent chunk in a shard index
_BLOSC_HEADER_BYTES = 16


def create_checked_reader(array: ZarrArray, name: str) -> Callable[[Region], Array]:
    """Return a function that reads a region through zarr-python, and validates the chunks."""
    store = _CheckedStore(array.store)
    metadata: Any = array.metadata
    last_codec = metadata.codecs[-1] if metadata.zarr_format == 3 else metadata.compressor
    store.is_blosc = "Blosc" in type(last_codec).__name__
    if isinstance(last_codec, ShardingCodec) and (shard_shape := get_file_shape(array)):
        configuration: Any = last_codec.to_dict()["configuration"]
        is_raw_index = last_codec.index_codecs[0] == BytesCodec(endian="little")
        if is_raw_index and configuration["index_location"] == "start":
            store.leading_index_length = math.prod(shard_shape) // math.prod(last_codec.chunk_shape)
    location = get_store_location(array.store)
    if location is None or location.is_remote:
        store.metadata_key = (array.store_path / get_metadata_name(array)).path
    checked_array: ZarrArray = zarr.Array(zarr.AsyncArray(metadata, StorePath(store, array.path)))
    return partial(_read_checked, checked_array, name)


class _CheckedStore(WrapperStore[Store]):
    """Raises for stored values that zarr-python would misread, or treat as absent."""

    is_blosc = False
    leading_index_length = 0  # the number of chunks in a shard, if its index is at its start
    metadata_key: str | None = None  # if the store is not a local directory

    def __getstate__(self) -> dict[str, object]:
        if not can_reopen(self):
            raise TypeError("This open ZipStore cannot be sent to another process. Pass its path.")
        if type(self._store) is ZipStore:  # A worker may have another working directory.
            return vars(self) | {"_store": ZipStore(self._store.path.absolute(), mode="r")}
        return vars(self)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await self._store.get(key, prototype, byte_range)
        if data is None:
            # In a deleted store, every chunk would be absent and read as the fill value.
            if self.metadata_key and await self._store.get(self.metadata_key, prototype) is None:
                raise FileNotFoundError("the store is gone")
            return None
        min_bytes = 1
        if isinstance(byte_range, RangeByteRequest):
            min_bytes = byte_range.end - byte_range.start
        elif byte_range is None and self.leading_index_length:
            min_bytes = _compute_shard_size(data.as_numpy_array(), self.leading_index_length)
        if len(data) < min_bytes:
            raise ValueError("it is truncated")
        if self.is_blosc and byte_range is None:
            _check_blosc(data.as_numpy_array())
        return data


def _compute_shard_size(data: Array, chunk_count: int) -> int:
    """Return the size in bytes that the index at the start of a shard implies."""
    if len(data) < 16 * chunk_count:
        return 16 * chunk_count
    ranges = np.frombuffer(data, "<u8", 2 * chunk_count).reshape(chunk_count, 2)
    return int(ranges[ranges[:, 0] != _ABSENT_CHUNK].sum(axis=1).max(initial=0))


def _check_blosc(data: Array) -> None:
    """Raise if `data` is shorter than its header declares. Blosc would read past its end."""
    if len(data) < _BLOSC_HEADER_BYTES or int.from_bytes(bytes(data[12:16]), "little") > len(data):
        raise ValueError("it is truncated")


def _read_checked(array: ZarrArray, name: str, region: Region) -> Array:
    try:
        return _read_region(array, region)
    except (MemoryError, ConnectionError, PermissionError):
        raise
    except Exception as error:
        failure = error
    # zarr-python does not report which chunk failed, so read the chunks one by one.
    file_shape = get_file_shape(array)
    if file_shape is None:
        raise _create_chunk_error(f"in {name}", failure) from failure
    for index, in_file, _ in find_chunk_overlaps(region, file_shape):
        try:
            _read_region(array, tuple(map(to_array_range, in_file, index, file_shape)))
        except Exception as error:
            key = array.metadata.encode_chunk_key(index)
            raise _create_chunk_error(f"{name}/{key}", error) from error
    raise failure


def _read_region(array: ZarrArray, region: Region) -> Array:
    try:
        return np.asarray(array[region])
    except ExceptionGroup as group:  # The chunks of a shard are fetched concurrently.
        raise group.exceptions[0] from None


def _create_chunk_error(chunk: str, cause: Exception) -> OSError:
    return OSError(f"The chunk {chunk} is damaged or cannot be read: {cause}")


@dataclass(frozen=True)
class _CodecPipeline:
    """The encoding of an array: a permutation of its axes, followed by bytes-to-bytes codecs."""

    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    codecs: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def decode(self, data: Array) -> Array:
        for position, name in reversed(list(enumerate(self.codecs))):
            if name == "blosc":
                _check_blosc(data)
            if position == 0 and name in _IN_PLACE_CODECS and self.nbytes >= _MIN_IN_PLACE_BYTES:
                data = _decode_in_place(_get_codec(name), data, self.nbytes)
            else:
                data = np.frombuffer(_get_codec(name).decode(data), np.uint8)
        if len(data) != self.nbytes:
            raise ValueError(f"it holds {len(data)} bytes instead of {self.nbytes}")
        stored = np.frombuffer(data, self.dtype).reshape([self.shape[axis] for axis in self.order])
        return stored.transpose(sorted(range(len(self.order)), key=self.order.__getitem__))


@dataclass(frozen=True)
class _LocalDecoder:
    directory: str
    encode_key: Callable[[tuple[int, ...]], str]
    fill_value: object
    file_shape: tuple[int, ...]  # of a shard, or else of a chunk
    chunk: _CodecPipeline
    shard_index: _CodecPipeline | None = None
    is_index_first: bool = False

    def __call__(self, region: Region) -> Array:
        if not Path(self.directory).is_dir():
            # Otherwise every chunk would be absent and read as the fill value.
            raise FileNotFoundError(f"{self.directory} is gone, or is not on this machine.")
        overlaps = find_chunk_overlaps(region, self.file_shape)
        values = None
        for index, in_file, in_region in overlaps:
            path = f"{self.directory}/{self.encode_key(index)}"
            try:
                with _open_chunk_file(path) or nullcontext() as file:
                    if len(overlaps) == 1 and file is not None and self.shard_index is None:
                        return self.chunk.decode(_read_bytes(file))[in_file]
                    values = self._allocate(region) if values is None else values
                    self._read_into(values[in_region], file, in_file)
            except (ValueError, RuntimeError, OSError, EOFError, zlib.error) as error:
                raise _create_chunk_error(path, error) from error
        return self._allocate(region) if values is None else values

    def _allocate(self, region: Region) -> Array:
        """Allocate an array in the memory order of the chunks, which makes copies contiguous."""
        shape, order = get_region_shape(region), self.chunk.order
        return np.empty([shape[axis] for axis in order], self.chunk.dtype).transpose(
            np.argsort(order)
        )

    def _read_into(self, out: Array, file: FileIO | None, region: Region) -> None:
        """Decode `region` of a chunk or a shard into `out`."""
        index = self.shard_index
        if file is None or index is None:
            out[...] = (
                self.fill_value if file is None else self.chunk.decode(_read_bytes(file))[region]
            )
            return
        index_bytes = index.nbytes + 4 * len(index.codecs)  # A checksum adds four bytes.
        index_offset = 0 if self.is_index_first else file.seek(0, os.SEEK_END) - index_bytes
        ranges = index.decode(_read_bytes(file, index_offset, index_bytes))
        for chunk_index, in_chunk, in_out in find_chunk_overlaps(region, self.chunk.shape):
            offset, length = ranges[chunk_index].tolist()
            if offset == length == _ABSENT_CHUNK:
                out[in_out] = self.fill_value
            else:
                out[in_out] = self.chunk.decode(_read_bytes(file, offset, length))[in_chunk]


def create_local_decoder(array: ZarrArray) -> Callable[[Region], Array] | None:
    """Return a function that reads a region directly, or None if `array` requires zarr-python."""
    dtype, metadata = np.dtype(array.dtype), array.metadata
    if type(array.store) is not LocalStore or dtype.kind not in "biuf" or not array.ndim:
        return None
    directory = str((array.store.root / array.path).absolute())
    create = partial(_LocalDecoder, directory, metadata.encode_chunk_key, metadata.fill_value or 0)
    if metadata.zarr_format == 2:
        names = () if metadata.compressor is None else (metadata.compressor.codec_id,)
        if metadata.filters or not _SUPPORTED_CODECS.issuperset(names) or "crc32c" in names:
            return None
        order = tuple(range(array.ndim))[:: -1 if metadata.order == "F" else 1]
        return create(array.chunks, _CodecPipeline(dtype, array.chunks, order, names))

    codecs: Any = metadata.to_dict()["codecs"]
    if len(codecs) > 1 or codecs[0]["name"] != "sharding_indexed":
        chunk = _parse_codecs(codecs, dtype, array.chunks)
        return None if chunk is None else create(array.chunks, chunk)
    sharding = codecs[0]["configuration"]
    shard_shape = array.shards or array.chunks
    index_shape = (*np.floor_divide(shard_shape, array.chunks).tolist(), 2)
    chunk = _parse_codecs(sharding["codecs"], dtype, array.chunks)
    index = _parse_codecs(sharding["index_codecs"], np.dtype(np.uint64), index_shape)
    if chunk is None or index is None:
        return None
    return create(shard_shape, chunk, index, sharding["index_location"] == "start")


def _parse_codecs(codecs: Any, dtype: DType, shape: tuple[int, ...]) -> _CodecPipeline | None:
    """Parse zarr v3 codec metadata. Return None if a codec is not supported."""
    order, names = tuple(range(len(shape))), []
    for codec in codecs:
        configuration = codec.get("configuration", {})
        if codec["name"] == "transpose":
            order = tuple(order[axis] for axis in configuration["order"])
        elif codec["name"] == "bytes":
            dtype = dtype.newbyteorder(">" if configuration.get("endian") == "big" else "<")
        elif codec["name"] in _SUPPORTED_CODECS:
            names.append(codec["name"])
        else:
            return None
    return _CodecPipeline(dtype, shape, order, tuple(names))


@cache
def _get_codec(name: str) -> Codec:
    return numcodecs.get_codec({"id": name})


def _decode_in_place(codec: Codec, data: Array, size: int) -> Array:
    """Decode into a NumPy buffer, which is much faster to allocate than a large bytes object."""
    decoded = np.empty(size, np.uint8)
    # A codec does not report how many bytes it wrote.
    decoded[-_SENTINEL.size :] = _SENTINEL
    codec.decode(data, out=decoded)
    if np.array_equal(decoded[-_SENTINEL.size :], _SENTINEL):
        raise ValueError(f"it holds fewer than {size} bytes")
    return decoded


def _open_chunk_file(path: str) -> FileIO | None:
    try:
        return FileIO(path)
    except FileNotFoundError:
        return None


def _read_bytes(file: FileIO, offset: int = 0, length: int | None = None) -> Array:
    """Read a byte range, by default the entire file. A memory map could raise SIGBUS."""
    file_size = os.fstat(file.fileno()).st_size
    if offset < 0 or offset + (length or 0) > file_size:
        raise ValueError("it is truncated")
    if length is not None:
        file.seek(offset)
    # Filling a NumPy buffer takes half as long as filling a bytes object.
    data = remaining = np.empty(file_size if length is None else length, np.uint8)
    while remaining.size:
        count = file.readinto(remaining.data)
        if not count:
            raise ValueError("it is truncated")
        remaining = remaining[count:]
    return data
