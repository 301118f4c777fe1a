"""Passes that several solvers share: moments and refinement."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._data.block import Block
from chunkpca._execution.checksum import create_changed_input_error
from chunkpca._execution.tasks import consume_blocks
from chunkpca._math.accumulator import Accumulator, compute_tile_rows
from chunkpca._math.arrays import FLOAT64, Array, DType
from chunkpca._math.eigen import decompose_graded
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.moments import CenteredMoments, merge_moments
from chunkpca._math.scaling import Scaling
from chunkpca._solvers.base import Problem
from chunkpca._solvers.convergence import Solution

# Rounding changes no variance between two passes by this fraction of the total.
_MAX_VARIANCE_CHANGE = 1e-3


@dataclass(frozen=True)
class MomentsReduction:
    """Computes the mean and the centered cross-products, or only their diagonal."""

    n_features: int
    missing: MissingPolicy
    dtype: DType = FLOAT64
    diagonal_only: bool = False

    merge = staticmethod(merge_moments)

    def fold(self, blocks: Iterator[Block]) -> CenteredMoments:
        accumulator = Accumulator(self.n_features, self.missing, self.dtype, self.diagonal_only)

        def seed_dither(block: Block) -> Block:
            # A seed from the position gives identical blocks independent rounding errors.
            if block.region is not None:
                accumulator.seed([span.start for span in block.region])
            return block

        def add_block(block: Block) -> None:
            accumulator.add(block.values, block.weights, block.describe_row)

        consume_blocks(map(seed_dither, blocks), add_block)
        return accumulator.get_result()


@dataclass(frozen=True)
class _RotatedMomentsReduction:
    """Computes the moments of `(X - scaling.origin) @ rotation` in float64."""

    scaling: Scaling
    rotation: Array

    merge = staticmethod(merge_moments)

    def fold(self, blocks: Iterator[Block]) -> CenteredMoments:
        n_features, width = self.rotation.shape
        max_rows = compute_tile_rows(n_features, FLOAT64, diagonal_only=width < n_features / 2)
        accumulator = Accumulator(width)

        def add_block(block: Block) -> None:
            for tile in self.scaling.iter_tiles(block.values, FLOAT64, block.weights, max_rows):
                weights = tile.get_weights(block.weights)
                accumulator.add(tile.multiply(self.rotation), weights, block.describe_row)

        consume_blocks(blocks, add_block)
        return accumulator.get_result()


def refine_by_rotation(problem: Problem, solution: Solution) -> Solution:
    """Solve again within the span of the solution's vectors, from a pass over the rotated rows.

    Each direction becomes a feature, whose sums are accurate relative to its own magnitude. The
    result is as accurate as an SVD of the data.
    """
    scaling, previous = solution.scaling, solution.spectrum
    reduction = _RotatedMomentsReduction(scaling, scaling.multiplier[:, None] * previous.vectors)
    moments = problem.engine.reduce(problem.prepare_rows(FLOAT64), reduction, "Refining")
    matrix = moments.matrix if scaling.center else moments.compute_uncentered()
    # A fit that planned one pass has no checksum, so compare the results of the two passes.
    changes = np.abs(matrix.diagonal() - previous.values[: len(matrix)])
    has_changed = (changes > _MAX_VARIANCE_CHANGE * previous.total).any()
    if has_changed or moments.n_rows != solution.moments.n_rows:
        raise create_changed_input_error()
    spectrum = decompose_graded(matrix, moments.precision, len(previous.vectors))
    if problem.criterion.settings.standardize:
        # The scales come from the previous pass, and keep its rounding errors.
        spectrum = spectrum.add_errors(solution.moments.precision * spectrum.values)
    spectrum = replace(spectrum.rotate(previous.vectors), total=previous.total)
    return replace(solution, spectrum=spectrum)
