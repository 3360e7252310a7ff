"""Accepting the names that torch gives to the arguments of its own parallel functions."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def with_torch_keywords(**ours: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Each keyword is torch's name for an argument, and its value is the function's own name."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def accepting(*args: P.args, **kwargs: P.kwargs) -> T:
            for theirs, own in ours.items():
                if theirs in kwargs and own not in kwargs:
                    kwargs[own] = kwargs.pop(theirs)
            return function(*args, **kwargs)

        return accepting

    return decorate
