"""Copying checkpoints to other storage."""

from functools import partial
from pathlib import Path

from dpengine.errors import Abort, UsageError
from dpengine.hooks.background import Background
from dpengine.log import warn
from dpengine.training.checkpoint import checkpoint_file, store
from dpengine.training.checkpoint.store import Saved
from dpengine.training.state import State


class Mirror:
    """Keeps a copy of the run's checkpoints in other storage, such as an S3 bucket.

    Uploads run in the background. When they fall behind, they skip to the newest checkpoint.
    `fit(..., resume=True)` continues from the mirror if that is ahead of the run folder.

    Args:
        url: Any fsspec URL, such as "s3://bucket/run". The storage's own package, such as `s3fs`,
            must be installed.

    Raises:
        UsageError: The URL holds another run, or its bucket does not exist. Or the Engine has no
            run folder, or no `Checkpoint` hook.
        OSError: The last upload of a `fit` failed. An earlier failure is only a warning.
    """

    def __init__(self, url: str) -> None:
        self.store = store.CheckpointStore(str(url))
        self._uploader = Background("dpengine-mirror")
        self._newest: Saved | None = None
        self._uploaded: Saved | None = None
        self._owed: set[str] = set()
        self._is_rewound = False
        self._reconciled: tuple[str, Path] | None = None

    def on_fit_start(self, state: State) -> None:
        if not state.is_main:
            return
        if not state.run_dir:
            raise UsageError("Mirror copies a run folder's checkpoints. Don't pass run_dir=False.")
        self._claim(state)
        self._newest = self._uploaded = None
        self._is_rewound = self.store.furthest_step() > state.step
        if self._is_rewound:
            state.once_started.append(self._finish_rewinding)
        self._reconcile(state, state.run_dir)
        state.when_saved.append(self._enqueue)
        state.cleanup.push(self._finish)

    def on_step_end(self, state: State) -> None:
        while self._uploader.errors:
            error = self._uploader.errors.popleft()
            warn(f"Mirroring to {self.store} failed ({error!r}). It will be tried again.")

    def _claim(self, state: State) -> None:
        files, label = self.store.files, f"{self.store.path}/run-identity.txt"
        identity = state.run_id.encode()
        if self.store.names():
            if not files.exists(label) or files.cat_file(label) != identity:
                raise UsageError(
                    f"{self.store} already holds another run. Choose another URL, or continue that "
                    "one with fit(..., resume=True) and an empty run folder."
                )
        else:
            try:
                self.store.make_folder()
                files.pipe_file(label, identity)
            except FileNotFoundError as error:
                raise UsageError(
                    f"The bucket of {self.store} doesn't exist, or can't be reached ({error}). "
                    "Check its spelling, or create it first."
                ) from error

    def _reconcile(self, state: State, run_dir: Path) -> None:
        """Give both places the better best.pt, and upload whatever the mirror lacks."""
        local, folder = store.CheckpointStore(run_dir), run_dir / store.FOLDER
        if self._reconciled != (state.run_id, run_dir):
            ours, theirs = local.read_sound_best(), self.store.read_sound_best()
            if theirs and (not ours or store.is_better(theirs, ours)):
                checkpoint_file.write(folder / store.BEST, theirs)
            elif ours and (not theirs or store.is_better(ours, theirs)):
                self._owed.add(store.BEST)
            self._reconciled = state.run_id, run_dir
        here, there = set(local.names()), set(self.store.names())
        self._owed.update(
            name
            for name in here - there
            if 0 <= store.step_of(name) <= state.step and name.startswith("keep")
        )
        newest = store.numbered("step", state.step)
        is_behind = self._owed or not {newest, store.LAST} <= there
        if is_behind and newest in here and local.furthest_step() == state.step:
            self._enqueue(Saved(folder, state.step, [], 0))

    def _finish_rewinding(self, state: State) -> None:
        """Upload the current step before training, so that another machine would resume from it."""
        if state.run_dir and not self._newest:  # the run folder itself was not rewound
            state.save(path := state.run_dir / store.FOLDER / store.numbered("step", state.step))
            self._enqueue(Saved(path.parent, state.step, [], 0))
        self._uploader.wait()

    def _enqueue(self, saved: Saved) -> None:
        self._newest = saved
        self._uploader.submit(partial(self._upload, saved))

    def _upload(self, saved: Saved) -> None:
        self._owed.update(saved.copies)
        if saved is not self._newest:
            return
        name = store.numbered("step", saved.step)
        try:
            self.store.upload(saved.folder / name, name)
        except FileNotFoundError:
            if (saved.folder / name).exists():
                raise
            return  # a newer checkpoint has just pruned it, and is uploaded next
        for owed in sorted(self._owed):
            if owed in saved.copies:
                self._copy(saved, name, owed)
            else:  # it belongs to an earlier checkpoint, whose upload was skipped or failed
                self.store.upload(saved.folder / owed, owed)
            self._owed.remove(owed)
        self._copy(saved, name, store.LAST)
        if self._is_rewound:  # only now, or a failure would leave the mirror empty
            self.store.set_aside_after(saved.step)
            self._is_rewound = False
        self.store.prune(saved.step, saved.keep)
        self._uploaded = saved

    def _copy(self, saved: Saved, source: str, name: str) -> None:
        """Copy a file within the store, or upload it again if the store can't copy."""
        try:
            self.store.copy(source, name)
        except NotImplementedError:
            self.store.upload(saved.folder / name, name)

    def _finish(self, error_type: object, *_: object) -> None:
        if error_type is not Abort:
            self._uploader.wait()
        self._uploader.errors.clear()
        if self._newest and self._newest is not self._uploaded and not error_type:
            try:
                self._upload(self._newest)
            except Exception as error:
                raise OSError(
                    f"The last checkpoint is in the run folder, but could not be mirrored to "
                    f"{self.store} ({error!r}). Run again with resume=True to upload it."
                ) from error
