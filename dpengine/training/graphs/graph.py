"""The two graphs of one replica and one batch shape: forward, and backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.parallel.batch.containers import leaves, map_leaves
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.batchnorm.padding import RowCount
from dpengine.parallel.batchnorm.running_stats import Call
from dpengine.parallel.device.packer import PackedGradients, Packer
from dpengine.parallel.device.transfer import copy_all
from dpengine.training.graphs.signature import NotCapturable
from dpengine.training.losses.deferred import Deferred
from dpengine.training.losses.quantity import Quantity, Term
from dpengine.training.losses.report import Report, read_training_output

T = TypeVar("T")


class Replica(NamedTuple):
    """What a capture needs of its replica."""

    device: torch.device
    module: torch.nn.Module
    step: Callable[[Any], Any]
    """The step function on that module, under autocast."""
    packer: Packer
    norm_calls: Callable[[], list[Call]]
    stream: torch.cuda.Stream
    """For capturing, which the default stream can't do."""
    pool: Any
    """The memory that its graphs share. They never run at the same time."""

    def forward(self, batch: Any) -> Report:
        torch.clear_autocast_cache()  # a cast that was made outside the graph would not be replayed
        output = self.step(map_leaves(lambda leaf: leaf, batch))  # it may edit the containers
        report, _ = read_training_output(False, output, Shard(None, 1))
        if any(term.kind == "WholeBatch" for each in report.values() for term in each.terms):
            raise NotCapturable(
                "a dp.WholeBatch loss needs all replicas' outputs between forward and backward"
            )
        return report

    def backward(
        self, losses: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[PackedGradients]:
        torch.autograd.backward(losses, weights)
        return self.packer.pack_aside()


class StepGraph:
    """Making one captures it. The inputs, outputs and gradients then have fixed addresses."""

    def __init__(self, replica: Replica, batch: Any) -> None:
        self._replica, self.replays = replica, 0
        self.batch = map_leaves(_copied, batch)
        self._inputs = _leaves_of(Tensor, self.batch)
        self._row_counts = _leaves_of(RowCount, self.batch)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with self._capturing(self._forward) as self._forward_calls:
            report = replica.forward(self.batch)
        losses = [term.value for term in differentiable_terms(report)]
        if not losses:
            raise NotCapturable("the step gave no loss with a gradient")
        self._weights = [torch.zeros_like(loss) for loss in losses]
        with self._capturing(self._backward) as self._backward_calls:
            self._gradients = replica.backward(losses, self._weights)
        self._is_differentiable = list(map(_is_differentiable, report["loss"].terms))
        self._report = map_report(Tensor.detach, report)  # which lets go of autograd's nodes

    def forward(self, batch: Any) -> Report:
        """Replay on this batch. The report holds copies, which the next replay leaves alone."""
        copy_all(self._inputs, _leaves_of(Tensor, batch))
        if self._row_counts:
            for fixed, given in zip(self._row_counts, _leaves_of(RowCount, batch), strict=True):
                fixed.rows = given.rows
        self._forward.replay()
        self._note(self._forward_calls)
        return map_report(Tensor.clone, self._report)

    def backward(self, weights: Sequence[Tensor]) -> list[PackedGradients]:
        """Replay, with a weight for each of `losses_in`. The next replay overwrites the result."""
        for fixed, given in zip(self._weights, weights, strict=True):
            fixed.copy_(given)
        self._backward.replay()
        self._note(self._backward_calls)
        return self._gradients

    def losses_in(self, report: Report) -> dict[int, Tensor]:
        """The terms that backward starts from, by their places in the loss."""
        terms = enumerate(report["loss"].terms)
        return {place: term.value for place, term in terms if self._is_differentiable[place]}

    def _note(self, calls: list[Call]) -> None:
        """Record BatchNorm calls with this replay's row counts, which the next one overwrites."""
        if self._row_counts:
            calls = [(place, int(rows), momentum) for place, rows, momentum in calls]
        self._replica.norm_calls().extend(calls)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[list[Call]]:
        """Yield a list that afterwards has the BatchNorm calls, which Python noted only once."""
        device, stream, pool = self._replica.device, self._replica.stream, self._replica.pool
        calls, own_calls = self._replica.norm_calls(), list[Call]()
        earlier, generator = len(calls), torch.cuda.default_generators[device.index]
        spare_state = generator.clone_state()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            # In the default mode, a loader's thread that pins memory would spoil the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield own_calls
                graph.capture_end()
            except BaseException:
                # After a failure, torch leaves the generator and the allocator in capture mode.
                with suppress(Exception):
                    graph.capture_end()
                generator.graphsafe_set_state(spare_state)
                compat.end_allocating_to_pool(device, pool)
                raise
        torch.cuda.synchronize(device)  # torch 2.11 sets the generator up on the capturing stream
        own_calls += calls[earlier:]


def differentiable_terms(report: Report) -> list[Term]:
    return list(filter(_is_differentiable, report["loss"].terms)) if report else []


def map_report(function: Callable[[Tensor], Any], report: Report) -> Report:
    def mapped(value: Any) -> Any:
        if isinstance(value, Deferred):  # a Metric's arguments
            args, kwargs = map_leaves(mapped, (value.args, value.kwargs))
            return replace(value, args=args, kwargs=kwargs)
        return function(value) if isinstance(value, Tensor) else value

    return {
        name: Quantity([Term(x.kind, mapped(x.value), mapped(x.count)) for x in q.terms], q.finish)
        for name, q in report.items()
    }


def _is_differentiable(term: Term) -> bool:
    counts = isinstance(term.count, Tensor) or term.count
    return bool(isinstance(term.value, Tensor) and term.value.requires_grad and counts)


def _leaves_of(kind: type[T], batch: Any) -> list[T]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, kind)]


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return RowCount(leaf.rows) if isinstance(leaf, RowCount) else leaf
    return leaf.detach().clone().requires_grad_(leaf.requires_grad)
