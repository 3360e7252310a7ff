"""Saves a run's checkpoints: the latest, the best, and those that are kept for good."""

import math
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpengine.errors import Abort, UsageError, require_positive
from dpengine.hooks.background import Background
from dpengine.hooks.score import Best, full_name, score_of
from dpengine.log import logger, warn
from dpengine.training.checkpoint import checkpoint_file, store
from dpengine.training.checkpoint.store import Saved
from dpengine.training.optim.norm import norm_of, stored_values
from dpengine.training.state import State
from dpengine.training.trigger import Trigger


class Checkpoint:
    """Saves checkpoints: at an interval, at each best validation score, and when `fit` ends.

    It is a default hook, and an Engine takes only one. It also saves when an error or a signal ends
    `fit`. The files are written in the background, to checkpoints/ in the run folder. Training
    waits only for a copy of the state in host memory, and for the previous save to finish.

    Args:
        every: The interval between saves, such as "500 steps" or "15 min".
        keep: How many of the newest step-N.pt files to keep. last.pt is always the newest.
        keep_every: The interval at which to save a keep-N.pt file, which is never removed.
        lowest: The name of a validation score. best.pt is the checkpoint at which it was lowest.
            The default is "loss".
        highest: The same for a score that should be high, such as "accuracy".
        trainable_only: Leave out the frozen weights that have not changed since the run began. To
            resume, you must then build the model with the same frozen weights.

    Raises:
        UsageError: An interval or `keep` is invalid, or both `lowest` and `highest` are given.
            During `fit`: validation reports no score of the given name, or some state can't be
            saved.
        OSError: The last save of a `fit` failed. An earlier failure is only a warning.

    Example:
        ```python
        import torch
        import dpengine as dp

        saving = dp.hooks.Checkpoint("15 min", keep=3, keep_every="10 epochs")
        engine = dp.Engine(torch.nn.Linear(8, 1), loss=torch.nn.MSELoss(), hooks=[saving])
        engine.fit([(torch.randn(4, 8), torch.randn(4, 1))])
        assert (engine.run_dir / "checkpoints" / "last.pt").exists()
        ```
    """

    def __init__(
        self,
        every: str = "1 epoch",
        *,
        keep: int = 2,
        keep_every: str | None = None,
        lowest: str | None = None,
        highest: str | None = None,
        trainable_only: bool = False,
    ) -> None:
        require_positive("keep", keep)
        self.trainable_only = trainable_only
        self._every, self._keep = Trigger(every), keep
        self._keep_every = Trigger(keep_every) if keep_every else None
        self._best, self._is_named = Best(lowest, highest), bool(lowest or highest)
        self._writer = Background("dpengine-checkpoint")
        self._best_on_disk: float | None = None
        self._is_best = self._is_keeper = self._is_saved = False
        self._lost: list[str] = []  # the copies that failed saves would have made
        self._since_keeper = 0.0
        self._has_missed_the_loss = False

    def on_fit_start(self, state: State) -> None:
        self._every.start()
        if self._keep_every:
            self._keep_every.start(self._since_keeper if state.step else 0)
        self._best.value, self._is_saved = None, False
        if state.run_dir:
            folder = state.run_dir / store.FOLDER
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            self._store = store.CheckpointStore(state.run_dir)
            # The file decides: the run may have been rewound, or moved to another folder.
            self._best.value = _score_in(
                self._store.read_sound_best(), full_name(state, self._best.name)
            )
            self._is_saved = (folder / store.numbered("step", state.step)).exists()
        self._best_on_disk = self._best.value
        self._first_step = self._saved_step = state.step
        state.once_started.append(self.on_step_start)
        state.cleanup.push(partial(self._finish, state))
        self._may_be_infinite = _not_finite(state.model) if state.run_dir else set()
        self._is_tried = not state.run_dir
        try:
            self._try_saving(state)
        except UsageError:
            raise
        except Exception:  # lazy layers, and some hooks, have no state before their first step
            logger.debug("The checkpoint will be tried after the first step")
        if state.run_dir and self._is_on_another_path(state):
            self._rewind(state)

    def on_evaluation(self, state: State) -> None:
        # The save comes at this hook's next event, when the others have seen the score too.
        self._is_saved = False
        try:
            score = score_of(state, self._best.name, self)
        except UsageError:
            if self._is_named:
                self._save(state)  # a misspelt name must not cost the training so far
                raise
            self._say_why_there_is_no_best(state)
        else:
            self._is_best |= score is not None and self._best.is_beaten_by(score)

    def on_step_start(self, state: State) -> None:
        self._save_if(state, is_due=False)

    def on_step_end(self, state: State) -> None:
        self._is_saved = False
        self._try_saving(state)
        self._is_keeper |= bool(self._keep_every and self._keep_every.after_step(state.step))
        self._save_if(state, self._every.after_step(state.step))

    def on_epoch_end(self, state: State) -> None:
        self._is_saved = False
        self._is_keeper |= bool(self._keep_every and self._keep_every.after_epoch(state.epoch))
        self._save_if(state, self._every.after_epoch(state.epoch))

    def on_fit_end(self, state: State) -> None:
        for _ in range(2):
            self._writer.wait()
            self._report_failures()  # a save that failed is made again
            self._save_if(state, not self._is_saved)
        self._writer.wait()
        if self._writer.errors:  # there is no later try
            raise self._writer.errors.pop()

    def state_dict(self) -> dict[str, Any]:
        return {"since_keeper": self._since_keeper}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_keeper = state["since_keeper"]

    def _say_why_there_is_no_best(self, state: State) -> None:
        if state.run_dir and self._best.value is None and not self._has_missed_the_loss:
            self._has_missed_the_loss = True
            numbers = [name for name, x in state.scores.items() if isinstance(x, Real)]
            warn(
                "No best.pt is saved, because validation reports no loss. It reports "
                f"{', '.join(numbers) or 'no single number'}. Name the score to watch: "
                f'dp.hooks.Checkpoint(highest="{next(iter(numbers), "accuracy")}"), or lowest=.'
            )

    def _try_saving(self, state: State) -> None:
        if not self._is_tried:
            checkpoint_file.require_savable(state.snapshot())
            self._is_tried = True

    def _is_on_another_path(self, state: State) -> bool:
        """Whether the folder's checkpoints are of later steps, or of another try at this one."""
        if (furthest := self._store.furthest_step()) != state.step:
            return furthest > state.step
        with suppress(Exception):  # a file that can't be read is replaced at the next save
            path = Path(self._store.path, store.numbered("step", state.step))
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)["history"]
            tags = [tag for tag in state.history if tag.startswith("train/") and tag in saved]
            if any(repr(saved[tag][1][-1].item()) != repr(state.history[tag][-1]) for tag in tags):
                self._store.set_aside_after(state.step - 1)  # last.pt stays until it is replaced
                return True
        return False

    def _rewind(self, state: State) -> None:
        """Set later checkpoints aside. last.pt is replaced first, so a crash can't restore them."""
        self._save(state)
        self._writer.wait()
        if self._writer.errors:
            raise self._writer.errors.pop()
        if aside := self._store.set_aside_after(state.step):
            logger.info(f"Checkpoints from after step {state.step} are now in {aside}")

    def _save_if(self, state: State, is_due: bool) -> None:
        self._report_failures()
        if is_due or self._is_keeper or self._is_best:
            self._save(state)

    def _save(self, state: State) -> bool:
        """Return False if the weights are not finite. They must not replace a good checkpoint."""
        self._writer.wait()  # one copy of the state in memory is enough
        self._report_failures()
        is_keeper = self._is_keeper or any(name != store.BEST for name in self._lost)
        copies = [store.numbered("keep", state.step)] * is_keeper + [store.BEST] * self._is_best
        self._is_best, self._is_keeper, self._is_saved, self._lost = False, False, True, []
        self._since_keeper = self._keep_every.elapsed if self._keep_every else 0
        self._saved_step = state.step
        if state.run_dir and _not_finite(state.model) - self._may_be_infinite:
            logger.info(f"Step {state.step} was not saved: its weights are not finite")
            return False
        if state.run_dir:
            saved = Saved(state.run_dir / store.FOLDER, state.step, copies, self._keep)
            contents = state.snapshot() | {store.RANK: self._best.rank}
            self._writer.submit(partial(self._write, state, saved, contents, self._best.value))
        return True

    def _write(self, state: State, saved: Saved, contents: Any, best: float | None) -> None:
        folder, self._lost = saved.folder, list(saved.copies)
        path = folder / store.numbered("step", saved.step)
        try:
            checkpoint_file.write(path, contents)
        except UsageError as error:  # some state has come to hold what can't be saved
            checkpoint_file.write(path, checkpoint_file.savable_part(contents))
            error.add_note("The rest of the run has been saved.")
            self._writer.errors.append(error)
        try:
            # Copies and not links, so that damage to one file stays there.
            for name in saved.copies:
                checkpoint_file.duplicate(path, folder / name)
                self._lost.remove(name)
                if name == store.BEST:
                    self._best_on_disk = best
        finally:
            checkpoint_file.duplicate(path, folder / store.LAST, link=True)
            self._store.prune(saved.step, saved.keep)
        for listener in state.when_saved:
            listener(saved)

    def _report_failures(self) -> None:
        while self._writer.errors:
            error, self._is_saved = self._writer.errors.popleft(), False
            if store.BEST in self._lost and not self._is_best:
                self._best.value = self._best_on_disk
            if not isinstance(error, OSError):
                raise error
            warn(f"{error.strerror or error} Training goes on, and will try again.")

    def _finish(self, state: State, error_type: object, *_: object) -> None:
        if error_type is not Abort:
            self._writer.wait()
            is_mid_step = state.update in list(state.config.get("updates", ()))[1:]
            self._is_saved &= not is_mid_step
            if error_type and state.run_dir and (state.step > self._first_step or is_mid_step):
                self._save_after_an_error(state)
        self._print_failures()

    def _save_after_an_error(self, state: State) -> None:
        """Save, and only print a failure, so that the error which ended `fit` is the one raised."""
        is_saved = self._is_saved and not self._writer.errors and self._saved_step == state.step
        self._print_failures()
        try:
            if is_saved:
                return
            is_saving = self._save(state)
            self._writer.wait()
            if is_saving and not self._writer.errors:
                logger.info(f"Saved step {state.step}. To continue, pass resume=True")
        except Exception as error:
            logger.info(f"Step {state.step} was not saved: {error}")

    def _print_failures(self) -> None:
        while self._writer.errors:
            logger.info(str(self._writer.errors.popleft()))


@torch.no_grad()
def _not_finite(model: nn.Module) -> set[str]:
    """The trainable weights that hold an infinity or a NaN. Some, such as masks, always do."""
    weights = {
        name: x
        for name, x in model.named_parameters()
        if x.requires_grad and not nn.parameter.is_lazy(x)
    }
    if not weights or math.isfinite(norm_of(weights.values())):
        return set()
    return {name for name, x in weights.items() if not stored_values(x).isfinite().all()}


def _score_in(contents: dict[str, Any] | None, name: str) -> float | None:
    """The validation score that a checkpoint was ranked by, or else that score's latest value.

    A hook may have logged the score of other data under the same tag.
    """
    if not contents or not (series := contents["history"].get(f"val/{name}")):
        return None
    values, (_, rank) = series[1].tolist(), contents.get(store.RANK, (None, math.inf))
    at_its_step = [x for step, x in zip(series[0], values, strict=True) if step == series[0][-1]]
    return float(next((x for x in at_its_step if abs(x) == abs(rank)), values[-1]))
