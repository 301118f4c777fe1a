"""Row-wise maps that apply a `Decomposition`: scores, reconstructions and outlier statistics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from chunkpca._math.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Values,
    compute_cache_rows,
    split_evenly,
)
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.kernels import get_kernels, to_dense
from chunkpca._math.scaling import Scaling, Tile

_MAX_TEMPORARY_SIZE = 2**20  # elements
# The error of a float32 dot product is about 1e-7 of its terms. If they exceed the result by more
# than this factor, it is computed in float64.
_MAX_FLOAT32_CANCELLATION = 30


class ConditionalMean:
    """The conditional mean of missing values under probabilistic PCA (Tipping and Bishop, 1999).

    It is a least-squares fit of the scores that is regularized by the noise variance, so a row
    with few observed values stays near the mean.
    """

    def __init__(self, decomposition: Decomposition) -> None:
        variances = decomposition.variances
        min_noise = max(1e-10 * variances.max(initial=0), np.finfo(float).tiny)
        self.noise = max(decomposition.isotropic_variance, min_noise)
        self.factors = decomposition.components.T * np.sqrt(np.maximum(variances - self.noise, 0))
        self._batch_size = max(_MAX_TEMPORARY_SIZE // (variances.size**2 + 1), 1)

    def compute_regression(self, absent_mask: Array) -> Array:
        """Return the matrix that maps the scaled observed features to the latent variables."""
        [precision] = self._compute_precisions(absent_mask[None])
        return np.asarray(np.linalg.solve(precision, self.factors[~absent_mask].T).T)

    def fill(self, rows: Array, missing_mask: Array) -> None:
        """Impute the entries of `missing_mask` in the centered and scaled `rows`, in place."""
        incomplete_rows = np.flatnonzero(missing_mask.any(axis=1))
        np.copyto(rows, 0, where=missing_mask)
        for batch in split_evenly(incomplete_rows.size, self._batch_size):
            indices = incomplete_rows[batch]
            values, mask = rows[indices], missing_mask[indices]
            precisions, products = self._compute_precisions(mask), values @ self.factors
            if len(precisions) == 1:
                latent = np.linalg.solve(precisions[0], products.T).T
            else:
                latent = np.linalg.solve(precisions, products[..., None])[..., 0]
            rows[indices] = np.where(mask, latent @ self.factors.T, values)

    def _compute_precisions(self, missing_mask: Array) -> Array:
        """Return one k x k matrix per row, or a single one if all rows have the same mask."""
        count = self.factors.shape[1]
        is_incomplete = missing_mask.any(axis=0)
        varying_features = np.flatnonzero(is_incomplete & ~missing_mask.all(axis=0))
        factors = self.factors[~is_incomplete]
        precisions: Array = (factors.T @ factors + self.noise * np.eye(count))[None]
        for batch in split_evenly(varying_features.size, self._batch_size):
            factors = self.factors[varying_features[batch]]
            products = (factors[:, :, None] * factors[:, None, :]).reshape(len(factors), count**2)
            observed = (~missing_mask[:, varying_features[batch]]).astype(float)
            precisions = precisions + (observed @ products).reshape(len(observed), count, count)
        return precisions


class RowMap(ABC):
    """Maps each row to `width` values, which are NaN if the missing-value policy drops the row."""

    _tile_rows: int | None = None

    def __init__(self, scaling: Scaling, width: int, dtype: DType, compute_dtype: DType) -> None:
        self.width, self.dtype = width, dtype
        self._scaling, self._compute_dtype = scaling, compute_dtype

    def __call__(self, values: Values) -> Array:
        result = np.empty((values.shape[0], self.width), self.dtype)
        for tile in self._scaling.iter_tiles(values, self._compute_dtype, max_rows=self._tile_rows):
            self._map_tile(tile, result[tile.rows])
            if tile.missing is not None:
                result[tile.rows][~tile.missing.valid_rows] = np.nan
        return result

    @abstractmethod
    def _map_tile(self, tile: Tile, out: Array) -> None: ...


class Transform(RowMap):
    """Maps rows to their scores on the components at `indices`, by default all."""

    def __init__(
        self, decomposition: Decomposition, dtype: DType, indices: Sequence[int] | None = None
    ) -> None:
        scaling, compute_dtype = decomposition.scaling, select_compute_dtype(decomposition, dtype)
        self._indices = slice(None) if indices is None else list(indices)
        super().__init__(scaling, decomposition.variances[self._indices].size, dtype, compute_dtype)
        self._unit_length = decomposition.unit_length
        # The norm of a row depends on all of its scores.
        computed = slice(None) if self._unit_length else self._indices
        self._matrix = np.ascontiguousarray(decomposition.projector[computed].T, compute_dtype)
        self._offset = decomposition.offset[computed].astype(compute_dtype)
        # If the mean is small, a bias replaces centering, which saves a copy of the rows.
        self._bias: Array | None = None
        if scaling.is_complete and indices is None and self.width and dtype == compute_dtype:
            magnitudes = np.hypot(scaling.std, scaling.mean) * scaling.multiplier
            if not _has_cancellation(decomposition, magnitudes):
                self._bias = decomposition.compute_affine()[1].astype(dtype)

    def __call__(self, values: Values) -> Array:
        scores = self._project_uncentered(values)
        return super().__call__(values) if scores is None else scores

    def _project_uncentered(self, values: Values) -> Array | None:
        """Return `values @ matrix + bias`, or None if `values` must be processed in tiles."""
        if self._bias is None or not get_kernels(values).is_blas_compatible(self.dtype):
            return None
        result = np.empty((len(values), self.width), self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in split_evenly(len(values), compute_cache_rows(self.width, self.dtype)):
                scores = np.matmul(values[rows], self._matrix, out=result[rows])
                # A non-finite value propagates to every score of its row.
                if not np.isfinite(scores[:, 0]).all():
                    return None
                _shift_and_normalize(scores, self._bias, self._unit_length)
        return result

    def _map_tile(self, tile: Tile, out: Array) -> None:
        scores = tile.multiply(self._matrix)
        _shift_and_normalize(scores, self._offset, self._unit_length)
        out[:] = scores[:, self._indices] if self._unit_length else scores


def finalize_scores(decomposition: Decomposition, principal_scores: Array) -> Array:
    """Return the result of `Transform` for rows whose principal scores are known."""
    scores = np.array(decomposition.whiten_and_rotate(principal_scores.T).T, order="C")
    _shift_and_normalize(scores, decomposition.offset, decomposition.unit_length)
    return scores


def _shift_and_normalize(scores: Array, offset: Array, unit_length: bool) -> None:
    if offset.any():
        scores += offset
    if unit_length:
        norms = np.sqrt(np.einsum("ij,ij->i", scores, scores))
        scores /= np.where(norms, norms, 1)[:, None]


class InverseTransform(RowMap):
    """Maps the scores on the components at `indices`, by default all, to the features."""

    def __init__(
        self, decomposition: Decomposition, dtype: DType, indices: Sequence[int] | None = None
    ) -> None:
        if decomposition.unit_length:
            raise ValueError(
                "Scores cannot be inverted under unit_length=True, because their norms are lost. "
                "Call reconstruct on the rows, or fit with unit_length=False."
            )
        selected = slice(None) if indices is None else list(indices)
        patterns, scaling = decomposition.patterns[selected], decomposition.scaling
        count, width = patterns.shape
        zeros, ones = np.zeros(count), np.ones(count)
        identity = Scaling(zeros, zeros, ones, ones, ones, ones > 0, center=False, missing="drop")
        super().__init__(identity, width, dtype, dtype)
        # The output is wider than the input, so it determines how many rows fit in the cache.
        self._tile_rows = compute_cache_rows(width, dtype)
        is_used = scaling.multiplier != 0
        matrix = patterns / np.where(is_used, scaling.multiplier, np.inf)
        origin = np.where(is_used, scaling.origin, scaling.mean)
        origin -= decomposition.offset[selected] @ matrix
        self._matrix = matrix.astype(dtype)
        self._origin = np.where(scaling.present, origin, np.nan).astype(dtype)

    def _map_tile(self, tile: Tile, out: Array) -> None:
        self.invert_scores(to_dense(tile.values), out)

    def invert_scores(self, scores: Array, out: Array) -> None:
        """Write the features for `scores` to `out`."""
        np.matmul(scores.astype(self.dtype, copy=False), self._matrix, out=out)
        out += self._origin


class Reconstruct(RowMap):
    """Maps rows to their projection onto the principal subspace, in the units of the features."""

    def __init__(self, decomposition: Decomposition, dtype: DType) -> None:
        decomposition = replace(decomposition, rotation=None, unit_length=False)
        self._inverse = InverseTransform(decomposition, dtype)
        compute_dtype = select_compute_dtype(decomposition, dtype)
        super().__init__(decomposition.scaling, self._inverse.width, dtype, compute_dtype)
        self._matrix = np.ascontiguousarray(decomposition.projector.T, compute_dtype)

    def _map_tile(self, tile: Tile, out: Array) -> None:
        self._inverse.invert_scores(tile.multiply(self._matrix), out)


class Outliers(RowMap):
    """Maps rows to Hotelling's T² and the squared residual Q."""

    def __init__(self, decomposition: Decomposition, dtype: DType) -> None:
        relative_residual = np.sqrt(decomposition.residual_power_sums[0])
        compute_dtype = FLOAT64
        if relative_residual * _MAX_FLOAT32_CANCELLATION > 1:
            compute_dtype = select_compute_dtype(decomposition, dtype)
        super().__init__(decomposition.scaling, 2, dtype, compute_dtype)
        self._decomposition = decomposition
        # Sparse rows are densified, so their tiles must be as short as dense tiles.
        self._tile_rows = compute_cache_rows(decomposition.components.shape[1], compute_dtype)
        self._components = decomposition.components.astype(compute_dtype)
        self._multiplier = decomposition.scaling.multiplier.astype(compute_dtype)

    @cached_property
    def _conditional_mean(self) -> ConditionalMean:
        return ConditionalMean(self._decomposition)

    def _map_tile(self, tile: Tile, out: Array) -> None:
        out[:] = self._compute_statistics(tile)

    def _compute_statistics(self, tile: Tile) -> Array:
        rows, missing = tile.to_centered(), tile.missing
        rows *= self._multiplier
        if missing is not None and missing.has_incomplete_rows:
            # Mean imputation would inflate the residual of an incomplete row.
            mask = missing.missing_mask & missing.present & missing.valid_rows[:, None]
            self._conditional_mean.fill(rows, mask)
        scores = rows @ self._components.T
        statistics = np.zeros((len(rows), 2))
        statistics[:, 0] = np.square(scores * self._decomposition.inverse_stds).sum(axis=1)
        if len(self._components) < self._decomposition.n_present_features:
            # Subtracting the vectors instead of their squared norms keeps a small Q accurate.
            rows -= scores @ self._components
            statistics[:, 1] = np.einsum("ij,ij->i", rows, rows)
        return statistics


class LogLikelihood(Outliers):
    """Maps rows to their log density under probabilistic PCA, ignoring zero variances."""

    def __init__(self, decomposition: Decomposition, dtype: DType) -> None:
        super().__init__(decomposition, FLOAT64)
        self.width, self.dtype = 1, dtype
        variances, noise = decomposition.variances, decomposition.noise_variance
        self._weights = np.array([[1], [1 / noise if noise else 0]])
        self._constant = np.log(2 * math.pi * variances[variances > 0]).sum()
        if noise:
            discarded_count = decomposition.n_present_features - variances.size
            self._constant += discarded_count * math.log(2 * math.pi * noise)

    def _map_tile(self, tile: Tile, out: Array) -> None:
        out[:] = -(self._compute_statistics(tile) @ self._weights + self._constant) / 2


def select_compute_dtype(decomposition: Decomposition, dtype: DType) -> DType:
    """Return float32 if `dtype` is float32 and the scores are accurate in it, or else float64."""
    if dtype != FLOAT32:
        return FLOAT64
    scaling = decomposition.scaling
    stds = scaling.std[scaling.std > 0]
    is_in_range = ((stds > 1e-15) & (stds < 1e15)).all()
    return FLOAT32 if is_in_range and not _has_cancellation(decomposition, scaling.rms) else FLOAT64


def _has_cancellation(decomposition: Decomposition, magnitudes: Array) -> bool:
    """Return whether a score is a small difference of large terms, given feature `magnitudes`."""
    with np.errstate(over="ignore", invalid="ignore"):
        squared_terms = np.square(decomposition.components) @ np.square(magnitudes)
        return not (squared_terms <= _MAX_FLOAT32_CANCELLATION**2 * decomposition.variances).all()
