"""Opening and rebuilding the containers that batches and outputs are nested in."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batch.registry import batch_type_of

CONTAINS_ITSELF = (
    "A batch or an output contains itself, or is nested hundreds of levels deep. Remove the "
    "reference, or give its type to dp.register_batch_type."
)
_MOST_PARTS = 1000  # that are searched in an object of an unknown type


def entries(value: Any) -> dict[Any, Any] | None:
    """A container's contents by key, index or attribute name; None for a leaf."""
    if type(value) is dict:
        return value
    if batch_type_of(value):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuild(container: Any, contents: dict[Any, Any]) -> Any:
    """A new container like this one, with new values under the same keys."""
    if type(container) is dict:
        return contents
    if isinstance(container, list | tuple):
        make = getattr(container, "_make", type(container))
        return make(list(contents.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        read_only: Any = type(container)
        return read_only(contents)
    # Copying keeps what a constructor would need to be told, such as a defaultdict's factory.
    rebuilt = copy.copy(container)
    if isinstance(container, MutableMapping):
        _unshare_storage(rebuilt, container)
        for key, value in contents.items():
            rebuilt[key] = value
    else:
        for name, value in contents.items():
            object.__setattr__(rebuilt, name, value)  # frozen dataclasses too
    return rebuilt


def _unshare_storage(rebuilt: Any, original: Any) -> None:
    """A shallow copy of a hand-written mapping still writes to the original's inner dict."""
    attributes = getattr(rebuilt, "__dict__", {})
    for name, inner in attributes.items():
        if isinstance(inner, dict) and inner is not original and inner is vars(original).get(name):
            attributes[name] = copy.copy(inner)


def is_collated_text(value: Any) -> bool:
    """DataLoader collates strings, such as file names, into a tuple."""
    return type(value) is tuple and bool(value) and all(isinstance(item, str) for item in value)


def path_to(path: str, container: Any, key: Any) -> str:
    """How a user would write the way to an entry, for error messages."""
    return f"{path}[{key!r}]" if isinstance(container, Mapping | list | tuple) else f"{path}.{key}"


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    contents = entries(value)
    if contents is None:
        return function(value)
    try:
        return rebuild(value, {key: map_leaves(function, item) for key, item in contents.items()})
    except RecursionError:
        raise UsageError(CONTAINS_ITSELF) from None


def leaves(value: Any) -> Iterator[Any]:
    contents = entries(value)
    if contents is None:
        yield value
    else:
        try:
            for item in contents.values():
                yield from leaves(item)
        except RecursionError:
            raise UsageError(CONTAINS_ITSELF) from None


def tensors_held_by(value: Any) -> list[Tensor]:
    """The tensors in the attributes of an object that is not a container."""
    if isinstance(value, nn.Module | type | ModuleType):
        return []
    pending, seen = [value], {id(value)}
    for each in islice(pending, _MOST_PARTS):
        if not isinstance(each, Tensor | nn.Module | type | ModuleType):
            contents = entries(each) or getattr(each, "__dict__", {})
            pending += [x for x in contents.values() if id(x) not in seen]
            seen.update(map(id, contents.values()))
    return [each for each in pending if isinstance(each, Tensor)]
