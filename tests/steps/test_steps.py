"""Steps match their reference implementations, for every solver and input type."""

import pickle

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
    write_zarr,
)
from reference_steps import apply_reference_steps
from scipy import sparse
from sklearn.base import clone

from chunkpca import PCA, Moments, moments, source
from chunkpca.steps import (
    Log1p,
    Map,
    MostVariable,
    Normalize,
    Patterson,
    PearsonResiduals,
    Scale,
    Select,
    TfIdf,
)

SOLVERS = ["covariance", "gram", "krylov"]
CONVERTERS = {
    "dense": np.asarray,
    "sparse": sparse.csr_array,
    "dask": lambda X: da.from_array(X, (70, 11)),
}
SINGLE_CELL_STEPS = [Normalize("l1", to=1e4), MostVariable(12), Log1p(), Scale(clip=2)]
PIPELINES = {
    "l2": [Normalize()],
    "l1": [Normalize("l1", to=50)],
    "log": [Log1p()],
    "select": [Normalize(), Select([9, 2, 5, 20, 21])],
    "variable": [MostVariable(8)],
    "scale": [Scale()],
    "clip": [Scale(clip=1.5)],
    "tfidf": [TfIdf()],
    "pearson": [PearsonResiduals(theta=20)],
    "patterson": [Map(lambda X: X % 3), Patterson()],
    "wider": [Map(lambda X: np.hstack([X, np.sqrt(X)]))],
    "cells": SINGLE_CELL_STEPS,
}


def generate_counts(n=200, d=30, seed=0):
    rng = np.random.default_rng(seed)
    rates = np.exp(
        generate_gaussian(n, 3, seed=seed)
        * [1, 0.7, 0.5]
        @ generate_gaussian(3, d, seed=seed + 1)
        / 2
    )
    X = rng.poisson(rates * rng.uniform(0.1, 2, d))
    X[5] = X[:, 7] = 0
    return X


def assert_same_scores(pca, data, expected, atol=1e-7):
    assert_allclose(np.asarray(pca.transform(data)), compute_scores(expected, 3), atol=atol)


@pytest.mark.parametrize("input_type", CONVERTERS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", PIPELINES)
def test_step_matches_reference(name, solver, input_type):
    X, steps = generate_counts(), PIPELINES[name]
    pca = PCA(3, prepare=steps, solver=solver).fit(CONVERTERS[input_type](X))
    assert_fits(pca, apply_reference_steps(X, steps))
    assert_same_scores(pca, CONVERTERS[input_type](X), apply_reference_steps(X, steps), atol=1e-5)
    assert pca.n_features_in_ == X.shape[1]


@pytest.mark.parametrize("name", [name for name in PIPELINES if name not in ("patterson", "wider")])
def test_saved_model_transforms_raw_rows(name, tmp_path):
    X, steps = generate_counts(), PIPELINES[name]
    PCA(3, prepare=steps).fit(X).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    assert pca.prepare == steps
    expected = compute_scores(apply_reference_steps(X, steps), 3)
    assert_allclose(pca.transform(sparse.csr_array(X)), expected, atol=1e-9)
    assert_allclose(pca.transform(X[:1]), expected[:1], atol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(pca)).transform(X), expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_random_pipeline_matches_reference(seed):
    rng, X = np.random.default_rng(seed), generate_counts(seed=seed)
    count_steps = [Normalize(), Normalize("l1", 30), Log1p(), TfIdf(), Select(slice(1, 18))]
    general_steps = [Scale(), Scale(2), Normalize(), Select(slice(0, 9)), Map(np.tanh)]
    steps = [*rng.permutation([*count_steps, MostVariable(20)])[: rng.integers(4)]]
    steps += [PearsonResiduals()] * (rng.random() < 0.3)
    steps += [*rng.permutation(general_steps)[: rng.integers(3)]]
    options = {"solver": rng.choice(SOLVERS), "center": bool(rng.integers(2))}
    data = CONVERTERS[rng.choice(list(CONVERTERS))](X)
    pca, expected = PCA(3, prepare=steps, **options).fit(data), apply_reference_steps(X, steps)
    rows = expected - options["center"] * expected.mean(0)
    assert_allclose(pca.singular_values_, np.linalg.svd(rows, compute_uv=False)[:3], rtol=1e-9)
    assert_allclose(np.asarray(pca.transform(data)), rows @ pca.components_.T, atol=1e-8)
    assert_allclose(
        np.asarray(pca.reconstruct(data)), pca.inverse_transform(pca.transform(X)), atol=1e-8
    )


@pytest.mark.parametrize("steps", [[Log1p()], [Normalize()], [Log1p(), Scale(3)], [Scale()]])
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("shape", [(20_000, 64), (150, 4000)])
def test_float32_meets_rtol(steps, offset, shape):
    X = (
        np.abs(generate_gaussian(*shape) + generate_gaussian(shape[0], 1, seed=1)) + offset
    ).astype("f4")
    pca, expected = PCA(3, prepare=steps).fit(X), apply_reference_steps(X, steps)
    errors = np.abs(pca.explained_variance_ / compute_variances(expected)[:3] - 1)
    assert (errors <= np.maximum(pca.error_, 1e-9)).all()
    assert (pca.error_ <= 1e-5).all()
    actual = pca.transform(X)
    assert actual.dtype == pca.transform(X[:1]).dtype == "f4"
    assert_allclose(actual, (expected - pca.mean_) @ pca.components_.T, atol=1e-4 * actual.std())


FLOAT32_PIPELINES = {
    "log": [Log1p()],
    "log, scale": [Log1p(), Scale()],
    "normalize": [Normalize("l1")],
    "tfidf": [TfIdf()],
    "map": [Map(lambda X: np.sqrt(X) - 300)],
    "pearson": [PearsonResiduals()],
}


@pytest.mark.parametrize("name", FLOAT32_PIPELINES)
@pytest.mark.parametrize("kind", ["sorted", "sparse", "wide"])
def test_error_covers_float32_steps(name, kind):
    rng, steps = np.random.default_rng(0), FLOAT32_PIPELINES[name]
    shape = (150, 3000) if kind == "wide" else (17_000, 64)
    X = rng.lognormal(0, 1, shape) if kind == "sorted" else 2.0 * rng.poisson(0.1, shape)
    if kind in ("sorted", "wide"):
        # The feature is constant in the first rows, and varies little relative to its magnitude.
        X[:, 0] = np.sort(rng.integers(101_018, 101_025, len(X)))
    X = X.astype("f4")
    expected = apply_reference_steps(X, steps)
    data = sparse.csr_array(X) if kind == "sparse" else X
    pca = PCA(5, prepare=steps, standardize=kind == "sorted").fit(data)
    expected = expected / expected.std(0) if kind == "sorted" else expected
    errors = np.abs(pca.explained_variance_ / compute_variances(expected)[:5] - 1)
    assert (errors <= np.maximum(pca.error_, 1e-12)).all()
    assert (pca.error_ <= 1e-5).all()


def test_float32_transform_of_sorted_rows():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1, (2000, 8)).astype("f4")
    X[:, 0] = np.sort(rng.integers(101_018, 101_025, len(X)))
    for steps, standardize in ([Log1p(), Scale()], False), ([Log1p()], True):
        pca = PCA(3, prepare=steps, standardize=standardize).fit(X)
        expected = (apply_reference_steps(X, steps) - pca.mean_) / pca.scale_ @ pca.components_.T
        assert_allclose(pca.transform(X), expected, atol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("input_type", ["dense", "sparse"])
def test_missing_values_are_excluded_from_statistics(solver, input_type):
    X = generate_counts().astype(float)
    X[np.random.default_rng(0).random(X.shape) < 0.02] = np.nan
    filled = apply_reference_steps(X, SINGLE_CELL_STEPS)
    filled = np.where(np.isnan(filled), np.nanmean(filled, 0), filled)
    data = CONVERTERS[input_type](X)
    assert_fits(PCA(3, prepare=SINGLE_CELL_STEPS, missing="mean", solver=solver).fit(data), filled)
    pca = PCA(3, prepare=[Scale(2)], missing="drop", solver=solver).fit(data)
    assert_fits(pca, apply_reference_steps(X[~np.isnan(X).any(1)], [Scale(2)]))


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_equal_repeated_rows(solver):
    X, weights = generate_counts(), np.arange(200) % 3
    for steps in (SINGLE_CELL_STEPS, [Scale(2)]):
        pca = PCA(3, prepare=steps, solver=solver).fit(X, sample_weight=weights)
        assert_fits(pca, apply_reference_steps(np.repeat(X, weights, 0), steps))


def test_plan_predicts_pass_count(tmp_path):
    store = write_zarr(tmp_path / "x.zarr", generate_counts() % 3, chunks=(50, 10))
    for steps, solver, passes in [
        (SINGLE_CELL_STEPS, "covariance", 2),
        ([Normalize(), Log1p()], "covariance", 1),
        ([MostVariable(9), Normalize(), Scale()], "covariance", 3),
        ([Patterson(), Scale(3)], "gram", 2),
    ]:
        pca = PCA(3, prepare=steps, solver=solver)
        assert pca.plan(store).passes == pca.fit(store).n_passes_ == passes


def test_sparse_rows_stay_sparse(monkeypatch):
    X = sparse.random_array((3000, 400), density=0.01, format="csr", rng=0)
    pca = PCA(3, prepare=[Normalize("l1"), Log1p(), Scale(clip=10)], solver="krylov")
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    actual = pca.fit_transform(X)
    monkeypatch.undo()
    assert_allclose(
        actual.var(0, ddof=1),
        compute_variances(apply_reference_steps(X.toarray(), pca.prepare))[:3],
        1e-7,
    )


def test_dispersion_is_measured_before_log1p(tmp_path):
    X = generate_counts(400, 300)
    select, subset = MostVariable(40, by="dispersion"), Select(slice(9, 280))
    expected = PCA(3, prepare=[subset, select, Log1p()]).fit(X).transform(X)
    steps = [Log1p(), subset, select]
    PCA(3, prepare=steps).fit(X).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    assert pca.prepare == steps
    assert_allclose(pca.transform(X), expected, atol=1e-9)
    with pytest.raises(ValueError, match="directly after Log1p"):
        PCA(3, prepare=[Log1p(), MostVariable(99), select]).fit(X)


@pytest.mark.parametrize("log_index", [1, 2])
def test_selected_genes_match_scanpy(log_index):
    sc = pytest.importorskip("scanpy")
    adata = sc.AnnData(sparse.csr_matrix(np.delete(generate_counts(400, 300), 5, 0).astype("f8")))
    steps = [Normalize("l1", to=1e4), MostVariable(60, by="dispersion"), Scale(clip=10)]
    steps.insert(log_index, Log1p())
    pca = PCA(3, prepare=steps).fit(adata)
    actual = pca.transform(adata)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=60, subset=True)
    assert list(pca.loadings().index) == list(adata.var_names)
    sc.pp.scale(adata := sc.AnnData(adata.X.toarray()), max_value=10)
    assert_fits(pca, adata.X)
    assert_allclose(actual, compute_scores(adata.X, 3), atol=1e-9)
    assert pca.n_passes_ == 2


def test_scores_match_scikit_allel():
    allel = pytest.importorskip("allel")
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.2, 0.8, (1500, 3))[:, np.arange(60) % 3]
    calls = rng.binomial(2, frequencies).astype("i1")
    expected = allel.pca(calls, 2, scaler="patterson")[0]
    actual = PCA(2, prepare=[Patterson()]).fit_transform(source(calls, samples=1))
    # scikit-allel scales in float16.
    assert_allclose(np.abs(actual), np.abs(expected), atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_normalize_is_scale_invariant(size):
    assert_fits(
        PCA(3, prepare=[Normalize()]).fit(generate_data() * size),
        apply_reference_steps(generate_data(), [Normalize()]),
    )


def test_moments_and_partial_fit_apply_steps(tmp_path):
    X, steps = generate_counts(), [Normalize(), Log1p(), Select(slice(2, 20))]
    pca = PCA(3, prepare=steps)
    for rows in np.split(X, [1, 3, 100]):
        pca.partial_fit(rows)
    assert_fits(pca, apply_reference_steps(X, steps))
    moments(X[:50], prepare=steps).save(tmp_path / "a.npz")
    total = Moments.load(tmp_path / "a.npz") + moments(X[50:], prepare=steps)
    assert_same_scores(PCA(3).fit(total), X, apply_reference_steps(X, steps))
    assert_fits(PCA(3, prepare=steps).fit(iter(np.split(X, 4))), apply_reference_steps(X, steps))


def test_feature_weight_covers_input_or_selected_features():
    X, weights = generate_data(), np.arange(1.0, 6)
    for feature_weight in (weights, weights[[0, 2, 4]]):
        pca = PCA(2, prepare=[Select([0, 2, 4])], feature_weight=feature_weight).fit(X)
        assert_allclose(pca.explained_variance_, compute_variances((X * weights)[:, ::2])[:2])


def test_fit_does_not_modify_input_or_steps():
    X = generate_counts().astype(float)
    pca = PCA(3, prepare=[Map(lambda X: np.sqrt(X, out=X)), *SINGLE_CELL_STEPS])
    assert clone(pca.fit(X)).prepare[1:] == SINGLE_CELL_STEPS
    assert_array_equal(X, generate_counts())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: PCA(prepare=[Scale()]).partial_fit(X), "Scale must see all rows"),
        (lambda X: PCA(prepare=[Scale()]).fit(X).partial_fit(X), "Scale must see all rows"),
        (lambda X: PCA(prepare=[TfIdf()]).fit(iter([X])), "callable"),
        (lambda X: moments(X, prepare=[MostVariable(3)]), "MostVariable must see all rows"),
        (lambda X: moments(X, prepare=[Log1p()]) + moments(X), "one has the steps"),
        (lambda X: PCA(prepare=[Log1p()]).fit(moments(X)), "same steps"),
        (lambda X: PCA(prepare=[Map(np.sqrt)]).fit(X).save("m.npz"), "Map step cannot be saved"),
        (lambda X: PCA(prepare=[Map(lambda X: X[1:])]).fit(X), "as many rows"),
        (lambda X: PCA(prepare=[Log1p()]).fit(X - 1), "-1 in row 0 is not above -1"),
        (lambda X: PCA(prepare=[Patterson()]).fit(X % 3 - 1), "nodata"),
        (lambda X: PCA(prepare=[Scale(1)]).fit(X).transform(X + np.inf), "infinite"),
        (lambda X: PCA(5, prepare=[MostVariable(3)]).fit(X), "at most 3"),
        (lambda X: PCA(prepare=["log1p"]).fit(X), "list of steps"),
        (lambda X: Normalize("max"), "'l1' or 'l2'"),
        (lambda X: Scale(clip=-1), "above 0"),
    ],
)
def test_invalid_usage_raises_value_error(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        call(generate_counts())
    assert not list(tmp_path.iterdir())
