"""Copying checkpoints to other storage."""

from functools import partial

from dpengine.errors import Abort, UsageError
from dpengine.hooks.background import Background
from dpengine.training import shelf
from dpengine.training.console import caution, say
from dpengine.training.state import Saved, State


class Mirror:
    """Keeps a copy of the run's checkpoints under an fsspec URL, such as "s3://bucket/run".

    Uploads run in the background, and skip to the newest checkpoint when they fall behind.
    `resume=True` turns to the mirror when the run folder has no checkpoint.
    """

    def __init__(self, url: str) -> None:
        self.shelf = shelf.RemoteShelf(str(url))
        self._uploader = Background("dpengine-mirror")
        self._newest: Saved | None = None
        self._owed: set[str] = set()

    def on_fit_start(self, state: State) -> None:
        if not state.run_dir:
            raise UsageError("Mirror copies a run folder's checkpoints. Don't pass run_dir=False.")
        if state.step == 0 and self.shelf.names():
            raise UsageError(
                f"{self.shelf} already holds a run. Choose another URL, or continue that one with "
                "fit(..., resume=True)."
            )
        self.shelf.files.makedirs(self.shelf.path, exist_ok=True)
        state.when_saved.append(self._enqueue)
        state.cleanup.push(self._finish)

    def on_step_end(self, state: State) -> None:
        while self._uploader.errors:
            error = self._uploader.errors.popleft()
            caution(f"Mirroring to {self.shelf} failed ({error!r}). It will be tried again.")

    def _enqueue(self, saved: Saved) -> None:
        self._newest = saved
        self._uploader.submit(partial(self._upload, saved))

    def _upload(self, saved: Saved) -> None:
        self._owed.update(saved.copies)
        if saved is not self._newest:
            return
        files, folder, name = self.shelf.files, self.shelf.path, shelf.numbered("step", saved.step)
        # By the name that always exists: the numbered file may be pruned at any moment.
        self._put(saved, shelf.LAST, name)
        for owed in sorted(self._owed):
            self._put(saved, owed, owed)
            self._owed.remove(owed)
        files.cp_file(f"{folder}/{name}", f"{folder}/.partial")
        files.mv(f"{folder}/.partial", f"{folder}/{shelf.LAST}")
        for expired in shelf.expired(self.shelf.names(), saved.step, saved.keep):
            files.rm_file(f"{folder}/{expired}")

    def _put(self, saved: Saved, local: str, remote: str) -> None:
        """Under another name first, since not every store replaces a file in one move."""
        files, folder = self.shelf.files, self.shelf.path
        files.put_file(str(saved.folder / local), f"{folder}/.partial")
        files.mv(f"{folder}/.partial", f"{folder}/{remote}")

    def _finish(self, error_type: object, *_: object) -> None:
        if error_type is not Abort:
            self._uploader.wait()
        while self._uploader.errors:
            say(f"Warning: mirroring to {self.shelf} failed ({self._uploader.errors.popleft()!r})")
