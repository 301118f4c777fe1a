"""Matching genetic variants by chromosome, position and allele pair, for `align_schemas`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chunkpca._data.schema import Alignment, Axes, SchemaMismatchError, get_identity
from chunkpca._math.arrays import Array

# Models of file version 2 have only "counted_allele". "0" is PLINK's code for an unknown value.
_COORDINATES = ("chromosome", "position", "counted_allele", "other_allele")
_UNKNOWN_CODES = {"0": 0, ".": 0, "": 0}
# The complement of a base has the code 5 - code. Longer alleles get codes from 5 on.
_ALLELE_CODES = {**_UNKNOWN_CODES, "A": 1, "C": 2, "G": 3, "T": 4}
_CHROMOSOME_ALIASES = {"X": "23", "Y": "24", "XY": "25", "M": "26", "MT": "26"}
_POSITION_BITS = 40
_REMEDY = 'In `transform`, exclude it with `exclude` and pass missing="mean" to predict it.'


class _Variants(NamedTuple):
    """Variants as integer codes that are shared by both inputs. 0 means unknown."""

    features: Axes
    names: Array  # the IDs, as strings that are empty if unknown
    loci: Array
    alleles: Array  # of shape (variants, 2), the counted allele first

    def describe(self, index: int) -> str:
        fields = (_get_column(self.features, key)[index] for key in _COORDINATES)
        chromosome, position, *alleles = fields
        locus = f" at {chromosome}:{position}" if self.loci[index] else ""
        return f"{self.names[index] or '.'!r}{locus} with alleles {'/'.join(alleles)}"


def has_alleles(features: Axes) -> bool:
    """Return whether the features are genetic variants."""
    return "counted_allele" in features.coords


def match_variants(expected: Axes, actual: Axes, allow_absent: bool) -> Alignment:
    """Match by locus and alleles. The ID breaks ties, and replaces an unknown locus."""
    if expected.names == actual.names and all(
        np.array_equal(expected.coords[key].values, actual.coords[key].values)
        for key in _COORDINATES
        if key in expected.coords and key in actual.coords
    ):
        return get_identity(expected.size)
    codes = dict(_UNKNOWN_CODES), dict(_ALLELE_CODES)
    left, right = _encode_variants(expected, *codes), _encode_variants(actual, *codes)
    left_index, right_index = _find_candidates(left, right)
    is_match, is_flipped, is_swapped = _compare_alleles(
        left.alleles[left_index], right.alleles[right_index]
    )

    # Pairs with an equal ID are assigned first, and among those the pairs on the same strand.
    names = left.names[left_index]
    ranks = 2 * ((names != right.names[right_index]) | (names == "")) + is_flipped
    index, is_recoded = np.full(expected.size, -1), np.zeros(expected.size, bool)
    is_used, has_flips = np.zeros(actual.size, bool), False
    for rank in range(4):
        pairs = is_match & (ranks == rank) & (index[left_index] < 0) & ~is_used[right_index]
        rows, matches = left_index[pairs], right_index[pairs]
        is_duplicate = (np.bincount(rows)[rows] > 1) | (np.bincount(matches)[matches] > 1)
        if is_duplicate.any():
            label = left.describe(rows[is_duplicate].min())
            raise SchemaMismatchError(f"no unique match for the duplicate variant {label}", _REMEDY)
        index[rows], is_recoded[rows], is_used[matches] = matches, is_swapped[pairs], True
        has_flips |= bool(right.alleles[right_index[pairs & is_flipped]].all(axis=1).any())

    if has_flips:
        # If strands differ, a swapped A/T or C/G variant looks like a flipped one.
        is_ambiguous = _is_palindromic(left.alleles) | _is_palindromic(right.alleles[index])
        ambiguous = np.flatnonzero(is_ambiguous & (index >= 0))
        if ambiguous.size and not allow_absent:
            label = left.describe(ambiguous[0])
            difference = f"strand flips, which make the variant {label} ambiguous"
            raise SchemaMismatchError(difference, _REMEDY)
        index[ambiguous], is_recoded[ambiguous] = -1, False
    conflicts = np.flatnonzero(~is_match & (index[left_index] < 0))
    if conflicts.size and not allow_absent:
        labels = right.describe(right_index[conflicts[0]]), left.describe(left_index[conflicts[0]])
        raise SchemaMismatchError("the variant {} instead of {}".format(*labels), _REMEDY)
    if index.max() < 0 or (index.min() < 0 and not allow_absent):
        raise SchemaMismatchError(
            f"no variant {left.describe(int(index.argmin()))}",
            f"It lacks {np.count_nonzero(index < 0)} of the {index.size} expected variants. Use "
            'the same genome build. In `transform`, missing="mean" predicts absent variants.',
        )
    return Alignment(index, is_recoded)


def _get_column(features: Axes, key: str) -> Array:
    return features.coords[key].values if key in features.coords else np.full(features.size, "0")


def _encode_variants(
    features: Axes, chromosome_codes: dict[str, int], allele_codes: dict[str, int]
) -> _Variants:
    chromosomes, positions, *alleles = (_get_column(features, key) for key in _COORDINATES)
    chromosomes = _encode(chromosomes, chromosome_codes, _normalize_chromosome)
    positions = positions.astype(np.int64)
    loci = np.where(chromosomes * positions, (chromosomes << _POSITION_BITS) + positions, 0)
    names = np.array(features.names or ["."] * features.size, object)
    names[np.isin(names, list(_UNKNOWN_CODES))] = ""
    pairs = np.column_stack([_encode(column, allele_codes, str.upper) for column in alleles])
    return _Variants(features, names, loci, pairs)


def _normalize_chromosome(name: str) -> str:
    name = name.upper().removeprefix("CHR")
    return _CHROMOSOME_ALIASES.get(name, name)


def _encode(values: Array, codes: dict[str, int], normalize: Callable[[str], str] = str) -> Array:
    """Return the code of each value, and add any new values to `codes`."""
    items = values.tolist()
    lookup = {item: codes.setdefault(normalize(str(item)), len(codes)) for item in set(items)}
    return np.fromiter(map(lookup.__getitem__, items), np.int64, len(items))


def _find_candidates(left: _Variants, right: _Variants) -> tuple[Array, Array]:
    """Return the index pairs with an equal locus, or else with an equal ID and an unknown locus."""
    pairs = _join_keys(left.loci, right.loci)
    if not (left.loci.all() and right.loci.all()):
        codes = {"": 0}
        left_ids, right_ids = _encode(left.names, codes), _encode(right.names, codes)
        left_ids[pairs[0]] = 0
        by_id = _join_keys(left_ids, right_ids)
        has_unknown_locus = (left.loci[by_id[0]] == 0) | (right.loci[by_id[1]] == 0)
        pairs = np.hstack([pairs, by_id[:, has_unknown_locus]])
    return pairs[0], pairs[1]


def _join_keys(left: Array, right: Array) -> Array:
    """Return all pairs (i, j), as two rows, for which `left[i]` equals `right[j]` and is not 0."""
    order = np.argsort(right, kind="stable")
    starts, stops = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    counts = np.where(left, stops - starts, 0)
    offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return np.stack([np.repeat(np.arange(left.size), counts), order[offsets]])


def _compare_alleles(expected: Array, actual: Array) -> tuple[Array, Array, Array]:
    """Return for each allele pair whether it matches, on the opposite strand, and swapped."""

    def is_compatible(alleles: Array) -> Array:
        is_equal = (expected == alleles) | (expected == 0) | (alleles == 0)
        return np.asarray(is_equal[:, 0] & is_equal[:, 1])

    is_snp = (actual < 5).all(axis=1, keepdims=True)
    complement = np.where(is_snp & (actual > 0), 5 - actual, actual)
    orientations = (actual, actual[:, ::-1], complement, complement[:, ::-1])
    matches = np.array([is_compatible(alleles) for alleles in orientations])
    first_match = matches.argmax(axis=0)
    return matches.max(axis=0), first_match >= 2, first_match % 2 == 1


def _is_palindromic(alleles: Array) -> Array:
    return np.asarray(alleles.all(axis=1) & (alleles.sum(axis=1) == 5))
