"""Other libraries, each set up to do its best. Each fit returns the variances."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import anndata
import dask_ml.decomposition
import numcodecs
import numpy as np
import scanpy
import zarr
from harness import CORES
from sklearn import decomposition
from threadpoolctl import ThreadpoolController

_POOLS = ThreadpoolController()  # Finding the libraries takes milliseconds.


def limit_blas_threads(call):
    """Wrap `call` to use one BLAS thread, since dask's threads already occupy the cores."""

    def run():
        with _POOLS.limit(limits=1):
            return call()

    return run


def as_float(x):
    """Integers become float64, as in scikit-learn. In float32, scanpy is off by 2e-3."""
    return x if x.dtype in ("f4", "f8") else x.astype("f4" if x.dtype == "f2" else "f8")


def prepare_scanpy_fit(x, k):
    """Returns the fit as a call. Labelling the rows would take longer than it, so is not timed."""
    adata = anndata.AnnData(as_float(x if x.numblocks[1] == 1 else x.rechunk({1: -1})))

    def fit():
        scanpy.pp.pca(adata, k, svd_solver="covariance_eigh")
        return adata.uns["pca"]["variance"]

    return fit


def fit_dask_ml(x, k, solver="auto"):
    pca = dask_ml.decomposition.PCA(k, svd_solver=solver, random_state=0)
    return pca.fit(as_float(x)).explained_variance_


def fit_scikit_learn(X, k, solver="auto"):
    return decomposition.PCA(k, svd_solver=solver, random_state=0).fit(X).explained_variance_


def fit_incremental(blocks, k):
    pca = decomposition.IncrementalPCA(k)
    for block in blocks:
        pca.partial_fit(block)
    return pca.explained_variance_


def iter_chunks(path):
    array = zarr.open_array(path, mode="r")
    return (
        array[index : index + array.chunks[0]]
        for index in range(0, array.shape[0], array.chunks[0])
    )


def decode_chunks(path, codec="zstd"):
    """Half of the bound: decode every chunk file into a reused buffer, on all cores."""
    array = zarr.open_array(path, mode="r")
    files = [file for file in (path / "c").rglob("*") if file.is_file()]

    def decode(fraction):
        buffer = np.empty(array.chunks, array.dtype)
        for file in fraction:
            with file.open("rb", buffering=0) as stream:
                is_small = buffer.nbytes < 2**18
                data = (
                    stream.read()
                    if is_small
                    else mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ)
                )
            if codec is None:
                np.frombuffer(data, "u1").max()
            else:
                numcodecs.get_codec({"id": codec}).decode(data, out=buffer)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(decode, [files[core::CORES] for core in range(CORES)]))


def prepare_blas_products(shape, dtype, width=None):
    """The other half: a call that runs as many rows through BLAS, from one tile, on all cores.

    Without `width` the product is the cross-product. With it, it is a projection to that width.
    """
    n, d = shape
    tile = np.random.default_rng(0).standard_normal((min(n, 4096), d)).astype(dtype)
    right = np.ones((d, width or 1), dtype)

    def multiply(count):
        out = np.zeros((d, d), dtype)
        for _ in range(count):
            np.dot(tile, right) if width else np.matmul(tile.T, tile, out=out)

    def run():
        counts = [len(fraction) for fraction in np.array_split(range(round(n / len(tile))), CORES)]
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(multiply, counts))

    return limit_blas_threads(run)
