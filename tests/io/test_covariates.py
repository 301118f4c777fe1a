"""Covariates, weight columns and absent features."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from oracle import assert_fits, generate_data, generate_gaussian
from scipy import sparse

from chunkpca import PCA, source
from chunkpca._data.block import BLOCK_BYTES
from chunkpca._data.covariates import DATE_PARTS
from chunkpca._data.schema import create_column_axes
from chunkpca._io.opening import open_dataset
from chunkpca._math.kernels import get_kernels


def read_covariate(dataset, name):
    return np.concatenate([block.covariates[name] for block in dataset.read_blocks()])


@pytest.mark.parametrize("calendar", ["standard", "360_day", "noleap"])
@pytest.mark.parametrize("wrap", [lambda x: [x[:9], x[9:]], lambda x: lambda: iter([x[:9], x[9:]])])
def test_date_parts_match_xarray(calendar, wrap):
    time = xr.date_range("1969-11-01", periods=40, freq="24011min", calendar=calendar)
    field = xr.DataArray(generate_gaussian(40, 3), {"time": time}, ("time", "x"))
    names = [f"time.{date_part}" for date_part in DATE_PARTS]
    dataset = open_dataset(wrap(field), covariate_names=names)
    for name in names:
        expected = (field["time.month"] + 2) // 3 if name == "time.quarter" else field[name]
        assert_array_equal(read_covariate(dataset, name), expected)


def test_region_has_covariates_of_its_rows():
    field = xr.DataArray(
        generate_gaussian(4, 5, 3), {"y": list("abcd"), "x": np.arange(5)}, ("y", "x", "f")
    )
    dataset = open_dataset(source(field, features="f"), covariate_names=["y", "x"])
    [block] = dataset.read_blocks(
        [dataset.create_partition((slice(1, 3), slice(2, 5)), slice(0, 3))]
    )
    assert block.covariates["y"].tolist() == list("bbbccc")
    assert block.covariates["x"].tolist() == [2, 3, 4, 2, 3, 4]
    with pytest.raises(ValueError, match=r"no column or coordinate 'z'.*'y', 'x'"):
        open_dataset(source(field, features="f"), covariate_names=["z"])
    with pytest.raises(ValueError, match="not dates"):
        open_dataset(source(field, features="f"), covariate_names=["x.month"])


@pytest.mark.parametrize("solver", ["covariance", "krylov", "gram"])
@pytest.mark.parametrize("dtype", [int, bool])
@pytest.mark.parametrize("kind", ["field", "frame"])
def test_weight_column_equals_repeated_rows(solver, dtype, kind):
    X, weights = generate_data(60), (np.arange(60) % 3).astype(dtype)
    data = unweighted = pd.DataFrame(X, columns=list("abcde"))
    data = data.assign(w=weights)
    if kind == "field":
        unweighted = xr.DataArray(X, dims=("row", "x"))
        data = unweighted.assign_coords(w=("row", weights))
    pca = PCA(2, solver=solver).fit(source(data, weight="w"))
    assert_fits(pca, X.repeat(weights, axis=0), rtol=1e-6)
    assert len(pca.transform(source(unweighted, weight="w"))) == 60


def test_invalid_weight_column_is_rejected():
    field = xr.DataArray(generate_data(3), {"w": ("row", [1, -2, 1])}, ("row", "x"))
    with pytest.raises(ValueError, match=r"'w' is -2\.0 at row 1"):
        PCA().fit(source(field, weight="w"))
    with pytest.raises(ValueError, match="no column or coordinate 'v'"):
        PCA().fit(source(field, weight="v"))
    with pytest.raises(ValueError, match="one of them"):
        PCA().fit(source(field, weight="w"), sample_weight=[1, 1, 1])


def test_inserting_absent_features_keeps_blocks_small():
    anndata = pytest.importorskip("anndata")
    names = [f"gene{index}" for index in range(2000)]
    cells = anndata.AnnData(
        sparse.csr_array(generate_data(3000, 3)),
        var=pd.DataFrame(index=["gene7", "other", "gene2"]),
    )
    dataset = open_dataset(
        cells, expected_features=create_column_axes(2000, names), allow_absent=True
    )
    blocks = [block.values for block in dataset.read_blocks()]
    assert max(get_kernels(values).nbytes for values in blocks) < 1.5 * BLOCK_BYTES
    expected = np.zeros((3000, 2000))
    expected[:, [7, 2]] = generate_data(3000, 3)[:, [0, 2]]
    assert_array_equal(sparse.vstack(blocks).toarray(), expected)
