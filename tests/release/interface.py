"""Describes functions and commands as JSON values, so that two versions can be compared."""

import argparse
import dataclasses
import inspect
import json
from contextlib import suppress
from unittest import mock

from dpengine.__main__ import main
from dpengine.kitti.recipe import PRESETS


def plain(value):
    def convert(value):
        return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else repr(value)

    return json.loads(json.dumps(value, default=convert))


def arguments(function):
    """Each argument in order. One that must be given has no "default"."""
    return [
        {"name": name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": plain(each.default)})
        for name, each in inspect.signature(function).parameters.items()
    ]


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
