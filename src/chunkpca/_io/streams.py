"""Streams: iterators of inputs, and callables that return such an iterator."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    concatenate_blocks,
    create_full_region,
)
from chunkpca._data.covariates import check_covariates
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import Source
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import UNKNOWN, Axes, Schema, create_row_axes
from chunkpca._io.concatenation import (
    JOIN_HINTS,
    JOIN_ROWS_HINT,
    can_concatenate,
    check_disjoint_times,
    check_same_features,
    check_same_quantity,
    find_scalar_time,
)
from chunkpca._io.detection import is_input_list, is_iterator
from chunkpca._io.joining import assemble_block, load_row_labels
from chunkpca._io.requests import Request, prefix_errors
from chunkpca._math.arrays import Array


def open_stream(request: Request, open_item: Callable[[Request], Dataset]) -> Dataset:
    """Open a stream with the schema of its first item. An item may be any input."""
    data = request.options.data
    restart = data if callable(data) and not is_iterator(data) else data.__iter__
    items = restart()
    if not isinstance(items, Iterable) or hasattr(items, "shape"):
        raise TypeError(
            f"The callable returned {type(items).__name__}, but must return an iterator of blocks. "
            "To use its result as the data, call it first."
        )
    items = iter(items)
    if (head := next(items, None)) is None:
        raise ValueError("The iterator yields no block. If it is exhausted, create a new one.")
    _check_single_input(head, request)
    first = open_item(request.update_options(data=head))
    stream = _Stream(request, first.schema, open_item, restart, chain([head], items))
    provenance = Provenance(StorageKind.ITERATOR if is_iterator(data) else StorageKind.STREAM)
    schema = replace(first.schema, samples=create_row_axes(UNKNOWN), index=None, load_index=None)
    block_bytes = 3 * max(first.block_bytes, BLOCK_BYTES)
    return Dataset(schema, stream.read, [Partition(None)], provenance, block_bytes)


@dataclass(eq=False)
class _Stream:
    request: Request
    first: Schema
    open_item: Callable[[Request], Dataset]
    restart: Callable[[], Iterable[object]]
    started: Iterator[object] | None  # the items of the first pass
    row_count: int | None = None  # of the previous pass

    def read(self, partition: Partition) -> Iterator[Block]:
        items, self.started = self.started or self.restart(), None
        later = self.request.create_continuation(self.first)
        check_times = self.request.options.join is None and self.request.expected is None
        empty_covariates = dict.fromkeys(self.first.covariate_names, np.empty(0))
        row_count, previous = 0, replace(self.first, samples=create_row_axes(0))
        for index, item in enumerate(items):
            name = f"Block {index}"
            with prefix_errors(name):
                _check_single_input(item, later)
                dataset = self.open_item(later.replace_input(_compute_lazy(item), name))
                check_covariates(dataset.schema, self.first.covariate_names)
            self._check_schema(dataset.schema, name)
            if check_times:
                # Only neighbours are compared, so that memory does not grow with the stream.
                names = [f"Block {index - 1}", name]
                check_same_quantity(previous, dataset.schema, *names)
                check_disjoint_times([previous.samples, dataset.schema.samples], names)
                previous = dataset.schema
            block = _read_item(dataset, empty_covariates)
            if self.request.options.is_joined:
                block = replace(block, index=load_row_labels(dataset.schema))
            empty_covariates = {key: values[:0] for key, values in block.covariates.items()}
            row_count += block.n_rows
            yield block
        if self.row_count not in (None, row_count):
            raise ValueError(
                f"The stream had {self.row_count} rows in one pass and {row_count} in the next. "
                "The callable must return a fresh iterator over the same rows each time."
            )
        self.row_count = row_count

    def _check_schema(self, schema: Schema, name: str) -> None:
        first = self.first
        check_same_features(first, schema, "the first block", name)
        if schema.alignment and schema.alignment.absent_count:
            was_absent = first.alignment.is_absent if first.alignment else np.False_
            if (is_new := schema.alignment.is_absent & ~was_absent).any():
                label = (self.request.expected or first.features).get_label(int(is_new.argmax()))
                raise ValueError(
                    f"{name} lacks the feature {label!r}, unlike the first block. "
                    "Apply the model to it separately."
                )
        if self.request.options.join is None:
            check_same_quantity(first, schema, "the first block", name)
        time = find_scalar_time(first.samples, schema.samples)
        if time and self.request.can_infer_samples:
            raise ValueError(
                f"Each block has a single {time!r}. To make each block one row, use "
                f"samples={time!r}. {JOIN_ROWS_HINT}"
            )


def _check_single_input(item: object, request: Request) -> None:
    """Reject the (x, y) or (x, mask) of a data loader, which would be read as two inputs."""
    if not isinstance(item, list | tuple) or len(item) < 2 or request.options.join is not None:
        return
    # 1-D arrays may be rows, unless some are floats and others a mask or labels.
    arrays = [array for array in item if getattr(array, "shape", ())]
    is_float = {"float" in str(array.dtype) for array in arrays if hasattr(array, "dtype")}
    if len(is_float) > 1 or any(len(array.shape) > 1 for array in arrays):
        raise ValueError(
            f"The iterator yielded a {type(item).__name__} of length {len(item)}; expected one "
            f"array or table. Yield only the values, as in (x for x, *rest in loader). {JOIN_HINTS}"
        )


def _compute_lazy(item: object) -> object:
    if isinstance(item, Source):
        return replace(item, data=_compute_lazy(item.data))
    if is_input_list(item):
        return [_compute_lazy(member) for member in item]
    return item.compute() if hasattr(item, "__dask_graph__") and hasattr(item, "compute") else item


def _read_item(dataset: Dataset, empty_covariates: Mapping[str, Array]) -> Block:
    """Read `dataset` as one block. If it has no rows, `empty_covariates` gives their dtypes."""
    schema, samples = dataset.schema, dataset.schema.samples
    blocks = list(dataset.read_blocks())
    if not blocks:
        passthrough = schema.passthrough and schema.passthrough.schema.empty_table()
        block = Block(np.empty((0, schema.n_features), schema.dtype), passthrough, empty_covariates)
    elif len(blocks) == 1:
        # The producer may overwrite its buffer while a worker still reads it.
        covariates = {name: values.copy() for name, values in blocks[0].covariates.items()}
        block = replace(blocks[0], values=blocks[0].values.copy(), covariates=covariates)
    elif len(samples.shape) == 1:
        block = concatenate_blocks(blocks)
    else:
        block = assemble_block(blocks, create_full_region(samples.shape))
    samples = create_row_axes(block.n_rows) if samples.size == UNKNOWN else samples
    return replace(block, samples=samples)


def attach_stream_labels(stream: Dataset) -> Dataset:
    """Return `stream` for one more pass, with the dimension and coordinates of its first item.

    Items with several sample axes may differ in shape, so their rows stay unlabelled.
    """
    partition, *others = stream.partitions
    if others or partition.keys is not None:
        return stream
    blocks = iter(stream.read(partition))
    head = list(islice(blocks, 1))
    blocks, schema = chain(head, blocks), stream.schema
    if head and (rows := head[0].samples) and rows.dims and len(rows.dims) == 1:
        coords = {name: coord for name, coord in rows.coords.items() if coord.dims}
        schema = replace(schema, samples=replace(rows, shape=(UNKNOWN,), coords=coords))
        blocks = _check_row_coordinates(blocks, schema.samples)
    return replace(stream, schema=schema, read=lambda _: blocks)


def _check_row_coordinates(blocks: Iterator[Block], first: Axes) -> Iterator[Block]:
    for index, block in enumerate(blocks):
        coords = block.samples.coords if block.samples and len(block.samples.shape) == 1 else {}
        for name, expected in first.coords.items():
            actual = coords.get(name)
            if not (actual and actual.dims and can_concatenate(expected, actual)):
                raise ValueError(
                    f"Block {index} lacks the first block's coordinate {name!r}, or has it in "
                    "another type or units. Make it the same in all blocks, or drop it."
                )
        yield block
