"""Spreadsheets. Their cells are converted to text, and parsed like those of a text file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeAlias

import pyarrow as pa
import python_calamine as calamine

from chunkpca._data.block import Block, Partition, batch_by_size
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance
from chunkpca._formats.base import select_variable
from chunkpca._formats.csv.dialect import NumberFormat, Record, is_number_like
from chunkpca._formats.csv.layout import Layout
from chunkpca._formats.csv.parser import RecordParser, TotalsCheck, get_cells
from chunkpca._formats.table import TABLE_OPTIONS, support_transposition
from chunkpca._formats.table_output import create_string_array
from chunkpca._storage.location import Location

RecordReader: TypeAlias = Callable[[Layout], Iterator[Record]]

OPTIONS = TABLE_OPTIONS | {"variable", "decimal", "thousands", "header", "skip_rows"}

_SAMPLE_ROWS = 1000
_BLOCK_CELLS = 2**16
_CELL_BYTES = 100  # calamine loads the entire sheet, and holds several copies while it does.


@support_transposition
def open_dataset(options: ReadOptions) -> Dataset:
    """Open the sheet that `options.variable` names, or else the only visible one with numbers."""
    location = options.data
    # The number format applies only to numbers that were entered as text.
    number_format = NumberFormat.from_options(options.decimal, options.thousands)
    decimal = number_format.decimal or "."
    number_format = replace(number_format, decimal=decimal)
    with _open_workbook(location) as workbook:
        title = _select_sheet(workbook, options.variable, location)
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
    sample = list(islice(_iter_records(sheet, (options.skip_rows or 0) + 1, decimal), _SAMPLE_ROWS))
    name = f"{location}, sheet {title!r}"
    read_records = partial(_read_records, location, title, decimal)
    read_column = partial(_read_column, read_records)
    parser = RecordParser(sample, options, number_format, None, name, read_column)
    block_rows = max(_BLOCK_CELLS // sheet.width, 1)
    block_bytes = _CELL_BYTES * sheet.height * sheet.width
    read = partial(_read_blocks, read_records, parser, block_rows)
    partitions, provenance = [Partition(None, name)], Provenance.from_files(location)
    return Dataset(parser.create_schema(), read, partitions, provenance, block_bytes, block_rows)


@contextmanager
def _open_workbook(location: Location) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with location.open() as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            yield workbook
    except calamine.CalamineError as error:
        raise ValueError(f"{location} is damaged, or is not a spreadsheet: {error}") from None


def _select_sheet(
    workbook: calamine.CalamineWorkbook, requested: str | None, location: Location
) -> str:
    sheets = [s for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    titles = [sheet.name for sheet in sheets]
    if requested is None:
        titles = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
        if len(titles) > 1:
            titles = [title for title in titles if _has_numbers(workbook, title)] or titles[:1]
    return select_variable(str(location), "sheet", titles, requested)


def _has_numbers(workbook: calamine.CalamineWorkbook, title: str) -> bool:
    sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
    records = islice(_iter_records(sheet, 1, "."), _SAMPLE_ROWS)
    return any(is_number_like(cell) for record in records for cell in record.cells)


def _iter_records(sheet: calamine.CalamineSheet, first_line: int, decimal: str) -> Iterator[Record]:
    """Yield the non-blank rows from `first_line` on, numbered as in the spreadsheet."""
    for line, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if line >= first_line and any(cells := [_format_cell(value, decimal) for value in row]):
            yield Record(line, cells)


def _format_cell(value: object, decimal: str) -> str:
    if isinstance(value, float):
        # Sheets store the identifier 7 as 7.0. `repr` preserves the exact value.
        return repr(value).removesuffix(".0").replace(".", decimal)
    return str(value).strip()


def _read_records(location: Location, title: str, decimal: str, layout: Layout) -> Iterator[Record]:
    with _open_workbook(location) as workbook:
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
    return _iter_records(sheet, layout.first_line, decimal)


def _read_column(read_records: RecordReader, layout: Layout, index: int) -> list[pa.Array]:
    return [create_string_array(get_cells(read_records(layout), [index]))]


def _read_blocks(
    read_records: RecordReader, parser: RecordParser, block_rows: int, partition: Partition
) -> Iterator[Block]:
    totals = TotalsCheck(parser.name)
    for records in batch_by_size(read_records(parser.layout), block_rows, lambda record: 1):
        block, _ = parser.parse(records, parser.number_format)
        totals.add(block.values, records.copy)
        yield block
    totals.validate()
