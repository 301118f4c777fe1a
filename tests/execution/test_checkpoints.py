"""An interrupted fit resumes, reads only the remaining blocks, and is bitwise reproducible."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from oracle import generate_gaussian, generate_rotation, write_zarr
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from chunkpca import PCA, moments, source, steps
from chunkpca._data import chunked_array
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.schema import Axes
from chunkpca._execution.checkpoint import Checkpoint, compute_digest
from chunkpca._storage.archive import write_archive


class ReadCounter:
    """Counts the blocks read from arrays, and raises KeyboardInterrupt at block `stop_at`."""

    def __init__(self, monkeypatch):
        self.count, self.stop_at, self._lock = 0, None, threading.Lock()
        monkeypatch.setattr(chunked_array, "as_values", self.record_read)

    def record_read(self, block):
        with self._lock:
            self.count += 1
            if self.count == self.stop_at:
                raise KeyboardInterrupt
        return block

    def count_reads(self, call, stop_at=None):
        self.count, self.stop_at = 0, stop_at
        call()
        return self.count


@pytest.fixture
def reads(monkeypatch):
    return ReadCounter(monkeypatch)


def write_input(tmp_path, n=6400, d=80, log_range=1, dtype="f8", chunks=None):
    X = ((generate_gaussian(n, d) * np.logspace(0, -log_range, d)) @ generate_rotation(d)).astype(
        dtype
    )
    return write_zarr(tmp_path / "x.zarr", X, chunks=chunks or (n // 32, d))


JOBS = {
    "one pass": ({}, {"n_components": 5}),
    "float32": ({"n": 64_000, "dtype": "f4"}, {"n_components": 5}),
    "second pass": ({"log_range": 8}, {}),
    "krylov": ({}, {"n_components": 3, "solver": "krylov"}),
    "gram": (
        {"n": 100, "d": 900, "chunks": (100, 30)},
        {"n_components": 3, "solver": "gram", "memory": "4MB"},
    ),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("fraction", [0.45, 0.9])
def test_resume(tmp_path, reads, job, fraction):
    store, path = write_input(tmp_path, **JOBS[job][0]), tmp_path / "fit.npz"
    uninterrupted, resumed = PCA(**JOBS[job][1], n_jobs=1), PCA(**JOBS[job][1], n_jobs=2)
    total_count = reads.count_reads(lambda: uninterrupted.fit(store))
    with pytest.raises(KeyboardInterrupt):
        reads.count_reads(
            lambda: PCA(**uninterrupted.get_params()).fit(store, checkpoint=path),
            int(fraction * total_count),
        )
    resumed_count = reads.count_reads(lambda: resumed.fit(store, checkpoint=path))
    assert resumed_count <= (1 - fraction + 0.35) * total_count
    assert_array_equal(resumed.components_, uninterrupted.components_)
    assert_array_equal(resumed.explained_variance_, uninterrupted.explained_variance_)
    assert resumed.n_passes_ == uninterrupted.n_passes_
    assert not path.exists()


def test_resume_with_fitted_steps(tmp_path, reads):
    store, path = write_input(tmp_path), tmp_path / "fit.npz"

    def fit(factor, **options):
        prepare = [steps.Map(lambda x: x * factor), steps.MostVariable(9), steps.Scale(clip=2)]
        return PCA(2, prepare=prepare).fit(store, **options)

    total_count = reads.count_reads(lambda: fit(2))
    with pytest.raises(KeyboardInterrupt):
        reads.count_reads(lambda: fit(2, checkpoint=path), stop_at=total_count - 5)
    with pytest.raises(ValueError, match="other settings"):
        fit(3, checkpoint=path)
    reads.count, reads.stop_at = 0, None
    resumed = fit(2, checkpoint=path)
    assert reads.count < total_count / 2
    assert_array_equal(resumed.components_, fit(2).components_)


def test_resume_dask_array(tmp_path, reads):
    X = generate_gaussian(6400, 5)
    x = da.from_array(X, (100, 5)).map_blocks(
        lambda b: reads.record_read(b), meta=X[:0], name="counted"
    )
    uninterrupted = moments(x)
    with pytest.raises(KeyboardInterrupt):
        reads.count_reads(lambda: moments(x, checkpoint=tmp_path / "c.npz"), stop_at=50)
    reads.count, reads.stop_at = 0, None
    assert_array_equal(
        moments(x, checkpoint=tmp_path / "c.npz").covariance(), uninterrupted.covariance()
    )
    assert reads.count < 25


def test_checkpoint_of_other_fit_is_rejected_and_preserved(tmp_path, reads):
    store, path = write_input(tmp_path), tmp_path / "fit.npz"
    with pytest.raises(KeyboardInterrupt):
        reads.count_reads(lambda: PCA(2).fit(store, checkpoint=path), stop_at=20)
    saved = path.read_bytes()
    other_fits = [
        lambda: PCA(2, standardize=True).fit(store, checkpoint=path),
        lambda: PCA(2).fit(store, sample_weight=np.arange(6400), checkpoint=path),
        lambda: PCA(2).fit(source(store, columns=range(79, -1, -1)), checkpoint=path),
        lambda: PCA(2).fit(source(store, nodata=-999), checkpoint=path),
        lambda: PCA(2, prepare=[steps.Map(np.tanh)]).fit(store, checkpoint=path),
        lambda: (zarr.open_array(store).__setitem__(-1, 0), PCA(2).fit(store, checkpoint=path)),
    ]
    for other_fit in other_fits:
        with pytest.raises(ValueError, match="belongs to other data"):
            other_fit()
    assert path.read_bytes() == saved


def test_nested_state_round_trip(tmp_path):
    labels = Coordinate(("day",), np.array(["Mon", "Tue"]), {1: np.float32(2), "n": (None, 1e-300)})
    state = Axes((2,), (0,), coords={"day": labels}, attrs={"o": [np.array([["a", 1]], object)]})
    written = Checkpoint(tmp_path / "c.npz", (), "fit")
    written.start_pass()
    written.record(7, state)
    written.save()
    assert repr(Checkpoint(tmp_path / "c.npz", (), "fit").start_pass()) == repr((7, state))


@pytest.mark.parametrize("name", ["os:system", "chunkpca._storage.location:os.system"])
def test_checkpoint_rejects_external_classes(tmp_path, name):
    passes = ["dataclass", name, ["dict"]]
    write_archive(tmp_path / "c.npz", "checkpoint", {"identity": "fit", "passes": passes})
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint(tmp_path / "c.npz", (), "fit")


def test_function_digest_depends_on_code_closure_and_globals():
    def compile_function(body="np.log(x + 1)", **names):
        return eval(f"lambda x: {body}", {"np": np, **names})

    def create_scaler(factor):
        return lambda x: x * factor

    def create_functions():
        plain = [
            compile_function(),
            compile_function("np.log(x + 2)"),
            compile_function("np.exp(x + 1)"),
            np.log,
            np.exp,
        ]
        with_globals = [
            compile_function("f(x)", f=create_scaler(np.arange(9999) == index))
            for index in (5000, 5001)
        ]
        return [*plain, *with_globals, partial(np.clip, max=1), partial(np.clip, max=2)]

    digests = list(map(compute_digest, create_functions()))
    assert digests == list(map(compute_digest, create_functions()))
    assert len(set(digests)) == len(digests)
    with pytest.raises(ValueError, match="Omit `checkpoint`"):
        compute_digest(create_scaler(threading.Lock()))


def test_invalid_checkpoint_path_raises_before_reading(B, tmp_path):
    PCA().fit(B).save(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="chunkpca-model file"):
        PCA().fit(B, checkpoint=tmp_path / "model.npz")
    with pytest.raises(FileNotFoundError, match="directory"):
        PCA().fit(B, checkpoint=tmp_path / "no" / "c.npz")
    with pytest.raises(ValueError, match="cannot be resumed"):
        PCA().fit(iter([B]), checkpoint=tmp_path / "c.npz")


def test_concurrent_fits_agree_and_restore_blas_limits():
    def get_thread_counts():
        return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]

    inputs = [np.split(generate_gaussian(2000 * size, 30, seed=size), 10) for size in range(1, 9)]
    sequential = [PCA(3).fit(X).components_ for X in inputs]
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(4) as pool:
        # threadpoolctl ignores other threads than the one that set a limit, until it is cleared.
        for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
            library.clear_controlling_thread()
        concurrent_results = list(pool.map(lambda X: PCA(3).fit(X).components_, inputs))
        assert set(get_thread_counts()) <= {3}
    assert_array_equal(concurrent_results, sequential)


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_checkpoint_computes_shared_dask_reduction_once(tmp_path, reads, scheduler):
    X = generate_gaussian(4000, 5)
    x = da.from_array(X, (200, 5)).map_blocks(
        lambda b: reads.record_read(b), meta=X[:0], name="counted"
    )
    with dask.config.set(scheduler=scheduler):
        count = reads.count_reads(
            lambda: PCA(2).fit(x - x.mean(0), checkpoint=tmp_path / "fit.npz")
        )
    assert count == 2 * x.npartitions  # once to identify the data, and once for the pass
