"""The code in the manual, the docstrings and the examples runs, and prints what is shown."""

import ast
import doctest
import re
import sys
from importlib import import_module

import pytest
from manual import (
    ENVIRONMENT,
    GUIDES,
    PAGES,
    ROOT,
    BlockOutput,
    extract_python,
    is_import,
    run_page,
)

PAGES_WITH_CODE = [page for page in PAGES if re.search("```(python|sh)\n", page.read_text("utf-8"))]
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("src/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_output_matches(page):
    try:
        for output in run_page(page):
            assert output.matches, f"Expected\n{output.expected}but got\n{output.actual}"
    except ImportError as error:
        is_package_missing = isinstance(error, ModuleNotFoundError) and "chunkpca" not in str(error)
        if is_package_missing or "with the extra" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.parametrize(
    ("expected", "actual", "matches"),
    [
        ("pca0  12.35%  1e-13", "pca0 12.36% 4e-15", True),
        ("[0.00 1.5]", "[-0.00  1.5]", True),
        ("first\n...\nlast", "first\nsecond\nthird\nlast", True),
        ("12.35", "12.37", False),
        ("12.35", "-12.35", False),
        ("2 passes", "3 passes", False),
        ("pca0", "pca1", False),
        ("1e-13", "1e-03", False),
        ("first", "first\nsecond", False),
        ("first ... last", "other last", False),
        ("", "anything", False),
    ],
)
def test_output_comparison_tolerates_only_rounding(expected, actual, matches):
    assert BlockOutput(actual, expected, (0, 0)).matches == matches


def parse_statements(code):
    """Return the set of imports and the list of other statements, except those of `synthetic`."""
    body = [node for node in ast.parse(code).body if "synthetic" not in ast.unparse(node)]
    imports = {ast.unparse(node) for node in body if is_import(node)}
    return imports, [ast.unparse(node) for node in body if not is_import(node)]


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_example_matches_guide(guide):
    _, _docstring, code = (ROOT / f"examples/{guide.stem}.py").read_text("utf-8").split('"""', 2)
    assert parse_statements(code) == parse_statements(extract_python(guide))


def test_example_runs_as_script(python, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    pytest.importorskip("pandas")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert "pca0" in python(ROOT / "examples/genotypes.py")
    assert list(tmp_path.glob("*/genotypes.png"))


@pytest.mark.parametrize("module", MODULES_WITH_DOCTESTS)
def test_doctests_pass(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted
    assert not failed


def test_relative_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
