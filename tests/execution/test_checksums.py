"""A fit raises if the values of its input differ between passes, and only then."""

import itertools

import dask.array as da
import numpy as np
import pytest
from oracle import assert_fits, generate_data, generate_gaussian, generate_rotation
from scipy import sparse

from chunkpca import PCA, source, steps
from chunkpca._data.block import Block, create_full_region, split_region
from chunkpca._execution.checksum import HashBlock, run_with_checksum

CHANGED = "changed between two passes"


def set_one_entry(X):
    X = X.copy()
    X[701, 3] = np.nextafter(X[701, 3], np.inf)
    return X


def reverse_one_column(X):
    return np.column_stack([X[::-1, 0], X[:, 1:]])


MODIFICATIONS = {
    "doubled": lambda X: 2 * X,
    "negated": np.negative,
    "last bit": set_one_entry,
    "columns swapped": lambda X: X[:, ::-1],
    "column reversed": reverse_one_column,
}


def create_callable(first, subsequent):
    arrays = itertools.chain([first], itertools.repeat(subsequent))
    return lambda: iter(np.array_split(next(arrays), 3))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_callable_raises(modification, dtype):
    X = generate_data(4096, 6).astype(dtype)
    with pytest.raises(ValueError, match=CHANGED):
        PCA(2, prepare=[steps.Scale()]).fit(create_callable(X, MODIFICATIONS[modification](X)))


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_callable_may_shuffle_rebatch_and_sparsify_rows(solver):
    X, random = generate_data(600, 6).clip(0), np.random.default_rng(0)

    def generate_batches():
        for batch in np.array_split(random.permutation(X), random.integers(2, 9)):
            yield sparse.csr_array(batch) if random.random() < 0.5 else batch

    assert_fits(PCA(2, prepare=[steps.MostVariable(6)], solver=solver).fit(generate_batches), X)


def test_shuffled_callable_with_positional_weights_raises():
    X = generate_data(600, 6)
    with pytest.raises(ValueError, match=CHANGED):
        PCA(2, prepare=[steps.Scale()]).fit(create_callable(X, X[::-1]), sample_weight=range(600))


def test_unplanned_refinement_pass_is_verified():
    X = (generate_gaussian(600, 6) * np.logspace(0, -8, 6)) @ generate_rotation(6)
    assert PCA().plan(X).passes < PCA().fit(X).n_passes_
    with pytest.raises(ValueError, match=CHANGED):
        PCA().fit(create_callable(X, 2 * X))


@pytest.mark.parametrize("groups", [np.arange(600) % 3, np.array(["a", "b", "cd"] * 200)])
def test_modified_covariate_raises(groups):
    frame = pytest.importorskip("pandas").DataFrame(generate_data(600, 3), columns=list("xyz"))
    frames = iter([frame.assign(group=groups), frame.assign(group=np.sort(groups))])
    prepare = [steps.Scale(), steps.RegressOut(groups="group")]
    with pytest.raises(ValueError, match=CHANGED):
        PCA(2, prepare=prepare).fit(lambda: iter([next(frames)]))


def fit_with_action_between_passes(monkeypatch, X, action, **parameters):
    def fit_and_act(*arguments):
        action()
        return fit_statistics(*arguments)

    fit_statistics = steps.MostVariable.fit_statistics
    monkeypatch.setattr(steps.MostVariable, "fit_statistics", fit_and_act)
    PCA(2, prepare=[steps.MostVariable(6)], **parameters).fit(X)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("container", ["array", "dask"])
def test_array_mutated_in_memory_raises(monkeypatch, container, solver):
    X = generate_data(600, 6)
    lazy = da.map_blocks(lambda: X.copy(), chunks=((600,), (6,)), meta=X[:0])
    data = X if container == "array" else lazy
    with pytest.raises(ValueError, match=CHANGED):
        fit_with_action_between_passes(monkeypatch, data, lambda: X[7].fill(0), solver=solver)


def test_one_rewritten_chunk_of_large_graph_raises(monkeypatch):
    chunks = np.split(generate_gaussian(1000, 800), 200)
    lazy = da.map_blocks(
        lambda block_id=None: chunks[block_id[0]].copy(),
        chunks=((5,) * 200, (800,)),
        meta=np.empty((0, 0)),
    )
    with pytest.raises(ValueError, match=CHANGED):
        fit_with_action_between_passes(monkeypatch, lazy, lambda: chunks[101].fill(0))


@pytest.mark.parametrize("row_count", [600, 500])
def test_rewritten_polars_scan_raises(monkeypatch, tmp_path, row_count):
    pl, path = pytest.importorskip("polars"), tmp_path / "x.csv"
    pl.DataFrame(generate_data(600, 6)).write_csv(path)
    scan, rewritten = source(pl.scan_csv(path)), pl.DataFrame(2 * generate_data(row_count, 6))
    with pytest.raises((ValueError, OSError), match="changed"):
        fit_with_action_between_passes(monkeypatch, scan, lambda: rewritten.write_csv(path))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("row_stride", [1, 7])
@pytest.mark.parametrize("sample_shape", [(120,), (4, 3, 10)])
def test_checksum_is_independent_of_block_shape(sample_shape, row_stride, dtype):
    X = generate_gaussian(120, 9).clip(0).astype(dtype).reshape(*sample_shape, 9)
    operator = HashBlock(X.dtype, sample_shape, row_stride, hashes_covariates=False)

    def compute_checksum(block_shape, convert):
        blocks = [
            Block(
                convert(X[region].reshape(-1, X[region].shape[-1])),
                region=region[:-1],
                columns=region[-1],
            )
            for region in split_region(create_full_region(X.shape), block_shape)
        ]
        return run_with_checksum(list, map(operator.apply, blocks))[1]

    expected = compute_checksum(X.shape, np.asarray)
    assert expected.value
    for convert in (np.asfortranarray, sparse.csr_array):
        assert compute_checksum([*np.minimum(sample_shape, 3), 4], convert) == expected
