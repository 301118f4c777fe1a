"""Conversion of datasets to dask collections, which read nothing until they are computed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import TypeAlias

import dask.array
import numpy as np
from dask.delayed import Delayed

from chunkpca._data.block import Block, Partition, concatenate_blocks, get_region_shape
from chunkpca._data.dataset import Dataset
from chunkpca._data.output import OutputSchema
from chunkpca._data.schema import UNKNOWN
from chunkpca._execution.dask import TaskGraph, create_graph_dataset, create_unique_name
from chunkpca._execution.resources import get_worker_limits, parse_bytes
from chunkpca._execution.tasks import TaskFunction
from chunkpca._math.arrays import Array, DType, Region
from chunkpca._math.kernels import to_dense

_Chunks: TypeAlias = tuple[tuple[float, ...], ...]
_Index: TypeAlias = tuple[int, ...]


def to_dask_array(dataset: Dataset, schema: OutputSchema) -> dask.array.Array:
    """Return the blocks of `dataset` as an array with `schema`, with one chunk per partition."""
    partitions = [partition for partition in dataset.partitions if partition.n_rows]
    if not partitions:
        return dask.array.from_array(np.empty([max(n, 0) for n in schema.shape], schema.dtype))
    grid: tuple[_Chunks, list[_Index]] | None
    if dataset.schema.n_rows == UNKNOWN:
        grid = ((math.nan,) * len(partitions),), list(np.ndindex(len(partitions)))
    else:
        grid = _infer_grid([partition.region or () for partition in partitions])
    if grid is None:
        raise ValueError("The inputs are chunked on different grids. Write the result with `out`.")
    row_chunks, row_indices = grid
    chunks = schema.order_axes(row_chunks, [(size,) for size in schema.columns.shape])
    indices = [schema.order_axes(index, [0] * len(schema.columns.shape)) for index in row_indices]
    tasks = dict(zip(indices, partitions, strict=True))
    create_chunk = partial(_create_output_chunk, schema)
    return _create_array(dataset, create_chunk, tasks, schema.name, chunks, schema.dtype)


def map_to_delayed(dataset: Dataset, function: TaskFunction[object], name: str) -> list[Delayed]:
    """Return one `Delayed` per partition, which calls `function` on its blocks."""
    graph = TaskGraph(dataset, create_unique_name(name), function, strict=False)
    indexed = enumerate(dataset.partitions)
    return graph.to_delayed([graph.add_task((index,), [partition]) for index, partition in indexed])


def rechunk_on_cluster(
    source: Dataset, column_ranges: Sequence[slice], targets: Sequence[Partition]
) -> Dataset | None:
    """Rechunk `source` to the partitions `targets` with dask's peer-to-peer shuffle.

    The partitions of `source` cycle through `column_ranges`. Return None if the data is not one
    dense array on a grid, or if the workers have too little memory.
    """
    schema, all_columns = source.schema, slice(0, source.schema.n_features)
    has_row_columns = schema.covariate_names or schema.passthrough or schema.weight_column
    if schema.density is not None or has_row_columns:
        return None
    if not can_shuffle(schema.n_rows * schema.row_bytes):
        return None
    partitions = [partition for partition in source.partitions if partition.n_rows]
    pairs = zip(partitions, cycle(column_ranges))
    source_grid = _infer_grid([(*(partition.region or ()), span) for partition, span in pairs])
    target_grid = _infer_grid(
        [(*(target.region or ()), target.columns or all_columns) for target in targets]
    )
    if source_grid is None or target_grid is None:
        return None
    (source_chunks, source_indices), (target_chunks, target_indices) = source_grid, target_grid
    dtype = np.result_type(schema.dtype, np.float32)  # Any block may contain NaN.
    tasks = dict(zip(source_indices, partitions, strict=True))
    create_chunk = partial(_create_dense_chunk, dtype)
    array = _create_array(source, create_chunk, tasks, "values", source_chunks, dtype)
    array = array.rechunk(target_chunks)
    partitions = [
        replace(target, keys=(array.name, *index))
        for target, index in zip(targets, target_indices, strict=True)
    ]
    return create_graph_dataset(source, _read_chunk, partitions, array.__dask_graph__())


def can_shuffle(data_bytes: float) -> bool:
    """Return whether the buffers of dask's shuffle fit in the half of a worker beside `memory`."""
    sizes = (dask.config.get(f"distributed.p2p.{name}.buffer") for name in ("comm", "storage"))
    worker_memory, _ = get_worker_limits()
    return min(data_bytes, sum(map(parse_bytes, sizes))) <= worker_memory / 2


def _infer_grid(regions: Sequence[Region]) -> tuple[_Chunks, list[_Index]] | None:
    """Return the chunk sizes and the index of each region, or None if `regions` form no grid."""
    chunks, indices_by_axis = [], []
    for spans in zip(*regions, strict=True):
        bounds = sorted({(span.start, span.stop) for span in spans})
        index_by_start = {start: index for index, (start, _) in enumerate(bounds)}
        chunks.append(tuple(stop - start for start, stop in bounds))
        indices_by_axis.append([index_by_start[span.start] for span in spans])
    if math.prod(map(len, chunks)) != len(regions):
        return None
    return tuple(chunks), list(zip(*indices_by_axis, strict=True))


def _create_array(
    dataset: Dataset,
    create_chunk: TaskFunction[Array],
    partitions: dict[_Index, Partition],
    label: str,
    chunks: _Chunks,
    dtype: DType,
) -> dask.array.Array:
    """Return the array whose chunk at each index is created from the blocks of that partition."""
    # Only `__dask_postpersist__` builds an array from a graph with and without query planning.
    name, meta = create_unique_name(label), np.empty((0,) * len(chunks), dtype)
    template = dask.array.map_blocks(np.empty, name=name, chunks=chunks, dtype=dtype, meta=meta)
    graph = TaskGraph(dataset, template.name, create_chunk, strict=False)
    for index, partition in partitions.items():
        graph.add_task(index, [partition])
    rebuild, arguments = template.__dask_postpersist__()
    array: dask.array.Array = rebuild(graph.to_high_level_graph(), *arguments)
    return array


def _create_output_chunk(schema: OutputSchema, blocks: Iterator[Block]) -> Array:
    empty = Block(np.empty((0, schema.columns.size), schema.dtype))
    return schema.reshape_block(_concatenate_partition(list(blocks) or [empty]))


def _create_dense_chunk(dtype: DType, blocks: Iterator[Block]) -> Array:
    block = _concatenate_partition(list(blocks))
    values = np.asarray(to_dense(block.values), dtype)
    return values.reshape(*get_region_shape(block.region or ()), -1)


def _concatenate_partition(blocks: Sequence[Block]) -> Block:
    """Concatenate the blocks of one partition, and set the region that they cover."""
    first, last = blocks[0].region, blocks[-1].region
    if first is None or last is None:
        return concatenate_blocks(blocks)
    region = tuple(slice(low.start, high.stop) for low, high in zip(first, last, strict=True))
    return replace(concatenate_blocks(blocks), region=region)


def _read_chunk(partition: Partition) -> Iterator[Block]:
    yield Block(partition.inputs.reshape(-1, partition.inputs.shape[-1]))
