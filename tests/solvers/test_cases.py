"""Inputs that break other PCA libraries, and worked examples with published answers."""

import shutil
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_fits,
    compute_scores,
    compute_variances,
    generate_data,
    generate_gaussian,
    generate_rotation,
    write_zarr,
)
from scipy import sparse

from chunkpca import PCA, Moments, moments


def test_ten_point_tutorial_example():
    x = [2.5, 0.5, 2.2, 1.9, 3.1, 2.3, 2.0, 1.0, 1.5, 1.1]
    y = [2.4, 0.7, 2.9, 2.2, 3.0, 2.7, 1.6, 1.1, 1.6, 0.9]
    X = np.c_[x, y]
    pca = PCA(1).fit(X)
    assert_allclose(PCA().fit(X).explained_variance_, [1.28402771, 0.0490833989], rtol=1e-8)
    assert_allclose(pca.components_, [[0.677873399, 0.735178656]], rtol=1e-8)
    assert_allclose(pca.transform(X)[:3, 0], [0.827970186, -1.77758033, 0.992197494], rtol=1e-8)


def test_five_row_standardized_example():
    X = [(2.5, 2.4, 0.5), (0.5, 0.7, 0.1), (2.2, 2.9, 0.4), (1.9, 2.2, 0.3), (3.1, 3.0, 0.6)]
    pca = PCA(2, standardize=True).fit(X)
    assert_allclose(pca.explained_variance_, [3.59798515, 0.14300135], atol=5e-9)
    assert_allclose(pca.explained_variance_ratio_, [0.95946271, 0.03813369], atol=5e-9)


@pytest.mark.parametrize(("offset", "dtype", "atol"), [(1e4, "f4", 1e-5), (1.7e9, "f8", 3e-7)])
def test_large_offset(B, offset, dtype, atol):
    X = (B + offset).astype(dtype)
    pca = PCA().fit(X)
    assert_fits(pca, X)
    assert pca.explained_variance_[0] == pytest.approx(25.199, abs=1e-3)
    assert_allclose(pca.transform(X), compute_scores(X), atol=atol)


def test_long_float32_sums():
    X = (generate_data(2_000_000, 3) + 100).astype("f4")
    assert_allclose(PCA().fit(X).explained_variance_, [8.99718, 3.99887, 0.99956], atol=1e-5)


def test_integers_do_not_overflow():
    X = np.random.default_rng(0).integers(0, 256, (2000, 5), dtype="u1")
    pca = PCA().fit(X)
    assert_fits(pca, X)
    assert_allclose(pca.explained_variance_[:3], [6034.5, 5563.7, 5456.3], atol=0.05)


def generate_near_singular():
    return (generate_gaussian(2000, 5) * [1, 1e-2, 1e-4, 1e-9, 1e-10]) @ generate_rotation(5)


def test_near_singular_components_are_whitened():
    pca = PCA(whiten=True).fit(generate_near_singular())
    assert_allclose(pca.transform(generate_near_singular()).var(0, ddof=1), 1, rtol=1e-5)
    assert (pca.rank_, pca.n_passes_) == (5, 2)


def test_near_singular_components_of_iterator_are_zero():
    pca = PCA(whiten=True).fit(iter(np.split(generate_near_singular(), 4)))
    assert pca.rank_ == 3
    assert_array_equal(pca.explained_variance_[3:], 0)
    assert_allclose(
        pca.transform(generate_near_singular()).var(0, ddof=1), [1, 1, 1, 0, 0], atol=1e-6
    )


@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: iter([X])], ids=["array", "stream"])
def test_rank_of_collinear_features(wrap):
    A = generate_gaussian(2000, 4) * 100
    X = np.c_[A, A[:, :2] + A[:, 2:], A[:, :2] - A[:, 2:]]
    assert PCA().fit(wrap(X)).rank_ == 4
    assert PCA("mle").fit(wrap(X)).n_components_ == 4


@pytest.mark.parametrize(
    "X",
    [np.tile(np.r_[np.eye(4), -np.eye(4)], (10, 1)), np.tile(np.eye(30), (4, 1)), np.eye(700)],
    ids=["axes", "one-hot", "large one-hot"],
)
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_tied_variances(X, solver):
    pca = PCA(3, solver=solver).fit(X)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(3), atol=1e-12)
    assert_allclose(pca.explained_variance_, compute_variances(X)[:3], rtol=1e-9)
    assert_allclose(pca.transform(X).var(0, ddof=1), compute_variances(X)[:3], rtol=1e-9)


def test_mle_on_tied_variances():
    assert 1 <= PCA("mle").fit(np.tile(np.r_[np.eye(4), -np.eye(4)], (10, 1))).n_components_ <= 4


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize(("fraction", "count"), [(0.79, 1), (0.8, 2), (0.81, 2)])
def test_fraction_boundary(fraction, count, solver):
    X = [[2, 0], [-2, 0], [0, 1], [0, -1]]
    assert PCA(fraction, solver=solver).fit(X).n_components_ == count


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("options", [{}, {"standardize": True, "whiten": True}])
def test_constant_input(options, solver):
    pca = PCA(solver=solver, **options).fit(np.full((50, 3), 0.1))
    assert_array_equal(pca.explained_variance_, np.zeros(3))
    assert_array_equal(pca.explained_variance_ratio_, np.zeros(3))
    assert_array_equal(pca.transform(np.full((2, 3), 0.1)), np.zeros((2, 3)))


def test_sign_ties():
    x = generate_gaussian(200)
    for seed in range(20):
        X = np.random.default_rng(seed).permutation(np.c_[x, 1 - x])
        assert_allclose(PCA(1).fit(X).components_, [[0.5**0.5, -(0.5**0.5)]])


@pytest.mark.parametrize("step", [1, -1])
def test_flat_spectrum(step):
    X = (generate_gaussian(2000, 50) * np.linspace(1.5, 1, 50))[::step]
    pca = PCA(3).fit(da.from_array(X, (100, 50)))
    assert_allclose(pca.explained_variance_, [2.48122, 2.44188, 2.38959], atol=5e-6)


@pytest.mark.parametrize(("k", "count"), [(3, 3), (None, 5)])
def test_short_batches(B, k, count):
    pca = PCA(k)
    for batch in np.split(B, [2, 2, 3, 1999]):
        pca.partial_fit(batch)
    assert pca.n_components_ == count
    assert_fits(pca, B)


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
def test_fit_does_not_copy_input(tmp_path, kind):
    X = np.tile(generate_data(10_000, 50).astype("f2"), (150, 1))
    if kind == "zarr":
        data = write_zarr(tmp_path / "x.zarr", X, chunks=(50_000, 50))
    else:
        np.save(tmp_path / "x.npy", X)
        data = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    PCA(2, n_jobs=2).fit(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_unknown_length_takes_one_pass(B):
    reads = []
    x = da.from_array(B, (300, 5)).map_blocks(lambda b: reads.append(1) or b, meta=B[:0])
    pca = PCA().fit(x[x[:, 0] > 0])
    assert_allclose(pca.explained_variance_[:2], [16.56623, 9.02138], atol=5e-6)
    assert (len(reads), pca.n_passes_) == (7, 1)


def test_single_missing_value(B):
    B[7, 2] = np.nan
    with pytest.raises(ValueError, match="row 7, feature 2"):
        PCA().fit(B)
    assert_fits(PCA(missing="drop").fit(B), np.delete(B, 7, 0))


def test_feature_missing_in_all_rows(B):
    pca = PCA().fit(da.from_array(np.c_[B, np.full(2000, np.nan)], (300, 6)))
    assert_allclose(pca.explained_variance_, compute_variances(B), rtol=1e-9)
    assert np.isnan(pca.components_[:, 5]).all()
    assert np.isfinite(pca.components_[:, :5]).all()
    assert pca.n_passes_ == 1


def test_row_weights(B):
    weights = np.arange(2000) % 3
    assert_fits(PCA().fit(B, sample_weight=weights), np.repeat(B, weights, 0))


def test_merge_of_saved_moments(B, tmp_path):
    moments(B[:700]).save(tmp_path / "a.npz")
    moments(B[700:] + 50).save(tmp_path / "b.npz")
    total = Moments.load(tmp_path / "a.npz") + Moments.load(tmp_path / "b.npz")
    assert_fits(PCA().fit(total), np.r_[B[:700], B[700:] + 50])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("standardize", [False, True])
def test_sparse_blocks(B, kind, standardize):
    X = np.where(B > 1, B, 0)
    pca = PCA(standardize=standardize).fit(da.from_array(X, (300, 5)).map_blocks(kind))
    assert_allclose(
        pca.explained_variance_, compute_variances(X / X.std(0) if standardize else X), 1e-9
    )


def test_wide_input_uses_gram():
    X = generate_gaussian(20, 100_000)
    pca = PCA().fit(X)
    assert (pca.rank_, pca.solver_) == (19, "gram")
    assert_allclose(pca.explained_variance_[:19], compute_variances(X)[:19], rtol=1e-9)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(20), atol=1e-12)


def test_transform_after_training_data_is_deleted(B, tmp_path):
    store = write_zarr(tmp_path / "x.zarr", B)
    pca = PCA(2).fit(store)
    shutil.rmtree(store)
    assert_allclose(pca.transform(B[:5]), compute_scores(B, 2)[:5])


def test_complex_input_is_rejected(B):
    with pytest.raises(ValueError, match="Complex"):
        PCA().fit(B + 1j * B[::-1])
