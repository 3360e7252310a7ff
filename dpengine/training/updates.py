"""A run's updates, and how far the present step has come through them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

from torch.optim import Optimizer

from dpengine.errors import UsageError
from dpengine.training.optim import modes
from dpengine.training.step import TrainStep
from dpengine.training.step_types import StepResult


class Updates:
    """One `TrainStep` for each `dp.Update`, or a single one for the Engine's own arguments."""

    def __init__(self, updates: Sequence[TrainStep]) -> None:
        self._all = updates
        self.next = 0
        """The position of the next update. It is 0 between steps, unless an update has failed."""
        self.values: dict[str, Any] = {}
        """What the present step's updates have reported, with their names in front."""
        self.vitals: dict[str, float] = {}
        """Their learning rates, gradient norms and loss scales."""
        self.has_updated = False
        """Whether any of them has changed the weights."""
        self.is_training = False
        self._is_evaluating = False
        self._loaded_names = self._names()

    def __iter__(self) -> Iterator[TrainStep]:
        return iter(self._all)

    @property
    def optimizers(self) -> list[Optimizer]:
        """All optimizers, each listed once, although updates may share one."""
        return list({id(x): x for each in self for x in each.optimization.optimizers}.values())

    def due(self, step: int) -> list[TrainStep]:
        """The updates that step number `step`, counted from 1, has yet to make."""
        return [update for update in self._all[self.next :] if step % update.every == 0]

    def has_passed(self, update: TrainStep) -> bool:
        return self.next > self._all.index(update)

    def record(self, update: TrainStep, result: StepResult) -> None:
        """Count an update as made, even if it was skipped."""
        vitals = update.optimization.rates()
        if is_made := result.is_usable:
            vitals["grad_norm"] = result.grad_norm
        if result.loss_scale != 1:
            vitals["loss_scale"] = result.loss_scale
        self.values |= update.tagged(result.values)
        self.vitals |= update.tagged(vitals)
        self.has_updated |= is_made
        self.next, update.is_half_made = self._all.index(update) + 1, False

    def end_step(self) -> None:
        self.next, self.values, self.vitals, self.has_updated = 0, {}, {}, False

    def prepare(self, total_steps: int | None, epochs_made: int) -> None:
        """Get ready for a `fit`, after which the run will have made `total_steps`."""
        if self._loaded_names != self._names():
            raise UsageError(
                f"The checkpoint has {_described(self._loaded_names)}, but the Engine has "
                f"{_described(self._names())}. Build it as it was saved, or start a new run with "
                "dp.load_weights."
            )
        # Read first, since loading an optimizer that updates share would look like an edit.
        edits = [update.optimization.edits_since_load() for update in self]
        for update, its_edits in zip(self, edits, strict=True):
            turns = total_steps and max(1, total_steps // update.every)
            update.optimization.prepare(turns, epochs_made, its_edits)
            update.is_half_made = False  # the user has chosen to go on
        for optimizer in filter(modes.has_modes, self.optimizers):
            optimizer.train()  # type: ignore[attr-defined]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, optimizers that have an eval mode are in it. Calls may be nested."""
        with ExitStack() as stack:
            if not self._is_evaluating:
                for optimizer in filter(modes.has_modes, self.optimizers):
                    stack.enter_context(modes.in_eval_mode(optimizer, self.is_training))
                self._is_evaluating = True
                stack.callback(setattr, self, "_is_evaluating", False)
            yield

    def state_dict(self) -> dict[str, Any]:
        """Entries for the top level of a checkpoint, where a lone update has always had its own."""
        each = {update.name: update.state_dict() for update in self}
        contents: dict[str, Any] = each.get(None, {"updates": each})
        if self.next:
            numbers = {name: float(x) for name, x in self.values.items() if isinstance(x, Real)}
            contents["unfinished_step"] = {
                "next_update": self.next,
                "values": numbers,
                "vitals": self.vitals,
                "has_updated": self.has_updated,
            }
        return contents

    def load_state_dict(self, contents: dict[str, Any]) -> None:
        """An Engine with other updates can still evaluate the checkpoint's weights."""
        each = contents.get("updates", {None: contents})
        self._loaded_names = list(each)
        if self._loaded_names == self._names():
            for update in self:
                update.load_state_dict(each[update.name])
        self.end_step()
        if step := contents.get("unfinished_step"):
            self.next, self.has_updated = step["next_update"], step["has_updated"]
            self.values, self.vitals = dict(step["values"]), dict(step["vitals"])

    def _names(self) -> list[str | None]:
        return [update.name for update in self]


def _described(names: list[str | None]) -> str:
    return "one update without a name" if names == [None] else f"the updates {names}"
