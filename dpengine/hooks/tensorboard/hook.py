"""Showing a run in TensorBoard."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from dpengine.hooks.tensorboard.vitals import Vitals
from dpengine.training.state import State
from dpengine.training.trigger import Trigger

_VITALS_SECONDS = 2


class TensorBoard:
    """Writes all that is logged to the run folder, with the optimizer's and the devices' state.

    `histograms` is an interval at which to add those of the weights and gradients. With
    `hyperparameters`, the configuration goes to TensorBoard's table for comparing runs.
    """

    def __init__(self, *, histograms: str | None = None, hyperparameters: bool = False) -> None:
        self._histograms = Trigger(histograms) if histograms else None
        self._hyperparameters = hyperparameters
        self._file: Any = None

    def on_fit_start(self, state: State) -> None:
        self._file, self._open_step = None, -1
        if state.run_dir:
            from dpengine.hooks.tensorboard.events import (
                EventFile,  # tensorboardX is slow to import
            )

            # It is created at the first write, so a fit that fails at once leaves the folder free.
            self._file = EventFile(state.run_dir, state.step + 1)
            self._vitals, self._is_introduced = Vitals(state), False
            state.listen(partial(self._write, state))
            state.cleanup.callback(self._file.close)
            state.cleanup.callback(self._close_step, state)

    def on_step_start(self, state: State) -> None:
        self._open_step, self._scalars = state.step + 1, dict[str, float]()

    def on_step_end(self, state: State) -> None:
        if not self._file:
            return
        if self._vitals.age >= _VITALS_SECONDS:
            self._scalars |= self._vitals.read(state)
        self._close_step(state)
        if not self._is_introduced:
            self._is_introduced = True
            text = json.dumps(state.config, indent=2, ensure_ascii=False, default=str)
            self._write(state, "text", {"configuration": text})
        if self._histograms and self._histograms.after_step(state.step):
            self._write_histograms(state)

    def on_epoch_end(self, state: State) -> None:
        if self._file and self._histograms and self._histograms.after_epoch(state.epoch):
            self._write_histograms(state)

    def on_fit_end(self, state: State) -> None:
        if self._file and (vitals := self._vitals.read(state)):
            self._file.add_scalars(vitals, state.step)
        if self._file and self._hyperparameters:
            state.cleanup.callback(self._write_hyperparameters, state)  # after the last validation

    def _close_step(self, state: State) -> None:
        """A step's numbers so far go out as one event."""
        if self._open_step == state.step:
            self._file.add_scalars(self._scalars, state.step)
        self._open_step = -1

    def _write(self, state: State, kind: str, values: Mapping[str, Any]) -> None:
        if kind == "scalars" and self._open_step == state.step:
            self._scalars |= values
        elif kind == "scalars":
            self._file.add_scalars(values, state.step)
        else:
            from dpengine.hooks.tensorboard import summaries

            for tag, value in values.items():
                self._add(getattr(summaries, kind)(tag, value), state)

    def _write_histograms(self, state: State) -> None:
        for name, weight in state.model.named_parameters():
            both = {f"weights/{name}": weight, f"gradients/{name}": weight.grad}
            self._write(state, "histogram", {tag: x for tag, x in both.items() if x is not None})

    def _write_hyperparameters(self, state: State) -> None:
        from dpengine.hooks.tensorboard import summaries

        scores = [tag for tag in state.history if tag.count("/") == _depth(state, tag)]
        optimizer = state.config["optimizers"][0]
        shown = {
            k: x for k, x in state.config.items() if k not in ("optimizers", "hooks", "versions")
        }
        self._add(summaries.hyperparameters({**shown, "optimizer": optimizer}, scores), state)

    def _add(self, messages: Iterable[Any], state: State) -> None:
        for message in messages:
            self._file.add(message, state.step)


def _depth(state: State, tag: str) -> int:
    """The slashes in the main scores of this tag's group. One per class, say, has more."""
    group = tag.partition("/")[0]
    has_names = {"train": "updates" in state.config, "val": isinstance(state.val_loader, Mapping)}
    return -1 if group == "vitals" else 1 + has_names.get(group, False)
