"""Concurrent writers and updaters lose no data. CHUNKPCA_TRIALS sets the number of trials."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import zarr
from oracle import assert_fits, compute_scores

from chunkpca import PCA, Moments
from chunkpca.cli import actions  # noqa: F401 (imported before the threads start)
from chunkpca.cli.commands import chunkpca

TRIAL_COUNT = int(os.environ.get("CHUNKPCA_TRIALS", "3"))
WRITER_COUNT = 4


def run_concurrently(functions, seed):
    """Return the indices of the functions that did not raise FileExistsError."""
    barrier = threading.Barrier(len(functions))
    delays = np.random.default_rng(seed).uniform(0, 0.002, len(functions))

    def call_function(function, delay):
        barrier.wait()
        time.sleep(delay)
        try:
            function()
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(len(functions)) as pool:
        return np.flatnonzero(list(pool.map(call_function, functions, delays))).tolist()


def run_command(*arguments):
    chunkpca.main(list(map(str, arguments)), standalone_mode=False)


@pytest.fixture
def input_paths(B, tmp_path):
    paths = [tmp_path / f"rows{index}.npy" for index in range(WRITER_COUNT)]
    for path, rows in zip(paths, np.split(B, WRITER_COUNT), strict=True):
        np.save(path, rows)
    return paths


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_output_is_complete_result_of_one_writer(B, tmp_path, input_paths, suffix, overwrite):
    PCA(2).fit(B).save(model_path := tmp_path / "model.npz")
    expected = np.split(compute_scores(B, 2), WRITER_COUNT)
    for trial in range(TRIAL_COUNT):
        out = tmp_path / f"scores{trial}{suffix}"
        command = ["transform", "--out", out, *["--overwrite"] * overwrite, model_path]
        writers = [partial(run_command, *command, path) for path in input_paths]
        successes = run_concurrently(writers, trial)
        actual = np.load(out) if suffix == ".npy" else zarr.open_array(out)[...]
        assert len(successes) == (WRITER_COUNT if overwrite else 1)
        assert any(np.allclose(actual, expected[index], atol=1e-12) for index in successes)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("command", [["fit", "--model"], ["moments", "--out"]])
def test_one_command_saves_without_overwrite(tmp_path, input_paths, command):
    for trial in range(TRIAL_COUNT):
        out = tmp_path / f"saved{trial}.npz"
        writers = [partial(run_command, *command, out, path) for path in input_paths]
        [index] = run_concurrently(writers, trial)
        pca = PCA.load(out) if command[0] == "fit" else PCA().fit(Moments.load(out))
        assert_fits(pca, np.load(input_paths[index]))


def test_concurrent_updates_keep_all_rows(B, tmp_path, input_paths):
    model_path, link_path = tmp_path / "model.npz", tmp_path / "link.npz"
    link_path.symlink_to(model_path)
    updaters = [
        partial(run_command, "update", link_path if index % 2 else model_path, path)
        for index, path in enumerate(input_paths)
    ]
    for trial in range(TRIAL_COUNT):
        PCA(2).fit(B[:100]).save(model_path)
        assert len(run_concurrently(updaters, trial)) == WRITER_COUNT
        assert_fits(PCA.load(model_path), np.vstack([B[:100], B]))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["scores.npy", "scores.zarr/notes.txt"])
def test_file_created_during_write_is_preserved(B, tmp_path, name, overwrite):
    def generate_blocks():
        yield from [B] * 3
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("notes")
        yield B

    out = tmp_path / name.split("/")[0]
    with pytest.raises(FileExistsError):
        PCA(2).fit(B).transform(generate_blocks(), out=out, overwrite=overwrite)
    assert (tmp_path / name).read_text() == "notes"


def test_lock_does_not_create_missing_directory(tmp_path, input_paths):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        run_command("update", tmp_path / "missing" / "model.npz", input_paths[0])
    assert not (tmp_path / "missing").exists()
