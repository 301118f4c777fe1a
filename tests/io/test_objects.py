"""Objects in memory, and arrays of other packages."""

import tracemalloc
from io import StringIO

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data, generate_gaussian
from scipy import sparse

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset


class Sliceable:
    def __init__(self, values):
        self.values, self.shape, self.dtype, self.read_count = values, values.shape, values.dtype, 0

    def __getitem__(self, region):
        self.read_count += self.values[region].size
        return self.values[region]


def test_sliceable_object_is_read_lazily(B):
    data = Sliceable(B)
    PCA(2).plan(data)
    assert data.read_count <= 1
    assert_allclose(PCA(2).fit_transform(data), compute_scores(B, 2), atol=1e-9)


def test_masked_values_are_missing(tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    X = generate_data(60, 3)
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 62), file.createDimension("x", 3)
        variable = file.createVariable("v", "f8", ("time", "x"), fill_value=-999, chunksizes=(4, 3))
        variable[:60] = X
        assert_fits(PCA().fit(variable), X)
        assert_fits(PCA().fit(list(variable[:])), X)


def test_bfloat16_gives_float32_scores(B):
    narrow = B.astype(pytest.importorskip("ml_dtypes").bfloat16)
    pca = PCA(2).fit(narrow)
    assert_fits(pca, narrow.astype("f8"), rtol=1e-4)
    assert pca.transform(narrow).dtype == np.float32


def test_pydata_sparse_array_is_accepted(B):
    assert_fits(PCA().fit(pytest.importorskip("sparse").COO(B)), B)


@pytest.mark.parametrize("layout", ["csc", "coo", "unsorted", "transposed"])
def test_opening_sparse_matrix_does_not_copy_it(layout, monkeypatch):
    monkeypatch.setattr("chunkpca._formats.sparse.BLOCK_BYTES", 2**17)
    rows = sparse.random_array((20_000, 50), density=0.2, format="csr", rng=0)
    data = rows.tocoo() if layout == "coo" else rows.tocsc()
    if layout == "unsorted":
        data = data[np.arange(20_000)[::-1]]
        rows = data.tocsr()
    elif layout == "transposed":
        data = source(data.T, samples=1)
    tracemalloc.start()
    dataset = open_dataset(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.data.nbytes / 4
    blocks = [block.values for block in dataset.read_blocks()]
    assert len(blocks) > 10
    assert_array_equal(sparse.vstack(blocks).toarray(), rows.toarray())


def test_stream_results_keep_axes_of_each_item():
    images = [
        xr.DataArray(generate_gaussian(3, 5, 6, seed=index), dims=("band", "y", "x"))
        for index in range(2)
    ]
    pca = PCA(2).fit(source(iter(images), features="band"))
    for image, result in zip(images, pca.transform(iter(images)), strict=True):
        xr.testing.assert_allclose(result, pca.transform(image))


@pytest.mark.parametrize(
    "data", [None, object(), StringIO("a,b"), {"a": None}, [{"a": 1}], lambda: np.eye(3)]
)
def test_unsupported_object_error_lists_accepted_types(data):
    with pytest.raises(TypeError, match=r"Pass an array, a table|iterator of blocks"):
        PCA().fit(data)


@pytest.mark.parametrize(
    "option",
    [{"format": "csv"}, {"storage_options": {}}, {"join": "features"}, {"variable": ["a", "b"]}],
    ids=str,
)
def test_inapplicable_option_is_rejected(B, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        PCA().fit(source(B, **option))
