"""Centering, standardization, feature weights and mean imputation, as every pass applies them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, TypeAlias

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
from chunkpca._math.kernels import Kernels, get_kernels, to_dense
from chunkpca._math.missing import MissingPattern, MissingPolicy, NonFiniteError, find_missing
from chunkpca._math.moments import CenteredMoments
from chunkpca._math.rounding import TileBuffer, sum_columns

Standardize: TypeAlias = bool | Literal["sample"]

# An offset of this many standard deviations costs a product only two bits when it cancels.
_MAX_OFFSET_STDS = 4


@dataclass(frozen=True)
class Tile:
    """Centered rows, stored as `values - offset` so that sparse rows stay sparse.

    Dense rows can have a small offset too: the rounding error of the mean.
    """

    rows: slice  # in the block
    values: Values
    offset: Array
    missing: MissingPattern | None

    def multiply(self, matrix: Array) -> Array:
        """Return `centered @ matrix`."""
        product = get_kernels(self.values).multiply(matrix)
        if self.offset.any():
            product -= self.offset @ matrix
        return product

    def premultiply(self, matrix: Array) -> Array:
        """Return `matrix @ centered`."""
        product = get_kernels(self.values).multiply_transposed(matrix.T).T
        if self.offset.any():
            product -= matrix.sum(axis=1)[:, None] * self.offset
        return product

    def to_centered(self) -> Array:
        """Return the centered rows as an array. This may overwrite `values`."""
        rows = to_dense(self.values)
        if self.offset.any():
            rows -= self.offset
        return rows

    def get_weights(self, block_weights: Array | None) -> Array | None:
        """Return the weight of each row, with zero for rows that are dropped."""
        weights = None if block_weights is None else block_weights[self.rows]
        if self.missing is None:
            return weights
        return self.missing.valid_rows * (1.0 if weights is None else weights)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map from a row x to `(x - origin) * multiplier`, the space that PCA decomposes."""

    mean: Array
    mean_residual: Array  # the rounding error of `mean`
    std: Array  # with divisor n
    scale: Array
    feature_weight: Array
    present: Array
    center: bool
    missing: MissingPolicy

    @classmethod
    def from_moments(
        cls,
        moments: CenteredMoments,
        center: bool,
        standardize: Standardize,
        feature_weight: Array | None,
    ) -> "Scaling":
        """Return the scaling for rows with these `moments`."""
        mean = moments.mean
        std = np.sqrt(np.maximum(moments.squares, 0) / (moments.weight or 1))
        scale = np.ones(std.size)
        if standardize:
            varies = std > estimate_noise_std(mean)
            scale[varies] = std[varies]
            if standardize == "sample" and moments.compute_divisor() > 0:
                scale[varies] *= math.sqrt(moments.weight / moments.compute_divisor())
        weight = np.ones(std.size) if feature_weight is None else feature_weight
        return cls(
            mean,
            moments.mean_residual,
            std,
            scale,
            weight,
            moments.present,
            center,
            moments.missing,
        )

    @cached_property
    def origin(self) -> Array:
        return self.mean if self.center else np.zeros_like(self.mean)

    @cached_property
    def multiplier(self) -> Array:
        return np.where(self.present, self.feature_weight / self.scale, 0.0)

    @cached_property
    def rms(self) -> Array:
        """The root mean square of each feature after the map."""
        return np.asarray(np.hypot(self.std, self.mean - self.origin) * np.abs(self.multiplier))

    @cached_property
    def is_complete(self) -> bool:
        """Whether every feature was observed in the fit."""
        return bool(self.present.all())

    def select_features(self, index: slice | Array) -> "Scaling":
        """Return the scaling of the features at `index`."""
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: value[index] for name, value in attributes.items() if np.ndim(value)}
        return replace(self, **arrays)

    def iter_tiles(
        self,
        values: Values,
        dtype: DType,
        weights: Array | None = None,
        max_rows: int | None = None,
        is_finite: bool = False,
    ) -> Iterator[Tile]:
        """Yield `values - origin` as tiles of `dtype`, with missing values set to the mean.

        `multiplier` is not applied. Rows of weight zero may hold any value. Each tile is valid
        until the next is requested. `is_finite` promises that all values are finite, and allows
        tiles to be views of `values`.
        """
        kernels = get_kernels(values)
        n_rows, n_features = values.shape
        if self.is_complete and kernels.supports_native_products(is_finite):
            max_offset = _MAX_OFFSET_STDS * self.std
            for rows in split_evenly(n_rows, max_rows or kernels.compute_tile_rows()):
                tile_kernels = get_kernels(kernels.slice_rows(rows))
                tile, offset = tile_kernels.center(self.origin, max_offset, dtype)
                yield Tile(rows, tile, self._round_offset(offset, dtype), None)
            return
        spans = split_evenly(n_rows, max_rows or compute_cache_rows(n_features, dtype))
        if is_finite and kernels.is_blas_compatible(dtype) and self._has_small_origin:
            offset = self.origin.astype(dtype)
            yield from (Tile(rows, values[rows], offset, None) for rows in spans)
        else:
            yield from self._iter_shifted_tiles(kernels, spans, dtype, weights, is_finite)

    def _iter_shifted_tiles(
        self,
        kernels: Kernels,
        spans: Iterator[slice],
        dtype: DType,
        weights: Array | None,
        is_finite: bool,
    ) -> Iterator[Tile]:
        is_float32 = dtype == FLOAT32 and np.can_cast(kernels.values.dtype, FLOAT32)
        shift, offset = self._float32_shift if is_float32 else self._float64_shift
        offset = offset.astype(dtype, copy=False)
        buffer = TileBuffer(dtype)
        for rows in spans:
            with np.errstate(over="ignore", invalid="ignore"):
                tile = buffer.subtract(to_dense(kernels.slice_rows(rows)), shift)
                if not self.is_complete:
                    np.copyto(tile, 0, where=~self.present)
                is_tile_finite = is_finite or math.isfinite(sum_columns(tile).sum())
            pattern = None
            if not is_tile_finite:
                if weights is not None:
                    tile[weights[rows] == 0] = 0
                try:
                    pattern = find_missing(tile, self.missing, self.present)
                except NonFiniteError as error:
                    error.row = rows.start + int(error.row)
                    raise
                fill_values = (self.mean - shift) + self.mean_residual
                np.copyto(tile, fill_values.astype(dtype), where=pattern.missing_mask)
            yield Tile(rows, tile, offset, pattern)

    @cached_property
    def _has_small_origin(self) -> bool:
        """Whether the origin can be subtracted after a product without much cancellation."""
        return bool((np.abs(self.origin) <= self.std).all())

    @cached_property
    def _float64_shift(self) -> tuple[Array, Array]:
        return self.origin, self._round_offset(np.zeros_like(self.origin), FLOAT64)

    @cached_property
    def _float32_shift(self) -> tuple[Array, Array]:
        shift = self.origin.astype(FLOAT32)
        return shift, self._round_offset(self.origin - shift, FLOAT32)

    def _round_offset(self, remaining_origin: Array, dtype: DType) -> Array:
        """Return the offset of a tile from which `remaining_origin` is still to be subtracted."""
        offset: Array = remaining_origin + self.center * self.mean_residual
        # An offset below the rounding error of the rows is not worth subtracting.
        if (np.abs(offset) <= np.finfo(dtype).eps * self.std).all():
            offset[:] = 0
        return offset.astype(dtype)


def estimate_noise_std(mean: Array) -> Array:
    """Return the spread that rounding alone can cause. Standardization must not amplify it."""
    return np.asarray(2 * np.finfo(float).eps * np.abs(mean))


class NormalProduct:
    """A float64 sum of `X.T @ (weights * (X @ vectors))` over tiles of centered rows X."""

    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors
        self._total: Array | None = None
        # Consecutive tiles usually have the same offset, so its term is subtracted once for all.
        self._offset = np.zeros(len(vectors), vectors.dtype)
        self._offset_scores = np.zeros(vectors.shape[1], vectors.dtype)
        self._score_sums = np.zeros(vectors.shape[1])

    def add(self, tile: Tile, weights: Array | None) -> None:
        """Add the rows of `tile`."""
        if not np.array_equal(tile.offset, self._offset):
            self._subtract_offset()
            self._offset, self._offset_scores = tile.offset, tile.offset @ self._vectors
        kernels = get_kernels(tile.values)
        scores = kernels.multiply(self._vectors, use_jit=True)
        scores -= self._offset_scores
        if weights is not None:
            scores *= weights.astype(scores.dtype)[:, None]
        self._score_sums += scores.sum(axis=0, dtype=FLOAT64)
        product = kernels.multiply_transposed(scores, use_jit=True)
        if self._total is None:
            self._total = product.astype(FLOAT64, copy=False)
        else:
            self._total += product

    def get_result(self) -> Array:
        """Return the sum over all tiles so far."""
        self._subtract_offset()
        return np.zeros(self._vectors.shape) if self._total is None else self._total

    def _subtract_offset(self) -> None:
        if self._total is not None and self._offset.any():
            self._total -= np.dot(self._offset[:, None], self._score_sums[None])
        self._score_sums[:] = 0
