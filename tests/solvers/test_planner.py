"""The planner's choices, and that measured memory stays within its prediction."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import zarr
from oracle import generate_gaussian, write_zarr
from scipy import sparse
from zarr.storage import MemoryStore

from chunkpca import PCA


def create_empty_array(rows, features, chunk_rows, dtype="f4"):
    """Create an array of any size that stores only metadata."""
    shape, chunks = (rows, features), (chunk_rows, features)
    return zarr.create_array(MemoryStore(), shape=shape, chunks=chunks, dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "k", "solver"),
    [
        ((10**8, 256, 30_000), 50, "covariance"),
        ((10**6, 4096, 2000), 50, "covariance"),
        ((100, 1000, 10), 5, "covariance"),
        ((2000, 10**6, 1), 20, "gram"),
        ((1500, 150_000, 50), 20, "gram"),
        ((20_000, 16_000, 500), 20, "krylov"),
        ((10**6, 30_000, 250), 50, "krylov"),
    ],
)
def test_solver_is_independent_of_thread_count(shape, k, solver):
    for n_jobs in (1, 64):
        plan = PCA(k, memory="2GB", n_jobs=n_jobs).plan(create_empty_array(*shape))
        assert plan.solver == solver
        assert plan.peak_memory <= 2e9


def test_short_and_very_wide_sparse_matrix_selects_gram():
    matrix = sparse.random_array((330, 2_000_000), density=2e-4, format="csr", rng=0)
    assert PCA(5, center=False, memory="16GB").plan(matrix).solver == "gram"


def test_low_memory_reduces_workers_before_changing_solver():
    array = create_empty_array(10**6, 3000, 500)
    plans = [PCA(5, memory=size, n_jobs=8).plan(array) for size in ("20GB", "2GB", "300MB")]
    assert [plan.solver for plan in plans] == ["covariance", "covariance", "krylov"]
    assert plans[0].workers == 8 > plans[1].workers


def test_fit_raises_memory_error_before_reading():
    def fail_on_read(block):
        raise AssertionError

    x = da.zeros((10**5, 10**6), chunks=(100, -1)).map_blocks(fail_on_read, meta=np.empty((0, 0)))
    with pytest.raises(MemoryError, match=r"needs .* bytes.* raise `memory`.* small count"):
        PCA(memory="4GB").fit(x)
    with pytest.raises(MemoryError, match="read again"):
        PCA(2, memory="4GB").partial_fit(np.zeros((2, 10**5)))


def generate_decaying(n, d, dtype):
    return (generate_gaussian(n, d) / np.arange(1, d + 1)).astype(dtype)


def insert_missing(X):
    X[::50, 3] = np.nan
    return X


CASES = {
    "tall": (lambda: generate_decaying(150_000, 64, "f4"), {"n_components": 5}),
    "all components": (lambda: generate_decaying(3000, 500, "f8") @ np.tri(500) ** 4, {}),
    "mean-filled": (
        lambda: insert_missing(generate_decaying(20_000, 300, "f4")),
        {"missing": "mean"},
    ),
    "wide": (lambda: generate_decaying(200, 50_000, "f4"), {"n_components": 10, "memory": "100MB"}),
    "wide, all components": (lambda: generate_decaying(100, 30_000, "f8"), {}),
    "krylov": (
        lambda: generate_decaying(2000, 4000, "f4"),
        {"n_components": 5, "solver": "krylov"},
    ),
}


def measure_peak_bytes(pca, data):
    tracemalloc.start()
    try:
        pca.fit(data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", CASES)
def test_peak_memory_is_within_plan(tmp_path, case):
    generate, options = CASES[case]
    store = write_zarr(tmp_path / "x.zarr", generate())
    pca = PCA(n_jobs=2, **options)
    predicted = pca.plan(store).peak_memory
    assert predicted / 8 < measure_peak_bytes(pca, store) <= predicted


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_sparse_matrix_is_not_densified(solver):
    X = sparse.random_array((60_000, 600), density=0.01, format="csr", rng=0) / np.arange(1, 601)
    pca = PCA(3, solver=solver, n_jobs=2)
    pca.fit(X.tocsr()[:2000])  # Exclude the compilation of the kernel from the measurement.
    peak = measure_peak_bytes(pca, X.tocsr())
    assert peak <= pca.plan(X).peak_memory
    assert peak < 60_000 * 600 * 8 / 3
