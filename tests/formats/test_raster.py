"""GeoTIFF input and output: masks, scaling and georeferencing."""

import numpy as np
import pytest
from conformance import Conformance, generate_matrix
from numpy.testing import assert_allclose, assert_array_equal
from oracle import SHARED, assert_fits, compute_scores, generate_data, needs_shared

from chunkpca import PCA, source

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")
xr = pytest.importorskip("xarray")
pytest.importorskip("rioxarray")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

Affine = rasterio.Affine
TRANSFORM = Affine(30, 0, 500_000.1, 0, -30, 4_100_000.7)
TILE_OPTIONS = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}


def create_image(height=40, width=50, bands=5):
    return (100 + 5 * generate_data(height * width, bands)).T.reshape(bands, height, width)


def flatten_pixels(bands):
    return np.asarray(bands).reshape(len(bands), -1).T


def write_raster(path, bands, mask=None, scaling=None, driver="GTiff", **options):
    count, height, width = bands.shape
    options = {"crs": "EPSG:32633", "transform": TRANSFORM, "dtype": bands.dtype} | options
    with rasterio.open(path, "w", driver, width, height, count, **options) as file:
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
        if scaling:
            file.scales, file.offsets = scaling
    return path


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read(), file.profile


def write_pages(directory, bands):
    tifffile.imwrite(directory / "x.tif", bands, photometric="minisblack", compression="zlib")
    return directory / "x.tif"


STORES = {
    "tiles": lambda directory, bands: write_raster(directory / "x.tif", bands, **TILE_OPTIONS),
    "strips": lambda directory, bands: write_raster(
        directory / "x.tif", bands, blockysize=3, interleave="band"
    ),
    "ENVI": lambda directory, bands: write_raster(directory / "x.bsq", bands, driver="ENVI"),
    "pages": write_pages,
}


class TestConformance(Conformance):
    """Each row of the matrix is a pixel. Results are flattened to compare them."""

    @pytest.fixture(params=STORES)
    def stored(self, request, tmp_path):
        return lambda X: STORES[request.param](tmp_path, X.T.reshape(-1, 20, 30))

    def test_transform_preserves_row_order(self, stored):
        result = PCA(3).fit_transform(stored(generate_matrix()))
        assert result.dims == ("component", "y", "x")
        assert_allclose(flatten_pixels(result), compute_scores(generate_matrix(), 3), atol=1e-9)

    @pytest.mark.parametrize("suffix", [".zarr", ".npy", ".nc", ".tif"])
    def test_out(self, stored, tmp_path, suffix):
        result = PCA(3).fit_transform(stored(generate_matrix()), out=tmp_path / f"scores{suffix}")
        assert_allclose(flatten_pixels(result), compute_scores(generate_matrix(), 3), atol=1e-9)

    def test_missing_values(self, stored):
        X = generate_matrix()
        X[457, 2] = np.nan
        data = stored(X)
        with pytest.raises(ValueError, match=r"missing value .* row at \(15, 7\).*x\.(tif|bsq)"):
            PCA(3).fit(data)
        pca = PCA(3, missing="drop").fit(data)
        assert_fits(pca, np.delete(X, 457, 0))
        assert_array_equal(np.flatnonzero(np.isnan(pca.transform(data)[0].to_numpy())), [457])


@pytest.mark.parametrize("mask_kind", ["tag", "option", "mask", "alpha"])
def test_output_preserves_mask_and_georeferencing(tmp_path, mask_kind):
    bands, path = create_image(bands=3).astype("u1"), tmp_path / "x.tif"
    is_valid = np.add.outer(np.arange(40), np.arange(50)) > 25
    data = {
        "tag": lambda: write_raster(path, bands * is_valid, nodata=0, **TILE_OPTIONS),
        "option": lambda: source(write_raster(path, bands * is_valid), nodata=0),
        "mask": lambda: write_raster(path, bands, mask=is_valid),
        "alpha": lambda: write_raster(path, np.uint8([*bands, 255 * is_valid]), alpha="yes"),
    }[mask_kind]()
    pca = PCA(2)
    result = pca.fit_transform(data, out=tmp_path / "scores.tif")
    assert_fits(pca, bands[:, is_valid].T)
    values, profile = read_raster(tmp_path / "scores.tif")
    assert_allclose(values[:, is_valid].T, compute_scores(bands[:, is_valid].T, 2), atol=1e-9)
    assert np.isnan(values[:, ~is_valid]).all()
    assert np.isnan(profile["nodata"])
    assert (profile["crs"], profile["transform"]) == ("EPSG:32633", TRANSFORM)
    assert_array_equal(result, values)
    assert (result.x[0], result.y[0]) == (TRANSFORM.c + 15, TRANSFORM.f - 15)
    assert rasterio.CRS.from_wkt(result.spatial_ref.crs_wkt) == "EPSG:32633"
    assert {entry.name for entry in tmp_path.iterdir()} == {"x.tif", "scores.tif"}


def test_alpha_band_can_be_selected_as_feature(tmp_path):
    bands = create_image(bands=4).astype("u1")
    path = write_raster(tmp_path / "x.tif", bands, alpha="yes")
    assert_fits(PCA(2).fit(source(path, columns=[0, 1, 3])), flatten_pixels(bands[[0, 1, 3]]))


def test_scales_and_offsets_are_applied(tmp_path):
    bands, scaling = create_image(bands=3).astype("u2"), ((0.5, 2, 1), (-3, 0, 7))
    bands[:, 0] = 0
    path = write_raster(tmp_path / "x.tif", bands, scaling=scaling)
    assert_fits(
        PCA(2).fit(source(path, nodata=0)), flatten_pixels(bands[:, 1:]) * scaling[0] + scaling[1]
    )


@pytest.mark.parametrize("options", [TILE_OPTIONS, {}])
@pytest.mark.parametrize("fraction", [0.0005, 0.6, 0.99])
def test_truncation_error_names_the_file(tmp_path, options, fraction):
    path = write_raster(tmp_path / "cut.tif", create_image(), **options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(OSError, match=r"cut\.tif is truncated"):
        PCA(2).fit(path)


@pytest.mark.parametrize(
    "georeferencing",
    [
        {"crs": "EPSG:4326", "transform": Affine(1 / 3, 0, -60, 0, -1 / 7, 10)},
        {"crs": "EPSG:32633", "transform": Affine(28, 5, 1000, 5, -28, 9000)},
        {"crs": None, "transform": Affine.identity()},
    ],
    ids=["degrees", "rotated", "no georeferencing"],
)
def test_model_applies_to_scene_with_different_georeferencing(tmp_path, georeferencing):
    PCA().fit(write_raster(tmp_path / "a.tif", create_image())).save(tmp_path / "model.npz")
    pca, other_image = PCA.load(tmp_path / "model.npz"), create_image(9, 13)
    pca.transform(
        write_raster(tmp_path / "b.tif", other_image, **georeferencing), out=tmp_path / "scores.tif"
    )
    pca.inverse_transform(tmp_path / "scores.tif", out=tmp_path / "restored.tif")
    values, profile = read_raster(tmp_path / "restored.tif")
    assert_allclose(values, other_image)
    assert {key: profile[key] for key in georeferencing} == georeferencing


def test_ground_control_points_are_preserved(tmp_path):
    points = [(0, 0, 10, 50), (0, 50, 11, 50.2), (40, 0, 10.1, 49)]
    gcps = [rasterio.control.GroundControlPoint(*point) for point in points]
    path = write_raster(
        tmp_path / "x.tif", create_image(), transform=None, crs="EPSG:4326", gcps=gcps
    )
    PCA(2).fit_transform(path, out=tmp_path / "scores.tif")
    with rasterio.open(tmp_path / "scores.tif") as file:
        assert [(p.row, p.col, p.x, p.y) for p in file.gcps[0]] == points
        assert file.gcps[1] == "EPSG:4326"


def test_adjacent_scenes_are_concatenated(tmp_path):
    bands = create_image()
    lower_transform = Affine(30, 0, TRANSFORM.c, 0, -30, TRANSFORM.f - 25 * 30)
    write_raster(tmp_path / "scene-1.tif", bands[:, :25], **TILE_OPTIONS)
    write_raster(tmp_path / "scene-2.tif", bands[:, 25:], transform=lower_transform)
    PCA(2).fit_transform(tmp_path / "scene-*.tif", out=tmp_path / "scores.tif")
    values, profile = read_raster(tmp_path / "scores.tif")
    assert_allclose(flatten_pixels(values), compute_scores(flatten_pixels(bands), 2), atol=1e-9)
    assert profile["transform"] == TRANSFORM


@pytest.mark.parametrize(
    "width, georeferencing",
    [
        (33, {}),
        (50, {}),
        (
            50,
            {
                "crs": "EPSG:32634",
                "transform": Affine(30, 0, TRANSFORM.c, 0, -30, TRANSFORM.f - 1200),
            },
        ),
    ],
    ids=["another size", "same position", "another zone"],
)
def test_non_adjacent_scenes_fit_but_raise_on_transform(tmp_path, width, georeferencing):
    first, second = create_image(), 1.1 * create_image(width=width)
    paths = [
        write_raster(tmp_path / "a.tif", first, **TILE_OPTIONS),
        write_raster(tmp_path / "b.tif", second, **georeferencing),
    ]
    pca = PCA(2).fit(paths)
    assert_fits(pca, np.concatenate([flatten_pixels(first), flatten_pixels(second)]))
    for out in (None, tmp_path / "scores.tif", tmp_path / "scores.npy"):
        with pytest.raises(ValueError, match=r"cannot be joined .*b\.tif.* each input separately"):
            pca.transform(paths, out=out)
    assert len(list(tmp_path.iterdir())) == 2


def test_geotransform_of_cropped_array_follows_its_coordinates(tmp_path):
    path, out = write_raster(tmp_path / "x.tif", create_image()), tmp_path / "scores.tif"
    pca = PCA().fit(path)
    array = pca.reconstruct(path).compute()
    cropped = array[:, 10:, 4::2].transpose("y", "x", "band")
    result = pca.transform(cropped, out=out)
    xr.testing.assert_allclose(result, pca.transform(cropped))
    values, profile = read_raster(out)
    assert_allclose(values, pca.transform(array)[:, 10:, 4::2], atol=1e-9)
    assert profile["transform"].almost_equals(
        Affine(60, 0, TRANSFORM.c + 105, 0, -30, TRANSFORM.f - 300)
    )
    with pytest.raises(ValueError, match="evenly spaced"):
        pca.transform(array[:, [0, 1, 5]], out=out, overwrite=True)
    with pytest.raises(ValueError, match="y before x"):
        pca.transform(array.transpose("band", "x", "y"), out=out, overwrite=True)


def test_bands_as_rows(tmp_path):
    bands = create_image(6, 7)
    path = write_raster(tmp_path / "x.tif", bands)
    pca = PCA(4).fit(source(path, samples="band"))
    assert pca.loadings().dims == ("component", "y", "x")
    pca.reconstruct(path, out=tmp_path / "restored.tif")
    values, profile = read_raster(tmp_path / "restored.tif")
    assert_allclose(values, bands)
    assert profile["transform"] == TRANSFORM


def test_unsupported_outputs_raise(tmp_path, B):
    path = write_raster(tmp_path / "x.tif", create_image())
    pca = PCA(2).fit(path)
    with pytest.raises(ValueError, match="bands of an image"):
        pca.transform(B, out=tmp_path / "scores.tif")
    with pytest.raises(FileExistsError, match="not overwritten"):
        pca.transform(
            path, out=write_raster(tmp_path / "other.tif", create_image()), overwrite=True
        )
    array = pca.reconstruct(path)
    rotated_pole = rasterio.CRS.from_proj4(
        "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +R=6371000"
    )
    array.spatial_ref.attrs["crs_wkt"] = rotated_pole.to_wkt()
    with pytest.raises(ValueError, match="cannot hold the input's CRS"):
        pca.transform(array, out=tmp_path / "scores.tif")
    assert {entry.name for entry in tmp_path.iterdir()} == {"x.tif", "other.tif"}


@pytest.mark.parametrize("name", ["scores.tif", "scores.nc"])
def test_failed_write_raises_and_leaves_no_file(tmp_path, python, name):
    pytest.importorskip("resource")
    write_raster(tmp_path / "x.tif", create_image())
    script = f"""
import resource, chunkpca
pca = chunkpca.PCA().fit("x.tif")
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
try:
    pca.transform("x.tif", out="{name}")
except OSError as error:
    print("raised:", error)
"""
    assert "raised" in python("-B", "-c", script)
    assert [entry.name for entry in tmp_path.iterdir()] == ["x.tif"]


def test_command_line_fit_and_transform(tmp_path, cli):
    write_raster(tmp_path / "scene.tif", create_image().astype("f4"))
    code, _, errors = cli("fit", "scene.tif", "-k", 2, "--model", "m.npz", "--out", "scores.tif")
    assert code == 0, errors
    arguments = ["m.npz", "scene.tif", "--features", "band", "--out", "scores.tif", "--overwrite"]
    assert cli("transform", *arguments)[0] == 0
    values, profile = read_raster(tmp_path / "scores.tif")
    assert profile["dtype"] == "float32"
    assert_allclose(
        flatten_pixels(values), compute_scores(flatten_pixels(create_image()), 2), atol=1e-3
    )


@needs_shared
@pytest.mark.parametrize("missing, excluded_count", [("mean", 184_823), ("drop", 185_533)])
def test_landsat(tmp_path, missing, excluded_count):
    path, pca = SHARED / "raster" / "RGB.byte.tif", PCA(3, missing=missing)
    pca.fit_transform(source(path, features="band"), out=tmp_path / "scores.tif")
    (values, profile), (bands, original) = read_raster(tmp_path / "scores.tif"), read_raster(path)
    assert pca.n_samples_ == 718 * 791 - excluded_count
    assert np.isnan(values).sum() == 3 * excluded_count
    assert (profile["crs"], profile["transform"]) == (original["crs"], original["transform"])
    if missing == "drop":
        assert_fits(pca, flatten_pixels(bands)[flatten_pixels(bands).all(1)])


def write_labelled_raster(path, bands, descriptions=None, units=None):
    with rasterio.open(write_raster(path, bands), "r+") as file:
        if descriptions:
            file.descriptions = descriptions
        if units:
            file.units = units
    return path


def test_rioxarray_band_names_are_aligned(tmp_path):
    image, names = create_image(bands=3), ["red", "green", "blue"]
    path = write_labelled_raster(tmp_path / "rgb.tif", image, names, ["K"] * 3)
    reversed_path = write_labelled_raster(tmp_path / "bgr.tif", image[::-1], names[::-1])
    array, reversed_array = (
        xr.load_dataarray(file, engine="rasterio") for file in (path, reversed_path)
    )
    expected = compute_scores(image.reshape(3, -1).T, 2).T.reshape(2, 40, 50)
    for fitted in (path, source(array, features="band")):
        pca = PCA(2).fit(fitted)
        for data in (array, reversed_array, reversed_path):
            assert_allclose(pca.transform(data), expected, atol=1e-8)
    pca.reconstruct(array).rio.to_raster(tmp_path / "reconstruction.tif")
    assert_allclose(pca.transform(tmp_path / "reconstruction.tif"), expected, atol=1e-8)
    subset = PCA(2).fit(source(reversed_array.sel(band=[3, 1]), features="band"))
    assert list(subset.feature_names_in_) == ["red", "blue"]
    with pytest.raises(ValueError, match="'band' in another order"):
        pca.transform(array[::-1])


def test_units_are_compared_per_band(tmp_path):
    image = create_image(bands=2)
    path = write_labelled_raster(tmp_path / "a.tif", image, units=["K", "m"])
    pca = PCA(2).fit(path)
    pca.reconstruct(path, out=tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as file:
        assert file.units == ("K", "m")
    array = xr.load_dataarray(path, engine="rasterio")
    assert_allclose(pca.transform(array), pca.transform(path))
    with pytest.raises(ValueError, match="units 'm' instead of 'K'"):
        pca.transform(write_labelled_raster(tmp_path / "b.tif", image, units=["m", "K"]))
