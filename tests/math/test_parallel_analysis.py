"""Parallel analysis, compared with permuted data."""

import numpy as np
import oracle
import pytest
from oracle import generate_gaussian

from chunkpca._math.parallel_analysis import count_significant_components


def count_components(X):
    return count_significant_components(oracle.compute_variances(X), X.var(0, ddof=1), len(X) - 1)


@pytest.mark.parametrize("shape", [(300, 12), (40, 300), (1000, 200), (100, 2000)], ids=str)
@pytest.mark.parametrize("factors", [0, 3])
@pytest.mark.parametrize("standardize", [False, True])
def test_count_equals_number_of_simulated_factors(shape, factors, standardize):
    n, d = shape
    X = generate_gaussian(n, factors) @ oracle.generate_rotation(d)[
        :factors
    ] * d**0.5 / 1.5 + generate_gaussian(n, d, seed=2)
    assert count_components(X / X.std(0) if standardize else X) == factors


@pytest.mark.parametrize(("shape", "tolerance"), [((100, 10), 0.04), ((300, 140), 0.12)], ids=str)
@pytest.mark.parametrize("decay", [0, 0.5])
def test_thresholds_match_permuted_data(shape, tolerance, decay):
    rng, X = np.random.default_rng(0), generate_gaussian(*shape)
    X *= np.arange(1, shape[1] + 1) ** -decay / X.std(0, ddof=1)
    draws = [oracle.compute_variances(rng.permuted(X, axis=0))[:3] for _ in range(60)]
    thresholds, variances = np.quantile(draws, 0.95, axis=0), X.var(0, ddof=1)
    for rank in range(3):
        above = thresholds * (1 + tolerance + 0.1 * decay)
        below = np.r_[above[:rank], thresholds[rank] * 0.96]
        assert count_significant_components(below, variances, len(X) - 1) == rank
    assert count_significant_components(above, variances, len(X) - 1) == 4


@pytest.mark.parametrize(("n", "d"), [(10**7, 20), (500, 10**6), (10**6, 30_000)])
def test_threshold_of_large_matrix_is_marchenko_pastur_edge(n, d):
    edge = (1 + (d / n) ** 0.5) ** 2
    assert count_significant_components(edge * np.array([2, 1.002, 0.998]), np.ones(d), n) == 2


def test_count_is_zero_without_two_varying_features():
    assert count_significant_components(np.array([2.0, 0]), np.array([2.0, 0]), 50) == 0
    assert count_significant_components(np.zeros(2), np.zeros(2), 50) == 0
