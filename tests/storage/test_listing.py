"""Expansion of paths, globs and directories into data files, and detection of their format."""

import io
import os
import sys
import tarfile
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
from conformance import as_array, as_rows
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data, write_zarr

from chunkpca import PCA, source
from chunkpca._data.options import ReadOptions
from chunkpca._io.detection import list_data_files


@pytest.fixture(params=["local", "URL"])
def select_files(request, tmp_path):
    """Yield a function that creates files, and returns the names of those that `path` selects."""
    root = f"memory://{tmp_path}" if request.param == "URL" else str(tmp_path)
    filesystem, directory = fsspec.url_to_fs(root, auto_mkdir=True)

    def create_and_select(names, path="", **options):
        for name in names.split():
            filesystem.pipe_file(f"{directory}/{name}", b"\0")
        files = list_data_files(ReadOptions(f"{root}/{path}", **options))
        return " ".join(str(file).partition(f"{tmp_path}/")[2] for file in files)

    yield create_and_select
    filesystem.rm(directory, recursive=True)


@pytest.mark.parametrize("path", ["", "*", "**", "**/*"])
def test_directories_and_globs_select_same_files(select_files, path):
    sidecars = "README.txt LICENSE _SUCCESS .a.npy.crc info.json plot.png _temporary/c.npy"
    actual = select_files(f"a10.npy a2.npy deep/b.npy {sidecars}", path)
    assert actual == "a2.npy a10.npy deep/b.npy"


@pytest.mark.parametrize(
    ("names", "path", "expected"),
    [
        ("a.tif a.tif.aux.xml a.tif.ovr a.tfw", "a.*", "a.tif"),
        ("a.img a.hdr", "", "a.img"),
        ("a a.hdr", "*.hdr", "a.hdr"),
        ("a.png b.png README", "", "a.png b.png"),
        ("a.bed a.bim a.fam a.log", "", "a.bed"),
        ("a/zarr.json a/c/0 b/.zarray b/0", "", "a b"),
        ("a.zarr/zarr.json a.zarr/x/zarr.json", "**/*.zarr", "a.zarr"),
        ("_a.npy b.npy", "_*", "_a.npy"),
        ("a.xlsx ~$a.xlsx", "*.xlsx", "a.xlsx"),
        ("a.npy lost+found/b.npy", "", "a.npy"),
        ("run[1]/a.npy run1/b.npy", "run[1]", "run[1]/a.npy"),
        ("run[1]/a.npy run1/b.npy", "run[1]/*.npy", "run[1]/a.npy"),
        ("x/a[1].npy x/a1.npy y/a1.npy", "*/a[1].npy", "x/a[1].npy y/a1.npy"),
    ],
)
def test_sidecar_files_are_skipped(select_files, names, path, expected):
    assert select_files(names, path) == expected


def test_possible_data_files_are_reported(select_files):
    with pytest.raises(ValueError, match=r"holds 000000_0.*format='parquet'.*'\*\.parquet'"):
        select_files("a.parquet 000000_0")
    assert select_files("", format="parquet") == "000000_0 a.parquet"
    with pytest.warns(UserWarning, match=r"_b\.parquet is skipped"):
        assert select_files("_b.parquet", "*.parquet") == "a.parquet"


@pytest.mark.parametrize(
    ("names", "path", "table"),
    [
        ("t/a.parquet t/_delta_log/0.json", "t", "Delta"),
        ("t/y=1/m=2/a.parquet t/_delta_log/0.json", "t/y=1/*/*.parquet", "Delta"),
        ("t/data/a.parquet t/metadata/v1.metadata.json t/metadata/s.avro", "t", "Iceberg"),
        ("t/data/y=1/a.parquet t/metadata/v1.metadata.json", "t/data", "Iceberg"),
        ("t/p/a.parquet t/.hoodie/hoodie.properties", "", "Hudi"),
    ],
)
def test_transactional_tables_are_rejected(select_files, names, path, table):
    with pytest.raises(ValueError, match=f"{table} table, whose files can hold deleted rows"):
        select_files(names, path)


def test_existing_path_is_not_expanded_as_glob(B, tmp_path, monkeypatch):
    for directory, X in (("run[1]", B), ("run1", B[:10])):
        (tmp_path / directory).mkdir()
        np.save(tmp_path / directory / "a.npy", X)
    monkeypatch.chdir(tmp_path / "run[1]")
    assert_array_equal(as_rows("*.npy"), B)
    write_zarr(Path("x.zarr"), B[:10])
    for name in ("x.zarr#2", "x.zarr?2", "a::b/x.zarr"):
        write_zarr(Path(name), B)
        assert_array_equal(as_rows(name), B)
    assert_array_equal(as_rows(f"file://localhost{tmp_path}/run%5B1%5D/a.npy"), B)


def test_symlink_cycle_is_read_once(B, tmp_path):
    np.save(tmp_path / "a.npy", B)
    (tmp_path / "latest").symlink_to(tmp_path)
    assert_array_equal(as_rows(tmp_path), B)


def test_text_files_are_skipped_among_binary_files(B, tmp_path):
    np.save(tmp_path / "a.npy", B)
    (tmp_path / "nohup.out").write_text("Finished.")
    (tmp_path / "DONE").touch()
    assert_array_equal(as_rows(tmp_path), B)
    np.save(tmp_path / "b.npy", B)
    (tmp_path / "a.csv").write_text("1,2")
    with pytest.raises(ValueError, match=r"several formats.*'\*\.npy'"):
        as_rows(tmp_path)


def test_explicit_format(B, tmp_path):
    with (path := tmp_path / "rows.bin").open("wb") as file:
        np.save(file, B)
    with pytest.raises(ValueError, match="say which with `format`"):
        PCA().fit(path)
    with pytest.raises(ValueError, match="`format` must be one of npy, zarr"):
        PCA().fit(source(path, format="bin"))
    assert_fits(PCA().fit(source(path, format="npy")), B)


def test_synchronous_filesystem_is_thread_safe(tmp_path):
    X = generate_data(64_000, 16)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for index, rows in enumerate(np.split(X, 64)):
            np.save(tmp_path / "part.npy", rows)
            archive.add(tmp_path / "part.npy", f"{index}.npy")
    data = source("tar://*.npy", storage_options={"fo": str(tmp_path / "a.tar")})
    assert_fits(PCA(n_jobs=8).fit(data), X)


def format_csv(X):
    pytest.importorskip("pyarrow")
    return "\n".join(["a,b,c,d,e", *(",".join(map(repr, row)) for row in X.tolist())]).encode()


def test_standard_input(B, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(format_csv(B))))
    assert_allclose(as_array(PCA(2).fit_transform("-")), compute_scores(B, 2), atol=1e-9)
    with pytest.raises(ValueError, match="Omit `checkpoint`"):
        PCA(2).fit("-", checkpoint=tmp_path / "fit.npz")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_named_pipe_is_read_once_per_call(B, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for X in (B, B[:100]):
        threading.Thread(target=pipe.write_bytes, args=[format_csv(X)], daemon=True).start()
        assert_fits(PCA().fit(pipe), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda url: PCA.load(Path(url)),
        lambda url: PCA().fit(Path(url)),
        lambda url: PCA().fit_transform(generate_data(), out=Path(url)),
        lambda url: PCA().fit(np.full((2, 2), url, object)),
    ],
)
def test_url_of_wrong_type_raises_without_credentials(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((FileNotFoundError, ValueError), match="http://") as error_info:
        call("http://user:secret@127.0.0.1:9/x.npy")
    assert "secret" not in str(error_info.value)
    assert not list(tmp_path.iterdir())
