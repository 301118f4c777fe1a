"""The code of docs/guides/genotypes.md, which explains it, on synthetic files."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import synthetic

from chunkpca import PCA, plot, source, steps

synthetic.enter_working_directory("genotypes")

calls = source("chr*.zarr", samples=1, nodata=-1, join="features")
pca = PCA(5, prepare=[steps.Patterson()], missing="mean")
scores = np.asarray(pca.fit_transform(calls))
print(f"{pca.n_samples_} people, {pca.n_features_in_} variants, {pca.solver_} solver")
print(pca.summary())

people = pd.read_csv("people.csv")
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
plot.scree(pca, ax=left)
plot.scores(pca, calls, color=people["population"], ax=right)
figure.savefig("genotypes.png")

covariates = people.join(pd.DataFrame(scores, columns=pca.get_feature_names_out()))
covariates.to_csv("covariates.tsv", sep="\t", index=False)
print(covariates.head(3).round(2))
