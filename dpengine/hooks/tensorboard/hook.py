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
    """Writes everything that is logged to the run folder, for TensorBoard.

    It is a default hook. It adds the run's speed, and the load and the memory of each device. If a
    validation has detailed scores, such as one for each class, its main scores are repeated under
    `overview/`, which TensorBoard shows first.

    Args:
        histograms: The interval at which to add histograms of the weights and the gradients, such
            as "500 steps". By default there are none.
        hyperparameters: Also write the run's settings to TensorBoard's table for comparing runs.

    Raises:
        UsageError: `histograms` is not an interval.
    """

    def __init__(self, *, histograms: str | None = None, hyperparameters: bool = False) -> None:
        self._histograms = Trigger(histograms) if histograms else None
        self._hyperparameters = hyperparameters
        self._file: Any = None

    def on_fit_start(self, state: State) -> None:
        self._file, self._open_step = None, -1
        if state.run_dir:
            # The clock starts before the import, whose time the first reading counts as a hook's.
            self._vitals, self._is_introduced = Vitals(state), False
            from dpengine.hooks.tensorboard.events import (
                EventFile,  # tensorboardX is slow to import
            )

            # It is created at the first write, so a fit that fails at once leaves the folder free.
            self._file = EventFile(state.run_dir, state.step + 1)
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
            config = json.loads(json.dumps(state.config, default=str))
            self._write(state, "text", {"configuration": _setting_a_line(config)})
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
        """Write the numbers that this step has logged so far, as one event."""
        if self._open_step == state.step:
            self._file.add_scalars(self._scalars, state.step)
        self._open_step = -1

    def _write(self, state: State, kind: str, values: Mapping[str, Any]) -> None:
        if kind == "scalars" and self._open_step == state.step:
            self._scalars |= _with_overview(values)
        elif kind == "scalars":
            self._file.add_scalars(_with_overview(values), state.step)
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


def _with_overview(values: Mapping[str, float]) -> Mapping[str, float]:
    """Adds copies of a validation's main scores, if detailed ones would bury them.

    TensorBoard groups by a tag's first part, sorts by name, and opens only the first two groups.
    """
    depths = {tag: tag.count("/") for tag in values if tag.startswith("val/")}
    if len(set(depths.values())) < 2:
        return values
    least = min(depths.values())
    return {**values, **{f"overview/{tag}": values[tag] for tag in depths if depths[tag] == least}}


def _setting_a_line(value: Any, indent: str = "") -> str:
    """JSON in which a list takes one line, unless it holds settings of its own."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [
            f"{inner}{_setting_a_line(k)}: {_setting_a_line(x, inner)}" for k, x in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list):
        return "[" + ", ".join(_setting_a_line(each, indent) for each in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _depth(state: State, tag: str) -> int:
    """The slashes in the main scores of this tag's group. One per class, say, has more."""
    group = tag.partition("/")[0]
    has_names = {"train": "updates" in state.config, "val": isinstance(state.val_loader, Mapping)}
    return -1 if group == "vitals" else 1 + has_names.get(group, False)
