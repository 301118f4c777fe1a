"""Raw counts to scores: normalise, 2,000 genes, logarithm, scale and clip, 50 components."""

import numpy as np

TITLE = "Cells: 192,000 x 12,000 raw counts in 8 `.h5ad` files, to scores"
TARGET, MAX_RSS_MB = 4, 700


def generate_input(directory, fraction):
    import anndata
    from scipy import sparse

    random, n_cells, n_genes = np.random.default_rng(0), max(int(24_000 * fraction), 500), 12_000
    levels = random.normal(-3.3, 1.5, n_genes).astype("f4")
    programs = random.standard_normal((60, n_genes), "f4") * (random.random((60, n_genes)) < 0.03)
    programs *= (1.3 / np.arange(1, 61) ** 0.3).astype("f4")[:, None]
    blocks = []
    for rows in np.array_split(np.arange(n_cells), n_cells // 500):
        logs = random.standard_normal((rows.size, 60), "f4") @ programs + levels
        rates = np.exp(np.minimum(logs + random.normal(0, 0.4, (rows.size, 1)), 6))
        blocks.append(sparse.csr_matrix(random.poisson(rates)))
    deep = sparse.vstack(blocks, format="csr")
    for shard in range(8):
        # Each file is another shallower sequencing of the same cells.
        X = deep.astype("f4")
        X.data = random.binomial(deep.data, 0.6).astype("f4")
        X.eliminate_zeros()
        adata = anndata.AnnData(X)
        adata.obs_names = [f"{shard}-{cell}" for cell in range(n_cells)]
        adata.var_names = [f"gene{gene}" for gene in range(n_genes)]
        adata.write_h5ad(directory / f"part-{shard}.h5ad")


def run_chunkpca(directory, out):
    from chunkpca import PCA, steps

    prepare = [
        steps.Normalize("l1", to=1e4),
        steps.MostVariable(2000, by="dispersion"),
        steps.Log1p(),
        steps.Scale(clip=10),
    ]
    pca = PCA(50, prepare=prepare)
    pca.fit_transform(directory / "*.h5ad", out=out / "scores.npy")
    return lambda: collect_result(
        pca.loadings().index, pca.explained_variance_, np.load(out / "scores.npy")
    )


def collect_result(genes, variances, scores):
    numbers = [int(gene.removeprefix("gene")) for gene in genes]
    return {"genes": np.array(numbers), "variances": variances, "scores": scores[:1000, :5]}


def run_scanpy(adata, out):
    import scanpy as sc

    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    if not isinstance(adata.X, np.ndarray) and hasattr(adata.X, "persist"):
        adata.X = adata.X.persist()  # The chosen genes fit in memory, which saves rereading.
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 50, svd_solver="covariance_eigh")
    np.save(out / "scores.npy", scores := np.asarray(adata.obsm["X_pca"]))
    return collect_result(adata.var_names, adata.uns["pca"]["variance"], scores)


def run_scanpy_in_memory(directory, out):
    import anndata

    files = sorted(directory.glob("*.h5ad"))
    return run_scanpy(anndata.concat([anndata.read_h5ad(file) for file in files]), out)


def run_scanpy_on_dask(directory, out):
    import anndata
    import h5py
    from threadpoolctl import threadpool_limits

    def open_lazily(path):
        file = h5py.File(path)
        obs, var = (anndata.io.read_elem(file[key]) for key in ("obs", "var"))
        X = anndata.experimental.read_elem_lazy(file["X"], chunks=(8000, -1))
        return anndata.AnnData(X, obs, var)

    with threadpool_limits(1, "blas"):
        return run_scanpy(
            anndata.concat(list(map(open_lazily, sorted(directory.glob("*.h5ad"))))), out
        )


CONTENDERS = {
    "chunkpca": run_chunkpca,
    "scanpy": run_scanpy_in_memory,
    "scanpy on dask": run_scanpy_on_dask,
}
