"""The suite that every input format must pass. Subclass it, and define the fixture `stored`."""

import os
import pickle
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data

from chunkpca import PCA, moments, source, steps
from chunkpca._data.dataset import BlockReader
from chunkpca._formats.registry import WRITERS
from chunkpca._io.opening import open_dataset

ROWS, FEATURES = 600, 6
OVERHEAD_BYTES = 2**19  # of Python objects and small buffers, whatever the size of a block


def generate_matrix():
    return generate_data(ROWS, FEATURES) + 1000


def as_array(result):
    """Convert any result to an array of rows by columns."""
    if hasattr(result, "__next__"):
        return np.concatenate([as_array(item) for item in result])
    return np.asarray(result.compute() if hasattr(result, "compute") else result)


def as_rows(data):
    """Read all values of an input, with NaN for missing values."""
    blocks = [block.values for block in open_dataset(data).read_blocks()]
    return np.concatenate([item.toarray() if hasattr(item, "indptr") else item for item in blocks])


def measure_read_peak(dataset):
    """Return the peak of allocated bytes while all blocks are read.

    `tracemalloc` counts every thread, and an idle cluster of another test allocates 300 kB in
    bursts. Such allocations only add to the peak, so one call within a bound proves the bound.
    """
    tracemalloc.start()
    try:
        row_count = max(block.n_rows for block in dataset.read_blocks())
        assert row_count <= dataset.max_block_rows
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def call_before_first_read(monkeypatch, action):
    """Call the action once, just before the first partition is read."""
    actions, blocks = [action], BlockReader.read_blocks

    def read_after_action(*arguments, **options):
        with suppress(IndexError):
            actions.pop()()
        return blocks(*arguments, **options)

    monkeypatch.setattr(BlockReader, "read_blocks", read_after_action)


def add_options(data, **options):
    return replace(data, **options) if isinstance(data, source) else source(data, **options)


def list_input_files(data, directory):
    """List the files in `directory`, if the input is read from files."""
    unwrapped = data.data if isinstance(data, source) else data
    is_read = isinstance(unwrapped, str | os.PathLike) or open_dataset(data).provenance.files
    return [path for path in directory.rglob("*") if is_read and path.is_file()]


def truncate_largest(files):
    largest = max(files, key=os.path.getsize)
    os.truncate(largest, largest.stat().st_size // 2)


class Conformance:
    @pytest.fixture
    def stored(self):
        """A function from a float64 matrix to an input that holds it."""
        raise NotImplementedError

    @pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
    def test_fit(self, stored, solver):
        data, pca = stored(generate_matrix()), PCA(3, solver=solver)
        assert_fits(pca.fit(data), generate_matrix())
        plan = pca.plan(data)
        assert plan.guesses or plan.passes == pca.n_passes_

    def test_steps_match_fit_on_array(self, stored):
        prepare = [steps.Normalize("l1", to=1e4), steps.MostVariable(5), steps.Scale(clip=2)]
        pca, expected = (
            PCA(3, prepare=prepare).fit(X) for X in (stored(generate_matrix()), generate_matrix())
        )
        assert_allclose(pca.explained_variance_, expected.explained_variance_, rtol=1e-9)
        assert_allclose(pca.components_, expected.components_, atol=1e-8)

    def test_no_option_is_ignored(self, stored):
        """Each option either does not apply, or names something that the input does not have."""
        data = stored(generate_matrix())
        names = ["variable", "columns", "exclude", "keep", "samples", "features", "weight"]
        names += [] if callable(data) else ["format"]  # A stream may yield paths.
        for option, value in (dict.fromkeys(names, "absent") | {"skip_rows": 2 * ROWS}).items():
            with suppress(ValueError):
                PCA(3).fit(add_options(data, **{option: value}))
                pytest.fail(f"{option} was ignored")

    def test_truncation_during_fit_names_the_file(self, stored, tmp_path, monkeypatch):
        data = stored(generate_matrix())
        if files := list_input_files(data, tmp_path):
            call_before_first_read(monkeypatch, lambda: truncate_largest(files))
            with pytest.raises(OSError, match=rf"{tmp_path.name}.* has changed"):
                PCA(3).fit(data)

    def test_lazy_result_is_correct_or_raises_after_truncation(self, stored, tmp_path):
        data = stored(generate_matrix())
        if files := list_input_files(data, tmp_path):
            result = PCA(3).fit_transform(data)
            truncate_largest(files)
            with suppress(OSError, ValueError):
                assert_allclose(as_array(result), compute_scores(generate_matrix(), 3), atol=1e-9)

    def test_overwrite_preserves_input(self, stored, tmp_path):
        data = stored(generate_matrix())
        if targets := [path for path in tmp_path.rglob("*") if path.suffix in WRITERS]:
            pca = PCA(3).fit(data)
            for target in targets:
                with pytest.raises((ValueError, FileExistsError)):
                    pca.transform(data, out=target, overwrite=True)
            assert_fits(PCA(3).fit(data), generate_matrix())

    def test_reading_takes_no_more_memory_than_it_declares(self, stored):
        """Every method divides `memory` by these figures, so they must be upper bounds."""
        dataset = open_dataset(data := stored(generate_matrix()))
        if dataset.provenance.graph is None:
            list(dataset.read_blocks())  # Imports and caches do not count.
            bound = dataset.block_bytes + OVERHEAD_BYTES
            assert any(measure_read_peak(dataset) <= bound for _ in range(5))
        with pytest.raises(MemoryError):
            PCA(3, memory=100).fit(data)

    def test_moments(self, stored):
        total = moments(stored(generate_matrix()))
        assert total.count == ROWS
        assert_allclose(total.covariance(), np.cov(generate_matrix().T), atol=1e-11)

    def test_transform_preserves_row_order(self, stored):
        result = PCA(3).fit_transform(stored(generate_matrix()))
        assert_allclose(as_array(result), compute_scores(generate_matrix(), 3), atol=1e-9)

    @pytest.mark.parametrize("suffix", [".zarr", ".npy"])
    def test_out(self, stored, tmp_path, suffix):
        result = PCA(3).fit_transform(stored(generate_matrix()), out=tmp_path / f"scores{suffix}")
        assert_allclose(as_array(result), compute_scores(generate_matrix(), 3), atol=1e-9)

    def test_weights_align_with_rows(self, stored):
        weights = np.arange(ROWS) ** 2 % 5
        pca = PCA(3).fit(stored(generate_matrix()), sample_weight=weights)
        assert_fits(pca, np.repeat(generate_matrix(), weights, 0))

    def test_missing_values(self, stored):
        X = generate_matrix()
        X[457, 2] = np.nan
        data = stored(X)
        with pytest.raises(ValueError, match=r"missing value .* row \d+.*, feature"):
            PCA(3).fit(data)
        pca = PCA(3, missing="drop").fit(data)
        assert_fits(pca, np.delete(X, 457, 0))
        assert_array_equal(np.flatnonzero(np.isnan(as_array(pca.transform(data))[:, 0])), [457])

    def test_bits_are_independent_of_thread_count(self, stored):
        data = stored(generate_matrix())
        one, three = (PCA(n_jobs=n).fit(data) for n in (1, 3))
        assert_array_equal(one.components_, three.components_)

    def test_cluster_matches_threads(self, stored, request, tmp_path):
        data = stored(generate_matrix())
        local_scores = as_array(PCA(3).fit_transform(data))
        request.getfixturevalue("client")
        assert_fits(pca := PCA(3).fit(data), generate_matrix())
        assert_allclose(
            as_array(pca.transform(data, out=tmp_path / "s.zarr")), local_scores, atol=1e-9
        )

    def test_partitions_pickle_without_their_data(self, stored):
        dataset = open_dataset(stored(generate_matrix()))
        if not dataset.provenance.is_portable or dataset.provenance.graph is not None:
            return
        reader, partitions = pickle.loads(pickle.dumps((dataset.reader, dataset.partitions)))
        blocks = [block for partition in partitions for block in reader.read_blocks(partition)]
        assert sum(block.n_rows for block in blocks) == ROWS
        assert (
            len(pickle.dumps((dataset.reader, dataset.partitions[0])))
            < generate_matrix().nbytes / 2
        )
