"""Naming the state that changes during a run and that no state dict holds, such as a counter."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dpengine.log import warn
from dpengine.parallel.replica.divergence import listed, state_of
from dpengine.parallel.replica.writes import is_periodic_check_due
from dpengine.training.guards.guard import Guard
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import StepResult


class UnsavedState(Guard):
    """A checkpoint keeps the names. A resume reports those that no hook has set again.

    The values are not carried over, because a part of some state can be worse than none of it:
    the length of a table, say, without the table.
    """

    def __init__(self, runner: ReplicaRunner) -> None:
        super().__init__(runner)
        self._first_numbers: dict[str, str] | None = None
        self._tensor_names: set[str] = set()
        self._before: dict[str, Tensor] = {}
        self._changed: set[str] = set()
        self._loaded: list[str] = []

    def note_start(self) -> None:
        """Before any hook has run. A tensor that appears later is taken for a kept result."""
        if self._first_numbers is None:
            self._first_numbers, self._tensor_names = self._numbers(), set(self._tensors())

    def before_forward(self, number: int) -> None:
        self._before = self._tensors() if is_periodic_check_due(number) else {}
        if self._loaded:
            set_again, loaded, self._loaded = self._changed_numbers(), self._loaded, []
            if names := [name.removeprefix("model.") for name in loaded if name not in set_again]:
                warn(
                    f"The run had changed {listed(names)}, which a checkpoint doesn't hold. Unless "
                    "that is only a cache, the run does not continue exactly as it would have. "
                    "Keep such state in a buffer, or give the module get_extra_state."
                )

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if self._before:
            # Straight after forward, a weight that it derives still has its history.
            written, now = set(map(id, result.written)), self._tensors()
            for name in self._tensor_names & self._before.keys() & now.keys():
                if now[name].is_leaf and (
                    now[name] is not self._before[name] or id(now[name]) in written
                ):
                    self._changed.add(name)
            self._before = {}

    def state_dict(self) -> list[str]:
        if not (changed := self._changed | self._changed_numbers()):
            return []
        saved = self._replicas.master.state_dict()
        # A module that has extra state is trusted to put its attributes there.
        trusted = tuple(
            x.removesuffix("_extra_state") for x in saved if x.endswith("._extra_state")
        )
        return sorted(x for x in changed if x not in saved and not x.startswith(trusted))

    def load_state_dict(self, state: list[str]) -> None:
        self._loaded, self._changed = state, self._changed | set(state)

    def _changed_numbers(self) -> set[str]:
        first = self._first_numbers
        return {
            name
            for name, x in self._numbers().items()
            if first is not None and first.get(name) != x
        }

    def _numbers(self) -> dict[str, str]:
        state = state_of(self._replicas.master)
        return {name: repr(x) for name, x in state if not isinstance(x, Tensor)}

    def _tensors(self) -> dict[str, Tensor]:
        state = state_of(self._replicas.master)
        return {
            name: x
            for name, x in state
            if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)
        }
