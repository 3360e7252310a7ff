"""Optimizers with `train()` and `eval()`, which put other weights in the model for evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dpengine.parallel.replica.rollback import Rollback


def has_modes(optimizer: object) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


@contextmanager
def in_eval_mode(optimizer: Any, is_training: bool) -> Iterator[None]:
    """Afterwards the weights are as before, bit for bit. `train()` alone would round them.

    Outside training, an optimizer that the user has put in eval mode stays in it.
    """
    saved = Rollback(weight for group in optimizer.param_groups for weight in group["params"])
    optimizer.eval()
    was_in_train_mode = is_training or not _are_equal(list(saved))
    try:
        yield
    finally:
        if was_in_train_mode:
            optimizer.train()
            saved.restore()


def _are_equal(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    return all(torch.equal(weight, copy) for weight, copy in pairs)
