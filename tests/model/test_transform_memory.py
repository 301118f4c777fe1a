"""Applying a model stays within `memory`, for any shape of the input and of the result."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import generate_gaussian, write_zarr

from chunkpca import PCA, source

MEMORY = 8_000_000


@pytest.fixture(scope="module")
def X():
    return generate_gaussian(500, 6000)  # three times MEMORY


@pytest.fixture(scope="module")
def pca(X):
    return PCA(2).fit(X[:20]).set_params(memory=MEMORY, n_jobs=2)


def call_within_memory(call):
    call()  # Exclude the memory of first imports.
    tracemalloc.start()
    try:
        result = call()
        assert tracemalloc.get_traced_memory()[1] < MEMORY
    finally:
        tracemalloc.stop()
    return result


def write_or_sum_columns(method, data, out):
    result = method(data, out=out, overwrite=True)
    if out is not None:
        return result
    return result.sum(axis=0).compute(num_workers=2)


@pytest.mark.parametrize("out", [None, "r.npy", "r.zarr"])
@pytest.mark.parametrize("kind", ["npy", "dask", "csv"])
def test_blocks_are_sized_by_their_results(pca, tmp_path, kind, out):
    scores = generate_gaussian(500, 2)
    np.save(tmp_path / "s.npy", scores)
    np.savetxt(tmp_path / "s.csv", scores, delimiter=",", header="pca0,pca1", comments="")
    data = da.from_array(scores) if kind == "dask" else tmp_path / f"s.{kind}"
    actual = call_within_memory(
        lambda: write_or_sum_columns(pca.inverse_transform, data, out and tmp_path / out)
    )
    expected = scores @ pca.components_ + pca.mean_
    assert_allclose(actual, expected if out else expected.sum(axis=0), atol=1e-9)


@pytest.mark.parametrize("out", [None, "r.npy"])
@pytest.mark.parametrize("kind", ["zarr", "dask"])
@pytest.mark.parametrize("method", ["transform", "reconstruct"])
def test_column_chunked_input_stays_within_memory(pca, X, tmp_path, kind, method, out):
    data = write_zarr(tmp_path / "x.zarr", X, chunks=(500, 200), compressors=None)
    data = da.from_zarr(data) if kind == "dask" else data
    actual = call_within_memory(
        lambda: write_or_sum_columns(getattr(pca, method), data, out and tmp_path / out)
    )
    expected = (X - pca.mean_) @ pca.components_.T
    if method == "reconstruct":
        expected = expected @ pca.components_ + pca.mean_
    assert_allclose(actual, expected if out else expected.sum(axis=0), atol=1e-9)


@pytest.mark.parametrize("out", [None, "r.npy", "r.zarr", "r.nc"])
def test_blocks_with_several_sample_axes_are_split(pca, tmp_path, out):
    scores = generate_gaussian(7 * 31, 2).reshape(7, 31, 2)
    data = xr.DataArray(scores, dims=("y", "x", "component")).chunk(y=4, x=20)
    actual = pca.inverse_transform(source(data, features="component"), out=out and tmp_path / out)
    assert_allclose(
        actual.transpose("y", "x", ...), scores @ pca.components_ + pca.mean_, atol=1e-9
    )


def test_memory_error_reports_a_sufficient_limit(X, tmp_path):
    pca, store = PCA(2).fit(X[:20]), write_zarr(tmp_path / "x.zarr", X[:50], chunks=(50, 6000))
    with pytest.raises(MemoryError, match="`memory`") as error_info:
        pca.set_params(memory=1000).reconstruct(store)
    required_bytes = int(str(error_info.value).split("(")[1].split()[0].replace(",", ""))
    assert pca.set_params(memory=required_bytes).reconstruct(store).compute().shape == (50, 6000)
