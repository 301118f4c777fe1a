"""Relabelled features and rows give the result of the aligned data, or an error."""

import re
from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
from bed_reader import to_bed
from numpy.testing import assert_allclose
from oracle import compute_scores, generate_gaussian
from scipy import sparse

from chunkpca import PCA, source
from chunkpca._data.labels import make_unique

POLICIES = ["raise", "drop", "mean", "impute"]
X = generate_gaussian(60, 3) @ generate_gaussian(3, 8) + 0.1 * np.random.default_rng(1).normal(
    size=(60, 8)
)
IDS = np.arange(8)
CALLS = np.random.default_rng(2).integers(0, 3, (30, 8)).astype(float)


def create_frame(values, ids, path):
    return source(pd.DataFrame(values, columns=[f"g{index}" for index in ids]))


def write_csv(values, ids, path):
    create_frame(values, ids, path).data.to_csv(path := path.with_suffix(".csv"), index=False)
    return path


def create_anndata(values, ids, path):
    adata = anndata.AnnData(sparse.csr_matrix(values))
    adata.var_names = [f"g{index}" for index in ids]
    return adata


def create_spectra(values, ids, path):
    return xr.DataArray(values, {"wavelength": 400.5 + 10 * ids}, ("row", "wavelength"))


def create_stations(values, ids, path):
    return xr.DataArray(values, {"station": [f"g{index}" for index in ids]}, ("row", "station"))


def write_bed(values, ids, path, **columns):
    defaults = {
        "sid": ["."] * len(ids),
        "chromosome": ["1"] * len(ids),
        "bp_position": ids + 1,
        "allele_1": ["A"] * len(ids),
        "allele_2": ["G"] * len(ids),
    }
    to_bed(path := path.with_suffix(".bed"), np.ascontiguousarray(values), defaults | columns)
    return path


# Each change maps (the source column, the label) of every feature to new ones.
CHANGES = {
    "permute": lambda columns, ids: (np.roll(columns[::-1], 3), np.roll(ids[::-1], 3)),
    "drop": lambda columns, ids: (columns[ids != 2], ids[ids != 2]),
    "rename": lambda columns, ids: (columns, np.where(ids == 4, 40, ids)),
    "add": lambda columns, ids: (np.r_[0, columns], np.r_[50, ids]),
    "duplicate": lambda columns, ids: (np.r_[0, columns], np.r_[6, ids]),
}


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize(
    "create", [create_frame, write_csv, create_anndata, create_spectra, create_stations, write_bed]
)
def test_changed_features_are_aligned_or_rejected(tmp_path, create, missing):
    values = CALLS if create is write_bed else X
    pca = PCA(2).fit(create(values, IDS, tmp_path / "fit"))
    for changes in [*combinations(CHANGES, 1), *combinations(CHANGES, 2)]:
        columns, ids = IDS, IDS
        for change in changes:
            columns, ids = CHANGES[change](columns, ids)
        query = create(values[:, columns], ids, tmp_path / "_".join(changes))
        is_absent = ~np.isin(IDS, ids)
        if "duplicate" in changes or (is_absent.any() and missing in ("raise", "drop")):
            with pytest.raises(ValueError, match="unlike the data that PCA was fitted on"):
                pca.transform(query, missing=missing)
            continue
        expected = compute_scores(values, 2)
        if is_absent.any():
            expected = pca.transform(np.where(is_absent, np.nan, values), missing="impute")
        assert_allclose(pca.transform(query, missing=missing), expected, atol=1e-5, err_msg=changes)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_names_match_their_unique_forms(tmp_path):
    names = ["a", "b", "a", "a-1", "c", "a", "d", "b"]
    duplicated = anndata.AnnData(X, var=pd.DataFrame(index=names))
    unique = duplicated.copy()
    unique.var_names_make_unique()
    assert make_unique(names) == list(unique.var_names)
    for fitted, query in [(duplicated, unique[:, ::-1]), (unique, duplicated)]:
        assert_allclose(PCA(2).fit(fitted).transform(query), compute_scores(X, 2), atol=1e-9)
    pca = PCA(2, missing="mean").fit(duplicated)
    for query in (duplicated[:, ::-1], duplicated[:, 1:]):
        with pytest.raises(ValueError, match="duplicates cannot be told apart"):
            pca.transform(query.copy())
    assert PCA(2).fit(source(duplicated, exclude=["a"])).n_features_in_ == 5


def test_alleles_are_recoded(tmp_path):
    pca = PCA(2).fit(write_bed(CALLS, IDS, tmp_path / "fit"))
    pairs = ["AG", "GA", "TC", "CT", "0G", "G0", "0A", "ag"]
    is_swapped = np.isin(pairs, ["GA", "CT", "G0", "0A"])
    alleles = {f"allele_{i + 1}": [pair[i] for pair in pairs[::-1]] for i in (0, 1)}
    values = np.where(is_swapped, 2 - CALLS, CALLS)[:, ::-1]
    query = write_bed(values, IDS[::-1], tmp_path / "query", chromosome=["chr1"] * 8, **alleles)
    assert_allclose(pca.transform(query), compute_scores(CALLS, 2), atol=1e-5)
    stacked = PCA(2).fit([tmp_path / "fit.bed", query])
    assert_allclose(stacked.mean_, CALLS.mean(axis=0))


@pytest.mark.parametrize(
    ("fitted", "query", "message"),
    [
        ({}, {"allele_2": list("CGGGGGGG")}, "at 1:1 with alleles A/C instead of"),
        ({}, {"bp_position": np.r_[99, IDS[1:] + 1]}, "no variant '.' at 1:1"),
        (
            {"allele_2": list("TGGGGGGG")},
            {"allele_1": list("ATTTTTTT"), "allele_2": list("TCCCCCCC")},
            "strand flips",
        ),
    ],
)
def test_unmatched_variant_is_rejected_or_predicted(tmp_path, fitted, query, message):
    pca = PCA(2).fit(write_bed(CALLS, IDS, tmp_path / "fit", **fitted))
    path = write_bed(CALLS, IDS, tmp_path / "query", **query)
    with pytest.raises(ValueError, match=message):
        pca.transform(path)
    expected = pca.transform(np.where(IDS == 0, np.nan, CALLS), missing="impute")
    assert_allclose(pca.transform(path, missing="mean"), expected, atol=1e-5)


def test_variants_without_locus_are_matched_by_id(tmp_path):
    names = np.array([f"rs{index}" for index in IDS])
    pca = PCA(2).fit(write_bed(CALLS, IDS, tmp_path / "fit", sid=names))
    positions = np.where(IDS % 2, IDS + 1, 0)
    columns = {"sid": names[::-1], "bp_position": positions[::-1]}
    query = write_bed(CALLS[:, ::-1], IDS, tmp_path / "query", **columns)
    assert_allclose(pca.transform(query), compute_scores(CALLS, 2), atol=1e-5)


def test_stacked_inputs_are_each_aligned_with_model(tmp_path):
    pca = PCA(2, missing="mean").fit(create_frame(X, IDS, None))
    inputs = [X, *(create_anndata(X[:, ids], ids, None) for ids in (IDS[:0:-1], IDS[:-1]))]
    assert_allclose(pca.transform(inputs), np.vstack([*map(pca.transform, inputs)]), atol=1e-9)
    with pytest.raises(ValueError, match="Block 1 lacks the feature 'g0'"):
        list(pca.transform(iter(inputs)))


def create_field(name="u", **attrs):
    coords = {"lat": [10.0, 20.0], "lon": [0.0, 90.0, 180.0, 270.0]}
    return xr.DataArray(X.reshape(60, 2, 4), coords, ("time", "lat", "lon"), name, attrs)


def test_permuted_grid_is_aligned():
    field = create_field()
    query = field[:, ::-1].roll(lon=1, roll_coords=True).transpose("lon", "time", "lat")
    for columns in (None, field.lon > 0):
        fitted = source(field, samples="time", columns=columns)
        pca = PCA(2).fit(fitted)
        assert_allclose(pca.transform(query), pca.transform(fitted), atol=1e-9)
    pca = PCA(8).fit(source([field[:30], query.isel(time=slice(30, None))], samples="time"))
    assert_allclose(pca.mean_, X.mean(axis=0))
    xr.testing.assert_allclose(pca.reconstruct(query).reindex_like(query), query)


@pytest.mark.parametrize("missing", POLICIES)
def test_other_quantity_is_rejected(missing):
    pca = PCA(2, missing=missing).fit(source(create_field(units="kg m-2 s-1"), samples="time"))
    for query in (create_field(units="kg/m^2/s"), source(create_field("v"), variable="v")):
        assert_allclose(pca.transform(query), compute_scores(X, 2), atol=1e-9)
    with pytest.raises(ValueError, match="units 'mm/day'"):
        pca.transform(create_field(units="mm/day")[:, ::-1])
    with pytest.raises(ValueError, match="variable 'v' instead of 'u'"):
        pca.transform(create_field("v"))


@pytest.mark.parametrize(
    ("fitted", "synonym", "other"),
    [
        ("m s**-1", "meters per second", "km/h"),
        ("mm/day", "mm d-1", "mm/hr"),
        ("W/m\N{SUPERSCRIPT TWO}", "W m-2", "W m-1"),
        ("kg m-2 s-1", "kg/(m2 s)", "kg/(m2/s)"),
        ("kg/(m**2*s)", "kg m-2 s-1", "kg m-2 s"),
        ("kg m-1 s-2", "kg / (m.s^2)", "kg/(m s)^2"),
        ("%", "percent", "1"),
        ("Mg/ha", "Mg ha-1", "mg/ha"),
    ],
)
def test_compound_units_are_compared(fitted, synonym, other):
    pca = PCA(2).fit(source(field := create_field(units=fitted), samples="time"))
    assert_allclose(pca.transform(create_field(units=synonym)), pca.transform(field))
    with pytest.raises(ValueError, match=re.escape(f"units '{other}'")):
        pca.transform(create_field(units=other))


def test_stream_items_with_different_units_are_rejected():
    items = [xr.DataArray(X, attrs={"units": units}) for units in ("", "K", "degC")]
    with pytest.raises(ValueError, match="Block 2 has the units 'degC' instead of 'K'"):
        PCA(2).fit(iter(items))


def test_another_scalar_pressure_is_rejected():
    pca = PCA(2).fit(source(create_field().assign_coords(pressure=500), samples="time"))
    with pytest.raises(ValueError, match="pressure 850 instead of 500"):
        pca.transform(create_field().assign_coords(pressure=850))


def test_scalar_level_of_one_dimensional_features_is_compared(tmp_path):
    stations = create_stations(X, IDS, None).assign_coords(level=500, member=1)
    PCA(2).fit(stations).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    other_level = stations.assign_coords(level=850)
    with pytest.raises(ValueError, match="level 850 instead of 500"):
        pca.transform(other_level)
    with pytest.raises(ValueError, match="level 850 instead of 500"):
        PCA(2).fit([stations, other_level])
    other_member = stations.assign_coords(member=2, time=np.datetime64("2000-01-01"))
    for query in (other_member, stations.drop_vars("level")):
        assert_allclose(pca.transform(query), compute_scores(X, 2), atol=1e-9)
    assert_allclose(PCA(2).fit([stations[:20], other_member[20:]]).mean_, X.mean(axis=0))
    assert PCA(2).fit(source([stations, other_level], join="features")).n_features_in_ == 16


def test_units_of_one_feature_variables_are_compared():
    units = {"a": "m", "b": "K", "c": "Pa"}
    dataset = xr.Dataset(
        {name: ("row", X[:, index], {"units": units[name]}) for index, name in enumerate(units)}
    )
    pca = PCA(2).fit(source(dataset, variable=list("abc")))
    actual = pca.transform(source(dataset, variable=list("cba")))
    assert_allclose(actual, compute_scores(X[:, :3], 2), atol=1e-9)
    dataset.a.attrs["units"] = "cm"
    with pytest.raises(ValueError, match="units 'cm' instead of 'm' in 'a'"):
        pca.transform(source(dataset, variable=list("abc")))


def test_crs_with_equal_parameter_values_is_rejected():
    def create_projected(name, key="crs_wkt"):
        attrs = pyproj.CRS(f"+proj={name} +lat_0=0 +lon_0=0 +datum=WGS84").to_cf()
        attrs = {key: attrs[key]} if key else attrs | {"crs_wkt": ""}
        return create_field().assign_coords(crs=((), 0, attrs))

    pca = PCA(2).fit(source(create_projected("laea"), samples="time"))
    assert_allclose(pca.transform(create_projected("laea", None)), compute_scores(X, 2), atol=1e-9)
    for key in ("crs_wkt", None):
        with pytest.raises(ValueError, match="CRS"):
            pca.transform(create_projected("aeqd", key))
    weights = create_projected("aeqd")[0] ** 2
    with pytest.raises(ValueError, match="CRS"):
        PCA(2).fit(source(create_projected("laea"), samples="time", columns=weights > 0))


def test_source_options_are_defaults(tmp_path):
    np.savetxt(csv_path := tmp_path / "x.csv", X, delimiter=",")
    np.savez(npz_path := tmp_path / "x.npz", first=-X, second=X)
    with_nodata = np.where(np.arange(60)[:, None] == 3, -9999, X)
    for data, options in [
        (X, {"columns": slice(None, None, -1)}),
        (X, {"exclude": IDS > 5}),
        (csv_path, {"columns": IDS[::-1]}),
        (X[:8].T, {"samples": 1}),
        (X.reshape(60, 2, 4), {"features": 2}),
        (with_nodata, {"nodata": -9999}),
        (npz_path, {"variable": "second"}),
        (anndata.AnnData(-X, layers={"log": X}), {"variable": "log"}),
        ([X[:, :3], X[:, 3:]], {"join": "features", "columns": IDS[::-1]}),
    ]:
        expected = (pca := PCA(2)).fit_transform(source(data, **options))
        pca.save(tmp_path / "model.npz")
        assert_allclose(PCA.load(tmp_path / "model.npz").transform(data), expected, atol=1e-9)
    pca = PCA(2, missing="drop")
    expected = pca.fit_transform(source([source(with_nodata, nodata=-9999), X], join="features"))
    assert_allclose(pca.transform([with_nodata, X]), expected, atol=1e-9)


def test_defaults_apply_to_transposed_table_and_stream(tmp_path):
    table = pd.DataFrame(X, columns=list("abcdefgh")).rename(index="s{}".format).T
    table.to_csv(tmp_path / "fit.csv")
    table[::-1].to_csv(tmp_path / "query.csv")
    pca = PCA(2).fit(source(tmp_path / "fit.csv", samples=1))
    actual = pca.transform(tmp_path / "query.csv").to_pandas()[["pca0", "pca1"]]
    assert_allclose(actual, compute_scores(X, 2), atol=1e-9)
    assert_allclose(pca.transform(table.T), compute_scores(X, 2), atol=1e-9)
    pca = PCA(2).fit(source(iter(np.split(X, 2)), columns=IDS[::-1]))
    assert_allclose(
        np.vstack([*pca.transform(iter(np.split(X, 3)))]), compute_scores(X, 2), atol=1e-9
    )


def test_defaults_are_skipped_where_they_do_not_apply(tmp_path):
    pca = PCA(2).fit(source(X, columns=[2, 1, 0]))
    assert_allclose(pca.transform(X[:, [2, 1, 0]]), compute_scores(X[:, [2, 1, 0]], 2), atol=1e-9)
    with pytest.raises(ValueError, match="X has 5 features, but PCA is expecting 3"):
        pca.transform(X[:, :5])
    np.savez(tmp_path / "x.npz", train=X)
    np.savez(tmp_path / "y.npz", test=X)
    layered = source(anndata.AnnData(-X, layers={"log": X}), variable="log")
    for fitted, query in [
        (source(X.T, samples=1), X),
        (source(X.T.reshape(8, 6, 10), features=0), X[:8]),
        (source([X[:, :3], X[:, 3:]], join="features"), [X[:30], X[30:]]),
        (source(tmp_path / "x.npz", variable="train"), tmp_path / "y.npz"),
        (layered, X),
        (layered, source(anndata.AnnData(X), variable="X")),
    ]:
        actual = PCA(2).fit(fitted).transform(query)
        assert_allclose(actual, compute_scores(X, 2)[: len(actual)], atol=1e-9)
    with pytest.raises(ValueError, match="no matrix 'log'"):
        PCA(2).fit(layered).transform(anndata.AnnData(X))


def test_chromosome_files_are_joined_by_default(tmp_path):
    paths = [write_bed(CALLS[:, ids], ids, tmp_path / f"chr{ids[0]}") for ids in np.split(IDS, 2)]
    pca = PCA(2, missing="mean").fit(source(paths, join="features"))
    assert_allclose(pca.transform(paths[::-1]), compute_scores(CALLS, 2), atol=1e-5)
    with pytest.raises(ValueError, match='join="features"'):
        PCA(2, missing="mean").fit(write_bed(CALLS, IDS, tmp_path / "all")).transform(paths)


def write_labelled_rows(frame, kind, path):
    if kind == "bed":
        return write_bed(frame.to_numpy(), IDS[:4], path, iid=list(frame.index))
    if kind == "xarray":
        return xr.DataArray(frame.to_numpy(), {"row": frame.index}, ("row", "x"))
    if kind == "h5ad":
        anndata.AnnData(frame).write_h5ad(path := path.with_suffix(".h5ad"))
    elif kind != "frame":
        getattr(frame, f"to_{kind}")(path := path.with_suffix(f".{kind}"))
    return frame if kind == "frame" else path


@pytest.mark.parametrize(
    "kinds", list(combinations(["frame", "csv", "parquet", "h5ad", "xarray", "bed"], 2))
)
def test_join_rejects_permuted_rows(tmp_path, kinds):
    frame = pd.DataFrame(CALLS, [f"s{index}" for index in range(30)], list("abcdefgh"))
    left = write_labelled_rows(frame.iloc[:, :4], kinds[0], tmp_path / "left")
    right = write_labelled_rows(frame.iloc[:, 4:], kinds[1], tmp_path / "right")
    assert_allclose(PCA(2).fit(source([left, right], join="features")).mean_, frame.mean())
    permuted = write_labelled_rows(frame.iloc[::-1, 4:], kinds[1], tmp_path / "permuted")
    with pytest.raises(ValueError, match="in another order"):
        PCA(2).fit(source([left, permuted], join="features"))
