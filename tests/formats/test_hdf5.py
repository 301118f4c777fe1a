"""HDF5 files and h5py objects: layouts, links, virtual sources and corruption."""

import os
import pickle

import numpy as np
import pytest
from conformance import Conformance, as_array
from numpy.testing import assert_allclose
from oracle import assert_fits, compute_scores, generate_data, generate_gaussian
from reading import read_values

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

h5py = pytest.importorskip("h5py")

LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">f8"},
    "chunked": {"chunks": (70, 4)},
    "gzip": {"chunks": (280, 4), "compression": "gzip"},
    "shuffled gzip": {"chunks": (280, 4), "compression": "gzip", "shuffle": True},
    "checksummed lzf": {"chunks": (70, 4), "compression": "lzf", "fletcher32": True},
}


def write_hdf5(path, X, name="group/X", attrs=(), **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=X, **options).attrs.update(attrs)
    return path


class TestPath(Conformance):
    @pytest.fixture(params=["contiguous", "chunked"])
    def stored(self, request, tmp_path):
        return lambda X: write_hdf5(tmp_path / "data.h5", X, **LAYOUTS[request.param])


class TestOpenDataset(Conformance):
    @pytest.fixture
    def stored(self, tmp_path):
        return lambda X: h5py.File(write_hdf5(tmp_path / "data.h5", X), "r+")["group/X"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_after_user_block(B, tmp_path, layout):
    h5py.File(tmp_path / "data.h5", "w", userblock_size=1024).close()
    assert_fits(PCA().fit(write_hdf5(tmp_path / "data.h5", B, **LAYOUTS[layout])), B)


@pytest.mark.parametrize("layout", ["chunked", "gzip"])
def test_unwritten_chunks_are_the_fill_value(B, tmp_path, layout):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("X", B.shape, "f8", fillvalue=7, **LAYOUTS[layout])[:900] = B[:900]
    B[900:] = 7
    assert_fits(PCA().fit(tmp_path / "data.h5"), B)


def test_variable_selection(B, tmp_path):
    path = write_hdf5(write_hdf5(tmp_path / "data.h5", B), np.arange(len(B)), "labels")
    assert_fits(PCA().fit(path), B)
    write_hdf5(path, 2 * B, "double")
    with pytest.raises(ValueError, match=r"several data sets.*'double', 'group/X'.*`variable`"):
        PCA().fit(path)
    with pytest.raises(ValueError, match="has no data set 'triple'"):
        PCA().fit(source(path, variable="triple"))
    assert_fits(PCA().fit(source(path, variable="double")), 2 * B)
    with h5py.File(path) as file:
        assert_fits(PCA().fit(file["group"]), B)
        assert_fits(PCA().fit(source(file, variable="double")), 2 * B)


def test_lazy_result_outlives_the_handle(B, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "data.h5", B, chunks=(100, 5))) as file:
        dataset = file["group/X"]
        result = pickle.loads(pickle.dumps(PCA(2).fit_transform(dataset)))
    assert_allclose(as_array(result), compute_scores(B, 2), atol=1e-9)
    with pytest.raises(ValueError, match="closed"):
        PCA().fit(dataset)


def test_in_memory_and_replaced_files_are_read_through_the_handle(B, tmp_path):
    with h5py.File(tmp_path / "none.h5", "w", driver="core", backing_store=False) as file:
        assert_fits(PCA().fit(file.create_dataset("X", data=B)), B)
    with h5py.File(write_hdf5(tmp_path / "data.h5", B)) as file:
        write_hdf5(tmp_path / "other.h5", 2 * B).replace(tmp_path / "data.h5")
        assert not open_dataset(file).provenance.is_portable
        assert_fits(PCA().fit(file), B)


def test_file_that_is_open_without_locking(B, tmp_path):
    path = write_hdf5(tmp_path / "data.h5", B, chunks=(100, 5))
    with h5py.File(path, locking=False) as file:
        assert_fits(PCA().fit(file), B)
        assert_fits(PCA().fit(path), B)


def test_gzip_with_no_chunk_written(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("X", (900, 5), "f8", fillvalue=7, **LAYOUTS["gzip"])
    assert (read_values(tmp_path / "data.h5") == 7).all()


def test_three_dimensional_array(tmp_path):
    image = generate_gaussian(4, 30, 20) * np.arange(4, 0, -1)[:, None, None]
    path = write_hdf5(tmp_path / "image.h5", image, chunks=(1, 8, 8))
    assert_fits(PCA().fit(source(path, features=0)), image.reshape(4, -1).T)


def test_virtual_data_sets(B, tmp_path):
    layout = h5py.VirtualLayout(B.shape, "f8")
    for start in (0, 1000):
        write_hdf5(tmp_path / f"{start}.h5", B[start : start + 1000], "X")
        layout[start : start + 1000] = h5py.VirtualSource(f"{start}.h5", "X", (1000, 5))
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    pca = PCA().fit(path)
    assert_fits(pca, B)

    lazy = pca.transform(path)
    (tmp_path / "1000.h5").unlink()
    for read in (lazy.compute, lambda: PCA().fit(path)):
        with pytest.raises(FileNotFoundError, match=r"virtual.*1000\.h5 is missing"):
            read()
    write_hdf5(tmp_path / "1000.h5", B, "other")
    with pytest.raises(FileNotFoundError, match=r"1000\.h5:X is missing"):
        PCA().fit(path)


@pytest.mark.parametrize("layout", ["contiguous", "gzip"])
def test_truncation_error_names_the_file(B, tmp_path, layout):
    path = write_hdf5(tmp_path / "data.h5", B, **LAYOUTS[layout])
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(OSError, match=r"data\.h5 is truncated"):
        PCA().fit(path)


@pytest.mark.parametrize("layout", ["gzip", "checksummed lzf"])
def test_damaged_chunk_error_names_the_array(B, tmp_path, layout):
    path = write_hdf5(tmp_path / "data.h5", B, **LAYOUTS[layout])
    with h5py.File(path) as file:
        offset = file["group/X"].id.get_chunk_info(3).byte_offset
    with path.open("rb+") as file:
        file.seek(offset + 20)
        file.write(bytes(range(50)))
    with pytest.raises(OSError, match=r"data\.h5:/group/X is damaged"):
        PCA().fit(path)


def test_cf_packing_is_decoded(tmp_path):
    packed = (generate_data() * 100).astype("i2")
    packed[5, 1], packed[9, 2] = -32768, 32767
    attrs = {"scale_factor": 0.01, "add_offset": [280.0]}
    attrs |= {"_FillValue": np.int16(-32768), "missing_value": np.int16(32767)}
    path = write_hdf5(tmp_path / "data.h5", packed, attrs=attrs)
    assert_fits(PCA(missing="drop").fit(path), np.delete(packed, [5, 9], 0) * 0.01 + 280)


def test_invalid_inputs_raise(B, tmp_path):
    with pytest.raises(ValueError, match="needs real numbers"):
        PCA().fit(write_hdf5(tmp_path / "text.h5", np.array([[b"a", b"b"], [b"c", b"d"]])))
    with pytest.raises(ValueError, match="scale_factor holds 5 numbers"):
        PCA().fit(write_hdf5(tmp_path / "bands.h5", B, attrs={"scale_factor": [1, 2, 3, 4, 5]}))
    with pytest.raises(ValueError, match="no data set of two or more"):
        PCA().fit(write_hdf5(tmp_path / "flat.h5", B[:, 0]))


@pytest.mark.parametrize("layout", ["contiguous", "chunked", "gzip"])
def test_soft_link_through_external_link(B, tmp_path, layout):
    write_hdf5(tmp_path / "detector.h5", B, "corrected/X", **LAYOUTS[layout])
    write_hdf5(tmp_path / "detector.h5", B + 100, "data/X", **LAYOUTS[layout])
    with h5py.File(path := tmp_path / "master.h5", "w") as file:
        file["detector"] = h5py.ExternalLink("detector.h5", "/corrected")
        file["data"] = h5py.SoftLink("/detector")
        file["absent_in_target"] = h5py.SoftLink("/detector/X")
    for variable in ("data/X", "absent_in_target"):
        assert_allclose(read_values(source(path, variable=variable)), B)
        with h5py.File(path) as file:
            assert_allclose(read_values(file[variable]), B)


def test_broken_link_is_not_skipped(B, tmp_path):
    with h5py.File(path := write_hdf5(tmp_path / "master.h5", B, "mask"), "a") as file:
        file["data"] = h5py.ExternalLink("absent.h5", "/X")
    for data in (path, source(path, variable="data")):
        with pytest.raises(FileNotFoundError, match=r"link 'data'.*no target"):
            PCA().fit(data)
    assert_allclose(read_values(source(path, variable="mask")), B)


def test_external_storage_must_hold_every_value(B, tmp_path):
    first, second = tmp_path / "first.raw", tmp_path / "second.raw"
    first.write_bytes(bytes(8) + B.tobytes()[:800])
    second.write_bytes(B.tobytes()[800:])
    external = [(str(first), 8, 800), (str(second), 0, h5py.h5f.UNLIMITED)]
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_dataset("X", B.shape, B.dtype, external=external)
    assert_allclose(read_values(path), B)
    assert str(second) in open_dataset(path).provenance.local_paths
    os.truncate(second, second.stat().st_size - 1)
    with pytest.raises(OSError, match=r"second\.raw is truncated"):
        PCA().fit(path)


@pytest.mark.parametrize("stop", [None, 2000, h5py.h5s.UNLIMITED])
def test_virtual_source_must_cover_its_mapping(B, tmp_path, stop):
    source_path = write_hdf5(tmp_path / "source.h5", B, "X", maxshape=(None, 5))
    layout = h5py.VirtualLayout(B.shape, "f8", maxshape=(None, 5))
    mapped = h5py.VirtualSource("source.h5", "X", B.shape, maxshape=(None, 5))
    layout[:stop] = mapped if stop is None else mapped[:stop]
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    assert_allclose(read_values(path), B)

    with h5py.File(source_path, "a") as file:
        file["X"].resize(1000, axis=0)
    if stop == h5py.h5s.UNLIMITED:
        assert_allclose(read_values(path), B[:1000])
    else:
        with pytest.raises(OSError, match=r"all\.h5.*more values than its source"):
            PCA().fit(path)


def test_open_dataset_whose_file_was_replaced(B, tmp_path):
    with h5py.File(path := write_hdf5(tmp_path / "x.h5", B)) as file:
        write_hdf5(tmp_path / "new.h5", 5 * B).replace(path)
        assert_allclose(read_values(file["group/X"]), B)


@pytest.mark.parametrize("name", ["granule.hdf", "granule.nc", "granule"])
def test_hdf4_error_names_the_format(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x0e\x03\x13\x01" + bytes(100))
    with pytest.raises(ValueError, match=r"HDF4.*pyhdf"):
        PCA().fit(tmp_path / name)
