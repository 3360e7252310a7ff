"""A run: everything that lasts from one `fit` to the next, and so goes into a checkpoint."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch

from dpengine.errors import UsageError
from dpengine.log import warn
from dpengine.parallel.threads.generators import Generators, States
from dpengine.training import inference
from dpengine.training.checkpoint import checkpoint_file
from dpengine.training.data.cursor import DataCursor
from dpengine.training.guards import guards_for
from dpengine.training.guards.unsaved_state import UnsavedState
from dpengine.training.history import History
from dpengine.training.hook_list import HookList
from dpengine.training.optim.optimization import Optimization
from dpengine.training.own_generators import OwnGenerators
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step import TrainStep
from dpengine.training.step_functions import LearnerStep, Step, on_model


class Run:
    def __init__(
        self,
        runner: ReplicaRunner,
        step_function: LearnerStep,
        optimization: Optimization,
        hooks: HookList,
        batches_per_step: int | None,
        seed: int | None,
        cuda_graphs: bool,
    ) -> None:
        self.runner = runner
        self.world = runner.world
        self.learner = runner.replicas.master
        self.step_function = step_function
        self.validation_step: Step | None = None
        self.stuck_after = 300.0
        """Seconds without progress before the watchdog speaks."""
        self.unsaved = UnsavedState(runner)
        guards = [*guards_for(runner, step_function, optimization), self.unsaved]
        self.train_step = TrainStep(runner, step_function, guards, optimization, cuda_graphs)
        self.cuda_graphs = cuda_graphs
        self.optimization = optimization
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
        self.is_mid_update = False
        """From the optimizers' start until the step is counted. An error leaves it set."""
        self.own_generators = OwnGenerators()
        self._given_seed = seed
        self.history = History()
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

    def finish_event(self, event: str, state: object) -> None:
        """Call the hooks for something that has happened, and so must count even if one fails."""
        # After an error in one of several processes, a hook could wait for the others in vain.
        call = self.hooks.call_despite_errors if self.world.size == 1 else self.hooks.call
        call(event, state)

    def evaluate(self, loader: Iterable[Any], step: Step | None) -> dict[str, Any]:
        # How often a run is validated must not change how it trains.
        with self._generators.borrowed(), self.world.together():
            self._generators.seed(self.seed)
            step = step or self.validation_step
            own_step = self.step_function if step is None else on_model(step)
            return inference.evaluate(self.runner, loader, own_step, self.seed)

    def snapshot(self) -> dict[str, Any]:
        if self.is_mid_update:
            raise UsageError(
                "The run failed in the middle of an optimizer's update, so its weights may be half "
                "updated. Continue from the last checkpoint, with resume=True."
            )
        generators = (
            self._generators.capture() if self._holds_generators else self._paused_generators
        )
        contents = {
            "format_version": checkpoint_file.FORMAT_VERSION,
            **{name: part.state_dict() for name, part in self._parts().items()},
            "identity": self.identity,
            "step": self.step,
            "epoch": self.epoch,
            "seed": self.seed,
            "batches_per_step": self.batches_per_step,
            "generators": self.cursor.rewound(generators) if generators else None,
            "replicas_draw": self.train_step.behavior.draws,
        }
        return cast(dict[str, Any], checkpoint_file.on_host(contents))

    def load(self, contents: dict[str, Any]) -> None:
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
        self.is_mid_update = False
        self.step, self.epoch, self.seed = contents["step"], contents["epoch"], contents["seed"]
        self.identity = contents["identity"]
        self._paused_generators = contents["generators"]
        self.train_step.behavior.draws = contents["replicas_draw"]
        if not self._batches_per_step_given:
            self.batches_per_step = contents["batches_per_step"]

    def _parts(self) -> dict[str, Any]:
        return {
            **dict(self.learner.named_children()),  # "model", and "criterion" if it is a module
            "optimization": self.optimization,
            "loss_scale": self.train_step.loss_scale,
            "hooks": self.hooks,
            "history": self.history,
            "data": self.cursor,
            "own_generators": self.own_generators,
            "unsaved": self.unsaved,
        }
