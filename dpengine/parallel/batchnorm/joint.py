"""Synced BatchNorm for replicas that share one backward, as those of `parallel_apply` do."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batchnorm.interception import Call, intercepted, plain_forward
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.normalize import moments, normalized, pooled, rows_of
from dpengine.parallel.batchnorm.pooling import require_several_rows, track
from dpengine.parallel.collectives import recomputation
from dpengine.parallel.collectives.joint import JointCollectives
from dpengine.parallel.collectives.schedule import Place
from dpengine.parallel.threads.rendezvous import current_member


def synced_forwards(
    layers: Sequence[Layer], model: int, compiled: bool
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Each copy of these layers, with a forward that syncs it inside `parallel_apply`.

    One call may run the replicas of several models. The number `model` keeps their layers apart.
    """
    for number, layer in enumerate(layers):
        for copy in layer.copies:
            master = None if copy is layer.master else layer.master
            forward = _SyncedForward(copy, master, layer.name or "The model", (number, model))
            yield copy, torch.compiler.disable(forward) if compiled else forward


class _SyncedForward:
    """A layer's synced forward. It holds the layer weakly, as a cycle would keep weights alive."""

    def __init__(self, layer: nn.Module, master: nn.Module | None, name: str, place: Place) -> None:
        self._layer, self._master = weakref.ref(layer), master
        self._name, self._place = name, place
        own = vars(layer).get("forward")
        self._own_forward: Any = own._own_forward if isinstance(own, _SyncedForward) else own

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets a forward that refers to that copy."""
        return _SyncedForward, (self._layer(), self._master, self._name, self._place)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, here = self._layer(), current_member()
        assert layer is not None
        forward = self._own_forward or plain_forward(layer)
        is_joint = here and isinstance(here.rendezvous.collectives, JointCollectives)
        if is_joint or recomputation.is_recomputing():
            recomputation.keep_for_recomputation(layer, self)
            own = Layer(self._name, [layer], asks_for_sync=True)
            return intercepted(own, self._normalize, forward, *args, **kwargs)
        if layer.training:
            raise UsageError(
                f"{self._name} is a SyncBatchNorm, so its replicas must run at the same time. "
                "Call them through dp.parallel_apply, or use BatchNorm."
            )
        return forward(*args, **kwargs)

    def _normalize(self, call: Call) -> Tensor:
        own = _Moments.apply(call.input)  # type: ignore[no-untyped-call]
        gather = partial(self._gather, own[None], rows_of(call.input))
        everyones, counts, is_first = recomputation.only_once(gather)
        require_several_rows(self._name, rows := sum(counts))
        statistics = pooled(everyones.unbind())
        if is_first and rows:
            layer = self._layer()
            track(self._master or layer, layer, call, statistics.detach(), rows, call.momentum)
        output: Tensor = _Normalize.apply(call.input, call.weight, call.bias, statistics, call.eps)  # type: ignore[no-untyped-call]
        return output

    def _gather(self, own: Tensor, rows: int) -> tuple[Tensor, list[int], bool]:
        here = current_member()
        assert here is not None
        collectives: JointCollectives = here.rendezvous.collectives
        return collectives.gather_at(here, self._place, self._name, own, rows)


# These two save no more than BatchNorm does: its input. Their backwards are differentiable.


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x, result := moments(x))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, result = ctx.saved_tensors
        by_mean, by_variance, _ = _by_channel(grad / max(rows_of(x), 1), x)
        return torch.addcmul(by_mean, x - _by_channel(result, x)[0], 2 * by_variance)


class _Normalize(torch.autograd.Function):
    """Normalizes with given statistics. Unlike torch's kernel, it gives them a gradient too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, statistics)
        ctx.eps = eps
        return normalized(x, weight, bias, statistics, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        inverse_std, rows = (statistics[1] + ctx.eps).rsqrt(), [0, *range(2, x.ndim)]
        gain = inverse_std if weight is None else inverse_std * weight
        grad_bias = grad.sum(rows, dtype=statistics.dtype)
        grad_weight = (grad * (x - _by_channel(statistics, x)[0])).sum(rows) * inverse_std
        grad_statistics = torch.stack([grad_bias, grad_weight * inverse_std / 2]) * -gain
        grads = (grad * _by_channel(gain, x), grad_weight, grad_bias, grad_statistics, None)
        wanted = zip(grads, ctx.needs_input_grad, strict=True)
        return tuple(each if is_wanted else None for each, is_wanted in wanted)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))
