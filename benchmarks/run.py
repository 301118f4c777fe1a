"""Run the benchmarks: `python benchmarks/run.py [NAME ...]`, with the `bench` extra installed.

Each prints Markdown tables. The exit code is 1 if a target was missed; a wrong result of ours
stops the run. Data goes to a temporary directory, or is kept between runs in $CHUNKPCA_BENCH_DIR.
"""

import os
import sys
from importlib import import_module

QUICK = ["jobs", "dense", "spectra", "memory", "accuracy", "shapes", "files", "cluster", "matrix"]
# These need up to one and a half times the machine's memory in free disk, so they run only by name.
HUGE = ["wide_on_disk", "sparse_on_disk", "beyond_memory"]
KNOWN = [*QUICK, *HUGE, "baseline"]


def main(names):
    if unknown := set(names) - set(KNOWN):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(KNOWN)}.")
    # Some machines pin OpenBLAS to a slow kernel. This must come before NumPy is imported.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    import harness

    harness.describe_machine()
    for name in names or QUICK:
        getattr(import_module("huge"), name)() if name in HUGE else import_module(name).run()
    sys.exit(1 if harness.missed_targets else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
