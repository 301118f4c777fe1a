"""The code of docs/guides/imagery.md, which explains it, on synthetic files."""

import matplotlib.pyplot as plt
import rasterio
import synthetic

from chunkpca import PCA, plot, source, target

synthetic.enter_working_directory("imagery")

scene = source("scene/B*.TIF", join="features")
pca = PCA(3)
pca.fit_transform(scene, out=target("pcs.tif", dtype="float32", compress=True))
print(pca.summary())

print(pca.loadings().to_pandas().round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
plot.scores(pca, scene, components=(0, 1, 2), ax=left)
plot.scores(pca, scene, components=(0, 1), ax=right)
figure.savefig("imagery.png")

pca.save("scene.npz")
with rasterio.open("pcs.tif") as result:
    print(result.count, result.shape, result.dtypes[0], result.crs, result.res, result.nodata)
