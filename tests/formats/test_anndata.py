import pickle
import tracemalloc
from collections import Counter

import dask.array as da
import numpy as np
import pytest
import zarr
from conformance import Conformance, as_array
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data
from scipy import sparse

from chunkpca import PCA, source, steps
from chunkpca._io.opening import open_dataset

ad = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")
pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX_TYPES = {"dense": np.asarray, "csr": sparse.csr_matrix, "csc": sparse.csc_matrix}


def generate_counts(n=300, d=12):
    return np.random.default_rng(0).poisson(np.linspace(0.1, 2, d), (n, d)).astype("f8")


def create_anndata(X, kind="csr"):
    n, d = X.shape
    obs = pd.DataFrame(
        {
            "type": pd.Categorical(np.array(["T", "B", "NK"])[np.arange(n) % 3]),
            "depth": pd.array([None, *range(2**60, 2**60 + n - 1)], "Int64"),
        },
        pd.Index([f"cell{i}" for i in range(n)], object),
    )
    var = pd.DataFrame(
        {"highly_variable": np.arange(d) % 3 > 0, "length": np.arange(d)},
        pd.Index([f"gene{i}" for i in range(d)], object),
    )
    return ad.AnnData(MATRIX_TYPES[kind](X), obs=obs, var=var)


def store_anndata(adata, storage, directory):
    if storage == "memory":
        return adata
    if storage.startswith("zarr"):
        group = zarr.open_group(directory / "cells.zarr", mode="w", zarr_format=int(storage[-1]))
        ad.io.write_elem(group, "/", adata)
        return directory / "cells.zarr"
    path = directory / ("cells.h5" if storage == "h5" else "cells.h5ad")
    adata.write_h5ad(path, compression="gzip" if storage == "h5" else None)
    return ad.read_h5ad(path, backed="r") if storage == "backed" else path


def create_unlabelled_anndata(X, kind):
    return ad.AnnData(MATRIX_TYPES[kind](X))


class TestAnnData(Conformance):
    @pytest.fixture(params=["memory-csr", "h5ad-dense", "h5ad-csr", "h5ad-csc", "zarr3-csr"])
    def stored(self, request, tmp_path):
        storage, kind = request.param.split("-")
        return lambda X: store_anndata(create_unlabelled_anndata(X, kind), storage, tmp_path)


@pytest.mark.parametrize("kind", MATRIX_TYPES)
@pytest.mark.parametrize("storage", ["memory", "backed", "h5", "zarr2", "zarr3"])
def test_fit_and_transform_for_each_storage(tmp_path, storage, kind):
    data = store_anndata(create_anndata(generate_counts(), kind), storage, tmp_path)
    pca = PCA(3).fit(data)
    assert_fits(pca, generate_counts())
    assert list(pca.feature_names_in_[:2]) == ["gene0", "gene1"]
    result = pca.transform(data)
    assert isinstance(result, np.ndarray if storage == "memory" else da.Array)
    assert_allclose(as_array(result), compute_scores(generate_counts(), 3), atol=1e-9)


@pytest.mark.parametrize("kind", MATRIX_TYPES)
def test_views_and_dask(kind):
    adata, X = create_anndata(generate_counts(), kind), generate_counts()
    view = adata[adata.obs["type"] == "T", 2:]
    assert_fits(PCA(3).fit(view), X[::3, 2:])
    assert_fits(PCA(3).fit(view.X), X[::3, 2:])
    adata.X = da.from_array(X, (70, -1)).map_blocks(MATRIX_TYPES[kind])
    result = PCA(3).fit_transform(source(adata, keep="obs_names")).compute()
    assert list(result["obs_names"]) == list(adata.obs_names)
    assert_allclose(result.iloc[:, 1:], compute_scores(X, 3), atol=1e-9)


def test_backed_views_and_matrices(tmp_path):
    backed = store_anndata(create_anndata(generate_counts()), "backed", tmp_path)
    assert_fits(PCA(3).fit(backed[10:200, :8]), generate_counts()[10:200, :8])
    assert_fits(PCA(3).fit(backed.X), generate_counts())


@pytest.mark.parametrize("storage", ["memory", "backed", "h5ad", "zarr3"])
def test_layers_raw_and_obsm(tmp_path, storage):
    X, adata = generate_counts(), create_anndata(generate_counts())
    adata.raw = adata.copy()
    adata = adata[:, :7].copy()
    adata.layers["log"], adata.obsm["latent"] = np.log1p(X[:, :7]), generate_data(len(X))
    data = store_anndata(adata, storage, tmp_path)
    for variable, expected in {
        "log": np.log1p(X[:, :7]),
        "raw": X,
        "obsm/latent": generate_data(300),
    }.items():
        assert_fits(PCA(3).fit(source(data, variable=variable)), expected)
    with pytest.raises(ValueError, match=r"no matrix 'lag'.*'X', 'log', 'raw', 'obsm/latent'"):
        PCA(3).fit(source(data, variable="lag"))


@pytest.mark.parametrize("storage", ["memory", "h5ad"])
def test_gene_selection(tmp_path, storage):
    adata = create_anndata(generate_counts())
    data, mask = store_anndata(adata, storage, tmp_path), adata.var["highly_variable"]
    for columns in ("highly_variable", mask, np.flatnonzero(mask), adata.var_names[mask]):
        pca = PCA(3).fit(source(data, columns=columns))
        assert_fits(pca, generate_counts()[:, mask])
        assert list(pca.feature_names_in_) == list(adata.var_names[mask])
    assert_fits(PCA(3).fit(source(data, exclude="highly_variable")), generate_counts()[:, ~mask])
    with pytest.raises(ValueError, match=r"var\['length'\] cannot select genes"):
        PCA(3).fit(source(data, columns="length"))


def test_new_cells_are_matched_by_gene_name(tmp_path):
    adata = create_anndata(generate_counts())
    pca = PCA(3).fit(source(adata, columns="highly_variable"))
    reversed_genes = store_anndata(adata[:, ::-1].copy(), "h5ad", tmp_path)
    expected = compute_scores(generate_counts()[:, adata.var["highly_variable"]], 3)
    assert_allclose(as_array(pca.transform(reversed_genes)), expected, atol=1e-9)
    with pytest.raises(ValueError, match="has no 'gene11'"):
        pca.transform(adata[:, :11])


def test_duplicate_gene_names_raise_when_ambiguous():
    unique, repeated = create_anndata(generate_counts()), create_anndata(generate_counts())
    repeated.var_names = ["gene1", *unique.var_names[1:]]
    assert_allclose(PCA(3).fit_transform(repeated), compute_scores(generate_counts(), 3), atol=1e-9)
    with pytest.raises(ValueError, match="'gene1', a name that occurs twice"):
        PCA(3).fit(repeated).transform(unique)
    with pytest.raises(ValueError, match="'gene1', a name that occurs twice"):
        PCA(3).fit(unique[:, 1:]).transform(repeated)


@pytest.mark.parametrize("storage", ["memory", "h5ad", "zarr3"])
def test_obs_columns_pass_through(tmp_path, storage):
    adata = create_anndata(generate_counts())
    data = source(store_anndata(adata, storage, tmp_path), keep=["obs_names", "type", "depth"])
    result = PCA(2).fit_transform(data)
    PCA(2).fit_transform(data, out=tmp_path / "scores.parquet")
    written = pd.read_parquet(tmp_path / "scores.parquet")
    for frame in (result if storage == "memory" else result.compute(), written):
        assert list(frame["obs_names"]) == list(adata.obs_names)
        assert list(frame["type"]) == list(adata.obs["type"])
        assert frame["depth"].array.equals(adata.obs["depth"].array)
        assert_allclose(frame[["pca0", "pca1"]], compute_scores(generate_counts(), 2), atol=1e-9)
    with pytest.raises(ValueError, match=r"'tipe', which is not in obs.*'type'"):
        PCA(2).fit(source(data.data, keep="tipe"))


def test_obs_is_read_only_for_passthrough(tmp_path):
    path = store_anndata(create_anndata(generate_counts()), "h5ad", tmp_path)
    with h5py.File(path, "r+") as file:
        for name in list(file["obs"]):
            del file["obs"][name]
    assert_fits(PCA(3).fit(source(path, keep="type")), generate_counts())
    assert_allclose(
        as_array(PCA(3).fit_transform(path)), compute_scores(generate_counts(), 3), atol=1e-9
    )


def test_several_files_with_genes_in_other_orders(tmp_path):
    adata = create_anndata(generate_counts())
    adata[:100].copy().write_h5ad(tmp_path / "batch2.h5ad")
    adata[100:, ::-1].copy().write_h5ad(tmp_path / "batch10.h5ad")
    assert_fits(PCA(3).fit(tmp_path / "*.h5ad"), generate_counts())
    frame = PCA(3).fit_transform(source(tmp_path, keep="obs_names")).compute()
    assert list(frame["obs_names"]) == list(adata.obs_names)


def test_files_must_select_same_genes(tmp_path):
    adata = create_anndata(generate_counts())
    mask = adata.var["highly_variable"].to_numpy()
    adata[:100].copy().write_h5ad(tmp_path / "1.h5ad")
    adata.var["highly_variable"] = np.arange(12) < 5
    adata[100:].copy().write_h5ad(tmp_path / "2.h5ad")
    with pytest.raises(ValueError, match=r"2\.h5ad.*gene5"):
        PCA(3).fit(source(tmp_path, columns="highly_variable"))
    assert_fits(pca := PCA(3).fit(source(tmp_path, columns=mask)), generate_counts()[:, mask])
    with pytest.raises(ValueError, match=r"chooses other genes.*'gene5'"):
        pca.transform(source(adata, columns="highly_variable"), missing="mean")


def write_compressed(path, matrix, chunk, **dtypes):
    group = zarr.open_group(path, mode="w")
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
    for name in ("data", "indices", "indptr"):
        values = getattr(matrix, name).astype(dtypes.get(name, getattr(matrix, name).dtype))
        group.create_array(name, data=values, chunks=(chunk,))
    return path


def test_unsorted_entries_empty_rows_and_unusual_dtypes(tmp_path):
    X = generate_counts()
    X[:40] = X[150:] = 0
    matrix = sparse.csr_array(X[:, ::-1])
    matrix.indices = X.shape[1] - 1 - matrix.indices
    dtypes = {"data": "f2", "indices": "u2", "indptr": "u8"}
    assert_fits(PCA(3).fit(write_compressed(tmp_path / "X.zarr", matrix, 64, **dtypes)), X, 1e-5)


def test_offsets_beyond_int32(tmp_path):
    """All but the last rows are left unwritten, and are not read."""
    tail, start, step = sparse.csr_array(generate_counts()), 2**31 + 2**20, 2**20
    group = zarr.open_group(tmp_path / "X.zarr", mode="w")
    indptr = np.concatenate([np.arange(0, start, step), start + tail.indptr.astype("i8")])
    group.attrs.update({"encoding-type": "csr_matrix", "shape": [len(indptr) - 1, 12]})
    group.create_array("indptr", data=indptr)
    for name in ("data", "indices"):
        values = getattr(tail, name)
        array = group.create_array(name, shape=start + tail.nnz, dtype=values.dtype, chunks=(4096,))
        array[start:] = values
    dataset = open_dataset(tmp_path / "X.zarr")
    [block] = dataset.read_blocks(dataset.partitions[-1:])
    assert block.values.indptr.dtype == block.values.indices.dtype == np.int32
    assert_array_equal(block.values[-300:].toarray(), generate_counts())


@pytest.mark.parametrize(("name", "value"), [("indices", 12), ("indices", -1), ("indptr", 10**6)])
def test_damaged_sparse_structure_is_rejected(tmp_path, name, value):
    path = store_anndata(create_anndata(generate_counts()), "h5ad", tmp_path)
    with h5py.File(path, "r+") as file:
        file["X"][name][50] = value
    with pytest.raises(ValueError, match=r"cells\.h5ad:/X is damaged"):
        PCA(3).fit(path)


def test_chunks_are_decoded_about_once(tmp_path, monkeypatch):
    from chunkpca._formats.zarr import decoder

    path = write_compressed(tmp_path / "X.zarr", sparse.csr_array(generate_counts(3000)), 200)
    reads, opened = Counter(), decoder._open_chunk_file
    monkeypatch.setattr(
        decoder, "_open_chunk_file", lambda file: reads.update([file]) or opened(file)
    )
    PCA(3, n_jobs=1).fit(path)
    assert len(reads) < reads.total() < 1.25 * len(reads)


@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_peak_memory_is_below_block_bytes(tmp_path, monkeypatch, kind):
    from chunkpca._formats import sparse as compressed

    monkeypatch.setattr(compressed, "_BAND_BYTES", 2**20)
    matrix = sparse.random_array((8000, 2000), density=0.04, format=kind, rng=0)
    opened = open_dataset(write_compressed(tmp_path / "X.zarr", matrix, 8000))
    assert opened.schema.density == pytest.approx(0.04)
    assert opened.block_bytes < matrix.data.nbytes
    for partition in pickle.loads(pickle.dumps(opened.partitions)):
        tracemalloc.start()
        [block] = opened.read_blocks([partition])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < opened.block_bytes
        assert (block.values != matrix[partition.region[0]]).nnz == 0


def test_output_inside_input_store_is_rejected(tmp_path):
    path = store_anndata(create_unlabelled_anndata(generate_counts(), "csr"), "zarr3", tmp_path)
    with pytest.raises(ValueError, match="input"):
        PCA(3).fit_transform(path, out=path / "obsm" / "scores.zarr")


def test_python_and_cli_give_same_scores(tmp_path, cli):
    adata = create_anndata(generate_counts())
    adata.layers["log"] = sparse.csr_matrix(np.log1p(generate_counts()))
    path = store_anndata(adata, "h5ad", tmp_path)
    expected = compute_scores(np.log1p(generate_counts())[:, adata.var["highly_variable"]], 3)

    data = source(path, variable="log", columns="highly_variable")
    adata.obsm["X_pca"] = PCA(3).fit_transform(data).compute()
    assert_allclose(adata.obsm["X_pca"], expected, atol=1e-9)

    reading = ["--variable", "log", "--keep", "obs_names,type"]
    fitting = ["-k", 3, "--columns", "highly_variable", "--model", "model.npz"]
    assert cli("fit", path, *reading, *fitting, "--out", "fit.parquet")[0] == 0
    assert cli("transform", "model.npz", path, *reading, "--out", "new.parquet")[0] == 0
    for name in ("fit.parquet", "new.parquet"):
        frame = pd.read_parquet(name)
        assert list(frame["obs_names"]) == list(adata.obs_names)
        assert_allclose(frame.iloc[:, 2:], expected, atol=1e-9)


@pytest.mark.parametrize("storage", ["h5ad", "zarr3", "backed"])
def test_join_compares_cell_names(tmp_path, storage):
    adata, inputs = create_anndata(generate_counts()), []
    for name, subset in {"a": adata[:, :5], "b": adata[:, 5:], "c": adata[::-1, 5:]}.items():
        (tmp_path / name).mkdir()
        inputs.append(store_anndata(subset.copy(), storage, tmp_path / name))
    assert_fits(PCA(3).fit(source(inputs[:2], join="features")), generate_counts())
    with pytest.raises(ValueError, match="same rows"):
        PCA(3).fit(source(inputs[::2], join="features"))


@pytest.mark.parametrize("storage", ["memory", "h5ad"])
def test_unknown_covariate_error_lists_obs_columns(tmp_path, storage):
    pca = PCA(2, prepare=[steps.RegressOut(linear="total_counts")])
    with pytest.raises(ValueError, match=r"'total_counts'.* has 'type', 'depth'\."):
        pca.fit(store_anndata(create_anndata(generate_counts()), storage, tmp_path))
