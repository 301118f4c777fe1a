import os
import subprocess
import sys
from contextlib import contextmanager

import dask
import pytest
from oracle import LOOPBACK_ONLY, generate_data


def pytest_configure(config):
    os.environ.update(LOOPBACK_ONLY)
    # With parallel tests, BLAS threads would oversubscribe the cores.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def B():
    return generate_data()


@contextmanager
def start_two_workers():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "env": LOOPBACK_ONLY}
    # Even without a dashboard, the scheduler serves HTTP. It must take a free port on this machine.
    options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(silence_logs=50, **options) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="session")
def cluster():
    with start_two_workers() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def spare_cluster():
    """For tests that kill workers, which do not always restart."""
    with start_two_workers() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with pytest.importorskip("distributed").Client(cluster) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command line in a temporary directory. Returns the exit code, stdout and stderr."""
    from chunkpca.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["chunkpca", *map(str, arguments)])
        try:
            main()
            code = 0
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def python(tmp_path):
    """Run a script in a subprocess, in a temporary directory, and return its stdout."""

    def run(*arguments):
        environment = os.environ | {"MPLBACKEND": "Agg"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
