"""Mirrors on storage that behaves as S3 or SFTP does."""

import itertools
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import dpengine as dp
from dpengine.hooks import Checkpoint, Mirror
from dpengine.training.checkpoint.store import Saved
from tests.hooks.test_hooks import hook, run
from tests.oracle import labelled


class Buckets(fsspec.AbstractFileSystem):
    """Like s3fs, it has no folders and no rename, and `makedirs` creates a bucket."""

    protocol = ("s3", "stand-in")
    cachable = False

    def makedirs(self, path, exist_ok=False):
        self.buckets.add(path.partition("/")[0])

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        found = {} if path else dict.fromkeys(self.buckets, "directory")
        for key in self.objects:
            if key.startswith(f"{path}/"):
                name, slash, _ = key.removeprefix(f"{path}/").partition("/")
                found[f"{path}/{name}"] = "directory" if slash else "file"
        if not found:
            raise FileNotFoundError(path)
        return [{"name": x, "type": found[x], "size": 0} if detail else x for x in found]

    def pipe_file(self, path, value):
        if path.partition("/")[0] not in self.buckets:
            raise FileNotFoundError("The specified bucket does not exist")
        self.objects[path] = value

    def cat_file(self, path):
        return self.objects[path]

    def put_file(self, source, path):
        self.pipe_file(path, Path(source).read_bytes())
        self.calls.append(("upload", path.rpartition("/")[2]))

    def get_file(self, path, target):
        Path(target).write_bytes(self.objects[path])

    def cp_file(self, source, path):
        self.pipe_file(path, self.objects[source])
        self.calls.append(("copy", path.rpartition("/")[2]))

    def rm_file(self, path):
        del self.objects[path]


@pytest.fixture
def store():
    class Store(Buckets):
        buckets, objects, calls = {"bucket"}, {}, []

    fsspec.register_implementation("stand-in", Store, clobber=True)
    return Store


def in_step(mirror):
    """Hooks that upload every checkpoint, and skip none."""
    saver = Checkpoint("1 step", keep_every="2 steps")

    def wait(state):
        saver._writer.wait()
        mirror._uploader.wait()

    return mirror, saver, hook(on_step_start=wait)


def steps_in(mirror):
    return {name: mirror.store.read(name)["step"] for name in mirror.store.names()}


@pytest.mark.parametrize("protocol", [("s3", "stand-in"), "stand-in"], ids=["S3", "unknown"])
def test_a_misspelt_bucket_is_an_error_and_is_not_created(store, protocol):
    store.protocol = protocol
    with pytest.raises(dp.UsageError, match=r"bucket of stand-in://bukcet/run.* doesn't exist"):
        run("run", Mirror("stand-in://bukcet/run")).fit(labelled(), resume=True)
    assert (store.buckets, store.objects) == ({"bucket"}, {})
    run("run", mirror := Mirror("stand-in://bucket/run")).fit(labelled(), resume=True)
    assert steps_in(mirror)["last.pt"] == 4


def test_a_checkpoint_is_uploaded_once_and_copied_once_for_each_other_name(store):
    run("run", *in_step(Mirror("stand-in://bucket/run"))).fit(labelled(), steps=2)
    assert store.calls == [
        ("upload", "step-00000001.pt"),
        ("copy", "last.pt"),
        ("upload", "step-00000002.pt"),
        ("copy", "keep-00000002.pt"),
        ("copy", "last.pt"),
    ]


@pytest.mark.parametrize("name", ["lr[12]", "lr*", "lr?"])
@pytest.mark.parametrize("root", ["stand-in://bucket", "memory://{}", "file://{}"])
def test_glob_characters_are_part_of_the_name(store, tmp_path, root, name):
    root = root.format(tmp_path)
    run("other", *in_step(other := Mirror(f"{root}/lr1"))).fit(labelled(), steps=2)
    before = steps_in(other)
    run("run", *in_step(mirror := Mirror(f"{root}/{name}"))).fit(labelled(), steps=2)
    assert steps_in(mirror) == before
    first = f"{root}/{name}/checkpoints/step-00000001.pt"
    run("rewound", mirror := Mirror(f"{root}/{name}")).fit(labelled(), steps=2, resume=first)
    assert steps_in(other) == before
    assert "keep-00000002.pt" not in mirror.store.names()


@pytest.mark.parametrize("fatal", range(3))
def test_a_write_that_stops_halfway_damages_no_checkpoint(tmp_path, monkeypatch, fatal):
    run("run", *in_step(mirror := Mirror(f"file://{tmp_path}/mirror"))).fit(labelled(), steps=2)
    copy, count = LocalFileSystem.cp_file, itertools.count()

    def halfway(self, source, target):
        if next(count) == fatal:
            Path(target).write_bytes(Path(source).read_bytes()[:100])
            raise ConnectionError
        copy(self, source, target)

    before = steps_in(mirror)
    monkeypatch.setattr(LocalFileSystem, "cp_file", halfway)
    mirror._enqueue(Saved(Path("run/checkpoints"), 2, ["keep-00000002.pt"], 2))
    mirror._uploader.wait()
    assert mirror._uploader.errors
    assert steps_in(mirror) == before


def test_an_upload_that_is_overtaken_keeps_each_name_to_its_own_step(store):
    run("run", Checkpoint("1 step", keep_every="1 step")).fit(labelled())
    mirror, folder = Mirror("stand-in://bucket/run"), Path("run/checkpoints")
    for step in (1, 3):  # the first is pruned already, and last.pt is ahead of both
        mirror._enqueue(Saved(folder, step, [f"keep-{step:08}.pt"], 2))
        mirror._uploader.wait()
    assert not mirror._uploader.errors
    numbered = {"keep-00000001.pt": 1, "keep-00000003.pt": 3, "step-00000003.pt": 3}
    assert steps_in(mirror) == {"last.pt": 3, **numbered}


def test_files_that_a_resume_makes_up_for_hold_their_own_steps(store):
    run("run", Checkpoint(keep_every="3 steps")).fit(labelled())
    mirror = Mirror("stand-in://bucket/run")
    run("run", mirror, Checkpoint(keep_every="3 steps")).fit(labelled(), epochs=1, resume=True)
    assert steps_in(mirror) == {"keep-00000003.pt": 3, "step-00000004.pt": 4, "last.pt": 4}


def test_storage_that_can_rename_but_not_copy(tmp_path, monkeypatch):
    def rename(self, old, new):
        self.pipe_file(new, self.cat_file(old))
        self.rm_file(old)

    monkeypatch.setattr(MemoryFileSystem, "mv", rename)
    monkeypatch.setattr(MemoryFileSystem, "cp_file", fsspec.AbstractFileSystem.cp_file)
    run("run", *in_step(mirror := Mirror(f"memory://{tmp_path}"))).fit(labelled(), steps=2)
    local = {x.name: torch.load(x)["step"] for x in Path("run/checkpoints").iterdir()}
    assert steps_in(mirror) == local
