"""Detection of the title, the header and the column types from the first records of a table.

Column names can be numbers, such as years or wavelengths. So a numeric first row counts as data
only if it resembles the following rows. Otherwise an error asks for `header`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from chunkpca._formats.csv.dialect import MISSING, WHITESPACE, Record, classify_cells
from chunkpca._formats.table import DATES, EMPTY, TEXT, Column
from chunkpca._math.arrays import FLOAT64, Array

_NUMERIC = "numeric"
_DATE_NAME = re.compile(r"(?i)(?<![a-z])(date(time)?|timestamp|datum|fecha)(?![a-z])")
_SERIAL_DATE = re.compile(r"[2-5]\d{4}([.,]\d+)?")  # a spreadsheet's day count, from 1954 to 2064
_SAMPLE_ROWS = _SAMPLE_COLUMNS = 100
_RARE_FRACTION = 0.2  # A property is rare if a smaller fraction of the other rows has it.
_MAX_CHANCE_WIDTH = 4  # A row with this many numbers can be sorted by chance.
_MAX_DECIMALS = 6  # Beyond this, the number of decimals varies by chance.


@dataclass(frozen=True)
class Layout:
    """The columns of a table, and its position in a text file or a sheet."""

    columns: list[Column]
    has_header: bool
    first_line: int  # of the data
    field_count: int  # of most records, including empty trailing fields


def detect_layout(
    records: Sequence[Record],
    header: bool | None,
    skip_title: bool,
    delimiter: str | None,
    name: str,
) -> Layout:
    """Detect the layout of `records`. `header` is None if unknown; a sheet has no `delimiter`."""
    # The second half is certain to be data, so it shows which columns are numeric.
    tail = records[len(records) // 2 :]
    field_count = Counter(len(record.cells) for record in tail).most_common(1)[0][0]
    kinds = [_classify_column(cells) for cells in _transpose(tail)]
    numeric = [index for index, kind in enumerate(kinds) if kind == _NUMERIC]
    if delimiter == WHITESPACE and skip_title and _is_word2vec_header(records[0], field_count):
        records, header = records[1:], bool(header)
    if delimiter == WHITESPACE and header is not False:
        records = [_strip_comment_mark(record, field_count) for record in records]
    start = 0
    if numeric and skip_title and header is not False:
        start = _count_title_records(records, numeric, len(kinds) - kinds.count(EMPTY))
    if header is None:
        header = _is_header(records[start:], numeric, name)
        if start and not header:
            raise ValueError(
                f"{name}, line {records[0].line} is neither a row of the table nor a header. If it "
                f"is a title, pass skip_rows={records[start].line - 1}. Otherwise check "
                "`delimiter` and `decimal`."
            )
    body = records[start + header :]
    cells = _transpose(body)[:field_count]
    names = [str(index) for index in range(len(cells))]
    if header:
        names = _parse_header(records[start], cells, delimiter, name)
    # Cells beyond the last name are an error in their record, and not a column.
    cells += [()] * (len(names) - len(cells))
    columns = [_describe_column(*pair) for pair in zip(names, cells, strict=False)]
    return Layout(columns, header, body[0].line if body else records[-1].line + 1, field_count)


def _transpose(records: Sequence[Record]) -> list[tuple[str, ...]]:
    return list(zip_longest(*(record.cells for record in records), fillvalue=""))


def _classify_column(cells: Sequence[str]) -> str:
    numbers, words = classify_cells(cells)
    if not numbers:
        return TEXT if words else EMPTY
    # Words among numbers are errors to report, but a few numbers among many names are names too.
    is_numeric = len(numbers) >= len(words) or len(set(numbers)) >= len(set(words))
    return _NUMERIC if is_numeric else TEXT


def _describe_column(name: str, cells: Sequence[str]) -> Column:
    kind = _classify_column(cells)
    if kind != _NUMERIC:
        return Column(name, None if kind == TEXT else FLOAT64, kind)
    is_date = _DATE_NAME.search(name) and all(map(_SERIAL_DATE.fullmatch, classify_cells(cells)[0]))
    return Column(name, FLOAT64, DATES if is_date else "")


def _is_word2vec_header(record: Record, field_count: int) -> bool:
    """Test for the word count and vector length that word2vec and fastText write first."""
    word_count, *rest = record.cells
    return field_count > 2 and word_count.isdigit() and rest == [str(field_count - 1)]


def _strip_comment_mark(record: Record, field_count: int) -> Record:
    """Remove the "#" that NumPy writes before the column names."""
    is_header = record.cells[0] == "#" and len(record.cells) == field_count + 1
    return Record(record.line, record.cells[1:]) if is_header else record


def _count_title_records(records: Sequence[Record], numeric: Sequence[int], width: int) -> int:
    """Return the index of the header, which has the most cells of the records before the data.

    `numeric` holds the indices of the numeric columns, and `width` counts the non-empty ones.
    """
    scores: list[float] = []
    for _, cells in records:
        numbers, words = classify_cells([cells[index] for index in numeric if index < len(cells)])
        cell_count = sum(map(bool, cells))
        is_short = len(cells) < width or 2 * cell_count <= width
        if len(numbers) > len(words) and not (is_short and classify_cells(cells)[1]):
            # A header may omit the name of the row labels. A shorter record is a title too.
            min_header_cells = cell_count - (0 not in numeric)
            if scores and 2 * max(scores) <= width and max(scores) < min_header_cells:
                return len(scores)
            break
        if cells[0].startswith("#"):
            scores.append(min(cell_count, width) - 0.5)  # A comment loses against an equal record.
        else:
            scores.append(cell_count + (not cells[0]) / 2)
    if width == 1:
        return max(len(scores) - 1, 0)
    return scores.index(max(scores)) if scores else 0


def _parse_header(
    header: Record, columns: Sequence[Sequence[str]], delimiter: str | None, name: str
) -> list[str]:
    names = header.cells
    if names[-1] and len(names) == len(columns) - 1 and _has_row_names(columns, delimiter):
        names = ["", *names]  # R writes no header field for its row names.
    if delimiter == WHITESPACE and len(names) > len(columns) > 0:
        raise ValueError(
            f"{name}, line {header.line} has {len(names)} words above {len(columns)} columns. "
            "Quote names that contain spaces. If the line is a title, or to read without names, "
            f"pass skip_rows={header.line}."
        )
    last = max(index for index, label in enumerate(names) if label or index < len(columns))
    return [label or f"Unnamed: {index}" for index, label in enumerate(names[: last + 1])]


def _has_row_names(columns: Sequence[Sequence[str]], delimiter: str | None) -> bool:
    first = list(columns[0])
    if _classify_column(columns[-1]) == EMPTY:
        return False
    if _classify_column(first) == TEXT:
        return True
    if delimiter == "," and not any("." in cell for cells in columns for cell in cells):
        # The extra field could also result from a decimal comma.
        return len(columns) > 2 and first == [str(row + 1) for row in range(len(first))]
    return all(map(str.isdigit, first)) and len(set(first)) == len(first)


def _is_header(records: Sequence[Record], numeric: Sequence[int], name: str) -> bool:
    """Decide whether the first record is a header. `numeric` indexes the numeric columns."""
    numeric = numeric[:_SAMPLE_COLUMNS]
    width = max(numeric, default=0) + 1
    if len(numeric) < _SAMPLE_COLUMNS:
        width = max(width, len(records[0].cells))
    padded = [(record.cells + [""] * width)[:width] for record in records[:_SAMPLE_ROWS]]
    cells = np.array(padded, object)
    numbers, words = classify_cells(cells[0, numeric].tolist())
    if not numeric or len(words) > len(numbers):
        return True
    if len(records) == 1:
        return False
    is_range = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    if is_range and not words:
        # pandas labels unnamed columns 0, 1, 2, ..., which is unlikely as data above decimals.
        has_decimals = np.vectorize(_count_decimals)(cells[1:, numeric]).any(axis=0)
        is_wide = len(numeric) > _MAX_CHANCE_WIDTH
        if not cells[0, 0] or has_decimals.all() or (is_wide and has_decimals.any()):
            return True
    if words or is_range or _is_first_row_atypical(cells, numeric):
        raise ValueError(
            f"{name}, line {records[0].line} could be the names of the columns or the first row. "
            f"It starts with {', '.join(map(repr, records[0].cells[:4]))}, and does not resemble "
            "the following rows. Pass header=True if it holds names, or header=False if it is data."
        )
    return False


def _is_first_row_atypical(cells: Array, numeric: Sequence[int]) -> bool:
    # In a header, only the column of row labels can be unnamed, and the names are not all equal.
    named = [index for index in numeric if index or cells[0, 0]]
    names = cells[0, named].tolist()
    if not MISSING.isdisjoint(names) or len(set(names)) < min(len(names), 2) or not names:
        return False
    values = np.vectorize(estimate_value, otypes=[float])(cells[:, named])
    is_atypical = _has_rare_precision(cells[:, named]) | _is_outlier(values)
    if is_atypical.mean() > 0.5 or _has_rare_order(values):
        return True
    # Numbers that serve as names are integers, or sorted.
    could_be_names = (values[0] % 1 == 0).all() or _is_monotonic(values[:1])[0]
    label_columns = np.delete(cells, named, axis=1).T.tolist()
    return bool(could_be_names) and any(map(_has_rare_label, label_columns))


def estimate_value(cell: str) -> float:
    """Parse `cell` while the number format is unknown, with its last mark as the decimal mark."""
    try:
        value = float(re.sub(r"[ '\u00a0\u202f]|[.,](?=.*[.,])", "", cell).replace(",", "."))
    except ValueError:
        return np.nan
    return value if np.isfinite(value) else np.nan


def _count_decimals(cell: str) -> int:
    return min(len(re.sub(r"^[^.,]*$|.*[.,]", "", cell)), _MAX_DECIMALS)


def _has_rare_precision(cells: Array) -> Array:
    """Test, for each column, whether few other cells have as many decimals as the first."""
    decimals = np.vectorize(_count_decimals)(cells)
    is_present = ~np.isin(cells[1:], list(MISSING))
    match_counts = ((decimals[1:] == decimals[0]) & is_present).sum(axis=0)
    return np.asarray(match_counts < _RARE_FRACTION * is_present.sum(axis=0))


def _is_outlier(values: Array) -> Array:
    """Test, for each column, whether the first value is far outside the range of the others."""
    others = np.sort(values[1:], axis=0)
    margin = 2 * np.fmax.reduce(np.diff(others, axis=0), initial=np.nan)
    low, high = np.fmin.reduce(others) - margin, np.fmax.reduce(others) + margin
    return np.asarray((values[0] < low) | (values[0] > high))


def _has_rare_order(values: Array) -> bool:
    """Test whether the first row is monotonic or evenly spaced, while few other rows are."""
    steps, is_monotonic = np.diff(values), _is_monotonic(values)
    properties = [is_monotonic] if values.shape[1] > _MAX_CHANCE_WIDTH else []
    if values.shape[1] > 2:
        properties.append(is_monotonic & np.isclose(steps, steps[:, :1]).all(axis=1))
    return any(flags[0] and flags[1:].mean() < _RARE_FRACTION for flags in properties)


def _is_monotonic(values: Array) -> Array:
    steps = np.diff(values)
    return np.asarray((steps > 0).all(axis=1) | (steps < 0).all(axis=1))


def _has_rare_label(cells: Sequence[str]) -> bool:
    """Test whether the first cell, or its pattern, is unique while those of the others repeat."""
    for first, *others in (cells, list(map(_get_pattern, cells))):
        counts = Counter(others)
        if first not in counts and list(counts.values()).count(1) < _RARE_FRACTION * len(others):
            return True
    return False


def _get_pattern(cell: str) -> str:
    """Collapse sequences of digits, uppercase and lowercase letters: "Ab-12" becomes "Aa-9"."""
    for pattern, symbol in [(r"\d+", "9"), ("[A-Z]+", "A"), (r"[^\W\d_A-Z]+", "a")]:
        cell = re.sub(pattern, symbol, cell)
    return cell
