"""Warnings for code that is right in a loop on one device, and wrong under the Engine."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from dpengine.parallel.replica.divergence import listed
from dpengine.training.guards.guard import Guard
from dpengine.training.losses import tokens
from dpengine.training.optim.optimization import Optimization
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult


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
                    "own, once for each batch. Only return the loss from the step function. For "
                    "the gradient of an input, use torch.autograd.grad."
                )


class LeftInEvalMode(Guard):
    """Notices a part that is trained with its dropout off, as a pretrained backbone is loaded.

    Single layers in eval mode, such as frozen BatchNorm, are taken to be so on purpose.
    """

    is_periodic = True

    def __init__(self, runner: ReplicaRunner, optimization: Optimization) -> None:
        super().__init__(runner)
        self._optimization = optimization

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        trained = {id(x) for x in self._optimization.parameters() if x.grad is not None}
        if names := list(_trained_in_eval_mode(self._replicas.master.model, trained)):
            self._runner.warn(
                f"{listed(names)} is trained in eval mode, in which pretrained models are often "
                "loaded. So its dropout is off, and its BatchNorm keeps the old statistics. Call "
                "model.train() before fit. If eval mode is intended, call eval() only on the "
                "dropout and BatchNorm layers."
            )


class TokenCounts(Guard):
    """Notices a plain mean over labelled tokens, of which the shards have different numbers."""

    is_periodic = True

    def measure(self, result: StepResult) -> Sequence[Any]:
        is_plain = set(result.loss.weighting.kinds) == {"tensor"}
        self._applies = is_plain and sum(map(len, result.rounds)) > 1
        shards = [x for each in result.rounds if self._applies for x in self._world.own(each)]
        self._weights = [shard.weight for shard in shards]
        return [tokens.token_mark(shard.batch) for shard in shards]

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        marks = [mark / weight for mark, weight in zip(measured, self._weights, strict=True)]
        if self._applies and self._world.sums_gradients:
            marks = list(chain(*self._world.exchange("counting tokens", marks)))
        if tokens.are_unequal(marks):
            self._runner.warn(tokens.UNEQUAL_TOKENS)


def _trained_in_eval_mode(module: nn.Module, trained: set[int], path: str = "") -> Iterator[str]:
    if type(module).train is not nn.Module.train:  # it decides on its parts' modes itself
        return
    for name, child in module.named_children():
        if child.training:
            yield from _trained_in_eval_mode(child, trained, f"{path}{name}.")
        elif not trained.isdisjoint(map(id, child.parameters())):
            layers = list(child.modules())[1:]
            if any(not x.training and _depends_on_mode(x) for x in layers):
                yield path + name


def _depends_on_mode(module: nn.Module) -> bool:
    code = getattr(
        inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None
    )
    return code is not None and "training" in code.co_names
