"""The code of docs/guides/cells.md, which explains it, on synthetic files."""

import anndata
import matplotlib.pyplot as plt
import scanpy as sc
import synthetic

from chunkpca import PCA, source, steps

synthetic.enter_working_directory("cells")

prepare = [
    steps.Normalize("l1", to=1e4),  # 10,000 counts in each cell
    steps.MostVariable(300, by="dispersion"),  # the genes that scanpy would choose
    steps.Log1p(),
    steps.Scale(clip=10),
]
pca = PCA(5, prepare=prepare).fit("atlas/*.h5ad")
print(pca.summary())

adata = anndata.read_h5ad("atlas/donor1.h5ad", backed="r")
pca.annotate(adata)
print(adata.obsm["X_pca"].shape, adata.varm["PCs"].shape)

query = anndata.read_h5ad("query.h5ad")
pca.annotate(query, missing="impute")

figure, (left, right) = plt.subplots(
    1, 2, figsize=(9, 3.5), sharex=True, sharey=True, layout="constrained"
)
style = {"color": "cell_type", "size": 30, "annotate_var_explained": True, "show": False}
sc.pl.pca(adata, ax=left, title="Donor 1", legend_loc=None, **style)
sc.pl.pca(query, ax=right, title="Query, with 80% of the genes", **style)
figure.savefig("cells.png")

pca.save("atlas.npz")
cells = source("atlas/*.h5ad", keep=["obs_names", "cell_type"])
print(pca.transform(cells, out="scores.parquet").head(3).round(2))
