"""Scaling on a cluster, the cost of checkpoints, and the time to build a large graph."""

import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import dask.array as da
import data
import peers
import zarr
from distributed import Client, LocalCluster
from harness import check_error, check_target, print_header, print_row, time_calls

from chunkpca import PCA

K = 16


@contextmanager
def start_cluster(count):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:
        yield client


def measure_submission(client, call):
    """The time from the call until its graph would go to the scheduler."""
    started = time.perf_counter()
    with patch.object(client, "compute", side_effect=InterruptedError):
        try:
            call()
        except InterruptedError:
            return time.perf_counter() - started
    raise AssertionError("Nothing was submitted.")


def run():
    X = data.generate_matrix(500_000, 768, "f8")
    path, expected = data.write_store("cluster", X), data.compute_reference("cluster", X, K)
    del X
    fit = partial(PCA(K).fit, path)
    many = data.create_scratch_path("many.zarr")
    zarr.create_array(many, shape=(3_200_000_000, 256), chunks=(32_000, 256), dtype="f8")
    small = PCA(K).fit(data.generate_matrix(1000, 256, "f8"))

    with start_cluster(1):
        fit()  # Imports and first allocations stay out of the time.
        one, _ = time_calls({"ours": fit}, max_seconds=30)
    with start_cluster(2) as client:
        scanpy = peers.prepare_scanpy_fit(da.from_zarr(path), K)
        warm = data.write_store("warm", data.generate_matrix(1000, 64, "f8"), chunks=(100, 64))
        PCA(K).fit(warm), peers.prepare_scanpy_fit(da.from_zarr(warm), K)()
        two, results = time_calls({"ours": fit, "scanpy": scanpy}, max_seconds=30)
        check_error(results["ours"].explained_variance_, expected, "f8")
        building = measure_submission(client, partial(PCA(K).fit, many))
    lazy, _ = time_calls({"transform": partial(small.transform, many)})
    long = partial(PCA(K).fit, [path] * 3)
    saved = partial(long, checkpoint=data.create_scratch_path("checkpoint.npz"))
    threads, _ = time_calls({"plain": long, "checkpoint": saved}, rounds=6, max_seconds=60)

    print_header("Fit of 500,000 x 768 float64 from zarr", "Run", "Seconds")
    print_row("One worker", one["ours"])
    print_row("Two workers", two["ours"])
    print_row("scanpy on two workers", two["scanpy"])
    print_row("Three times the rows, on two threads", threads["plain"])
    print_row("The same, with a checkpoint", threads["checkpoint"])
    print()
    check_target("Two workers over one", one["ours"] / two["ours"], minimum=1.7)
    check_target("Over scanpy on the same cluster", two["scanpy"] / two["ours"], minimum=1.3)
    check_target("Time with a checkpoint", threads["checkpoint"] / threads["plain"], maximum=1.03)
    check_target("Seconds to build a fit's graph for 100,000 chunks", building, maximum=2)
    check_target(
        "Seconds to build a lazy projection of 100,000 chunks", lazy["transform"], maximum=2
    )
