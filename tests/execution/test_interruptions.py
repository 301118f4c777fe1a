"""Signals, corrupt chunks and failed writes cause no wrong result and no loss of data.

CHUNKPCA_FAULTS sets the number of seeds for each signal.
"""

import multiprocessing
import os
import resource
import signal
import time

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from oracle import generate_data, write_zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec
from zarr.storage import LocalStore, WrapperStore

from chunkpca import PCA
from chunkpca._data import chunked_array
from chunkpca._execution import checkpoint

pytestmark = pytest.mark.xdist_group("faults")
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("CHUNKPCA_FAULTS", 3))))
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["chunkpca.estimator", "dask.array", "zarr"])

SECONDS_PER_READ = 0.004


def run_slowly(job, arguments, started, file_limit=None):
    """Run `job` with delayed reads, and save its checkpoint after every task."""
    checkpoint._MIN_SAVE_INTERVAL = checkpoint._SAVE_INTERVAL_FACTOR = 0
    chunked_array.as_values = lambda block: time.sleep(SECONDS_PER_READ) or block
    if file_limit is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    started.set()
    try:
        job(*arguments)
    except OSError:
        os._exit(3)
    except KeyboardInterrupt:
        os._exit(4)


def run_in_subprocess(job, *arguments, signal_number=None, delay=0.0, file_limit=None):
    """Run `job` in a subprocess, signal it after `delay` seconds, and return its exit code."""
    started = processes.Event()
    process = processes.Process(target=run_slowly, args=(job, arguments, started, file_limit))
    process.start()
    assert started.wait(120)
    if signal_number is not None:
        process.join(delay)
        if process.is_alive():
            os.kill(process.pid, signal_number)
    process.join(120)
    return process.exitcode


def fit(store, path):
    return PCA(3, solver="krylov").fit(store, checkpoint=path)


def transform_store(store, out):
    PCA.load(store.with_suffix(".npz")).transform(store, out=out, overwrite=True)


def save(store, out):
    PCA(3).fit(store).save(out)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = write_zarr(
        tmp_path_factory.mktemp("faults") / "x.zarr", generate_data(64_000, 8), chunks=(1000, 8)
    )
    PCA(6).fit(path).save(path.with_suffix(".npz"))
    return path


def read_output(path):
    return np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")[...]


@seeds
@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "interrupt"]
)
def test_fit_resumes_after_signal(store, tmp_path, seed, signal_number):
    run_in_subprocess(
        fit,
        store,
        tmp_path / "c.npz",
        signal_number=signal_number,
        delay=np.random.default_rng(seed).uniform(0, 0.25),
    )
    assert_array_equal(fit(store, tmp_path / "c.npz").components_, fit(store, None).components_)
    assert not list(tmp_path.iterdir())


@seeds
@pytest.mark.parametrize("name", ["s.zarr", "s.npy"])
def test_kill_leaves_previous_or_new_result(store, tmp_path, seed, name):
    pca, out = PCA.load(store.with_suffix(".npz")), tmp_path / name
    previous = np.asarray(pca.transform(generate_data(10, 8), out=out))
    run_in_subprocess(
        transform_store,
        store,
        out,
        signal_number=signal.SIGKILL,
        delay=np.random.default_rng(seed).uniform(0, 0.15),
    )
    actual = read_output(out)
    assert_array_equal(actual, previous if len(actual) == 10 else pca.transform(store))
    transform_store(store, out)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("job", "name"), [(transform_store, "s.zarr"), (transform_store, "s.npy"), (save, "m.npz")]
)
def test_failed_write_preserves_previous_result(store, tmp_path, job, name):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    job(store, tmp_path / name)
    before = read_files()
    assert run_in_subprocess(job, store, tmp_path / name, file_limit=2000) == 3
    assert read_files() == before


CODECS = {
    "none": {"compressors": None},
    "zstd": {"compressors": ZstdCodec()},
    "gzip": {"compressors": GzipCodec()},
    "blosc": {"compressors": BloscCodec(clevel=0)},
    "shard": {"chunks": (50, 5), "shards": (500, 5)},
    "index first": {"chunks": (50, 5), "shards": {"shape": (500, 5), "index_location": "start"}},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc(shuffle=0)},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("remaining_fraction", [0, 0.001, 0.5, 0.99])
@pytest.mark.parametrize("use_decoder", [True, False], ids=["direct", "through zarr"])
def test_truncated_chunk_error_has_key(B, tmp_path, codec, remaining_fraction, use_decoder):
    path = write_zarr(tmp_path / "x.zarr", B, **{"chunks": (500, 5)} | CODECS[codec])
    key = "2.0" if codec.startswith("v2") else "c/2/0"
    os.truncate(path / key, int(remaining_fraction * (path / key).stat().st_size))
    with pytest.raises(OSError, match=key):
        PCA().fit(path if use_decoder else zarr.open_array(WrapperStore(LocalStore(path))))


def test_truncated_npy_error_has_path(B, tmp_path):
    np.save(tmp_path / "x.npy", B)
    lazy = PCA().fit_transform(tmp_path / "x.npy")
    os.truncate(tmp_path / "x.npy", 50_000)
    with pytest.raises(ValueError, match=r"x\.npy is truncated"):
        PCA().fit(tmp_path / "x.npy")
    with pytest.raises(OSError, match=r"x\.npy is truncated"):
        lazy.compute()
