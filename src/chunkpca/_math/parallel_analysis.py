"""Horn's parallel analysis: count the eigenvalues that exceed those of independent features."""

from functools import lru_cache

import numpy as np

from chunkpca._math.arrays import Array

_QUANTILE = 0.95
_TRACY_WIDOM_QUANTILE = 0.9793
_DRAW_COUNT = 200
_MAX_SIMULATED_ENTRIES = 128**2  # random numbers per draw
_BIN_COUNT = 512
_BISECTION_STEPS = 50
_RTOL = 1e-9


def count_significant_components(values: Array, variances: Array, dof: int) -> int:
    """Count the leading eigenvalues that exceed the 95th percentile of their null distribution.

    The null hypothesis is independent Gaussian features with the same variances (Horn, 1965;
    Glorfeld, 1995). Small problems are simulated, and large ones use the Tracy-Widom law.

    Parameters
    ----------
    values : ndarray
        The leading eigenvalues of a matrix, in descending order.
    variances : ndarray
        The diagonal of that matrix.
    dof : int
        Degrees of freedom: the number of rows, minus one if they were centered.

    Returns
    -------
    int
        The count, or `values.size + 1` if all `values` are significant and the matrix has more.
    """
    variances = np.sort(variances[variances > 0])[::-1]
    rank = min(variances.size, dof)
    if not rank:
        return 0
    values, variances = values[:rank] / variances[0], variances / variances[0]
    if variances.size * rank <= _MAX_SIMULATED_ENTRIES:
        thresholds = iter(_simulate_thresholds(tuple(variances), dof))
    else:
        # By interlacing, the largest eigenvalue without the i largest features bounds value i + 1.
        tail_sums = np.append(variances[::-1].cumsum()[::-1], 0)
        thresholds = (_approximate_threshold(tail_sums[i:], dof) for i in range(rank))
    for count, (value, threshold) in enumerate(zip(values, thresholds, strict=False)):
        if value <= threshold * (1 + _RTOL):
            return count
    return min(values.size + 1, rank)


@lru_cache(maxsize=1)  # One fit calls this several times.
def _simulate_thresholds(variances: tuple[float, ...], dof: int) -> Array:
    """Draw covariance matrices by Bartlett's decomposition, whose cost is independent of `dof`."""
    rng, stds = np.random.default_rng(0), np.sqrt(variances)
    rank = min(stds.size, dof)
    draws = np.empty((_DRAW_COUNT, rank))
    for draw in draws:
        factor = np.triu(rng.standard_normal((rank, stds.size)))
        np.fill_diagonal(factor, np.sqrt(rng.chisquare(dof - np.arange(rank))))
        # Preserve each feature's variance exactly, as a permutation of its values would.
        factor *= stds / np.linalg.norm(factor, axis=0)
        draw[:] = np.linalg.eigvalsh(factor @ factor.T)[::-1]
    return np.quantile(draws, _QUANTILE, axis=0)


def _approximate_threshold(tail_sums: Array, dof: int) -> float:
    """Return the quantile of the largest eigenvalue by the Tracy-Widom law (El Karoui, 2007).

    `tail_sums[j]` is the sum of the descending variances from index j on. The last one is zero.
    """
    # The largest variances matter individually. The others are averaged in bins of growing size.
    edges = np.unique(np.geomspace(1, tail_sums.size, _BIN_COUNT).round().astype(int)) - 1
    variances, weights = -np.diff(tail_sums[edges]) / np.diff(edges), np.diff(edges) / dof
    low, high = 0.0, 1 / variances.max()
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        terms = variances * middle / (1 - variances * middle)
        low, high = (middle, high) if weights @ terms**2 < 1 else (low, middle)
    location, scale = 1 + weights @ terms, np.cbrt((1 + weights @ terms**3) / dof**2)
    return float((location + _TRACY_WIDOM_QUANTILE * scale) / middle)
