"""Applying a model to input from which some fitted features are absent."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_steps import apply_reference_steps
from scipy import sparse

from chunkpca import PCA, moments
from chunkpca.steps import (
    Log1p,
    Map,
    MostVariable,
    Normalize,
    PearsonResiduals,
    RegressOut,
    Scale,
    Select,
    TfIdf,
)

anndata = pytest.importorskip("anndata")

GENE_COUNT = 300
ALL_GENES = np.arange(GENE_COUNT)
NORMALIZE = Normalize("l1", to=1e3)
PIPELINES = {
    "l1": [NORMALIZE],
    "l2": [Normalize()],
    "log": [NORMALIZE, Log1p()],
    "l2, log": [Normalize(to=100), Log1p()],
    "scale": [NORMALIZE, Log1p(), Scale(clip=10)],
    "cells": [NORMALIZE, Log1p(), MostVariable(150, by="dispersion"), Scale(clip=10)],
    "variance": [NORMALIZE, Log1p(), MostVariable(150)],
    "select": [NORMALIZE, Log1p(), Select(slice(50, 250))],
    "scale first": [Scale(), Normalize()],
    "residuals": [NORMALIZE, Log1p(), Scale(), RegressOut(groups="batch")],
    "tfidf": [TfIdf(), MostVariable(200)],
    "pearson": [PearsonResiduals(), Select(slice(50, 250))],
    "map": [NORMALIZE, Scale(), Map(lambda X: np.tanh(X[:, 10:]))],
}


def simulate_counts():
    rng = np.random.default_rng(0)
    rates = rng.gamma(1, 3, GENE_COUNT) * rng.lognormal(0, 0.6, (2, GENE_COUNT))
    depths = rng.uniform(0.7, 1.4, (200, 1))
    return rng.poisson(depths * rates[np.arange(200) % 2]).astype(float)


def build_anndata(values, genes=ALL_GENES, converter=np.asarray):
    adata = anndata.AnnData(converter(values[:, genes]))
    adata.var_names = [f"gene{index}" for index in genes]
    adata.obs["batch"] = np.arange(len(values)) % 3
    return adata


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("converter", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("missing", ["mean", "impute"])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}])
@pytest.mark.parametrize("steps", [[], [Log1p(), Scale(3)]])
def test_scores_equal_the_conditional_mean(steps, options, missing, converter):
    counts, is_present = simulate_counts(), ALL_GENES % 3 > 0
    pca = PCA(3, prepare=steps, **options).fit(build_anndata(counts))
    origin = pca.mean_ * options.get("center", True)
    rows = (apply_reference_steps(counts, steps) - origin) / pca.scale_
    eigenvalues, vectors = np.linalg.eigh(rows.T @ rows / (len(rows) - 1))
    eigenvalues[:-3] = eigenvalues[:-3].mean()
    covariance = (vectors * eigenvalues @ vectors.T)[is_present]
    filled = rows[:, is_present] @ np.linalg.solve(covariance[:, is_present], covariance)
    query = build_anndata(counts, ALL_GENES[is_present][::-1], converter)
    assert_allclose(pca.transform(query, missing=missing), filled @ pca.components_.T, atol=1e-8)


@pytest.mark.parametrize("name", PIPELINES)
def test_row_steps_keep_the_scale_of_the_scores(name):
    counts = simulate_counts()
    pca = PCA(1, prepare=PIPELINES[name]).fit(build_anndata(counts))
    genes = ALL_GENES[ALL_GENES % 5 > 1]
    dense_scores, sparse_scores = (
        pca.transform(build_anndata(counts, genes, converter), missing="mean")
        for converter in (np.asarray, sparse.csr_matrix)
    )
    expected = np.asarray(pca.transform(build_anndata(counts)))
    assert_allclose(np.vdot(dense_scores, expected) / np.vdot(expected, expected), 1, atol=0.05)
    assert_allclose(sparse_scores, dense_scores, atol=1e-9)


def test_normalize_uses_the_fitted_fraction_of_the_absent_genes():
    counts = simulate_counts()
    lowest_genes = np.argsort(counts.sum(0))[:200]
    adata, steps = build_anndata(counts), [NORMALIZE, Log1p()]
    merged = moments(adata[:50], prepare=steps) + moments(adata[50:], prepare=steps)
    for pca in PCA(1).fit(merged), PCA(1, prepare=steps).partial_fit(adata):
        actual = pca.reconstruct(build_anndata(counts, lowest_genes), missing="mean")
        assert_allclose(np.mean(actual), apply_reference_steps(counts, steps).mean(), rtol=0.03)
        expected = np.asarray(pca.transform(adata))
        actual = pca.transform(build_anndata(counts, lowest_genes), missing="mean")
        assert compute_relative_error(actual, expected) < 0.2


def test_state_without_moments_corrects_for_unselected_genes():
    counts = simulate_counts()
    pca = PCA(1, prepare=[NORMALIZE, MostVariable(100), Log1p(), Scale()])
    expected = np.asarray(pca.fit_transform(build_anndata(counts)))
    pipeline = pca._state.pipeline
    selected = pipeline.states[1]["chosen"]
    # Files of version 2 store only the indices.
    states = ({}, {"chosen": selected}, *pipeline.states[2:])
    pca._state = replace(pca._state, pipeline=replace(pipeline, states=states))
    actual = pca.transform(build_anndata(counts, selected), missing="mean")
    assert compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("converter", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("missing", ["mean", "impute"])
def test_stacked_inputs_with_different_absent_genes(missing, converter):
    counts = simulate_counts()
    pca = PCA(2, prepare=PIPELINES["cells"], missing=missing).fit(build_anndata(counts))
    counts[3] = counts[7, ::4] = np.nan
    inputs = [build_anndata(counts, genes, converter) for genes in (ALL_GENES[60:], ALL_GENES)]
    inputs.append(build_anndata(counts, ALL_GENES[:-60], converter))
    expected = np.vstack([pca.transform(adata) for adata in inputs])
    assert np.flatnonzero(np.isnan(expected).any(axis=1)).tolist() == [3, 203, 403]
    assert_allclose(pca.transform(inputs), expected, atol=1e-9)


def test_unknown_group_raises_despite_absent_genes():
    counts = simulate_counts()
    pca = PCA(2, prepare=[RegressOut(groups="batch")]).fit(build_anndata(counts))
    query = build_anndata(counts, ALL_GENES[60:])
    query.obs["batch"] = 9
    with pytest.raises(ValueError, match="without that group"):
        pca.transform(query, missing="mean")


@pytest.mark.parametrize("missing", ["mean", "impute"])
def test_sparse_query_stays_sparse(missing, monkeypatch):
    counts = simulate_counts()
    pca = PCA(2, prepare=PIPELINES["cells"]).fit(build_anndata(counts))
    expected = pca.transform(build_anndata(counts, ALL_GENES[60:]), missing=missing)
    query = build_anndata(counts, ALL_GENES[60:], sparse.csr_matrix)
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert_allclose(pca.transform(query, missing=missing), expected, atol=1e-9)
