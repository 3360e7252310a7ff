"""Evaluation and prediction on all replicas."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import detached, move
from dpengine.parallel.batch.predictions import with_samples_marked
from dpengine.parallel.batch.split import Shard, in_batch_order
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.functional.gather import gather
from dpengine.parallel.replica import divergence
from dpengine.parallel.replica.divergence import CounterWatch
from dpengine.training.data.loaders import shared_seed
from dpengine.training.data.sharder import Rounds
from dpengine.training.losses import tokens
from dpengine.training.losses.meters import Meters
from dpengine.training.losses.report import Report, read_evaluation_output
from dpengine.training.recovery import Recovery
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_functions import Learner, LearnerStep

_WATCHED_ROUNDS = 2

Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]
"""One loader, or several by name."""


def by_name(
    loaders: Loaders, scores_of: Callable[[Iterable[Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Each loader's scores, with the loader's name in front if it has one."""
    if not isinstance(loaders, Mapping):
        return scores_of(loaders)
    each = {name: scores_of(loader) for name, loader in loaders.items()}
    return {f"{name}/{key}": x for name, scores in each.items() for key, x in scores.items()}


def evaluate(
    runner: ReplicaRunner, loader: Iterable[Any], step: LearnerStep, seed: int
) -> dict[str, Any]:
    def score(first_shard: int, rounds: Rounds) -> list[Report]:
        with runner.round(step, rounds[0], runner.behavior("evaluation"), (seed, -1, first_shard)):
            reports = runner.forward(read_evaluation_output)
            runner.gather_whole_batch(reports)
            runner.world.exchange("evaluating", None)  # the last moment to hear of a retry
        return reports

    meters, recovery, seen = Meters(runner.devices[0], runner.world), Recovery(runner), 0
    master, counters = runner.replicas.master, list[str]()
    with evaluating(master), _explaining_lack_of_gradients():
        for number, rounds in enumerate(_single_rounds(runner, loader)):
            if not seen:
                runner.sync(step, rounds)
                watch = CounterWatch(master)
            for report in (reports := recovery.run(partial(score, seen), iter([rounds]))):
                meters.add(report)
            if number < _WATCHED_ROUNDS and len(rounds[0]) > 1:
                counters = watch.accumulating()
                _warn_of_unequal_tokens(runner, reports, rounds[0])
            if not seen:
                busy = len(runner.world.own(rounds[0]))
            meters.flush()
            meters.metrics.update()
            seen += len(rounds[0])
        if seen:
            _warn_of_writes(runner, busy, counters)
    if not seen:
        raise UsageError(
            "The evaluation loader gave no batches. Check its data set and drop_last, and that "
            "it is not an iterator that has been used up."
        )
    return meters.results() | meters.scores()


def predict(
    runner: ReplicaRunner, loader: Iterable[Any], step: LearnerStep
) -> Generator[Any, None, None]:
    def outputs(first_shard: int, rounds: Rounds) -> list[Any]:
        (shards,), is_split = rounds, runner.sharder.split
        with runner.round(step, shards, runner.behavior("prediction"), (seed, first_shard)):
            own = runner.forward(lambda output, _: output if is_split else _on_host(output))
        everyones = list(map(iter, world.exchange("predicting", own)))
        each = [next(everyones[shard.process]) for shard in shards]
        if not is_split:
            return each
        return [_on_host(in_batch_order(gather(with_samples_marked(each, shards), CPU), shards))]

    world, recovery, seen = runner.world, Recovery(runner), 0
    # From the caller's generator, so that two calls give a random model's different samples.
    seed = shared_seed(world)
    with world.together():
        world.align(runner.replicas.master)
        for rounds in _single_rounds(runner, loader):
            if not rounds[0]:
                raise UsageError("A batch has no samples to split. Leave such batches out.")
            # Entered for each round, so that the caller's modes hold between yields.
            with evaluating(runner.replicas.master):
                runner.sync(step, rounds)
                results = recovery.run(partial(outputs, seen), iter([rounds]))
                _warn_of_writes(runner, len(world.own(rounds[0])))
            seen += len(rounds[0])
            yield from results


def _warn_of_unequal_tokens(
    runner: ReplicaRunner, reports: Sequence[Report], shards: Sequence[Shard]
) -> None:
    kinds = {term.kind for report in reports if "loss" in report for term in report["loss"].terms}
    own = runner.world.own(shards) if kinds == {"tensor"} else []
    if tokens.are_unequal([float(tokens.token_mark(x.batch)) / x.weight for x in own]):
        runner.warn(tokens.UNEQUAL_TOKENS)


def _warn_of_writes(runner: ReplicaRunner, busy: int, counters: Sequence[str] = ()) -> None:
    """If forward has written since the last `sync`, compare the first `busy` replicas.

    The `counters` have missed the other replicas' samples, even if all replicas agree on them.
    """
    replicas, names = runner.replicas, []
    replicas.check_clones()
    if (written := replicas.written()) or not replicas.clones_are_current:
        # A flag that is set in place may go with a weight that is set through `.data`.
        flags = replicas.compare(busy, suspects=replicas.tensors if written else ())
        names = divergence.flagged(flags, runner.devices[0])
    if names:
        runner.warn(divergence.describe(names))
    elif counters and not runner.has_called_collectives:
        runner.warn(
            f"Evaluation changes {divergence.listed(counters)} in the model, where each replica "
            "sees only its own samples. To count or measure over all of them, return a dp.Sum, "
            "dp.Mean or dp.Metric from the step function."
        )


@contextmanager
def _explaining_lack_of_gradients() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            error.add_note(
                "Evaluation runs without gradients. For a step function that needs them, pass "
                "hooks=[dp.hooks.Validation(gradients=True)], or gradients=True to evaluate."
            )
        raise


def _single_rounds(runner: ReplicaRunner, loader: Iterable[Any]) -> Iterator[Rounds]:
    def batches() -> Iterator[Any]:
        for number, batch in enumerate(runner.sharder.loader(loader)):
            runner.replicas.reducer.distrust_clones()
            if not number:
                runner.world.require_same([batch])
            yield batch

    return ([shards] for shards in runner.sharder.rounds(batches()))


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


def _on_host(output: Any) -> Any:
    return move(detached(output), CPU)
