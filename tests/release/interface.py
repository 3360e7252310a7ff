"""Describes functions and commands as JSON values, so that two versions can be compared.

After you add a public name, an argument or a flag, record it: python -m tests.release.interface
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import operator
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

import dpengine
import dpengine.minkowski
from dpengine.__main__ import main
from dpengine.kitti.recipe import PRESETS

LATEST = Path(__file__).parent / "fixtures" / "interface-latest.json"
PACKAGES = ("", ".hooks", ".sparse", ".lidar", ".kitti", ".minkowski", ".minkowski.utils")
_PRIVATE = re.compile(r"_|on_|(load_)?state_dict|extra_repr|reset_parameters|set_epoch|record|grid")


def plain(value):
    def convert(value):
        if dataclasses.is_dataclass(value):
            return dataclasses.asdict(value)
        return value.__name__ if inspect.isfunction(value) else repr(value)

    return json.loads(json.dumps(value, default=convert))


def arguments(function):
    """Each argument in order. One that must be given has no "default"."""
    return [
        {"name": name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": plain(each.default)})
        for name, each in inspect.signature(function).parameters.items()
    ]


def resolve(path):
    """By attribute, since some of minkowski's classes have the names of its modules."""
    return operator.attrgetter(path.removeprefix("dpengine."))(dpengine)


def names():
    """Each public name, with its arguments, and the public methods of the main packages."""
    found = {}
    for package in (importlib.import_module(f"dpengine{name}") for name in PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_special = inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)
            found[path] = (
                {"arguments": arguments(value)} if callable(value) and not is_special else {}
            )
            if inspect.isclass(value) and "minkowski" not in path:
                for method, function in inspect.getmembers(value, inspect.isroutine):
                    is_own = str(getattr(function, "__module__", "")).startswith("dpengine")
                    if is_own and not _PRIVATE.match(method):
                        found[f"{path}.{method}"] = {"arguments": arguments(function)}
    return found


def commands():
    """The flags of `dpengine` and of each of its subcommands."""
    parse_args = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse_args as called, suppress(SystemExit):
        main([])
    return dict(_commands(called.call_args.args[0]))


def presets():
    """They hold the defaults of the flags that argparse has none for."""
    return {name: plain(recipe.contents()) for name, recipe in PRESETS.items()}


def _commands(parser):
    yield parser.prog, {flag: _flag(x) for x in parser._actions for flag in x.option_strings}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from _commands(subcommand)


def _flag(action):
    # A setting lists its words in the placeholder, as in "N|none".
    words = action.choices or (action.metavar or "").split("|")
    return {
        **{name: plain(getattr(action, name)) for name in ("required", "nargs", "default")},
        "choices": {word: True for word in words if word and not word.isupper()},
    }


def as_lines(sections):
    """JSON with one line for each entry of each section."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items())

    body = ",\n".join(f'"{name}": {{\n{lines(entries)}\n}}' for name, entries in sections.items())
    return f"{{\n{body}\n}}\n"


if __name__ == "__main__":
    LATEST.write_text(as_lines({"names": names(), "commands": commands(), "presets": presets()}))
