"""Delimited text files, read in chunks of complete records.

`pyarrow.csv` parses each chunk with the detected dialect. A chunk that it rejects is parsed cell by
cell, which accepts irregular text and reports the line of an error. A file is one partition, since
a line at an arbitrary offset may be inside quotes.
"""

import codecs
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import BinaryIO, NamedTuple

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from fsspec.compression import compr
from fsspec.utils import infer_compression

from chunkpca._data.block import Block, Partition, batch_by_size
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance
from chunkpca._formats.arrow import stack_features
from chunkpca._formats.csv import dialect
from chunkpca._formats.csv.dialect import NumberFormat, Record
from chunkpca._formats.csv.layout import Layout
from chunkpca._formats.csv.parser import RecordParser, TotalsCheck, get_cells
from chunkpca._formats.table import TABLE_OPTIONS, support_transposition
from chunkpca._formats.table_output import copy_to_buffer, create_string_array
from chunkpca._storage.location import Location

OPTIONS = TABLE_OPTIONS | {"delimiter", "decimal", "thousands", "encoding", "header", "skip_rows"}

_READ_BYTES = 2**16
_SAMPLE_BYTES = 2**18
_MIN_SAMPLE_LINES = 30
_MIN_CHUNK_BYTES = 2**22
_MAX_CHUNK_BYTES = 2**24
# A few names among numbers are not enough to distinguish other code pages from Windows-1252.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@support_transposition
def open_dataset(options: ReadOptions) -> Dataset:
    """Open a delimited text file, and detect its dialect and layout from its first lines."""
    location, name = options.data, str(options.data)
    number_format = NumberFormat.from_options(options.decimal, options.thousands)
    data = _read_bytes(location)
    head = next(data, b"")
    encoding = _detect_encoding(head, options.encoding, name)
    first_line = (options.skip_rows or 0) + 1
    lines: list[str] = []
    for chunk in _split_chunks(chain([head], data), encoding, _SAMPLE_BYTES, first_line, name):
        lines += chunk.decode_lines()
        if len(lines) >= _MIN_SAMPLE_LINES:
            break
    if options.delimiter is None:
        delimiter = dialect.detect_delimiter(lines, (options.decimal, options.thousands))
    else:
        delimiter = dialect.validate_delimiter(options.delimiter)
    if delimiter in (",", dialect.WHITESPACE):
        number_format = replace(number_format, default_decimal=".")

    file = _TextFile(location, encoding, delimiter)
    sample = dialect.parse_records(lines, first_line, delimiter, name)
    parser = RecordParser(sample, options, number_format, delimiter, name, file.read_column)
    # Each column of a chunk costs a call, which a wide table must amortize over enough rows.
    chunk_bytes = max(_MIN_CHUNK_BYTES, min(2**11 * parser.layout.field_count, _MAX_CHUNK_BYTES))
    block_rows = chunk_bytes // parser.layout.field_count + 1  # A field has at least one byte.
    read, partitions = partial(_read_blocks, file, parser, chunk_bytes), [Partition(None, name)]
    schema, provenance = parser.create_schema(), Provenance.from_files(location)
    return Dataset(schema, read, partitions, provenance, 12 * chunk_bytes, block_rows)


class _Chunk(NamedTuple):
    text: bytes  # complete records, in UTF-8
    first_line: int  # counted from 1
    line_count: int

    def decode_lines(self) -> list[str]:
        # Invalid bytes are harmless in a column that is not read.
        return [line.decode(errors="replace") for line in self.text.splitlines(keepends=True)]


@dataclass(frozen=True)
class _TextFile:
    location: Location
    encoding: str
    delimiter: str

    def read_chunks(self, layout: Layout, chunk_bytes: int) -> Iterator[_Chunk]:
        data, name = _read_bytes(self.location), str(self.location)
        return _split_chunks(data, self.encoding, chunk_bytes, layout.first_line, name)

    def parse_records(self, chunk: _Chunk) -> list[Record]:
        lines, name = chunk.decode_lines(), str(self.location)
        return dialect.parse_records(lines, chunk.first_line, self.delimiter, name)

    def parse_table(
        self, chunk: _Chunk, layout: Layout, types: Mapping[int, pa.DataType], decimal: str = "."
    ) -> pa.Table | None:
        """Parse the columns in `types`, named by index. Return None if `chunk` is irregular."""
        names = [str(index) for index in range(layout.field_count)]
        block_size = max(2**19, 64 * len(chunk.text) // chunk.line_count)
        try:
            table = pyarrow.csv.read_csv(
                copy_to_buffer(chunk.text),
                pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types={str(index): types[index] for index in types},
                    include_columns=list(map(str, types)),
                    null_values=list(dialect.MISSING),
                    decimal_point=decimal,
                ),
            )
        except (pa.ArrowInvalid, pa.ArrowKeyError):
            if self.delimiter != dialect.WHITESPACE or b'"' in chunk.text:
                return None
            # Arrow supports only a single space as the delimiter.
            text = b"\n".join(b" ".join(line.split()) for line in chunk.text.splitlines())
            if text == chunk.text:
                return None
            return self.parse_table(chunk._replace(text=text), layout, types, decimal)
        return table if len(table) == chunk.line_count else None

    def read_column(self, layout: Layout, index: int) -> Iterator[pa.Array]:
        for chunk in self.read_chunks(layout, _MIN_CHUNK_BYTES):
            table = self.parse_table(chunk, layout, {index: pa.string()})
            column = None if table is None else pc.utf8_trim_whitespace(table[0])
            # An empty cell may be a blank row, and Arrow keeps the quotes of a padded cell.
            if column is None or pc.any(pc.match_substring_regex(column, '^("|$)')).as_py():
                column = create_string_array(get_cells(self.parse_records(chunk), [index]))
            yield column


def _read_blocks(
    file: _TextFile, parser: RecordParser, chunk_bytes: int, partition: Partition
) -> Iterator[Block]:
    number_format, totals = parser.number_format, TotalsCheck(parser.name)
    with ThreadPoolExecutor(1) as pool:
        # Arrow parses a chunk while the next one is read, with the format known at that time.
        tasks = (
            (chunk, pool.submit(_parse_regular_chunk, file, parser, chunk, number_format))
            for chunk in file.read_chunks(parser.layout, chunk_bytes)
        )
        for task, _ in pairwise(chain(tasks, [None])):
            assert task is not None
            chunk, future = task
            block = future.result()
            if block is None:
                block, number_format = parser.parse(file.parse_records(chunk), number_format)
            if block.n_rows:
                totals.add(block.values, partial(file.parse_records, chunk))
                yield block
    totals.validate()


def _parse_regular_chunk(
    file: _TextFile, parser: RecordParser, chunk: _Chunk, number_format: NumberFormat
) -> Block | None:
    """Parse `chunk` with Arrow. Return None unless each line is a full row of plain numbers."""
    layout, selection = parser.layout, parser.selection
    features, auxiliary = selection.feature_indices, selection.auxiliary_indices
    if set(features) & set(auxiliary) or layout.field_count < parser.min_field_count:
        return None
    # While the decimal mark is unknown, only integers are unambiguous.
    types = dict.fromkeys(features, pa.float64() if number_format.decimal else pa.int64())
    empty = [index for index in parser.empty_indices if index < layout.field_count]
    types |= dict.fromkeys([*empty, *range(len(layout.columns), layout.field_count)], pa.null())
    types |= dict.fromkeys(auxiliary, pa.string())
    table = file.parse_table(chunk, layout, types, number_format.decimal or ".")
    if table is None:
        return None
    arrays = table.columns[: len(features)]
    values = stack_features(arrays, selection)
    if all(array.null_count for array in arrays) and np.isnan(values).all(axis=1).any():
        return None  # The row may be blank, and must then be skipped.
    columns = {index: pc.utf8_trim_whitespace(table[str(index)]) for index in auxiliary}
    lines = range(chunk.first_line, chunk.first_line + chunk.line_count)
    return parser.create_block(values, columns, lines, number_format)


def _read_bytes(location: Location) -> Iterator[bytes]:
    """Yield the decompressed contents of a file, in small pieces."""
    is_gzip = location.suffix in (".gzip", ".bgz")  # fsspec infers gzip only from .gz.
    compression = "gzip" if is_gzip else infer_compression(location.name)
    with ExitStack() as stack:
        file = stack.enter_context(location.open())
        try:
            member = {"filename": _get_zip_member(file, location)} if compression == "zip" else {}
            stream = stack.enter_context(compr[compression](file, mode="rb", **member))
            yield from iter(partial(stream.read, _READ_BYTES), b"")
        except ValueError:
            raise
        except Exception as error:  # Each codec has different exception types.
            raise OSError(f"Cannot read {location} to its end: {error}") from error


def _get_zip_member(file: BinaryIO, location: Location) -> str:
    names = zipfile.ZipFile(file).namelist()
    members = [name for name in names if not (name.startswith("__MACOSX") or name.endswith("/"))]
    if len(members) != 1:
        raise ValueError(f"{location} contains {len(members)} files; expected one. Unpack it.")
    return members[0]


def _detect_encoding(head: bytes, requested: str | None, name: str) -> str:
    encoding = requested or chardet.detect(head, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(
            f"{name} does not look like text. If it is text, pass its `encoding`. Otherwise pass "
            "its `format`."
        )
    try:
        # A file that starts as ASCII may continue as UTF-8.
        return codecs.lookup(encoding).name.replace("ascii", "utf-8").removesuffix("-sig")
    except LookupError:
        raise ValueError(f"Unknown `encoding` {encoding!r}. Try 'utf-8' or 'cp1252'.") from None


def _split_chunks(
    data: Iterable[bytes], encoding: str, chunk_bytes: int, first_line: int, name: str
) -> Iterator[_Chunk]:
    """Split the contents of a file, from `first_line` on, into chunks of about `chunk_bytes`."""
    if encoding != "utf-8":
        data = map(str.encode, codecs.iterdecode(data, encoding))
    line, remainder = 1, b""
    try:
        for piece in chain(map(b"".join, batch_by_size(data, chunk_bytes, len)), [b""]):
            text = remainder + piece
            if line == 1:
                text = text.removeprefix(codecs.BOM_UTF8)
            is_last = len(piece) < chunk_bytes
            end = len(text) if is_last else _find_last_record_end(text)
            text, remainder = text[:end], text[end:]
            line_count, skipped = _count_lines(text) if text else 0, max(first_line - line, 0)
            if skipped:
                text = b"".join(text.splitlines(keepends=True)[skipped:])
            if text:
                yield _Chunk(text, line + skipped, line_count - skipped)
            line += line_count
    except UnicodeError as error:
        raise ValueError(f"{name}: {error}. Pass the correct `encoding`.") from None


def _count_lines(text: bytes) -> int:
    # NumPy is several times as fast as `bytes.count`, and releases the GIL.
    codes = np.frombuffer(text, np.uint8)
    is_end = codes == ord("\n")
    if b"\r" in text:
        is_end[:-1] |= (codes[:-1] == ord("\r")) & ~is_end[1:]
    return int(np.count_nonzero(is_end[:-1])) + 1


def _find_line_start(text: bytes, offset: int) -> int:
    return max(text.rfind(b"\n", 0, offset), text.rfind(b"\r", 0, offset)) + 1


def _find_last_record_end(text: bytes) -> int:
    """Return the offset after the last line terminator that is not inside quotes."""
    last_line_end = end = _find_line_start(text, len(text) - text.endswith(b"\r"))
    quote_count = text.count(b'"', 0, end) if b'"' in text else 0
    while quote_count % 2:
        start = _find_line_start(text, text.rfind(b'"', 0, end))
        quote_count -= text.count(b'"', start, end)
        end = start
    # A quote that remains open for an entire chunk is a literal, such as the symbol for inches.
    return end or last_line_end
