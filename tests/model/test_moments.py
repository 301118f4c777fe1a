"""`moments` and `partial_fit`: the result does not depend on how rows are split and merged."""

import re

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import SHARED, assert_fits, center_columns, generate_data, needs_shared, write_zarr

from chunkpca import PCA, moments


def compute_expected_rows(X, weights, missing):
    X = np.repeat(X, weights, 0)
    X = X[~np.isnan(X).all(1)]
    if missing == "drop":
        return X[~np.isnan(X).any(1)]
    return np.where(np.isnan(X), np.nanmean(X, 0), X)


@pytest.mark.parametrize("seed", range(40))
def test_moments_are_independent_of_split_and_merge_order(seed):
    random = np.random.default_rng(seed)
    missing = ["raise", "drop", "mean"][seed % 3]
    X = generate_data(200, 4) + random.choice([0, 1e4 if missing == "mean" else 1e9])
    X[random.integers(0, 200, 5)] = np.nan
    if missing != "raise":
        X[random.random(X.shape) < 0.1] = X[:30, 1] = np.nan
    weights = random.integers(0, 4, 200) if seed % 2 else np.ones(200, int)
    rows = compute_expected_rows(X, weights, missing)
    batches = np.split(np.arange(200), np.sort(random.integers(0, 200, 25)))
    random.shuffle(batches)

    summands = [moments(X[batch], weights[batch], missing=missing) for batch in batches]
    while len(summands) > 1:
        summands.append(summands.pop(random.integers(len(summands))) + summands.pop(0))
    [total] = summands
    assert total.count == len(rows)
    assert_allclose(total.mean, rows.mean(0), rtol=1e-14, atol=1e-13)
    assert_allclose(total.covariance(), np.cov(center_columns(rows).T), atol=1e-11)
    assert_allclose(total.covariance(ddof=0), np.cov(center_columns(rows).T, ddof=0), atol=1e-11)
    assert_allclose(total.correlation(), np.corrcoef(center_columns(rows).T), atol=1e-12)

    pca = PCA(missing=missing)
    for batch in batches:
        pca.partial_fit(X[batch], sample_weight=weights[batch])
    assert_allclose(pca.moments_.covariance(), total.covariance(), atol=1e-11)


def test_addition_does_not_modify_its_operands(B):
    a, b = moments(B[:5]), moments(B[5:])
    before = a.covariance(), b.covariance()
    assert sum([a, b]).count == 2000
    assert_array_equal((a.covariance(), b.covariance()), before)
    with pytest.raises(AttributeError):
        a.count = 3


def test_feature_that_is_empty_in_one_operand_counts_as_missing(B):
    X = B.copy()
    X[:100, 3] = np.nan
    with pytest.raises(ValueError, match="row 0, feature 3"):
        moments(X[:100]) + moments(X[100:])
    with pytest.raises(ValueError, match="row 0, feature 3"):
        moments(da.from_array(X, (100, 5)))


def test_adding_incompatible_moments_raises(B):
    with pytest.raises(ValueError, match="4 features instead of 5"):
        moments(B) + moments(B[:, :4])
    with pytest.raises(ValueError, match="missing='drop'"):
        moments(B) + moments(B, missing="drop")


def test_correlation_with_a_constant_is_nan(B):
    correlation = moments(np.c_[B[:, :2], np.ones(2000)]).correlation()
    assert_array_equal(np.isnan(correlation), [[0, 0, 1], [0, 0, 1], [1, 1, 1]])


@pytest.mark.parametrize("form", ["npy", "zarr", "dask"])
def test_sample_weights_with_different_chunks(B, tmp_path, form):
    weights = np.arange(2000) % 3
    np.save(tmp_path / "w.npy", weights)
    sample_weight = {
        "npy": tmp_path / "w.npy",
        "zarr": write_zarr(tmp_path / "w.zarr", weights, chunks=(77,)),
        "dask": da.from_array(weights, 333),
    }[form]
    pca = PCA().fit(write_zarr(tmp_path / "x.zarr", B), sample_weight=sample_weight)
    assert_fits(pca, np.repeat(B, weights, 0))


def test_partial_fit_continues_fit_and_load(B, tmp_path):
    PCA(3).fit(B[:900]).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz").partial_fit(B[900:910]).partial_fit(moments(B[910:]))
    assert_fits(pca, B)


def test_partial_fit_copies_small_batches():
    X, pca, buffer = generate_data(9000, 4) + 1e9, PCA(), np.empty((30, 4))
    for batch in np.split(X, 300):
        buffer[:] = batch
        pca.partial_fit(buffer)
    assert_fits(pca, X)


@needs_shared
@pytest.mark.parametrize("name", ["Mavro", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"])
def test_nist_certified_values(name):
    path = SHARED / "nist" / f"{name}.txt"
    mean, std = (
        float(re.search(rf"{label}:\s+(\S+)", path.read_text())[1]) for label in ("ybar", r"\)\s+s")
    )
    values = np.loadtxt(path, skiprows=60)[:, None]
    # Rounding the data to float64 already changes the last two results by this much.
    rtol = {"NumAcc3": 4e-10, "NumAcc4": 6e-9}.get(name, 1e-13)
    for total in (moments(values), sum(moments(batch) for batch in np.array_split(values, 3))):
        assert total.mean[0] == pytest.approx(mean, rel=1e-15)
        assert total.covariance()[0, 0] ** 0.5 == pytest.approx(std, rel=rtol)
