"""The options for reading an input: the public `Source`, and the `ReadOptions` of a format."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from chunkpca._storage.location import Location

AxisSelector: TypeAlias = int | str | Sequence[int | str] | None
ColumnSelector: TypeAlias = ArrayLike | slice | None


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Specify how to read an input as rows by features. A plain 2-D input needs no wrapper.

    Nothing is opened until the source is used. An option that does not apply to the input raises
    an error.

    Parameters
    ----------
    data : object
        An array, a frame, a path, a URL, a glob, a list of inputs, an iterator of blocks, or a
        callable that returns such an iterator. An input in a list may have its own `source`.
    variable : str or list of str, optional
        The array to read from a container, such as a zarr group, a NetCDF or HDF5 file, or the
        layers of an AnnData. The features of several variables are concatenated.
    columns, exclude : names, indices, a slice or a boolean mask, optional
        The features to use, and the features to exclude.
    keep : str or list of str, optional
        Columns that are not features, and are copied unchanged to the result.
    samples, features : name or number of an axis, or a list of them, optional
        The axes that form the rows, or the features. One is required above two dimensions.
    nodata : float, optional
        The value that marks missing data.
    join : {"rows", "features"}, optional
        The axis along which several inputs are concatenated. By default it is the rows, and
        inputs that look incompatible are rejected. "rows" disables that check.
    weight : str, optional
        The column or coordinate that holds the weight of each row. False excludes a row.
    format : str, optional
        The format of the files, such as "csv", if their suffix does not identify it.
    storage_options : dict, optional
        Passed to fsspec, for URLs.
    delimiter, decimal, thousands, encoding : str, optional
        For text: the field delimiter, the decimal separator, the thousands separator and the
        encoding. By default they are detected.
    header : bool, optional
        For text and spreadsheets: whether the first row holds the column names.
    skip_rows : int, optional
        For text and spreadsheets: the number of lines above the table.

    Examples
    --------
    >>> import numpy as np
    >>> from chunkpca import PCA, source
    >>> image = np.random.default_rng(0).random((6, 20, 30))
    >>> PCA(2).fit_transform(source(image, features=0)).shape
    (2, 20, 30)
    """

    data: Any
    _: KW_ONLY
    variable: str | Sequence[str] | None = None
    columns: ColumnSelector = None
    exclude: ColumnSelector = None
    keep: str | Sequence[str] | None = None
    samples: AxisSelector = None
    features: AxisSelector = None
    nodata: float | None = None
    join: Literal["rows", "features"] | None = None
    weight: str | None = None
    format: str | None = None
    storage_options: Mapping[str, object] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None

    def __repr__(self) -> str:
        # Options and URLs can hold credentials.
        return f"source(<{type(self.data).__name__}>)"


source = Source

OPTIONS = tuple(option.name for option in fields(Source) if option.kw_only)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReadOptions(Source):
    """The argument of a format's `open_dataset`: one input, with the options for reading it.

    Attributes
    ----------
    read_passthrough : bool
        Whether to read the `keep` columns, which a fit does not need.
    covariate_names : tuple of str
        The columns to read into `Block.covariates`, if the input has them.
    is_joined : bool
        Whether the input is part of a feature join, so that it may be a 1-D array.
    default_features : tuple of str, optional
        The feature dimensions, if the array has them and `samples` and `features` are None.
    default_columns : tuple of str, optional
        The feature columns, if the table has any of them and `columns` is None.
    row_number_columns : tuple of str, optional
        The columns of a table that only number its rows. By default they are detected.
    infer_features : bool
        If False, the caller knows the features, so a table needs no rows to reveal them.
    is_positional : bool
        Whether the caller matches the columns by position and not by name.
    is_bare_frame : bool
        Whether the input is a frame without `source`, whose non-string labels match by position.
    dataset_files : frozenset of Location
        All files that are opened together, which share the types of their Hive partitions.
    """

    variable: str | None = None
    read_passthrough: bool = False
    covariate_names: tuple[str, ...] = ()
    is_joined: bool = False
    default_features: tuple[str, ...] | None = None
    default_columns: tuple[str, ...] | None = None
    row_number_columns: tuple[str, ...] | None = None
    infer_features: bool = True
    is_positional: bool = False
    is_bare_frame: bool = False
    dataset_files: frozenset[Location] = frozenset()

    @property
    def passthrough_names(self) -> list[str]:
        """`keep` as a list of strings, including any column indices."""
        return [] if self.keep is None else list(map(str, np.ravel(np.array(self.keep, object))))
