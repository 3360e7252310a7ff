"""What to do about steps that are not finite, and about runs that are stuck."""

from collections import Counter
from contextlib import suppress
from typing import Literal

import torch

from dpengine.errors import UsageError, require_positive
from dpengine.log import warn
from dpengine.training.state import State
from dpengine.training.trigger import seconds_in

_MOST_SAVED = 5


class Faults:
    """Decides what happens after a step that is not finite, and warns when the run is stuck.

    It is a default hook, even with `default_hooks=False`. A loss or a gradient that is NaN or
    infinite never reaches the weights. The batches and the weights of the first five such steps are
    saved in the run folder, as faults/step-N.pt.

    Args:
        not_finite: With "skip", such a step is skipped with a warning. With "raise", the first one
            is an error.
        most_in_a_row: With "skip", this many such steps in a row are an error.
        stuck_after: When the run makes no progress for this long, a warning says where it is stuck.
            The run goes on waiting. Give a time, such as "5 min".

    Raises:
        UsageError: An argument is invalid.
        FloatingPointError: During `fit`, as `not_finite` and `most_in_a_row` say.
    """

    def __init__(
        self,
        not_finite: Literal["skip", "raise"] = "skip",
        *,
        most_in_a_row: int = 20,
        stuck_after: str = "5 min",
    ) -> None:
        if not_finite not in ("skip", "raise"):
            raise UsageError(f'not_finite must be "skip" or "raise", not {not_finite!r}.')
        require_positive("most_in_a_row", most_in_a_row)
        self._limit = 1 if not_finite == "raise" else most_in_a_row
        self.stuck_after = seconds_in(stuck_after)

    def on_fit_start(self, state: State) -> None:
        self._in_a_row: Counter[str | None] = Counter()  # by update
        self._saved = 0

    def on_step_end(self, state: State) -> None:
        for name in self._in_a_row.keys() - state.faulty_updates:
            if not state.skipped and (name is None or f"{name}/loss" in state.values):
                del self._in_a_row[name]
        if not state.not_finite:
            return
        self._in_a_row.update(state.faulty_updates)
        where = ", ".join(_described(replica, state) for replica in state.not_finite)
        names = " and ".join(map(repr, filter(None, state.faulty_updates)))
        what = f"The update {names} of step" if names else "Step"
        fault = f"{what} {state.step} is not finite, starting from {where}."
        if (most := max(self._in_a_row.values())) >= self._limit:
            streak = f" That makes {most} in a row." * (self._limit > 1)
            raise FloatingPointError(
                f"{fault}{streak} The weights are unharmed. Check the inputs, or lower the "
                f"learning rate.{self._save(state)}"
            )
        warn(f"{fault} It is skipped.{self._save(state)}")

    def _save(self, state: State) -> str:
        """Save the batches, and return a sentence that names the file."""
        if not state.run_dir or self._saved >= _MOST_SAVED:
            return ""
        self._saved += 1
        path = state.run_dir / "faults" / f"step-{state.step:08}.pt"
        try:
            path.parent.mkdir(exist_ok=True)
            torch.save({"batches": state.batches, "model": state.model.state_dict()}, path)
        except Exception as error:  # a batch can hold anything
            with suppress(OSError):
                path.unlink()
            return f" Its batches could not be saved ({error!r})."
        return f" Its batches and the weights are in {path}."


def _described(replica: int, state: State) -> str:
    here = dict(enumerate(state.devices, state.world.first_replica))
    return f"replica {replica} " + (
        f"on {here[replica]}" if replica in here else "of another process"
    )
