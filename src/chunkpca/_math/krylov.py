"""Leading eigenpairs of a symmetric operator, by block Krylov iteration with restarts.

A block of w vectors finds up to w copies of a repeated eigenvalue. A wide block has more vectors
than the requested pairs, so it misses none and takes the fewest iterations. A narrow block takes
more iterations but less arithmetic, and its result must be checked for clustered eigenvalues.

The restarts are those of the Krylov-Schur method (Stewart, 2002; Zhou and Saad, 2008).
"""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chunkpca._math.arrays import Array
from chunkpca._math.eigen import EPS, Spectrum, attach_rounding_errors, estimate_eigh_error

_BLOCKS_PER_RESTART = 6
_RESERVED_VECTORS = 8
# Ritz values that differ by fewer than this many residuals are not separated yet.
_CLUSTER_RESIDUALS = 10
# Converged copies of one eigenvalue agree within this relative tolerance.
_CLUSTER_RTOL = 1e-4


def get_block_width(count: int, size: int) -> int:
    """Return the width of a wide block for `count` pairs. Oversampling speeds up convergence."""
    width = count + max(count // 4, 24)
    return min(size, 8 * math.ceil(width / 8))


def get_narrow_width(count: int) -> int:
    """Return the width of a narrow block. BLAS multiplies 8 vectors at about memory bandwidth."""
    return 8 * math.ceil(count / 64)


def create_start_block(size: int, width: int) -> Array:
    """Create a first block that does not depend on the operator.

    An eigenvector can be orthogonal to it, so it has fewer than `width` columns. `Subspace` draws
    the others later.
    """
    rng = np.random.default_rng(0)
    block = rng.standard_normal((size, width - _RESERVED_VECTORS))
    return _orthonormalize(block, block[:, :0], rng)


def estimate_subspace_bytes(width: int, size: int) -> int:
    """Estimate the memory of a `Subspace` of wide blocks, including its temporaries."""
    column_count = min((_BLOCKS_PER_RESTART + 2) * width, size)
    return 8 * (size * (column_count + 12 * width) + 8 * column_count**2)


@dataclass(frozen=True, eq=False)
class Ritz:
    """The Ritz values of a subspace, with the residuals of the leading ones."""

    values: Array  # in descending order
    residuals: Array  # the norm of `A @ vector - value * vector`
    noise: Array  # the rounding error measured in the products, one per residual
    size: int  # the order of the operator
    width: int  # the number of vectors in a block

    @property
    def _saturated_cluster_size(self) -> int:
        """The size from which a cluster may have more members. The last copies converge late."""
        return max(self.width, 8) - 2

    @cached_property
    def bounds(self) -> Array:
        """Upper bounds on the distance from each leading value to its eigenvalue.

        If a spectral gap separates the leading m values from the others, their squared residuals
        divided by that gap bound the error. A cluster that saturates the block may have many more
        members, so the gap below it proves nothing, and a residual bounds only the distance to
        *some* eigenvalue. A random block samples `width / size` of such a cluster, so its largest
        residual is scaled up accordingly.
        """
        count = self.residuals.size
        values = self.values[:count]
        in_cluster = np.abs(values[:, None] - values) <= _CLUSTER_RTOL * values[:, None]
        gaps = values[:, None] - (values + self.residuals)[1:]
        is_valid_gap = (gaps > 0) & ~np.tri(count, count - 1, -1, dtype=bool)
        is_valid_gap[in_cluster.sum(axis=1) >= self._saturated_cluster_size] = False
        norms = np.hypot.accumulate(self.residuals)[:-1]
        quadratic = np.full(gaps.shape, np.inf)
        np.divide(norms, gaps, out=quadratic, where=is_valid_gap)
        np.multiply(norms, quadratic, out=quadratic, where=is_valid_gap)
        linear = (in_cluster * self.residuals).max(axis=1) * math.sqrt(self.size / self.width)
        return np.asarray(np.minimum(linear, quadratic.min(axis=1, initial=np.inf)))

    def has_saturated_cluster(self, count: int, errors: Array) -> bool:
        """Return whether a cluster among the first `count` values may exceed the block width.

        Values within their `errors` of zero are ignored, since further copies would not matter.
        """
        count = min(count, int(np.count_nonzero(self.values > errors)))
        if count <= self.width:
            return False
        for start in range(count - self._saturated_cluster_size):
            cluster = slice(start, start + self._saturated_cluster_size)
            extent = self.values[start] - self.values[cluster.stop - 1]
            if extent <= _CLUSTER_RESIDUALS * (self.residuals[cluster] + errors[cluster]).max():
                return True
        return False


class Subspace:
    """An orthonormal basis Q. The caller multiplies `block` by the operator A and calls `extend`.

    It maintains the projected matrix H that satisfies `A @ Q == hstack([Q, block]) @ H`.

    Parameters
    ----------
    diagonal : ndarray
        The diagonal of A.
    count : int
        The number of requested eigenpairs.
    width : int
        The number of vectors in a block.
    start : ndarray, optional
        Initial vectors. Random vectors complete the first block.
    """

    def __init__(self, diagonal: Array, count: int, width: int, start: Array | None = None) -> None:
        size = diagonal.size
        self.width = width
        self.leading_count = get_block_width(count, size)
        # An eigenvector that is orthogonal to the first block is never found. A seed derived from
        # the operator is reproducible, and no input can be constructed to be orthogonal to it.
        self._rng = np.random.default_rng(zlib.crc32(diagonal.tobytes()))
        # Dividing by this scale prevents overflow and underflow in the squared residuals.
        self._scale = float(diagonal.max(initial=0)) or 1.0
        self._restart_dimension = max(_BLOCKS_PER_RESTART * width, 3 * self.leading_count)
        capacity = min(self._restart_dimension + 2 * width, size)
        self._basis = np.empty((size, capacity), order="F")
        self._projected = np.zeros((capacity, capacity))
        self._rotation = np.empty((0, 0))  # from the basis to the Ritz vectors
        self._dimension = 0
        self._first_coupled = 0  # the first basis vector that the next product is not orthogonal to
        start = np.empty((size, 0)) if start is None else start[:, :width]
        padding = self._rng.standard_normal((size, width - start.shape[1]))
        self.block = _orthonormalize(np.hstack([start, padding]), self._basis[:, :0], self._rng)

    @property
    def is_complete(self) -> bool:
        """Whether the basis spans the entire space."""
        return not self.block.size

    def compute_vectors(self) -> Array:
        """Return the Ritz vectors of the leading values from the last call of `extend`."""
        return self._basis[:, : self._dimension] @ self._rotation[:, : self.leading_count].copy()

    def extend(self, product: Array) -> Ritz:
        """Append `block` to the basis, and compute the next block from `product = A @ block`."""
        if self._restart_dimension <= self._dimension < len(self._basis) - self.width:
            self._restart(self._restart_dimension // 2)
        start, stop = self._dimension, self._dimension + self.block.shape[1]
        self._basis[:, start:stop] = self.block
        self._dimension = stop
        basis, coupled = self._basis[:, :stop], self._basis[:, self._first_coupled : stop]
        # Up to rounding, only the last two blocks overlap with the product. After they have been
        # projected out, one orthogonalization against the entire basis is enough.
        remainder = product / self._scale
        coupled_coefficients = coupled.T @ remainder
        remainder -= coupled @ coupled_coefficients
        # The columns can be nearly dependent, and QR preserves their differences.
        directions, triangle = np.linalg.qr(remainder)
        overlap = basis.T @ directions
        coefficients = overlap @ triangle
        coefficients[self._first_coupled :] += coupled_coefficients
        self._first_coupled = start
        has_cancellation = bool(np.linalg.norm(overlap) > 0.5)
        self.block = self._create_block(directions - basis @ overlap, has_cancellation)
        projected = self._projected[: stop + self.block.shape[1], :stop]
        projected[:, start:] = np.vstack([coefficients, self.block.T @ remainder])
        return self._compute_ritz(projected)

    def _compute_ritz(self, projected: Array) -> Ritz:
        square = projected[: self._dimension]
        values, rotation = np.linalg.eigh((square + square.T) / 2)
        values, self._rotation = np.maximum(values[::-1], 0), rotation[:, ::-1]
        leading = self._rotation[:, : self.leading_count].copy()
        residuals = projected @ leading
        residuals[: self._dimension] -= leading * values[: leading.shape[1]]
        # H is accurate only to the rounding of its largest entries.
        norms = np.linalg.norm(residuals, axis=0) + EPS * values[0]
        # Exact products would give a symmetric matrix.
        noise = np.linalg.norm((square - square.T) @ leading, axis=0)
        scale = self._scale
        return Ritz(scale * values, scale * norms, scale * noise, len(self._basis), self.width)

    def _create_block(self, directions: Array, has_cancellation: bool) -> Array:
        """Orthonormalize `directions`, which have been orthogonalized against the basis once."""
        size, basis = len(self._basis), self._basis[:, : self._dimension]
        if size - self._dimension < self.width:
            directions = self._rng.standard_normal((size, size - self._dimension))
        elif directions.shape[1] < self.width:
            padding = self._rng.standard_normal((size, self.width - directions.shape[1]))
            directions = np.hstack([directions, padding])
        elif not has_cancellation:
            basis = basis[:, :0]
        return _orthonormalize(directions, basis, self._rng)

    def _restart(self, count: int) -> None:
        """Shrink the basis to its `count` leading Ritz vectors."""
        dimension, width = self._dimension, self.block.shape[1]
        leading = self._rotation[:, :count].copy()
        self._basis[:, :count] = self._basis[:, :dimension] @ leading
        image = self._projected[: dimension + width, :dimension] @ leading
        self._projected[:] = 0
        self._projected[:count, :count] = leading.T @ image[:dimension]
        self._projected[count : count + width, :count] = image[dimension:]
        self._dimension, self._first_coupled = count, 0


def compute_leading_eigenpairs(
    matrix: Array, precision: float, count: int, rtol: float, approximate: bool
) -> Spectrum | None:
    """Compute `count` eigenpairs of `matrix`, or return None if `eigh` would be about as fast.

    With `approximate`, stop early and report the errors that would remain at convergence.
    """
    tolerance = 0.1 if approximate else max(10 * precision, rtol / 10)
    size = len(matrix)
    width = get_block_width(count, max(size, 1))
    max_iterations = min(2 * size // (3 * width), 60)
    if max_iterations < (4 if approximate else 12):
        return None
    subspace = Subspace(matrix.diagonal(), count, width)
    for iteration in range(max_iterations):
        ritz = subspace.extend(matrix @ subspace.block)
        eigh_error = estimate_eigh_error(ritz.values, size)
        max_residuals = tolerance * ritz.values[:count] + eigh_error
        if iteration and (ritz.residuals[:count] <= max_residuals).all():
            errors = np.full(ritz.values.size, eigh_error)
            if not approximate:
                errors[:count] += ritz.bounds[:count]
            vectors = subspace.compute_vectors()
            spectrum = attach_rounding_errors(matrix, precision, ritz.values, vectors)
            return spectrum.add_errors(errors)
    return None


def _orthonormalize(block: Array, basis: Array, rng: np.random.Generator) -> Array:
    """Orthonormalize `block` against `basis`, and replace dependent columns by random ones.

    This uses the Gram matrix of `block`, and repeats once if there was cancellation.
    """
    for _ in range(2):
        norms = np.linalg.norm(block, axis=0)
        block = block / np.where(norms > 0, norms, 1)
        if basis.size:
            block -= basis @ (basis.T @ block)
        values, rotation = np.linalg.eigh(block.T @ block)
        is_independent = values > 1e3 * EPS * values.size
        block = block @ (rotation[:, is_independent] / np.sqrt(values[is_independent]))
        if not is_independent.all():
            padding = rng.standard_normal((len(block), np.count_nonzero(~is_independent)))
            return _orthonormalize(np.hstack([block, padding]), basis, rng)
        if values.min(initial=1) > 0.5:
            break
    return block
