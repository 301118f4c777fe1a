"""End-to-end jobs against the usual tools: time, peak memory and reads, in subprocesses."""

import json
import os
from importlib import import_module
from pathlib import Path

import data
import numpy as np
from harness import check_target, print_header, print_row, run_python

JOBS = ["cells", "climate", "embeddings", "imagery", "genotypes"]
ROUNDS, MAX_REPEATED_SECONDS = (
    3,
    15,
)  # A contender that takes longer than this many seconds runs once.


def prepare_inputs(name):
    directory = data.get_directory() / name
    for size, fraction in [("small", 0.02), ("full", 1)]:
        if not (directory / size).exists():
            (staging_path := data.create_scratch_path("making")).mkdir()
            import_module(f"workflows.{name}").generate_input(staging_path, fraction)
            directory.mkdir(exist_ok=True)
            staging_path.rename(directory / size)
    return directory


def measure(name, contender, directory):
    (out := data.create_scratch_path("out")).mkdir()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parent), os.getenv("PYTHONPATH", "")]
    )
    _, peak, output = run_python("-m", "workflows", name, contender, directory, out)
    return json.loads(output.splitlines()[-1]) | {"peak": peak, **np.load(out / "result.npz")}


def compare_results(our_result, peer_result):
    """The worst relative differences, in the variances and in the scores."""
    np.testing.assert_array_equal(our_result.get("genes", 0), peer_result.get("genes", 0))
    a, b = our_result["scores"].astype("f8"), peer_result["scores"].astype("f8")
    scores = np.abs(a - b * np.sign((a * b).sum(0))).max() / a.std()
    variances = np.abs(peer_result["variances"] / our_result["variances"] - 1).max()
    assert variances < 1e-2, variances
    assert scores < 5e-2, scores
    return f"{variances:.0e}", f"{scores:.0e}"


def run(names=JOBS):
    for name in names:
        job, directory, best = import_module(f"workflows.{name}"), prepare_inputs(name), {}
        for _ in range(ROUNDS):
            for contender in job.CONTENDERS:
                seconds = best.get(contender, {"seconds": np.inf})["seconds"]
                if not MAX_REPEATED_SECONDS < seconds < np.inf:
                    actual = measure(name, contender, directory)
                    best[contender] = actual if actual["seconds"] < seconds else best[contender]
        size = sum(
            file.stat().st_size for file in (directory / "full").rglob("*") if file.is_file()
        )
        columns = ["Seconds", "Ratio", "Peak RSS, MB", "Reads", "Variances differ", "Scores differ"]
        print_header(f"{job.TITLE} ({size / 1e6:,.0f} MB)", "Tool", *columns)
        our_result = best["chunkpca"]
        for contender, actual in best.items():
            ratio = f"{actual['seconds'] / our_result['seconds']:.1f}x"
            figures = (
                actual["seconds"],
                ratio,
                f"{actual['peak']:,.0f}",
                f"{actual['read'] / size:.1f}",
            )
            print_row(
                contender,
                *figures,
                *(("", "") if actual is our_result else compare_results(our_result, actual)),
            )
        print()
        fastest = min(actual["seconds"] for actual in best.values() if actual is not our_result)
        check_target(
            f"{name}, over the fastest peer", fastest / our_result["seconds"], minimum=job.TARGET
        )
        if job.MAX_RSS_MB:
            check_target(f"{name}, peak RSS in MB", our_result["peak"], maximum=job.MAX_RSS_MB)
