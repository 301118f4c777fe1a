"""AnnData in memory, in `.h5ad` or in zarr: cells by genes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import zarr

from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.covariates import attach_covariates
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import format_list, select_indices
from chunkpca._data.operators import SelectColumns
from chunkpca._data.options import ColumnSelector, ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import create_column_axes
from chunkpca._formats import dask_array, frames, hdf5, memory
from chunkpca._formats.sparse import StoredSparseMatrix, open_stored_matrix
from chunkpca._formats.table_output import attach_passthrough, widen_dictionaries
from chunkpca._formats.zarr.reader import open_zarr_array
from chunkpca._formats.zarr.store import get_local_path, get_zarr_provenance
from chunkpca._storage.listing import format_path
from chunkpca._storage.location import LocalPath

Element: TypeAlias = Any
"""An AnnData object or one of its attributes, or the HDF5 or zarr node that stores it."""

OPTIONS = ("variable", "columns", "exclude", "keep")

_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
_OBS_NAMES = "obs_names"


class _StoredFrame:
    """A stored `obs` or `var`, which reads each column on demand."""

    def __init__(self, group: Element) -> None:
        if _get_attribute(group, "encoding-type") != "dataframe":
            raise ValueError(
                f"{_get_name(group)} is not in AnnData's current format. Read the file with "
                "anndata and write it again."
            )
        self._group, self.index_name = group, _get_attribute(group, "_index")
        self._names = list(map(_decode, np.ravel(group.attrs["column-order"])))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Any:
        if _get_attribute(self._group, "encoding-version") != "0.1.0":
            return anndata.io.read_elem(self._group[name])
        # In version 0.1.0, a column cannot be decoded without its frame.
        frame = anndata.io.read_elem(self._group)
        return frame.index if name == self.index_name else frame[name]

    @property
    def index(self) -> Any:
        return self[self.index_name]


Frame: TypeAlias = pd.DataFrame | _StoredFrame


def open_dataset(options: ReadOptions) -> Dataset:
    """Open the matrix that `options.variable` names, with the annotations of its axes."""
    if options.samples is not None or options.features is not None:
        raise ValueError("The rows of AnnData are cells. Omit `samples` and `features`.")
    with hdf5.open_hdf5_node(options.data) as data:
        root = _unwrap_backed(data)
        if not isinstance(root, anndata.AnnData | h5py.Group | zarr.Group):
            raise TypeError(
                f"Cannot read {type(root).__name__}. Pass the AnnData, with `variable`."
            )
        if _get_attribute(root, "encoding-type") not in _SPARSE_ENCODINGS:
            return _open_annotated(root, options)
        if options.variable not in (None, "X") or options.passthrough_names:
            raise ValueError(
                "`variable` and `keep` require an AnnData, but the input is a single matrix."
            )
        return _select_genes(_open_matrix(root), None, options)


def _open_annotated(root: Element, options: ReadOptions) -> Dataset:
    if not isinstance(root, anndata.AnnData) and ("obs" not in root or "var" not in root):
        raise ValueError(f"{_get_name(root)} is not AnnData: it has no obs or no var.")
    obs = _get_frame(root, "obs")
    key, matrix = _find_matrix(root, options.variable or "X")
    dataset = _open_matrix(_unwrap_backed(matrix))
    if isinstance(root, zarr.Group) and (directory := get_local_path(root)):
        files = (LocalPath.from_path(directory),)
        dataset = replace(dataset, provenance=replace(dataset.provenance, files=files))
    var = None
    if not key.startswith("obsm/"):
        var = _get_frame(root, "raw/var" if key == "raw/X" else "var")
    return _attach_obs(_select_genes(dataset, var, options), obs, options)


def _decode(value: object) -> str:
    """Convert an attribute to `str`. Some writers, such as Julia's, store bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_attribute(element: Element, name: str) -> str:
    return _decode(getattr(element, "attrs", {}).get(name))


def _get_name(element: Element) -> str:
    if isinstance(element, anndata.AnnData):
        return "The AnnData"
    if isinstance(element, h5py.HLObject):
        return hdf5.get_hdf5_name(element)
    return format_path(str(element.store_path))


def _unwrap_backed(element: Element) -> Element:
    is_backed = isinstance(element, anndata.abc.CSRDataset | anndata.abc.CSCDataset)
    return element.group if is_backed else element


def _get_element(root: Element, key: str) -> Element:
    """Return the element at `key`, such as "layers/counts", or None if there is none."""
    if not isinstance(root, anndata.AnnData):
        return root.get(key)
    attribute, _, name = key.partition("/")
    element = getattr(root, attribute)
    if element is None or not name:
        return element
    return getattr(element, name) if attribute == "raw" else element.get(name)


def _get_frame(root: Element, key: str) -> Frame:
    element = _get_element(root, key)
    return element if isinstance(element, pd.DataFrame) else _StoredFrame(element)


def _find_matrix(root: Element, variable: str) -> tuple[str, Element]:
    """Return the key and the element of the matrix that `variable` names."""
    is_key = variable == "X" or variable.startswith(("layers/", "obsm/"))
    keys = [variable if is_key else f"layers/{variable}"]
    if variable == "raw":
        keys.append("raw/X")
    for key in keys:
        if (matrix := _get_element(root, key)) is not None:
            return key, matrix
    names = [] if _get_element(root, "X") is None else ["X"]
    names += [name for name in _get_element(root, "layers") or () if name is not None]
    names += [] if _get_element(root, "raw/X") is None else ["raw"]
    names += [f"obsm/{name}" for name in _get_element(root, "obsm") or ()]
    remedy = f"Choose one of {format_list(names)} with `variable`." if names else "It has none."
    raise ValueError(f"{_get_name(root)} has no matrix {variable!r}. {remedy}")


def _open_matrix(matrix: Element) -> Dataset:
    if isinstance(matrix, h5py.HLObject | zarr.Group | zarr.Array):
        return _open_stored_matrix(matrix)
    if isinstance(matrix, pd.DataFrame):
        return frames.open_dataset(ReadOptions(matrix))
    if hasattr(matrix, "__dask_graph__"):
        return dask_array.open_dataset(ReadOptions(matrix))
    return memory.open_dataset(ReadOptions(matrix))


def _open_stored_matrix(node: Element) -> Dataset:
    name, encoding = _get_name(node), _get_attribute(node, "encoding-type")
    if hasattr(node, "dtype") and node.ndim == 2:
        array, provenance = _open_array(node)
        return create_array_dataset(array, ReadOptions(node), provenance, name)
    if encoding == "dataframe":
        dataset = _open_matrix(anndata.io.read_elem(node))
        return replace(dataset, provenance=replace(dataset.provenance, kind=StorageKind.HANDLE))
    if encoding not in _SPARSE_ENCODINGS:
        raise ValueError(f"{name} is not a dense or sparse matrix. Choose another with `variable`.")
    keys = ("data", "indices", "indptr")
    if absent := [key for key in keys if key not in node]:
        raise ValueError(f"{name} is damaged: it has no {absent[0]}.")
    arrays, provenances = zip(*(_open_array(node[key]) for key in keys), strict=True)
    data, indices, indptr = arrays
    shape = tuple(np.asarray(node.attrs["shape"]).tolist())
    matrix = StoredSparseMatrix(data, indices, indptr, shape, encoding == "csr_matrix", name)
    return open_stored_matrix(matrix, Provenance.combine(provenances))


def _open_array(node: Element) -> tuple[ChunkedArray, Provenance]:
    if isinstance(node, h5py.Dataset):
        return hdf5.open_hdf5_array(node), hdf5.get_hdf5_provenance(node)
    return open_zarr_array(node, _get_name(node)), get_zarr_provenance(node)


def _select_genes(dataset: Dataset, var: Frame | None, options: ReadOptions) -> Dataset:
    """Name the features after the index of `var`, and apply `columns` and `exclude`."""
    n_features = dataset.schema.n_features
    if var is not None:
        genes = list(map(str, np.asarray(var.index).tolist()))
        if len(genes) != n_features:
            raise ValueError(f"var has {len(genes)} genes for {n_features} columns.")
        schema = replace(dataset.schema, features=create_column_axes(n_features, genes))
        dataset = replace(dataset, schema=schema)
    if options.columns is None and options.exclude is None:
        return dataset
    columns, exclude = _resolve_mask(options.columns, var), _resolve_mask(options.exclude, var)
    indices = select_indices(dataset.schema.features.names, n_features, columns, exclude)
    return dataset.apply(SelectColumns(indices))


def _resolve_mask(selector: ColumnSelector, var: Frame | None) -> ColumnSelector:
    """Return the boolean column of `var` that `selector` names, or else `selector`."""
    name = selector[0] if isinstance(selector, list | tuple) and len(selector) == 1 else selector
    if var is None or not isinstance(name, str) or name not in var:
        return selector
    mask = pd.array(np.asarray(var[name], object))
    if mask.dtype != "boolean" or mask.isna().any():
        raise ValueError(f"var[{name!r}] cannot select genes: each value must be True or False.")
    return np.asarray(mask.to_numpy(bool))


def _attach_obs(dataset: Dataset, obs: Frame, options: ReadOptions) -> Dataset:
    """Attach the row labels, the covariates and the passthrough columns from `obs`."""
    schema = replace(dataset.schema, available_covariates=tuple(map(str, obs)))
    if isinstance(obs, _StoredFrame):
        schema = replace(schema, load_index=partial(_read_obs_names, options.data))
        index_name = obs.index_name
    else:
        schema, index_name = replace(schema, index=obs.index), obs.index.name
    names, valid_names = options.passthrough_names, [_OBS_NAMES, *obs]
    if unknown := [name for name in names if name not in (*valid_names, index_name)]:
        raise ValueError(
            f"`keep` names {format_list(unknown)}, which is not in obs. "
            f"It has {format_list(valid_names)}."
        )
    present = [name for name in options.covariate_names if name in obs]
    covariates = {name: frames.convert_pandas_covariate(pd.Series(obs[name])) for name in present}
    dataset = attach_covariates(replace(dataset, schema=schema), covariates)
    if not (names and options.read_passthrough):
        return dataset
    columns = {name: pd.Series(obs[name] if name in obs else obs.index).array for name in names}
    table = pa.Table.from_pandas(pd.DataFrame(columns), preserve_index=False)
    return attach_passthrough(dataset, table.cast(widen_dictionaries(table.schema)))


def _read_obs_names(data: object) -> pd.Index:
    with hdf5.open_hdf5_node(data) as root:
        return pd.Index(_StoredFrame(root["obs"]).index)
