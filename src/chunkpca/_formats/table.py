"""Column selection, row labels and transposition, which are the same in every table format."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkpca._data.block import BLOCK_BYTES, Block, Partition
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import find_unique_indices, format_list, make_unique, resolve_selector
from chunkpca._data.options import ColumnSelector, ReadOptions
from chunkpca._data.provenance import StorageKind
from chunkpca._data.schema import (
    ROW_NUMBER,
    STORED_INDEX,
    UNEXPECTED,
    NoRowsError,
    PassthroughSchema,
    Schema,
    create_column_axes,
    create_row_axes,
)
from chunkpca._formats.table_output import attach_passthrough
from chunkpca._math.arrays import Array, DType, split_range

if TYPE_CHECKING:
    import pandas as pd

ArrowArray: TypeAlias = pa.Array | pa.ChunkedArray
Opener: TypeAlias = Callable[[ReadOptions], Dataset]
ColumnReader: TypeAlias = Callable[[int], Iterable[ArrowArray]]
"""Yields the column at an index from its first row on, in batches."""

TABLE_OPTIONS = frozenset({"columns", "exclude", "keep", "samples", "features"})
"""The options of `source` that every table format applies itself."""

# Reasons for which a column is not a feature by default.
EMPTY = "empty"
TEXT = "text"
CATEGORIES = "categories"
DATES = "dates or times"

MIN_COUNTER_ROWS = 5
"""With fewer rows, a feature of small integers is too often 0, 1, 2, ... by chance."""

_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0|rownames|")
_WIDE_BLOCK_ROWS = 256
_MAX_TRANSPOSED_BYTES = 2**30


@dataclass(frozen=True)
class Column:
    """The name and the type of a table's column."""

    name: str
    dtype: DType | None  # None if it is not numeric
    reason: str = ""  # why it is not a feature by default
    width: int | None = None  # the length of its lists of numbers, or 0 if they are unusable

    @property
    def feature_names(self) -> list[str]:
        if not self.width:
            return [self.name]
        return [f"{self.name}_{index}" for index in range(self.width)]


@dataclass(frozen=True, eq=False)
class Selection:
    """The role of each column of a table. All indices refer to `columns`."""

    table_name: str  # for error messages
    columns: Sequence[Column]
    feature_indices: list[int]
    passthrough_indices: list[int]  # empty unless they are to be read
    covariate_indices: Mapping[str, int]
    index_levels: list[int]  # the stored index, or else the row numbers
    identifiers: list[int]  # other columns that may identify the rows
    schema: Schema  # without rows, row labels and passthrough columns

    @property
    def auxiliary_indices(self) -> list[int]:
        """The passthrough and covariate columns."""
        return list(dict.fromkeys([*self.passthrough_indices, *self.covariate_indices.values()]))

    @property
    def read_indices(self) -> list[int]:
        """All columns to read, starting with the features."""
        return list(dict.fromkeys([*self.feature_indices, *self.auxiliary_indices]))

    @property
    def row_bytes(self) -> int:
        return int(self.schema.row_bytes)

    @property
    def block_rows(self) -> int:
        # Each column of a block costs a call, which a wide table must amortize over enough rows.
        min_rows = _WIDE_BLOCK_ROWS if len(self.feature_indices) > _WIDE_BLOCK_ROWS else 1
        return max(BLOCK_BYTES // self.row_bytes, min_rows)

    def create_schema(
        self,
        n_rows: int,
        passthrough: PassthroughSchema | None,
        read_column: ColumnReader | None = None,
        default_index: range | None = None,
    ) -> Schema:
        """Complete the schema. Its row labels come from `read_column`, or else `default_index`."""
        schema = replace(self.schema, samples=create_row_axes(n_rows), passthrough=passthrough)
        if read_column is None:
            return schema
        return replace(schema, load_index=partial(self._load_index, read_column, default_index))

    def _load_index(self, read_column: ColumnReader, default: range | None) -> "pd.Index | None":
        """Read the stored index or, if that only counts the rows, a mostly distinct identifier."""
        import pandas as pd

        levels = [_to_index(read_column(i), self.columns[i].name) for i in self.index_levels]
        if len(levels) > 1:
            return pd.MultiIndex.from_arrays(levels)
        stored = None if default is None else pd.RangeIndex(default)
        stored = levels[0] if levels else stored
        if stored is not None and not (isinstance(stored, pd.RangeIndex) and stored.step == 1):
            return stored
        for index in self.identifiers:
            name, batches = self.columns[index].name, filter(len, read_column(index))
            first = next(batches, None)
            if first is not None and 2 * _to_index([first], name).nunique() > len(first):
                return _to_index(chain([first], batches), name)
        return stored


def _to_index(batches: Iterable[ArrowArray], name: str) -> "pd.Index":
    import pandas as pd

    arrays = list(batches)
    index = pd.Index(pd.concat([array.to_pandas() for array in arrays]) if arrays else [])
    if is_row_counter(arrays):
        index = pd.RangeIndex(len(index)) + int(str(index[0]).startswith("1"))
    return index.rename(None if name.startswith(("Unnamed: ", "__")) else name)


def is_row_counter(batches: Iterable[ArrowArray]) -> bool:
    """Test whether a column of numbers, or of their text, is 0, 1, 2, ... or 1, 2, 3, ..."""
    start, row_count = 0, 0
    for batch in filter(len, batches):
        try:
            text = pc.replace_substring(batch, ",", ".") if batch.type == pa.string() else batch
            numbers = text.cast(pa.float64())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return False
        if numbers.null_count:
            return False
        # Arrow's `to_numpy` would import pandas.
        values = np.from_dlpack(pa.concat_arrays(getattr(numbers, "chunks", [numbers])))
        start = start if row_count else int(values[0] == 1)
        if not np.array_equal(values, np.arange(len(values)) + start + row_count):
            return False
        row_count += len(values)
    return row_count >= MIN_COUNTER_ROWS


def check_has_rows(n_rows: int, options: ReadOptions, table_name: str) -> None:
    """Raise `NoRowsError` if the features would have to be inferred from an empty table."""
    if not n_rows and options.infer_features:
        raise NoRowsError(f"{table_name} has no rows.")


def select_columns(
    columns: Sequence[Column],
    options: ReadOptions,
    table_name: str,
    is_named: bool = True,
    find_row_numbers: Callable[[list[int]], Iterable[int]] | None = None,
) -> Selection:
    """Assign a role to each of a table's `columns`, according to its type and to `options`.

    Files pass `find_row_numbers`, which receives indices and returns those of the row counters.
    """
    names = [column.name for column in columns]
    passthrough = _resolve_indices(names, options.keep, "keep")
    excluded = _resolve_indices(names, options.exclude, "exclude")
    covariate_names = [name for name in options.covariate_names if name in names]
    covariates = find_unique_indices(names, covariate_names, "Weights or steps use").tolist()
    default_names = (is_named and options.default_columns) or ()

    default_reasons = _get_default_reasons(columns)
    reasons = default_reasons | dict.fromkeys(covariates, "a weight or a covariate")
    reasons |= dict.fromkeys(excluded, "in `exclude`") | dict.fromkeys(passthrough, "in `keep`")
    candidates = [index for index in range(len(columns)) if index not in reasons]
    lists = [index for index in candidates if columns[index].width is not None]
    row_numbers: list[int] = []
    if lists:
        # Scalars beside an embedding are identifiers or labels, and would dominate it.
        reasons |= dict.fromkeys(set(candidates) - set(lists), "beside a list column")
    elif options.row_number_columns is not None:
        row_numbers = [index for index in candidates if names[index] in options.row_number_columns]
    elif find_row_numbers and options.columns is None and not default_names:
        is_required = options.is_positional and len(candidates) == 1
        row_numbers = [] if is_required else list(find_row_numbers(candidates))
    reasons |= dict.fromkeys(row_numbers, ROW_NUMBER)

    features = _find_features(columns, default_names, excluded)
    if options.columns is not None:
        requested = _resolve_indices(names, options.columns, "columns")
        features = [index for index in requested if index not in excluded]
    elif not features and len(lists) > 1:
        raise ValueError(
            f"{table_name} has lists of numbers in {format_list([names[i] for i in lists])}. "
            "Choose the features with `columns`."
        )
    elif not features:
        features = [index for index in candidates if index not in reasons]
    unused = sorted(set(range(len(columns))) - set(features))
    other_reason = UNEXPECTED if options.columns is None else "not in `columns`"
    unused_reasons = {names[index]: reasons.get(index, other_reason) for index in unused}
    _check_features([columns[i] for i in features], default_names, unused_reasons, table_name)

    feature_names = [name for index in features for name in columns[index].feature_names]
    schema = Schema(
        create_row_axes(0),
        create_column_axes(len(feature_names), feature_names if is_named else None),
        np.result_type(*{columns[index].dtype for index in features}),
        covariate_names=frozenset(covariate_names),
        excluded_columns=unused_reasons,
    )
    labels = {index: default_reasons.get(index) for index in unused if index not in excluded}
    return Selection(
        table_name,
        columns,
        feature_indices=features,
        passthrough_indices=passthrough if options.read_passthrough else [],
        covariate_indices=dict(zip(covariate_names, covariates, strict=True)),
        index_levels=[i for i in labels if labels[i] == STORED_INDEX] or row_numbers[:1],
        identifiers=[i for i in labels if labels[i] in (TEXT, CATEGORIES, DATES)],
        schema=schema,
    )


def _resolve_indices(names: Sequence[str], selector: ColumnSelector, option: str) -> list[int]:
    if selector is None:
        return []
    indices: list[int] = resolve_selector(names, len(names), selector, option).tolist()
    if option != "exclude" and len(set(indices)) < len(indices):
        raise ValueError(f"`{option}` names a column twice.")
    if option == "keep" and len({names[index] for index in indices}) < len(indices):
        raise ValueError("`keep` selects several columns of one name. Select one by its index.")
    return indices


def _get_default_reasons(columns: Sequence[Column]) -> dict[int, str]:
    """Return why columns are not features by default. An unusable list column raises later."""
    reasons = {}
    is_leading = True  # pandas writes the levels of an index first, without names.
    for index, column in enumerate(columns):
        is_leading = is_leading and column.name.startswith("Unnamed: ")
        if column.reason and column.width is None:
            reasons[index] = column.reason
        elif is_leading or _INDEX_NAME.fullmatch(column.name):
            reasons[index] = STORED_INDEX
    return reasons


def _find_features(
    columns: Sequence[Column], feature_names: Sequence[str], excluded: Sequence[int]
) -> list[int]:
    """Return the indices of the columns that contain any of `feature_names`, in table order."""
    if not feature_names:
        return []
    names = {*feature_names, *make_unique(feature_names)}
    matches = {i for i, column in enumerate(columns) if not names.isdisjoint(column.feature_names)}
    return sorted(matches.difference(excluded))


def _check_features(
    columns: Sequence[Column],
    default_names: Sequence[str],
    unused_reasons: Mapping[str, str],
    table_name: str,
) -> None:
    if not columns:
        summary = "; ".join(f"{name!r} is {why}" for name, why in list(unused_reasons.items())[:12])
        message = f"{table_name} has no column of numbers to use: {summary or 'it has no columns'}."
        if ROW_NUMBER in unused_reasons.values():
            message += " To use the row number, name it in `columns`."
        raise ValueError(message)
    names = set(default_names)
    for column in columns:
        if column.dtype is None:
            raise ValueError(
                f"{table_name}: the column {column.name!r} is {column.reason}, but features must "
                "be numbers or flat lists of numbers. Convert it, or name it in `exclude`."
            )
        # A list of another length is another vector, and not a subset or a superset of features.
        name, width = column.name, column.width
        is_expected = width and f"{name}_0" in names
        if is_expected and (column.feature_names[-1] not in names or f"{name}_{width}" in names):
            raise ValueError(
                f"{table_name}: the lists in {name!r} have {width} values from row 0 on, "
                f"but the expected features are {format_list(default_names)}."
            )


def is_transposed(options: ReadOptions) -> bool:
    """Return whether `samples` and `features` make each column of a table a sample."""
    sample_axes = set()
    for selector, offset in [(options.samples, 0), (options.features, 1)]:
        if selector is not None:
            axes = np.ravel(selector).tolist()
            sample_axes.add((axes[0] + offset) % 2 if axes in ([0], [1], [-1], [-2]) else None)
    if None in sample_axes or len(sample_axes) > 1:
        raise ValueError(
            "The input is a table, so `samples` is 0 for its rows or 1 for its columns, and "
            "`features` is the other axis. To choose columns by name, use `columns`."
        )
    return 1 in sample_axes


def support_transposition(open_table: Opener) -> Opener:
    """Decorate a table format's `open_dataset`, so that it applies `samples` and `features`."""

    @wraps(open_table)
    def open_dataset(options: ReadOptions) -> Dataset:
        if is_transposed(options):
            return _open_transposed(open_table, options)
        return open_table(options)

    return open_dataset


def _open_transposed(open_table: Opener, options: ReadOptions) -> Dataset:
    """Load a table into memory. `keep`, or else the first label column, names the features."""
    table_options = replace(
        options,
        default_columns=None,
        row_number_columns=None,
        infer_features=True,
        is_positional=False,
        covariate_names=(),
        read_passthrough=True,
    )
    table = open_table(table_options)
    reasons = table.schema.excluded_columns
    label_name = next((name for name in reasons if reasons[name] in (STORED_INDEX, TEXT)), None)
    if options.keep is None and label_name is not None:
        table = open_table(replace(table_options, keep=label_name))
    values, labels = _load_rows(table)
    n_features, n_samples = values.shape
    has_names = len(labels) == n_features and None not in labels
    has_names = has_names and labels != list(range(n_features))
    sample_names, reasons = table.schema.features.names, table.schema.excluded_columns
    schema = Schema(
        replace(create_row_axes(n_samples), names=sample_names),
        create_column_axes(n_features, list(map(str, labels)) if has_names else None),
        values.dtype,
        excluded_columns={name: reasons[name] for name in reasons if name != label_name},
        notes=table.schema.notes,
    )
    block_rows = max(int(BLOCK_BYTES / max(schema.row_bytes, 1)), 1)
    partitions = [Partition((rows,)) for rows in split_range(n_samples, block_rows)]
    provenance = replace(table.provenance, kind=StorageKind.MEMORY)
    dataset = Dataset(schema, partial(_read_array, values.T), partitions, provenance, BLOCK_BYTES)
    if not options.read_passthrough:
        return dataset
    columns = {"sample": sample_names or range(n_samples)}
    return attach_passthrough(dataset, columns, restore=pa.table, is_required=False)


def _load_rows(table: Dataset) -> tuple[Array, list[object]]:
    """Return all values of `table`, and its first passthrough column."""
    arrays, labels = [np.empty((0, table.schema.n_features), table.schema.dtype)], []
    total_bytes = 0
    for block in table.read_blocks():
        total_bytes += block.values.nbytes
        if max(total_bytes, table.schema.n_rows * table.schema.row_bytes) > _MAX_TRANSPOSED_BYTES:
            raise ValueError(
                "A table with one column per sample is held in memory, and this one exceeds the "
                "limit of 1 GiB. Store its numbers as .npy or zarr, which allow samples=1 at any "
                "size."
            )
        arrays.append(block.values)
        if block.passthrough is not None and block.passthrough.num_columns:
            labels += block.passthrough.column(0).to_pylist()
    return np.concatenate(arrays), labels


def _read_array(values: Array, partition: Partition) -> Iterator[Block]:
    yield Block(values[partition.rows])
