"""The run folder's text log, configuration and history."""

import dataclasses
import json
import math
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dpengine.atomic import replacing
from dpengine.errors import UsageError
from dpengine.log import logger, record_to
from dpengine.training.history import History
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class Record:
    """Writes log.txt, config.json and history.json to the run folder.

    It is a default hook. During `fit`, history.json is rewritten whenever the history has doubled
    in size, and newer values are appended to history.jsonl every minute. A value that is not finite
    is written as `null`.

    Args:
        settings: Your own settings, to keep in config.json and show on TensorBoard. Give a mapping,
            a dataclass, or the result of argparse's `parse_args`.

    Raises:
        UsageError: `settings` has another type.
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
            self._folder = state.run_dir
            self._has_config = False
            self._counts: Counter[str] = Counter()  # the values of each tag that are on disk
            self._replaced_at = 0
            state.once_started.insert(0, self._write_config)  # a hook may change a setting
            state.cleanup.push(partial(self._finish, state))

    def on_step_end(self, state: State) -> None:
        if state.run_dir and self._trigger.after_step(state.step):
            self._write_config(state)
            self._write_history(state.history, whole=self._counts.total() >= 2 * self._replaced_at)
            losses = (f"{k} {x:.4g}" for k, x in state.values.items() if f"/{k}".endswith("/loss"))
            logger.debug(f"Step {state.step}: {', '.join(losses)}")

    def _finish(self, state: State, _: object, error: BaseException | None, __: object) -> None:
        self._write_config(state)
        self._write_history(state.history, whole=True)
        how = "Interrupted" if state.interrupted else "Failed" if error else "Finished"
        details = "".join(traceback.format_exception(error)) if error else ""
        logger.debug(f"{how} at step {state.step}, epoch {state.epoch}\n{details}".rstrip())

    def _write_config(self, state: State) -> None:
        if not self._has_config:
            with suppress(OSError):  # a full disk is reported by the checkpoints, which matter more
                _write_json(self._folder / "config.json", _plain(state.config), indent=2)
                self._has_config = True

    def _write_history(self, history: History, whole: bool) -> None:
        counts, newer = Counter[str]() if whole else self._counts, self._folder / "history.jsonl"
        series = {}
        for tag in history:
            steps, values = history.after(tag, counts[tag])
            counts[tag] += len(steps)
            if steps:
                finite = [value if math.isfinite(value) else None for value in values]
                series[tag] = {"steps": steps, "values": finite}
        try:
            if whole:
                newer.unlink(missing_ok=True)  # first, so that the two never overlap
                _write_json(self._folder / "history.json", series)
                self._counts, self._replaced_at = counts, counts.total()
            else:
                with newer.open("a") as file:
                    file.write(json.dumps(series) + "\n")
        except OSError:
            self._replaced_at = 0  # the next try writes everything


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types. A value of any other type becomes its text."""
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
    with replacing(path) as partial_file:
        partial_file.write_text(json.dumps(contents, indent=indent) + "\n")
