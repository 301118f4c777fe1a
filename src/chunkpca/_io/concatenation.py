"""Row concatenation of datasets, and the checks that the inputs are compatible."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.block import Block, Partition, concatenate_blocks
from chunkpca._data.coordinates import (
    CALENDAR,
    Coordinate,
    get_geotransform,
    get_projection,
    have_same_projection,
)
from chunkpca._data.dataset import BlockReader, Dataset
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import UNKNOWN, Alignment, Axes, Schema
from chunkpca._io.alignment import find_difference, find_quantity_difference
from chunkpca._io.requests import get_common_options
from chunkpca._math.arrays import Array, Region

if TYPE_CHECKING:
    import pandas as pd

JOIN_FEATURES_HINT = 'To concatenate their features, use join="features".'
JOIN_ROWS_HINT = 'To concatenate their rows regardless, use join="rows".'
JOIN_HINTS = f"{JOIN_FEATURES_HINT} {JOIN_ROWS_HINT}"

_TIME_NAMES = ("time", "date", "year")
_PIXEL_TOLERANCE = 1e-3


def concatenate_datasets(datasets: Sequence[Dataset], names: Sequence[str]) -> Dataset:
    """Concatenate `datasets` along the first sample axis. `names` identifies them in errors."""
    schemas = [dataset.schema for dataset in datasets]
    for earlier, later in _list_pairs(schemas):
        check_same_features(schemas[earlier], schemas[later], names[earlier], names[later])
    for dataset, name in zip(datasets, names, strict=True):
        if dataset.provenance.graph is not None:
            raise ValueError(f"{name} is lazy. Concatenate dask collections with dask's functions.")
        if dataset.provenance.is_stream:
            raise ValueError(f"{name} is a stream. Concatenate streams with itertools.chain.")
    schema = _concatenate_schemas(schemas, names)
    has_grid = all(map(supports_column_ranges, datasets)) and not schema.samples.conflict
    return Dataset(
        schema,
        partial(_read_partition, [dataset.reader for dataset in datasets]),
        _concatenate_partitions(datasets, schema.samples),
        Provenance.combine([dataset.provenance for dataset in datasets]),
        max(dataset.block_bytes for dataset in datasets),
        max(dataset.max_block_rows for dataset in datasets),
        _RowChunkGrid(datasets) if has_grid else None,
    )


def supports_column_ranges(dataset: Dataset) -> bool:
    """Return whether any region can be read, which a 1-D input without a feature axis cannot."""
    return dataset.supports_regions and bool(dataset.schema.features.shape)


def get_max_row_steps(datasets: Sequence[Dataset]) -> tuple[int, ...]:
    """Return a shape on the sample axes that holds one chunk of any of `datasets`."""
    return tuple(map(max, zip(*(dataset.row_steps for dataset in datasets), strict=True)))


def _concatenate_partitions(datasets: Sequence[Dataset], samples: Axes) -> list[Partition]:
    partitions, offset = [], 0
    for index, dataset in enumerate(datasets):
        first_row = offset
        for child in dataset.partitions:
            region: Region | None = None
            row_offset = offset - first_row if samples.conflict else child.row_offset
            if samples.size != UNKNOWN and samples.conflict:
                # Without a common grid, the rows are numbered in the order in which they are read.
                region = (slice(offset, offset + child.n_rows),)
                offset += child.n_rows
            elif samples.size != UNKNOWN and child.region is not None:
                rows = slice(child.rows.start + offset, child.rows.stop + offset)
                region = (rows, *child.region[1:])
            partitions.append(Partition(region, child.name, row_offset, locator=[(index, child)]))
        if not samples.conflict:
            offset += dataset.schema.samples.shape[0]
    return partitions


@dataclass(frozen=True, eq=False)
class _RowChunkGrid:
    datasets: Sequence[Dataset]

    @property
    def row_steps(self) -> tuple[int, ...]:
        return get_max_row_steps(self.datasets)

    @cached_property
    def column_edges(self) -> Array:
        # Inputs with different chunks may have no common edge, so the widest chunks are used.
        return min((dataset.column_edges for dataset in self.datasets), key=len)

    def create_partition(self, rows: Region, columns: slice) -> Partition:
        children, offset = [], 0
        for index, dataset in enumerate(self.datasets):
            length = dataset.schema.samples.shape[0]
            span = slice(max(rows[0].start - offset, 0), min(rows[0].stop - offset, length))
            if span.start < span.stop:
                children.append((index, dataset.create_partition((span, *rows[1:]), columns)))
            offset += length
        return Partition(rows, columns=columns, locator=children)


def _read_partition(readers: Sequence[BlockReader], partition: Partition) -> Iterable[Block]:
    """Read the partitions in `locator`, each of which is paired with the index of its input."""
    children = partition.locator
    blocks = chain.from_iterable(readers[index].read_blocks(child) for index, child in children)
    if partition.columns is None:
        return blocks
    return [concatenate_blocks([_crop_columns(block, partition.columns) for block in blocks])]


def _crop_columns(block: Block, columns: slice) -> Block:
    if block.columns is None or block.columns == columns:
        return block
    start = columns.start - block.columns.start
    return replace(block, values=block.values[:, start : start + columns.stop - columns.start])


def _concatenate_schemas(schemas: Sequence[Schema], names: Sequence[str]) -> Schema:
    axes = [schema.samples for schema in schemas]
    conflicts = map(_find_conflict, axes, axes[1:], names, names[1:])
    conflict = next(filter(None, conflicts), None)
    lengths = [rows.size if conflict else rows.shape[0] for rows in axes]
    length = UNKNOWN if UNKNOWN in lengths else sum(lengths)
    samples = Axes((length,), (0,), conflict=conflict)
    if not conflict:
        samples = concatenate_axes(axes, length)
    densities = [schema.density for schema in schemas if schema.density is not None]
    return replace(
        schemas[0],
        samples=samples,
        dtype=np.result_type(*{schema.dtype for schema in schemas}),
        density=max(densities) if len(densities) == len(schemas) else None,
        covariate_names=frozenset.intersection(*(schema.covariate_names for schema in schemas)),
        index=None,
        load_index=partial(_concatenate_indexes, schemas),
        alignment=_merge_alignments(schemas, names),
        source_options=get_common_options(schemas),
    )


def concatenate_axes(axes: Sequence[Axes], length: int) -> Axes:
    """Concatenate the labels of `axes` along their first axis, whose total is `length`."""
    first, names = axes[0], None
    if all(member.names is not None for member in axes):
        names = tuple(name for member in axes for name in member.names or ())
    coords = {}
    for name, coord in first.coords.items():
        members = [member.coords[name] for member in axes if name in member.coords]
        if len(members) < len(axes) or not all(map(coord.has_same_scale, members)):
            continue
        if first.dims and first.dims[0] in coord.dims:
            values = np.concatenate([member.values for member in members])
            coords[name] = replace(coord, values=values)
        elif coord.dims or coord.is_projection or all(map(coord.equals, members)):
            coords[name] = coord
    return replace(first, shape=(length, *first.shape[1:]), names=names, coords=coords)


def load_row_index(schema: Schema) -> "pd.Index | None":
    """Return the row labels of a table, reading them if necessary."""
    index = schema.load_index() if schema.load_index else None
    return schema.index if index is None else index


def is_row_counter(index: "pd.Index") -> bool:
    """Return whether the labels only count the rows, as pandas' default index does."""
    return getattr(index, "step", None) == 1


def _concatenate_indexes(schemas: Sequence[Schema]) -> "pd.Index | None":
    schemas = [schema for schema in schemas if schema.n_rows]
    indexes = [index for index in map(load_row_index, schemas) if index is not None]
    if not indexes or len(indexes) < len(schemas):
        return None
    if all(map(is_row_counter, indexes)):
        return type(indexes[0])(range(sum(map(len, indexes))))
    return indexes[0].append(indexes[1:])


def _merge_alignments(schemas: Sequence[Schema], names: Sequence[str]) -> Alignment | None:
    """Mark the features that are absent, or recoded, in any of the inputs."""
    if schemas[0].alignment is None:
        return None
    index, is_recoded = schemas[0].alignment.index, schemas[0].alignment.is_recoded
    for schema, name in zip(schemas, names, strict=True):
        if (alignment := schema.alignment) is None or alignment.is_identity:
            continue
        index = np.where(alignment.is_absent, -1, index)
        is_recoded = is_recoded | alignment.is_recoded
        if index.max() < 0:
            raise ValueError(
                f"{name} shares no feature with the earlier inputs. {JOIN_FEATURES_HINT}"
            )
    return Alignment(index, is_recoded & (index >= 0))


def _find_conflict(earlier: Axes, later: Axes, earlier_name: str, name: str) -> str | None:
    """Return why consecutive inputs can be fitted together, but form no single labelled array."""
    if later.shape[1:] != earlier.shape[1:]:
        return f"{name} has rows of shape {later.shape}, and {earlier_name} of {earlier.shape}"
    if len(later.shape) > 1 and later.dims != earlier.dims:
        return f"{name} has the dimensions {later.dims}, and {earlier_name} has {earlier.dims}"
    if not _are_adjacent_rasters(earlier, later):
        return f"{name} does not continue the map grid of {earlier_name}"
    for key, left in earlier.coords.items():
        if (right := later.coords.get(key)) is None:
            continue
        if earlier.dims and earlier.dims[0] in left.dims:
            is_compatible = can_concatenate(left, right)
        else:
            is_compatible = not left.dims or left.equals(right)
        if not is_compatible or left.dims != right.dims:
            return f"{name} and {earlier_name} disagree on the coordinate {key!r}"
    return None


def can_concatenate(left: Coordinate, right: Coordinate) -> bool:
    """Return whether the values of two coordinates can share an axis."""

    def get_epoch(coord: Coordinate) -> object:
        units = str(coord.attrs.get("units"))
        return (units, coord.attrs.get("calendar")) if "since" in units else None

    return left.has_same_scale(right) and get_epoch(left) == get_epoch(right)


def _are_adjacent_rasters(earlier: Axes, later: Axes) -> bool:
    """Return whether the georeferencing of `earlier` also holds for the rows of `later`."""
    attribute_names = {*get_projection(earlier.coords), *get_projection(later.coords)}
    if len(earlier.shape) < 2 or not attribute_names:
        return True
    if not have_same_projection(earlier.coords, later.coords) or "gcps" in attribute_names:
        return False
    first, second = get_geotransform(earlier.coords), get_geotransform(later.coords)
    if first is None or second is None:
        return first == second
    height = earlier.shape[0] if len(earlier.shape) == 2 else 0
    expected = np.add(first, [height * first[2], 0, 0, height * first[5], 0, 0])
    # A difference in pixel size accumulates across the image.
    drift = np.abs(expected - second) * np.tile([1, later.shape[-1], later.shape[-2]], 2)
    return bool(drift.max() <= _PIXEL_TOLERANCE * np.hypot(first[1], first[4]))


def check_compatible(schemas: Sequence[Schema], names: Sequence[str]) -> None:
    """Reject inputs that are unlikely to be more rows of one quantity. join="rows" skips this."""
    for earlier, later in _list_pairs(schemas):
        check_same_quantity(schemas[earlier], schemas[later], names[earlier], names[later])
    if all(schema.n_features == 1 and len(schema.samples.shape) > 1 for schema in schemas):
        raise ValueError(
            f"{names[0]} and {names[1]} have one band each, so their pixels would be rows of a "
            f"single feature. {JOIN_HINTS}"
        )
    is_boolean = [schema.dtype == bool for schema in schemas]
    if any(is_boolean) and not all(is_boolean):
        raise ValueError(
            f"{names[is_boolean.index(True)]} holds booleans and other inputs hold numbers, as a "
            f"mask and its values do. Pass only the values. {JOIN_HINTS}"
        )
    check_disjoint_times([schema.samples for schema in schemas], names)


def _list_pairs(schemas: Sequence[Schema]) -> Iterable[tuple[int, int]]:
    """Pair each input with its predecessor, and with the first input that has feature labels."""
    is_labelled = [bool(schema.features.names or schema.features.coords) for schema in schemas]
    first_labelled = int(np.argmax(is_labelled))
    for later in range(1, len(schemas)):
        if first_labelled < later - 1:
            yield first_labelled, later
        yield later - 1, later


def check_same_features(earlier: Schema, later: Schema, earlier_name: str, name: str) -> None:
    """Raise ValueError unless both inputs have the same features in the same order."""
    if difference := find_difference(earlier.features, later.features, compare_quantity=False):
        hint = f" {JOIN_FEATURES_HINT}" if earlier.samples.shape == later.samples.shape else ""
        raise ValueError(f"{name} has {difference}, unlike {earlier_name}.{hint}")


def check_same_quantity(earlier: Schema, later: Schema, earlier_name: str, name: str) -> None:
    """Raise ValueError if the inputs differ in variable name, units or vertical level."""
    variables = (schema.features.variables or [schema.features] for schema in (earlier, later))
    for difference, remedy in filter(None, map(find_quantity_difference, *variables)):
        raise ValueError(
            f"{name} has {difference}, unlike {earlier_name}. {remedy} {JOIN_FEATURES_HINT} If "
            f"each variable has several files, list both in `variable` instead. {JOIN_ROWS_HINT}"
        )


def check_disjoint_times(axes: Sequence[Axes], names: Sequence[str]) -> None:
    """Raise ValueError if two inputs, whose sample axes are `axes`, have a time step in common."""
    if all(map(_is_before, axes, axes[1:])):
        return  # The usual case needs no loop over the times.
    owners: dict[object, int] = {}
    for index, rows in enumerate(axes):
        dim, *other_dims = rows.dims or [""]
        if (times := rows.coords.get(dim)) is None or not _is_time(dim, times):
            continue
        # Tiles of one map have the same times, but different spatial coordinates.
        spatial_coords = (rows.coords[name] for name in other_dims if name in rows.coords)
        tile = hash(tuple(tuple(coord.values.tolist()) for coord in spatial_coords))
        scale = (times.attrs.get(CALENDAR), str(times.attrs.get("units")))
        values = times.values.astype("M8[us]") if times.values.dtype.kind == "M" else times.values
        for position, time in enumerate(values.tolist()):
            owner = owners.setdefault((tile, scale, time), index)
            if time is not None and owner != index:
                raise ValueError(
                    f"{names[owner]} and {names[index]} both have {dim} "
                    f"{times.format_value(position)}, which would be counted twice. "
                    f"Remove the overlap. {JOIN_HINTS}"
                )


def _is_before(earlier: Axes, later: Axes) -> bool:
    """Return whether all labels of the first axis of `earlier` are less than those of `later`."""
    left, right = (rows.coords.get((rows.dims or [""])[0]) for rows in (earlier, later))
    if left is None or right is None or left.values.dtype != right.values.dtype:
        return False
    is_ordered = left.values.dtype.kind in "iufM" and left.values.size and right.values.size
    return bool(is_ordered and left.values.max() < right.values.min())


def find_scalar_time(first: Axes, later: Axes) -> str | None:
    """Return the scalar time coordinate that differs, if each input is a single time step."""
    times = {name: coord for name, coord in first.coords.items() if _is_time(name, coord)}
    if any(coord.dims for coord in times.values()):
        return None
    common = [name for name in times if name in later.coords]
    names = [name for name in common if not times[name].equals(later.coords[name])]
    return "time" if "time" in names else next(iter(names), None)


def _is_time(name: str, coord: Coordinate) -> bool:
    return name in _TIME_NAMES or coord.is_datetime or " since " in str(coord.attrs.get("units"))
