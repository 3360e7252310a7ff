"""Merging the running statistics of BatchNorm layers that each saw one shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.device.transfer import to_device
from dpengine.parallel.forward_override import forwards_replaced
from dpengine.parallel.world import World


@contextmanager
def merging_statistics(layers: Sequence[Layer], world: World | None = None) -> Iterator[None]:
    """On leaving, the first replica has the statistics of all shards' rows together.

    The layers run as they are. A shard's own mean and variance are worked out afterwards, from how
    far its running ones moved, for all layers at once.
    """
    tracking = [layer for layer in layers if layer.tracks_statistics]
    if not tracking:
        yield
        return
    before = _statistics([layer.master for layer in tracking])
    counters = [[_Counter(copy) for copy in layer.copies] for layer in tracking]
    with forwards_replaced((counter.layer, counter) for row in counters for counter in row):
        yield
    world = world or World(len(counters[0]))
    if world.size > 1 or any(counter.calls for row in counters for counter in row[1:]):
        with torch.no_grad():
            _merge(counters, before, world)


class _Counter:
    """A layer's forward, noting how many values it averaged and how much it forgot for them."""

    def __init__(self, layer: Any) -> None:
        self.layer, self._forward = layer, layer.forward
        self.calls = self.rows = 0
        self.kept = 1.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        try:
            output = self._forward(*args, **kwargs)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                error.add_note(
                    "Each replica normalises alone. The Engine's sync_bn=True joins them."
                )
            raise
        given = (*args, *kwargs.values())[0]
        values = getattr(given, "F", given)  # some subclasses take a sparse tensor
        rows = values.numel() // layer.num_features if isinstance(values, Tensor) else 2**20
        if layer.training and rows and layer.momentum != 0:
            self.calls += 1
            self.rows += rows
            self.kept *= 1 - (layer.momentum or 1 / float(layer.num_batches_tracked))
        return output


def _statistics(layers: Sequence[Any]) -> Tensor:
    """Means and variances as two rows, with the layers' channels side by side."""
    flat = torch.cat([x.running_mean for x in layers] + [x.running_var for x in layers])
    return flat.to(torch.promote_types(flat.dtype, torch.float32)).view(2, -1)


def _merge(counters: Sequence[Sequence[_Counter]], before: Tensor, world: World) -> None:
    masters = [row[0].layer for row in counters]
    after = torch.stack(
        [
            to_device(_statistics([counter.layer for counter in column]), before.device)
            for column in zip(*counters, strict=True)
        ]
    )
    widths = [len(master.running_mean) for master in masters]
    counted = [[(c.rows, c.calls, c.kept) for c in row] for row in counters]
    if world.size > 1:
        everyone = world.exchange("merging BatchNorm's statistics", (after, counted))
        after = torch.cat([to_device(theirs, before.device) for theirs, _ in everyone])
        counted = [list(chain(*rows)) for rows in zip(*(x for _, x in everyone), strict=True)]
    by_channel = torch.tensor(counted, dtype=before.dtype, device="cpu").repeat_interleave(
        torch.tensor(widths, device="cpu"), dim=0
    )
    rows, calls, kept = to_device(by_channel, before.device).permute(2, 1, 0)  # [replica, channel]

    own = (after - kept[:, None] * before) / (1 - kept[:, None])
    means, variances = own.where(calls[:, None] > 0, 0).unbind(1)
    mean = (rows * means).sum(0) / rows.sum(0)
    squares = (rows - calls) * variances + rows * (means - mean) ** 2
    variance = squares.sum(0) / (rows.sum(0) - calls.amax(0))
    merged = torch.stack([mean, variance]).lerp(before, kept.amin(0))

    targets, values = [], []
    for row, master, (new_mean, new_variance) in zip(
        counted, masters, merged.split(widths, dim=1), strict=True
    ):
        each = [its_calls for _, its_calls, _ in row]
        # A layer that only the master ran is right as it is, but only in the master's process.
        if any(each if world.size > 1 else each[1:]):
            # Through .data, because a backward that is yet to come has these among its inputs.
            targets += [master.running_mean.data, master.running_var.data]
            values += [new_mean, new_variance]
            missed = max(each) - each[world.first_replica]
            if missed and master.num_batches_tracked is not None:
                master.num_batches_tracked.add_(missed)
    if targets:
        compat.foreach_copy_(targets, values)
