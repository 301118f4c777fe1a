"""Eigenvalues of a cross-product matrix with error estimates, and rules for how many to keep.

Rounding perturbs entry (i, j) in proportion to s_i s_j, where s is the square root of the diagonal.
The error of an eigenvalue with vector v is therefore proportional to its sensitivity,
sum(v_i² s_i²). That is small if v involves only small features, and large if large features cancel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from chunkpca._math.arrays import Array, split_evenly
from chunkpca._math.moments import is_float32_precision

NComponents: TypeAlias = int | float | Literal["mle", "parallel"] | None

EPS = float(np.finfo(np.float64).eps)
# An eigenvalue with a larger relative error is indistinguishable from zero.
_MAX_RESOLVED_ERROR = 0.1
_STRIP_ROWS = 64


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Leading eigenpairs in descending order, with error estimates."""

    values: Array
    vectors: Array  # one per column; there may be fewer vectors than values
    errors: Array  # absolute error of each value
    total: float  # trace of the matrix
    precision: float = 0.0  # relative error of `total`
    svd_errors: Array | float = 0.0  # the part of `errors` that a float64 SVD of the data also has

    @property
    def resolved(self) -> Array:
        """Mask of the leading values that are distinguishable from zero."""
        return np.logical_and.accumulate(self.errors < _MAX_RESOLVED_ERROR * self.values)

    @property
    def is_float32(self) -> bool:
        return is_float32_precision(self.precision)

    def rotate(self, basis: Array) -> "Spectrum":
        """Convert vectors that are coordinates in `basis` to the original space."""
        return replace(self, vectors=basis @ self.vectors)

    def add_errors(self, errors: Array | float) -> "Spectrum":
        """Return a copy with absolute `errors` added to the estimates."""
        return replace(self, errors=self.errors + errors)

    def is_accurate(self, rtol: float, count: int) -> bool:
        """Return whether the first `count` values are within `rtol`, or as accurate as an SVD."""
        # In an iterative solution, values that have no vector have not converged.
        converged_count = self.vectors.shape[1] or self.values.size
        tolerances = np.maximum(rtol * self.values, 2 * self.svd_errors)
        return count <= converged_count and bool((self.errors <= tolerances)[:count].all())


def decompose(matrix: Array, precision: float, accept: Callable[[Spectrum], bool]) -> Spectrum:
    """Solve with `eigh`. Use `decompose_graded` if `accept` fails and `eigh` limits the accuracy.

    `precision` is the rounding error of `matrix`, relative to its diagonal.
    """
    values, vectors = np.linalg.eigh(matrix)
    values, vectors = np.maximum(values[::-1], 0), vectors[:, ::-1]
    spectrum = attach_rounding_errors(matrix, precision, values, vectors)
    eigh_error = estimate_eigh_error(values, len(matrix))
    is_limited_by_matrix = (eigh_error <= spectrum.errors).all()
    spectrum = spectrum.add_errors(eigh_error)
    if accept(spectrum) or is_limited_by_matrix:
        return spectrum
    del spectrum, vectors
    return decompose_graded(matrix, precision, len(matrix))


def compute_eigenvalues(matrix: Array, precision: float) -> Spectrum:
    """Compute only the values, in a third of the time, with the errors of worst-case vectors."""
    values = np.maximum(np.linalg.eigvalsh(matrix)[::-1], 0)
    spectrum = attach_rounding_errors(matrix, precision, values, np.empty((len(matrix), 0)))
    return spectrum.add_errors(estimate_eigh_error(values, len(matrix)))


def decompose_graded(matrix: Array, precision: float, row_length: int) -> Spectrum:
    """Solve by the SVD of a pivoted Cholesky factor, which halves the dynamic range.

    `row_length` is the length of the rows that `matrix` was computed from, before any rotation.
    """
    from scipy.linalg.lapack import dpstrf

    scales = np.sqrt(np.maximum(matrix.diagonal(), 0))
    inverse_scales = _invert_positive(scales)
    cholesky, pivots, rank, _ = dpstrf(matrix * inverse_scales * inverse_scales[:, None], tol=EPS)
    factor = np.zeros(matrix.shape)
    factor[:rank, pivots - 1] = np.triu(cholesky[:rank])
    factor *= scales
    # When LAPACK also computes vectors, it merges values that are close relative to the largest.
    values = np.linalg.svd(factor, compute_uv=False) ** 2
    spectrum = attach_rounding_errors(matrix, precision, values, np.linalg.svd(factor).Vh.T)
    # Singular values are accurate relative to the largest one.
    singular_error = _estimate_lapack_error(row_length) * math.sqrt(values[:1].sum())
    svd_errors = singular_error * (2 * np.sqrt(values) + singular_error)
    return replace(spectrum.add_errors(svd_errors), svd_errors=svd_errors)


def attach_rounding_errors(
    matrix: Array, precision: float, values: Array, vectors: Array
) -> Spectrum:
    """Build a spectrum with the errors that `values` inherit from the rounding of `matrix`."""
    diagonal = np.maximum(matrix.diagonal(), 0)
    inverse_scales = _invert_positive(np.sqrt(diagonal))
    sensitivity = np.full(values.size, diagonal.max(initial=0))
    sensitivity[: vectors.shape[1]] = np.einsum("i,ik,ik->k", diagonal, vectors, vectors)
    # The error of an entry grows with its correlation, so errors of correlated features add up.
    coupling = 0.0
    for strip in split_evenly(len(matrix), _STRIP_ROWS):
        correlations = matrix[strip] * inverse_scales * inverse_scales[strip, None]
        coupling = max(coupling, float(np.linalg.norm(correlations, axis=1).max()))
    errors = 2 * precision * coupling * sensitivity + estimate_relative_rounding(precision) * values
    return Spectrum(values, vectors, errors, float(diagonal.sum()), precision)


def estimate_relative_rounding(precision: float) -> float:
    """Estimate the relative error of an eigenvalue that involves no cancellation."""
    # float64 rounding is not measured, so allow for the worst case of a summation in BLAS.
    return 2 * precision + 256 * EPS


def estimate_eigh_error(values: Array, size: int) -> float:
    """Estimate the absolute error of `eigh`, which is proportional to the largest eigenvalue."""
    return _estimate_lapack_error(size) * float(values[:1].sum())


def _estimate_lapack_error(size: int) -> float:
    return (4 + math.sqrt(size)) * EPS


def _invert_positive(values: Array) -> Array:
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=values > 0))


def count_for_fraction(values: Array, total: float, fraction: float) -> int:
    """Count the leading `values` needed to exceed `fraction` of `total`.

    The result is `values.size + 1` if all of them together do not.
    """
    if not total:
        return 1
    # A sum that equals the fraction up to rounding does not exceed it.
    return int(np.searchsorted(np.cumsum(values) / total, fraction + 1e-13, side="right")) + 1


def estimate_mle_count(variances: Array, n_samples: int) -> int:
    """Return the dimension of maximum evidence under probabilistic PCA (Minka, 2000)."""
    size = variances.size
    rank = int(np.count_nonzero(variances))
    if rank < size or size == 1:
        return max(rank, 1)
    values = variances / variances[0]

    def sum_logs(differences: Array) -> float:
        # Tied values would give a logarithm of zero.
        return float(np.log(np.maximum(differences, EPS * EPS)).sum())

    log_evidence = []
    log_prior = pair_terms = 0.0
    for count in range(1, size):
        retained, discarded = values[:count], values[count:]
        last, noise = retained[-1], discarded.mean()
        half_dof = (size - count + 1) / 2
        parameter_count = size * count - count * (count + 1) / 2
        log_prior += math.lgamma(half_dof) - half_dof * math.log(math.pi) - math.log(2)
        pair_terms += sum_logs(last - discarded) + sum_logs(1 / last - 1 / retained[:-1])
        log_hessian = pair_terms + discarded.size * sum_logs(1 / noise - 1 / retained)
        log_determinant = np.log(retained).sum() + discarded.size * math.log(noise)
        log_evidence.append(
            log_prior
            - n_samples / 2 * log_determinant
            + (parameter_count + count) / 2 * math.log(2 * math.pi / n_samples)
            - log_hessian / 2
        )
    return int(np.argmax(log_evidence)) + 1
