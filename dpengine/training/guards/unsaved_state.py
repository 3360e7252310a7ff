"""Naming the state that forward changes and that no state dict holds, such as a counter."""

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
    """A checkpoint keeps the names, and a resume reports them.

    The values are not carried over, because a part of some state can be worse than none of it:
    the length of a table, say, without the table.
    """

    def __init__(self, runner: ReplicaRunner) -> None:
        super().__init__(runner)
        self._before: dict[str, Any] | None = None
        self._changed: set[str] = set()
        self._unrestored: list[str] = []

    def before_forward(self, number: int) -> None:
        self._before = self._values() if is_periodic_check_due(number) else None

    def check(self, result: StepResult, measured: Sequence[Any]) -> None:
        if self._before is not None:
            written, now = set(map(id, result.written)), self._values()
            buffers = dict(self._replicas.master.named_buffers())
            self._changed.update(
                name
                for name, value in self._before.items()
                if id(value) in written or _was_replaced(value, now.get(name), name in buffers)
            )
            self._before = None

    def report(self) -> None:
        """At the start of a `fit`."""
        if names := [name.removeprefix("model.") for name in self._unrestored]:
            warn(
                f"Forward changes {listed(names)}, which a checkpoint doesn't hold. Unless that is "
                "only a cache, the run does not continue exactly as it would have. Keep such "
                "state in a buffer, or give the module get_extra_state and set_extra_state."
            )
        self._unrestored = []

    def state_dict(self) -> list[str]:
        if not self._changed:
            return []
        saved = self._replicas.master.state_dict()
        # A module that has extra state is trusted to put its attributes there.
        trusted = tuple(
            x.removesuffix("_extra_state") for x in saved if x.endswith("._extra_state")
        )
        return sorted(x for x in self._changed if x not in saved and not x.startswith(trusted))

    def load_state_dict(self, state: list[str]) -> None:
        self._unrestored, self._changed = state, self._changed | set(state)

    def _values(self) -> dict[str, Any]:
        state = state_of(self._replicas.master)
        return {name: value for name, value in state if not isinstance(value, nn.Parameter)}


def _was_replaced(before: Any, now: Any, is_buffer: bool) -> bool:
    """A plain attribute that gets a new tensor at every call is usually a result that is kept."""
    return now is not before and (
        is_buffer or not (isinstance(before, Tensor) or repr(before) == repr(now))
    )
