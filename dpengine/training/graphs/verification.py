"""Trying a step eagerly before it is captured, and comparing a replay with that."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import FrameSummary, extract_stack
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import cloned
from dpengine.parallel.collectives.refusal import Refusal
from dpengine.parallel.device.packer import PackedGradients
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.rollback import Rollback
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.threads.generators import Generators, same_states
from dpengine.parallel.threads.rendezvous import current_member
from dpengine.training.graphs.graph import Replica, StepGraph, differentiable_terms
from dpengine.training.graphs.signature import NotCapturable
from dpengine.training.losses.deferred import Deferred
from dpengine.training.losses.report import Report

Outcome = dict[str, list[Any]]
"""All that a forward and backward produced: reported values, gradients and the model's state."""

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), warnings.__file__)


class Trial:
    """Runs a step on one batch in several ways, from the same state, and leaves no trace."""

    def __init__(self, replica: Replica, batch: Any) -> None:
        self._replica, self._batch = replica, cloned(batch)
        self._model = ModuleGraph(replica.module)
        self._structure = StructureGuard(self._model.private.values())
        self._rollback = Rollback(self._model.tensors, self._structure)
        if here := current_member():  # a graph can't wait for the other replicas
            here.rendezvous.collectives = Refusal(NotCapturable)

    def eager(self) -> Outcome:
        """Run the step eagerly on the capturing stream, so libraries set up workspaces for it."""
        replica, host = self._replica, Generators([])
        addresses = self._addresses()
        torch.cuda.synchronize(replica.device)
        with self._undone(), torch.cuda.stream(replica.stream):
            states = host.capture()
            with _noting_waits() as waits:
                report = replica.forward(cloned(self._batch))
                losses = [term.value for term in differentiable_terms(report)]
                outcome = self._outcome(report, replica.backward(losses, _weights(losses)))
            torch.cuda.synchronize(replica.device)
            if waits:
                raise NotCapturable(f"this line waits for the GPU:\n{waits[0]}")
            if not same_states(states, host.capture()):
                raise NotCapturable("the step draws random numbers on the CPU")
            if not self._structure.is_current():
                raise NotCapturable(f"forward assigns to {self._changed_object()}")
            if addresses != self._addresses():
                raise NotCapturable("forward moves a weight or a buffer to other memory")
            if any(x.grad is not None for x in self._model.tensors if x.is_leaf):
                raise NotCapturable("a gradient is sparse, or belongs to a tensor with gaps")
        return outcome

    def capture(self) -> StepGraph:
        with self._undone():
            return StepGraph(self._replica, self._batch)

    def replay(self, graph: StepGraph) -> Outcome:
        with self._undone():
            report = graph.forward(self._batch)
            weights = _weights(list(graph.losses_in(report).values()))
            return self._outcome(report, graph.backward(weights))

    @contextmanager
    def _undone(self) -> Iterator[None]:
        generators, calls = Generators([self._replica.device]), self._replica.norm_calls()
        earlier = len(calls)
        try:
            with generators.borrowed():
                generators.seed(0)
                yield
        finally:
            torch.cuda.synchronize(self._replica.device)
            self._rollback.restore(settings_too=not self._structure.is_current())
            del calls[earlier:]
            for tensor in self._model.tensors:
                if tensor.is_leaf:
                    tensor.grad = None

    def _outcome(self, report: Report, gradients: Sequence[PackedGradients]) -> Outcome:
        outcome = {
            repr(name): [_parts(term.value) for term in quantity.terms]
            + [term.count for term in quantity.terms]
            for name, quantity in report.items()
        }
        outcome["gradient"] = [(each.flat, each.places) for each in gradients]
        state = (x for x, _ in self._rollback)
        outcome["model's state"] = [x for x in state if not isinstance(x, torch.nn.Parameter)]
        return {name: list(map(_kept, leaves(values))) for name, values in outcome.items()}

    def _addresses(self) -> list[int]:
        return [x.data_ptr() for x in self._model.tensors if x.layout == torch.strided]

    def _changed_object(self) -> str:
        changed = self._structure.changed_objects(settings_only=False) or []
        modules = dict(self._replica.module.named_modules())
        names = (name for name, x in modules.items() if any(x is each for each in changed))
        return f"an attribute of {next(names, 'the model')}, which a replay would not do"


def is_finite(outcome: Outcome) -> bool:
    return all(x.isfinite().all() for x in outcome["gradient"] if isinstance(x, Tensor))


def first_mismatch(expected: Outcome, actual: Outcome, dtype: torch.dtype | None) -> str | None:
    """The name of a part that differs by more than rounding. `dtype` is autocast's."""
    for name in {**expected, **actual}:
        ours, theirs = expected.get(name, []), actual.get(name, [])
        if len(ours) != len(theirs) or not all(map(_agree, ours, theirs, [dtype] * len(ours))):
            return name
    return None


def describe_line(frames: Sequence[FrameSummary]) -> str:
    """The innermost line that is the user's own."""
    frame = next((x for x in frames[::-1] if not x.filename.startswith(_LIBRARIES)), frames[-1])
    if frame.filename == threading.__file__:  # the whole step is made of library code
        frame = next(x for x in frames[::-1] if x.filename not in (warnings.__file__, __file__))
    return f"  {frame.filename}:{frame.lineno}: {frame.line}"


def _agree(one: Any, other: Any, dtype: torch.dtype | None) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and repr(one) == repr(other)
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    # Atomics add in any order. Half of the digits is far more than that, and far less than a fault.
    tolerance = max(torch.finfo(each).eps for each in (one.dtype, dtype or one.dtype)) ** 0.5
    wide = torch.complex128 if one.is_complex() else torch.float64
    one, other = (x.to(wide).nan_to_num(0, 0, 0) for x in (one, other))
    return bool((one - other).norm() <= tolerance * one.norm())


def _weights(losses: Sequence[Tensor]) -> list[Tensor]:
    """A different weight for each term, so that a mix-up of terms shows."""
    return [torch.full_like(loss, 1 / (2 + place)) for place, loss in enumerate(losses)]


def _parts(value: Any) -> Any:
    return (value.args, value.kwargs) if isinstance(value, Deferred) else value


def _kept(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


@contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """List this thread's lines that wait for a GPU. In a capture, they would break the stream."""
    lines: list[str] = []
    thread, mode = threading.current_thread(), torch.cuda.get_sync_debug_mode()

    def note(message: object, *_: object) -> None:
        if "synchronizing CUDA" in str(message) and threading.current_thread() is thread:
            lines.append(describe_line(extract_stack()))

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode(mode)
