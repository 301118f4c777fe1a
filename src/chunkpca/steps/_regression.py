"""The `RegressOut` step, and the conversion of covariates to groups and numbers."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.coordinates import are_same_units
from chunkpca._data.covariates import UNITS_SUFFIX, count_months, parse_datetimes
from chunkpca._math import regression
from chunkpca._math.arrays import FLOAT64, Array, Values, split_evenly
from chunkpca._math.kernels import get_kernels, to_dense
from chunkpca._math.missing import MissingPolicy, NonFiniteError
from chunkpca._math.regression import CellStatistics, Grouping, Regression
from chunkpca.steps._base import State, TrainableStep

MAX_CELLS = 10_000
_SAMPLE_ROWS = 16
_ZERO_RTOL = 1e-13

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "s")
_MICROSECONDS_PER_DAY = 86_400e6
_NUMBERS, _DATES = "numbers", "dates"
_BOOLEAN_LABELS = {"False": "0", "True": "1"}
_GREGORIAN_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


class CellLimitError(MemoryError):
    """The data has more combinations of groups than fit in `memory`."""


@dataclass(frozen=True, eq=False)
class RegressionSummary:
    """The statistics of a set of rows, and the units of each linear covariate."""

    statistics: CellStatistics
    units: tuple[str, ...]


@dataclass(frozen=True)
class RegressOut(TrainableStep[RegressionSummary]):
    """Replace each feature by the residuals of a least-squares fit on covariates.

    This removes seasonal cycles, trends and batch means. As the last step it needs no extra pass.
    Sparse rows stay sparse. Each feature is fitted on its observed values, collinear covariates
    are allowed, and variances still divide by n - 1.

    A covariate is the name of a table column, a column of AnnData's `obs`, a coordinate of the
    rows, or a part of a date such as "time.month". A missing value in a covariate is an error. So
    are a group that was absent from the fit, and more than 10,000 groups or combinations of groups.

    Parameters
    ----------
    groups : str or list of str, optional
        Covariates with one mean per distinct value.
    linear : str or list of str, optional
        Covariates with one slope each: numbers or dates. New data must have the same type and
        units.
    """

    groups: str | Sequence[str] | None = None
    linear: str | Sequence[str] | None = None

    adds_offset = preserves_units = accepts_offset = True
    _max_cells_in_memory = MAX_CELLS

    def __post_init__(self) -> None:
        for parameter in ("groups", "linear"):
            value = getattr(self, parameter)
            if value is not None and not isinstance(value, str):
                object.__setattr__(self, parameter, tuple(value))
        names = self.covariate_names
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"RegressOut needs the name of a covariate as `groups` or `linear`; got {self!r}."
            )

    @property
    def group_names(self) -> tuple[str, ...]:
        return _to_tuple(self.groups)

    @property
    def linear_names(self) -> tuple[str, ...]:
        return _to_tuple(self.linear)

    @property
    def covariate_names(self) -> tuple[str, ...]:
        return self.group_names + self.linear_names

    @property
    def global_state_keys(self) -> tuple[str, ...]:
        levels = (f"levels_{index}" for index in range(len(self.group_names) or 1))
        return ("origin", "centers", "basis", "units", "rank", *levels)

    def limit_cells(self, max_cells: int) -> "RegressOut":
        """Return an equal step that raises `CellLimitError` on more than `max_cells` cells."""
        limited = copy(self)
        object.__setattr__(limited, "_max_cells_in_memory", max_cells)
        return limited

    def summarize(self, block: Block, missing: MissingPolicy) -> RegressionSummary:
        values, groupings = block.values, [*map(_normalize_booleans, self._read_groups(block))]
        linear, units = self._read_linear(block)
        weights = np.ones(block.n_rows) if block.weights is None else block.weights
        rows = np.flatnonzero(weights)
        if rows.size < weights.size:
            values, linear, weights = values[rows], linear[rows], weights[rows]
            groupings = [(levels, codes[rows]) for levels, codes in groupings]
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                statistics = regression.summarize_rows(values, groupings, linear, weights, missing)
        except NonFiniteError as error:
            error.row = block.describe_row(int(rows[int(error.row)]))
            raise
        self._check_cell_count(len(statistics.labels))
        return RegressionSummary(statistics, units)

    def merge(self, left: RegressionSummary, right: RegressionSummary) -> RegressionSummary:
        units = tuple(map(_merge_units, self.linear_names, left.units, right.units))
        with np.errstate(invalid="ignore", over="ignore"):
            statistics = regression.merge_statistics(left.statistics, right.statistics)
        self._check_cell_count(len(statistics.labels))
        return RegressionSummary(statistics, units)

    def fit(self, summary: RegressionSummary) -> State:
        return self.solve_regression(summary)[0]

    def solve_regression(self, summary: RegressionSummary) -> tuple[State, Regression]:
        """Return the fitted state, and the solution that it is derived from."""
        statistics = summary.statistics
        if not len(statistics.labels):
            raise ValueError(
                "PCA needs at least 2 rows, but got 0 sample(s), excluding rows that were dropped "
                "for missing values or have weight zero."
            )
        with np.errstate(all="ignore"):  # The solver reports values that overflow.
            solution = Regression(statistics)
        state = {
            "coefficients": solution.coefficients,
            "shift": statistics.shift,
            "centers": solution.centers,
            "basis": solution.basis,
            "units": np.array(summary.units, str),
            "rank": np.array(solution.rank),
            "rounding": solution.rounding,
            **{f"levels_{index}": levels for index, levels in enumerate(solution.levels)},
        }
        return state, solution

    def apply(self, block: Block, state: State) -> Values:
        level_indices, is_unknown = self._find_levels(block, state)
        linear = self._orthogonalize_covariates(block, level_indices, state)
        kernels = get_kernels(block.values)
        if not kernels.is_sparse or is_unknown.any():
            residuals = _compute_residuals(to_dense(block.values), level_indices, linear, state)
            residuals[is_unknown] = np.nan
            return residuals
        coefficients = state["coefficients"]
        design = regression.build_design(level_indices, len(coefficients) - linear.shape[1], linear)
        if "shift" in state and state["shift"].any():
            coefficients = coefficients.copy()
            coefficients[: state["levels_0"].size] += state["shift"]
        return kernels.add_low_rank(-design, coefficients)

    def _read_groups(self, block: Block, keep_spelling: bool = True) -> list[Grouping]:
        """Encode each grouping. Without any, one group of all rows provides the intercept."""
        groupings = [_encode_groups(block, name, keep_spelling) for name in self.group_names]
        return groupings or [(np.array([""]), np.zeros(block.n_rows, int))]

    def _read_linear(self, block: Block, convert: bool = True) -> tuple[Array, tuple[str, ...]]:
        """Return the linear covariates, with one column each, and their units."""
        columns, units = np.empty((block.n_rows, len(self.linear_names))), []
        for index, name in enumerate(self.linear_names):
            columns[:, index], column_units = _read_numbers(block, name, convert)
            units.append(column_units)
        return columns, tuple(units)

    def _find_levels(self, block: Block, state: State) -> tuple[Array, Array]:
        """Return each row's indices into the coefficients, and a mask of rows in unknown groups."""
        columns, offset, is_unknown = [], 0, np.zeros(block.n_rows, bool)
        keep_spelling = "origin" not in state  # Model files of version 2 store "01" as "1".
        for grouping, (labels, codes) in enumerate(self._read_groups(block, keep_spelling)):
            levels = state[f"levels_{grouping}"]
            for pair in _BOOLEAN_LABELS.items():  # A model file can have either spelling.
                for label, alias in (pair, pair[::-1]):
                    if alias in levels and label not in levels:
                        labels = np.where(labels == label, alias, labels)
            indices = np.searchsorted(levels, labels).clip(max=levels.size - 1)
            for row in np.flatnonzero((levels[indices] != labels)[codes]).tolist():
                if not _may_be_excluded(block, row):
                    raise ValueError(
                        f"{self.group_names[grouping]!r} is {str(labels[codes[row]])!r} in "
                        f"{block.describe_row(row)}, but RegressOut was fitted without that group. "
                        "Exclude its rows, or fit on data that contains it."
                    )
                is_unknown[row] = True
            columns.append(offset + indices[codes])
            offset += levels.size
        return np.column_stack(columns), is_unknown

    def _orthogonalize_covariates(self, block: Block, level_indices: Array, state: State) -> Array:
        """Return the columns that the slopes apply to."""
        if "origin" in state:  # Model files of versions 1 and 2 have no basis and no units.
            return np.asarray(self._read_linear(block, convert=False)[0] - state["origin"])
        linear, units = self._read_linear(block)
        for name, expected, actual in zip(self.linear_names, state["units"], units, strict=True):
            _merge_units(name, str(expected), actual)
        centered = regression.center_covariates(linear, level_indices, state["centers"])
        return np.asarray(centered @ state["basis"], FLOAT64)

    def _check_cell_count(self, cell_count: int) -> None:
        if cell_count > MAX_CELLS:
            raise ValueError(
                f"RegressOut supports at most {MAX_CELLS:,} groups or combinations of groups; got "
                f"at least {cell_count:,}. Pass a continuous covariate as `linear`, not `groups`."
            )
        if cell_count > self._max_cells_in_memory:
            raise CellLimitError(
                f"`memory` holds the means of {self._max_cells_in_memory:,} groups for {self!r}; "
                f"got at least {cell_count:,}. Raise `memory`, lower `n_jobs`, or select fewer "
                "features."
            )


def count_regressed_dimensions(states: Iterable[State]) -> int:
    """Return the degrees of freedom that the fitted steps remove, counting the intercept once."""
    ranks = [int(state["rank"]) for state in states if "rank" in state]
    return sum(ranks) - max(len(ranks) - 1, 0)


def _to_tuple(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _may_be_excluded(block: Block, row: int) -> bool:
    """Return whether a fit could have excluded `row`, for its zero weight or missing values."""
    has_zero_weight = block.weights is not None and not block.weights[row]
    return has_zero_weight or bool(np.isnan(to_dense(block.values[row : row + 1])).any())


def _compute_residuals(values: Array, level_indices: Array, linear: Array, state: State) -> Array:
    coefficients, shift = state["coefficients"], state.get("shift", 0.0)
    slopes = coefficients[len(coefficients) - linear.shape[1] :]
    residuals = np.empty_like(values)
    for rows in split_evenly(len(values), max(2**16 // values.shape[1], 1)):
        # The terms can be far larger than the residuals, so subtract them one by one in float64.
        tile = np.subtract(values[rows], shift, dtype=FLOAT64)
        for indices in level_indices[rows].T:
            tile -= coefficients[indices]
        if slopes.size:
            tile -= np.dot(linear[rows], slopes)
        residuals[rows] = tile

    # A feature that the covariates explain exactly leaves only rounding error. Set that to zero.
    magnitudes = np.abs(linear[:_SAMPLE_ROWS]) @ np.abs(slopes)
    for indices in level_indices[:_SAMPLE_ROWS].T:
        magnitudes += np.abs(coefficients[indices])
    tolerances = _ZERO_RTOL * magnitudes.max(axis=0, initial=0) + 4 * np.spacing(np.abs(shift))
    candidates = np.flatnonzero(~(np.abs(residuals[:_SAMPLE_ROWS]) > tolerances).any(axis=0))
    is_explained = ~(np.abs(residuals[:, candidates]) > tolerances[candidates]).any(axis=0)
    residuals[:, candidates[is_explained]] *= 0  # This preserves NaN.
    return residuals


def _encode_groups(block: Block, name: str, keep_spelling: bool) -> Grouping:
    """Encode a covariate with text labels, so that 1, 1.0 and "1" are the same group."""
    column, is_valid = block.covariates[name], _find_valid_rows(block, name)
    if column.dtype == object and is_valid.any() and isinstance(column[is_valid][0], datetime):
        dates = np.full(column.size, np.datetime64("NaT", "us"))
        dates[is_valid] = parse_datetimes(column[is_valid], name)[0]
        column = dates
    if column.dtype == object:
        if not keep_spelling:
            column = np.array([float(x) if isinstance(x, float) else x for x in column], object)
        # A fixed-width copy would give every row the length of the longest label.
        mapping: dict[str, int] = {}
        codes = np.array([mapping.setdefault(_format_label(x), len(mapping)) for x in column], int)
        labels = np.array(list(mapping), str)
    else:
        if column.dtype.kind == "M":
            column = column.astype("datetime64[us]")
        labels, codes = np.unique(column, return_inverse=True)
        is_float = column.dtype.kind == "f"
        labels = np.array([*map(_format_label, labels)], str) if is_float else labels.astype(str)
    levels, order = np.unique(labels, return_inverse=True)
    return levels, order[codes]


def _normalize_booleans(grouping: Grouping) -> Grouping:
    """Relabel "False" and "True" as "0" and "1", which the CSV parser returns for booleans."""
    labels, codes = grouping
    normalized = np.array([_BOOLEAN_LABELS.get(label, label) for label in labels.tolist()], str)
    levels, order = np.unique(normalized, return_inverse=True)
    return levels, order[codes]


def _format_label(value: object) -> str:
    # A subclass of float comes from a text file, and keeps its original spelling.
    is_float = type(value) is float or isinstance(value, np.floating)
    return str(value).removesuffix(".0") if is_float else str(value)


def _find_valid_rows(block: Block, name: str) -> Array:
    """Return a mask of the rows that have a value. Raise unless all others have weight zero."""
    column = block.covariates[name]
    if column.dtype == object:
        is_valid = np.array([x is not None and x == x for x in column.tolist()], bool)
    else:
        is_valid = np.isfinite(column) if column.dtype.kind in "fmM" else np.ones(len(column), bool)
    is_missing = ~is_valid if block.weights is None else ~is_valid & (block.weights > 0)
    if is_missing.any():
        row = block.describe_row(int(is_missing.argmax()))
        raise ValueError(
            f"The covariate {name!r} has no value in {row}, but RegressOut requires one. Fill it "
            "in, or exclude the row."
        )
    return is_valid


def _read_numbers(block: Block, name: str, convert: bool) -> tuple[Array, str]:
    """Return a covariate as float64, and its units. The units are empty if no row has a value.

    Dates are in days since 1970, and durations in days. Without `convert`, coordinates keep their
    stored numbers and dates their local time, as model files of versions 1 and 2 expect.
    """
    is_valid = _find_valid_rows(block, name)
    result = np.zeros(is_valid.size)
    if not is_valid.any():
        return result, ""
    numbers, units = _convert_to_numbers(block.covariates[name][is_valid], name, convert)
    if convert and name + UNITS_SUFFIX in block.covariates:
        # The units can vary by row, because small blocks of several files are concatenated.
        row_units, units = block.covariates[name + UNITS_SUFFIX][is_valid], ""
        is_change = np.append(True, row_units[1:] != row_units[:-1])
        for stored_units in set(row_units[is_change].tolist()):
            rows = row_units == stored_units
            numbers[rows], converted_units = _convert_units(numbers[rows], stored_units.decode())
            units = _merge_units(name, units, converted_units)
    result[is_valid] = numbers
    return result, units


def _convert_to_numbers(column: Array, name: str, use_utc: bool) -> tuple[Array, str]:
    if column.dtype.kind == "m":
        return column / _DAY, "durations"
    if column.dtype.kind != "M":
        with suppress(TypeError, ValueError):
            return column.astype(FLOAT64), _NUMBERS
    try:
        dates, utc_offsets = parse_datetimes(column, name)
    except ValueError as error:
        raise ValueError(
            f"RegressOut cannot fit a slope on {name!r}, which holds text; expected numbers or "
            "dates. Pass it as `groups`."
        ) from error
    if use_utc and utc_offsets is not None:
        return (dates - utc_offsets - _EPOCH) / _DAY, f"{_DATES} with a time zone"
    return (dates - _EPOCH) / _DAY, _DATES


def _convert_units(values: Array, units: str) -> tuple[Array, str]:
    """Convert a coordinate to canonical units. `units` is its entry under `UNITS_SUFFIX`."""
    months = count_months(values, units)
    if months is not None:
        return months, "months since 1970-01"
    if units.startswith("calendar "):
        calendar = units.removeprefix("calendar ")
        suffix = "" if calendar in _GREGORIAN_CALENDARS else f" in the {calendar} calendar"
        return values / _MICROSECONDS_PER_DAY, _DATES + suffix
    if " since " in units:
        return values, units
    return values, f"{_NUMBERS} in {units}" if units else _NUMBERS


def _merge_units(name: str, expected: str, actual: str) -> str:
    """Return the more specific of two compatible units. Plain numbers match any physical unit."""
    general, specific = sorted([expected, actual], key=len)
    prefix = f"{_NUMBERS} in "
    if (
        not general
        or (general == _NUMBERS and specific.startswith(prefix))
        or are_same_units(general.removeprefix(prefix), specific.removeprefix(prefix))
    ):
        return specific
    raise ValueError(
        f"The covariate {name!r} holds {actual}, but RegressOut fits its slope on {expected}. "
        f"Convert it to {expected} in every input."
    )
