"""The thread executor, and the dask executor with each kind of scheduler."""

import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from dask.array.utils import assert_eq
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_gaussian, write_zarr

from chunkpca import PCA
from chunkpca._data.operators import Operator
from chunkpca._execution.dask import TaskGraph
from chunkpca._execution.engine import Engine
from chunkpca._io.opening import open_dataset


class Sum:
    merge = staticmethod(np.add)

    def fold(self, blocks):
        return sum(block.values.sum(axis=0) for block in blocks)


def test_staged_pass_counts_once(B):
    dataset, engine = open_dataset(da.from_array(B, (100, 5))), Engine(1)
    stages = [
        engine.reduce(dataset, Sum(), "", partitions) for partitions in (slice(2), slice(2, None))
    ]
    assert_allclose(stages, [B[:200].sum(axis=0), B[200:].sum(axis=0)])
    assert engine.pass_count == 1


class MultiplyByWeights(Operator):
    def apply(self, block):
        assert threading.current_thread() is not threading.main_thread()
        return replace(block, values=block.values * block.weights[:, None])


def test_stream_operators_run_on_workers_with_weights(B):
    dataset, weights = open_dataset(iter(np.split(B, 4))), np.arange(len(B))
    dataset = replace(dataset, schema=replace(dataset.schema, weights=weights)).apply(
        MultiplyByWeights()
    )
    actual = np.vstack([block.values for block in Engine(2).map(dataset, replace, "")])
    assert_array_equal(actual, B * weights[:, None])


class Shift(Operator):
    def __init__(self):
        self.matrix = np.ones(100_000)

    def apply(self, block):
        return replace(block, values=block.values + self.matrix[0])


def test_operator_is_serialized_once_per_graph(B, tmp_path):
    dataset = open_dataset(write_zarr(tmp_path / "x.zarr", B, chunks=(100, 5))).apply(Shift())
    graph = TaskGraph(dataset, "sum", Sum().fold, strict=True)
    keys = [
        graph.add_task((index,), [partition]) for index, partition in enumerate(dataset.partitions)
    ]
    assert (
        sum(len(pickle.dumps(task)) > 500_000 for task in graph.to_high_level_graph().values()) == 1
    )
    assert_allclose(sum(dask.compute(*graph.to_delayed(keys))), (B + 1).sum(axis=0))


def test_executor_as_dask_scheduler(B, tmp_path):
    with ThreadPoolExecutor(2) as pool, dask.config.set(scheduler=pool):
        pca = PCA(2, n_jobs=1)
        result = pca.fit_transform(da.from_array(B, (300, 5)), out=tmp_path / "s.npy")
    assert_allclose(result, compute_scores(B, 2), atol=1e-12)


def test_lazy_result_is_valid_dask_array(B):
    x = da.from_array(B, (500, 3)) + 1
    assert_eq(PCA(2).fit(x).transform(x), compute_scores(B, 2))


def test_temporary_files_are_unnamed(tmp_path, monkeypatch):
    def assert_no_files(block):
        assert not list(tmp_path.iterdir())
        return block

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    X = generate_gaussian(40, 40_000)
    x = da.from_array(X, (4, -1)).map_blocks(assert_no_files, meta=X[:0])
    assert_fits(PCA(3, solver="gram", memory="100MB", n_jobs=1).fit(x), X)


def test_query_planning(python):
    script = """
import dask; dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np
from chunkpca import PCA
X = np.random.default_rng(0).normal(size=(50, 4))
x, expected = da.from_array(X, (20, 3)) + 1, PCA(2).fit_transform(X)
np.save("x.npy", X)
np.savetxt("x.txt", X, header="a b c d")
for lazy in (PCA(2).fit(x).transform(x), *map(PCA(2).fit(X).transform, ["x.npy", "x.txt"])):
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose((lazy[3:] * 2).compute(), expected[3:] * 2)
"""
    python("-c", script)


@pytest.mark.xdist_group("cluster")
def test_fits_inside_tasks_do_not_deadlock(B, tmp_path, client):
    path = write_zarr(tmp_path / "x.zarr", B)
    for future in client.map(lambda k: PCA(k).fit(path), [2, 3]):
        assert_fits(future.result(timeout=120), B)


@pytest.mark.parametrize("scheduler", ["processes", lambda graph, keys, **_: dask.get(graph, keys)])
def test_other_schedulers_deliver_every_result(B, tmp_path, scheduler):
    with dask.config.set(scheduler=scheduler):
        x = da.from_array(B, (300, 5)) + 1
        result = PCA(2, n_jobs=1).fit_transform(x, out=tmp_path / "scores.npy")
    assert_allclose(result, compute_scores(B, 2), atol=1e-12)
