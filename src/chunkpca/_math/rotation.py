"""Rotations of the scores: varimax, and orthogonal Procrustes towards another decomposition."""

from dataclasses import replace

import numpy as np

from chunkpca._math.arrays import Array
from chunkpca._math.decomposition import Decomposition, Rotation, compute_signs

_MAX_ITERATIONS = 10_000
_RTOL = 1e-12  # of the increase of the varimax criterion in one iteration
_MIN_GAIN_RATIO = 0.1  # of the actual to the predicted increase, for a step to be accepted


def rotate_varimax(decomposition: Decomposition) -> Decomposition:
    """Rotate the components so that each has few large loadings (Kaiser, 1958).

    The loadings are first scaled by their standard deviations, so the scores stay uncorrelated.
    Components with zero variance are not rotated.
    """
    count = np.count_nonzero(decomposition.variances)
    matrix = np.eye(decomposition.variances.size)
    if count > 1:
        stds = np.sqrt(decomposition.variances[:count])
        loadings = decomposition.components[:count].T * stds
        # Kaiser normalization would amplify the rounding errors of a feature without variance.
        rotation = _maximize_varimax(loadings[decomposition.scaling.rms > 0])
        norms = np.linalg.norm(stds[:, None] * rotation, axis=0)
        order = np.argsort(-norms, kind="stable")
        rotation = rotation[:, order] * compute_signs((loadings @ rotation[:, order]).T)
        if not decomposition.whiten:
            rotation = rotation * norms[order] / stds[:, None]
        matrix[:count, :count] = rotation
    return replace(decomposition, rotation=Rotation("varimax", matrix, np.zeros(len(matrix))))


def rotate_procrustes(
    source: Decomposition, target: Decomposition, slope: Array | float, shift: Array | float
) -> Decomposition:
    """Rotate and translate the scores of `source` to match those of `target` on its fitted rows.

    The optimum depends only on the cross-products of the two sets of scores (Schönemann, 1966),
    which follow from `source` without the rows. A feature that is x in `source` is
    `slope * x + shift` in `target`.
    """
    source = replace(source, rotation=None)
    present = source.scaling.present
    mean = np.where(present, source.scaling.mean, target.scaling.mean)
    rescaled_mean = np.where(present, slope * mean + shift, mean)
    source_mean = source.projector @ (mean - source.scaling.origin)
    target_mean = target.projector @ (rescaled_mean - target.scaling.origin) + target.offset
    products = (np.nan_to_num(source.feature_covariances) * slope) @ target.projector.T
    if source.scaling.center or target.scaling.center or target.offset.any():
        matrix = _orthogonalize(products)
        offset = target_mean - source_mean @ matrix
    else:
        # Uncentered scores preserve the angles between rows, which an offset would change.
        products += source.bessel_correction * np.outer(source_mean, target_mean)
        matrix = _orthogonalize(products)
        offset = np.zeros(len(matrix))
    return replace(source, rotation=Rotation("procrustes", matrix, offset))


def _maximize_varimax(loadings: Array) -> Array:
    """Return the orthogonal matrix that maximizes the criterion of the normalized `loadings`."""
    norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    loadings = loadings / (norms + np.finfo(float).eps * norms.max())
    rotation, damping = np.eye(loadings.shape[1]), 0.0
    criterion, gradient = _evaluate_varimax(loadings, rotation)
    for _ in range(_MAX_ITERATIONS):
        candidate = _orthogonalize(gradient + damping * rotation)
        predicted_gain = np.vdot(gradient, candidate - rotation)
        if predicted_gain <= _RTOL * max(criterion, _RTOL):
            return candidate if criterion > _RTOL else rotation
        next_criterion, next_gradient = _evaluate_varimax(loadings, candidate)
        if next_criterion - criterion >= _MIN_GAIN_RATIO * predicted_gain:
            rotation, criterion, gradient = candidate, next_criterion, next_gradient
        else:
            # With few features, the undamped step can oscillate about the maximum (Jennrich, 2001).
            damping = max(2 * damping, float(np.linalg.norm(gradient, 2)))
    raise RuntimeError("Varimax did not converge. Truncate to fewer components, then rotate.")


def _evaluate_varimax(loadings: Array, rotation: Array) -> tuple[float, Array]:
    """Return the varimax criterion and its gradient with respect to `rotation`."""
    rotated = loadings @ rotation
    squares = rotated * rotated
    gradient = loadings.T @ (rotated * (squares - squares.mean(axis=0)))
    return float(np.vdot(rotation, gradient)) / 4, gradient


def _orthogonalize(matrix: Array) -> Array:
    """Return the orthogonal matrix that is nearest to `matrix`."""
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right)
