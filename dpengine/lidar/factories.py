"""Imports and calls the function or class that `--model package.module:factory` names."""

import importlib
import inspect
import operator
import re
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import Any

from torch import nn

from dpengine.errors import UsageError
from dpengine.log import logger

_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY
_WIDTH = r"_?n?_?(ch|chans?|channels?|feats?|features?|dim|size)"
# Usual names of parameters, the surest first: beside num_classes, out_channels is a layer's width.
_CHANNEL_NAMES = (f"(in|input){_WIDTH}", r"(n|num)_?(features|feats)")
_CLASS_NAMES = (r"(n|nb|num|out)?_?(class|classes)|(n|num)_?(labels|cls)", f"(out|output){_WIDTH}")


def import_factory(name: str, folders: Sequence[str]) -> Any:
    """`folders` come before installed packages, as a script's own folder does."""
    module_name, _, attribute = name.partition(":")
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    importlib.invalidate_caches()
    top = module_name.partition(".")[0]
    if top in sys.stdlib_module_names and (own := PathFinder.find_spec(top, folders)):
        raise UsageError(f"Python has a module named {top} too. Rename {own.origin or top}.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # an import inside the user's module, whose traceback shows where
        raise UsageError(
            f"The module of --model {name} can't be found. Run the command in the folder that "
            "holds it, install it, or give its file, as --model path/to/file.py:factory."
        ) from None
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        place = module.__file__ or module_name
        raise UsageError(f"{place} defines no {attribute}. Correct --model.") from None


def call_factory(factory: Any, name: str, channels: int, classes: int) -> Any:
    """The numbers go to parameters with usual names, or else to the first two if those need one."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise UsageError(
            f"{name} is an object of type {type(factory).__name__}. Name the function or the "
            "class that builds your network."
        )
    signature = inspect.signature(factory)
    parameters = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    names = [_named(parameters, patterns) for patterns in (_CHANNEL_NAMES, _CLASS_NAMES)]
    is_required = [x.default is x.empty for x in parameters]
    positional, keywords = [], {}
    if any(is_required) and (not any(names) or parameters[0].kind is _POSITIONAL_ONLY):
        positional = [channels, classes]
    else:
        for place, (own, number) in enumerate(zip(names, (channels, classes), strict=True)):
            if own:
                keywords[own] = number
            elif len(parameters) > 1 and is_required[place]:
                keywords.setdefault(parameters[place].name, number)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise UsageError(
            f"{name} is given only the numbers of input features and of classes ({error}). Name "
            "a function such as `def build(in_channels, out_channels)`."
        ) from None
    if len(positional) + len(keywords) < 2:
        logger.info(
            f"{name} lacks in_channels or out_channels, so its network must already fit "
            f"{channels} input features and {classes} classes"
        )
    return factory(*positional, **keywords)


def _named(parameters: Sequence[inspect.Parameter], patterns: Sequence[str]) -> str | None:
    names = (x.name for each in patterns for x in parameters if re.fullmatch(each, x.name.lower()))
    return next(names, None)
