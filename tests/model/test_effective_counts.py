"""Statistical tests account for fractional row weights and for imputed values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import generate_gaussian

from chunkpca import PCA


def generate_factor_data(row_count, width, seed=0):
    rng = np.random.default_rng(seed)
    signal = 3 * rng.standard_normal((row_count, 3)) @ rng.standard_normal((3, width))
    return signal + rng.standard_normal(signal.shape)


def compute_alarm_rates(pca, X):
    return (pca.outliers(X) > pca.control_limits(0.05)).mean(axis=0)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("criterion", ["parallel", "mle"])
def test_component_count_is_independent_of_the_scale_of_fractional_weights(criterion, scale):
    weights = scale * np.cos(np.linspace(-1.5, 1.5, 400))
    assert PCA(criterion).fit(generate_factor_data(400, 20), None, weights).n_components_ == 3
    pca = PCA(criterion).fit(generate_gaussian(400, 20), None, weights)
    assert pca.n_components_ == (1 if criterion == "mle" else 0)


def test_integer_weights_have_the_control_limits_of_repeated_rows():
    X, weights = generate_factor_data(40, 8), np.arange(40) % 4
    expected = PCA(3).fit(X.repeat(weights, axis=0)).control_limits()
    assert_allclose(PCA(3).fit(X, None, weights).control_limits(), expected)


def test_control_limits_with_fractional_weights():
    weights, rates = np.random.default_rng(0).lognormal(3, 1, 100), []
    for seed in range(20):
        X = generate_factor_data(600, 50, seed)
        rates.append(compute_alarm_rates(PCA(3).fit(X[:100], None, weights), X[100:]))
    assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.02)


def test_control_limits_after_imputation(tmp_path):
    X, rng = generate_factor_data(6000, 20), np.random.default_rng(1)
    incomplete = np.where(rng.random((2000, 20)) < 0.3, np.nan, X[:2000])
    pca = PCA(3, missing="impute").fit(incomplete, None, rng.random(2000))
    assert_allclose(compute_alarm_rates(pca, X[2000:]), 0.05, atol=0.02)
    pca.save(tmp_path / "model.npz")
    assert PCA.load(tmp_path / "model.npz").control_limits() == pca.control_limits()
