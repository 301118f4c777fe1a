"""RegressOut matches a least-squares reference with every solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_fits, compute_scores, compute_variances, generate_data, generate_gaussian
from reference_steps import apply_reference_steps
from scipy import sparse

from chunkpca import PCA, source
from chunkpca.steps import Log1p, RegressOut, Scale

xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
N = 240
COVARIATES = {
    "batch": np.array(list("abcd"))[np.arange(N) // 60],
    "donor": np.arange(N) % 80,
    "seconds": 1.7e9 + np.arange(N) ** 1.5,
    "dose": generate_gaussian(N, seed=3),
}
COVARIATES |= {
    "double_dose": 2 * COVARIATES["dose"] + 1,
    "site": np.arange(N) // 120,
    "constant": np.full(N, 0.1),
}
STEPS = [
    RegressOut("batch"),
    RegressOut(linear="seconds"),
    RegressOut("donor", ["seconds", "dose"]),
    RegressOut(["batch", "donor"]),
    RegressOut(["batch", "site"], ["dose", "double_dose", "site", "constant"]),
]


def generate_rows(effect_size=1):
    effects = np.c_[np.arange(N) // 60, COVARIATES["dose"]] @ generate_gaussian(2, 6, seed=2)
    return generate_data(N, 6) + effect_size * effects + 100


def build_labeled_array(X, chunks=(50, 6), **changes):
    coords = {name: ("row", values) for name, values in (COVARIATES | changes).items()}
    array = xr.DataArray(X, coords, ("row", "feature"))
    return array.chunk(dict(zip(array.dims, chunks, strict=True))) if chunks else array


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_residuals_match_reference(solver, step, tmp_path):
    X = generate_rows()
    PCA(3, prepare=[step], solver=solver).fit(build_labeled_array(X)).save(tmp_path / "model.npz")
    pca, expected = PCA.load(tmp_path / "model.npz"), apply_reference_steps(X, [step], COVARIATES)
    assert_fits(pca, expected)
    assert_allclose(
        pca.transform(build_labeled_array(X)[100:103]),
        compute_scores(expected, 3)[100:103],
        atol=1e-8,
    )


@pytest.mark.parametrize("effect_size", [1e3, 1e7])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_large_covariate_effect(solver, effect_size, dtype):
    X, step = generate_rows(effect_size).astype(dtype), RegressOut("batch", "dose")
    pca = PCA(3, prepare=[step], solver=solver).fit(build_labeled_array(X))
    rtol = 1e-5 if dtype == "f4" else 1e-9
    assert_allclose(
        pca.explained_variance_,
        compute_variances(apply_reference_steps(X, [step], COVARIATES))[:3],
        rtol=rtol,
    )


def test_last_step_needs_no_extra_pass(solver):
    data = build_labeled_array(generate_rows(), chunks=None)
    pca, baseline = (PCA(3, prepare=[Log1p(), *last], solver=solver) for last in ([STEPS[2]], []))
    assert pca.plan(data).passes == baseline.plan(data).passes
    assert pca.fit(data).n_passes_ == baseline.fit(data).n_passes_


@pytest.mark.parametrize("pipeline", [[STEPS[2]], [Scale(2), STEPS[0]], [STEPS[0], Scale(2)]])
def test_sparse_rows(solver, pipeline):
    anndata = pytest.importorskip("anndata")
    X = np.maximum(generate_rows() - 102, 0)
    adata = anndata.AnnData(sparse.csr_matrix(X), obs=COVARIATES)
    pca = PCA(3, prepare=pipeline, solver=solver).fit(adata)
    assert_fits(pca, expected := apply_reference_steps(X, pipeline, COVARIATES))
    assert_allclose(pca.transform(adata), compute_scores(expected, 3), atol=1e-7)


@pytest.mark.parametrize("step", STEPS[:3], ids=repr)
def test_each_feature_is_fitted_on_its_observed_values(solver, step):
    X = generate_rows(10)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    X[:50, 2] = np.nan
    pca = PCA(3, prepare=[step], missing="mean", solver=solver).fit(build_labeled_array(X))
    assert_fits(pca, np.nan_to_num(apply_reference_steps(X, [step], COVARIATES)))
    is_complete = ~np.isnan(X).any(1)
    expected = apply_reference_steps(
        X[is_complete], [step], {name: column[is_complete] for name, column in COVARIATES.items()}
    )
    pca = PCA(3, prepare=[step], missing="drop", solver=solver).fit(build_labeled_array(X))
    assert_fits(pca, expected)
    assert np.isnan(pca.transform(build_labeled_array(X)).values[~is_complete]).all()


def test_weights(solver):
    X, weights, step = generate_rows(), np.arange(N) % 3, RegressOut("batch", "seconds")
    repeated = {name: np.repeat(column, weights) for name, column in COVARIATES.items()}
    data = source(build_labeled_array(X, w=weights), weight="w")
    pca = PCA(3, prepare=[step], solver=solver).fit(data)
    assert_fits(pca, apply_reference_steps(np.repeat(X, weights, 0), [step], repeated))


def test_standardize_ignores_fully_explained_feature(solver):
    X = np.c_[generate_rows(), 0.1 * COVARIATES["site"] + 0.7]
    pca = PCA(3, prepare=[STEPS[0]], standardize="sample", solver=solver)
    expected = apply_reference_steps(X[:, :6], [STEPS[0], Scale()], COVARIATES)
    assert_allclose(
        pca.fit(build_labeled_array(X)).explained_variance_,
        compute_variances(expected)[:3],
        rtol=1e-9,
    )


def test_monthly_anomalies_with_trend(solver):
    time = xr.date_range("1990-01-01", periods=N, freq="MS")
    covariates = {"time.month": time.month.to_numpy(), "time": (time - time[0]).days.to_numpy()}
    X = (
        generate_rows()
        + 20 * np.sin(covariates["time.month"])[:, None]
        + covariates["time"][:, None] / 100
    )
    step = RegressOut(groups="time.month", linear="time")
    field = xr.DataArray(X.reshape(N, 2, 3), {"time": time}, ("time", "y", "x"))
    pca = PCA(3, prepare=[step], solver=solver).fit(source(field, samples="time"))
    assert_fits(pca, expected := apply_reference_steps(X, [step], covariates))
    assert_allclose(pca.transform(field[-5:]), compute_scores(expected, 3)[-5:], atol=1e-8)


def test_iterator_is_read_once(solver):
    X, step = np.c_[generate_rows(), COVARIATES["site"]], RegressOut("batch", "dose")
    blocks = (build_labeled_array(X, None)[start : start + 50] for start in range(0, N, 50))
    pca = PCA(3, prepare=[step], solver=solver)
    if solver == "covariance":
        assert_fits(pca.fit(blocks), apply_reference_steps(X, [step], COVARIATES))
    else:
        with pytest.raises(ValueError, match="needs the full covariance"):
            pca.fit(blocks)


def test_invalid_covariates_raise(solver):
    pca = PCA(3, prepare=[RegressOut("batch", "dose")], solver=solver).fit(
        build_labeled_array(generate_rows())
    )
    with pytest.raises(ValueError, match=r"'batch' is 'z' in row 0, but .* without that group"):
        pca.transform(build_labeled_array(generate_rows(), None, batch=np.full(N, "z")))
    with pytest.raises(ValueError, match="'dose' has no value in row 7"):
        pca.fit(
            build_labeled_array(generate_rows(), None, dose=np.where(np.arange(N) == 7, np.nan, 1))
        )
    with pytest.raises(ValueError, match="batch"):
        pca.transform(generate_rows()[:1])
    with pytest.raises(ValueError, match="holds text"):
        PCA(3, prepare=[RegressOut(linear="batch")], solver=solver).fit(
            build_labeled_array(generate_rows())
        )


def test_too_many_groups_raise(solver, monkeypatch):
    monkeypatch.setattr("chunkpca.steps._regression.MAX_CELLS", 70)
    with pytest.raises(ValueError, match="at most 70 groups"):
        PCA(3, prepare=[RegressOut("donor")], solver=solver).fit(
            build_labeled_array(generate_rows())
        )
