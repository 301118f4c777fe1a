"""dask DataFrames, which remain in their task graph and run on the user's scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import dask.dataframe as dd
import pandas as pd
from dask.dataframe.utils import meta_nonempty

from chunkpca._data.block import Block, Partition
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import UNKNOWN, PassthroughSchema
from chunkpca._formats import frames
from chunkpca._formats.introspection import find_provenance
from chunkpca._formats.table import TABLE_OPTIONS, Selection, is_transposed
from chunkpca._formats.table_output import to_pandas, widen_dictionaries

OPTIONS = TABLE_OPTIONS

_ASSUMED_PARTITION_BYTES = 2**26  # for planning only


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a dask DataFrame, with its partitions."""
    frame = options.data
    if frame.ndim != 2:
        raise ValueError("Expected a dask DataFrame, got a Series. Call to_frame() on it.")
    if is_transposed(options):
        raise ValueError(
            "The samples of a dask DataFrame are its rows. Call compute() on it first."
        )
    # The types of objects and categories, and the lengths of lists, are not in the metadata.
    needs_rows = any(dtype == "O" or "list<" in str(dtype) for dtype in frame.dtypes)
    needs_rows |= options.keep is not None and any(dtype == "category" for dtype in frame.dtypes)
    sample = _compute_first_rows(frame) if needs_rows else meta_nonempty(frame._meta)
    selection = frames.select_pandas_columns(sample, options)
    passthrough = None
    if options.read_passthrough:
        fields = widen_dictionaries(frames.convert_pandas_passthrough(sample, selection).schema)
        passthrough = PassthroughSchema(fields, to_pandas, bool(selection.passthrough_indices))

    frame = frame.optimize()
    keys, graph = frame.__dask_keys__(), dict(frame.__dask_graph__())
    read = partial(_read_partition, selection, list(sample.columns), options.read_passthrough)
    partitions = [Partition(None, f"partition {i}", keys=key) for i, key in enumerate(keys)]
    provenance = find_provenance(*graph.values())
    provenance = replace(provenance, kind=StorageKind.GRAPH, token=str(keys[0]), graph=graph)
    schema = selection.create_schema(UNKNOWN, passthrough)
    return Dataset(schema, read, partitions, provenance, 2 * _ASSUMED_PARTITION_BYTES)


def _compute_first_rows(frame: dd.DataFrame) -> pd.DataFrame:
    for partition in frame.partitions:
        if len(rows := partition.compute()):
            break
    return rows


def _read_partition(
    selection: Selection, labels: list[object], has_passthrough: bool, partition: Partition
) -> Iterator[Block]:
    frame, name = partition.inputs, f"The dask DataFrame's {partition.name}"
    if list(frame.columns) != labels:
        raise ValueError(f"{name} has other columns than its `meta` declares.")
    if len(frame):
        block = frames.convert_pandas_rows(frame, replace(selection, table_name=name))
        table = frames.convert_pandas_passthrough(frame, selection) if has_passthrough else None
        yield replace(block, passthrough=table)
