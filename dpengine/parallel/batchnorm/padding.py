"""Inputs of BatchNorm whose last rows are padding, which gives a CUDA graph its fixed shapes."""

from typing import NamedTuple

from torch import Tensor

_ATTRIBUTE = "_dpengine_padding"


class RowCount:
    """A number of rows in a batch. Unlike a plain number, it may differ between a graph's replays.

    Only the host may read it, and only after the pass, as when running statistics are merged.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __int__(self) -> int:
        return self.rows


class Padding(NamedTuple):
    rows: RowCount
    """The true rows, which come first."""
    is_true: Tensor
    """On the device, a column that marks them."""
    total: Tensor
    """On the device, their number."""


def marked(x: Tensor, padding: Padding) -> Tensor:
    """A view of `x` that takes its padding along into a layer's forward."""
    setattr(view := x.view_as(x), _ATTRIBUTE, padding)
    return view


def padding_of(x: object) -> Padding | None:
    return getattr(x, _ATTRIBUTE, None)
