"""Inputs, variables and weights are matched by their labels, in any order."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import generate_data, generate_gaussian, write_zarr

from chunkpca import PCA, source, steps

X = generate_data(40, 12)
TIMES = pd.date_range("2000", periods=40)
WEIGHTS = np.arange(40.0)


def create_field(name, values):
    coords = {"time": TIMES, "lat": [0.0, 1], "lon": [0.0, 1, 2]}
    return xr.DataArray(values.reshape(40, 2, 3), coords, name=name)


U, V = create_field("u", X[:, :6]), create_field("v", X[:, 6:])


def test_variables_in_separate_files_are_joined(tmp_path):
    for name, array in {"u1": U[:15], "u2": U[15:], "v1": V[:30], "v2": V[30:]}.items():
        array.to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(ValueError, match="list both in `variable`"):
        PCA().fit(source(tmp_path, samples="time"))
    winds = source(tmp_path / "*.nc", variable=["u", "v"], samples="time")
    pca, reference = PCA(2).fit(winds), PCA(2).fit(X)
    assert_allclose(pca.explained_variance_, reference.explained_variance_)
    assert_allclose(pca.transform(tmp_path), reference.transform(X), atol=1e-9)
    U.rename("U").to_netcdf(tmp_path / "u3.nc")
    with pytest.raises(ValueError, match="has no variable"):
        PCA().fit(winds)
    for name in ("u3.nc", "v2.nc"):
        (tmp_path / name).unlink()
    with pytest.raises(ValueError, match="must have the same rows"):
        PCA().fit(winds)


def test_reordered_variables_are_matched_by_name():
    pca = PCA(2).fit(source([U, V], join="features", samples="time"))
    for data in ([V, U], source([V, U], join="features"), [V.to_dataset(), U.to_dataset()]):
        assert_allclose(pca.transform(data), PCA(2).fit_transform(X), atol=1e-9)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (lambda x, index: x.assign_coords(level=500 + index), "level 502"),
        (lambda x, index: x.assign_attrs(standard_name=f"name{index}"), "standard_name 'name2'"),
        (lambda x, index: x.assign_attrs(units=["K", "degC"][index - 1]), "units 'degC'"),
        (lambda x, index: x.assign_coords(lat=[index, 9]), "coordinate 'lat'"),
    ],
)
def test_inputs_after_unlabelled_input_are_compared(label, cause):
    inputs = [U[:10].drop_vars("lat"), label(U[10:20], 1), label(U[20:], 2)]
    with pytest.raises(ValueError, match=cause):
        PCA().fit(source(inputs, samples="time"))


def test_stream_rejects_overlapping_times():
    with pytest.raises(ValueError, match="Block 1 and Block 2 both have time 2000-01-20"):
        PCA().fit(source(iter([U[:9], U[9:20], U[19:]]), samples="time"))


@pytest.mark.parametrize("container", [list, iter])
def test_tiles_may_have_equal_times(container):
    pca = PCA().fit(source(container([U[:, :1], U[:, 1:]]), features="lon"))
    assert_allclose(pca.mean_, U.mean(["time", "lat"]))


def test_stream_rejects_row_and_mask_tuples():
    with pytest.raises(ValueError, match="Yield only the values"):
        PCA().fit((x, x > 0) for x in X)


def test_tables_with_disjoint_columns_suggest_join():
    with pytest.raises(ValueError, match='join="features"'):
        PCA().fit([pd.DataFrame(X).add_prefix(prefix) for prefix in "ab"])


@pytest.mark.parametrize("index", [TIMES, pd.RangeIndex(40), TIMES.astype(str)])
def test_sample_weight_series_is_positional(index):
    frame, weights = pd.DataFrame(X, index), pd.Series(WEIGHTS, index[::-1])
    for data in (frame, [frame[:9], frame[9:]], xr.DataArray(X, {"row": index}, ("row", "x"))):
        assert_allclose(PCA(2).fit(data, sample_weight=weights).mean_, np.average(X, 0, WEIGHTS))
    with pytest.raises(ValueError, match="one weight per row"):
        PCA(2).fit(frame[5:], sample_weight=weights)


def test_sample_weight_is_read_from_table_file(tmp_path):
    table = pd.DataFrame({"weight": WEIGHTS + 0.5})
    table.to_parquet(tmp_path / "weights.parquet")
    table.to_csv(tmp_path / "indexed.csv")
    table.to_csv(tmp_path / "bare.csv", index=False, header=False)
    for path in tmp_path.iterdir():
        assert_allclose(PCA(2).fit(X, sample_weight=path).mean_, np.average(X, 0, table.weight))
    table.assign(other=1.5).to_parquet(path := tmp_path / "wide.parquet")
    with pytest.raises(ValueError, match="'weight', 'other'; expected one"):
        PCA(2).fit(X, sample_weight=path)


def test_feature_weight_with_integer_labels_matches_names():
    weights = pd.Series(np.arange(1.0, 13), range(2000, 2012))
    frame = pd.DataFrame(X, columns=weights.index.astype(str))
    actual = PCA(2, feature_weight=weights[::-1]).fit(frame).explained_variance_
    assert_allclose(actual, np.linalg.eigvalsh(np.cov((X * weights.to_numpy()).T))[:-3:-1])


def test_join_rejects_series_with_different_index():
    frame = pd.DataFrame(X)
    with pytest.raises(ValueError, match="another index"):
        PCA().fit(source([frame, frame[0][::-1]], join="features"))


def test_all_unnamed_index_levels_are_excluded(tmp_path):
    frame = pd.DataFrame(X, [np.arange(40) // 5, np.arange(40) % 5]).add_prefix("x")
    frame.to_csv(path := tmp_path / "x.csv")
    for data in (path, pd.read_csv(path)):
        assert list(PCA(2).fit(data).feature_names_in_) == list(frame.columns)


def test_dimension_without_coordinate_is_a_covariate():
    ensemble = xr.DataArray(X.reshape(4, 10, 12), dims=("member", "time", "x"))
    pca = PCA(2, prepare=[steps.RegressOut(groups="member")]).fit(source(ensemble, features="x"))
    residuals = (ensemble - ensemble.mean("time")).to_numpy().reshape(40, 12)
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(residuals.T))[:-3:-1])


def test_concatenated_stores_may_have_misaligned_chunks(tmp_path):
    wide = generate_gaussian(200, 6000)
    stores = [
        write_zarr(tmp_path / f"{width}.zarr", half, chunks=(100, width))
        for half, width in zip(np.split(wide, 2), (397, 401), strict=True)
    ]
    plan = PCA(3, memory="12MB").plan(stores)
    assert (plan.solver, plan.passes) == ("gram", PCA(3, memory="12MB").plan(stores[0]).passes)
    actual = PCA(3, memory="12MB").fit(stores).explained_variance_
    assert_allclose(actual, np.linalg.svd(wide - wide.mean(0), compute_uv=False)[:3] ** 2 / 199)
