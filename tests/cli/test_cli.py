"""The command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracle import assert_fits, compute_scores, compute_variances, generate_gaussian, write_zarr

from chunkpca import PCA, steps


def test_help_imports_no_heavy_packages(python):
    script = (
        "import sys, chunkpca.cli; sys.argv[1:] = ['fit', '--help']; chunkpca.cli.main();"
        "print('heavy:', {'numpy', 'dask', 'zarr', 'sklearn'} & set(sys.modules))"
    )
    output = python("-c", script)
    assert "--n-components" in output
    assert "heavy: set()" in output


def test_csv_fit_imports_no_heavy_packages(python, tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,5\n4,4\n")
    script = (
        "import sys, chunkpca.cli; sys.argv[1:] = ['fit', 't.csv', '--model', 'm.npz'];"
        "chunkpca.cli.main(); print('heavy:', {'dask', 'zarr', 'sklearn'} & set(sys.modules))"
    )
    assert "heavy: set()" in python("-c", script)


def test_demo_recovers_expected_variances(cli):
    code, output, _ = cli("demo", "--rows", 50_000)
    expected, actual = (
        np.array(line.split(":")[1].split(), float) for line in output.splitlines()[-2:]
    )
    assert code == 0
    assert_allclose(actual, expected, rtol=0.08)


def test_fit_transform_info(B, cli):
    write_zarr("x.zarr", B)
    code, output, errors = cli("fit", "x.zarr", "-k", 2, "--model", "m.npz", "--out", "s.zarr")
    assert (code, errors) == (0, "")
    assert "25.1987" in output
    assert_allclose(zarr.open_array("s.zarr")[...], compute_scores(B, 2), atol=1e-12)
    assert cli("transform", "m.npz", "x.zarr", "--out", "s.npy")[0] == 0
    assert_allclose(np.load("s.npy"), compute_scores(B, 2), atol=1e-12)
    assert "25.1987" in cli("info", "m.npz")[1]


def test_flags_set_model_parameters(B, cli):
    np.save("x.npy", B)
    flags = "-k 0.99 --standardize-sample --whiten --exclude 0,1 --solver krylov --n-jobs 1"
    assert cli("fit", "x.npy", *flags.split(), "--model", "m.npz")[0] == 0
    pca = PCA.load("m.npz")
    assert (pca.whiten, pca.solver_) == (True, "krylov")
    assert_allclose(pca.explained_variance_, compute_variances(B[:, 2:] / B[:, 2:].std(0, ddof=1)))


@pytest.fixture
def table(B, cli):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(np.abs(B[:200]), columns=["a", "=b", "007", "d", "e"])
    frame["site"] = np.array(["x", "y"])[np.arange(200) % 2]
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("text", "expected_steps"),
    [
        ("normalize:l1:1e4,log1p", [steps.Normalize("l1", 1e4), steps.Log1p()]),
        ("most-variable:3,Scale:clip=2", [steps.MostVariable(3), steps.Scale(2)]),
        ("select:a+d+e", [steps.Select(["a", "d", "e"])]),
        ("regress_out:site:d+e", [steps.RegressOut("site", ["d", "e"])]),
        ("regressout::d", [steps.RegressOut(linear="d")]),
    ],
)
def test_prepare_flag_parses_steps(table, cli, text, expected_steps):
    assert cli("fit", "t.csv", "-k", 2, "--prepare", text, "--model", "m.npz")[::2] == (0, "")
    assert cli("transform", "m.npz", "t.csv", "--out", "s.npy")[0] == 0
    assert PCA.load("m.npz").prepare == expected_steps
    assert_allclose(
        np.load("s.npy"), PCA(2, prepare=expected_steps).fit_transform(table), atol=1e-10
    )


def test_json_reports_variances_and_excluded_data(table, cli):
    table.loc[:9, "d"] = table.loc[8:11, "a"] = np.nan
    table.to_csv("t.csv", index=False)
    fit = ("fit", "t.csv", "-k", 2, "--missing", "drop")
    output = cli(*fit)[1]
    assert "Dropped 12 rows for missing values, most often in 'd' (10 rows), 'a' (4" in output
    description = json.loads(cli(*fit, "--json", "--model", "m.npz", "--out", "s.csv")[1])
    assert description == json.loads(cli("info", "m.npz", "--json")[1])
    assert description["n_components"] == 2
    assert_allclose(
        [row["variance"] for row in description["variance"]],
        compute_variances(table.iloc[12:, :5])[:2],
    )
    assert description["left_out"]["columns"] == {"site": "text"}
    assert (description["left_out"]["rows"], description["left_out"]["gaps"]) == (
        12,
        {"d": 10, "a": 4},
    )


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_every_solver_counts_dropped_rows(B, cli, solver):
    X = B[:60].copy()
    X[:5, 1] = X[3:7, 3] = X[20] = np.nan
    np.save("x.npy", X)
    description = json.loads(
        cli("fit", "x.npy", "-k", 2, "--missing", "drop", "--solver", solver, "--json")[1]
    )
    assert (description["left_out"]["rows"], description["left_out"]["gaps"]) == (
        8,
        {"1": 5, "3": 4},
    )


def test_export_after_truncation_and_rotation(table, cli):
    pd = pytest.importorskip("pandas")
    cli("fit", "t.csv", "--standardize", "--model", "m.npz")
    flags = ("--truncate", 3, "--rotate", "varimax")
    assert cli("export", "m.npz", "--loadings", "correlation", *flags, "--out", "l.parquet")[0] == 0
    assert cli("export", "m.npz", "--variance", *flags, "--out", "v.csv")[0] == 0
    expected = PCA(3, standardize=True).fit(table).rotate("varimax")
    actual = pd.read_parquet("l.parquet")
    assert actual.iloc[:, 0].tolist() == ["a", "=b", "007", "d", "e"]
    assert_allclose(actual.iloc[:, 1:], expected.loadings("correlation"), atol=1e-8)
    assert_allclose(pd.read_csv("v.csv")["variance"], expected.explained_variance_)


def test_fit_writes_unit_vectors_rotated_to_reference_model(B, cli):
    pq = pytest.importorskip("pyarrow.parquet")
    np.save("x.npy", B)
    old = PCA(2, unit_length=True).fit(B[:300])
    old.save("old.npz")
    flags = "-k 2 --unit-length --rotate-to old.npz --out v.parquet --vector emb --dtype float16"
    assert cli("fit", "x.npy", *flags.split())[::2] == (0, "")
    actual = np.stack(pq.read_table("v.parquet")["emb"].to_numpy())
    assert actual.dtype == "f2"
    assert_allclose(actual, PCA(2, unit_length=True).fit(B).rotate(to=old).transform(B), atol=1e-3)


def test_gram_fit_reuses_its_scores(cli):
    np.save("x.npy", X := generate_gaussian(20, 3000))
    code, _, log = cli("fit", "x.npy", "-k", 3, "--out", "s.npy", "--verbose")
    assert (code, log.count("Using the gram solver")) == (0, 1)
    assert_allclose(np.load("s.npy"), compute_scores(X, 3), atol=1e-9)


def test_error_advice_names_valid_flags(cli):
    pytest.importorskip("pyarrow")
    np.savetxt("s.csv", np.vstack([np.arange(400, 410), generate_gaussian(9, 10)]), "%g", ",")
    errors = cli("fit", "s.csv")[2]
    for flag, rows in [("--header", 9), ("--no-header", 10)]:
        assert flag in errors.replace(".", " ").replace(",", " ").split()
        assert f"of {rows} rows" in cli("fit", "s.csv", flag)[1]


def test_dry_run_and_progress(B, cli):
    write_zarr("x.zarr", B)
    assert "peak memory" in cli("fit", "x.zarr", "--dry-run", "--model", "m.npz")[1]
    assert not Path("m.npz").exists()
    assert "100%" in cli("fit", "x.zarr", "--progress")[2]


def test_fit_merges_moments_files_and_update_adds_rows(B, cli):
    for name, rows in zip("abc", np.split(B, [500, 1200]), strict=True):
        np.save(f"{name}.npy", rows)
    for name in "ab":
        assert cli("moments", f"{name}.npy", "--out", f"{name}.npz")[0] == 0
    assert "500 rows" in cli("info", "a.npz")[1]
    assert cli("fit", "a.npz", "b.npz", "-k", 3, "--model", "m.npz")[0] == 0
    assert_fits(PCA.load("m.npz"), B[:1200])
    assert cli("update", "m.npz", "c.npy")[0] == 0
    assert_fits(PCA.load("m.npz"), B)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit typo.zarr", "typo.zarr"),
        ("fit x.npy -k 9", "at most 5"),
        ("fit x.npy -k some", "a count"),
        ("fit x.npy --unknown", "--unknown"),
        ("fit x.npy --prepare sqrt", "not a step"),
        ("fit x.npy --prepare normalize:l3", "'l1' or 'l2'"),
        ("fit x.npy --dtype float16", "--out"),
        ("export m.npz --out new.csv", "either --loadings"),
        ("fit nan.npy --model new.npz --out new.zarr", "--missing 'drop'"),
        ("fit x.npy --model new.npz --out narrow.npy", "--overwrite"),
        ("fit x.npy --model m.npz", "--overwrite"),
        ("fit x.npy --model narrow.npy --overwrite", "no chunkpca model"),
        ("fit x.npy --out x.npy --overwrite", "overlaps the input"),
        ("fit a.npz n.npz", "n.npz: These moments cannot be added"),
        ("fit a.npz a.npz", "twice"),
        ("moments a.npz --out a.npz --overwrite", "overlaps the input"),
        ("fit x.npy --rotate-to m.npz --model m.npz --overwrite", "overlaps the input"),
        ("fit x.npy --sample-weight nan.npy --out nan.npy --overwrite", "overlaps the input"),
        ("update m.npz narrow.npy", "expecting 5"),
        ("transform x.npy x.npy --out new.npy", "not a chunkpca file"),
        ("info typo.npz", "typo.npz"),
    ],
)
def test_error_is_one_line_and_writes_nothing(B, cli, command, message):
    np.save("x.npy", B)
    np.save("narrow.npy", B[:, :4])
    np.save("nan.npy", np.where(B[7, 2] == B, np.nan, B))
    cli("fit", "x.npy", "--model", "m.npz")
    cli("moments", "x.npy", "--out", "a.npz")
    cli("moments", "narrow.npy", "--out", "n.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, _, errors = cli(*command.split())
    assert code != 0
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["info", "m.npz", "{url}"],
        ["{url}"],
        ["fit", "x.npy", "--n-jobs={url}"],
        ["fit", "x.npy", "--missing", "{url}"],
        ["fit", "x.npy", "--solver", "{url}"],
        ["fit", "x.npy", "--memory", "{url}"],
        ["fit", "x.npy", "--feature-weight", "{url}"],
        ["fit", "x.npy", "--prepare", "scale:{url}"],
        ["info", "m.npz", '{{"secret": "SECRET"}}'],
        ["fit", "https:/user:SECRET@127.0.0.1/x.npy?token=SECRET"],
    ],
)
@pytest.mark.parametrize("password", ["SECRET", "a'b\" SECRET"])
def test_errors_contain_no_credentials(B, cli, arguments, password):
    np.save("x.npy", B)
    url = f"unknown://user:{password}@127.0.0.1/w.npy?token=SECRET"
    code, output, errors = cli(*(argument.format(url=url) for argument in arguments))
    assert code != 0
    assert "SECRET" not in output + errors


def test_transform_reports_feature_counts_and_checks_overlap(cli):
    def write_bed(path, counts, swapped_count=0):
        indices = np.arange(counts.shape[1])
        is_swapped = indices < swapped_count
        properties = {
            "sid": [f"rs{index}" for index in indices],
            "chromosome": ["1"] * indices.size,
            "bp_position": indices + 1,
            "allele_1": np.where(is_swapped, "G", "A"),
            "allele_2": np.where(is_swapped, "A", "G"),
        }
        to_bed(path, np.where(is_swapped, 2 - counts, counts), properties=properties)

    to_bed = pytest.importorskip("bed_reader").to_bed
    genotypes = np.random.default_rng(0).binomial(2, 0.4, (30, 20)).astype(float)
    write_bed("reference.bed", genotypes)
    write_bed("query.bed", genotypes[:, :8], swapped_count=3)
    write_bed("batch.bed", genotypes, swapped_count=5)
    cli("fit", "reference.bed", "-k", 2, "--missing", "mean", "--model", "m.npz")
    command = ("transform", "m.npz", "query.bed", "--out", "s.npy", "--overwrite")
    code, _, errors = cli(*command)
    assert code == 1
    assert "8 of 20 features" in errors
    assert "--min-overlap" in errors
    assert "8 of 20 matched, 3 recoded, 12 absent" in cli(*command, "--min-overlap", 0.4)[1]
    report = json.loads(cli(*command, "--min-overlap", 0.4, "--result", "outliers", "--json")[1])
    assert report["features"] == {"matched": 8, "recoded": 3, "absent": 12}
    assert "20 of 20 matched, 5 recoded, 0 absent" in cli("update", "m.npz", "batch.bed")[1]
