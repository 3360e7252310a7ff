"""Saving the last, the best and the lasting states of a run."""

from functools import partial
from typing import Any

from dpengine.errors import Abort, UsageError, require_positive
from dpengine.hooks.background import Background
from dpengine.hooks.score import Best, score_of
from dpengine.training import checkpoint, shelf
from dpengine.training.console import caution, say
from dpengine.training.state import Saved, State
from dpengine.training.trigger import Trigger


class Checkpoint:
    """Saves at an interval, at the end, and when a validation score improves.

    The last `keep` stay, as do the best and one for each `keep_every`. Best is the `lowest` or the
    `highest` of the named score; by default, the lowest loss. Training waits only for a copy of
    the state in host memory.
    """

    def __init__(
        self,
        every: str = "1 epoch",
        *,
        keep: int = 2,
        keep_every: str | None = None,
        lowest: str | None = None,
        highest: str | None = None,
    ) -> None:
        require_positive("keep", keep)
        self._every, self._keep = Trigger(every), keep
        self._keep_every = Trigger(keep_every) if keep_every else None
        self._best, self._is_named = Best(lowest, highest), bool(lowest or highest)
        self._writer = Background("dpengine-checkpoint")
        self._best_on_disk: float | None = None
        self._is_best = self._is_saved = False

    def on_fit_start(self, state: State) -> None:
        for trigger in filter(None, [self._every, self._keep_every]):
            trigger.start()
        if state.step == 0:  # the hook may have served another run
            self._best.value = None
        self._best_on_disk, self._is_saved = self._best.value, False
        state.cleanup.push(self._finish)

    def on_evaluation(self, state: State) -> None:
        # The saving waits for this hook's turn, when the others have seen the score too.
        self._is_saved = False
        try:
            self._is_best |= self._best.is_beaten_by(score_of(state, self._best.name, self))
        except UsageError:
            if self._is_named:
                self._save(state)  # a misspelt name must not cost the training so far
                raise

    def on_step_start(self, state: State) -> None:
        self._save_if(state, False, False)

    def on_step_end(self, state: State) -> None:
        self._is_saved = False
        is_keeper = bool(self._keep_every and self._keep_every.after_step(state.step))
        self._save_if(state, self._every.after_step(state.step), is_keeper)

    def on_epoch_end(self, state: State) -> None:
        self._is_saved = False
        is_keeper = bool(self._keep_every and self._keep_every.after_epoch(state.epoch))
        self._save_if(state, self._every.after_epoch(state.epoch), is_keeper)

    def on_fit_end(self, state: State) -> None:
        self._writer.wait()
        self._report_failures()
        if self._is_best or not self._is_saved:
            self._save(state)
        self._writer.wait()
        if self._writer.errors:  # there is no later try
            raise self._writer.errors.pop()

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.load_state_dict(state)

    def _save_if(self, state: State, is_due: bool, is_keeper: bool) -> None:
        self._report_failures()
        if is_due or is_keeper or self._is_best:
            self._save(state, is_keeper)

    def _save(self, state: State, is_keeper: bool = False) -> None:
        copies = [shelf.numbered("keep", state.step)] * is_keeper + [shelf.BEST] * self._is_best
        self._is_best, self._is_saved = False, True
        if state.run_dir:
            self._writer.wait()  # one copy of the state in memory is enough
            saved = Saved(state.run_dir / shelf.FOLDER, state.step, copies, self._keep)
            self._writer.submit(
                partial(self._write, state, saved, state.snapshot(), self._best.value)
            )

    def _write(self, state: State, saved: Saved, contents: Any, best: float | None) -> None:
        folder = saved.folder
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        checkpoint.write(path := folder / shelf.numbered("step", saved.step), contents)
        for name in saved.copies:
            checkpoint.duplicate(path, folder / name)
        checkpoint.duplicate(path, folder / shelf.LAST, link=True)
        if shelf.BEST in saved.copies:
            self._best_on_disk = best
        for name in shelf.expired([each.name for each in folder.iterdir()], saved.step, saved.keep):
            (folder / name).unlink()
        for listener in state.when_saved:
            listener(saved)

    def _report_failures(self) -> None:
        while self._writer.errors:
            error = self._writer.errors.popleft()
            self._best.value, self._is_saved = self._best_on_disk, False
            if not isinstance(error, OSError):
                raise error
            caution(f"{error.strerror or error} Training goes on, and will try again.")

    def _finish(self, error_type: object, *_: object) -> None:
        if error_type is not Abort:
            self._writer.wait()
        while self._writer.errors:
            say(str(self._writer.errors.popleft()))
