"""summary, loadings, reconstruct and outliers, against direct NumPy formulas."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from oracle import generate_gaussian, generate_rotation, write_zarr

from chunkpca import PCA, source
from chunkpca._math.control_limits import compute_q_limit, compute_t2_limit

WEIGHT = np.array([1, 2, 0.5, 3, 1.5])
OPTIONS = {
    "plain": {},
    "standardize": {"standardize": True},
    "whiten": {"whiten": True},
    "weights": {"feature_weight": WEIGHT},
    "all": {"standardize": "sample", "whiten": True, "feature_weight": WEIGHT},
}
SOLVERS = ["covariance", "gram", "krylov"]


@pytest.fixture
def X(B):
    return B @ generate_rotation(5) + 100


@pytest.fixture(params=OPTIONS.values(), ids=OPTIONS)
def options(request):
    return request.param


@pytest.fixture(params=["memory", "lazy"])
def data(request, X, tmp_path):
    return X if request.param == "memory" else write_zarr(tmp_path / "x.zarr", X)


def compute_multiplier(X, standardize=False, feature_weight=1.0, whiten=False):
    return feature_weight / (X.std(0, ddof=standardize == "sample") if standardize else 1)


def test_summary(X, options):
    variances = oracle.compute_variances(X * compute_multiplier(X, **options))
    summary = PCA(3, **options).fit(X).summary()
    assert list(summary) == ["variance", "ratio", "cumulative", "error", "sampling"]
    assert_allclose(summary["variance"], variances[:3])
    assert_allclose(summary["ratio"], variances[:3] / variances.sum())
    assert_allclose(summary["cumulative"], variances[:3].cumsum() / variances.sum())
    assert (np.abs(summary["variance"] / variances[:3] - 1) <= summary["error"]).all()
    assert (summary["error"] < 1e-9).all()


def test_summary_prints_as_a_table():
    summary = PCA().fit([[2.0, 0], [-2, 0], [0, 1], [0, -1]]).summary()
    assert [line.split()[:4] for line in repr(summary).splitlines()] == [
        ["component", "variance", "ratio", "cumulative"],
        ["pca0", "2.66667", "80.00%", "80.00%"],
        ["pca1", "0.666667", "20.00%", "100.00%"],
    ]
    assert "<td>pca1</td><td>0.666667</td>" in summary._repr_html_()


def test_long_summary_elides_its_middle():
    lines = repr(PCA().fit(generate_gaussian(200, 100)).summary()).splitlines()
    assert len(lines) < 60
    assert "..." in lines
    assert lines[-1].startswith("pca99")


def test_loadings(X, options):
    expected = oracle.compute_components(X * compute_multiplier(X, **options), 2)
    assert_allclose(PCA(2, **options).fit(X).loadings(), expected, atol=1e-9)


def test_loadings_and_summary_by_name(X):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    pca = PCA(2).fit(pandas.DataFrame(X, columns=list("abcde")))
    assert pca.loadings().loc["c", "pca1"] == pytest.approx(oracle.compute_components(X)[1, 2])
    variance = pca.summary().to_pandas().loc["pca1", "variance"]
    assert variance == pytest.approx(oracle.compute_variances(X)[1])


def test_loadings_and_reconstruction_have_the_shape_of_a_field():
    field = generate_gaussian(50, 3, 4)
    field[:, 0, 0] = np.nan
    pca = PCA(11).fit(source(field, samples=0))
    loadings = pca.loadings()
    assert loadings.shape == (11, 3, 4)
    assert np.isnan(loadings[:, 0, 0]).all()
    expected = oracle.compute_components(field.reshape(50, 12)[:, 1:])
    assert_allclose(loadings.reshape(11, 12)[:, 1:], expected, atol=1e-9)
    assert_allclose(pca.reconstruct(source(field, samples=0)), field, atol=1e-12)


def test_reconstruct(X, data, options):
    factor = compute_multiplier(X, **options)
    axes = oracle.compute_components(X * factor, 2)
    expected = oracle.center_columns(X * factor) @ axes.T @ axes / factor + X.mean(0)
    result = PCA(2, **options).fit(data).reconstruct(data)
    assert hasattr(result, "compute") == (data is not X)
    assert_allclose(np.asarray(result), expected, rtol=1e-10)


def test_t2_and_q(X, data, options):
    scaled = X * compute_multiplier(X, **options)
    scores = oracle.compute_scores(scaled)
    t2 = (scores[:, :2] ** 2 / oracle.compute_variances(scaled)[:2]).sum(1)
    q = (scores[:, 2:] ** 2).sum(1)
    result = PCA(2, **options).fit(data).outliers(data)
    assert hasattr(result, "compute") == (data is not X)
    assert_allclose(np.asarray(result), np.c_[t2, q], rtol=1e-8)


def generate_correlated_rows(n, noise=0.05):
    """Return ten features that are linear combinations of two signals, plus noise."""
    return generate_gaussian(n, 2) @ generate_gaussian(2, 10, seed=1) + noise * generate_gaussian(
        n, 10, seed=2
    )


def test_t2_and_q_each_detect_their_kind_of_outlier():
    X = generate_correlated_rows(3000)
    axes = oracle.compute_components(X)
    X[10] = 8 * np.sqrt(oracle.compute_variances(X)[0]) * axes[0]
    X[20] = 0.6 * axes[5]  # not an outlier in any single feature
    pca = PCA(2).fit(X)
    t2, q = (pca.outliers(X) > pca.control_limits(1e-6)).T
    assert np.flatnonzero(t2).tolist() == [10]
    assert np.flatnonzero(q).tolist() == [20]


def test_missing_value_does_not_cause_an_outlier():
    X = generate_correlated_rows(4000)
    pca = PCA(2, missing="mean").fit(X)
    incomplete, filled = X.copy(), X.copy()
    missing_index = np.arange(len(X)), np.arange(len(X)) % 10
    incomplete[missing_index], filled[missing_index] = np.nan, X.mean(0)[missing_index[1]]
    assert ((pca.outliers(incomplete) > pca.control_limits(0.01)).mean(0) < 0.015).all()
    assert (pca.outliers(filled)[:, 1] > pca.control_limits(0.01)[1]).mean() > 0.5


def test_outlier_with_a_missing_value_is_detected():
    X = generate_correlated_rows(4000)
    X[::50, 3] = np.nan
    X[100, 7] += 3
    assert PCA(2, missing="mean").fit(X).outliers(X)[:, 1].argmax() == 100


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("decay", [0, 1], ids=["flat", "decaying"])
@pytest.mark.parametrize(("n", "d"), [(300, 40), (100, 400)], ids=["tall", "wide"])
def test_false_alarm_rate_matches_alpha(solver, decay, n, d):
    """A rate varies with the rows that were fitted, so it is averaged over several fits."""
    stds = np.sqrt(np.r_[900, 600, 300, np.arange(1.0, d - 2) ** -decay])
    new_rows = generate_gaussian(1000, d, seed=100) * stds
    new, fitted = [], []
    for seed in range(12):
        X = generate_gaussian(n, d, seed=seed) * stds
        pca = PCA(3, solver=solver).fit(X)
        new.append(pca.outliers(new_rows) > pca.control_limits(0.05))
        fitted_limits = [
            compute_limit(pca.model_.decomposition, 0.05, fitted=True)
            for compute_limit in (compute_t2_limit, compute_q_limit)
        ]
        fitted.append(pca.outliers(X) > fitted_limits)
    assert_allclose(np.mean(new, axis=(0, 1)), 0.05, atol=0.015)
    assert_allclose(np.mean(fitted, axis=(0, 1)), 0.05, atol=0.015)


@pytest.mark.parametrize("alpha", [0.05, 0.01, 0.001])
@pytest.mark.parametrize("decay", [1, 0.7], ids=["flat", "decaying"])
def test_false_alarm_rate_matches_small_alpha(alpha, decay):
    X = generate_gaussian(100_000, 16) * np.sqrt(np.r_[90, 60, 30, decay ** np.arange(13)])
    pca = PCA(3).fit(X)
    assert_allclose((pca.outliers(X) > pca.control_limits(alpha)).mean(0), alpha, rtol=0.3)


@pytest.mark.parametrize("scale", [1e-80, 1e80])
def test_control_limits_scale_with_the_data(X, scale):
    t2, q = PCA(2).fit(X).control_limits()
    assert_allclose(PCA(2).fit(X * scale).control_limits(), (t2, q * scale**2))


def test_no_row_exceeds_the_q_limit_when_nothing_is_discarded(X):
    X = np.c_[X, X[:, 0] - X[:, 1]]
    pca = PCA(5).fit(X)
    assert (pca.outliers(X)[:, 1] <= pca.control_limits()[1]).all()


@pytest.mark.parametrize("alpha", [0, 1, 5])
def test_invalid_alpha_raises(X, alpha):
    with pytest.raises(ValueError, match="alpha must lie between 0 and 1"):
        PCA(2).fit(X).control_limits(alpha)
