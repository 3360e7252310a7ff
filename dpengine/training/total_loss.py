"""The loss of a whole step, as a weighted sum of the replicas' terms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpengine.parallel.device.transfer import to_device
from dpengine.training.losses.quantity import Quantity
from dpengine.training.losses.report import Report
from dpengine.training.losses.weighting import Weighting
from dpengine.training.runner import BackwardPlan, ReplicaRunner, Roots


class TotalLoss:
    """The total is linear in the terms, so its backward starts with one weight for each term.

    Each replica can then go on from its own terms, without waiting for the others.
    """

    def __init__(
        self, runner: ReplicaRunner, rounds: int, scale: float, wait_for_counts: bool
    ) -> None:
        self._runner, self._rounds_left = runner, rounds
        self.weighting = Weighting(rounds, scale, runner.devices[0], runner.world, wait_for_counts)
        self.terms: list[tuple[int, Any]] = []
        """Those that counted, detached, each with its replica."""
        self.has_gradient = False

    def add(self, reports: Sequence[Report]) -> BackwardPlan:
        """Take one round's reports, one for each replica that had a shard."""
        losses = self._share_counts(reports)
        if whole_batch := self._runner.gather_whole_batch(reports):
            losses = self._share_counts(reports)  # computing those terms has changed their counts
        shrink, weights = self.weighting.add_round()
        self._rounds_left -= 1

        # Idle replicas have gradients from earlier rounds, which must shrink too.
        devices = self._runner.devices if shrink is not None else ()
        roots: list[Roots] = [[] for _ in devices or reports]
        whole_batch_roots: Roots = []
        for (replica, loss), its_weights in zip(losses.items(), weights, strict=True):
            for (kind, value, _), weight in zip(loss.terms, its_weights, strict=True):
                if not isinstance(weight, Tensor) and not weight:
                    continue
                is_live = isinstance(value, Tensor) and value.requires_grad
                self.terms.append((replica, value.detach() if is_live else value))
                if is_live:
                    if isinstance(weight, Tensor):
                        weight = to_device(weight, value.device).view(value.shape)
                    own = whole_batch_roots if kind == "WholeBatch" else roots[replica]
                    own.append((value, weight))
                    self.has_gradient = True
        # Sent from here, since a later copy would wait for the backward that device 0 has begun.
        factors: list[Any] = [
            to_device(shrink, device) if isinstance(shrink, Tensor) else shrink
            for device in devices
        ]
        return BackwardPlan(roots, factors, not self._rounds_left, whole_batch, whole_batch_roots)

    def _share_counts(self, reports: Sequence[Report]) -> dict[int, Quantity]:
        losses = {replica: report["loss"] for replica, report in enumerate(reports) if report}
        self.weighting.share_counts(list(losses.values()))
        return losses
