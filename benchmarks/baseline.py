"""Time the same calls under this source tree and under that of $CHUNKPCA_BASELINE.

For example: `git worktree add ../old main && CHUNKPCA_BASELINE=../old/src python run.py baseline`.
"""

import os
import pickle
from contextlib import contextmanager
from unittest.mock import patch

import data
import numpy as np
from formats import cells, fields, tables
from harness import (
    check_target,
    compute_geometric_mean,
    print_header,
    print_row,
    run_cli,
    run_python,
)

SCRIPT = """
import sys, time, numpy as np, dask.array as da
from chunkpca import PCA, moments, source
path, out = sys.argv[1:3]
{setup}
times = []
for _ in range({rounds}):
    started = time.perf_counter()
    {call}
    times.append(time.perf_counter() - started)
print(min(times))
"""
LOADED = "import zarr; X = zarr.open_array(path)[...]; "


@contextmanager
def use_baseline():
    with patch.dict(os.environ, PYTHONPATH=os.environ["CHUNKPCA_BASELINE"]):
        yield


def compare(name, measure):
    """Measure both trees in alternation, and return the ratio of their best times."""
    before = now = np.inf
    for _ in range(2):
        with use_baseline():
            before = min(before, measure())
        now = min(now, measure())
    print_row(name, before, now, f"{before / now:.2f}x")
    return before / now


def compare_call(name, path, call, setup="", rounds=4):
    script = SCRIPT.format(setup=setup, call=call, rounds=rounds)
    return compare(
        name, lambda: float(run_python("-c", script, path, data.create_scratch_path("out"))[2])
    )


def run():
    print_header("Seconds", "Call", "Baseline", "This source", "Ratio")
    narrow = data.write_store("baseline", data.generate_matrix(2_000_000, 32, "f8"))
    X = data.generate_matrix(500_000, 256, "f4")
    path, fitted = data.write_store("baseline", X), "pca = PCA(16).fit(path); "
    written = "pca.transform(path, out=out + '{}', overwrite=True)"
    batches = (
        "pca = PCA(8); [pca.partial_fit(each) for each in np.split(X[:10_000], 100)]; pca.rank_"
    )
    ratios = [
        compare_call("Fit from zarr, 32 features", narrow, "PCA(16).fit(path)"),
        compare_call("Fit from zarr, 256 features", path, "PCA(16).fit(path)"),
        compare_call("Fit of a dask array", path, "PCA(16).fit(da.from_zarr(path))"),
        compare_call("Fit in memory", path, "PCA(16).fit(X)", LOADED),
        compare_call("Fit in memory, wide", path, "PCA(16).fit(X.reshape(1000, -1))", LOADED),
        compare_call("`moments` from zarr", path, "moments(path)"),
        compare_call("Projection to zarr", path, written.format(".zarr"), fitted),
        compare_call("Projection to Parquet", path, written.format(".parquet"), fitted),
        compare_call("Projection in memory", path, "pca.transform(X)", LOADED + fitted),
        compare_call("`outliers` in memory", path, "pca.outliers(X)", LOADED + fitted),
        compare_call("One row", path, "pca.transform(X[:1])", LOADED + fitted, 2000),
        compare_call("Fit of 2,000 x 50", path, "PCA(5).fit(X[:2000, :50])", LOADED, 200),
        compare_call("100 calls of `partial_fit`", path, batches, LOADED, 10),
    ]
    for name, case in (tables.CASES | fields.CASES | cells.CASES).items():
        (directory := data.create_scratch_path("format")).mkdir()
        input_data = case.request(
            case.write(directory, case.rows(X[: 100_000 if name == "CSV" else None, :128]))
        )
        options = {
            key: value for key, value in getattr(input_data, "__dict__", {}).items() if value
        }
        stored = pickle.dumps(options if "data" in options else {"data": input_data})
        setup = f"import pickle; given = source(**pickle.loads({stored!r}))"
        ratios.append(compare_call(f"Fit of {name}", "", "PCA(8).fit(given)", setup))
    np.savetxt(
        tiny := data.create_scratch_path("tiny.csv"),
        X[:8, :3],
        delimiter=",",
        header="a,b,c",
        comments="",
    )
    start = compare(
        "`chunkpca fit` of 8 rows", lambda: min(run_cli("fit", tiny)[0] for _ in range(5))
    )
    print()
    check_target("Geometric mean", compute_geometric_mean(ratios), minimum=1)
    check_target("Lowest, where the noise is about 15%", min(ratios), minimum=0.85)
    check_target("`chunkpca fit` of 8 rows", start, minimum=0.85)
