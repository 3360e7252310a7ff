"""The one object that hooks are given."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from dpengine.training.history import History
from dpengine.training.run import Run
from dpengine.training.signals import Interruption
from dpengine.training.steps import Step


class State:
    """A `fit` in progress, for hooks to read, log to and stop."""

    def __init__(
        self,
        run: Run,
        interruption: Interruption,
        val_loader: Iterable[Any] | None,
        steps_per_epoch: int | None,
        total_steps: int | None,
    ) -> None:
        self._run = run
        self._interruption = interruption
        self.model = run.learner.model
        self.devices = run.executor.replicas.devices
        self.optimizers = run.optimization.optimizers
        self.schedulers = run.optimization.schedulers
        self.run_dir: Path | None = run.directory
        self.val_loader = val_loader
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = total_steps
        """Where the run will end; like `steps_per_epoch`, None if that can't be known."""
        self.values: dict[str, Any] = {}
        """What the latest training step reported, merged over its batches."""
        self.skipped = False
        """Whether the latest step made no update: nothing counted, or it was not finite."""
        self.scores: dict[str, Any] = {}
        """What the latest evaluation reported."""
        self.stopping = False
        self.cleanup = ExitStack()
        """Unwound when `fit` ends, by an error too: the place to close files."""
        self._listeners: list[Callable[[str, float], None]] = []

    @property
    def step(self) -> int:
        """Steps completed in the whole run."""
        return self._run.step

    @property
    def epoch(self) -> int:
        """Epochs completed in the whole run."""
        return self._run.epoch

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or SIGTERM is ending `fit`. Hooks should then skip slow work."""
        return self._interruption.number is not None

    @property
    def history(self) -> History:
        return self._run.history

    def log(self, tag: str, value: float | Tensor) -> None:
        """Record a number at the present step, in the history and on TensorBoard."""
        number = float(value.detach() if isinstance(value, Tensor) else value)
        self.history.record(tag, self.step, number)
        for listener in self._listeners:
            listener(tag, number)

    def log_all(self, prefix: str, values: dict[str, Any]) -> None:
        """Log those values that are numbers, as `prefix/name`."""
        for name, value in values.items():
            if isinstance(value, Real):
                self.log(f"{prefix}/{name}", float(value))

    def listen(self, listener: Callable[[str, float], None]) -> None:
        """Have `listener(tag, value)` called for everything that is logged from now on."""
        self._listeners.append(listener)

    def evaluate(self, loader: Iterable[Any], step: Step | None = None) -> dict[str, Any]:
        """Evaluate now, log the scores under `val/`, and call every hook's `on_evaluation`."""
        self.scores = self._run.evaluate(loader, step)
        self.log_all("val", self.scores)
        self._run.hooks.call("on_evaluation", self)
        return self.scores

    def save(self, path: str | os.PathLike[str]) -> None:
        self._run.save(Path(path))

    def stop(self) -> None:
        """End `fit` normally, once the present step is complete."""
        self.stopping = True
