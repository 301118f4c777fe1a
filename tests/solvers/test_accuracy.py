"""Each variance is within `rtol` of the oracle, and `error_` bounds its actual error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_fits,
    compute_variances,
    generate_data,
    generate_gaussian,
    generate_rotation,
)
from scipy import sparse

from chunkpca import PCA, moments

EPS = np.finfo(float).eps


def generate_ill_conditioned_case(seed):
    """Draw a dtype, spread, offset, column scales, distribution, row order and chunking."""
    rng = np.random.default_rng(seed)
    n, d = rng.choice([60, 700, 9000]), rng.choice([3, 12, 40])
    dtype = rng.choice(["f2", "f4", "f4", "f8", "f8", "i4"])
    draw = rng.choice(["normal", "heavy", "binary", "rare"])
    X = {
        "normal": lambda: rng.standard_normal((n, d)),
        "heavy": lambda: rng.standard_t(2, (n, d)),
        "binary": lambda: 1.0 * (rng.random((n, d)) < 0.3),
        "rare": lambda: rng.standard_normal((n, d)) * (rng.random((n, d)) < 0.03),
    }[draw]()
    X *= np.logspace(0, -rng.choice([0, 0.5, 1, 3, 6, 9, 12]), d)
    if rng.random() < 0.6:
        X = X @ generate_rotation(d, seed)
    if rng.random() < 0.3:
        X += np.linspace(0, 30, n)[:, None] * rng.standard_normal(d)
    if dtype[0] == "f" and dtype != "f2" and rng.random() < 0.3:
        X *= 10 ** rng.uniform(-5, 5, d)
    X += rng.choice([0, 1, 100] if dtype == "f2" else [0, 1, 1e4, 1e9 if dtype == "f8" else 100])
    if rng.random() < 0.4:
        X = X[np.argsort(X[:, 0])]
    X = (X * 1000 if dtype == "i4" else X).astype(dtype)
    blocks = np.split(X, np.sort(rng.integers(0, n, rng.choice([0, 3, 12]))))
    return X, blocks, rng.choice([None, 1, 2, d // 2 + 1])


def assert_error_bounded(pca, X, rtol=None):
    expected = compute_variances(X)
    # The oracle's singular values are accurate only to a few ulps of the largest.
    singular_error = 4 * EPS * np.sqrt(expected[0])
    expected = expected[: pca.n_components_]
    oracle_error = singular_error * (2 * np.sqrt(expected) + singular_error)
    actual = np.abs(pca.explained_variance_ - expected)
    assert (actual <= pca.error_ * expected + oracle_error).all()
    if rtol is not None:
        unresolvable = (1e3 * EPS) ** 2 * expected[0]
        assert (actual <= np.maximum(rtol * expected + 2 * oracle_error, unresolvable)).all()


@pytest.fixture
def force_float32(monkeypatch):
    """Allow float32 products on inputs that are small enough for a test."""
    monkeypatch.setattr("chunkpca._solvers.base._MIN_FLOAT32_FLOPS", 0)


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("seed", [*range(150), 1323])  # The last spans 26 orders of magnitude.
def test_variances_are_within_rtol(seed):
    X, blocks, k = generate_ill_conditioned_case(seed)
    rtol = 1e-5 if X.dtype in ("f2", "f4") else 1e-9
    for solver in ["covariance", "krylov"] + ["gram"] * (len(X) < 100):
        assert_error_bounded(PCA(k, solver=solver).fit(blocks), X, rtol)
    assert_error_bounded(PCA(k).fit(iter(blocks)), X)


def generate_rounding_case(seed):
    """Draw float32 or float16 rows whose rounding errors are correlated."""
    rng = np.random.default_rng(seed)
    d = rng.choice([2, 3, 8, 24, 96])
    n = rng.choice([300, 3000, 100_000 // d, 600_000 // d])
    X = rng.standard_normal((n, d)) * np.arange(1, d + 1) ** -rng.choice([0, 0.5, 1])
    if rng.random() < 0.7:
        X = X @ generate_rotation(d, seed)
    noisy, scale = X.copy(), rng.uniform(0.1, 2)
    kind = rng.choice(list(_ROUNDING_CASES))
    X = _ROUNDING_CASES[kind](X, rng) * scale
    if rng.random() < 0.2:
        X[: n // 4] += 0.02 * noisy[: n // 4]
    if rng.random() < 0.2:
        X[:, 2:] = noisy[:, 2:]
    if rng.random() < 0.2:
        X = X[:, rng.integers(0, min(d, 3), d)] + rng.choice([0, 0.1]) * noisy
    if rng.random() < 0.2:
        X = X[np.lexsort(X.T[:3])]
    X = (X + rng.choice([0, 0, 1, 100])).astype(
        rng.choice(["f4", "f4", "f2"]) if kind != "outliers" else "f4"
    )
    copies = rng.choice([1, 1, 6])
    return np.tile(X, (copies, 1)), [X] * copies


_ROUNDING_CASES = {
    "plain": lambda X, rng: X,
    "two values": lambda X, rng: rng.choice([0, 1, 2]) * X.std(0) < X,
    "few values": lambda X, rng: np.round(X / X.std(0) * rng.choice([1, 4, 30])),
    "few rows": lambda X, rng: X[rng.integers(0, rng.choice([3, 10, 200]), len(X))],
    "repeated rows": lambda X, rng: X[np.arange(len(X)) // rng.choice([20, 100])],
    "padding": lambda X, rng: X * (rng.random((len(X), 1)) < rng.choice([0.01, 0.5])),
    "heavy tails": lambda X, rng: X * rng.standard_t(2, (len(X), 1)).clip(-1e3, 1e3),
    "outliers": lambda X, rng: X * np.where(rng.random((len(X), 1)) < 3e-3, 3e3, 1),
    "whitened": lambda X, rng: np.linalg.qr(X - X.mean(0)).Q * np.sqrt(len(X)),
}


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("seed", range(40))
def test_error_estimate_bounds_float32_rounding(seed):
    X, blocks = generate_rounding_case(seed)
    # A loose `rtol` keeps the result in float32.
    assert_error_bounded(PCA(rtol=0.05).fit(blocks), X)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_is_measured_beyond_the_first_tile(seed):
    rng = np.random.default_rng(seed)
    bits = rng.random((300_000, 16)) < 0.5
    bits[:, 1] = bits[:, 0] ^ (rng.random(300_000) < 0.1)
    X = bits * rng.uniform(0.1, 2)
    X[:40_000] += 0.02 * generate_gaussian(40_000, 16)
    X = X.astype("f4")
    pca = PCA(rtol=0.05).fit(X)
    assert pca.moments_.precision > 1e-6
    assert_error_bounded(pca, X)


@pytest.mark.parametrize("power", [1, 1.5])
@pytest.mark.parametrize("options", [{"n_components": 0.95}, {"n_components": 96, "center": False}])
def test_power_law_spectrum_uses_float32(power, options):
    scales = np.arange(1, 193) ** (-power / 2)
    X = (generate_gaussian(20_000, 192) * scales) @ generate_rotation(192) + 0.3
    X = (X / np.linalg.norm(X, axis=1, keepdims=True)).astype("f4")
    pca = PCA(**options).fit(np.split(X, 10))
    assert pca.moments_.precision > 1e-8
    assert pca.n_passes_ == 1
    expected = (
        compute_variances(X)
        if pca.center
        else np.linalg.svdvals(X.astype("f8")) ** 2 / (len(X) - 1)
    )
    actual = np.abs(pca.explained_variance_ / expected[: pca.n_components_] - 1)
    assert (actual <= pca.error_).all()
    assert pca.error_.max() < 300 * actual.max()


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("spread", [1, 3, 6, 10])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_variances_are_within_rtol_for_wide_graded_data(spread, dtype, solver):
    scales = np.r_[np.logspace(0, -spread, 8), np.logspace(-spread - 0.2, -spread - 2, 92)]
    X = ((generate_gaussian(100, 100) * scales) @ generate_rotation(300)[:100] + 5).astype(dtype)
    assert_error_bounded(PCA(8, solver=solver).fit(X), X, 1e-5 if dtype == "f4" else 1e-9)


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("d", [2, 32])
@pytest.mark.parametrize("seed", range(4))
def test_krylov_error_bounds_long_sums_of_equal_terms(seed, d):
    rng = np.random.default_rng(seed)
    X = (rng.random((40_000, d)) < 0.3) * rng.random() * 0.5 ** np.arange(d)
    X = X.astype("f4")
    assert_error_bounded(PCA(1, solver="krylov").fit(sparse.csr_array(X)), X, 1e-5)


def generate_large_matrix(spread):
    return (
        (generate_gaussian(80_000, 64) * np.logspace(0, -spread, 64)) @ generate_rotation(64) + 3
    ).astype("f4")


@pytest.mark.parametrize(("spread", "precision"), [(0.2, "float32"), (4, "float64")])
def test_precision_probe_selects_dtype_in_one_pass(spread, precision):
    X = generate_large_matrix(spread)
    pca = PCA(32).fit(np.split(X, 10))
    assert_error_bounded(pca, X, 1e-5)
    assert pca.n_passes_ == 1
    assert (pca.moments_.precision > 1e-8) == (precision == "float32")


def test_unrepresentative_probe_triggers_float64_pass():
    X = np.r_[generate_large_matrix(0.2)[:16_000] * 1e-3, generate_large_matrix(3)[16_000:] - 3]
    pca = PCA(60).fit(np.split(X, 10))
    assert_error_bounded(pca, X, 1e-5)
    assert pca.n_passes_ == 2


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_float32_squares_overflow_or_underflow(scale, solver, force_float32):
    X = (generate_data(100, 5) * scale).astype("f4")
    pca = PCA(3, solver=solver, whiten=True).fit(X)
    assert_error_bounded(pca, X, 1e-5)
    assert_allclose(pca.transform(X).std(0, ddof=1), 1, rtol=1e-5)


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize(
    ("dtype", "scale", "weight"),
    [
        ("f4", 1, 1e-100),
        ("f4", 1e-15, 1e-20),
        ("f8", 1e-100, 1),
        ("f8", 1e100, 1),
        ("f8", 1, 1e-250),
    ],
)
def test_fit_is_invariant_to_scale_of_values_and_weights(solver, dtype, scale, weight):
    X = ((generate_gaussian(120, 100) * 0.9 ** np.arange(100)) @ generate_rotation(100)).astype(
        dtype
    )
    weights = np.linspace(0.1, 1, 120)
    expected = PCA(3).fit(X.astype("f8"), sample_weight=weights)
    pca = PCA(3, solver=solver).fit(X * scale, sample_weight=weights * weight)
    rtol = 1e-5 if dtype == "f4" else 1e-9
    assert_allclose(pca.explained_variance_, expected.explained_variance_ * scale**2, rtol=rtol)
    assert_allclose(pca.components_, expected.components_, atol=1e3 * rtol)
    assert pca.error_.max() <= rtol


def test_badly_scaled_columns_need_one_pass():
    X = generate_data() @ generate_rotation(5) * [1e6, 1, 1e-4, 1e3, 1e-2]
    pca = PCA().fit(iter([X]))
    assert pca.rank_ == 5
    assert_error_bounded(pca, X, 1e-9)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "low", "high"), [("u1", 0, 255), ("i1", -128, 127), ("?", 0, 1)])
def test_byte_products_are_exact_in_float32(dtype, low, high, order):
    rng = np.random.default_rng(0)
    # The first rows have a narrow range, so they do not predict the extremes.
    narrow_rows = low + rng.integers(0, 2, (40_000, 6))
    X = np.r_[narrow_rows, rng.choice([low, high], (40_000, 6))].astype(dtype, order)
    pca = PCA().fit(X)
    assert_error_bounded(pca, X, 1e-13)
    assert pca.n_passes_ == 1


def test_moments_of_float32_input_are_float64():
    X = generate_large_matrix(0.2)
    assert_allclose(moments(X).covariance(), np.cov(X.T.astype("f8")), atol=1e-13)


@pytest.mark.parametrize("weights", [None, np.linspace(0.1, 3, 2000)])
def test_standardize_leaves_constant_columns_unscaled(B, weights):
    X = np.c_[B, np.full(2000, 0.1), np.full(2000, 1e9 / 3)]
    pca = PCA(standardize=True, whiten=True).fit(np.array_split(X, 7), sample_weight=weights)
    assert (pca.rank_, pca.n_passes_) == (5, 1)
    assert_array_equal(pca.scale_[5:], 1)
    assert_array_equal(pca.transform(X + 1)[:, 5:], 0)


def test_small_component_of_float32_rows_is_projected_accurately():
    X = ((generate_gaussian(5000, 4) * [1, 1, 1, 1e-5]) @ generate_rotation(4)).astype("f4")
    pca = PCA(whiten=True).fit(X)
    assert_allclose(pca.transform(X), pca.transform(X.astype("f8")), atol=1e-6)


@pytest.mark.parametrize("total", [1e-3, 1, 1 + 1e-12, 2])
def test_small_uniform_weights_give_unweighted_variances(B, total):
    assert_fits(PCA().fit(B, sample_weight=np.full(2000, total / 2000)), B)


def test_zero_weight_rows_may_be_non_finite(B):
    X = np.r_[B, [[np.nan, 1, np.inf, 1e300, 0]]]
    for solver in ("covariance", "krylov"):
        assert_fits(PCA(solver=solver).fit(X, sample_weight=np.r_[np.ones(2000), 0]), B)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_result_is_bitwise_independent_of_thread_count(solver):
    X = np.split(generate_large_matrix(0.2)[: 300 if solver == "gram" else None], 20)
    fits = [PCA(3, solver=solver, n_jobs=n).fit(X) for n in (1, 2, 5)]
    for other in fits[1:]:
        assert_array_equal(other.components_, fits[0].components_)
        assert_array_equal(other.explained_variance_, fits[0].explained_variance_)


def test_attribute_access_modifies_neither_model_nor_input(B):
    B.flags.writeable = False
    inspected, uninspected = PCA(2), PCA(2)
    for batch in np.split(B, 20):
        inspected.partial_fit(batch).outliers(batch)
        inspected.explained_variance_[:] = 0
        inspected.moments_.covariance()[:] = 0
        uninspected.partial_fit(batch)
    assert_array_equal(inspected.components_, uninspected.components_)
    assert_array_equal(inspected.explained_variance_, uninspected.explained_variance_)
    with pytest.raises(ValueError, match="read-only"):
        inspected.components_[:] = 0
