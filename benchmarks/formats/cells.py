"""AnnData, plain HDF5 and a directory of .npy shards."""

from functools import partial

import anndata
import h5py
import numpy as np
import zarr
from scipy import sparse

from formats.case import Case

SHARDS = 10
DENSITY = 0.1
CHUNKS = (8192, 32)  # Left to the libraries, chunks would grow with the file.


def sparsify(X):
    return sparse.csr_matrix(X * (np.random.default_rng(0).random(X.shape, "f4") < DENSITY))


def write_anndata(suffix, directory, X):
    adata, path = anndata.AnnData(X), directory / f"cells{suffix}"
    adata.write_h5ad(path) if suffix == ".h5ad" else adata.write_zarr(path, chunks=CHUNKS)
    return path


def read_h5ad(path):
    """X alone, since a fit does not read obs either."""
    with h5py.File(path) as file:
        return anndata.io.read_elem(file["X"])


def read_anndata_zarr(path):
    return anndata.io.read_elem(zarr.open_group(path, mode="r")["X"])


def write_hdf5(directory, X, **options):
    with h5py.File(path := directory / "data.h5", "w") as file:
        file.create_dataset("X", data=X, **options)
    return path


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["X"][...]


def write_shards(directory, X):
    (path := directory / "shards").mkdir()
    for number, shard in enumerate(np.array_split(X, SHARDS)):
        np.save(path / f"part-{number}.npy", shard)
    return path


def read_shards(path):
    return [np.load(file) for file in sorted(path.iterdir())]


CASES = {
    "h5ad, dense": Case(partial(write_anndata, ".h5ad"), read_h5ad, str),
    "h5ad, sparse": Case(partial(write_anndata, ".h5ad"), read_h5ad, str, sparsify),
    "AnnData zarr, dense": Case(partial(write_anndata, ".zarr"), read_anndata_zarr, str),
    "AnnData zarr, sparse": Case(partial(write_anndata, ".zarr"), read_anndata_zarr, str, sparsify),
    "HDF5": Case(write_hdf5, read_hdf5, str),
    "HDF5, gzip": Case(partial(write_hdf5, compression="gzip", chunks=CHUNKS), read_hdf5, str),
    "npy shards": Case(write_shards, read_shards, str),
}
