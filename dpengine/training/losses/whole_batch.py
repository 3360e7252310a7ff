"""`WholeBatch`: losses that are not a mean or a sum over samples."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import map_leaves
from dpengine.parallel.batch.markers import Marker
from dpengine.parallel.world import World
from dpengine.training.losses.deferred import Deferred, compute
from dpengine.training.losses.quantity import Quantity, Term, require_same_terms
from dpengine.training.losses.report import Report


class WholeBatch(nn.Module):
    """Wraps a loss function that must see all devices' samples at once, such as Dice or InfoNCE.

    Pass it as `loss=`. Or call it in a step function and return the result, alone or added to
    other terms. The replicas' arguments are gathered on the first device, and `function` is called
    there once.

    The function sees one round at a time, both under gradient accumulation and in evaluation.

    Args:
        function: The loss function or module. It returns the loss as a tensor.

    Raises:
        UsageError: If `function` is a class or cannot be called.

    Example:
        ```python
        import torch

        import dpengine as dp

        def dice(logits, target):
            predicted = logits.sigmoid()
            return 1 - 2 * (predicted * target).sum() / (predicted + target).sum()

        batches = [(torch.randn(4, 8), torch.rand(4, 1).round()) for _ in range(2)]
        dp.Engine(torch.nn.Linear(8, 1), ["cpu", "cpu"], loss=dp.WholeBatch(dice)).fit(batches)
        ```
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        if isinstance(function, type) or not callable(function):
            raise UsageError(
                f"WholeBatch wraps a loss function, not {function!r}. Write "
                "dp.WholeBatch(function)(output, target)."
            )
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Quantity:
        """Record this replica's arguments. The function is called later, with those of all.

        Args:
            *args: The function's positional arguments. They are joined by the rules of
                `dp.gather`, but numbers and 0-d tensors are settings and come from the first
                device. For a sparse tensor, pass its features.
            **kwargs: The function's keyword arguments, which are joined in the same way.

        Returns:
            A term to return from the step function. It is not a tensor, but you can scale it and
                add it to other terms.
        """
        return Quantity([Term("WholeBatch", Deferred(self.function, args, kwargs))])


class WholeBatchTerms:
    """One round's whole-batch terms. They are computed by the first `replica` that has any.

    The graph is cut at their arguments, so that each replica can go on from there by itself.
    Of several processes, each computes the function on all arguments, for its part of the count.
    """

    def __init__(self, reports: Sequence[Report], world: World) -> None:
        self._reports, self._rank = reports, world.rank
        self._places: dict[tuple[str, int], list[int]] = defaultdict(list)
        for replica, report in enumerate(reports):
            for name, quantity in report.items():
                for place, term in enumerate(quantity.terms):
                    if term.kind == "WholeBatch":
                        self._places[name, place].append(replica)
        self.replica = min((replicas[0] for replicas in self._places.values()), default=None)
        self._cuts: list[list[tuple[Tensor, Tensor, float]]] = [[] for _ in reports]
        self._everyones: list[dict[tuple[str, int], list[Term]]] = [{}]
        if world.size > 1:
            own = {
                (name, place): [_portable(reports[i][name].terms[place]) for i in replicas]
                for (name, place), replicas in self._places.items()
            }
            self._everyones = world.exchange("whole-batch losses", own)
        self.is_in_any_process = bool(self._places) or any(self._everyones)

    def compute(self, device: torch.device) -> None:
        """Give each term its value in one replica's report, and a count of 0 in the others'."""
        computed: dict[int, Tensor] = {}  # a term may be in the loss, and reported by itself too
        everything = []  # keeps those ids apart
        for (name, place), replicas in self._places.items():
            quantities = [self._reports[replica][name] for replica in replicas]
            for quantity in quantities:
                require_same_terms(name, [t.kind for t in quantities[0].terms], quantity.terms)
            terms = [quantity.terms[place] for quantity in quantities]
            everything.append(first := terms[0].value)
            count = sum(term.count for term in terms)
            if id(first.kwargs) not in computed:
                everyones = [theirs.get((name, place), []) for theirs in self._everyones]
                # The term is weighted by this process's share, which its arguments' must not be.
                scale = max(count, sum(t.count for each in everyones for t in each)) / count
                parts = [[term.value for term in each] for each in everyones]
                parts[self._rank] = [
                    self._cut(term.value, replica, scale)
                    for term, replica in zip(terms, replicas, strict=True)
                ]
                whole = [replace(x, function=first.function, device=device) for x in chain(*parts)]
                computed[id(first.kwargs)] = compute(whole)
            value = computed[id(first.kwargs)] * first.factor
            for replica, quantity in zip(replicas, quantities, strict=True):
                own = list(quantity.terms)
                own[place] = Term("WholeBatch", value, count)
                self._reports[replica][name] = Quantity(own, quantity.finish)
                value, count = 0.0, 0

    def gradients(self, replica: int) -> list[tuple[Tensor, Tensor]]:
        """After the terms' own backward: this replica's arguments, with their gradients."""
        cuts = self._cuts[replica] if replica < len(self._cuts) else []
        return [
            (argument, leaf.grad if scale == 1 else leaf.grad * scale)
            for argument, leaf, scale in cuts
            if leaf.grad is not None
        ]

    def _cut(self, part: Deferred, replica: int, scale: float) -> Deferred:
        cut = partial(self._cut_leaf, replica, scale)
        return replace(part, args=map_leaves(cut, part.args), kwargs=map_leaves(cut, part.kwargs))

    def _cut_leaf(self, replica: int, scale: float, value: Any) -> Any:
        if isinstance(value, Marker):
            value = copy.copy(value)
            value.value = map_leaves(partial(self._cut_leaf, replica, scale), value.value)
        elif isinstance(value, Tensor) and value.requires_grad:
            self._cuts[replica].append((value, value.detach().requires_grad_(), scale))
            return self._cuts[replica][-1][1]
        return value


def _portable(term: Term) -> Term:
    """The term without its function, which may not pickle."""
    return term._replace(value=Deferred(tuple, term.value.args, term.value.kwargs))
