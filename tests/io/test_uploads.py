"""Writing by URL, to moto's S3 server on loopback."""

import io
import itertools
import json
import os
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracle import LOOPBACK_ONLY, assert_fits, compute_scores, generate_data, write_zarr
from zarr.buffer import cpu

from chunkpca import PCA, Moments, moments, target
from chunkpca._data import output
from chunkpca._storage.url import Url

pytest.importorskip("s3fs")
boto3 = pytest.importorskip("boto3")
moto = pytest.importorskip("moto.server")
pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")

KEY, SECRET = "dummy-key-52ab", "dummy-secret-e07d"
BUCKET_INDICES = itertools.count()


class Bucket:
    """A bucket whose objects are read back with boto3 and the format's library."""

    def __init__(self, address):
        self.name = f"results-{next(BUCKET_INDICES)}"
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": address}
        self.client = boto3.client(
            "s3", endpoint_url=address, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )
        self.client.create_bucket(Bucket=self.name)

    def target(self, name):
        return target(f"s3://{self.name}/{name}", storage_options=self.options)

    def read_objects(self):
        listing = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        keys = [item["Key"] for item in listing]
        return {k: self.client.get_object(Bucket=self.name, Key=k)["Body"].read() for k in keys}

    def store(self):
        buffer = cpu.Buffer.from_bytes
        files = {key.partition("/")[2]: buffer(data) for key, data in self.read_objects().items()}
        return zarr.storage.MemoryStore(files, read_only=True)

    def read(self, name):
        if name.endswith(".zarr"):
            return zarr.open_array(self.store(), mode="r")[...]
        load = {"npy": np.load, "csv": pd.read_csv, "parquet": pd.read_parquet}[name[2:]]
        return np.asarray(load(io.BytesIO(self.read_objects()[name])))


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        server.stop()


@pytest.fixture
def bucket(address, monkeypatch):
    monkeypatch.setattr(output, "_CHUNK_BYTES", 16 * 900)
    return Bucket(address)


@pytest.mark.parametrize("name", ["s.zarr", "s.parquet", "s.npy", "s.csv"])
def test_result_is_written_and_replaced(B, bucket, name):
    pca, expected = PCA(2).fit(B), compute_scores(B, 2)
    lazy = pca.transform(B, out=bucket.target(name))
    assert_allclose(bucket.read(name), expected, atol=1e-12)
    assert_allclose(np.asarray(lazy.compute()), expected, atol=1e-12)
    assert SECRET not in repr([bucket.read_objects(), lazy, list(lazy.dask)])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pca.transform(B, out=bucket.target(name))
    pca.transform(iter([B[:10]]), out=bucket.target(name), overwrite=True)
    assert_allclose(bucket.read(name), expected[:10], atol=1e-12)
    assert len(bucket.read_objects()) == (2 if name == "s.zarr" else 1)


@pytest.mark.parametrize("name", ["s.zarr", "s.parquet", "s.npy"])
def test_upload_from_cluster(B, bucket, client, tmp_path, name):
    store = write_zarr(tmp_path / "x.zarr", B, chunks=(1000, 5))
    PCA(2).fit(B).transform(store, out=bucket.target(name))
    assert_allclose(bucket.read(name), compute_scores(B, 2), atol=1e-12)


def test_store_is_consistent_after_every_request(bucket, monkeypatch):
    def create_field(times):
        return xr.DataArray(generate_data()[times], {"time": times}, ("time", "x"))

    def record_store_after(method):
        def request(*arguments, **options):
            method(*arguments, **options)
            snapshots.append(bucket.store())

        return request

    pca, out, snapshots = PCA(2, n_jobs=1).fit(generate_data()), bucket.target("s.zarr"), []
    old = pca.transform(create_field(np.arange(5)), out=out).compute()
    monkeypatch.setattr("chunkpca._formats.zarr.writer.MAX_CONCURRENT_REQUESTS", 1)
    for name in ("write", "upload", "remove"):
        monkeypatch.setattr(Url, name, record_store_after(getattr(Url, name)))
    new = pca.transform(create_field(np.arange(900, 2000)), out=out, overwrite=True).compute()
    results = [xr.open_zarr(store)["scores"].compute() for store in snapshots]
    assert results[0].identical(old)
    assert results[-1].identical(new)
    assert all(item.identical(old) or item.identical(new) for item in results)
    assert_allclose(new, compute_scores(generate_data(), 2)[900:], atol=1e-12)


@pytest.mark.parametrize("name", ["s.zarr", "s.parquet"])
def test_failure_preserves_previous_result(B, bucket, name):
    pca = PCA(2).fit(B)
    pca.transform(B[:10], out=bucket.target(name))
    before, B[1990, 0] = bucket.read_objects(), np.nan
    with pytest.raises(ValueError, match="row"):
        pca.transform(iter(np.split(B, 8)), out=bucket.target(name), overwrite=True)
    assert bucket.read_objects() == before


def test_chunks_of_interrupted_upload_are_removed(B, bucket):
    bucket.client.put_object(Bucket=bucket.name, Key="s.zarr/c/7/0", Body=b"stale")
    PCA(2).fit(B).transform(B[:10], out=bucket.target("s.zarr"))
    assert sorted(bucket.read_objects()) == ["s.zarr/c/0/0", "s.zarr/zarr.json"]


@pytest.mark.parametrize("key", ["s.zarr/notes.txt", "s.parquet", "s.parquet/part-0.parquet"])
def test_unrelated_objects_are_preserved(B, bucket, key):
    bucket.client.put_object(Bucket=bucket.name, Key=key, Body=b"precious")
    with pytest.raises(FileExistsError, match="not overwritten"):
        PCA(2).fit(B).transform(B, out=bucket.target(key.split("/")[0]), overwrite=True)
    assert bucket.read_objects() == {key: b"precious"}


@pytest.mark.parametrize("name", ["s.zarr", "s.parquet"])
def test_missing_bucket_is_rejected_before_fit(B, bucket, name):
    pca, out = PCA(2), target(f"s3://absent/{name}", storage_options=bucket.options)
    with pytest.raises(FileNotFoundError, match="absent") as error_info:
        pca.fit_transform(B, out=out)
    assert not hasattr(pca, "components_")
    assert SECRET not in "".join(traceback.format_exception(error_info.value))


def test_models_and_moments(B, bucket):
    model, total = (f"s3://{bucket.name}/{name}.npz" for name in ("model", "moments"))
    options = {"storage_options": bucket.options}
    for k in (2, 3):
        PCA(k).fit(B).save(model, **options)
    moments(B).save(total, **options)
    assert_allclose(PCA.load(model, **options).transform(B), compute_scores(B, 3), atol=1e-12)
    assert_fits(PCA(2).fit(Moments.load(total, **options)), B)
    assert SECRET not in repr(bucket.read_objects())
    with pytest.raises(FileExistsError, match="not overwritten"):
        moments(B).save(model, **options)


def test_object_created_after_last_check_is_preserved(B, bucket, monkeypatch):
    def upload_after_other_writer(*arguments):
        bucket.client.put_object(Bucket=bucket.name, Key="s.npy", Body=b"other")
        upload(*arguments)

    upload = Url.upload
    monkeypatch.setattr(Url, "upload", upload_after_other_writer)
    with pytest.raises(FileExistsError, match="another writer"):
        PCA(2).fit(B).transform(B, out=bucket.target("s.npy"))
    assert bucket.read_objects() == {"s.npy": b"other"}


def test_second_writer_of_store_is_rejected(B, bucket):
    pca, out = PCA(2, n_jobs=1).fit(B), bucket.target("s.zarr")

    def generate_blocks():
        yield from np.split(B[:1900], 19)
        with ThreadPoolExecutor(1) as pool, pytest.raises(FileExistsError, match="lock"):
            pool.submit(pca.transform, B[:10], out=out, overwrite=True).result()
        yield B[1900:]

    pca.transform(generate_blocks(), out=out)
    assert_allclose(bucket.read("s.zarr"), compute_scores(B, 2), atol=1e-12)


def test_update_respects_lock_unless_its_process_is_dead(B, bucket, cli, python):
    url, options = f"s3://{bucket.name}/m.npz", {"storage_options": bucket.options}
    PCA(2).fit(B[:500]).save(url, **options)
    np.save("x.npy", B[500:])
    dead_pid = int(python("-c", "import os; print(os.getpid())"))
    for pid, expected_code in [(os.getpid(), 1), (dead_pid, 0)]:
        owner = f"{socket.gethostname()} {pid}"
        bucket.client.put_object(Bucket=bucket.name, Key=".m.npz.lock", Body=owner)
        code, _, _ = cli("update", url, "x.npy", "--storage-options", json.dumps(bucket.options))
        assert code == expected_code
    assert_fits(PCA.load(url, **options), B)
    assert list(bucket.read_objects()) == ["m.npz"]
