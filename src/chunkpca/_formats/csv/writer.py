"""Results as one CSV or TSV file, in UTF-8."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from chunkpca._data.block import Block
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.schema import UNKNOWN
from chunkpca._formats import table_output
from chunkpca._formats.base import create_lazy_partitions
from chunkpca._formats.table_output import TableBuilder, create_string_array
from chunkpca._storage.location import Location

_PARTITION_BYTES = 2**25
# A spreadsheet evaluates such text as a formula, unless it starts with an apostrophe. Text that has
# leading apostrophes gets another one, so that the escaping is reversible.
_FORMULA = r"['\s]*[=+\-@\t\r]"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?([eE][+-]?\d+)?$"
# CSV has no metadata, so the signature is a spelling of the last value that every parser accepts
# and no other writer produces: 1.5e-0, 1.5e-0007, -NaN or INFINITY.
_SIGNATURE = re.compile(rb"(\de-0|\de[+-]0\d{3}|-NaN|INFINITY)\n\Z")
_NONFINITE_SIGNATURES = {b"nan": b"-NaN", b"inf": b"INFINITY", b"-inf": b"-INFINITY"}
_MAX_NUMBER_BYTES = 64


class CsvWriter(Writer[bytes]):
    """Writes a result as one delimited text file."""

    supported_options = ("storage_options",)
    is_tabular = True

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        builder, delimiter = _create_builder(schema), _get_delimiter(options.location)
        self._encode = partial(_encode_block, builder, _flatten_schema(builder.schema), delimiter)
        self._file = path.open("wb+")
        self._header_bytes = self._file.write(_encode_header(builder.schema.names, delimiter))

    @property
    def write_block(self) -> Callable[[Block], Sequence[bytes]]:
        return self._encode

    def append(self, pending: bytes) -> None:
        self._file.write(pending)

    def commit(self, schema: OutputSchema) -> None:
        if self._file.tell() > self._header_bytes:
            value = re.split(rb"[,\t\n]", _read_tail(self._file))[-2]
            self._file.seek(-len(value) - 1, os.SEEK_END)
            self._file.write(_add_signature(value) + b"\n")

    def close(self) -> None:
        self._file.close()

    @staticmethod
    def validate(schema: OutputSchema, options: WriteOptions) -> None:
        _flatten_schema(_create_builder(schema).schema)

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        if location.is_directory():
            return False
        with location.open() as file:
            # A header without rows has no value to sign, and no data to lose. A line that has a
            # number or a carriage return can hold rows in another dialect.
            is_header = not re.search(rb"\b\d|\r", file.readline())
            return (is_header and not file.read(1)) or bool(_SIGNATURE.search(_read_tail(file)))

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        file_schema, location = _flatten_schema(_create_builder(schema).schema), options.location
        read = partial(_read_range, file_schema, location)
        partitions = create_lazy_partitions(read, location, _split_ranges(location))
        return table_output.create_dask_frame(partitions, file_schema)


WRITER = CsvWriter


def _get_delimiter(location: Location) -> str:
    return "\t" if location.suffix == ".tsv" else ","


def _read_tail(file: BinaryIO) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _MAX_NUMBER_BYTES, 0))
    return file.read()


def _add_signature(number: bytes) -> bytes:
    mantissa, _, exponent = number.partition(b"e")
    suffix = b"e%+05d" % int(exponent) if exponent else b"e-0"
    return _NONFINITE_SIGNATURES.get(number, mantissa + suffix)


def _create_builder(output: OutputSchema) -> TableBuilder:
    if output.samples.size != UNKNOWN:  # The first labels of a stream do not represent the rest.
        coords = {name: _simplify_times(coord) for name, coord in output.samples.coords.items()}
        output = replace(output, samples=replace(output.samples, coords=coords))
    return table_output.create_file_builder(output)


def _simplify_times(coord: Coordinate) -> Coordinate:
    """Drop fractional seconds that are all zero, and format durations with their unit."""
    values, kind = coord.values, coord.values.dtype.kind
    if kind in "Mm" and np.array_equal(values.astype(f"{kind}8[s]"), values, equal_nan=True):
        values = values.astype(f"{kind}8[s]")
    return replace(coord, values=values.astype(str) if kind == "m" else values)


def _flatten_schema(schema: pa.Schema) -> pa.Schema:
    """Replace dictionary and string types by plain ones, and reject types that CSV cannot hold."""
    fields = []
    for field in schema:
        data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if pa.types.is_nested(data_type) or re.search("binary|extension", str(data_type)):
            raise ValueError(
                f"CSV cannot hold {field.name!r}, of type {data_type}. Write to .parquet."
            )
        fields.append(field.with_type(pa.string() if "string" in str(data_type) else data_type))
    return pa.schema(fields, schema.metadata)


def _map_strings(function: Callable[[pa.Array], pa.Array], table: pa.Table) -> pa.Table:
    columns = [
        function(column) if column.type == pa.string() else column for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _escape_formulas(strings: pa.Array) -> pa.Array:
    escaped = pc.replace_substring_regex(strings, f"^({_FORMULA})", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(strings, _NEGATIVE_NUMBER), strings, escaped)


def _unescape_formulas(strings: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(strings, f"^'({_FORMULA})", r"\1", max_replacements=1)


def _quote_strings(delimiter: str, strings: pa.Array) -> pa.Array:
    """Quote all strings in CSV, but in TSV only where needed, since PLINK reads quotes as data."""
    pattern = r'(?s)^(|.*["\t\r\n].*)$' if delimiter == "\t" else r"(?s)^(.*)$"
    escaped = pc.replace_substring(strings, '"', '""')
    return pc.replace_substring_regex(escaped, pattern, r'"\1"', max_replacements=1)


def _encode_header(names: Sequence[str], delimiter: str) -> bytes:
    strings = create_string_array(["" if name == "__index_level_0__" else name for name in names])
    fields = _quote_strings(delimiter, _escape_formulas(strings))
    return f"{delimiter.join(fields.to_pylist())}\n".encode()


def _encode_block(
    builder: TableBuilder, schema: pa.Schema, delimiter: str, block: Block
) -> Sequence[bytes]:
    table = _map_strings(_escape_formulas, builder.build(block).cast(schema))
    if delimiter == "\t" and pa.string() in schema.types:
        # Arrow's writer quotes either all strings or none.
        columns = _map_strings(partial(_quote_strings, delimiter), table).columns
        fields = [column.cast(pa.string()) for column in columns]
        separator = create_string_array([delimiter])[0]
        lines = pc.binary_join_element_wise(*fields, separator, null_handling="replace")
        return ["\n".join([*lines.to_pylist(), ""]).encode()]
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    pyarrow.csv.write_csv(table, sink, options)
    return [sink.getvalue().to_pybytes()]


def _split_ranges(location: Location) -> Iterator[range]:
    """Yield byte ranges of complete records that cover the file after its header."""
    with location.open() as file:
        start = 0
        while text := file.read(_PARTITION_BYTES if start else 0) + file.readline():
            quote_count = text.count(b'"')
            while quote_count % 2 and (line := file.readline()):
                quote_count += line.count(b'"')
            if start:
                yield range(start, file.tell())
            start = file.tell()


def _read_range(schema: pa.Schema, location: Location, offsets: range) -> object:
    table = pyarrow.csv.read_csv(
        table_output.copy_to_buffer(location.read_ranges([offsets.start], len(offsets))[0]),
        pyarrow.csv.ReadOptions(column_names=schema.names, block_size=len(offsets) + 1),
        pyarrow.csv.ParseOptions(delimiter=_get_delimiter(location), newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=schema,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    table = _map_strings(_unescape_formulas, table)
    return table_output.to_pandas(table.replace_schema_metadata(schema.metadata))
