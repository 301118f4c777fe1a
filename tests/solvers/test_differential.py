"""Seeded random fits, compared with an independent float64 computation.

Each seed draws the data, its container, the solver, steps, covariates, weights and missing values.
`CHUNKPCA_SEEDS=1000` runs that many seeds.
"""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracle import center_columns
from scipy import sparse

from chunkpca import PCA, source, steps

anndata = pytest.importorskip("anndata")

SEED_COUNT = int(os.environ.get("CHUNKPCA_SEEDS", "80"))
# These seeds draw rare cases: small residuals of a large mean, and refinement after standardizing.
SEEDS = sorted({*range(SEED_COUNT), 323, 386, 446, 576})
EPS = np.finfo(float).eps
# The last two shapes are large enough for float32 arithmetic.
SHAPES = [(90, 4), (700, 9), (2500, 33), (60, 150), (150, 70), (7200, 100), (330, 650)]
CONTAINERS = ["frame", "parquet", "xarray", "dask", "callable", "sparse"]


@dataclass
class Case:
    values: np.ndarray
    covariates: dict
    design: np.ndarray  # well conditioned, with exactly the span of the covariates
    weights: np.ndarray | None
    container: str
    parameters: dict


def choose(rng, options):
    return options[rng.integers(len(options))]


def draw_covariates(rng, row_count):
    """Return covariates, a step that removes them, and a design matrix with the same span."""
    rows = np.arange(row_count)
    groups = {
        "batch": choose(rng, [rows % 3, rows * 5 // row_count]),
        "donor": rows % choose(rng, [7, min(row_count // 15, 66)]),
    }
    # Sixteenths of a year keep the powers exact in float64.
    elapsed = rng.integers(0, 16 * choose(rng, [5, 40]), row_count) / 16
    elapsed = choose(rng, [elapsed, np.sort(elapsed)])
    trend = (elapsed - elapsed.mean()) / elapsed.std()
    dose = rng.integers(-(2**20), 2**20, row_count) / 2**20
    powers = range(1, choose(rng, [2, 3, 3]) + 1)
    linear, columns = choose(
        rng,
        [
            ({}, []),
            ({"seconds": 1.7e9 + elapsed, "dose": 1e-9 * dose}, [trend, dose]),
            ({f"year{p}": (2000 + elapsed) ** p for p in powers}, [trend**p for p in powers]),
            ({"dose": dose, "similar": dose + elapsed / 2**24}, [dose, trend]),
            ({"dose": dose, "redundant": 0.3 * dose + 7, "constant": 0 * dose + 0.1}, [dose]),
        ],
    )
    names = choose(rng, [["batch"], ["donor"], ["batch", "donor"], *[[]] * 2 * bool(linear)])
    indicators = [groups[name][:, None] == np.unique(groups[name]) for name in names]
    design = np.column_stack([np.ones(row_count), *indicators, *columns])
    covariates = {name: groups[name] for name in names} | linear
    return covariates, steps.RegressOut(names or None, list(linear) or None), design


def draw_case(seed):
    rng = np.random.default_rng(seed)
    row_count, feature_count = choose(rng, SHAPES)
    container = choose(rng, CONTAINERS)
    missing = choose(rng, ["raise", "raise", "mean", "drop"])
    covariates, regression, design = draw_covariates(rng, row_count)

    spectrum = np.geomspace(1, choose(rng, [0.1, 1e-3]), min(feature_count, 8))
    mixing = spectrum[:, None] * rng.standard_normal((spectrum.size, feature_count))
    values = rng.standard_normal((row_count, spectrum.size)) @ mixing
    values += 0.3 * spectrum[-1] * rng.standard_normal(values.shape)
    effects = rng.standard_normal((design.shape[1], feature_count))
    values += choose(rng, [0, 1, 100]) * design @ effects
    if rng.random() < 0.3:
        order = np.argsort(values[:, 0])
        values, design = values[order], design[order]
        covariates = {name: column[order] for name, column in covariates.items()}
    dtype = choose(rng, ["f4", "f8"])
    first = choose(rng, [None, None, steps.Scale(), steps.Log1p(), steps.Normalize("l2")])
    if isinstance(first, steps.Normalize) and missing != "raise":
        first = None
    if container == "sparse":
        values *= rng.random(values.shape) < choose(rng, [0.3, 1])
    values = np.abs(values) if isinstance(first, steps.Log1p) else values
    if container != "sparse" and not isinstance(first, steps.Log1p | steps.Normalize):
        values += choose(rng, [0, 300, 1e3 if dtype == "f4" else 1e9])
    if missing != "raise":
        values[:, :4][rng.random((row_count, 4)) < 0.1] = np.nan
        values[: row_count // 4, 1] = np.nan
    last = choose(rng, [None, None, steps.Scale(), steps.Select(slice(0, 3))])
    if isinstance(last, steps.Select) and missing != "raise":
        last = None
    has_regression = rng.random() < 0.8
    parameters = {
        "n_components": choose(rng, [1, 3]),
        "prepare": [step for step in (first, has_regression and regression, last) if step],
        "solver": choose(rng, ["auto", "covariance", "krylov", *["gram"] * (row_count < 1000)]),
        "standardize": choose(rng, [False, False, "sample"]),
        "missing": missing,
    }
    weights = choose(rng, [None, None, rng.integers(0, 4, row_count)])
    covariates = covariates if has_regression else {}
    return Case(values.astype(dtype), covariates, design, weights, container, parameters)


def build_input(case, directory):
    values, chunk_rows = case.values, len(case.values) // 7
    covariates = case.covariates | ({} if case.weights is None else {"weight": case.weights})
    options = {} if case.weights is None else {"weight": "weight"}
    if case.container == "sparse":
        obs = pd.DataFrame(covariates, index=np.arange(len(values)).astype(str))
        return source(anndata.AnnData(sparse.csr_matrix(values), obs=obs), **options)
    if case.container in ("frame", "parquet"):
        frame = pd.concat([pd.DataFrame(values).add_prefix("x"), pd.DataFrame(covariates)], axis=1)
        if case.container == "frame":
            return source(frame, **options)
        frame.to_parquet(directory / "rows.parquet", row_group_size=chunk_rows)
        return source(directory / "rows.parquet", **options)
    coords = {name: ("row", column) for name, column in covariates.items()}
    array = xr.DataArray(values, coords, ("row", "feature"))
    if case.container == "callable":
        starts = range(0, len(values), chunk_rows)
        return source(lambda: (array[start : start + chunk_rows] for start in starts), **options)
    return source(array.chunk(row=chunk_rows) if case.container == "dask" else array, **options)


def center_observed(values):
    values = values - np.nanmean(values, axis=0)
    return values - np.nanmean(values, axis=0)


def compute_residuals(values, design):
    residuals = center_observed(values)
    # Only the first four features have missing values.
    for columns in filter(np.size, np.split(residuals, [1, 2, 3, 4], axis=1)):
        observed = ~np.isnan(columns[:, 0])
        for _ in range(2):
            columns -= design @ np.linalg.lstsq(design[observed], columns[observed], 1e-10)[0]
    return residuals


def compute_expected(case):
    """Return the variances, and a bound on this computation's own relative error in each."""
    repeats = np.ones(len(case.values), int) if case.weights is None else case.weights
    if case.parameters["missing"] == "drop":
        repeats = repeats * ~np.isnan(case.values).any(axis=1)
    values, design = case.values.astype("f8").repeat(repeats, 0), case.design.repeat(repeats, 0)
    rounding = np.zeros(values.shape[1])
    standardize = [steps.Scale()] * bool(case.parameters["standardize"])
    for step in case.parameters["prepare"] + standardize:
        if isinstance(step, steps.RegressOut):
            rounding += EPS * np.nanstd(values, axis=0)
            values = compute_residuals(values, design)
        elif isinstance(step, steps.Scale):
            values = center_observed(values)
            if standardize and step is standardize[0]:
                values = np.nan_to_num(values)
            deviations = np.nanstd(values, axis=0, ddof=1)
            values, rounding = values / deviations, rounding / deviations
        elif isinstance(step, steps.Select):
            values, rounding = values[:, :3], rounding[:3]
        elif isinstance(step, steps.Log1p):
            values = np.log1p(values)
        else:
            values = values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-300)
    singular = np.linalg.svd(
        center_columns(np.nan_to_num(center_observed(values))), compute_uv=False
    )
    deviations = singular[: case.parameters["n_components"]] / np.sqrt(len(values) - 1)
    return deviations**2, 2 * (4 * EPS * deviations[0] + rounding.max()) / deviations


@pytest.mark.parametrize("seed", SEEDS)
def test_variances_are_within_rtol_and_error_estimate(seed, tmp_path, record_property):
    case = draw_case(seed)
    expected, oracle_errors = compute_expected(case)
    rtol = 1e-5 if case.values.dtype == "f4" else 1e-9
    try:
        pca = PCA(**case.parameters).fit(build_input(case, tmp_path))
    except ValueError as error:
        # Only ill-conditioned covariates in float64 may be rejected. Equivalent ones must then fit.
        names = [name for name in case.covariates if name not in ("batch", "donor")]
        is_ill_conditioned = bool({"year3", "similar"} & set(names)) and rtol == 1e-9
        if not is_ill_conditioned or "nearly collinear" not in str(error):
            raise
        record_property("rejected", True)
        case.covariates |= dict(zip(names, case.design.T[-len(names) :], strict=True))
        pca = PCA(**case.parameters).fit(build_input(case, tmp_path))
    errors = np.abs(pca.explained_variance_ / expected - 1)
    context = f"{case.container} {case.values.shape} {case.values.dtype} {case.parameters}"
    assert (errors <= rtol).all(), f"errors {errors} exceed rtol: {context}"
    assert (errors <= pca.error_ + oracle_errors).all(), f"{errors} > {pca.error_}: {context}"
