"""Timing, peak memory, and printing."""

import gc
import platform
import subprocess
import sys
import time
import warnings
from importlib.metadata import version

import numpy as np
import psutil
import scipy.linalg  # noqa: F401 (so that its BLAS is listed too)
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_info

CORES = CPU_COUNT

missed_targets = []
warnings.simplefilter("ignore")


def describe_machine():
    blas = sorted(
        f"{item['internal_api']} {item['version']} ({item.get('architecture')} kernel)"
        for item in threadpool_info()
        if item["user_api"] == "blas"
    )
    packages = ("numpy", "scipy", "zarr", "dask", "scikit-learn", "scanpy", "dask-ml")
    print(
        f"{CORES} cores ({platform.machine()}), {psutil.virtual_memory().total / 1e9:.0f} GB, "
        f"{' and '.join(blas)}, "
        f"Python {platform.python_version()}, " + ", ".join(f"{p} {version(p)}" for p in packages)
    )


def time_calls(contenders, rounds=3, max_seconds=8):
    """Time the calls in alternation, and return the best time and the result of each.

    A call is not repeated after `max_seconds` in total, since noise matters little to long calls.
    """
    seconds, results = dict.fromkeys(contenders, np.inf), {}
    for done in range(rounds):
        for name, call in contenders.items():
            if name in results and done * seconds[name] > max_seconds:
                continue
            results[name] = None
            gc.collect()
            time.sleep(0.15)  # BLAS threads spin for a while after the call before.
            started = time.perf_counter()
            results[name] = call()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    return seconds, results


def repeat_call(call, times):
    def run():
        for _ in range(times):
            result = call()
        return result

    return run


def compute_error(actual, expected):
    """Return the maximum relative error of the variances."""
    return float(np.max(np.abs(np.asarray(actual, "f8") / expected[: len(actual)] - 1)))


def check_error(actual, expected, dtype):
    """Assert that the error is within the default `rtol`, and return it."""
    max_error = compute_error(actual, expected)
    assert max_error <= (1e-5 if np.dtype(dtype) in ("f2", "f4") else 1e-9), max_error
    return max_error


def run_python(*arguments):
    """Run Python in a process of its own. Returns the seconds, peak RSS in MB and output."""
    # A child's peak starts from its parent's size, so it is started from a small launcher.
    launcher = (
        "import resource, subprocess, sys; code = subprocess.call([sys.executable, *sys.argv[1:]]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    started = time.perf_counter()
    run_cli = [sys.executable, "-c", launcher, *map(str, arguments)]
    *lines, peak = subprocess.check_output(run_cli, text=True).splitlines()
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, int(peak) * unit / 1e6, "\n".join(lines)


def run_cli(*arguments):
    return run_python("-m", "chunkpca", *arguments)


def print_header(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(*cells):
    formatted = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(formatted)} |", flush=True)


def check_target(name, value, minimum=None, maximum=None):
    is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    bound = f"at least {minimum}" if maximum is None else f"at most {maximum}"
    print(f"- {name}: {value:.3g} ({bound}: {'met' if is_met else 'MISSED'})", flush=True)
    if not is_met:
        missed_targets.append(name)


def compute_geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))
