"""The reference shows every public name, and each docstring there describes its signature."""

import importlib
import inspect
import re
from pathlib import Path

import griffe
import pytest
import yaml

ROOT = Path(__file__).parents[1]
REFERENCE = "\n".join(x.read_text("utf-8") for x in sorted(ROOT.glob("docs/reference/*.md")))
PACKAGES = ["", ".hooks", ".sparse", ".lidar", ".kitti", ".minkowski", ".minkowski.utils"]
HIDDEN = re.compile(r"^_|^on_|state_dict$")  # the filters in mkdocs.yml

# Each line `::: name`, with the options that are indented below it.
DIRECTIVES = {
    path: (yaml.safe_load(settings) or {}).get("options", {})
    for path, settings in re.findall(r"^::: (\S+)\n?((?: .*\n?)*)", REFERENCE, re.M)
}


def with_members(path, item, options):
    """The item and the members that mkdocstrings shows below it, each with its path."""
    yield path, item
    names = options.get("members")
    if not (item.is_class or item.is_module) or names is False:
        return
    if not isinstance(names, list):
        inherited = options.get("inherited_members") or []
        names = [*item.members, *(item.inherited_members if inherited is True else inherited)]
        names = [x for x in names if not HIDDEN.search(x) and item[x].is_public]
    for name in names:
        yield from with_members(f"{path}.{name}", item[name], {})


@pytest.fixture(scope="module")
def shown():
    package = griffe.load("dpengine", search_paths=[ROOT], docstring_parser="google")
    return {
        name: item
        for path, options in DIRECTIVES.items()
        for name, item in with_members(path, package.modules_collection[path], options)
    }


def arguments_of_bases(item):
    """A class need not describe the arguments of a base class that its docstring names."""
    bases = item.mro() if item.is_class else []
    named = [base for base in bases if f"`{base.name}`" in item.docstring.value]
    return {each.name for base in named for each in base.parameters}


def gaps_in(item):
    """What the docstring of a function or a class leaves out, or has too much of."""
    if not item.docstring:
        return ["no docstring"]
    sections = {section.kind.value: section.value for section in item.docstring.parsed}
    described = {each.name.lstrip("*") for each in sections.get("parameters", [])}
    implicit = {"self", "cls"} if "classmethod" in item.labels else {"self"}
    arguments = {each.name for each in item.parameters} - implicit
    described |= arguments & arguments_of_bases(item)
    # A record that callers only read describes its fields as attributes.
    fields = {each.name for each in sections.get("attributes", []) if "dataclass" in item.labels}
    gaps = [f"{name} is not described" for name in sorted(arguments - described - fields)]
    if not any("variadic" in each.kind.value for each in item.parameters):
        gaps += [f"{name} is not an argument" for name in sorted(described - arguments)]
    has_result = item.is_function and str(item.returns) not in ("None", "NoReturn", "Never")
    if has_result and not sections.keys() & {"returns", "yields"}:
        gaps.append("the result is not described")
    return gaps


@pytest.mark.parametrize("package", [f"dpengine{name}" for name in PACKAGES])
def test_every_public_name_is_in_the_reference(package, shown):
    module = importlib.import_module(package)

    def is_there(name):
        value = getattr(module, name)
        # MinkowskiEngine has many names for one thing, so a table may stand for their entries.
        if inspect.ismodule(value) or not callable(value) or "minkowski" in package:
            return re.search(rf"\b{name}\b", REFERENCE)
        # A name that two packages export has only one entry.
        return any(x.canonical_path == f"{value.__module__}.{name}" for x in shown.values())

    assert [name for name in module.__all__ if not is_there(name)] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/reference/*.md")), ids=lambda x: x.stem)
def test_docstrings_describe_every_argument_and_result(page, shown):
    paths = tuple(f"{x}." for x in re.findall(r"^::: (\S+)", page.read_text("utf-8"), re.M))
    gaps = [
        f"{path}: {gap}"
        for path, item in shown.items()
        if f"{path}.".startswith(paths) and (item.is_function or item.is_class)
        if DIRECTIVES.get(path, {}).get("merge_init_into_class", True)  # the constructor is public
        for gap in gaps_in(item)
    ]
    assert not gaps, "\n".join(gaps)
