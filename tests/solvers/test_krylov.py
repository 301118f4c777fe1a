"""Krylov iteration misses no component, with narrow blocks in memory or wide ones on disk."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import generate_gaussian, generate_rotation, write_zarr
from scipy import sparse

from chunkpca import PCA
from chunkpca._math.krylov import Subspace


def generate_with_variances(values, n_rows=400):
    left = np.linalg.qr(np.c_[np.ones(n_rows), generate_gaussian(n_rows, len(values))]).Q[:, 1:]
    return (left * np.sqrt(values * (n_rows - 1))) @ generate_rotation(len(values))


@pytest.mark.parametrize("rtol", [1e-9, 1e-4])
@pytest.mark.parametrize("spread", [0, 1e-9, 1e-6, 1e-4])
@pytest.mark.parametrize("tie_count", [7, 9, 20])
def test_cluster_larger_than_narrow_block_is_complete(tie_count, spread, rtol):
    values = np.r_[9, 4 + spread * np.arange(tie_count, 0, -1), 0.7 ** np.arange(299 - tie_count)]
    pca = PCA(tie_count + 3, solver="krylov", rtol=rtol).fit(generate_with_variances(values))
    assert pca.solver_ == "krylov"
    assert_allclose(pca.explained_variance_, values[: tie_count + 3], rtol=rtol)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_value_just_above_large_cluster_is_resolved(dtype):
    squares = np.r_[1 + 3e-5, np.ones(10_000), np.linspace(0.9, 0.1, 500)]
    X = sparse.diags_array(np.sqrt(squares).astype(dtype))
    pca = PCA(1, solver="krylov", center=False, rtol=1e-5).fit(X)
    assert_allclose(pca.singular_values_**2, squares[0], rtol=1e-5)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("width", [24, 32])
def test_component_orthogonal_to_start_block_is_computed(tmp_path, solver, is_stored, width):
    start = np.random.default_rng(0).standard_normal((700, width))
    orthogonal = np.linalg.qr(np.c_[start, generate_gaussian(700, seed=1)]).Q[:, -1]
    axes = np.linalg.qr(np.c_[orthogonal, generate_gaussian(700, 19, seed=2)]).Q
    X = generate_with_variances(np.r_[2, 0.5 ** np.arange(19)]) @ generate_rotation(20).T
    np.save(path := tmp_path / "x.npy", X @ axes.T)
    pca = PCA(3, solver=solver).fit(path if is_stored else X @ axes.T)
    assert_allclose(pca.explained_variance_, [2, 1, 0.5])


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_first_pass_computes_means_and_product(tmp_path, monkeypatch, dtype, center):
    X = (generate_with_variances(0.6 ** np.arange(300), 1200) + 5).astype(dtype)
    X = X[np.argsort(X[:, 0])]  # Then the means of the chunks differ.
    weights, factors = 1 + np.arange(1200) % 3, np.linspace(0.5, 2, 300)
    rows = X.repeat(weights, axis=0).astype("f8")
    expected = np.linalg.svd((rows - center * rows.mean(0)) * factors, compute_uv=False)[:4]
    path = write_zarr(tmp_path / "x.zarr", X, chunks=(50, 300))
    pca = PCA(4, solver="krylov", center=center, feature_weight=factors, rtol=1e-9)
    products = []
    extend = Subspace.extend
    monkeypatch.setattr(Subspace, "extend", lambda *a: products.append(1) or extend(*a))
    pca.fit(path, sample_weight=weights)
    assert_allclose(pca.singular_values_, expected, rtol=1e-9)
    assert pca.n_passes_ == len(products)


def test_distant_low_weight_first_block_preserves_accuracy():
    X = generate_with_variances(0.6 ** np.arange(300), 3000)
    X[:1000] += 1e7
    weights = np.where(np.arange(3000) < 1000, 1e-16, 1)
    stream = PCA(4, solver="krylov").fit(lambda: iter(np.split(X, 3)), sample_weight=weights)
    rows = (X - np.average(X, 0, weights)) * np.sqrt(weights)[:, None]
    assert stream.solver_ == "krylov"
    assert_allclose(stream.singular_values_, np.linalg.svd(rows, compute_uv=False)[:4], rtol=1e-9)


def test_stored_rows_take_fewer_passes_than_rows_in_memory(tmp_path):
    values = 1 / np.arange(1, 301)
    X = generate_with_variances(values)
    np.save(tmp_path / "x.npy", X)
    stored, in_memory = (PCA(10, solver="krylov").fit(data) for data in (tmp_path / "x.npy", X))
    assert stored.n_passes_ < in_memory.n_passes_
    for pca in (stored, in_memory):
        assert_allclose(pca.explained_variance_, values[:10], rtol=1e-9)


def test_refinement_pass_is_logged(caplog):
    with caplog.at_level(logging.INFO, "chunkpca"):
        PCA().fit(generate_with_variances(np.array([1, 1e-4, 1e-14])))
    assert "Reading the data again to refine" in caplog.text
