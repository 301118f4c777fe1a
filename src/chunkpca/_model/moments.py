"""`moments` and `Moments`: the exact count, mean and covariance, computed in one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import label_feature_errors
from chunkpca._data.schema import Alignment
from chunkpca._execution.resources import ProgressOption
from chunkpca._io.opening import open_dataset
from chunkpca._io.weights import attach_sample_weights
from chunkpca._math.arrays import Array
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.moments import CenteredMoments, merge_moments
from chunkpca._model.model import align_pipelines
from chunkpca._model.serialization import load_moments, save_moments
from chunkpca._solvers.convergence import check_component_count
from chunkpca._solvers.fit import accumulate_moments
from chunkpca._solvers.settings import Settings, parse_settings
from chunkpca._storage.location import Location, PathLike
from chunkpca.steps._base import Step
from chunkpca.steps._pipeline import FittedPipeline, get_covariate_names, reject_trainable_steps


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The count, mean and covariance of a set of rows.

    `moments` returns this immutable type, and `PCA.fit` accepts it. The statistics of a feature
    that is missing in all rows are NaN.

    `a + b` covers the rows of both operands, which must have the same features, steps and
    `missing`. Named features may be in different orders. The sum has the feature order and the
    source options of `a`.
    """

    centered_moments: CenteredMoments
    pipeline: FittedPipeline

    @property
    def count(self) -> int | float:
        """The number of rows, or the sum of their weights."""
        weight = self.centered_moments.weight
        return int(weight) if weight.is_integer() else weight

    @property
    def mean(self) -> Array:
        """The mean of each feature, of shape (n_features,)."""
        return np.where(self.centered_moments.present, self.centered_moments.mean, np.nan)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the prepared features, or None if they have none."""
        return self.pipeline.features.names

    @property
    def precision(self) -> float:
        """The estimated rounding error of a covariance, relative to both standard deviations."""
        return self.centered_moments.precision

    def covariance(self, ddof: int = 1) -> Array:
        """Return the covariance matrix.

        Parameters
        ----------
        ddof : int, default 1
            The delta degrees of freedom: the divisor is `count - ddof`.

        Returns
        -------
        array of shape (n_features, n_features)
            The covariances.
        """
        matrix, present = self.centered_moments.matrix, self.centered_moments.present
        divisor = self.centered_moments.compute_divisor(ddof)
        if divisor <= 0:
            raise ValueError(f"A covariance with ddof={ddof} needs more than {self.count} row(s).")
        return np.where(present[:, None] & present, (matrix + matrix.T) / (2 * divisor), np.nan)

    def correlation(self) -> Array:
        """Return the Pearson correlation matrix.

        Returns
        -------
        array of shape (n_features, n_features)
            The correlations, which are NaN for a constant feature.
        """
        covariance = self.covariance()
        variances = covariance.diagonal()
        stds = np.sqrt(np.where(variances > 0, variances, np.nan))
        correlation: Array = np.clip(covariance / (stds[:, None] * stds), -1, 1)
        np.fill_diagonal(correlation, stds / stds)
        return correlation

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        try:
            alignment = _align_operands(self, other)
        except ValueError as error:
            raise ValueError(f"These moments cannot be added: {error}") from None
        pipeline = self.pipeline
        if other.feature_names and not self.feature_names:
            pipeline = other.pipeline
        aligned = _reindex_moments(other.centered_moments, alignment)
        with label_feature_errors(pipeline.features):
            return Moments(merge_moments(self.centered_moments, aligned), pipeline)

    def __radd__(self, other: int) -> "Moments":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, n_features={self.pipeline.features.size})"

    def save(self, path: PathLike, storage_options: Mapping[str, object] | None = None) -> None:
        """Write the moments to an `.npz` file that contains no pickle.

        Parameters
        ----------
        path : path or URL
            The file to write. An existing file is replaced only if it is a moments file.
        storage_options : dict, optional
            Passed to fsspec, for URLs.
        """
        save_moments(self.centered_moments, self.pipeline, path, storage_options)

    @classmethod
    def load(
        cls, path: PathLike | Location, storage_options: Mapping[str, object] | None = None
    ) -> "Moments":
        """Read moments from a file.

        Parameters
        ----------
        path : path or URL
            A file that `save` wrote, in this release or an earlier one.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        Moments
            The stored moments.
        """
        return cls(*load_moments(path, storage_options))


def _align_operands(left: Moments, right: Moments) -> Alignment:
    """Align the prepared features of two summands, or raise ValueError if they are incompatible."""
    pipelines = left.pipeline, right.pipeline
    if left.pipeline.steps != right.pipeline.steps:
        raise ValueError(
            f"one has the steps {list(left.pipeline.steps)} and the other has "
            f"{list(right.pipeline.steps)}."
        )
    reject_trainable_steps(left.pipeline.steps, "adding moments", "Call fit on all the rows.")
    names = "the first operand", "the second operand"
    # A step such as Normalize also depends on the input features that a later step drops.
    left_input, right_input = (FittedPipeline.from_steps(p.input_features) for p in pipelines)
    align_pipelines(left_input, right_input, *names)
    alignment = align_pipelines(*pipelines, *names)
    if left.centered_moments.missing != right.centered_moments.missing:
        raise ValueError(
            f"one has missing={left.centered_moments.missing!r} and the other has "
            f"missing={right.centered_moments.missing!r}."
        )
    return alignment


def _reindex_moments(moments: CenteredMoments, alignment: Alignment) -> CenteredMoments:
    """Return `moments` in the expected feature order, with each recoded feature x as 2 - x."""
    if alignment.is_identity:
        return moments
    index, is_recoded = alignment.index, alignment.is_recoded
    signs = np.where(is_recoded, -1.0, 1.0)

    def reindex_matrix(matrix: Array | None, factor: Array | float) -> Array | None:
        return None if matrix is None else matrix[np.ix_(index, index)] * factor

    return replace(
        moments,
        shift=moments.shift[index] * signs + 2 * (is_recoded & moments.present[index]),
        residual=moments.residual[index] * signs,
        matrix=moments.matrix[np.ix_(index, index)] * np.outer(signs, signs),
        present=moments.present[index],
        observed_sums=reindex_matrix(moments.observed_sums, signs[:, None]),
        observed_weights=reindex_matrix(moments.observed_weights, 1.0),
        rounding_statistics=None,  # `precision` still bounds the rounding error.
        missing_counts=None if moments.missing_counts is None else moments.missing_counts[index],
    )


def moments(
    X: object,
    sample_weight: object = None,
    *,
    prepare: Sequence[Step] | None = None,
    missing: MissingPolicy = "raise",
    memory: str | int = "auto",
    n_jobs: int | None = None,
    progress: ProgressOption = "auto",
    checkpoint: PathLike | None = None,
) -> Moments:
    """Compute the exact count, mean and covariance in one pass, always in float64.

    Parameters
    ----------
    X : data of shape (n_samples, n_features)
        The rows, in any form that `PCA.fit` reads.
    sample_weight, checkpoint
        As in `PCA.fit`.
    prepare : list of steps, optional
        As in `PCA`, but only steps that need no pass over the data.
    missing : {"raise", "drop", "mean"}, default "raise"
        As in `PCA`.
    memory, n_jobs, progress
        As in `PCA`.

    Returns
    -------
    Moments
        The moments of the prepared rows. Add others to them, or pass them to `PCA.fit`.

    Examples
    --------
    >>> from chunkpca import moments
    >>> total = moments([[1, 2], [3, 4]]) + moments([[5, 9]])
    >>> total.count, total.mean
    (3, array([3., 5.]))
    """
    settings = parse_settings(
        prepare=prepare, missing=missing, memory=memory, n_jobs=n_jobs, progress=progress
    )
    return compute_moments(X, settings, sample_weight, checkpoint)


def compute_moments(
    X: object, settings: Settings, sample_weight: object, checkpoint: PathLike | None = None
) -> Moments:
    """Compute the moments of `X` after the steps of `settings`."""
    return accumulate_input(open_moments_input(X, settings, sample_weight), settings, checkpoint)


def open_moments_input(X: object, settings: Settings, sample_weight: object) -> Dataset:
    """Open `X` with its weights, or raise ValueError if `settings` need several passes."""
    reject_imputation(settings)
    remedy = "Call fit instead of moments or partial_fit."
    reject_trainable_steps(settings.prepare, "a single pass", remedy)
    dataset = open_dataset(X, covariate_names=get_covariate_names(settings.prepare))
    return attach_sample_weights(dataset, sample_weight)


def accumulate_input(
    dataset: Dataset, settings: Settings, checkpoint: PathLike | None = None
) -> Moments:
    """Apply the steps of `settings` to the raw `dataset`, and accumulate its moments."""
    pipeline = FittedPipeline.from_steps(dataset.schema.features, settings.prepare)
    pipeline = replace(pipeline, source_options=dataset.schema.source_options)
    check_component_count(settings.n_components, None, pipeline.features.size)
    prepared = pipeline.transform_dataset(dataset)
    return Moments(accumulate_moments(prepared, settings, checkpoint), pipeline)


def reject_imputation(settings: Settings) -> None:
    """Raise ValueError under missing="impute", which a single pass does not support."""
    if settings.missing == "impute":
        raise ValueError(
            "missing='impute' needs many passes over all rows, which moments and partial_fit do "
            "not allow. Call fit, or use missing='mean' or missing='drop'."
        )
