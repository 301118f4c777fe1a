"""Rules for every labelled format: a mutated input gives the right scores or raises."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from oracle import compute_components, compute_variances
from scipy import sparse

from chunkpca import PCA, source

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore:Variable names are not", "ignore:Writing zarr v2")

POLICIES = ("raise", "drop", "mean", "impute")
# These are slow to open, so their pairs of mutations run under missing="mean" only.
SLOW_SUFFIXES = (".h5", ".h5ad", ".nc", ".tif", ".zarr")
COMPONENT_COUNT = 2
# Genotypes, so that every format stores them exactly.
X = np.random.default_rng(0).integers(0, 3, (12, 8)).astype(float)
ROW_COUNT, FEATURE_COUNT = X.shape


@dataclass(frozen=True)
class Matrix:
    """Values with integer IDs, from which each format derives its labels."""

    values: np.ndarray
    feature_ids: np.ndarray
    row_ids: np.ndarray
    units: str = "m"
    swapped_ids: tuple = ()

    @property
    def feature_names(self):
        return [f"f{number}" for number in self.feature_ids]

    @property
    def row_names(self):
        return [f"r{number}" for number in self.row_ids]

    def select_features(self, index):
        return replace(self, values=self.values[:, index], feature_ids=self.feature_ids[index])

    def reverse_rows(self):
        return replace(self, values=self.values[::-1], row_ids=self.row_ids[::-1])


FITTED = Matrix(X, np.arange(FEATURE_COUNT), np.arange(ROW_COUNT))


def append_feature(matrix, feature_id):
    values = np.column_stack([matrix.values, matrix.row_ids % 3])
    return replace(matrix, values=values, feature_ids=np.append(matrix.feature_ids, feature_id))


def swap_alleles(matrix, swapped_ids=(0, 4, 6)):
    values = np.where(np.isin(matrix.feature_ids, swapped_ids), 2 - matrix.values, matrix.values)
    return replace(matrix, values=values, swapped_ids=swapped_ids)


MUTATIONS = {
    "drop most": lambda m: m.select_features(m.feature_ids > 4),  # below the default min_overlap
    "drop": lambda m: m.select_features(m.feature_ids != 1),
    "rename": lambda m: replace(m, feature_ids=np.where(m.feature_ids == 5, 20, m.feature_ids)),
    "duplicate": partial(append_feature, feature_id=7),
    "permute": lambda m: m.select_features(np.roll(np.arange(m.feature_ids.size), 2)[::-1]),
    "convert units": lambda m: replace(m, values=100 * m.values, units="cm"),
    "swap alleles": swap_alleles,
}
JOINS = {"join": lambda matrix: matrix, "join permuted rows": Matrix.reverse_rows}


def build_frame(matrix):
    return pd.DataFrame(matrix.values, pd.Index(matrix.row_names, name="id"), matrix.feature_names)


def build_numbered_frame(matrix, sample_axis=0):
    frame = build_frame(matrix).set_axis(2000 + matrix.feature_ids, axis=1)
    return source(frame.T if sample_axis else frame, samples=sample_axis)


def build_arrow_table(matrix):
    return pa.table([matrix.row_names, *matrix.values.T], ["id", *matrix.feature_names])


def build_polars_frame(matrix):
    return pytest.importorskip("polars").from_pandas(build_frame(matrix).reset_index())


def build_dask_frame(matrix):
    return pytest.importorskip("dask.dataframe").from_pandas(build_frame(matrix), 1, sort=False)


def build_data_array(matrix, is_numeric=False):
    labels = 400.5 + 10 * matrix.feature_ids if is_numeric else matrix.feature_names
    coords = {"sample": matrix.row_names, "feature": labels}
    return xr.DataArray(matrix.values, coords, name="height", attrs={"units": matrix.units})


def build_grid(matrix):
    array = build_data_array(matrix, is_numeric=True).expand_dims({"y": [0.5]}, axis=2)
    return source(array, samples="sample")


def build_dataset(matrix):
    array = build_data_array(matrix).expand_dims("station", axis=2)
    dataset = xr.Dataset(
        {name: array.sel(feature=name, drop=True) for name in matrix.feature_names}
    )
    return source(dataset, variable=matrix.feature_names)


def build_anndata(matrix):
    obs, var = (pd.DataFrame(index=names) for names in (matrix.row_names, matrix.feature_names))
    return pytest.importorskip("anndata").AnnData(sparse.csr_matrix(matrix.values), obs, var)


def write_excel(matrix, path):
    pytest.importorskip("openpyxl")
    build_frame(matrix).to_excel(path)


def write_arrow(module, function, matrix, path):
    getattr(pytest.importorskip(module), function)(build_arrow_table(matrix), path)


def write_geotiff(matrix, path):
    rasterio = pytest.importorskip("rasterio")
    pytest.importorskip("rioxarray")
    bands = matrix.values.T.reshape(-1, ROW_COUNT // 2, 2)
    # Reversed rows are the image rotated by 180 degrees about its centre.
    step = 30 * int(matrix.row_ids[1] - matrix.row_ids[0])
    transform = rasterio.Affine(step, 0, 500_000 - step, 0, -step, 4e6 + step * ROW_COUNT / 4)
    with rasterio.open(
        path, "w", "GTiff", 2, ROW_COUNT // 2, len(bands), "EPSG:32633", transform, "float64"
    ) as file:
        file.write(bands)
        file.descriptions, file.units = matrix.feature_names, [matrix.units] * len(bands)


def write_cell_ranger(matrix, path):
    counts = sparse.csc_array(matrix.values.T.astype("i4"))
    with pytest.importorskip("h5py").File(path, "w") as file:
        for key in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{key}"] = getattr(counts, key)
        file["matrix/barcodes"] = np.array(matrix.row_names, "S")
        for key in ("id", "name"):
            file[f"matrix/features/{key}"] = np.array(matrix.feature_names, "S")
        file["matrix/features/feature_type"] = np.full(counts.shape[0], b"Gene Expression")


def write_plink(matrix, path):
    is_swapped = np.isin(matrix.feature_ids, matrix.swapped_ids)
    properties = {
        "iid": matrix.row_names,
        "sid": matrix.feature_names,
        "chromosome": ["1"] * is_swapped.size,
        "bp_position": 100 + matrix.feature_ids,
        "allele_1": np.where(is_swapped, "G", "A"),
        "allele_2": np.where(is_swapped, "A", "G"),
    }
    pytest.importorskip("bed_reader").to_bed(path, matrix.values.copy(), properties, num_threads=1)


@dataclass(frozen=True)
class Format:
    create: Callable  # takes a path too if there is a suffix
    suffix: str = ""
    unsupported: tuple = ("convert units", "swap alleles")  # mutations that it cannot express
    allows_permutation: bool = True
    allows_absent: bool = True
    allows_join: bool = True

    def create_input(self, matrix, stem):
        if not self.suffix:
            return self.create(matrix)
        self.create(matrix, path := stem.with_suffix(self.suffix))
        return path


UNIQUE_NAMES = ("duplicate", "convert units", "swap alleles")
HAS_UNITS = ("swap alleles",)
FORMATS = {
    "bare pandas": Format(build_frame, allows_permutation=False, allows_absent=False),
    "pandas": Format(lambda m: source(build_frame(m))),
    "integer labels": Format(build_numbered_frame),
    "transposed": Format(partial(build_numbered_frame, sample_axis=1)),
    "polars": Format(build_polars_frame, unsupported=UNIQUE_NAMES),
    "Arrow": Format(build_arrow_table),
    "dask DataFrame": Format(build_dask_frame, allows_join=False),
    "CSV": Format(lambda m, path: build_frame(m).to_csv(path), ".csv"),
    "Excel": Format(write_excel, ".xlsx"),
    "Parquet": Format(partial(write_arrow, "pyarrow.parquet", "write_table"), ".parquet"),
    "Feather": Format(partial(write_arrow, "pyarrow.feather", "write_feather"), ".feather"),
    "DataArray": Format(build_data_array, "", HAS_UNITS),
    "numeric coordinate": Format(partial(build_data_array, is_numeric=True), "", HAS_UNITS),
    "grid": Format(build_grid, "", HAS_UNITS, allows_absent=False),
    "Dataset": Format(build_dataset, "", ("duplicate", *HAS_UNITS), allows_absent=False),
    "NetCDF": Format(lambda m, path: build_data_array(m).to_netcdf(path), ".nc", HAS_UNITS),
    "zarr": Format(
        lambda m, path: build_data_array(m).to_zarr(path, zarr_format=2), ".zarr", HAS_UNITS
    ),
    "GeoTIFF": Format(write_geotiff, ".tif", HAS_UNITS),
    "AnnData": Format(build_anndata),
    "h5ad": Format(lambda m, path: build_anndata(m).write_h5ad(path), ".h5ad"),
    "AnnData zarr": Format(lambda m, path: build_anndata(m).write_zarr(path), ".zarr"),
    "Cell Ranger": Format(write_cell_ranger, ".h5"),
    "PLINK": Format(write_plink, ".bed", ("convert units",)),
}


def compute_expected_scores(feature_ids):
    """Predict absent or ambiguous features by their conditional mean under probabilistic PCA."""
    is_present = np.bincount(feature_ids, minlength=FEATURE_COUNT)[:FEATURE_COUNT] == 1
    basis = compute_components(X, COMPONENT_COUNT)
    signal, discarded = np.split(compute_variances(X), [COMPONENT_COUNT])
    noise = discarded.mean()
    covariance = basis.T * (signal - noise) @ basis + noise * np.eye(FEATURE_COUNT)
    regression = np.linalg.solve(covariance[np.ix_(is_present, is_present)], covariance[is_present])
    return (X - X.mean(0))[:, is_present] @ regression @ basis.T


def get_allowed_outcomes(format, case, policy):
    lacks_features = not {"drop", "rename", "duplicate"}.isdisjoint(case)
    if not {"drop most", "convert units", "join permuted rows"}.isdisjoint(case):
        return {"error"}
    if lacks_features and policy in ("raise", "drop"):
        return {"error"}
    may_raise = (
        "duplicate" in case
        or (lacks_features and not format.allows_absent)
        or ("permute" in case and not format.allows_permutation)
        or ("join" in case and not format.allows_join)
    )
    return {"correct", "error"} if may_raise else {"correct"}


def list_cases(format):
    names = [name for name in (*MUTATIONS, *JOINS) if name not in format.unsupported]
    cases = [case for size in range(3) for case in combinations(names, size)]
    return [case for case in cases if case != tuple(JOINS) and "drop most" not in case[:-1]]


def create_case(format, case, stem):
    """Return the mutated input, and the IDs of its features."""
    matrix = FITTED
    for name in case:
        matrix = MUTATIONS[name](matrix) if name in MUTATIONS else matrix
    if not case or case[-1] not in JOINS:
        return format.create_input(matrix, stem), matrix.feature_ids
    left, right = map(matrix.select_features, np.array_split(np.arange(matrix.feature_ids.size), 2))
    inputs = [
        format.create_input(left, stem.with_name(f"{stem.name}-left")),
        format.create_input(JOINS[case[-1]](right), stem.with_name(f"{stem.name}-right")),
    ]
    return source(inputs, join="features"), matrix.feature_ids


def classify_outcome(pca, data, policy, expected):
    try:
        scores = pca.transform(data, missing=policy)
        if isinstance(scores, xr.DataArray):
            scores = scores.transpose(..., "component")
        if isinstance(scores, pa.Table):
            scores = scores.select(["pca0", "pca1"])
        actual = np.asarray(scores).reshape(-1, COMPONENT_COUNT)
    except ValueError as error:
        return "error", str(error)
    return "correct" if np.allclose(actual, expected, rtol=0, atol=1e-5) else "wrong", actual[0]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_mutated_input_gives_correct_scores_or_raises(format, tmp_path):
    pca = PCA(COMPONENT_COUNT).fit(format.create_input(FITTED, tmp_path / "fitted"))
    violations = []
    for index, case in enumerate(list_cases(format)):
        data, feature_ids = create_case(format, case, tmp_path / f"case{index}")
        expected = compute_expected_scores(feature_ids)
        for policy in ["mean"] if format.suffix in SLOW_SUFFIXES and len(case) > 1 else POLICIES:
            outcome, detail = classify_outcome(pca, data, policy, expected)
            if outcome not in get_allowed_outcomes(format, case, policy):
                violations.append(f"{case} with missing={policy!r}: {outcome}: {detail}")
    assert not violations, "\n".join(violations)
