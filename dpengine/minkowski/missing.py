"""Errors for the parts of MinkowskiEngine's API that this package lacks."""

from collections.abc import Callable
from typing import NoReturn

from dpengine.errors import UsageError

_ADVICE = (
    "docs/point-clouds/minkowski.md lists what dpengine.minkowski has, and what to use instead."
)


def unsupported(what: str) -> UsageError:
    return UsageError(f"{what} is not supported. {_ADVICE}")


def no_attribute(owner: str, name: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}. {_ADVICE}")


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise no_attribute(module, name)

    return refuse
