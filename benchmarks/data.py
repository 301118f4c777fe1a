"""Generated inputs, and the oracle's answers for them."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import zarr
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, svds

CHUNK_BYTES = 2**25


@cache
def get_directory():
    if persistent_path := os.environ.get("CHUNKPCA_BENCH_DIR"):
        Path(persistent_path).mkdir(parents=True, exist_ok=True)
        return Path(persistent_path)
    path = tempfile.mkdtemp(prefix="chunkpca-bench-")
    atexit.register(shutil.rmtree, path)
    return Path(path)


def create_scratch_path(name):
    """Return a path in the scratch directory, after deleting whatever is there."""
    path = get_directory() / "scratch" / name
    path.parent.mkdir(exist_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return path


def make_power_law_spectrum(d):
    return 1 / np.arange(1, d + 1)


def make_spiked_spectrum(d):
    """Ten variances over flat noise."""
    return 0.01 + np.pad(make_power_law_spectrum(min(10, d)), (0, max(d - 10, 0)))


def generate_matrix(n, d, dtype, seed=0, spectrum=make_power_law_spectrum):
    """Generate rows with the variances of `spectrum`, on random axes up to 1,024 features."""
    random = np.random.default_rng(seed)
    scales = np.sqrt(spectrum(d)).astype("f4")
    mixing = np.linalg.qr(random.standard_normal((d, d))).Q if d <= 1024 else None
    means = random.standard_normal(d)
    X = np.empty((n, d), dtype)
    for rows in np.array_split(X, max(1, X.size // 2**23)):
        draws = random.standard_normal(rows.shape, "f4") * scales
        draws = (draws if mixing is None else draws @ mixing) + means
        if X.dtype.kind == "u":
            top = np.iinfo(dtype).max
            draws = np.clip((draws / 16 + 0.5) * top, 0, top)
        rows[:] = draws
    return X


def generate_sparse_matrix(n, d, density, seed=0, spectrum=make_power_law_spectrum):
    """Positive float32 entries. `density` may differ by column."""
    random = np.random.default_rng(seed)
    scales = random.permutation(np.sqrt(spectrum(d))).astype("f4")
    blocks = []
    for rows in np.array_split(np.arange(n), max(1, n * d // 2**24)):
        block = sparse.csr_matrix(random.random((rows.size, d), "f4") < density, dtype="f4")
        block.data = random.standard_exponential(block.nnz, "f4") * scales[block.indices]
        blocks.append(block)
    return sparse.vstack(blocks, format="csr")


def compute_row_chunks(X, size=CHUNK_BYTES):
    return (min(len(X), max(1, size // X[0].nbytes)), X.shape[1])


def write_store(name, X, **options):
    """A zarr store of X, in 32 MB zstd chunks of whole rows unless told otherwise."""
    path = get_directory() / f"{name}-{'x'.join(map(str, X.shape))}-{X.dtype}.zarr"
    if not path.exists():
        options.setdefault("chunks", compute_row_chunks(X))
        staging_path = create_scratch_path("store.zarr")
        zarr.create_array(staging_path, shape=X.shape, dtype=X.dtype, **options)[...] = X
        staging_path.rename(path)
    return path


def compute_reference(name, X, k):
    """The leading variances, by a float64 SVD of the centred data."""
    path = get_directory() / f"{name}-{'x'.join(map(str, X.shape))}-{X.dtype}-{k}.npy"
    if not path.exists():
        singular = (
            _solve_by_qr(X)
            if X.shape[1] <= 1024 and not sparse.issparse(X)
            else _solve_by_arpack(X, k)
        )
        np.save(path, np.sort(singular)[::-1][:k] ** 2 / (X.shape[0] - 1))
    return np.load(path)


def _solve_by_qr(X):
    """The R factor has the matrix's singular values, and can be built a block at a time."""
    mean, R = X.mean(0, dtype="f8"), np.empty((0, X.shape[1]))
    for rows in np.array_split(X, max(1, len(X) // 8192)):
        R = np.linalg.qr(np.r_[R, rows - mean], mode="r")
    return np.linalg.svd(R, compute_uv=False)


def _solve_by_arpack(X, k):
    """A full SVD of these shapes would take hours, so take the leading values to convergence."""
    X = X.astype("f8")
    mean = np.asarray(X.mean(0)).ravel()
    operator = LinearOperator(
        X.shape,
        matvec=lambda v: X @ v.ravel() - mean @ v.ravel(),
        rmatvec=lambda u: X.T @ u.ravel() - mean * u.sum(),
        dtype="f8",
    )
    return svds(operator, k, tol=1e-7, return_singular_vectors=False, random_state=0)
