"""The hook protocol, and calling hooks in order."""

import copy
import difflib
import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dpengine.errors import UsageError

EVENTS = (
    "on_fit_start",
    "on_epoch_start",
    "on_step_start",
    "on_gradients",  # summed on the master, not yet clipped or applied
    "on_step_end",
    "on_epoch_end",
    "on_evaluation",
    "on_fit_end",
)


class HookList:
    """Hooks are any objects with some of the `EVENTS` as methods that take the state."""

    def __init__(self, hooks: Sequence[object]) -> None:
        for hook in hooks:
            _check(hook)
        self.hooks = list(hooks)
        self._unclaimed: set[str] = set()
        self._methods = {
            event: [getattr(hook, event) for hook in hooks if hasattr(hook, event)]
            for event in EVENTS
        }

    def call(self, event: str, state: object) -> None:
        for method in self._methods[event]:
            method(state)

    def call_despite_errors(self, event: str, state: object) -> None:
        """Call every hook before raising the first error, so that a checkpoint is complete."""
        remaining = iter(self._methods[event])
        try:
            for method in remaining:
                method(state)
        except (Exception, SystemExit) as first:
            for method in remaining:
                try:
                    method(state)
                except Exception as error:
                    first.add_note(f"After that, {method!r} failed too: {error!r}")
            raise

    def without_loading(self) -> list[str]:
        """The hooks that save state but can't load it."""
        return [type(x).__name__ for _, x in self._stateful() if not hasattr(x, "load_state_dict")]

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, hook in self._stateful():
            if name in state and hasattr(hook, "load_state_dict"):
                hook.load_state_dict(state[name])
        self._unclaimed = state.keys() - dict(self._stateful()).keys() - {"Checkpoint.0"}

    def states_of_those_with(self, event: str) -> list[tuple[Any, Any]]:
        """Each hook that has this method and can load its state, with a copy of that state."""
        hooks = (x for _, x in self._stateful() if hasattr(x, "load_state_dict"))
        return [(x, copy.deepcopy(x.state_dict())) for x in hooks if hasattr(x, event)]

    def take_unclaimed(self) -> list[str]:
        """The hooks whose state the latest checkpoint had, but which are not here."""
        names, self._unclaimed = self._unclaimed, set()
        return sorted(name.rpartition(".")[0] for name in names)

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        seen: Counter[str] = Counter()
        for hook in self.hooks:
            if hasattr(hook, "state_dict"):
                name = type(hook).__name__
                yield f"{name}.{seen[name]}", hook
                seen[name] += 1


def _check(hook: object) -> None:
    if isinstance(hook, type):
        raise UsageError(f"Hooks are instances. Pass {hook.__name__}(), not the class.")
    name = type(hook).__name__
    methods = [m for m in dir(hook) if m.startswith("on_") and callable(getattr(hook, m))]
    if not methods:
        raise UsageError(f"{hook!r} is not a hook: it has none of {', '.join(EVENTS)}.")
    for method in methods:
        if method not in EVENTS:
            (closest,) = difflib.get_close_matches(method, EVENTS, n=1, cutoff=0)
            raise UsageError(
                f"{name}.{method} would never be called. Did you mean {closest}? "
                f"The methods are {', '.join(EVENTS)}."
            )
        try:
            inspect.signature(getattr(hook, method)).bind(None)
        except TypeError:
            raise UsageError(f"{name}.{method} must take one argument, the state.") from None
