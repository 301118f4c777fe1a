"""`.npz` inputs, compared with `numpy.load` and `scipy.sparse.load_npz`."""

import tracemalloc

import numpy as np
import pytest
from conformance import Conformance, as_rows
from numpy.testing import assert_array_equal
from oracle import assert_fits, generate_gaussian
from scipy import sparse

from chunkpca import PCA, moments, source
from chunkpca._formats import npz

SAVERS = {
    "dense": lambda path, X: np.savez(path, X),
    "compressed": lambda path, X: np.savez_compressed(path, np.asfortranarray(X)),
    "csr": lambda path, X: sparse.save_npz(path, sparse.csr_array(X), compressed=False),
    "compressed csc": lambda path, X: sparse.save_npz(path, sparse.csc_matrix(X)),
    "coo": lambda path, X: sparse.save_npz(path, sparse.coo_array(X)),
}


def write_npz(directory, X, kind):
    SAVERS[kind](directory / "x.npz", X)
    return directory / "x.npz"


class TestConformance(Conformance):
    @pytest.fixture(params=["dense", "compressed", "csr", "compressed csc"])
    def stored(self, request, tmp_path):
        return lambda X: write_npz(tmp_path, X, request.param)


@pytest.mark.parametrize("kind", SAVERS)
def test_values_match_numpy_and_scipy(tmp_path, kind):
    path = write_npz(
        tmp_path, np.where(generate_gaussian(50, 7) > 0, generate_gaussian(50, 7, seed=1), 0), kind
    )
    is_dense = kind in ("dense", "compressed")
    expected = np.load(path)["arr_0"] if is_dense else sparse.load_npz(path).toarray()
    assert_array_equal(as_rows(path), expected)
    assert_array_equal(as_rows(source(path, samples=1)), expected.T)


def test_several_arrays_require_variable(B, tmp_path):
    np.savez(path := tmp_path / "x.npz", labels=np.array([None]), rows=B)
    with pytest.raises(ValueError, match="Choose one of 'labels', 'rows' with `variable`"):
        PCA().fit(path)
    with pytest.raises(ValueError, match="Python objects"):
        PCA().fit(source(path, variable="labels"))
    assert_fits(PCA().fit(source(path, variable="rows")), B)


def test_model_and_moments_files_are_rejected_as_input(B, tmp_path):
    (pca := PCA().fit(B)).save(tmp_path / "model.npz")
    moments(B).save(tmp_path / "moments.npz")
    for name in ("model", "moments"):
        with pytest.raises(ValueError, match="not rows of data"):
            pca.transform(tmp_path / f"{name}.npz")


def test_large_coo_matrix_is_rejected(B, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_MAX_LOADED_BYTES", 1000)
    with pytest.raises(ValueError, match=r"large COO matrix.*tocsr"):
        PCA().fit(write_npz(tmp_path, B, "coo"))


def test_compressed_array_is_not_loaded_into_memory(tmp_path):
    X = np.tile(generate_gaussian(100, 50), (2000, 1))
    np.savez_compressed(path := tmp_path / "x.npz", X)
    tracemalloc.start()
    result = moments(path, n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.count == len(X)
    assert peak_bytes < X.nbytes / 2
