"""Monthly files to detrended anomalies, ten area-weighted modes, their maps and their series."""

import numpy as np

TITLE = "Climate: 1,800 months x 115,200 cells in 15 NetCDF files, to maps and series"
TARGET, MAX_RSS_MB = 3, 700


def generate_input(directory, fraction):
    import xarray as xr

    random, n_lat = np.random.default_rng(0), max(int(240 * fraction), 12)
    lat, lon = np.linspace(-89.6, 89.6, n_lat), np.arange(480) * 0.75
    modes = random.standard_normal((40, n_lat * 480), "f4") / np.arange(1, 41, dtype="f4")[:, None]
    north = np.repeat(np.sin(np.radians(lat)), 480)
    time = xr.date_range("1870-01-01", periods=1800 if fraction == 1 else 240, freq="MS")
    for start in range(0, time.size, 120):
        months = np.arange(start, start + 120)[:, None]
        values = random.standard_normal((120, 40), "f4") @ modes
        values += 0.5 * random.standard_normal(values.shape, "f4")
        values += 300 - 40 * north**2 + 12 * north * np.cos(months * np.pi / 6) + months / 1500
        coords = {"time": time[start : start + 120], "lat": lat, "lon": lon}
        field = xr.DataArray(
            values.reshape(120, n_lat, 480), coords, name="tas", attrs={"units": "K"}
        )
        field.to_netcdf(directory / f"tas-{start:04}.nc")


def run_chunkpca(directory, out):
    from chunkpca import PCA, source, steps

    prepare = [steps.RegressOut(groups="time.month", linear="time")]
    pca = PCA(10, prepare=prepare, feature_weight="coslat")
    series = pca.fit_transform(source(directory / "*.nc", samples="time"), out=out / "series.nc")
    pca.loadings("regression").to_netcdf(out / "maps.nc")
    return lambda: {"variances": pca.explained_variance_, "scores": series.to_numpy()[:, :5]}


def run_xeofs(directory, out):
    import xarray as xr
    import xeofs

    # Loading first is faster than leaving the work to dask, which would read the files many times.
    field = xr.open_mfdataset(sorted(directory.glob("*.nc")))["tas"].load()
    anomalies = field.groupby("time.month") - field.groupby("time.month").mean()
    days = ((field.time - field.time[0]) / np.timedelta64(1, "D")).astype("f4")
    days = days.groupby("time.month") - days.groupby("time.month").mean()
    anomalies -= days * (xr.dot(days, anomalies, dim="time", optimize=True) / (days**2).sum())
    model = xeofs.single.EOF(10, use_coslat=True, random_state=0)
    model.fit(anomalies.drop_vars("month"), "time")
    series = model.scores(normalized=False).drop_attrs()
    series.to_netcdf(out / "series.nc")
    maps = xr.dot(series / series.std("time", ddof=1), anomalies, dim="time", optimize=True)
    (maps / (days.size - 1)).drop_attrs().to_netcdf(out / "maps.nc")
    return {
        "variances": model.explained_variance().to_numpy(),
        "scores": series.to_numpy().T[:, :5],
    }


CONTENDERS = {"chunkpca": run_chunkpca, "xarray and xeofs": run_xeofs}
