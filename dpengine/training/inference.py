"""Evaluation and prediction on all replicas."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import detached, move
from dpengine.parallel.batch.split import Shard, in_batch_order
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.functional.gather import gather
from dpengine.training.data.loaders import shared_seed
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.report import Report, report_of, require_scores
from dpengine.training.round import Round, until_settled
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import Learner, LearnerStep

T = TypeVar("T")


def evaluate(
    runner: ReplicaRunner, loader: Iterable[Any], step: LearnerStep, seed: int
) -> dict[str, Any]:
    def score(round_: Round) -> list[Report]:
        reports = round_.forward(_scores)
        round_.gather(reports)
        runner.world.exchange("evaluating", None)  # the last moment to hear of a rerun
        return reports

    meters, seen = Meters(runner.replicas.devices[0], runner.world), 0
    with evaluating(runner.replicas.master):
        for shards in runner.rounds(_batches(runner, loader)):
            if not seen:
                runner.refresh(step, shards)
            for report in _run(runner, step, shards, "evaluation", (seed, -1, seen), score):
                meters.add(report)
            meters.flush()
            meters.metrics.update()
            seen += len(shards)
    if not seen:
        raise UsageError(
            "The evaluation loader gave no batches. Check its data set and drop_last, and that "
            "it is not an iterator that has been used up."
        )
    return meters.results() | meters.scores()


def predict(
    runner: ReplicaRunner, loader: Iterable[Any], step: LearnerStep
) -> Generator[Any, None, None]:
    def outputs(round_: Round) -> list[Any]:
        own = round_.forward(lambda output, _: output if runner.split else _on_host(output))
        everyones = list(map(iter, world.exchange("predicting", own)))
        each = [next(everyones[shard.process]) for shard in round_.all_shards]
        if not runner.split:
            return each
        return [_on_host(in_batch_order(gather(each, CPU), round_.all_shards))]

    # From the caller's generator, so that two calls give a random model's different samples.
    world = runner.world
    seed, seen = shared_seed(world), 0
    with world.together():
        world.align(runner.replicas.master)
        for shards in runner.rounds(_batches(runner, loader)):
            if not shards:
                raise UsageError("A batch has no samples to split. Leave such batches out.")
            # Entered for each round, so that the caller's modes hold between yields.
            with evaluating(runner.replicas.master):
                runner.refresh(step, shards)
                results = _run(runner, step, shards, "prediction", (seed, seen), outputs)
            seen += len(shards)
            yield from results


def _batches(runner: ReplicaRunner, loader: Iterable[Any]) -> Iterator[Any]:
    for number, batch in enumerate(runner.deal(loader)):
        if not number:
            runner.world.require_same([batch])
        yield batch


def _run(
    runner: ReplicaRunner,
    step: LearnerStep,
    shards: Sequence[Shard],
    activity: str,
    place: Sequence[int],
    work: Callable[[Round], T],
) -> T:
    def attempt() -> T:
        with runner.round(step, shards, runner.behavior(activity), place) as round_:
            return work(round_)

    return until_settled(attempt, runner.world)


@contextmanager
def evaluating(learner: Learner) -> Iterator[None]:
    modes = [(module, module.training) for module in learner.modules()]
    was_training = learner.model.training
    try:
        learner.eval()
        with torch.no_grad():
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


def _on_host(output: Any) -> Any:
    return move(detached(output), CPU)
