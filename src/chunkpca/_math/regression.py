"""Least-squares regression of every feature on one mean per group and one slope per covariate.

Rows that have the same level in every grouping form a *cell*. The fit needs the means of each cell
and a QR factorization of the covariates' deviations from those means. Both are mergeable. The
normal equations of the covariates, which square their condition number, are never formed.

Shapes use n rows, c cells, q linear covariates and d features. An axis of length f indexes the
features if they have missing values, and otherwise has length 1.
"""

from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import TypeAlias

import numpy as np

from chunkpca._math.arrays import FLOAT64, Array, Values, split_evenly
from chunkpca._math.eigen import EPS
from chunkpca._math.kernels import get_kernels, to_dense
from chunkpca._math.missing import MissingPolicy, find_missing
from chunkpca._math.moments import compute_cross_product

Grouping: TypeAlias = tuple[Array, Array]
"""The sorted labels of a categorical covariate, and each row's index into them."""

# Up to this size, a dense design matrix multiplies faster than a sparse one.
_MAX_DENSE_COLUMNS = 64
MAX_DENSE_ENTRIES = 2**19
_TILE_ENTRIES = 2**17
_CG_RTOL = 1e-14
# Covariates are collinear if a combination of them is below these fractions of their norm, which
# covers the rounding of the input, and of their centered norm, which covers the factorization.
_INPUT_RTOL, _FACTOR_RTOL = 1e-15, 1e-13
_MAX_CANCELLATION = 1e3
_EXTENDED_EPS = float(np.finfo(np.longdouble).eps)


@dataclass(frozen=True, eq=False)
class CellMoments:
    """Weighted means per cell, and the QR factorization of the deviations from them."""

    origins: Array  # c x q: the covariates of the cell's first row
    weights: Array  # c x f
    offsets: Array  # c x q x f: the means of the covariates, minus `origins`
    means: Array  # c x d
    factor: Array  # q x q x f: R
    projections: Array  # q x d: Q' times the deviations of the features

    @property
    def has_missing(self) -> bool:
        return bool(self.weights.shape[1] > 1)

    def select_features(self, features: slice) -> "CellMoments":
        """Return a view of `features`, with f equal to their number."""
        arrays = (self.weights, self.offsets, self.means, self.factor, self.projections)
        width = self.means.shape[1]
        expanded = (np.broadcast_to(array, (*array.shape[:-1], width)) for array in arrays)
        return CellMoments(self.origins, *(array[..., features] for array in expanded))

    def mask_features(self, present: Array) -> "CellMoments":
        """Give zero weight to the features that are not `present`."""
        expanded = self.select_features(slice(None))
        return replace(
            expanded, weights=expanded.weights * present, factor=expanded.factor * present
        )


@dataclass(frozen=True, eq=False)
class CellStatistics:
    """The mergeable sufficient statistics of a regression."""

    labels: Array  # c x groupings, as text
    shift: Array  # d: subtracted from the features to avoid cancellation
    moments: CellMoments  # over the observed values of each feature
    design: CellMoments  # over all rows, with no features
    present: Array  # d: observed at least once
    missing: MissingPolicy


class _Cells:
    """The assignment of rows to the distinct combinations of their groups."""

    def __init__(self, groupings: list[Grouping]) -> None:
        index = np.zeros(len(groupings[0][1]), np.int64)
        for levels, codes in groupings:
            keys = index * len(levels) + codes
            _, first_rows, index = np.unique(keys, return_index=True, return_inverse=True)
        self.index, self.first_rows, self.count = index, first_rows, first_rows.size
        self.labels = np.column_stack([levels[codes[first_rows]] for levels, codes in groupings])
        # c x n: a product with this matrix sums over the rows of each cell.
        self.indicators = build_design(index[:, None], self.count, np.empty((index.size, 0))).T


def summarize_rows(
    values: Values, groupings: list[Grouping], linear: Array, weights: Array, missing: MissingPolicy
) -> CellStatistics:
    """Compute the statistics of rows with positive `weights` and the n x q covariates `linear`."""
    cells = _Cells(groupings)
    (row_count, width), slope_count = values.shape, linear.shape[1]
    # Each row starts as a cell of its own, with no deviations.
    offsets = np.zeros((row_count, slope_count, 1))
    factor, projections = np.zeros((slope_count, slope_count, 1)), np.zeros((slope_count, width))
    rows = CellMoments(linear, weights[:, None], offsets, values, factor, projections)
    is_sparse = get_kernels(values).is_sparse
    shift = np.zeros(width) if is_sparse else values[:1].sum(axis=0, dtype=FLOAT64)
    moments = _pool(rows, cells, shift)
    design = replace(moments, means=np.empty((cells.count, 0)), projections=projections[:, :0])
    if np.isfinite(moments.means).all():
        present = np.full(width, row_count > 0)
        return CellStatistics(cells.labels, shift, moments, design, present, missing)

    values = to_dense(values)
    # With missing="raise", the solver reports the missing value.
    pattern = find_missing(values, "drop" if missing == "drop" else "mean")
    values, valid = np.where(pattern.missing_mask, 0, values), pattern.valid_rows
    if missing == "drop" and not valid.all():
        groupings = [(levels, codes[valid]) for levels, codes in groupings]
        complete = summarize_rows(values[valid], groupings, linear[valid], weights[valid], missing)
        return replace(complete, present=pattern.present)
    observed = ~pattern.missing_mask if pattern.has_incomplete_rows else valid[:, None]
    shift = values[pattern.missing_mask.argmin(axis=0), np.arange(width)].astype(FLOAT64)
    moments = _pool(replace(rows, means=values, weights=rows.weights * observed), cells, shift)
    return CellStatistics(cells.labels, shift, moments, design, pattern.present, missing)


def merge_statistics(left: CellStatistics, right: CellStatistics) -> CellStatistics:
    """Combine the statistics of disjoint sets of rows, without modifying either."""
    present = left.present | right.present
    has_same_features = np.array_equal(left.present, right.present)
    if left.missing == "drop" and not has_same_features:
        # All rows of an operand are incomplete if a feature is present only in the other one.
        for operand in (left, right):
            if np.array_equal(operand.present, present):
                return operand
        groupings = [(labels, np.empty(0, int)) for labels in left.labels.T]
        values, linear = np.empty((0, present.size)), left.design.origins[:0]
        empty = summarize_rows(values, groupings, linear, np.empty(0), "drop")
        return replace(empty, present=present)

    cells = _Cells(_encode_labels(np.vstack([left.labels, right.labels])))
    shift = np.where(left.present, left.shift, right.shift)
    first = left.moments
    second = replace(right.moments, means=right.moments.means + (right.shift - shift))
    if first.has_missing or second.has_missing or not has_same_features:
        first, second = first.mask_features(left.present), second.mask_features(right.present)
    moments = _pool(_concatenate([first, second], axis=0), cells, np.zeros(shift.size))
    design = _pool(_concatenate([left.design, right.design], axis=0), cells, np.empty(0))
    return CellStatistics(cells.labels, shift, moments, design, present, left.missing)


def _encode_labels(labels: Array) -> list[Grouping]:
    return [np.unique(column, return_inverse=True) for column in labels.T]


def _concatenate(operands: list[CellMoments], axis: int) -> CellMoments:
    """Concatenate along the cells (`axis=0`) or the features (`axis=-1`)."""
    arrays = {}
    for field in fields(CellMoments):
        if axis == 0 or field.name != "origins":
            arrays[field.name] = np.concatenate([getattr(o, field.name) for o in operands], axis)
    return replace(operands[0], **arrays)


def _pool(rows: CellMoments, cells: _Cells, shift: Array) -> CellMoments:
    """Aggregate `rows`, which may be cells too, into `cells`. Subtract `shift` from the means."""
    if not rows.has_missing:
        return _pool_complete(rows, cells, shift)
    tile_width = max(_TILE_ENTRIES // (rows.origins.size + cells.index.size + 1), 1)
    origins, tiles = rows.origins[cells.first_rows], []
    for features in split_evenly(rows.means.shape[1], tile_width):
        tile = rows.select_features(features)
        weights, offsets, deviations = _center_in_cells(tile, cells)
        values = tile.means - shift[features]
        means = _divide(cells.indicators @ (tile.weights * values), weights)
        values -= means.take(cells.index, axis=0)
        means += _divide(cells.indicators @ (tile.weights * values), weights)  # rounding correction
        factor, projections = _update_factorization(tile, deviations, values)
        tiles.append(CellMoments(origins, weights, offsets, means, factor, projections))
    return _concatenate(tiles, axis=-1)


def _pool_complete(rows: CellMoments, cells: _Cells, shift: Array) -> CellMoments:
    """Aggregate with one factorization for all features, and one matrix product over the values."""
    weights, offsets, deviations = _center_in_cells(rows, cells)
    root_weights, values, row_count = np.sqrt(rows.weights), rows.means, cells.index.size
    stacked = np.vstack([root_weights * deviations[..., 0], rows.factor[..., 0]])
    basis, factor = np.linalg.qr(stacked)
    row_basis = _divide(basis[:row_count], root_weights)
    design = build_design(cells.index[:, None], cells.count, row_basis, rows.weights[:, 0])
    kernels = get_kernels(values)
    if kernels.is_sparse:
        cell_shifts, sums = shift, kernels.multiply_transposed(design).T
    else:
        # Subtracting the first row of each cell avoids cancellation if its mean is large.
        cell_shifts = values[cells.first_rows].astype(FLOAT64)
        sums = np.zeros((design.shape[1], values.shape[1]))
        for tile in split_evenly(row_count, max(_TILE_ENTRIES // (sums.shape[1] + 1), len(sums))):
            buffer = cell_shifts[cells.index[tile]]
            sums += design[tile].T @ np.subtract(values[tile], buffer, out=buffer)
    means = _divide(sums[: cells.count], weights)
    projections = sums[cells.count :] - (cells.indicators @ (rows.weights * row_basis)).T @ means
    projections += basis[row_count:].T @ rows.projections
    means += cell_shifts - shift
    origins = rows.origins[cells.first_rows]
    return CellMoments(origins, weights, offsets, means, factor[..., None], projections)


def _center_in_cells(rows: CellMoments, cells: _Cells) -> tuple[Array, Array, Array]:
    """Return the weights and covariate offsets of `cells`, and each row's deviation from those."""
    origins = rows.origins - rows.origins[cells.first_rows].take(cells.index, axis=0)
    deviations = origins[:, :, None] + rows.offsets
    row_count, slope_count, width = deviations.shape
    weights = cells.indicators @ rows.weights
    weighted = (deviations * rows.weights[:, None]).reshape(row_count, slope_count * width)
    sums = (cells.indicators @ weighted).reshape(cells.count, slope_count, width)
    offsets = _divide(sums, weights[:, None])
    deviations -= offsets.take(cells.index, axis=0)
    return weights, offsets, deviations


def _update_factorization(
    rows: CellMoments, deviations: Array, values: Array
) -> tuple[Array, Array]:
    """Append weighted rows to the QR factorization of each feature, by modified Gram-Schmidt."""
    root_weights, slope_count = np.sqrt(rows.weights), deviations.shape[1]
    columns = np.concatenate([deviations * root_weights[:, None], rows.factor])
    values = np.concatenate([values * root_weights, rows.projections])
    factor = np.zeros((slope_count, *columns.shape[1:]))
    projections = np.zeros((slope_count, values.shape[1]))
    for pivot in range(slope_count):
        column = columns[:, pivot]
        unit = _divide(column, np.sqrt(np.einsum("nf,nf->f", column, column)))
        factor[pivot, pivot:] = np.einsum("nf,nqf->qf", unit, columns[:, pivot:])
        projections[pivot] = np.einsum("nd,nd->d", unit, values)
        if pivot + 1 < slope_count:
            columns[:, pivot + 1 :] -= unit[:, None] * factor[pivot, pivot + 1 :]
            values -= unit * projections[pivot]
    return factor, projections


def _divide(numerator: Array, denominator: Array) -> Array:
    """Divide, with a result of zero where `denominator` is zero."""
    return np.asarray(numerator / np.where(denominator, denominator, np.inf))


def build_design(
    level_indices: Array, level_count: int, linear: Array, weights: Array | None = None
) -> Values:
    """Build a dense or CSR design matrix: `level_count` indicator columns, and then `linear`.

    `level_indices` is n x groupings, and holds the indicator columns that are 1 in each row.
    """
    row_count, width = len(level_indices), level_count + linear.shape[1]
    data = np.hstack([np.ones(level_indices.shape), linear])
    if weights is not None:
        data *= weights[:, None]
    slope_indices = np.broadcast_to(np.arange(level_count, width), linear.shape)
    indices = np.hstack([level_indices, slope_indices])
    if width <= _MAX_DENSE_COLUMNS and row_count * width <= max(4 * data.size, MAX_DENSE_ENTRIES):
        matrix = np.zeros((row_count, width))
        np.put_along_axis(matrix, indices, data, axis=1)
        return matrix
    from scipy.sparse import csr_array

    indptr = np.arange(row_count + 1) * indices.shape[1]
    return csr_array((data.ravel(), indices.ravel(), indptr), shape=(row_count, width))


def center_covariates(linear: Array, level_indices: Array, centers: Array) -> Array:
    """Subtract the `centers` of each row's levels from `linear`, in extended precision."""
    centered = linear.astype(np.longdouble)
    for indices in level_indices.T:
        centered -= centers[indices]
    return centered


class _GroupDesign:
    """The categorical part of the design matrix: one row per cell, and one column per level."""

    def __init__(self, labels: Array) -> None:
        groupings = _encode_labels(labels)
        self.levels = [levels for levels, _ in groupings]
        starts = np.cumsum([0, *map(len, self.levels)])
        self.level_count = int(starts[-1])
        self.level_indices = np.column_stack([codes for _, codes in groupings]) + starts[:-1]
        self.matrix = build_design(self.level_indices, self.level_count, np.empty((len(labels), 0)))

    def compute_rank(self) -> int:
        """Return the rank of `matrix`. With more than two groupings it is an upper bound."""
        redundant_counts = np.zeros(len(self.levels), int)
        for earlier, later in combinations(range(len(self.levels)), 2):
            from scipy.sparse import coo_array, csgraph

            # Each connected component of two groupings' levels has one redundant level.
            edges, size = self.level_indices[:, [earlier, later]], self.level_count
            graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(size, size))
            components = csgraph.connected_components(graph, directed=False)[1]
            component_count = np.unique(components[edges]).size
            redundant_counts[later] = max(redundant_counts[later], component_count)
        return min(self.level_count - int(redundant_counts.sum()), len(self.level_indices))

    def fit(self, weights: Array, targets: Array) -> Array:
        """Regress each column of `targets` on the levels. A level of zero weight gets the mean."""
        mean = _divide(np.einsum("cd,cd->d", weights, targets), weights.sum(axis=0))
        if len(self.levels) == 1:
            return np.where(weights > 0, targets, mean)
        coefficients = self._solve_cg(weights, targets - mean)
        coefficients[: len(self.levels[0])] += mean
        return coefficients

    def _solve_cg(self, weights: Array, targets: Array) -> Array:
        """Solve by preconditioned conjugate gradients, on all columns of `targets` at once.

        Unlike a factorization, this allows different `weights` per column, and rank deficiency.
        """
        diagonal, residual = self.matrix.T @ weights, self.matrix.T @ (weights * targets)
        solution, direction = np.zeros_like(residual), _divide(residual, diagonal)
        error = (residual * direction).sum(axis=0)
        threshold, active = _CG_RTOL**2 * error, error > 0
        best_solution, min_error = solution.copy(), error
        for _ in range(4 * len(solution) + 50):
            image = self.matrix.T @ (weights * (self.matrix @ direction))
            curvature = (direction * image).sum(axis=0)
            # The curvature vanishes in directions in which the groupings are collinear.
            active &= curvature > _CG_RTOL * (direction**2 * diagonal).sum(axis=0)
            step = np.divide(error, curvature, out=np.zeros_like(error), where=active)
            solution += step * direction
            residual -= step * image
            preconditioned = _divide(residual, diagonal)
            previous_error, error = error, (residual * preconditioned).sum(axis=0)
            # With collinear groupings, the iteration diverges once it reaches the rounding error.
            np.copyto(best_solution, solution, where=error < min_error)
            min_error = np.minimum(min_error, error)
            active &= error > threshold
            if not active.any():
                break
            direction *= np.divide(error, previous_error, out=np.zeros_like(error), where=active)
            direction += preconditioned
        return np.asarray(best_solution)


class Regression:
    """The least-squares solution for `statistics`.

    Attributes
    ----------
    levels : list of ndarray
        The sorted labels of each grouping.
    centers, basis : ndarray
        `center_covariates(...) @ basis` is orthogonal to the groups, and has orthogonal columns.
        Collinear combinations of the covariates have no column.
    rank : int
        The rank of the design matrix. With more than two groupings it is an upper bound.
    coefficients : ndarray
        For each feature minus its `shift`, a row per level and then a row per column of `basis`.
    amplitude : ndarray
        For each feature, the norm of the slopes' terms before they cancel.
    rounding : ndarray
        For each feature, three estimates of the root mean square error of a residual: in any
        direction, within the span of the design, and the part of the latter that is due to
        ill-conditioning.
    """

    def __init__(self, statistics: CellStatistics) -> None:
        moments, design = statistics.moments, statistics.design
        groups = _GroupDesign(statistics.labels)
        self._moments, self._groups, self.levels = moments, groups, groups.levels
        self.centers = np.zeros((groups.level_count, design.origins.shape[1]))
        for _ in range(2):  # The second iteration corrects the rounding of the first.
            self.centers += groups.fit(design.weights, self._center(design)[..., 0])

        # After multiplying by `scales`, a singular value below 1 is a collinear combination.
        norms, tolerances = self._compute_covariate_norms(design)
        scales = _divide(np.ones_like(norms), tolerances)
        _, factor, _ = self._remove_groups(design, design.means)
        _, singular, directions = np.linalg.svd(factor[..., 0] * scales)
        directions, stds = directions[singular > 1], singular[singular > 1]
        stds /= design.weights.sum() ** 0.5
        self.basis = scales[:, None] * directions.T / stds
        self.rank = groups.compute_rank() + stds.size

        # Fit the groups first, and then the slopes on what they leave (Frisch-Waugh-Lovell).
        group_means = groups.fit(moments.weights, moments.means)
        self._fitted_means = groups.matrix @ group_means
        residuals = moments.means - self._fitted_means
        covariate_means, factor, projections = self._remove_groups(moments, residuals)
        left, singular, right = np.linalg.svd(factor.transpose(2, 0, 1) * scales)
        self._scores = np.einsum("dqk,qd->kd", left, projections) * (singular > 1).T
        scaled_slopes = np.einsum("dkq,kd->qd", right, _divide(self._scores, singular.T))
        slopes = scales[:, None] * scaled_slopes
        group_means -= np.einsum("lqd,qd->ld", covariate_means, slopes)
        self.coefficients = np.vstack([group_means, stds[:, None] * (directions @ scaled_slopes)])
        self.amplitude = norms @ np.abs(slopes)
        self.rounding = self._estimate_rounding(design.weights[:, 0])

    def compute_explained(self, diagonal_only: bool) -> Array:
        """Return the centered cross-products of the fitted values. The rows must be complete."""
        weights, means = self._moments.weights, self._moments.means
        mean = weights.T @ means / weights.sum()
        fitted = self._fitted_means - mean
        # In this form, an error in the fitted means has only a second-order effect.
        target = 2 * (means - mean) - fitted
        product = compute_cross_product(weights * fitted, target, diagonal_only)
        product += compute_cross_product(self._scores, self._scores, diagonal_only)
        return np.asarray((product + product.T) / 2)

    def _center(self, moments: CellMoments) -> Array:
        centered = center_covariates(moments.origins, self._groups.level_indices, self.centers)
        return np.asarray(centered.astype(FLOAT64)[:, :, None] + moments.offsets)

    def _compute_covariate_norms(self, design: CellMoments) -> tuple[Array, Array]:
        """Return each covariate's centered norm, and the norm below which it is rounding error."""
        weights, origins, offsets = design.weights[:, 0], design.origins, design.offsets[..., 0]
        squares = np.square(design.factor[..., 0]).sum(axis=0)
        if len(self.levels) > 1:
            squares += weights @ (origins + offsets - weights @ origins / weights.sum()) ** 2
        else:
            # A covariate cancels exactly in a cell in which it is constant.
            origins = origins * (offsets != 0)
        norms = np.sqrt(squares)
        return norms, _FACTOR_RTOL * norms + _INPUT_RTOL * np.sqrt(weights @ origins**2)

    def _remove_groups(self, moments: CellMoments, residuals: Array) -> tuple[Array, Array, Array]:
        """Regress the covariates on the groups. Return the coefficients, R and Q' `residuals`."""
        deviations = self._center(moments)
        coefficients = np.empty((len(self.centers), *deviations.shape[1:]))
        for index, covariate in enumerate(deviations.swapaxes(0, 1)):
            coefficients[:, index] = self._groups.fit(moments.weights, covariate)
            covariate -= self._groups.matrix @ coefficients[:, index]
        return coefficients, *_update_factorization(moments, deviations, residuals)

    def _estimate_rounding(self, cell_weights: Array) -> Array:
        total_weight, level_count = cell_weights.sum(), self._groups.level_count
        amplitude = self.amplitude / total_weight**0.5
        slope_terms = np.abs(self.coefficients[level_count:]).sum(axis=0)
        mean_terms = np.sqrt(cell_weights @ self._fitted_means**2) / total_weight**0.5
        # The means of the groupings after the first come from conjugate gradients.
        cg_means = self.coefficients[len(self.levels[0]) : level_count]
        cg_terms = np.abs(cg_means).max(axis=0, initial=0)
        evaluation = EPS * (slope_terms + cg_terms) + _EXTENDED_EPS * amplitude
        bias = 4 * EPS * (mean_terms + amplitude) + 10 * _CG_RTOL * cg_terms
        # A feature's missing values break the orthogonality of its bias to the other residuals.
        missing_fraction = 1 - self._moments.weights.sum(axis=0) / total_weight
        evaluation += bias * np.sqrt(missing_fraction.clip(0)) / 4
        explained_norms = np.linalg.norm(self._scores, axis=0)
        is_ill_conditioned = self.amplitude > _MAX_CANCELLATION * explained_norms
        return np.stack([evaluation, bias, 4 * EPS * amplitude * is_ill_conditioned])
