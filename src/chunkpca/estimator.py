"""`PCA`: the public estimator, which follows scikit-learn's conventions."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from chunkpca._data.options import Source
from chunkpca._execution.resources import ProgressOption, Resources
from chunkpca._io.detection import buffer_pipes, is_readable_once
from chunkpca._io.opening import NON_STRING_LABELS
from chunkpca._io.targets import TargetLike
from chunkpca._math.arrays import Array
from chunkpca._math.control_limits import compute_q_limit, compute_t2_limit
from chunkpca._math.decomposition import Decomposition, LoadingKind
from chunkpca._math.eigen import NComponents
from chunkpca._math.scaling import Standardize
from chunkpca._model import fitting, serialization
from chunkpca._model.export import Summary, annotate_anndata, label_loadings
from chunkpca._model.model import Model
from chunkpca._model.moments import Moments
from chunkpca._model.transform import Transformer, is_instance
from chunkpca._solvers.base import Plan
from chunkpca._solvers.settings import (
    PARAMETER_NAMES,
    MissingOption,
    Settings,
    SolverName,
    parse_settings,
)
from chunkpca._storage.location import PathLike

if TYPE_CHECKING:
    from anndata import AnnData

Result: TypeAlias = Any
"""An array, a frame or an xarray object, in memory or lazy, or an iterator of these."""

# Guards the merge in `partial_fit`. Threads read their rows outside of it.
_UPDATE_LOCK = threading.Lock()


class _SetOutputBase(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    def transform(self, X: object, scores: Array) -> Result:
        """Return `scores`. scikit-learn wraps this method to convert them for `set_output`."""
        return scores


class PCA(_SetOutputBase):
    """Exact principal component analysis of data of any size.

    Rows are read with the options of `source`, transformed by the steps of `prepare`, and then
    centered, standardized and weighted, in that order.

    Parameters
    ----------
    n_components : int, float, {"mle", "parallel"} or None, default None
        The number of components; or the fraction of the variance that they must exceed; or "mle"
        for Minka's estimate; or "parallel" for Horn's parallel analysis, which may select none.
        None keeps all components.
    prepare : list of steps, optional
        Preprocessing steps from `chunkpca.steps`. They are part of the fitted model, so every
        method takes raw data.
    center : bool, default True
        Whether to subtract the mean of each feature.
    standardize : bool or "sample", default False
        Whether to divide each feature by its standard deviation. True uses the divisor n, as
        `StandardScaler` does, and "sample" uses n - 1, as R's `prcomp(scale. = TRUE)` does.
        Constant features are not scaled.
    whiten : bool, default False
        Whether to scale the scores to unit variance.
    unit_length : bool, default False
        Whether to scale each row of scores to unit norm, as the last operation. A row of zeros
        stays zero.
    feature_weight : array-like or "coslat", optional
        A factor for each feature, applied after standardizing: an array, a labelled array, or
        "coslat" for the square root of the cosine of the latitude.
    missing : {"raise", "drop", "mean", "impute"}, default "raise"
        The policy for missing values: raise an error, drop the row, substitute the mean of the
        feature, or predict the value from the rest of the row. Rows and features that are entirely
        missing are always excluded.
    min_overlap : float, default 0.5
        The minimum fraction of the model's features, after feature selection, that new data must
        have under "mean" and "impute". It can be changed after the fit, with `set_params`.
    solver : {"auto", "covariance", "gram", "krylov"}, default "auto"
        The algorithm. It affects time and memory, but the results agree to within `rtol`.
    rtol : float, optional
        The relative tolerance for each variance. The default is 1e-5 for float32 and float16
        input, and 1e-9 otherwise.
    memory : str or int, default "auto"
        The limit on working memory, such as "2GB" or a number of bytes. "auto" is half of the
        memory that is available to the process.
    n_jobs : int, optional
        The number of threads, by default one per usable core. Results are bitwise identical for
        any number.
    progress : bool or "auto", default "auto"
        Whether to show a progress bar. "auto" shows one in a terminal or a notebook, after half a
        second.

    Attributes
    ----------
    components_ : array of shape (n_components_, n_features)
        One unit vector per component, over the features after any steps, and NaN for a feature
        that is missing in all rows. Except after `rotate(to=...)`, they are sorted by variance
        and their largest loading is positive. All numeric attributes are float64.
    explained_variance_ : array of shape (n_components_,)
        The variance that each component explains, with divisor n - 1.
    explained_variance_ratio_ : array of shape (n_components_,)
        The fraction of the total variance that each component explains.
    singular_values_ : array of shape (n_components_,)
        The square root of n - 1 times each variance.
    error_ : array of shape (n_components_,)
        The estimated relative rounding error of each variance.
    mean_ : array of shape (n_features,)
        The value that is subtracted from each feature after any steps. Zero if `center` is False.
    scale_ : array of shape (n_features,)
        The value that each feature is divided by.
    var_ : array of shape (n_features,)
        The variance of each feature, with divisor n.
    noise_variance_ : float
        The mean of the discarded variances.
    rank_ : int
        The number of variances that are distinguishable from zero. It is a lower bound if only
        the leading variances were computed.
    moments_ : Moments
        The moments of the fitted rows. Access raises an AttributeError unless the covariance
        solver was used, and also under `missing="impute"` and after `save(moments=False)`.
    n_components_ : int
        The number of components that were kept.
    n_samples_, n_samples_seen_ : int
        The number of fitted rows, each counted as often as its weight.
    n_features_in_ : int
        The number of features of the raw input.
    feature_names_in_ : array of shape (n_features_in_,)
        The names of the features of the raw input. Defined only if it had names.
    solver_ : str
        The solver that was used.
    n_passes_ : int
        The number of passes over the data in the last fit.

    Examples
    --------
    >>> import numpy as np
    >>> from chunkpca import PCA
    >>> X = np.array([[2.0, 0], [-2, 0], [0, 1], [0, -1]])
    >>> pca = PCA(1).fit(X)
    >>> pca.explained_variance_ratio_
    array([0.8])
    >>> pca.transform([[3, 7]])
    array([[3.]])
    """

    _state: fitting.FittedState

    def __init__(
        self,
        n_components: NComponents = None,
        *,
        prepare: Sequence[object] | None = None,
        center: bool = True,
        standardize: Standardize = False,
        whiten: bool = False,
        unit_length: bool = False,
        feature_weight: ArrayLike | None = None,
        missing: MissingOption = "raise",
        min_overlap: float = 0.5,
        solver: SolverName | Literal["auto"] = "auto",
        rtol: float | None = None,
        memory: str | int = "auto",
        n_jobs: int | None = None,
        progress: ProgressOption = "auto",
    ) -> None:
        self.n_components = n_components
        self.prepare = prepare
        self.center = center
        self.standardize = standardize
        self.whiten = whiten
        self.unit_length = unit_length
        self.feature_weight = feature_weight
        self.missing = missing
        self.min_overlap = min_overlap
        self.solver = solver
        self.rtol = rtol
        self.memory = memory
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(
        self,
        X: object,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Fit the model. If the call fails, the estimator is unchanged.

        Parameters
        ----------
        X : data of shape (n_samples, n_features)
            Any of these:

            - an array: NumPy, SciPy sparse, dask, zarr, h5py, xarray, or any sliceable object;
            - a table: pandas, polars, Arrow or dask; or an AnnData;
            - a path, URL, directory or glob, such as of CSV, Parquet, npy, zarr, NetCDF, HDF5,
              h5ad or GeoTIFF files;
            - a list of inputs, whose rows are concatenated;
            - an iterator of blocks of rows, or a callable that returns one;
            - `source(...)` around any of those, to select variables, columns or axes;
            - a `Moments`.
        y : ignored
            Accepted for compatibility with scikit-learn's pipelines.
        sample_weight : array-like of shape (n_samples,), or path, optional
            The weight of each row. An integer weight is equivalent to repeating the row.
        checkpoint : path, optional
            A file that progress is saved to, and that the same call resumes from. It is removed
            when the fit completes.

        Returns
        -------
        PCA
            This estimator.
        """
        self._state = fitting.fit_model(X, self._get_settings(), sample_weight, checkpoint)
        return self

    def partial_fit(
        self, X: object, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to the model. The result equals that of `fit` on all rows.

        The components are computed when they are first used. Rows can also be added after `fit`
        and `load`, if the model has `moments_` and is neither rotated nor truncated.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. After the first call, `X` must have all features of the model.

        Returns
        -------
        PCA
            This estimator.
        """
        settings = self._get_settings()
        self._check_feature_names(X)
        increment = fitting.read_increment(vars(self).get("_state"), X, settings, sample_weight)
        with _UPDATE_LOCK:
            self._state = fitting.add_increment(vars(self).get("_state"), increment, settings)
        return self

    def plan(self, X: object) -> Plan:
        """Return the execution plan of `fit(X)`, from the metadata of `X` alone.

        Parameters
        ----------
        X : data of shape (n_samples, n_features)
            As in `fit`, but not an iterator.

        Returns
        -------
        Plan
            The solver, passes, block shape, workers and peak memory.
        """
        if is_readable_once(X):
            raise ValueError(
                "Planning would consume a block of the iterator. Pass a callable that returns it."
            )
        return fitting.plan_fit(X, self._get_settings())

    def fit_transform(
        self,
        X: object,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        checkpoint: PathLike | None = None,
        out: TargetLike | None = None,
        overwrite: bool = False,
    ) -> Result:
        """Fit the model, and return the scores of the same rows.

        Parameters
        ----------
        X, y, sample_weight, checkpoint
            As in `fit`. `X` is read again, so it cannot be an iterator or a `Moments`.
        out, overwrite
            As in `transform`. They are validated before the fit.

        Returns
        -------
        scores of shape (n_samples, n_components_)
            As in `transform`.
        """
        if is_readable_once(X) or isinstance(X, Moments):
            raise ValueError(
                "fit_transform reads the rows twice, which an iterator or a Moments does not "
                "allow. Pass a callable that returns a fresh iterator, or call fit and transform."
            )
        X, settings = buffer_pipes(X), self._get_settings()
        if out is not None:
            dataset = fitting.open_fit_input(X, settings, passthrough=True)
            fitting.check_scores_target(dataset, sample_weight, out, overwrite)
        self._state, scores = fitting.fit_with_scores(X, settings, sample_weight, checkpoint)
        return self._wrap_output(X, self._create_transformer(out, overwrite).transform(X, scores))

    def transform(  # type: ignore[override]
        self,
        X: object,
        *,
        out: TargetLike | None = None,
        overwrite: bool = False,
        missing: MissingOption | None = None,
    ) -> Result:
        """Project rows onto the components.

        Parameters
        ----------
        X : data of shape (n_samples, n_features_in_)
            Raw rows, in any form that `fit` reads. The options of `source` that defined the fitted
            features, such as `variable` and `nodata`, apply by default.
        out : path or target, optional
            If given, the result is streamed to it, and is returned as a lazy object.
        overwrite : bool, default False
            Whether `out` may replace an earlier result.
        missing : {"raise", "drop", "mean", "impute"}, optional
            The policy for missing values in this call. Under "mean" and "impute", a named feature
            that is absent from `X` is predicted from the other features, subject to `min_overlap`.

        Returns
        -------
        scores of shape (n_samples, n_components_)
            In memory for input in memory, lazy for stored or lazy input, and an iterator for an
            iterator. Rows keep their labels and axes, and a dropped row is NaN. The dtype is
            float32 for float32 and float16 input, and float64 otherwise. `set_output` applies if
            the result is a NumPy array.
        """
        transformer = self._create_transformer(out, overwrite, missing)
        self._check_feature_names(X, missing)
        return self._wrap_output(X, transformer.transform(X))

    def inverse_transform(
        self, X: object, *, out: TargetLike | None = None, overwrite: bool = False
    ) -> Result:
        """Map scores back to the features. The steps of `prepare` are not inverted.

        Parameters
        ----------
        X : scores of shape (n_samples, n_components_)
            If they have the labels that `transform` assigns, any subset of the components is valid.
        out, overwrite
            As in `transform`.

        Returns
        -------
        rows of shape (n_samples, n_features)
            In the units and shape of the prepared features. In memory, lazy or an iterator, as in
            `transform`.
        """
        return self._create_transformer(out, overwrite).inverse_transform(X)

    def reconstruct(
        self,
        X: object,
        *,
        out: TargetLike | None = None,
        overwrite: bool = False,
        missing: MissingOption | None = None,
    ) -> Result:
        """Denoise rows: project them onto the components, and map them back to the features.

        Parameters
        ----------
        X, out, overwrite, missing
            As in `transform`.

        Returns
        -------
        rows of shape (n_samples, n_features)
            As in `inverse_transform`: the steps of `prepare` are applied and not inverted.
        """
        transformer = self._create_transformer(out, overwrite, missing)
        self._check_feature_names(X, missing)
        return transformer.reconstruct(X)

    def outliers(
        self,
        X: object,
        *,
        out: TargetLike | None = None,
        overwrite: bool = False,
        missing: MissingOption | None = None,
    ) -> Result:
        """Compute two outlier statistics for each row, to compare with `control_limits`.

        Parameters
        ----------
        X, out, overwrite, missing
            As in `transform`.

        Returns
        -------
        statistics of shape (n_samples, 2)
            Hotelling's T², the squared Mahalanobis distance within the principal subspace, and Q,
            the squared distance from it. In memory, lazy or an iterator, as in `transform`.
        """
        transformer = self._create_transformer(out, overwrite, missing)
        self._check_feature_names(X, missing)
        return transformer.outliers(X)

    def annotate(self, adata: "AnnData | Source", *, missing: MissingOption | None = None) -> None:
        """Set `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`, as `scanpy.pp.pca` does.

        `varm["PCs"]` covers all genes, and is zero for those that the model does not use.

        Parameters
        ----------
        adata : AnnData or source
            Raw cells, in memory or backed. The fitted layer is read, unless `source(adata,
            variable=...)` names another. "X" names the main matrix.
        missing
            As in `transform`.
        """
        annotate_anndata(self._create_transformer(missing=missing), adata)

    def score_samples(self, X: object) -> Result:
        """Compute the log-likelihood of each row under probabilistic PCA, after any scaling.

        Parameters
        ----------
        X
            As in `transform`.

        Returns
        -------
        log-likelihoods of shape (n_samples,)
            In memory, lazy or an iterator, as in `transform`.
        """
        self._check_feature_names(X)
        return self._create_transformer().score_samples(X)

    def score(self, X: object, y: object = None) -> float:
        """Compute the mean of `score_samples` over the rows that are not dropped.

        Parameters
        ----------
        X
            As in `transform`.
        y : ignored
            Accepted for compatibility with scikit-learn's pipelines.

        Returns
        -------
        float
            The mean log-likelihood.
        """
        self._check_feature_names(X)
        return self._create_transformer().score(X)

    def truncate(self, k: int) -> Self:
        """Keep the leading components, without reading the data again.

        Parameters
        ----------
        k : int
            The number of components to keep.

        Returns
        -------
        PCA
            A new fitted estimator. It equals a fit with `n_components=k`, except under
            `missing="impute"`, where the imputed values depend on the number of components.
        """
        truncated = self._clone_with_model(self.model_.truncate(k))
        truncated.n_components = k
        return truncated

    def rotate(self, method: Literal["varimax"] | None = None, *, to: "PCA | None" = None) -> Self:
        """Rotate the components within the subspace that they span.

        `reconstruct` and `outliers` do not change. A second rotation replaces the first.

        Parameters
        ----------
        method : "varimax", optional
            Make each component load on few features. This is the default without `to`. It uses
            Kaiser normalization on loadings scaled by their standard deviations, and sorts the
            result by variance. The scores stay uncorrelated, so the components are not orthogonal.
        to : PCA, optional
            Match the scores of this model as closely as possible (orthogonal Procrustes). It must
            have the same features and number of components. If either model is centered, the scores
            are also translated. Distances between rows are preserved, so the result can be used
            with a search index of that model's scores.

        Returns
        -------
        PCA
            A new fitted estimator.

        Examples
        --------
        >>> import numpy as np
        >>> from chunkpca import PCA
        >>> X = np.random.default_rng(0).random((500, 4))
        >>> old = PCA(4).fit(X[:400])
        >>> new = PCA(4).fit(X).rotate(to=old)
        >>> np.allclose(new.transform(X), old.transform(X))
        True
        """
        if to is not None and not isinstance(to, PCA):
            raise TypeError(f"`to` must be a fitted PCA; got {type(to).__name__}.")
        return self._clone_with_model(self.model_.rotate(method, None if to is None else to.model_))

    def summary(self, n_effective: float | None = None) -> Summary:
        """Return the variance table.

        Parameters
        ----------
        n_effective : float, optional
            The number of independent rows, for the sampling error. Pass it if the rows are
            autocorrelated, as in a time series. The default is `n_samples_`.

        Returns
        -------
        Summary
            The columns "variance", "ratio", "cumulative", "error" and "sampling", each of shape
            (n_components_,). It prints as a table, and `to_pandas()` converts it to a DataFrame.
        """
        return Summary(self._decomposition, n_effective)

    def loadings(self, kind: LoadingKind = "unit") -> Result:
        """Return the loading of each feature on each component, with the labels of the features.

        Parameters
        ----------
        kind : {"unit", "regression", "correlation", "contribution"}, default "unit"
            - "unit": `components_`, which have unit norm after any scaling and weights.
            - "regression": the change of the feature, in its units, per standard deviation of
              the score. It is also valid for a feature whose weight is zero.
            - "correlation": between the feature and the score. NaN for a constant feature.
            - "contribution": the squared unit loading, in percent.

        Returns
        -------
        DataFrame, DataArray, Dataset or array
            A DataFrame of features by components if the features have names. A DataArray with the
            input's coordinates if its axes have names, or a Dataset for several variables.
            Otherwise an array of shape (n_components_, *feature_shape).

        Examples
        --------
        >>> from chunkpca import PCA
        >>> PCA(1, standardize=True).fit([[1, 10], [2, 20], [3, 30]]).loadings("regression")
        array([[ 1., 10.]])
        """
        return label_loadings(self.model_, kind)

    def affine(self) -> tuple[Array, Array]:
        """Return the projection as a matrix and a bias, for use in other software.

        For rows `X` after any steps, the scores are `X @ W.T + b`, before `unit_length`.

        Returns
        -------
        W : array of shape (n_components_, n_features)
            The matrix.
        b : array of shape (n_components_,)
            The bias.
        """
        return self._decomposition.compute_affine()

    def control_limits(self, alpha: float = 0.01) -> tuple[float, float]:
        """Return the control limits for the two columns of `outliers`.

        Parameters
        ----------
        alpha : float, default 0.01
            The probability that a new Gaussian row exceeds each limit.

        Returns
        -------
        t2, q : float
            The limits of T² and of Q.
        """
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1; got {alpha!r}.")
        decomposition = self._decomposition
        return compute_t2_limit(decomposition, alpha), compute_q_limit(decomposition, alpha)

    def get_covariance(self) -> Array:
        """Compute the covariance matrix under probabilistic PCA, after any scaling.

        Returns
        -------
        array of shape (n_features, n_features)
            The covariance matrix.
        """
        return self._decomposition.compute_covariance()

    def get_precision(self) -> Array:
        """Compute the precision matrix under probabilistic PCA, after any scaling.

        Returns
        -------
        array of shape (n_features, n_features)
            The inverse of `get_covariance()`, or its pseudo-inverse if it is singular.
        """
        return self._decomposition.compute_covariance(inverse=True)

    def save(
        self,
        path: PathLike,
        moments: bool = True,
        *,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        """Write the model to an `.npz` file that contains no pickle.

        Parameters
        ----------
        path : path or URL
            The file to write. An existing file is replaced only if it is a model file.
        moments : bool, default True
            Whether to include the covariance. Without it the file is small, but the loaded model
            does not support `partial_fit`.
        storage_options : dict, optional
            Passed to fsspec, for URLs.
        """
        serialization.save_model(self.model_, path, moments, storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: Mapping[str, object] | None = None) -> Self:
        """Read a model from a file.

        Parameters
        ----------
        path : path or URL
            A file that `save` wrote, in this release or an earlier one.
        storage_options : dict, optional
            Passed to fsspec, for URLs.

        Returns
        -------
        PCA
            The fitted estimator.
        """
        model = serialization.load_model(path, storage_options)
        names = set(PARAMETER_NAMES) - {field.name for field in fields(Resources)}
        pca = cls(**{name: getattr(model.settings, name) for name in names})
        pca.prepare, pca._state = list(model.settings.prepare) or None, model
        return pca

    # The class docstring documents the fitted attributes.

    @property
    def model_(self) -> Model:
        state = self._get_state()
        model = state if isinstance(state, Model) else state.model
        return model.with_min_overlap(self.min_overlap)

    @property
    def components_(self) -> Array:
        return self._mask_empty_features(self._decomposition.directions)

    @property
    def explained_variance_(self) -> Array:
        return self._decomposition.explained_variances.copy()

    @property
    def explained_variance_ratio_(self) -> Array:
        return self._decomposition.variance_ratios

    @property
    def singular_values_(self) -> Array:
        return self._decomposition.singular_values

    @property
    def error_(self) -> Array:
        return self._decomposition.explained_errors.copy()

    @property
    def mean_(self) -> Array:
        return self._mask_empty_features(self._decomposition.scaling.origin)

    @property
    def scale_(self) -> Array:
        return self._mask_empty_features(self._decomposition.scaling.scale)

    @property
    def var_(self) -> Array:
        return self._mask_empty_features(self._decomposition.scaling.std**2)

    @property
    def noise_variance_(self) -> float:
        return self._decomposition.noise_variance

    @property
    def rank_(self) -> int:
        return self._decomposition.rank

    @property
    def n_components_(self) -> int:
        return self._decomposition.variances.size

    @property
    def n_samples_(self) -> int:
        return self._decomposition.n_samples

    @property
    def n_features_in_(self) -> int:
        return self._get_state().pipeline.input_features.size

    @property
    def feature_names_in_(self) -> Array:
        pipeline = self._get_state().pipeline
        names = pipeline.input_features.names
        if names is None or pipeline.source_options.get(NON_STRING_LABELS):
            raise AttributeError("The input had no feature names.")
        return np.array(names, dtype=object)

    @property
    def moments_(self) -> Moments:
        state = self._get_state()
        return fitting.get_model_moments(state) if isinstance(state, Model) else state.moments

    @property
    def solver_(self) -> SolverName:
        return self.model_.solver

    @property
    def n_passes_(self) -> int:
        return self.model_.n_passes

    n_samples_seen_ = n_samples_
    _n_features_out = n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _decomposition(self) -> Decomposition:
        return self.model_.decomposition

    def _get_state(self) -> fitting.FittedState:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This PCA is not fitted yet. Call fit, or use PCA.load.")
        return self._state

    def _get_settings(self) -> Settings:
        return parse_settings(**{name: getattr(self, name) for name in PARAMETER_NAMES})

    def _create_transformer(
        self,
        out: TargetLike | None = None,
        overwrite: bool = False,
        missing: MissingOption | None = None,
    ) -> Transformer:
        return Transformer(self.model_, self._get_settings(), out, overwrite, missing)

    def _clone_with_model(self, model: Model) -> Self:
        estimator: Self = clone(self)
        estimator._state = model
        return estimator

    def _mask_empty_features(self, values: Array) -> Array:
        """Return read-only `values`, with NaN for the features that are missing in all rows."""
        scaling = self._decomposition.scaling
        masked = values.view() if scaling.is_complete else np.where(scaling.present, values, np.nan)
        masked.flags.writeable = False
        return masked

    def _wrap_output(self, X: object, scores: Result) -> Result:
        is_matrix = type(scores) is np.ndarray and scores.ndim == 2
        return super().transform(X, scores) if is_matrix else scores

    def _check_feature_names(self, X: Any, missing: MissingOption | None = None) -> None:
        """Require the fitted column order of a pandas DataFrame, as scikit-learn does."""
        if not (is_instance(X, "pandas", "DataFrame") and hasattr(self, "feature_names_in_")):
            return
        actual, expected = list(X.columns), self.feature_names_in_.tolist()
        if actual == expected or not all(isinstance(name, str) for name in actual):
            return
        expected_names = set(expected)
        if expected_names.issubset(actual):
            # Columns that are not features, such as text, may be at any position.
            X = X[[name for name in actual if name in expected_names]]
        elif (missing or self.missing) in ("mean", "impute"):
            return
        try:
            validate_data(self, X, reset=False, skip_check_array=True)
        except ValueError as error:
            raise ValueError(f"{error}To match columns by name, pass source(X).") from None


# Under `set_output`, scikit-learn's wrappers would also convert iterators and lazy results to
# frames. They are removed here, and `_wrap_output` applies the conversion to arrays only.
for _name in ("transform", "fit_transform"):
    setattr(PCA, _name, inspect.unwrap(getattr(PCA, _name)))
