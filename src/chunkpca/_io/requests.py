"""`Request`: the user's options for an input, and the features that the caller expects of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import NoSuchVariableError
from chunkpca._data.options import OPTIONS, ReadOptions, Source
from chunkpca._data.schema import Axes, Schema
from chunkpca._io.detection import is_input_list, is_paths, is_stream

# Stored options that apply to a join as a whole, and not to each of its inputs.
_JOIN_OPTIONS = ("columns", "exclude", "column_count", "join", "inputs")


@dataclass(frozen=True, eq=False)
class Request:
    """An input to open. A format receives only `options`.

    Attributes
    ----------
    options : ReadOptions
        The input and the user's options.
    expected : Axes, optional
        The features to read if the user selected none. The result is aligned to them if
        `is_fitted` or `first` is set.
    is_fitted : bool
        Whether `expected` holds the features of a model.
    allow_absent : bool
        Whether expected features may be absent from the input.
    defaults : mapping
        The `Schema.source_options` of the fit, which apply where the user gave no option.
    check_versions : bool
        Whether blocks may be read after the call returns, so that each must check its files.
    variables : tuple of str
        The variables to read, if the user named several.
    first : Schema, optional
        The first input of the row concatenation that this one continues.
    name : str
        Identifies the input in error messages.
    """

    options: ReadOptions
    expected: Axes | None = None
    is_fitted: bool = False
    allow_absent: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    check_versions: bool = False
    variables: tuple[str, ...] = ()
    first: Schema | None = None
    name: str = "X"

    @property
    def can_infer_samples(self) -> bool:
        """Whether neither the user nor a model determines the sample axes."""
        values = (self.options.samples, self.options.features, self.options.join, self.expected)
        return all(value is None for value in values)

    def update_options(self, **changes: Any) -> "Request":
        """Return the request with `changes` applied to its options."""
        return replace(self, options=replace(self.options, **changes))

    def replace_input(self, data: object, name: str) -> "Request":
        """Return the request for `data`, an item of a list or a stream, which is called `name`."""
        return replace(self, options=replace(self.options, data=data), name=name)

    def apply_source(self, source: Source) -> "Request":
        """Validate the options of `source`, and return the request for its data."""
        changes = _get_options(source)
        if source.join not in (None, "rows", "features"):
            raise ValueError(f'`join` must be "rows" or "features", but it is {source.join!r}.')
        if not isinstance(source.weight, str | None):
            raise ValueError("`weight` must be a column name. Pass an array as `sample_weight`.")
        data, request = source.data, self
        is_list = isinstance(data, list | tuple)
        if source.join == "features" and is_list and not (is_paths(data) or is_input_list(data)):
            data = [Source(item) for item in data]  # 1-D arrays would otherwise be rows.
        for option in ("join", "format", "storage_options"):
            if option in changes and not _accepts_option(data, option):
                inputs = "several inputs" if option == "join" else "paths and URLs"
                raise ValueError(f"`{option}` applies only to {inputs}. Remove it.")
        if not isinstance(source.variable, str | None):
            names = tuple(map(str, np.ravel(np.array(source.variable, object))))
            if not names or len(set(names)) < len(names):
                raise ValueError("`variable` must name at least one variable, and each only once.")
            changes["variable"] = names[0] if len(names) == 1 else None
            request = self if len(names) == 1 else replace(self, variables=names)
        return request.update_options(data=data, **changes)

    def apply_nested_source(self, source: Source) -> "Request":
        """Return the request for a `source` in a list, in a stream or in another `source`."""
        for option in ("columns", "exclude", "variable", "keep"):
            if getattr(source, option) is not None and getattr(self.options, option) is not None:
                raise ValueError(f"`{option}` is given twice, in one `source` inside another.")
        if source.weight is not None:
            raise ValueError("`weight` applies to all rows. Pass it to the outermost `source`.")
        return self.update_options(join=None).apply_source(source)

    def create_continuation(self, first: Schema) -> "Request":
        """Return the request for the inputs whose rows follow those of `first`."""
        model = self.expected if self.is_fitted else None
        if model and (model.names or model.coords or model.variables or model.cells):
            return replace(self, first=first)
        return replace(self, expected=first.features, is_fitted=False, first=first)

    def split_by_input(self, inputs: Sequence[object], names: Sequence[str]) -> list["Request"]:
        """Return one request for each of the `inputs` of a feature join."""
        features: Sequence[Axes | None] = [None] * len(inputs)
        if self.expected and len(self.expected.variables) == len(inputs):
            features = self.expected.variables
        elif self.expected and self.expected.dims:
            features = [replace(self.expected, names=None)] * len(inputs)
        # The first table supplies the `keep` columns. Reading them as covariates compares them.
        table_index = next((i for i, data in enumerate(inputs) if not hasattr(data, "dtype")), 0)
        covariates = (*self.options.covariate_names, *self.options.passthrough_names)
        shared = self._defer_selection().update_options(join=None, covariate_names=covariates)
        defaults = self.defaults.get("inputs", ())
        if len(defaults) != len(inputs):
            defaults = [shared.defaults] * len(inputs)
        requests = []
        for index, data in enumerate(inputs):
            request = replace(shared, expected=features[index], defaults=defaults[index])
            if index != table_index:
                request = request.update_options(read_passthrough=False, keep=None)
            requests.append(request.replace_input(data, names[index]))
        return requests

    def split_by_variable(self) -> list["Request"]:
        """Return one request for each variable, if the user or the model names several."""
        fitted = {str(axes.name): axes for axes in self.expected.variables} if self.expected else {}
        if self.options.variable is not None or not (self.variables or fitted):
            return []
        is_other_set = self.variables and set(self.variables) != set(fitted)
        names = self.variables if is_other_set else tuple(fitted)
        shared, requests = self._defer_selection(), []
        for index, name in enumerate(names):
            read_passthrough = self.options.read_passthrough and index == 0
            request = shared.update_options(variable=name, read_passthrough=read_passthrough)
            requests.append(replace(request, variables=(), expected=fitted.get(name)))
        return requests

    def _defer_selection(self) -> "Request":
        """Return the request for an input whose features are selected after they are joined."""
        request = self.update_options(columns=None, exclude=None, is_joined=True)
        defaults = drop_join_options(self.defaults)
        return replace(request, defaults=defaults, is_fitted=False, allow_absent=False, first=None)

    def find_variable_order(self, names: Sequence[object]) -> list[int]:
        """Return the index in `names` of each expected variable. Empty if the variables differ."""
        expected = [axes.name for axes in self.expected.variables] if self.expected else []
        order = [names.index(name) for name in expected if name in names]
        return order if len(order) == len(expected) == len(names) else []


def _get_options(source: Source) -> dict[str, object]:
    return {name: value for name in OPTIONS if (value := getattr(source, name)) is not None}


def _accepts_option(data: object, option: str) -> bool:
    if isinstance(data, Source):
        return option != "join" and _accepts_option(data.data, option)
    if is_input_list(data):
        return option == "join" or any(_accepts_option(item, option) for item in data)
    return is_paths(data) or is_stream(data)


def collect_options(data: object) -> dict[str, object]:
    """Return the options of all nested sources that affect the values, to identify a checkpoint."""
    options: dict[str, object] = {}
    children: dict[object, object] = {}
    if isinstance(data, Source):
        options, children = _get_options(data), {"data": data.data}
        options.pop("storage_options", None)
    elif is_input_list(data):
        children = dict(enumerate(data))
    for key, child in children.items():
        options |= {f"{key}.{name}": value for name, value in collect_options(child).items()}
    return options


def record_options(dataset: Dataset, options: Mapping[str, object]) -> Dataset:
    """Add `options` to `Schema.source_options`, which a model uses as defaults for later inputs."""
    if not options:
        return dataset
    merged = {**dataset.schema.source_options, **options}
    return replace(dataset, schema=replace(dataset.schema, source_options=merged))


def get_common_options(schemas: Sequence[Schema]) -> dict[str, object]:
    """Return the `source_options` that have the same value in all `schemas`."""
    return {
        name: value
        for name, value in schemas[0].source_options.items()
        if all(schema.source_options.get(name) == value for schema in schemas)
    }


def drop_join_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return the `source_options` that mean the same for a join and for each of its inputs."""
    return {name: value for name, value in options.items() if name not in _JOIN_OPTIONS}


def open_with_fallback(
    request: Request,
    defaults: Mapping[str, object],
    open_input: Callable[[Request], Dataset],
    prefer_defaults: bool = True,
) -> Dataset:
    """Try `request` with and without the options `defaults`, which may not apply to the input."""
    if not defaults:
        return open_input(request)
    with_defaults, errors = request.update_options(**defaults), {}
    for candidate in (with_defaults, request) if prefer_defaults else (request, with_defaults):
        try:
            return open_input(candidate)
        except ValueError as error:
            errors[candidate] = error
    if str(errors[request]) != str(errors[with_defaults]):
        note = f"With the fitted options {defaults}: {errors[with_defaults]}"
        errors[request].args = (f"{errors[request]} {note}",)
    raise errors[request]


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Add `prefix` to the message of a ValueError, unless the message already contains it."""
    try:
        yield
    except ValueError as error:
        if prefix in str(error):
            raise
        error_type = NoSuchVariableError if isinstance(error, NoSuchVariableError) else ValueError
        raise error_type(f"{prefix}: {error}") from error
