"""Moving one replica's gradients from `.grad` into the buckets, while its backward runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dpengine.parallel.device.buckets import GradientBucket
from dpengine.parallel.device.flat import FlatBuffer
from dpengine.parallel.device.transfer import copy_all

_grad = attrgetter("grad")


@dataclass(eq=False)
class Assignment:
    """A bucket, and the weights that belong to it."""

    bucket: GradientBucket
    indices: list[int]
    """Of those weights, among the trainable ones."""
    rows: list[list[Tensor]]
    """Each replica's copies of them."""
    awaited: set[int] = field(default_factory=set)
    """The places that have had a gradient in any step. Nothing waits for the others."""


class PackedGradients(NamedTuple):
    """A bucket's gradients of one backward, in memory whose address never changes."""

    bucket: GradientBucket
    flat: Tensor
    places: list[int]


class Packer:
    """Packs each bucket as soon as its gradients exist, so their memory serves the next layers.

    A hook on every weight would take the interpreter lock hundreds of times in each backward. So
    there is one hook at a time, on a weight that the next bucket still lacks.
    """

    def __init__(
        self, replica: int, assignments: Sequence[Assignment], unwanted: Sequence[Tensor]
    ) -> None:
        """The gradients of the `unwanted` weights are dropped."""
        self._replica, self._assignments, self._unwanted = replica, assignments, unwanted
        self._hooks: list[RemovableHandle] = []
        self._fixed: dict[GradientBucket, FlatBuffer] = {}
        self._packed = 0  # buckets, in the present backward
        self._hand_in: Callable[[GradientBucket], bool] | None = None
        self._handed_in: set[Assignment] = set()
        self._may_pack_early = True
        self.was_late = False
        """Whether a gradient arrived for a bucket that had already been handed in."""

    def backward(
        self,
        roots: Sequence[Tensor],
        grads: Sequence[Tensor],
        hand_in: Callable[[GradientBucket], bool] | None,
        observe: bool,
    ) -> None:
        """Run a backward and pack its gradients. Call `hand_in` with each bucket once it is full.

        It returns whether the bucket will be summed at once.
        With `observe`, nothing is packed early, and the pass tests whether that would be safe.
        """
        self._packed, self._hand_in, self._handed_in = 0, hand_in, set()
        try:
            if roots and observe and self._may_pack_early and len(self._assignments) > 1:
                self._observed_backward(roots, grads)
            elif roots:
                if self._may_pack_early:
                    self._advance()
                torch.autograd.backward(roots, grads)
        finally:
            while self._hooks:
                self._hooks.pop().remove()
        for each in self._assignments[: self._packed]:
            if each not in self._handed_in:
                self._pack(each)
            elif late := self._take(each).keys():
                self.was_late = True
                self._may_pack_early &= each.awaited.isdisjoint(late)  # or it came in two parts
                each.awaited = each.awaited | late
        while self._packed < len(self._assignments):
            self._pack_next()
        self._hand_in = None
        self.drop_unwanted()

    def pack(self) -> None:
        """Pack whatever gradients the weights have now."""
        for each in self._assignments:
            self._pack(each)
        self.drop_unwanted()

    def pack_aside(self) -> list[PackedGradients]:
        """As `pack`, but into buffers that a CUDA graph can write. The next call reuses them."""
        packed = []
        for each in self._assignments:
            if grads := self._take(each):
                if (bucket := each.bucket) not in self._fixed:
                    self._fixed[bucket] = FlatBuffer(bucket.specs, bucket.devices[self._replica])
                buffer = self._fixed[bucket]
                if len(grads) < len(buffer.views):
                    buffer.data.zero_()
                copy_all([buffer.views[place] for place in grads], list(grads.values()))
                packed.append(PackedGradients(bucket, buffer.data, list(grads)))
        self.drop_unwanted()
        return packed

    def drop_unwanted(self) -> None:
        for weight in self._unwanted:
            weight.grad = None

    def free_fixed_buffers(self) -> None:
        self._fixed.clear()

    def _observed_backward(self, roots: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        """Packing early is wrong if a gradient arrives in parts, or on another stream."""
        weights = [x for each in self._assignments for x in each.rows[self._replica]]
        gpus = {x.device for x in weights if x.is_cuda}
        streams, arrivals = set(map(torch.cuda.current_stream, gpus)), Counter[int]()

        def note(weight: Tensor) -> None:
            arrivals[id(weight)] += 1
            if weight.is_cuda:
                streams.add(torch.cuda.current_stream(weight.device))

        trainable = (x for x in weights if x.requires_grad)  # a step may freeze some
        self._hooks += [x.register_post_accumulate_grad_hook(note) for x in trainable]
        torch.autograd.backward(roots, grads)
        self._may_pack_early = len(streams) == len(gpus) and set(arrivals.values()) <= {1}

    def _advance(self, _: object = None) -> None:
        """Pack the buckets that are full, in their order, and wait for the next."""
        while self._packed < len(self._assignments) - 1:
            each = self._assignments[self._packed]
            for place in sorted(each.awaited):
                weight = each.rows[self._replica][place]
                if weight.grad is None and weight.requires_grad:
                    self._hooks.append(weight.register_post_accumulate_grad_hook(self._advance))
                    return
            self._pack_next()

    def _pack_next(self) -> None:
        self._pack(each := self._assignments[self._packed])
        self._packed += 1
        if self._hand_in and self._hand_in(each.bucket):
            self._handed_in.add(each)

    def _pack(self, each: Assignment) -> None:
        if grads := self._take(each):
            each.bucket.add(self._replica, grads)

    def _take(self, each: Assignment) -> dict[int, Tensor]:
        """A gradient that doesn't fit the bucket, such as a sparse one, stays in `.grad`."""
        weights, dtype, grads = each.rows[self._replica], each.bucket.dtype, {}
        for place, grad in enumerate(map(_grad, weights)):
            if grad is not None and grad.layout is torch.strided and grad.dtype is dtype:
                grads[place], weights[place].grad = grad, None
        return grads
