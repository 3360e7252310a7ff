"""MkDocs hooks that add to the site what lies outside docs/: the README, examples and `--help`.

The pages link to those files by their places in the repository, so that they also work as plain
Markdown. Here the links are pointed at the site's copies.
"""

import argparse
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from dpengine.cli.main import make_parser

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    def add(name: str, content: str | bytes) -> None:
        files.append(File.generated(config, name, content=content))

    add("index.md", (ROOT / "README.md").read_text("utf-8"))
    for path in sorted(ROOT.glob("examples/*.py")):
        add(
            _on_site(f"examples/{path.name}"),
            f"# {path.name}\n\n```python\n{path.read_text('utf-8')}```\n",
        )
    for path in [*ROOT.glob("examples/*.ipynb"), ROOT / "tests/rehearsal/README.md"]:
        add(_on_site(path.relative_to(ROOT).as_posix()), path.read_bytes())


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    if name.startswith("files/"):
        return markdown
    if name == "reference/commands.md":
        markdown += "".join(_help_texts(make_parser()))
    folder = "" if name == "index.md" else posixpath.dirname(f"docs/{name}")

    def moved(link: re.Match[str]) -> str:
        target = _on_site(posixpath.normpath(posixpath.join(folder, link[0])))
        return posixpath.relpath(target, posixpath.dirname(name) or ".")

    return LINK.sub(moved, markdown)


def _on_site(path: str) -> str:
    """From a path in the repository."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"files/{path.replace('README', 'about').replace('.py', '.md')}"


def _help_texts(parser: argparse.ArgumentParser) -> Iterator[str]:
    groups = [x for x in parser._actions if isinstance(x, argparse._SubParsersAction)]
    if not groups:
        parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=84)
        yield f"\n## {parser.prog}\n\n```text\n{parser.format_help()}```\n"
    for group in groups:
        for command in group.choices.values():
            yield from _help_texts(command)
