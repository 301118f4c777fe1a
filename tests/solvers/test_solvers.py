"""Every solver matches the reference computation for every option."""

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_fits,
    compute_variances,
    generate_gaussian,
    generate_rotation,
    normalize_signs,
    write_zarr,
)
from scipy import sparse
from stores import CountingStore
from zarr.storage import LocalStore

from chunkpca import PCA
from chunkpca._math import sparse as sparse_math
from chunkpca._solvers import krylov

N, D = 150, 120
WEIGHTS = np.arange(N) % 4
FEATURE_WEIGHTS = np.linspace(0, 2, D)
OPTIONS = {
    "default": {},
    "all components": {"n_components": None},
    "fraction": {"n_components": 0.9},
    "uncentered": {"center": False},
    "standardized": {"standardize": True},
    "standardized by sample": {"standardize": "sample"},
    "whitened": {"whiten": True},
    "feature weights": {"feature_weight": FEATURE_WEIGHTS},
    "row weights": {"weights": WEIGHTS},
    "masks": {"missing_pattern": "masks"},
    "dropped rows": {"missing_pattern": "scattered", "missing": "drop"},
    "mean-filled": {"missing_pattern": "scattered", "missing": "mean"},
    "uncentered, filled": {"missing_pattern": "scattered", "missing": "mean", "center": False},
    "combined": {
        "standardize": "sample",
        "whiten": True,
        "feature_weight": FEATURE_WEIGHTS,
        "weights": WEIGHTS,
        "missing_pattern": "scattered",
        "missing": "mean",
    },
}


def generate_table(missing_pattern=None, is_sparse=False):
    X = (generate_gaussian(N, D) * 0.9 ** np.arange(D)) @ generate_rotation(D) * np.linspace(
        1, 3, D
    ) + 0.5
    if is_sparse:
        X[X < 1] = 0
        X[:, 3] = 50 + generate_gaussian(N)
        X[np.arange(D), np.arange(D)] += 1
    if missing_pattern:
        X[[0, 77]] = X[:, [1, 50]] = np.nan
    if missing_pattern == "scattered":
        X[[5, 5, 90, 149], [0, 119, 60, 7]] = X[100:140, 9] = X[33, :70] = np.nan
    return X


def compute_reference(X, n_components=6, weights=None, missing="raise", **options):
    """Compute variances, ratios, components and scores by an SVD of the repeated rows."""
    weights = np.ones(len(X), int) if weights is None else weights
    present = ~np.isnan(X).all(0)
    X = X[:, present]
    is_valid = ~(np.isnan(X).any(1) if missing == "drop" else np.isnan(X).all(1))
    X = np.where(np.isnan(X), np.nanmean(np.repeat(X, weights * is_valid, 0), 0), X)
    rows = np.repeat(X, weights * is_valid, 0)
    Z = X - rows.mean(0) * options.get("center", True)
    if standardize := options.get("standardize"):
        stds = rows.std(0, ddof=standardize == "sample")
        Z /= np.where(stds > 0, stds, 1)
    Z *= options.get("feature_weight", np.ones(D))[present]
    _, singular, axes = np.linalg.svd(np.repeat(Z, weights * is_valid, 0), full_matrices=False)
    values = singular**2 / (len(rows) - 1)
    ratios = values / values.sum()
    k = n_components or values.size
    if isinstance(k, float):
        k = np.searchsorted(ratios.cumsum(), k, side="right") + 1
    components = np.full((k, D), np.nan)
    components[:, present] = normalize_signs(axes[:k])
    scores = Z @ components[:, present].T / (np.sqrt(values[:k]) if options.get("whiten") else 1)
    return values[:k], ratios[:k], components, np.where(is_valid[:, None], scores, np.nan)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("form", ["array", "zarr grid", "sparse"])
@pytest.mark.parametrize("case", OPTIONS)
def test_solver_matches_reference(tmp_path, solver, form, case):
    options = {"n_components": 6} | OPTIONS[case]
    X = generate_table(options.pop("missing_pattern", None), form == "sparse")
    values, ratios, components, scores = compute_reference(X, **options)
    data = sparse.csr_array(X) if form == "sparse" else X
    if form == "zarr grid":
        data = write_zarr(tmp_path / "x.zarr", X, chunks=(20, 30))
    weights = options.pop("weights", None)
    pca = PCA(solver=solver, memory="6MB", **options).fit(data, sample_weight=weights)
    assert pca.solver_ == solver
    assert_allclose(pca.explained_variance_, values, rtol=1e-9)
    assert_allclose(pca.explained_variance_ratio_, ratios, rtol=1e-9)
    assert_allclose(pca.components_, components, atol=1e-5)
    assert_allclose(pca.transform(data), scores, atol=1e-4)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_non_finite_error_reports_row_and_feature(solver):
    X = generate_table()
    X[140, 111] = np.nan
    with pytest.raises(ValueError, match=r"missing value .* row 140, feature 111"):
        PCA(2, solver=solver, memory="4MB").fit(X)
    X[140, 111] = np.inf
    with pytest.raises(ValueError, match=r"infinite value .* row 140, feature 111"):
        PCA(2, solver=solver, memory="4MB", missing="drop").fit(X)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_solver_resolves_large_dynamic_range(solver):
    X = (
        generate_gaussian(200, 150) * np.r_[np.logspace(0, -4, 6), np.full(144, 1e-6)]
    ) @ generate_rotation(150)
    pca = PCA(6, solver=solver).fit(X)
    assert_allclose(pca.explained_variance_, compute_variances(X)[:6], rtol=1e-9)
    assert pca.solver_ == solver


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_solver_uses_float32_products(solver):
    X = (
        (generate_gaussian(900, 700) / np.arange(1, 701) ** 0.5) @ generate_rotation(700) + 3
    ).astype("f4")
    pca = PCA(5, solver=solver).fit(X)
    assert_fits(pca, X, rtol=1e-5)
    assert 1e-7 < pca.error_.max() <= 1e-5


def test_krylov_falls_back_to_direct_solver(monkeypatch):
    monkeypatch.setattr(krylov, "_MAX_ITERATIONS", 2)
    X = generate_gaussian(500, 400)
    pca = PCA(3, solver="krylov").fit(X)
    assert pca.solver_ != "krylov"
    assert_fits(pca, X)


def test_krylov_raises_if_no_direct_solver_fits(monkeypatch):
    monkeypatch.setattr(krylov, "_MAX_ITERATIONS", 2)
    X = sparse.random_array((4000, 4000), density=0.002, rng=0)
    with pytest.raises(RuntimeError, match="could not reach"):
        PCA(3, memory="150MB").fit(X)


def test_krylov_variances_beyond_rank_are_zero():
    X = generate_gaussian(300, 4) @ generate_gaussian(4, 200)
    pca = PCA(8, solver="krylov").fit(X)
    assert_allclose(pca.explained_variance_[:4], compute_variances(X)[:4], rtol=1e-9)
    assert_array_equal(pca.explained_variance_[4:], 0)


def test_krylov_is_deterministic():
    X = da.from_array(generate_table(), (20, -1))
    one, other = (PCA(4, solver="krylov", n_jobs=n).fit(X) for n in (1, 2))
    assert_array_equal(one.components_, other.components_)


def test_gram_decodes_row_chunks_once(tmp_path):
    X = generate_gaussian(40, 30_000)
    store = CountingStore(LocalStore(write_zarr(tmp_path / "x.zarr", X, chunks=(1, 30_000))))
    array = zarr.open_array(store)
    store.reads.clear()
    pca = PCA(3, memory="30MB")
    assert pca.plan(array).block_shape[1] < 30_000 / 4
    assert_fits(pca.fit(array), X)
    assert list((+store.reads).values()) == [1] * 40


@pytest.mark.parametrize("ties", [False, True])
def test_partial_eigensolver_matches_reference(ties, monkeypatch):
    spread = np.r_[np.full(12, 5.0), np.ones(788)] if ties else 1 / np.arange(1, 801)
    left = np.linalg.qr(np.c_[np.ones(900), generate_gaussian(900, 800)]).Q[:, 1:]
    X = (left * spread) @ generate_rotation(800)
    monkeypatch.setattr("chunkpca._math.eigen.decompose", None)
    pca = PCA(10).fit(X)
    assert_allclose(pca.explained_variance_, spread[:10] ** 2 / 899, rtol=1e-9)
    assert_allclose(np.cov(pca.transform(X).T), np.diag(pca.explained_variance_), atol=1e-12)


@pytest.mark.parametrize("use_numba", [True, False])
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
def test_dense_column_with_large_mean_in_sparse_matrix(monkeypatch, use_numba, solver, dtype):
    if use_numba:
        pytest.importorskip("numba")
    monkeypatch.setattr(sparse_math, "is_numba_available", lambda: use_numba)
    X = (
        sparse.random_array((3000, 300), density=0.03, rng=0).toarray()
        * 20
        / np.arange(1, 301) ** 0.3
    )
    X[:, 7] = 1e6 + 5 * generate_gaussian(3000)
    X = X.astype(dtype)
    pca = PCA(4, solver=solver).fit(sparse.csc_array(X))
    assert_fits(pca, X, rtol=1e-5 if dtype == "f4" else 1e-9)
    assert_allclose(pca.transform(sparse.csr_array(X)), pca.transform(X), atol=1e-4)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_operations_requiring_covariance_raise(solver):
    X = generate_table()
    with pytest.raises(ValueError, match="solver='covariance'"):
        PCA(2, solver=solver).fit(X).partial_fit(X)
    with pytest.raises(ValueError, match="full covariance"):
        PCA("mle", solver=solver).fit(X)
    with pytest.raises(ValueError, match="full covariance"):
        PCA(2, solver=solver).fit(iter([X]))
    assert not hasattr(PCA(2, solver=solver).fit(X), "moments_")
