"""The code of docs/guides/embeddings.md, which explains it, on synthetic files."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import synthetic

from chunkpca import PCA, moments, source, steps, target

synthetic.enter_working_directory("embeddings")

shards = source("emb/", columns="emb", keep="id")
prepare = [steps.Normalize()]
total = moments(shards, prepare=prepare)
print(total)

queries = np.load("queries.npy")
sample = np.stack(pd.read_parquet("emb/part-0.parquet")["emb"])


def find_neighbours(queries, vectors):
    return np.argsort(-queries @ vectors.T)[:, :10]


def compute_recall(query_model, index_model):
    actual = find_neighbours(query_model.transform(queries), index_model.transform(sample))
    return np.mean([np.isin(*pair) for pair in zip(expected, actual, strict=True)])


expected = find_neighbours(queries, sample / np.linalg.norm(sample, axis=1, keepdims=True))
settings = {"uncentred": {"center": False}, "centred": {}, "whitened": {"whiten": True}}
table = pd.DataFrame()
for name, options in settings.items():
    full = PCA(prepare=prepare, unit_length=True, **options).fit(total)
    for k in (8, 16, 32, 64, 96):
        short = full.truncate(k)
        table.loc[k, name] = compute_recall(short, short)
print(table.round(2))

figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
table.plot(ax=ax, marker="o", xlabel="k, of 128", ylabel="recall@10", ylim=(0, 1.03))
figure.savefig("embeddings.png")

pca = PCA(64, prepare=prepare, center=False, unit_length=True).fit(total)
pca.transform(shards, out=target("small.parquet", vector="emb", dtype="float16"))
pca.save("model.npz")

first = pd.read_parquet("small.parquet").iloc[0]
print(first["id"], first["emb"].shape, first["emb"].dtype)

old = PCA.load("model.npz")
more = moments(source("more.parquet", columns="emb"), prepare=prepare)
new = PCA(64, prepare=prepare, center=False, unit_length=True).fit(old.moments_ + more)
aligned = new.rotate(to=old)

for name, model in {"old": old, "new": new, "aligned": aligned}.items():
    print(f"{name:8} queries in the old index: {compute_recall(model, old):.2f}")
