"""Evaluation and prediction on all replicas."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.containers import map_leaves
from dpengine.parallel.devices import CPU
from dpengine.parallel.gather import gather
from dpengine.parallel.move import move
from dpengine.parallel.scatter import Shard
from dpengine.training.executor import Executor
from dpengine.training.report import Report, report_of, require_scores
from dpengine.training.steps import LearnerStep
from dpengine.training.tally import Tally


def evaluate(executor: Executor, loader: Iterable[Any], step: LearnerStep) -> dict[str, Any]:
    tally = Tally(executor.replicas.devices[0])
    empty = True
    with _evaluating(executor):
        for shards in executor.rounds(loader):
            empty = False
            for report in executor.forward(step, shards, _scores):
                tally.add(report)
            tally.flush()
    if empty:
        raise UsageError(
            "The evaluation loader gave no batches. Check its data set and drop_last, and that "
            "it is not an iterator that has been used up."
        )
    return tally.results()


def predict(executor: Executor, loader: Iterable[Any], step: LearnerStep) -> Iterator[Any]:
    for shards in executor.rounds(loader):
        if not shards:
            raise UsageError("A batch has no samples to split. Leave such batches out.")
        # Entered for each round, so that the caller's modes hold between yields.
        with _evaluating(executor):
            outputs = executor.forward(step, shards, _on_host)
        yield from [gather(outputs, CPU)] if executor.split else outputs


@contextmanager
def _evaluating(executor: Executor) -> Iterator[None]:
    learner = executor.replicas.master
    modes = [(module, module.training) for module in learner.modules()]
    was_training = learner.model.training
    try:
        learner.eval()
        with torch.no_grad():
            executor.replicas.refresh()
            yield
    finally:
        learner.train(was_training)  # an override of train() may do more than set flags
        for module, training in modes:
            module.training = training


def _scores(output: Any, shard: Shard) -> Report:
    if output is None:
        return {}
    report = report_of(output, shard.weight)
    require_scores(report, output)
    return report


def _on_host(output: Any, shard: Shard) -> Any:
    detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
    return move(detached, CPU)
