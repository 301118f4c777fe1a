"""Export of loadings and variances to files."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import compute_scores, generate_data

from chunkpca import PCA, source
from chunkpca._model.export import export_loadings, export_variances

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
pytest.importorskip("pyarrow")

NAMES = ["007", "=1+1", "SEPT2", 'a,"b"', "1e3", "é"]
X = generate_data(200, 6)
CORRELATIONS = np.corrcoef(X, compute_scores(X, 2), rowvar=False)[:6, 6:]
REGRESSIONS = CORRELATIONS * X.std(axis=0, ddof=1)[:, None]


def create_field(values=X):
    coords = {"lat": [20.0, 10.0], "lon": [5.0, 6.0, 7.0]}
    dims = ("time", "lat", "lon")
    return xr.DataArray(values.reshape(-1, 2, 3), coords, dims, "z", {"units": "m"})


def fit_model(data, **options):
    return PCA(2).fit(source(data, **options)).model_


def test_feature_names_are_exported_as_text(tmp_path):
    model = fit_model(pd.DataFrame(X, columns=NAMES))
    for name in ("l.csv", "l.csv", "l.parquet", "l.nc"):
        export_loadings(model, "correlation", tmp_path / name, overwrite=True)
    with (tmp_path / "l.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    table = pd.read_parquet(tmp_path / "l.parquet")
    assert header == list(table) == ["feature", "pca0", "pca1"]
    assert [row[0] for row in rows] == ["007", "'=1+1", *NAMES[2:]]
    assert list(table["feature"]) == list(xr.load_dataarray(tmp_path / "l.nc").feature) == NAMES
    assert_allclose([row[1:] for row in rows], CORRELATIONS, atol=1e-12)
    assert_allclose(table[["pca0", "pca1"]], CORRELATIONS, atol=1e-12)


def test_features_without_names_are_numbered(tmp_path):
    export_loadings(fit_model(X), "correlation", tmp_path / "l.csv")
    export_loadings(fit_model(X), "correlation", tmp_path / "l.npy")
    assert_array_equal(pd.read_csv(tmp_path / "l.csv")["feature"], range(6))
    assert_allclose(np.load(tmp_path / "l.npy"), CORRELATIONS.T, atol=1e-12)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export_loadings(fit_model(X), "unit", tmp_path / "l.csv")


def test_grid_loadings_are_exported_as_a_table(tmp_path):
    export_loadings(fit_model(create_field(), samples="time"), "regression", tmp_path / "l.csv")
    table = pd.read_csv(tmp_path / "l.csv", index_col=["lat", "lon"])
    assert table.index.equals(pd.MultiIndex.from_product([[20, 10], [5, 6, 7]]))
    assert_allclose(table, REGRESSIONS, atol=1e-12)


@pytest.mark.parametrize("name", ["l.nc", "l.zarr"])
def test_grid_loadings_have_units(tmp_path, name):
    export_loadings(
        fit_model(create_field().transpose("lat", "time", "lon"), samples="time"),
        "regression",
        tmp_path / name,
    )
    maps = xr.load_dataset(tmp_path / name)["loadings"]
    assert (maps.dims, maps.attrs) == (("component", "lat", "lon"), {"units": "m"})
    assert_allclose(maps, REGRESSIONS.T.reshape(2, 2, 3), atol=1e-12)


def test_grid_loadings_are_exported_as_geotiff(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    export_loadings(fit_model(create_field(), samples="time"), "regression", tmp_path / "l.tif")
    with rasterio.open(tmp_path / "l.tif") as file:
        assert_allclose(file.read(), REGRESSIONS.T.reshape(2, 2, 3), atol=1e-12)
        assert (file.descriptions, file.xy(1, 2)) == (("pca0", "pca1"), (7, 10))
    with pytest.raises(ValueError, match="bands of an image"):
        export_loadings(fit_model(X), "unit", tmp_path / "other.tif")


def test_loadings_of_several_variables_are_exported(tmp_path):
    winds = xr.Dataset(
        {"u": create_field()[:, 0].drop_vars("lat"), "v": create_field()[:, 1].drop_vars("lat")}
    )
    model = fit_model(winds, variable=["u", "v"], samples="time")
    export_loadings(model, "regression", tmp_path / "l.nc")
    export_loadings(model, "regression", tmp_path / "l.csv")
    table = pd.read_csv(tmp_path / "l.csv", index_col=["variable", "lon"])
    assert table.index.equals(pd.MultiIndex.from_product([["u", "v"], [5, 6, 7]]))
    assert_allclose(table, REGRESSIONS, atol=1e-12)
    assert_allclose(xr.load_dataset(tmp_path / "l.nc")["v"], REGRESSIONS[3:].T, atol=1e-12)


def test_variances_are_exported(tmp_path):
    for name in ("v.csv", "v.csv", "v.nc"):
        export_variances(fit_model(X), tmp_path / name, overwrite=True)
    table, expected = pd.read_csv(tmp_path / "v.csv"), compute_scores(X, 2).var(axis=0, ddof=1)
    assert list(table["component"]) == ["pca0", "pca1"]
    assert_allclose(table["variance"], expected)
    assert_allclose(xr.load_dataarray(tmp_path / "v.nc").sel(statistic="variance"), expected)


def test_loadings_of_scores_have_distinct_dimensions(tmp_path):
    array = create_field().rename(lon="component")
    pca = PCA(2).fit(source(array, samples="time"))
    export_loadings(pca.model_, "correlation", tmp_path / "loadings.nc")
    for actual in (pca.loadings("correlation"), xr.load_dataarray(tmp_path / "loadings.nc")):
        assert actual.dims == ("component", "lat", "component_input")
        assert_array_equal(actual.component_input, array.component)
        assert_allclose(actual.to_numpy().reshape(2, 6), CORRELATIONS.T)


def test_plink_loadings_have_variant_ids_and_alleles(tmp_path):
    identifiers, alleles = [f"rs{index}" for index in range(6)], list("ACACAC")
    properties = {"sid": identifiers, "allele_1": alleles, "allele_2": ["G"] * 6}
    genotypes = np.random.default_rng(0).integers(0, 3, (30, 6), dtype="int8")
    pytest.importorskip("bed_reader").to_bed(tmp_path / "x.bed", genotypes, properties=properties)
    pca = PCA(2).fit(tmp_path / "x.bed")
    for name in ("loadings.nc", "loadings.csv"):
        export_loadings(pca.model_, "unit", tmp_path / name)
    for actual in (pca.loadings(), xr.load_dataarray(tmp_path / "loadings.nc")):
        assert_array_equal(actual.sel(variant="rs4"), pca.components_[:, 4])
    table = pd.read_csv(tmp_path / "loadings.csv")
    assert (list(table.feature), list(table.counted_allele)) == (identifiers, alleles)
