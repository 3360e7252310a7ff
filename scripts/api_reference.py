"""Print docs/api.md from the source: python -m scripts.api_reference > docs/api.md"""

import argparse
import ast
import inspect
import re
import textwrap

import dpengine
from dpengine import hooks, kitti, lidar, sparse
from dpengine.cli.kitti_arguments import add_commands

INTRODUCTION = """\
# API reference

These names, arguments and flags keep working in every later release. So does whatever else the
manual offers; the rest is private. In particular, the internal classes that only
[the architecture page](architecture.md) mentions are private, and may be renamed, changed or
removed in any release. `dpengine.minkowski` has [a page of its own](minkowski.md).

`scripts/api_reference.py` writes this page from the source, and a test keeps the two the same.
"""
WITH_ATTRIBUTES = (dpengine.Engine, dpengine.State, dpengine.DataParallel, sparse.SparseTensor)
UNLISTED = re.compile(r"_|on_|(load_)?state_dict|extra_repr|reset_parameters|set_epoch|record|grid")


def reference():
    sections = [INTRODUCTION]
    for module in (dpengine, hooks, sparse, lidar, kitti):
        sections += [f"## {module.__name__}\n", f"{inspect.getdoc(module)}\n"]
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                sections += _entry(name, value)
    return "\n".join([*sections, *_commands()])


def _entry(name, value):
    yield f"### {name}\n"
    if not callable(value):
        yield f"A constant {type(value).__name__}.\n"
        return
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"A `{value.__base__.__name__}`. {inspect.getdoc(value)}\n"
        return
    if value not in (dpengine.State, dpengine.History, dpengine.CheckReport):  # fit makes those
        yield f"`{name}{_signature(value)}`\n"
    if value.__doc__ and not value.__doc__.startswith(f"{name}("):
        yield f"{inspect.cleandoc(value.__doc__).partition('Args:')[0].strip()}\n"
    if inspect.isclass(value) and (members := list(_members(value))):
        yield "".join(f"- `{call}`{f': {text}' * bool(text)}\n" for call, text in members)


def _members(cls):
    """Each as it is written, with the first paragraph of what is said of it."""
    if cls in WITH_ATTRIBUTES:
        yield from _attributes(cls)
    if cls is dpengine.CheckReport:
        yield from ((name, "") for name in cls.__dataclass_fields__)
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("dpengine")]
    for name, member in {name: x for base in own for name, x in vars(base).items()}.items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        if (is_method or isinstance(member, property)) and not UNLISTED.match(name):
            call = name + (_signature(getattr(cls, name)) if is_method else "")
            yield call, _first_paragraph(member.__doc__)


def _attributes(cls):
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))).body
    found = {}
    for statement, following in zip(function.body, [*function.body[1:], None], strict=True):
        text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
        for node in ast.walk(statement):
            is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_stored and ast.unparse(node.value) == "self" and not UNLISTED.match(node.attr):
                found.setdefault(node.attr, _first_paragraph(text))
    return found.items()


def _signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    # Some defaults, such as the official label map, would fill the page.
    text = str(inspect.Signature([_shortened(parameter) for parameter in bare]))
    return text.replace("Ellipsis", "...")


def _shortened(parameter):
    return parameter.replace(default=...) if len(repr(parameter.default)) > 40 else parameter


def _first_paragraph(text):
    return " ".join((text or "").strip().partition("\n\n")[0].split())


def _commands():
    yield "## Commands\n\nEach explains its flags with `--help`.\n"
    add_commands(parser := argparse.ArgumentParser())
    for name, command in parser._actions[-1].choices.items():
        flags = [flag for action in command._actions[1:] for flag in action.option_strings]
        yield f"### dpengine kitti {name}\n\n{command.description}\n"
        yield (
            textwrap.fill(" ".join(f"`{flag}`" for flag in flags), 100, break_on_hyphens=False)
            + "\n"
        )


if __name__ == "__main__":
    print(reference(), end="")
