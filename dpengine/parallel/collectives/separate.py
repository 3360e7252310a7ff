"""Gathers and sums for replicas that each run a backward of their own, as the Engine's do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.errors import UsageError
from dpengine.parallel.collectives.schedule import Collective, Contribution, Place
from dpengine.parallel.collectives.tensors import (
    USER_CALLS,
    Part,
    Result,
    TensorCollectives,
    own_copy,
)
from dpengine.parallel.threads.rendezvous import Member

_CALLS_IN_BACKWARD: Place = (-1,)


class SeparateCollectives(TensorCollectives):
    """The graph is cut at each collective, and backward sums the gradients of its result.

    That sum is a collective of the same kind, so there are second derivatives too.
    """

    _most_callers = 0

    @property
    def were_called(self) -> bool:
        """Whether a replica of any process has called `all_gather` or `all_sum`."""
        return USER_CALLS in self.schedule.names

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _exchange(self, here: Member, name: str, own: Contribution) -> Result:
        """Reentrant checkpointing repeats its calls in backward, so they join a second time."""
        if (is_late := compat.is_in_backward()) and not self._most_callers:
            raise UsageError(
                f"{name} is called only during backward, which not every replica may run. Call "
                "it in forward: its gradient is summed over the replicas without your help."
            )
        place = _CALLS_IN_BACKWARD if is_late else USER_CALLS
        return self.schedule.exchange(here, place, name, own, partial(self._complete, is_late))

    def _complete(
        self,
        is_late: bool,
        collective: Collective,
        shards: dict[int, Contribution],
        parts: list[Part],
    ) -> Result:
        if not is_late:
            self._most_callers = max(self._most_callers, collective.size)
        elif collective.size < self._most_callers:
            raise UsageError(
                f"Only some replicas call {collective.name} during backward, perhaps because "
                "the others have no loss. For activation checkpointing, pass use_reentrant=False."
            )
        return self._combine_calls(collective, shards, parts)

    def _deliver(self, replica: int, result: Result, own: Any, device: torch.device) -> Tensor:
        if not (result.requires_grad and torch.is_grad_enabled()):
            return own_copy(result, device)
        # The replica's loss depends on the others' tensors, even if its own is a constant.
        anchor = torch.empty(0, device=device, requires_grad=True)
        backward = partial(self._backward, replica, result.collective, result.rows, device)
        outputs = _Receive.apply(own, anchor, partial(own_copy, result, device), backward)  # type: ignore[no-untyped-call]
        self.schedule.add_handle(replica, result.collective, outputs[1])
        received: Tensor = outputs[0]
        return received

    def _backward(
        self,
        replica: int,
        forward: Collective,
        rows: dict[int, slice],
        device: torch.device,
        grad: Tensor | None,
    ) -> Tensor | None:
        own = self._contribution(replica, "dp.all_sum", grad, forward.name)
        # After create_graph=True, the step's own backward may pass this collective again.
        _, result = self.schedule.exchange_in_backward(
            forward, own, self._combine, keep_handle=torch.is_grad_enabled()
        )
        if result.tensor is None:
            return None
        total = self._deliver(replica, result, grad, device)
        return total[rows[replica]] if rows else total


class _Receive(torch.autograd.Function):
    """Makes a collective's result depend on one replica's input. The second output is a handle."""

    @staticmethod
    def forward(
        ctx: Any,
        own: Tensor | None,
        anchor: Tensor,
        receive: Callable[[], Tensor],
        backward: Callable[[Tensor | None], Tensor | None],
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.exchange = backward
        return receive(), anchor.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, handle: object) -> tuple[Tensor | None, ...]:
        own = ctx.exchange(grad)
        return own if ctx.needs_input_grad[0] else None, None, None, None
