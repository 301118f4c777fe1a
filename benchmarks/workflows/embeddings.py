"""Shards of embeddings to short unit vectors of float16, with their ids."""

import numpy as np

TITLE = "Embeddings: 400,000 x 768 in 8 Parquet files, to 256 float16 unit vectors"
TARGET, MAX_RSS_MB = 1.4, 700


def generate_input(directory, fraction):
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, n_rows = np.random.default_rng(0), max(int(50_000 * fraction), 500)
    axes = np.linalg.qr(random.standard_normal((768, 768))).Q / np.sqrt(np.arange(1, 769))[:, None]
    mean = 0.05 * random.standard_normal(768, "f4")
    for shard in range(8):
        rows = random.standard_normal((n_rows, 768), "f4") @ axes.astype("f4") + mean
        ids = shard * n_rows + np.arange(n_rows)
        table = pa.table({"id": ids, "emb": pa.FixedSizeListArray.from_arrays(rows.ravel(), 768)})
        pq.write_table(table, directory / f"part-{shard}.parquet", row_group_size=10_000)


def run_chunkpca(directory, out):
    from chunkpca import PCA, source, steps, target

    pca = PCA(256, prepare=[steps.Normalize()], unit_length=True)
    small = target(out / "small.parquet", vector="emb", dtype="float16")
    pca.fit_transform(source(directory, columns="emb", keep="id"), out=small)
    return lambda: collect_result(pca.explained_variance_, out)


def collect_result(variances, out):
    import pyarrow.parquet as pq

    first = next(pq.ParquetFile(out / "small.parquet").iter_batches(1000))["emb"]
    return {"variances": variances, "scores": first.flatten().to_numpy().reshape(-1, 256)[:, :5]}


def run_scikit_learn(directory, out):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize

    table = pq.read_table(directory)
    X = np.concatenate([item.flatten().to_numpy() for item in table["emb"].chunks]).reshape(-1, 768)
    pca = PCA(256, svd_solver="covariance_eigh", copy=False)
    scores = normalize(pca.fit_transform(normalize(X, copy=False)), copy=False).astype("f2")
    small = pa.table(
        {"id": table["id"], "emb": pa.FixedSizeListArray.from_arrays(scores.ravel(), 256)}
    )
    options = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
    pq.write_table(small, out / "small.parquet", **options)
    return lambda: collect_result(pca.explained_variance_, out)


CONTENDERS = {"chunkpca": run_chunkpca, "pyarrow and scikit-learn": run_scikit_learn}
