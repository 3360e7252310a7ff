"""Replacing the `forward` of single modules for a while."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def forwards_replaced(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Shadow each module's forward with an attribute, so that its class and state stay its own."""
    earlier = []
    try:
        for module, forward in forwards:
            earlier.append((vars(module), vars(module).get("forward")))
            vars(module)["forward"] = forward
        yield
    finally:
        for attributes, own in earlier:
            if own is None:
                attributes.pop("forward", None)
            else:
                attributes["forward"] = own
