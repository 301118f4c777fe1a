"""Sparse matrices, read as CSR blocks: SciPy's in memory, and CSR or CSC arrays in storage."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from chunkpca._data.block import BLOCK_BYTES, Block, Partition
from chunkpca._data.chunked_array import ChunkedArray, split_axes
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import IN_MEMORY, Provenance
from chunkpca._data.schema import Schema, create_column_axes, create_row_axes
from chunkpca._math.arrays import Array, DType, Values, as_values, check_dtype, split_range
from chunkpca._math.kernels import get_kernels

# In some layouts every partition scans the entire matrix, so their number must be bounded.
_MAX_SCANS = 32
_BAND_BYTES = 2**26

_MIN_PARTITIONS = 8
# Rows are not aligned with chunks, so adjacent partitions both decode the chunk between them.
_CHUNKS_PER_PARTITION = 8
_MAX_PARTITION_BYTES = 2**25
_MAX_PARTITION_ROWS = 2**16  # Empty rows have no entries, but their scores take memory.


def open_sparse_matrix(matrix: Values, options: ReadOptions) -> Dataset:
    """Open a SciPy sparse matrix. A large CSR, CSC or COO matrix is converted block by block."""
    check_dtype(matrix.dtype)
    if matrix.ndim > 2:
        raise ValueError(f"A sparse input must be 2-D, but has the shape {matrix.shape}.")
    samples, features = split_axes(matrix.shape, options)
    if matrix.ndim == 1:
        matrix = matrix.reshape(-1, 1)
    if samples.positions == (1,):
        matrix = matrix.T
    n_rows = samples.size
    total_bytes = max(matrix.nnz * (matrix.dtype.itemsize + 4) + 4 * n_rows, 1)
    if total_bytes <= BLOCK_BYTES or matrix.format not in ("csr", "csc", "coo"):
        matrix = as_values(matrix)

    block_rows = max(BLOCK_BYTES * n_rows // total_bytes, 1)
    if matrix.format == "csr":
        slice_rows = _slice_csr
    elif matrix.format == "csc" and matrix.has_sorted_indices:
        slice_rows = _slice_sorted_csc
    else:
        slice_rows = _slice_by_scan
        block_rows = max(block_rows, n_rows // _MAX_SCANS + 1)
    partitions = [Partition((rows,)) for rows in split_range(n_rows, block_rows)]
    density = matrix.nnz / max(n_rows * features.size, 1)
    schema = Schema(samples, features, np.dtype(matrix.dtype), density)
    copy_count = 2 if matrix.format == "csr" else 4
    block_bytes = copy_count * total_bytes * min(block_rows, n_rows) // max(n_rows, 1)
    return Dataset(
        schema, partial(_read_slice, slice_rows, matrix), partitions, IN_MEMORY, block_bytes
    )


def _read_slice(
    slice_rows: Callable[[Values, slice], Values], matrix: Values, partition: Partition
) -> Iterator[Block]:
    if partition.n_rows < matrix.shape[0]:
        matrix = slice_rows(matrix, partition.rows)
    yield Block(as_values(matrix))


def _slice_csr(matrix: Values, rows: slice) -> Values:
    result = get_kernels(matrix).slice_rows(rows)
    if matrix.has_canonical_format:  # SciPy caches this flag, so later passes skip the check.
        result.has_canonical_format = True
    return result


def _slice_sorted_csc(matrix: Values, rows: slice) -> Values:
    """Slice by a vectorized binary search in all columns. SciPy would scan every entry."""
    low, high = np.tile(matrix.indptr[:-1], (2, 1)), np.tile(matrix.indptr[1:], (2, 1))
    while (is_active := low < high).any():
        middle = low + (high - low) // 2
        is_before = matrix.indices.take(middle, mode="clip") < [[rows.start], [rows.stop]]
        low = np.where(is_active & is_before, middle + 1, low)
        high = np.where(is_before, high, middle)
    starts, counts = low[0], low[1] - low[0]
    indptr = np.append(0, np.cumsum(counts))
    selected = np.repeat(starts - indptr[:-1], counts) + np.arange(indptr[-1])
    indices = matrix.indices[selected] - rows.start
    arrays = matrix.data[selected], indices, indptr.astype(indices.dtype)
    return sparse.csc_array(arrays, (rows.stop - rows.start, matrix.shape[1]))


def _slice_by_scan(matrix: Values, rows: slice) -> Values:
    """Slice a COO or an unsorted CSC matrix, with temporary arrays of bounded size."""
    if matrix.format == "csc":
        return matrix[rows]
    matches = [np.empty(0, np.intp)]
    for span in split_range(matrix.nnz, BLOCK_BYTES // 32):
        row_indices = matrix.row[span]
        is_selected = (row_indices >= rows.start) & (row_indices < rows.stop)
        matches.append(span.start + np.flatnonzero(is_selected))
    selected = np.concatenate(matches)
    arrays = matrix.data[selected], (matrix.row[selected] - rows.start, matrix.col[selected])
    return sparse.coo_array(arrays, (rows.stop - rows.start, matrix.shape[1]))


@dataclass(frozen=True)
class StoredSparseMatrix:
    """A CSR or CSC matrix in storage. Its major axis is the rows of CSR, or the columns of CSC."""

    data: ChunkedArray
    indices: ChunkedArray
    indptr: ChunkedArray
    shape: tuple[int, int]
    is_csr: bool
    name: str

    @property
    def dtype(self) -> DType:
        """The dtype of blocks. SciPy supports neither float16 nor a non-native byte order."""
        dtype = self.data.dtype.newbyteorder("=")
        return np.dtype(np.float32) if dtype == np.float16 else dtype

    def read_indptr(self) -> Array:
        """Read and validate `indptr`."""
        length = self.shape[0 if self.is_csr else 1] + 1
        if self.indptr.shape == (length,):
            indptr = np.array(self.indptr.read((slice(0, length),)), np.int64)
            stored_count = min(self.data.shape[0], self.indices.shape[0])
            if indptr[0] == 0 and indptr[-1] <= stored_count and (np.diff(indptr) >= 0).all():
                return indptr
        raise ValueError(f"{self.name} is damaged: its indptr does not fit its shape and its data.")

    def read_major_slice(self, indptr: Array) -> Values:
        """Read the range of the major axis that a slice of `indptr` describes, as CSR rows."""
        minor_length = self.shape[1 if self.is_csr else 0]
        shape = (indptr.size - 1, minor_length)
        if indptr[0] == indptr[-1]:
            return sparse.csr_array(shape, dtype=self.dtype)
        region = (slice(int(indptr[0]), int(indptr[-1])),)
        indices = self.indices.read(region)
        # SciPy does not validate indices, and would write out of bounds.
        if indices.min() < 0 or indices.max() >= minor_length:
            raise ValueError(f"{self.name} is damaged: it has indices outside its shape.")
        index_dtype = np.int32 if max(indices.size, minor_length) < 2**31 else np.int64
        data = self.data.read(region).astype(self.dtype, copy=False)
        indptr = (indptr - indptr[0]).astype(index_dtype)
        return sparse.csr_array((data, indices.astype(index_dtype, copy=False), indptr), shape)


def open_stored_matrix(matrix: StoredSparseMatrix, provenance: Provenance) -> Dataset:
    """Partition a stored matrix by rows. Only `indptr` is read."""
    check_dtype(matrix.data.dtype)
    n_rows, n_features = matrix.shape
    indptr = matrix.read_indptr()
    entry_count = int(indptr[-1])
    entry_bytes = matrix.dtype.itemsize + max(matrix.indices.dtype.itemsize, 4)
    chunk_length = max((array.chunks or (1,))[0] for array in (matrix.data, matrix.indices))
    spans = _split_major_axis(indptr, chunk_length, entry_bytes)
    indptr_slices = [indptr[span.start : span.stop + 1] for span in spans]
    # A read holds its entries, a copy if they must be sorted, and a chunk encoded and decoded.
    sizes = [int(offsets[-1] - offsets[0]) + offsets.size for offsets in indptr_slices]
    block_bytes = 2 * (max(sizes, default=0) + chunk_length) * entry_bytes

    if matrix.is_csr:
        read = partial(_read_csr_partition, matrix)
        partitions = [
            Partition((rows,), matrix.name, rows.start, locator=offsets)
            for rows, offsets in zip(spans, indptr_slices, strict=True)
        ]
    else:
        band_count = min(entry_count * entry_bytes // _BAND_BYTES + 1, _MAX_SCANS)
        bands = split_range(n_rows, max(math.ceil(n_rows / band_count), 1))
        read = partial(_read_csc_partition, matrix, indptr_slices)
        partitions = [Partition((rows,), matrix.name, rows.start) for rows in bands]
        block_bytes += 3 * entry_count * entry_bytes // band_count
    density = entry_count / max(n_rows * n_features, 1)
    schema = Schema(create_row_axes(n_rows), create_column_axes(n_features), matrix.dtype, density)
    return Dataset(schema, read, partitions, provenance, block_bytes)


def _split_major_axis(indptr: Array, chunk_length: int, entry_bytes: int) -> list[slice]:
    """Split the major axis into ranges with about equal numbers of entries."""
    length, entry_count = indptr.size - 1, int(indptr[-1])
    target_entries = max(
        min(BLOCK_BYTES // entry_bytes, entry_count // _MIN_PARTITIONS),
        min(_CHUNKS_PER_PARTITION * chunk_length, _MAX_PARTITION_BYTES // entry_bytes),
        2 * chunk_length,
    )
    starts = np.searchsorted(indptr, np.arange(0, entry_count, target_entries)).tolist()
    edges = sorted({*starts, *range(0, length, _MAX_PARTITION_ROWS), length})
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _read_csr_partition(matrix: StoredSparseMatrix, partition: Partition) -> Iterator[Block]:
    yield Block(as_values(matrix.read_major_slice(partition.locator)))


def _read_csc_partition(
    matrix: StoredSparseMatrix, indptr_slices: Sequence[Array], partition: Partition
) -> Iterator[Block]:
    columns = (matrix.read_major_slice(offsets)[:, partition.rows] for offsets in indptr_slices)
    yield Block(as_values(sparse.vstack(list(columns), "csr").T.tocsr()))
