"""Cell Ranger's `.h5` count matrices, as cells by genes."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import h5py
import numpy as np

from chunkpca._data.dataset import Dataset
from chunkpca._data.operators import SelectColumns
from chunkpca._data.options import ReadOptions
from chunkpca._data.schema import create_column_axes
from chunkpca._extras import import_optional
from chunkpca._formats import hdf5
from chunkpca._formats.base import select_variable
from chunkpca._formats.sparse import StoredSparseMatrix, open_stored_matrix
from chunkpca._math.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

OPTIONS = ("variable", "keep")

_DEFAULT_TYPE = "Gene Expression"
_BARCODE_NAMES = ("barcodes", "obs_names")  # The second is scanpy's name.


def open_dataset(options: ReadOptions) -> Dataset:
    """Open the feature type or, in files before version 3, the genome in `options.variable`."""
    if not set(options.passthrough_names) <= set(_BARCODE_NAMES):
        raise ValueError("Cell Ranger labels cells only by their barcodes. Use keep='barcodes'.")
    variable = None if options.variable == "X" else options.variable
    with hdf5.open_hdf5_node(options.data) as file:
        name, group_names = file.file.filename, hdf5.list_cellranger_groups(file)
        if not group_names:
            raise ValueError(f"{name} contains no Cell Ranger count matrix.")
        if "matrix/features" in file:
            group = file["matrix"]
            dataset = _open_counts(group, "features/name")
            types = _read_strings(group["features/feature_type"])
            type_names = np.unique(types).tolist()
            default = _DEFAULT_TYPE if _DEFAULT_TYPE in type_names else None
            selected = select_variable(name, "feature type", type_names, variable or default)
            if len(type_names) > 1:
                dataset = dataset.apply(SelectColumns(np.flatnonzero(types == selected)))
        else:
            group = file[select_variable(name, "genome", group_names, variable)]
            dataset = _open_counts(group, "gene_names")
        if options.passthrough_names and options.read_passthrough:
            table_output = import_optional("chunkpca._formats.table_output", "tables")
            columns = dict.fromkeys(options.passthrough_names, _read_strings(group["barcodes"]))
            dataset = table_output.attach_passthrough(dataset, columns)
        load_index = partial(_read_barcodes, options.data, group.name)
    schema = replace(dataset.schema, load_index=load_index)
    provenance = replace(dataset.provenance, token=variable or "")
    return replace(dataset, schema=schema, provenance=provenance)


def _open_counts(group: h5py.Group, names_key: str) -> Dataset:
    # The file stores genes by cells as CSC, which is cells by genes as CSR.
    n_genes, n_cells = group["shape"][:].tolist()
    keys = ("data", "indices", "indptr")
    data, indices, indptr = (hdf5.open_hdf5_array(group[key]) for key in keys)
    name = hdf5.get_hdf5_name(group)
    matrix = StoredSparseMatrix(data, indices, indptr, (n_cells, n_genes), True, name)
    dataset = open_stored_matrix(matrix, hdf5.get_hdf5_provenance(group["data"]))
    features = create_column_axes(n_genes, _read_strings(group[names_key]).tolist())
    return replace(dataset, schema=replace(dataset.schema, features=features))


def _read_barcodes(data: object, group_name: str) -> "pd.Index":
    with hdf5.open_hdf5_node(data) as file:
        barcodes = _read_strings(file[group_name]["barcodes"])
    return import_optional("pandas", "tables").Index(barcodes)


def _read_strings(dataset: h5py.Dataset) -> Array:
    return np.asarray(dataset.asstr("utf-8")[:], str)
