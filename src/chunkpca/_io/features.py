"""Feature selection: first the features that the user requests, then those that are expected."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkpca._data.block import BLOCK_BYTES, Block
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import resolve_selector, select_indices
from chunkpca._data.operators import Operator, SelectColumns
from chunkpca._data.schema import Axes, Schema, create_column_axes
from chunkpca._io.alignment import FITTED_DATA, align_array, align_schemas, get_labels
from chunkpca._io.concatenation import JOIN_FEATURES_HINT
from chunkpca._io.requests import Request, record_options
from chunkpca._math.arrays import Array
from chunkpca._math.kernels import get_kernels

_SELECTION_OPTIONS = ("columns", "exclude")


def select_features(dataset: Dataset, request: Request) -> Dataset:
    """Apply `columns` and `exclude`, or else their defaults."""
    schema = dataset.schema
    selection = get_selection(request) or get_default_selection(request, schema.n_features)
    if selection:
        dataset = dataset.apply(SelectColumns(_resolve_selection(schema, **selection)))
        if is_positional(schema.features):
            dataset = record_options(dataset, encode_selection(selection, schema.n_features))
    if not dataset.schema.n_features:
        shape = (schema.n_rows, 0)
        raise ValueError(f"Found 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    return dataset


def get_selection(request: Request) -> dict[str, Any]:
    """Return those of `columns` and `exclude` that the user gave."""
    selection = {name: getattr(request.options, name) for name in _SELECTION_OPTIONS}
    return {name: selector for name, selector in selection.items() if selector is not None}


def get_default_selection(request: Request, column_count: int) -> dict[str, Any]:
    """Return the `columns` and `exclude` of the fit, if its input also had `column_count`."""
    if request.defaults.get("column_count") != column_count:
        return {}
    return {name: value for name, value in request.defaults.items() if name in _SELECTION_OPTIONS}


def is_positional(features: Axes) -> bool:
    """Return whether only positions identify `features`, so a model must store their selection."""
    labels = get_labels(features)
    is_single_axis = len(features.shape) == 1 and not (features.variables or features.cells)
    return is_single_axis and (labels is None or labels.is_counter)


def encode_selection(selection: dict[str, Any], column_count: int) -> dict[str, object]:
    """Convert a `selection` among `column_count` columns to JSON, for `source_options`."""
    encoded = {}
    for name, selector in selection.items():
        items = np.asarray(selector)
        if items.dtype.kind != "U":
            items = resolve_selector(None, column_count, selector, name)
        encoded[name] = items.tolist()
    return {**encoded, "column_count": column_count}


def _resolve_selection(schema: Schema, columns: Any = None, exclude: Any = None) -> Array:
    features = schema.features
    columns = _align_mask(columns, features, "`columns`")
    exclude = _align_mask(exclude, features, "`exclude`")
    if schema.excluded_columns and isinstance(exclude, str | list | tuple):
        # The non-numeric columns of joined tables are already excluded.
        excluded = schema.excluded_columns.keys() - set(features.names or ())
        exclude = [name for name in np.ravel(exclude) if name not in excluded]
    return select_indices(features.names, features.size, columns, exclude)


def _align_mask(selector: Any, features: Axes, option: str) -> Any:
    """Align a boolean DataArray by its coordinates. Return any other selector unchanged."""
    variables = features.variables or [features]
    if not hasattr(selector, "dims") or selector.dtype != bool or variables[0].dims is None:
        return selector
    return np.concatenate([align_array(selector, axes, option).ravel() for axes in variables])


def align_features(dataset: Dataset, request: Request) -> Dataset:
    """Return `dataset` with the expected features, in their order and allele encoding."""
    expected, actual = request.expected, dataset.schema.features
    if expected is None or not (request.is_fitted or request.first):
        return dataset
    try:
        alignment = align_schemas(
            expected if request.options.variable is None else replace(expected, name=None),
            actual,
            expected_name=FITTED_DATA if request.is_fitted else "the first input",
            actual_name="X" if request.is_fitted else request.name,
            allow_absent=request.allow_absent,
            allow_extra=request.is_fitted or actual.names is not None,
            compare_quantity=request.is_fitted,
        )
    except ValueError as error:
        if request.first and request.first.samples.shape == dataset.schema.samples.shape:
            raise ValueError(f"{error} {JOIN_FEATURES_HINT}") from None
        raise
    features = actual
    if not alignment.is_identity or actual.size != expected.size:
        index = alignment.index[~alignment.is_absent]
        keeps_labels = bool(actual.names) or bool((np.diff(index) > 0).all())
        if keeps_labels and not (alignment.absent_count or alignment.recoded_count):
            features = actual.take(index)
        else:
            features = _relabel(expected, actual)
        dataset = dataset.apply(_ReorderColumns(index))
    if alignment.recoded_count:
        dataset = dataset.apply(_SwapAlleles(alignment.is_recoded[~alignment.is_absent]))
    if alignment.absent_count:
        # A block of narrow rows could grow a thousandfold, so it is split first.
        operator = _InsertAbsent(alignment.is_absent)
        max_rows = max(int(BLOCK_BYTES / operator.infer_schema(dataset.schema).row_bytes), 1)
        block_bytes = dataset.block_bytes + 3 * BLOCK_BYTES
        dataset = replace(dataset.split_rows(max_rows).apply(operator), block_bytes=block_bytes)
    return replace(dataset, schema=replace(dataset.schema, features=features, alignment=alignment))


def _relabel(expected: Axes, actual: Axes) -> Axes:
    """Return the `expected` labels, with the axis order of the `actual` input."""
    if expected.variables and actual.variables:
        inputs = {variable.name: variable for variable in actual.variables}
        variables = [_relabel(variable, inputs[variable.name]) for variable in expected.variables]
        return Axes.from_variables(variables)
    grid = actual.grid
    if expected.cells:
        return _relabel(expected.grid, grid).take(expected.cells.index)
    if len(expected.shape) != len(grid.shape):
        return expected
    return replace(expected, positions=grid.positions, name=grid.name, attrs=grid.attrs)


class _ReorderColumns(SelectColumns):
    """Select columns without their labels, which `align_features` sets."""

    def infer_schema(self, schema: Schema) -> Schema:
        return replace(schema, features=create_column_axes(self.index.size))


@dataclass(frozen=True, eq=False)
class _SwapAlleles(Operator):
    """Convert diploid counts of one allele to counts of the other."""

    is_swapped: Array

    def apply(self, block: Block) -> Block:
        is_swapped = self.is_swapped[block.columns or slice(None)]
        return replace(block, values=np.where(is_swapped, 2 - block.values, block.values))


@dataclass(frozen=True, eq=False)
class _InsertAbsent(Operator):
    """Insert the absent features: NaN in a dense block, and implicit zeros in a sparse one."""

    is_absent: Array

    @property
    def requires_full_rows(self) -> bool:
        return True

    def infer_schema(self, schema: Schema) -> Schema:
        features = create_column_axes(self.is_absent.size)
        density = schema.density and schema.density * schema.n_features / features.size
        dtype = np.result_type(schema.dtype, np.float32)
        return replace(schema, features=features, dtype=dtype, density=density)

    def apply(self, block: Block) -> Block:
        values = get_kernels(block.values).insert_columns(self.is_absent)
        return replace(block, values=values, absent_mask=self.is_absent)
