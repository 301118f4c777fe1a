"""The kinds of loadings and the sampling errors, against direct formulas and eofs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import generate_gaussian

from chunkpca import PCA, source

SOLVERS = ["covariance", "gram", "krylov"]
WEIGHT = np.array([1, 2, 0, 3, 1e-9, 1.5, 1, 1])
OPTIONS = {
    "plain": {},
    "standardize": {"standardize": True},
    "uncentered": {"center": False, "feature_weight": WEIGHT},
    "all": {"standardize": "sample", "whiten": True, "feature_weight": WEIGHT},
}
X = generate_gaussian(90, 8) @ generate_gaussian(8, 8, seed=1) + np.arange(8)


def assert_loadings_match_formulas(pca, rows, weights=None):
    k = pca.n_components_
    covariance = np.cov(pca.transform(rows), rows, rowvar=False, fweights=weights)
    stds = np.sqrt(covariance.diagonal())
    regression = covariance[:k, k:] / stds[:k, None]
    assert_allclose(pca.loadings("regression"), regression, atol=1e-6)
    assert_allclose(pca.loadings("correlation"), regression / stds[k:], atol=1e-6)
    assert_allclose(pca.loadings("contribution"), 100 * pca.components_**2)
    assert_allclose(pca.loadings("contribution").sum(1), 100)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("weights", [None, np.arange(90) % 3], ids=["equal", "weighted"])
def test_loadings_match_direct_formulas(solver, options, weights, tmp_path):
    pca = PCA(4, solver=solver, **options).fit(X, sample_weight=weights)
    target = PCA(4, **options).fit(X[:20])
    pca.save(tmp_path / "m.npz", moments=False)
    loaded = PCA.load(tmp_path / "m.npz")
    for model in (pca, loaded, pca.truncate(2), pca.rotate("varimax"), pca.rotate(to=target)):
        assert_loadings_match_formulas(model, X, weights)


def test_uncentered_loadings_with_a_large_mean():
    assert_loadings_match_formulas(PCA(2, center=False).fit(X + 1e5), X + 1e5)


def test_loadings_of_constant_and_empty_features():
    pca = PCA(2).fit(np.c_[X, np.full(90, 7.0), np.full(90, np.nan)])
    assert_allclose(pca.loadings("regression")[:, 8:], [[0, np.nan]] * 2)
    assert np.isnan(pca.loadings("correlation")[:, 8:]).all()
    assert_allclose(pca.loadings("correlation")[:, :8], PCA(2).fit(X).loadings("correlation"))


def test_unknown_loading_kind_raises():
    with pytest.raises(ValueError, match=r"must be one of .*'regression'"):
        PCA(2).fit(X).loadings("covariance")


def test_loadings_and_sampling_errors_match_eofs():
    eofs, xr = pytest.importorskip("eofs.standard"), pytest.importorskip("xarray")
    values = (
        generate_gaussian(60, 5) @ generate_gaussian(5, 24, seed=1) + generate_gaussian(60, 24)
    ).reshape(60, 4, 6)
    lat = np.array([0.0, 30, 60, 80])
    field = xr.DataArray(values, {"time": np.arange(60), "lat": lat, "lon": np.arange(6)})
    pca = PCA(3, feature_weight="coslat").fit(source(field, samples="time"))
    reference = eofs.Eof(values, weights=np.sqrt(np.cos(np.deg2rad(lat)))[:, None])
    signs = np.sign((reference.eofs(neofs=3) * pca.loadings().values).sum((1, 2), keepdims=True))
    assert_allclose(pca.loadings("regression"), signs * reference.eofsAsCovariance(3), atol=1e-9)
    assert_allclose(pca.loadings("correlation"), signs * reference.eofsAsCorrelation(3), atol=1e-9)
    summary = pca.summary()
    assert_allclose(summary["sampling"] * summary["variance"], reference.northTest(3))


def test_summary_flags_components_with_overlapping_sampling_errors():
    rows = np.linalg.qr(generate_gaussian(201, 5) - generate_gaussian(201, 5).mean(0)).Q * np.sqrt(
        [9, 4, 3.8, 1, 0.95]
    )
    pca = PCA(4).fit(rows)
    assert pca.summary().tied.tolist() == [False, True, False, True]
    assert pca.truncate(2).summary().tied.tolist() == [False, True]
    assert ["not distinct" in line for line in repr(pca.summary()).splitlines()[1:3]] == [0, 1]
    assert not pca.summary(n_effective=1e6).tied.any()
    assert_allclose(pca.summary(n_effective=50)["sampling"], 0.2)
    with pytest.raises(ValueError, match="must be positive"):
        pca.summary(n_effective=0)
