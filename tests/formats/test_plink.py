"""PLINK files, compared with bed-reader."""

import numpy as np
import pytest
from conformance import as_rows
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores

from chunkpca import PCA, source, steps

bed_reader = pytest.importorskip("bed_reader")


def generate_genotypes(missing_rate=0.0):
    rng = np.random.default_rng(0)
    X = rng.binomial(2, np.linspace(0.1, 0.5, 90), (41, 90)).astype(float)
    return np.where(rng.random(X.shape) < missing_rate, np.nan, X)


def write_bed(path, X, **properties):
    bed_reader.to_bed(path, X, properties)
    return path


def test_genotypes_match_bed_reader(tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_genotypes(0.05))
    assert_array_equal(as_rows(path), bed_reader.open_bed(path).read())
    pca = PCA(2, missing="mean").fit(tmp_path)
    assert_array_equal(pca.feature_names_in_, bed_reader.open_bed(path).sid)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_fit_and_transform(tmp_path, solver):
    path = write_bed(tmp_path / "x.bed", X := generate_genotypes())
    assert_fits(pca := PCA(3, solver=solver).fit(path), X)
    assert_allclose(pca.transform(path), compute_scores(X, 3), atol=1e-6)
    pca.save(tmp_path / "model.npz")
    assert_allclose(PCA.load(tmp_path / "model.npz").transform(X), compute_scores(X, 3), atol=1e-6)


def test_sample_ids_pass_through(tmp_path):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    ids = [f"00{number}" for number in range(41)]
    path = write_bed(tmp_path / "x.bed", X := generate_genotypes(), iid=ids)
    PCA(2).fit_transform(source(path, keep=["iid", "sex"]), out=tmp_path / "scores.parquet")
    result = pd.read_parquet(tmp_path / "scores.parquet")
    assert list(result["iid"]) == ids
    assert_allclose(result[["pca0", "pca1"]], compute_scores(X, 2), atol=1e-9)


def test_chromosomes_are_joined_only_on_the_same_samples(tmp_path):
    X, ids = generate_genotypes(), [f"person{number}" for number in range(41)]
    for index, half in enumerate(np.hsplit(X, 2)):
        write_bed(
            tmp_path / f"{index}.bed", half.copy(), iid=ids, sid=[f"{index}:{n}" for n in range(45)]
        )
    assert_array_equal(as_rows(source(tmp_path, join="features")), X)
    write_bed(tmp_path / "2.bed", X, iid=ids[::-1])
    with pytest.raises(ValueError, match="in another order"):
        PCA(2).fit(source(tmp_path, join="features"))


def test_cohorts_are_stacked(tmp_path):
    for index, cohort in enumerate(np.split(X := generate_genotypes(), [30])):
        write_bed(
            tmp_path / f"{index}.bed", cohort, iid=[f"{index}-{n}" for n in range(len(cohort))]
        )
    assert_allclose(PCA(2).fit_transform(tmp_path), compute_scores(X, 2), atol=1e-9)


def test_other_alleles_are_rejected(tmp_path):
    pca = PCA(2).fit(write_bed(tmp_path / "x.bed", generate_genotypes(), allele_1=["A"] * 90))
    swapped = write_bed(tmp_path / "y.bed", generate_genotypes(), allele_1=["A"] * 89 + ["G"])
    with pytest.raises(ValueError, match="'sid90' with alleles G/A2"):
        pca.transform(swapped)


def test_inconsistent_bim_and_fam_raise(tmp_path):
    path = write_bed(tmp_path / "x.bed", generate_genotypes())
    lazy = PCA(2).fit_transform(path)
    (tmp_path / "x.bim").write_text("1 rs1 0 1 A G\n")
    with pytest.raises(OSError, match=r"x\.bim has changed"):
        lazy.compute()
    with pytest.raises(ValueError, match="does not match"):
        PCA(2).fit(path)
    (tmp_path / "x.fam").unlink()
    with pytest.raises(FileNotFoundError, match=r"without x\.fam"):
        PCA(2).fit(path)


def rewrite_lines(path, convert_fields, separator=" ", prefix="", suffix="\n"):
    lines = [separator.join(convert_fields(line.split())) for line in path.read_text().splitlines()]
    path.write_bytes((prefix + suffix.join(lines) + suffix).encode())


@pytest.mark.parametrize(
    ("suffix", "convert_fields", "options"),
    [
        (".bim", list, {}),
        (".bim", list, {"separator": " \t ", "suffix": " \r\n\r\n"}),
        (".bim", list, {"prefix": "\ufeff# a comment\n"}),
        (".bim", lambda fields: fields[:2] + fields[3:], {}),
        (".bim", lambda fields: [*fields[:3], f"{int(fields[3]):e}", "a", "g"], {}),
        (".fam", list, {"separator": "\t", "suffix": "\r\n"}),
        (".fam", list, {"prefix": "#FID IID PAT MAT SEX PHENO1\n"}),
        (".fam", lambda fields: [*fields[:4], "F", "NA", "1.5"], {}),
    ],
)
def test_valid_text_forms_give_the_same_labels(tmp_path, suffix, convert_fields, options):
    alleles = {"allele_1": ["A"] * 90, "allele_2": ["G"] * 90}
    positions, sample_ids = np.arange(1, 91) * 1000, [f"s#{index}" for index in range(41)]
    path = write_bed(
        tmp_path / "x.bed",
        X := generate_genotypes(),
        bp_position=positions,
        iid=sample_ids,
        **alleles,
    )
    rewrite_lines(path.with_suffix(suffix), convert_fields, **options)
    pca = PCA(2).fit(path)
    assert_fits(pca, X)
    coords = pca.model_.inputs.coords
    assert_array_equal(coords["position"].values, positions)
    assert_array_equal(coords["counted_allele"].values, alleles["allele_1"])
    assert_array_equal(coords["other_allele"].values, alleles["allele_2"])
    pytest.importorskip("pyarrow")
    assert pca.transform(source(path, keep="iid")).compute()["iid"].tolist() == sample_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least 5"),
        ("1,rs1,0,1,A,G\n", "at least 5"),
        ("1 rs1 0 1 A G\n1 rs2 0\n", "columns changed from 6 to 3"),
        ("1 rs1 0 A G 1\n", "invalid base-pair position"),
    ],
)
def test_malformed_bim_raises(tmp_path, text, message):
    path = write_bed(tmp_path / "x.bed", generate_genotypes())
    path.with_suffix(".bim").write_text(text)
    with pytest.raises(ValueError, match=rf"x\.bim.*{message}"):
        PCA(2).fit(path)


def test_numeric_phenotype_is_linear_covariate_and_text_passthrough(tmp_path):
    pytest.importorskip("pyarrow")
    phenotypes = [f"{value:.2f}" for value in np.linspace(-3, 7, 41)]
    path = write_bed(tmp_path / "x.bed", X := generate_genotypes(), pheno=phenotypes)
    design = np.c_[np.ones(41), np.array(phenotypes, float)]
    residuals = X - design @ np.linalg.lstsq(design, X)[0]
    pca = PCA(2, prepare=[steps.RegressOut(linear="pheno")])
    result = pca.fit_transform(source(path, keep="pheno")).compute()
    assert_allclose(result[["pca0", "pca1"]], compute_scores(residuals, 2), atol=1e-8)
    assert result["pheno"].tolist() == phenotypes


@pytest.mark.parametrize("missing_code", ["-9", "NA", "0"])
def test_missing_phenotype_is_not_a_number(tmp_path, missing_code):
    path = write_bed(
        tmp_path / "x.bed", generate_genotypes(), pheno=["1", "2"] * 20 + [missing_code]
    )
    with pytest.raises(ValueError, match=r"'pheno' has no value in row 40"):
        PCA(2, prepare=[steps.RegressOut(linear="pheno")]).fit(path)


def test_join_compares_family_ids(tmp_path):
    families = [f"family{index}" for index in range(41)]
    for index, order in enumerate([families, families[::-1]]):
        variant_ids = [f"{index}:{number}" for number in range(90)]
        write_bed(
            tmp_path / f"{index}.bed",
            generate_genotypes(),
            fid=order,
            iid=["1"] * 41,
            sid=variant_ids,
        )
    with pytest.raises(ValueError, match=r"1\.bed"):
        PCA(2).fit(source(tmp_path, join="features"))
