"""Fits and transforms on a multi-process dask cluster."""

import os
import signal

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    LOOPBACK_ONLY,
    assert_fits,
    compute_scores,
    generate_data,
    generate_gaussian,
    write_zarr,
)

from chunkpca import PCA
from chunkpca._data import chunked_array
from chunkpca._execution.lazy import can_shuffle

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture
def forbid_local_reads(monkeypatch):
    """Make reads fail in this process, so that only the workers can read chunks."""
    monkeypatch.setattr(chunked_array, "as_values", None)


@pytest.mark.usefixtures("client", "forbid_local_reads")
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("chunks", [(20, 40), (300, 8)])
def test_solver_matches_oracle(tmp_path, solver, chunks):
    X, weights = generate_data(300, 40), np.arange(300) % 3
    store = write_zarr(tmp_path / "x.zarr", X, chunks=chunks)
    assert_fits(PCA(3, solver=solver).fit(store, sample_weight=weights), np.repeat(X, weights, 0))


@pytest.mark.usefixtures("client", "forbid_local_reads")
def test_gram_rechunks_on_workers(tmp_path):
    X = generate_gaussian(30, 20_000)
    assert_fits(
        PCA(3, memory="20MB").fit(write_zarr(tmp_path / "x.zarr", X, chunks=(1, 20_000))), X
    )


@pytest.mark.usefixtures("client", "forbid_local_reads")
@pytest.mark.parametrize("out", [None, "s.zarr", "s.npy"])
def test_projection(B, tmp_path, out):
    result = PCA(2).fit_transform(write_zarr(tmp_path / "x.zarr", B), out=out and tmp_path / out)
    assert_allclose(result.compute(), compute_scores(B, 2), atol=1e-12)


@pytest.mark.usefixtures("client", "forbid_local_reads")
@pytest.mark.parametrize("out", [None, "r.zarr"])
def test_transform_rechunks_columns_on_workers(tmp_path, out):
    X = generate_gaussian(100, 2000)
    pca = PCA(2).fit(da.from_array(X)).set_params(memory="2MB")
    store = write_zarr(tmp_path / "x.zarr", X, chunks=(100, 250))
    expected = compute_scores(X, 2) @ pca.components_ + X.mean(axis=0)
    assert_allclose(pca.reconstruct(store, out=out and tmp_path / out), expected, atol=1e-9)


def test_persisted_input_is_not_modified(B, client):
    x = client.persist(da.from_array(B + 5, (300, 5)))
    assert_fits(PCA().fit(x), B + 5)
    assert_array_equal(x, B + 5)


@pytest.mark.usefixtures("client")
def test_missing_value_error_has_position(B, tmp_path):
    B[1500, 1] = np.nan
    with pytest.raises(ValueError, match=r"row 1500.*feature 1"):
        PCA().fit(write_zarr(tmp_path / "x.zarr", B))


def test_command_line_and_checkpoint(B, cluster, cli):
    write_zarr("x.zarr", B)
    flags = ["--scheduler", cluster.scheduler_address, "--checkpoint", "c.npz", "--model", "m.npz"]
    assert cli("fit", "x.zarr", *flags)[0] == 0
    assert_fits(PCA.load("m.npz"), B)


def create_crashing_array(B, marker):
    """Return B as a dask array whose block 10 kills its worker, unless `marker` exists."""

    def read(block, block_id):
        if block_id[0] == 10 and not (marker and marker.exists()):
            if marker:
                marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    return da.from_array(B, (100, 5)).map_blocks(read, meta=B[:0])


@pytest.fixture
def spare_client(spare_cluster):
    with pytest.importorskip("distributed").Client(spare_cluster):
        yield


@pytest.mark.usefixtures("spare_client")
def test_result_is_unchanged_after_worker_is_killed(B, tmp_path):
    recovered = PCA().fit(create_crashing_array(B, tmp_path / "killed"))
    assert (tmp_path / "killed").exists()
    assert_array_equal(
        recovered.components_, PCA().fit(create_crashing_array(B, tmp_path / "killed")).components_
    )
    assert_fits(recovered, B)


@pytest.mark.usefixtures("spare_client")
def test_repeatedly_killed_worker_raises_memory_error(B):
    with pytest.raises(MemoryError, match="more memory"):
        PCA().fit(create_crashing_array(B, None))


def test_automatic_memory_and_shuffle_respect_worker_limit():
    distributed, limit = pytest.importorskip("distributed"), 500 * 2**20
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options |= {
        "n_workers": 1,
        "threads_per_worker": 2,
        "memory_limit": limit,
        "env": LOOPBACK_ONLY,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        plan = PCA(5).plan(da.zeros((600, 200_000), chunks=(10, 200_000), dtype="f4"))
        assert plan.workers == 2
        assert plan.peak_memory <= limit / 2
        with pytest.raises(MemoryError, match="raise `memory`"):
            PCA(5).plan(da.zeros((600, 200_000), chunks=(600, 200_000), dtype="f4"))
        assert can_shuffle(limit / 4)
        assert not can_shuffle(limit)


@pytest.mark.usefixtures("client")
def test_gram_uses_temporary_file_if_shuffle_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkpca._execution.lazy.can_shuffle", lambda data_bytes: False)
    X = generate_gaussian(30, 20_000)
    store = write_zarr(tmp_path / "x.zarr", X, chunks=(2, 20_000))
    assert_fits(PCA(3, solver="gram", memory="20MB").fit(store), X)
