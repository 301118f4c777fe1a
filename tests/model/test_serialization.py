"""Model and moments files: complete, stable across releases, and safe to open."""

import io
import json
import zipfile

import numpy as np
import pytest
from golden_cases import CASES, GOLDEN, compute_results, generate_values
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, generate_data, generate_gaussian

from chunkpca import PCA, Moments, moments, source, steps


def generate_golden_rows():
    """Return the rows that the golden files of versions 1 and 2 were fitted on."""
    X = np.sin(np.arange(60.0) ** 2).reshape(15, 4) * [1, 2, 3, 4] + [10, 0, -5, 1]
    X[3, 1] = np.nan
    return X


def test_golden_files_of_version_1():
    X = np.where(
        np.isnan(generate_golden_rows()),
        np.nanmean(generate_golden_rows(), 0),
        generate_golden_rows(),
    )
    assert_allclose(Moments.load(GOLDEN / "moments-v1.npz").covariance(), np.cov(X.T), atol=1e-13)
    pca = PCA.load(GOLDEN / "model-v1.npz")
    refitted = PCA(2, standardize=True, whiten=True, missing="mean").fit(generate_golden_rows())
    assert pca.get_params() == refitted.get_params()
    assert_allclose(pca.transform(generate_golden_rows()), refitted.transform(X), atol=1e-12)
    assert_allclose(pca.outliers(X), refitted.outliers(X), atol=1e-12)
    assert_allclose(pca.partial_fit(X[:4]).components_, refitted.partial_fit(X[:4]).components_)


def test_golden_files_of_version_2():
    X = np.abs(np.nan_to_num(generate_golden_rows()))
    logs = np.log1p(X)
    assert_allclose(
        Moments.load(GOLDEN / "moments-v2.npz").covariance(), np.cov(logs.T), atol=1e-13
    )
    pca = PCA.load(GOLDEN / "model-v2.npz")
    refitted = PCA(2, prepare=[steps.Log1p(), steps.MostVariable(3), steps.Scale(clip=1.5)]).fit(X)
    assert pca.get_params() == refitted.get_params()
    assert_allclose(pca.transform(X), refitted.rotate("varimax").transform(X), atol=1e-6)
    assert_allclose(pca.outliers(X), refitted.outliers(X), atol=1e-12)


def create_case(name, directory):
    modules = {"steps": ["pyarrow"], "variants": ["bed_reader", "xarray"], "grid": ["xarray"]}
    for module in modules.get(name, []):
        pytest.importorskip(module)
    return CASES[name](directory)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_golden_model_reproduces_the_results_of_its_release(tmp_path, name, version):
    estimator, data = create_case(name, tmp_path)
    stored = PCA.load(GOLDEN / f"{name}-v{version}.npz")
    stored.save(tmp_path / "resaved.npz")
    with np.load(GOLDEN / f"{name}-v{version}-results.npz") as file:
        expected = dict(file)
    for pca in (stored, PCA.load(tmp_path / "resaved.npz"), estimator.fit(data)):
        actual = compute_results(pca, data)
        if (name, version) == ("variants", 2):
            # Row 2 has a missing call, which that release predicted with an overestimated noise.
            actual["outliers"][2] = expected["outliers"][2] = 0
        for key in expected:
            assert_allclose(actual[key], expected[key], atol=1e-10, err_msg=key)


def test_version_2_group_labels_match_any_spelling_of_their_number(tmp_path):
    _, data = create_case("steps", tmp_path)
    with np.load(GOLDEN / "steps-v2.npz") as file:
        members = dict(file) | {"step_0_levels_0": np.array(["1", "2.5", "3"])}
    np.savez(tmp_path / "model.npz", **members)
    batch = data.data["batch"].map({"x": "01", "y": "2.50", "z": "3"})
    data.data.assign(batch=batch).to_csv(tmp_path / "rows.csv", index=False)
    actual = PCA.load(tmp_path / "model.npz").transform(tmp_path / "rows.csv")
    assert_allclose(actual, PCA.load(GOLDEN / "steps-v2.npz").transform(data), atol=1e-12)


def list_keys(value, prefix=""):
    """Return the path of each key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in list_keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {
        key for name, item in items for key in {prefix + name, *list_keys(item, f"{prefix}{name}.")}
    }


def read_stored_keys(path):
    with np.load(path) as file:
        header = json.loads(file["header"].tobytes())
        members = {(name, file[name].dtype.kind, file[name].shape) for name in header["arrays"]}
    return list_keys(header) | members


@pytest.mark.parametrize("name", CASES)
def test_stored_keys_equal_those_of_the_golden_model(tmp_path, name):
    pca, data = create_case(name, tmp_path)
    pca.fit(data).save(tmp_path / "model.npz")
    assert read_stored_keys(tmp_path / "model.npz") == read_stored_keys(GOLDEN / f"{name}-v3.npz")


def test_stored_keys_of_a_rotation_and_of_moments_are_stable(tmp_path):
    PCA.load(GOLDEN / "model-v2.npz").save(tmp_path / "model.npz")
    expected = read_stored_keys(GOLDEN / "model-v2.npz")
    assert "rotation_method" in expected
    expected |= {"source_options", "parameters.min_overlap", "sample_axis_count"}
    assert read_stored_keys(tmp_path / "model.npz") == expected
    Moments.load(GOLDEN / "moments-v3.npz").save(tmp_path / "moments.npz")
    assert read_stored_keys(tmp_path / "moments.npz") == read_stored_keys(GOLDEN / "moments-v3.npz")


def test_golden_moments_of_version_3():
    expected = np.cov(generate_values(20, 12)[:, 1:].T)
    actual = Moments.load(GOLDEN / "moments-v3.npz").covariance()
    assert_allclose(actual[1:, 1:], expected, atol=1e-13)


@pytest.mark.parametrize("name", ["model-v1", "grid-v2", "grid-v3"])
def test_numpy_alone_applies_each_version(name):
    with np.load(GOLDEN / f"{name}.npz") as file:
        header, X = json.loads(file["header"].tobytes()), generate_values(5, file["mean"].size)
        X[:, ~file["present"]] = np.nan
        rows = (X - file["mean"]) / file["scale"] * file["feature_weight"]
        expected = np.where(file["present"], rows, 0) @ file["components"].T
        expected /= np.sqrt(file["variances"]) if header["whiten"] else 1
    assert_allclose(PCA.load(GOLDEN / f"{name}.npz").transform(X), expected, atol=1e-12)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_round_trip(tmp_path, solver):
    X = np.c_[generate_gaussian(40, 6), np.full(40, np.nan)]
    options = {"standardize": "sample", "whiten": True, "feature_weight": np.arange(1, 8)}
    pca = PCA(0.8, solver=solver, **options).fit(X)
    pca.save(tmp_path / "model.npz")
    loaded = PCA.load(tmp_path / "model.npz")
    np.testing.assert_equal(loaded.get_params(), pca.get_params())
    for name in [name for name in dir(PCA) if name.endswith("_") and name[0] != "_"]:
        if name not in ("model_", "moments_", "feature_names_in_"):
            assert_array_equal(getattr(loaded, name), getattr(pca, name))
    assert_array_equal(loaded.outliers(X), pca.outliers(X))
    assert loaded.control_limits() == pca.control_limits()


def test_save_replaces_only_a_file_of_the_same_kind(B, tmp_path):
    np.savez(tmp_path / "data.npz", B)
    moments(B).save(tmp_path / "moments.npz")
    for name in ("data.npz", "moments.npz"):
        with pytest.raises(FileExistsError, match="no chunkpca model"):
            PCA(2).fit(B).save(tmp_path / name)
    for k in (2, 3):
        PCA(k).fit(B).save(tmp_path / "model.npz")
    assert_fits(PCA.load(tmp_path / "model.npz"), B)
    with pytest.raises(ValueError, match="is a chunkpca-moments file"):
        PCA.load(tmp_path / "moments.npz")


def rewrite_golden_model(path, header=None, **arrays):
    with np.load(GOLDEN / "model-v1.npz") as file:
        members = dict(file)
    text = json.dumps(json.loads(members["header"].tobytes()) | (header or {}))
    np.savez(path, **members | {"header": np.frombuffer(text.encode(), "u1")} | arrays)
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"header": {"version": 4}}, "newer"),
        ({"header": {"missing": "guess"}}, "damaged"),
        ({"header": {"divisor": -1}}, "damaged"),
        ({"components": np.zeros((2, 5))}, "damaged.*components"),
        ({"mean": np.full(4, np.nan)}, "damaged.*mean"),
        ({"scale": np.array([print] * 4)}, "damaged"),
    ],
)
def test_inconsistent_file_raises(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        PCA.load(rewrite_golden_model(tmp_path / "model.npz", **change))


def test_member_smaller_than_its_declared_shape_raises(tmp_path):
    member = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(member, header)
    with (
        zipfile.ZipFile(GOLDEN / "model-v1.npz") as golden,
        zipfile.ZipFile(tmp_path / "m", "w") as modified,
    ):
        for name in golden.namelist():
            modified.writestr(
                name, member.getvalue() if name == "components.npy" else golden.read(name)
            )
    with pytest.raises(ValueError, match="components declares shape"):
        PCA.load(tmp_path / "m")


@pytest.mark.parametrize("seed", range(5))
def test_random_corruption_raises_or_has_no_effect(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "model.npz"
    contents = (GOLDEN / "model-v1.npz").read_bytes()
    expected = (
        PCA.load(GOLDEN / "model-v1.npz")
        .partial_fit(generate_data(5, 4))
        .transform(generate_data(5, 4))
    )
    rejected_count = 0
    for _ in range(60):
        damaged, offset = bytearray(contents), random.integers(len(contents))
        match random.integers(3):
            case 0:
                del damaged[offset:]
            case 1:
                damaged[offset] ^= 1 << random.integers(8)
            case _:
                damaged[offset : offset + 40] = random.bytes(random.integers(80))
        path.write_bytes(damaged)
        try:
            pca = PCA.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            rejected_count += 1
        else:
            assert_array_equal(
                pca.partial_fit(generate_data(5, 4)).transform(generate_data(5, 4)), expected
            )
    assert rejected_count > 30


def test_round_trip_of_a_variable_with_one_feature(tmp_path):
    xr, X = pytest.importorskip("xarray"), generate_gaussian(20, 4)
    data = xr.Dataset({"sst": (("time", "x"), X[:, :3]), "index": ("time", X[:, 3])})
    pca = PCA(2).fit(source(data, variable=["sst", "index"], samples="time"))
    pca.save(tmp_path / "m.npz")
    loaded = PCA.load(tmp_path / "m.npz")
    assert_allclose(loaded.transform(data), PCA(2).fit_transform(X), atol=1e-12)
    xr.testing.assert_identical(loaded.loadings(), pca.loadings())
