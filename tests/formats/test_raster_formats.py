"""Raster drivers compared with rasterio, and multi-page TIFFs compared with tifffile."""

import gzip
import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits
from reading import read_values

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")
pytest.importorskip("rioxarray")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

GEOREFERENCING = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.5, 0, 10, 0, -0.5, 50)}
DRIVERS = {
    ".jp2": "JP2OpenJPEG",
    ".img": "HFA",
    ".bsq": "ENVI",
    ".bil": "EHdr",
    ".png": "PNG",
    ".jpg": "JPEG",
    ".asc": "AAIGrid",
    ".pix": "PCIDSK",
    ".vrt": "VRT",
}


def generate_pixels(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 50, shape).astype(dtype)


def write_geotiff(path, bands, **options):
    count, height, width = bands.shape
    options |= GEOREFERENCING
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options
    ) as file:
        file.write(bands)
    return path


def write_converted(directory, suffix):
    from rasterio.shutil import copy

    tiff = write_geotiff(
        directory / "x.tif", generate_pixels(1 if suffix == ".asc" else 3, 70, 90), nodata=0
    )
    copy(tiff, directory / f"x{suffix}", driver=DRIVERS[suffix])
    return directory / f"x{suffix}"


def read_with_rasterio(path):
    with rasterio.open(path) as file:
        bands = np.ma.stack([file.read(i, masked=True).astype(float) for i in file.indexes])
    return bands.filled(np.nan).reshape(len(bands), -1).T


@pytest.mark.parametrize("suffix", DRIVERS)
def test_drivers_match_rasterio(tmp_path, suffix):
    path = write_converted(tmp_path, suffix)
    assert_array_equal(read_values(path), read_with_rasterio(path))
    assert_allclose(open_dataset(path).schema.samples.coords["y"].values[:2], [49.75, 49.25])


@pytest.mark.parametrize("suffix", DRIVERS)
def test_truncated_file_raises(tmp_path, suffix):
    path = write_converted(tmp_path, suffix)
    pixels = tmp_path / "x.tif" if suffix == ".vrt" else path
    os.truncate(pixels, int(0.8 * pixels.stat().st_size))
    with pytest.raises(OSError, match=f"x{suffix} is truncated"):
        read_values(path)


@pytest.mark.parametrize(
    ("name", "driver", "shape"),
    [("x.png", "PNG", (3, 400, 500)), ("x.bil", "EHdr", (1, 400, 50))],
)
def test_gdal_fast_paths_do_not_hide_truncation(tmp_path, name, driver, shape):
    from rasterio.shutil import copy

    copy(
        write_geotiff(tmp_path / "x.tif", generate_pixels(*shape)),
        path := tmp_path / name,
        driver=driver,
    )
    os.truncate(path, int(0.8 * path.stat().st_size))
    with pytest.raises(OSError, match=f"{name} is truncated"):
        read_values(path)


def test_tiled_pcidsk_is_rejected(tmp_path):
    from rasterio.shutil import copy

    copy(
        write_converted(tmp_path, ".pix"),
        tmp_path / "tiled.pix",
        driver="PCIDSK",
        INTERLEAVING="TILED",
    )
    with pytest.raises(ValueError, match=r"tiled.*gdal_translate"):
        read_values(tmp_path / "tiled.pix")


def write_vrt(path, source_path):
    band = f"<SimpleSource><SourceFilename>{source_path}</SourceFilename></SimpleSource>"
    path.write_text(
        '<VRTDataset rasterXSize="90" rasterYSize="70">'
        f'<VRTRasterBand dataType="Byte" band="1">{band}</VRTRasterBand></VRTDataset>'
    )
    return path


def test_sources_of_nested_vrt_are_checked_and_listed(tmp_path):
    pixels = write_converted(tmp_path, ".bsq")
    path = write_vrt(tmp_path / "outer.vrt", write_vrt(tmp_path / "inner.vrt", pixels))
    assert str(pixels) in open_dataset(path).provenance.local_paths
    os.truncate(pixels, 1000)
    with pytest.raises(OSError, match=r"x\.bsq is truncated"):
        read_values(path)


def test_truncated_raw_vrt_band_is_rejected(tmp_path):
    pixels = generate_pixels(70, 90, dtype="uint16")
    (raw_path := tmp_path / "x.raw").write_bytes(bytes(10) + pixels.tobytes())
    (path := tmp_path / "x.vrt").write_text(
        '<VRTDataset rasterXSize="90" rasterYSize="70">'
        '<VRTRasterBand dataType="UInt16" band="1" subClass="VRTRawRasterBand">'
        '<SourceFilename relativeToVRT="1">x.raw</SourceFilename>'
        "<ImageOffset>10</ImageOffset></VRTRasterBand></VRTDataset>"
    )
    assert_array_equal(read_values(path), pixels.reshape(-1, 1))
    os.truncate(raw_path, raw_path.stat().st_size - 1)
    with pytest.raises(OSError, match=r"x\.vrt is truncated"):
        read_values(path)


def test_truncated_classic_netcdf_is_rejected_as_a_raster(tmp_path):
    from rasterio.shutil import copy

    pixels = generate_pixels(1, 70, 90, dtype="int16")
    copy(
        write_geotiff(tmp_path / "x.tif", pixels),
        path := tmp_path / "x.nc",
        driver="netCDF",
        FORMAT="NC",
    )
    assert_array_equal(read_values(source(path, format="raster")), pixels.reshape(-1, 1))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(OSError, match=r"x\.nc is truncated"):
        read_values(source(path, format="raster"))


@pytest.mark.parametrize("name", ["x.grib2", "x.f000", "x.nc", "x.dat", "x.img"])
def test_grib_is_rejected_under_any_name(tmp_path, name):
    from rasterio.shutil import copy

    (directory := tmp_path / "forecast").mkdir()
    path = directory / name
    copy(write_geotiff(tmp_path / "x.tif", generate_pixels(1, 70, 90)), path, driver="GRIB")
    vrt_path = write_vrt(tmp_path / "x.vrt", path)
    for data in (path, directory, source(path, format="raster"), vrt_path):
        with pytest.raises(ValueError, match=r"GRIB.*xarray.*cfgrib"):
            PCA(1).fit(data)


def write_envi(directory, cube, *header_lines):
    count, height, width = cube.shape
    cube.astype("<i2").tofile(path := directory / "cube.bsq")
    lines = ["ENVI", f"samples = {width}", f"lines = {height}", f"bands = {count}"]
    lines += ["data type = 2", "interleave = bsq", "byte order = 0", *header_lines]
    path.with_suffix(".hdr").write_text("\n".join(lines) + "\n")
    return path


def test_envi_bad_bands_are_missing_and_keep_their_index(tmp_path):
    cube = generate_pixels(4, 20, 30)
    rows = cube.reshape(4, -1).T
    path = write_envi(tmp_path, cube, "bbl = {1, 0.0,\n 1, 1}")
    expected = np.linalg.eigvalsh(np.cov(rows[:, [0, 2, 3]].T))[::-1]
    pca = PCA(3).fit(path)
    assert_allclose(pca.explained_variance_, expected, rtol=1e-5)
    assert np.isfinite(pca.transform(path)).all()
    assert_fits(PCA().fit(source(path, exclude=[1])), rows[:, [0, 2, 3]])

    with pytest.raises(ValueError, match="3 entries in `bbl`"):
        PCA(2).fit(write_envi(tmp_path, cube, "bbl = {1, 0, 1}"))


def test_envi_wavelengths_label_the_loadings(tmp_path):
    header = ["wavelength units = Nanometers", "wavelength = {450, 550.5, 850}"]
    path = write_envi(tmp_path, generate_pixels(3, 20, 30), *header)
    pca = PCA(2).fit(path)
    assert pca.loadings().wavelength.values.tolist() == [450, 550.5, 850]
    assert pca.loadings().wavelength.units == "Nanometers"
    pca.reconstruct(path, out=tmp_path / "denoised.tif")
    assert pca.transform(tmp_path / "denoised.tif").shape == (2, 20, 30)


def test_truncated_gzip_envi_is_rejected(tmp_path):
    cube = generate_pixels(3, 70, 90)
    path = write_envi(tmp_path, cube, "file compression = 1")
    compressed = gzip.compress(path.read_bytes())
    path.write_bytes(compressed)
    assert_array_equal(read_values(path), cube.reshape(3, -1).T)
    path.write_bytes(compressed[: len(compressed) // 2])
    with pytest.raises(OSError, match=r"cube\.bsq is truncated"):
        read_values(path)


def test_reading_emits_no_warning_and_restores_the_filters(tmp_path):
    path = write_envi(tmp_path, generate_pixels(3, 20, 30))
    PCA(2).fit(path)  # Importing a dependency may add filters.
    with warnings.catch_warnings(action="error"):
        expected = list(warnings.filters)
        PCA(2, n_jobs=2).fit(path)
        assert warnings.filters == expected


def test_coslat_uses_y_of_a_geographic_crs_only(tmp_path):
    import rioxarray

    bands = generate_pixels(12, 8, 6)
    path = write_geotiff(tmp_path / "x.tif", bands)
    weights = np.sqrt(np.cos(np.radians(49.75 - 0.5 * np.arange(8))))[:, None]
    expected = np.linalg.eigvalsh(np.cov((bands * weights).reshape(12, -1).T))[:-3:-1]
    pca = PCA(2, feature_weight="coslat")
    with rioxarray.open_rasterio(path) as array:
        for data in (path, array):
            actual = pca.fit(source(data, samples="band")).explained_variance_
            assert_allclose(actual, expected, rtol=1e-5)
        for crs in ("EPSG:32633", "EPSG:4807"):  # in metres, and in grads
            with pytest.raises(ValueError, match="needs a latitude"):
                pca.fit(source(array.rio.write_crs(crs), samples="band"))


def test_envi_is_opened_by_header_path(tmp_path):
    path = write_converted(tmp_path, ".bsq")
    assert_array_equal(read_values(tmp_path / "x.hdr"), read_with_rasterio(path))


def test_rounded_float_nodata_is_masked(tmp_path):
    bands = generate_pixels(3, 8, 9, dtype="float32")
    bands[:, 0] = np.finfo("f4").min
    with rasterio.open(path := write_geotiff(tmp_path / "x.tif", bands), "r+") as file:
        file.nodata = -3.402823e38
    assert np.isnan(read_values(path)[:9]).all()
    assert_array_equal(read_values(path), read_with_rasterio(path))


@pytest.mark.parametrize("nodata", [(7, 7), (7, 8), (7.5, 7.5), (-1, -1)])
def test_nodata_in_sidecar_file(tmp_path, nodata):
    path = write_geotiff(tmp_path / "x.tif", generate_pixels(2, 20, 30))
    bands = [
        f'<PAMRasterBand band="{band}"><NoDataValue>{value}</NoDataValue></PAMRasterBand>'
        for band, value in enumerate(nodata, start=1)
    ]
    (tmp_path / "x.tif.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")
    assert_array_equal(read_values(path), read_with_rasterio(path))


def test_per_band_nodata_and_dtype(tmp_path):
    write_geotiff(tmp_path / "x.tif", generate_pixels(2, 8, 9))
    bands = [
        f'<VRTRasterBand dataType="{dtype}" band="{band}"><NoDataValue>{band}</NoDataValue>'
        '<SimpleSource><SourceFilename relativeToVRT="1">x.tif</SourceFilename>'
        f"<SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band, dtype in [(1, "Byte"), (2, "Float32")]
    ]
    path = tmp_path / "x.vrt"
    path.write_text(f'<VRTDataset rasterXSize="9" rasterYSize="8">{"".join(bands)}</VRTDataset>')
    assert np.isnan(read_values(path)).any(axis=0).all()
    assert_array_equal(read_values(path), read_with_rasterio(path))
    (tmp_path / "x.tif").unlink()
    with pytest.raises(OSError, match=r"x\.tif"):
        read_values(path)


STACKS = {
    "plain": ((5, 8, 9), {}, ("page", "y", "x")),
    "big-endian": ((5, 8, 9), {"byteorder": ">"}, ("page", "y", "x")),
    "compressed": ((5, 8, 9), {"compression": "zlib", "metadata": None}, ("page", "y", "x")),
    "tiled": ((5, 40, 50), {"tile": (16, 16), "bigtiff": True}, ("page", "y", "x")),
    "one header": ((5, 8, 9), {"imagej": True, "truncate": True}, ("channel", "y", "x")),
    "colour": ((5, 8, 9, 3), {"compression": "zlib"}, ("page", "y", "x", "band")),
    "two axes": ((2, 5, 8, 9), {"compression": "zlib"}, ("page", "page2", "y", "x")),
    "OME": (
        (2, 5, 8, 9),
        {"ome": True, "compression": "zlib", "metadata": {"axes": "TCYX"}},
        ("time", "channel", "y", "x"),
    ),
}


@pytest.mark.parametrize("kind", STACKS)
def test_pages_are_axes(tmp_path, kind):
    shape, options, dims = STACKS[kind]
    tifffile.imwrite(path := tmp_path / "x.tif", generate_pixels(*shape, dtype="u2"), **options)
    data = source(path, samples=0)
    assert_array_equal(read_values(data), tifffile.imread(path).reshape(shape[0], -1))
    schema = open_dataset(data).schema
    assert schema.samples.dims + schema.features.dims == dims
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(OSError, match=r"x\.tif (is truncated|is missing some)"):
        read_values(data)


def test_pages_are_default_features_and_thumbnail_is_ignored(tmp_path):
    pages = generate_pixels(5, 8, 9)
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as file:
        for page in pages:
            file.write(page)
        file.write(pages[0, ::2, ::2], subfiletype=1)
    assert_array_equal(read_values(path), pages.reshape(5, -1).T)
    assert PCA(2).fit_transform(path).dims == ("component", "y", "x")


def test_geotiff_pages_preserve_nodata_and_georeferencing(tmp_path):
    pages, path = generate_pixels(2, 3, 8, 9), tmp_path / "x.tif"
    write_geotiff(
        write_geotiff(path, pages[0], nodata=0), pages[1], nodata=0, APPEND_SUBDATASET="YES"
    )
    expected = np.where(pages == 0, np.nan, pages).transpose(0, 2, 3, 1).reshape(-1, 3)
    assert_array_equal(read_values(path), expected)
    assert open_dataset(path).schema.samples.coords["x"].values[0] == 10.25


def test_stacks_of_different_shapes_are_selected_by_index(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as file:
        file.write(generate_pixels(5, 8, 9))
        file.write(generate_pixels(6, 7, 3), compression="zlib")
    with pytest.raises(ValueError, match="one of '0', '1' with `variable`"):
        PCA(2).fit(path)
    assert_array_equal(
        read_values(source(path, variable="1")), generate_pixels(6, 7, 3).reshape(-1, 3)
    )


@pytest.mark.parametrize("pages, dtype", [(5, "f2"), (4, "f4")])
def test_arrays_of_floats_keep_every_plane(tmp_path, pages, dtype):
    array = generate_pixels(pages, 8, 9, dtype=dtype)
    rgb_options = {"photometric": "rgb", "planarconfig": "separate"} if pages == 4 else {}
    tifffile.imwrite(tmp_path / "x.tif", array, **rgb_options)
    assert_array_equal(read_values(tmp_path / "x.tif"), array.reshape(pages, -1).T)


def test_volumetric_pages_are_rejected(tmp_path):
    tifffile.imwrite(
        tmp_path / "x.tif", generate_pixels(16, 16, 16), volumetric=True, tile=(16, 16, 16)
    )
    with pytest.raises(ValueError, match="volumes"):
        PCA(2).fit(tmp_path / "x.tif")


def test_geotiff_truncated_between_pages_raises(tmp_path):
    path = write_geotiff(tmp_path / "x.tif", generate_pixels(1, 8, 9, dtype="u2"))
    write_geotiff(path, generate_pixels(1, 8, 9, dtype="u2"), APPEND_SUBDATASET="YES")
    with tifffile.TiffFile(path) as file:
        second = file.pages[1].offset
    os.truncate(path, second)
    with pytest.raises(OSError, match=r"x\.tif is truncated"):
        read_values(path)
