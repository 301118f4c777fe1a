"""The kernels of every representation agree with NumPy on the equivalent dense matrix."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import center_columns, generate_gaussian
from scipy import sparse

from chunkpca._math import kernels as kernels_module
from chunkpca._math.accumulator import Accumulator
from chunkpca._math.arrays import FLOAT32, FLOAT64
from chunkpca._math.kernels import (
    Kernels,
    concatenate_columns,
    concatenate_rows,
    get_kernels,
    to_dense,
)
from chunkpca._math.scaling import Scaling
from chunkpca._math.sparse import OffsetSparse

N, D = 300, 20
LEFT_FACTORS = {
    "offset by ones": np.ones((N, 1)),
    "offset by covariates": generate_gaussian(N, 2, seed=3),
    "offset by groups": sparse.csr_array(np.eye(3)[np.arange(N) % 3]),
}
SPARSE_REPRESENTATIONS = ["csr", *LEFT_FACTORS]
REPRESENTATIONS = ["dense", "minimal", *SPARSE_REPRESENTATIONS]


@dataclass
class Negated:
    """A representation whose back end implements only the required methods."""

    stored: np.ndarray
    shape = property(lambda self: self.stored.shape)
    dtype = property(lambda self: self.stored.dtype)
    nbytes = property(lambda self: self.stored.nbytes)

    def __getitem__(self, rows):
        return Negated(self.stored[rows])


class NegatedKernels(Kernels):
    def to_dense(self):
        return -self.values.stored


@pytest.fixture(autouse=True)
def register_minimal_backend(monkeypatch):
    key = f"{__name__.partition('.')[0]}.Negated"
    monkeypatch.setitem(kernels_module._BACKENDS, key, f"{__name__}:NegatedKernels")


def create_matrix(representation):
    """Return a matrix in `representation` and as an array. An offset cancels in column 0."""
    X = generate_gaussian(N, D) * (generate_gaussian(N, D, seed=2) > 1.5)
    if representation not in LEFT_FACTORS:
        matrices = {"dense": X.copy(), "minimal": Negated(-X), "csr": sparse.csr_array(X)}
        return matrices[representation], X
    left = LEFT_FACTORS[representation]
    right = generate_gaussian(left.shape[1], D, seed=1)
    right[:, 0] *= 1e6
    X[:, 0] -= left @ right[:, 0]
    return OffsetSparse(sparse.csr_array(X), left, right), X + left @ right


def compute_moments(values, weights=None, diagonal_only=False):
    accumulator = Accumulator(D, diagonal_only=diagonal_only)
    accumulator.add(values, weights, str)
    return accumulator.get_result()


def assert_matrix_close(values, expected):
    assert_allclose(to_dense(values), expected, atol=1e-9)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_selection_and_concatenation(representation):
    values, X = create_matrix(representation)
    kernels, index = get_kernels(values), np.array([7, 2, 3])
    assert (values.shape, values.dtype) == (X.shape, X.dtype)
    assert (kernels.nbytes < X.nbytes) == kernels.is_sparse
    assert_matrix_close(values[10:20], X[10:20])
    assert_matrix_close(kernels.slice_rows(slice(10, 20)), X[10:20])
    selected = get_kernels(values[index]).select_columns(index)
    assert_allclose(to_dense(selected), X[np.ix_(index, index)])
    assert_matrix_close(concatenate_columns([*kernels.split_columns(np.s_[:7, 7:D])]), X)
    assert_matrix_close(concatenate_rows([values[:9], values[9:]]), X)
    assert_matrix_close(concatenate_rows([values[:9], X[9:]]), X)


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_products_and_low_rank_updates(representation):
    values, X = create_matrix(representation)
    kernels, left, right = get_kernels(values), generate_gaussian(N, 2), generate_gaussian(2, D)
    mask = np.arange(D) % 3 == 1
    assert_allclose(kernels.multiply(right.T), X @ right.T, atol=1e-7)
    assert_allclose(kernels.multiply_transposed(left), X.T @ left, atol=1e-7)
    assert_allclose(kernels.multiply_transposed(sparse.csr_array(left)), X.T @ left, atol=1e-7)
    assert_matrix_close(kernels.add_low_rank(left, right), X + left @ right)
    assert_matrix_close(kernels.replace_columns(mask, left, right), np.where(mask, left @ right, X))
    assert_matrix_close(values, X)


@pytest.mark.parametrize("representation", ["dense", "minimal", "csr"])
def test_elementwise_arithmetic(representation):
    values, X = create_matrix(representation)
    kernels, row_factors, column_factors = get_kernels(values), np.arange(N), np.arange(D)
    entries = kernels.entries * kernels.broadcast_rows(row_factors)
    entries *= kernels.broadcast_columns(column_factors)
    assert_matrix_close(kernels.with_entries(entries), X * np.outer(row_factors, column_factors))
    assert_allclose(kernels.sum_rows(kernels.entries), X.sum(axis=1), atol=1e-12)
    assert_allclose(kernels.sum_row_squares(), (X**2).sum(axis=1))
    inserted = kernels.insert_columns(np.arange(D + 1) == 4)
    assert_matrix_close(inserted, np.insert(X, 4, 0 if kernels.is_sparse else np.nan, axis=1))


@pytest.mark.parametrize("diagonal_only", [False, True])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_moments_match_dense_rows(representation, diagonal_only):
    values, X = create_matrix(representation)
    weights = np.arange(N) % 4
    repeated = X.repeat(weights, axis=0)
    expected = center_columns(repeated).T @ center_columns(repeated)
    moments = compute_moments(values, weights * 1.0, diagonal_only)
    assert_allclose(moments.mean, repeated.mean(0), atol=1e-9)
    assert_allclose(moments.matrix, expected.diagonal() if diagonal_only else expected, atol=1e-7)


@pytest.mark.parametrize(("dtype", "atol"), [(FLOAT32, 1e-4), (FLOAT64, 1e-8)])
@pytest.mark.parametrize("representation", SPARSE_REPRESENTATIONS)
def test_centered_tiles_stay_sparse_without_cancellation(representation, dtype, atol):
    values, X = create_matrix(representation)
    [tile] = Scaling.from_moments(compute_moments(X), True, False, None).iter_tiles(values, dtype)
    assert getattr(tile.values, "sparse", tile.values).nnz < X.size / 4
    right, left = generate_gaussian(D, 3).astype(dtype), generate_gaussian(3, N).astype(dtype)
    assert_allclose(tile.multiply(right), center_columns(X) @ right, atol=atol)
    assert_allclose(tile.premultiply(left), left @ center_columns(X), atol=atol)
    assert_allclose(tile.to_centered(), center_columns(X), atol=atol)


@pytest.mark.parametrize("representation", LEFT_FACTORS)
def test_nan_in_offset_is_a_missing_value(representation):
    values, _ = create_matrix(representation)
    values.right[:, 4] = np.nan
    assert np.flatnonzero(~compute_moments(values).present).tolist() == [4]


@pytest.mark.parametrize("width", [1, 8, 13, 80])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_compiled_product_matches_numpy(monkeypatch, width, dtype, transposed):
    pytest.importorskip("numba")
    monkeypatch.setattr("chunkpca._math.sparse._MIN_JIT_MULTIPLICATIONS", 0)
    rng = np.random.default_rng(0)
    # Small integers multiply exactly. The rows span several panels, and some are empty.
    X = rng.integers(-4, 5, (30, 20_000)) * (rng.random((30, 20_000)) < 0.02)
    X[[0, 7, -1]] = 0
    factor = X.T if transposed else X
    matrix = np.asfortranarray(rng.integers(-4, 5, (factor.shape[1], width)), dtype)
    kernels = get_kernels(sparse.csr_array(X.astype(dtype)))
    multiply = kernels.multiply_transposed if transposed else kernels.multiply
    actual = multiply(matrix, use_jit=True)
    assert actual.dtype == dtype
    assert_array_equal(actual, factor @ matrix)


def test_compilation_without_writable_cache():
    pytest.importorskip("numba")
    from chunkpca._math.simd import _compile

    # A function without a source file has no cache directory either.
    scope = {}
    exec("def double(out): out *= 2", scope)
    out = np.ones(2)
    _compile(scope["double"])(out)
    assert out.tolist() == [2, 2]


def test_unknown_representation_raises_type_error():
    with pytest.raises(TypeError, match="expected one of"):
        get_kernels([[1.0]])
