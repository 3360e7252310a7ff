"""One round of a training step: forward, weighing the losses, and backward on every replica."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine.parallel.batch.containers import map_leaves
from dpengine.parallel.batch.move import detached, move
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.device.resolve import CPU
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.quantity import Quantity
from dpengine.training.losses.report import Report, report_of, require_loss
from dpengine.training.losses.weighting import Weighting
from dpengine.training.round import Round
from dpengine.training.runner import ReplicaRunner
from dpengine.training.strays import require_own_parameters

_Roots = list[tuple[Tensor, Tensor | float]]
"""Where a backward starts, and with what gradient."""


class Request(NamedTuple):
    place: Sequence[int]
    """Such as the run's seed and step. It fixes the random numbers."""
    loss_scale: float = 1
    keep_outputs: bool = False
    meanwhile: Callable[[], object] | None = None
    """Work for the host, once the devices have been given all of theirs."""


class Accumulation:
    """Leaves on each replica its part of the gradient of the loss over all rounds so far.

    The total is linear in the replicas' loss terms, so its backward pass starts as one weight per
    term, worked out from the counts. Each replica continues from there on its own thread; one
    joint `backward()` would run CPU replicas one after the other.
    """

    def __init__(
        self, runner: ReplicaRunner, rounds: int, request: Request, look_for_strays: bool
    ) -> None:
        self._replicas = replicas = runner.replicas
        self._is_alone = runner.world.size == 1
        self._stopwatch, self._request = runner.stopwatch, request
        self._look_for_strays, self._rounds_left = look_for_strays, rounds
        self.outputs: list[Any] = []
        self.meters = Meters(replicas.devices[0], runner.world)
        self.weighting = Weighting(rounds, replicas.devices[0], runner.world)
        self.losses: list[tuple[int, Any]] = []
        """The terms that counted, detached, each with its replica."""
        self.has_gradient = False

    def add(self, round_: Round) -> None:
        digested = round_.forward(self._digest)
        reports = [report for report, _ in digested]
        self.outputs += [output for _, output in digested if self._request.keep_outputs]
        gathering = round_.gather(reports)
        losses = {index: report["loss"] for index, report in enumerate(reports) if report}
        shrink, weights = self.weighting.add_round(list(losses.values()))
        for report in reports:
            self.meters.add(report)
        self._stopwatch.lap("forward")

        # Idle replicas have earlier rounds' gradients to shrink too.
        busy = len(reports) if shrink == 1 else len(self._replicas.devices)
        own: list[_Roots] = [[] for _ in range(busy)]
        whole: _Roots = []
        for (index, loss), its_weights in zip(losses.items(), weights, strict=True):
            for (kind, value, _), weight in zip(loss.terms, its_weights, strict=True):
                if weight:
                    is_live = isinstance(value, Tensor) and value.requires_grad
                    self.losses.append((index, value.detach() if is_live else value))
                    if is_live:
                        (whole if kind == "WholeBatch" else own[index]).append(
                            (value, weight * self._request.loss_scale)
                        )
        self.has_gradient |= bool(whole or any(own))

        if whole and gathering.host is not None:
            round_.run([partial(self._backward, i, shrink, []) for i in range(busy)])
            round_.run_on(gathering.host, partial(self._backward_whole, whole))
            shrink = 1
        own = [[*roots, *gathering.gradients(index)] for index, roots in enumerate(own)]
        is_needed = any(own) or not self._is_alone
        handles = [round_.handles(index) if is_needed else [] for index in range(busy)]
        jobs = [partial(self._backward, i, shrink, own[i], handles[i]) for i in range(busy)]
        self._rounds_left -= 1
        early = self._replicas.reducer.early
        with (
            early.during_backward(busy)
            if early and busy > 1 and not self._rounds_left
            else nullcontext()
        ):
            round_.run(jobs, everywhere=True)
        self._stopwatch.lap("backward")

    def _digest(self, output: Any, shard: Shard) -> tuple[Report, Any]:
        if output is None:
            return {}, None
        report = report_of(output, shard.weight)
        require_loss(report, output)
        if not self._request.keep_outputs:
            return report, None
        plain = map_leaves(lambda leaf: None if isinstance(leaf, Quantity) else leaf, output)
        return report, move(detached(plain), CPU)

    def _backward(
        self, index: int, shrink: float, roots: _Roots, handles: Sequence[Tensor] = ()
    ) -> None:
        if shrink != 1 and (grads := self._replicas.reducer.gradients(index)):
            torch._foreach_mul_(grads, shrink)
        if self._look_for_strays:
            require_own_parameters([value for value, _ in roots], self._replicas, [index])
        _backward_from([*roots, *((handle, handle.detach()) for handle in handles)])
        self._replicas.reducer.separate(index)

    def _backward_whole(self, roots: _Roots) -> None:
        everyone = range(len(self._replicas.devices))
        if self._look_for_strays:
            require_own_parameters([value for value, _ in roots], self._replicas, everyone)
        # The function may have used a part of its replica's graph that other terms need too.
        _backward_from(roots, retain_graph=True)
        for index in everyone:
            self._replicas.reducer.separate(index)


def _backward_from(roots: _Roots, retain_graph: bool = False) -> None:
    if roots:
        grads = [g if isinstance(g, Tensor) else torch.full_like(value, g) for value, g in roots]
        torch.autograd.backward([value for value, _ in roots], grads, retain_graph)
