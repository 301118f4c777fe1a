"""Run one contender of one job: `python -m workflows JOB CONTENDER DIRECTORY OUT`.

It first runs on a small copy, so that imports and compilation stay out of everyone's time.
"""

import json
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil

warnings.simplefilter("ignore")
job, name, directory, out = sys.argv[1:]
contender = import_module(f"workflows.{job}").CONTENDERS[name]
(Path(out) / "small").mkdir()
contender(Path(directory) / "small", Path(out) / "small")

process = psutil.Process()
before, started = process.io_counters().read_chars, time.perf_counter()
actual = contender(Path(directory) / "full", Path(out))
seconds, read = time.perf_counter() - started, process.io_counters().read_chars - before
np.savez(Path(out) / "result.npz", **(actual() if callable(actual) else actual))
print(json.dumps({"seconds": seconds, "read": read}))
