"""Synced BatchNorm on CUDA's fused kernels. Each GPU pools all shards' statistics for itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpengine.parallel.batchnorm.interception import Call
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.normalize import pooled, refuse_double_backward
from dpengine.parallel.batchnorm.synced import Pool, SyncedRound
from dpengine.parallel.collectives.schedule import Contribution, Schedule
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.transfer import to_device


class FusedRound(SyncedRound):
    """One all-gather for each layer in forward, and one in backward."""

    def __init__(
        self,
        layers: Sequence[Layer],
        devices: Sequence[torch.device],
        schedule: Schedule,
        group: DeviceGroup,
    ) -> None:
        super().__init__(layers, devices[0], schedule)
        self._group = group
        self._streams = {device: torch.cuda.current_stream(device) for device in devices}
        self._counts: dict[object, Tensor] = {}
        self._pooled: dict[tuple[Pool, int], tuple[Tensor, Tensor]] = {}
        self._gathered: dict[Pool, dict[int, Tensor]] = {}
        self._rows: dict[Pool, list[int]] = {}

    def _moments(self, call: Call) -> Tensor:
        """The mean and the inverse standard deviation, as two rows."""
        x = call.input.detach()
        if not x.numel():
            return x.new_zeros(2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        return torch.stack(torch.batch_norm_stats(_dense(x), _eps(call)))

    def _combine(self, pool: Pool, shards: dict[int, Contribution], parts: Sequence[Any]) -> None:
        self._gathered[pool] = self._all_gather(pool.moments)
        self._rows[pool] = [part.rows for part in parts]
        first = shards[min(shards)].local
        assert first is not None
        pool.eps = _eps(first)
        if not self._kernel_can_track(pool, min(shards), first):
            self._track(pool, first, parts[0].momentum)

    def _statistics(self, pool: Pool) -> Tensor:
        means, inverse_stds = next(iter(self._gathered[pool].values())).unbind(1)
        rows = self._counted(self._rows[pool], means.dtype, means.device)[:, None]
        variances = (inverse_stds.pow(-2) - pool.eps).where(rows > 0, 0)
        return pooled(list(torch.stack([means, variances, rows.expand_as(means)], dim=1)))

    def _apply(self, pool: Pool, replica: int, call: Call) -> tuple[Tensor, Tensor]:
        x, rows = _dense(call.input), [count for count in self._rows[pool] if count]
        if (pool, replica) not in self._pooled:  # otherwise, it is being recomputed
            self._pooled[pool, replica] = self._pool_on_device(pool, replica, call, rows)
        counts = partial(self._counted, rows, torch.int32, x.device)
        outputs: tuple[Tensor, Tensor] = _Normalize.apply(  # type: ignore[no-untyped-call]
            x,
            call.weight,
            call.bias,
            *self._pooled[pool, replica],
            counts,
            partial(self._sum, pool),
        )
        return outputs

    def _pool_on_device(
        self, pool: Pool, replica: int, call: Call, rows: list[int]
    ) -> tuple[Tensor, Tensor]:
        table = self._gathered[pool][replica]
        if not call.input.numel():
            return table[0, 0], table[0, 1]  # nothing will be normalized with them
        if len(rows) < len(table):  # the kernel gives NaN for an empty shard
            table = torch.stack([x for x, n in zip(table, self._rows[pool], strict=True) if n])
        tracks = self._kernel_can_track(pool, replica, call)
        running = (call.running_mean, call.running_var) if tracks else (None, None)
        # Without running statistics, the input's dtype decides which one the counts must have.
        like = call.input.detach() if tracks else table
        counts = self._counted(rows, table.dtype, table.device)
        return torch.batch_norm_gather_stats_with_counts(
            like, table[:, 0], table[:, 1], *running, call.momentum, pool.eps, counts
        )

    def _kernel_can_track(self, pool: Pool, replica: int, call: Call) -> bool:
        if replica or call.running_mean is None or not call.input.numel():
            return False
        return call.running_mean.dtype == pool.moments[0].dtype

    def _sum(self, pool: Pool, sums: Tensor) -> Tensor:
        def gather(_: object, shards: dict[int, Contribution], __: object) -> dict[int, Tensor]:
            return self._all_gather({replica: own.part for replica, own in shards.items()})

        exchange = self._schedule.exchange_in_backward
        with self._on_shared_stream(sums.device):
            replica, gathered = exchange(pool.collective, Contribution(sums), gather)
            total: Tensor = gathered[replica].sum(0)
        total.record_stream(torch.cuda.current_stream(sums.device))
        return total

    def _exchange(self, here: Any, place: int, call: Call) -> Pool:
        with self._on_shared_stream(call.input.device):
            return super()._exchange(here, place, call)

    def _all_gather(self, parts: dict[int, Tensor]) -> dict[int, Tensor]:
        return dict(zip(parts, self._group.all_gather(list(parts.values())), strict=True))

    def _counted(self, rows: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The shards' numbers of rows, on a device. Most layers have the same as another."""
        key = (tuple(rows), dtype, torch.cuda.current_stream(device))
        if key not in self._counts:
            self._counts[key] = to_device(torch.tensor(rows, dtype=dtype, device="cpu"), device)
        return self._counts[key]

    @contextmanager
    def _on_shared_stream(self, device: torch.device) -> Iterator[None]:
        """One thread queues a collective for all, so it can't be on a forward's side stream."""
        own = torch.cuda.current_stream(device)
        if own == (shared := self._streams.get(device, own)):
            yield
            return
        shared.wait_stream(own)
        with torch.cuda.stream(shared):
            yield
        own.wait_stream(shared)


class _Normalize(torch.autograd.Function):
    """As `Normalize`, with a handle as its second output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        counts: Callable[[], Tensor],
        sum_over_shards: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.mean, ctx.inverse_std, ctx.counts, ctx.sum = mean, inverse_std, counts, sum_over_shards
        if not x.numel():
            return torch.empty_like(x), mean.new_empty(())
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, 0.0), mean.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, handle: object) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight = ctx.saved_tensors
        wants_x, *wants_affine = ctx.needs_input_grad[:3]
        if not x.numel():
            ctx.sum(ctx.mean.new_zeros(2, x.shape[1]))
            return (None,) * 7
        wants_weight, wants_bias = (wanted and grad is not None for wanted in wants_affine)
        grad = torch.zeros_like(x) if grad is None else _dense(grad)
        given = (grad, x, ctx.mean, ctx.inverse_std)
        *own, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
            *given, weight, True, wants_weight, wants_bias
        )
        sums, grad_x = ctx.sum(torch.stack(own)), None
        if wants_x:
            scale = None if weight is None else weight.to(ctx.mean.dtype)
            grad_x = torch.batch_norm_backward_elemt(*given, scale, sums[0], sums[1], ctx.counts())
        grads = (grad_x, grad_weight if wants_weight else None, grad_bias if wants_bias else None)
        return *grads, None, None, None, None


@cache
def kernel_fault(device: torch.device) -> str | None:
    """What is wrong, if the fused kernels don't agree with `F.batch_norm` on this device."""
    values = torch.arange(60.0, dtype=torch.float32, device="cpu").square().sin().view(2, 5, 3, 2)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda", enabled=False),
        ):
            x, grad = to_device(values, device)
            inputs = [each.clone().requires_grad_() for each in (x, x[0, :, 0], x[1, :, 0])]
            stats = [torch.stack(torch.batch_norm_stats(part, 1e-5)) for part in (x[:1], x[1:])]
            means, inverse_stds = torch.stack(stats).unbind(1)
            counts = to_device(torch.tensor([2, 8], dtype=torch.int32, device="cpu"), device)
            both = torch.batch_norm_gather_stats_with_counts(
                x, means, inverse_stds, None, None, 0.1, 1e-5, counts.float()
            )
            fused, _ = _Normalize.apply(*inputs, *both, lambda: counts, lambda sums: sums)  # type: ignore[no-untyped-call]
            plain = F.batch_norm(inputs[0], None, None, inputs[1], inputs[2], training=True)
            results = [[y, *torch.autograd.grad(y, inputs, grad)] for y in (fused, plain)]
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    except (AssertionError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    return None


def _dense(x: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=each) for each in formats) else x.contiguous()


def _eps(call: Call) -> float:
    """The kernels pass variances as 1 / sqrt(variance + eps), which must stay finite."""
    return max(call.eps, 1e-30)
