"""The `out` argument: `Target`, its validation, and the session that writes a result to it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from chunkpca._data.block import Block, create_full_region
from chunkpca._data.dataset import Dataset
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.schema import UNKNOWN, Axes, create_component_axes
from chunkpca._formats.introspection import find_unlisted_inputs
from chunkpca._formats.registry import WRITERS
from chunkpca._io.concatenation import concatenate_axes
from chunkpca._math.arrays import FLOAT64, DType
from chunkpca._storage.listing import parse_location
from chunkpca._storage.location import Location, PathLike
from chunkpca._storage.staging import check_target, lock_location, stage_output


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """Specify how to write a result. A plain path needs no wrapper.

    Parameters
    ----------
    path : str or path
        A local path, or a URL in object storage. Its suffix sets the format: `.zarr`, `.npy`,
        `.parquet`, `.csv`, `.tsv`, `.nc` or `.tif`. NetCDF and GeoTIFF need a local path.
    vector : str, optional
        For Parquet: the name of one fixed-size list column that holds each row of the result.
    dtype : {"float16", "float32", "float64"}, optional
        The type of the stored values. A value that is too large for it is an error. Only zarr,
        npy and Parquet hold float16.
    compress : bool, optional
        Whether to compress the values, for zarr, Parquet, NetCDF and GeoTIFF. They are not
        compressed by default. A compressed GeoTIFF is tiled and has overviews.
    storage_options : dict, optional
        Passed to fsspec, for URLs.

    Examples
    --------
    >>> from chunkpca import target
    >>> out = target("small.parquet", vector="emb", dtype="float16")
    >>> out.vector
    'emb'
    """

    path: PathLike
    _: KW_ONLY
    vector: str | None = None
    dtype: DTypeLike | None = None
    compress: bool = False
    storage_options: Mapping[str, object] | None = None

    def __repr__(self) -> str:
        # Options and URLs can hold credentials.
        return "target(...)"


target = Target

TargetLike: TypeAlias = Target | PathLike


@dataclass(frozen=True)
class ResolvedTarget:
    """A validated target, with its writer class and the inputs that it must not overwrite."""

    writer_class: type[Writer[Any]]
    options: WriteOptions
    dtype: DType | None
    overwrite: bool
    inputs: Sequence[Location]

    def check_location(self) -> None:
        """Raise if the overwrite rule forbids writing to the location in its current state."""
        location, writer = self.options.location, self.writer_class
        overwrite = self.overwrite or writer.is_incomplete_output(location)
        check_target(location, overwrite, self.inputs, "result", writer.is_previous_output)

    @contextmanager
    def open_session(self, schema: OutputSchema) -> Iterator["WriteSession"]:
        """Yield a session, and commit its result atomically if no error is raised."""
        schema = schema if self.dtype is None else replace(schema, dtype=self.dtype)
        location = self.options.location
        with ExitStack() as stack:
            if location.is_remote and self.writer_class.uploads_in_place:
                stack.enter_context(lock_location(location))
                self.check_location()
            path = stack.enter_context(stage_output(location, self.overwrite, self.check_location))
            writer = stack.enter_context(closing(self.writer_class(path, schema, self.options)))
            session = WriteSession(writer)
            yield session
            # The commit may complete an upload, or delete the previous result's sidecar files.
            self.check_location()
            session.commit()


class WriteSession:
    """Wraps a `Writer`: casts blocks to the stored dtype, and numbers the rows of a stream."""

    def __init__(self, writer: Writer[Any]) -> None:
        self._writer, self._schema, self._write = writer, writer.schema, writer.write_block
        # Only this process can number the rows of a stream, or access what it stages for upload.
        self._assigns_regions = writer.schema.samples.size == UNKNOWN and not writer.is_tabular
        is_staging_private = writer.writes_to_staging and writer.options.location.is_remote
        self._writes_in_caller = self._assigns_regions or is_staging_private
        self._stream_length = 0
        self._stream_labels: list[Axes] = []

    @property
    def write_block(self) -> Callable[[Block], Sequence[object]]:
        """The picklable function for workers. Pass the items that it returns to `append`."""
        write = None if self._writes_in_caller else self._write
        return partial(_cast_and_write, self._schema.dtype, write)

    def append(self, pending: Any) -> None:
        """Write an item that `write_block` returned. Items must arrive in row order."""
        if self._assigns_regions:
            pending = self._assign_region(pending)
        for item in self._write(pending) if self._writes_in_caller else [pending]:
            self._writer.append(item)

    def commit(self) -> None:
        """Complete the result, with the final length and coordinates of a stream."""
        if self._assigns_regions:
            samples, length = self._schema.samples, self._stream_length
            coords = dict(samples.coords)
            if self._stream_labels:
                complete = concatenate_axes(self._stream_labels, length).coords
                coords = {name: complete.get(name, coord) for name, coord in coords.items()}
            samples = replace(samples, shape=(length, *samples.shape[1:]), coords=coords)
            self._schema = replace(self._schema, samples=samples)
        self._writer.commit(self._schema)

    def reopen(self) -> object:
        """Open the committed result lazily."""
        return self._writer.reopen(self._schema, self._writer.options)

    def _assign_region(self, block: Block) -> Block:
        if block.samples and self._schema.samples.coords:
            self._stream_labels.append(block.samples)
        inner_shape, start = self._schema.samples.shape[1:], self._stream_length
        self._stream_length += block.n_rows // math.prod(inner_shape)
        region = (slice(start, self._stream_length), *create_full_region(inner_shape))
        return replace(block, region=region)


def _cast_and_write(
    dtype: DType, write: Callable[[Block], Sequence[object]] | None, block: Block
) -> Sequence[object]:
    try:
        with np.errstate(over="raise", under="ignore"):
            block = replace(block, values=block.values.astype(dtype, copy=False))
    except FloatingPointError:
        raise ValueError(
            f"The result reaches {np.nanmax(np.abs(block.values)):.3g}, but the maximum of {dtype} "
            f"is {float(np.finfo(dtype).max):.5g}. Choose a wider `dtype`."
        ) from None
    return write(block) if write else [block]


def resolve_target(
    out: TargetLike,
    overwrite: bool,
    dataset: Dataset | None = None,
    schema: OutputSchema | None = None,
) -> ResolvedTarget:
    """Validate `out` for a result with `schema`: by default, the scores of `dataset`."""
    target = out if isinstance(out, Target) else Target(out)
    location = parse_location(target.path, target.storage_options)
    writer_class = get_writer_class(target)
    _validate_options(target, location, writer_class)
    if schema is None:
        assert dataset is not None
        # The columns are unknown before the fit, which the empty name signals to the writer.
        samples, passthrough = dataset.schema.samples, dataset.schema.passthrough
        schema = OutputSchema("", samples, create_component_axes(1), FLOAT64, passthrough)
    inputs = list(dataset.provenance.files) if dataset else []
    if dataset and overwrite and location.can_list and location.exists():
        inputs += find_unlisted_inputs(dataset, location.name)
    dtype = None if target.dtype is None else np.dtype(_get_dtype_name(target.dtype))
    options = WriteOptions(location, target.vector, bool(target.compress))
    resolved = ResolvedTarget(writer_class, options, dtype, overwrite, inputs)
    resolved.check_location()
    if schema.passthrough and schema.passthrough.is_required and not writer_class.is_tabular:
        raise ValueError(f"{location.name} cannot hold the `keep` columns. Use .parquet or .csv.")
    if not schema.columns.size:
        raise ValueError("The model has no components, so there are no scores to write.")
    writer_class.validate(schema, options)
    return resolved


def get_writer_class(out: TargetLike) -> type[Writer[Any]]:
    """Import and return the writer for the suffix of `out`."""
    target = out if isinstance(out, Target) else Target(out)
    location = parse_location(target.path, target.storage_options)
    if location.suffix not in WRITERS:
        suffixes = ", ".join(WRITERS)
        raise ValueError(f"Cannot infer the format of {location}. Use a suffix among {suffixes}.")
    writer_class: type[Writer[Any]] = WRITERS[location.suffix].import_writer().WRITER
    return writer_class


def _validate_options(target: Target, location: Location, writer: type[Writer[Any]]) -> None:
    supported, name = writer.supported_options, location.name
    if target.storage_options and not location.is_remote:
        raise ValueError(f"`storage_options` is for URLs, but {location} is a local path.")
    if location.is_remote and "storage_options" not in supported:
        raise ValueError(
            f"A {location.suffix} file cannot be written by URL. Use a local path, or .zarr."
        )
    if target.vector is not None and "vector" not in supported:
        raise ValueError(f"`vector` does not apply to {name}. Write to .parquet.")
    if target.vector is not None and not (isinstance(target.vector, str) and target.vector):
        raise ValueError(f"`vector` must be the name of a column, not {target.vector!r}.")
    if target.compress and "compress" not in supported:
        raise ValueError(f"`compress` does not apply to {name}. Use .zarr or .parquet.")
    if target.dtype is not None and _get_dtype_name(target.dtype) not in writer.supported_dtypes:
        expected, actual = " or ".join(writer.supported_dtypes), _get_dtype_name(target.dtype)
        raise ValueError(f"`dtype` must be {expected} for {name}, not {actual}.")


def _get_dtype_name(dtype: DTypeLike) -> str:
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return repr(dtype)
