"""The Python programs in the manual and in the docstrings run."""

import ast
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(text, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.S | re.M)
    return [textwrap.dedent(code) for _, code in found]


def programs(text):
    """A block that imports nothing continues the program before it."""
    found = []
    for code in blocks(text, "python"):
        if re.search(r"^(import|from) ", code, re.M) or not found:
            found.append("")
        found[-1] += code
    return found


def docstrings(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            yield getattr(node, "name", path.stem), ast.get_docstring(node) or ""


TEXTS = [(page.relative_to(ROOT).as_posix(), page.read_text("utf-8")) for page in PAGES] + [
    (f"{path.relative_to(ROOT).as_posix()}:{name}", text)
    for path in sorted(ROOT.glob("dpengine/**/*.py"))
    if "```" in path.read_text("utf-8")
    for name, text in docstrings(path)
]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{name}-{number}")
        for name, text in TEXTS
        for number, code in enumerate(programs(text))
    ],
)
def test_a_program_runs(code):
    exec(code, {"__name__": "__main__"})
