"""Peak memory of the command line, which must not grow with the rows."""

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import check_error, check_target, print_header, print_row, run_cli

from chunkpca import PCA

K = 16


def measure_fit_peak(path, expected, dtype):
    model, out = (
        data.create_scratch_path("model.npz"),
        data.create_scratch_path(f"scores{path.suffix}"),
    )
    peak = run_cli("fit", path, "-k", K, "--model", model, "--out", out)[1]
    check_error(PCA.load(model).explained_variance_, expected, dtype)
    return peak


def measure_pipeline_peak(copies):
    X = np.abs(data.generate_matrix(1_200_000, 64, "f4"))
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), 64)
    table = pa.table({"batch": np.arange(len(X)) % 50, "x": vectors})
    pq.write_table(
        pa.concat_tables([table] * copies), path := data.create_scratch_path("x.parquet"), 50_000
    )
    steps = "normalize:l1,mostvariable:48,log1p,scale:10,regressout:batch"
    peak = run_cli(
        "fit", path, "-k", K, "--prepare", steps, "--out", data.create_scratch_path("s.npy")
    )[1]
    data.create_scratch_path("x.parquet")
    return peak


def run():
    print_header("Peak RSS of `chunkpca fit --out`, MB", "Input", "0.3 GB", "3 GB")
    peaks = []
    for d, dtype in [(64, "f4"), (1024, "f4"), (1024, "f8")]:
        X = data.generate_matrix(300_000_000 // d // np.dtype(dtype).itemsize, d, dtype)
        squares = data.compute_reference("memory", X, K) * (len(X) - 1)
        actual = {"zarr": [], "npy": []}
        for rows in (X, np.tile(X, (10, 1))):
            expected = squares * (len(rows) / len(X)) / (len(rows) - 1)
            np.save(npy := data.create_scratch_path("x.npy"), rows)
            actual["npy"].append(measure_fit_peak(npy, expected, dtype))
            actual["zarr"].append(
                measure_fit_peak(data.write_store("memory", rows), expected, dtype)
            )
        for kind, pair in actual.items():
            print_row(f"{kind}, {d} features, {X.dtype}", *pair)
            peaks.append(pair)
    data.create_scratch_path("x.npy")
    print_row(
        "Parquet, 64 features, with steps",
        *(pair := [measure_pipeline_peak(count) for count in (1, 10)]),
    )
    peaks.append(pair)

    rows = data.generate_matrix(10_000_000, 16, "f4")
    report = run_cli(
        "report", data.write_store("report", rows), "--out", data.create_scratch_path("report.html")
    )
    print()
    check_target("Peak RSS, MB", max(map(max, peaks)), maximum=500)
    check_target(
        "Growth on ten times the rows", max(large / small for small, large in peaks), maximum=1.05
    )
    check_target(
        f"Peak RSS of a report on ten million rows ({report[0]:.1f} s), MB", report[1], maximum=500
    )
    check_target("Seconds for --help", min(run_cli("--help")[0] for _ in range(3)), maximum=0.5)
