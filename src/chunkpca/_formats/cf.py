"""The CF conventions, which NetCDF, HDF5, zarr and xarray share: packing, masks and coordinates.

`DecodeCF` masks the values that netCDF4 masks. No library can replace it for every format: netCDF4
decodes only its own files, and xarray ignores default fill values and valid ranges.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.chunked_array import ChunkedArray, split_axes
from chunkpca._data.coordinates import CALENDAR, CFTIME_UNITS, Coordinate, get_grid_mapping_attrs
from chunkpca._data.dataset import Dataset
from chunkpca._data.operators import Operator
from chunkpca._data.options import ReadOptions
from chunkpca._data.output import OutputSchema
from chunkpca._data.schema import UNKNOWN, Axes, Schema
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array, DType, Region

if TYPE_CHECKING:
    import xarray as xr

Attributes: TypeAlias = Mapping[Any, object]  # xarray allows keys that are not strings.

PACKING_ATTRS = ("scale_factor", "add_offset", "_Unsigned")
RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
_FILL_ATTRS = ("_FillValue", "missing_value")
_REFERENCE_ATTRS = ("coordinates", "grid_mapping", "bounds", "climatology")
# Coordinates are decoded, and their bounds are not copied, so these attributes would be stale.
_STALE_ATTRS = (*PACKING_ATTRS, *_FILL_ATTRS, "bounds", "climatology", "coordinates")
_SIGNATURE_ATTR = "chunkpca_variables"

# The values that NetCDF returns for unwritten entries. For bytes, every value is valid.
_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True, eq=False)
class DecodeCF(Operator):
    """Replace missing values by NaN, and unpack the others. An absent attribute is empty."""

    fill_values: Array
    valid_min: Array
    valid_max: Array
    scale: Array
    offset: Array
    integer_dtype: DType | None = None  # if `_Unsigned` overrides the stored signedness
    is_range_trusted: bool = True  # If False, a value outside the valid range raises.

    @property
    def is_scaled(self) -> bool:
        return bool(self.scale.size or self.offset.size)

    @property
    def has_range(self) -> bool:
        return bool(self.valid_min.size or self.valid_max.size)

    def append_to(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with this operator applied, unless it is the identity."""
        is_needed = self.is_scaled or self.has_range or self.fill_values.size or self.integer_dtype
        return dataset.apply(self) if is_needed else dataset

    def adapt_to_unpacked(self, dtype: DType) -> "DecodeCF":
        """Return the operator that masks values that xarray has already unpacked to `dtype`."""
        limits = (self.fill_values, self.valid_min, self.valid_max)
        fill_values, low, high = (self._unpack(values.astype(dtype)) for values in limits)
        if (self.scale < 0).any():
            low, high = high, low
        return DecodeCF(fill_values, low, high, self.scale[:0], self.offset[:0])

    def infer_schema(self, schema: Schema) -> Schema:
        if self.is_scaled:
            return replace(schema, dtype=self._get_float_dtype(schema.dtype))
        return replace(schema, dtype=self.integer_dtype or schema.dtype)

    def estimate_memory(self, schema: Schema) -> float:
        # A floating-point copy and two masks.
        return (self._get_float_dtype(schema.dtype).itemsize + 2) / schema.dtype.itemsize

    def apply(self, block: Block) -> Block:
        stored = block.values
        if self.integer_dtype and stored.dtype.kind in "iu":
            stored = stored.astype(self.integer_dtype)
        tests = (
            (np.equal, self.fill_values),
            (np.less, self.valid_min),
            (np.greater, self.valid_max),
        )
        masks = (compare(stored, limit) for compare, limits in tests for limit in limits)
        is_missing = reduce(np.logical_or, masks, next(masks, np.False_))
        if not self.is_scaled and not is_missing.any():
            return replace(block, values=stored)
        if self.has_range and not self.is_range_trusted:
            self._check_range(stored[is_missing])
        values = stored.astype(self._get_float_dtype(stored.dtype))
        np.copyto(values, np.nan, where=is_missing)
        return replace(block, values=self._unpack(values))

    def _check_range(self, masked_values: Array) -> None:
        """Raise if any of `masked_values` was masked by the valid range alone."""
        invalid = masked_values[~np.isin(masked_values, self.fill_values)]
        if invalid.size:
            raise ValueError(
                f"The DataArray holds {invalid[0]:g}, which is outside its valid_range, valid_min "
                "or valid_max, but it may have been modified since it was read. If such values "
                "are data, pass array.drop_encoding(). If they are missing, pass the file's path "
                "or set them to NaN with array.where."
            )

    def _get_float_dtype(self, stored_dtype: DType) -> DType:
        return np.result_type(stored_dtype, np.float32, *self.scale, *self.offset)

    def _unpack(self, values: Array) -> Array:
        """Scale and shift `values` in place."""
        if self.scale.size:
            values *= self.scale[0]
        if self.offset.size:
            values += self.offset[0]
        return values


def create_decoder(attrs: Attributes, stored_dtype: DType, is_netcdf: bool = False) -> DecodeCF:
    """Create the operator that `attrs` specify. With `is_netcdf`, default fill values apply."""
    stored_dtype = stored_dtype.newbyteorder("=")
    unsigned = np.ravel(np.asarray(attrs.get("_Unsigned", ""), str))[0].lower()
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored_dtype.kind, unsigned))
    integer_dtype = np.dtype(f"{kind}{stored_dtype.itemsize}") if kind else None
    cast = partial(_cast_attribute, stored_dtype, integer_dtype or stored_dtype)

    fill_value = cast(attrs.get("_FillValue"))
    if is_netcdf and not fill_value.size:
        fill_value = cast(_DEFAULT_FILL_VALUES.get(stored_dtype.str[1:]))
    fill_values = np.union1d(fill_value, cast(attrs.get("missing_value")))
    valid_range, low, high = (cast(attrs.get(name)) for name in RANGE_ATTRS)
    if valid_range.size == 2:
        low, high = valid_range[:1], valid_range[1:]
    scale = _parse_packing(attrs, "scale_factor", identity=1)
    offset = _parse_packing(attrs, "add_offset", identity=0)
    return DecodeCF(fill_values[~np.isnan(fill_values)], low, high, scale, offset, integer_dtype)


def _parse_numbers(attribute: object) -> Array:
    """Return the numbers in `attribute`. JSON encodes some as strings, such as "NaN"."""
    values = np.ravel(np.asarray(() if attribute is None else attribute))
    try:
        return values if values.dtype.kind in "iuf" else values.astype(float)
    except (TypeError, ValueError):
        return np.empty(0)


def _cast_attribute(stored_dtype: DType, dtype: DType, attribute: object) -> Array:
    """Cast `attribute` to `dtype`. The result is empty if integers cannot represent it."""
    numbers = _parse_numbers(attribute)
    with np.errstate(invalid="ignore", over="ignore"):
        result = numbers.astype(dtype)
        is_exact = (result == numbers) | (numbers.astype(stored_dtype) == numbers)
    # Floats are rounded, because 1e20 in float64 differs from 1e20 in float32.
    return result if dtype.kind == "f" or is_exact.all() else result[:0]


def _parse_packing(attrs: Attributes, name: str, identity: int) -> Array:
    values = _parse_numbers(attrs.get(name))
    if np.unique(values).size > 1:
        raise ValueError(
            f"The attribute {name} holds {values.size} numbers; expected one. Open the values "
            "with dask.array.from_array, scale them, and pass the result."
        )
    return np.extract((values != identity) & ~np.isnan(values), values)[:1]


def list_references(*attrs: Attributes) -> list[str]:
    """Return the names of the coordinate, bounds and grid mapping variables that `attrs` name."""
    values = [str(mapping.get(name) or "") for mapping in attrs for name in _REFERENCE_ATTRS]
    return [name.rstrip(":") for name in " ".join(values).split()]


def list_data_variables(
    variables: Mapping[str, tuple[int, Attributes]], group_attrs: Attributes
) -> list[str]:
    """Return the names of the data variables, given the `ndim` and attributes of all variables."""
    auxiliary = set(list_references(group_attrs, *(attrs for _, attrs in variables.values())))
    return [
        name
        for name, (ndim, _) in variables.items()
        if ndim > 1 and name not in auxiliary and not name.endswith(("_bnds", "_bounds"))
    ]


def check_ploidy(dims: Iterable[str]) -> None:
    """Reject VCF Zarr's genotype calls, which hold one allele index per chromosome copy."""
    if {"variants", "samples", "ploidy"} <= set(dims):
        raise ValueError(
            "The array has VCF Zarr's dimension 'ploidy', so it holds allele indices, not allele "
            "counts. With calls = xarray.open_zarr(path, mask_and_scale=False).call_genotype, "
            "pass (calls > 0).sum('ploidy').where((calls != -1).all('ploidy')) instead."
        )


def describe_features(dataset: Dataset, name: str | None, attrs: Attributes) -> Dataset:
    """Return `dataset` with the name and the descriptive attributes of its variable."""
    keys = [key for key in ("units", "long_name", "standard_name") if key in attrs]
    selected = {key: _format_attribute(attrs[key]) for key in keys}
    features = replace(dataset.schema.features, name=name, attrs=selected)
    labels = (_list_band_values(features, attrs.get(key)) for key in ("long_name", "units"))
    return replace(dataset, schema=replace(dataset.schema, features=label_bands(features, *labels)))


def _format_attribute(attribute: object) -> str:
    """Convert an attribute to text. One with an entry per band gives its distinct entries."""
    if isinstance(attribute, list | tuple):
        return "; ".join(sorted({str(value) for value in attribute if value}))
    return str(attribute)


def _list_band_values(features: Axes, attribute: object) -> list[str]:
    """Return each band's entry in a rioxarray attribute, or an empty list if it is ambiguous."""
    if not isinstance(attribute, list | tuple) or "band" not in features.coords:
        return []
    values = {number: str(value or "") for number, value in enumerate(attribute, 1)}
    numbers = features.coords["band"].values.ravel().tolist()
    # A selection retains the whole attribute. After a permutation, it may or may not be updated.
    is_subset = set(numbers) < set(values)
    return [values[number] for number in numbers] if is_subset or numbers == list(values) else []


def label_bands(features: Axes, descriptions: Sequence[str], units: Sequence[str]) -> Axes:
    """Add the bands' `units`, and their `descriptions` as feature names if every band has one."""
    if any(units):
        attrs = {**features.attrs, "units": _format_attribute(units)}
        features = replace(features, attrs=attrs)
    if len(set(units)) > 1 and "band" in (features.dims or ()):
        coords = {**features.coords, "units": Coordinate(("band",), np.array(units))}
        features = replace(features, coords=coords)
    # A file of one band is named by its path in a join. "Band 1" is GDAL's default description.
    # rioxarray writes a variable's name as the description of every band, which identifies none.
    has_default = any(re.fullmatch(r"(Band \d+)?", description) for description in descriptions)
    if len(set(descriptions)) > 1 and not has_default and features.dims == ("band",):
        return replace(features, names=tuple(descriptions))
    return features


class LazyCoordinate(NamedTuple):
    """A coordinate variable that is loaded only if it labels the rows or the features."""

    dims: tuple[str, ...]
    load: Callable[[], "xr.Variable"]


def create_stored_coordinate(
    dims: tuple[str, ...], read: Callable[[], Array], attrs: Attributes, is_char: bool = False
) -> LazyCoordinate:
    """Decode the result of `read` on demand. With `is_char`, its last axis indexes characters."""

    def load() -> "xr.Variable":
        import xarray as xr

        encoded = xr.Dataset({"": (dims, read(), attrs)})
        decode = partial(xr.decode_cf, encoded, is_char, decode_timedelta=False)
        # The user cannot act on these warnings, such as that dates fall back to cftime.
        with warnings.catch_warnings(action="ignore"):
            try:
                return decode().variables[""].load()
            except (ValueError, OverflowError):
                # Times that xarray cannot decode, such as "months since 1960", stay numeric.
                return decode(decode_times=False).variables[""].load()

    return LazyCoordinate(dims[:-1] if is_char else dims, load)


def attach_coordinates(
    array: ChunkedArray, candidates: Mapping[str, LazyCoordinate], options: ReadOptions
) -> ChunkedArray:
    """Load the `candidates` that span only sample axes or only feature axes of `array`.

    An array that is a single row, such as one time step, gets a leading sample axis of length 1.
    """
    dims = array.dims or ()
    check_ploidy(dims)
    scalar_names = [name for name, candidate in candidates.items() if not candidate.dims]
    new_dim = _find_missing_sample_dim(dims, scalar_names, options)
    if new_dim:
        dims = (new_dim, *dims)
        chunks = None if array.chunks is None else (1, *array.chunks)
        read = partial(_read_with_new_axis, array.read)
        array = ChunkedArray(read, (1, *array.shape), array.dtype, chunks, dims)

    dim_groups = [set(axes.dims or ()) for axes in split_axes(array.shape, options, dims)]
    coords = {}
    for name, (coord_dims, load) in candidates.items():
        if not any(group.issuperset(coord_dims) for group in dim_groups):
            continue
        variable = load()
        if name == new_dim:
            variable, coord_dims = variable.set_dims(name), (name,)
        # An ancestor group can have a different dimension of the same name.
        if variable.shape == tuple(array.shape[dims.index(dim)] for dim in coord_dims):
            coords[name] = _convert_coordinate(coord_dims, variable)
    return replace(array, coords=coords)


def _find_missing_sample_dim(
    dims: Sequence[str], scalar_names: Sequence[str], options: ReadOptions
) -> str | None:
    if options.samples is None and options.features is None:
        if not dims or set(options.default_features or ()) != set(dims):
            return None
        return "time" if "time" in scalar_names else "sample"
    requested = options.samples if isinstance(options.samples, list | tuple) else [options.samples]
    return next((name for name in scalar_names if name in requested and name not in dims), None)


def _read_with_new_axis(read: Callable[[Region], Array], region: Region) -> Array:
    return read(region[1:])[None]


def _convert_coordinate(dims: tuple[str, ...], variable: "xr.Variable") -> Coordinate:
    values = variable.to_numpy()
    attrs = {name: value for name, value in variable.attrs.items() if name not in _STALE_ATTRS}
    if values.size and (calendar := getattr(values.flat[0], "calendar", None)):
        cftime = import_optional("cftime", "xarray")
        values = np.asarray(cftime.date2num(values, CFTIME_UNITS, calendar))
        attrs[CALENDAR] = calendar
    return Coordinate(dims, values, attrs)


def create_coordinate_dataset(schema: OutputSchema) -> "xr.Dataset":
    """Return the coordinates and the signature of a result, for xarray to encode and write."""
    results = [result for result, _ in schema.split_variables()]
    # The labels of a stream's rows are written after its last block.
    pending_dims = set(schema.samples.dims or ()) if schema.samples.size == UNKNOWN else set()
    variables = {}
    for result in results:
        for name, coord in result.coords.items():
            dims, values, attrs = coord.to_xarray()
            if values.dtype.kind == "U":
                values = values.astype(object)  # zarr has no standard fixed-width string type.
            if pending_dims.isdisjoint(dims):
                variables[name] = dims, values, attrs
    signature = create_signature([*(result.name for result in results), *variables])
    dataset: xr.Dataset = import_optional("xarray", "xarray").Dataset(variables, attrs=signature)
    return dataset


def create_result_attrs(schema: OutputSchema) -> dict[str, str]:
    """Return the attributes of a result variable, including the references to its coordinates."""
    attrs = schema.attrs | get_grid_mapping_attrs(schema.coords)
    if auxiliary := [name for name, coord in schema.coords.items() if coord.dims != (name,)]:
        attrs["coordinates"] = " ".join(auxiliary)
    return attrs


def create_signature(variable_names: Iterable[str]) -> dict[str, str]:
    """Return the attribute that identifies a group of `variable_names` as a chunkpca result."""
    return {_SIGNATURE_ATTR: json.dumps(sorted(variable_names))}


def has_signature(attrs: Attributes, variable_names: Iterable[str]) -> bool:
    """Return whether a group is a chunkpca result to which no variable has been added."""
    return attrs.get(_SIGNATURE_ATTR) == create_signature(variable_names)[_SIGNATURE_ATTR]
