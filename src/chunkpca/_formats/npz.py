"""`.npz` archives: dense arrays, and the sparse matrices that SciPy saves."""

import io
import shutil
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from chunkpca._data.chunked_array import ChunkedArray, split_axes
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance, StorageKind
from chunkpca._formats.base import FormatRedirect, check_no_variable, select_variable
from chunkpca._formats.npy import create_strided_dataset, open_npy_array, read_header
from chunkpca._formats.sparse import StoredSparseMatrix, open_stored_matrix
from chunkpca._math.arrays import Array, Region
from chunkpca._storage.location import Location
from chunkpca._storage.url import Pipe

OPTIONS = ("variable", "samples", "features")

_MAX_LOADED_BYTES = 2**27  # for a sparse matrix that is neither CSR nor CSC
_MAX_METADATA_BYTES = 2**10


def open_dataset(options: ReadOptions) -> Dataset | FormatRedirect:
    """Open one dense array of a `.npz` archive, or the sparse matrix that it holds."""
    location: Location = options.data
    provenance = Provenance.from_files(location, token=options.variable or "")
    with _open_archive(location) as archive:
        names = sorted(name.removesuffix(".npy") for name in archive.namelist())
        if "header" in names and b'"chunkpca-' in _read_prefix(archive, "header"):
            raise ValueError(
                f"{location} holds a chunkpca model, moments or checkpoint, and not rows of data. "
                "Open it with PCA.load or Moments.load."
            )
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            provenance = replace(provenance, kind=StorageKind.HANDLE)
        if {"format", "shape", "data"} <= set(names):
            return _open_sparse(archive, options, provenance)
        name = select_variable(str(location), "array", names, options.variable)
        array = _open_member(location, archive, name)
    return create_strided_dataset(array, options, provenance, str(location))


def _open_sparse(
    archive: zipfile.ZipFile, options: ReadOptions, provenance: Provenance
) -> Dataset | FormatRedirect:
    location: Location = options.data
    check_no_variable(options.variable)
    sparse_format = _read_metadata(archive, "format").astype(str).item()
    if sparse_format not in ("csr", "csc"):
        if sum(member.file_size for member in archive.infolist()) > _MAX_LOADED_BYTES:
            raise ValueError(
                f"{location} holds a large {sparse_format.upper()} matrix, which cannot be read in "
                "blocks. Save it again with scipy.sparse.save_npz(path, matrix.tocsr())."
            )
        from scipy import sparse

        with location.open() as file:
            return FormatRedirect("memory", sparse.load_npz(file))
    samples, features = split_axes(tuple(_read_metadata(archive, "shape").tolist()), options)
    is_csr = (sparse_format == "csr") == (samples.positions == (0,))
    data, indices, indptr = (
        _open_member(location, archive, name) for name in ("data", "indices", "indptr")
    )
    shape = (samples.size, features.size)
    dataset = open_stored_matrix(
        StoredSparseMatrix(data, indices, indptr, shape, is_csr, str(location)), provenance
    )
    return replace(dataset, schema=replace(dataset.schema, samples=samples, features=features))


def _open_member(location: Location, archive: zipfile.ZipFile, name: str) -> ChunkedArray:
    """Open an uncompressed member in place, and a compressed one through a temporary file."""
    member, description = archive.getinfo(f"{name}.npy"), f"{name} in {location}"
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            shape, _, dtype = read_header(stream, description)
        return ChunkedArray(_CompressedMember(location, member, description).read, shape, dtype)
    with location.open() as file:
        # A local file header has 30 bytes, and ends with the lengths of two fields that follow it.
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return open_npy_array(location, file, start, start + member.file_size, description)


@dataclass
class _CompressedMember:
    """An archive member that is decompressed to a temporary file on the first read."""

    location: Location
    member: zipfile.ZipInfo
    description: str
    array: ChunkedArray | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def read(self, region: Region) -> Array:
        with self.lock:
            self.array = self.array or self._decompress()
        return np.asarray(self.array.read(region))

    def _decompress(self) -> ChunkedArray:
        size, directory = self.member.file_size, tempfile.gettempdir()
        if size > shutil.disk_usage(directory).free:
            raise OSError(
                f"{self.description} decompresses to {size:,} bytes, more than is free in "
                f"{directory}. Set TMPDIR to another directory, or save it without compression."
            )
        with _open_archive(self.location) as archive, archive.open(self.member) as stream:
            copy = Pipe.from_stream(stream, self.description)
        with copy.open() as file:
            return open_npy_array(copy, file, 0, size, self.description)


@contextmanager
def _open_archive(location: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with location.open() as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{location} is truncated, or is not a .npz file: {error}") from None


def _read_prefix(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(f"{name}.npy") as stream:
        return stream.read(_MAX_METADATA_BYTES)


def _read_metadata(archive: zipfile.ZipFile, name: str) -> Array:
    return np.lib.format.read_array(io.BytesIO(_read_prefix(archive, name)), allow_pickle=False)
