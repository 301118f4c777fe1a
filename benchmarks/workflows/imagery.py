"""One GeoTIFF for each band to a compressed GeoTIFF of three components, with overviews."""

import numpy as np

TITLE = "Imagery: 7 bands of 5,000 x 5,000 in 7 GeoTIFFs, to a compressed GeoTIFF"
TARGET, MAX_RSS_MB = 2, None
COMPRESSION = {"compress": "zstd", "predictor": 3, "zstd_level": 1}  # as chunkpca writes it


def generate_input(directory, fraction):
    import rasterio

    random, size = np.random.default_rng(0), 5000 if fraction == 1 else 500
    ground = random.standard_normal((3, size // 20, size // 20), "f4").repeat(20, 1).repeat(20, 2)
    y, x = np.ogrid[:size, :size]
    outside = (x + y / 5 < size / 5) | (x + y / 5 > size)  # The scene is rotated within the raster.
    georeference = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_100_000),
    }
    options = {"dtype": "uint16", "nodata": 0, "tiled": True, "compress": "deflate", "predictor": 2}
    for band in range(1, 8):
        mixture = (random.standard_normal(3) * [900, 500, 200]).astype("f4")
        values = np.tensordot(mixture, ground, 1) + 40 * random.standard_normal((size, size), "f4")
        with rasterio.open(
            directory / f"B{band}.TIF", "w", "GTiff", size, size, 1, **georeference, **options
        ) as file:
            file.write(np.where(outside, 0, np.clip(values + 12_000, 1, None)).astype("u2"), 1)


def run_chunkpca(directory, out):
    from chunkpca import PCA, source, target

    pca, image = PCA(3), target(out / "pcs.tif", dtype="float32", compress=True)
    pca.fit_transform(source(directory / "B*.TIF", join="features"), out=image)
    return lambda: collect_result(pca.explained_variance_, out)


def collect_result(variances, out):
    import rasterio

    with rasterio.open(out / "pcs.tif") as file:
        middle = file.width // 2
        window = ((middle, middle + 40), (middle, middle + 40))
        return {"variances": variances, "scores": file.read(window=window).reshape(3, -1).T}


def run_scikit_learn(directory, out):
    import rasterio
    from sklearn.decomposition import PCA

    bands = []
    for path in sorted(directory.glob("B*.TIF")):
        with rasterio.open(path, num_threads="all_cpus") as file:
            bands.append(file.read(1))
            profile = file.profile
    stack = np.stack(bands)
    is_valid = (stack != profile["nodata"]).all(0)
    pca = PCA(3, svd_solver="covariance_eigh", copy=False)
    image = np.full((3, *is_valid.shape), np.nan, "f4")
    image[:, is_valid] = pca.fit_transform(stack[:, is_valid].T.astype("f8")).T
    profile |= {"count": 3, "dtype": "float32", "nodata": np.nan, **COMPRESSION}
    with rasterio.open(out / "pcs.tif", "w", num_threads="all_cpus", **profile) as file:
        file.write(image)
    with (
        rasterio.Env(GDAL_NUM_THREADS="ALL_CPUS", ZSTD_LEVEL_OVERVIEW=1),
        rasterio.open(out / "pcs.tif", "r+") as file,
    ):
        file.build_overviews([2, 4, 8, 16, 32], rasterio.enums.Resampling.average)
    return lambda: collect_result(pca.explained_variance_, out)


CONTENDERS = {"chunkpca": run_chunkpca, "rasterio and scikit-learn": run_scikit_learn}
