"""Cell Ranger's count matrices."""

import numpy as np
import pytest
from conformance import Conformance
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_scores
from reading import read_values
from scipy import sparse

from chunkpca import PCA, source

h5py = pytest.importorskip("h5py")

COUNTS = np.random.default_rng(0).poisson(0.8, (50, 6)).astype("i4")
TYPES = ["Gene Expression"] * 2 + ["Antibody Capture"] * 2 + ["Gene Expression"] * 2


def write_counts(path, counts=COUNTS, types=TYPES, genome=None):
    """Write a count matrix, in the layout of version 2 if `genome` is set."""
    matrix = sparse.csc_array(counts.T)
    genes = np.array([f"gene{i}" for i in range(counts.shape[1])], "S")
    with h5py.File(path, "a") as file:
        group = file.create_group(genome or "matrix")
        for key in ("data", "indices", "indptr", "shape"):
            group.create_dataset(key, data=getattr(matrix, key), compression="gzip")
        group["barcodes"] = np.array([f"ACGT-{i}" for i in range(len(counts))], "S")
        for key in ("genes", "gene_names") if genome else ("features/id", "features/name"):
            group[key] = genes
        if not genome:
            group["features/feature_type"] = np.array(types, "S")
    return path


class TestConformance(Conformance):
    @pytest.fixture
    def stored(self, tmp_path):
        return lambda X: write_counts(tmp_path / "counts.h5", X, ["Gene Expression"] * X.shape[1])


@pytest.mark.parametrize("genome", [None, "GRCh38"])
def test_counts_match_scanpy(tmp_path, genome):
    path = write_counts(tmp_path / "counts.h5", genome=genome)
    adata = pytest.importorskip("scanpy").read_10x_h5(path)
    assert_array_equal(read_values(path), adata.X.toarray())
    assert_array_equal(PCA(2).fit(path).feature_names_in_, adata.var_names)


def test_variable_selects_feature_type_or_genome(tmp_path):
    path = write_counts(tmp_path / "new.h5")
    assert_array_equal(read_values(path), COUNTS[:, [0, 1, 4, 5]])
    assert_array_equal(read_values(source(path, variable="Antibody Capture")), COUNTS[:, 2:4])
    assert_array_equal(read_values(source(path, columns=["gene5", "gene0"])), COUNTS[:, [5, 0]])
    path = write_counts(write_counts(tmp_path / "old.h5", genome="hg19"), 2 * COUNTS, genome="mm10")
    with pytest.raises(ValueError, match=r"several genomes.*'hg19', 'mm10' with `variable`"):
        PCA(2).fit(path)
    assert_array_equal(read_values(source(path, variable="mm10")), 2 * COUNTS)


def test_barcodes_pass_through(tmp_path):
    pytest.importorskip("pyarrow")
    path = write_counts(tmp_path / "counts.h5")
    result = PCA(2).fit_transform(source(path, keep="barcodes")).compute()
    assert result["barcodes"].tolist() == [f"ACGT-{i}" for i in range(50)]
    assert_allclose(result[["pca0", "pca1"]], compute_scores(COUNTS[:, [0, 1, 4, 5]], 2), atol=1e-9)
    with pytest.raises(ValueError, match="keep='barcodes'"):
        PCA(2).fit(source(path, keep="batch"))


def test_x_names_the_default_feature_type(tmp_path):
    path = write_counts(tmp_path / "counts.h5")
    assert_array_equal(read_values(source(path, variable="X")), COUNTS[:, [0, 1, 4, 5]])


def test_join_compares_barcodes(tmp_path):
    pytest.importorskip("pandas")
    data = source(
        [write_counts(tmp_path / "a.h5"), write_counts(tmp_path / "b.h5")], join="features"
    )
    assert_array_equal(read_values(data), COUNTS[:, [0, 1, 4, 5] * 2])
    with h5py.File(tmp_path / "b.h5", "a") as file:
        file["matrix/barcodes"][:] = file["matrix/barcodes"][:][::-1]
    with pytest.raises(ValueError, match=r"b\.h5.*same rows"):
        PCA(2).fit(data)
