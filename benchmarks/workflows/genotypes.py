"""One store for each chromosome, with missing calls, to the scores of the people."""

import numpy as np

TITLE = "Genotypes: 2,000 people x 110,000 variants in 22 zarr stores, to scores"
TARGET, MAX_RSS_MB = 2, None


def generate_input(directory, fraction):
    import zarr

    random, n_variants = np.random.default_rng(0), max(int(5000 * fraction), 100)
    ancestry = random.dirichlet(0.3 / np.arange(1, 9) ** 0.5, 2000).astype("f4")
    for chromosome in range(1, 23):
        common = random.uniform(0.1, 0.9, (n_variants, 1))
        frequencies = np.clip(common + random.normal(0, 0.12, (n_variants, 8)), 0.01, 0.99)
        p = frequencies.astype("f4") @ ancestry.T
        calls = sum((random.random(p.shape, "f4") < p).astype("i1") for _ in range(2))
        calls[random.random(p.shape, "f4") < 0.01] = -1
        zarr.create_array(directory / f"chr{chromosome}.zarr", data=calls, chunks=(1000, 1000))


def run_chunkpca(directory, out):
    from chunkpca import PCA, source, steps

    pca = PCA(10, prepare=[steps.Patterson()], missing="mean")
    calls = source(directory / "chr*.zarr", samples=1, nodata=-1, join="features")
    pca.fit_transform(calls, out=out / "scores.npy")
    return lambda: collect_result(np.load(out / "scores.npy"))


def collect_result(scores):
    return {"variances": scores[:, :7].var(0, ddof=1, dtype="f8"), "scores": scores[:, :3]}


def create_allel_job(function):
    def run(directory, out):
        import allel
        import zarr

        stores = [zarr.open_array(directory / f"chr{number}.zarr") for number in range(1, 23)]
        calls = np.concatenate([store[...] for store in stores])
        is_called = calls >= 0
        means = np.where(is_called, calls, 0).sum(1) / is_called.sum(1)
        filled = np.where(is_called, calls, means.astype("f4")[:, None])
        scores = getattr(allel, function)(filled, 10, copy=False, scaler="patterson")[0]
        np.save(out / "scores.npy", scores)
        return collect_result(scores)

    return run


CONTENDERS = {
    "chunkpca": run_chunkpca,
    "scikit-allel": create_allel_job("pca"),
    "scikit-allel, randomized": create_allel_job("randomized_pca"),
}
