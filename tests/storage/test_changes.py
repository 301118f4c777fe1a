"""Passes and lazy results detect modified input files."""

import os
import shutil

import dask.array
import numpy as np
import pytest
import zarr
from conformance import call_before_first_read
from oracle import assert_fits, write_zarr

from chunkpca import PCA
from chunkpca._io.opening import open_dataset


def test_replacement_with_same_size_and_mtime_is_detected(B, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", B)
    np.save(other := tmp_path / "y.npy", 3 * B)
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    # File times advance in ticks of a few milliseconds.
    while other.stat().st_ctime_ns == path.stat().st_ctime_ns:
        other.chmod(0o644)
    call_before_first_read(monkeypatch, lambda: other.replace(path))
    with pytest.raises(OSError, match=r"x\.npy has changed"):
        PCA(2, solver="krylov").fit(path)


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (1000, 5)}])
@pytest.mark.parametrize("value", [1, 0], ids=["rewritten", "removed"])
def test_chunk_modified_during_fit_is_detected(B, tmp_path, monkeypatch, layout, value):
    array = zarr.open_array(write_zarr(tmp_path / "x.zarr", B, chunks=(100, 5), **layout))
    call_before_first_read(monkeypatch, lambda: array.__setitem__(slice(1000, None), value))
    with pytest.raises(OSError, match=r"x\.zarr has changed"):
        PCA(2).fit(array)


def test_memmap_truncated_during_fit_is_detected(B, tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", B)
    call_before_first_read(monkeypatch, lambda: os.truncate(path, 128))
    with pytest.raises(OSError, match=r"x\.npy has changed"):
        PCA(2).fit(np.load(path, mmap_mode="r"))


def test_lazy_result_rejects_stale_header(B, tmp_path):
    np.save(tmp_path / "1.npy", B), np.save(tmp_path / "2.npy", B)
    store = write_zarr(tmp_path / "x.zarr", B)
    files, chunks = map(PCA(2).fit(B).transform, (tmp_path / "*.npy", store))
    np.save(tmp_path / "2.npy", np.asfortranarray(B))
    shutil.rmtree(store)
    write_zarr(store, B, zarr_format=2)
    files[: len(B)].compute()
    with pytest.raises(OSError, match=r"2\.npy has changed"):
        files.compute()
    with pytest.raises(OSError, match=r"zarr\.json was deleted"):
        chunks.compute()


def test_large_store_is_not_listed_for_slice(B, tmp_path):
    array = zarr.create_array(tmp_path / "x.zarr", shape=(10**8, 5), chunks=(1000, 5), dtype="f8")
    array[: len(B)] = B
    dataset = open_dataset(dask.array.from_zarr(array)[: len(B)])
    with dataset.provenance.check_unchanged():
        assert [file.name for file in dataset.provenance.versions] == ["zarr.json"]


def test_result_can_be_stored_in_input_group(B, tmp_path):
    group = zarr.open_group(tmp_path / "x.zarr", mode="w")
    lazy = PCA(2).fit_transform(group.create_array("rows", data=B, chunks=(500, 5)))
    lazy.store(group.create_array("scores", shape=lazy.shape, chunks=lazy.chunksize, dtype="f8"))
    np.testing.assert_array_equal(group["scores"], lazy.compute())


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_modified_file_of_dask_frame_is_detected(B, tmp_path, kind):
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    path = tmp_path / f"x.{kind}"
    write = getattr(pd.DataFrame(B).add_prefix("x"), f"to_{kind}")
    write(path, index=False)

    def modify_file(block):
        with path.open("ab") as file:
            file.write(b"\n")
        return block

    frame = getattr(dd, f"read_{kind}")(path)
    with pytest.raises(OSError, match=rf"x\.{kind} has changed"):
        PCA(2).fit(frame.map_partitions(modify_file, meta=frame._meta))


def test_rewrite_in_place_with_restored_mtime_is_detected(B, tmp_path):
    np.save(path := tmp_path / "x.npy", B)
    lazy, status = PCA(2).fit(B).transform(path), path.stat()
    B[1000, 2] += 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        np.save(path, B)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OSError, match=r"x\.npy has changed"):
        lazy.compute()


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_chmod_and_hard_link_do_not_abort_fit(B, tmp_path, monkeypatch, name):
    def change_metadata():
        for index, file in enumerate([file for file in tmp_path.rglob("*") if file.is_file()]):
            previous_ctime = file.stat().st_ctime_ns
            (tmp_path / f"link{index}").hardlink_to(file)
            while file.stat().st_ctime_ns == previous_ctime:
                file.chmod(0o600)

    path = tmp_path / name
    np.save(path, B) if path.suffix == ".npy" else write_zarr(path, B)
    call_before_first_read(monkeypatch, change_metadata)
    assert_fits(PCA(2).fit(path), B)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_changed_inode_numbers_do_not_abort_fit(B, tmp_path, monkeypatch, name):
    def replace_files_by_copies():
        for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
            shutil.copy2(file, tmp_path / "copy").replace(file)

    path = tmp_path / name
    np.save(path, B) if path.suffix == ".npy" else write_zarr(path, B)
    call_before_first_read(monkeypatch, replace_files_by_copies)
    assert_fits(PCA(2).fit(path), B)
