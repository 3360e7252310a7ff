"""Wrappers that say how a field of a batch is split. The model receives the bare value."""

from typing import Any

from torch import Tensor


class Marker:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Shared(Marker):
    """Every device gets the whole value: class weights, a mask that broadcasts."""


class Samples(Marker):
    """A list with one item per sample, or tensors whose samples lie along `dim`."""

    def __init__(self, value: Any, dim: int = 0) -> None:
        super().__init__(value)
        self.dim = dim


class Proportional(Samples):
    """A tensor of another length than the batch, of which each shard gets its fraction."""


class Fields(Marker):
    """A list whose items are fields, each of which is split."""


class Clouds(Marker):
    """Rows of (cloud index, x, y, z). Split between clouds, with the fields that match its rows."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(value)


class Zipped:
    """A batch of `dp.Zip`. Each item is a batch by itself, with its own number of samples."""

    __slots__ = ()


class ZippedTuple(Zipped, tuple[Any, ...]):
    __slots__ = ()


class ZippedDict(Zipped, dict[str, Any]):
    __slots__ = ()
