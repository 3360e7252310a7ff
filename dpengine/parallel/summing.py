"""Adding up the gradients that replicas have each computed alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.early_sum import EarlySum, is_worth_summing_early
from dpengine.parallel.transfer import add_rows, reduce
from dpengine.parallel.workers import Share

Gradients = list[list[Tensor]]

_grad = attrgetter("grad")


class Summing:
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
        """Autograd may give two weights views of one gradient, which would be added to twice."""
        seen = set()
        for tensor in self._leaves[replica]:
            if (grad := tensor.grad) is not None and not grad.is_sparse:
                if (storage := torch._C._storage_address(grad)) in seen:  # type: ignore[attr-defined]
                    tensor.grad = grad.clone()
                seen.add(storage)

    @contextmanager
    def step(self, share: Share, scale: float) -> Iterator[Gradients]:
        """On leaving, the master has the sums, divided by `scale` before any hook sees them.

        What it yields is then filled with the other replicas' own gradients.
        """
        shares: Gradients = [[] for _ in self._trainable[1:]]
        hooked = [x for x in self._leaves[0] if x._backward_hooks or x._post_accumulate_grad_hooks]
        try:
            suspended = _suspend_hooks(hooked)
            try:
                yield shares
            finally:
                for table, hooks in suspended:
                    table.update(hooks)
            if self._groups:
                share(partial(self._sum, shares))
            if hooked or self._views or scale != 1:
                self._finish(hooked, scale)
        except BaseException:
            for row in self._trainable[1:]:
                _clear(row)
            raise

    def _sum(self, shares: Gradients, part: slice) -> None:
        for rows in self._groups:
            if rows[0][part]:
                _sum_onto_first([row[part] for row in rows], shares)

    def _finish(self, hooked: Sequence[Tensor], scale: float) -> None:
        """Hooks run once, on the sum, and a stored view of a weight passes its gradient on."""
        views = [view for view, *_ in self._views]
        addends = [[x.grad for x in column[1:]] for column in self._views]
        for column in self._views:
            _clear(column[1:])
        sums = reduce(addends, [view.device for view in views])
        if scale != 1 and (present := self.gradients(0) + [x for x in sums if x is not None]):
            torch._foreach_div_(present, scale)
        sums += map(_grad, hooked)
        _clear(hooked)
        if roots := [x for x in zip([*views, *hooked], sums, strict=True) if x[1] is not None]:
            tensors, grads = zip(*roots, strict=True)
            torch.autograd.backward(tensors, grads, retain_graph=True)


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
