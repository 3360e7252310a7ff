"""Merging the running statistics of BatchNorm layers that each saw one shard."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.padding import RowCount, padding_of
from dpengine.parallel.device.transfer import to_device
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.world import World

Call = tuple[int, int | RowCount, float]
"""One call of a layer: its place among the layers, the values in a channel, and the momentum."""


@contextmanager
def merging_statistics(layers: Sequence[Layer]) -> Iterator[None]:
    """On leaving, the first replica has the statistics of all shards' rows together."""
    if not (tracking := [layer for layer in layers if layer.tracks_statistics]):
        yield
        return
    merger = StatisticsMerger(tracking, World(len(tracking[0].copies)))
    with merger.counting():
        yield
    merger.share()()


class StatisticsMerger:
    """Gives the master the running statistics that one batch of all the shards would have.

    The layers run as they are. A shard's own mean and variance are worked out afterwards, from how
    far its running ones moved, for all layers at once.
    """

    def __init__(self, layers: Sequence[Layer], world: World) -> None:
        self._masters, self._world = [layer.master for layer in layers], world
        replicas = list(zip(*(layer.copies for layer in layers), strict=True))
        self._buffers = [list(map(compat.own_buffers, copies)) for copies in replicas]
        self.calls: list[list[Call]] = [[] for _ in replicas]
        """Each replica's, since `counting` was entered."""
        self._counters = [
            (copy, _Counter(copy, place, calls))
            for copies, calls in zip(replicas, self.calls, strict=True)
            for place, copy in enumerate(copies)
        ]
        self._plan: _Plan | None = None

    def counting(self) -> AbstractContextManager[None]:
        """Around the replicas' forward and backward passes."""
        for calls in self.calls:
            calls.clear()
        self._before = self._statistics(0)
        return forwards_replaced(self._counters)

    def share(self) -> Callable[[], None]:
        """Post the statistics to any other processes. Return a function that then merges them."""
        if self._world.size == 1 and not any(self.calls[1:]):
            return lambda: None
        home = self._before.device
        own = torch.stack([to_device(self._statistics(i), home) for i in range(len(self.calls))])
        everyones = self._world.post("merging BatchNorm's statistics", (own, self.calls))

        def merge() -> None:
            statistics, calls = zip(*everyones(), strict=True)
            after = torch.cat([to_device(x, home) for x in statistics]) if statistics[1:] else own
            self._merge(after, list(chain(*calls)))

        return merge

    def _statistics(self, replica: int) -> Tensor:
        """Means and variances as two rows, with the layers' channels side by side."""
        flat = torch.cat(self._running(replica))
        return flat.to(torch.promote_types(flat.dtype, torch.float32)).view(2, -1)

    def _running(self, replica: int) -> list[Tensor]:
        tables = self._buffers[replica]
        return [table[name] for name in ("running_mean", "running_var") for table in tables]

    @torch.no_grad()
    def _merge(self, after: Tensor, calls: list[list[Call]]) -> None:
        before, running = self._before, self._running(0)
        if not self._plan or self._plan.calls != calls:  # they are usually the same in every step
            widths = [len(mean) for mean in running[: len(self._masters)]]
            self._plan = _plan(calls, widths, before, self._world)
        plan = self._plan
        own = torch.addcmul(after * plan.after_factor, before, plan.before_factor)
        means, variances = own.unbind(1)
        torch.sum(means * plan.mean_share, 0, out=plan.merged[0])
        spread = (means - plan.merged[0]).square_().mul_(plan.spread_share)
        torch.sum(spread.addcmul_(variances, plan.variance_share), 0, out=plan.merged[1])
        plan.merged.lerp_(before, plan.kept)
        if plan.views:
            # Through .data, because a backward that is yet to come has these among its inputs.
            compat.foreach_copy_([running[i].data for i in plan.views], list(plan.views.values()))
        for place, missed in plan.missed_calls.items():
            if (count := self._masters[place].num_batches_tracked) is not None:
                count.add_(missed)


class _Plan(NamedTuple):
    """All of a merge that depends only on the calls. Factors are by replica and channel."""

    calls: list[list[Call]]
    after_factor: Tensor
    before_factor: Tensor
    mean_share: Tensor
    variance_share: Tensor
    spread_share: Tensor
    kept: Tensor
    merged: Tensor
    views: dict[int, Tensor]
    """The parts of `merged` to keep, by their places among the running means and variances."""
    missed_calls: dict[int, int]
    """By layer, how many more calls another replica made than the master."""


def _plan(calls: list[list[Call]], widths: list[int], like: Tensor, world: World) -> _Plan:
    totals = [[[0.0, 0.0, 1.0] for _ in widths] for _ in calls]
    for own, its_calls in zip(totals, calls, strict=True):
        for place, rows, momentum in its_calls:
            own[place][0] += int(rows)
            own[place][1] += 1
            own[place][2] *= 1 - momentum
    by_layer = torch.tensor(totals, dtype=torch.float64, device="cpu")
    rows_of, counts, kept = by_layer.unbind(2)
    gain = (1 / (1 - kept)).where(counts > 0, 0)
    degrees_of_freedom = rows_of.sum(0) - counts.amax(0)
    factors = [gain, -kept * gain, rows_of / rows_of.sum(0)]
    factors += [(rows_of - counts) / degrees_of_freedom, rows_of / degrees_of_freedom]
    factors += [kept.amin(0).expand_as(kept)]
    repeats = torch.tensor(widths, device="cpu")
    by_channel = torch.stack(factors).to(like.dtype).repeat_interleave(repeats, dim=2)
    after, before, *shares, least_kept = to_device(by_channel, like.device)
    merged = torch.empty_like(like)
    # A layer that only the master ran is right as it is, but only in the master's process.
    is_merged = counts[int(world.size == 1) :].any(0).tolist() * 2
    views = {i: x for i, x in enumerate(merged.view(-1).split(widths * 2)) if is_merged[i]}
    missed = (counts.amax(0) - counts[world.first_replica]).long().tolist()
    return _Plan(
        list(map(list, calls)),
        after[:, None],
        before[:, None],
        shares[0],
        shares[1],
        shares[2],
        least_kept[0],
        merged,
        views,
        {place: count for place, count in enumerate(missed) if count},
    )


class _Counter:
    """A layer's forward that notes each call."""

    def __init__(self, layer: Any, place: int, calls: list[Call]) -> None:
        self._layer, self._forward, self._place, self._calls = layer, layer.forward, place, calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        try:
            output = self._forward(*args, **kwargs)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                error.add_note(
                    "Each replica normalises its own shard. To normalise over all shards, pass "
                    "sync_bn=True to the Engine."
                )
            raise
        given = (*args, *kwargs.values())[0]
        values = getattr(given, "F", given)  # some subclasses take a sparse tensor
        rows = values.numel() // layer.num_features if isinstance(values, Tensor) else 2**20
        if layer.training and rows and layer.momentum != 0:
            momentum = layer.momentum or 1 / float(layer.num_batches_tracked)
            padding = padding_of(values)
            self._calls.append((self._place, padding.rows if padding else rows, momentum))
        return output
