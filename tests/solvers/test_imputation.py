"""`missing="impute"` converges to its fixed point, and reports the remaining error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import (
    assert_fits,
    compute_scores,
    compute_variances,
    generate_data,
    generate_gaussian,
    generate_rotation,
)
from scipy import sparse

from chunkpca import PCA, moments, source
from chunkpca._solvers import imputation


def generate_low_rank(n=400, d=60, missing_fraction=0.5):
    X = (
        generate_gaussian(n, 3) * [8, 5, 3] @ generate_rotation(d)[:3]
        + 0.05 * generate_gaussian(n, d, seed=2)
        + 10
    )
    return X, np.where(np.random.default_rng(3).random(X.shape) < missing_fraction, np.nan, X)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_half_of_values_missing(solver):
    X, incomplete = generate_low_rank()
    pca = PCA(3, missing="impute", solver=solver)
    actual = pca.fit_transform(incomplete)
    assert_allclose(pca.explained_variance_, compute_variances(X)[:3], rtol=0.01)
    expected = compute_scores(X, 3) * np.sign((compute_scores(X, 3) * actual).sum(0))
    assert np.abs(actual - expected).mean() < 0.02 * actual.std()
    assert_allclose(actual.var(0, ddof=1), pca.explained_variance_, rtol=1e-4)
    assert_allclose(pca.transform(incomplete[:1]), actual[:1])


@pytest.mark.parametrize("options", [{"standardize": True}, {"center": False}, {"whiten": True}])
def test_reconstruction_fills_missing_values(options):
    X, incomplete = generate_low_rank()
    pca = PCA(3 if options.get("center", True) else 4, missing="impute", **options).fit(incomplete)
    assert np.sqrt(np.mean((pca.reconstruct(incomplete) - X) ** 2)) < 0.1


def test_error_estimate_bounds_remaining_iterations():
    incomplete = generate_low_rank()[1]
    pca, tight = (PCA(3, missing="impute", rtol=rtol).fit(incomplete) for rtol in (None, 1e-11))
    assert (np.abs(pca.explained_variance_ / tight.explained_variance_ - 1) <= pca.error_).all()


def refit_imputed(values, pca):
    """Return the variances after one step of the documented iteration, starting from `pca`."""
    count, is_observed = pca.n_components_, ~np.isnan(values)
    total = pca.explained_variance_[0] / pca.explained_variance_ratio_[0]
    noise = (total - pca.explained_variance_.sum()) / (values.shape[1] - count)
    factors = pca.components_.T * np.sqrt(pca.explained_variance_ - noise)
    precisions = (factors.T * is_observed[:, None]) @ factors + noise * np.eye(count)
    evidence = np.where(is_observed, values - pca.mean_, 0) @ factors
    latent = np.linalg.solve(precisions, evidence[..., None])[..., 0]
    return compute_variances(np.where(is_observed, values, latent @ factors.T + pca.mean_))[:count]


@pytest.mark.parametrize("second_std", [0.05, 1e-3])
def test_converges_with_rarely_observed_feature(second_std):
    rng = np.random.default_rng(7)
    latent = rng.standard_normal((300, 2)) * [1, second_std]
    complete = latent @ rng.standard_normal((2, 30))
    complete += 0.1 * second_std * rng.standard_normal(complete.shape)
    values = np.where(rng.random(complete.shape) < 0.2, np.nan, complete)
    values[15:, 0] = np.nan
    pca, tight = (PCA(2, missing="impute", rtol=rtol).fit(values) for rtol in (None, 1e-6))
    assert_allclose(pca.explained_variance_, compute_variances(complete)[:2], rtol=0.02)
    assert_allclose(refit_imputed(values, tight), tight.explained_variance_, rtol=1e-7)
    assert (np.abs(pca.explained_variance_ / tight.explained_variance_ - 1) <= pca.error_).all()
    assert (pca.error_ < 1e-2).all()
    assert (tight.error_ <= 1e-6).all()


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_sparse_input_matches_dense_input(solver):
    values = generate_low_rank(120, 20)[0].round() % 3
    values[:30:2, ::3] = np.nan
    expected = PCA(1, missing="impute", rtol=1e-6).fit(values).explained_variance_
    pca = PCA(1, missing="impute", rtol=1e-6, solver=solver).fit(sparse.csr_array(values))
    assert_allclose(pca.explained_variance_, expected, rtol=1e-5)


def test_imputed_scores_of_wide_data_are_unbiased():
    values = generate_gaussian(80, 1) @ generate_gaussian(
        1, 4000, seed=1
    ) * 0.4 + generate_gaussian(80, 4000, seed=2)
    pca = PCA(1).fit(values[:40])
    is_observed = np.random.default_rng(3).random((40, 4000)) < 0.05
    actual = pca.transform(np.where(is_observed, values[40:], np.nan), missing="impute")[:, 0]
    expected = pca.transform(values[40:])[:, 0]
    assert 0.9 < actual @ expected / (expected @ expected) < 1.1


def test_complete_data_takes_one_pass():
    X = np.c_[generate_data(), np.full(2000, np.nan)]
    assert PCA(3, missing="impute").fit(X).n_passes_ == 1
    assert_fits(PCA(3, missing="impute").fit(generate_data()), generate_data())


def test_transform_overrides_missing_policy(tmp_path):
    X, incomplete = generate_low_rank()
    incomplete[9] = np.nan
    PCA(3).fit(X).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    for data in (incomplete, sparse.csr_array(incomplete)):
        actual = pca.transform(data, missing="impute")
        assert np.isnan(actual[9]).all()
        assert np.nanmean(np.abs(actual - compute_scores(X, 3))) < 0.02 * np.nanstd(actual)
    with pytest.raises(ValueError, match="missing value"):
        pca.transform(incomplete)


def test_absent_features_are_imputed():
    pd = pytest.importorskip("pandas")
    X = generate_low_rank()[0]
    frame = pd.DataFrame(X).add_prefix("gene")
    actual = PCA(3).fit(frame).transform(source(frame.iloc[:, ::-2]), missing="impute")
    assert (
        np.abs(actual.to_numpy() - compute_scores(X, 3)).mean() < 0.02 * compute_scores(X, 3).std()
    )


def test_no_convergence_raises(monkeypatch):
    monkeypatch.setattr(imputation, "_MAX_ITERATIONS", 3)
    with pytest.raises(RuntimeError, match="had not converged"):
        PCA(3, missing="impute").fit(generate_low_rank()[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: PCA(0.9, missing="impute").fit(X), "count"),
        (lambda X: PCA(2, missing="impute").fit(iter([X])), "callable"),
        (lambda X: PCA(2, missing="impute").partial_fit(X), "Call fit"),
        (lambda X: moments(X, missing="impute"), "Call fit"),
    ],
)
def test_unsupported_usage_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(generate_low_rank()[1])
