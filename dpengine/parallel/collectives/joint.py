"""Gathers and sums for replicas that share one backward, as those of `parallel_apply` do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.collectives.schedule import Place, Schedule
from dpengine.parallel.collectives.tensors import Result, TensorCollectives, own_copy
from dpengine.parallel.threads.rendezvous import Member


class JointCollectives(TensorCollectives):
    """Ordinary operations link the replicas' graphs, so backward waits for no replica."""

    def __init__(self, schedule: Schedule, home: torch.device, warn: Callable[[str], None]) -> None:
        super().__init__(schedule, home, warn)
        self._expects_backward = torch.is_grad_enabled()
        self.is_running = True
        """Clear it once the replicas have ended."""

    def gather_at(
        self, here: Member, place: Place, name: str, tensor: Tensor, note: Any
    ) -> tuple[Tensor, list[Any], bool]:
        """For a layer: every replica's rows and `note`, and whether this replica is the first."""
        own = self._contribution(here.replica, "dp.all_gather", tensor, name, note)
        result = self.schedule.exchange(here, place, name, own, self._combine)
        gathered = self._deliver(here.replica, result, tensor, tensor.device)
        return gathered, result.notes, here.replica == min(result.rows)

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor

    def _deliver(self, replica: int, result: Result, own: Any, device: torch.device) -> Tensor:
        name = result.collective.name
        if self._expects_backward and compat.is_in_function_forward():
            raise UsageError(
                f"{name} runs inside a torch.autograd.Function, whose backward can't reach the "
                "other replicas. For activation checkpointing, pass use_reentrant=False."
            )

        def require_ended(_: object) -> None:
            if self.is_running:
                raise UsageError(
                    f"A replica's own backward passes through {name}, which the other replicas' "
                    "losses depend on too. Take gradients after the parallel call, or use "
                    "dp.Engine."
                )

        received = own_copy(result, device)
        if received.grad_fn:
            received.grad_fn.register_prehook(require_ended)
        return received
