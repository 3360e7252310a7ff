"""Teaching the parallel core to split and join either back end's tensors, by cloud."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel import clouds
from dpengine.parallel.registry import BatchType, register_batch_type


def register_sparse_type(
    cls: type | str,
    move: Callable[[Any, torch.device], Any],
    build: Callable[[Any, Tensor, Tensor], Any],
) -> None:
    """`build(like, features, coordinates)` makes a tensor with the stride of `like`."""

    def select(x: Any, start: int, stop: int) -> Any:
        rows = clouds.rows_of(x.C[:, 0], start, stop)
        return build(x, x.F[rows], clouds.select(x.C, start, stop))

    def join(parts: Sequence[Any]) -> Any:
        return build(parts[0], torch.cat([x.F for x in parts]), clouds.join([x.C for x in parts]))

    batch_type = BatchType(
        move=move,
        size=lambda x: clouds.count(x.C),
        select=select,
        row_samples=lambda x: x.C[:, 0],
        join=join,
    )
    register_batch_type(cls, batch_type)
