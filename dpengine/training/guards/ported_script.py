"""Warnings for habits that are right in a loop on one device, and wrong under the Engine."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.replica.divergence import listed
from dpengine.training.guards.guard import Guard
from dpengine.training.step_types import StepResult

IGNORED_LABEL = -100


class OwnBackward(Guard):
    """Notices gradients that exist before the Engine's first backward."""

    is_periodic = True

    def before_forward(self, number: int) -> None:
        self._unchecked = set(range(len(self._runner.devices)))

    def before_backward(self, losses: Sequence[Tensor], replicas: Sequence[int]) -> None:
        for replica in self._unchecked.intersection(replicas):
            self._unchecked.discard(replica)
            if self._replicas.reducer.gradients(replica):
                self._runner.warn(
                    "The step calls backward itself, so that gradient is added to the Engine's "
                    "own, once for each batch. Only return the loss. For the gradient of an "
                    "input, use torch.autograd.grad."
                )


class LeftInEvalMode(Guard):
    """Notices a part that is trained with its dropout off, as a pretrained backbone is loaded.

    Single layers in eval mode, such as frozen BatchNorm, are taken to be so on purpose.
    """

    is_periodic = True

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if names := list(_trained_in_eval_mode(self._replicas.master.model)):
            self._runner.warn(
                f"{listed(names)} is trained in eval mode, in which pretrained models are often "
                "loaded. So its dropout is off, and its BatchNorm keeps the old statistics. Call "
                "model.train() before fit. If you mean it, call eval() on those layers alone."
            )


class TokenCounts(Guard):
    """Notices a plain mean over labelled tokens, of which the shards have different numbers."""

    is_periodic = True

    def measure(self, result: StepResult) -> Sequence[Any]:
        is_plain = set(result.loss.weighting.kinds) == {"tensor"}
        self._is_due = is_plain and sum(map(len, result.rounds)) > 1
        shards = [x for each in result.rounds for x in self._world.own(each)] * self._is_due
        self._weights = [shard.weight for shard in shards]
        return [_labelled_tokens(shard.batch) for shard in shards]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if not self._is_due:
            return
        shares = [count / weight for count, weight in zip(measured, self._weights, strict=True)]
        if self._world.sums_gradients:
            shares = list(chain(*self._world.exchange("counting tokens", shares)))
        if not all(math.isclose(share, shares[0]) for share in shares):
            self._runner.warn(
                "The batches have different numbers of labelled tokens, but their losses are "
                "averaged as equals. Pass a step that returns dp.Mean(loss, (labels != -100).sum())"
                ". For a model that predicts the next token, count labels[:, 1:]."
            )


def _trained_in_eval_mode(module: nn.Module, path: str = "") -> Iterator[str]:
    if type(module).train is not nn.Module.train:  # it decides on its parts' modes itself
        return
    for name, child in module.named_children():
        if child.training:
            yield from _trained_in_eval_mode(child, f"{path}{name}.")
        elif any(x.grad is not None for x in child.parameters()):
            layers = list(child.modules())[1:]
            if any(not x.training and _depends_on_mode(x) for x in layers):
                yield path + name


def _depends_on_mode(module: nn.Module) -> bool:
    code = getattr(
        inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None
    )
    return code is not None and "training" in code.co_names


def _labelled_tokens(batch: Any) -> Tensor | int:
    """Labels are a table of whole numbers under the key "labels", or one that marks padding."""
    named = batch.get("labels") if isinstance(batch, Mapping) else None
    if _is_table(named):
        return (named != IGNORED_LABEL).sum()  # type: ignore[no-any-return,union-attr]
    return -sum((x == IGNORED_LABEL).sum() for x in leaves(batch) if _is_table(x))


def _is_table(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.ndim > 1
        and value.dtype is torch.long
        and value.layout is torch.strided
    )
