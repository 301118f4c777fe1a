"""RegressOut on ill-conditioned covariates, on typed covariates, and within `memory`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import compute_variances, generate_data, generate_gaussian

from chunkpca import PCA, source
from chunkpca._data.block import Block
from chunkpca.steps import RegressOut

SOLVERS = ["covariance", "gram", "krylov"]
ROW_COUNT = 400
ROWS = np.arange(ROW_COUNT)


def build_field(values, **coords):
    coords = {name: c if isinstance(c, tuple) else ("row", c) for name, c in coords.items()}
    return xr.DataArray(values, coords, ("row", "feature"))


def build_frame(values, **columns):
    return source(pd.DataFrame(values).add_prefix("x").assign(**columns))


def compute_residual_variances(values, *columns):
    basis = np.linalg.qr(np.column_stack([np.ones(len(values)), *columns])).Q
    return compute_variances(values - basis @ (basis.T @ values))


def fit_slope(data, name="time"):
    return PCA(2, prepare=[RegressOut(linear=name)]).fit(data)


@pytest.mark.parametrize("solver", SOLVERS)
def test_cubic_trend_in_calendar_years(solver):
    elapsed = (ROWS % 80 - 40) / 16  # The powers of these years are exact in float64.
    powers = {f"year{power}": (2017 + elapsed) ** power for power in (1, 2, 3)}
    values = generate_data(ROW_COUNT) + elapsed[:, None] ** 3
    expected = compute_residual_variances(values, elapsed, elapsed**2, elapsed**3)
    field = build_field(values, **powers).chunk(row=37)
    pca = PCA(5, prepare=[RegressOut(linear=list(powers))], solver=solver).fit(field)
    assert (np.abs(pca.explained_variance_ / expected - 1) <= pca.error_).all()
    assert pca.error_.max() < 1e-9
    assert_allclose(pca.transform(field).var("row", ddof=1), expected, rtol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_covariates_too_collinear_for_rtol_are_rejected(solver):
    elapsed = ROWS % 9 - 4.0
    powers = {f"year{power}": (2017 + elapsed) ** power for power in (1, 2, 3, 4)}
    values = generate_data(ROW_COUNT) + 3 * elapsed[:, None] ** 4
    pca = PCA(2, prepare=[RegressOut(linear=list(powers))], solver=solver)
    with pytest.raises(ValueError, match=r"nearly collinear.* raise `rtol`"):
        pca.fit(build_field(values, **powers))
    expected = compute_residual_variances(values, *(elapsed**power for power in (1, 2, 3, 4)))
    pca.set_params(rtol=1e-3).fit(build_field(values, **powers))
    assert (np.abs(pca.explained_variance_ / expected[:2] - 1) <= pca.error_).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("sentinel", [999_999, 1e20])
def test_extreme_covariate_in_its_own_group(solver, sentinel):
    dose, is_unknown = generate_gaussian(ROW_COUNT, seed=1), ROWS % 50 == 0
    values = generate_data(ROW_COUNT) + dose[:, None]
    field = build_field(values, unknown=is_unknown, dose=np.where(is_unknown, sentinel, dose))
    pca = PCA(3, prepare=[RegressOut("unknown", "dose")], solver=solver).fit(field.chunk(row=90))
    expected = compute_residual_variances(values, is_unknown, dose * ~is_unknown)
    assert_allclose(pca.explained_variance_, expected[:3], rtol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("groups", [["month"], ["month", "season"], ["month", "year"]], ids=str)
def test_parallel_analysis_counts_the_removed_degrees_of_freedom(solver, groups):
    months = np.arange(60)
    covariates = {"month": months % 12, "season": months % 12 // 3, "year": months // 12}
    signal = 0.4 * generate_gaussian(60, 1, seed=1) * generate_gaussian(1, 500, seed=2)
    pca = PCA("parallel", prepare=[RegressOut(groups)], solver=solver)
    assert (
        pca.fit(build_field(generate_gaussian(60, 500) + signal, **covariates)).n_components_ == 1
    )


@pytest.mark.parametrize("groups", [["month"], ["month", "season"], ["month", "year"]], ids=str)
def test_rank_is_that_of_the_design_matrix(groups):
    covariates = {"month": ROWS % 12, "season": ROWS % 12 // 3, "year": ROWS // 12, "time": ROWS}
    step = RegressOut(groups, "time")
    state = step.fit(
        step.summarize(Block(generate_data(ROW_COUNT), covariates=covariates), "raise")
    )
    indicators = [covariates[name][:, None] == np.unique(covariates[name]) for name in groups]
    assert state["rank"] == np.linalg.matrix_rank(np.column_stack([*indicators, ROWS]))


def build_monthly_field(values, months, epoch_year, unit="months"):
    time = (months - 12 * (epoch_year - 1980)) / (12 if unit == "years" else 1)
    return build_field(values, time=("row", time, {"units": f"{unit} since {epoch_year}-01-01"}))


def test_month_axes_with_other_epochs_are_converted():
    values = generate_data(ROW_COUNT) + 0.1 * ROWS[:, None]
    halves = [
        build_monthly_field(values[:200], ROWS[:200], 1980),
        build_monthly_field(values[200:], ROWS[200:], 1990, "years"),
    ]
    pca = fit_slope(lambda: iter(halves))
    assert_allclose(pca.explained_variance_, compute_residual_variances(values, ROWS)[:2])
    scores = pca.transform(build_monthly_field(values, ROWS, 1900))
    assert_allclose(scores.var("row", ddof=1), pca.explained_variance_)


@pytest.mark.parametrize(("unit", "offset"), [("months", 0), ("months", 0.5), ("years", 0)])
def test_month_axis_has_a_month_part(unit, offset):
    values = generate_data(ROW_COUNT) + 20 * (ROWS % 12 == 1)[:, None]
    field = build_monthly_field(values, ROWS + offset, 1960, unit)
    pca = PCA(2, prepare=[RegressOut("time.season")]).fit(field)
    seasons = (ROWS + 1) % 12 // 3
    expected = compute_residual_variances(values, seasons[:, None] == np.arange(3))
    assert_allclose(pca.explained_variance_, expected[:2])
    with pytest.raises(ValueError, match="only a year, season, quarter and month"):
        PCA(2, prepare=[RegressOut("time.day")]).fit(field)


TIMES = {
    "dates": xr.date_range("2000", periods=ROW_COUNT),
    "noleap dates": xr.date_range("2000", periods=ROW_COUNT, calendar="noleap"),
    "durations": ROWS * np.timedelta64(1, "h"),
    "months": ("row", ROWS, {"units": "months since 2000-01-01"}),
    "days since 2000": ("row", ROWS, {"units": "days since 2000-01-01"}),
    "days since 1990": ("row", ROWS, {"units": "days since 1990-01-01"}),
    "metres": ("row", ROWS, {"units": "m"}),
    "centimetres": ("row", ROWS, {"units": "cm"}),
}


@pytest.mark.parametrize("fitted", TIMES)
def test_covariate_of_another_type_or_unit_is_rejected(fitted):
    values = generate_data(ROW_COUNT)
    pca = fit_slope(build_field(values, time=TIMES[fitted]))
    assert_allclose(pca.explained_variance_, compute_residual_variances(values, ROWS)[:2])
    others = {name: time for name, time in TIMES.items() if name != fitted}
    if "metres" not in fitted:
        others["numbers"] = ROWS
    for time in others.values():
        with pytest.raises(ValueError, match=r"'time' holds .* fits its slope on .* Convert"):
            pca.transform(build_field(values, time=time))


def test_units_that_differ_within_a_fit_are_rejected():
    fields = [
        build_field(generate_data(ROW_COUNT), time=TIMES[name])
        for name in ("metres", "centimetres")
    ]
    with pytest.raises(ValueError, match=r"holds numbers in cm, .* on numbers in m\."):
        fit_slope(lambda: iter(fields))


@pytest.mark.parametrize("time", [ROWS, ("row", ROWS, {"units": "metres"})], ids=["none", "metres"])
def test_absent_or_respelled_units_are_accepted(time):
    pca = fit_slope(build_field(generate_data(ROW_COUNT), time=TIMES["metres"]))
    scores = pca.transform(build_field(generate_data(ROW_COUNT), time=time))
    assert_allclose(scores.var("row", ddof=1), pca.explained_variance_)


@pytest.mark.parametrize("as_text", [False, True])
def test_time_zone_gives_local_parts_and_a_slope_on_the_instant(as_text):
    # The range spans midnight and the end of summer time.
    times = pd.date_range("2020-10-24 20:00", periods=ROW_COUNT, freq="2min", tz="Europe/Berlin")
    values = generate_data(ROW_COUNT) + 0.1 * ROWS[:, None] + 30 * times.day.to_numpy()[:, None]
    frame = build_frame(values, time=[time.isoformat() for time in times] if as_text else times)
    pca = PCA(2, prepare=[RegressOut("time.day", "time")]).fit(frame)
    expected = compute_residual_variances(values, times.day, ROWS)
    assert_allclose(pca.explained_variance_, expected[:2])
    with pytest.raises(ValueError, match=r"holds dates, but .* dates with a time zone"):
        pca.transform(build_frame(values, time=times.tz_localize(None)))


def test_version_2_state_applies_to_the_stored_numbers():
    state = {"levels_0": np.array([""]), "origin": np.array([2.0])}
    state["coefficients"] = np.array([[1.0, 2.0], [10.0, 20.0]])
    covariates = {
        "time": np.array([2, 3]),
        "time:units": np.array([b"months since 1980-01-01"] * 2),
    }
    block = Block(np.zeros((2, 2)), covariates=covariates)
    assert_allclose(RegressOut(linear="time").apply(block, state), [[-1, -2], [-11, -22]])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["raise", "mean"])
def test_peak_memory_is_within_the_plan(solver, missing):
    shape = (600, 6000) if solver == "gram" else (4000, 300)
    values = (generate_gaussian(*shape) / np.arange(1, shape[1] + 1)).astype("f4")
    values[::97, 3] = np.nan if missing == "mean" else 0
    rows = np.arange(len(values))
    field = build_field(values, batch=rows // 3, dose=np.sin(rows), age=np.cos(rows))
    step = RegressOut("batch", ["dose", "age"])
    pca = PCA(2, prepare=[step], solver=solver, missing=missing, n_jobs=1)
    tracemalloc.start()
    try:
        pca.fit(field)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    planned_bytes = pca.plan(field).peak_memory
    assert planned_bytes / 8 < peak_bytes <= planned_bytes


def test_groups_beyond_memory_raise_memory_error():
    values, batch = generate_gaussian(3000, 200), np.arange(3000) // 2
    pca = PCA(2, prepare=[RegressOut("batch")], solver="covariance", n_jobs=1)
    plan = pca.plan(build_frame(values, batch=batch))
    assert "the number of groups" in plan.guesses
    pca.set_params(memory=plan.peak_memory + 10**6)
    for data, message in [
        (build_field(values, batch=batch), "fewer groups"),
        (build_frame(values, batch=batch), "holds the means of .* groups"),
    ]:
        with pytest.raises(MemoryError, match=message):
            pca.fit(data)


def test_unplanned_groups_restart_the_fit_with_fewer_threads():
    values, batch = generate_data(3000, 200), np.arange(3000) // 2
    frame, pca = build_frame(values, batch=batch), PCA(2, prepare=[RegressOut("batch")], n_jobs=4)
    pca.set_params(memory=pca.plan(frame).peak_memory).fit(frame)
    differences = (values[::2] - values[1::2]) / 2
    assert_allclose(
        pca.explained_variance_, compute_variances(np.r_[differences, -differences])[:2]
    )


@pytest.mark.parametrize(("solver", "width"), [("covariance", 20), ("gram", 300), ("krylov", 300)])
def test_control_limits_count_the_removed_degrees_of_freedom(solver, width):
    rng, batch, rates = np.random.default_rng(0), np.arange(720) % 40, []
    for _ in range(12):
        values = 3 * rng.standard_normal((720, 3)) @ rng.standard_normal((3, width))
        field = build_field(values + rng.standard_normal(values.shape), batch=batch)
        pca = PCA(3, prepare=[RegressOut("batch")], solver=solver).fit(field[:120])
        rates.append((pca.outliers(field[120:]).values > pca.control_limits(0.05)).mean(axis=0))
    assert_allclose(np.mean(rates, axis=0), 0.05, atol=0.02)


def test_removed_degrees_of_freedom_persist_in_files_and_moments(tmp_path):
    field = build_field(generate_gaussian(60, 500), month=np.arange(60) % 12)
    pca = PCA(2, prepare=[RegressOut("month")]).fit(field)
    pca.save(tmp_path / "model.npz", moments=False)
    assert PCA.load(tmp_path / "model.npz").control_limits() == pca.control_limits()
    assert PCA(2).fit(pca.moments_).control_limits() == pytest.approx(pca.control_limits())
    assert PCA("parallel").fit(pca.moments_).n_components_ == 0


def test_mle_counts_the_removed_degrees_of_freedom():
    from sklearn.decomposition import PCA as ReferencePCA

    values = generate_gaussian(120, 2, seed=1) @ generate_gaussian(2, 30, seed=2)
    values += generate_gaussian(120, 30)
    # The residuals of 60 pairs have the cross-products of 61 centered rows.
    contrasts = np.linalg.qr(np.eye(61) - 1 / 61).Q[:, :60]
    expected = ReferencePCA("mle").fit(contrasts @ (values[::2] - values[1::2])).n_components_
    pca = PCA("mle", prepare=[RegressOut("pair")])
    field = build_field(values, pair=np.arange(120) // 2)
    assert pca.fit(field).n_components_ == expected == 2
    with pytest.raises(ValueError, match="RegressOut removes 25 of the 50"):
        pca.fit(field[:50])


def test_boolean_groups_match_between_csv_and_frames(tmp_path):
    values, is_treated = generate_data(ROW_COUNT, 4), ROWS % 3 == 0
    frame = build_frame(values, treated=is_treated)
    frame.data.to_csv(csv_path := tmp_path / "rows.csv", index=False)
    expected = compute_residual_variances(values, is_treated)[:2]
    pca = PCA(2, prepare=[RegressOut("treated")])
    for data in (csv_path, frame):
        assert_allclose(pca.fit(data).explained_variance_, expected)
        assert_allclose(pca.transform(csv_path), pca.transform(frame), atol=1e-9)
    shifted = build_frame(values + 1, treated=is_treated)
    expected = compute_residual_variances(np.vstack([values, values + 1]), np.tile(is_treated, 2))
    assert_allclose(pca.fit([csv_path, shifted]).explained_variance_, expected[:2])


@pytest.mark.parametrize("dtype", [bool, float])
def test_stored_boolean_levels_match_both_spellings(dtype):
    step, values = RegressOut("treated"), np.array([[1.0], [3.0], [10.0], [20.0]])
    block = Block(values, covariates={"treated": np.array([0, 0, 1, 1], dtype)})
    state = {**step.fit(step.summarize(block, "raise")), "levels_0": np.array(["False", "True"])}
    assert_allclose(step.apply(block, state), [[-1], [1], [-5], [5]])
