"""`OutputSchema`, which describes a result, and `Writer`, which a format implements to store it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import numpy as np

from chunkpca._data.block import Block, create_full_region, get_region_shape
from chunkpca._data.coordinates import Coordinate, create_data_array
from chunkpca._data.labels import disambiguate_variables, rename_conflicts
from chunkpca._data.schema import UNKNOWN, Axes, PassthroughSchema
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array, DType, Region
from chunkpca._storage.location import Location

if TYPE_CHECKING:
    import dask.array as da

Item = TypeVar("Item")
Pending = TypeVar("Pending")

_CHUNK_BYTES = 2**20
_INVALID_NAME_PATTERN = re.compile(r"[/\\]|^\W|\s$")  # for a NetCDF variable or a directory
# Other attributes, such as the valid range or the packing, may not apply to a reconstruction.
_PRESERVED_ATTRS = ("units", "long_name", "standard_name")


@dataclass(frozen=True, eq=False)
class OutputSchema:
    """The shape, axis order and labels of a result, whose blocks are matrices of rows by columns.

    Attributes
    ----------
    name : str
        The default variable name, such as "scores".
    samples, columns : Axes
        The axes that are flattened into the rows and into the columns of a block.
    dtype : numpy.dtype
        The type of the values.
    passthrough : PassthroughSchema, optional
        The columns that are copied from the input.
    block_shape : tuple of int, optional
        The shape of a block on the sample axes, if there are several.
    """

    name: str
    samples: Axes
    columns: Axes
    dtype: DType
    passthrough: PassthroughSchema | None = None
    block_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.samples.conflict:
            raise ValueError(
                f"The inputs cannot be joined into one result: {self.samples.conflict}. "
                "They can be fitted together. Apply the model to each input separately."
            )
        object.__setattr__(self, "samples", rename_conflicts(self.samples, self.columns))

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The permutation of the sample axes followed by the column axes that gives the result."""
        samples, columns = self.samples, self.columns
        sample_ndim, positions = len(samples.shape), samples.positions + columns.positions
        if columns.positions and sorted(positions) == list(range(len(positions))):
            return tuple(sorted(range(len(positions)), key=positions.__getitem__))
        axes = tuple(range(sample_ndim + len(columns.shape)))
        if columns.positions and samples.dims and columns.dims:
            # When labelled scores are inverted, the features return to their fitted positions.
            fixed = dict(zip(columns.positions, axes[sample_ndim:], strict=False))
            if max(fixed) < len(axes):
                sample_axes = iter(axes)
                return tuple(fixed[axis] if axis in fixed else next(sample_axes) for axis in axes)
        # Images with the bands first give scores with the components first.
        if sample_ndim > 1 and 0 not in samples.positions:
            return axes[sample_ndim:] + axes[:sample_ndim]
        return axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.order_axes(self.samples.shape, self.columns.shape)

    @property
    def dims(self) -> tuple[str, ...] | None:
        if self.samples.dims is None:
            return None
        default_dims = [f"feature_{axis}" for axis in range(len(self.columns.shape))]
        return self.order_axes(self.samples.dims, self.columns.dims or default_dims)

    @property
    def coords(self) -> dict[str, Coordinate]:
        # The columns may come from a model, whose scalar coordinates describe the fitted data.
        scalars = {name: coord for name, coord in self.columns.coords.items() if not coord.dims}
        arrays = {name: coord for name, coord in self.columns.coords.items() if coord.dims}
        return {**scalars, **self.samples.coords, **arrays}

    @property
    def attrs(self) -> dict[str, str]:
        attrs = self.columns.attrs
        return {name: str(attrs[name]) for name in _PRESERVED_ATTRS if name in attrs}

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.columns.names or tuple(f"x{index}" for index in range(self.columns.size))

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """The shape on the sample axes of a stored chunk, which spans all columns."""
        length, *inner_shape = self.samples.shape
        slice_bytes = math.prod([*inner_shape, self.columns.size, self.dtype.itemsize])
        chunk_length = math.ceil(_CHUNK_BYTES / slice_bytes)
        if length != UNKNOWN:
            chunk_length = max(min(chunk_length, length), 1)
        return self.block_shape or (chunk_length, *inner_shape)

    def split_variables(self) -> list[tuple["OutputSchema", slice]]:
        """Return the schema of each variable, named as in a file, and its range of columns."""
        samples = self.samples
        if self.columns.variables and samples.dims is None:
            samples = replace(samples, dims=get_default_dims("sample", samples))
        variables: list[tuple[OutputSchema, slice]] = []
        for columns, span in disambiguate_variables(self.columns):
            name = _INVALID_NAME_PATTERN.sub("_", columns.name or self.name)
            if name in {*samples.coords, *columns.coords}:
                name = f"{name}_{self.name}"
            variables.append((replace(self, name=name, samples=samples, columns=columns), span))
        return variables

    def order_axes(self, samples: Sequence[Item], columns: Sequence[Item]) -> tuple[Item, ...]:
        """Permute one item per sample axis and one per column axis into the result's order."""
        items = (*samples, *columns)
        return tuple(items[axis] for axis in self.axis_order)

    def get_region(self, block: Block) -> Region:
        """Return the region of `block` in the result."""
        assert block.region is not None
        return self.order_axes(block.region, create_full_region(self.columns.shape))

    def reshape_block(self, block: Block) -> Array:
        """Return the values of `block` with the axes of the result."""
        inner_shape = get_region_shape(block.region[1:]) if block.region else self.samples.shape[1:]
        length = block.n_rows // max(math.prod(inner_shape), 1)
        values: Array = block.values.reshape(length, *inner_shape, *self.columns.shape)
        return values.transpose(self.axis_order)

    def label_array(self, array: "Array | da.Array") -> object:
        """Wrap the complete result in an xarray object, if the input had named dimensions."""
        if not self.columns.variables:
            return self.label_variables([array])
        rows, arrays = array.transpose(np.argsort(self.axis_order).tolist()), []
        for variable, span in self.split_variables():
            values = rows[..., span].reshape(*rows.shape[:-1], *variable.columns.shape)
            arrays.append(values.transpose(variable.axis_order))
        return self.label_variables(arrays)

    def label_variables(self, arrays: Sequence[object]) -> object:
        """Like `label_array`, for one array per variable. Several give an `xarray.Dataset`."""
        data_arrays = {}
        for array, (variable, _) in zip(arrays, self.split_variables(), strict=True):
            if variable.dims is None:
                return array
            name = variable.columns.name or self.name
            labelled = create_data_array(
                array, name, variable.dims, variable.coords, variable.attrs
            )
            if not self.columns.variables:
                return labelled
            data_arrays[name] = labelled
        return import_optional("xarray", "xarray").Dataset(data_arrays)


def get_default_dims(prefix: str, axes: Axes) -> tuple[str, ...]:
    """Return the dimension names of `axes`, or generate them from `prefix` if it has none."""
    ndim = len(axes.shape)
    return axes.dims or ((prefix,) if ndim == 1 else tuple(f"{prefix}_{i}" for i in range(ndim)))


@dataclass(frozen=True)
class WriteOptions:
    """The location of a result, and the options of `target` that its writer applies."""

    location: Location
    vector: str | None = None
    compress: bool = False


class Writer(ABC, Generic[Pending]):
    """Writes one result to the local staging `path`, which then replaces `options.location`.

    Each block goes to `write_block` in the worker that computed it. What a worker cannot write,
    such as rows of a shared chunk, it returns as `Pending` items. These go to `append`, in row
    order, in the calling process. Then `commit` and `close` are called once.

    Attributes
    ----------
    supported_options : tuple of str
        The options of `target` that apply. "storage_options" means that URLs are supported.
    supported_dtypes : tuple of str
        The valid values of the option `dtype`.
    supports_labels : bool
        Whether the format stores the labels of the rows.
    is_tabular : bool
        Whether rows are only appended, so that blocks need no region.
    uploads_in_place : bool
        Whether it writes to a URL before the commit, and so needs the lock from the start.
    writes_to_staging : bool
        Whether `write_block` needs access to `path`.
    """

    supported_options: ClassVar[tuple[str, ...]] = ()
    supported_dtypes: ClassVar[tuple[str, ...]] = ("float32", "float64")
    supports_labels = True
    is_tabular = False
    uploads_in_place = False
    writes_to_staging = False

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        self.path, self.schema, self.options = path, schema, options

    @property
    @abstractmethod
    def write_block(self) -> Callable[[Block], Sequence[Pending]]:
        """Writes one block. Unlike the writer, this function is picklable and thread-safe."""

    def append(self, pending: Pending, /) -> None:
        """Write an item that `write_block` returned."""
        raise NotImplementedError

    def commit(self, schema: OutputSchema, /) -> None:
        """Complete the result. `schema` has the final length, also for a stream."""

    def close(self) -> None:
        """Release all resources. This is also called after a failure."""

    @staticmethod
    def validate(schema: OutputSchema, options: WriteOptions, /) -> None:
        """Raise if the format cannot store the result."""

    @staticmethod
    def is_incomplete_output(location: Location) -> bool:
        """Return whether `location` contains only the files of an interrupted write."""
        return False

    @staticmethod
    @abstractmethod
    def is_previous_output(location: Location) -> bool:
        """Return whether `location` has this writer's signature and contains nothing else."""

    @staticmethod
    @abstractmethod
    def reopen(schema: OutputSchema, options: WriteOptions, /) -> object:
        """Open a committed result lazily."""
