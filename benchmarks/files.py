"""For every format: fit time against its library's read, and memory at ten times the rows."""

import pickle
from functools import partial

import data
from formats import cells, fields, tables
from harness import check_error, check_target, print_header, print_row, run_python, time_calls

from chunkpca import PCA

N, D, K = 3_000_000, 128, 8
CASES = tables.CASES | fields.CASES | cells.CASES
FIT = "import pickle, sys, chunkpca; chunkpca.PCA(8).fit(pickle.loads(bytes.fromhex(sys.argv[1])))"


def write_case(case, X):
    directory = data.create_scratch_path("format")
    directory.mkdir()
    return case.write(directory, X)


def measure_peak(request):
    return run_python("-c", FIT, pickle.dumps(request).hex())[1]


def run():
    times = ["Fit, s", "Bare read, s", "Fit in memory, s", "Ratio"]
    print_header(
        f"File formats, {N:,} x {D} float32", "Format", *times, "RSS on a tenth, MB", "RSS, MB"
    )
    dense = data.generate_matrix(N, D, "f4")
    ratios, growths = [], []
    for name, case in CASES.items():
        X = case.rows(dense)
        small = measure_peak(case.request(write_case(case, X[: N // 10])))
        path = write_case(case, X)
        request = case.request(path)
        seconds, results = time_calls(
            {
                "fit": partial(PCA(K).fit, request),
                "read": lambda case=case, path=path: case.read(path) is None,
                "array": partial(PCA(K).fit, X),
            }
        )
        expected = data.compute_reference(f"files-{type(X).__name__}", X, K)
        check_error(results["fit"].explained_variance_, expected, "f4")
        ratios.append(seconds["fit"] / (seconds["read"] + seconds["array"]))
        growths.append((large := measure_peak(request)) / small)
        print_row(name, *seconds.values(), ratios[-1], small, large)
    data.create_scratch_path("format")
    print()
    check_target("Fit over bare read plus fit in memory, worst format", max(ratios), maximum=1.25)
    check_target("Growth of memory, worst format", max(growths), maximum=1.15)
