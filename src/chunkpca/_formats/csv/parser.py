"""Conversion of records of text cells to blocks, for text files and spreadsheets."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from chunkpca._data.block import Block
from chunkpca._data.options import ReadOptions
from chunkpca._data.schema import UNKNOWN, NoRowsError, PassthroughSchema, Schema
from chunkpca._formats import table
from chunkpca._formats.csv.dialect import MISSING, NumberFormat, Record, is_number_like
from chunkpca._formats.csv.layout import Layout, detect_layout, estimate_value
from chunkpca._formats.table_output import create_string_array
from chunkpca._math.arrays import Array

_TOTAL_LABEL = re.compile(r"(?i)\b(totale?s?|totaal|summ?[ae]?|somme|gesamt\w*)\b")
_ISO_DATE = re.compile(r"\d{4}-\d\d(?:-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?)?")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_COVARIATE_DTYPES = {"date": "M8[us]", "boolean": "f8", "text": "O"}


def get_cells(records: Iterable[Record], indices: Sequence[int]) -> list[str]:
    """Return the cells of the columns at `indices`, in row-major order."""
    return [cells[index] if index < len(cells) else "" for _, cells in records for index in indices]


class RecordParser:
    """Infers a table's layout and types from its first records, and converts records to blocks.

    Parameters
    ----------
    sample : sequence of Record
        The first records, including any title and header.
    options : ReadOptions
        Select the columns, and override the detected layout.
    number_format : NumberFormat
        The marks that are known in advance.
    delimiter : str or None
        None for a spreadsheet.
    name : str
        Identifies the table in error messages.
    read_column : callable
        Receives the layout and a column's index, and yields all of its text, in batches.
    """

    def __init__(
        self,
        sample: Sequence[Record],
        options: ReadOptions,
        number_format: NumberFormat,
        delimiter: str | None,
        name: str,
        read_column: Callable[[Layout, int], Iterable[pa.Array]],
    ) -> None:
        if not sample:
            raise NoRowsError(
                f"{name} is empty{' below `skip_rows`' if options.skip_rows else ''}."
            )
        layout = detect_layout(sample, options.header, options.skip_rows is None, delimiter, name)
        columns = layout.columns
        body = [record for record in sample if record.line >= layout.first_line]
        table.check_has_rows(len(body), options, name)
        if delimiter and [column.reason for column in columns] == [table.TEXT]:
            raise ValueError(f"{name} seems to be one column of text. Pass its `delimiter`.")
        self._read_column = partial(read_column, layout)
        find_row_numbers = partial(_find_row_numbers, body, self._read_column)
        selection = table.select_columns(
            columns, options, name, layout.has_header, find_row_numbers
        )
        self.name, self.delimiter, self.layout, self.selection = name, delimiter, layout, selection
        self.number_format = number_format.infer(get_cells(body, selection.feature_indices))
        self._covariate_types = {
            covariate: _infer_type(get_cells(body, [index]), covariate == options.weight)
            for covariate, index in selection.covariate_indices.items()
        }
        # Passthrough columns remain text, so that an identifier loses no zero or digit.
        fields = [(columns[index].name, pa.string()) for index in selection.passthrough_indices]
        self._passthrough_schema = pa.schema(fields)
        # Empty trailing fields may be omitted.
        nonempty = [index for index, column in enumerate(columns) if column.reason != table.EMPTY]
        self.min_field_count = max([*nonempty, *selection.read_indices]) + 1
        # Columns that were excluded as empty must remain so, or a feature would be lost.
        self.empty_indices: list[int] = []
        if options.infer_features and options.columns is None:
            reasons = [selection.schema.excluded_columns.get(column.name) for column in columns]
            self.empty_indices = [i for i, reason in enumerate(reasons) if reason == table.EMPTY]

    def create_schema(self) -> Schema:
        """Return the schema of the blocks, and log if the table has no header."""
        fields = self._passthrough_schema
        passthrough = PassthroughSchema(fields, pa.table) if len(fields) else None
        schema = self.selection.create_schema(UNKNOWN, passthrough, self._read_column)
        if self.layout.has_header:
            return schema
        note = f"{self.name} was read without a header: its first row is data."
        logging.getLogger("chunkpca").info(note)
        return replace(schema, notes=(note,))

    def parse(
        self, records: Sequence[Record], number_format: NumberFormat
    ) -> tuple[Block, NumberFormat]:
        """Return the block of `records`, and `number_format` with the marks that they reveal."""
        self._check_fields(records)
        indices, lines = self.selection.feature_indices, [record.line for record in records]
        cells, width = get_cells(records, indices), len(indices)
        number_format = number_format.infer(cells)

        def describe_feature(offset: int) -> str:
            return self._describe_cell(lines, indices[offset % width], offset // width)

        values = number_format.parse(cells, describe_feature)
        columns = {index: get_cells(records, [index]) for index in self.selection.auxiliary_indices}
        for index, column in columns.items():
            if invalid_rows := [row for row, cell in enumerate(column) if "\ufffd" in cell]:
                raise ValueError(
                    f"{self._describe_cell(lines, index, invalid_rows[0])}: the encoding differs "
                    "from that at the start of the file. Pass `encoding`, such as 'cp1252'."
                )
        arrays = {index: create_string_array(column) for index, column in columns.items()}
        block = self.create_block(values.reshape(-1, width), arrays, lines, number_format)
        return block, number_format

    def create_block(
        self,
        values: Array,
        columns: dict[int, table.ArrowArray],
        lines: Sequence[int],
        number_format: NumberFormat,
    ) -> Block:
        """Combine `values` with the text of the passthrough and covariate `columns`, by index."""
        arrays = [columns[index] for index in self.selection.passthrough_indices]
        passthrough = pa.table(arrays, schema=self._passthrough_schema) if arrays else None
        covariates = {}
        for name, index in self.selection.covariate_indices.items():
            cells, kind = columns[index].to_pylist(), self._covariate_types[name]
            describe_cell = partial(self._describe_cell, lines, index)
            covariates[name] = _parse_covariate(cells, kind, number_format, describe_cell)
        return Block(values, passthrough, covariates)

    def _check_fields(self, records: Sequence[Record]) -> None:
        column_count = len(self.layout.columns)
        for line, cells in records:
            if len(cells) < self.min_field_count or any(cells[column_count:]):
                raise ValueError(
                    f"{self.name}, line {line} has {len(cells)} fields where the table has "
                    f"{column_count}, split at {self.delimiter!r}. Correct the line, or check "
                    "`delimiter`, `decimal` and `skip_rows`."
                )
            for index in self.empty_indices:
                if index < len(cells) and is_number_like(cells[index]):
                    raise ValueError(
                        f"{self._describe_cell([line], index, 0)}: {cells[index]!r} is a number, "
                        "but the column was excluded because its first rows are empty. Name it in "
                        "`columns` or `exclude`."
                    )

    def _describe_cell(self, lines: Sequence[int], index: int, row: int) -> str:
        return f"{self.name}, line {lines[row]}, column {self.layout.columns[index].name!r}"


class TotalsCheck:
    """Rejects a last row that holds the totals of the other rows, which would dominate a fit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._sums = self._last_row = np.zeros(1)
        self._get_records: Callable[[], Sequence[Record]] = list

    def add(self, values: Array, get_records: Callable[[], Sequence[Record]]) -> None:
        """Accumulate the next `values`, whose records `get_records` returns."""
        with np.errstate(all="ignore"):
            sums = values.sum(axis=0)
            self._sums = self._sums + (np.nansum(values, axis=0) if np.isnan(sums).any() else sums)
        self._last_row, self._get_records = values[-1], get_records

    def validate(self) -> None:
        """Raise if the last row has a label such as "Total" and the sum of any column."""
        is_total = np.isclose(2 * self._last_row, self._sums, rtol=1e-4, atol=0)
        if (is_total & (self._last_row != 0)).any():
            line, cells = self._get_records()[-1]
            if any(map(_TOTAL_LABEL.search, cells)):
                raise ValueError(
                    f"{self._name}, line {line} holds the totals of the rows above it, and is not "
                    "an observation. Remove it."
                )


def _find_row_numbers(
    sample: Sequence[Record], read_column: table.ColumnReader, indices: list[int]
) -> Iterator[int]:
    """Yield those of `indices` whose columns count the rows. `sample` rules out most of them."""
    for index in indices:
        if (
            list(map(estimate_value, get_cells(sample[:2], [index]))) in ([0, 1], [1, 2])
            and table.is_row_counter([create_string_array(get_cells(sample, [index]))])
            and table.is_row_counter(read_column(index))
        ):
            yield index


def _infer_type(cells: Sequence[str], is_weight: bool) -> str:
    """Infer a covariate's type. Dates with a UTC offset remain text, which preserves the offset."""
    present = [cell for cell in cells if cell not in MISSING]
    if all(map(is_number_like, present)):
        return "weight" if is_weight else "number"
    if all(map(_ISO_DATE.fullmatch, present)):
        return "date"
    return "boolean" if all(cell.lower() in _BOOLEANS for cell in present) else "text"


def _parse_covariate(
    cells: Sequence[str],
    kind: str,
    number_format: NumberFormat,
    describe_cell: Callable[[int], str],
) -> Array:
    """Parse `cells` as the type `kind`. A missing value becomes NaN, NaT or None."""
    if kind in ("weight", "number"):
        number_format = number_format.infer(cells)
        numbers = number_format.parse(cells, describe_cell)
        return numbers if kind == "weight" else _preserve_labels(numbers, cells, number_format)
    values: Array = np.full(len(cells), None, _COVARIATE_DTYPES[kind])
    for row, cell in enumerate(cells):
        if cell in MISSING:
            continue
        try:
            if kind == "date" and not _ISO_DATE.fullmatch(cell):
                raise ValueError(cell)
            values[row] = _BOOLEANS[cell.lower()] if kind == "boolean" else cell
        except (KeyError, ValueError):
            raise ValueError(
                f"{describe_cell(row)}: {cell!r} is not a {kind} like earlier cells. Correct it."
            ) from None
    return values


class _NumericLabel(float):
    """A number whose `str` is the text of its cell, so that the groups 1.1 and 1.10 differ."""

    text: str

    def __str__(self) -> str:
        return self.text


def _preserve_labels(numbers: Array, cells: Sequence[str], number_format: NumberFormat) -> Array:
    """Return `numbers`, as objects if a cell is not the shortest text of its value."""
    labels: dict[str, _NumericLabel] = {}
    for cell, number in dict(zip(cells, numbers.tolist(), strict=True)).items():
        text = cell.replace(number_format.decimal or ".", ".").removesuffix(".0")
        if cell not in MISSING and text != repr(number).removesuffix(".0"):
            labels[cell] = _NumericLabel(number)
            labels[cell].text = text
    if not labels:
        return numbers
    return np.array(list(map(labels.get, cells, numbers.tolist())), object)
