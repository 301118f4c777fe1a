"""Classify inputs, list the data files that paths refer to, and detect their formats."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from io import IOBase
from numbers import Number
from posixpath import splitext
from typing import TypeGuard

import numpy as np

from chunkpca._data.options import ReadOptions, Source
from chunkpca._formats.registry import (
    BY_NAME,
    BY_SUFFIX,
    CONVERSIONS,
    Format,
    find_object_format,
    is_in_memory_table,
)
from chunkpca._math.arrays import is_sparse
from chunkpca._storage.listing import (
    expand_glob,
    expand_path,
    format_path,
    is_path,
    is_pipe,
    parse_location,
)
from chunkpca._storage.location import LocalPath, Location

_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bgz", ".bz2", ".zst", ".lz4", ".xz", ".zip")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif")
# Documentation, checksums, code, and the sidecar files of rasters and of PLINK.
_AUXILIARY_FILE = re.compile(
    r"(readme|licen[sc]e|copying|citation|changelog|notice|notes|manifest|(md5|sha\d+)sums?)"
    r"(\.(txt|rst))?|makefile|dockerfile|thumbs\.db|desktop\.ini|.*\$folder\$"
    r"|.*\.(md|pdf|html?|docx?|json|ya?ml|toml|xml|log|py|r|sh|ipynb|crc|md5|sha\d+|lock|dvc"
    r"|hdr|aux|ovr|msk|rrd|stx|prj|wld|tfw|tifw|jgw|pgw|j2w|idx|bim|fam|nosex"
    r"|ini|cfg|conf|slurm|sbatch|svg|eps|pkl|pickle|joblib|bak)|.*~"
)
_SNIFF_BYTES = 1024
# Unsupported formats whose files often have no suffix, or that of another format.
_SIGNATURES = {"GRIB": rb"GRIB...[\x01\x02]", "HDF4": rb"\x0e\x03\x13\x01"}
_TRANSACTION_LOGS = {
    "_delta_log": ("a Delta table", "deltalake.DeltaTable(path).to_pyarrow_dataset()"),
    "metadata/*.metadata.json": ("an Iceberg table", "pyiceberg's table.scan().to_arrow()"),
    ".hoodie": ("a Hudi table", "the Arrow table that a Hudi reader returns"),
}


def is_paths(data: object) -> bool:
    """Return whether `data` is a path, a URL, a glob, or a list of those."""
    return is_path(data) or (_is_list(data) and all(map(is_path, data)))


def is_input_list(data: object) -> TypeGuard[Sequence[object]]:
    """Return whether `data` is a list of complete inputs. Any other list holds rows."""
    return _is_list(data) and all(map(_is_input, data))


def is_iterator(data: object) -> bool:
    """Return whether `data` is an iterator other than an open file."""
    return isinstance(data, Iterator) and not isinstance(data, IOBase)


def is_stream(data: object) -> bool:
    """Return whether `data` is an iterable of inputs, or a callable that should return one."""
    # The registry comes first, because accessing the shape of a lazy table can run its query.
    if not is_iterator(data) and find_object_format(data):
        return False
    if hasattr(data, "__array__") or hasattr(data, "shape"):
        return False
    if isinstance(data, IOBase) or hasattr(data, "variables"):  # an open file
        return False
    is_container = isinstance(data, Sequence | Mapping)
    return callable(data) or (isinstance(data, Iterable) and not is_container)


def detect_object_format(data: object) -> Format:
    """Return the format of a single object in memory, or raise TypeError."""
    if isinstance(data, np.ndarray) or is_sparse(data):
        return BY_NAME["memory"]
    if object_format := find_object_format(data):
        return object_format
    if all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")):
        return BY_NAME["memory"]
    if isinstance(data, Mapping) and any(map(_is_array_like, data.values())):
        return BY_NAME["frame"]
    if _is_array_like(data) and not (_is_list(data) and isinstance(data[0], Mapping)):
        return BY_NAME["memory"]
    raise TypeError(
        f"Cannot read {type(data).__name__} as data. Pass an array, a table, a path, a list of "
        "those, or an iterator of them. An array is any object with shape, dtype and slicing."
    )


def _is_list(data: object) -> TypeGuard[Sequence[object]]:
    return isinstance(data, list | tuple) and len(data) > 0


def _is_array_like(data: object) -> bool:
    is_sequence = isinstance(data, Sequence) and not isinstance(data, str | bytes)
    return is_sequence or hasattr(data, "__array__") or isinstance(data, Number)


def _is_input(item: object) -> bool:
    if isinstance(item, list | tuple | Number):
        return False
    if isinstance(item, Mapping) and any(hasattr(column, "__array__") for column in item.values()):
        return True
    if isinstance(item, Source) or is_path(item) or is_stream(item):
        return True
    item_format = None if isinstance(item, np.ndarray) else find_object_format(item)
    is_query = item_format is BY_NAME["frame"] and not is_in_memory_table(item)
    if is_query or not hasattr(item, "shape"):
        return item_format is not None
    return len(item.shape) > 1


def buffer_pipes(data: object) -> object:
    """Replace each named pipe in `data` by a copy of its contents, which can be reopened."""
    if isinstance(data, Source):
        return replace(data, data=buffer_pipes(data.data))
    if _is_list(data) and is_paths(data):
        return list(map(buffer_pipes, data))
    return expand_path(str(data))[0] if is_pipe(data) else data


def list_data_files(options: ReadOptions) -> list[Location]:
    """Return the files or stores that the paths, directories and globs in `options` refer to."""
    files: list[Location] = []
    for path in [options.data] if is_path(options.data) else options.data:
        matches = expand_path(path, options.storage_options)
        if is_pipe(path) or matches == [parse_location(path, options.storage_options)]:
            files += matches
        else:
            files += _select_data_files(matches, format_path(str(path)), options.format)
    return files


def detect_file_format(file: Location, name: str | None = None) -> Format:
    """Return the format called `name`, or by default the one that the suffix of `file` implies."""
    if name != "raster":  # Some builds of GDAL read HDF4.
        _check_signature(file)
    if name is None:
        if file_format := _find_format(file):
            return file_format
        raise _create_format_error(f"{file} is not a file of a known format.", [file])
    formats = {file_format.name: file_format for file_format in BY_SUFFIX.values()}
    if file_format := formats.get(name) or BY_SUFFIX.get(f".{name}"):
        return file_format
    raise ValueError(f"`format` must be one of {', '.join(formats)}, but it is {name!r}.")


def _find_format(file: Location) -> Format | None:
    if file.can_list and (file.suffix == ".zarr" or file.is_directory()):
        return BY_NAME["zarr"]  # `expand_path` returns no other directories.
    if file_format := BY_SUFFIX.get(_get_suffix(file)):
        return file_format
    if not file.is_portable:  # a pipe
        return BY_NAME["csv"]
    # On a web server, a URL without a known suffix is most likely an array inside a zarr group.
    return None if file.can_list else BY_NAME["zarr"]


def _get_suffix(file: Location) -> str:
    stem, suffix = splitext(file.name.lower())
    return splitext(stem)[1] if suffix in _COMPRESSION_SUFFIXES else suffix


def _check_signature(file: Location) -> None:
    """Reject a local file that starts with one of `_SIGNATURES`."""
    if isinstance(file, LocalPath) and file.path.is_file():
        with file.open() as stream:
            header = stream.read(8)
        for name, signature in _SIGNATURES.items():
            if re.match(signature, header, re.DOTALL):
                remedy = CONVERSIONS[f".{name.lower()}"]
                raise ValueError(f"{file} has the unsupported format {name}. Pass {remedy}.")


def _create_format_error(message: str, files: list[Location]) -> ValueError:
    if remedy := next(filter(None, map(CONVERSIONS.get, map(_get_suffix, files))), None):
        return ValueError(f"{message} Pass {remedy} instead.")
    return ValueError(
        f"{message} The supported suffixes are {', '.join(BY_SUFFIX)}. If the data has such a "
        "format, say which with `format`. If not, open it with its library and pass the array."
    )


def _select_data_files(
    matches: list[Location], path: str, format_name: str | None
) -> list[Location]:
    """Select the data among the `matches` of a directory or glob. Possible data is not skipped."""
    _check_transaction_logs(matches, path)
    files = _drop_auxiliary_files(matches)
    if not files:  # A glob such as *.hdr requests auxiliary files.
        files = [file for file in matches if file.suffix and path.lower().endswith(file.suffix)]
        files = matches if format_name else files
    if format_name is not None and files:
        return files
    by_format: dict[Format | None, list[Location]] = {}
    for file in files:
        by_format.setdefault(_find_format(file), []).append(file)
    unknown = by_format.pop(None, [])
    if not by_format:
        for file in unknown[:1]:
            _check_signature(file)
        raise _create_format_error(f"{path} holds no file of a known format.", files)
    file_format, files = max(by_format.items(), key=lambda item: len(item[1]))
    assert file_format is not None
    glob = f"a glob, such as '*{splitext(files[0].name)[1]}'"
    if len(by_format) > 1:
        raise ValueError(f"{path} holds several formats. Select one with {glob}.")
    # A text file cannot be a partition of binary data.
    is_binary = file_format is not BY_NAME["csv"] and bool(unknown) and not _is_text(files[0])
    if other := next((file for file in unknown if not (is_binary and _is_text(file))), None):
        _check_signature(other)
        name = file_format.name
        if remedy := CONVERSIONS.get(_get_suffix(other)):
            raise ValueError(
                f"{path} holds {other.name}, whose format is not supported. Pass {remedy}. "
                f"To read only the {name} files, use {glob}."
            )
        raise ValueError(
            f"{path} holds {other.name}, whose format is unknown, among {name} files. If all are "
            f"data, pass format={name!r}. If not, select the data with {glob}."
        )
    return files


def _drop_auxiliary_files(matches: list[Location]) -> list[Location]:
    files = [file for file in matches if not _AUXILIARY_FILE.fullmatch(file.name.lower())]
    # Images are plots, unless the other files are rasters too.
    others = [file for file in files if file.suffix not in _IMAGE_SUFFIXES]
    has_rasters = any(BY_SUFFIX.get(file.suffix) is BY_NAME["raster"] for file in others)
    return files if has_rasters or not others else others


def _is_text(file: Location) -> bool:
    if file.is_directory():
        return False
    with file.open() as stream:
        return b"\0" not in stream.read(_SNIFF_BYTES)


def _check_transaction_logs(files: list[Location], path: str) -> None:
    """Reject Parquet files of a table whose log is needed to tell which rows are deleted."""
    roots = set()
    for directory in {file.parent for file in files if file.suffix == ".parquet"}:
        while "=" in directory.name:  # a Hive partition
            directory = directory.parent
        roots |= {directory, directory.parent}
    for root in roots:
        for pattern, (table, remedy) in _TRANSACTION_LOGS.items():
            with suppress(OSError):
                if expand_glob(root.join(pattern)):
                    raise ValueError(
                        f"{path} is in {table}, whose files can hold deleted rows. Pass {remedy} "
                        "instead, or export the table to plain Parquet files."
                    )


def is_frame(data: object) -> bool:
    """Return whether `data` is a pandas, polars or Arrow table in memory, without `source`."""
    if isinstance(data, np.ndarray):
        return False
    return find_object_format(data) is BY_NAME["frame"] and is_in_memory_table(data)


def is_readable_once(data: object) -> bool:
    """Return whether `data` contains an iterator, which opening starts to consume."""
    if isinstance(data, Source):
        return is_readable_once(data.data)
    return any(map(is_readable_once, data)) if is_input_list(data) else is_iterator(data)
