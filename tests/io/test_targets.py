"""`out=` writes atomically, and replaces only a previous result."""

import csv

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_scores, generate_data, write_zarr
from zarr.codecs import Crc32cCodec

from chunkpca import PCA, source, target
from chunkpca._data import output

suffixes = pytest.mark.parametrize("suffix", [".zarr", ".npy"])


def read_output(path):
    return np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")[...]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@suffixes
@pytest.mark.parametrize("form", ["blocks", "dask", "stream"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_that_span_chunk_boundaries(B, tmp_path, monkeypatch, suffix, form, seed):
    monkeypatch.setattr(output, "_CHUNK_BYTES", 16 * 130)
    blocks = np.split(B, np.sort(np.random.default_rng(seed).integers(0, 2000, 15)))
    data = {"blocks": blocks, "dask": da.concatenate(blocks), "stream": iter(blocks)}[form]
    result = PCA(2).fit(B).transform(data, out=tmp_path / f"s{suffix}")
    assert isinstance(result, da.Array)
    assert_allclose(read_output(tmp_path / f"s{suffix}"), compute_scores(B, 2), atol=1e-12)
    assert_array_equal(result, read_output(tmp_path / f"s{suffix}"))


@suffixes
def test_no_rows(B, tmp_path, suffix):
    assert PCA(2).fit(B).transform(B[:0], out=tmp_path / f"s{suffix}").shape == (0, 2)


@suffixes
def test_overwrite(B, tmp_path, suffix):
    out, pca = tmp_path / f"s{suffix}", PCA(2).fit(B)
    pca.transform(B, out=out)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pca.transform(B[:10], out=out)
    assert len(read_output(out)) == 2000
    assert_allclose(pca.transform(B[:10], out=out, overwrite=True), compute_scores(B, 2)[:10])
    assert list_names(tmp_path) == [out.name]


@suffixes
def test_failure_preserves_previous_result(B, tmp_path, suffix):
    out, pca = tmp_path / f"s{suffix}", PCA(2).fit(B)
    pca.transform(B[:10], out=out)
    B[1990, 0] = np.nan
    with pytest.raises(ValueError, match="row 1990"):
        pca.transform(np.split(B, 8), out=out, overwrite=True)
    assert (len(read_output(out)), list_names(tmp_path)) == (10, [out.name])


def test_only_previous_result_is_replaced(B, tmp_path):
    (tmp_path / "directory.zarr").mkdir()
    (tmp_path / "directory.zarr" / "thesis.tex").write_text("user data")
    (write_zarr(tmp_path / "mixed.zarr", B) / "notes.txt").write_text("user data")
    zarr.open_group(tmp_path / "group.zarr", mode="w")["x"] = B
    (tmp_path / "text.npy").write_text("user data")
    np.save(tmp_path / "raw.npy", B)
    write_zarr(tmp_path / "raw.zarr", B)
    for out in list(tmp_path.iterdir()):
        with pytest.raises(FileExistsError, match="not overwritten"):
            PCA(2).fit(B).transform(B, out=out, overwrite=True)


@pytest.mark.parametrize("open_input", [str, zarr.open_array, da.from_zarr])
def test_input_is_never_replaced(B, tmp_path, open_input):
    store = write_zarr(tmp_path / "x.zarr", B)
    (tmp_path / "link.zarr").symlink_to(store)
    for out in (store, tmp_path / "link.zarr", store / "inside.zarr"):
        with pytest.raises(ValueError, match="overlaps the input"):
            PCA(2).fit(B).transform(open_input(str(store)), out=out, overwrite=True)
    assert_array_equal(read_output(store), B)


@pytest.mark.parametrize(("out", "message"), [("s.xyz", "format"), ("no/s.zarr", "directory")])
def test_invalid_target_is_rejected_before_fit(B, tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    pca = PCA(2)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pca.fit_transform(B, out=out)
    assert not hasattr(pca, "components_")


def test_corrupt_result_fails_checksum(B, tmp_path):
    PCA(2).fit_transform(B, out=tmp_path / "s.zarr")
    chunk = tmp_path / "s.zarr/c/0/0"
    chunk.write_bytes(b"\x01" + chunk.read_bytes()[1:])
    with pytest.raises(OSError, match="c/0/0"):
        PCA().fit(tmp_path / "s.zarr")


def test_lazy_result_is_unique_and_ignores_refit(B, tmp_path):
    store, pca = write_zarr(tmp_path / "x.zarr", B), PCA(2).fit(B)
    lazy = pca.transform(store)
    assert lazy.name != pca.transform(store).name
    pca.fit(generate_data()[:, ::-1])
    assert_allclose(lazy, compute_scores(B, 2), atol=1e-12)


def test_lazy_round_trip(B, tmp_path):
    pca = PCA(whiten=True, standardize=True).fit(B)
    lazy = pca.inverse_transform(pca.transform(write_zarr(tmp_path / "x.zarr", B)))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy, B, atol=1e-12)


def read_files(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def create_hard_link(path):
    path.with_stem("link").hardlink_to(path)
    return path.with_stem("link")


def open_dask_frame(path):
    frames = pytest.importorskip("dask.dataframe")
    return frames.read_csv(path) if path.suffix == ".csv" else frames.read_parquet(path)


@pytest.mark.parametrize("method", ["transform", "reconstruct"])
@pytest.mark.parametrize(
    ("name", "open_input"),
    [
        ("x.npy", lambda path: np.load(path, mmap_mode="c")),
        ("x.npy", lambda path: np.asarray(np.load(path, mmap_mode="r"))),
        ("x.npy", lambda path: da.from_array(np.load(path, mmap_mode="r"))),
        ("x.npy", lambda path: lambda: iter([path])),
        ("x.npy", create_hard_link),
        ("x.zarr", lambda path: da.from_zarr(path, inline_array=True)),
        ("x.zarr", lambda path: PCA().fit(path).reconstruct(path)),
        ("x.parquet", open_dask_frame),
        ("x.csv", open_dask_frame),
        ("x.csv", lambda path: lambda: iter([path])),
    ],
)
def test_input_file_is_preserved_for_every_container(B, tmp_path, name, open_input, method):
    path = tmp_path / name
    if path.suffix in (".parquet", ".csv"):
        table = pytest.importorskip("pyarrow").table(dict(zip("abcde", B.T, strict=True)))
        library = pytest.importorskip(f"pyarrow{path.suffix}")
        (library.write_csv if path.suffix == ".csv" else library.write_table)(table, path)
    else:
        np.save(path, B) if path.suffix == ".npy" else write_zarr(path, B)
    before = read_files(path)
    with pytest.raises((ValueError, FileExistsError), match=r"overlaps|not overwritten"):
        getattr(PCA(2).fit(path), method)(open_input(path), out=path, overwrite=True)
    assert read_files(path) == before


@pytest.mark.parametrize(
    ("name", "open_input"),
    [
        *((f"r.{suffix}", lambda lazy, path: lazy) for suffix in ("npy", "zarr", "csv", "parquet")),
        ("r.npy", lambda lazy, path: PCA().fit(path).reconstruct(path) + 1),
        ("r.zarr", lambda lazy, path: da.from_zarr(path, inline_array=True)),
        ("r.parquet", lambda lazy, path: open_dask_frame(path)),
    ],
)
def test_result_read_by_graph_is_not_replaced(B, tmp_path, name, open_input):
    if name.endswith(("csv", "parquet")):
        pytest.importorskip("pyarrow")
    out, pca = tmp_path / name, PCA().fit(B)
    with pytest.raises(ValueError, match="overlaps the input"):
        pca.inverse_transform(open_input(pca.transform(B, out=out), out), out=out, overwrite=True)


def test_weight_file_is_not_replaced(B, tmp_path):
    np.save(weights := tmp_path / "w.npy", np.ones(len(B)))
    with pytest.raises(ValueError, match="overlaps the input"):
        PCA(2).fit_transform(B, sample_weight=weights, out=weights, overwrite=True)


@suffixes
def test_result_read_by_stream_is_replaced_at_commit(B, tmp_path, suffix):
    out, pca = tmp_path / f"s{suffix}", PCA().fit(B)
    pca.reconstruct(B, out=out)
    blocks = (read_output(out)[start : start + 500] for start in range(0, 2000, 500))
    assert_allclose(pca.transform(blocks, out=out, overwrite=True), compute_scores(B, 5), atol=1e-9)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("method", ["transform", "reconstruct", "outliers"])
def test_table_replaces_previous_result(B, tmp_path, suffix, method):
    pytest.importorskip("pyarrow")
    apply, out = getattr(PCA(2).fit(B), method), tmp_path / f"s{suffix}"
    previous = apply(B, out=out)
    assert len(apply(B[:10], out=out, overwrite=True)) == 10
    with pytest.raises(OSError, match="has changed"):
        previous.compute()


def test_table_derived_from_result_is_not_replaced(B, tmp_path):
    pq, pca = pytest.importorskip("pyarrow.parquet"), PCA(2).fit(B)
    pca.transform(B, out=tmp_path / "s.parquet")
    table = pq.read_table(tmp_path / "s.parquet").append_column("notes", [B[:, 0]])
    pq.write_table(table, tmp_path / "mine.parquet")
    with pytest.raises(FileExistsError, match="not overwritten"):
        pca.transform(B, out=tmp_path / "mine.parquet", overwrite=True)


@suffixes
@pytest.mark.parametrize("dtype", ["float16", np.float32])
def test_dtype(B, tmp_path, suffix, dtype):
    out = tmp_path / f"s{suffix}"
    result = PCA(2).fit_transform(B, out=target(out, dtype=dtype))
    assert result.dtype == read_output(out).dtype == dtype
    assert_array_equal(result, compute_scores(B, 2).astype(dtype))


@pytest.mark.parametrize(("size", "input_dtype", "dtype"), [(1e5, "f4", "f2"), (1e39, "f8", "f4")])
def test_dtype_overflow_raises(B, tmp_path, size, input_dtype, dtype):
    with pytest.raises(ValueError, match="wider `dtype`"):
        PCA(2).fit_transform(
            (B * size).astype(input_dtype), out=target(tmp_path / "s.npy", dtype=dtype)
        )
    assert not list_names(tmp_path)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("s.zarr", {"vector": "emb"}),
        ("s.npy", {"compress": True}),
        ("s.npy", {"dtype": "int8"}),
        ("s.npy", {"dtype": "invalid"}),
        ("s.npy", {"storage_options": {"anon": True}}),
    ],
)
def test_unsupported_option_is_rejected_before_fit(B, tmp_path, name, option):
    pca = PCA(2)
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        pca.fit_transform(B, out=target(tmp_path / name, **option))
    assert not hasattr(pca, "components_")


def test_compressed_zarr(B, tmp_path):
    PCA(2).fit_transform(B, out=target(tmp_path / "s.zarr", compress=True))
    assert isinstance(zarr.open_array(tmp_path / "s.zarr").compressors[0], zarr.codecs.ZstdCodec)
    assert_allclose(read_output(tmp_path / "s.zarr"), compute_scores(B, 2), atol=1e-12)


@pytest.mark.parametrize(("compress", "codec"), [(False, "UNCOMPRESSED"), (True, "ZSTD")])
def test_vector_column(B, tmp_path, compress, codec):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    data = source(pa.table({"id": np.arange(2000), "x": list(B)}), keep="id")
    out = target(tmp_path / "s.parquet", vector="emb", dtype="float16", compress=compress)
    lazy = PCA(3).fit_transform(data, out=out)
    table, expected = pq.read_table(out.path), compute_scores(B, 3).astype("f2")
    assert table.schema.types == [pa.int64(), pa.list_(pa.float16(), 3)]
    assert_array_equal(table["id"], np.arange(2000))
    assert_array_equal(table["emb"].to_pylist(), expected)
    assert_array_equal(lazy.compute()["emb"].tolist(), expected)
    stored = pq.read_metadata(out.path).row_group(0).column(1)
    assert stored.compression == codec
    assert not stored.has_dictionary_page
    assert not stored.is_stats_set


@pytest.mark.parametrize("name", ["s.npy", "s.csv", "s.parquet"])
def test_writing_imports_neither_dask_collections_nor_pandas(B, tmp_path, python, name):
    pytest.importorskip("pyarrow")
    np.save(tmp_path / "x.npy", B)
    PCA(2).fit(B).save(tmp_path / "m.npz")
    script = f"""
import sys
from chunkpca._model import export, serialization, transform
model = serialization.load_model("m.npz")
transform.Transformer(model, model.settings, "{name}", reopen=False).transform("x.npy")
export.export_loadings(model, "unit", "l{name}")
print(sorted({{"dask.array", "dask.dataframe", "pandas"}} & set(sys.modules)))
"""
    assert python("-c", script) == "[]\n"
    assert list_names(tmp_path) == [f"l{name}", "m.npz", name, "x.npy"]


def write_unmarked(path, values):
    """Write a file that resembles a result, but has no signature."""
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".zarr":
        zarr.create_array(path, data=values, fill_value=np.nan, compressors=[Crc32cCodec()])
    elif path.suffix == ".csv":
        np.savetxt(path, values, delimiter=",", header='"pca0","pca1"', comments="")
    else:
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(
            pa.table({f"pca{index}": column for index, column in enumerate(values.T)}), path
        )


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".parquet", ".csv"])
def test_file_without_signature_is_not_replaced(B, tmp_path, suffix):
    write_unmarked(out := tmp_path / f"s{suffix}", np.zeros((len(B), 2)))
    with pytest.raises(FileExistsError, match="not overwritten"):
        PCA(2).fit_transform(write_zarr(tmp_path / "x.zarr", B), out=out, overwrite=True)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("names", [list("abcde"), ["a", "b", "c", "d, e", "f"], [*"abcd", "2020"]])
def test_frame_in_memory_does_not_replace_its_source_file(B, tmp_path, names, quoting):
    pd = pytest.importorskip("pandas")
    pd.DataFrame(B, columns=names).to_csv(path := tmp_path / "x.csv", index=False, quoting=quoting)
    frame, before = pd.read_csv(path), read_files(path)
    with pytest.raises(FileExistsError, match="not overwritten"):
        PCA(2).fit(frame).reconstruct(frame, out=path, overwrite=True)
    assert read_files(path) == before


def test_file_browser_metadata_does_not_prevent_overwrite(B, tmp_path):
    pca, out = PCA(2).fit(B), tmp_path / "s.zarr"
    pca.transform(B, out=out)
    (out / ".DS_Store").touch()
    (out / "c" / "Thumbs.db").touch()
    assert len(pca.transform(B[:10], out=out, overwrite=True)) == 10


def create_scan_opener(library, function, pattern=None):
    def open_scan(path):
        scan = getattr(pytest.importorskip(library), function)
        return scan(str(path.parent / pattern if pattern else path))

    return open_scan


def open_memmap_view(path):
    return np.asarray(np.load(path, mmap_mode="c"))[::-1]


@pytest.mark.parametrize(
    ("name", "open_input"),
    [
        ("r.npy", "local://{}".format),
        ("r.npy", "simplecache::file://{}".format),
        ("r.npy", lambda path: f"dir://{path.name}::file://{path.parent}"),
        ("r.zarr", "local://{}".format),
        ("r.npy", open_memmap_view),
        (
            "r.npy",
            lambda path: source([open_memmap_view(path), open_memmap_view(path)], join="rows"),
        ),
        (
            "r.npy",
            lambda path: da.from_delayed(dask.delayed(open_memmap_view(path)), (2000, 3), "f8"),
        ),
        ("r.npy", lambda path: pytest.importorskip("xarray").DataArray(open_memmap_view(path))),
        (
            "r.npy",
            lambda path: pytest.importorskip("pandas").DataFrame(
                open_memmap_view(path), copy=False
            ),
        ),
        ("r.nc", lambda path: pytest.importorskip("netCDF4").Dataset(path)["scores"]),
        ("r.csv", create_scan_opener("polars", "scan_csv")),
        ("r.parquet", create_scan_opener("polars", "scan_parquet", "*.parquet")),
        ("r.parquet", create_scan_opener("polars", "scan_parquet", ".")),
        ("r.csv", create_scan_opener("duckdb", "read_csv")),
        ("r.parquet", create_scan_opener("duckdb", "read_parquet", "*.parquet")),
    ],
)
def test_result_used_as_input_is_not_replaced(B, tmp_path, name, open_input):
    if not name.endswith((".npy", ".zarr")):
        pytest.importorskip("netCDF4" if name.endswith(".nc") else "pyarrow")
    out, pca = tmp_path / name, PCA(3).fit(B)
    for stem in "abr":
        pca.transform(B, out=out.with_stem(stem))
    before = read_files(out)
    with pytest.raises(ValueError, match="overlaps the input"):
        PCA(2).fit_transform(open_input(out), out=out, overwrite=True)
    assert read_files(out) == before


def test_scan_does_not_protect_other_results(B, tmp_path):
    polars, pca = pytest.importorskip("polars"), PCA().fit(B)
    for stem in ("part1", "part2", "part3", "scores"):
        pca.transform(B, out=tmp_path / f"{stem}.parquet")
    scan = polars.scan_parquet(tmp_path / "part*.parquet")
    result = PCA(2).fit_transform(scan, out=tmp_path / "scores.parquet", overwrite=True)
    assert len(result) == 3 * len(B)


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("value", [0.0, -1.5, 1.25e-30, 3e200, np.nan, None])
def test_text_signature_preserves_last_value(tmp_path, suffix, value):
    pandas, out = pytest.importorskip("pandas"), tmp_path / f"s{suffix}"
    pca = PCA(1, center=False, missing="drop").fit(np.array([[1.0], [2.0]]))
    expected = np.array([] if value is None else [1.0, value]).reshape(-1, 1)
    for overwrite in (False, True):
        lazy = pca.transform(expected, out=out, overwrite=overwrite)
    assert_allclose(pandas.read_csv(out).to_numpy(float), expected, rtol=1e-14)
    assert_array_equal(lazy.compute(), expected)


def test_tsv_quotes_only_where_required(B, tmp_path):
    pandas, out = pytest.importorskip("pandas"), tmp_path / "s.tsv"
    identifiers = ["NA12878", "a b,c", "tab\there", 'a "quote"', "two\nlines", "", None]
    frame = pandas.DataFrame(B[:7], columns=list("abcde")).assign(IID=identifiers)
    lazy = PCA(2).fit_transform(source(frame, keep="IID"), out=out)
    lines = out.read_text().splitlines()
    assert lines[0] == "IID\tpca0\tpca1"
    assert [line.split("\t")[0] for line in lines[1:3]] == identifiers[:2]
    with out.open(newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t")
    assert [row[0] for row in rows] == [*identifiers[:-1], ""]
    assert_allclose(np.array(rows)[:, 1:].astype(float), compute_scores(B[:7], 2), atol=1e-12)
    assert lazy.compute()["IID"].tolist()[:-1] == identifiers[:-1]


@pytest.mark.parametrize("content", [b"a;b\r1;2\r3;4\r", b"a 1 2\n", b'"1","2"\n', b"a\rb\r"])
def test_text_file_without_second_line_feed_is_not_replaced(B, tmp_path, content):
    pytest.importorskip("pyarrow")
    (out := tmp_path / "s.csv").write_bytes(content)
    with pytest.raises(FileExistsError, match="not overwritten"):
        PCA(2).fit_transform(B, out=out, overwrite=True)
    assert out.read_bytes() == content
