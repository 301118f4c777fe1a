"""The code of docs/guides/climate.md, which explains it, on synthetic files."""

import matplotlib.pyplot as plt
import synthetic

from chunkpca import PCA, plot, source, steps

synthetic.enter_working_directory("climate")

winds = source("winds/*.nc", variable=["u", "v"], samples="time")
anomalies = steps.RegressOut(groups="time.month", linear="time")
pca = PCA(6, prepare=[anomalies], feature_weight="coslat").fit(winds)
print(pca.summary(n_effective=80))

modes = pca.truncate(3).rotate("varimax")
maps = modes.loadings("regression")
print(dict(maps.sizes), list(maps.data_vars), maps.u.units)
print(modes.explained_variance_ratio_.round(3))

first = maps.isel(component=0)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
first.u.plot(ax=left, cbar_kwargs={"label": "u (m/s)"})
left.quiver(first.lon, first.lat, first.u, first.v, scale=80)
left.set(title="Wind per standard deviation of PC1")
plot.scores(modes, winds, ax=right)
figure.savefig("climate.png")

maps.to_netcdf("maps.nc")
series = modes.transform(winds, out="series.csv")
print(series.head(3).to_string(float_format="%.2f"))
