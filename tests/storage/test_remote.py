"""Reading by URL, from moto's S3 server and an HTTP server, both on loopback."""

import itertools
import json
import logging
import pickle
import threading
import traceback
import zipfile
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import zarr
from conformance import Conformance, as_array, as_rows, call_before_first_read
from numpy.testing import assert_allclose, assert_array_equal
from oracle import LOOPBACK_ONLY, assert_fits, compute_scores, generate_data, write_zarr
from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec

from chunkpca import PCA, source
from chunkpca._execution.resources import CPU_COUNT
from chunkpca._formats.zarr.reader import open_zarr_array
from chunkpca._io.opening import open_dataset
from chunkpca._storage import url as url_module

pytest.importorskip("s3fs")
boto3 = pytest.importorskip("boto3")
moto = pytest.importorskip("moto.server")
werkzeug = pytest.importorskip("werkzeug")

KEY, SECRET = "dummy-key-7f3a", "dummy-secret-91c4"
FORMATS = ["zarr", "npy", "parquet"]
NAMES = (f"run{number}" for number in itertools.count())


@dataclass
class Server:
    """Serves S3, and `directory` by HTTP under /web. `intercept` may override any response."""

    s3: object
    directory: object
    address: str = ""
    client: object = None
    intercept: object = None
    requests: list = field(default_factory=list)

    def __call__(self, environ, start_response):
        request = werkzeug.Request(environ)
        self.requests.append(request)
        response = (self.intercept and self.intercept(request)) or self.respond(request)
        return response(environ, start_response)

    def respond(self, request):
        if not request.path.startswith("/web/"):
            is_known = KEY in request.headers.get("Authorization", "")
            return self.s3 if is_known else create_error_response(403, "InvalidAccessKeyId")
        password = request.authorization and request.authorization.get("password")
        if SECRET not in (password, request.args.get("signature")):
            return create_error_response(403)
        path = self.directory / request.path.removeprefix("/web/")
        return (
            werkzeug.utils.send_file(path, request.environ)
            if path.is_file()
            else create_error_response(404)
        )

    @property
    def options(self):
        retries = {"retries": {"total_max_attempts": 1}}  # disables botocore's retries
        return {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": self.address,
            "config_kwargs": retries,
        }

    def create_directory(self):
        (directory := self.directory / next(NAMES)).mkdir()
        return directory

    def upload(self, path):
        for file in filter(lambda item: item.is_file(), [path, *path.rglob("*")]):
            key = file.relative_to(self.directory).as_posix()
            self.client.put_object(Bucket="data", Key=key, Body=file.read_bytes())
        return f"s3://data/{path.relative_to(self.directory).as_posix()}"

    def get_s3_source(self, path, **options):
        return source(self.upload(path), storage_options=self.options, **options)

    def get_http_url(self, path, credentials="query"):
        url = f"{self.address}/web/{path.relative_to(self.directory).as_posix()}"
        if credentials == "query":
            return f"{url}?signature={SECRET}"
        return url.replace("://", f"://{KEY}:{SECRET}@")


def create_error_response(status, code="InternalError"):
    return werkzeug.Response(f"<Error><Code>{code}</Code><Message/></Error>", status)


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    class SilentHandler(werkzeug.serving.WSGIRequestHandler):
        def log(self, *arguments):
            pass

    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        directory = tmp_path_factory.mktemp("served")
        server = Server(moto.create_backend_app("s3"), directory)
        listener = werkzeug.serving.make_server(
            "127.0.0.1", 0, server, True, request_handler=SilentHandler
        )
        server.address = f"http://127.0.0.1:{listener.port}"
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        server.client = boto3.client(
            "s3", endpoint_url=server.address, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )
        server.client.create_bucket(Bucket="data")
        yield server
        listener.shutdown()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setattr(url_module, "_RETRY_DELAYS", (0, 0, 0))
    running_server.intercept, running_server.requests = None, []
    return running_server


def write(directory, X, kind, name="X"):
    path = directory / f"{name}.{kind}"
    if kind == "zarr":
        return write_zarr(path, X, chunks=(len(X) // 2, X.shape[1]), overwrite=True)
    if kind == "npy":
        np.save(path, X)
    else:
        table = pytest.importorskip("pyarrow").table({f"x{i}": x for i, x in enumerate(X.T)})
        pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=len(X) // 2)
    return path


def is_data_request(request):
    """Return whether `request` is for a chunk, or for a range after the header."""
    is_after_header = request.range is not None and request.range.ranges[0][0] != 0
    return request.method == "GET" and ("/c/" in request.path or is_after_header)


class TestS3(Conformance):
    # The server runs in this process, so its memory would be counted too.
    test_reading_takes_no_more_memory_than_it_declares = None

    @pytest.fixture(params=FORMATS)
    def stored(self, request, server):
        return lambda X: server.get_s3_source(write(server.create_directory(), X, request.param))


@pytest.mark.parametrize("credentials", ["query", "user"])
@pytest.mark.parametrize("kind", FORMATS)
def test_http_server(server, B, kind, credentials):
    url = server.get_http_url(write(server.create_directory(), B, kind), credentials)
    assert_allclose(as_array(PCA(2).fit_transform(url)), compute_scores(B, 2), atol=1e-9)


@pytest.mark.parametrize("kind", FORMATS)
def test_directories_and_globs_are_in_natural_order(server, B, kind):
    directory = server.create_directory()
    write(directory, B[:500], kind, "part-2"), write(directory, B[500:], kind, "part-10")
    (directory / "_SUCCESS").touch(), (directory / "README").write_text("Two parts.")
    url, pca = server.upload(directory), PCA(2).fit(B)
    for location in (f"{url}/", f"{url}/part-*.{kind}", directory.as_uri()):
        result = pca.transform(source(location, storage_options=server.options))
        assert_allclose(as_array(result), compute_scores(B, 2), atol=1e-9)


def test_groups_shards_and_absent_chunks(server, B):
    B[:1000] = 0
    group = zarr.open_group(path := server.create_directory() / "no-suffix", mode="w")
    group.create_array("plain", data=B, chunks=(1000, 5))
    group.create_array("sharded", data=B, chunks=(250, 5), shards=(1000, 5))
    url = server.upload(path)
    assert_fits(PCA().fit(source(f"{url}/plain", storage_options=server.options)), B)
    assert_fits(PCA().fit(source(url, variable="sharded", storage_options=server.options)), B)
    with pytest.raises(ValueError, match="'plain', 'sharded'"):
        PCA().fit(source(url, storage_options=server.options))


def test_anndata(server, B):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    anndata.AnnData(sparse.csr_matrix(B)).write_zarr(
        path := server.create_directory() / "cells.zarr"
    )
    assert_fits(PCA().fit(server.get_s3_source(path, columns=["3", "1"])), B[:, [3, 1]])


def test_xarray_stores_keep_their_labels(server, B):
    field = pytest.importorskip("xarray").DataArray(B, dims=("time", "station"), name="level")
    field.to_zarr(path := server.create_directory() / "field.zarr", consolidated=False)
    result = PCA(2).fit_transform(server.get_s3_source(path))
    assert result.dims == ("time", "component")
    assert_allclose(as_array(result), compute_scores(B, 2), atol=1e-9)


def test_hdf5_url_is_rejected(server):
    pytest.importorskip("h5py")
    with pytest.raises(ValueError, match="not read by URL") as error_info:
        PCA().fit(server.get_http_url(server.directory / "data.h5"))
    assert_no_credentials(error_info.value)


@pytest.mark.parametrize("order", "CF")
def test_npy_is_fetched_once_in_ranges(server, order):
    X = generate_data(600_000, 4).astype("f4", order)
    assert_fits(PCA().fit(server.get_http_url(write(server.create_directory(), X, "npy"))), X, 1e-5)
    spans = [item.range.ranges[0] for item in server.requests if item.method == "GET"]
    assert max(stop - start for start, stop in spans) < X.nbytes
    assert sum(stop - start for start, stop in spans) < 1.05 * X.nbytes


def test_reads_are_concurrent(server):
    """The server blocks until there are more concurrent requests than CPUs."""
    X, request_counter, is_saturated = (
        generate_data(400 * CPU_COUNT),
        itertools.count(1),
        threading.Event(),
    )
    url = server.get_http_url(write_zarr(server.create_directory() / "X.zarr", X, chunks=(20, 5)))
    overlapped = []

    def block_request(request):
        if is_data_request(request):
            if next(request_counter) == min(4 * CPU_COUNT, 10):
                is_saturated.set()
            overlapped.append(is_saturated.wait(20))
            is_saturated.set()

    server.intercept = block_request
    assert_fits(PCA().fit(url), X)
    assert all(overlapped)


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("kind", FORMATS)
def test_transient_failures_are_retried(server, B, kind, status):
    path, attempt_counts = write(server.create_directory(), B, kind), Counter()
    data = server.get_s3_source(path) if status == 500 else server.get_http_url(path)

    def fail_twice(request):
        attempt_counts[key := (request.method, request.full_path, str(request.range))] += 1
        return create_error_response(status) if attempt_counts[key] <= 2 else None

    server.intercept = fail_twice
    assert_fits(PCA().fit(data), B)


@pytest.mark.parametrize(("status", "cause"), [(500, "failed"), (403, "was denied")])
@pytest.mark.parametrize("route", ["s3", "query", "user"])
@pytest.mark.parametrize("kind", FORMATS)
def test_persistent_failures_raise_without_credentials(server, B, kind, route, status, cause):
    path = write(server.create_directory(), B, kind)
    data = server.get_s3_source(path) if route == "s3" else server.get_http_url(path, route)
    code = "AccessDenied" if status == 403 else "InternalError"
    server.intercept = lambda request: (
        create_error_response(status, code) if is_data_request(request) else None
    )
    with pytest.raises(OSError, match=rf"X\.{kind}\S* {cause}") as error_info:
        PCA().fit(data)
    assert_no_credentials(error_info.value)


def assert_no_credentials(error):
    text = "".join(traceback.format_exception(error)) + repr(error)
    assert KEY not in text
    assert SECRET not in text
    for linked in filter(None, (error.__cause__, error.__context__)):
        assert_no_credentials(linked)


def test_open_zarr_array_errors_omit_credentials(server, B):
    array = zarr.open_array(
        server.get_http_url(write(server.create_directory(), B, "zarr"), "user"), mode="r"
    )
    assert_fits(PCA().fit(array), B)
    server.intercept = lambda request: (
        create_error_response(500) if is_data_request(request) else None
    )
    with pytest.raises(ConnectionError) as error_info:
        PCA().fit(array)
    assert_no_credentials(error_info.value)


def test_deleted_store_is_not_read_as_fill_value(server, B):
    lazy = PCA(2).fit_transform(server.get_s3_source(write(server.create_directory(), B, "zarr")))
    server.intercept = lambda request: create_error_response(404, "NoSuchBucket")
    with pytest.raises(OSError, match="the store is gone"):
        lazy.compute()


@pytest.mark.parametrize("kind", ["zarr", "npy"])
def test_truncated_objects(server, B, kind):
    path = write(server.create_directory(), B, kind)
    file = path / "c/1/0" if kind == "zarr" else path
    file.write_bytes(b"" if kind == "zarr" else file.read_bytes()[:-8])
    with pytest.raises((OSError, ValueError), match="truncated"):
        PCA().fit(server.get_s3_source(path))


def test_server_without_range_support_raises(server, B):
    path = write(server.create_directory(), B, "npy")
    server.intercept = lambda request: werkzeug.Response(path.read_bytes())
    with pytest.raises(OSError, match="ignores range requests"):
        PCA().fit(server.get_http_url(path))


@pytest.mark.parametrize("kind", FORMATS)
def test_invalid_urls_and_credentials(server, B, kind):
    path = write(server.create_directory(), B, kind)
    url, valid_options = server.upload(path), server.options
    cases = [
        (url.replace("//data", "//date"), valid_options, "Check the bucket and the path"),
        (url.replace("X.", "Y."), valid_options, "Check the bucket and the path"),
        (url.replace("X.", "Y*."), valid_options, "Nothing matches"),
        (url, valid_options | {"key": "other"}, "denied.*credentials"),
        (url, valid_options | {"pasword": SECRET}, "Check it and `storage_options`"),
        (
            url.replace("//", f"//{KEY}:{SECRET}/more@"),
            valid_options,
            "Invalid request for s3://data",
        ),
        (url.replace("//", f"//{KEY}:/{SECRET}@"), valid_options, "Invalid request for s3://data"),
        (server.get_http_url(path) + "0", {}, r"denied \(HTTP 403\)"),
        (server.get_http_url(path.with_stem("Y")), {}, "Check the bucket and the path"),
    ]
    for location, options, message in cases:
        with pytest.raises((OSError, ValueError), match=message) as error_info:
            PCA().fit(source(location, storage_options=options))
        assert_no_credentials(error_info.value)


@pytest.mark.parametrize("route", ["s3", "query", "user"])
@pytest.mark.parametrize("kind", FORMATS)
def test_credentials_are_never_shown_or_saved(server, B, tmp_path, caplog, kind, route):
    path = write(server.create_directory(), B, kind)
    data = server.get_s3_source(path) if route == "s3" else source(server.get_http_url(path, route))
    with caplog.at_level(logging.INFO), caplog.at_level(logging.DEBUG, "fsspec"):
        pca = PCA(2).fit(data)
    pca.save(tmp_path / "model.npz")
    lazy = pca.transform(data)
    displayed = [data, pca, pca.plan(data), open_dataset(data), lazy, dict(lazy.dask), caplog.text]
    saved = pickle.dumps((pca, dict(np.load(tmp_path / "model.npz"))))
    for secret in (KEY, SECRET):
        assert secret not in repr(displayed)
        assert secret.encode() not in saved


@pytest.mark.parametrize("kind", FORMATS)
def test_modified_object_changes_fingerprint(server, B, kind):
    data = server.get_s3_source(write(directory := server.create_directory(), B, kind))
    before = open_dataset(data).provenance.compute_fingerprint()
    assert open_dataset(data).provenance.compute_fingerprint() == before
    B[1500, 2] += 1
    assert (
        open_dataset(
            server.get_s3_source(write(directory, B, kind))
        ).provenance.compute_fingerprint()
        != before
    )


def test_checkpoint_requires_same_objects(server, B, tmp_path):
    path, checkpoint = write_zarr(server.create_directory() / "X.zarr", B), tmp_path / "fit.npz"
    data = server.get_s3_source(path)
    server.intercept = lambda request: (
        create_error_response(500) if request.path.endswith("c/4/0") else None
    )
    with pytest.raises(ConnectionError):
        PCA().fit(data, checkpoint=checkpoint)
    assert SECRET not in repr(dict(np.load(checkpoint)))
    stale, server.intercept = checkpoint.read_bytes(), None
    assert_fits(PCA().fit(data, checkpoint=checkpoint), B)

    checkpoint.write_bytes(stale)
    zarr.open_array(path)[1000, 0] = 5
    with pytest.raises(ValueError, match="belongs to other data"):
        PCA().fit(server.get_s3_source(path), checkpoint=checkpoint)


def test_checkpoint_detects_new_chunks_of_open_array(server, B, tmp_path):
    B[-1, 0] = np.nan
    url = server.upload(write_zarr(server.create_directory() / "X.zarr", B))
    array = zarr.open_array(url, storage_options=server.options)
    with pytest.raises(ValueError, match="missing value"):
        PCA().fit(array, checkpoint=tmp_path / "fit.npz")
    array[1000:] = 1
    with pytest.raises(ValueError, match="belongs to other data"):
        PCA().fit(array, checkpoint=tmp_path / "fit.npz")


def test_unlistable_store_rejects_checkpoint(server, B, tmp_path):
    path = write(server.create_directory(), B, "zarr")
    unlisted = [server.get_http_url(path), server.get_s3_source(path)]
    server.intercept = lambda r: (
        create_error_response(403, "AccessDenied") if "list-type" in r.args else None
    )
    for data in unlisted:
        assert_fits(PCA().fit(data), B)
        with pytest.raises(ValueError, match="Omit `checkpoint`"):
            PCA().fit(data, checkpoint=tmp_path / "fit.npz")


def test_modified_object_is_detected(server, B, monkeypatch):
    data = server.get_s3_source(write(directory := server.create_directory(), B, "npy"))
    lazy = PCA(2).fit_transform(data)
    call_before_first_read(monkeypatch, lambda: server.upload(write(directory, B + 1, "npy")))
    for call in (lambda: PCA().fit(data), lazy.compute):
        with pytest.raises(OSError, match=r"X\.npy has changed"):
            call()


def test_query_is_unchanged_and_encoding_is_identity(server, B):
    url = server.get_http_url(write(server.create_directory(), B, "npy")) + "&a=b%2Fc%20d&flag"
    assert_fits(PCA().fit(url), B)
    assert {item.query_string.decode() for item in server.requests} == {url.partition("?")[2]}
    assert {item.headers["Accept-Encoding"] for item in server.requests} == {"identity"}


def test_file_in_remote_archive(server, B):
    with zipfile.ZipFile(path := server.create_directory() / "all.zip", "w") as archive:
        archive.write(write(server.create_directory(), B, "npy"), "X.npy")
    assert_fits(
        PCA().fit(
            source(f"zip://*.npy::{server.upload(path)}", storage_options={"s3": server.options})
        ),
        B,
    )


def test_truncated_shard_with_index_at_start(server, B):
    codecs = [BytesCodec(), BloscCodec()]
    shard = ShardingCodec(chunk_shape=(500, 5), codecs=codecs, index_location="start")
    layout = {"chunks": (1000, 5), "serializer": shard, "compressors": None}
    path = write_zarr(server.create_directory() / "X.zarr", B, **layout)
    assert_fits(PCA().fit(server.get_http_url(path)), B)
    (path / "c/1/0").write_bytes((path / "c/1/0").read_bytes()[:-8])
    for data in (path, server.get_http_url(path)):
        with pytest.raises(OSError, match="truncated"):
            as_rows(data)
    with pytest.raises(OSError, match=r"c/1/0 is damaged.*truncated"):
        open_zarr_array(zarr.open_array(server.get_http_url(path, "user"), mode="r"), "X").read(
            np.s_[0:2000, 0:5]
        )


def test_command_line(server, B, cli):
    url = server.upload(write(server.create_directory(), B, "npy"))
    options = ["--storage-options", json.dumps(server.options)]
    results = [
        cli("fit", url, "-k", 2, "--out", "scores.npy", *options),
        cli("fit", server.get_http_url(write(server.create_directory(), B, "zarr")), "-k", 2),
        cli("fit", server.get_http_url(server.directory / "absent.npy", "user")),
    ]
    assert [code for code, *_ in results] == [0, 0, 1]
    assert SECRET not in repr(results)
    assert_allclose(np.load("scores.npy"), compute_scores(B, 2), atol=1e-9)


def test_checkpoint_in_bucket(server, B, monkeypatch):
    monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "s3", server.options)
    url = "s3://data/fits/checkpoint.npz"

    def generate_blocks():
        for number, block in enumerate(np.array_split(B, 10)):
            if is_interrupted and number == 7:
                raise KeyboardInterrupt
            yield block

    is_interrupted = True
    with pytest.raises(KeyboardInterrupt):
        PCA(2).fit(generate_blocks, checkpoint=url)
    is_interrupted = False
    with pytest.raises(ValueError, match="other settings"):
        PCA(3).fit(generate_blocks, checkpoint=url)
    assert_array_equal(
        PCA(2).fit(generate_blocks, checkpoint=url).components_,
        PCA(2).fit(generate_blocks).components_,
    )
    assert not server.client.list_objects_v2(Bucket="data", Prefix="fits/")["KeyCount"]
