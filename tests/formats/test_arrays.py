"""Conformance and format-specific tests of NumPy, sparse, npy, zarr and dask inputs."""

import pickle
import shutil
import sys

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from conformance import Conformance, as_rows
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    SHARED,
    assert_fits,
    compute_scores,
    generate_data,
    generate_gaussian,
    needs_shared,
    write_zarr,
)
from reading import read_values
from scipy import sparse
from stores import CountingStore
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from zarr.storage import LocalStore, MemoryStore, StorePath, ZipStore

from chunkpca import PCA, moments, source
from chunkpca._formats.memory import open_mapped_file
from chunkpca._formats.npy import open_contiguous_array
from chunkpca._formats.zarr.decoder import create_local_decoder
from chunkpca._io.opening import open_dataset
from chunkpca._storage.location import LocalPath

ZARR_LAYOUTS = {
    "v3": {},
    "grid": {"chunks": (70, 2)},
    "one chunk": {"chunks": (1000, 10)},
    "sharded": {"chunks": (25, 3), "shards": (100, 6)},
    "blosc": {"compressors": BloscCodec()},
    "gzip and checksum": {"compressors": [GzipCodec(), Crc32cCodec()]},
    "raw big-endian": {"compressors": None, "serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 0)), "compressors": ZstdCodec()},
    "zstd twice": {"compressors": [ZstdCodec(), ZstdCodec()]},
    "v2": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 Fortran": {
        "zarr_format": 2,
        "order": "F",
        "chunks": (70, 4),
        "compressors": numcodecs.Zlib(),
    },
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2 filtered": {
        "zarr_format": 2,
        "filters": numcodecs.Shuffle(8),
        "compressors": numcodecs.Blosc(),
    },
}


def write_npy(directory, X, name="x.npy"):
    np.save(directory / name, X)
    return directory / name


def write_npy_shards(directory, X):
    for number, rows in zip([1, 2, 3, 10], np.split(X, [100, 100, 350]), strict=True):
        write_npy(directory, rows, f"part-{number}.npy")
    return directory


def write_zarr_group(directory, X):
    group = zarr.open_group(directory / "group.zarr", mode="w")
    group.create_array("other", data=np.zeros(3))
    group.create_array("deep/x", data=X, chunks=(100, 6))
    return source(directory / "group.zarr", variable="deep/x")


def write_zip_store(directory, X):
    with ZipStore(directory / "x.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=X, chunks=(100, X.shape[1]))
    return directory / "x.zarr.zip"


def create_unknown_length_array(directory, X):
    padded = np.insert(X, [0, 200, 200], -1.0, axis=0)
    x = da.from_array(padded, ((1, 200, 2, 400), -1))
    return x[x[:, 0] != -1]


def create_buffer_reusing_stream(directory, X):
    def generate_blocks():
        buffer = np.empty((50, X.shape[1]))
        for start in range(0, len(X), 50):
            buffer[:] = X[start : start + 50]
            yield buffer

    return generate_blocks


def create_memmap_view(directory, X):
    padded = np.pad(X, ((3, 2), (1, 1)))
    return np.load(write_npy(directory, padded), mmap_mode="r")[3:-2, 1:-1]


INPUTS = {
    "array": lambda directory, X: X,
    "Fortran array": lambda directory, X: np.asfortranarray(X),
    "big-endian array": lambda directory, X: X.astype(">f8"),
    "nested lists": lambda directory, X: X.tolist(),
    "masked array": lambda directory, X: np.ma.array(np.nan_to_num(X), mask=np.isnan(X)),
    "list of blocks": lambda directory, X: np.array_split(X, 7),
    "features first": lambda directory, X: source(X.T.copy(), features=0),
    "nodata": lambda directory, X: source(np.nan_to_num(X, nan=-9999), nodata=-9999),
    "columns": lambda directory, X: source(np.c_[X[:, :1], X[:, ::-1]], columns=range(6, 0, -1)),
    "csr": lambda directory, X: sparse.csr_matrix(X),
    "coo": lambda directory, X: sparse.coo_array(X),
    "npy": write_npy,
    "Fortran npy": lambda directory, X: write_npy(directory, np.asfortranarray(X)),
    "npy directory": write_npy_shards,
    "npy glob": lambda directory, X: str(write_npy_shards(directory, X) / "part-*.npy"),
    "npy list": lambda directory, X: [
        write_npy(directory, X[:9], "z.npy"),
        write_npy(directory, X[9:], "a.npy"),
    ],
    "memmap view": create_memmap_view,
    "zarr array": lambda directory, X: zarr.open_array(write_zarr(directory / "x.zarr", X)),
    "zarr in memory": lambda directory, X: zarr.open_array(write_zarr(MemoryStore(), X)),
    "zarr in a group": write_zarr_group,
    "zipped zarr": write_zip_store,
    "dask": lambda directory, X: da.from_array(X, (130, 4)),
    "dask with empty blocks": lambda directory, X: da.from_array(X, ((0, 300, 0, 300), -1)),
    "dask of unknown length": create_unknown_length_array,
    "dask with undeclared mask": lambda directory, X: da.from_array(X, (130, -1)).map_blocks(
        lambda b: np.ma.array(np.nan_to_num(b), mask=np.isnan(b)), meta=X[:0]
    ),
    "dask sparse": lambda directory, X: da.from_array(X, (130, 4)).map_blocks(sparse.csr_array),
    "callable": create_buffer_reusing_stream,
} | {
    f"zarr {name}": lambda directory, X, options=options: write_zarr(
        directory / "x.zarr", X, **options
    )
    for name, options in ZARR_LAYOUTS.items()
}


class TestConformance(Conformance):
    @pytest.fixture(params=INPUTS)
    def stored(self, request, tmp_path):
        return lambda X: INPUTS[request.param](tmp_path, X)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">u2", "i8", "f2", ">f4", "g"])
def test_real_dtypes(dtype):
    X = np.abs(generate_data() * 3).astype(int) % 2 if dtype == "?" else np.abs(generate_data() * 3)
    X = X.astype(dtype)
    pca = PCA().fit(X)
    assert_fits(pca, X.astype("f8"))
    assert pca.transform(X).dtype == ("f4" if dtype in ("f2", ">f4") else "f8")


@pytest.mark.parametrize("layout", ZARR_LAYOUTS)
def test_local_decoder_matches_zarr(tmp_path, layout):
    options = {"chunks": (70, 6), "fill_value": 7} | ZARR_LAYOUTS[layout]
    array = zarr.create_array(tmp_path / "x.zarr", shape=(600, 6), dtype="f8", **options)
    array[:130], array[460:] = (
        generate_gaussian(130, 6),
        generate_gaussian(140, 6),
    )  # Other chunks are absent.
    read = create_local_decoder(array)
    assert (read is None) == (layout == "v2 filtered")
    for region in [np.s_[0:600, 0:6], np.s_[33:471, 1:5], np.s_[70:71, 2:3], np.s_[300:310, 0:6]]:
        assert read is None or np.array_equal(read(region), array[region])


@pytest.mark.parametrize("codec", [ZstdCodec(), BloscCodec()])
def test_large_chunks_with_two_compressors(tmp_path, codec):
    X = generate_gaussian(600, 130)
    path = write_zarr(tmp_path / "x.zarr", X, chunks=(400, 130), compressors=[codec, codec])
    assert_array_equal(as_rows(path), zarr.open_array(path)[...])


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs zarr 3.2")
def test_rectilinear_chunks(B, tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        write_zarr(tmp_path / "x.zarr", B, chunks=[[300, 1000, 700], [2, 3]])
        assert_fits(PCA().fit(tmp_path / "x.zarr"), B)


def test_zip_file_with_store_in_subdirectory(B, tmp_path):
    write_zarr(tmp_path / "x.zarr", B)
    path = shutil.make_archive(tmp_path / "x.zarr", "zip", tmp_path, "x.zarr")
    assert_array_equal(as_rows(path), B)


@pytest.mark.parametrize("state", ["writable", "replaced"])
def test_zip_store_that_cannot_be_reopened_stays_in_this_process(B, tmp_path, state):
    path = write_zip_store(tmp_path, B)
    assert open_dataset(path).provenance.is_portable
    with ZipStore(path, mode="w" if state == "writable" else "r") as store:
        array = zarr.create_array(store, data=B) if state == "writable" else zarr.open_array(store)
        if state == "replaced":
            path.unlink()
            write_zip_store(tmp_path, 2 * B)
        assert not open_dataset(array).provenance.is_portable
        pca = PCA(2).fit(array)
        assert_fits(pca, B)
        result = pca.transform(array)
        with pytest.raises(TypeError, match=r"ZipStore.*Pass its path"):
            pickle.dumps(result)
        assert_allclose(result, compute_scores(B, 2), atol=1e-9)
    assert_array_equal(as_rows(path), 2 * B if state == "replaced" else B)


def test_pickled_zip_store_ignores_the_working_directory(B, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ZipStore(write_zip_store(tmp_path, B).name, mode="r") as store:
        pickled = pickle.dumps(PCA(2).fit_transform(zarr.open_array(store, mode="r")))
    monkeypatch.chdir(tmp_path.parent)
    assert_allclose(pickle.loads(pickled), compute_scores(B, 2), atol=1e-9)


def test_unknown_codec_error_names_the_codec(B, tmp_path):
    metadata = write_zarr(tmp_path / "x.zarr", B) / "zarr.json"
    metadata.write_text(metadata.read_text().replace("zstd", "unheard-of"))
    with pytest.raises(ValueError, match="unheard-of"):
        PCA().fit(tmp_path / "x.zarr")


@pytest.mark.parametrize("order", "CF")
def test_npy_regions_match_numpy(tmp_path, order):
    path = write_npy(tmp_path, generate_gaussian(6, 50, 3000).astype(">f4", order))
    expected, rng = np.load(path), np.random.default_rng(0)
    array = open_contiguous_array(
        LocalPath(path), 128, expected.shape, expected.dtype, order == "F"
    )
    for _ in range(60):
        edges = [sorted(rng.choice([0, 1, 2, n // 2, n], 2, False)) for n in expected.shape]
        region = tuple(slice(*map(int, axis_edges)) for axis_edges in edges)
        assert_array_equal(array.read(region), expected[region])


@pytest.mark.parametrize(("shape", "chunks"), [((2000, 5), (500, 2)), ((80_000, 64), (5000, 48))])
def test_chunks_are_read_lazily_and_once_per_pass(tmp_path, shape, chunks):
    X = generate_data(*shape).astype("f4")
    store = CountingStore(LocalStore(write_zarr(tmp_path / "x.zarr", X, chunks=chunks)))
    array = zarr.open_array(store)
    store.reads.clear()
    pca = PCA(2).fit(array)
    lazy = pca.transform(array)
    assert isinstance(lazy, da.Array)
    assert list((+store.reads).values()) == [1] * array.nchunks
    assert_allclose(lazy.compute(), compute_scores(X, 2), atol=2e-2)
    assert list((+store.reads).values()) == [2] * array.nchunks


def test_dask_arrays_run_on_the_users_scheduler(B):
    calls = []

    def run_graph(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=run_graph):
        pca = PCA(2).fit(da.from_array(B, (300, 2)))
        pca.transform(da.from_array(B, (300, 2)))
    assert len(calls) == 1
    assert_fits(pca, B)


def test_wrong_dask_chunks_fit_but_raise_on_write(B, tmp_path):
    x = da.from_array(B, (300, 5)).map_blocks(lambda block: block[block[:, 0] > 0])
    pca = PCA().fit(x)
    assert_fits(pca, B[B[:, 0] > 0])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        pca.transform(x, out=tmp_path / "scores.zarr")


def test_transform_of_iterator_preserves_block_sizes(B):
    blocks = np.split(B, [5, 5, 700])
    result = PCA(2).fit(iter(blocks)).transform(iter(blocks))
    assert [len(axis_edges) for axis_edges in result] == [5, 0, 695, 1300]


def test_callable_with_exhausted_iterator_raises():
    X = generate_gaussian(100, 3) * [1, 1e-9, 1] @ np.tri(3)
    exhausted = iter([X, X])
    with pytest.raises(ValueError, match="fresh iterator"):
        PCA().fit(lambda: exhausted)


@pytest.mark.parametrize("form", ["array", "zarr", "dask", "npy"])
@pytest.mark.parametrize("features", [0, 1, 2, (0, 2), (1, 2)])
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_any_axes_of_3d_array_can_be_features(tmp_path, form, features, solver):
    cube = generate_gaussian(7, 9, 11) * np.arange(1, 12) * np.arange(1, 10)[:, None]
    data = {
        "array": lambda: cube,
        "zarr": lambda: write_zarr(tmp_path / "x.zarr", cube, chunks=(3, 4, 5)),
        "dask": lambda: da.from_array(cube, (3, 4, 5)),
        "npy": lambda: write_npy(tmp_path, cube),
    }[form]()
    axes = np.atleast_1d(features)
    features_last = np.moveaxis(cube, axes, range(3 - axes.size, 3))
    rows = features_last.reshape(-1, np.prod(features_last.shape[3 - axes.size :]))
    expected = compute_scores(rows, 2).reshape(*features_last.shape[: 3 - axes.size], 2)
    if features == 0:
        expected = np.moveaxis(expected, -1, 0)

    data = source(data, features=features)
    pca = PCA(2, solver=solver).fit(data)
    assert_fits(pca, rows)
    for out in (None, tmp_path / "scores.zarr", tmp_path / "scores.npy"):
        assert_allclose(pca.transform(data, out=out), expected, atol=1e-9)
    full_pca = PCA(solver=solver).fit(data)
    for out in (None, tmp_path / "reconstruction.zarr", tmp_path / "reconstruction.npy"):
        assert_allclose(full_pca.reconstruct(data, out=out), cube, atol=1e-9)


def test_sparse_duplicates_are_summed_without_overflow_or_mutation():
    X = sparse.coo_array((np.array([200, 200, 1, 3], "u1"), ([0, 0, 1, 2], [0, 0, 1, 1])))
    assert_allclose(moments(X).mean, [400 / 3, 4 / 3])
    assert X.nnz == 4


def test_memmap_of_deleted_file_is_readable(B, tmp_path):
    mapped = np.load(write_npy(tmp_path, B), mmap_mode="r")
    (tmp_path / "x.npy").unlink()
    write_npy(tmp_path, B + 1)
    assert_fits(PCA().fit(mapped), B)


MEMMAP_VIEWS = {
    "memmap": lambda array: array,
    "ndarray slice": lambda array: np.asarray(array)[3:, 1:],
    "reversed": lambda array: array[::-1],
    "windows": lambda array: np.lib.stride_tricks.sliding_window_view(array[:, 0], 4),
    "masked": lambda array: np.ma.masked_greater(array, array.mean(), copy=False),
}


@pytest.mark.parametrize("view", MEMMAP_VIEWS)
@pytest.mark.parametrize("mode", ["r", "c"])
def test_memmap_view_reports_its_file_and_reads_the_mapped_values(B, tmp_path, mode, view):
    path = write_npy(tmp_path, B)
    array = MEMMAP_VIEWS[view](np.load(path, mmap_mode=mode))
    expected = np.array(np.ma.filled(array, np.nan))
    assert open_dataset(array).provenance.local_paths == (str(path),)
    assert_array_equal(read_values(array), expected)

    np.save(tmp_path / "new.npy", np.vstack([B[:100] + 1, B[100:]]))
    (tmp_path / "new.npy").replace(path)
    assert_array_equal(read_values(array), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/maps")
def test_memmap_at_an_offset_is_read_through_its_file(B, tmp_path):
    (path := tmp_path / "x.bin").write_bytes(bytes(70_000) + B.tobytes())
    file = open_mapped_file(np.memmap(path, B.dtype, "r", 70_000, B.shape)[5:])
    assert_array_equal(file.read((slice(0, 10), slice(0, 5))), B[5:15])


def test_zarr_store_is_read_like_a_path(B, tmp_path):
    for store in (LocalStore(tmp_path / "x.zarr"), MemoryStore()):
        zarr.create_group(store).create_array("frames", data=B)
        for data in (store, source(store, variable="frames"), StorePath(store, "frames")):
            assert_fits(PCA().fit(data), B)
    with pytest.raises(FileNotFoundError):
        PCA().fit(LocalStore(tmp_path / "absent.zarr"))
    assert not (tmp_path / "absent.zarr").exists()


def test_zarr_group_with_anndata_member_names_is_not_anndata(B):
    group = zarr.create_group(MemoryStore())
    for name in ("X", "obs", "var"):
        group.create_array(name, data=B)
    assert_fits(PCA().fit(source(group, variable="obs")), B)


def test_matrix_market_directory_error_names_its_reader(tmp_path):
    for name in ("matrix.mtx", "features.tsv", "barcodes.tsv"):
        (tmp_path / name).write_text("1\n")
    with pytest.raises(ValueError, match="read_10x_mtx"):
        PCA().fit(tmp_path)


@needs_shared
@pytest.mark.parametrize("name", sorted(path.name for path in SHARED.glob("zarr/*.zarr")))
def test_stores_from_other_writers(name):
    path = SHARED / "zarr" / name
    if name == "z5py_v2_gzip.zarr":  # It declares gzip and holds zlib.
        with pytest.raises(OSError, match=r"chunk .*0\.0\.0"):
            moments(source(path, features=-1))
        return
    array = zarr.open_array(path / "group/array" if (path / "group").is_dir() else path, mode="r")
    shape = array.shape
    if shape == (512, 512, 3):
        image = pytest.importorskip("matplotlib.image")
        expected = np.round(image.imread(SHARED / "zarr" / "reference_image.png") * 255)
    elif "nanfill" in name:
        expected = array[...]
    else:
        expected = np.arange(np.prod(shape)).reshape(shape)
    rows = expected.reshape(-1, shape[-1]).astype("f8")
    rows = np.where(np.isnan(rows), np.nanmean(rows, 0), rows)[~np.isnan(rows).all(1)]
    result = moments(source(path, features=-1), missing="mean")
    assert result.count == len(rows)
    assert_array_equal(np.isnan(result.mean), np.isnan(rows[0]))
    assert_allclose(result.covariance(), np.cov(rows.T), rtol=1e-11)
