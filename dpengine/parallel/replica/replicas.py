"""The long-lived replicas behind the Engine."""

import copy
import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.parallel.batchnorm.layers import Layer, layers_of
from dpengine.parallel.device import checksum
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.reducer import Reducer
from dpengine.parallel.fast_path import FastPath
from dpengine.parallel.replica.clone import ModuleClone
from dpengine.parallel.replica.divergence import Divergence
from dpengine.parallel.replica.frozen import FrozenBucket
from dpengine.parallel.replica.hazards import hazard_in, is_compiled
from dpengine.parallel.replica.lazy import has_lazy_layers, materialize
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.replica.tensor_copies import TensorCopies
from dpengine.parallel.replica.writes import VersionWatch
from dpengine.parallel.threads.pool import ReplicaThreadPool
from dpengine.parallel.world import World

M = TypeVar("M", bound=nn.Module)

_LARGE_MODEL = 4_000_000  # parameters


class Replicas(Generic[M]):
    """A model on each device, each with its own thread.

    Replica 0 is the user's model, called the master. The others are its clones. Their weights are
    autograd leaves, unlike those that `replicate` makes. So each replica can run a backward of its
    own, and keep its gradients until the `reducer` sums them.
    """

    def __init__(
        self, master: M, devices: Sequence[torch.device], world: World | None = None
    ) -> None:
        self.world = world or World(len(devices))
        self.master = master
        self.devices = tuple(devices)
        self.pool = ReplicaThreadPool()
        self.group = DeviceGroup(devices)
        self.reducer = Reducer(self.devices, self.group, self.world)
        """The one in use. With several updates, each has its own."""
        self._reducers = [self.reducer]
        self.modules = [master]
        self.tensors: list[Tensor] = []
        """All that the master holds."""
        self.norms: list[Layer] = []
        self.rnns: list[nn.RNNBase] = []
        """Those of all replicas."""
        self.buffer_holders: list[nn.Module] = []
        self.hazard: str | None = None
        """Why the replicas must run one at a time, if they must."""
        self.is_compiled = False
        self.version = 0
        """It rises whenever the model's structure or settings have changed."""
        self.clones_are_current = True
        """After `check_clones`, whether forward has assigned to none of their attributes."""
        self.rows: Sequence[Sequence[Tensor]] = []
        """Each replica's copies of `tensors`."""
        self.divergence = Divergence()
        self.clones_have_run = True
        """Clear it if no Python has used the clones since `sync`. That saves checking them."""
        self.frozen_buckets: Sequence[FrozenBucket] = []
        self._skipping = FastPath("Not sending unchanged frozen weights", "DPENGINE_SKIP_FROZEN")
        self._clones: Sequence[ModuleClone] = []
        self._clone_guards: list[StructureGuard] = []
        self._clones_are_checked = True
        self._watch = VersionWatch(())
        self._copies: TensorCopies | None = None
        self._guard: StructureGuard | None = None
        self._reused_rollback: Rollback | None = None
        self._rollback_is_stale = False
        self._rollbacks: list[Rollback] = []
        self._trainable: list[bool] | None = None
        self._written: dict[int, Tensor] = {}
        self.looks: dict[object, int] = {}
        """For each function that trains, how often its forward has been checked for writes."""
        self._fewest_looks = 0
        self._awaited_looks = math.inf  # after so many, the clones can share more weights

    def sync(
        self, trial_calls: Iterable[Callable[[], object]] = (), may_skip: bool = False
    ) -> None:
        """Give every clone the master's present weights, buffers and settings.

        If the master has lazy layers, `trial_calls` of it are made first. With `may_skip`, frozen
        weights that seem unchanged are not sent, and the caller must check `frozen_buckets`.
        """
        self._rollbacks = []
        self.pool.wait()
        self.check_clones()
        if not (self.clones_are_current and self._guard and self._guard.is_current()):
            # Training can't use tensors that an evaluation made in inference mode.
            with torch.inference_mode(False):
                if not self._update_in_place():
                    self._rebuild(trial_calls)
            self.clones_are_current, self.version = True, self.version + 1
            self.clones_have_run = True
            if self._clones:
                self.divergence.note_state(self.master)
        if self._clones and self._copies:
            if self.clones_have_run:
                self._copies.find_moved()
            self._copies.refresh(self.group, self._can_watch_frozen(), may_skip)
            self._clones_are_checked, self.clones_have_run = False, True
        self._watch.restart()

    def add_reducer(self) -> Reducer:
        """Another reducer, with buckets of its own. Call it before the first `sync`."""
        self._reducers.append(Reducer(self.devices, self.group, self.world))
        return self._reducers[-1]

    def use(self, reducer: Reducer) -> None:
        if reducer is not self.reducer:
            self.reducer = reducer
            reducer.distrust_clones()

    def written(self) -> list[Tensor]:
        """The `tensors` that any replica has edited in place since `sync`, except BatchNorm's."""
        if not (copies := set(map(id, self._watch.written()))):
            return []
        columns = zip(*self.rows, strict=True)
        return [each[0] for each in columns if not copies.isdisjoint(map(id, each))]

    def compare(
        self, busy: int, exempt: Container[int] = (), suspects: Iterable[Tensor] | None = None
    ) -> dict[str, Tensor | bool]:
        """By name, whether the first `busy` replicas' state differs. Nothing waits for a device.

        Given `suspects`, the other `tensors` are taken to be unwritten.
        """
        unwritten = None
        if suspects is not None:
            ids, columns = set(map(id, suspects)), zip(*self.rows, strict=True)
            unwritten = {id(x) for each in columns if id(each[0]) not in ids for x in each}
        flags = self.divergence.flags(self.modules[:busy], exempt, unwritten) if busy > 1 else {}
        return {name.removeprefix("model."): flag for name, flag in flags.items()}

    def check_clones(self) -> None:
        """Notice whether running has changed the clones, for the next `sync` to undo.

        Done while the devices are still busy, this costs a step nothing.
        """
        if self.clones_have_run and not self._clones_are_checked:
            self.clones_are_current &= all(guard.is_current() for guard in self._clone_guards)
            self._clones_are_checked = True

    def structure(self) -> StructureGuard:
        """The master's structure and settings at the last `sync`, which later ones don't change."""
        assert self._guard is not None
        return copy.copy(self._guard)

    def save_for_rollback(self) -> None:
        """Copy the master's tensors that forward may write."""
        if self._reused_rollback and not self._rollback_is_stale:
            self._reused_rollback.save()
        else:
            written = self._written
            own = [x for x in self.tensors if not isinstance(x, nn.Parameter) or id(x) in written]
            self._reused_rollback, self._rollback_is_stale = Rollback(own, self._guard), False
        self._rollbacks = [self._reused_rollback]

    def keep_rollback(self) -> Rollback:
        """What the latest step saved. Later steps save into other memory."""
        assert self._reused_rollback is not None
        self._rollback_is_stale = True
        return self._reused_rollback

    def also_save(self, tensors: Iterable[Tensor]) -> Rollback:
        """Copy more tensors, for this step only."""
        self._rollbacks.append(Rollback(tensors))
        return self._rollbacks[-1]

    def roll_back(self, settings_too: bool = False) -> None:
        """Put the master back as it was saved."""
        for rollback in self._rollbacks:
            rollback.restore(settings_too)

    def roll_back_committed(self) -> None:
        """After `commit` and before the update, put back what every step saves."""
        if self._reused_rollback:
            self._reused_rollback.restore(settings_too=True)

    def commit(self) -> None:
        """Keep the master as it is, and let go of this step's copies."""
        self._rollbacks = []

    def training(self) -> AbstractContextManager[None]:
        """For a small model, limit the caller to replica 0's CPU threads, which is faster."""
        weights = [x for x in self.master.parameters() if not nn.parameter.is_lazy(x)]
        is_small = sum(weight.numel() for weight in weights) < _LARGE_MODEL
        return self.pool.caller_as_first(self.devices) if is_small else nullcontext()

    def mark_as_written(self, weights: Iterable[Tensor]) -> None:
        """Record weights that forward writes. Clones on the master's device share all others.

        Replicas on the master's device would race on a shared weight that they write.
        """
        known = self._written | {id(weight): weight for weight in weights}
        self._fewest_looks = min(self.looks.values())
        if len(known) > len(self._written) or self._fewest_looks >= self._awaited_looks:
            self._written, self._rollback_is_stale, self._awaited_looks = known, True, math.inf
            if self.devices[0] in self.devices[1:]:
                self._guard = None

    def is_known_as_written(self, weight: Tensor) -> bool:
        return id(weight) in self._written

    def shares(self, tensor: Tensor) -> bool:
        """Whether replicas on this tensor's device use its storage, and not a copy."""
        is_read_only = (
            self._fewest_looks >= _looks_needed(tensor) and id(tensor) not in self._written
        )
        return is_read_only and isinstance(tensor, nn.Parameter)

    def _can_watch_frozen(self) -> bool:
        if not (self.frozen_buckets and self._skipping.is_on and False in (self._trainable or ())):
            return False
        if not checksum.works_on(self.devices[0]):
            self._skipping.fail("the GPU's checksum differs from the CPU's")
        return self._skipping.is_on

    def _update_in_place(self) -> bool:
        """Return whether copying settings and `requires_grad` was enough to update the clones."""
        if not self._guard or (settings := self._guard.changed_objects(True)) is None:
            return False
        for clone, guard in zip(self._clones, self._clone_guards, strict=True):
            if (own := guard.changed_objects(False)) is None:
                return False
            clone.refill([*settings, *map(clone.original_of, own)])
        self._bind_gradients()
        for guard in (self._guard, *self._clone_guards):
            guard.save()
        return True

    def _rebuild(self, trial_calls: Iterable[Callable[[], object]]) -> None:
        self._guard = self._reused_rollback = None
        if has_lazy_layers(self.master):
            materialize(self.master, trial_calls)
        graph = ModuleGraph(self.master)
        self.tensors = graph.tensors
        needed = {_looks_needed(x) for x in self.tensors if isinstance(x, nn.Parameter)}
        self._awaited_looks = min((x for x in needed if x > self._fewest_looks), default=math.inf)
        self._copies = TensorCopies(
            graph, self.devices[1:], lambda x, _: self.shares(x), _as_leaf, self._copies
        )
        earlier: Sequence[ModuleClone | None] = self._clones or [None] * len(self._copies.rows)
        self._clones = clones = [
            ModuleClone(graph, row, old)
            for row, old in zip(self._copies.rows, earlier, strict=True)
        ]
        self.modules = [self.master, *(cast(M, clone.model) for clone in clones)]
        every_module = [[x, *(clone.copy_of(x) for clone in clones)] for x in graph.modules]
        self.norms = layers_of(self.modules, every_module)
        self.rnns = [x for copies in every_module for x in copies if isinstance(x, nn.RNNBase)]
        for rnn in self.rnns:
            if id(rnn) not in graph.private:
                rnn.flatten_parameters()  # cuDNN wants them in one block
        self.rows = [self.tensors, *self._copies.rows]
        statistics = {id(x) for each in self.norms for own in each.copies for x in own.buffers()}
        self._watch = VersionWatch(x for row in self.rows for x in row if id(x) not in statistics)
        self.buffer_holders = [x for x in self.master.modules() if compat.own_buffers(x)]
        self.hazard, self.is_compiled = hazard_in(graph), is_compiled(graph)
        self.frozen_buckets = self._copies.frozen_buckets
        self._trainable = None
        self._bind_gradients()
        self._clone_guards = [StructureGuard(clone.objects) for clone in clones]
        self._guard = StructureGuard(graph.private.values())

    def _bind_gradients(self) -> None:
        trainable = [tensor.requires_grad for tensor in self.tensors]
        for row in self.rows[1:]:
            for own, requires_grad in zip(row, trainable, strict=True):
                if own.requires_grad != requires_grad:
                    own.requires_grad_(requires_grad)
        if trainable != self._trainable:
            self._trainable = trainable
            # Frozen weights too, since a step may unfreeze them.
            may_train = [x.requires_grad or isinstance(x, nn.Parameter) for x in self.tensors]
            for reducer in self._reducers:
                reducer.bind([list(compress(row, may_train)) for row in self.rows])


def _looks_needed(weight: Tensor) -> int:
    """A momentum encoder starts as a copy of the model, so its first update changes nothing."""
    return 1 if weight.requires_grad else 2


def _as_leaf(tensor: Tensor, original: Tensor) -> Tensor:
    if not isinstance(original, nn.Parameter):
        return tensor.requires_grad_(original.requires_grad)
    if issubclass(type(original), nn.Parameter) and type(tensor) is Tensor:
        parameter = compat.make_subclass(type(original), tensor, original.requires_grad)
    else:
        parameter = nn.Parameter(tensor, original.requires_grad)
    vars(parameter).update(vars(original) | vars(parameter))  # tags that libraries put on weights
    return cast(Tensor, parameter)
