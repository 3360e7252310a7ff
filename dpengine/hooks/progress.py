"""Showing how a run is going."""

import sys
import time
from numbers import Real

from tqdm import tqdm

from dpengine.log import is_printing, logger, terminal
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class Progress:
    """Shows a progress bar with the loss, the speed and the time left.

    It is a default hook. It also prints the scores of each validation.

    Args:
        every: The interval at which a plain line is printed in place of the bar. That happens when
            standard error is not a terminal or a notebook.

    Raises:
        UsageError: `every` is not an interval.
    """

    def __init__(self, every: str = "15 s") -> None:
        self._trigger = Trigger(every)

    def on_fit_start(self, state: State) -> None:
        self._trigger.start()
        self._started = time.monotonic()
        self._first_step = self._printed_step = state.step
        self._losses: dict[str, float] = {}
        # The updates that are not due in a step keep their latest loss.
        self._names = [f"{name}/loss" for name in state.config.get("updates", ())] or ["loss"]
        self._plain = not (is_printing() and (terminal.isatty() or "ipykernel" in sys.modules))
        self._bar = state.cleanup.enter_context(
            tqdm(
                total=state.total_steps,
                initial=state.step,
                unit="step",
                file=terminal,
                dynamic_ncols=True,
                disable=self._plain,
            )
        )

    def on_step_end(self, state: State) -> None:
        self._losses |= {name: state.values[name] for name in self._names if name in state.values}
        if not self._plain:
            self._bar.set_description_str(f"epoch {state.epoch + 1}", refresh=False)
            self._bar.set_postfix_str(self._described_losses(), refresh=False)
            self._bar.update()
        elif self._trigger.after_step(state.step) or state.step == self._first_step + 1:
            self._print_line(state)

    def on_epoch_end(self, state: State) -> None:
        if self._trigger.after_epoch(state.epoch):
            self._print_line(state)

    def on_evaluation(self, state: State) -> None:
        # Nested scores, such as one per class, would not fit on a line.
        numbers = {name: score for name, score in state.scores.items() if isinstance(score, Real)}
        depth = min((name.count("/") for name in numbers), default=0)
        shown = [name for name in numbers if name.count("/") == depth]
        scores = ", ".join(f"{name} {numbers[name]:.4g}" for name in shown)
        logger.info(f"Validation at step {state.step}: {scores}")

    def on_fit_end(self, state: State) -> None:
        self._print_line(state)

    def _described_losses(self) -> str:
        return ", ".join(f"{name} {loss:.4g}" for name, loss in self._losses.items())

    def _print_line(self, state: State) -> None:
        if not self._plain or self._printed_step == state.step:
            return
        self._printed_step = state.step
        rate = (state.step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        parts = [f"step {state.step}", self._described_losses(), f"{rate:.2f} steps/s"]
        if state.total_steps is not None:
            left = max(0, state.total_steps - state.step) / rate
            parts[0] += f"/{state.total_steps}"
            parts.append(f"{tqdm.format_interval(left)} left")
        logger.info(", ".join(filter(None, parts)))
