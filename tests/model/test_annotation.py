"""`PCA.annotate`, compared with `scanpy.pp.pca`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import generate_data
from scipy.sparse import csr_matrix

from chunkpca import PCA, source, steps

anndata = pytest.importorskip("anndata")
GENE_MASK = np.arange(40) % 3 > 0


@pytest.fixture
def adata():
    return anndata.AnnData(csr_matrix(np.maximum(generate_data(80, 40), 0)))


@pytest.mark.parametrize("backed", [None, "r"])
def test_loadings_cover_all_genes_by_name(adata, tmp_path, backed):
    pca = PCA(3).fit(source(adata, columns=GENE_MASK))
    adata[:, ::-1].copy().write_h5ad(tmp_path / "x.h5ad")
    reversed_adata = anndata.read_h5ad(tmp_path / "x.h5ad", backed=backed)
    pca.annotate(reversed_adata)
    assert type(reversed_adata.obsm["X_pca"]) is np.ndarray
    assert_allclose(reversed_adata.obsm["X_pca"], pca.transform(adata), atol=1e-9)
    assert_allclose(reversed_adata.varm["PCs"][::-1][GENE_MASK], pca.components_.T)
    assert not reversed_adata.varm["PCs"][::-1][~GENE_MASK].any()
    reversed_adata.write_h5ad(tmp_path / "annotated.h5ad")


def test_loadings_of_unselected_and_absent_genes(adata):
    pca = PCA(3, prepare=[steps.Log1p(), steps.MostVariable(10), steps.Scale()]).fit(adata)
    pca.annotate(adata)
    is_selected = adata.var_names.isin(pca.loadings().index)
    assert_allclose(adata.varm["PCs"][is_selected], pca.components_.T)
    assert not adata.varm["PCs"][~is_selected].any()
    query = adata[:, 1:].copy()
    pca.annotate(query, missing="impute")
    assert_allclose(query.varm["PCs"], adata.varm["PCs"][1:])
    assert np.isfinite(query.obsm["X_pca"]).all()


def test_annotate_reads_a_layer(adata):
    adata.layers["twice"] = 2 * adata.X
    pca = PCA(2).fit(source(adata, variable="twice"))
    pca.annotate(source(adata, variable="twice"))
    assert_allclose(adata.obsm["X_pca"].var(0, ddof=1), adata.uns["pca"]["variance"])


def test_annotate_rejects_a_path(adata):
    with pytest.raises(TypeError, match="backed='r'"):
        PCA(2).fit(adata).annotate("x.h5ad")


def test_annotation_equals_that_of_scanpy(adata):
    scanpy, pyplot = pytest.importorskip("scanpy"), pytest.importorskip("matplotlib.pyplot")
    expected = scanpy.pp.pca(adata, 3, mask_var=GENE_MASK, dtype="float64", copy=True)
    PCA(3).fit(source(adata, columns=GENE_MASK)).annotate(adata)
    assert_allclose(adata.obsm["X_pca"], expected.obsm["X_pca"], atol=1e-6)
    assert_allclose(adata.varm["PCs"], expected.varm["PCs"], atol=1e-6)
    for key in ("variance", "variance_ratio"):
        assert_allclose(adata.uns["pca"][key], expected.uns["pca"][key])
    scanpy.pl.pca(adata, annotate_var_explained=True, show=False)
    scanpy.pl.pca_loadings(adata, show=False)
    scanpy.pl.pca_variance_ratio(adata, show=False)
    pyplot.close("all")
