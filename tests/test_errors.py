"""Invalid input raises an error that names the cause, and has no side effects."""

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from oracle import generate_data, write_zarr
from sklearn.exceptions import NotFittedError

from chunkpca import PCA, source


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.arange(5.0), "1-D"),
        (np.ones((4, 3, 2)), "3 dimensions.*samples="),
        (np.ones((1, 3)), "at least 2 rows"),
        (np.ones((0, 3)), "at least 2 rows"),
        (np.ones((5, 0)), "0 feature"),
        (np.full((5, 2), np.nan), "at least 2 rows"),
        (iter([np.ones((1, 3))]), "at least 2 rows"),
        (iter([]), "no block"),
        (iter([np.ones((4, 3)), np.ones((4, 2))]), "Block 1.* has 2 features instead of 3"),
        ([np.ones((4, 3)), np.ones((4, 2))], "Block 1.* has 2 features instead of 3"),
        (np.array([["a", "b"], ["c", "d"]]), "text"),
        (np.array([[1, "b"], [2, "d"]], object), "text"),
        (np.zeros((3, 2), "datetime64[s]"), "datetime64"),
        (da.ones((4, 2), dtype=complex), "Complex"),
        ([[1, 2], [3, np.inf], [5, 6]], "infinite value .* row 1, feature 1"),
        ([[1e200, 2], [3, 4], [5, 6]], "overflow"),
        (source(np.ones((4, 3)), columns=[3]), "3 features"),
        (source(np.ones((4, 3)), columns=["a"]), "no feature names"),
        (source(np.ones((4, 3)), exclude=[True]), "1 entries for 3"),
        (source(np.ones((4, 3)), keep="id"), "table"),
        (source(np.ones((4, 3, 2)), features="band"), "no axis 'band'"),
    ],
)
def test_invalid_data_raises(data, message):
    with pytest.raises(ValueError, match=message):
        PCA().fit(data)


@pytest.mark.parametrize(
    "option",
    [
        {"n_components": -1},
        {"n_components": 1.0},
        {"n_components": True},
        {"n_components": "all"},
        {"standardize": "yes"},
        {"missing": "skip"},
        {"solver": "randomized"},
        {"rtol": 0},
        {"memory": "lots"},
        {"n_jobs": 0},
        {"feature_weight": [1, 2]},
        {"feature_weight": [1, 1, 1, 1, -1]},
        {"feature_weight": "coslat"},
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_the_error(B, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        PCA(**option).fit(B)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "-1.0 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([1, 1], "one weight per row"),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, lambda X: iter([X])])
def test_invalid_sample_weights_raise(weights, message, wrap):
    with pytest.raises(ValueError, match=message):
        PCA().fit(wrap(np.eye(3)), sample_weight=weights)


def test_too_many_components_raise(B):
    with pytest.raises(ValueError, match="at most 5"):
        PCA(6).fit(B)
    with pytest.raises(ValueError, match="at most 3"):
        PCA(4).fit(iter([B[:3]]))


def test_missing_or_unrecognized_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"typo\.zarr"):
        PCA().fit(tmp_path / "typo.zarr")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        PCA().fit(str(tmp_path / "*.npy"))
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.doc").touch()
    with pytest.raises(ValueError, match="known format"):
        PCA().fit(tmp_path / "notes.doc")


def test_error_for_a_zarr_group_lists_its_arrays(B, tmp_path):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w")
    group["a"], group["b"] = B, B
    with pytest.raises(ValueError, match="'a', 'b' with `variable`"):
        PCA().fit(tmp_path / "g.zarr")


def test_missing_value_error_names_the_file_and_row(B, tmp_path):
    B[1207, 4] = np.nan
    np.save(tmp_path / "a.npy", B[:1200])
    np.save(tmp_path / "b.npy", B[1200:])
    location = r"row 1207 \(row 7 of .*b\.npy\), feature 4"
    with pytest.raises(ValueError, match=location):
        PCA().fit(tmp_path)
    with pytest.raises(ValueError, match=location):
        PCA().fit(generate_data()).transform(tmp_path).compute()


def test_wrong_feature_count_raises_before_reading(B, tmp_path):
    with pytest.raises(ValueError, match=r"4 features, .* expecting 5"):
        PCA().fit(B).transform(write_zarr(tmp_path / "x.zarr", B[:, :4]))
    with pytest.raises(ValueError, match="5 columns, but there are 2 components"):
        PCA(2).fit(B).inverse_transform(B)


def test_fit_transform_rejects_an_iterator_without_consuming_it(B):
    blocks = iter(np.split(B, 4))
    with pytest.raises(ValueError, match="callable"):
        PCA().fit_transform(blocks)
    assert len(list(blocks)) == 4


def test_unfitted_transform_raises(B):
    with pytest.raises(NotFittedError):
        PCA().transform(B)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "invalid_rows", [[[1, 2, np.nan, 4, 5], [1, 2, 3, 4, 5]], np.full((2, 5), np.inf)]
)
def test_failed_call_leaves_the_estimator_unchanged(B, method, invalid_rows):
    pca, reference = (PCA(2).partial_fit(B[:50]).partial_fit(B[50:60]) for _ in range(2))
    with pytest.raises(ValueError, match="value"):
        getattr(pca, method)(invalid_rows)
    assert_array_equal(pca.partial_fit(B).components_, reference.partial_fit(B).components_)


def test_unsupported_format_error_names_a_reader(tmp_path):
    (tmp_path / "survey.dta").touch()
    with pytest.raises(ValueError, match="read_stata"):
        PCA().fit(tmp_path / "survey.dta")


def test_output_cannot_overwrite_the_sample_weights(tmp_path):
    X, path = np.abs(generate_data(50, 3)), tmp_path / "weights.npy"
    weights = np.array(PCA(1, center=False).fit_transform(X, out=path))
    with pytest.raises(ValueError, match="overlaps the input"):
        PCA(2).fit_transform(X, sample_weight=path, out=path, overwrite=True)
    assert_array_equal(np.load(path), weights)
