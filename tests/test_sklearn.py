"""Compatibility with scikit-learn's estimator API."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_data, generate_gaussian, generate_rotation, write_zarr
from sklearn import decomposition
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from chunkpca import PCA, source


@estimator_checks.parametrize_with_checks([PCA(), PCA(missing="mean", standardize=True)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
    ],
)
def test_set_output_and_feature_name_checks(check):
    pytest.importorskip("pyarrow")
    getattr(estimator_checks, check)("PCA", PCA())


@pytest.mark.parametrize("k", [2, 0.9, "mle", None])
def test_results_equal_scikit_learns_exact_solver(k):
    X = (generate_gaussian(300, 8) * [9, 5, 3, 1, 1, 1, 1, 1]) @ generate_rotation(8) + 4
    pca, reference = PCA(k).fit(X), decomposition.PCA(k, svd_solver="full").fit(X)
    for name in [name for name in vars(reference) if name.endswith("_")]:
        assert_allclose(getattr(pca, name), getattr(reference, name), atol=1e-9, err_msg=name)
    for name in ("transform", "score", "score_samples"):
        assert_allclose(getattr(pca, name)(X), getattr(reference, name)(X), atol=1e-9, err_msg=name)
    assert_allclose(pca.get_covariance(), reference.get_covariance(), atol=1e-9)
    assert_allclose(pca.get_precision(), reference.get_precision(), atol=1e-9)
    assert_array_equal(pca.get_feature_names_out(), reference.get_feature_names_out())


@pytest.mark.parametrize("seed", range(10))
def test_mle_equals_scikit_learns(seed):
    X = generate_gaussian(60, 12, seed=seed) * np.linspace(1 + seed / 2, 1, 12)
    assert PCA("mle").fit(X).n_components_ == decomposition.PCA("mle").fit(X).n_components_


def test_standardize_and_whiten_equal_a_pipeline():
    X = generate_data() @ generate_rotation(5)
    reference = make_pipeline(
        StandardScaler(), decomposition.PCA(3, whiten=True, svd_solver="full")
    )
    pca = PCA(3, standardize=True, whiten=True)
    scores = pca.fit_transform(X)
    assert_allclose(scores, reference.fit_transform(X), atol=1e-9)
    assert_allclose(pca.inverse_transform(scores), reference.inverse_transform(scores), atol=1e-9)


def test_incremental_attributes(B):
    pca, reference = PCA().partial_fit(B), decomposition.IncrementalPCA().partial_fit(B)
    assert pca.n_samples_seen_ == reference.n_samples_seen_
    assert_allclose(pca.var_, reference.var_)


def test_grid_search_over_a_pipeline(B):
    pipeline = make_pipeline(PCA(), LogisticRegression())
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}, cv=3).fit(B, B[:, 2] > 0)
    assert search.best_params_ == {"pca__n_components": 3}


def test_clone_and_pickle_between_partial_fits(B):
    pca = PCA(2).partial_fit(B[:10]).partial_fit(B[10:20])
    assert not hasattr(clone(pca), "components_")
    unpickled = pickle.loads(pickle.dumps(pca))
    assert_array_equal(
        unpickled.partial_fit(B[20:]).components_, pca.partial_fit(B[20:]).components_
    )


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_applies_only_to_arrays_in_memory(B, tmp_path, library):
    frames, pandas = pytest.importorskip(library), pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    pca = clone(PCA(2).set_output(transform=library))
    assert isinstance(pca.fit_transform(B), frames.DataFrame)
    assert [block.shape for block in pca.transform(iter([B, B]))] == [(len(B), 2)] * 2
    assert hasattr(pca.transform(write_zarr(tmp_path / "x.zarr", B)), "compute")
    assert not isinstance(pca.transform(B, out=tmp_path / "s.npy"), frames.DataFrame)
    with_passthrough = pca.transform(source(pandas.DataFrame(B).assign(id=1), keep="id"))
    assert list(with_passthrough.columns) == ["id", "pca0", "pca1"]


def test_transform_rejects_an_unknown_missing_policy(B):
    with pytest.raises(ValueError, match="`missing` must be one of"):
        PCA(2).fit(B).transform(B, missing="zero")
