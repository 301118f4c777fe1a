"""The fits behind the files in `tests/golden`.

`python tests/golden_cases.py` writes each case in the current format version, with its results.
Run it once for each new version. It never replaces a file.
"""

import tempfile
from pathlib import Path

import numpy as np

from chunkpca import PCA, source, steps
from chunkpca._storage.archive import FORMAT_VERSION

GOLDEN = Path(__file__).parent / "golden"


def generate_values(*shape):
    """Return values from 0 to 1 that depend on no random number generator."""
    return np.arange(np.prod(shape)).reshape(shape) ** 3 % 1009 / 1009


def create_steps_case(directory):
    import pandas as pd

    frame = pd.DataFrame(generate_values(30, 6) * np.arange(1, 7), columns=list("abcdef"))
    frame["batch"] = np.array(["x", "y", "z"])[np.arange(30) % 3]
    frame["time"] = pd.date_range("2020-01-01", periods=30)
    frame["dose"] = np.arange(30) % 7 / 2
    prepare = [
        steps.RegressOut(groups="batch", linear=["time", "dose"]),
        steps.MostVariable(4),
        steps.Scale(clip=2),
    ]
    return PCA(2, prepare=prepare), source(frame, exclude="dose")


def create_counts_case(directory):
    prepare = [
        steps.Normalize("l1", to=100),
        steps.MostVariable(8, by="dispersion"),
        steps.Log1p(),
        steps.Select(slice(1, None)),
    ]
    return PCA(2, prepare=prepare, unit_length=True), np.floor(generate_values(30, 12) * 9)


def create_variants_case(directory):
    from bed_reader import to_bed

    genotypes = np.floor(generate_values(12, 20) * 3)
    genotypes[2, 5] = np.nan
    variants = {
        "sid": [f"rs{index}" for index in range(20)],
        "chromosome": ["1"] * 10 + ["2"] * 10,
        "bp_position": np.arange(20) * 100 + 100,
        "allele_1": ["A", "C"] * 10,
        "allele_2": ["G", "T"] * 10,
    }
    to_bed(directory / "cohort.bed", genotypes, variants)
    return PCA(2, prepare=[steps.Patterson()], missing="mean"), directory / "cohort.bed"


def create_grid_case(directory):
    import xarray as xr

    values = generate_values(20, 3, 4)
    values[:, 0, 0] = -999
    coords = {
        "latitude": ("latitude", [30.0, 60.0, 90.0], {"units": "degrees_north"}),
        "longitude": ("longitude", [0.0, 90.0, 180.0, 270.0], {"units": "degrees_east"}),
    }
    field = xr.DataArray(values, coords, ("time", *coords), "temperature", {"units": "K"})
    return PCA(2, feature_weight="coslat"), source(field, samples="time", nodata=-999)


CASES = {
    "steps": create_steps_case,
    "counts": create_counts_case,
    "variants": create_variants_case,
    "grid": create_grid_case,
}


def compute_results(pca, data):
    """Return the results that a stored model must reproduce in every later release."""
    results = {
        "scores": pca.transform(data),
        "outliers": pca.outliers(data),
        "reconstruction": pca.reconstruct(data),
        "loadings": pca.loadings("regression"),
    }
    return {name: np.asarray(result, float) for name, result in results.items()}


def write_golden_files():
    for name, create_case in CASES.items():
        if (path := GOLDEN / f"{name}-v{FORMAT_VERSION}.npz").exists():
            continue
        with tempfile.TemporaryDirectory() as directory:
            pca, data = create_case(Path(directory))
            pca.fit(data).save(path)
            np.savez(GOLDEN / f"{name}-v{FORMAT_VERSION}-results.npz", **compute_results(pca, data))
        if name == "grid" and not (path := GOLDEN / f"moments-v{FORMAT_VERSION}.npz").exists():
            pca.moments_.save(path)


if __name__ == "__main__":
    write_golden_files()
