"""A run: everything that lasts from one `fit` to the next, and so goes into a checkpoint."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dpengine.errors import UsageError
from dpengine.log import warn
from dpengine.parallel.threads.generators import Generators, States
from dpengine.training import inference
from dpengine.training.checkpoint import checkpoint_file
from dpengine.training.checkpoint.frozen import FROZEN, FrozenWeights
from dpengine.training.data.cursor import DataCursor
from dpengine.training.guards import guards_for
from dpengine.training.guards.unsaved_state import UnsavedState
from dpengine.training.history import History
from dpengine.training.hook_list import HookList
from dpengine.training.optim.modes import has_modes
from dpengine.training.own_generators import OwnGenerators
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step import TrainStep
from dpengine.training.step_functions import Evaluation, LearnerStep, Step, on_model, with_gradients
from dpengine.training.step_types import UpdatePlan
from dpengine.training.updates import Updates


class Run:
    def __init__(
        self,
        runner: ReplicaRunner,
        plans: Sequence[UpdatePlan],
        hooks: HookList,
        batches_per_step: int | None,
        seed: int | None,
        cuda_graphs: bool,
    ) -> None:
        self.runner = runner
        self.world = runner.world
        self.learner = runner.replicas.master
        self.validation = Evaluation()
        """How the first `Validation` hook evaluates, which is the default."""
        self.stuck_after = 300.0
        """Seconds without progress before the watchdog speaks."""
        self.unsaved = UnsavedState(runner)
        self.updates = Updates(
            [
                TrainStep(runner, x, [*guards_for(runner, x), self.unsaved], cuda_graphs)
                for x in plans
            ]
        )
        self.plans, self.cuda_graphs = plans, cuda_graphs
        self.hooks = hooks
        self._batches_per_step_given = batches_per_step is not None
        self.batches_per_step = batches_per_step or (
            1 if runner.sharder.split else self.world.width
        )
        own_seed = torch.initial_seed() if seed is None else int(seed)
        self.seed, self.identity = self.world.from_main(lambda: (own_seed, uuid.uuid4().hex))
        self.directory: Path | None = None
        """Only in the process that writes."""
        self.step = 0
        self.epoch = 0
        self.batches_taken = 0
        """By all processes, since the Engine was made."""
        self.is_stopping = False
        self.has_begun_epoch = False
        """Whether the hooks have heard of the present epoch's start."""
        self.was_loaded_in_epoch = False
        """Whether only the hooks of the run that saved the checkpoint have."""
        self.own_generators = OwnGenerators()
        self._given_seed = seed
        self.history = History()
        self.frozen = FrozenWeights(self.learner)
        self._generators = Generators(runner.devices)
        self.cursor = DataCursor(self._generators, self.world)
        self._paused_generators: States | None = None
        self._holds_generators = False

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Lend the process's generators to this run, continuing where it last left them."""
        with self._generators.borrowed():
            self._generators.seed(self.seed)
            if self._paused_generators:
                self._generators.restore(self._paused_generators)
            self._holds_generators = True
            try:
                yield
            finally:
                self._holds_generators = False
                self._paused_generators = self._generators.capture()

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Afterwards, the hooks' state, the learning rates and the generators are as before."""
        states = self.hooks.states_of_those_with("on_epoch_start")
        values = {x.optimization: x.optimization.group_values() for x in self.updates}
        with self._generators.borrowed():
            yield
        for hook, state in states:
            hook.load_state_dict(state)
        for optimization, before in values.items():
            now = optimization.group_values()
            optimization.set_group_values({k: x for k, x in before.items() if now.get(k, x) != x})

    def finish_event(self, event: str, state: object) -> None:
        """Call the hooks for something that has happened, and so must count even if one fails."""
        # After an error in one of several processes, a hook could wait for the others in vain.
        call = self.hooks.call_despite_errors if self.world.size == 1 else self.hooks.call
        call(event, state)

    def evaluation_step(self, step: Step | None, gradients: bool | None) -> LearnerStep:
        """The step function to evaluate: `step`, or the `Validation` hook's, or training's."""
        step = step or self.validation.step
        if step is None and self.plans[0].optimization.owns_its_gradients:
            raise UsageError(
                "With updates=, evaluation needs a step function of its own. Pass "
                "hooks=[dp.hooks.Validation(step=function)], or pass step= to evaluate."
            )
        function = self.plans[0].function if step is None else on_model(step)
        gradients = self.validation.gradients if gradients is None else gradients
        return with_gradients(function) if gradients else function

    def evaluate(self, loader: Iterable[Any], function: LearnerStep) -> dict[str, Any]:
        # How often a run is validated must not change how it trains.
        with self._generators.borrowed(), self.world.together(), self.updates.evaluating():
            self._generators.seed(self.seed)
            return inference.evaluate(self.runner, loader, function, self.seed)

    def snapshot(self) -> dict[str, Any]:
        if any(update.is_half_made for update in self.updates):
            raise UsageError(
                "The run failed in the middle of an optimizer's update, so its weights may be half "
                "updated. Continue from the last checkpoint, with resume=True."
            )
        generators = (
            self._generators.capture() if self._holds_generators else self._paused_generators
        )
        contents: dict[str, Any] = {
            "format_version": checkpoint_file.FORMAT_VERSION,
            **{name: part.state_dict() for name, part in self._parts().items()},
            **self.updates.state_dict(),
            "identity": self.identity,
            "step": self.step,
            "epoch": self.epoch,
            "has_begun_epoch": self.has_begun_epoch or self.was_loaded_in_epoch,
            "seed": self.seed,
            "batches_per_step": self.batches_per_step,
            "generators": self.cursor.rewound(generators) if generators else None,
            "replicas_draw": self.runner.behavior("training").draws,
        }
        contents = dict(checkpoint_file.on_host(self.frozen.left_out_of(contents)))
        if any(map(has_modes, self.updates.optimizers)):
            with self.updates.evaluating():
                weights = self.learner.model.named_parameters(remove_duplicate=False)
                trained = {name: x for name, x in weights if x.requires_grad}
                contents["evaluated_model"] = checkpoint_file.on_host(trained)
        return contents

    def load(self, contents: dict[str, Any]) -> None:
        if FROZEN in contents:  # the other processes get the main one's weights later
            self.world.from_main(lambda: self.frozen.require_same(contents))
        self.frozen.note_loading(contents)
        contents = self.frozen.put_back_into(contents)
        self.history = History()  # the one that an earlier fit returned stays as it is
        for name, part in self._parts().items():
            try:
                if name in contents:
                    part.load_state_dict(contents[name])
            except RuntimeError as error:
                raise UsageError(
                    f"The checkpoint doesn't fit this {name}. Build it as it was saved. {error}"
                ) from error
        if self._given_seed not in (None, contents["seed"]):
            warn(
                f"The run goes on with the checkpoint's seed, {contents['seed']}, and not with "
                f"{self._given_seed}. For another seed, start a new run with dp.load_weights."
            )
        self.updates.load_state_dict(contents)
        self.has_begun_epoch = False
        self.was_loaded_in_epoch = contents.get("has_begun_epoch", self.cursor.position > 0)
        self.step, self.epoch, self.seed = contents["step"], contents["epoch"], contents["seed"]
        self.identity = contents["identity"]
        self._paused_generators = contents["generators"]
        self.runner.behavior("training").draws = contents["replicas_draw"]
        if not self._batches_per_step_given:
            self.batches_per_step = contents["batches_per_step"]

    def _parts(self) -> dict[str, Any]:
        return {
            **dict(self.learner.named_children()),  # "model", and "criterion" if it is a module
            "hooks": self.hooks,
            "history": self.history,
            "data": self.cursor,
            "own_generators": self.own_generators,
            "unsaved": self.unsaved,
        }
