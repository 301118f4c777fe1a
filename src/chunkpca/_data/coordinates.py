"""Coordinates as plain arrays, with their units and coordinate reference system (CRS)."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array

if TYPE_CHECKING:
    import xarray as xr

# A model file holds only plain arrays. These attributes restore what xarray stores as objects:
# a MultiIndex from its levels, and cftime dates from numbers in `CFTIME_UNITS`.
LEVEL_OF = "level_of"
CALENDAR = "cftime_calendar"
CFTIME_UNITS = "microseconds since 1970-01-01"

_FLOAT32_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
_MAX_STEP_FRACTION = 0.05
_LATITUDE_NAMES = {"lat", "lats", "latitude", "nav_lat", "xlat"}
_LATITUDE_UNITS = ("degrees_n", "degree_n", "degreesn", "degreen")
_LEVEL_NAME = re.compile(r"level|p?lev|pressure(_level)?|isobaricInhPa|height|depth")
_UNIT_SPELLINGS = {
    "K": r"(deg(rees?)?)?k(elvins?)?",
    "°C": r"(deg(rees?)?|°)?c(elsius)?",
    "°F": r"(deg(rees?)?|°)?f(ahrenheit)?",
    "Pa": r"pa(scals?)?",
    "hPa": r"hpa|hectopascals?|mb(ars?)?|millibars?",
    "m": r"m(eters?|etres?)?",
    "cm": r"cm|centimet(er|re)s?",
    "mm": r"mm|millimet(er|re)s?",
    "km": r"km|kilomet(er|re)s?",
    "nm": r"nm|nanomet(er|re)s?",
    "µm": r"[uµμ]m|micromet(er|re)s?|microns?",
    "m/s": r"ms(ec)?-1",
    "s": r"s(ec(ond)?s?)?",
    "h": r"h(rs?|ours?)?",
    "d": r"d(ays?)?",
    "knots": r"kn(ots?)?|kts?",
    "cm-1": r"1?cm-1",
    "%": r"%|percent",
    "1": r"1|dimensionless|unitless",
}
_COMPOUND_SYMBOLS = ("m", "cm", "mm", "km", "s", "h", "d")


@dataclass(frozen=True, eq=False)
class Coordinate:
    """An xarray coordinate that does not depend on xarray. A scalar has no `dims`."""

    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_projection(self) -> bool:
        return not self.dims and bool({"crs_wkt", "grid_mapping_name"} & self.attrs.keys())

    @property
    def is_datetime(self) -> bool:
        return self.values.dtype.kind == "M" or CALENDAR in self.attrs

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "OSUT"

    @property
    def is_counter(self) -> bool:
        """Whether the values count from 0 or 1, as band numbers do, and so identify nothing."""
        counts = np.arange(self.values.size)
        is_numeric = self.values.dtype.kind in "iuf" and not self.is_datetime
        return is_numeric and any(np.array_equal(self.values, counts + start) for start in (0, 1))

    def format_value(self, index: int) -> str:
        """Format the flattened value at `index` for a message."""
        [value] = replace(self, values=self.values.flat[index : index + 1]).to_xarray()[1]
        if isinstance(value, np.datetime64):
            return str(np.datetime_as_string(value, "auto"))
        return f"{value:.7g}" if isinstance(value, np.floating) else str(value)

    def equals(self, other: "Coordinate") -> bool:
        """Return whether the values are equal, up to float32 rounding."""
        left, right = self.values, other.values
        kinds = {left.dtype.kind, right.dtype.kind}
        if left.shape != right.shape or self.attrs.get(CALENDAR) != other.attrs.get(CALENDAR):
            return False
        if kinds == {"f"}:
            dtype = min(left.dtype, right.dtype)
            if np.array_equal(left.astype(dtype), right.astype(dtype), equal_nan=True):
                return True
            return np.allclose(left, right, 0, compute_grid_tolerance(left), equal_nan=True)
        if "O" in kinds:  # A model file stores objects as text.
            return np.array_equal(left.astype(str), right.astype(str))
        return np.array_equal(left, right, equal_nan=kinds == {"M"})

    def has_same_scale(self, other: "Coordinate") -> bool:
        """Return whether equal values have equal meanings: by type, calendar, epoch and units."""
        if self.is_datetime != other.is_datetime:
            return False
        if self.attrs.get(CALENDAR) != other.attrs.get(CALENDAR):
            return False
        texts = [str(coord.attrs.get("units", "")) for coord in (self, other)]
        units = set(map(_normalize_units, texts))
        # Unknown units that differ may be two spellings of the same unit.
        are_comparable = units <= _UNIT_SPELLINGS.keys() or all("since" in text for text in texts)
        return len(units) == 1 or not are_comparable

    def broadcast_to(self, dims: Sequence[str], shape: tuple[int, ...]) -> Array:
        """Return a view with one value per entry of an array that has `dims` and `shape`."""
        ordered = self.values.transpose([self.dims.index(dim) for dim in dims if dim in self.dims])
        index = tuple(slice(None) if dim in self.dims else None for dim in dims)
        return np.broadcast_to(ordered[index], shape)

    def to_xarray(self) -> tuple[tuple[str, ...], Array, dict[str, Any]]:
        """Return the dimensions, values and attributes from which xarray builds a variable."""
        values, attrs = self.values, dict(self.attrs)
        if calendar := attrs.pop(CALENDAR, None):
            cftime = import_optional("cftime", "xarray")
            values = np.asarray(cftime.num2date(values, CFTIME_UNITS, calendar))
        return self.dims, values, attrs


def compute_grid_tolerance(grid: Array) -> float:
    """Return the absolute tolerance for `grid`: float32 rounding, but far less than one step."""
    values = grid[np.isfinite(grid)].astype(np.float64)
    steps = np.abs(np.diff(values))
    step = np.median(steps[steps > 0]) if steps.any() else np.inf
    return float(min(_FLOAT32_TOLERANCE * np.abs(values).max(initial=0), _MAX_STEP_FRACTION * step))


def create_data_array(
    array: object,
    name: str,
    dims: Sequence[str],
    coords: Mapping[str, Coordinate],
    attrs: Mapping[str, object] | None = None,
) -> "xr.DataArray":
    """Wrap `array` in a DataArray, and restore any MultiIndex among `coords`."""
    variables = {key: coord.to_xarray() for key, coord in coords.items()}
    levels: dict[str, list[str]] = {}
    for key, (coord_dims, _, coord_attrs) in variables.items():
        if (coord_attrs.pop(LEVEL_OF, None),) == coord_dims:
            levels.setdefault(coord_dims[0], []).append(key)
    attrs = {**(attrs or {}), **get_grid_mapping_attrs(coords)}
    xarray = import_optional("xarray", "xarray")
    result: xr.DataArray = xarray.DataArray(array, variables, dims, name, attrs)
    return result.set_index(levels) if levels else result


def are_same_units(left: str, right: str) -> bool:
    """Return whether `left` and `right` are spellings of the same units."""
    return _normalize_units(left) == _normalize_units(right)


@lru_cache(64)
def _normalize_units(units: str) -> str:
    text = unicodedata.normalize("NFKC", units).replace("\N{MINUS SIGN}", "-")
    # Only the case distinguishes the prefixes mega and milli.
    text = re.sub(r"\bM(?=(Pa|Hz|[gJVW])\b)", "mega", text).lower().replace(" per ", "/")
    for symbol in _COMPOUND_SYMBOLS:
        text = re.sub(rf"(?<![^\W\d])({_UNIT_SPELLINGS[symbol]})(?![a-z])", symbol, text)
    # Expand a parenthesized denominator that has no exponent: "/(m2 s)" becomes "/m2/s".
    text = re.sub(
        r"/\s*\(([^()/]+)\)(?![\s*^-]*\d)",
        lambda match: "/" + re.sub(r"(?<=\w)[\s*.·]+(?=[a-z])", "/", match[1]),
        text,
    )
    text = re.sub(r"[\s_*^]|(?<=[a-z])\.", "", text)
    text = re.sub(r"/([a-z]+)(\d*)", lambda match: f"{match[1]}-{match[2] or 1}", text)
    matches = (name for name, pattern in _UNIT_SPELLINGS.items() if re.fullmatch(pattern, text))
    return next(matches, text)


def is_vertical_level(name: str, coord: Coordinate) -> bool:
    """Return whether `coord` is a numeric scalar on the vertical axis, such as a pressure level."""
    attrs = coord.attrs
    is_vertical = _LEVEL_NAME.fullmatch(name) or "positive" in attrs or attrs.get("axis") == "Z"
    return bool(is_vertical) and not coord.dims and coord.values.dtype.kind in "iuf"


def rate_latitude(name: str, coord: Coordinate, is_geographic: bool = False) -> int:
    """Rate the evidence that `coord` is the grid's latitude: 0 for none, most for CF metadata."""
    standard_name = coord.attrs.get("standard_name")
    units = str(coord.attrs.get("units", "")).lower()
    if not coord.dims or (units and not units.startswith(("deg", "°"))):
        return 0
    # On a rotated-pole grid, cells narrow towards the rotated pole and not the geographic one.
    if standard_name == "grid_latitude" or (standard_name is None and name == "rlat"):
        return 3
    if standard_name is not None:
        return 2 if standard_name == "latitude" else 0
    if units.startswith(_LATITUDE_UNITS):
        return 2
    is_y_axis = coord.attrs.get("axis") == "Y" or (name == "y" and is_geographic)
    return int(name.lower() in _LATITUDE_NAMES or (is_y_axis and (is_geographic or bool(units))))


def get_grid_mapping_attrs(coords: Mapping[str, Coordinate]) -> dict[str, str]:
    """Return the attribute that refers CF readers to the CRS in `coords`, if there is one."""
    names = [name for name, coord in coords.items() if coord.is_projection]
    return {"grid_mapping": names[0]} if names else {}


def get_projection(coords: Mapping[str, Coordinate]) -> Mapping[str, Any]:
    """Return the attributes of the CF grid mapping, which are empty if there is none."""
    return next((coord.attrs for coord in coords.values() if coord.is_projection), {})


def get_geotransform(coords: Mapping[str, Coordinate]) -> list[float] | None:
    """Return GDAL's six affine coefficients, if the grid mapping has them."""
    return [*map(float, get_projection(coords).get("GeoTransform", "").split())] or None


def have_same_projection(left: Mapping[str, Coordinate], right: Mapping[str, Coordinate]) -> bool:
    """Return False only if both sets of coordinates define a CRS, and the two differ."""
    mappings = [get_projection(left), get_projection(right)]
    if not all(mappings):
        return True
    texts = [str(attrs.get("crs_wkt") or "") for attrs in mappings]
    if all(texts):
        if texts[0] == texts[1]:
            return True
        return bool(_parse_wkt(texts[0]).equals(_parse_wkt(texts[1]), ignore_axis_order=True))
    if not all(attrs.get("crs_wkt") or "grid_mapping_name" in attrs for attrs in mappings):
        return True
    # CF parameters often omit the datum, so only the common parameters are compared.
    first, second = (
        _parse_wkt(text).to_cf() if text else attrs
        for text, attrs in zip(texts, mappings, strict=True)
    )
    pairs = [(np.ravel(first[key]), np.ravel(second[key])) for key in first if key in second]
    return first.get("grid_mapping_name") == second.get("grid_mapping_name") and all(
        x.shape == y.shape and np.allclose(x, y, rtol=1e-6)
        for x, y in pairs
        if x.dtype.kind in "iuf" and y.dtype.kind in "iuf"
    )


def have_same_control_points(
    left: Mapping[str, Coordinate], right: Mapping[str, Coordinate]
) -> bool:
    """Compare what `x` and `y` cannot express: ground control points, or a rotated geotransform."""
    left_attrs, right_attrs = get_projection(left), get_projection(right)
    if not (left_attrs and right_attrs):
        return True
    if "gcps" in left_attrs and "gcps" in right_attrs:
        return bool(left_attrs["gcps"] == right_attrs["gcps"])
    first, second = get_geotransform(left) or [], get_geotransform(right) or []
    is_rotated = len(first) == len(second) == 6 and any(first[2:5:2] + second[2:5:2])
    return not is_rotated or np.allclose(first, second, rtol=1e-9)


@lru_cache(16)
def _parse_wkt(text: str) -> Any:
    pyproj = import_optional("pyproj", "xarray")
    try:
        return pyproj.CRS(text)
    except pyproj.exceptions.CRSError as error:
        raise ValueError(f"The attribute 'crs_wkt' is not a valid CRS: {error}") from None
