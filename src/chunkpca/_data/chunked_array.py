"""`ChunkedArray`: the interface of array formats, and its conversion to rows by features."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    compute_block_shape,
    create_full_region,
    split_region,
)
from chunkpca._data.coordinates import Coordinate, is_vertical_level
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import AxisSelector, ReadOptions
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import Axes, Schema
from chunkpca._math.arrays import (
    Array,
    DType,
    Region,
    Values,
    as_values,
    check_dtype,
    get_block_dtype,
)
from chunkpca._math.kernels import get_kernels

# BLAS needs a few thousand rows per call, so blocks of wide rows may exceed BLOCK_BYTES.
_BLAS_ROWS = 4096
_MAX_BLOCK_BYTES = 2**25
_MIN_BLOCK_BYTES = 2**21  # A smaller block does not amortize the cost of scheduling it.
_MIN_PARTITIONS = 32


@dataclass(frozen=True, eq=False)
class ChunkedArray:
    """An N-dimensional array in storage, of which any rectangular region can be read.

    Attributes
    ----------
    read : callable
        Returns the values in a region, optionally as a masked array. It must be picklable.
    chunks : tuple of int, optional
        The shape of the smallest region that storage can decode, if there is one.
    """

    read: Callable[[Region], Values]
    shape: tuple[int, ...]
    dtype: DType
    chunks: tuple[int, ...] | None = None
    dims: tuple[str, ...] | None = None
    coords: Mapping[str, Coordinate] = field(default_factory=dict)


@dataclass(frozen=True)
class AxisMapping:
    """Maps between an array of `shape` and the matrix of its sample axes by its feature axes."""

    shape: tuple[int, ...]
    sample_axes: tuple[int, ...]
    feature_axes: tuple[int, ...]

    @property
    def column_stride(self) -> int:
        """The number of columns per index on the first feature axis."""
        return math.prod(self.shape[axis] for axis in self.feature_axes[1:])

    def compute_region(self, rows: Region, columns: slice | None) -> Region:
        """Return the region of the array that holds `rows` and `columns` of the matrix.

        Only the first feature axis is split, so that the columns of a region are consecutive.
        """
        ranges = dict(zip(self.sample_axes, rows, strict=True))
        if columns is not None:
            stride = self.column_stride
            ranges[self.feature_axes[0]] = slice(columns.start // stride, columns.stop // stride)
        return tuple(ranges.get(axis, slice(0, size)) for axis, size in enumerate(self.shape))

    def flatten(self, values: Values) -> Values:
        """Return the values of a region as rows by features."""
        if self.sample_axes == (0,) and self.feature_axes == (1,):
            return values
        if get_kernels(values).is_sparse:
            return values.T.tocsr()
        n_rows = math.prod(values.shape[axis] for axis in self.sample_axes)
        n_columns = math.prod(values.shape[axis] for axis in self.feature_axes)
        return values.transpose(self.sample_axes + self.feature_axes).reshape(n_rows, n_columns)


def create_array_dataset(
    array: ChunkedArray, options: ReadOptions, provenance: Provenance, name: str = ""
) -> Dataset:
    """Partition `array` at its chunk boundaries, so that a pass decodes every chunk once."""
    check_dtype(array.dtype)
    samples, features = split_axes(array.shape, options, array.dims, array.coords)
    schema = Schema(samples, features, get_block_dtype(array.dtype))
    mapping = AxisMapping(array.shape, samples.positions, features.positions)
    grid = _ArrayChunkGrid(mapping, array.chunks or (1,) * len(array.shape), name)

    row_bytes = max(features.size, 1) * schema.dtype.itemsize
    target_rows = max(BLOCK_BYTES, min(_BLAS_ROWS * row_bytes, _MAX_BLOCK_BYTES)) // row_bytes
    # A small input still gets several partitions, for parallelism and for checkpoints.
    if array.chunks is None:
        max_rows = max(samples.size // 4 + 1, _MIN_BLOCK_BYTES // row_bytes)
    else:
        max_rows = samples.size // _MIN_PARTITIONS
    block_shape = compute_block_shape(grid.row_steps, samples.shape, min(target_rows, max_rows))
    regions = split_region(create_full_region(samples.shape), block_shape)
    partitions = [Partition(region, name, region[0].start) for region in regions]

    # A read holds the block, one encoded chunk, and one decoded chunk unless that is the block.
    block_bytes = math.prod(block_shape) * row_bytes
    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize if array.chunks else 0
    block_bytes += chunk_bytes if chunk_bytes == block_bytes else 2 * chunk_bytes
    if len(array.shape) > 2:
        block_bytes *= 2  # Flattening may copy.
    read = partial(_read_partition, array.read, mapping)
    return Dataset(schema, read, partitions, provenance, block_bytes, chunk_grid=grid)


def _read_partition(
    read: Callable[[Region], Values], mapping: AxisMapping, partition: Partition
) -> Iterator[Block]:
    region = mapping.compute_region(partition.region or (), partition.columns)
    yield Block(mapping.flatten(as_values(read(region))))


@dataclass(frozen=True, eq=False)
class _ArrayChunkGrid:
    mapping: AxisMapping
    chunks: tuple[int, ...]
    name: str

    @property
    def row_steps(self) -> tuple[int, ...]:
        return tuple(map(self._get_chunk_length, self.mapping.sample_axes))

    @cached_property
    def column_edges(self) -> Array:
        axis = self.mapping.feature_axes[0]
        length = self.mapping.shape[axis]
        edges: Array = np.append(np.arange(0, length, self._get_chunk_length(axis)), length)
        return edges * self.mapping.column_stride

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        return Partition(rows, self.name, rows[0].start, columns)

    def _get_chunk_length(self, axis: int) -> int:
        return max(min(self.chunks[axis], self.mapping.shape[axis]), 1)


def split_axes(
    shape: tuple[int, ...],
    options: ReadOptions,
    dims: tuple[str, ...] | None = None,
    coords: Mapping[str, Coordinate] | None = None,
) -> tuple[Axes, Axes]:
    """Return the sample axes and the feature axes that `options` select in an array of `shape`."""
    if len(shape) < (1 if options.is_joined else 2):
        raise ValueError(
            f"Expected a 2-D array of rows by features, but the input is {len(shape)}-D, of shape "
            f"{shape}. Reshape your data: (-1, 1) for one feature, or (1, -1) for one row."
        )
    feature_axes = _select_feature_axes(shape, options, dims)
    sample_axes = tuple(axis for axis in range(len(shape)) if axis not in feature_axes)
    if not sample_axes or not (feature_axes or options.is_joined):
        raise ValueError(
            f"`samples` and `features` must each have at least one of the axes {dims or shape}. "
            "For a single row, add an axis of length 1."
        )

    def create_axes(positions: tuple[int, ...], include_scalars: bool) -> Axes:
        names = tuple(dims[axis] for axis in positions) if dims else None
        selected = _select_coordinates(coords or {}, names or (), include_scalars)
        return Axes(tuple(shape[axis] for axis in positions), positions, None, names, selected)

    # Scalar coordinates, such as a CRS, also describe features that form a spatial grid.
    # A vertical level describes features of any shape.
    return create_axes(sample_axes, True), create_axes(feature_axes, len(feature_axes) > 1)


def _select_coordinates(
    coords: Mapping[str, Coordinate], dims: tuple[str, ...], include_scalars: bool
) -> dict[str, Coordinate]:
    """Return the coordinates on `dims`, transposed to that order so that equal grids compare so."""
    selected = {}
    for name, coord in coords.items():
        is_included = coord.dims or include_scalars or is_vertical_level(name, coord)
        if is_included and set(coord.dims) <= set(dims):
            ordered_dims = tuple(dim for dim in dims if dim in coord.dims)
            values = coord.values.transpose([coord.dims.index(dim) for dim in ordered_dims])
            selected[name] = replace(coord, dims=ordered_dims, values=values)
    return selected


def _select_feature_axes(
    shape: tuple[int, ...], options: ReadOptions, dims: tuple[str, ...] | None
) -> tuple[int, ...]:
    ndim = len(shape)
    has_defaults = set(options.default_features or ()) <= set(dims or ())
    default_axes = _resolve_axes(options.default_features, ndim, dims) if has_defaults else ()
    if options.samples is None and options.features is None:
        if ndim > 2 and not default_axes:
            raise ValueError(
                f"The input has {ndim} dimensions, {dims or shape}. Say which axes are the rows or "
                "the features: source(data, samples=...) or source(data, features=...)."
            )
        return default_axes or tuple(range(1, ndim))

    sample_axes = _resolve_axes(options.samples, ndim, dims)
    feature_axes = _resolve_axes(options.features, ndim, dims)
    if sample_axes and feature_axes and sorted(sample_axes + feature_axes) != list(range(ndim)):
        raise ValueError("`samples` and `features` together must name each axis once.")
    selected = set(range(ndim)) - set(sample_axes) if sample_axes else set(feature_axes)
    # The order of the defaults takes precedence, so that a transposed copy gives the same rows.
    return default_axes if set(default_axes) == selected else tuple(sorted(selected))


def _resolve_axes(
    selector: AxisSelector, ndim: int, dims: tuple[str, ...] | None
) -> tuple[int, ...]:
    """Return the indices of the axes that `selector` specifies by name or by number."""
    if selector is None:
        return ()
    indices = []
    for axis in [selector] if isinstance(selector, str | int | np.integer) else selector:
        if isinstance(axis, str) and dims and axis in dims:
            indices.append(dims.index(axis))
        elif not isinstance(axis, str) and -ndim <= axis < ndim:
            indices.append(int(axis) % ndim)
        else:
            available = ", ".join(dims) if dims else f"unnamed, and numbered 0 to {ndim - 1}"
            raise ValueError(f"The input has no axis {axis!r}. Its axes are {available}.")
    return tuple(indices)
