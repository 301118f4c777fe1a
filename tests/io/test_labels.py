"""Masks, weights and grids are matched by label and not by position."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_variances, generate_data, generate_gaussian
from rasterio.crs import CRS

from chunkpca import PCA, source
from chunkpca._data.labels import scatter_to_grid


@pytest.fixture
def field():
    coords = {"time": np.arange(30), "lat": np.linspace(-60.1, 60.1, 5), "lon": np.arange(6.0)}
    return xr.DataArray(generate_gaussian(30, 5, 6), coords)


def fit_field(field, **settings):
    return PCA(2, **settings).fit(source(field, samples="time"))


def assert_weighted(pca, field):
    values = field.transpose("time", ...).values.reshape(30, -1)
    assert_allclose(
        pca.explained_variance_, compute_variances(np.nan_to_num(values))[:2], rtol=1e-6
    )


def test_series_mask_is_matched_by_label():
    frame = pd.DataFrame(generate_data(50, 3), columns=list("abc"))
    mask = pd.Series({"c": True, "a": True, "b": False})
    assert_fits(PCA().fit(source(frame, columns=mask)), frame[["a", "c"]].to_numpy())
    with pytest.raises(ValueError, match="'z', which the input does not have"):
        PCA().fit(source(frame, columns=mask.rename({"a": "z"})))


def test_selected_cells_keep_their_grid(field, tmp_path):
    mask = (field.lat > 0) & (field.lon < 4)
    PCA(2).fit(source(field, samples="time", columns=mask[::-1].T)).save(tmp_path / "model.npz")
    pca, values = PCA.load(tmp_path / "model.npz"), field.values[:, mask.values]
    assert_fits(pca, values)
    assert_allclose(pca.transform(field), pca.transform(values))
    expanded, grid = scatter_to_grid(pca.components_, pca.model_.features)
    assert_array_equal(np.isfinite(expanded[0].reshape(grid.shape)), mask)


def test_missing_value_error_names_coordinates(field):
    field[3, 4, 2] = np.nan
    with pytest.raises(ValueError, match=r"lat=60\.1, lon=2"):
        fit_field(field)


def test_coordinates_match_up_to_float32_rounding(field):
    pca = fit_field(field)
    rounded = field.assign_coords(lat=np.nextafter(field.lat.values.astype("f4"), 99).astype("f8"))
    assert_allclose(pca.transform(rounded), pca.transform(field))
    fine = field.assign_coords(lat=5_500_000 + 0.05 * np.arange(5))
    assert_allclose(fit_field(fine).transform(fine[:, ::-1]), pca.transform(field))
    with pytest.raises(ValueError, match="other values of the coordinate 'lat'"):
        fit_field(fine).transform(fine.assign_coords(lat=fine.lat + 0.05))


def test_crs_comparison_ignores_wkt_version(field):
    def assign_crs(code, version=None):
        return field.assign_coords(
            crs=((), 0, {"crs_wkt": CRS.from_epsg(code).to_wkt(version=version)})
        )

    pca = fit_field(assign_crs(32633))
    assert pca.transform(assign_crs(32633, "WKT2_2019")).shape == (30, 2)
    with pytest.raises(ValueError, match="CRS"):
        pca.transform(assign_crs(32734))


def test_coslat_prefers_cf_metadata_to_names(field):
    true_latitude = field.lat / 2 + field.lon
    rotated = field.rename(lat="y").assign_coords(
        lat=(("y", "lon"), true_latitude.values, {"units": "degrees_north"})
    )
    rotated.y.attrs = {"standard_name": "grid_latitude"}
    assert_weighted(
        fit_field(rotated, feature_weight="coslat"), field * np.cos(np.radians(field.lat)) ** 0.5
    )
    rotated.y.attrs = {"standard_name": "latitude"}
    with pytest.raises(ValueError, match="'y', 'lat', which differ"):
        fit_field(rotated, feature_weight="coslat")


@pytest.mark.parametrize(
    "convert",
    [
        lambda w, field: w.values[:, None],
        lambda w, field: w.broadcast_like(field),
        lambda w, field: w.broadcast_like(field).values,
        lambda w, field: w[::-1].assign_coords(lat=w.lat[::-1].astype("f4")),
    ],
)
def test_feature_weights_are_broadcast(field, convert):
    weights = field.lat + 70
    assert_weighted(fit_field(field, feature_weight=convert(weights, field)), field * weights)


def test_feature_weight_may_be_nan_only_for_missing_features(field):
    field[:, 0, :2] = np.nan
    weights = 1 + field[0] ** 2
    assert_weighted(fit_field(field, feature_weight=weights), field * weights)
    with pytest.raises(ValueError, match="feature_weight is NaN"):
        fit_field(field.fillna(field[:, 1, 0]), feature_weight=weights)
    with pytest.raises(ValueError, match="varies along"):
        fit_field(field, feature_weight=field**2)


def test_transform_rejects_other_units_but_accepts_synonyms(field):
    pca = fit_field(field.assign_attrs(units="degC"))
    assert pca.transform(field.assign_attrs(units="degrees_Celsius")).shape == (30, 2)
    with pytest.raises(ValueError, match="the units 'K'"):
        pca.transform(field.assign_attrs(units="K"))
