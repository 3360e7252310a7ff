"""Catching a loss that uses weights other than its replica's."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.replica.replicas import Replicas
from dpengine.training.step_functions import Learner


def require_own_parameters(
    losses: Sequence[Tensor], replicas: Replicas[Learner], owners: Sequence[int]
) -> None:
    """Threads would race on a stray parameter's gradient, and nothing would reset it."""
    own = {id(tensor) for index in owners for tensor in replicas.trainable[index]}
    for leaf in _leaves(losses):
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            for index, replica in enumerate(replicas.modules):
                whose = f"replica {index}'s" if index else "the original model's"
                for name, parameter in replica.model.named_parameters():
                    if parameter is leaf:
                        raise UsageError(
                            f"Replica {owners[0]}'s loss uses {whose} {name!r}. In a step, use the "
                            "model that is passed in; in a model, reach all tensors through self."
                        )
            raise from_outside(leaf)


def from_outside(parameter: Tensor) -> UsageError:
    return UsageError(
        f"A trainable parameter of shape {tuple(parameter.shape)} from outside the model reaches "
        "the loss. Make it or its module an attribute of the model, so that it is replicated, or "
        "freeze it with requires_grad_(False)."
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
