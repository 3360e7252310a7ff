"""Summing the replicas' gradients into the master's `.grad`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.device.buckets import GradientBucket, plan_gradient_buckets
from dpengine.parallel.device.flat import Spec
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.transfer import sum_on

# A gradient of this size moves into its bucket during backward, so that its memory serves the next
# layer. On a CPU, memory that is freed all at once goes back to the system, which is slow.
_LARGE_BYTES = 4 * 2**20

_grad = attrgetter("grad")


class _Route(NamedTuple):
    bucket: GradientBucket
    indices: list[int]
    """Of the bucket's weights, among the trainable ones."""
    rows: list[list[Tensor]]
    """Each replica's copies of those weights."""


class Reducer:
    """Sums dense gradients in buckets, and any others one by one. Replica 0 is the master.

    A gradient that no replica has computed stays None. An optimizer leaves such a weight alone,
    whereas a gradient of zero would let weight decay move it.
    """

    def __init__(self, group: DeviceGroup) -> None:
        self._group = group
        self._buckets: dict[object, GradientBucket] = {}
        self._to_clear: list[Tensor] = []
        self._user_hooks = ExitStack()
        self._hooked: list[Tensor] = []
        self._summed_singly, self._clones_are_clear = False, True
        self.bind([[]])

    def bind(self, rows: Sequence[Sequence[Tensor]]) -> None:
        """Set the tensors that can have gradients. `rows` has each replica's copies of them."""
        self.rows = rows
        self._leaves = [[x for x in row if x.is_leaf] for row in rows]
        earlier, self._buckets, self._routes = self._buckets, {}, []
        for number, indices in enumerate(plan_gradient_buckets(rows)):
            own = [[row[index] for index in indices] for row in rows]
            specs, devices = tuple(map(Spec.of, own[0])), tuple(row[0].device for row in own)
            key = (number, specs, devices)
            self._buckets[key] = earlier.get(key) or GradientBucket(specs, devices)
            self._routes.append(_Route(self._buckets[key], indices, own))
        self._large = [
            (route, place)
            for route in self._routes
            for place, weight in enumerate(route.rows[0])
            if weight.nbytes >= _LARGE_BYTES
        ]
        bucketed = {index for route in self._routes for index in route.indices}
        self._unbucketed = set(range(len(rows[0]))) - bucketed

    @property
    def has_user_hooks(self) -> bool:
        """Inside `step`, whether `finish` will call gradient hooks of the user's."""
        return bool(self._hooked)

    @property
    def is_all_in_buckets(self) -> bool:
        """After `finish`, whether every gradient that was summed went through a bucket."""
        return not self._summed_singly

    def gradients(self, replica: int) -> list[Tensor]:
        """Those that the replica's weights have now."""
        return [grad for grad in map(_grad, self._leaves[replica]) if grad is not None]

    def flat_gradients(self, replica: int) -> list[Tensor]:
        """After `finish`, what a clone has added to the sum through the buckets."""
        return [flat for route in self._routes for flat in route.bucket.flat(replica)]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Start from no gradients. Inside, the user's gradient hooks wait for `finish`."""
        if not self._clones_are_clear:
            self._clear_clones()
        # A weight that has been removed from the model must lose its old gradient too.
        if self._to_clear is not self._leaves[0]:
            _clear(self._to_clear)
            self._to_clear = self._leaves[0]
        _clear(self._to_clear)
        for route in self._routes:
            route.bucket.reset()
        self._unpacked = set(range(len(self.rows)))
        self._left_out: set[int] = set()
        tables = compat.gradient_hook_tables(self._leaves[0])
        self._hooked = list({id(weight): weight for weight, _ in tables}.values())
        try:
            for _, table in tables:
                self._user_hooks.callback(table.update, dict(table))
                table.clear()
            yield
        except BaseException:
            self._clear_clones()
            raise
        finally:
            self._user_hooks.close()

    def backward(
        self, replica: int, roots: Sequence[Tensor], grads: Sequence[Tensor], is_last: bool
    ) -> None:
        """Run a replica's backward. After its last one, its gradients are in the buckets."""
        # On a GPU, the master's buckets take no memory until its backward has freed some.
        is_early = is_last and self._large and (replica or self._large[0][0].rows[0][0].is_cpu)
        hooks = [
            weight.register_post_accumulate_grad_hook(partial(self._pack, replica, route, [place]))
            for route, place in (self._large if is_early else [])
            if (weight := route.rows[replica][place]).requires_grad
        ]
        try:
            if roots:
                torch.autograd.backward(roots, grads)
        finally:
            for hook in hooks:
                hook.remove()
        if is_last:
            self._pack_all(replica)
        else:
            self.unshare(replica)

    def distrust_clones(self) -> None:
        """Call it when the clones run outside `step`, where they may be given gradients."""
        self._clones_are_clear = False

    def unshare(self, replica: int) -> None:
        """Make the replica's gradients safe to change in place."""
        _unshare(self._leaves[replica])

    def finish(
        self, sum_across_processes: Callable[[Sequence[Tensor]], None], loss_scale: float
    ) -> list[Tensor]:
        """Leave the unscaled sums in the master's `.grad`, and call the user's hooks on them.

        Returns a few tensors that together hold the whole gradient, for taking its norm.
        """
        for replica in sorted(self._unpacked):
            self._pack_all(replica)
        flats, loose = self._reduce()
        sum_across_processes(self._leaves[0])
        parts = flats + [grad for grad in map(_grad, loose) if grad is not None]
        if loss_scale != 1 and parts:
            compat.foreach_div_(parts, loss_scale)
        if not self._hooked:
            return parts
        self._user_hooks.close()
        sums = list(map(_grad, self._hooked))
        _clear(self._hooked)
        _backward(self._hooked, sums)
        return self.gradients(0)

    def _clear_clones(self) -> None:
        for row in self._leaves[1:]:
            _clear(row)
        self._clones_are_clear = True

    def _pack_all(self, replica: int) -> None:
        for route in self._routes:
            self._pack(replica, route, range(len(route.indices)))
        self._unpacked.discard(replica)

    def _pack(self, replica: int, route: _Route, places: Sequence[int], *_: object) -> None:
        weights, dtype, grads = route.rows[replica], route.bucket.dtype, {}
        for place in places:
            if (grad := weights[place].grad) is None:
                continue
            if grad.layout is torch.strided and grad.dtype is dtype:
                grads[place], weights[place].grad = grad.detach(), None
            else:
                self._left_out.add(route.indices[place])
        if grads:
            route.bucket.add(replica, grads)

    def _reduce(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the master's flat buffers, and its weights whose gradient is not in them."""
        if len(self.rows) == 1:
            _unshare(self._leaves[0])
            return [], self._leaves[0]
        master, flats, loose = self.rows[0], [], set(self._unbucketed)
        others = {index: self._take_sum(index) for index in sorted(loose | self._left_out)}
        self._summed_singly = any(total is not None for total in others.values())
        for route in self._routes:
            sums = route.bucket.reduce(self._group)
            flats += route.bucket.flat(0)
            for place, index in enumerate(route.indices):
                if place not in sums:
                    loose.add(index)
                    continue
                master[index].grad = sums[place]
                if (extra := others.pop(index, None)) is not None:
                    sums[place].add_(extra)
        for index, total in others.items():
            if master[index].is_leaf:
                master[index].grad = total
        weights = [master[index] for index in sorted(loose) if master[index].is_leaf]
        _unshare(weights)
        # The master may hold a view of a weight. The clones' copies of that view are leaves.
        if views := [index for index in others if not master[index].is_leaf]:
            _backward([master[index] for index in views], [others[index] for index in views])
        return flats, weights

    def _take_sum(self, index: int) -> Tensor | None:
        copies = [row[index] for row in self.rows if row[index].is_leaf]
        grads = [grad for grad in map(_grad, copies) if grad is not None]
        if grads:
            _clear(copies)
        return sum_on(self.rows[0][index].device, grads)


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
        if (grad := weight.grad) is not None and not grad.is_sparse:
            storage = compat.storage_address(grad)
            if storage in seen or grad.is_conj():
                weight.grad = grad.clone()
            seen.add(storage)
