"""Small synthetic files for the guides, with the layout of real ones.

`python examples/synthetic.py cells` writes the files of that guide into the current directory.
Each writer imports only the libraries that its files need.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np


def write_cells(rng):
    """Write counts of four cell types from three donors, and a query with 80% of the genes."""
    import anndata
    import pandas as pd
    from scipy.sparse import csr_matrix

    types = np.array(["B cell", "monocyte", "NK cell", "T cell"])
    genes = pd.DataFrame(index=[f"gene{number}" for number in range(1000)])
    markers = rng.normal(0, 1.0, (4, 1000)) * (rng.random((4, 1000)) < 0.15)
    markers[2] += 0.6 * markers[3]
    rates = np.exp(rng.normal(-1, 1, 1000) + markers)

    def simulate_sample(name, count):
        type_indices = rng.choice(4, count, p=[0.2, 0.25, 0.15, 0.4])
        counts = rng.poisson(rates[type_indices] * rng.lognormal(0, 0.3, (count, 1)))
        names = [f"{name}-{number}" for number in range(count)]
        obs = pd.DataFrame({"cell_type": pd.Categorical(types[type_indices])}, names)
        return anndata.AnnData(csr_matrix(counts.astype("float32")), obs, genes)

    Path("atlas").mkdir()
    with anndata.settings.override(allow_write_nullable_strings=True):
        for donor in ("donor1", "donor2", "donor3"):
            simulate_sample(donor, 600).write_h5ad(f"atlas/{donor}.h5ad")
        query = simulate_sample("query", 300)[:, rng.permutation(1000)[:800]]
        query.copy().write_h5ad("query.h5ad")


def write_climate(rng):
    """Write 20 years of monthly winds: a seasonal cycle, a trend and three varying vortices."""
    import xarray as xr

    time = xr.date_range("2000-01", periods=240, freq="MS")
    lat, lon = np.arange(20.0, 81, 3), np.arange(-90.0, 31, 4)
    y, x = np.meshgrid(lat, lon, indexing="ij")
    month = np.arange(240)[:, None, None]
    u = 8 + 4 * np.cos(month * np.pi / 6) + month / 120 + rng.normal(0, 0.5, (240, *y.shape))
    v = rng.normal(0, 0.5, u.shape)
    for north, east, strength in [(55, -30, 9), (42, -62, 6), (45, 5, 4.5)]:
        dy, dx = (y - north) / 12, (x - east) / 18
        amplitude = np.convolve(rng.standard_normal(242), [0.5, 0.7, 0.5], "valid")
        vortex = strength * amplitude[:, None, None] * np.exp(-(dx**2) - dy**2)
        u, v = u - dy * vortex, v + dx * vortex
    fields = {
        name: (("time", "lat", "lon"), values.astype("float32"), {"units": "m s-1"})
        for name, values in {"u": u, "v": v}.items()
    }
    winds = xr.Dataset(fields, {"time": time, "lat": lat, "lon": lon})
    Path("winds").mkdir()
    for year in range(2000, 2020, 5):
        winds.sel(time=slice(str(year), str(year + 4))).to_netcdf(f"winds/{year}.nc")


def write_embeddings(rng):
    """Write vectors with a common offset: four shards, a later shard and some queries."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    axes = np.linalg.qr(rng.standard_normal((128, 128))).Q
    stds = np.arange(1, 129) ** -0.5 * np.exp(-np.arange(128) / 45)

    def simulate_vectors(count):
        return ((rng.standard_normal((count, 128)) * stds) @ axes + 0.1).astype("float32")

    def write_shard(path, ids):
        vectors = pa.FixedSizeListArray.from_arrays(simulate_vectors(ids.size).ravel(), 128)
        pq.write_table(pa.table({"id": ids, "emb": vectors}), path)

    Path("emb").mkdir()
    for shard, ids in enumerate(np.arange(8000).reshape(4, -1)):
        write_shard(f"emb/part-{shard}.parquet", ids)
    write_shard("more.parquet", np.arange(8000, 8400))
    np.save("queries.npy", simulate_vectors(200))


def write_imagery(rng):
    """Write six bands of a scene with forest, bare soil, a lake and a nodata corner."""
    import rasterio
    from scipy.ndimage import gaussian_filter

    def simulate_terrain():
        hills = sum(s * gaussian_filter(rng.standard_normal((240, 300)), s) for s in (3, 8, 20))
        return (hills - hills.mean()) / hills.std()

    water = 1 / (1 + np.exp(12 * (simulate_terrain() + 1)))
    green = 1 / (1 + np.exp(-2.5 * simulate_terrain()))
    covers = np.stack([water, (1 - water) * green, (1 - water) * (1 - green)], axis=-1)
    covers[..., 1:] *= 1 + 0.1 * simulate_terrain()[..., None]
    spectra = [
        [700, 600, 400, 250, 150, 120],
        [350, 650, 400, 4200, 1700, 750],
        [1100, 1500, 1900, 2500, 3400, 2900],
    ]
    bands = (covers @ spectra + rng.normal(0, 25, (240, 300, 6))).clip(1).astype("uint16")
    bands[np.add.outer(np.arange(240), np.arange(300)) < 50] = 0
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 400_000, 0, -30, 5_200_000)}
    profile = {"width": 300, "height": 240, "count": 1, "dtype": "uint16", "nodata": 0, **grid}
    Path("scene").mkdir()
    for number in range(6):
        with rasterio.open(f"scene/B{number + 2}.TIF", "w", "GTiff", **profile) as file:
            file.write(bands[..., number], 1)


def write_genotypes(rng):
    """Write calls on three chromosomes, of 300 people in three populations and an admixed group."""
    import zarr

    groups = np.repeat(["north", "east", "south", "mixed"], [90, 80, 80, 50])
    ancestry = np.repeat(np.eye(3), [90, 80, 80], axis=0)
    ancestry = np.vstack([ancestry, rng.dirichlet([3, 0.5, 3], 50)])
    for chromosome, count in enumerate([3000, 2000, 1000], 1):
        ancestral = rng.uniform(0.1, 0.9, (count, 1))
        frequencies = (ancestral + rng.normal(0, [0.05, 0.09, 0.06], (count, 3))).clip(0, 1)
        calls = rng.binomial(2, (frequencies @ ancestry.T).clip(0, 1)).astype("int8")
        calls[rng.random(calls.shape) < 0.02] = -1
        zarr.create_array(f"chr{chromosome}.zarr", data=calls, chunks=(1000, 300))
    rows = "".join(f"P{number:03},{group}\n" for number, group in enumerate(groups))
    Path("people.csv").write_text(f"person,population\n{rows}")


def write_tables(rng):
    """Write a survey with two latent factors and six answers. Some rents are missing."""
    import pandas as pd

    outdoors, comfort = rng.standard_normal((2, 400))
    remoteness = outdoors + rng.normal(0, 0.6, 400)

    def simulate_answer(mean, scale, factor):
        return (mean + scale * (factor + rng.normal(0, 0.6, 400))).clip(0).round()

    survey = {
        "respondent": [f"R{number:03}" for number in range(400)],
        "region": np.array(["city", "coast", "hills"])[np.digitize(remoteness, [-0.5, 0.7])],
        "km_walked": simulate_answer(20, 6, outdoors),
        "park_visits": simulate_answer(8, 2, outdoors + 0.3 * comfort),
        "screen_hours": simulate_answer(25, 6, -0.8 * outdoors),
        "income": simulate_answer(3200, 700, comfort),
        "rent": np.where(rng.random(400) < 0.03, np.nan, simulate_answer(900, 200, comfort)),
        "meals_out": simulate_answer(6, 2, 0.7 * comfort + 0.3 * outdoors),
    }
    pd.DataFrame(survey).to_excel("survey.xlsx", index=False)


WRITERS = {
    "cells": write_cells,
    "climate": write_climate,
    "embeddings": write_embeddings,
    "imagery": write_imagery,
    "genotypes": write_genotypes,
    "tables": write_tables,
}


def write_files(guide):
    """Write the files of `guide` into the current directory."""
    # NumPy guarantees that this generator gives the same numbers in every release.
    WRITERS[guide](np.random.RandomState(0))


def enter_working_directory(guide):
    """Change to a new temporary directory with the files of `guide`. It is not deleted."""
    os.chdir(tempfile.mkdtemp(prefix=f"chunkpca-{guide}-"))
    print(f"Working in {Path.cwd()}\n")
    write_files(guide)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in WRITERS:
        sys.exit(f"Expected the name of one guide: {', '.join(WRITERS)}.")
    write_files(sys.argv[1])
