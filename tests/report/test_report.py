"""`chunkpca report`, checked through the page that it writes."""

import base64
import re
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import oracle
import pytest
from oracle import SHARED, generate_data, generate_gaussian, needs_shared, write_zarr

from chunkpca._data.dataset import BlockReader

pytest.importorskip("matplotlib")
pytest.importorskip("jinja2")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.rows, self.text = set(), [], [], ""
        self._is_in_cell = False
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    def get_extremes(self, statistic):
        headers = [index for index, row in enumerate(self.rows) if row[-2:] == ["T²", "Q"]]
        start = headers[statistic]
        return [
            dict(zip(self.rows[start], row, strict=True)) for row in self.rows[start + 1 :][:10]
        ]

    def get_figure_text(self):
        images = [base64.b64decode(link.partition(",")[2]) for link in self.links]
        return {text for image in images for text in ElementTree.fromstring(image).itertext()}


@pytest.fixture
def report(cli):
    def run(data, *flags):
        if isinstance(data, np.ndarray):
            data = write_zarr("x.zarr", data)
        code, _, errors = cli("report", data, "--out", "report.html", *flags)
        assert (code, errors) == (0, "")
        return Page(Path("report.html").read_text(encoding="utf-8"))

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Disable the figures, which dominate the run time, in tests of text and numbers."""
    from chunkpca.report import _page

    monkeypatch.setattr(_page, "_render_image", lambda name, *_: _page._Image(name, ""))


@pytest.fixture
def reads(monkeypatch):
    """Count the values that are read from any source, before any operator."""
    counter, read_blocks = Counter(), BlockReader._read_positioned

    def count_values(self, *arguments, **options):
        for block in read_blocks(self, *arguments, **options):
            counter["values"] += block.values.size
            yield block

    monkeypatch.setattr(BlockReader, "_read_positioned", count_values)
    return counter


@pytest.fixture
def table(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")

    def write(columns):
        pandas.DataFrame(columns).to_parquet(tmp_path / "x.parquet", row_group_size=64)
        return "x.parquet"

    return write


def test_statistics_match_oracle(report, no_plots):
    X = generate_data(20_000)
    page = report(X, "-k", 2)
    scores, variances = oracle.compute_scores(X), oracle.compute_variances(X)
    statistics = (scores[:, :2] ** 2 / variances[:2]).sum(1), (scores[:, 2:] ** 2).sum(1)
    limits = re.findall(r"limit of ([\d.]+): (\d+) rows", page.text)
    for index, (name, values) in enumerate(zip(["T²", "Q"], statistics, strict=True)):
        top = np.argsort(-values)[:10]
        assert [int(row["row"]) for row in page.get_extremes(index)] == top.tolist()
        assert [float(row[name]) for row in page.get_extremes(index)] == pytest.approx(
            values[top], 1e-3
        )
        limit, outlier_count = map(float, limits[index])
        assert outlier_count == pytest.approx((values > limit).sum(), abs=2)
        assert outlier_count == pytest.approx(200, rel=0.25)
    assert ["PC2", f"{variances[1]:#.6g}"] in [row[:2] for row in page.rows]


def test_selected_and_requested_counts_give_same_extremes(report, no_plots):
    X = 3 * generate_gaussian(500, 4) @ oracle.generate_rotation(30)[:4] + generate_gaussian(
        500, 30, seed=2
    )
    selected = report(X)
    assert "keeps 4 components" in selected.text
    requested = report("x.zarr", "-k", 4, "--overwrite")
    assert selected.text.partition("extreme rows")[2] == requested.text.partition("extreme rows")[2]


@pytest.mark.parametrize("shape", [(100, 2), (100, 4), (70, 3000), (4, 50)], ids=str)
def test_noise_selects_one_component_with_explanation(report, no_plots, shape):
    page = report(generate_gaussian(*shape))
    assert "keeps 1 component. By parallel analysis, none" in page.text
    assert "Q: poorly described" in page.text


@pytest.mark.parametrize(
    ("X", "flags"),
    [(generate_data(50, 2), ["-k", 2]), (generate_data(50, 1), []), (np.ones((50, 3)), [])],
)
def test_model_without_residual_is_reported(report, X, flags):
    assert "no row has a residual" in report(X, *flags).text


@pytest.mark.parametrize(
    "X",
    [
        generate_data(5000, 8),
        np.tile(generate_data(70_000, 32), 2).astype("f4"),
        generate_data(100, 3000).astype("f4"),
    ],
    ids=["tall", "singular", "wide"],
)
def test_report_takes_two_or_three_passes(report, no_plots, reads, X):
    page = report(X)
    assert reads["values"] / X.size in (2, 3)
    assert f"{reads['values'] // X.size} passes" in page.text


def test_missing_values_are_reported(report, no_plots):
    X = generate_data(300, 6)
    X[:, 2], X[:, 4] = np.nan, 7
    X[10:14], X[20:23, 0] = np.nan, np.nan
    page = report(X, "--missing", "drop")
    assert ["Rows", "300, of which 293 were used"] in page.rows
    assert ["Feature “feature 2”", "all values missing"] in page.rows
    assert "“feature 4”no variance" in page.text
    assert ["4 rows", "all values missing"] in page.rows
    assert ["3 rows", "dropped for missing values"] in page.rows
    assert ["Most often missing", "“0” (3)"] in page.rows
    filled = report("x.zarr", "--missing", "mean", "--overwrite")
    assert ["3 rows", "used, with missing values replaced by the feature's mean"] in filled.rows
    imputed = report("x.zarr", "--missing", "impute", "-k", 1, "--overwrite")
    reason = "used, with missing values replaced by the model's prediction"
    assert ["3 rows", reason] in imputed.rows


def test_sparse_input_matches_oracle(report, no_plots):
    anndata = pytest.importorskip("anndata")
    from scipy.sparse import csr_matrix

    X = generate_data(300, 30) * (generate_gaussian(300, 30, seed=1) > 1)
    anndata.AnnData(csr_matrix(X)).write_h5ad("x.h5ad")
    q = (oracle.compute_scores(X)[:, 3:] ** 2).sum(1)
    assert report("x.h5ad", "-k", 3).get_extremes(1)[0]["row"] == str(q.argmax())
    q = (oracle.compute_scores(X / X.std(0))[:, 3:] ** 2).sum(1)
    scaled = report("x.h5ad", "-k", 3, "--prepare", "scale", "--overwrite")
    assert scaled.get_extremes(1)[0]["row"] == str(q.argmax())


def test_dominant_feature_triggers_warning(report, no_plots):
    X = generate_gaussian(300, 4) * [1, 1, 50, 1]
    assert "feature 2 dominates" in report(X).text
    assert "dominates" not in report("x.zarr", "--standardize", "--overwrite").text


@pytest.mark.parametrize(
    ("name", "values", "is_id"),
    [
        ("n", 7 + 2 * np.arange(300), True),
        ("n", np.random.default_rng(0).permutation(300) + 1, True),
        ("n", 10**12 - np.arange(300) ** 2, True),
        ("userId", np.random.default_rng(0).integers(10**6, size=300), True),
        ("paid", np.random.default_rng(0).integers(10**6, size=300), False),
        ("n", np.arange(300) * 1.5, False),
        ("n", np.arange(300) % 64 * 1000, False),  # increases within each block only
    ],
)
def test_row_id_triggers_warning(report, no_plots, table, name, values, is_id):
    page = report(
        table({"a": generate_gaussian(300), "b": generate_gaussian(300, seed=1), name: values})
    )
    assert page.text.count("looks like a row id") == is_id
    assert (f"{name} looks like a row id" in page.text) == is_id


def test_row_counter_is_excluded_without_warning(report, no_plots, table):
    page = report(
        table(
            {"a": generate_gaussian(300), "b": generate_gaussian(300, seed=1), "n": np.arange(300)}
        )
    )
    assert "Column “n”" in page.text
    assert "looks like a row id" not in page.text


def test_field_has_maps_in_physical_units_and_series(report):
    xarray = pytest.importorskip("xarray")
    coords = {"time": np.arange(50).astype("M8[D]"), "lat": [0, 30, 60], "lon": np.arange(8)}
    field = xarray.DataArray(
        generate_data(50, 24).reshape(50, 3, 8), coords, attrs={"units": "hPa"}
    )
    field.rename("p").to_zarr("x.zarr", consolidated=False)
    page = report("x.zarr", "--samples", "time", "-k", 1)
    assert {"hPa per s.d. of the score", "time", "PC1"} <= page.get_figure_text()
    assert "differ by about 20%" in page.text
    assert page.text.count("Rounding error") == 1
    assert "lon=" not in page.text


def test_steps_are_listed_and_applied(report, no_plots):
    X = np.abs(generate_data(200))
    page = report(X, "--prepare", "log1p")
    assert ["Steps", "Log1p()"] in [[cell.strip() for cell in row] for row in page.rows]
    assert f"{oracle.compute_variances(np.log1p(X))[0]:#.6g}" in page.text


def test_pixels_are_labeled_by_coordinates(report, no_plots):
    xarray = pytest.importorskip("xarray")
    image = generate_gaussian(3, 20, 30)
    image[:, 13, 22] = 40
    coords = {"y": np.arange(20) * -0.5, "x": np.arange(30) + 100}
    scene = xarray.DataArray(image, coords, ("band", "y", "x"), "scene")
    scene.to_zarr("x.zarr", encoding={"scene": {"chunks": (3, 8, 8)}}, consolidated=False)
    top = report("x.zarr", "--features", "band").get_extremes(0)[0]
    assert [top[key] for key in ("y index", "x index", "y", "x")] == ["13", "22", "-6.5", "122"]


def test_user_text_is_escaped_and_page_is_self_contained(report, table):
    names = ["<script>alert(1)</script>", '"><a href="x">', "$x^{$", "{{ 1 + 1 }} 温度"]
    labels = np.array(["<iframe>", "_a"])[np.arange(200) % 2]
    X = generate_data(200, 4)
    X[50] *= 50
    columns = dict(zip(names, X.T, strict=True)) | {"<u>": labels, "<video>": "note"}
    page = report(table(columns), "--keep", "<u>")
    assert not page.tags & {"script", "a", "iframe", "u", "video", "link"}
    assert all(name in page.text for name in [*names, "Column “<video>”"])
    assert page.get_extremes(0)[0]["<u>"] == "<iframe>"
    assert {*names, *labels, "<u>"} <= page.get_figure_text()
    assert all(link.startswith("data:image/") for link in page.links)
    assert "://" not in Path("report.html").read_text(encoding="utf-8")


def test_pyplot_is_not_used(report, monkeypatch):
    monkeypatch.delattr("matplotlib.pyplot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert len(report(generate_data(50, 2)).links) == 6


@pytest.mark.parametrize(
    ("out", "flags", "message"),
    [
        ("old.html", [], "already exists. Use another path, or --overwrite"),
        ("notes.html", ["--overwrite"], "no chunkpca report"),
        ("directory.html", ["--overwrite"], "no chunkpca report"),
        ("scores.csv", [], "must end in .html"),
        ("x.zarr/report.html", [], "overlaps the input"),
        ("absent/report.html", [], "does not exist"),
    ],
)
def test_invalid_output_is_rejected_before_reading(cli, reads, B, out, flags, message):
    contents = {"old.html": "<!DOCTYPE html>old", "notes.html": "<!DOCTYPE html>notes"}
    for name, text in contents.items():
        Path(name).write_text(text)
    Path("directory.html").mkdir()
    code, _, errors = cli("report", write_zarr("x.zarr", B), "--out", out, *flags)
    assert code == 1
    assert message in errors
    assert not reads
    assert {name: Path(name).read_text() for name in contents} == contents


def test_failure_preserves_previous_report(cli, B):
    B[5, 1] = np.inf
    Path("old.html").write_text(old := '<meta name="generator" content="chunkpca">')
    assert cli("report", write_zarr("x.zarr", B), "--out", "old.html", "--overwrite")[0] == 1
    assert Path("old.html").read_text() == old
    assert {path.name for path in Path().iterdir()} == {"old.html", "x.zarr"}


@needs_shared
def test_usarrests_matches_published_variances(report, no_plots):
    pytest.importorskip("pyarrow")
    page = report(
        SHARED / "tables" / "USArrests.csv", "--keep", "rownames", "--standardize-sample", "-k", 3
    )
    assert ["PC1", "2.48024", "62.01%"] in [row[:3] for row in page.rows]
    assert page.get_extremes(0)[0]["rownames"] == "Alaska"
