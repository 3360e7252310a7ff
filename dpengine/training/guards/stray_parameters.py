"""Refusing a loss that uses parameters other than those of its own replica."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.replica.writes import is_periodic_check_due
from dpengine.training.guards.guard import Guard
from dpengine.training.optim.optimization import Optimization
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult


class StrayParameters(Guard):
    """Threads would race on the gradient of a parameter from outside their own replica."""

    def __init__(self, runner: ReplicaRunner, optimization: Optimization) -> None:
        super().__init__(runner)
        self._optimization = optimization
        self._is_due = False
        self._model_tensors: list[Tensor] = []
        self._optimized_outside: list[Tensor] = []

    def before_forward(self, number: int) -> None:
        self._is_due = is_periodic_check_due(number)

    def before_backward(self, losses: Sequence[Tensor], replicas: Sequence[int]) -> None:
        if self._is_due:
            own = {id(x) for replica in replicas for x in self._replicas.rows[replica]}
            for leaf in _leaves(losses):
                if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
                    raise self._error(leaf, replicas[0])

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        """Tensors that an optimizer holds are cheap to watch, so this is done in every step."""
        if self._model_tensors is not self._replicas.tensors:
            self._model_tensors = self._replicas.tensors
            own = set(map(id, self._model_tensors))
            self._optimized_outside = [
                x for x in self._optimization.parameters() if id(x) not in own
            ]
        for parameter in self._optimized_outside:
            if parameter.grad is not None:
                raise self._error(parameter, 0)

    def _error(self, stray: Tensor, user: int) -> UsageError:
        for index, replica in enumerate(self._replicas.modules):
            whose = f"replica {index}'s" if index else "the original model's"
            for name, parameter in replica.model.named_parameters():
                if parameter is stray:
                    return UsageError(
                        f"Replica {user}'s loss uses {whose} {name!r}. In a step function, use the "
                        "model that is passed in; in a model, reach all tensors through self."
                    )
        return UsageError(
            f"A trainable parameter of shape {tuple(stray.shape)} from outside the model reaches "
            "the loss. Make it or its module an attribute of the model, so that it is replicated, "
            "or freeze it with requires_grad_(False)."
        )


def _leaves(roots: Sequence[Tensor]) -> Iterator[Tensor]:
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(pending)
    for node in pending:
        if hasattr(node, "variable"):
            yield node.variable
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
