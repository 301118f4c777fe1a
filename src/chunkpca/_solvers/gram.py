"""The Gram solver, for data with few rows and many features.

It reads blocks of full columns, which can be centered, scaled and prepared independently.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.dataset import Dataset
from chunkpca._execution.rechunk import SplitColumns, estimate_column_cost, rechunk_to_columns
from chunkpca._math.accumulator import Accumulator
from chunkpca._math.arrays import FLOAT32, FLOAT64, Array, DType
from chunkpca._math.decomposition import find_low_weight_features
from chunkpca._math.eigen import decompose_graded
from chunkpca._math.kernels import to_dense
from chunkpca._math.missing import NonFiniteError
from chunkpca._math.moments import CenteredMoments, is_valid_precision, merge_precisions
from chunkpca._math.rounding import CrossProductSum
from chunkpca._math.scaling import Scaling
from chunkpca._solvers.base import Cost, Solver, Workload, logger
from chunkpca._solvers.convergence import ConvergenceCriterion, Solution, solve_matrix
from chunkpca.steps._base import State, Step
from chunkpca.steps._pipeline import FittedPipeline, concatenate_states, fit_column_block

_MAX_TILE_BYTES = 2**25
CACHE_ENTRIES = 2**20  # A block of this size stays in cache while the steps are applied.
_CHUNK_MEMORY_DIVISOR = 3  # Chunks larger than `memory` divided by this are copied first.
_NO_MISSING = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class _ColumnStatistics:
    """The statistics of consecutive features, with one entry per feature in each array."""

    mean: Array
    mean_residual: Array
    squares: Array
    present: Array
    observed_weights: Array
    missing_counts: Array  # zero if missing values are filled


def _concatenate_statistics(operands: Sequence[_ColumnStatistics]) -> _ColumnStatistics:
    names = [field.name for field in fields(_ColumnStatistics)]
    return _ColumnStatistics(*(np.concatenate([getattr(o, n) for o in operands]) for n in names))


@dataclass(frozen=True, eq=False)
class _GramState:
    """The Gram matrix of consecutive features."""

    matrix: Array
    precision: float
    columns: _ColumnStatistics
    observed_counts: Array  # per row
    first_missing: Array  # per row: the index of its first missing feature
    block_states: tuple[tuple[State, ...], ...]  # per block: the state of each fused step

    @property
    def is_incomplete(self) -> Array:
        """Mask of the rows in which a feature is missing that other rows have."""
        return np.asarray(self.observed_counts < np.count_nonzero(self.columns.present))


class _GramAccumulator:
    """Sums `X @ X.T`. Blocks narrower than `width` are buffered into one call to BLAS."""

    def __init__(self, n_rows: int, width: int, rotation: Array | None) -> None:
        order = n_rows if rotation is None else rotation.shape[1]
        self.products = CrossProductSum((order, order))
        self._width, self._rotation = width, rotation
        self._buffer: Array | None = None
        self._offset = 0

    def add(self, columns: Array, scales: Array) -> None:
        """Add `columns * scales`. This may overwrite `columns`."""
        if scales.size == self._width:
            if (scales != 1).any():
                columns *= scales
            self._multiply(columns)
            return
        if self._buffer is None:
            self._buffer = np.empty_like(columns, scales.dtype, shape=(len(columns), self._width))
        if self._offset + scales.size > self._width:
            self.flush()
        np.multiply(columns, scales, out=self._buffer[:, self._offset : self._offset + scales.size])
        self._offset += scales.size

    def flush(self) -> None:
        """Add the buffered columns to `products`."""
        if self._buffer is not None and self._offset:
            self._multiply(self._buffer[:, : self._offset])
            self._offset = 0

    def _multiply(self, columns: Array) -> None:
        self.products.add(columns.T if self._rotation is None else columns.T @ self._rotation)


@dataclass(frozen=True)
class _GramReduction:
    """Fits and applies `steps` on each block, and sums the Gram matrix of the scaled columns.

    Missing values are filled with the mean, because a row can be classified only after all of its
    columns have been read.
    """

    criterion: ConvergenceCriterion
    steps: tuple[Step, ...]
    weights: Array
    sample_shape: tuple[int, ...]
    tile_width: int
    dtype: DType
    rotation: Array | None

    def describe_row(self, row: int) -> str:
        region = tuple(slice(0, size) for size in self.sample_shape)
        return Block(None, region=region).describe_row(row)

    def fold(self, blocks: Iterator[Block]) -> _GramState:
        n_rows, settings = self.weights.size, self.criterion.settings
        weights = None if (self.weights == 1).all() else self.weights
        accumulator = _GramAccumulator(n_rows, self.tile_width, self.rotation)
        observed_counts, first_missing = np.zeros(n_rows, np.int64), np.full(n_rows, _NO_MISSING)
        statistics, block_states, precision = [], [], 0.0
        for block in blocks:
            block = replace(block, weights=weights)
            block, states = fit_column_block(self.steps, block, self.dtype)
            block_states.append(states)
            assert block.columns is not None
            features, values = block.columns, to_dense(block.values)
            moments = self._compute_moments(values, weights, features)
            if settings.standardize:  # Otherwise the variances do not affect the matrix.
                precision = max(precision, moments.precision)

            missing_counts = np.zeros(values.shape[1], np.int64)
            observed_counts += np.count_nonzero(moments.present)
            if moments.observed_weights is not None or moments.n_dropped:
                mask = np.isnan(values) & moments.present
                observed_counts -= mask.sum(axis=1, dtype=np.int32)
                if settings.effective_missing != "mean":
                    missing_counts += np.count_nonzero(mask[self.weights > 0], axis=0)
                    indices = features.start + mask.argmax(axis=1)
                    np.minimum(first_missing, indices, out=first_missing, where=mask.any(axis=1))
            sums = (moments.mean, moments.mean_residual, moments.squares, moments.present)
            statistics.append(_ColumnStatistics(*sums, moments.feature_counts, missing_counts))

            if moments.present.any():
                with np.errstate(over="ignore", invalid="ignore"):
                    accumulator.add(*self._center_columns(values, weights, features, moments))
        with np.errstate(over="ignore", invalid="ignore"):
            accumulator.flush()
        return _GramState(
            precision=max(precision, accumulator.products.precision),
            matrix=accumulator.products.finalize(),
            columns=_concatenate_statistics(statistics),
            observed_counts=observed_counts,
            first_missing=first_missing,
            block_states=tuple(block_states),
        )

    @staticmethod
    def merge(left: _GramState, right: _GramState) -> _GramState:
        left_squares, right_squares = left.matrix.diagonal(), right.matrix.diagonal()
        return _GramState(
            left.matrix + right.matrix,
            merge_precisions(left.precision, left_squares, right.precision, right_squares),
            _concatenate_statistics([left.columns, right.columns]),
            left.observed_counts + right.observed_counts,
            np.minimum(left.first_missing, right.first_missing),
            left.block_states + right.block_states,
        )

    def _compute_moments(
        self, values: Array, weights: Array | None, features: slice
    ) -> CenteredMoments:
        accumulator = Accumulator(values.shape[1], "mean", self.dtype, diagonal_only=True)
        try:
            accumulator.add(values, weights, self.describe_row)
        except NonFiniteError as error:
            error.feature += features.start
            raise
        return accumulator.get_result()

    def _center_columns(
        self, values: Array, weights: Array | None, features: slice, moments: CenteredMoments
    ) -> tuple[Array, Array]:
        """Return the centered and weighted `values`, and the scale to apply to each column."""
        scaling = self.criterion.compute_scaling(moments.with_row_weights(self.weights), features)
        scaling = replace(scaling, missing="mean")
        [tile] = scaling.iter_tiles(values, self.dtype, self.weights, max_rows=len(values))
        centered = tile.to_centered()
        if weights is not None:
            centered *= np.sqrt(weights).astype(self.dtype)[:, None]
        return centered, scaling.multiplier.astype(self.dtype)


@dataclass(frozen=True)
class _ComponentReduction:
    """Computes `X.T @ left_vectors` for the centered and weighted rows X."""

    scaling: Scaling
    weights: Array
    left_vectors: Array
    dtype: DType

    def fold(self, blocks: Iterator[Block]) -> Array:
        left = (self.left_vectors.T * np.sqrt(self.weights)).astype(self.dtype)
        products = [np.empty((0, len(left)))]
        for block in blocks:
            assert block.columns is not None
            # Dropped rows have weight zero by now, so every missing value can be filled.
            scaling = replace(self.scaling.select_features(block.columns), missing="mean")
            product = np.zeros((len(left), block.values.shape[1]))
            for tile in scaling.iter_tiles(to_dense(block.values), self.dtype, self.weights):
                product += tile.premultiply(left[:, tile.rows])
            products.append(product.T)
        return np.concatenate(products)

    @staticmethod
    def merge(left: Array, right: Array) -> Array:
        return np.concatenate([left, right])


class GramSolver(Solver):
    """Accumulates the n x n Gram matrix in one pass, and computes the components in a second.

    Requires that about a dozen n x n matrices fit in `memory`, and that the input can be read
    repeatedly. An input that is stored by rows is rechunked to a temporary file.

    Equivalent to `scipy.linalg.eigh(X @ X.T)` for centered X, followed by `X.T @ vectors`.
    """

    reads_columns = True

    # `solve` initializes these.
    _columns: Dataset
    _tile_width: int
    _weights: Array  # zero for the rows that have been dropped
    _dropped_count = 0
    _missing_counts: Array | None = None

    @staticmethod
    def estimate_cost(workload: Workload) -> Cost:
        n, d, memory = workload.n_rows, workload.n_features, workload.settings.memory
        column_bytes = max(n, 1) * workload.dtype.itemsize
        width = max(1, min(d, min(_MAX_TILE_BYTES, memory // 32) // column_bytes))
        copy_count, read_bytes = 1, workload.block_bytes
        if workload.prepared.supports_regions:
            read = estimate_column_cost(workload.prepared, width, memory // _CHUNK_MEMORY_DIVISOR)
            copy_count, read_bytes = read.copy_count, read.block_bytes
        matrix_bytes, statistics_bytes = 8 * n * n, 128 * d
        tile_bytes = 3 * column_bytes * width
        component_bytes = _estimate_component_bytes(workload.component_count, d)
        product_flops = n * n * d * workload.flop_cost
        return Cost(
            passes=2 + copy_count,
            block_shape=(n, width),
            flops=product_flops + workload.estimate_eigen_flops(n) + 3 * workload.read_flops,
            worker_bytes=(tile_bytes if copy_count else read_bytes) + tile_bytes + 4 * matrix_bytes,
            shared_bytes=statistics_bytes + 4 * matrix_bytes + component_bytes / 2,
            solve_bytes=statistics_bytes
            + 2 * matrix_bytes
            + max(10 * matrix_bytes, component_bytes),
            setup_bytes=read_bytes,
        )

    @staticmethod
    def count_fused_steps(steps: Sequence[Step]) -> int:
        # A block of full columns is enough to fit a step that treats each feature separately.
        for count, step in enumerate(reversed(steps)):
            if step.requires_full_rows or step.selects_features:
                return count
        return len(steps)

    def solve(self) -> Solution:
        problem, schema = self.problem, self.problem.raw.schema
        rows = problem.prepare_rows(FLOAT64)
        if problem.pipeline.changes_values:
            # A temporary copy must not round the output of the steps.
            rows = replace(rows, schema=replace(rows.schema, dtype=FLOAT64))
        width = block_width = problem.plan.block_shape[1]
        if problem.fused_steps:
            blocks_per_tile = math.ceil(width * max(schema.n_rows, 1) / CACHE_ENTRIES)
            block_width = math.ceil(width / blocks_per_tile)
        self._tile_width = block_width * math.ceil(width / block_width)
        max_bytes = self.settings.memory // _CHUNK_MEMORY_DIVISOR
        with rechunk_to_columns(rows, width, self.engine, max_bytes) as columns:
            self._columns = columns.apply(SplitColumns(block_width))
            self._weights = np.ones(schema.n_rows) if schema.weights is None else schema.weights
            if schema.weight_column is not None:
                head = replace(columns, partitions=columns.partitions[:1])
                self._weights, *_ = self.engine.map(head, attrgetter("weights"), "Weights")
            return self._compute_components(super().solve())

    def solve_in_dtype(self, dtype: DType) -> Solution | None:
        if not self._weights.any():
            empty = CenteredMoments.create_empty(np.zeros(0, bool), True, "raise")
            self.criterion.check_moments(empty)
        reduction = self._create_reduction(dtype)
        gram = self.engine.reduce(self._columns, reduction, "Fitting")
        if self._drop_rows(gram, reduction):
            return self.solve_in_dtype(dtype)
        if dtype == FLOAT32 and not is_valid_precision(gram.precision):
            return None
        moments = self._build_moments(gram)
        self.criterion.check_moments(moments)
        scaling = self.criterion.compute_scaling(moments)
        solution = solve_matrix(gram.matrix, gram.precision, moments, scaling, self.criterion)
        states = []
        for index, step in enumerate(self.problem.fused_steps):
            states.append(concatenate_states(step, [block[index] for block in gram.block_states]))
        solution = replace(solution, states=tuple(states))
        if dtype == FLOAT32 and states:
            # Only fused steps compute in float32, and the components are not known yet.
            return self.add_float32_errors(solution, components=None)
        return solution

    def refine(self, solution: Solution) -> Solution:
        vectors = solution.spectrum.vectors
        reduction = self._create_reduction(FLOAT64, vectors)
        gram = self.engine.reduce(self._columns, reduction, "Refining")
        spectrum = decompose_graded(gram.matrix, gram.precision, len(vectors))
        return replace(solution, spectrum=spectrum.rotate(vectors))

    def _create_reduction(self, dtype: DType, rotation: Array | None = None) -> _GramReduction:
        steps, shape = self.problem.fused_steps, self.problem.raw.schema.samples.shape
        return _GramReduction(
            self.criterion, steps, self._weights, shape, self._tile_width, dtype, rotation
        )

    def _drop_rows(self, gram: _GramState, reduction: _GramReduction) -> bool:
        """Apply the missing-value policy by zeroing row weights. Return whether any changed."""
        missing, is_used = self.settings.effective_missing, self._weights > 0
        is_empty = is_used & (gram.observed_counts == 0)
        is_incomplete = is_used & ~is_empty & gram.is_incomplete
        if missing == "raise" and is_incomplete.any():
            row = int(is_incomplete.argmax())
            raise NonFiniteError(reduction.describe_row(row), int(gram.first_missing[row]))
        is_dropped = is_empty | is_incomplete if missing == "drop" else is_empty
        count = int(is_dropped.sum())
        if not count:
            return False
        logger.info("Reading the data again without %d rows that have missing values.", count)
        if self._missing_counts is None and missing == "drop":
            columns = gram.columns
            self._missing_counts = columns.present * (columns.missing_counts - is_empty.sum())
        self._dropped_count += count
        self._weights = np.where(is_dropped, 0, self._weights)
        return True

    def _build_moments(self, gram: _GramState) -> CenteredMoments:
        columns, has_missing = gram.columns, gram.is_incomplete[self._weights > 0].any()
        return replace(
            CenteredMoments.create_empty(columns.present, True, self.settings.effective_missing),
            shift=columns.mean,
            residual=columns.mean_residual,
            matrix=columns.squares,
            observed_weights=columns.observed_weights if has_missing else None,
            n_dropped=self._dropped_count,
            missing_counts=self._missing_counts,
        ).with_row_weights(self._weights)

    def _compute_components(self, solution: Solution) -> Solution:
        """Replace the left singular vectors in `solution` with the right ones, in one pass."""
        spectrum, scaling, schema = solution.spectrum, solution.scaling, self._columns.schema
        count = min(self.criterion.count_required(solution), int(spectrum.resolved.sum()))
        required_bytes = _estimate_component_bytes(count, schema.n_features)
        if required_bytes > self.settings.memory:
            raise MemoryError(
                f"n_components={self.settings.n_components!r} selects {count} components, which "
                f"need {required_bytes:,} bytes, but `memory` is {self.settings.memory:,} bytes. "
                "Raise `memory`, or request fewer components."
            )
        pipeline = FittedPipeline.from_steps(schema.features)
        for step, state in zip(self.problem.fused_steps, solution.states, strict=True):
            pipeline = pipeline.with_step(step, state)
        dtype = FLOAT32 if spectrum.is_float32 else FLOAT64
        weighted = replace(self._columns, schema=replace(schema, weights=self._weights))
        columns = pipeline.transform_dataset(weighted, dtype)

        values = spectrum.values[:count]
        left_vectors = spectrum.vectors[:, :count] / np.sqrt(values)
        reduction = _ComponentReduction(scaling, self._weights, left_vectors, dtype)
        vectors = self.engine.reduce(columns, reduction, "Components")
        products = vectors[find_low_weight_features(scaling)] * values
        vectors = vectors * scaling.multiplier[:, None]
        # Rounding mixes large components into small ones. Orthonormalization removes them again.
        vectors = vectors @ np.linalg.inv(np.linalg.cholesky(vectors.T @ vectors)).T
        scores = None
        if self._weights.all():
            scores = left_vectors * values / np.sqrt(self._weights)[:, None]
        spectrum = replace(spectrum, vectors=vectors)
        return replace(solution, spectrum=spectrum, low_weight_products=products, scores=scores)


def _estimate_component_bytes(count: int, n_features: int) -> int:
    """Estimate the memory of the components, with copies to concatenate and orthonormalize them."""
    return 4 * 8 * count * n_features


SOLVER = GramSolver
