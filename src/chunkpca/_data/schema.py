"""The metadata of a dataset: its dtype, and the shape and labels of its rows and features."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.coordinates import Coordinate
from chunkpca._math.arrays import Array, DType

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

UNKNOWN = -1
"""The length of a sample axis that is known only after it has been read."""

# The reasons in `Schema.excluded_columns` that have a meaning outside the table formats.
ROW_NUMBER = "the row number"
STORED_INDEX = "a stored index"
UNEXPECTED = "not among the expected features"


class SchemaMismatchError(ValueError):
    """Two schemas cannot be aligned. `args` holds the difference, as a phrase, and the remedy."""


class NoRowsError(ValueError):
    """A table has no rows. Spark and dask write such files, which a concatenation skips."""


@dataclass(frozen=True, eq=False)
class Axes:
    """The axes that form the rows, or the features, when flattened in C order."""

    shape: tuple[int, ...]
    positions: tuple[int, ...]  # the index of each axis in the input array
    names: tuple[str, ...] | None = None  # one per flattened entry, such as columns or genes
    dims: tuple[str, ...] | None = None  # if set, results are xarray objects
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    conflict: str | None = None  # why concatenated rows do not form one labelled array
    # The remaining fields apply only to features.
    name: str | None = None  # of the variable
    attrs: Mapping[str, object] = field(default_factory=dict)  # of the variable
    variables: tuple["Axes", ...] = ()  # if several are concatenated along one unnamed axis
    cells: "Cells | None" = None  # if the features are a subset of a grid

    @classmethod
    def from_variables(cls, variables: Sequence["Axes"]) -> "Axes":
        """Concatenate `variables`, which must have `dims` and distinct names."""
        size = sum(variable.size for variable in variables)
        return cls((size,), (1,), variables=tuple(variables))

    @property
    def size(self) -> int:
        return math.prod(self.shape) if UNKNOWN not in self.shape else UNKNOWN

    @property
    def units(self) -> str | None:
        return str(self.attrs["units"]) if self.attrs.get("units") else None

    @property
    def grid(self) -> "Axes":
        """The axes before any selection of `cells`."""
        return self.cells.grid if self.cells else self

    def split_by_variable(self) -> list[tuple["Axes", slice]]:
        """Return each variable with its range of features. By default there is one variable."""
        variables = self.variables or (self,)
        edges = pairwise(accumulate((variable.size for variable in variables), initial=0))
        return [(variable, slice(*span)) for variable, span in zip(variables, edges, strict=True)]

    def take(self, index: Array) -> "Axes":
        """Select the flattened entries at `index`. Several axes become one."""
        if np.array_equal(index, np.arange(self.size)):
            return self
        if self.variables:
            return self._take_variables(index)
        if self.cells is not None:
            return self.cells.grid.take(self.cells.index[index])
        cells = Cells(self, index) if len(self.shape) > 1 else None
        names = None if self.names is None else tuple(map(self.names.__getitem__, index.tolist()))
        dims = ("feature",) if self.dims and cells else self.dims
        coords = dict(self.coords)
        for name, coord in self.coords.items():
            if coord.dims and dims and self.dims:
                values = coord.broadcast_to(self.dims, self.shape)
                values = values[np.unravel_index(index, self.shape)]
                coords[name] = Coordinate(dims, values, coord.attrs)
        selected = Axes((index.size,), self.positions[:1], names, dims, coords)
        return replace(selected, name=self.name, attrs=self.attrs, cells=cells)

    def _take_variables(self, index: Array) -> "Axes":
        variables = self.split_by_variable()
        owners = np.searchsorted([span.stop for _, span in variables], index, side="right")
        if (np.diff(owners) < 0).any():
            raise ValueError("Features of several variables must be selected variable by variable.")
        selected = [
            variable.take(index[owners == number] - span.start)
            for number, (variable, span) in enumerate(variables)
        ]
        return Axes.from_variables([variable for variable in selected if variable.size])

    def get_label(self, index: int) -> int | str:
        """Return the label of the flattened entry `index`, for a message."""
        for variable, span in self.split_by_variable() if self.variables else ():
            if index < span.stop:
                return f"{variable.name} at {variable.get_label(index - span.start)}"
        if self.names is not None:
            return self.names[index]
        if self.cells is not None:
            return self.cells.grid.get_label(int(self.cells.index[index]))
        dims = self.dims or [f"axis {position}" for position in self.positions]
        if len(dims) == 1 and dims[0] not in self.coords:
            return index
        labels = []
        for dim, offset in zip(dims, map(int, np.unravel_index(index, self.shape)), strict=True):
            coord = self.coords.get(dim)
            label = f"{dim}={coord.format_value(offset)}" if coord else f"{dim} index {offset}"
            labels.append(label)
        return ", ".join(labels)


@dataclass(frozen=True, eq=False)
class Cells:
    """A subset of the cells of a grid."""

    grid: Axes
    index: Array  # into the flattened grid


@dataclass(frozen=True)
class PassthroughSchema:
    """The columns that are copied from the input to a tabular result."""

    schema: "pa.Schema"  # of `Block.passthrough`
    restore: Callable[["pa.Table"], object]  # converts a result to the input's type of frame
    is_required: bool = True  # False for a frame's index, which an array result may drop


@dataclass(frozen=True, eq=False)
class Alignment:
    """The mapping from expected features to actual features, as `align_schemas` returns it."""

    index: Array  # of each expected feature among the actual features, or -1 if it is absent
    is_recoded: Array  # for each expected feature: its alleles are swapped, so x becomes 2 - x

    @property
    def is_absent(self) -> Array:
        return self.index < 0

    @cached_property
    def absent_count(self) -> int:
        return int(np.count_nonzero(self.is_absent))

    @property
    def matched_count(self) -> int:
        return self.index.size - self.absent_count

    @cached_property
    def recoded_count(self) -> int:
        return int(np.count_nonzero(self.is_recoded))

    @cached_property
    def is_identity(self) -> bool:
        return not self.recoded_count and np.array_equal(self.index, np.arange(self.index.size))


@lru_cache(4)
def get_identity(size: int) -> Alignment:
    """Return the alignment of equal features. Thousands of concatenated files share one object."""
    return Alignment(np.arange(size), np.zeros(size, bool))


@dataclass(frozen=True, eq=False)
class Schema:
    """Everything that is known about a dataset before its rows are read."""

    samples: Axes
    features: Axes
    dtype: DType
    density: float | None = None  # the fraction of stored entries, if blocks are sparse
    passthrough: PassthroughSchema | None = None
    covariate_names: frozenset[str] = frozenset()  # the keys of `Block.covariates`
    available_covariates: tuple[str, ...] = ()  # the possible keys, for error messages
    weights: Array | None = None  # of all rows, if they were passed as an array
    weight_column: str | None = None  # the covariate from which a fit takes `Block.weights`
    index: "pd.Index | None" = None  # the row labels, if they are in memory
    load_index: "Callable[[], pd.Index | None] | None" = None  # reads the row labels, for a join
    excluded_columns: Mapping[str, str] = field(default_factory=dict)  # with the reason for each
    notes: tuple[str, ...] = ()  # messages for the user about how the input was read
    alignment: Alignment | None = None  # to the expected features; absent means in any input
    source_options: Mapping[str, object] = field(default_factory=dict)  # defaults for later inputs

    @property
    def n_rows(self) -> int:
        return self.samples.size

    @property
    def n_features(self) -> int:
        return self.features.size

    @property
    def row_bytes(self) -> float:
        """The average size of one row of a dense or CSR block."""
        if self.density is None:
            return self.n_features * self.dtype.itemsize
        return 8 + self.n_features * self.density * (self.dtype.itemsize + 4)


def create_row_axes(n_rows: int) -> Axes:
    """Return the unlabelled sample axis of a matrix."""
    return Axes((n_rows,), (0,))


def create_column_axes(n_features: int, names: Sequence[str] | None = None) -> Axes:
    """Return the feature axis of a matrix."""
    return Axes((n_features,), (1,), None if names is None else tuple(names))


def create_result_axes(dim: str, names: Sequence[str], values: Array | None = None) -> Axes:
    """Return the column axis of a result, whose coordinate is `values` or else `names`."""
    coord = Coordinate((dim,), np.array(names) if values is None else values)
    return Axes((len(names),), (), tuple(names), (dim,), {dim: coord})


def create_component_axes(count: int) -> Axes:
    """Return the column axis of the scores of `count` components."""
    return create_result_axes("component", [f"pca{i}" for i in range(count)], np.arange(count))


def create_weight_count_error(shape: tuple[int, ...], row_count: object) -> ValueError:
    """Return the error for a `sample_weight` whose `shape` does not match `row_count`."""
    return ValueError(
        f"sample_weight has shape {shape}, but the input has {row_count} rows. "
        "Pass one weight per row."
    )
