"""Summing the replicas' gradients into the master's `.grad`."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import compress
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.device.buckets import GradientBucket, plan_gradient_buckets
from dpengine.parallel.device.flat import Spec
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.overlap import OverlappedSum, SumWorker
from dpengine.parallel.device.packer import Assignment, Packer
from dpengine.parallel.device.transfer import sum_on
from dpengine.parallel.fast_path import FastPath

_CHECKED_STEPS = 3

_grad = attrgetter("grad")

_Plan = tuple[int, list[int], bool]
"""The layout of the buckets, those to sum during backward, and whether to check that."""


class Processes(Protocol):
    """What the reducer needs of a `World`."""

    size: int
    sums_gradients: bool

    def collective(self) -> AbstractContextManager[None]: ...
    def post(
        self, topic: str, value: Any, on_arrival: Callable[[list[Any]], object] | None = None
    ) -> Callable[[], list[Any]]: ...
    def sum_flat(self, flat: Tensor) -> None: ...
    def sum_gradients(self, weights: Sequence[Tensor]) -> None: ...


class Reducer:
    """Sums dense gradients in buckets, and any others one by one. Replica 0 is the master.

    A gradient that no replica has computed stays None. An optimizer leaves such a weight alone,
    whereas a gradient of zero would let weight decay move it.
    """

    def __init__(
        self, devices: Sequence[torch.device], group: DeviceGroup, world: Processes
    ) -> None:
        self._devices, self._group, self._world = devices, group, world
        self.overlap = FastPath("Summing gradients during backward", "DPENGINE_OVERLAP")
        self.uses_buckets = len(devices) > 1 or world.size > 1
        self._buckets: dict[object, GradientBucket] = {}
        self._to_clear: list[Tensor] = []
        self._user_hooks = ExitStack()
        self._hooked: list[Tensor] = []
        self._sums: OverlappedSum | None = None
        self._overlapped_steps = 0
        self._clones_are_clear = self._has_one_layout = True
        self.is_all_in_buckets = True
        """After `finish`, whether every gradient that was summed went through a bucket."""
        self.mismatches: list[Tensor] = []
        """After `finish`, flags that are set if a sum made during backward failed its check."""
        self._wanted: set[int] | None = None
        self.bind([[]])

    def bind(self, rows: Sequence[Sequence[Tensor]]) -> None:
        """Set the tensors that can have gradients. `rows` has each replica's copies of them."""
        self.all_rows, wanted = rows, self._wanted
        is_summed = [wanted is None or id(x) in wanted or not x.is_leaf for x in rows[0]]
        unwanted = [[x for x, kept in zip(row, is_summed, strict=True) if not kept] for row in rows]
        self.rows = rows = [list(compress(row, is_summed)) for row in rows]
        self._leaves = [[x for x in row if x.is_leaf] for row in rows]
        self._all_leaves = [[x for x in row if x.is_leaf] for row in self.all_rows]
        earlier, self._buckets, self._assignments = self._buckets, {}, []
        for number, indices in enumerate(plan_gradient_buckets(rows) if self.uses_buckets else []):
            own = [[row[index] for index in indices] for row in rows]
            specs, devices = tuple(map(Spec.of, own[0])), tuple(row[0].device for row in own)
            key = (number, specs, devices)
            self._buckets[key] = earlier.get(key) or GradientBucket(specs, devices)
            self._assignments.append(Assignment(self._buckets[key], indices, own))
        self.packers = [Packer(i, self._assignments, own) for i, own in enumerate(unwanted)]
        layout = [(each.indices, each.bucket.specs) for each in self._assignments]
        self._layout = zlib.crc32(repr(layout).encode()) if self._world.size > 1 else 0
        self._is_new = True

    def restrict(self, weights: Iterable[Tensor]) -> None:
        """Sum only the gradients of these weights of the master. All others stay None."""
        if (wanted := set(map(id, weights))) != self._wanted:
            self._wanted = wanted
            self.bind(self.all_rows)

    @property
    def has_user_hooks(self) -> bool:
        """Inside `step`, whether `finish` will call gradient hooks of the user's."""
        return bool(self._hooked)

    @property
    def was_late(self) -> bool:
        """Whether a gradient missed its bucket's sum. The next step will wait for it."""
        return any(packer.was_late for packer in self.packers)

    def gradients(self, replica: int) -> list[Tensor]:
        """The gradients that are in the replica's `.grad` now."""
        return [grad for grad in map(_grad, self._leaves[replica]) if grad is not None]

    def flat_gradients(self, replica: int) -> list[Tensor]:
        """The gradients that the replica has put in the buckets."""
        return [flat for each in self._assignments for flat in each.bucket.flat(replica)]

    @contextmanager
    def step(self, observe: bool, may_overlap: bool) -> Iterator[None]:
        """Start from no gradients. Inside, the user's gradient hooks wait for `finish`.

        With `observe`, the step tests whether gradients may be packed before backward has ended.
        """
        self._reset()
        self._observe, self._is_new = observe or self._is_new, False
        if self._world.sums_gradients:
            self._world.post("planning the sums", self._plan(may_overlap), self._agree)
        elif self.uses_buckets:
            self._agree([self._plan(may_overlap)])
        tables = compat.gradient_hook_tables(self._all_leaves[0])
        self._hooked = list({id(weight): weight for weight, _ in tables}.values())
        try:
            for _, table in tables:
                self._user_hooks.callback(table.update, dict(table))
                table.clear()
            yield
        except BaseException:
            if self._sums and self._world.sums_gradients:
                with self._world.collective():
                    self._sums.hand_in_all()
            self._clear_clones()
            raise
        finally:
            self._user_hooks.close()

    def hand_in_idle(self, busy: int) -> None:
        """Say that only the first replicas will run the last backward."""
        for replica in range(busy, len(self.rows)) if self._sums else ():
            self.backward(replica, [], [], is_last=True)

    def backward(
        self, replica: int, roots: Sequence[Tensor], grads: Sequence[Tensor], is_last: bool
    ) -> None:
        """Run a replica's backward, and move its gradients into the buckets.

        In the last one, each bucket is summed as soon as it is full.
        """
        hand_in = partial(self._sums.hand_in, replica) if self._sums and is_last else None
        self.packers[replica].backward(roots, grads, hand_in, self._observe)
        if not is_last:
            _unshare(self._leaves[replica])

    def collect(self) -> None:
        """Take in the gradients of a backward that was not run through `backward`."""
        for packer, leaves in zip(self.packers, self._leaves, strict=True):
            packer.pack()
            _unshare(leaves)

    def scale(self, replica: int, factor: Tensor | float) -> None:
        """Multiply the replica's gradients so far."""
        if grads := self.flat_gradients(replica) + self.gradients(replica):
            compat.foreach_mul_(grads, factor)

    def finish(self, loss_scale: float) -> list[Tensor]:
        """Leave the unscaled sums in the master's `.grad`, and call the user's hooks on them.

        Returns a few tensors that together hold the whole gradient, for taking its norm.
        """
        if self.uses_buckets:
            parts = self._sum_all()
        else:
            _unshare(self._leaves[0])
            parts = self.gradients(0)
        if loss_scale != 1 and parts:
            compat.foreach_div_(parts, loss_scale)
        if not self._hooked:
            return parts
        self._user_hooks.close()
        sums = list(map(_grad, self._hooked))
        _clear(self._hooked)
        _backward(self._hooked, sums)
        return self.gradients(0)

    def wait(self) -> None:
        """After a step has failed, and the other processes know it: let its sums end."""
        sums, self._sums = self._sums, None
        if sums:
            with suppress(Exception):
                sums.wait()

    def distrust_clones(self) -> None:
        """Call it when the clones run outside `step`, where they may be given gradients."""
        self._clones_are_clear = False

    @cached_property
    def _worker(self) -> SumWorker:
        return SumWorker(self._devices)

    def _reset(self) -> None:
        if not self._clones_are_clear:
            self._clear_clones()
        # A weight that has been removed from the model must lose its old gradient too.
        if self._to_clear is not self._all_leaves[0]:
            _clear(self._to_clear)
            self._to_clear = self._all_leaves[0]
        _clear(self._to_clear)
        for each in self._assignments:
            each.bucket.reset()
        for packer in self.packers:
            packer.was_late = False
        self._sums, self.mismatches = None, []

    def _plan(self, may_overlap: bool) -> _Plan:
        # CPU replicas of one process have no idle core or link to sum with.
        gains = self._world.sums_gradients or (
            len(self.rows) > 1 and all(device.type == "cuda" for device in self._devices)
        )
        if not (gains and may_overlap and self.overlap.is_on):
            return self._layout, [], False
        numbers = [number for number, each in enumerate(self._assignments) if each.awaited]
        return self._layout, numbers, self._overlapped_steps < _CHECKED_STEPS

    def _agree(self, plans: Sequence[_Plan]) -> None:
        """From here on, each process owes the others these sums, even if its step fails."""
        self._has_one_layout = len({layout for layout, _, _ in plans}) == 1
        _, numbers, is_checked = plans[0]
        if numbers and all(plan == plans[0] for plan in plans):
            buckets = [self._assignments[number].bucket for number in numbers]
            self._sums = OverlappedSum(
                buckets, self._group, self._world.sum_flat, self._worker, is_checked
            )

    def _sum_all(self) -> list[Tensor]:
        self._sum_loose()
        self.is_all_in_buckets = not self.gradients(0)
        own = [each.bucket.used for each in self._assignments], not self.is_all_in_buckets
        if not self._world.sums_gradients:
            return self._sum_buckets([own[0]], own[1])
        used, has_loose = zip(*self._world.post("summing gradients", own)(), strict=True)
        with self._world.collective():
            return self._sum_buckets(used if self._has_one_layout else [own[0]], any(has_loose))

    def _sum_buckets(self, used: Sequence[list[set[int]]], has_loose: bool) -> list[Tensor]:
        """For each process, `used` has the places in each bucket that have a gradient."""
        summed = self._wait_for_overlapped()
        flats, in_buckets = [], []
        for each, *places in zip(self._assignments, *used, strict=True):
            if union := set[int]().union(*places):
                each.awaited |= union
                if each.bucket not in summed:
                    total = each.bucket.reduce(self._group)
                    if self._has_one_layout:
                        self._world.sum_flat(total)
                flats.append(each.bucket.padded(0))
                in_buckets += [(each.rows[0][i], x) for i, x in each.bucket.sums(union).items()]
        if not self._has_one_layout:  # as when the processes train different weights
            _accumulate(in_buckets)
            self._world.sum_gradients(self._leaves[0])
            return self.gradients(0)
        if has_loose:
            self._world.sum_gradients(self._leaves[0])
            packed = {id(weight) for weight, _ in in_buckets}
            flats += [x.grad for x in self._leaves[0] if x.grad is not None and id(x) not in packed]
        _accumulate(in_buckets)
        return flats

    def _wait_for_overlapped(self) -> Sequence[GradientBucket]:
        if not (sums := self._sums):
            return ()
        sums.wait()
        self._sums, self.mismatches = None, sums.mismatches()
        self._overlapped_steps += 1
        return sums.buckets

    def _sum_loose(self) -> None:
        """Sum the gradients that are not in buckets, into the master's `.grad`."""
        indices = {
            index
            for row in self.rows[1:]
            for index, grad in enumerate(map(_grad, row))
            if grad is not None
        }
        views, grads = [], []
        for index in sorted(indices):
            weight, copies = self.rows[0][index], [row[index] for row in self.rows]
            addends = [x.grad for x in copies if x.is_leaf and x.grad is not None]
            _clear(copies[1:])
            if weight.is_leaf:
                weight.grad = sum_on(weight.device, addends)
            else:  # the master may hold a view of a weight, and the clones' copies of it are leaves
                views.append(weight)
                grads.append(sum_on(weight.device, addends))
        _unshare(self._leaves[0])
        _backward(views, grads)
        self.packers[0].drop_unwanted()

    def _clear_clones(self) -> None:
        for row in self._all_leaves[1:]:
            _clear(row)
        self._clones_are_clear = True


def _accumulate(sums: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Make each sum its weight's gradient, after adding any that the weight has."""
    for weight, total in sums:
        weight.grad = total if weight.grad is None else total.add_(weight.grad)


def _backward(tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    if roots := [pair for pair in zip(tensors, grads, strict=True) if pair[1] is not None]:
        torch.autograd.backward([x for x, _ in roots], [g for _, g in roots], retain_graph=True)


def _clear(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _unshare(weights: Sequence[Tensor]) -> None:
    """Autograd may give two weights views of one gradient, which would be changed twice.

    It may also give a conjugate view, which torch's optimizers refuse.
    """
    seen = set()
    for weight in weights:
        if (grad := weight.grad) is not None and grad.layout is torch.strided:
            storage = compat.storage_address(grad)
            if storage in seen or grad.is_conj():
                weight.grad = grad.clone()
            seen.add(storage)
