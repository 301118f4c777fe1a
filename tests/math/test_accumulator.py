"""Every path through the accumulator gives the centered cross-products."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import center_columns, generate_gaussian
from scipy import sparse

from chunkpca._math.accumulator import Accumulator
from chunkpca._math.arrays import FLOAT32, FLOAT64
from chunkpca._math.moments import merge_moments
from chunkpca._math.scaling import Scaling


def compute_moments(values, dtype=FLOAT64, weights=None, diagonal_only=False):
    accumulator = Accumulator(values.shape[1], dtype=dtype, diagonal_only=diagonal_only)
    accumulator.add(values, weights, str)
    return accumulator.get_result()


@pytest.mark.parametrize("weights", [None, np.arange(1000) % 3])
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e12), (1e-60, 0)])
def test_float64_blocks_are_shifted_before_rounding(scale, offset, weights):
    X = generate_gaussian(1000, 4) * scale + offset
    rows = center_columns(X if weights is None else X.repeat(weights, axis=0))
    moments = compute_moments(X, FLOAT32, None if weights is None else 1.0 * weights)
    assert_allclose(moments.matrix, rows.T @ rows, atol=2e-3 * scale**2)


def test_float32_tiles_of_float64_blocks_preserve_precision():
    X = generate_gaussian(1000, 4) + 1e12
    [tile] = Scaling.from_moments(compute_moments(X), True, False, None).iter_tiles(X, FLOAT32)
    assert tile.values.dtype == FLOAT32
    assert_allclose(tile.to_centered(), center_columns(X), atol=1e-6)


@pytest.mark.parametrize("use_numba", [True, False])
@pytest.mark.parametrize("diagonal_only", [False, True])
@pytest.mark.parametrize("dtype", ["?", "f4", "g"])
def test_sparse_columns_of_mixed_density(monkeypatch, use_numba, diagonal_only, dtype):
    if use_numba:
        pytest.importorskip("numba")
    monkeypatch.setattr("chunkpca._math.sparse.is_numba_available", lambda: use_numba)
    rng = np.random.default_rng(0)
    densities = rng.permutation(np.r_[1, 1, 0, 0.9, 0.6, 0.4, np.full(194, 0.02)])
    X = ((rng.random((600, 200)) < densities) * rng.integers(100, 105, (600, 200))).astype(dtype)
    weights = np.arange(600) % 4
    rows = center_columns(X.repeat(weights, axis=0))
    expected = rows.T @ rows
    moments = compute_moments(sparse.csr_array(X), FLOAT64, 1.0 * weights, diagonal_only)
    assert_allclose(moments.matrix, expected.diagonal() if diagonal_only else expected, atol=1e-7)


@pytest.mark.parametrize("n_blocks", [1, 3, 6])
def test_dropped_rows_are_counted_per_missing_feature(n_blocks):
    X = generate_gaussian(12, 4)
    X[:, 3] = X[11] = X[:4, 0] = X[[1, 6], 1] = np.nan
    accumulators = [Accumulator(4, "drop") for _ in range(n_blocks)]
    for accumulator, block in zip(accumulators, np.split(X, n_blocks), strict=True):
        accumulator.add(block, None, str)
    moments = reduce(merge_moments, [accumulator.get_result() for accumulator in accumulators])
    assert (moments.n_rows, moments.n_dropped) == (6, 6)
    assert moments.missing_counts[moments.present].tolist() == [4, 2, 0]
