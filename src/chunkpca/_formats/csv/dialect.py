"""The syntax of delimited text: the format of numbers, the delimiter, and quoting."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chunkpca._math.arrays import Array

MISSING = frozenset(
    ["", "?", "#N/A", "#NA", "<NA>", "N/A", "n/a", "NA", "na", "NULL", "null", "None", "\\N"]
) | {"NaN", "nan", "-nan", "NAN"}
"""The cells that denote a missing value."""

WHITESPACE = " "
"""The delimiter that denotes any sequence of spaces and tabs."""

_MINUS = "\u2212"
_GROUP_SEPARATORS = " '\u00a0\u202f\u2009\u2019"  # thousands separators, never decimal marks
_OTHER_MARK = {".": ",", ",": "."}
_DELIMITERS = "\t,;|"
_SAMPLE_CHARACTERS = 2**13
_MIN_SAMPLE_LINES = 8
_QUOTED_TEXT = re.compile(r'"[^"]*"')
# Files of word vectors are written without quoting, although a word may start with a quote.
_WHITESPACE_FIELD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?![^ \t\r\n])|([^ \t\r\n]+)')
_WORD_WITH_QUOTE = re.compile(r'^"([^"\t]*)(?=\t[^"]*\d\s*$)')


def _create_number_pattern(decimal: str, thousands: str) -> str:
    integer = r"\d+"
    if thousands:
        separator = f"[{re.escape(thousands)}]"
        integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}})"
    digits = rf"(?:{integer}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    return rf"[-+{_MINUS}]?(?:{digits}|(?i:inf|infinity))"


_NUMBER_BY_DECIMAL = {
    mark: _create_number_pattern(mark, other + _GROUP_SEPARATORS)
    for mark, other in _OTHER_MARK.items()
}
_ANY_NUMBER = "|".join(_NUMBER_BY_DECIMAL.values())
_NUMBER_LIKE = re.compile(rf"[-+(<>]?[$€£¥]?\s*(?:{_ANY_NUMBER})\s*[$€£¥%]?[-)]?")


def is_number_like(cell: str) -> bool:
    """Test for a number. 5% and $5 count, so that their column raises instead of being text."""
    return _NUMBER_LIKE.fullmatch(cell) is not None


def classify_cells(cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `cells` into numbers and words. Missing values are neither."""
    numbers: list[str] = []
    words: list[str] = []
    for cell in cells:
        if cell not in MISSING:
            (numbers if is_number_like(cell) else words).append(cell)
    return numbers, words


@dataclass(frozen=True)
class NumberFormat:
    """The decimal mark and the thousands separators, each None while it is unknown."""

    decimal: str | None
    thousands: str | None
    default_decimal: str | None = None  # used if the cells are valid with either mark

    @classmethod
    def from_options(cls, decimal: str | None, thousands: str | None) -> "NumberFormat":
        if decimal not in (None, *_OTHER_MARK):
            raise ValueError(f"`decimal` must be '.' or ',', got {decimal!r}.")
        if thousands and (len(thousands) > 1 or thousands == decimal or thousands.isalnum()):
            raise ValueError(
                f"`thousands` must be one mark other than `decimal`, got {thousands!r}."
            )
        return cls(decimal or _OTHER_MARK.get(thousands or ""), thousands)

    def infer(self, cells: Sequence[str]) -> "NumberFormat":
        """Return the format with the unknown marks inferred from the unambiguous `cells`."""
        decimal, thousands = self.decimal, self.thousands
        if decimal is None:
            points, commas = (_count_matches(_NUMBER_BY_DECIMAL[mark], cells) for mark in ".,")
            if points != commas:
                decimal = "." if points > commas else ","
            elif self.default_decimal and self.default_decimal in "".join(cells):
                decimal = self.default_decimal
        if decimal and thousands is None:
            mark = _OTHER_MARK[decimal]
            grouped_number = rf"[-+]?\d+[{mark}]\d{{2,3}}[.,]\d+.*"
            if mark in "".join(cells) and _count_matches(grouped_number, cells):
                thousands = mark + _GROUP_SEPARATORS
        return replace(self, decimal=decimal, thousands=thousands)

    def parse(self, cells: Sequence[str], describe_cell: Callable[[int], str]) -> Array:
        """Parse stripped `cells` as float64. `describe_cell` gives the location for an error."""
        thousands = _GROUP_SEPARATORS if self.thousands is None else self.thousands
        # While the decimal mark is unknown, a number must have the same value with either mark.
        for mark in self.decimal or ".,":
            is_number = re.compile(_create_number_pattern(mark, thousands)).fullmatch
            for index, cell in enumerate(cells):
                if cell not in MISSING and not is_number(cell):
                    raise ValueError(f"{describe_cell(index)}: {_explain_invalid_number(cell)}")
        text = "\n".join("nan" if cell in MISSING else cell for cell in cells)
        for separator in thousands:
            text = text.replace(separator, "")
        text = text.replace(",", ".").replace(_MINUS, "-")
        return np.fromiter(map(float, text.split()), float, len(cells))


def _count_matches(pattern: str, cells: Sequence[str]) -> int:
    return sum(map(bool, map(re.compile(pattern).fullmatch, cells)))


def _explain_invalid_number(cell: str) -> str:
    if re.fullmatch(rf"[-+{_MINUS}]?[1-9]\d{{0,2}}[.,]\d{{3}}", cell):
        mark = cell[-4]
        return (
            f"{cell!r} is ambiguous, since {mark!r} may be a decimal mark or a thousands "
            f"separator. Pass decimal={mark!r} or thousands={mark!r}."
        )
    if re.fullmatch(_ANY_NUMBER, cell):
        return (
            f"{cell!r} has a different format than the other numbers. Correct it, or pass "
            "`decimal` and `thousands`."
        )
    return (
        f"{cell!r} is not a number. Correct it, or empty the cell if the value is missing. To omit "
        "the column, name it in `exclude` or `keep`."
    )


class Record(NamedTuple):
    """The stripped cells of one row, and the number of its first line, counted from 1."""

    line: int
    cells: list[str]


def parse_records(lines: Sequence[str], first_line: int, delimiter: str, name: str) -> list[Record]:
    """Split `lines` into records, and skip blank ones. `name` identifies the file in errors."""
    records = []
    for line, fields in _split_lines(lines, first_line, delimiter, name):
        cells = [field.strip() for field in fields]
        if any(cells):
            records.append(Record(line, cells))
    return records


def _split_lines(
    lines: Sequence[str], first_line: int, delimiter: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    if delimiter == WHITESPACE:
        for line, text in enumerate(lines, first_line):
            matches = _WHITESPACE_FIELD.findall(text)
            yield line, [bare or quoted.replace('""', '"') for quoted, bare in matches]
        return
    if delimiter == "\t":
        lines = [_WORD_WITH_QUOTE.sub(r'"""\1"', text) for text in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for fields in reader:
            if reader.line_num > start + 1:
                # Parse multi-line records strictly, since an unclosed quote consumes later rows.
                next(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            yield first_line + start, fields
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {first_line + start}: a quote is not closed properly ({error})."
        ) from None


def validate_delimiter(delimiter: str) -> str:
    """Return the user's `delimiter` as one character."""
    delimiter = delimiter.replace("\\t", "\t")
    if len(delimiter) != 1 or not delimiter.isascii():
        raise ValueError(
            f"`delimiter` must be one ASCII character, got {delimiter!r}. A space denotes any "
            "sequence of spaces and tabs."
        )
    return delimiter


def detect_delimiter(lines: Sequence[str], number_marks: Sequence[str | None]) -> str:
    """Return the delimiter under which most of the text is numeric, other than `number_marks`."""
    lines = [line.strip(" \r\n") for line in lines if line.strip()]
    line_count = max(_SAMPLE_CHARACTERS // max(map(len, lines), default=1), _MIN_SAMPLE_LINES)
    sample = lines[len(lines) // 2 :][:line_count]  # The first lines may be titles or comments.
    unquoted = [_QUOTED_TEXT.sub("", line) for line in sample]
    if '"' in "".join(sample):
        number_marks = ()  # A quoted number may contain the delimiter.

    def is_candidate(delimiter: str) -> bool:
        count = sum(delimiter in line for line in unquoted)
        return 2 * count > len(sample) and delimiter not in number_marks

    def count_numeric_characters(delimiter: str) -> int:
        cells = (cell for line in sample for cell in _split_sample(line, delimiter))
        return sum(len(cell) + 1 for cell in cells if is_number_like(cell) or cell in MISSING)

    # A single column has no delimiter, and any commas are then part of its numbers.
    candidates = list(filter(is_candidate, _DELIMITERS)) or [";" if "," in number_marks else ","]
    best = max(candidates, key=count_numeric_characters)
    if not is_candidate(WHITESPACE):
        return best
    # Names contain spaces too, so whitespace is the delimiter only if `best` isolates no numbers.
    failure_count = sum(not _has_separate_numbers(_split_sample(line, best)) for line in sample)
    if 2 * failure_count <= len(sample):
        return best
    return max(best, WHITESPACE, key=count_numeric_characters)


def _split_sample(line: str, delimiter: str) -> list[str]:
    records = parse_records([line[:_SAMPLE_CHARACTERS].replace("\0", "")], 1, delimiter, "")
    return records[0].cells if records else []


def _has_separate_numbers(cells: Sequence[str]) -> bool:
    """Test that some cell is a number, and that no other cell contains several."""
    numbers, words = classify_cells(cells)
    return bool(numbers) and all(len(classify_cells(word.split())[0]) <= 1 for word in words)
