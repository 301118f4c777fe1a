"""Parquet files. A partition is a range of row groups, and is decoded one block at a time.

The reader uses `ParquetFile`, because `pyarrow.dataset` imports pandas and buffers row groups.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from chunkpca._data.block import Block, Partition, batch_by_size
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.provenance import Provenance
from chunkpca._formats.arrow import Batch, Scanner
from chunkpca._formats.base import create_lazy_partitions
from chunkpca._formats.table import TABLE_OPTIONS, Selection, support_transposition
from chunkpca._formats.table_output import (
    TableBuilder,
    create_dask_frame,
    create_file_builder,
    to_pandas,
)
from chunkpca._storage.location import LocalPath, Location
from chunkpca._storage.staging import read_signature

OPTIONS = TABLE_OPTIONS

_BUFFER_BYTES = 2**16
_COLUMN_BYTES = 3 * 2**20  # An open column holds a dictionary, and a page as stored and decoded.
_MIN_PARALLEL_PARTITIONS = 16
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ROW_GROUP_BYTES = 2**24
_SIGNATURE = {b"chunkpca": b"result"}


@support_transposition
def open_dataset(options: ReadOptions) -> Dataset:
    """Open one Parquet file."""
    return _ParquetScanner(options).create_dataset(options)


class _ParquetScanner(Scanner):
    is_query = False

    def __init__(self, options: ReadOptions) -> None:
        self._location, self.name = options.data, str(options.data)
        self.provenance = Provenance.from_files(self._location)
        self._footer = _read_footer(self._location, self._location.get_version())
        with _open_file(self._location, self._footer) as file:
            self.schema, self.n_rows = file.schema_arrow, file.metadata.num_rows
        self._hive_values = _get_hive_values(options, self.schema.names)
        for name, value in self._hive_values.items():
            self.schema = self.schema.append(pa.field(name, value.type))

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_footer": None}  # It is too large to send with every task.

    def create_partitions(self, block_rows: int) -> list[Partition]:
        footer = self._footer
        sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        nonempty_groups = [group for group, size in enumerate(sizes) if size]
        batches = list(batch_by_size(nonempty_groups, block_rows, sizes.__getitem__))
        # Many partitions keep all cores busy, and then Arrow's threads only add contention.
        is_threaded = len(batches) < _MIN_PARALLEL_PARTITIONS
        partitions, start = [], 0
        for groups in batches:
            rows = slice(start, start + sum(sizes[group] for group in groups))
            partitions.append(Partition((rows,), self.name, start, locator=(groups, is_threaded)))
            start = rows.stop
        return partitions

    def estimate_memory(self, selection: Selection, block_rows: int) -> int:
        max_rows = max((p.n_rows for p in self.create_partitions(selection.block_rows)), default=1)
        max_page_bytes = len(selection.feature_indices) * _COLUMN_BYTES
        page_bytes = min(2 * max_rows * selection.row_bytes, max_page_bytes)
        # Lists are decoded with two 16-bit levels per value, in buffers that grow by doubling.
        return page_bytes + 4 * block_rows * selection.row_bytes

    def find_counter_candidates(self, indices: list[int]) -> list[int]:
        """Use the statistics of the first row group, since decoding every column is slow."""
        if not self.n_rows:
            return []
        group, names = self._footer.row_group(0), self.schema.names
        counter_bounds = [(0, group.num_rows - 1), (1, group.num_rows)]
        numeric_names, candidates = {names[index] for index in indices}, set()
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in numeric_names:
                statistics = chunk.statistics
                has_bounds = statistics is not None and statistics.has_min_max
                if not has_bounds or (statistics.min, statistics.max) in counter_bounds:
                    candidates.add(chunk.path_in_schema)
        return [index for index in indices if names[index] in candidates]

    def read_batches(
        self, names: list[str], batch_rows: int, partition: Partition | None
    ) -> Iterator[Batch]:
        footer, groups, use_threads, prefetch = self._footer, None, False, False
        if partition is not None:
            footer = _read_footer(self._location, self._location.get_version())
            groups, is_threaded = partition.locator
            use_threads = is_threaded and partition.n_rows > batch_rows
            prefetch = self._location.is_remote and partition.n_rows <= batch_rows
        stored_names = [name for name in names if name not in self._hive_values]
        with _open_file(self._location, footer, prefetch) as file:
            for batch in file.iter_batches(batch_rows, groups, stored_names, use_threads):
                for name, value in self._hive_values.items():
                    batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield batch


@contextmanager
def _open_file(
    location: Location, footer: pq.FileMetaData | None = None, prefetch: bool = False
) -> Iterator[pq.ParquetFile]:
    """Open `location`. `prefetch` loads entire row groups in few requests, at a cost in memory."""
    with ExitStack() as stack:
        is_local = isinstance(location, LocalPath)
        file = stack.enter_context(pa.OSFile(str(location)) if is_local else location.open())
        options = {"pre_buffer": prefetch, "buffer_size": 0 if prefetch else _BUFFER_BYTES}
        try:
            yield stack.enter_context(
                pq.ParquetFile(file, metadata=footer, page_checksum_verification=True, **options)
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"{location} is damaged, or is not a Parquet file: {error}") from None
        except (ConnectionError, PermissionError):
            raise
        except OSError as error:
            raise OSError(f"Cannot read {location}: {error}") from error


@lru_cache(maxsize=4)
def _read_footer(location: Location, version: str) -> pq.FileMetaData:
    """Read and cache the footer, since parsing it for every row group takes quadratic time."""
    with _open_file(location) as file:
        return file.metadata


def _get_hive_values(options: ReadOptions, stored_names: Sequence[str]) -> dict[str, pa.Scalar]:
    """Return the file's value of each Hive partition column that `options` names."""
    selectors = [options.keep, options.columns, options.exclude]
    selectors += [options.covariate_names, options.default_columns]
    values = {}
    for name, text in _parse_hive_path(options.data).items():
        is_requested = any(name in np.ravel(np.array(item, object)).tolist() for item in selectors)
        if is_requested and name not in stored_names:
            string_names = _find_string_columns(options.dataset_files or frozenset([options.data]))
            data_type = pa.string() if name in string_names else pa.int64()
            values[name] = pa.scalar(text, pa.string()).cast(data_type)
    return values


def _parse_hive_path(file: Location) -> dict[str, str | None]:
    """Parse the names of the parent directories of `file`, such as "year=2024"."""
    values: dict[str, str | None] = {}
    directory = file.parent
    while "=" in directory.name:
        name, text = map(unquote, directory.name.split("=", 1))
        values.setdefault(name, None if text == _HIVE_NULL else text)
        directory = directory.parent
    return values


@lru_cache(maxsize=4)
def _find_string_columns(files: frozenset[Location]) -> set[str]:
    """Return the Hive partition columns that have a non-integer value in any of `files`."""
    return {
        name
        for file in files
        for name, text in _parse_hive_path(file).items()
        if text is not None and not re.fullmatch(r"-?[0-9]{1,18}", text)
    }


class ParquetWriter(Writer[pa.Table]):
    """Writes a result as one Parquet file."""

    supported_options = ("vector", "compress", "storage_options")
    supported_dtypes = ("float16", "float32", "float64")
    is_tabular = True

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        self._builder = create_file_builder(schema, options.vector)
        label_names = self._builder.label_names
        # Scores neither repeat nor compress, and the entries of a vector are not used in filters.
        self._file = pq.ParquetWriter(
            path,
            self._builder.schema,
            use_dictionary=label_names,
            compression="zstd" if options.compress else dict.fromkeys(label_names, "snappy"),
            write_statistics=label_names if options.vector else True,
        )
        self._buffer: list[pa.Table] = []
        self._buffer_bytes = 0

    @property
    def write_block(self) -> Callable[[Block], Sequence[pa.Table]]:
        return partial(_convert_block, self._builder)

    def append(self, pending: pa.Table) -> None:
        self._buffer.append(pending)
        self._buffer_bytes += pending.get_total_buffer_size()
        if self._buffer_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def commit(self, schema: OutputSchema) -> None:
        self._flush()
        # It is not part of the Arrow schema, so a file derived from this table does not inherit it.
        self._file.add_key_value_metadata(_SIGNATURE)

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        tables, self._buffer, self._buffer_bytes = self._buffer, [], 0
        if tables:
            self._file.write_table(pa.concat_tables(tables))

    @staticmethod
    def validate(schema: OutputSchema, options: WriteOptions) -> None:
        create_file_builder(schema, options.vector)

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        if read_signature(location, 4) == b"PAR1":
            with location.open() as file, suppress(pa.ArrowInvalid):
                return _SIGNATURE.items() <= (pq.read_metadata(file).metadata or {}).items()
        return False

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        location = options.location
        with _open_file(location) as file:
            groups, file_schema = range(file.num_row_groups), file.schema_arrow
        partitions = create_lazy_partitions(partial(_read_row_group, location), location, groups)
        return create_dask_frame(partitions, file_schema)


WRITER = ParquetWriter


def _convert_block(builder: TableBuilder, block: Block) -> Sequence[pa.Table]:
    return [builder.build(block)] if block.n_rows else []


def _read_row_group(location: Location, group: int) -> object:
    with _open_file(location, prefetch=location.is_remote) as file:
        return to_pandas(file.read_row_group(group))
