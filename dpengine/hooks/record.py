"""The run folder's text log, configuration and history."""

import dataclasses
import json
import math
import traceback
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dpengine.atomic import replacing
from dpengine.errors import UsageError
from dpengine.log import logger, record_to
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class Record:
    """Writes log.txt, config.json and history.json.

    `settings` are your own, for the configuration: a mapping, a dataclass or parsed arguments.
    """

    def __init__(self, settings: Any = None) -> None:
        self._settings = _plain({} if settings is None else settings)
        if not isinstance(self._settings, dict):
            raise UsageError(f"settings must be a mapping of names to values, not {settings!r}.")
        self._trigger = Trigger("1 min")

    def on_fit_start(self, state: State) -> None:
        state.config["settings"] = self._settings
        if state.run_dir:
            self._trigger.start()
            record_to(state.run_dir / "log.txt")
            _write_json(state.run_dir / "config.json", _plain(state.config), indent=2)
            state.cleanup.push(partial(self._finish, state))

    def on_step_end(self, state: State) -> None:
        if self._trigger.after_step(state.step):
            _write_history(state)
            logger.debug(f"Step {state.step}: loss {state.values.get('loss', math.nan):.4g}")

    def _finish(self, state: State, _: object, error: BaseException | None, __: object) -> None:
        _write_history(state)
        how = "Interrupted" if state.interrupted else "Failed" if error else "Finished"
        details = "".join(traceback.format_exception(error)) if error else ""
        logger.debug(f"{how} at step {state.step}, epoch {state.epoch}\n{details}".rstrip())


def _write_history(state: State) -> None:
    if state.run_dir:
        history = {
            tag: {
                "steps": state.history.steps(tag),
                "values": [value if math.isfinite(value) else None for value in values],
            }
            for tag, values in state.history.items()
        }
        _write_json(state.run_dir / "history.json", history)


def _plain(value: Any) -> Any:
    """In the types that JSON has; anything else as its text."""
    if dataclasses.is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace):
        names = (
            [f.name for f in dataclasses.fields(value)]
            if dataclasses.is_dataclass(value)
            else vars(value)
        )
        value = {name: getattr(value, name, None) for name in names}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_number = isinstance(value, int | float) and abs(value) < math.inf
    return value if value is None or is_number else str(value)


def _write_json(path: Path, contents: Any, indent: int | None = None) -> None:
    # A full disk is reported by the checkpoints, which matter more.
    with suppress(OSError), replacing(path) as partial_file:
        partial_file.write_text(json.dumps(contents, indent=indent) + "\n")
