"""Labelled fields: xarray objects, NetCDF and xarray's zarr."""

import sys

import numpy as np
import pytest
import zarr
from conformance import Conformance
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    assert_fits,
    compute_components,
    compute_scores,
    compute_variances,
    generate_data,
    generate_gaussian,
    write_zarr,
)
from zarr.storage import LocalStore, WrapperStore

from chunkpca import PCA, source

xr = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

PACKED = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 15.0, "_FillValue": -32768}


def create_field(time_count=40, lat_count=5, lon_count=5, calendar="standard"):
    """Return a square grid, whose shape survives a transposition. One corner is NaN (land)."""
    values = 15 + generate_gaussian(time_count, lat_count, lon_count) * np.linspace(
        1, 3, lat_count * lon_count
    ).reshape(lat_count, lon_count)
    values[:, 0, :2] = np.nan
    coords = {
        "time": xr.date_range("2000-01-01", periods=time_count, freq="MS", calendar=calendar),
        "lat": ("lat", np.linspace(-70.1, 50.3, lat_count), {"units": "degrees_north"}),
        "lon": np.linspace(0, 300, lon_count),
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst")


def get_ocean_rows(array):
    rows = array.to_numpy().reshape(len(array), -1)
    return rows[:, ~np.isnan(rows[0])]


def with_time_samples(data, **options):
    return source(data, samples="time", **options)


def write_field(array, path, encoding=None, **options):
    write = array.to_dataset().to_zarr if path.suffix == ".zarr" else array.to_netcdf
    write(path, encoding={array.name: dict(encoding or {})}, **options)
    return path


def load_field(path):
    return xr.load_dataarray(path, engine="zarr" if path.suffix == ".zarr" else "netcdf4")


def write_field_files(directory, array):
    for index, rows in enumerate(np.array_split(np.arange(len(array)), 3)):
        write_field(array[rows], directory / f"part-{5 * index}.nc")
    return directory / "part-*.nc"


STORES = {
    "in memory": lambda directory, array: array,
    "dask": lambda directory, array: array.to_dataset().chunk(time=170, lat=1),
    "lazily opened": lambda directory, array: xr.open_dataset(
        write_field(array, directory / "x.nc")
    ),
    "netcdf": lambda directory, array: write_field(
        array, directory / "x.nc", {"zlib": True, "chunksizes": (99, 1, 2)}
    ),
    "netcdf classic": lambda directory, array: write_field(
        array, directory / "x.nc", format="NETCDF3_64BIT"
    ),
    "netcdf files": write_field_files,
    "zarr v2": lambda directory, array: write_field(
        array, directory / "x.zarr", {"_FillValue": -9.0}, zarr_format=2
    ),
    "zarr v3": lambda directory, array: write_field(
        array, directory / "x.zarr", {"chunks": (170, 1, 3)}
    ),
}


class TestConformance(Conformance):
    @pytest.fixture(params=STORES)
    def stored(self, request, tmp_path):
        def store(X):
            array = xr.DataArray(X.reshape(-1, 2, 3), dims=("time", "lat", "lon"), name="sst")
            return with_time_samples(STORES[request.param](tmp_path, array))

        return store


PACKED_FORMS = {
    "netcdf": ("x.nc", {}, lambda path: path),
    "undecoded": ("x.nc", {}, lambda path: xr.load_dataarray(path, mask_and_scale=False)),
    "undecoded lazy": ("x.nc", {}, lambda path: xr.open_dataset(path, mask_and_scale=False)),
    "undecoded dask": ("x.nc", {}, lambda p: xr.open_dataset(p, mask_and_scale=False, chunks=9)),
    "decoded": ("x.nc", {}, xr.open_dataset),
}
for version in (2, 3):
    PACKED_FORMS |= {
        f"v{version} {name}": ("x.zarr", {"zarr_format": version}, form)
        for name, form in {
            "group": lambda path: path,
            "path of the array": lambda path: path / "sst",
            "URL of the array": lambda path: (path / "sst").as_uri(),
            "array": lambda path: zarr.open_group(path, mode="r")["sst"],
        }.items()
    }


@pytest.mark.parametrize("form", PACKED_FORMS)
def test_packed_field_with_land_mask_fits_in_one_pass(tmp_path, form):
    name, options, open_input = PACKED_FORMS[form]
    path = write_field(create_field(), tmp_path / name, PACKED, **options)
    expected = get_ocean_rows(np.round((create_field() - 15) / 0.002) * 0.002 + 15)
    pca = PCA(3)
    result = pca.fit_transform(with_time_samples(open_input(path)))
    assert pca.n_passes_ == 1
    assert_allclose(pca.explained_variance_, compute_variances(expected)[:3], rtol=1e-9)
    assert_allclose(result, compute_scores(expected, 3), atol=1e-9)
    assert_array_equal(result.time, create_field().time)
    assert_array_equal(pca.loadings().lat, create_field().lat)
    assert_array_equal(pca.loadings()[0].isnull(), create_field()[0].isnull())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
def test_float_fill_values_in_zarr(tmp_path, version, key):
    array = create_field().astype("f4")
    encoding = {"_FillValue": None, key: 1e20}
    pca = PCA(3).fit(
        with_time_samples(write_field(array, tmp_path / "x.zarr", encoding, zarr_format=version))
    )
    assert_allclose(
        pca.explained_variance_, compute_variances(get_ocean_rows(array))[:3], rtol=1e-5
    )
    assert np.isnan(pca.mean_).sum() == 2


def test_zarr_array_without_dims_is_unpacked_and_keeps_zeros(tmp_path):
    X = np.round(3 * generate_data(200)).astype("i2")
    attributes = {"scale_factor": 0.5, "add_offset": 3.0}
    path = write_zarr(tmp_path / "x.zarr", X, attributes=attributes, zarr_format=2)
    assert_fits(PCA(3).fit(path), X * 0.5 + 3)


def test_packed_zarr_needs_no_xarray(tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "x.zarr", generate_data(50), attributes={"scale_factor": 0.5})
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert_fits(PCA(2).fit(path), generate_data(50) * 0.5)


def test_unwritten_netcdf_values_are_missing(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        group = file.createGroup("ocean")
        group.createDimension("time", 60)
        group.createDimension("station", 5)
        group.createVariable("level", "f8", ("time", "station"))[:50] = generate_data(50)
    assert_fits(PCA(3).fit(source(tmp_path / "x.nc", variable="ocean/level")), generate_data(50))


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_packing_and_time_units_are_decoded_per_file(tmp_path, calendar):
    full_field, paths = create_field(calendar=calendar), []
    for index, segment in enumerate([full_field[:25], full_field[25:]]):
        segment = segment.assign_coords(run=index, depth=5.0)
        segment.time.encoding["units"] = f"{('days', 'hours')[index]} since 199{index}-01-01"
        packing = PACKED | {"add_offset": 10.0 + index, "scale_factor": 0.001 * (index + 1)}
        paths.append(write_field(segment, tmp_path / f"{index}.nc", packing))
    expected = np.concatenate([get_ocean_rows(load_field(path)) for path in paths])
    for out in (None, tmp_path / "scores.nc", tmp_path / "scores.zarr"):
        result = PCA(3).fit_transform(with_time_samples(paths), out=out)
        result = load_field(out) if out else result
        assert_allclose(result, compute_scores(expected, 3), atol=1e-9)
        assert_array_equal(result.time, full_field.time)
        assert set(result.coords) == {"time", "component", "depth"}


def test_file_is_closed_after_fit(tmp_path):
    for scale in (1, 2, 3):
        path = write_field(scale * create_field(), tmp_path / "x.nc", {"zlib": True})
        pca = PCA(3, solver=["covariance", "gram", "krylov"][scale - 1]).fit(
            with_time_samples(path)
        )
        assert_allclose(
            pca.explained_variance_, compute_variances(scale * get_ocean_rows(create_field()))[:3]
        )
        pca.transform(path, out=tmp_path / f"{scale}.npy")
    write_field(create_field(), path)


def test_files_with_flipped_grid_or_different_calendar(tmp_path):
    first = write_field(create_field(calendar="noleap"), tmp_path / "a.nc")
    flipped = write_field(create_field()[:, ::-1], tmp_path / "flipped.nc")
    actual = PCA(2).fit(with_time_samples([first, flipped])).explained_variance_
    assert_allclose(actual, compute_variances(np.tile(get_ocean_rows(create_field()), (2, 1)))[:2])
    combined = with_time_samples(
        [first, write_field(create_field(calendar="360_day"), tmp_path / "b.nc")]
    )
    with pytest.raises(ValueError, match="disagree on the coordinate 'time'"):
        PCA(2).fit(combined).transform(combined)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT"])
def test_truncation_error_names_the_file(tmp_path, format):
    path = write_field(create_field().drop_vars("time"), tmp_path / "cut.nc", format=format)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(OSError, match=r"cut\.nc"):
        PCA(2).fit(with_time_samples(path))


@pytest.mark.parametrize("name", [None, "x.nc", "x.zarr"])
def test_variable_selection(tmp_path, name):
    def store_dataset(dataset):
        if name is None:
            return dataset
        (dataset.to_zarr if name == "x.zarr" else dataset.to_netcdf)(tmp_path / name, mode="w")
        return tmp_path / name

    dataset = create_field().assign_attrs(grid_mapping="crs").to_dataset()
    dataset["crs"] = (), 0, {"grid_mapping_name": "latitude_longitude"}
    dataset["edges"] = ("lat", "side"), np.zeros((5, 2))
    dataset.lat.attrs["bounds"] = "edges"
    loadings = PCA(2).fit(with_time_samples(store_dataset(dataset))).loadings()
    assert loadings.attrs == {"grid_mapping": "crs"}
    assert loadings.lat.attrs == {"units": "degrees_north"}
    data = store_dataset(dataset.assign(ice=2 * dataset.sst))
    with pytest.raises(ValueError, match=r"several .* one of '(sst', 'ice|ice', 'sst)' with"):
        PCA(2).fit(with_time_samples(data))
    with pytest.raises(ValueError, match=r"no \w+ 'snow'"):
        PCA(2).fit(with_time_samples(data, variable="snow"))
    pca = PCA(2).fit(with_time_samples(data, variable="ice"))
    assert_allclose(
        pca.explained_variance_, compute_variances(2 * get_ocean_rows(create_field()))[:2]
    )


def test_wide_field_uses_gram_solver_and_reads_chunks_once_per_pass(tmp_path):
    class CountingStore(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            reads.append(key)
            return await self._store.get(key, prototype, byte_range)

    reads, wide = [], create_field(20, 40, 60)
    path = write_field(wide, tmp_path / "x.zarr", PACKED | {"chunks": (4, 20, 60)})
    pca = PCA(3).fit(
        with_time_samples(zarr.open_group(CountingStore(LocalStore(path)), mode="r")["sst"])
    )
    assert pca.solver_ == "gram"
    assert_allclose(
        pca.explained_variance_, compute_variances(get_ocean_rows(load_field(path)))[:3], rtol=1e-9
    )
    chunks = [key for key in reads if key.startswith("sst/c/")]
    assert len(set(chunks)) == 10
    assert max(map(chunks.count, chunks)) <= pca.n_passes_


def test_coslat_and_labelled_weights():
    array = create_field()
    weight = np.sqrt(np.cos(np.radians(array.lat)))
    expected = compute_variances(get_ocean_rows(array * weight))[:3]
    in_float32 = weight.assign_coords(lat=weight.lat.astype("f4"))
    for weights in (
        "coslat",
        weight,
        weight[::-1],
        in_float32,
        (weight * xr.ones_like(array.lon)).T,
    ):
        pca = PCA(3, feature_weight=weights).fit(with_time_samples(array))
        assert_allclose(pca.explained_variance_, expected)
    with pytest.raises(ValueError, match="each of the input's 'lat' values"):
        PCA(3, feature_weight=weight[1:]).fit(with_time_samples(array))
    south = (array.lat < 0).broadcast_like(array[0]).to_numpy()
    pca = PCA(3, feature_weight="coslat").fit(with_time_samples(array, columns=south))
    assert_allclose(
        pca.explained_variance_, compute_variances(get_ocean_rows((array * weight)[:, :3]))[:3]
    )
    with pytest.raises(ValueError, match="lacks 10 of the 15"):
        pca.transform(with_time_samples(array[:, ::-1], columns=south))


def test_row_weights_are_matched_by_date():
    array = create_field(calendar="noleap")
    weights = array.time.dt.month % 3
    pca = PCA(3).fit(with_time_samples(array), sample_weight=weights[::-1])
    assert_allclose(
        pca.explained_variance_, compute_variances(np.repeat(get_ocean_rows(array), weights, 0))[:3]
    )


def test_rearranged_grid_gives_equal_scores_or_raises(tmp_path):
    array = create_field().assign_coords(area=(("lat", "lon"), generate_gaussian(5, 5)))
    PCA(3).fit(with_time_samples(array)).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    transposed = array.transpose("lon", "time", "lat")
    for data in (
        transposed,
        with_time_samples(transposed),
        transposed.chunk(lon=2),
        write_field(transposed, tmp_path / "x.nc"),
    ):
        assert_allclose(pca.transform(data), compute_scores(get_ocean_rows(array), 3), atol=1e-9)
    assert_allclose(
        pca.transform(array[:, ::-1]), compute_scores(get_ocean_rows(array), 3), atol=1e-9
    )
    with pytest.raises(ValueError, match="other values of the coordinate 'lon'"):
        pca.transform(array.assign_coords(lon=array.lon - 180))
    with pytest.raises(ValueError, match="feature dimensions"):
        pca.transform(with_time_samples(array[:, ::-1].rename(lat="latitude")))
    actual = PCA(2).fit(array[..., 3]).transform(array[:, ::-1, 3].rename(lat="latitude"))
    assert_allclose(actual, compute_scores(array[..., 3].to_numpy(), 2), atol=1e-9)


@pytest.mark.parametrize("out", [None, "restored.nc", "restored.zarr"])
@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lon", "lat", "time")])
def test_reconstruction_restores_dims_and_coords(tmp_path, dims, out):
    array = create_field().transpose(*dims)
    pca, out = PCA(23).fit(with_time_samples(array)), out and tmp_path / out
    for apply, data in [(pca.reconstruct, array), (pca.inverse_transform, pca.transform(array).T)]:
        xr.testing.assert_allclose(apply(data, out=out, overwrite=True), array)
        if out:
            xr.testing.assert_allclose(load_field(out), array)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_results_do_not_inherit_the_packing(tmp_path, suffix):
    array = xr.open_dataarray(write_field(create_field(), tmp_path / "x.nc", PACKED))
    pca = PCA(3).fit(with_time_samples(array))
    for result in (pca.transform(array), pca.loadings(), pca.reconstruct(array)):
        reloaded = load_field(write_field(result, tmp_path / f"{result.name}{suffix}"))
        xr.testing.assert_identical(reloaded, result.compute())
    out = tmp_path / f"outliers{suffix}"
    xr.testing.assert_identical(pca.outliers(array, out=out).compute(), load_field(out))
    stored = tmp_path / f"scores{suffix}"
    xr.testing.assert_allclose(pca.inverse_transform(stored), pca.reconstruct(array))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_only_unmodified_result_is_overwritten(tmp_path, suffix):
    pca, out = PCA(2).fit(with_time_samples(create_field())), tmp_path / f"out{suffix}"
    pca.transform(create_field(), out=out)
    assert (
        pca.transform(create_field()[:7], out=out, overwrite=True).shape
        == load_field(out).shape
        == (7, 2)
    )
    write_field(xr.DataArray([1.0], dims="page", name="notes"), out, mode="a")
    for protected_path in (out, write_field(create_field(), tmp_path / f"data{suffix}")):
        with pytest.raises(FileExistsError, match="not overwritten"):
            pca.transform(create_field(), out=protected_path, overwrite=True)


@pytest.mark.parametrize("has_known_length", [True, False])
def test_unlabelled_results_in_netcdf(tmp_path, B, has_known_length):
    data = B if has_known_length else iter([B[:700], B[:0], B[700:]])
    result = PCA(3).fit(B).transform(data, out=tmp_path / "scores.nc")
    assert_allclose(result, compute_scores(B, 3), atol=1e-9)
    assert_array_equal(load_field(tmp_path / "scores.nc"), result)
    assert load_field(tmp_path / "scores.nc").dims == ("sample", "component")


def test_multi_indexes_and_calendars_round_trip(tmp_path):
    array = create_field(8, calendar="360_day").stack(cell=("lon", "lat"))
    for rows, features in [("time", "cell"), ("cell", "time")]:
        PCA(2).fit(source(array, samples=rows)).save(tmp_path / "model.npz")
        pca = PCA.load(tmp_path / "model.npz")
        assert pca.loadings().indexes[features].equals(array.indexes[features])
        assert pca.transform(array).indexes[rows].equals(array.indexes[rows])
        for out in (tmp_path / f"{rows}.nc", tmp_path / f"{rows}.zarr"):
            pca.transform(array, out=out)
            assert pca.inverse_transform(out).unstack().sizes == {"time": 8, "lon": 5, "lat": 5}
        reversed_array = array.isel({features: slice(None, None, -1)})
        if features == "cell":
            with pytest.raises(ValueError, match="in another order"):
                pca.transform(reversed_array)
        else:
            assert_allclose(pca.transform(reversed_array), pca.transform(array), atol=1e-9)


def test_non_string_dimension_names(tmp_path):
    array = create_field().drop_vars(["time", "lon"]).rename(time=7, lon=("grid", "x"))
    PCA(3).fit(source(array, samples=7)).save(tmp_path / "model.npz")
    result = PCA.load(tmp_path / "model.npz").transform(array)
    assert result.dims == ("7", "component")
    assert_allclose(result, compute_scores(get_ocean_rows(array), 3), atol=1e-9)


def test_command_line_fit_and_transform(tmp_path, cli):
    write_field(create_field(), tmp_path / "sst.nc")
    read_options = ["--variable", "sst", "--samples", "time", "--feature-weight", "coslat"]
    code, _, errors = cli(
        "fit", "sst.nc", "-k", 3, *read_options, "--model", "m.npz", "--out", "a.nc"
    )
    assert code == 0, errors
    assert cli("transform", "m.npz", "sst.nc", "--out", "b.zarr")[0] == 0
    weighted = get_ocean_rows(create_field() * np.sqrt(np.cos(np.radians(create_field().lat))))
    for name in ("a.nc", "b.zarr"):
        assert_allclose(load_field(tmp_path / name), compute_scores(weighted, 3), atol=1e-9)
    loadings = PCA.load(tmp_path / "m.npz").loadings()
    assert_allclose(get_ocean_rows(loadings), compute_components(weighted, 3), atol=1e-9)


def test_vcf_zarr_calls_are_rejected_with_a_remedy_that_works(tmp_path):
    alleles = np.random.default_rng(0).integers(0, 2, (30, 20, 2), dtype="int8")
    alleles[0] = -1
    dataset = xr.Dataset({"call_genotype": (("variants", "samples", "ploidy"), alleles)})
    dataset.to_zarr(path := tmp_path / "cohort.vcz", zarr_format=2)
    for data in (path, dataset):
        with pytest.raises(ValueError, match=r"allele indices.*sum\('ploidy'\)"):
            PCA(2).fit(source(data, samples="samples"))

    calls = xr.open_zarr(path, mask_and_scale=False).call_genotype
    counts = (calls > 0).sum("ploidy").where((calls != -1).all("ploidy"))
    actual = PCA(2).fit(source(counts, samples="samples")).explained_variance_
    assert_allclose(actual, compute_variances(alleles[1:].sum(axis=2).T)[:2])


@pytest.mark.parametrize("labels", [[*"abcde"], [450.0, 550.5, 650, 750, 850], [7, 8, 9, 10, 11]])
def test_weight_series_is_aligned_with_the_feature_coordinate(B, labels):
    pd = pytest.importorskip("pandas")
    array = xr.DataArray(B, {"channel": labels}, ("row", "channel"))
    weights = pd.Series([1.0, 2, 3, 4, 5], labels)
    expected = compute_variances(B * weights.to_numpy())
    for series in (weights[::-1], weights.reset_index(drop=True)):
        assert_allclose(PCA(feature_weight=series).fit(array).explained_variance_, expected)
    with pytest.raises(ValueError, match=f"feature_weight must cover.*{labels[1]}"):
        PCA(feature_weight=weights.drop(labels[1])).fit(array)
