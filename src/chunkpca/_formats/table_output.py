"""Results as Arrow tables and pandas frames: row labels, passthrough columns, then the values.

Arrays are built from buffers, because `pa.array` imports pandas, which takes longer than many jobs.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from chunkpca._data.block import Block, RowColumns
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.dataset import Dataset
from chunkpca._data.output import OutputSchema
from chunkpca._data.schema import Axes, PassthroughSchema
from chunkpca._math.arrays import Array, split_range

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd

DEFAULT_INDEX_METADATA = {b"chunkpca": b"row numbers"}
"""Field metadata of a pandas index that only counts the rows, and is omitted from files."""

_TILE_BYTES = 2**17  # Transposing takes half the time on tiles that fit in the cache.


class TableBuilder:
    """Converts result blocks to tables. With `vector`, the values are one list column."""

    def __init__(self, output: OutputSchema, vector: str | None = None) -> None:
        self._samples, self._vector = output.samples, vector
        passthrough = output.passthrough.schema if output.passthrough else pa.schema([])
        self._passthrough_fields = list(passthrough)
        labels = _get_row_labels(output.samples)
        self._labels = {name: labels[name] for name in labels if name not in passthrough.names}
        self.label_names = [*self._labels, *passthrough.names]

        value_type = pa.from_numpy_dtype(output.dtype)
        value_types = dict.fromkeys(output.column_names, value_type)
        if vector:
            value_types = {vector: pa.list_(value_type, output.columns.size)}
        elif len(value_types) < output.columns.size:
            raise ValueError("A table cannot have two columns of one name. Write to .zarr or .npy.")
        if conflicts := sorted(set(self.label_names) & set(value_types)):
            raise ValueError(
                f"The passthrough column {conflicts[0]!r} has the name of a column of the result. "
                "Rename it, or remove it from `keep`."
            )
        fields = [(name, _to_arrow(labels[name].values.flat[:1]).type) for name in self._labels]
        self.schema = pa.schema([*fields, *passthrough, *value_types.items()], passthrough.metadata)

    def build(self, block: Block) -> pa.Table:
        """Return `block` as a table with `self.schema`."""
        columns = [_to_arrow(self._get_labels(name, block)) for name in self._labels]
        columns += [_cast_column(block.passthrough, field) for field in self._passthrough_fields]
        values = block.values.reshape(block.n_rows, -1) if block.values.ndim < 2 else block.values
        if self._vector:
            width = values.shape[1]
            columns.append(pa.FixedSizeListArray.from_arrays(_wrap_numbers(values), width))
        else:
            columns += map(_wrap_numbers, _transpose(values))
        return pa.Table.from_arrays(columns, schema=self.schema)

    def _get_labels(self, name: str, block: Block) -> Array:
        if block.samples:  # Each item of a stream has separate labels.
            return _get_row_labels(block.samples)[name].values
        assert block.region is not None
        labels = self._labels[name].broadcast_to(self._samples.dims or (), self._samples.shape)
        return labels[block.region].ravel()


def create_file_builder(output: OutputSchema, vector: str | None = None) -> TableBuilder:
    """Return the builder of the tables that are written to a file."""
    if len(output.samples.shape) > 1 and output.samples.dims is None:
        raise ValueError(
            f"The samples span {len(output.samples.shape)} axes without names, which a table "
            "cannot represent. Write to .zarr, .npy or .nc."
        )
    if output.passthrough:
        schema = _drop_default_index(output.passthrough.schema)
        output = replace(output, passthrough=replace(output.passthrough, schema=schema))
    return TableBuilder(output, vector)


def _drop_default_index(schema: pa.Schema) -> pa.Schema:
    names = [field.name for field in schema if field.metadata == DEFAULT_INDEX_METADATA]
    if not names:
        return schema
    metadata = schema.pandas_metadata | {"index_columns": []}
    metadata["columns"] = [item for item in metadata["columns"] if item["field_name"] not in names]
    fields = [field for field in schema if field.name not in names]
    return pa.schema(fields, {"pandas": json.dumps(metadata)})


def _get_row_labels(samples: Axes) -> dict[str, Coordinate]:
    """Return the coordinates along the rows. Of several axes, those without one are numbered."""
    coords = {name: coord for name, coord in samples.coords.items() if coord.dims}
    if samples.dims and len(samples.dims) > 1:
        sizes = zip(samples.dims, samples.shape, strict=True)
        coords = {dim: Coordinate((dim,), np.arange(size)) for dim, size in sizes} | coords
    return {name: Coordinate(*coord.to_xarray()[:2]) for name, coord in coords.items()}


def create_string_array(strings: Sequence[str]) -> pa.Array:
    """Return `pa.array(strings)`, without importing pandas."""
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def copy_to_buffer(data: bytes | Array) -> pa.Buffer:
    """Copy `data` into memory that Arrow owns, for a function that runs on Arrow's threads.

    Such a thread may release its input late. If that is a Python object and the interpreter is
    exiting, the process aborts.
    """
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return buffer


def _to_arrow(labels: Array) -> pa.Array:
    """Convert `labels`. Objects, such as cftime dates, become strings."""
    if labels.dtype.kind in "OSUT":
        return create_string_array(labels.astype(np.dtypes.StringDType()).tolist())
    if labels.dtype.kind in "iuf":
        return _wrap_numbers(labels.astype(labels.dtype.newbyteorder("="), copy=False))
    return pa.array(labels)


def _wrap_numbers(values: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values).reshape(-1))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, buffers)


def _transpose(values: Array) -> Array:
    columns = np.empty(values.shape[::-1], values.dtype)
    for rows in split_range(len(values), max(_TILE_BYTES // max(values[:1].nbytes, 1), 16)):
        columns[:, rows] = values[rows].T
    return columns


def is_convertible(actual: pa.DataType, expected: pa.DataType) -> bool:
    """Reject casts between strings and other types, by which Arrow would turn "007" into 7."""
    is_same_kind = ("string" in str(actual)) == ("string" in str(expected))
    return is_same_kind or bool(pa.types.is_null(actual))


def _cast_column(table: pa.Table, field: pa.Field) -> pa.Array:
    column = table[field.name]
    if is_convertible(column.type, field.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            # Copy the column, since pickling a slice would serialize its parent.
            return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)]).cast(field.type)
    raise ValueError(
        f"The passthrough column {field.name!r} has type {field.type} in the first rows and "
        f"{column.type} in later rows. Give it one type throughout."
    )


def widen_dictionaries(schema: pa.Schema) -> pa.Schema:
    """Use int32 dictionary indices, since a later file or partition may have more categories."""
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type):
            wide_type = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            schema = schema.set(index, field.with_type(wide_type))
    return schema


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    """Convert `table`, with the dtypes in its pandas metadata or else with lossless ones."""
    mapper = None if table.schema.pandas_metadata else _get_lossless_dtype
    return table.to_pandas(types_mapper=mapper)


def _get_lossless_dtype(data_type: pa.DataType) -> object:
    """Return a pandas dtype, or None for the default, under which a null makes integers floats."""
    import pandas as pd

    if pa.types.is_integer(data_type):
        return pd.api.types.pandas_dtype(str(data_type).replace("int", "Int").replace("u", "U"))
    if data_type in (pa.string(), pa.large_string()):
        return pd.StringDtype("pyarrow")
    tests = (pa.types.is_floating, pa.types.is_timestamp, pa.types.is_dictionary)
    return None if any(test(data_type) for test in tests) else pd.ArrowDtype(data_type)


def attach_passthrough(
    dataset: Dataset,
    columns: object,
    restore: Callable[[pa.Table], object] = to_pandas,
    is_required: bool = True,
) -> Dataset:
    """Attach `columns`, a table or a dict of arrays in memory, as the passthrough columns."""
    table = pa.table(columns)
    if len(table) != dataset.schema.n_rows:
        raise ValueError(f"The input has {len(table)} labels for {dataset.schema.n_rows} rows.")
    passthrough = PassthroughSchema(table.schema, restore, is_required)
    dataset = dataset.attach(RowColumns(passthrough=table))
    return replace(dataset, schema=replace(dataset.schema, passthrough=passthrough))


def blocks_to_table(blocks: Sequence[Block], output: OutputSchema) -> pa.Table:
    """Concatenate result `blocks` into an Arrow table."""
    builder = TableBuilder(output)
    return pa.concat_tables(map(builder.build, blocks)) if blocks else builder.schema.empty_table()


def blocks_to_pandas(blocks: Sequence[Block], output: OutputSchema) -> "pd.DataFrame":
    """Concatenate result `blocks` into a pandas DataFrame."""
    return to_pandas(blocks_to_table(blocks, output))


def create_lazy_frame(partitions: Sequence[object], output: OutputSchema) -> "dd.DataFrame":
    """Create a dask DataFrame from delayed results of `blocks_to_pandas`."""
    return create_dask_frame(partitions, TableBuilder(output).schema)


def create_dask_frame(partitions: Sequence[object], schema: pa.Schema) -> "dd.DataFrame":
    """Create a dask DataFrame from delayed results of `to_pandas` on tables with `schema`."""
    import dask.dataframe
    from dask.dataframe.utils import clear_known_categories

    empty = to_pandas(schema.empty_table())
    # By default, dask converts all objects, such as dates and bytes, to strings.
    with dask.config.set({"dataframe.convert-string": False}):
        if not partitions:
            return dask.dataframe.from_pandas(empty, npartitions=1)
        meta = clear_known_categories(empty)
        return dask.dataframe.from_delayed(list(partitions), meta, verify_meta=False)
