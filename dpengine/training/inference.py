"""Evaluation and prediction on all replicas."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from dpengine.errors import UsageError
from dpengine.parallel.devices import CPU
from dpengine.parallel.gather import gather
from dpengine.parallel.move import detached, move
from dpengine.parallel.scatter import Shard, in_batch_order
from dpengine.training.executor import Executor
from dpengine.training.loaders import shared_seed
from dpengine.training.report import Report, report_of, require_scores
from dpengine.training.round import Round, until_settled
from dpengine.training.steps import Learner, LearnerStep
from dpengine.training.tally import Tally

T = TypeVar("T")


def evaluate(
    executor: Executor, loader: Iterable[Any], step: LearnerStep, seed: int
) -> dict[str, Any]:
    def score(round_: Round) -> list[Report]:
        reports = round_.forward(_scores)
        round_.gather(reports)
        executor.team.exchange("evaluating", None)  # the last moment to hear of a rerun
        return reports

    tally, seen = Tally(executor.replicas.devices[0], executor.team), 0
    with evaluating(executor.replicas.master):
        for shards in executor.rounds(_batches(executor, loader)):
            if not seen:
                executor.refresh(step, shards)
            for report in _run(executor, step, shards, "evaluation", (seed, -1, seen), score):
                tally.add(report)
            tally.flush()
            tally.metrics.update()
            seen += len(shards)
    if not seen:
        raise UsageError(
            "The evaluation loader gave no batches. Check its data set and drop_last, and that "
            "it is not an iterator that has been used up."
        )
    return tally.results() | tally.scores()


def predict(
    executor: Executor, loader: Iterable[Any], step: LearnerStep
) -> Generator[Any, None, None]:
    def outputs(round_: Round) -> list[Any]:
        own = round_.forward(lambda output, _: output if executor.split else _on_host(output))
        everyones = list(map(iter, team.exchange("predicting", own)))
        each = [next(everyones[shard.process]) for shard in round_.all_shards]
        if not executor.split:
            return each
        return [_on_host(in_batch_order(gather(each, CPU), round_.all_shards))]

    # From the caller's generator, so that two calls give a random model's different samples.
    team = executor.team
    seed, seen = shared_seed(team), 0
    with team.together():
        team.align(executor.replicas.master)
        for shards in executor.rounds(_batches(executor, loader)):
            if not shards:
                raise UsageError("A batch has no samples to split. Leave such batches out.")
            # Entered for each round, so that the caller's modes hold between yields.
            with evaluating(executor.replicas.master):
                executor.refresh(step, shards)
                results = _run(executor, step, shards, "prediction", (seed, seen), outputs)
            seen += len(shards)
            yield from results


def _batches(executor: Executor, loader: Iterable[Any]) -> Iterator[Any]:
    for number, batch in enumerate(executor.deal(loader)):
        if not number:
            executor.team.require_same([batch])
        yield batch


def _run(
    executor: Executor,
    step: LearnerStep,
    shards: Sequence[Shard],
    activity: str,
    place: Sequence[int],
    work: Callable[[Round], T],
) -> T:
    def attempt() -> T:
        with executor.round(step, shards, executor.habits(activity), place) as round_:
            return work(round_)

    return until_settled(attempt, executor.team)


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
