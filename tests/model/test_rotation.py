"""Truncated and rotated models, scores of unit length, and the affine form."""

import json

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_gaussian
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_array
from sklearn.decomposition import PCA as SklearnPCA

from chunkpca import PCA, moments, source, steps

X = (
    generate_gaussian(300, 4) @ generate_gaussian(4, 9, seed=1)
    + 0.3 * generate_gaussian(300, 9, seed=2)
    + 2
)
OPTIONS = {
    "plain": {},
    "whiten": {"whiten": True},
    "uncentered": {"center": False},
    "scaled": {"standardize": True, "feature_weight": np.arange(9.0)},
}
CHANGES = {
    "truncated": lambda pca: pca.truncate(2),
    "varimax": lambda pca: pca.rotate("varimax"),
    "procrustes": lambda pca: pca.rotate(to=PCA(4).fit(X[:30] + 1)),
}
parametrize_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
parametrize_changes = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@parametrize_options
def test_truncating_equals_fitting_fewer(options):
    full, fewer = PCA(6, **options).fit(X), PCA(2, **options).fit(X)
    truncated = full.truncate(2)
    assert (truncated.n_components, truncated.n_components_, full.n_components_) == (2, 2, 6)
    for method in ("transform", "outliers", "score_samples"):
        assert_allclose(getattr(truncated, method)(X), getattr(fewer, method)(X), atol=1e-8)
    assert_allclose(truncated.control_limits(), fewer.control_limits())


@pytest.mark.parametrize("count", [-1, 5, 0.5, True])
def test_invalid_truncation_raises(count):
    with pytest.raises(ValueError, match="from 0 to 4"):
        PCA(4).fit(X).truncate(count)


def test_varimax_equals_that_of_xeofs():
    xeofs, xr = pytest.importorskip("xeofs"), pytest.importorskip("xarray")
    field = xr.DataArray(X, {"time": np.arange(300), "x": np.arange(9)})
    plain = xeofs.single.EOF(4, solver="full").fit(field, "time")
    reference = xeofs.single.EOFRotator(4, rtol=1e-14).fit(plain)
    pca = PCA(4).fit(source(field, samples="time")).rotate("varimax")
    assert_allclose(pca.explained_variance_, reference.explained_variance(), rtol=1e-5)
    assert_allclose(pca.components_, reference.components().transpose("mode", "x"), atol=1e-5)
    assert_allclose(pca.transform(field), reference.scores().transpose("time", "mode"), atol=1e-4)


@parametrize_options
@pytest.mark.parametrize("name", ["varimax", "procrustes"])
def test_rotation_preserves_the_subspace(options, name):
    pca = PCA(4, **options).fit(X)
    rotated = CHANGES[name](pca)
    assert_array_equal(rotated.reconstruct(X), pca.reconstruct(X))
    assert_array_equal(rotated.outliers(X), pca.outliers(X))
    assert_allclose(rotated.inverse_transform(rotated.transform(X)), pca.reconstruct(X), atol=1e-9)
    assert_allclose(rotated.explained_variance_.sum(), pca.explained_variance_.sum())
    assert_allclose(rotated.rotate("varimax").transform(X), pca.rotate("varimax").transform(X))


@pytest.mark.parametrize("n_features", [2, 3, 4])
def test_varimax_of_few_features_finds_the_best_angle(n_features):
    def compute_criterion(loadings):
        rows = loadings / np.linalg.norm(loadings, axis=0)
        return (rows**2).var(axis=1).sum()

    angles = np.linspace(0, np.pi / 2, 400)
    matrices = [np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]]) for a in angles]
    for seed in range(10):
        random = np.random.default_rng(seed)
        pca = PCA(2).fit(random.normal(size=(30, 4)) @ random.normal(size=(4, n_features)))
        best = max(compute_criterion(matrix @ pca.loadings("regression")) for matrix in matrices)
        assert compute_criterion(pca.rotate("varimax").loadings("regression")) > best - 1e-8


def test_procrustes_accounts_for_the_scale_step_of_each_model():
    old, new = (PCA(3, prepare=[steps.Scale()]).fit(rows) for rows in (1.5 * X[:40] + 1, X))
    scores, target_scores = new.transform(X), old.transform(X)
    expected = scores @ orthogonal_procrustes(scores, target_scores)[0] + target_scores.mean(0)
    assert_allclose(new.rotate(to=old).transform(X), expected, atol=1e-8)


def test_varimax_excludes_zero_variance_components_and_features():
    rows = np.c_[X[:, :3], X[:, 0] + X[:, 1], np.ones(300), np.full(300, np.nan)]
    rotated = PCA(5).fit(rows).rotate("varimax")
    expected = PCA(3).fit(rows[:, :4]).rotate("varimax").transform(rows[:, :4])
    assert_allclose(rotated.transform(rows), np.c_[expected, np.zeros((300, 2))], atol=1e-8)


@parametrize_options
def test_procrustes_equals_that_of_the_scores(options):
    old = PCA(4, **options).fit(X[:50] * np.linspace(1, 2, 9) + 0.5).rotate("varimax")
    new = PCA(4, **options).fit(X)
    scores, target_scores = new.transform(X), old.transform(X)
    expected = scores @ orthogonal_procrustes(scores, target_scores)[
        0
    ] + new.center * target_scores.mean(0)
    assert_allclose(new.rotate(to=old).transform(X), expected, atol=1e-8)


def test_update_from_saved_moments_rotates_like_a_direct_fit(tmp_path):
    options = {"prepare": [steps.Normalize()], "center": False, "unit_length": True}
    PCA(4, **options).fit(X[:280]).rotate("varimax").save(tmp_path / "m.npz")
    old = PCA.load(tmp_path / "m.npz")
    total = old.moments_ + moments(X[280:], prepare=old.prepare)
    new, direct = PCA(4, **options).fit(total), PCA(4, **options).fit(X)
    assert_allclose(new.rotate(to=old).transform(X), direct.rotate(to=old).transform(X), atol=1e-9)


def test_invalid_rotations_raise():
    pca = PCA(4).fit(X)
    for arguments, message in [
        ({"method": "promax"}, "'varimax'"),
        ({"method": "varimax", "to": pca}, "not both"),
        ({"to": pca.truncate(2)}, "truncate"),
        ({"to": PCA(4, prepare=[steps.Normalize()]).fit(X)}, "other steps"),
        ({"to": PCA(4).fit(X[:, 1:])}, "8 features instead of 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            pca.rotate(**arguments)
    with pytest.raises(ValueError, match="Truncate first"):
        pca.rotate("varimax").truncate(2)


@parametrize_changes
def test_partial_fit_of_a_derived_model_raises_with_a_remedy(change, tmp_path):
    changed = change(PCA(4).fit(X[:200]))
    changed.save(tmp_path / "m.npz")
    for pca in (changed, PCA.load(tmp_path / "m.npz")):
        with pytest.raises(ValueError, match=r"moments_ \+ moments"):
            pca.partial_fit(X[200:])
        oracle.assert_fits(PCA(4).fit(pca.moments_ + moments(X[200:])), X)


@parametrize_options
@parametrize_changes
def test_derived_model_matches_its_affine_form_and_its_file(options, change, tmp_path):
    pca = change(PCA(4, **options).fit(X))
    scores, (W, b) = pca.transform(X), pca.affine()
    assert_allclose(X @ W.T + b, scores, atol=1e-10)
    assert_allclose(pca.transform(csr_array(X)), scores, atol=1e-10)
    pca.save(tmp_path / "m.npz", moments=False)
    assert_array_equal(PCA.load(tmp_path / "m.npz").transform(X), scores)
    with np.load(tmp_path / "m.npz") as file:
        assert "moments_matrix" not in file
        header = json.loads(file["header"].tobytes())
        rows = (X - file["mean"] * header["center"]) / file["scale"] * file["feature_weight"]
        plain = rows @ file["components"].T / np.sqrt(file["variances"]) ** header["whiten"]
        if "rotation_matrix" in file:
            plain = plain @ file["rotation_matrix"] + file["rotation_offset"]
    assert_allclose(plain, scores, atol=1e-10)


def test_model_saved_without_moments_cannot_be_updated(tmp_path):
    PCA(2).fit(X).save(tmp_path / "m.npz", moments=False)
    with pytest.raises(ValueError, match="saved without its moments"):
        PCA.load(tmp_path / "m.npz").partial_fit(X)


@parametrize_options
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_unit_length(options, dtype, tmp_path):
    rows = X.astype(dtype)
    plain, unit = (PCA(3, unit_length=flag, **options).fit(rows) for flag in (False, True))
    unit.save(tmp_path / "m.npz")
    scores = plain.transform(rows)
    expected = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    assert_allclose(PCA.load(tmp_path / "m.npz").transform(rows), expected, atol=1e-5)
    assert_array_equal(unit.reconstruct(rows), plain.reconstruct(rows))
    assert_array_equal(unit.outliers(rows), plain.outliers(rows))
    with pytest.raises(ValueError, match="norms are lost"):
        unit.inverse_transform(scores)


@pytest.mark.parametrize("options", [{"whiten": True}, {"unit_length": True}], ids=str)
def test_scores_from_the_fit_equal_those_of_a_pass(tmp_path, options):
    store, pca = oracle.write_zarr(tmp_path / "x.zarr", X.T), PCA(3, solver="gram", **options)
    assert_allclose(pca.fit_transform(store), pca.transform(X.T), atol=1e-9)


@pytest.mark.parametrize("out", [None, "scores.npy", "scores.zarr"])
@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_scores_from_the_fit_are_returned_lazily_or_written(tmp_path, name, out):
    np.save(tmp_path / "x.npy", X.T)
    np.savetxt(tmp_path / "x.csv", X.T, delimiter=",")
    scores = PCA(3, solver="gram").fit_transform(tmp_path / name, out=out and tmp_path / out)
    assert type(scores) is not np.ndarray
    assert_allclose(scores, oracle.compute_scores(X.T, 3), atol=1e-9)


def test_unit_length_preserves_zero_rows_and_dropped_rows():
    pca = PCA(2, center=False, unit_length=True, missing="drop").fit(X)
    rows = np.zeros((2, 9))
    rows[1, 4] = np.nan
    assert_array_equal(pca.transform(rows), [[0, 0], [np.nan, np.nan]])


def test_missing_value_in_a_zero_weight_feature_raises():
    pca, rows = PCA(2, feature_weight=np.arange(9.0)).fit(X), X.copy()
    rows[7, 0] = np.nan
    with pytest.raises(ValueError, match="row 7, feature 0"):
        pca.transform(rows)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_no_components_give_the_null_model(solver, tmp_path):
    PCA(0, solver=solver).fit(X).save(tmp_path / "m.npz")
    pca = PCA.load(tmp_path / "m.npz")
    assert pca.score(X) == pytest.approx(SklearnPCA(0).fit(X).score(X))
    assert pca.transform(X).shape == (300, 0)
    assert_allclose(pca.reconstruct(X), np.tile(X.mean(0), (300, 1)))
    assert_allclose(pca.outliers(X)[:, 1], np.square(oracle.center_columns(X)).sum(1))
    assert repr(pca.summary()).startswith("component")


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_parallel_analysis_selects_the_component_count(solver):
    rows = generate_gaussian(400, 3) @ generate_gaussian(3, 60, seed=1) + generate_gaussian(
        400, 60, seed=2
    )
    assert PCA("parallel", standardize=True, solver=solver).fit(rows).n_components_ == 3


@pytest.mark.parametrize("indices", [[0, 1], [3, 1], 2], ids=str)
def test_inverse_transform_of_a_subset_of_components(indices):
    xr = pytest.importorskip("xarray")
    field = xr.DataArray(X.reshape(300, 3, 3), dims=("time", "y", "x"))
    pca = PCA(4).fit(source(field, samples="time"))
    actual = pca.inverse_transform(pca.transform(field).isel(component=indices))
    axes = oracle.compute_components(X)[np.atleast_1d(indices)]
    assert_allclose(
        actual.values.reshape(X.shape), oracle.center_columns(X) @ axes.T @ axes + X.mean(0)
    )
