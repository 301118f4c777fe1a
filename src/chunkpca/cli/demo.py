"""`chunkpca demo`: a fit and a projection of a synthetic store with known variances."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import zarr

from chunkpca._model.fitting import fit_model
from chunkpca._model.transform import Transformer
from chunkpca._solvers.settings import parse_settings
from chunkpca.cli.formatting import format_model

_FEATURE_COUNT = 64
_CHUNK_ROWS = 32_768
_SIGNAL_VARIANCES = np.array([100.0, 25.0, 9.0])
_MEAN = 10_000


def run_demo(row_count: int) -> None:
    """Fit and project a temporary store, and print the expected and the actual variances."""
    with tempfile.TemporaryDirectory(prefix="chunkpca-demo-") as directory:
        store, out = Path(directory, "data.zarr"), Path(directory, "scores.zarr")
        click.echo(
            f"Creating a zarr store of {row_count:,} x {_FEATURE_COUNT} float32: three signals in "
            f"noise of variance 1, around a mean of {_MEAN:,}."
        )
        _write_store(store, row_count)
        start_time = time.perf_counter()
        model = fit_model(store, parse_settings(n_components=5))
        click.echo(f"Fitted in {time.perf_counter() - start_time:.2f} s.\n\n{format_model(model)}")
        Transformer(model, model.settings, out, reopen=False).transform(store)
        scores = np.asarray(zarr.open_array(out, mode="r")[...])
    click.echo(f"Projected to a store of {scores.shape[0]:,} x {scores.shape[1]} scores.")
    for label, variances in (
        ("Expected variances:", np.append(_SIGNAL_VARIANCES, [0, 0]) + 1),
        ("Variances of the scores:", scores.var(axis=0, dtype=float, ddof=1)),
    ):
        click.echo(label.ljust(25) + "".join(f"{variance:8.2f}" for variance in variances))


def _write_store(path: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((_FEATURE_COUNT, _SIGNAL_VARIANCES.size))).Q.T
    shape, chunks = (row_count, _FEATURE_COUNT), (_CHUNK_ROWS, _FEATURE_COUNT)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32")
    for start in range(0, row_count, _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, row_count - start)
        signals = rng.standard_normal((count, _SIGNAL_VARIANCES.size)) * np.sqrt(_SIGNAL_VARIANCES)
        noise = rng.standard_normal((count, _FEATURE_COUNT))
        array[start : start + count] = signals @ directions + noise + _MEAN
