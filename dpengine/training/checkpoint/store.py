"""A run's checkpoints by name, in its folder or under a URL."""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dpengine.errors import UsageError
from dpengine.log import warn
from dpengine.training.checkpoint import checkpoint_file

FOLDER = "checkpoints"
LAST, BEST = "last.pt", "best.pt"
RANK = "rank"
"""In a checkpoint, the name of the score that is watched, and a number that is lower if better."""

_NUMBERED = re.compile(r"(step|keep)-(\d+)\.pt")
# Here an object appears only once it is whole, and there are no folders to make.
_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs"})


class Saved(NamedTuple):
    """A checkpoint that is safely on disk."""

    folder: Path
    step: int
    copies: list[str]
    """The names that it has besides that of its step, and last.pt."""
    keep: int


def numbered(kind: str, step: int) -> str:
    """The name of a step's file. Files of the kind "step" are pruned, and "keep" files are not."""
    return f"{kind}-{step:08}.pt"


def expired(names: Collection[str], step: int, keep: int) -> list[str]:
    """All step files up to `step` but the newest."""
    ours = [name for name in names if name.startswith("step-") and 0 <= step_of(name) <= step]
    return sorted(ours, key=step_of)[:-keep]


def local_path(path: str | os.PathLike[str]) -> Path:
    if is_url(path):
        raise UsageError(f"{path} is a URL. Write to a local path, and use dp.hooks.Mirror(url).")
    return Path(path).expanduser()


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place


class CheckpointStore:
    """The checkpoints of one run, in a local folder or under an fsspec URL such as s3://bucket/run.

    It uses only fsspec's calls for single files, because the others expand glob characters.
    """

    def __init__(self, run: Path | str, folder: str = FOLDER) -> None:
        import fsspec  # slow to import

        self._name = f"{str(run).rstrip('/')}/{folder}".rstrip("/")
        self._is_local = isinstance(run, Path)
        try:
            if self._is_local:  # a path may hold characters that mean something in a URL
                self.files, self.path = fsspec.filesystem("file"), self._name
            else:
                self.files, self.path = fsspec.url_to_fs(self._name)
        except (ImportError, ValueError) as error:
            raise UsageError(f"{run} can't be opened: {error}") from error
        protocol = self.files.protocol
        protocols = [protocol] if isinstance(protocol, str) else protocol
        self._is_object_store = not _OBJECT_STORES.isdisjoint(protocols)
        self._can_rename = type(self.files).mv is not fsspec.AbstractFileSystem.mv

    def __str__(self) -> str:
        return self._name

    def names(self) -> list[str]:
        self.files.invalidate_cache()
        paths = self.files.ls(self.path, detail=False) if self.files.exists(self.path) else []
        names = [path.rpartition("/")[2] for path in paths]
        return [name for name in names if name.endswith(".pt") and not name.startswith(".")]

    def furthest_step(self) -> int:
        return max(map(step_of, self.names()), default=-1)

    def newest_first(self) -> list[str]:
        names = self.names()
        by_step = sorted((name for name in names if step_of(name) >= 0), key=step_of)
        return [name for name in (LAST, *by_step[::-1], BEST) if name in names]

    def read(self, name: str) -> dict[str, Any]:
        if self._is_local:
            return checkpoint_file.read(Path(self.path, name), f"{self}/{name}")
        with tempfile.TemporaryDirectory() as folder:
            self.files.get_file(f"{self.path}/{name}", str(path := Path(folder, "checkpoint.pt")))
            return checkpoint_file.read(path, f"{self}/{name}")

    def read_sound_best(self) -> dict[str, Any] | None:
        """Read best.pt. Return None if it is missing or damaged."""
        try:
            return self.read(BEST) if BEST in self.names() else None
        except checkpoint_file.DamagedError:
            warn(f"Damaged: {self}/{BEST}. It will be replaced.")
            return None

    def prune(self, step: int, keep: int) -> None:
        for name in expired(self.names(), step, keep):
            self.files.rm_file(f"{self.path}/{name}")

    def set_aside_after(self, step: int) -> str | None:
        """Move later checkpoints to a new folder, since a rewound run would overwrite them."""
        if not (later := [name for name in self.names() if step_of(name) > step]):
            return None
        self.make_folder(aside := f"superseded-at-{step}-{uuid.uuid4().hex[:8]}")
        for name in later:
            self.move(name, f"{aside}/{name}")
        return f"{self}/{aside}"

    def make_folder(self, name: str = "") -> None:
        """Never makes a bucket, as `makedirs` would."""
        if self._is_object_store:
            return
        bucket = self.path.partition("/")[0]  # empty where paths start at a root folder
        if bucket and not self._is_local and not self.files.exists(bucket):
            raise FileNotFoundError(bucket)
        self.files.makedirs(f"{self.path}/{name}".rstrip("/"), exist_ok=True)

    def upload(self, source: Path, name: str) -> None:
        self._write(partial(self.files.put_file, str(source)), name)

    def copy(self, source: str, name: str) -> None:
        """Copy a file within the store. Some stores, such as SFTP, raise `NotImplementedError`."""
        self._write(partial(self.files.cp_file, f"{self.path}/{source}"), name)

    def move(self, source: str, name: str) -> None:
        old, new = f"{self.path}/{source}", f"{self.path}/{name}"
        if self._can_rename and not self._is_object_store:
            self.files.mv(old, new)
        else:  # fsspec's general `mv` does the same, but takes the names for patterns
            self.files.cp_file(old, new)
            self.files.rm_file(old)

    def _write(self, write_to: Callable[[str], object], name: str) -> None:
        """A kill at any moment leaves the old file or the new one under `name`."""
        if self._is_object_store:
            write_to(f"{self.path}/{name}")
        else:
            write_to(f"{self.path}/.partial")
            self.move(".partial", name)


def read_newest(stores: Collection[CheckpointStore]) -> dict[str, Any] | None:
    """Read the undamaged checkpoint with the highest step. None if no store has a checkpoint."""
    damaged: list[str] = []
    found: dict[str, Any] | None = None
    for store in stores:
        if found and store.furthest_step() <= found["step"]:
            continue
        for name in store.newest_first():
            try:
                contents = store.read(name)
            except checkpoint_file.DamagedError:
                damaged.append(f"{store}/{name}")
                continue
            if not found or contents["step"] > found["step"]:
                found, source = contents, f"{store}/{name}"
            break
    if damaged and not found:
        raise UsageError(
            f"Every checkpoint is damaged: {', '.join(damaged)}. Restore one, or start afresh in "
            "another run folder."
        )
    if damaged and found:
        warn(f"Damaged: {', '.join(damaged)}. Falling back to {source}, of step {found['step']}.")
    return found


def read_best(stores: Collection[CheckpointStore]) -> dict[str, Any] | None:
    best, damage = None, None
    for store in (store for store in stores if BEST in store.names()):
        try:
            contents = store.read(BEST)
            best = contents if best is None or is_better(contents, best) else best
        except checkpoint_file.DamagedError as error:
            damage = error
    if damage and not best:
        raise damage
    return best


def is_better(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Compare two best.pt files. After a rewind, the better one may be from the earlier step."""
    (name, rank), (other_name, other_rank) = (x.get(RANK, (None, 0)) for x in (one, other))
    if name is None or name != other_name:
        return bool(one["step"] > other["step"])
    return bool(rank < other_rank)


def read_from(source: Any) -> dict[str, Any]:
    """A checkpoint file, or the newest of a run; either by path or by URL."""
    contents = None
    if is_url(source):
        folder, _, name = source.rpartition("/")
        if not name.endswith(".pt"):
            contents = read_newest([CheckpointStore(source)])
        elif name in (store := CheckpointStore(folder, "")).names():
            contents = store.read(name)
    elif (path := Path(source).expanduser()).is_file():
        contents = checkpoint_file.read(path, str(path))
    else:
        contents = read_newest([CheckpointStore(path.parent if path.name == FOLDER else path)])
    if contents is None:
        raise UsageError(
            f'There is no checkpoint at {source}. Give a file, a run folder, "last" or "best".'
        )
    return contents


def step_of(name: str) -> int:
    match = _NUMBERED.fullmatch(name)
    return int(match[2]) if match else -1
