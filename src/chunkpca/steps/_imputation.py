"""Internal steps that predict missing values from a fitted model. They are never saved."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chunkpca._data.block import Block
from chunkpca._math.arrays import FLOAT64, Array, Values
from chunkpca._math.decomposition import Decomposition
from chunkpca._math.kernels import get_kernels
from chunkpca._math.missing import NonFiniteError
from chunkpca._math.projection import ConditionalMean
from chunkpca.steps._base import State, Step, invert_nonzero
from chunkpca.steps._pipeline import FittedPipeline


def add_imputation(
    pipeline: FittedPipeline, model: Decomposition, policy: str, absent_mask: Array | None = None
) -> FittedPipeline:
    """Extend `pipeline` to predict absent features and, under "impute", all missing values."""
    has_absent = absent_mask is not None and absent_mask.any()
    if has_absent:
        pipeline = pipeline.add_feature_moments(model.scaling)
    if policy == "impute":
        pipeline = pipeline.with_step(Impute(model), {})
    return pipeline.with_step(PredictAbsent(model), {}) if has_absent else pipeline


@dataclass(frozen=True, eq=False)
class _PredictionStep(Step):
    model: Decomposition

    requires_full_rows = preserves_units = True

    @cached_property
    def _conditional_mean(self) -> ConditionalMean:
        return ConditionalMean(self.model)

    def propagate_absent_mask(self, absent_mask: Array) -> None:
        return None


class Impute(_PredictionStep):
    """Replace each missing value by its conditional mean given the rest of its row."""

    densifies = True

    def can_skip(self, block: Block) -> bool:
        kernels = get_kernels(block.values)
        if kernels.is_sparse:
            return kernels.supports_native_products()
        return not (np.isnan(kernels.entries) & self.model.scaling.present).any()

    def apply(self, block: Block, state: State) -> Values:
        scaling, values = self.model.scaling, block.values
        missing_mask = np.isnan(values) & scaling.present
        # A row without any observed value stays missing, and is dropped.
        missing_mask[missing_mask.sum(axis=1) == self.model.n_present_features] = False
        is_used = scaling.multiplier != 0
        rows = np.where(is_used, (values - scaling.origin) * scaling.multiplier, 0)
        self._conditional_mean.fill(rows, missing_mask)
        predicted = np.where(is_used, rows / scaling.multiplier + scaling.origin, scaling.mean)
        return np.where(missing_mask, predicted, values)


class PredictAbsent(_PredictionStep):
    """Replace absent features by their conditional mean. Other missing values count as the mean.

    One regression serves all rows, so sparse rows only gain an offset of rank k + 1.
    """

    accepts_offset = True

    def can_skip(self, block: Block) -> bool:
        return block.absent_mask is None

    def apply(self, block: Block, state: State) -> Values:
        scaling, absent_mask = self.model.scaling, block.absent_mask
        assert absent_mask is not None
        left = np.column_stack([self._infer_latent(block, absent_mask), np.ones(block.n_rows)])
        slopes = self._conditional_mean.factors.T * invert_nonzero(scaling.multiplier)
        intercept = np.where(scaling.multiplier, scaling.origin, scaling.mean)
        right = np.vstack([slopes, intercept])
        return get_kernels(block.values).replace_columns(absent_mask, left, right)

    def _infer_latent(self, block: Block, absent_mask: Array) -> Array:
        """Return the latent variables of each row, or NaN if it has no observed value."""
        absent_mask = absent_mask | ~self.model.scaling.present
        observed = np.flatnonzero(~absent_mask)
        values = get_kernels(block.values).select_columns(observed)
        scaling = replace(self.model.scaling.select_features(observed), missing="mean")
        regression = self._conditional_mean.compute_regression(absent_mask)
        matrix = scaling.multiplier[:, None] * regression
        latent = np.empty((block.n_rows, matrix.shape[1]))
        try:
            for tile in scaling.iter_tiles(values, FLOAT64):
                latent[tile.rows] = tile.multiply(matrix)
                if tile.missing is not None:
                    latent[tile.rows][~tile.missing.valid_rows] = np.nan
        except NonFiniteError as error:
            error.row = block.describe_row(int(error.row))
            error.feature = int(observed[int(error.feature)])
            raise
        return latent
