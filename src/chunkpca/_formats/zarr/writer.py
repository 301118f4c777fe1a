"""Zarr v3 output: an array, or for a labelled result a group that also holds the coordinates."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numcodecs
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from chunkpca._data.block import Block, get_region_shape
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.schema import UNKNOWN
from chunkpca._formats import cf
from chunkpca._formats.base import create_lazy_array
from chunkpca._formats.zarr.store import open_store
from chunkpca._math.arrays import Array, Region, find_chunk_overlaps
from chunkpca._storage.location import MAX_CONCURRENT_REQUESTS, LocalPath, Location
from chunkpca._storage.url import Url

Root = TypeVar("Root", bound=Location)

_ZSTD_LEVEL = 1
_METADATA = "zarr.json"
_CHUNK_KEY = re.compile(r"(?:[^/]+/)?c(?:([./])\d+)*")
_DESKTOP_FILE = re.compile(r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$")


class _Fragment(NamedTuple):
    """Values that cover only `region` of a chunk."""

    variable_index: int
    chunk_index: tuple[int, ...]
    region: Region
    values: Array


class ZarrWriter(Writer[_Fragment]):
    """Writes every chunk once, with a checksum, and the metadata last.

    A worker writes the chunks that its block covers completely. `append` assembles the others.
    """

    supported_options = ("compress", "storage_options")
    supported_dtypes = ("float16", "float32", "float64")
    uploads_in_place = True

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        self._upload = _Upload(options.location) if options.location.is_remote else None
        separator = self._upload.separator if self._upload else "/"
        self._key_encoding: Any = {"name": "default", "separator": separator}
        root = options.location if self._upload else LocalPath(path)
        self._variables = [
            _VariableWriter(
                _get_directory(root, variable),
                variable,
                columns,
                variable.chunk_shape,
                separator,
                options.compress,
            )
            for variable, columns in schema.split_variables()
        ]
        # For each variable and chunk index: the values so far, and the number of missing rows.
        self._incomplete_chunks: dict[tuple[int, tuple[int, ...]], tuple[Array, int]] = {}
        self._is_group = bool(self._variables[0].schema.dims)
        if self._is_group:
            self._write_coordinates(schema)
        for variable in self._variables:
            _get_directory(LocalPath(path), variable.schema).path.mkdir()

    @property
    def write_block(self) -> Callable[[Block], Sequence[_Fragment]]:
        return partial(_write_complete_chunks, self._variables)

    def append(self, pending: _Fragment) -> None:
        variable = self._variables[pending.variable_index]
        key = pending.variable_index, pending.chunk_index
        if key not in self._incomplete_chunks:
            self._incomplete_chunks[key] = variable.allocate_chunk(pending.chunk_index)
        values, remaining_rows = self._incomplete_chunks.pop(key)
        values[pending.region] = pending.values
        remaining_rows -= math.prod(get_region_shape(pending.region))
        if remaining_rows > 0:
            self._incomplete_chunks[key] = values, remaining_rows
        else:
            variable.write_chunk(pending.chunk_index, values)

    def commit(self, schema: OutputSchema) -> None:
        # Only the last chunks of a stream remain, because its length was unknown.
        for (variable_index, chunk_index), (values, _) in self._incomplete_chunks.items():
            self._variables[variable_index].write_chunk(chunk_index, values)
        for writer, (variable, _) in zip(self._variables, schema.split_variables(), strict=True):
            self._write_metadata(variable, writer.chunk_shape)
        if self.schema.samples.size == UNKNOWN and schema.samples.coords:
            self._write_coordinates(schema)
        if self._is_group:
            # xarray expects consolidated metadata, which zarr warns is not yet in the standard.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                zarr.consolidate_metadata(self.path)
        if self._upload:
            self._upload.commit(self.path)

    def close(self) -> None:
        if self._upload:
            self._upload.close()

    def _write_coordinates(self, schema: OutputSchema) -> None:
        dataset = cf.create_coordinate_dataset(schema)
        written = [name for name in dataset.variables if (self.path / str(name)).exists()]
        dataset = dataset.drop_vars(written)
        encoding = {name: {"chunk_key_encoding": self._key_encoding} for name in dataset.variables}
        dataset.to_zarr(self.path, mode="a", zarr_format=3, consolidated=False, encoding=encoding)

    def _write_metadata(self, schema: OutputSchema, chunk_shape: tuple[int, ...]) -> None:
        compressors = [ZstdCodec(level=_ZSTD_LEVEL)] if self.options.compress else []
        attrs = cf.create_result_attrs(schema) if schema.dims else cf.create_signature([])
        zarr.create_array(
            LocalStore(_get_directory(LocalPath(self.path), schema).path),
            shape=schema.shape,
            chunks=schema.order_axes(chunk_shape, schema.columns.shape),
            dtype=schema.dtype,
            fill_value=np.nan,
            compressors=[*compressors, Crc32cCodec()],
            chunk_key_encoding=self._key_encoding,
            dimension_names=schema.dims,
            attributes=dict(attrs),
        )

    @staticmethod
    def is_incomplete_output(location: Location) -> bool:
        # An interrupted upload leaves chunks without metadata.
        if not location.is_remote or location.join(_METADATA).exists():
            return False
        is_directory = location.exists() and location.is_directory()
        return is_directory and all(map(_CHUNK_KEY.fullmatch, _list_keys(location)))

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        if not location.is_directory():
            return False
        if not location.join(_METADATA).exists():
            return ZarrWriter.is_incomplete_output(location)
        keys = [key for key in _list_keys(location) if not _DESKTOP_FILE.search(key)]
        if not all(_CHUNK_KEY.fullmatch(key) or key.endswith(_METADATA) for key in keys):
            return False
        with location.join(_METADATA).open() as file:
            attrs = json.load(file).get("attributes") or {}
        members = [key.rpartition("/")[0] for key in keys if key.endswith(f"/{_METADATA}")]
        return cf.has_signature(attrs, members)

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        arrays = []
        for variable, _ in schema.split_variables():
            directory = _get_directory(options.location, variable)
            array: Any = zarr.open_array(open_store(directory), mode="r", zarr_format=3)
            layout = array.shape, array.dtype, array.chunks
            arrays.append(create_lazy_array(array.__getitem__, directory.join(_METADATA), *layout))
        return schema.label_variables(arrays)


WRITER = ZarrWriter


def _get_directory(root: Root, schema: OutputSchema) -> Root:
    return root.join(schema.name) if schema.dims else root


@dataclass(frozen=True)
class _VariableWriter:
    """Encodes and writes the chunks of one variable."""

    directory: Location
    schema: OutputSchema
    columns: slice  # of this variable in the result
    chunk_shape: tuple[int, ...]  # on the sample axes
    separator: str
    compress: bool

    def allocate_chunk(self, index: tuple[int, ...]) -> tuple[Array, int]:
        """Return a chunk of NaN, and the number of its rows that are inside the array."""
        row_count = 1
        for position, step, length in zip(
            index, self.chunk_shape, self.schema.samples.shape, strict=True
        ):
            row_count *= step if length == UNKNOWN else min(step, length - position * step)
        shape = (*self.chunk_shape, self.schema.columns.size)
        return np.full(shape, np.nan, self.schema.dtype), row_count

    def write_chunk(self, index: tuple[int, ...], values: Array) -> None:
        schema, directory = self.schema, self.directory
        if not directory.is_remote and not directory.is_directory():
            raise FileNotFoundError(f"A worker cannot see {directory.parent}. Use shared storage.")
        values = values.reshape(*self.chunk_shape, *schema.columns.shape).transpose(
            schema.axis_order
        )
        data = np.ascontiguousarray(values, schema.dtype.newbyteorder("<"))
        if self.compress:
            data = numcodecs.Zstd(_ZSTD_LEVEL).encode(data)
        data = numcodecs.get_codec({"id": "crc32c"}).encode(data)
        full_index = schema.order_axes(index, [0] * len(schema.columns.shape))
        directory.join(self.separator.join(["c", *map(str, full_index)])).write(bytes(data))


def _write_complete_chunks(variables: Sequence[_VariableWriter], block: Block) -> list[_Fragment]:
    """Write the chunks that `block` covers completely, and return its other values."""
    assert block.region is not None
    rows = block.values.reshape(*get_region_shape(block.region), block.values.shape[1])
    fragments = []
    for variable_index, variable in enumerate(variables):
        for index, in_chunk, in_block in find_chunk_overlaps(block.region, variable.chunk_shape):
            values = rows[in_block][..., variable.columns]
            if values.shape[:-1] == tuple(variable.chunk_shape):
                variable.write_chunk(index, values)
            elif values.size:
                fragments.append(_Fragment(variable_index, index, in_chunk, values.copy()))
    return fragments


class _Upload:
    """Atomically replaces a store in object storage, which cannot rename a directory.

    A chunk key can be `c/0/0` or `c.0.0`. The new chunks use the separator that the previous result
    does not, so that result stays readable until the metadata is replaced.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._is_committing = False
        self.separator = "/"
        if root.join(_METADATA).exists():
            with root.join(_METADATA).open() as file:
                self.separator = "/" if re.search(rb'"separator":\s*"\."', file.read()) else "."
        self._remove_new_chunks()  # An interrupted upload may have left some.
        self._previous_keys = _list_keys(root)

    def commit(self, staging_path: Path) -> None:
        """Upload the coordinates and the metadata, and remove the previous result's chunks."""
        keys = _list_keys(LocalPath(staging_path))
        self._is_committing = True
        # The root metadata includes that of the members, so it is uploaded last.
        for key in sorted(keys, key=lambda name: (name.endswith(_METADATA), name == _METADATA)):
            self._root.join(key).upload(staging_path / key)
        self._remove_keys(set(self._previous_keys) - set(keys))

    def close(self) -> None:
        if not self._is_committing:
            with suppress(OSError):  # Do not mask the error that stopped the upload.
                self._remove_new_chunks()

    def _remove_new_chunks(self) -> None:
        matches = filter(None, map(_CHUNK_KEY.fullmatch, _list_keys(self._root)))
        self._remove_keys(match[0] for match in matches if match[1] == self.separator)

    def _remove_keys(self, keys: Iterable[str]) -> None:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            list(pool.map(lambda key: self._root.join(key).remove(), keys))


def _list_keys(root: Location) -> list[str]:
    """Return the relative path of every file under `root`."""
    if isinstance(root, Url):
        return [entry.path.removeprefix(f"{root.path}/") for entry in root.list_entries("find")]
    directory = Path(str(root))
    files = [path for path in directory.rglob("*") if not path.is_dir()]
    return [path.relative_to(directory).as_posix() for path in files]
