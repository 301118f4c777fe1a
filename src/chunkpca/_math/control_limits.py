"""Control limits: the values of T² and Q that a Gaussian row exceeds with probability `alpha`.

With `fitted=True` they are for rows that the model was fitted on, and are lower than for new rows.
The difference vanishes as the rows come to outnumber the components and the features.

If `RegressOut` fitted p coefficients to n rows, the limits assume the mean leverage of p / n.
"""

import numpy as np

from chunkpca._math.decomposition import Decomposition


def compute_t2_limit(decomposition: Decomposition, alpha: float, fitted: bool = False) -> float:
    """Return the limit of T², from the F distribution or, if `fitted`, the beta distribution."""
    from scipy.special import betainccinv, fdtri

    n, k = decomposition.effective_count, min(decomposition.rank, decomposition.variances.size)
    if not k:
        return 0.0
    p = max(decomposition.regressed_count, 1)
    if (dof := n - p - k + 1) <= fitted:
        return float("inf")
    if fitted:
        return float((n - 1) * (n - p) / n * betainccinv(k / 2, (dof - 1) / 2, alpha))
    return float(k * (n - 1) * (n + p) / (n * dof) * fdtri(k, dof, 1 - alpha))


def compute_q_limit(decomposition: Decomposition, alpha: float, fitted: bool = False) -> float:
    """Return the limit of Q, from Pearson's three-moment chi-square approximation."""
    from scipy.special import chdtri

    if not decomposition.residual_power_sums[2]:
        # No variance was discarded, so Q is only rounding error.
        return 1e-10 * decomposition.total_variance
    n, k = decomposition.effective_count, decomposition.variances.size
    p = max(decomposition.regressed_count, decomposition.scaling.center)
    dof = max(n - k - p, 1)
    residual_variance = decomposition.residual_variance * (n - decomposition.scaling.center) / dof
    if not fitted and decomposition.imputed_fraction:
        # Imputed values have no residual, so a complete row has more residual dimensions.
        d = decomposition.n_present_features
        residual_variance *= (d - k) / max(d * (1 - decomposition.imputed_fraction) - k, 1)
    squares, cubes = _estimate_population_power_sums(decomposition, dof)

    # The sampling error of the components scales Q by 1 + leverage, or by 1 - leverage for a fitted
    # row. The leverage is approximately a chi-square variable with k degrees of freedom, over n.
    scale = dof / n if fitted else (n - p * (p - 1) / n) / dof
    leverage_scale = 1 / n if fitted or p <= 1 else (1 + p / n) / max(n - p, 1)
    second_cumulant = squares * scale**2 + k * leverage_scale**2
    third_cumulant = cubes * scale**3 + (0 if fitted else k * leverage_scale**3)
    chi2_scale = third_cumulant / second_cumulant
    chi2_dof = second_cumulant / chi2_scale**2
    return float(residual_variance * (scale + chi2_scale * (chdtri(chi2_dof, alpha) - chi2_dof)))


def _estimate_population_power_sums(decomposition: Decomposition, dof: int) -> tuple[float, float]:
    """Estimate the sums of squares and cubes of the discarded variances, normalized to sum 1.

    Sample eigenvalues are more dispersed than those of the population, especially with few rows
    per feature. These are the unbiased estimates from a Wishart matrix with `dof` degrees.
    """
    power_sums = decomposition.residual_power_sums
    _, squares, cubes = power_sums / power_sums[0] ** np.arange(1, 4)
    if (v := float(dof)) > 2:
        cubes = (cubes - 3 * squares / v + 2 / v**2) * v**4 / ((v * v - 4) * (v - 1) * (v + 4))
        squares = (squares - 1 / v) * v**2 / ((v - 1) * (v + 2))
    # The bounds are attained by a flat spectrum and by a single nonzero eigenvalue.
    discarded_count = max(decomposition.n_present_features - decomposition.variances.size, 1)
    squares = np.clip(squares, 1 / discarded_count, 1)
    return squares, np.clip(cubes, squares**2, squares**1.5)
