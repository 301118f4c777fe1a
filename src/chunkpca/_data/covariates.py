"""Covariates: per-row values that accompany the features, and the date parts derived from them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from chunkpca._data.block import Block, RowColumns
from chunkpca._data.coordinates import CALENDAR, Coordinate
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import format_list
from chunkpca._data.operators import Operator
from chunkpca._data.schema import UNKNOWN, Axes, Schema
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array

UNITS_SUFFIX = ":units"
"""The covariate `name + UNITS_SUFFIX` holds the units of a numeric coordinate, as UTF-8."""

DATE_PARTS = (
    *("year", "season", "quarter", "month", "day", "dayofyear", "dayofweek"),
    *("hour", "minute", "second"),
)
"""The attributes of xarray's `.dt` accessor that a covariate such as "time.month" can name."""

_SEASONS = np.array(["DJF", "MAM", "JJA", "SON"])
_PANDAS_FIELDS = {"dayofyear": "day_of_year", "dayofweek": "day_of_week"}
_CFTIME_FIELDS = {"dayofyear": "dayofyr", "dayofweek": "dayofwk"}
_MONTH_UNITS = re.compile(r"(?i)\s*(month|year)s?\s+since\s+(-?\d+)(?:-(\d+))?(?:-(\d+))?")
_MAX_DAYS_PER_MONTH = 31
_UTC_OFFSET = re.compile(r"\d[T ][\d:.,]+ ?(Z|[+-][\d:]+)$")
_DATE_REMEDY = "Store it as dates or as text such as 2024-12-31, or use it without a date part."


def attach_covariates(dataset: Dataset, columns: Mapping[str, Array]) -> Dataset:
    """Attach in-memory `columns`, which are broadcast to the shape of the sample axes."""
    if not columns:
        return dataset
    shape = dataset.schema.samples.shape
    covariates = {name: np.broadcast_to(values, shape) for name, values in columns.items()}
    names = dataset.schema.covariate_names | set(columns)
    dataset = dataset.attach(RowColumns(covariates=covariates))
    return replace(dataset, schema=replace(dataset.schema, covariate_names=names))


def list_source_columns(names: Iterable[str]) -> tuple[str, ...]:
    """Return the columns that can supply the covariates `names`: "time.month" adds "time"."""
    columns = (column for name in names for column in (name, _split_date_part(name)[0]))
    return tuple(dict.fromkeys(columns))


def derive_covariates(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Attach those of the covariates `names` that are row coordinates or date parts."""
    samples, present = dataset.schema.samples, dataset.schema.covariate_names
    dims, columns = samples.dims or (), {}
    for name in (name for name in names if name not in present):
        column, date_part = _split_date_part(name)
        if coord := _derive_coordinate(samples, name):
            columns[name] = coord.broadcast_to(dims, samples.shape)
            if name in samples.coords and coord.values.dtype.kind in "iuf":
                calendar = coord.attrs.get(CALENDAR)
                units = f"calendar {calendar}" if calendar else coord.attrs.get("units", "")
                columns[name + UNITS_SUFFIX] = np.array(str(units).encode())
        elif name in dims and UNKNOWN not in samples.shape:
            # xarray numbers a dimension that has no coordinate.
            numbers = Coordinate((name,), np.arange(samples.shape[dims.index(name)]))
            columns[name] = numbers.broadcast_to(dims, samples.shape)
        elif date_part and column in present:
            dataset = dataset.apply(_ExtractDatePart(name, column, date_part))
    return attach_covariates(dataset, columns)


def count_levels(schema: Schema, name: str) -> int | None:
    """Return the number of distinct values of the covariate `name`, if a coordinate defines it."""
    coord = _derive_coordinate(schema.samples, name)
    return None if coord is None else len(set(coord.values.ravel().tolist()))


def check_covariates(schema: Schema, names: Iterable[str]) -> None:
    """Raise ValueError unless the blocks have all of the covariates `names`."""
    if absent := [name for name in names if name not in schema.covariate_names]:
        columns = (*schema.excluded_columns, *(schema.features.names or ()))
        columns = schema.available_covariates or columns
        available = list(dict.fromkeys([*schema.samples.coords, *columns]))
        raise ValueError(
            f"The rows of the input have no column or coordinate {format_list(absent)}. "
            + (f"The input has {format_list(available)}. " if available else "")
            + f"A date part is written as 'time.month', with one of {', '.join(DATE_PARTS)}."
        )


def _split_date_part(name: str) -> tuple[str, str | None]:
    column, _, suffix = name.rpartition(".")
    return (column, suffix) if column and suffix in DATE_PARTS else (name, None)


def _derive_coordinate(samples: Axes, name: str) -> Coordinate | None:
    column, date_part = _split_date_part(name)
    if date_part and name not in samples.coords and (dates := samples.coords.get(column)):
        return Coordinate(dates.dims, extract_date_part(dates, date_part, column))
    return samples.coords.get(name)


@dataclass(frozen=True)
class _ExtractDatePart(Operator):
    """Add the covariate `name`, which is `date_part` of the covariate `column`."""

    name: str
    column: str
    date_part: str

    def infer_schema(self, schema: Schema) -> Schema:
        return replace(schema, covariate_names=schema.covariate_names | {self.name})

    def estimate_memory(self, schema: Schema) -> float:
        return 0

    def apply(self, block: Block) -> Block:
        dates = Coordinate((), block.covariates[self.column])
        values = extract_date_part(dates, self.date_part, self.column)
        return replace(block, covariates={**block.covariates, self.name: values})


def extract_date_part(dates: Coordinate, date_part: str, name: str) -> Array:
    """Return one of `DATE_PARTS` for each of `dates`. `name` identifies them in errors."""
    if date_part == "season":
        return np.asarray(_SEASONS[extract_date_part(dates, "month", name) // 3 % 4])
    if date_part == "quarter":
        return np.asarray((extract_date_part(dates, "month", name) + 2) // 3)
    if CALENDAR in dates.attrs:
        field = _CFTIME_FIELDS.get(date_part, date_part)
        values = [getattr(date, field) for date in dates.to_xarray()[1].flat]
    elif (months := count_months(dates.values, str(dates.attrs.get("units")))) is not None:
        if date_part not in ("year", "month") or not np.isfinite(months).all():
            raise ValueError(
                f"{name!r} is in {dates.attrs['units']}, so it has only a year, season, quarter "
                "and month, and none where it is missing. Use those, or store it as dates."
            )
        # In float32, twelfths of a year are rounded by up to a thousandth of a month.
        years, month_index = np.divmod(np.floor(months + 2e-3), 12)
        return np.asarray(1970 + years if date_part == "year" else month_index + 1, np.int64)
    else:
        local_times = parse_datetimes(dates.values.ravel(), name)[0].astype("datetime64[s]")
        index = import_optional("pandas", "tables").DatetimeIndex(local_times)
        values = getattr(index, _PANDAS_FIELDS.get(date_part, date_part))
    return np.asarray(values, np.int64).reshape(dates.values.shape)


def count_months(values: Array, units: str) -> Array | None:
    """Convert "months since" or "years since" to months since 1970-01. None for other `units`."""
    if values.dtype.kind not in "iuf" or not (match := _MONTH_UNITS.match(units)):
        return None
    unit, year, month, day = match.groups("1")
    epoch = 12 * (int(year) - 1970) + int(month) - 1 + (int(day) - 1) / _MAX_DAYS_PER_MONTH
    return values.astype(np.float64) * (12 if unit.lower() == "year" else 1) + epoch


def parse_datetimes(values: Array, name: str) -> tuple[Array, Array | None]:
    """Return the local times as datetime64, and their UTC offsets if they have a time zone.

    `values` is a vector of datetime64, `datetime` objects or ISO 8601 text.
    """
    if values.dtype.kind not in "MOSUT":
        raise ValueError(f"{name!r} holds {values.dtype} values and not dates. {_DATE_REMEDY}")
    offsets = None
    if values.dtype.kind != "M":
        try:
            items = values.astype(str).tolist() if values.dtype.kind == "S" else values.tolist()
            pairs = [_split_time_zone(item) for item in items]
            values = np.array([local_time for local_time, _ in pairs], "datetime64[us]")
            offsets = np.array([offset for _, offset in pairs], "timedelta64[s]")
        except ValueError as error:
            raise ValueError(f"{name!r} does not hold dates: {error}. {_DATE_REMEDY}") from None
    if np.isnat(values).any():
        raise ValueError(f"{name!r} has a missing date. Fill it in, or remove its row.")
    if offsets is None or np.isnat(offsets).all():
        return values, None
    if np.isnat(offsets).any():
        raise ValueError(f"{name!r} has dates with and without a UTC offset. Add one to each.")
    return values, offsets


def _split_time_zone(value: object) -> tuple[object, object]:
    if value != value:  # NaN or NaT
        return None, None
    if isinstance(value, str) and _UTC_OFFSET.search(value):
        value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value.replace(tzinfo=None), value.utcoffset()
    return value, None
