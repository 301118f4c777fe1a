"""The independent reference, a float64 SVD of centred data, and the inputs that tests share."""

import os
from pathlib import Path

import numpy as np
import pytest
import zarr

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not here")
# S3 clients look for no credentials and no proxy, so they reach only the server they are given.
LOOPBACK_ONLY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # unless a test names its own server
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def generate_gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def generate_data(n=2000, d=5):
    return generate_gaussian(n, d) * np.arange(d, 0, -1)


def generate_rotation(d, seed=1):
    return np.linalg.qr(generate_gaussian(d, d, seed=seed)).Q


def center_columns(X):
    X = np.asarray(X, "f8")
    X = X - X.mean(0)
    return X - X.mean(0)  # The first mean is rounded to the size of the offset.


def compute_variances(X):
    return np.linalg.svd(center_columns(X), compute_uv=False) ** 2 / (len(X) - 1)


def compute_components(X, k=None):
    return normalize_signs(np.linalg.svd(center_columns(X), full_matrices=False).Vh[:k])


def normalize_signs(rows):
    return rows * np.sign(rows[np.arange(len(rows)), np.abs(rows).argmax(1)])[:, None]


def compute_scores(X, k=None):
    return center_columns(X) @ compute_components(X, k).T


def assert_fits(pca, X, rtol=1e-9):
    """The variances, the components and the mean are the oracle's."""
    k = pca.n_components_
    np.testing.assert_allclose(pca.explained_variance_, compute_variances(X)[:k], rtol=rtol)
    np.testing.assert_allclose(pca.components_, compute_components(X, k), atol=1e3 * rtol)
    spread = np.std(X, dtype="f8")
    np.testing.assert_allclose(pca.mean_, np.mean(X, 0, "f8"), rtol=1e-12, atol=rtol * spread)


def write_zarr(path, X, **options):
    options.setdefault("chunks", (max(len(X) // 7, 1), *X.shape[1:]))
    array = zarr.create_array(path, shape=X.shape, dtype=X.dtype, **options)
    array[...] = X
    return path
