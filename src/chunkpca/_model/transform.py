"""Apply a model: open and align the input, append a `Projection`, and compute the result."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, get_args

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    concatenate_blocks,
    create_full_region,
    get_region_shape,
)
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import drop_positions, format_list
from chunkpca._data.operators import Operator, apply_operators
from chunkpca._data.options import Source
from chunkpca._data.output import OutputSchema
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import UNKNOWN, Alignment, Axes, Schema, create_result_axes
from chunkpca._execution.engine import Engine
from chunkpca._execution.rechunk import estimate_row_cost, rechunk_to_rows
from chunkpca._execution.resources import Resources, format_bytes, uses_dask
from chunkpca._execution.tasks import read_sequentially
from chunkpca._extras import import_optional
from chunkpca._io.alignment import find_difference
from chunkpca._io.detection import is_frame
from chunkpca._io.opening import open_dataset, open_scores
from chunkpca._io.streams import attach_stream_labels
from chunkpca._io.targets import TargetLike, resolve_target
from chunkpca._math.arrays import Array, DType, Values
from chunkpca._math.missing import NonFiniteError
from chunkpca._math.projection import (
    InverseTransform,
    LogLikelihood,
    Outliers,
    Reconstruct,
    RowMap,
    Transform,
    finalize_scores,
)
from chunkpca._model.model import Model, RowMapFactory
from chunkpca._solvers.settings import MissingOption
from chunkpca.steps._imputation import add_imputation
from chunkpca.steps._pipeline import FittedPipeline, get_covariate_names

_MAX_SMALL_ARRAY_BYTES = 2**19
_MAX_RESULT_BYTES = 4 * BLOCK_BYTES  # per block
_TILE_BYTES = 2**25  # for a tile and its temporaries
_RESULTS_PER_WORKER = 3  # one being computed, and two queued to preserve the order


@dataclass(frozen=True, eq=False)
class Projection(Operator):
    """The last operator of a dataset, which maps each row to `columns`.

    The dataset keeps its schema, because tasks are sized by their input.
    """

    row_map: Callable[[Values], Array]
    dtype: DType
    columns: Axes
    name: str  # of the result
    features: Axes  # of the input, for error messages

    @classmethod
    def for_dataset(
        cls, dataset: Dataset, row_map: RowMap, columns: Axes, name: str = "rows"
    ) -> "Projection":
        """Return the operator that applies `row_map` to the blocks of `dataset`."""
        features = dataset.schema.features
        labels = {dim: coord for dim, coord in features.coords.items() if coord.dims == (dim,)}
        return cls(row_map, row_map.dtype, columns, name, replace(features, coords=labels))

    def estimate_memory(self, schema: Schema) -> float:
        return 0  # `_start_pass` accounts for the results.

    def apply(self, block: Block) -> Block:
        try:
            values = self.row_map(block.values)
        except NonFiniteError as error:
            row = block.describe_row(int(error.row))
            feature = self.features.get_label(int(error.feature))
            raise NonFiniteError(row, feature, error.infinite) from None
        return Block(values, block.passthrough, region=block.region, samples=block.samples)

    def create_output_schema(self, schema: Schema) -> OutputSchema:
        """Return the schema of the result for an input with `schema`."""
        return OutputSchema(self.name, schema.samples, self.columns, self.dtype, schema.passthrough)


@dataclass(frozen=True)
class Transformer:
    """Applies `model` with the options of one call. `PCA` documents the methods."""

    model: Model
    resources: Resources
    out: TargetLike | None = None
    overwrite: bool = False
    missing: MissingOption | None = None  # overrides the fitted policy
    reopen: bool = True  # whether to return the result that was written to `out`
    on_alignment: Callable[[Alignment], None] | None = None  # see `open_prepared_input`

    def __post_init__(self) -> None:
        policies = get_args(MissingOption)
        if self.missing not in (None, *policies):
            raise ValueError(f"`missing` must be one of {policies}; got {self.missing!r}.")

    def transform(self, X: Any, principal_scores: Array | None = None) -> object:
        """Return the scores of `X`, without reading it if a fit gave its `principal_scores`."""
        model = self.model
        if self.out is None:
            policy = self.missing or model.settings.missing
            pipeline = add_imputation(model.pipeline, model.decomposition, policy)
            if (rows := prepare_small_array(pipeline, X)) is not None:
                return model.get_row_map(Transform, X.dtype, self.missing)(rows)
        dataset = self._open_input(X, self._has_passthrough(X))
        projection = self._create_projection(dataset, Transform, model.component_axis, "scores")
        must_read = dataset.schema.passthrough is not None or dataset.provenance.is_stream
        if principal_scores is not None and not must_read:
            scores = finalize_scores(model.decomposition, principal_scores)
            dataset = _replace_values(dataset, scores.astype(projection.dtype, copy=False))
            projection = replace(projection, row_map=np.asarray)
        return self._execute(dataset, projection)

    def inverse_transform(self, X: Any) -> object:
        model, components = self.model, self.model.component_axis
        if is_instance(X, "xarray", "DataArray") and "component" in X.coords.keys() - X.dims:
            X = X.expand_dims("component", -1)  # Selecting one component made it a scalar.
        dataset = open_scores(X, components, self._has_passthrough(X))
        indices = _match_components(dataset.schema.features, components)
        row_map = model.get_row_map(InverseTransform, dataset.schema.dtype)
        if indices != list(range(components.size)):
            row_map = InverseTransform(model.decomposition, row_map.dtype, indices)
        features = model.features
        if model.sample_axis_count not in (None, len(dataset.schema.samples.shape)):
            features = drop_positions(features)
        projection = Projection.for_dataset(dataset, row_map, features, "reconstruction")
        return self._execute(dataset, projection)

    def reconstruct(self, X: object) -> object:
        dataset = self._open_input(X, self._has_passthrough(X))
        columns = dataset.schema.features
        projection = self._create_projection(dataset, Reconstruct, columns, "reconstruction")
        return self._execute(dataset, projection)

    def outliers(self, X: object) -> object:
        dataset = self._open_input(X, self._has_passthrough(X))
        columns = create_result_axes("statistic", ["T2", "Q"])
        projection = self._create_projection(dataset, Outliers, columns, "outliers")
        return self._execute(dataset, projection)

    def score_samples(self, X: object) -> object:
        return self._execute(*self._open_log_likelihoods(X))

    def score(self, X: object) -> float:
        total = count = 0.0
        for block in iter_projected_blocks(*self._open_log_likelihoods(X), self.resources):
            total += float(np.nansum(block.values, dtype=np.float64))
            count += np.count_nonzero(~np.isnan(block.values))
        return total / count if count else math.nan

    def compute_score_matrix(self, X: object) -> Array:
        """Return the scores as one 2-D array in memory, wherever `X` is stored."""
        dataset, columns = self._open_input(X), self.model.component_axis
        projection = self._create_projection(dataset, Transform, columns, "scores")
        blocks = iter_projected_blocks(dataset, projection, self.resources)
        return np.concatenate([block.values for block in blocks])

    def _has_passthrough(self, X: object) -> bool:
        # A frame without `source` around it gives an array, as in scikit-learn.
        return self.out is not None or not is_frame(X)

    def _open_input(self, X: object, passthrough: bool = False) -> Dataset:
        return open_prepared_input(self.model, X, passthrough, self.missing, self.on_alignment)

    def _open_log_likelihoods(self, X: object) -> tuple[Dataset, Projection]:
        dataset, scalar = self._open_input(X), Axes((), (), dims=())
        return dataset, self._create_projection(dataset, LogLikelihood, scalar, "log_likelihood")

    def _create_projection(
        self, dataset: Dataset, factory: RowMapFactory, columns: Axes, name: str
    ) -> Projection:
        row_map = self.model.get_row_map(factory, dataset.schema.dtype, self.missing)
        return Projection.for_dataset(dataset, row_map, columns, name)

    def _execute(self, dataset: Dataset, projection: Projection) -> object:
        """Write the result to `out`, or return it as an iterator, lazily or in memory."""
        output = projection.create_output_schema(dataset.schema)
        if self.out is not None:
            return self._write(dataset, projection, output, self.out)
        if dataset.provenance.is_stream:
            operators = dataset.apply(projection).reader.operators
            return map(partial(_project_item, operators, output), read_sequentially(dataset))
        if dataset.provenance.kind is not StorageKind.MEMORY:
            return self._create_lazy_result(dataset, projection, output)
        if output.passthrough is not None:
            return _create_table(iter_projected_blocks(dataset, projection, self.resources), output)
        result = np.empty(output.shape, output.dtype)

        def store_block(block: Block) -> None:
            result[output.get_region(block)] = output.reshape_block(block)

        with _start_pass(dataset, projection, self.resources) as (dataset, engine, max_rows):
            for _ in engine.map(dataset, store_block, "Projecting", max_rows):
                pass
        return output.label_array(result)

    def _write(
        self, dataset: Dataset, projection: Projection, output: OutputSchema, out: TargetLike
    ) -> object:
        target = resolve_target(out, self.overwrite, dataset, output)
        with _start_pass(dataset, projection, self.resources) as (dataset, engine, max_rows):
            if dataset.provenance.is_stream and target.writer_class.supports_labels:
                dataset = attach_stream_labels(dataset)
                output = replace(output, samples=dataset.schema.samples)
            if dataset.partitions and len(region := dataset.partitions[0].region or ()) > 1:
                shape = map(min, get_region_shape(region), dataset.compute_split_shape(max_rows))
                output = replace(output, block_shape=tuple(max(size, 1) for size in shape))
            with (
                target.open_session(output) as session,
                closing(engine.map(dataset, session.write_block, "Writing", max_rows)) as results,
            ):
                for items in results:
                    for item in items:
                        session.append(item)
        return session.reopen() if self.reopen else None

    def _create_lazy_result(
        self, dataset: Dataset, projection: Projection, output: OutputSchema
    ) -> object:
        import dask

        from chunkpca._execution.dask import split_partitions
        from chunkpca._execution.lazy import map_to_delayed, to_dask_array

        with _start_pass(dataset, projection, self.resources, True) as (dataset, engine, max_rows):
            # With query planning, dask cannot compute an array of unknown length.
            if output.passthrough is None and dask.config.get("array.query-planning", False):
                dataset = engine.count_rows(dataset)
            dataset = split_partitions(dataset, max_rows)
        if output.passthrough is None:
            return output.label_array(to_dask_array(dataset, output))
        frames = map_to_delayed(dataset, partial(_create_frame, output), output.name)
        return _import_table_output().create_lazy_frame(frames, output)


def iter_projected_blocks(
    dataset: Dataset, projection: Projection, resources: Resources
) -> Iterator[Block]:
    """Make one pass over `dataset`, and yield the projected blocks in order."""
    projection.create_output_schema(dataset.schema)  # Raises if the sample axes conflict.
    with _start_pass(dataset, projection, resources) as (dataset, engine, max_rows):
        yield from engine.map(dataset, _get_block, "Projecting", max_rows)


@contextmanager
def _start_pass(
    dataset: Dataset, projection: Projection, resources: Resources, is_lazy: bool = False
) -> Iterator[tuple[Dataset, Engine, int]]:
    """Yield the projected dataset, an engine and the maximum rows per block, all within memory."""
    resources = resources.limit_to_cluster(dataset)
    memory, schema = resources.memory, dataset.schema
    # The result can be much wider than the input, so it limits the length of a block.
    result_row_bytes = max(projection.columns.size, 1) * projection.dtype.itemsize
    max_rows = max(min(_MAX_RESULT_BYTES, memory // 16) // result_row_bytes, 1)
    cost = estimate_row_cost(dataset, memory // 2)
    row_count = min(cost.block_rows, max_rows)
    tile_bytes = min(_TILE_BYTES, 2 * 8 * row_count * schema.n_features, memory // 8)
    working_bytes = tile_bytes + _RESULTS_PER_WORKER * row_count * result_row_bytes
    worker_bytes = cost.block_bytes + working_bytes
    # For an unknown length, `block_bytes` is too uncertain to reject the input.
    if (working_bytes if schema.n_rows == UNKNOWN else worker_bytes) > memory:
        required = 2 * worker_bytes
        raise MemoryError(
            f"Applying the model to this input needs {format_bytes(required)} ({required:,} "
            f"bytes), but `memory` is {format_bytes(memory)}. Raise `memory`, or store the "
            "data in smaller chunks."
        )
    max_workers = max(memory // (worker_bytes + 1), 1)
    worker_count = min(resources.get_max_threads(dataset.provenance), max_workers)
    engine = Engine(worker_count, resources.progress)
    with rechunk_to_rows(dataset, memory // 2, engine, is_lazy) as dataset:
        # dask can split a block only if its length is known in advance.
        if dataset.max_block_rows > max_rows and (is_lazy or uses_dask(dataset)):
            dataset = engine.count_rows(dataset)
        yield dataset.apply(projection), engine, max_rows


def _replace_values(dataset: Dataset, values: Array) -> Dataset:
    """Return a dataset of `values` with the row labels of `dataset`, and lazy if that is."""
    samples, provenance = dataset.schema.samples, dataset.provenance
    if samples.shape == (UNKNOWN,):
        samples = replace(samples, shape=(len(values),))
    if provenance.kind is not StorageKind.MEMORY:
        provenance = Provenance(StorageKind.HANDLE, provenance.files)
    schema = Schema(samples, Axes(values.shape[1:], (1,)), values.dtype)
    partitions = [Partition(create_full_region(samples.shape))]
    return Dataset(schema, lambda _: [Block(values)], partitions, provenance, 0)


def _project_item(operators: Iterable[Operator], output: OutputSchema, item: Block) -> object:
    """Return the result for one item of a stream."""
    blocks = list(apply_operators(operators, [item]))
    if output.passthrough is not None:
        return _create_table(blocks, output)
    values = concatenate_blocks(blocks).values
    if item.samples is None:
        return output.reshape_block(Block(values))
    output = replace(output, samples=item.samples)
    block = Block(values, region=create_full_region(item.samples.shape))
    return output.label_array(output.reshape_block(block))


def _create_table(blocks: Iterable[Block], output: OutputSchema) -> object:
    assert output.passthrough is not None
    return output.passthrough.restore(_import_table_output().blocks_to_table(list(blocks), output))


def _create_frame(output: OutputSchema, blocks: Iterable[Block]) -> object:
    return _import_table_output().blocks_to_pandas(list(blocks), output)


def _import_table_output() -> ModuleType:
    return import_optional("chunkpca._formats.table_output", "tables")


def _get_block(block: Block) -> Block:
    return block


def open_raw_input(
    pipeline: FittedPipeline, X: object, passthrough: bool = False, allow_absent: bool = False
) -> Dataset:
    """Open `X` with the fitted source options as defaults, aligned to the input of `pipeline`."""
    return open_dataset(
        X,
        expected_features=pipeline.input_features,
        allow_absent=allow_absent,
        read_passthrough=passthrough,
        covariate_names=get_covariate_names(pipeline.steps),
        defaults=pipeline.source_options,
    )


def open_prepared_input(
    model: Model,
    X: object,
    passthrough: bool = False,
    missing: MissingOption | None = None,
    on_alignment: Callable[[Alignment], None] | None = None,
) -> Dataset:
    """Open `X`, align it to the features of `model`, and apply the steps and any imputation.

    `on_alignment` receives the alignment of the features that remain after feature selection.
    """
    policy = missing or model.settings.missing
    dataset = open_raw_input(model.pipeline, X, passthrough, policy in ("mean", "impute"))
    alignment, selected = dataset.schema.alignment, model.pipeline.selected_indices
    assert alignment is not None
    absent_mask = alignment.is_absent if alignment.absent_count else None
    if absent_mask is not None and isinstance(X, Source) and X.columns is not None:
        _check_column_mask(model, X, absent_mask)
    if selected is not None:
        alignment = Alignment(alignment.index[selected], alignment.is_recoded[selected])
    _check_overlap(model, alignment)
    if on_alignment is not None:
        on_alignment(alignment)
    pipeline = add_imputation(model.pipeline, model.decomposition, policy, absent_mask)
    return pipeline.transform_dataset(dataset, pipeline.select_dtype(model.decomposition))


def _check_column_mask(model: Model, X: Source, absent_mask: Array) -> None:
    """Raise if `X.columns` names a mask in `var` that drops a fitted feature which `X` has."""
    columns = np.ravel(np.array(X.columns, object))
    is_single_name = columns.size == 1 and isinstance(columns[0], str)
    if not is_single_name or columns[0] in (model.inputs.names or ()):
        return
    unmasked = open_raw_input(model.pipeline, replace(X, columns=None), allow_absent=True)
    assert unmasked.schema.alignment is not None
    is_dropped = absent_mask & ~unmasked.schema.alignment.is_absent
    if is_dropped.any():
        raise ValueError(
            f"columns={X.columns!r} chooses other genes in X than in the fit, and drops "
            f"{model.inputs.get_label(int(is_dropped.argmax()))!r}. Omit `columns`: the model "
            "matches its features by name."
        )


def _check_overlap(model: Model, alignment: Alignment) -> None:
    feature_count, min_overlap = alignment.index.size, model.settings.min_overlap
    overlap = alignment.matched_count / feature_count
    if overlap >= min_overlap:
        return
    features = model.inputs if model.pipeline.selected_indices is None else model.features
    labels = [features.get_label(int(index)) for index in np.flatnonzero(alignment.is_absent)[:3]]
    raise ValueError(
        f"X has {alignment.matched_count} of {feature_count} features of the model "
        f"({overlap:.1%}), which is below min_overlap={min_overlap:g}. The absent features include "
        f"{format_list(labels)}. Fit on the features that both inputs have, or lower `min_overlap`."
    )


def prepare_small_array(pipeline: FittedPipeline, X: object) -> Array | None:
    """Apply `pipeline` to `X` if it is so small an array that opening it would cost more."""
    if type(X) is not np.ndarray or X.shape[1:] != (pipeline.input_features.size,):
        return None
    if X.dtype.kind not in "fiu" or not 0 < X.nbytes <= _MAX_SMALL_ARRAY_BYTES:
        return None
    # An array has no covariates, and opening it raises the error that says so.
    if pipeline.source_options or get_covariate_names(pipeline.steps):
        return None
    return pipeline.apply(Block(X, region=(slice(0, len(X)),))).values if pipeline.steps else X


def _match_components(columns: Axes, components: Axes) -> list[int]:
    """Return the component index of each column of scores, by its label or else by its position."""
    coord = columns.coords.get("component")
    labels = coord.values.ravel().tolist() if coord and coord.dims else columns.names or ()
    index_by_label: dict[object, int] = {index: index for index in range(components.size)}
    index_by_label |= {name: index for index, name in enumerate(components.names or ())}
    for label in labels:
        if label not in index_by_label and re.fullmatch(r"pca\d+", str(label)):
            raise ValueError(
                f"X has the column {label!r}, but the components of this model are "
                f"{format_list(components.names or ())}. Rename or remove that column."
            )
    indices = [index_by_label[label] for label in labels if label in index_by_label]
    if len(set(indices)) == columns.size:
        return indices
    if columns.size != components.size:
        raise ValueError(
            f"X has {columns.size} columns, but there are {components.size} components. To invert "
            "a subset of the scores, keep their labels, or truncate the model."
        )
    if difference := find_difference(replace(components, names=None), columns):
        raise ValueError(f"X has {difference}, unlike the scores of this model.")
    return list(range(components.size))


def is_instance(value: object, module: str, name: str) -> bool:
    """Return whether `value` is an instance of `module.name`, without importing `module`."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
