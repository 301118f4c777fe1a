"""Column concatenation of datasets that have the same rows, for join="features"."""

import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.block import (
    BLOCK_BYTES,
    Block,
    Partition,
    compute_block_shape,
    concatenate_blocks,
    create_full_region,
    get_region_shape,
    split_region,
    write_region,
)
from chunkpca._data.coordinates import Coordinate, have_same_control_points, have_same_projection
from chunkpca._data.covariates import UNITS_SUFFIX
from chunkpca._data.dataset import BlockReader, Dataset
from chunkpca._data.labels import format_list
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._data.schema import (
    ROW_NUMBER,
    UNKNOWN,
    Axes,
    Schema,
    create_column_axes,
    create_row_axes,
)
from chunkpca._extras import import_optional
from chunkpca._io.alignment import find_difference, get_labels
from chunkpca._io.concatenation import (
    concatenate_axes,
    get_max_row_steps,
    is_row_counter,
    load_row_index,
    supports_column_ranges,
)
from chunkpca._io.requests import drop_join_options, get_common_options
from chunkpca._math.arrays import Array, Region
from chunkpca._math.kernels import concatenate_columns, to_dense

if TYPE_CHECKING:
    import pandas as pd

_JOINED_BLOCK_BYTES = 2 * BLOCK_BYTES
_MIN_PARTITION_COUNT = 8
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SAME_ROWS = 'With join="features", the inputs must have the same rows in the same order.'


def join_datasets(
    datasets: Sequence[Dataset], names: Sequence[str], labels: Sequence[str]
) -> Dataset:
    """Concatenate the features of `datasets`.

    `names` identifies the inputs in errors, and `labels` in the names of their features.
    """
    schema = _join_schemas([dataset.schema for dataset in datasets], names, labels)
    provenance = _join_provenances([dataset.provenance for dataset in datasets], names, schema)
    partitions = _create_partitions(datasets, schema)
    block_rows = max((partition.n_rows for partition in partitions), default=1)
    if len(schema.samples.shape) == 1:
        # A block ends wherever a block of any input ends.
        min_rows = min(dataset.max_block_rows for dataset in datasets)
        block_rows = min_rows if block_rows == UNKNOWN else min(block_rows, min_rows)
    block_bytes = int(block_rows * schema.row_bytes)
    for dataset in datasets:
        fraction = block_rows / dataset.max_block_rows
        min_fraction = 0 if supports_column_ranges(dataset) else 1
        block_bytes += int(dataset.block_bytes * max(fraction, min_fraction))
    chunk_grid = _ColumnChunkGrid(datasets) if all(map(supports_column_ranges, datasets)) else None
    # The row labels of a stream are known only when it is read.
    schemas = [dataset.schema for dataset in datasets] if provenance.is_stream else []
    read = partial(_read_partition, [dataset.reader for dataset in datasets], tuple(names), schemas)
    return Dataset(schema, read, partitions, provenance, block_bytes, block_rows, chunk_grid)


def create_file_labels(paths: Sequence[str]) -> list[str]:
    """Strip the common prefix and suffix: "LC08_2024_B4.TIF" gives "B4", as in any other scene."""
    stems = [str(PurePosixPath(path.replace("\\", "/")).with_suffix("")) for path in paths]
    token_lists = [re.split(r"([/_.-])", stem) for stem in stems]
    for end in (0, -1):
        while all(len(tokens) > 1 and tokens[end] == token_lists[0][end] for tokens in token_lists):
            for tokens in token_lists:
                del tokens[end]
    return ["".join(tokens) for tokens in token_lists]


def _join_provenances(
    provenances: Sequence[Provenance], names: Sequence[str], schema: Schema
) -> Provenance:
    combined = Provenance.combine(provenances)
    if graphs := [provenance.graph for provenance in provenances if provenance.graph is not None]:
        if schema.n_rows == UNKNOWN:
            raise ValueError(
                f"The rows of {', '.join(names)} cannot be aligned in dask, because their number "
                "is unknown. Call compute_chunk_sizes() on dask arrays, or `concat` dask "
                "DataFrames along axis 1."
            )
        tasks = {key: task for graph in graphs for key, task in graph.items()}
        return replace(combined, kind=StorageKind.GRAPH, graph=tasks)
    for kind in (StorageKind.ITERATOR, StorageKind.STREAM):  # the most restrictive first
        if any(provenance.kind is kind for provenance in provenances):
            return replace(combined, kind=kind)
    return combined


def _create_partitions(datasets: Sequence[Dataset], schema: Schema) -> list[Partition]:
    """Follow the largest partitions that cannot be split, or else the largest chunks."""
    if schema.n_rows == UNKNOWN:
        return [_join_partitions(None, dict(enumerate(dataset.partitions for dataset in datasets)))]
    if fixed := [dataset.partitions for dataset in datasets if not supports_column_ranges(dataset)]:
        regions = [child.region for child in min(fixed, key=len) if child.region and child.n_rows]
    else:
        # A partition opens every input, so small partitions cost more than in a single file.
        max_block_rows = max(dataset.max_block_rows for dataset in datasets)
        row_count = max(schema.n_rows // _MIN_PARTITION_COUNT, max_block_rows)
        row_count = min(row_count, int(_JOINED_BLOCK_BYTES / schema.row_bytes))
        shape = compute_block_shape(get_max_row_steps(datasets), schema.samples.shape, row_count)
        regions = split_region(create_full_region(schema.samples.shape), shape)
    children = zip(*(_cover_regions(dataset, regions) for dataset in datasets), strict=True)
    return [
        _join_partitions(region, dict(enumerate(groups)))
        for region, groups in zip(regions, children, strict=True)
    ]


def _cover_regions(dataset: Dataset, regions: Sequence[Region]) -> Iterator[list[Partition]]:
    """Yield for each region the partitions of `dataset` that cover it with the fewest rows."""
    if supports_column_ranges(dataset):
        columns = slice(0, dataset.schema.n_features)
        for region in regions:
            shape = (dataset.max_block_rows,) if len(region) == 1 else get_region_shape(region)
            yield [dataset.create_partition(rows, columns) for rows in split_region(region, shape)]
        return
    bounds = np.array([_get_bounds(child.region or ()) for child in dataset.partitions])
    for starts, stops in map(_get_bounds, regions):
        overlaps = np.maximum(bounds[:, 0], starts) < np.minimum(bounds[:, 1], stops)
        yield [dataset.partitions[index] for index in np.flatnonzero(overlaps.all(axis=1)).tolist()]


def _get_bounds(region: Region) -> Array:
    return np.array([[span.start for span in region], [span.stop for span in region]])


def _join_partitions(rows: Region | None, children: Mapping[int, Sequence[Partition]]) -> Partition:
    """Return the partition that reads `children`, which maps an input's index to its partitions."""
    keys = [child.keys or [] for group in children.values() for child in group]
    return Partition(rows, locator=children, keys=keys if any(keys) else None)


@dataclass(frozen=True, eq=False)
class _ColumnChunkGrid:
    datasets: Sequence[Dataset]

    @property
    def row_steps(self) -> tuple[int, ...]:
        return get_max_row_steps(self.datasets)

    @cached_property
    def column_edges(self) -> Array:
        pairs = zip(self.datasets, self._offsets, strict=False)
        edges = [dataset.column_edges + offset for dataset, offset in pairs]
        return np.unique(np.concatenate(edges))

    @cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate((dataset.schema.n_features for dataset in self.datasets), initial=0))

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        children = {}
        for index, dataset in enumerate(self.datasets):
            start, stop = self._offsets[index : index + 2]
            span = slice(max(columns.start, start) - start, min(columns.stop, stop) - start)
            if span.start < span.stop:
                children[index] = [dataset.create_partition(rows, span)]
        return replace(_join_partitions(rows, children), columns=columns)


def _read_partition(
    readers: Sequence[BlockReader],
    names: Sequence[str],
    schemas: Sequence[Schema],
    partition: Partition,
) -> Iterator[Block]:
    inputs, rows = iter(partition.inputs or ()), partition.region
    names = [names[index] for index in partition.locator]
    streams: list[Iterator[Block]] = []
    for index, children in partition.locator.items():
        children = [replace(child, inputs=next(inputs, None)) for child in children]
        blocks = chain.from_iterable(map(readers[index].read_blocks, children))
        if rows is None:
            streams.append(block for block in blocks if block.n_rows)
        elif len(rows) == 1:
            streams.append(_crop_blocks(blocks, rows[0]))
        else:
            streams.append(iter([assemble_block(list(blocks), rows)]))
    groups = _zip_blocks(streams, names)
    if schemas:
        groups = _check_stream_labels(schemas, names, groups)
    return map(partial(_join_blocks, names), groups)


def _crop_blocks(blocks: Iterable[Block], span: slice) -> Iterator[Block]:
    """Yield the rows of `blocks` that are within `span` of the first sample axis."""
    for block in blocks:
        assert block.region is not None
        extent = block.region[0]
        start, stop = max(extent.start, span.start), min(extent.stop, span.stop)
        if start < stop:
            stride = block.n_rows // (extent.stop - extent.start)
            rows = slice((start - extent.start) * stride, (stop - extent.start) * stride)
            yield block if rows.stop - rows.start == block.n_rows else block.slice_rows(rows)


def assemble_block(blocks: Sequence[Block], region: Region) -> Block:
    """Return the rows of `region` in C order, from `blocks` that cover it and may exceed it."""
    if len(region) == 1 or all(block.region and block.region[1:] == region[1:] for block in blocks):
        return concatenate_blocks(list(_crop_blocks(blocks, region[0])))

    def assemble_array(arrays: Iterable[Array]) -> Array:
        result = None
        for array, block in zip(arrays, blocks, strict=True):
            extent, tail = block.region or (), array.shape[1:]
            values = array.reshape(*get_region_shape(extent), *tail)[_intersect(region, extent)]
            target = (*_intersect(extent, region), *create_full_region(tail))
            result = write_region(result, (*get_region_shape(region), *tail), target, values)
        assert result is not None
        return result.reshape(-1, *tail)

    covariates = {
        name: assemble_array(block.covariates[name] for block in blocks)
        for name in blocks[0].covariates
    }
    values = assemble_array(to_dense(block.values) for block in blocks)
    return Block(values, covariates=covariates, absent_mask=blocks[0].absent_mask)


def _intersect(region: Region, frame: Region) -> Region:
    """Return the intersection of two regions, relative to the origin of `frame`."""
    return tuple(
        slice(max(span.start - outer.start, 0), min(span.stop, outer.stop) - outer.start)
        for span, outer in zip(region, frame, strict=True)
    )


def _zip_blocks(streams: Sequence[Iterator[Block]], names: Sequence[str]) -> Iterator[list[Block]]:
    """Yield lists of blocks with equal row counts, one block from each of `streams`."""
    heads = [next(stream, None) for stream in streams]
    while len(blocks := [head for head in heads if head is not None]) == len(streams):
        count = min(block.n_rows for block in blocks)
        rows = slice(0, count)
        yield [block.slice_rows(rows) if block.n_rows > count else block for block in blocks]
        heads = [
            block.slice_rows(slice(count, block.n_rows))
            if block.n_rows > count
            else next(stream, None)
            for block, stream in zip(blocks, streams, strict=True)
        ]
    if blocks:
        shorter, longer = names[heads.index(None)], names[heads.index(blocks[0])]
        raise ValueError(f"{shorter} has fewer rows than {longer}. {_SAME_ROWS}")


def _join_blocks(names: Sequence[str], blocks: Sequence[Block]) -> Block:
    covariates: dict[str, Array] = {}
    for block, name in zip(blocks, names, strict=True):
        for key, values in block.covariates.items():
            earlier = covariates.setdefault(key, values)
            if not (earlier is values or key.endswith(UNITS_SUFFIX) or _are_close(earlier, values)):
                raise ValueError(
                    f"{name} has other values of {key!r} than the earlier inputs. {_SAME_ROWS}"
                )
    tables = (block.passthrough for block in blocks if block.passthrough is not None)
    values = concatenate_columns([block.values for block in blocks])
    return Block(values, next(tables, None), covariates)


def _are_close(left: Array, right: Array) -> bool:
    """Compare a column that two inputs have. Each format may have rounded fractions differently."""
    try:
        x, y = left.astype(float), right.astype(float)
    except (TypeError, ValueError):
        return np.array_equal(left, right)
    if left.dtype.kind in "iuM" and right.dtype.kind in "iuM":
        return np.array_equal(left, right, equal_nan=True)
    tolerance = 1e-3 if (np.modf(x)[0] != 0)[np.isfinite(x)].any() else 0
    return np.allclose(x, y, tolerance, tolerance, equal_nan=True)


def _join_schemas(schemas: Sequence[Schema], names: Sequence[str], labels: Sequence[str]) -> Schema:
    samples = _merge_samples([schema.samples for schema in schemas], names)
    feature_names = {name for schema in schemas for name in schema.features.names or ()}
    for schema, name in zip(schemas, names, strict=True):
        for column, reason in schema.excluded_columns.items():
            if reason == ROW_NUMBER and column in feature_names:
                raise ValueError(
                    f"The column {column!r} numbers the rows of {name}, but not of another input. "
                    'With join="features", sort the inputs alike, or `exclude` that column in each.'
                )
    _check_row_labels(schemas, names)
    features = _join_features([schema.features for schema in schemas], labels, samples)
    density = None
    if any(schema.density is not None for schema in schemas):
        entries_per_row = sum(schema.n_features * (schema.density or 1) for schema in schemas)
        density = entries_per_row / features.size
    notes = [note for schema in schemas for note in schema.notes]
    if features.names and (repeated := sorted(feature_names - set(features.names))):
        notes.append(f"Several inputs have {format_list(repeated)}, and each copy is a feature.")
    return Schema(
        samples,
        features,
        np.result_type(*{schema.dtype for schema in schemas}),
        density,
        passthrough=next(filter(None, (schema.passthrough for schema in schemas)), None),
        covariate_names=frozenset().union(*(schema.covariate_names for schema in schemas)),
        available_covariates=tuple(chain(*(schema.available_covariates for schema in schemas))),
        index=next((schema.index for schema in schemas if schema.index is not None), None),
        load_index=next((schema.load_index for schema in schemas if schema.load_index), None),
        excluded_columns=dict(ChainMap(*(dict(schema.excluded_columns) for schema in schemas))),
        notes=tuple(dict.fromkeys(notes)),
        source_options=drop_join_options(get_common_options(schemas)),
    )


def _merge_samples(axes: Sequence[Axes], names: Sequence[str]) -> Axes:
    """Return the common sample axes, or raise ValueError if the inputs have different rows."""
    counted = [(rows, name) for rows, name in zip(axes, names, strict=True) if rows.size != UNKNOWN]
    for rows, name in counted:
        if difference := rows.conflict or _find_row_difference(counted[0][0], rows):
            raise ValueError(f"{name} has {difference}, unlike {counted[0][1]}. {_SAME_ROWS}")
    if len(counted) < len(axes):
        if any(len(rows.shape) > 1 for rows in axes):
            raise ValueError(
                "Rows on several axes cannot be joined with an unknown number of rows."
            )
        return create_row_axes(UNKNOWN)
    first = next((rows for rows in axes if rows.dims), axes[0])
    mappings = [rows.coords for rows in axes if rows.dims == first.dims]
    coords = {}
    for name, coord in chain(*(mapping.items() for mapping in reversed(mappings))):
        # A scalar that differs, such as the height of each variable, describes no joined row.
        matches = (name in mapping and coord.equals(mapping[name]) for mapping in mappings)
        if coord.dims or coord.is_projection or all(matches):
            coords[name] = coord
    return replace(first, coords=coords)


def _find_row_difference(expected: Axes, actual: Axes) -> str | None:
    if expected.shape != actual.shape:
        return f"rows of shape {actual.shape} instead of {expected.shape}"
    if expected.dims and actual.dims and expected.dims != actual.dims:
        return f"the row dimensions {actual.dims} instead of {expected.dims}"
    # `_check_row_labels` compares names with coordinates.
    if not (expected.names and actual.names):
        expected, actual = replace(expected, names=None), replace(actual, names=None)
    if _have_equal_labels(expected, actual):
        return None  # An alignment would allocate an index per row.
    return find_difference(expected, actual, compare_quantity=False)


def _have_equal_labels(expected: Axes, actual: Axes) -> bool:
    """Return whether the names, the CRS and all common coordinates are equal."""
    for name in expected.coords.keys() & actual.coords.keys():
        left, right = expected.coords[name], actual.coords[name]
        has_same_units = str(left.attrs.get("units")) == str(right.attrs.get("units"))
        if left.dims and not (left.dims == right.dims and has_same_units and left.equals(right)):
            return False
    return (
        expected.names == actual.names
        and have_same_projection(expected.coords, actual.coords)
        and have_same_control_points(expected.coords, actual.coords)
    )


def _check_row_labels(schemas: Sequence[Schema], names: Sequence[str]) -> None:
    """Check the indexes of tables, which are joined by position, against all other row labels."""
    indexes = [load_row_index(schema) for schema in schemas]
    axes = [schema.samples for schema in schemas]
    has_mixed_labels = any(rows.names for rows in axes) and any(rows.dims for rows in axes)
    if all(index is None for index in indexes) and not has_mixed_labels:
        return
    labels = [
        _create_index(rows) if index is None else index
        for rows, index in zip(axes, indexes, strict=True)
    ]
    _compare_indexes(labels, [index is not None for index in indexes], names)


def load_row_labels(schema: Schema) -> "pd.Index | None":
    """Return the index of a table, or else the names or the dimension coordinate of the rows."""
    index = load_row_index(schema)
    return _create_index(schema.samples) if index is None else index


def _create_index(rows: Axes) -> "pd.Index | None":
    coord = get_labels(rows)
    return import_optional("pandas", "tables").Index(coord.to_xarray()[1]) if coord else None


def _check_stream_labels(
    schemas: Sequence[Schema], names: Sequence[str], groups: Iterable[list[Block]]
) -> Iterator[list[Block]]:
    """Yield `groups`, after comparing the row labels of each group's blocks."""
    indexes, start = list(map(load_row_labels, schemas)), 0
    are_tables = [schema.samples.names is None for schema in schemas]
    for blocks in groups:
        rows = slice(start, start + blocks[0].n_rows)
        pairs = zip(blocks, indexes, strict=True)
        labels = [block.index if index is None else index[rows] for block, index in pairs]
        _compare_indexes(labels, are_tables, names)
        grids = [block.samples for block in blocks if block.samples and block.samples.shape[1:]]
        if len(grids) == len(blocks):
            _merge_samples(grids, names)
        start = rows.stop
        yield blocks


def _compare_indexes(
    indexes: Sequence["pd.Index | None"], are_tables: Sequence[bool], names: Sequence[str]
) -> None:
    distinct: list[tuple[pd.Index, str, bool]] = []
    for index, is_table, name in zip(indexes, are_tables, names, strict=True):
        if index is None or any(index.equals(other) for other, *_ in distinct):
            continue
        for other, other_name, is_other_table in distinct:
            if difference := _find_index_difference(other, index, is_table and is_other_table):
                raise ValueError(
                    f"{name} has another index than {other_name}: {difference}. {_SAME_ROWS} Sort "
                    "or `reindex` them alike. To join by position, use `reset_index`, or name the "
                    "label column in that input's `exclude`."
                )
        distinct.append((index, name, is_table))


def _find_index_difference(left: "pd.Index", right: "pd.Index", are_tables: bool) -> str | None:
    """Compare row labels as text, since CSV has no types."""
    if is_row_counter(left) and is_row_counter(right):
        return None
    texts = [tuple(index.to_flat_index().astype(str).fillna("")) for index in (left, right)]
    if not are_tables and set(texts[0]).isdisjoint(texts[1]):
        # PLINK labels a sample "FID IID", and other formats by its IID alone.
        texts = [tuple(label.rpartition(" ")[2] for label in labels) for labels in texts]
    is_reordered = set(texts[0]) == set(texts[1])
    numbers = tuple(map(str, range(len(left))))
    if not is_reordered and (numbers in texts or is_row_counter(left) or is_row_counter(right)):
        return None  # Row numbers identify nothing, unless the other input has shuffled them.
    are_related = are_tables and (left.name == right.name or None in (left.name, right.name))
    dates = [labels[0] for labels in texts if labels and _ISO_DATE.match(labels[0])]
    are_related |= len(dates) == 2 and len(dates[0]) == len(dates[1])
    if not are_related and set(texts[0]).isdisjoint(texts[1]):
        return None
    expected, actual = (create_column_axes(len(labels), labels) for labels in texts)
    return find_difference(expected, actual)


def _join_features(axes: Sequence[Axes], labels: Sequence[str], samples: Axes) -> Axes:
    variable_names = [features.name for features in axes if features.name]
    are_variables = len(set(variable_names)) == len(axes)
    labels = variable_names if are_variables else labels
    if all(features.size == 1 and features.names is None for features in axes):
        return _join_single_features(axes, labels, samples)
    if not are_variables and all(_is_continuation(axes[0], other) for other in axes[1:]):
        joined = concatenate_axes(axes, sum(features.shape[0] for features in axes))
        # Labels that restart in each file, as band numbers do, identify nothing.
        coords = {
            name: coord
            for name, coord in joined.coords.items()
            if coord.dims != (name,) or len(set(coord.values.tolist())) == coord.values.size
        }
        return replace(joined, names=_join_names(axes, labels), coords=coords, cells=None)
    if all(features.dims is not None or features.variables for features in axes):
        return _join_variables(axes, labels)
    return create_column_axes(sum(features.size for features in axes), _join_names(axes, labels))


def _join_single_features(axes: Sequence[Axes], labels: Sequence[str], samples: Axes) -> Axes:
    """Join inputs that have one feature each, such as files with one band."""
    first = axes[0]
    positions = first.positions if len(first.shape) == 1 else (len(samples.shape),)
    if first.dims is None:
        names = None if all(label.isdigit() for label in labels) else tuple(labels)
        return Axes((len(labels),), positions, names)
    dims = first.dims if len(first.dims) == 1 else ("variable",)
    coords = {dims[0]: Coordinate(dims, np.array(labels))}
    if any(features.units for features in axes):
        coords["units"] = Coordinate(dims, np.array([features.units or "" for features in axes]))
    return Axes((len(labels),), positions, tuple(labels), dims, coords)


def _is_continuation(first: Axes, other: Axes) -> bool:
    """Return whether two inputs are slices of one array along its first feature axis."""
    if first.variables or other.variables or not other.shape:
        return False
    if (other.name, other.units, other.dims) != (first.name, first.units, first.dims):
        return False
    if other.shape[1:] != first.shape[1:] or not first.dims:
        return other.shape[1:] == first.shape[1:]
    leading = first.coords.get(first.dims[0])
    is_labelled = len(first.dims) > 1 or (leading is not None and not leading.is_counter)
    if is_labelled and first.shape == other.shape and not find_difference(first, other, False):
        return False  # They are two quantities on the same grid, or at the same stations.
    return all(
        coord.equals(other.coords[name])
        for name, coord in first.coords.items()
        if coord.dims and first.dims[0] not in coord.dims and name in other.coords
    )


def _join_variables(axes: Sequence[Axes], labels: Sequence[str]) -> Axes:
    """Keep each variable's axes. One without a unique name gets its input's label as a suffix."""
    groups = [features.variables or [features] for features in axes]
    counts = Counter(variable.name for variable in chain(*groups))
    variables = []
    for group, label in zip(groups, labels, strict=True):
        for variable in group:
            is_unique = variable.name and counts[variable.name] == 1
            name = variable.name if is_unique else "_".join(filter(None, [variable.name, label]))
            variables.append(replace(variable, name=name))
    return Axes.from_variables(variables)


def _join_names(axes: Sequence[Axes], labels: Sequence[str]) -> tuple[str, ...] | None:
    """Concatenate the feature names. One that several inputs have gets a label as its prefix."""
    if any(features.names is None for features in axes):
        return None
    counts = Counter(name for features in axes for name in set(features.names or ()))
    return tuple(
        name if counts[name] == 1 else f"{label}.{name}"
        for features, label in zip(axes, labels, strict=True)
        for name in features.names or ()
    )
