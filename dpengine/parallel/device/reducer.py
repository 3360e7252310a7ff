"""Adding up the gradients that replicas have each computed alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.device.early_sum import EarlySum, is_worth_summing_early
from dpengine.parallel.device.transfer import add_rows, reduce
from dpengine.parallel.threads.pool import Share
from dpengine.parallel.world import World

Gradients = list[list[Tensor]]

_grad = attrgetter("grad")


class Reducer:
    """For each replica's counterparts of the same tensors. The routes are worked out once."""

    def __init__(self, trainable: Sequence[Sequence[Tensor]]) -> None:
        self._trainable = trainable
        self._leaves = [[x for x in row if x.is_leaf] for row in trainable]
        self._views: list[Sequence[Tensor]] = []
        """Of a weight, stored in the master. Their counterparts are leaves."""
        alike: dict[object, list[Sequence[Tensor]]] = defaultdict(list)
        early = []
        for column in zip(*trainable, strict=True):
            if not column[0].is_leaf:
                self._views.append(column)
            elif len(column) > 1:
                if is_early := is_worth_summing_early(column):
                    early.append(column)
                alike[is_early, column[0].requires_grad, *(x.device for x in column)].append(column)
        self._groups = [list(zip(*columns, strict=True)) for columns in alike.values()]
        self.early = EarlySum(early)

    def gradients(self, replica: int, part: slice = slice(None)) -> list[Tensor]:
        return [grad for grad in map(_grad, self._leaves[replica][part]) if grad is not None]

    def separate(self, replica: int) -> None:
        """Autograd may give two weights views of one gradient, which would be added to twice.

        It may also give a conjugate view, which neither NCCL nor torch's optimizers take.
        """
        seen = set()
        for tensor in self._leaves[replica]:
            if (grad := tensor.grad) is not None and not grad.is_sparse:
                storage = torch._C._storage_address(grad)  # type: ignore[attr-defined]
                if storage in seen or grad.is_conj():
                    tensor.grad = grad.clone()
                seen.add(storage)

    @contextmanager
    def step(self, share: Share, world: World, scale: float) -> Iterator[Gradients]:
        """On leaving, the master has the sums, divided by `scale` before any hook sees them.

        What it yields is then filled with the other replicas' own gradients.
        """
        shares: Gradients = [[] for _ in self._trainable[1:]]
        hooked = [x for x in self._leaves[0] if x._backward_hooks or x._post_accumulate_grad_hooks]
        suspended = _suspend_hooks(hooked)
        try:
            yield shares
            if self._groups:
                share(partial(self._sum, shares))
            if self._views:
                self._pass_on_from_views()
            if world.sums_gradients:
                world.sum_gradients(self._leaves[0])
        except BaseException:
            for row in self._trainable[1:]:
                _clear(row)
            raise
        finally:
            for table, hooks in suspended:
                table.update(hooks)
        if scale != 1 and (grads := self.gradients(0)):
            torch._foreach_div_(grads, scale)
        if hooked:  # their hooks run once, on the sum
            sums = list(map(_grad, hooked))
            _clear(hooked)
            _backward(hooked, sums)

    def _sum(self, shares: Gradients, part: slice) -> None:
        for rows in self._groups:
            if rows[0][part]:
                _sum_onto_first([row[part] for row in rows], shares)

    def _pass_on_from_views(self) -> None:
        views = [view for view, *_ in self._views]
        addends = [[x.grad for x in column[1:]] for column in self._views]
        for column in self._views:
            _clear(column[1:])
        _backward(views, reduce(addends, [view.device for view in views]))


def _backward(tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    if roots := [pair for pair in zip(tensors, grads, strict=True) if pair[1] is not None]:
        torch.autograd.backward([x for x, _ in roots], [g for _, g in roots], retain_graph=True)


def _sum_onto_first(rows: Sequence[Sequence[Tensor]], shares: Gradients) -> None:
    grads = [list(map(_grad, row)) for row in rows]
    for own, row in zip(shares, grads[1:], strict=True):
        own += [grad for grad in row if grad is not None]
    for weights in rows[1:]:
        _clear(weights)
    if all(grad is not None and not grad.is_sparse for row in grads for grad in row):
        add_rows(grads)
    else:
        sums = reduce(list(zip(*grads, strict=True)), [rows[0][0].device] * len(rows[0]))
        for tensor, total in zip(rows[0], sums, strict=True):
            tensor.grad = total


def _clear(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _suspend_hooks(tensors: Sequence[Tensor]) -> list[tuple[Any, Any]]:
    """Keep gradient hooks from seeing one shard's gradient. Returns their tables and contents."""
    tables = [(x._backward_hooks, x._post_accumulate_grad_hooks) for x in tensors]
    suspended = [(table, dict(table)) for pair in tables for table in pair if table]
    for table, _ in suspended:
        table.clear()
    return suspended
