"""Tables that are Python objects: frames, dicts of arrays, queries and Arrow streams.

All are read through Arrow, except for the columns of a pandas DataFrame that NumPy holds.
"""

import glob
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, TypeVar

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from chunkpca._data.block import Block, Partition
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import IN_MEMORY, Provenance, StorageKind
from chunkpca._data.schema import UNKNOWN, NoRowsError, PassthroughSchema
from chunkpca._formats import arrow
from chunkpca._formats.arrow import Batch, Scanner
from chunkpca._formats.memory import detach_tensor
from chunkpca._formats.registry import is_in_memory_table, is_table
from chunkpca._formats.table import (
    TABLE_OPTIONS,
    Column,
    Selection,
    select_columns,
    support_transposition,
)
from chunkpca._formats.table_output import DEFAULT_INDEX_METADATA, to_pandas
from chunkpca._math.arrays import Array, check_dtype, split_range
from chunkpca._storage.location import LocalPath

Frame = TypeVar("Frame", nw.DataFrame[Any], nw.LazyFrame[Any])

OPTIONS = TABLE_OPTIONS

_FRAME_NAME = "The frame"
_SAMPLE_OBJECTS = 1000
_INDEX_LEVEL = -1  # the column index of a covariate that is a level of the pandas index


@support_transposition
def open_dataset(options: ReadOptions) -> Dataset:
    """Open a frame, a dict of arrays, a query or an Arrow stream."""
    if isinstance(options.data, pd.DataFrame):
        return _open_pandas(options.data, options)
    return _create_scanner(options.data, options).create_dataset(options)


def _create_scanner(data: Any, options: ReadOptions) -> Scanner:
    if isinstance(data, Mapping):
        return _MemoryScanner(_convert_mapping(data))
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _MemoryScanner(pa.table(data))
    if isinstance(data, ds.Dataset | ds.Scanner):
        return _DatasetScanner(data)
    is_in_memory = is_in_memory_table(data)
    if not is_in_memory and hasattr(data, "with_format"):
        return _HuggingFaceScanner(data)
    frame = nw.from_native(data, pass_through=True)
    if not is_in_memory and isinstance(frame, nw.LazyFrame):
        return _QueryScanner(_cast_int128(frame, options))
    if not is_in_memory:
        return _StreamScanner(data)
    if isinstance(frame, nw.DataFrame):
        restore = partial(_convert_table, nw.get_native_namespace(frame))
        return _MemoryScanner(_cast_int128(frame, options).to_arrow(), restore)
    if len(getattr(data, "shape", ())) != 2:
        raise ValueError(
            f"Expected a 2-dimensional table, got a {type(data).__name__} instead. Pass a "
            "DataFrame or a Table."
        )
    return _MemoryScanner(pa.table(data))


def _convert_table(library: ModuleType, table: pa.Table) -> object:
    return nw.from_arrow(table, backend=library).to_native()


def _cast_int128(frame: Frame, options: ReadOptions) -> Frame:
    """Cast polars' 128-bit integers, which Arrow lacks, to floats, or to strings if in `keep`."""
    if not frame.implementation.is_polars():
        return frame
    casts = [
        nw.col(name).cast(nw.String if name in options.passthrough_names else nw.Float64)
        for name, dtype in frame.collect_schema().items()
        if dtype in (nw.Int128, nw.UInt128)
    ]
    return frame.with_columns(casts) if casts else frame


def _convert_mapping(arrays: Mapping[str, Any]) -> pa.Table:
    """Convert a dict of arrays. A two-dimensional array becomes a list column."""
    try:
        return pa.table({str(name): _convert_array(name, arrays[name]) for name in arrays})
    except (pa.ArrowException, TypeError) as error:
        raise ValueError(f"A dict is read as a table, with one array per column: {error}") from None


def _convert_array(name: str, values: Any) -> pa.Array:
    if is_table(values) and not hasattr(values, "__array__"):
        raise TypeError(f"{name!r} is itself a table. Pass it alone, as in data[{name!r}].")
    if isinstance(values, list | tuple):
        if not (values and hasattr(values[0], "shape")):
            return pa.array(values)
        values = list(map(detach_tensor, values))
    array = np.asanyarray(detach_tensor(values))
    if not array.ndim:
        raise TypeError(f"{name!r} is a single value. Give each key the values of several rows.")
    flat = array.ravel().astype(array.dtype.newbyteorder("="), copy=False)
    column = pa.array(flat, from_pandas=array.dtype == object)
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


class _MemoryScanner(Scanner):
    """An Arrow table in memory. `restore` converts a result to the input's type of frame."""

    name = _FRAME_NAME
    provenance = IN_MEMORY
    is_query = False

    def __init__(self, table: pa.Table, restore: Callable[[pa.Table], object] = pa.table) -> None:
        self._table, self._restore = table, restore
        self.schema, self.n_rows = table.schema, len(table)

    def read_batches(
        self, names: object, batch_rows: int, partition: Partition | None
    ) -> list[Batch]:
        return [self._table[partition.rows] if partition else self._table]

    def create_partitions(self, block_rows: int) -> list[Partition]:
        return [Partition((rows,)) for rows in split_range(self.n_rows, block_rows)]

    def estimate_memory(self, selection: Selection, block_rows: int) -> int:
        return 2 * block_rows * selection.row_bytes

    def create_passthrough(self, schema: pa.Schema) -> PassthroughSchema:
        return PassthroughSchema(schema, self._restore, is_required=len(schema) > 0)


class _DatasetScanner(Scanner):
    """A pyarrow Dataset or Scanner."""

    def __init__(self, data: ds.Dataset | ds.Scanner) -> None:
        self._data, self.provenance = data, _get_dataset_provenance(data)
        self.schema = data.projected_schema if isinstance(data, ds.Scanner) else data.schema

    def read_batches(self, names: list[str], batch_rows: int, partition: object) -> Iterator[Batch]:
        data = self._data
        if isinstance(data, ds.Scanner):
            yield from data.to_batches()
        elif not isinstance(data, ds.FileSystemDataset | ds.UnionDataset) or _is_filtered(data):
            # Subclasses from other libraries, such as Lance, have fragments with another interface.
            yield from data.to_batches(columns=names, batch_size=batch_rows)
        else:
            # Arrow reads ahead without backpressure, so it gets one file or row group at a time.
            for file in data.get_fragments():
                is_parquet = isinstance(file, ds.ParquetFileFragment)
                for fragment in file.split_by_row_group() if is_parquet else [file]:
                    yield from fragment.to_batches(data.schema, names, batch_size=batch_rows)


def _is_filtered(dataset: ds.Dataset) -> bool:
    """Detect a filter, which a dataset does not expose, by the failure to list its fragments."""
    try:
        dataset.get_fragments()
    except ValueError:
        return True
    return False


def _get_dataset_provenance(data: ds.Dataset | ds.Scanner) -> Provenance:
    if isinstance(data, ds.UnionDataset):
        files = chain.from_iterable(_get_dataset_provenance(child).files for child in data.children)
        return Provenance(StorageKind.HANDLE, tuple(files), has_unlisted_files=True)
    if isinstance(getattr(data, "filesystem", None), pyarrow.fs.LocalFileSystem):
        paths = tuple(map(LocalPath.from_path, data.files))
        # With a filter, the files alone do not determine the rows.
        return Provenance(StorageKind.HANDLE, paths, has_unlisted_files=_is_filtered(data))
    return Provenance(StorageKind.HANDLE)


class _HuggingFaceScanner(Scanner):
    """A Hugging Face Dataset or IterableDataset."""

    def __init__(self, dataset: Any) -> None:
        output_format = getattr(dataset, "format", {})
        if output_format.get("type") != "custom":  # A new format would drop the user's transform.
            dataset = dataset.select_columns(output_format["columns"]) if output_format else dataset
            dataset = dataset.with_format("arrow")
        self._dataset = dataset
        first = next(self.read_batches([], arrow.SAMPLE_ROWS, None), None)
        if first is None:
            raise NoRowsError("The dataset has no rows.")
        self.schema, self.n_rows = first.schema, getattr(dataset, "num_rows", UNKNOWN)
        features = dataset.features or {}
        self.categorical_names = [name for name in features if hasattr(features[name], "int2str")]

    def read_batches(self, names: object, batch_rows: int, partition: object) -> Iterator[Batch]:
        # `iter` applies the dataset's shuffling and selection, which its Arrow table does not.
        for batch in self._dataset.iter(batch_rows):
            yield batch if isinstance(batch, pa.Table) else _convert_mapping(batch)


class _QueryScanner(Scanner):
    """A polars LazyFrame or a DuckDB relation."""

    def __init__(self, query: nw.LazyFrame[Any]) -> None:
        self._query, self.schema = query, query.head(0).collect().to_arrow().schema
        # List the local files that the query scans, so that no result overwrites them.
        paths: Iterable[str] = ()
        if query.implementation.is_polars():
            paths = _find_polars_paths(query.to_native())
        elif query.implementation.is_duckdb():
            paths = _find_duckdb_paths(query.to_native().sql_query())
        local_paths = dict.fromkeys(path.removeprefix("file://") for path in paths)
        files = tuple(map(LocalPath.from_path, filter(os.path.isfile, local_paths)))
        self.provenance = Provenance(StorageKind.HANDLE, files, has_unlisted_files=True)

    def read_batches(self, names: list[str], batch_rows: int, partition: object) -> Iterator[Batch]:
        native = self._query.select(names).to_native()
        if self._query.implementation.is_polars():
            yield from (frame.to_arrow() for frame in native.collect_batches(chunk_size=batch_rows))
        else:
            # DuckDB runs no other query until the stream is closed.
            with pa.RecordBatchReader.from_stream(native) as stream:
                yield from stream


def _find_duckdb_paths(sql: str) -> Iterator[str]:
    for function, literal in re.findall(r"((?:read_\w+|_scan)\(\[?)?'((?:[^']|'')*)'", sql):
        text = literal.replace("''", "'")
        # Most literals are values, so only the argument of a reading function can be a directory.
        pattern = f"{text}/**" if function and os.path.isdir(text) else text  # noqa: PTH112
        if function or "." in text:
            yield from (text, *glob.glob(pattern, recursive=True))  # noqa: PTH207


def _find_polars_paths(query: Any) -> Iterator[str]:
    # `explain` abbreviates the list of files. This is the interface of polars' GPU engine.
    visitor = query._ldf.visit()
    nodes = [visitor.get_node()]
    while nodes:
        visitor.set_node(nodes.pop())
        nodes += visitor.get_inputs()
        with suppress(NotImplementedError):  # Some nodes have no Python view.
            yield from map(str, getattr(visitor.view_current_node(), "paths", ()))


@dataclass
class _OpenStream:
    reader: pa.RecordBatchReader
    peeked_batches: list[pa.RecordBatch] = field(default_factory=list)
    is_consumed: bool = False
    exporter: object = None  # a reference that prevents the reuse of its id


# Peeked rows may exist nowhere else. They are stored here, by the id of the exporting object, until
# its first pass, because the object may be opened again before that, as by `plan` and then `fit`.
_PEEKED_STREAMS: dict[int, _OpenStream] = {}


class _StreamScanner(Scanner):
    """An object with `__arrow_c_stream__`. The first pass continues the stream opened here."""

    is_repeatable = False

    def __init__(self, exporter: object) -> None:
        stream = _PEEKED_STREAMS.get(id(exporter))
        self._stream = stream or _OpenStream(pa.RecordBatchReader.from_stream(exporter))
        self._exporter, self.schema = exporter, self._stream.reader.schema
        self._previous_row_count = 0

    def get_list_width(self, index: int) -> int:
        return arrow.find_list_width(batch[index] for batch in self._peek_batches())

    def _peek_batches(self) -> Iterator[pa.RecordBatch]:
        stream, key = self._stream, id(self._exporter)
        _PEEKED_STREAMS[key] = stream
        try:
            weakref.finalize(self._exporter, _PEEKED_STREAMS.pop, key, None)
        except TypeError:  # Many extension types do not support weak references.
            stream.exporter = self._exporter
        yield from stream.peeked_batches
        for batch in stream.reader:
            stream.peeked_batches.append(batch)
            yield batch
        if not stream.peeked_batches:
            del _PEEKED_STREAMS[key]
            self._check_row_count(0)

    def read_batches(self, *_: object) -> Iterator[Batch]:
        stream = _PEEKED_STREAMS.pop(id(self._exporter), self._stream)
        batches = chain(stream.peeked_batches, stream.reader)
        if stream.is_consumed:
            batches = pa.RecordBatchReader.from_stream(self._exporter)
        stream.peeked_batches, stream.is_consumed = [], True
        row_count = 0
        for batch in batches:
            row_count += len(batch)
            yield batch
        self._check_row_count(row_count)

    def _check_row_count(self, row_count: int) -> None:
        if row_count < max(self._previous_row_count, 1):
            raise ValueError(
                f"The Arrow stream yielded {row_count} rows. If it can be read only once, pass a "
                "function that opens it again and returns a pyarrow.RecordBatchReader."
            )
        self._previous_row_count = row_count


def _open_pandas(frame: pd.DataFrame, options: ReadOptions) -> Dataset:
    selection = select_pandas_columns(frame, options)
    table = passthrough = None
    if options.read_passthrough:
        table = convert_pandas_passthrough(frame, selection)
        fields, index = table.schema, frame.index
        is_counter = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
        if is_counter and index.name is None:
            fields = fields.set(len(fields) - 1, fields[-1].with_metadata(DEFAULT_INDEX_METADATA))
        passthrough = PassthroughSchema(fields, to_pandas, bool(selection.passthrough_indices))

    def read(partition: Partition) -> Iterator[Block]:
        rows = partition.rows
        block = convert_pandas_rows(frame.iloc[rows], selection, rows.start)
        yield block if table is None else replace(block, passthrough=table[rows])

    def read_column(index: int) -> list[pa.Array]:
        return [pa.array(frame.iloc[:, index].astype(str))]

    n_rows, block_rows = len(frame), selection.block_rows
    has_identifiers = selection.identifiers and frame.index.equals(pd.RangeIndex(n_rows))
    label_reader = read_column if has_identifiers else None
    schema = selection.create_schema(n_rows, passthrough, label_reader, range(n_rows))
    partitions = [Partition((rows,)) for rows in split_range(n_rows, block_rows)]
    block_bytes = 2 * max(min(block_rows, n_rows), 1) * selection.row_bytes
    return Dataset(replace(schema, index=frame.index), read, partitions, IN_MEMORY, block_bytes)


def select_pandas_columns(frame: pd.DataFrame, options: ReadOptions) -> Selection:
    """Apply `select_columns` to a pandas DataFrame."""
    columns = [_describe_column(frame, index, dtype) for index, dtype in enumerate(frame.dtypes)]
    selection = select_columns(columns, options, _FRAME_NAME, _is_named(frame.columns, options))
    # Parquet stores the index as a column, so a weight or a covariate may name it here too.
    levels = {name: _INDEX_LEVEL for name in frame.index.names if name in options.covariate_names}
    covariates = {**levels, **selection.covariate_indices}
    schema = replace(selection.schema, covariate_names=frozenset(covariates))
    return replace(selection, covariate_indices=covariates, schema=schema)


def _is_named(labels: pd.Index, options: ReadOptions) -> bool:
    """Return whether the columns are matched by their `labels`, as strings, or by position."""
    if all(isinstance(label, str) for label in labels):
        return True
    default_labels = pd.RangeIndex(len(labels))
    if options.is_bare_frame or labels.equals(default_labels):
        # scikit-learn ignores non-string labels, so they count only if they are requested.
        requested = set(options.default_columns or ())
        return bool(requested) and requested <= set(map(str, labels))
    if options.is_positional and set(labels) == set(default_labels):
        raise ValueError(
            f"The frame has the columns 0 to {len(labels) - 1} in another order, but the expected "
            "features have no names. Call `sort_index(axis=1)`, or `to_numpy()` to keep this order."
        )
    return True


def _describe_column(frame: pd.DataFrame, index: int, dtype: object) -> Column:
    name = str(frame.columns[index])
    if isinstance(dtype, pd.SparseDtype):
        dtype = dtype.subtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        check_dtype(dtype)
        return Column(name, dtype)
    series = frame.iloc[:, index]
    try:
        # The type of an object column must be inferred from its values.
        array = pa.array(series.dropna().iloc[:_SAMPLE_OBJECTS], from_pandas=True)
    except (pa.ArrowException, OverflowError):
        if pd.to_numeric(series.astype(str), errors="coerce").notna().any():
            return Column(name, np.dtype(float))  # Reading it reports the non-numeric value.
        return Column(name, None, "Python objects")
    return arrow.describe_field(pa.field(name, array.type), lambda: arrow.find_list_width([array]))


def convert_pandas_passthrough(frame: pd.DataFrame, selection: Selection) -> pa.Table:
    """Convert the passthrough columns of `frame`, followed by its index."""
    columns = frame.iloc[:, selection.passthrough_indices]
    columns.columns = pd.Index([str(label) for label in columns.columns], dtype=str)
    return pa.Table.from_pandas(columns, preserve_index=True)


def convert_pandas_rows(frame: pd.DataFrame, selection: Selection, start: int = 0) -> Block:
    """Convert the features and covariates of `frame`, whose first row has the index `start`."""
    covariates = {}
    for name, index in selection.covariate_indices.items():
        is_level = index == _INDEX_LEVEL
        column = frame.index.get_level_values(name) if is_level else frame.iloc[:, index]
        covariates[name] = convert_pandas_covariate(column)

    if selection.feature_indices != list(range(frame.shape[1])):
        frame = frame.iloc[:, selection.feature_indices]
    dtypes = set(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        values: Array = frame.to_numpy(np.result_type(*dtypes))
    else:
        arrays = [
            _convert_series(series, selection.columns[index], selection.table_name)
            for (_, series), index in zip(frame.items(), selection.feature_indices, strict=True)
        ]
        values = arrow.stack_features(arrays, selection, start)
    return Block(values, covariates=covariates)


def convert_pandas_covariate(column: pd.Series | pd.Index) -> Array:
    """Convert `column` to NumPy, with NaN, NaT or None for missing values."""
    try:
        return arrow.convert_covariate(pa.array(column, from_pandas=True))
    except (pa.ArrowException, TypeError):  # Arrow rejects labels of mixed types.
        return np.asarray(column)


def _convert_series(series: pd.Series, column: Column, table_name: str) -> pa.Array:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        if column.width is None and series.dtype == object:
            return pa.array(series.to_numpy(float, na_value=np.nan))
        array = pa.array(series, from_pandas=True)
        if column.width is not None and pa.types.is_null(array.type):
            return array.cast(pa.large_list(pa.from_numpy_dtype(column.dtype)))
        return array
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{table_name}: the column {column.name!r} has non-numeric values ({error}). "
            "Convert it, or name it in `exclude`."
        ) from None
