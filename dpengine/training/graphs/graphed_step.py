"""A step function that replays CUDA graphs where it can, and decides when to capture them."""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from traceback import extract_tb
from typing import Any

import torch
from torch import Tensor

from dpengine.log import logger, warn
from dpengine.parallel.batch.move import cloned
from dpengine.parallel.device import memory
from dpengine.parallel.device.reducer import Reducer
from dpengine.parallel.replica.module_graph import ModuleGraph
from dpengine.parallel.replica.structure_guard import StructureGuard
from dpengine.parallel.threads.rendezvous import Rendezvous, current_member
from dpengine.parallel.threads.serial import RetryStep, is_debugging
from dpengine.training.forward_state import ForwardState
from dpengine.training.graphs import verification
from dpengine.training.graphs.graph import Replica, StepGraph
from dpengine.training.graphs.signature import (
    NotCapturable,
    Signature,
    first_difference,
    signature_of,
)
from dpengine.training.losses.quantity import Quantity
from dpengine.training.losses.report import Report
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import Learner, LearnerStep, PreparedStep, standing_for

MOST_GRAPHS = 8
"""For each replica. Batches of further shapes run eagerly."""
_REMEMBERED = 16  # batches; a shape is captured when it comes twice among them
_MOST_WASTED_CAPTURES = 4
_WORTHWHILE_REPLAYS = 4


def _is_check_due(replays: int) -> bool:
    return replays == 64 or (replays > 0 and replays % 1024 == 0)


class _ReplicaGraphs:
    """One replica's graphs, by the signature of the batch."""

    def __init__(self) -> None:
        self.graphs: dict[Signature, StepGraph] = {}
        self.recent: deque[Signature] = deque(maxlen=_REMEMBERED)
        self.wanted: dict[Signature, Any] = {}
        """Sample batches, for graphs to capture or to check again before the next step.

        They are copies, because the step may edit its own.
        """
        self.misses = 0
        self.replica: Replica | None = None
        self.tensors: list[Tensor] = []
        self.addresses: list[int] = []


class GraphedStep:
    """Stands in for a step function. A batch whose shape has no graph runs eagerly.

    A replay returns what the step would report. Its loss terms lead to one autograd node, whose
    backward replays the second graph. So the rest of the Engine treats both kinds alike.
    """

    def __init__(
        self,
        runner: ReplicaRunner,
        reducer: Reducer,
        step: LearnerStep,
        state: ForwardState,
        is_on: bool,
    ) -> None:
        self._runner, self._replicas, self._state = runner, runner.replicas, state
        self._reducer, self._eager_function = reducer, step
        self._step = step.step if isinstance(step, PreparedStep) else step
        self._own = [_ReplicaGraphs() for _ in runner.devices]
        self._model: tuple[int, object, StructureGuard] | None = None
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._wasted_captures = 0
        self._has_run_eagerly = True  # on any replica, in the present or the last step
        self._is_off, self._skips_a_step = not is_on, False
        self._said: set[str] = set()
        reducer.uses_buckets |= is_on

    @property
    def has_graphs(self) -> bool:
        return self._model is not None

    def step(self, keep_outputs: bool) -> AbstractContextManager[LearnerStep]:
        """Around a step. It captures what the last one asked for, and gives the function to run."""
        is_eager, self._skips_a_step = self._skips_a_step or keep_outputs, False
        if not is_eager and not self._is_off and self._is_usable():
            self._drop_if_model_changed()
            if not self._is_off and any(own.wanted for own in self._own):
                self._capture_wanted()
            if not self._is_off:
                return self._replaying()
        return nullcontext(self._eager_function)

    @contextmanager
    def _replaying(self) -> Iterator[LearnerStep]:
        function = standing_for(self._step, lambda learner, batch: self._run(learner, batch))
        if isinstance(self._eager_function, PreparedStep):
            function = PreparedStep(self._eager_function.prepare, function)
        # A `prepare` may wait for its GPU, and may change its replica.
        self._runner.expects_replays = not (
            self._has_run_eagerly or isinstance(function, PreparedStep)
        )
        self._has_run_eagerly = False
        try:
            yield function
            if self._runner.expects_replays and not self._has_run_eagerly:
                self._replicas.clones_have_run = False
        except Exception as error:
            if not (memory.is_exhausted(error) and self.has_graphs):
                raise
            self._turn_off("the graphs leave too little memory")
            raise RetryStep("memory ran out beside the CUDA graphs") from None
        finally:
            self._runner.expects_replays = False
            if self._is_off:
                self.release()

    def release(self) -> None:
        """Free the graphs and their memory."""
        self._own, self._model = [_ReplicaGraphs() for _ in self._own], None
        self._has_run_eagerly = True
        for packer in self._reducer.packers:
            packer.free_fixed_buffers()

    def _is_usable(self) -> bool:
        if is_debugging() or torch.is_anomaly_enabled():
            return False
        runner = self._runner
        synced = runner.sync_bn.layers_to_sync(self._replicas.norms, runner.world.width)
        if layer := next((x for x in synced if x.uses_batch_statistics), None):
            self._say(f"{layer.name} is a synced BatchNorm, which needs a collective")
        elif self._replicas.hazard:
            self._say(self._replicas.hazard)
        elif not any(device.type == "cuda" for device in runner.devices):
            self._say("no device is a CUDA GPU")
        else:
            return True
        return False

    def _drop_if_model_changed(self) -> None:
        """Evaluation changes the modes and puts them back, after which the graphs still hold."""
        if not self._model:
            return
        version, packers, structure = self._model
        is_same = packers is self._reducer.packers and (
            version == self._replicas.version or structure.matches(self._replicas.structure())
        )
        if is_same and all(own.addresses == _addresses(own.tensors) for own in self._own):
            self._model = (self._replicas.version, packers, structure)
            return
        replays = max((x.replays for own in self._own for x in own.graphs.values()), default=0)
        self._wasted_captures = 0 if replays >= _WORTHWHILE_REPLAYS else self._wasted_captures + 1
        if self._wasted_captures == _MOST_WASTED_CAPTURES:
            self._turn_off(
                "the model changes every few steps. Keep a value that changes in a buffer, and "
                "edit that in place"
            )
        self.release()

    def _capture_wanted(self) -> None:
        replicas, self._has_run_eagerly = self._replicas, True
        self._model = (replicas.version, self._reducer.packers, replicas.structure())
        gc.collect()  # freeing an old graph in the middle of a capture would spoil it
        memory.release(replicas.devices)
        jobs = [partial(self._capture, index) for index in range(len(self._own))]
        try:
            with torch.autograd.set_multithreading_enabled(False):
                replicas.pool.run(jobs, replicas.devices, Rendezvous(len(jobs), is_serial=True))
        except NotCapturable as error:
            self._turn_off(str(error))
        except Exception as error:
            line = verification.describe_line(extract_tb(error.__traceback__))
            self._turn_off(f"capturing it failed ({str(error).splitlines()[:1]}) here:\n{line}")
        if self._is_off:
            self.release()
        memory.release(replicas.devices)

    def _capture(self, index: int) -> None:
        own = self._own[index]
        while own.wanted and not self._is_off:
            signature, batch = own.wanted.popitem()
            own.replica = own.replica or self._describe(index)
            trial = verification.Trial(own.replica, batch)
            if not verification.is_finite(expected := trial.eager()):
                continue  # there is nothing to compare with, so wait for another batch
            graph = own.graphs.get(signature) or trial.capture()
            actual, dtype = trial.replay(graph), self._runner.precision.dtype
            if part := verification.first_mismatch(expected, actual, dtype):
                self._is_off = True
                warn(
                    f"A replay of the step's CUDA graph gave another {part} than an eager run, so "
                    "the step runs eagerly from now on. A replay can't see changes in Python "
                    "values outside the model, such as a global. Keep those in a buffer."
                )
            own.graphs[signature] = graph

    def _describe(self, index: int) -> Replica:
        own, module = self._own[index], self._replicas.modules[index]
        device = self._replicas.devices[index]
        own.tensors = [x for x in ModuleGraph(module).tensors if x.layout == torch.strided]
        own.addresses = _addresses(own.tensors)
        return Replica(
            device,
            module,
            partial(self._runner.call, self._step, index),
            self._reducer.packers[index],
            partial(self._state.norm_calls, index),
            torch.cuda.Stream(device),
            torch.cuda.graph_pool_handle(),
        )

    def _run(self, learner: Learner, batch: Any) -> Any:
        """Run the step on a replica's thread, by replaying a graph if there is one."""
        member = current_member()
        assert member is not None
        if self._replicas.devices[member.replica].type == "cuda":
            try:
                if graph := self._find(self._own[member.replica], batch):
                    return self._replay(member.replica, graph, batch)
            except NotCapturable as error:
                self._turn_off(str(error))
        self._has_run_eagerly = True
        return self._step(learner, batch)

    def _find(self, own: _ReplicaGraphs, batch: Any) -> StepGraph | None:
        signature = signature_of(batch)
        if graph := own.graphs.get(signature):
            own.misses, graph.replays = 0, graph.replays + 1
            if _is_check_due(graph.replays):
                own.wanted[signature] = cloned(batch)
            return graph
        has_room = len(own.graphs.keys() | own.wanted.keys()) < MOST_GRAPHS
        if signature in own.recent and has_room:
            own.wanted[signature] = cloned(batch)
        elif own.misses == _REMEMBERED:
            part = first_difference(signature, own.recent[-1]) or "the batch"
            self._say(
                f"{part} keeps changing, and a graph serves only one shape or value of it. Pad "
                f"batches to at most {MOST_GRAPHS} shapes, or change them with dp.PreparedStep"
            )
        own.misses = 0 if signature in own.wanted else own.misses + 1
        own.recent.append(signature)
        return None

    def _replay(self, replica: int, graph: StepGraph, batch: Any) -> Report:
        report = graph.forward(batch)
        losses, terms = graph.losses_in(report), list(report["loss"].terms)
        backward = partial(self._backward, replica, graph)
        linked = _Backward.apply(self._anchor, backward, list(losses.values()))  # type: ignore[no-untyped-call]
        for place, value in zip(losses, linked, strict=True):
            terms[place] = terms[place]._replace(value=value)
        return report | {"loss": Quantity(terms)}

    def _backward(self, replica: int, graph: StepGraph, weights: list[Any]) -> None:
        if any(weight is None for weight in weights):  # the graph can't leave a term out
            self._skips_a_step = True
            raise RetryStep("a term of the loss has a count of 0")
        for bucket, flat, places in graph.backward(weights):
            bucket.add_flat(replica, flat, places)

    def _turn_off(self, reason: str) -> None:
        if not self._is_off:
            self._is_off = True
            self._say(reason)

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logger.info(f"The step runs eagerly, without CUDA graphs, because {reason}")


class _Backward(torch.autograd.Function):
    """Makes a replay's losses differentiable. The anchor is only there to require a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, replay: Any, losses: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.replay = replay
        return tuple(losses)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> tuple[None, None, None]:
        ctx.replay(list(weights))
        return None, None, None


def _addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
