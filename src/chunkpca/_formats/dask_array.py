"""Dask arrays, which stay in their graph and run on the user's scheduler."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import TypeAlias

import dask.array
import numpy as np
from dask.array.utils import meta_from_array
from dask.core import flatten

from chunkpca._data.block import Block, Partition, create_full_region
from chunkpca._data.chunked_array import AxisMapping, split_axes
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import UNKNOWN, Schema
from chunkpca._formats.introspection import find_provenance
from chunkpca._math.arrays import (
    Array,
    Region,
    Values,
    as_values,
    check_dtype,
    get_block_dtype,
    is_sparse,
)
from chunkpca._math.kernels import concatenate_columns, concatenate_rows

OPTIONS = ("samples", "features")

# Typical values of quantities that a graph does not declare. They affect planning only.
_ASSUMED_DENSITY = 0.05
_ASSUMED_CHUNK_BYTES = 2**24

_NestedKeys: TypeAlias = tuple[str | int, ...] | list["_NestedKeys"]


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a dask array."""
    return create_dask_dataset(options.data, options)


def create_dask_dataset(
    array: dask.array.Array,
    options: ReadOptions,
    dims: tuple[str, ...] | None = None,
    coords: Mapping[str, Coordinate] | None = None,
) -> Dataset:
    """Create a dataset with one partition for each chunk index on the sample axes."""
    check_dtype(array.dtype)
    shape = tuple(UNKNOWN if math.isnan(length) else int(length) for length in array.shape)
    samples, features = split_axes(shape, options, dims, coords)
    if features.size == UNKNOWN or (samples.size == UNKNOWN and len(samples.shape) > 1):
        raise ValueError("The dask array's shape is unknown. Call compute_chunk_sizes() on it.")
    density = _ASSUMED_DENSITY if is_sparse(meta_from_array(array)) else None
    schema = Schema(samples, features, get_block_dtype(array.dtype), density)

    # With `array.query-planning`, the keys in the graph are not named after the array.
    key_name, *_ = next(flatten(array.__dask_keys__()))
    mapping = AxisMapping(shape, samples.positions, features.positions)
    grid = _DaskChunkGrid(key_name, array.chunks, mapping)
    chunk_indices = product(*(range(array.numblocks[axis]) for axis in samples.positions))
    partitions = [grid.create_row_partition(index) for index in chunk_indices]
    read = partial(_read_partition, mapping, features.size)

    # dask stores each array that it slices, such as a memmap or a zarr array, in a separate layer.
    graph = array.__dask_graph__()
    layers = getattr(graph, "layers", {})
    sources = [next(iter(layer.values())) for name, layer in layers.items() if "original-" in name]
    provenance = replace(
        find_provenance(*sources), kind=StorageKind.GRAPH, token=array.name, graph=graph
    )
    if samples.size == UNKNOWN:
        return Dataset(schema, read, partitions, provenance, 3 * _ASSUMED_CHUNK_BYTES)
    # A worker holds the chunks, and either their concatenation or their encoded form.
    block_bytes = 2 * int(max(partition.n_rows for partition in partitions) * schema.row_bytes)
    chunk_grid = grid if array.size else None
    return Dataset(schema, read, partitions, provenance, block_bytes, chunk_grid=chunk_grid)


@dataclass(frozen=True, eq=False)
class _DaskChunkGrid:
    key_name: str
    chunks: tuple[tuple[int, ...], ...]
    mapping: AxisMapping

    @property
    def row_steps(self) -> tuple[int, ...]:
        return tuple(max(self.chunks[axis]) for axis in self.mapping.sample_axes)

    @cached_property
    def column_edges(self) -> Array:
        return np.unique(self._edges[self.mapping.feature_axes[0]] * self.mapping.column_stride)

    @cached_property
    def _edges(self) -> list[Array]:
        return [np.cumsum((0, *lengths)) for lengths in self.chunks]

    def create_row_partition(self, chunk_index: Sequence[int]) -> Partition:
        """Return the partition of all chunks that have `chunk_index` on the sample axes."""
        ranges = [range(len(lengths)) for lengths in self.chunks]
        region = []
        for axis, index in zip(self.mapping.sample_axes, chunk_index, strict=True):
            ranges[axis] = range(index, index + 1)
            region.append(slice(*self._edges[axis][index : index + 2].tolist()))
        keys = _create_keys((self.key_name,), ranges)
        if UNKNOWN in self.mapping.shape:
            return Partition(None, f"block {chunk_index[0]}", keys=keys)
        return Partition(tuple(region), keys=keys)

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        # Chunks of uneven length can extend beyond `rows`, so their concatenation is cropped.
        ranges, shape, crop = [], [], []
        for span, edges in zip(
            self.mapping.compute_region(rows, columns), self._edges, strict=True
        ):
            first = int(np.searchsorted(edges, span.start, side="right")) - 1
            stop = int(np.searchsorted(edges, span.stop))
            ranges.append(range(first, stop))
            shape.append(int(edges[stop] - edges[first]))
            crop.append(slice(int(span.start - edges[first]), int(span.stop - edges[first])))
        keys = _create_keys((self.key_name,), ranges)
        return Partition(rows, columns=columns, locator=(tuple(shape), tuple(crop)), keys=keys)


def _create_keys(prefix: tuple[str | int, ...], ranges: Sequence[range]) -> _NestedKeys:
    if not ranges:
        return prefix
    return [_create_keys((*prefix, index), ranges[1:]) for index in ranges[0]]


def _read_partition(mapping: AxisMapping, n_columns: int, partition: Partition) -> Iterator[Block]:
    values = _concatenate_chunks(partition.inputs)
    if partition.columns is not None:
        n_columns = partition.columns.stop - partition.columns.start
    if partition.locator is not None:
        expected_shape, crop = partition.locator
        if values.shape != expected_shape:
            raise _create_chunk_error(values.shape, f"the shape {expected_shape}")
        if crop != create_full_region(values.shape):
            values = values[crop]
    values = mapping.flatten(values)
    if not values.shape[0]:
        values = np.empty((0, n_columns), values.dtype)
    if values.shape[1:] != (n_columns,):
        raise _create_chunk_error(values.shape, f"{n_columns} features")
    yield Block(values)


def _create_chunk_error(actual_shape: tuple[int, ...], expected: str) -> ValueError:
    return ValueError(
        f"A block of the dask array has shape {actual_shape}, but the array declares {expected}. "
        "Its `chunks` are wrong: call compute_chunk_sizes() on it."
    )


def _concatenate_chunks(chunks: object, axis: int = 0) -> Values:
    """Concatenate nested lists of dense or sparse chunks, as `np.block` does for dense ones."""
    if not isinstance(chunks, list):
        return as_values(chunks)
    arrays = [_concatenate_chunks(item, axis + 1) for item in chunks]
    if len(arrays) == 1:
        return arrays[0]
    if any(map(is_sparse, arrays)):
        return as_values(concatenate_columns(arrays) if axis else concatenate_rows(arrays))
    return np.concatenate(arrays, axis)
