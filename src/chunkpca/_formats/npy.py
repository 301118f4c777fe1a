"""NumPy's `.npy` files, and the raw strided arrays that other formats embed.

All I/O uses system calls. With a memory map, a truncated file or a full disk raises SIGBUS.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Never

import numpy as np

from chunkpca._data.block import Block, get_region_shape
from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.dataset import Dataset
from chunkpca._data.options import ReadOptions
from chunkpca._data.output import OutputSchema, WriteOptions, Writer
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import UNKNOWN
from chunkpca._formats.base import create_lazy_array
from chunkpca._math.arrays import Array, DType, Region, split_range
from chunkpca._storage.location import Location
from chunkpca._storage.staging import read_signature

OPTIONS = ("samples", "features")

# Two byte ranges are coalesced if reading the bytes between them is faster than another request.
_LOCAL_COALESCE_BYTES = 2**13
_REMOTE_COALESCE_BYTES = 2**18
_GATHER_BUFFER_BYTES = 2**22

# The format has no field for the writer's name, but its header may be padded to any multiple of 64
# bytes. This unusual length identifies a file as a chunkpca result.
_HEADER_BYTES = 11 * 64
_SIGNATURE = np.lib.format.magic(1, 0) + (_HEADER_BYTES - 10).to_bytes(2, "little")


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a `.npy` file by path or URL."""
    location: Location = options.data
    provenance = Provenance.from_files(location)
    with location.open() as file:
        array = open_npy_array(location, file, 0, file.seek(0, os.SEEK_END), str(location))
    return create_strided_dataset(array, options, provenance, str(location))


def create_strided_dataset(
    array: ChunkedArray, options: ReadOptions, provenance: Provenance, name: str
) -> Dataset:
    """Create the dataset of an uncompressed `array`, which is read by full rows if it is remote."""
    dataset = create_array_dataset(array, options, provenance, name)
    # A remote read of a range of columns would fetch most of the file.
    return replace(dataset, chunk_grid=None) if provenance.is_remote else dataset


def open_npy_array(
    location: Location, file: IO[bytes], start: int, stop: int, name: str
) -> ChunkedArray:
    """Open the `.npy` data between the byte offsets `start` and `stop` of `file`."""
    file.seek(start)
    shape, is_fortran, dtype = read_header(file, name)
    if file.tell() + math.prod(shape) * dtype.itemsize > stop:
        raise ValueError(f"{name} is truncated: it ends before its last row.")
    return open_contiguous_array(location, file.tell(), shape, dtype, is_fortran)


def read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, DType]:
    """Read a `.npy` header, and return the shape, whether the order is Fortran, and the dtype."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{name} is truncated, or is not a .npy file: {error}") from None
    if dtype.hasobject:
        raise ValueError(f"{name} holds Python objects. Save an array of numbers.")
    return shape, is_fortran, dtype


def open_contiguous_array(
    location: Location, offset: int, shape: tuple[int, ...], dtype: DType, is_fortran: bool = False
) -> ChunkedArray:
    """Open the contiguous array that starts at byte `offset` of a file."""
    strides = (
        compute_strides(shape[::-1], dtype)[::-1] if is_fortran else compute_strides(shape, dtype)
    )
    return ChunkedArray(StridedFile(location, offset, strides, dtype).read, shape, dtype)


def compute_strides(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """Return the strides in bytes of a C-contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


@dataclass(frozen=True)
class StridedFile:
    """An uncompressed array in a file. `offset` and `strides` are in bytes."""

    location: Location
    offset: int
    strides: tuple[int, ...]
    dtype: DType

    def read(self, region: Region) -> Array:
        """Read the values in `region`."""
        shape = get_region_shape(region)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        outer_axes, range_bytes = self._plan_ranges(shape)
        fetched_bytes = range_bytes * math.prod(shape[axis] for axis in outer_axes)
        if fetched_bytes <= 1.25 * math.prod(shape) * self.dtype.itemsize:
            return self._read_view(region)

        # A view would retain many unused bytes, so gather the values through a small buffer.
        axis = max(range(len(shape)), key=lambda index: self.strides[index] * (shape[index] > 1))
        values = np.empty(shape, self.dtype, order="C" if axis == 0 else "F")
        start, step = (
            region[axis].start,
            max(shape[axis] * _GATHER_BUFFER_BYTES // fetched_bytes, 1),
        )
        for span in split_range(shape[axis], step):
            subregion = list(region)
            subregion[axis] = slice(start + span.start, start + span.stop)
            values[(slice(None),) * axis + (span,)] = self._read_view(tuple(subregion))
        return values

    def _plan_ranges(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """Return the axes that need one byte range per index, and the length of a range."""
        max_skipped = _REMOTE_COALESCE_BYTES if self.location.is_remote else _LOCAL_COALESCE_BYTES
        outer_axes = sorted(range(len(shape)), key=self.strides.__getitem__, reverse=True)
        range_bytes = self.dtype.itemsize
        while outer_axes and self.strides[outer_axes[-1]] - range_bytes <= max_skipped:
            axis = outer_axes.pop()
            range_bytes += (shape[axis] - 1) * self.strides[axis]
        return outer_axes, range_bytes

    def _read_view(self, region: Region) -> Array:
        """Read the byte ranges that cover `region`, and return a strided view of them."""
        shape = get_region_shape(region)
        outer_axes, range_bytes = self._plan_ranges(shape)
        starts = np.array([self.offset + _compute_offset(region, self.strides)])
        view_strides = list(self.strides)
        for axis in reversed(outer_axes):
            view_strides[axis] = starts.size * range_bytes
            starts = np.add.outer(np.arange(shape[axis]) * self.strides[axis], starts).ravel()
        buffer = self.location.read_ranges(starts.tolist(), range_bytes)
        return np.ndarray(shape, self.dtype, buffer, strides=view_strides)


def _compute_offset(region: Region, strides: Sequence[int]) -> int:
    return int(sum(span.start * stride for span, stride in zip(region, strides, strict=True)))


def write_raw_block(path: Path, offset: int, schema: OutputSchema, block: Block) -> Sequence[Never]:
    """Write `block` into the C-contiguous array that starts at byte `offset` of a file."""
    shape = schema.shape
    values = np.ascontiguousarray(schema.reshape_block(block))
    strides = compute_strides(shape, values.dtype)
    offset += _compute_offset(schema.get_region(block), strides)
    # The values are contiguous in the file from the last axis that the block covers partially.
    partial_axes = [axis for axis in range(1, len(shape)) if values.shape[axis] != shape[axis]]
    with path.open("rb+") as file:
        for index in np.ndindex(values.shape[: max(partial_axes, default=0)]):
            file.seek(offset + sum(i * stride for i, stride in zip(index, strides, strict=False)))
            file.write(values[index].data)
    return []


class NpyWriter(Writer[Never]):
    """Writes a `.npy` file. Workers write the values in place, and `commit` writes the header."""

    supported_options = ("storage_options",)
    supported_dtypes = ("float16", "float32", "float64")
    supports_labels = False
    writes_to_staging = True

    def __init__(self, path: Path, schema: OutputSchema, options: WriteOptions) -> None:
        super().__init__(path, schema, options)
        path.touch()

    @property
    def write_block(self) -> Callable[[Block], Sequence[Never]]:
        return partial(write_raw_block, self.path, _HEADER_BYTES, self.schema)

    def commit(self, schema: OutputSchema) -> None:
        shape = tuple(map(int, schema.shape))  # The repr of a NumPy integer is not a literal.
        header = {"descr": schema.dtype.str, "fortran_order": False, "shape": shape}
        with self.path.open("rb+") as file:
            file.write((_SIGNATURE + repr(header).encode()).ljust(_HEADER_BYTES - 1) + b"\n")

    @staticmethod
    def validate(schema: OutputSchema, options: WriteOptions) -> None:
        if UNKNOWN in schema.shape[1:]:
            raise ValueError("An npy file can only grow along its first axis. Write to .zarr.")

    @staticmethod
    def is_previous_output(location: Location) -> bool:
        return read_signature(location, len(_SIGNATURE)) == _SIGNATURE

    @staticmethod
    def reopen(schema: OutputSchema, options: WriteOptions) -> object:
        location = options.location
        with location.open() as file:
            shape, _, dtype = read_header(file, str(location))
        read = open_contiguous_array(location, _HEADER_BYTES, shape, dtype).read
        return schema.label_array(create_lazy_array(read, location, shape, dtype))


WRITER = NpyWriter
