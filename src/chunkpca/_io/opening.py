"""`open_dataset`: from any input that a user can pass to a `Dataset`.

`open_request` recurses through sources, lists, paths and streams. `_open_single` passes each
single input to its format, and applies the options that are common to all formats.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkpca._data.covariates import check_covariates, derive_covariates, list_source_columns
from chunkpca._data.dataset import Dataset, add_version_check
from chunkpca._data.labels import NoSuchVariableError, format_list
from chunkpca._data.operators import MaskNodata
from chunkpca._data.options import OPTIONS, ReadOptions, Source
from chunkpca._data.provenance import IN_MEMORY, Provenance
from chunkpca._data.schema import (
    ROW_NUMBER,
    STORED_INDEX,
    UNEXPECTED,
    Axes,
    NoRowsError,
    Schema,
    create_row_axes,
)
from chunkpca._extras import import_optional
from chunkpca._formats.base import FormatRedirect
from chunkpca._formats.registry import BY_NAME, Format
from chunkpca._io.alignment import get_labels
from chunkpca._io.concatenation import check_compatible, concatenate_datasets, find_scalar_time
from chunkpca._io.detection import (
    detect_file_format,
    detect_object_format,
    is_frame,
    is_input_list,
    is_paths,
    is_readable_once,
    is_stream,
    list_data_files,
)
from chunkpca._io.features import (
    align_features,
    encode_selection,
    get_default_selection,
    get_selection,
    is_positional,
    select_features,
)
from chunkpca._io.joining import create_file_labels, join_datasets
from chunkpca._io.requests import (
    Request,
    collect_options,
    open_with_fallback,
    prefix_errors,
    record_options,
)
from chunkpca._io.streams import open_stream
from chunkpca._storage.location import MAX_CONCURRENT_REQUESTS, Location

NON_STRING_LABELS = "has_non_string_labels"
"""The key in `Schema.source_options` for a bare frame whose labels scikit-learn would ignore."""

_AXIS_OPTIONS = ("samples", "features")
_COMMON_OPTIONS = ("columns", "exclude", "nodata", "join", "weight", "format", "storage_options")
_FORMAT_OPTIONS = [option for option in OPTIONS if option not in _COMMON_OPTIONS]


def open_dataset(
    data: object,
    *,
    expected_features: Axes | None = None,
    allow_absent: bool = False,
    read_passthrough: bool = False,
    covariate_names: Sequence[str] = (),
    defaults: Mapping[str, object] | None = None,
) -> Dataset:
    """Open `data`, reading only its metadata.

    Parameters
    ----------
    data : object
        Any input that `PCA.fit` accepts.
    expected_features : Axes, optional
        The features of a model, to which the input is aligned.
    allow_absent : bool
        Whether expected features may be absent from the input.
    read_passthrough : bool
        Whether to read the `keep` columns.
    covariate_names : sequence of str
        The columns or coordinates to read into `Block.covariates`.
    defaults : mapping, optional
        The `Schema.source_options` of the input that the model was fitted on.
    """
    # Only a fit needs the weight column, so `attach_sample_weights` checks that it exists.
    weight = data.weight if isinstance(data, Source) else None
    names = list_source_columns([*covariate_names, *filter(None, [weight])])
    options = ReadOptions(data, read_passthrough=read_passthrough, covariate_names=names)
    is_fitted = expected_features is not None
    request = Request(options, expected_features, is_fitted, allow_absent, defaults or {})
    dataset = _open_input(request)
    check_covariates(dataset.schema, covariate_names)
    return dataset


def open_scores(data: object, components: Axes, read_passthrough: bool = False) -> Dataset:
    """Open scores of any subset of `components`. The caller matches their labels."""
    options = ReadOptions(data, read_passthrough=read_passthrough)
    dataset = _open_input(Request(options, components))
    unexpected = _list_excluded(dataset.schema, UNEXPECTED)
    if extra := [name for name in unexpected if re.fullmatch(r"pca\d+", name)]:
        raise ValueError(
            f"X has {format_list(extra)} among its columns, but there are {components.size} "
            "components. Rename those columns, or remove them with `exclude`."
        )
    return dataset


def _open_input(request: Request) -> Dataset:
    """Open the outermost input, whose `source` may name a weight column."""
    data = request.options.data
    check_versions = request.options.read_passthrough or request.expected is not None
    request = replace(request, check_versions=check_versions)
    if isinstance(data, Source):
        request = request.apply_source(data)
    elif is_frame(data) and request.expected:
        is_labelled = request.is_fitted and get_labels(request.expected)
        request = request.update_options(is_bare_frame=not is_labelled)
    dataset = open_request(request)
    is_named_pandas = hasattr(data, "iloc") and dataset.schema.features.names
    if is_named_pandas and not all(
        isinstance(label, str) for label in getattr(data, "columns", ())
    ):
        dataset = record_options(dataset, {NON_STRING_LABELS: True})
    if options := collect_options(data):
        schema = replace(dataset.schema, weight_column=request.options.weight)
        provenance = replace(dataset.provenance, options=options)
        dataset = replace(dataset, schema=schema, provenance=provenance)
    return dataset


class _Input(NamedTuple):
    """One of several inputs."""

    data: object
    name: str  # for error messages
    label: str  # for the names of joined features


def open_request(request: Request) -> Dataset:
    """Open the input of `request`, whatever its type."""
    options, data = request.options, request.options.data
    if isinstance(data, Source):
        return open_request(request.apply_nested_source(data))
    if is_paths(data):
        files = list_data_files(options)
        if len(files) == 1:
            file_format = detect_file_format(files[0], options.format)
            return _open_single(file_format, request.update_options(data=files[0]))
        names = [str(file) for file in files]
        inputs = list(map(_Input, files, names, create_file_labels(names)))
        return _open_multiple(inputs, request.update_options(dataset_files=frozenset(files)))
    if is_input_list(data):
        variables = [getattr(item, "name", None) for item in data]
        if options.join is None and request.find_variable_order(variables):
            request = request.update_options(join="features")
        noun = "Input" if request.options.join == "features" else "Block"
        inputs = [_Input(item, f"{noun} {index}", str(index)) for index, item in enumerate(data)]
        return _open_multiple(inputs, request)
    if is_stream(data):
        return open_stream(request, open_request)
    return _open_single(detect_object_format(data), request)


def _open_multiple(inputs: Sequence[_Input], request: Request) -> Dataset:
    """Concatenate the rows of `inputs`, or else their features if the fit was on a join."""
    may_join = request.options.join is None and "join" in request.defaults
    defaults = {"join": "features"} if may_join else {}
    # Opening consumes an iterator, so the first attempt must be the likely one.
    prefer_join = may_join and any(is_readable_once(item.data) for item in inputs)
    return open_with_fallback(request, defaults, partial(_combine_inputs, inputs), prefer_join)


def _combine_inputs(inputs: Sequence[_Input], request: Request) -> Dataset:
    try:
        if request.options.join == "features" and len(inputs) > 1:
            return _join_inputs(inputs, request)
        return _concatenate_inputs(inputs, request)
    except NoSuchVariableError:
        # Each variable may be stored in separate files.
        requests = request.split_by_variable()
        groups = [[item for item in inputs if _has_variable(item, child)] for child in requests]
        if not groups or not all(groups):
            raise
    used_names = {item.name for group in groups for item in group}
    if unused := [item.name for item in inputs if item.name not in used_names]:
        variables = format_list([child.options.variable for child in requests])
        raise ValueError(
            f"{unused[0]} has no variable among {variables}. Omit it, with a list of files or a "
            "narrower glob."
        )
    return _join_variables(list(map(_open_multiple, groups, requests)), requests, request)


def _has_variable(item: _Input, request: Request) -> bool:
    if is_readable_once(item.data):
        return False
    try:
        open_request(request.update_options(data=item.data, join=None))
    except NoSuchVariableError:
        return False
    return True


def _join_variables(
    datasets: Sequence[Dataset], children: Sequence[Request], request: Request
) -> Dataset:
    labels = [str(child.options.variable) for child in children]
    dataset = join_datasets(datasets, [f"The variable {label!r}" for label in labels], labels)
    return align_features(select_features(dataset, request), request)


def _join_inputs(inputs: Sequence[_Input], request: Request) -> Dataset:
    items, names, labels = zip(*inputs, strict=True)
    datasets = _open_all(request.split_by_input(items, names))
    order = request.find_variable_order([dataset.schema.features.name for dataset in datasets])
    if order != sorted(order) and not any(map(is_readable_once, items)):
        # Each input was opened with the axes and defaults of another variable.
        return _join_inputs([inputs[index] for index in order], request)
    options = {"join": "features", "inputs": [child.schema.source_options for child in datasets]}
    dataset = record_options(join_datasets(datasets, names, labels), options)
    return align_features(select_features(dataset, request), request)


def _concatenate_inputs(inputs: Sequence[_Input], request: Request) -> Dataset:
    inputs = list(inputs)
    while True:
        try:
            first = open_request(request.replace_input(inputs[0].data, inputs[0].name))
            break
        except NoRowsError:
            if len(inputs) == 1:
                raise
            del inputs[0]  # An empty table does not reveal its features.
    if len(inputs) == 1:
        return first
    later = request.create_continuation(first.schema)
    requests = [later.replace_input(item.data, item.name) for item in inputs[1:]]
    second = _open_named(requests[0])
    time = find_scalar_time(first.schema.samples, second.schema.samples)
    if time and request.can_infer_samples:
        return _concatenate_inputs(inputs, request.update_options(samples=time))
    datasets = [first, second, *_open_all(requests[1:])]
    names = [item.name for item in inputs]
    if request.options.join is None:
        check_compatible([dataset.schema for dataset in datasets], names)
    return concatenate_datasets(datasets, names)


def _open_all(requests: Sequence[Request]) -> list[Dataset]:
    datasets = list(map(_open_named, requests[:1]))
    # Opening a remote file mostly waits for its header, so those requests overlap.
    is_remote = any(dataset.provenance.is_remote for dataset in datasets)
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return [*datasets, *(pool.map if is_remote else map)(_open_named, requests[1:])]


def _open_named(request: Request) -> Dataset:
    with prefix_errors(request.name):
        return open_request(request)


def _open_single(input_format: Format, request: Request) -> Dataset:
    """Open one input, with the `nodata`, `variable` and axes of the fit as defaults."""
    options, stored = request.options, request.defaults
    if options.nodata is None and "nodata" in stored:
        request = request.update_options(nodata=stored["nodata"])
    has_axes = options.samples is not None or options.features is not None
    has_variable = options.variable is not None or request.variables
    names = ([] if has_variable else ["variable"]) + ([] if has_axes else [*_AXIS_OPTIONS])
    supported = input_format.import_reader().OPTIONS
    defaults = {name: stored[name] for name in names if name in stored and name in supported}

    def open_candidate(candidate: Request) -> Dataset:
        dataset = _open_format(input_format, candidate)
        ndim = dataset.schema.source_options.get("ndim")
        if not has_axes and ndim not in (None, stored.get("ndim")):
            raise ValueError(f"The input has {ndim} dimensions instead of {stored['ndim']}.")
        return dataset

    try:
        return open_with_fallback(request, defaults, open_candidate)
    except NoRowsError:
        if request.first is None:
            raise
        return _create_empty_dataset(request.first, options.data)


def _create_empty_dataset(schema: Schema, data: object) -> Dataset:
    provenance = Provenance.from_files(data) if isinstance(data, Location) else IN_MEMORY
    return Dataset(replace(schema, samples=create_row_axes(0)), _read_nothing, [], provenance, 0)


def _read_nothing(partition: object) -> tuple[()]:
    return ()


def _open_format(input_format: Format, request: Request) -> Dataset:
    supported = input_format.import_reader().OPTIONS
    is_layer = input_format.name in ("anndata", "cellranger") and request.defaults.get("is_layer")
    if is_layer and not request.options.variable:
        # There is no fallback, because these formats would silently read their main matrix.
        request = request.update_options(variable=request.defaults["variable"])
    if "variable" in supported and (children := request.split_by_variable()):
        variables = [child.options.variable for child in children]
        context = f"PCA was fitted on the variables {variables}"
        with nullcontext() if request.variables else prefix_errors(context):
            datasets = [_open_format(input_format, child) for child in children]
        return _join_variables(datasets, children, request)

    dataset = _call_reader(input_format, request)
    if isinstance(dataset, FormatRedirect):
        return _open_format(BY_NAME[dataset.format], request.update_options(data=dataset.data))
    _check_supported(request, input_format.name, supported)
    options, schema = request.options, dataset.schema
    recorded = _encode_options(options, schema, input_format.name)
    if "columns" in supported:  # The format has applied `columns` and `exclude`.
        selection = get_selection(request)
        default = get_default_selection(request, _count_columns(schema))
        if default and not selection and not (schema.excluded_columns and schema.features.names):
            return _open_format(input_format, request.update_options(**default))
        request = replace(request.update_options(columns=None, exclude=None), defaults={})
        if selection and is_positional(schema.features):
            unselected = _call_reader(input_format, request)
            if isinstance(unselected, Dataset) and is_positional(unselected.schema.features):
                recorded |= encode_selection(selection, _count_columns(unselected.schema))

    if hasattr(options.data, "iloc") and options.data.ndim == 1:  # a pandas Series
        dataset = replace(dataset, schema=replace(schema, index=options.data.index))
    if request.check_versions:
        dataset = add_version_check(dataset)
    dataset = derive_covariates(dataset, options.covariate_names)
    if options.nodata is not None:
        dataset = dataset.apply(MaskNodata(options.nodata))
    return align_features(select_features(record_options(dataset, recorded), request), request)


def _call_reader(input_format: Format, request: Request) -> Dataset | FormatRedirect:
    """Call the format's `open_dataset`, with the expected features translated to plain options."""
    open_input = input_format.import_reader().open_dataset
    options, expected, first = request.options, request.expected, request.first
    if expected is not None:
        options = replace(
            options,
            default_features=expected.grid.dims,
            default_columns=expected.names,
            is_positional=not expected.names,
            infer_features=first is not None,
        )
    if first is not None:  # Later tables are parsed in the same way as the first.
        numbers = _list_excluded(first, ROW_NUMBER)
        has_header = first.features.names is not None or first.samples.names is not None
        header = options.header if has_header else bool(options.header)
        options = replace(options, row_number_columns=numbers, header=header)
    dataset: Dataset | FormatRedirect = open_input(options)
    if isinstance(dataset, Dataset) and first is not None:
        _check_later_table(dataset.schema, first, request)
    elif isinstance(dataset, Dataset) and expected is not None:
        count = len(_list_excluded(dataset.schema, ROW_NUMBER))
        if count and dataset.schema.n_features + count == expected.size:
            # By position, the columns that look like row numbers are expected features.
            dataset = open_input(replace(options, row_number_columns=()))
    return dataset


def _check_later_table(schema: Schema, first: Schema, request: Request) -> None:
    """Reject numeric columns, and types of `keep` columns, that the first table does not have."""
    ignored = set(_list_excluded(first, UNEXPECTED, STORED_INDEX))
    if extra := [name for name in _list_excluded(schema, UNEXPECTED) if name not in ignored]:
        raise ValueError(
            f"{request.name} has numbers in {format_list(extra)}, which the first table lacks or "
            "has as another type. Name the features with `columns`."
        )
    if schema.passthrough and first.passthrough and isinstance(request.options.data, Location):
        is_convertible = import_optional("chunkpca._formats.table_output", "tables").is_convertible
        fields = zip(schema.passthrough.schema, first.passthrough.schema, strict=False)
        for actual, expected in fields:
            if actual.name == expected.name and not is_convertible(actual.type, expected.type):
                raise ValueError(
                    f"{request.name} has {actual.name!r} as {actual.type}, and the first file as "
                    f"{expected.type}. Use one type in all files."
                )


def _check_supported(request: Request, format_name: str, supported: Collection[str]) -> None:
    for option in (option for option in _FORMAT_OPTIONS if option not in supported):
        is_listed = option == "variable" and request.variables
        if is_listed or getattr(request.options, option) is not None:
            hint = " It names columns of a table." if option == "keep" else ""
            raise ValueError(f"`{option}` does not apply to {format_name} input.{hint} Remove it.")


def _encode_options(options: ReadOptions, schema: Schema, format_name: str) -> dict[str, object]:
    """Return the options that define the features, as JSON. Named axes are in the features."""
    names = ["variable", "nodata", *(_AXIS_OPTIONS if schema.features.dims is None else ())]
    encoded = {name: value for name in names if (value := getattr(options, name)) is not None}
    if not encoded.keys().isdisjoint(_AXIS_OPTIONS):
        encoded["ndim"] = len(schema.samples.shape) + len(schema.features.shape)
    if format_name == "anndata" and options.variable not in (None, "X"):
        encoded["is_layer"] = True
    return {name: np.asarray(value).tolist() for name, value in encoded.items()}


def _list_excluded(schema: Schema, *reasons: str) -> tuple[str, ...]:
    return tuple(name for name, reason in schema.excluded_columns.items() if reason in reasons)


def _count_columns(schema: Schema) -> int:
    return schema.n_features + len(schema.excluded_columns)
