"""Wrappers that say how a field of a batch is split. The model receives the bare value."""

from typing import Any

from torch import Tensor


class Marker:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Shared(Marker):
    """Marks a value that is not split, so that every replica gets all of it.

    Args:
        value: The value, such as class weights or a mask that broadcasts.

    Example:
        ```python
        import torch

        import dpengine as dp

        batch = {"x": torch.randn(4, 8), "class_weights": dp.Shared(torch.ones(4))}
        first, second = dp.scatter(batch, ["cpu", "cpu"])
        assert (len(first["x"]), len(first["class_weights"])) == (2, 4)
        ```
    """


class Samples(Marker):
    """Marks a value that holds samples, so that it is split and joined by sample.

    Args:
        value: A list or a tuple with one item for each sample, or tensors whose samples lie along
            `dim`.
        dim: The axis of the tensors that runs over the samples.

    Example:
        ```python
        import torch

        import dpengine as dp

        sequences = torch.randn(10, 4, 8)  # time, sample, feature
        first, second = dp.scatter(dp.Samples(sequences, dim=1), ["cpu", "cpu"])
        assert first.shape == (10, 2, 8)
        ```
    """

    def __init__(self, value: Any, dim: int = 0) -> None:
        super().__init__(value)
        self.dim = dim


class Proportional(Samples):
    """A tensor of another length than the batch, of which each shard gets its fraction."""


class Fields(Marker):
    """Marks a list whose items are fields and not samples, so that each item is split.

    Args:
        value: The list, such as two views of the same samples, or feature maps at several scales.
    """


class Clouds(Marker):
    """Marks the coordinates of several point clouds, so that they are split between clouds.

    The shards are balanced by their numbers of points, and each shard numbers its clouds from 0.
    Other fields of the batch that have one row for each point are split in the same way.

    Args:
        value: A tensor with one row of (cloud index, x, y, z) for each point.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__(value)


class Zipped:
    """A batch of `dp.Zip`. Each item is a batch by itself, with its own number of samples."""

    __slots__ = ()


class ZippedTuple(Zipped, tuple[Any, ...]):
    __slots__ = ()


class ZippedDict(Zipped, dict[str, Any]):
    __slots__ = ()
