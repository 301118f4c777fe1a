"""The handling of missing and infinite values, shared by fits and projections."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from chunkpca._math.arrays import Array, Values, fill_nan
from chunkpca._math.kernels import get_kernels

MissingPolicy: TypeAlias = Literal["raise", "drop", "mean"]


class NonFiniteError(ValueError):
    """A NaN or an infinity. Callers replace the indices `row` and `feature` by their labels."""

    def __init__(self, row: int | str, feature: int | str, infinite: bool = False) -> None:
        super().__init__(row, feature, infinite)
        self.row, self.feature, self.infinite = row, feature, infinite

    def __str__(self) -> str:
        row = self.row if isinstance(self.row, str) else f"row {self.row}"
        location = f"{row}, feature {self.feature!r}"
        if self.infinite:
            return (
                f"The input has an infinite value (inf) at {location}. Remove it or set it to NaN."
            )
        return (
            f"The input has a missing value (NaN) at {location}. Use missing='drop' to leave such "
            "rows out, missing='mean' to fill in the feature's mean, or missing='impute' to fill "
            "in what the model predicts."
        )


@dataclass(frozen=True)
class MissingPattern:
    """The missing values of a tile, and the rows that the policy retains."""

    missing_mask: Array  # rows x features
    valid_rows: Array  # per row: retained by the policy
    present: Array  # per feature: not missing in every row
    incomplete_rows: Array  # per row: valid, but missing a value of a present feature

    @property
    def has_incomplete_rows(self) -> bool:
        return bool(self.incomplete_rows.any())


def find_missing(
    tile: Array, policy: MissingPolicy, present: Array | None = None
) -> MissingPattern:
    """Apply `policy` to `tile`. By default, a feature is present if it has a value in `tile`."""
    missing_mask, infinite_mask = np.isnan(tile), np.isinf(tile)
    if present is None:
        present = np.asarray(~missing_mask.all(axis=0))
    elif not present.all():
        infinite_mask &= present
        missing_mask |= ~present
    if infinite_mask.any():
        row, feature = np.argwhere(infinite_mask)[0]
        raise NonFiniteError(int(row), int(feature), infinite=True)

    valid_rows = np.asarray(~missing_mask.all(axis=1))
    relevant_mask = missing_mask if present.all() else missing_mask & present
    incomplete_rows = valid_rows & relevant_mask.any(axis=1)
    if policy == "raise" and incomplete_rows.any():
        row = int(incomplete_rows.argmax())
        raise NonFiniteError(row, int(relevant_mask[row].argmax()))
    if policy == "drop":
        valid_rows &= ~incomplete_rows
    return MissingPattern(missing_mask, valid_rows, present, incomplete_rows & valid_rows)


def mask_nodata(nodata: float, values: Values) -> Values:
    """Return `values` with NaN in place of `nodata`."""
    kernels = get_kernels(values)
    if kernels.is_sparse and nodata == 0:
        raise ValueError("nodata=0 would make every implicit zero of sparse data a missing value.")
    entries = kernels.entries
    # A Python float is compared in the array's precision, so -9999.9 matches in float32.
    # Comparing integers with an integer is ten times as fast.
    is_integer = entries.dtype.kind in "iu" and float(nodata).is_integer()
    with np.errstate(over="ignore"):
        mask = entries == (int(nodata) if is_integer else float(nodata))
    return kernels.with_entries(fill_nan(entries, mask)) if mask.any() else values
