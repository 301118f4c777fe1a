"""Reference implementations of the steps on a float64 matrix, written from their definitions."""

import numpy as np

from chunkpca import steps


def apply_reference_steps(X, pipeline, covariates=None):
    X = np.array(X, "f8")
    with np.errstate(all="ignore"):
        for step in pipeline:
            X = IMPLEMENTATIONS[type(step)](X, step, covariates)
    return X


def normalize_rows(X, step, covariates):
    norms = np.nansum(np.abs(X), 1) if step.norm == "l1" else np.sqrt(np.nansum(X**2, 1))
    return step.to * X / np.where(norms > 0, norms, 1)[:, None]


def scale_features(X, step, covariates):
    std = np.nanstd(X, 0, ddof=1)
    limit = step.clip or np.inf
    return np.clip((X - np.nanmean(X, 0)) / np.where(std > 0, std, 1), -limit, limit)


def select_most_variable(X, step, covariates):
    return X[:, np.sort(np.argsort(-np.nanvar(X, 0, ddof=1), kind="stable")[: step.n])]


def build_design(step, covariates, n_rows):
    def get_columns(names):
        return [covariates[name] for name in ([names] if isinstance(names, str) else names or [])]

    columns = [np.ones((n_rows, 1))]
    columns += [labels[:, None] == np.unique(labels) for labels in get_columns(step.groups)]
    columns += [(values - values.mean())[:, None] for values in get_columns(step.linear)]
    return np.hstack(columns).astype("f8")


def regress_out(X, step, covariates):
    design, X = build_design(step, covariates, len(X)), X - np.nanmean(X, 0)
    for column in X.T:
        observed = ~np.isnan(column)
        column -= design @ np.linalg.lstsq(design[observed], column[observed], rcond=1e-10)[0]
    return X


def apply_patterson(X, step, covariates):
    p = np.nanmean(X, 0) / 2
    return X * np.where(np.nanstd(X, 0) > 0, 1 / np.sqrt(p * (1 - p)), 0)


def compute_tfidf(X, step, covariates):
    return np.log1p(np.nan_to_num(1e4 * X / X.sum(1)[:, None] * len(X) / X.sum(0)))


def compute_pearson_residuals(X, step, covariates):
    expected = np.outer(X.sum(1), X.sum(0)) / X.sum()
    residuals = np.nan_to_num((X - expected) / np.sqrt(expected + expected**2 / step.theta))
    return np.clip(residuals, -np.sqrt(len(X)), np.sqrt(len(X)))


IMPLEMENTATIONS = {
    steps.Normalize: normalize_rows,
    steps.Log1p: lambda X, step, covariates: np.log1p(X),
    steps.Select: lambda X, step, covariates: X[:, np.r_[step.columns]],
    steps.MostVariable: select_most_variable,
    steps.Scale: scale_features,
    steps.RegressOut: regress_out,
    steps.Patterson: apply_patterson,
    steps.TfIdf: compute_tfidf,
    steps.PearsonResiduals: compute_pearson_residuals,
    steps.Map: lambda X, step, covariates: step.function(X),
}
