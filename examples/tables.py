"""The code of docs/guides/tables.md, which explains it, on synthetic files."""

import matplotlib.pyplot as plt
import synthetic

from chunkpca import PCA, plot

synthetic.enter_working_directory("tables")

pca = PCA("parallel", standardize=True, missing="drop").fit("survey.xlsx")
print(pca.loadings("correlation").round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
plot.correlation_circle(pca, ax=left)
plot.scores(pca, "survey.xlsx", color="region", ax=right)
figure.savefig("tables.png")

print(pca.rotate("varimax").loadings("correlation").round(2))
