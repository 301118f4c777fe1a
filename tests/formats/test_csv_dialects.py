"""Random tables in random dialects. Each is either read exactly or rejected."""

from collections import Counter

import numpy as np
import pytest

from chunkpca import source
from chunkpca._io.opening import open_dataset

pytest.importorskip("pyarrow")
pytest.importorskip("chardet")

N_TABLES = 400
LABELS = {
    "id": lambda row: f"r{row}",
    "date": lambda row: f"2020-{1 + row % 12:02}-{1 + row // 12:02}",
    "place": lambda row: ["São Paulo", "Köln, Süd", "Oslo; 7", "Zone 12"][row % 4],
}


def generate_values(rng):
    """Return random values and their number of decimals."""
    shape = rng.integers(8, 60), rng.integers(2, 10)
    kind = rng.choice(["noise", "counts", "curves", "walks", "large"])
    values = {
        "noise": rng.normal(size=shape) * 10 ** rng.uniform(0, 2, shape[1]),
        "counts": rng.poisson(20, shape),
        "curves": rng.uniform(1, 5, (shape[0], 1)) + np.linspace(0, 2, shape[1]),
        "walks": 100 + rng.normal(size=shape).cumsum(0),
        "large": rng.uniform(1e3, 1e7, shape),
    }[kind]
    decimals = 0 if kind == "counts" else rng.integers(1, 6)
    values = values.round(decimals).astype(float)
    if rng.random() < 0.3:
        values[rng.integers(shape[0], size=3), rng.integers(1, shape[1])] = np.nan
    return values, decimals


def generate_names(rng, kind, count):
    return {
        "none": None,
        "words": [f"größe_{index}" for index in range(count)],
        "years": range(1990, 1990 + count),
        "wavelengths": [400 + 25 * index**2 for index in range(count)],
        "samples": rng.choice(np.arange(100, 999), count, replace=False),
        "positions": range(count),
    }[kind]


def generate_file(rng, header):
    """Return the bytes of a file and the values in it."""
    values, decimals = generate_values(rng)
    delimiter = rng.choice([",", ";", "\t", "|", " ", "   ", ", "])
    marks = rng.choice([",.", ".,", " ,"], p=[0.6, 0.3, 0.1])  # for thousands, and decimals
    grouping = "," if rng.random() < 0.3 else ""
    missing_token = rng.choice(["NA", "?", "NaN", *[""] * (not delimiter.startswith(" "))])
    quotes_text = rng.random() < 0.3

    def quote_cell(cell, always=False):
        return f'"{cell}"' if always or delimiter[0] in cell else cell

    def format_number(value):
        written = f"{value:{grouping}.{decimals}f}".translate(str.maketrans(",.", marks))
        return missing_token if np.isnan(value) else quote_cell(written)

    rows = [[format_number(value) for value in row] for row in values]
    names = generate_names(rng, header, values.shape[1])
    names = None if names is None else [quote_cell(str(name), quotes_text) for name in names]
    if (label := rng.choice([*LABELS, "", ""])) in LABELS:
        rows = [
            [quote_cell(LABELS[label](index), quotes_text), *row] for index, row in enumerate(rows)
        ]
        names = names and [label, *names]
    lines = [delimiter.join(row) for row in [names] * bool(names) + rows]
    if rng.random() < 0.2:
        lines = ["Measurements", "", *lines]
    end = rng.choice(["\n", "\r\n"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    return "".join(line + end for line in lines).encode(encoding), values


def try_reading(path, values, **options):
    try:
        dataset = open_dataset(source(path, **options))
        actual = np.concatenate([block.values for block in dataset.read_blocks()])
    except ValueError as error:
        assert "=" in str(error) or "`" in str(error), "The error names no option."
        return "rejected"
    assert np.array_equal(actual, values, equal_nan=True), path.read_bytes()[:400]
    return "read"


@pytest.mark.parametrize(
    ("header", "min_read_fraction"),
    [
        ("words", 0.85),
        ("none", 0.6),
        ("years", 0),
        ("wavelengths", 0),
        ("samples", 0),
        ("positions", 0),
    ],
)
def test_random_table_is_read_exactly_or_rejected(tmp_path, header, min_read_fraction):
    path, count = tmp_path / "x.txt", N_TABLES // 6
    outcomes, outcomes_with_header = Counter(), Counter()
    for seed in range(count):
        content, values = generate_file(np.random.default_rng([seed, len(header)]), header)
        path.write_bytes(content)
        outcomes[try_reading(path, values)] += 1
        outcomes_with_header[try_reading(path, values, header=header != "none")] += 1
    assert outcomes["read"] >= min_read_fraction * count
    assert outcomes_with_header["read"] >= 0.6 * count
