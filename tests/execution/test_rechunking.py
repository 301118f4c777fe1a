"""Any chunk layout can be read in full rows and in full columns."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracle import generate_gaussian, write_zarr
from scipy import sparse

from chunkpca import source
from chunkpca._data.operators import Operator, SelectColumns
from chunkpca._execution.engine import Engine
from chunkpca._execution.rechunk import (
    estimate_column_cost,
    estimate_row_cost,
    rechunk_to_columns,
    rechunk_to_rows,
)
from chunkpca._io.opening import open_dataset
from chunkpca._math.kernels import to_dense

X = generate_gaussian(60, 400)
LAYOUTS = [(60, 7), (60, 100), (1, 400), (25, 90), (7, 3)]
MAX_BYTES = 100_000


def create_input(kind, tmp_path, values, chunks):
    if kind == "zarr":
        return write_zarr(tmp_path / "x.zarr", values, chunks=chunks)
    array = da.from_array(values, chunks)
    return array.map_blocks(sparse.csr_array) if kind == "sparse" else array


def read_blocks(dataset):
    return list(Engine(2).map(dataset, replace, "Reading"))


def assemble_blocks(blocks, shape):
    """Return the array that `blocks` cover, and assert that they cover each entry once."""
    result, counts = np.zeros(shape), np.zeros(shape, int)
    for block in blocks:
        region = (*block.region, block.columns or slice(None))
        result[region] = to_dense(block.values).reshape(result[region].shape)
        counts[region] += 1
    assert (counts == 1).all()
    return result


def check_rows(dataset, expected):
    engine, cost = Engine(2), estimate_row_cost(dataset, MAX_BYTES)
    with rechunk_to_rows(dataset, MAX_BYTES, engine) as rows:
        blocks = read_blocks(rows)
    assert_array_equal(assemble_blocks(blocks, expected.shape), expected)
    assert all(block.columns is None for block in blocks)
    assert max(block.n_rows for block in blocks) <= cost.block_rows
    return cost, engine.pass_count, blocks


def check_columns(dataset, expected):
    engine = Engine(2)
    with rechunk_to_columns(dataset, 20, engine) as columns:
        blocks = read_blocks(columns)
    assert_array_equal(assemble_blocks(blocks, expected.shape), expected)
    assert {block.n_rows for block in blocks} == {dataset.schema.n_rows}
    assert max(block.values.shape[1] for block in blocks) <= 40
    return estimate_column_cost(dataset, 20), engine.pass_count, blocks


@pytest.mark.parametrize("kind", ["zarr", "dask", "sparse"])
@pytest.mark.parametrize("chunks", LAYOUTS, ids=str)
@pytest.mark.parametrize("check", [check_rows, check_columns])
def test_cost_matches_passes_for_every_layout(tmp_path, kind, chunks, check):
    cost, passes, _ = check(open_dataset(create_input(kind, tmp_path, X, chunks)), X)
    assert cost.copy_count == passes
    assert cost.block_bytes <= MAX_BYTES


@pytest.mark.parametrize("check", [check_rows, check_columns])
def test_uneven_and_empty_dask_chunks(check):
    check(open_dataset(da.from_array(X, ((5, 0, 40, 15), (30, 0, 5, 65, *[50] * 6)))), X)


@pytest.mark.parametrize("kind", ["zarr", "dask"])
@pytest.mark.parametrize("chunks", [(6, 4, 10, 10), (4, 40, 1, 10), (5, 3, 7, 4)], ids=str)
@pytest.mark.parametrize("check", [check_rows, check_columns])
def test_several_axes(tmp_path, kind, chunks, check):
    field = X.reshape(6, 10, 40, 10).transpose(0, 2, 1, 3)
    dataset = open_dataset(source(create_input(kind, tmp_path, field, chunks), samples=(0, 2)))
    check(dataset, X.reshape(6, 10, 400))


@pytest.mark.parametrize("chunks", LAYOUTS, ids=str)
@pytest.mark.parametrize("check", [check_rows, check_columns])
def test_selected_columns(tmp_path, chunks, check):
    selected = np.r_[3:150, 290:399:2]
    dataset = open_dataset(create_input("zarr", tmp_path, X, chunks)).apply(SelectColumns(selected))
    check(dataset, X[:, selected])


class ReverseColumns(Operator):
    requires_full_rows = True

    def apply(self, block):
        rows = np.arange(60.0)[block.region]
        values = block.values[:, ::-1]
        return replace(block, values=values, covariates={"t": rows}, weights=rows + 1)


@pytest.mark.parametrize("check", [check_rows, check_columns])
def test_operator_that_requires_full_rows(tmp_path, check):
    dataset = open_dataset(create_input("zarr", tmp_path, X, (60, 7))).apply(ReverseColumns())
    cost, _, blocks = check(dataset, X[:, ::-1])
    assert cost.copy_count >= 1
    for block in blocks:
        assert_array_equal(block.covariates["t"], np.arange(60)[block.region])
        assert_array_equal(block.weights, block.covariates["t"] + 1)


def test_copy_promotes_dtype_for_later_blocks():
    dataset = open_dataset(lambda: iter([X[:30].astype(np.float32), X[30:]]))
    check_columns(Engine(1).count_rows(dataset), np.vstack([X[:30].astype(np.float32), X[30:]]))


def test_copy_with_out_of_process_scheduler():
    with dask.config.set(scheduler=lambda graph, keys, **options: dask.get(graph, keys)):
        check_columns(open_dataset(da.from_array(X, (1, 400))), X)


@pytest.mark.xdist_group("cluster")
@pytest.mark.usefixtures("client")
@pytest.mark.parametrize(("check", "chunks"), [(check_rows, (60, 50)), (check_columns, (9, 400))])
def test_cluster_shuffles_without_temporary_file(tmp_path, monkeypatch, check, chunks):
    monkeypatch.setattr("chunkpca._execution.rechunk.SpillFile", None)
    cost, *_ = check(open_dataset(create_input("zarr", tmp_path, X, chunks)), X)
    assert cost.copy_count == 1


def test_wide_chunks_are_copied_if_memory_is_insufficient(tmp_path):
    dataset = open_dataset(create_input("zarr", tmp_path, X, (60, 100)))
    assert [
        estimate_column_cost(dataset, 20, max_bytes).copy_count for max_bytes in (10**4, 10**6)
    ] == [1, 0]
