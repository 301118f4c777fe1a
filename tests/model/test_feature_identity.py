"""A model is applied to the features that it was fitted on, or it raises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_components, compute_scores, generate_gaussian

from chunkpca import PCA, Moments, moments, source, steps
from chunkpca._model.transform import Transformer

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")


def create_frame(row_count=60, feature_count=10):
    values = np.abs(generate_gaussian(row_count, feature_count)) * np.arange(1, feature_count + 1)
    return pd.DataFrame(values, columns=[f"x{index}" for index in range(feature_count)])


def save_and_load(pca, directory):
    pca.save(directory / "model.npz")
    return PCA.load(directory / "model.npz")


def generate_genotypes(missing_rate=0.0):
    random = np.random.default_rng(0)
    genotypes = random.binomial(2, np.linspace(0.2, 0.6, 12), (50, 12)).astype(float)
    return np.where(random.random(genotypes.shape) < missing_rate, np.nan, genotypes)


def write_bed(path, genotypes, order=slice(None), swapped=()):
    """Write the variants in `order`, counting the other allele of those in `swapped`."""
    indices = np.arange(genotypes.shape[1])[order]
    is_swapped = np.isin(indices, swapped)
    variants = {
        "sid": [f"rs{index}" for index in indices],
        "chromosome": ["1"] * indices.size,
        "bp_position": indices + 1,
        "allele_1": np.where(is_swapped, "G", "A"),
        "allele_2": np.where(is_swapped, "A", "G"),
    }
    values = np.where(is_swapped, 2 - genotypes[:, order], genotypes[:, order])
    pytest.importorskip("bed_reader").to_bed(path, np.ascontiguousarray(values), variants)
    return path


@pytest.mark.parametrize("method", ["fit", "partial_fit", "moments"])
def test_nodata_and_positional_columns_are_defaults(tmp_path, method):
    X = generate_gaussian(40, 4)
    X[::10] = -9999
    data = source(X, nodata=-9999, columns=[3, 2, 1, 0])
    if method == "moments":
        moments(data).save(tmp_path / "moments.npz")
        pca = PCA(2).fit(Moments.load(tmp_path / "moments.npz"))
    else:
        pca = getattr(PCA(2), method)(data)
    pca = save_and_load(pca, tmp_path)
    is_valid = X[:, 0] != -9999
    assert_allclose(pca.transform(X)[is_valid], compute_scores(X[is_valid, ::-1], 2), atol=1e-9)
    assert np.isnan(pca.transform(X)[~is_valid]).all()
    assert_fits(pca.partial_fit(X).partial_fit(X), np.tile(X[is_valid, ::-1], (3, 1)))


def test_layer_is_a_default_and_x_names_the_main_matrix(tmp_path):
    X = create_frame().to_numpy()
    adata = pytest.importorskip("anndata").AnnData(X, layers={"log": np.log1p(X)})
    pca = save_and_load(PCA(2).fit(source(adata, variable="log")), tmp_path)
    expected = compute_scores(np.log1p(X), 2)
    pca.annotate(adata)
    assert_allclose(adata.obsm["X_pca"], expected, atol=1e-9)
    assert_allclose(pca.transform(np.log1p(X)), expected, atol=1e-9)
    adata.X = adata.layers.pop("log")
    assert_allclose(pca.transform(source(adata, variable="X")), expected, atol=1e-9)
    with pytest.raises(ValueError, match=r"'log'.*'X'"):
        pca.transform(adata)


def test_join_is_a_default(tmp_path):
    genotypes = generate_genotypes()
    for index in range(2):
        write_bed(tmp_path / f"chr{index}.bed", genotypes, slice(6 * index, 6 * index + 6))
    pattern = str(tmp_path / "chr*.bed")
    pca = save_and_load(PCA(2, missing="mean").fit(source(pattern, join="features")), tmp_path)
    assert_allclose(pca.transform(pattern), compute_scores(genotypes, 2), atol=1e-9)
    merged = write_bed(tmp_path / "merged.bed", genotypes)
    assert_allclose(pca.transform(merged), compute_scores(genotypes, 2), atol=1e-9)


@pytest.mark.parametrize("missing", ["mean", "impute"])
def test_overlap_below_min_overlap_raises(tmp_path, missing):
    frame = create_frame()
    pca = PCA(2, missing=missing).fit(frame)
    assert np.isfinite(pca.transform(frame.iloc[:, :5])).all()
    for method in (pca.transform, pca.reconstruct, pca.outliers, pca.score):
        with pytest.raises(ValueError, match=r"4 of 10 features.*min_overlap=0\.5.*'x4'"):
            method(frame.iloc[:, :4])
    pca = save_and_load(pca.set_params(min_overlap=0.4), tmp_path)
    assert pca.min_overlap == 0.4
    assert np.isfinite(pca.transform(frame.iloc[:, :4])).all()
    with pytest.raises(ValueError, match="min_overlap must be"):
        pca.set_params(min_overlap=50).transform(frame)


def test_overlap_is_counted_after_feature_selection():
    frame = create_frame()
    pca = PCA(2, prepare=[steps.Select(["x0", "x1", "x2"])], missing="mean").fit(frame)
    assert_allclose(
        pca.transform(frame.iloc[:, :3]), compute_scores(frame.to_numpy()[:, :3], 2), atol=1e-9
    )
    with pytest.raises(ValueError, match="1 of 3 features"):
        pca.transform(frame.iloc[:, 2:])


def test_alignment_callback_counts_selected_features(tmp_path):
    genotypes, alignments = generate_genotypes(), []
    pca = PCA(2, prepare=[steps.Select(slice(2, None))], missing="mean")
    model = pca.fit(write_bed(tmp_path / "reference.bed", genotypes)).model_
    target = write_bed(tmp_path / "target.bed", genotypes, slice(1, 9), swapped=[1, 2, 3])
    Transformer(model, model.settings, on_alignment=alignments.append).transform(target)
    [alignment] = alignments
    assert (alignment.matched_count, alignment.recoded_count, alignment.absent_count) == (7, 2, 3)


@pytest.mark.parametrize("missing_rate", [0, 0.1])
def test_moments_are_reordered_and_recoded_before_addition(tmp_path, missing_rate):
    genotypes = generate_genotypes(missing_rate)
    first = write_bed(tmp_path / "first.bed", genotypes[:20])
    second = write_bed(tmp_path / "second.bed", genotypes[20:], np.roll(range(12), 5), [0, 4, 5])
    total = moments(first, missing="mean") + moments(second, missing="mean")
    filled = np.where(np.isnan(genotypes), np.nanmean(genotypes, axis=0), genotypes)
    assert_allclose(total.mean, filled.mean(axis=0))
    assert_allclose(total.covariance(), np.cov(filled.T), atol=1e-12)
    assert_fits(PCA(2, missing="mean").fit(first).partial_fit(second), filled)


def test_moments_that_cannot_be_aligned_raise(tmp_path):
    frame, genotypes = create_frame(), generate_genotypes()
    with pytest.raises(ValueError, match=r"cannot be added.*x9"):
        moments(frame) + moments(frame.rename(columns={"x9": "y"}))
    prepare = [steps.Map(np.fliplr)]
    with pytest.raises(ValueError, match="Map may depend on the feature order"):
        moments(frame, prepare=prepare) + moments(frame.iloc[:, ::-1], prepare=prepare)
    first = moments(write_bed(tmp_path / "first.bed", genotypes), prepare=[steps.Log1p()])
    second = write_bed(tmp_path / "second.bed", genotypes, swapped=[3])
    with pytest.raises(ValueError, match="rs3 has swapped alleles"):
        first + moments(second, prepare=[steps.Log1p()])


@pytest.mark.parametrize(
    ("prepare", "swapped"), [([], [0, 4]), ([steps.Patterson()], [0, 4]), ([steps.Scale()], [])]
)
def test_rotation_target_is_reordered_and_recoded(tmp_path, prepare, swapped):
    genotypes = generate_genotypes()
    path = write_bed(tmp_path / "first.bed", genotypes)
    other_path = write_bed(tmp_path / "second.bed", genotypes, np.roll(range(12), 5), swapped)
    target = PCA(3, prepare=prepare).fit(other_path)
    rotated = PCA(3, prepare=prepare).fit(path).rotate(to=target)
    assert_allclose(rotated.transform(path), target.transform(other_path), atol=1e-9)


def test_annotate_pairs_duplicate_gene_names_with_unique_ones():
    anndata, X = pytest.importorskip("anndata"), create_frame(30, 4).to_numpy()
    with pytest.warns(UserWarning, match="not unique"):
        adata = anndata.AnnData(X, var=pd.DataFrame(index=list("abac")))
    pca = PCA(2).fit(adata)
    adata.var_names_make_unique()
    query = adata[:, ::-1].copy()
    pca.annotate(query)
    assert_allclose(query.obsm["X_pca"], compute_scores(X, 2), atol=1e-9)
    assert_array_equal(query.varm["PCs"], pca.components_.T[::-1])


def test_annotate_locates_positional_columns_and_ignores_obsm_features():
    X = create_frame(30, 4).to_numpy()
    adata = pytest.importorskip("anndata").AnnData(X, obsm={"embedding": X[:, ::-1]})
    pca = PCA(2).fit(source(X, columns=[3, 1, 0]))
    pca.annotate(adata)
    assert_array_equal(adata.varm["PCs"][[3, 1, 0]], pca.components_.T)
    PCA(2).fit(source(adata, variable="obsm/embedding")).annotate(adata)
    assert not adata.varm["PCs"].any()


def test_select_names_an_unknown_feature_before_the_component_count_is_checked():
    with pytest.raises(ValueError, match=r"Select\(adata.var\['highly_variable'\]\)"):
        PCA(5, prepare=[steps.Select("highly_variable")]).fit(create_frame())


def test_inverse_transform_keeps_additional_sample_axes_together(tmp_path):
    xr, values = pytest.importorskip("xarray"), generate_gaussian(6, 4)
    field = xr.DataArray(values.reshape(6, 2, 2), dims=("time", "lat", "lon"))
    forecast = xr.DataArray(values.reshape(2, 3, 2, 2), dims=("member", "lead", "lat", "lon"))
    pca = save_and_load(PCA().fit(source(field, samples="time")), tmp_path)
    xr.testing.assert_allclose(pca.inverse_transform(pca.transform(forecast)), forecast)


def test_partial_fit_preserves_the_sample_axis_count():
    xr, values = pytest.importorskip("xarray"), generate_gaussian(6, 4)
    field = xr.DataArray(values.reshape(6, 2, 2), dims=("time", "lat", "lon"))
    forecast = xr.DataArray(values.reshape(2, 3, 2, 2), dims=("member", "lead", "lat", "lon"))
    data = source(field, samples="time")
    for pca in (PCA().partial_fit(data), PCA().fit(data).partial_fit(field)):
        xr.testing.assert_allclose(pca.inverse_transform(pca.transform(forecast)), forecast)


def test_partial_fit_with_absent_features_offers_only_remedies_that_work():
    frame = create_frame()
    pca, incomplete = PCA(2, missing="mean").fit(frame), frame.drop(columns="x9")
    with pytest.raises(ValueError, match=r"x9.*In `transform`"):
        pca.partial_fit(incomplete)
    assert np.isfinite(pca.transform(incomplete)).all()
    filled = pd.concat([frame, incomplete.assign(x9=frame["x9"].mean())])
    assert_fits(pca.partial_fit(incomplete.assign(x9=np.nan)), filled.to_numpy())


@pytest.mark.parametrize("stored", [False, True])
def test_inverse_transform_matches_score_columns_by_name(tmp_path, stored):
    X = create_frame().to_numpy()
    data = pd.DataFrame(compute_scores(X, 3)[:, 1:], columns=["pca1", "pca2"])
    if stored:
        data.to_parquet(tmp_path / "scores.parquet")
        data = tmp_path / "scores.parquet"
    expected = compute_scores(X, 3)[:, 1:] @ compute_components(X, 3)[1:] + X.mean(axis=0)
    assert_allclose(PCA(3).fit(X).inverse_transform(data), expected, atol=1e-9)
    with pytest.raises(ValueError, match="'pca2'"):
        PCA(2).fit(X).inverse_transform(data)
