"""Run the code in a page of the manual. `python tests/manual.py [PAGE...]` refreshes the pages.

Each page runs from top to bottom in an empty directory. A block's language sets how it is run:

- `python` runs, and shares its variables with the page's later blocks.
- `sh` runs its `chunkpca` and `python examples/` commands, and skips other commands.
- `text` directly after one of those is its expected output, where "..." matches any text.
- Any other fence does not run. Use `py` and `bash` for code that needs a remote service.

Refreshing rewrites the expected output, the images that a page links to and saves under the same
name, the README's image, and the guides' scripts in `examples/`.
"""

import ast
import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

from oracle import LOOPBACK_ONLY

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
ENVIRONMENT = LOOPBACK_ONLY | {"MPLBACKEND": "Agg"}

_BODY = r"(?:(?!```).*\n)*"
_BLOCK = re.compile(rf"^```(python|sh)\n({_BODY})```\n(?:\n*```text\n({_BODY})```\n)?", re.M)
_NUMBER = re.compile(r"((?<![\w.])-?\d+\.?\d*(?:e[-+]\d+)?)")
_REMOTE = re.compile(r"\b(s3|gs|az|https?|tcp)://")
# Numbers below this are rounding errors, which differ between builds of BLAS.
_ROUNDING_THRESHOLD = Decimal("2e-5")


@dataclass(frozen=True)
class BlockOutput:
    """The actual and the expected output of a block, and the span of the latter in the page."""

    actual: str
    expected: str
    span: tuple[int, int]

    @property
    def matches(self) -> bool:
        """Whether both are equal, except for whitespace and the last digit of a decimal number."""
        actual = _tokenize(self.actual)
        offsets = {0}  # the positions in `actual` at which the next token can match
        for token in _tokenize(self.expected):
            if token == "..." and offsets:
                offsets = set(range(min(offsets), len(actual) + 1))
            else:
                candidates = offsets - {len(actual)}
                offsets = {index + 1 for index in candidates if _is_match(token, actual[index])}
        return len(actual) in offsets


def _tokenize(text: str) -> list[str]:
    return _NUMBER.sub(r" \1 ", text.replace("...", " ... ")).split()


def _is_match(expected: str, actual: str) -> bool:
    if expected.isdecimal() or not (_NUMBER.fullmatch(expected) and _NUMBER.fullmatch(actual)):
        return expected == actual
    left, right = Decimal(expected), Decimal(actual)
    if "e-" in expected and max(abs(left), abs(right)) < _ROUNDING_THRESHOLD:
        return True
    return abs(left - right) <= Decimal(1).scaleb(left.as_tuple().exponent)


def extract_python(page: Path) -> str:
    blocks = _BLOCK.findall(page.read_text("utf-8"))
    return "\n".join(code for language, code, _ in blocks if language == "python")


def run_page(page: Path) -> Iterator[BlockOutput]:
    """Run `page` in the current directory, and in this process to avoid repeating imports."""
    text, variables = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in _BLOCK.finditer(text):
        language, code, expected = block.groups()
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            if language == "python":
                _check_local(code)
                # The blank lines make a traceback report the line number in the page.
                code = "\n" * text.count("\n", 0, block.start(2)) + code
                exec(compile(code, str(page), "exec"), variables)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    _run_command(line)
        if expected is not None:
            yield BlockOutput(stdout.getvalue(), expected, block.span(3))


def _check_local(code: str) -> None:
    assert not _REMOTE.search(code), f"Fence remote code as `py` or `bash`:\n{code}"


def _run_command(line: str) -> None:
    if not line.startswith(("chunkpca ", "python examples/")):
        return
    _check_local(line)
    program, *words = shlex.split(line, comments=True)
    arguments = [argument for word in words for argument in _expand_glob(word, line)]
    if program == "python":
        with patch("sys.argv", arguments):
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    else:
        from chunkpca.cli import main

        with patch("sys.argv", [program, *arguments]):
            main()


def _expand_glob(word: str, line: str) -> list[str]:
    """Expand `word` as a shell would, if it is a glob that is unquoted in `line`."""
    is_glob = "*" in word and word in line.split()
    return (is_glob and sorted(map(str, Path().glob(word)))) or [word]


def refresh_page(page: Path) -> None:
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for output in reversed(list(run_page(page))):
            if "..." not in output.expected or not output.matches:
                actual = "".join(
                    f"{line.rstrip()}\n" for line in output.actual.rstrip().splitlines()
                )
                text = text[: output.span[0]] + actual + text[output.span[1] :]
        for link in re.findall(r"!\[.*?\]\((.+?)\)", text, re.S):
            if (image := Path(Path(link).name)).exists():
                _save_quantized(image, page.parent / link)
    if text != page.read_text("utf-8"):
        page.write_text(text, "utf-8")
    if page in GUIDES:
        _write_example(page)


def _save_quantized(source: Path, path: Path) -> None:
    from PIL import Image

    image = Image.open(source).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def _write_overview() -> None:
    """Write the README's image, a 2 x 2 grid of the images of four guides."""
    from PIL import Image

    names, gutter = ("cells", "climate", "imagery", "genotypes"), 40
    images = [Image.open(ROOT / f"docs/guides/{name}.png") for name in names]
    width, height = (size + gutter for size in images[0].size)
    sheet = Image.new("RGB", (2 * width - gutter, 2 * height - gutter), "white")
    for number, image in enumerate(images):
        sheet.paste(image, (number % 2 * width, number // 2 * height))
    sheet.save(ROOT / "docs/picture.png", optimize=True)


def _write_example(guide: Path) -> None:
    code, path = extract_python(guide), ROOT / "examples" / f"{guide.stem}.py"
    imports = [node for node in ast.parse(code).body if is_import(node)]
    lines, end = code.splitlines(keepends=True), imports[-1].end_lineno
    path.write_text(
        f'"""The code of docs/guides/{guide.name}, which explains it, on synthetic files."""\n\n'
        f"import synthetic\n{''.join(lines[:end])}\n"
        f'synthetic.enter_working_directory("{guide.stem}")\n{"".join(lines[end:])}',
        "utf-8",
    )
    for command in (["check", "--select", "I", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "-q", path], check=True)


def is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    pages = [Path(argument).resolve() for argument in sys.argv[1:]] or PAGES
    for page in pages:
        refresh_page(page)
    if set(GUIDES) <= set(pages):
        _write_overview()
