"""PLINK `.bed` files: samples by variants, with the count of each variant's first allele."""

from dataclasses import replace
from functools import partial

import numpy as np
from bed_reader import open_bed

from chunkpca._data.chunked_array import ChunkedArray, create_array_dataset
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.covariates import attach_covariates
from chunkpca._data.dataset import Dataset
from chunkpca._data.labels import format_list
from chunkpca._data.operators import MaskNodata
from chunkpca._data.options import ReadOptions
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import Axes
from chunkpca._extras import import_optional
from chunkpca._math.arrays import Array, Region
from chunkpca._storage.location import LocalPath, require_local_path

OPTIONS = ("keep",)

_MISSING_GENOTYPE = -127
_SIGNATURE = b"\x6c\x1b\x01"
_SAMPLE_COLUMNS = ("fid", "iid", "father", "mother", "sex", "pheno")
_SEX_CODES = {"1": 1, "M": 1, "2": 2, "F": 2}


def open_dataset(options: ReadOptions) -> Dataset:
    """Open a `.bed` file, with the labels in its `.bim` and `.fam` files."""
    bed = LocalPath.from_path(require_local_path(options.data, "a PLINK file"))
    bim, fam = (LocalPath(bed.path.with_suffix(suffix)) for suffix in (".bim", ".fam"))
    with bed.open() as file:
        if file.read(len(_SIGNATURE)) != _SIGNATURE:
            raise ValueError(f"{bed} is not a PLINK file. Convert it with `plink --make-bed`.")
    if absent := [path for path in (bim, fam) if not path.exists()]:
        raise FileNotFoundError(f"{bed} cannot be read without {absent[0].name} in its directory.")
    provenance = Provenance.from_files(bed, bim, fam)
    features, columns = _read_variants(bim), _read_samples(fam)
    n_samples, n_variants = shape = (columns["iid"].size, features.size)
    if bed.path.stat().st_size != len(_SIGNATURE) + -(-n_samples // 4) * n_variants:
        raise ValueError(f"{bed} is truncated, or does not match its .bim and .fam files.")
    array = ChunkedArray(partial(_read_genotypes, bed, shape), shape, np.dtype(np.int8))
    dataset = create_array_dataset(array, ReadOptions(bed), provenance, str(bed))
    dataset = dataset.apply(MaskNodata(_MISSING_GENOTYPE))
    # An individual ID is unique only within its family.
    samples = replace(dataset.schema.samples, names=tuple(columns["fid"] + " " + columns["iid"]))
    schema = replace(dataset.schema, samples=samples, features=features)
    dataset = replace(dataset, schema=replace(schema, available_covariates=_SAMPLE_COLUMNS))

    names = options.passthrough_names
    if unknown := [name for name in names if name not in columns]:
        raise ValueError(
            f"`keep` names {format_list(unknown)}. Choose from {format_list(_SAMPLE_COLUMNS)}."
        )
    if names and options.read_passthrough:
        table_output = import_optional("chunkpca._formats.table_output", "tables")
        dataset = table_output.attach_passthrough(dataset, {name: columns[name] for name in names})
    covariates = {name: columns[name] for name in options.covariate_names if name in columns}
    if "pheno" in covariates:
        covariates["pheno"] = _parse_phenotypes(covariates["pheno"])
    return attach_covariates(dataset, covariates)


def _read_genotypes(bed: LocalPath, shape: tuple[int, int], region: Region) -> Array:
    try:
        genotypes: Array = open_bed(bed.path, *shape).read(region, "int8", num_threads=1)
    except ValueError as error:
        raise OSError(f"{bed} is truncated or damaged: {error}") from None
    return genotypes


def _read_columns(file: LocalPath, min_column_count: int) -> Array:
    """Return the columns of a whitespace-delimited file as an object array of strings."""
    with file.path.open(encoding="utf-8-sig", errors="backslashreplace") as text:
        lines = [line for line in text if line.strip() and not line.startswith("#")]
    expectation = f"expected lines of at least {min_column_count} whitespace-delimited fields"
    if not lines or len(lines[0].split()) < min_column_count:
        raise ValueError(f"{file} is not a PLINK file: {expectation}.")
    try:
        return np.loadtxt(lines, object, comments=None, ndmin=2).T
    except ValueError as error:
        raise ValueError(f"{file} is not a PLINK file: {str(error).split(';')[0]}.") from None


def _read_variants(bim: LocalPath) -> Axes:
    """Return the identity of each variant. The column of genetic distances is optional."""
    chromosomes, variant_ids, *columns = _read_columns(bim, 5)[:6]
    positions, counted_alleles, other_alleles = columns[-3:]
    try:
        positions = positions.astype(float).astype(np.int64)  # R writes 100000 as 1e+05.
    except ValueError as error:
        raise ValueError(f"{bim} has an invalid base-pair position: {error}.") from None
    labels = {
        "chromosome": chromosomes.copy(),  # A view would keep all columns in memory.
        "position": positions,
        "counted_allele": np.array([allele.upper() for allele in counted_alleles], object),
        "other_allele": np.array([allele.upper() for allele in other_alleles], object),
    }
    coords = {name: Coordinate(("variant",), values) for name, values in labels.items()}
    return Axes(variant_ids.shape, (1,), tuple(variant_ids), ("variant",), coords)


def _read_samples(fam: LocalPath) -> dict[str, Array]:
    """Return the six standard columns. `sex` is 1 (male), 2 (female) or 0 (unknown)."""
    columns = dict(zip(_SAMPLE_COLUMNS, _read_columns(fam, 6), strict=False))
    sexes = [_SEX_CODES.get(code.upper(), 0) for code in columns["sex"]]
    return columns | {"sex": np.array(sexes, np.int32)}


def _parse_phenotypes(phenotypes: Array) -> Array:
    """Convert numeric phenotypes to float64, with NaN for PLINK's missing codes."""
    try:
        values = np.where(np.isin(phenotypes, ("NA", "na", ".")), "nan", phenotypes).astype(float)
    except ValueError:
        return phenotypes  # Categories, such as populations.
    values[values == -9] = np.nan
    is_case_control = np.isin(values[~np.isnan(values)], (0, 1, 2)).all() and (values == 2).any()
    return np.where(is_case_control & (values == 0), np.nan, values)
