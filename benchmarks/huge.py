"""Inputs far beyond the budget or the machine's memory. Each is deleted after its run.

They are built from one block, repeated under changes whose effect on the spectrum is known.
"""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import data
import numpy as np
import psutil
import pyarrow.parquet as pq
import zarr
from baseline import use_baseline
from harness import CORES, check_error, check_target, print_header, print_row, run_cli, run_python
from workflows import embeddings

from chunkpca import PCA, source, steps

COLUMNS = ["Step", "Seconds", "Peak RSS, MB", "Solver", "Passes", "Worst variance error"]


def fit(path, expected, *flags):
    model = data.create_scratch_path("model.npz")
    seconds, peak, _ = run_cli("fit", path, "-k", len(expected), "--model", model, *flags)
    pca = PCA.load(model)
    max_error = check_error(pca.explained_variance_, expected, "f4")
    print_row("Fit", seconds, f"{peak:.0f}", pca.solver_, pca.n_passes_, f"{max_error:.0e}")
    return seconds, peak


def fill(array, generate_rows):
    step = array.chunks[0]

    def write(index):
        array[index * step : (index + 1) * step] = generate_rows(index)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(array.shape[0] // step)))


FIT_AND_PROJECT = """
import sys, dask.array as da
from chunkpca import PCA
path, kind, model, out = sys.argv[1:]
X = {"zarr": str, "dask": da.from_zarr}[kind](path)
pca = PCA(20, memory="1GB").fit(X)
pca.transform(X, out=out)
pca.save(model)
"""


def wide_on_disk():
    title = "2,000 x 1,000,000 float32, k = 20, fitted and projected under memory=1GB"
    print_header(title, "Chunks", "Given as", *COLUMNS[1:])
    block, factors = data.generate_matrix(2000, 50_000, "f4"), np.linspace(0.5, 1.5, 20, dtype="f4")
    expected, peaks = (
        data.compute_reference("huge", block, 20) * np.sum(factors.astype("f8") ** 2),
        [],
    )
    for chunks in [(1, 10**6), (2000, 5000), (500, 50_000)]:
        path = data.create_scratch_path("wide.zarr")
        array = zarr.create_array(
            path, shape=(2000, 10**6), chunks=chunks, dtype="f4", compressors=None
        )
        if chunks[0] == 1:
            fill(array, lambda index: np.outer(factors, block[index]).reshape(1, -1))
        else:
            for index, factor in enumerate(factors):
                array[:, index * 50_000 : (index + 1) * 50_000] = factor * block
        for kind in ("zarr", "dask"):
            model, out = (
                data.create_scratch_path("model.npz"),
                data.create_scratch_path("scores.npy"),
            )
            seconds, peak, _ = run_python("-c", FIT_AND_PROJECT, path, kind, model, out)
            pca = PCA.load(model)
            check_error(np.load(out).var(0, ddof=1, dtype="f8"), expected, "f4")
            max_error = f"{check_error(pca.explained_variance_, expected, 'f4'):.0e}"
            print_row(
                f"{chunks[0]:,} x {chunks[1]:,}",
                kind,
                seconds,
                f"{peak:.0f}",
                pca.solver_,
                pca.n_passes_,
                max_error,
            )
            peaks.append(peak)
    data.create_scratch_path("wide.zarr")
    check_target("Peak RSS, with 200 MB for Python and its libraries, MB", max(peaks), maximum=1200)


def sparse_on_disk():
    import anndata
    import h5py
    import pandas as pd

    print_header("1,000,000 x 30,000 float32 at 3%, in .h5ad, k = 50, memory 2 GB", *COLUMNS)
    block, copies = data.generate_sparse_matrix(10_000, 30_000, 0.03), 100
    path = data.create_scratch_path("cells.h5ad")
    obs, var = (pd.DataFrame(index=np.arange(n).astype(str)) for n in (10**6, 30_000))
    anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": "int64"})
        stored = anndata.io.sparse_dataset(file["X"])
        for _ in range(copies - 1):
            stored.append(block)
    expected = data.compute_reference("huge", block, 50) * (10_000 - 1) * copies / (10**6 - 1)
    seconds, peak = fit(path, expected, "--memory", "2GB")
    if "CHUNKPCA_BASELINE" in os.environ:
        with use_baseline():
            before = run_cli("fit", path, "-k", 50, "--memory", "2GB")[0]
        check_target(f"Over the baseline, which takes {before:.0f} s", before / seconds, minimum=2)
    data.create_scratch_path("cells.h5ad")
    check_target("Peak RSS, MB", peak, maximum=2000)


def beyond_memory():
    """The whole job of the embeddings, on copies of its shards."""
    (directory := data.create_scratch_path("shards")).mkdir()
    embeddings.generate_input(directory, 1)
    shards = sorted(directory.iterdir())
    size = sum(shard.stat().st_size for shard in shards)
    copies = math.ceil(1.15 * psutil.virtual_memory().total / size)
    reference = PCA(256, prepare=[steps.Normalize()], rtol=1e-9).fit(
        source(directory, columns="emb")
    )
    for copy, shard in product(range(1, copies), shards):
        shutil.copy(shard, shard.with_stem(f"{shard.stem}-{copy}"))
    os.sync()
    n = copies * reference.n_samples_
    print_header(
        f"{n:,} x 768 in Parquet, {copies * size / 1e9:.1f} GB, to unit float16 vectors", *COLUMNS
    )
    flags = "--columns emb --keep id --prepare normalize --unit-length --vector emb --dtype float16"
    expected = reference.explained_variance_ * (reference.n_samples_ - 1) * copies / (n - 1)
    _, peak = fit(
        directory,
        expected,
        *flags.split(),
        "--out",
        out := data.create_scratch_path("small.parquet"),
    )
    assert pq.ParquetFile(out).metadata.num_rows == n
    data.create_scratch_path("shards"), data.create_scratch_path("small.parquet")
    check_target("Peak RSS, MB", peak, maximum=700)
