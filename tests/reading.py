"""Reading an entire input, for comparison with the format's reference library."""

from dataclasses import replace

import dask
import numpy as np
from scipy import sparse

from chunkpca._io.opening import open_dataset


def read_values(data):
    """Return `data` as float64 rows by features, with NaN for missing values."""
    dataset = open_dataset(data)
    schema, graph = dataset.schema, dataset.provenance.graph
    values = np.full((*schema.samples.shape, schema.n_features), np.inf)
    for partition in dataset.partitions:
        inputs = partition.keys and _compute_keys(graph, partition.keys)
        for block in dataset.read_blocks([replace(partition, inputs=inputs)]):
            dense = block.values.toarray() if sparse.issparse(block.values) else block.values
            values[block.region] = dense.reshape(values[block.region].shape)
    return values.reshape(-1, schema.n_features)


def _compute_keys(graph, keys):
    if isinstance(keys, list):
        return [_compute_keys(graph, key) for key in keys]
    return dask.get(graph, keys)
