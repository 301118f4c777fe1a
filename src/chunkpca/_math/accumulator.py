"""Accumulation of blocks of rows into `CenteredMoments`, one tile at a time.

Each tile is shifted to near its own mean before it is multiplied. The raw product X'X, in which a
large mean would cause cancellation, is never formed.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chunkpca._math import rounding
from chunkpca._math.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Values,
    compress_rows,
    compute_cache_rows,
    split_evenly,
)
from chunkpca._math.kernels import Kernels, get_kernels, to_dense
from chunkpca._math.missing import MissingPattern, MissingPolicy, NonFiniteError, find_missing
from chunkpca._math.moments import (
    CenteredMoments,
    compute_imputed_moments,
    compute_weight_norm,
    get_diagonal,
    merge_moments,
)
from chunkpca._math.rounding import CrossProductSum, ShiftedTile, TileBuffer

_MAX_BATCH_TILES = 128


def compute_tile_rows(n_features: int, dtype: DType, diagonal_only: bool) -> int:
    """Return a row count at which BLAS reaches peak speed and outweighs adding d x d sums."""
    if diagonal_only:
        return compute_cache_rows(n_features, dtype)
    # Narrow tiles get more rows, because threads contend for the GIL between calls.
    n_rows = 2**22 // (n_features * dtype.itemsize) // 1024 * 1024
    return min(max(n_rows, 8192 if 512 < n_features <= 1024 else 4096), 32768)


class Accumulator:
    """Computes the moments of blocks, with products in `dtype` and sums in float64."""

    def __init__(
        self,
        n_features: int,
        missing: MissingPolicy = "raise",
        dtype: DType = FLOAT64,
        diagonal_only: bool = False,
    ) -> None:
        self._missing = missing
        self._diagonal_only = diagonal_only
        self._rng = np.random.default_rng(0)
        self._buffer, self._integer_buffer = TileBuffer(dtype), TileBuffer(FLOAT32)
        self._tile_rows = compute_tile_rows(n_features, dtype, diagonal_only)
        self._all_present = np.ones(n_features, bool)
        self._batch: _TileBatch | None = None
        self._total: CenteredMoments | None = None
        self._n_dropped = 0
        self._missing_counts = np.zeros(n_features, np.int64)

    def seed(self, position: list[int]) -> None:
        """Seed the dither of the next tiles with the `position` of their rows in the dataset."""
        self._rng = np.random.default_rng([*position, int(self._rng.integers(2**32))])

    def add(
        self, values: Values, weights: Array | None, describe_row: Callable[[int], str]
    ) -> None:
        """Add a block. `describe_row` returns the location of a row, for error messages."""
        rows = np.arange(values.shape[0])
        if weights is not None and not weights.all():
            rows = np.flatnonzero(weights)
            values, weights = values[rows], weights[rows]
        if weights is not None and (weights == 1).all():
            weights = None
        kernels = get_kernels(values)
        is_native = kernels.supports_native_moments(self._buffer.dtype, self._diagonal_only)
        max_rows = kernels.compute_tile_rows() if is_native else self._tile_rows
        with np.errstate(over="ignore", invalid="ignore"):
            for span in split_evenly(len(rows), max_rows):
                tile = kernels.slice_rows(span)
                tile_weights = None if weights is None else weights[span]
                if is_native:
                    batch = self._get_batch(self._all_present, describe_row(rows[span.start]))
                    batch.add_native(get_kernels(tile), tile_weights)
                else:
                    self._add_dense(to_dense(tile), tile_weights, rows[span], describe_row)

    def get_result(self) -> CenteredMoments:
        """Return the moments of all rows so far. More blocks may be added afterwards."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._flush_batch()
        empty = self._create_empty(~self._all_present)
        if not self._n_dropped:
            return self._total or empty
        dropped = replace(empty, n_dropped=self._n_dropped, missing_counts=self._missing_counts)
        return merge_moments(self._total or empty, dropped)

    def _add_dense(
        self, values: Array, weights: Array | None, rows: Array, describe_row: Callable[[int], str]
    ) -> None:
        present = self._all_present
        if values.dtype.itemsize == 1 and weights is None and not self._diagonal_only:
            tile = rounding.shift_by_rounded_mean(self._integer_buffer, values)
            self._get_batch(present, describe_row(rows[0])).add_integers(tile)
            return
        tile = self._shift_tile(values, weights)
        # The sums are needed anyway, so finite data pays nothing for this check.
        if not math.isfinite(tile.sums.sum()):
            try:
                pattern = find_missing(values, self._missing)
            except NonFiniteError as error:
                error.row = describe_row(rows[int(error.row)])
                raise
            present, remaining = pattern.present, self._add_incomplete(values, weights, pattern)
            if not remaining.any():
                self._merge(self._create_empty(present))
                return
            values, rows = compress_rows(values, remaining), rows[remaining]
            weights = None if weights is None else weights[remaining]
            if not present.all():
                values = np.where(present, values, 0)
            tile = self._shift_tile(values, weights)
        if self._buffer.dtype != FLOAT64 and rounding.has_underflow(values, tile):
            self._buffer = TileBuffer(FLOAT64)
            tile = self._shift_tile(values, weights)
        self._get_batch(present, describe_row(rows[0])).add_dense(tile, weights)

    def _add_incomplete(
        self, values: Array, weights: Array | None, pattern: MissingPattern
    ) -> Array:
        """Drop or impute the rows with missing values. Return the mask of the remaining rows."""
        valid_rows, missing_mask = pattern.valid_rows, pattern.missing_mask
        self._n_dropped += int(np.count_nonzero(~valid_rows))
        if self._missing == "drop":
            is_partly_missing = ~valid_rows & ~missing_mask.all(axis=1)
            self._missing_counts += np.count_nonzero(missing_mask[is_partly_missing], axis=0)
        if not pattern.has_incomplete_rows:
            return valid_rows
        # Complete rows take the faster path, unless separating them costs more than it saves.
        imputed_rows = pattern.incomplete_rows
        if self._diagonal_only or imputed_rows.mean() > 0.9:
            imputed_rows = valid_rows
        moments = compute_imputed_moments(
            compress_rows(values, imputed_rows),
            compress_rows(missing_mask, imputed_rows),
            None if weights is None else weights[imputed_rows],
            self._diagonal_only,
        )
        self._merge(moments)
        return np.asarray(valid_rows & ~imputed_rows)

    def _shift_tile(self, values: Array, weights: Array | None) -> ShiftedTile:
        if weights is not None:
            return rounding.shift_by_weighted_mean(self._buffer, values, weights)
        if self._buffer.dtype != FLOAT64 and not self._diagonal_only:
            return rounding.shift_by_dithered_mean(self._buffer, values, self._rng)
        return rounding.shift_by_mean(self._buffer, values)

    def _create_empty(self, present: Array) -> CenteredMoments:
        return CenteredMoments.create_empty(present, self._diagonal_only, self._missing)

    def _get_batch(self, present: Array, first_row: str) -> "_TileBatch":
        """Return the open batch, or start one if that is full or has other features."""
        batch = self._batch
        if batch is None or batch.is_full or not np.array_equal(batch.present, present):
            self._flush_batch()
            batch = _TileBatch(replace(self._create_empty(present), first_row=first_row))
            self._batch = batch
        return batch

    def _flush_batch(self) -> None:
        if self._batch is not None:
            batch, self._batch = self._batch, None
            self._merge(batch.finalize())

    def _merge(self, moments: CenteredMoments) -> None:
        self._total = moments if self._total is None else merge_moments(self._total, moments)


class _TileBatch:
    """Tiles with the same present features. Their shifts are reconciled once, in `finalize`."""

    def __init__(self, empty: CenteredMoments) -> None:
        self.present = empty.present
        self._empty = empty
        self._products = CrossProductSum(empty.matrix.shape)
        self._tiles: list[tuple[float, Array, Array]] = []  # weight, shift, column sums
        self._n_rows = 0
        self._weight_norm = 0.0
        self._rounding_statistics: Array | None = None
        self._has_undithered_tile = False

    @property
    def is_full(self) -> bool:
        count = len(self._tiles)
        return count >= _MAX_BATCH_TILES or count * self.present.size >= 2**20

    def add_dense(self, tile: ShiftedTile, weights: Array | None) -> None:
        values, max_weight = tile.values, 1.0
        if weights is not None:
            # The weights are normalized, because the tile may have the range of float32.
            max_weight = float(weights.max())
            values *= np.sqrt(weights / max_weight).astype(values.dtype)[:, None]
        errors = self._products.add(values, tile.squares, max_weight)
        if tile.squares is not None:
            statistics = rounding.compute_rounding_statistics(errors, tile.squares)
            if self._rounding_statistics is not None:
                statistics += self._rounding_statistics
            self._rounding_statistics = statistics
        elif values.dtype != FLOAT64:
            self._has_undithered_tile = True
        self._record_tile(len(values), tile.shift, tile.sums, weights)

    def add_integers(self, tile: ShiftedTile) -> None:
        self._products.add_integers(tile.values)
        self._record_tile(len(tile.values), tile.shift, tile.sums, None)

    def add_native(self, kernels: Kernels, weights: Array | None) -> None:
        n_rows = kernels.values.shape[0]
        row_weights = np.ones(n_rows) if weights is None else weights
        shift, sums, term_count = kernels.add_moments(row_weights, self._products.matrix)
        self._products.record_term_count(term_count)
        self._record_tile(n_rows, shift, sums, weights)

    def _record_tile(self, n_rows: int, shift: Array, sums: Array, weights: Array | None) -> None:
        weight, weight_norm = float(n_rows), math.sqrt(n_rows)
        if weights is not None:
            weight, weight_norm = float(weights.sum()), compute_weight_norm(weights)
        self._n_rows += n_rows
        self._weight_norm = math.hypot(self._weight_norm, weight_norm)
        self._tiles.append((weight, shift, sums))

    def finalize(self) -> CenteredMoments:
        weights, shifts, sums = (np.array(x, FLOAT64) for x in zip(*self._tiles, strict=True))
        tile_residuals = sums / weights[:, None]
        shift = shifts[weights.argmax()].copy()
        tile_means = (shifts - shift) + tile_residuals
        residual = np.dot(weights, tile_means) / weights.sum()

        # Add the scatter between the tiles, and remove each tile's distance from its shift.
        shifted_squares = get_diagonal(self._products.matrix).copy()
        roots = np.sqrt(weights)[:, None]
        self._products.update(added=roots * (tile_means - residual), removed=roots * tile_residuals)
        matrix = self._products.finalize()
        squares = get_diagonal(matrix)
        cancellation = (shifted_squares[squares > 0] / squares[squares > 0]).max(initial=1.0)
        return replace(
            self._empty,
            n_rows=self._n_rows,
            weight=float(weights.sum()),
            weight_norm=self._weight_norm,
            shift=shift,
            residual=residual,
            matrix=matrix,
            precision=self._products.precision * float(cancellation),
            rounding_statistics=None if self._has_undithered_tile else self._rounding_statistics,
        )
