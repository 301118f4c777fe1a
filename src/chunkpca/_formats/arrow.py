"""Arrow data: the conversion of record batches to blocks, and the Arrow IPC file format.

Features are converted through buffers, because Arrow's `to_numpy` imports pandas, which takes
longer than a small fit.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkpca._data.block import BLOCK_BYTES, Block, Partition
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import format_list
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import STORED_INDEX, UNKNOWN, PassthroughSchema
from chunkpca._formats import table
from chunkpca._formats.table import ArrowArray, Column, Selection, is_row_counter
from chunkpca._math.arrays import FLOAT64, Array, DType
from chunkpca._storage.location import Location

Batch: TypeAlias = pa.Table | pa.RecordBatch

OPTIONS = table.TABLE_OPTIONS
SAMPLE_ROWS = 64
"""The batch size for inspecting the first rows of a table."""

_LABEL_BATCH_ROWS = 2**13
_IPC_FILE_SIGNATURE = b"ARROW1"
_PERIOD_TYPE = "pandas.period"
_LIST_TYPES = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


class Scanner(ABC):
    """A table that is read as Arrow record batches.

    A subclass sets `schema` and implements `read_batches`. The other attributes and methods
    describe a table that is read sequentially, in one partition.
    """

    schema: pa.Schema
    name = "The table"
    provenance = Provenance(StorageKind.HANDLE)
    n_rows = UNKNOWN
    categorical_names: Collection[str] = ()  # numeric columns that hold class labels
    is_query = True  # if so, its pandas metadata may describe only the first of its files
    is_repeatable = True  # whether a column can be read on opening, without consuming rows

    @abstractmethod
    def read_batches(
        self, names: list[str], batch_rows: int, partition: Partition | None
    ) -> Iterable[Batch]:
        """Read the columns `names` of `partition`, or of all rows if it is None.

        The batches may have additional columns, and any number of rows.
        """

    def create_partitions(self, block_rows: int) -> list[Partition]:
        """Split the rows into partitions, preferably of about `block_rows`."""
        return [Partition(None if self.n_rows == UNKNOWN else (slice(0, self.n_rows),), self.name)]

    def estimate_memory(self, selection: Selection, block_rows: int) -> int:
        """Return the bytes of the library's buffers, of one batch, and of the block made of it."""
        return 4 * BLOCK_BYTES + 2 * block_rows * selection.row_bytes

    def create_passthrough(self, schema: pa.Schema) -> PassthroughSchema | None:
        """Describe the passthrough columns, of which `schema` may have none."""
        return PassthroughSchema(schema, pa.table) if len(schema) else None

    def get_list_width(self, index: int) -> int:
        """Return the length of the first non-empty list in the column at `index`, or 0."""
        return find_list_width(self._read_column(index, SAMPLE_ROWS))

    def find_counter_candidates(self, indices: list[int]) -> list[int]:
        """Return those of `indices` whose first rows do not rule out a row counter."""
        batches = self._read_columns(indices, SAMPLE_ROWS)
        head = next(_resize_batches(batches, table.MIN_COUNTER_ROWS), None)
        columns = [] if head is None else zip(indices, head.columns, strict=True)
        return [index for index, column in columns if is_row_counter([column])]

    def create_dataset(self, options: ReadOptions) -> Dataset:
        """Select the columns according to `options`, and return the dataset that reads them."""
        table.check_has_rows(self.n_rows, options, self.name)
        selection = table.select_columns(
            self._describe_columns(), options, self.name, find_row_numbers=self._find_row_numbers
        )
        fields = [self.schema.field(i).with_nullable(True) for i in selection.passthrough_indices]
        passthrough = None
        if options.read_passthrough:
            passthrough = self.create_passthrough(pa.schema(fields))
        read_column = self._read_column if self.is_repeatable else None
        schema = selection.create_schema(self.n_rows, passthrough, read_column, self._range_index)
        partitions = self.create_partitions(selection.block_rows)
        block_rows = max((_get_block_rows(p, selection) for p in partitions), default=1)
        block_bytes = self.estimate_memory(selection, block_rows)
        read = partial(self._read_blocks, selection, passthrough is not None)
        return Dataset(schema, read, partitions, self.provenance, block_bytes, block_rows)

    def _describe_columns(self) -> list[Column]:
        metadata = self.schema.pandas_metadata or {}
        categorical_names = set(self.categorical_names)
        # Parquet stores numeric categories as plain numbers, so only the metadata identifies them.
        for entry in metadata.get("columns", []):
            if entry["pandas_type"] == "categorical":
                categorical_names.add(entry.get("field_name"))
        columns = []
        for index, field in enumerate(self.schema):
            column = describe_field(field, partial(self.get_list_width, index))
            if field.name in categorical_names:
                column = Column(field.name, None, table.CATEGORIES)
            if field.name in metadata.get("index_columns", []):
                column = replace(column, reason=STORED_INDEX)
            columns.append(column)
        return columns

    @property
    def _range_index(self) -> range | None:
        """The RangeIndex in the pandas metadata, unless it is stale because rows were removed."""
        for entry in (self.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(entry, dict) and not self.is_query:
                index = range(entry["start"], entry["stop"], entry["step"])
                return index if self.n_rows in (len(index), UNKNOWN) else None
        return None

    def _find_row_numbers(self, indices: list[int]) -> list[int]:
        if not indices or not self.provenance.files:
            return []  # In a frame, row numbers are a feature, as in scikit-learn.
        candidates = self.find_counter_candidates(indices)
        return [index for index in candidates if is_row_counter(self._read_column(index))]

    def _read_columns(
        self, indices: list[int], batch_rows: int, partition: Partition | None = None
    ) -> Iterator[Batch]:
        all_keys = list(_index_fields(tuple(self.schema.names)))
        keys = [all_keys[index] for index in indices]
        names = list(dict.fromkeys(name for name, _ in keys))
        for batch in self.read_batches(names, batch_rows, partition):
            positions = _index_fields(tuple(batch.schema.names))
            if absent := [key[0] for key in keys if key not in positions]:
                raise ValueError(f"{self.name}: a batch has no columns {format_list(absent)}.")
            yield batch.select([positions[key] for key in keys])

    def _read_column(self, index: int, batch_rows: int = _LABEL_BATCH_ROWS) -> Iterator[ArrowArray]:
        return (batch[0] for batch in self._read_columns([index], batch_rows))

    def _read_blocks(
        self, selection: Selection, has_passthrough: bool, partition: Partition
    ) -> Iterator[Block]:
        indices, block_rows = selection.read_indices, _get_block_rows(partition, selection)
        positions = {index: position for position, index in enumerate(indices)}
        passthrough_positions = [positions[index] for index in selection.passthrough_indices]
        start = partition.rows.start if partition.region else 0
        batches = self._read_columns(indices, block_rows, partition)
        for batch in _resize_batches(batches, block_rows):
            features = batch.columns[: len(selection.feature_indices)]
            passthrough = pa.table(batch.select(passthrough_positions)) if has_passthrough else None
            covariates = {
                name: convert_covariate(batch[positions[index]], batch.field(positions[index]))
                for name, index in selection.covariate_indices.items()
            }
            yield Block(stack_features(features, selection, start), passthrough, covariates)
            start += len(batch)


def _get_block_rows(partition: Partition, selection: Selection) -> int:
    """Return the rows per block. A partition of up to twice the target size is one block."""
    is_single_block = 0 < partition.n_rows <= 2 * selection.block_rows
    return partition.n_rows if is_single_block else selection.block_rows


@lru_cache(maxsize=8)
def _index_fields(names: tuple[str, ...]) -> dict[tuple[str, int], int]:
    """Map each name, paired with its occurrence number to distinguish duplicates, to its index."""
    counts: Counter[str] = Counter()
    indices = {}
    for index, name in enumerate(names):
        counts[name] += 1
        indices[name, counts[name]] = index
    return indices


def _resize_batches(batches: Iterable[Batch], batch_rows: int) -> Iterator[Batch]:
    """Yield batches of exactly `batch_rows`, so that results do not depend on a library's sizes."""
    pending: list[Batch] = []
    free_rows = batch_rows
    for batch in batches:
        start = 0
        while start < len(batch):
            length = min(free_rows, len(batch) - start)
            pending.append(batch if length == len(batch) else batch.slice(start, length))
            start, free_rows = start + length, free_rows - length
            if not free_rows:
                yield _concatenate_batches(pending)
                pending, free_rows = [], batch_rows
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    # Type promotion rejects duplicate column names, so it applies only where the types differ.
    is_uniform = all(batch.schema == batches[0].schema for batch in batches)
    promotion = "none" if is_uniform else "permissive"
    return pa.concat_tables(map(pa.table, batches), promote_options=promotion)


def describe_field(field: pa.Field, get_width: Callable[[], int]) -> Column:
    """Describe `field`. `get_width` returns the length of its lists, if the type has none."""
    name, data_type = field.name, _get_storage_type(field.type)
    permutation = getattr(field.type, "permutation", None)
    if permutation and permutation != sorted(permutation):
        return Column(name, None, f"a tensor with permutation={permutation} (not row-major)", 0)
    if pa.types.is_temporal(data_type) or _get_period_frequency(field):
        return Column(name, None, table.DATES)
    if (dtype := _get_numeric_dtype(data_type)) is not None:
        return Column(name, dtype)
    if pa.types.is_null(data_type):
        return Column(name, FLOAT64, table.EMPTY)
    if _is_list(data_type) and (dtype := _get_numeric_dtype(data_type.value_type)) is not None:
        width = data_type.list_size if pa.types.is_fixed_size_list(data_type) else get_width()
        return Column(name, dtype, width=width) if width else Column(name, None, "empty lists", 0)
    if pa.types.is_dictionary(data_type):
        return Column(name, None, table.CATEGORIES)
    if data_type in _STRING_TYPES:
        return Column(name, None, table.TEXT)
    return Column(name, None, f"of type {data_type}", 0 if _contains_vector(data_type) else None)


def _get_period_frequency(field: pa.Field) -> str | None:
    if getattr(field.type, "extension_name", None) == _PERIOD_TYPE:
        return str(field.type.freq)
    # Until pandas has registered the extension type, the field is an integer with metadata.
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == _PERIOD_TYPE.encode():
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return getattr(data_type, "storage_type", data_type)


def _is_list(data_type: pa.DataType) -> bool:
    return str(data_type).partition("<")[0] in _LIST_TYPES


def _contains_vector(data_type: pa.DataType) -> bool:
    """Test for a list of numbers at any depth, as in Spark's vector struct."""
    children = [_get_storage_type(data_type.field(i).type) for i in range(data_type.num_fields)]
    is_vector = _is_list(data_type) and _get_numeric_dtype(children[0]) is not None
    return is_vector or any(map(_contains_vector, children))


def _get_numeric_dtype(data_type: pa.DataType) -> DType | None:
    if pa.types.is_decimal(data_type):
        return FLOAT64
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or data_type == pa.bool_():
        dtype: DType = np.dtype(data_type.to_pandas_dtype())
        return dtype
    return None


def find_list_width(arrays: Iterable[ArrowArray]) -> int:
    """Return the length of the first non-empty list in `arrays`, or 0."""
    for array in arrays:
        for chunk in getattr(array, "chunks", [array]):
            lengths = _to_numbers(pc.list_value_length(_get_storage(chunk)))
            if (lengths > 0).any():
                return int(lengths[lengths > 0][0])
    return 0


def stack_features(arrays: Sequence[ArrowArray], selection: Selection, start: int = 0) -> Array:
    """Stack feature columns into a matrix, with NaN for nulls. `start` is its first row's index."""
    features = []
    for array, index in zip(arrays, selection.feature_indices, strict=True):
        column = selection.columns[index]
        if column.width is None:
            features.append(_to_numbers(array)[None])
        else:
            features.append(_stack_lists(array, column, selection.table_name, start).T)
    if len(features) == 1 and features[0].dtype == selection.schema.dtype:
        return features[0].T
    dtype = np.result_type(selection.schema.dtype, *{values.dtype for values in features})
    return np.concatenate(features, dtype=dtype).T


def _stack_lists(array: ArrowArray, column: Column, table_name: str, start: int) -> Array:
    assert column.width is not None
    array = _get_storage(array)
    lengths = _to_numbers(pc.list_value_length(array))
    if (lengths != column.width).any():
        row = np.argmax(lengths != column.width)
        length = lengths[row]
        actual = "no list (null)" if np.isnan(length) else f"a list of {length:.0f} values"
        raise ValueError(
            f"{table_name}: row {start + row} has {actual} in {column.name!r}, where other rows "
            f"have {column.width} values. Remove such rows, or name that column in `exclude`."
        )
    return _to_numbers(array.flatten()).reshape(len(array), column.width)


def convert_covariate(array: ArrowArray, field: pa.Field | None = None) -> Array:
    """Convert `array` to numbers, datetime64 or objects, with NaN, NaT or None for nulls."""
    frequency = _get_period_frequency(field or pa.field("", array.type))
    array = _get_storage(array)
    if frequency:
        import pandas as pd

        ordinals = array.fill_null(pd.NaT.value).to_numpy()
        return np.asarray(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp())
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_timestamp(array.type) and array.type.tz:
        # datetime64 cannot hold both the local time, for date parts, and the instant, for slopes.
        microseconds = array.cast(pa.timestamp("us", array.type.tz), safe=False)
        return np.array(microseconds.to_pylist(), object)
    if _get_numeric_dtype(array.type) is None:
        return np.asarray(array.to_numpy(zero_copy_only=False))
    numbers = _to_numbers(array)
    is_converted = numbers.dtype.kind == "f" and not pa.types.is_floating(array.type)
    if is_converted and (is_rounded := np.abs(numbers) >= 2**53).any():
        # float64 would merge large identifiers, so they remain exact objects.
        return np.where(is_rounded, np.array(array.to_pylist(), object), numbers)
    return numbers


def _get_storage(array: ArrowArray) -> pa.Array:
    """Return `array` as one chunk, without its extension type."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return getattr(array, "storage", array)


def _to_numbers(array: ArrowArray) -> Array:
    array = _get_storage(array)
    if pa.types.is_decimal(array.type):
        # Arrow's direct cast can be wrong in the last digit.
        array = array.cast(pa.string()).cast(pa.float64())
    elif array.null_count and array.type != pa.float32():
        array = array.cast(pa.float32() if array.type == pa.float16() else pa.float64(), safe=False)
    if not len(array):
        return np.empty(0, _get_numeric_dtype(array.type))
    if array.null_count:
        tensor = pa.RecordBatch.from_arrays([array], [""]).to_tensor(null_to_nan=True)
        return np.asarray(tensor)[:, 0]
    if pa.types.is_boolean(array.type):
        return _to_numbers(array.cast(pa.uint8())).view(bool)
    dtype = np.dtype(array.type.to_pandas_dtype())
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


@table.support_transposition
def open_dataset(options: ReadOptions) -> Dataset:
    """Open a Feather file, or a file in the IPC stream format, which Hugging Face uses."""
    return _IpcScanner(options.data).create_dataset(options)


class _IpcScanner(Scanner):
    is_query = False

    def __init__(self, location: Location) -> None:
        self._location, self.name = location, str(location)
        self.provenance = Provenance.from_files(location)
        with self._open() as (self.schema, batches):
            first = next(filter(len, batches), None)
        self.n_rows = 0 if first is None else UNKNOWN
        self._batch_bytes: int = 0 if first is None else first.nbytes

    def read_batches(self, *_: object) -> Iterator[Batch]:
        with self._open() as (_schema, batches):
            yield from batches

    def estimate_memory(self, selection: Selection, block_rows: int) -> int:
        # A stored batch is in memory together with its compressed bytes and its predecessor.
        return 3 * self._batch_bytes + 2 * block_rows * selection.row_bytes

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with self._location.open() as file:
            is_file_format = file.read(len(_IPC_FILE_SIGNATURE)) == _IPC_FILE_SIGNATURE
            file.seek(0)
            try:
                if is_file_format:
                    reader = pa.ipc.open_file(file)
                    yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
                else:
                    reader = pa.ipc.open_stream(file)
                    yield reader.schema, iter(reader)
            except (pa.ArrowInvalid, OSError) as error:
                message = f"{self.name} is damaged, or is not an Arrow file: {error}"
                raise ValueError(message) from None
