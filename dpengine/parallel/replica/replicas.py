"""The long-lived replicas behind the Engine."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, compress
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from dpengine.parallel.batchnorm.layers import Layer, layers_of
from dpengine.parallel.device import peers
from dpengine.parallel.device.reducer import Reducer
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.functional.replicate import allocate
from dpengine.parallel.replica.clone import ModuleClone
from dpengine.parallel.replica.hazards import hazard_in
from dpengine.parallel.replica.lazy import has_lazy_layers, materialize
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.threads import interpreter
from dpengine.parallel.threads.pool import ReplicaThreadPool

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

_LARGE_MODEL = 4_000_000
_WORTH_A_THREAD = 32  # weights


class Replicas(Generic[M]):
    """A model on each device, with a thread each. Replica 0 is the master itself.

    Unlike those of `replicate`, the other replicas' weights are autograd leaves. Each can so run
    a backward of its own, on its own thread, and keep its gradients until they are summed.
    """

    def __init__(self, master: M, devices: Sequence[torch.device]) -> None:
        self.master = master
        self.devices = tuple(devices)
        self.pool = ReplicaThreadPool()
        self.modules = [master]
        self.tensors: list[Tensor] = []
        """All that the master holds."""
        self.trainable: list[list[Tensor]] = []
        """For each replica, its counterparts of the master's tensors that can have gradients."""
        self.reducer = Reducer([[]])
        self.norms: list[Layer] = []
        self.rnns: list[nn.RNNBase] = []
        """Those of all replicas."""
        self.buffer_holders: list[nn.Module] = []
        self.hazard: str | None = None
        self._clones: Sequence[ModuleClone | None] = [None] * (len(devices) - 1)
        self._snapshot: StructureGuard | None = None
        self._unchecked: dict[int, StructureGuard] = {}
        """Of the other replicas, where they have run since they were last checked."""
        self._copies_changed = self._has_many_weights = False
        self._backup: Rollback | None = None
        self._written: dict[int, Tensor] | None = None
        self._last_cleared: list[Tensor] = []
        peers.check(self.devices)

    def refresh(self, trial_calls: Iterable[Callable[[], object]] = ()) -> None:
        """Give every replica the master's present weights, buffers and settings.

        If the master has lazy layers, `trial_calls` of it are made first.
        """
        self.pool.wait()
        self.check_copies()
        if self._copies_changed or self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = self._backup = None
            # Training can't use tensors that an evaluation made in inference mode.
            with torch.inference_mode(False):
                if has_lazy_layers(self.master):
                    materialize(self.master, trial_calls)
                self._rebuild()
        for alias, original in self._aliases:
            alias.data = original  # `original.data = ...` may have given it new storage
        self._broadcast.run()
        self._unchecked = dict(enumerate(self._copies, start=1))

    def check_copies(self, part: slice = slice(None)) -> None:
        """Notice what running has changed in the other replicas, for the next `refresh` to undo.

        Done while the devices are still busy, this costs a step nothing.
        """
        for index in range(len(self.devices))[part]:
            if (snapshot := self._unchecked.pop(index, None)) and not snapshot.is_current():
                self._copies_changed = True

    def training(self) -> AbstractContextManager[None]:
        """Around many steps. A small model's update gains less from all cores than they cost."""
        weights = [x for x in self.master.parameters() if not nn.parameter.is_lazy(x)]
        is_small = sum(weight.numel() for weight in weights) < _LARGE_MODEL
        return self.pool.caller_as_first(self.devices) if is_small else nullcontext()

    def share(self, job: Callable[[slice], T]) -> list[T]:
        """A `Share` for work on each weight. CPU replicas that hold the cores take part in it."""
        if not self.shares_work:
            return [job(slice(None))]
        count = len(self.devices)
        jobs = [partial(job, slice(index, None, count)) for index in range(count)]
        return self.pool.run(jobs, self.devices)

    @property
    def shares_work(self) -> bool:
        # Most of such work is Python's, which the lock would have them do in turn.
        is_possible = self._has_many_weights and self.pool.caller_is_first
        return is_possible and not interpreter.is_locked()

    def keep_apart(self, written: Iterable[Tensor]) -> None:
        """Name weights that forward writes. From the first call on, the others are shared.

        Replicas on the master's device would race on a shared weight that they write.
        """
        known = (self._written or {}) | {id(weight): weight for weight in written}
        if self._written is None or len(known) > len(self._written):
            self._written = known
            if self.devices[0] in self.devices[1:]:
                self._snapshot = None

    def shares(self, tensor: Tensor) -> bool:
        """Whether replicas on this tensor's device use its storage, and not a copy."""
        is_read_only = self._written is not None and id(tensor) not in self._written
        return is_read_only and isinstance(tensor, nn.Parameter)

    def begin_step(self) -> None:
        """Clear the master's gradients, and back up what forward may write."""
        # A weight that has since been frozen or removed must lose its old gradient too.
        stale = [] if self._last_cleared is self.tensors else self._last_cleared
        for tensor in chain(stale, self.tensors):
            tensor.grad = None
        self._last_cleared = self.tensors
        if self._backup:
            self._backup.take()
        else:
            written = self._written or {}
            self._backup = Rollback(
                x for x in self.tensors if not isinstance(x, nn.Parameter) or id(x) in written
            )

    def undo_step(self, settings_too: bool = False) -> None:
        """Put back the master's tensors as they were at `begin_step`."""
        if self._snapshot:
            self._snapshot.restore(tensors_only=not settings_too)
        if self._backup:
            self._backup.restore()

    def _rebuild(self) -> None:
        graph = ModuleGraph(self.master)
        rows, self._broadcast = allocate(
            graph, self.devices[1:], lambda x, _: self.shares(x), _as_leaf
        )
        clones = [
            ModuleClone(graph, row, earlier)
            for row, earlier in zip(rows, self._clones, strict=True)
        ]
        self._clones = clones
        self.tensors = graph.tensors
        self.modules = [self.master, *(cast(M, clone.model) for clone in clones)]
        # Frozen weights too, since a step may thaw them.
        may_train = [x.requires_grad or isinstance(x, nn.Parameter) for x in graph.tensors]
        self.trainable = [list(compress(row, may_train)) for row in [graph.tensors, *rows]]
        self.reducer = Reducer(self.trainable)
        on_cpu = len(self.devices) > 1 and set(self.devices) == {CPU}
        weights_each = len(graph.tensors) / len(self.devices)
        self._has_many_weights = on_cpu and weights_each >= _WORTH_A_THREAD
        in_lists = [[x, *(clone.copy_of(x) for clone in clones)] for x in graph.modules]
        self.norms = layers_of(self.modules, in_lists)
        self.buffer_holders = [x for x in self.master.modules() if x._buffers]
        self.hazard = hazard_in(graph)
        self._aliases = [
            (tensor, original)
            for row in rows
            for tensor, original in zip(row, graph.tensors, strict=True)
            if tensor.device == original.device and self.shares(original)
        ]
        copies = [value for clone in clones for value in clone.objects]
        rnns = [value for value in copies if isinstance(value, nn.RNNBase)]
        for rnn in rnns:
            rnn.flatten_parameters()  # cuDNN wants them in one block
        self.rnns = [*(x for x in graph.modules if isinstance(x, nn.RNNBase)), *rnns]
        self._copies = [StructureGuard(clone.objects) for clone in clones]
        self._copies_changed = False
        self._snapshot = StructureGuard(graph.private.values())


def _as_leaf(tensor: Tensor, original: Tensor) -> Tensor:
    if not isinstance(original, nn.Parameter):
        return tensor.requires_grad_(original.requires_grad)
    if issubclass(type(original), nn.Parameter) and type(tensor) is Tensor:
        parameter = Tensor._make_subclass(type(original), tensor, original.requires_grad)
    else:
        parameter = nn.Parameter(tensor, original.requires_grad)
    vars(parameter).update(vars(original) | vars(parameter))  # tags that libraries put on weights
    return parameter
