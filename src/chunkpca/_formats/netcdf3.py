"""A parser for the header of classic NetCDF files, after the NetCDF file format specification.

The NetCDF library reads the missing end of a truncated file as zeros, and does not expose the
offsets of variables.
"""

import math
import os
from pathlib import Path
from typing import BinaryIO

_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_ITEM_SIZES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))  # by type code


def check_complete(path: str) -> None:
    """Raise if `path` is a truncated classic NetCDF file. Ignore any other path."""
    if os.path.isfile(path):  # noqa: PTH113 (accepts any string)
        read_variable_offsets(path)


def read_variable_offsets(path: str) -> list[tuple[int, int]]:
    """Return the offset and the first stride of each variable, in bytes, or [] for other formats.

    Raise `OSError` if the file ends before its last value.
    """
    with Path(path).open("rb") as file:
        signature = file.read(4)
        if signature not in _SIGNATURES:
            return []
        try:
            return _HeaderParser(file, version=signature[3]).read_offsets()
        except EOFError:
            raise OSError(f"{path} is truncated: it ends before its last value.") from None


def _pad_to_word(size: int) -> int:
    return size + -size % 4


class _HeaderParser:
    def __init__(self, file: BinaryIO, version: int) -> None:
        self._file = file
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def read_offsets(self) -> list[tuple[int, int]]:
        record_count = self._read_count()
        dim_lengths = [self._read_dimension() for _ in range(self._read_list_length())]
        self._skip_attributes()
        variables = [self._read_variable(dim_lengths) for _ in range(self._read_list_length())]
        # A record holds one slab of each unlimited variable, with padding if there are several.
        slabs = [slab_bytes for _, length, slab_bytes in variables if not length]
        record_bytes = sum(map(_pad_to_word, slabs)) if len(slabs) > 1 else sum(slabs)
        file_size = self._file.seek(0, os.SEEK_END)
        offsets = []
        for offset, length, slab_bytes in variables:
            count, stride = (length, slab_bytes) if length else (record_count, record_bytes)
            if count and offset + (count - 1) * stride + slab_bytes > file_size:
                raise EOFError
            offsets.append((offset, stride))
        return offsets

    def _read_dimension(self) -> int:
        """Return the length of a dimension, which is 0 if it is unlimited."""
        self._skip_array()
        return self._read_count()

    def _read_variable(self, dim_lengths: list[int]) -> tuple[int, int, int]:
        """Return the offset, the length of the first axis, and the bytes per index on that axis."""
        self._skip_array()
        shape = [dim_lengths[self._read_count()] for _ in range(self._read_count())] or [1]
        self._skip_attributes()
        slab_bytes = _ITEM_SIZES[self._read_integer(4)] * math.prod(shape[1:])
        self._read_count()  # The stored size overflows in large files.
        return self._read_integer(self._offset_bytes), shape[0], slab_bytes

    def _skip_attributes(self) -> None:
        for _ in range(self._read_list_length()):
            self._skip_array()
            self._skip_array(_ITEM_SIZES[self._read_integer(4)])

    def _skip_array(self, item_size: int = 1) -> None:
        """Skip a name, or the values of an attribute."""
        self._file.seek(_pad_to_word(self._read_count() * item_size), os.SEEK_CUR)

    def _read_list_length(self) -> int:
        self._read_integer(4)  # the tag of the list
        return self._read_count()

    def _read_count(self) -> int:
        return self._read_integer(self._count_bytes)

    def _read_integer(self, size: int) -> int:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError
        return int.from_bytes(data, "big")
