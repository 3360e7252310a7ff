"""The long-lived replicas behind the Engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from dpengine.parallel.mirror import Mirror
from dpengine.parallel.replicate import allocate, shares_storage
from dpengine.parallel.snapshot import Snapshot
from dpengine.parallel.survey import Survey
from dpengine.parallel.transfer import reduce
from dpengine.parallel.workers import Workers

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


class Replicas(Generic[M]):
    """A model on each device, with a thread each. Replica 0 is the master itself.

    Unlike those of `replicate`, the other replicas' weights are autograd leaves. Each can so run
    a backward of its own, on its own thread, and keep its gradients until they are summed.
    """

    def __init__(self, master: M, devices: Sequence[torch.device]) -> None:
        self.master = master
        self.devices = tuple(devices)
        self.modules = [master]
        self.trainable: list[list[Tensor]] = []
        """For each replica, its counterparts of the master's tensors that require gradients."""
        self._workers = Workers()
        self._mirrors: Sequence[Mirror | None] = [None] * (len(devices) - 1)
        self._snapshot: Snapshot | None = None
        self._last_summed: list[Tensor] = []

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run job i on replica i's thread."""
        return self._workers.run(jobs, self.devices)

    def refresh(self) -> None:
        """Give every replica the master's present weights, buffers and settings."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = None
            # Training can't use tensors that an evaluation made in inference mode.
            with torch.inference_mode(False):
                self._rebuild()
        for alias, original in self._aliases:
            alias.data = original  # `original.data = ...` may have given it new storage
        self._broadcast.run()

    @contextmanager
    def summing_gradients(self) -> Iterator[None]:
        """Start from no gradients; on leaving, the master holds the sum over all replicas."""
        # A weight that has since been frozen or removed must lose its old gradient too.
        stale = [] if self._last_summed is self._tensors else self._last_summed
        for tensor in chain(stale, self._tensors):
            tensor.grad = None
        self._last_summed = self._tensors
        try:
            with _hooks_suspended(self.trainable[0]) as hooked:
                yield
            self._reduce_gradients(hooked)
        finally:
            for row in self.trainable[1:]:
                for tensor in row:
                    tensor.grad = None

    def scale_gradients(self, index: int, factor: float) -> None:
        grads = [
            tensor.grad
            for tensor in self.trainable[index]
            if tensor.is_leaf and tensor.grad is not None
        ]
        if grads:
            torch._foreach_mul_(grads, factor)

    def _reduce_gradients(self, hooked: set[int]) -> None:
        originals = self.trainable[0]
        addends = [
            [tensor.grad for tensor in counterparts if tensor.is_leaf]
            for counterparts in zip(*self.trainable, strict=True)
        ]
        sums = reduce(addends, [tensor.device for tensor in originals])
        through_autograd = []
        for tensor, total in zip(originals, sums, strict=True):
            if tensor.is_leaf and id(tensor) not in hooked:
                tensor.grad = total
            elif total is not None:
                through_autograd.append((tensor, total))
                if tensor.is_leaf:
                    tensor.grad = None
        # Hooks run once, on the sum, and a stored view of a weight passes its gradient on.
        if through_autograd:
            tensors, grads = zip(*through_autograd, strict=True)
            torch.autograd.backward(tensors, grads, retain_graph=True)

    def _rebuild(self) -> None:
        survey = Survey(self.master)
        rows, self._broadcast = allocate(survey, self.devices[1:])
        rows = [list(map(_as_leaf, row, survey.tensors)) for row in rows]
        mirrors = [
            Mirror(survey, row, earlier) for row, earlier in zip(rows, self._mirrors, strict=True)
        ]
        self._mirrors = mirrors
        self._tensors = survey.tensors
        self.modules = [self.master, *(cast(M, mirror.model) for mirror in mirrors)]
        self.trainable = [
            [tensor for tensor in row if tensor.requires_grad] for row in [survey.tensors, *rows]
        ]
        self._aliases = [
            (tensor, original)
            for row in rows
            for tensor, original in zip(row, survey.tensors, strict=True)
            if shares_storage(original, tensor.device)
        ]
        copies = [value for mirror in mirrors for value in mirror.objects]
        for value in copies:
            if isinstance(value, nn.RNNBase):
                value.flatten_parameters()  # cuDNN wants them in one block
        self._snapshot = Snapshot([*survey.private.values(), *copies])


def _as_leaf(tensor: Tensor, original: Tensor) -> Tensor:
    if not isinstance(original, nn.Parameter):
        return tensor.requires_grad_(original.requires_grad)
    parameter = nn.Parameter(tensor, original.requires_grad)
    vars(parameter).update(vars(original) | vars(parameter))  # tags that libraries put on weights
    return parameter


@contextmanager
def _hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[set[int]]:
    """Keep the tensors' gradient hooks from seeing one shard's gradient; yield whose they are."""
    suspended = [
        (id(tensor), table, dict(table))
        for tensor in tensors
        for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
        if table and tensor.is_leaf
    ]
    for _, table, _ in suspended:
        table.clear()
    try:
        yield {key for key, _, _ in suspended}
    finally:
        for _, table, hooks in suspended:
            table.update(hooks)
