"""Checkpoint files: what is kept, damage, full disks, mirrors and weights alone."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import dpengine as dp
from dpengine.hooks import Checkpoint, Mirror
from dpengine.training.checkpoint import checkpoint_file, store
from tests import resumable
from tests.hooks.test_hooks import hook, run
from tests.oracle import labelled, mlp, twins

FIXTURES = Path(__file__).parents[1] / "fixtures"


def steps_in(folder="run/checkpoints"):
    return {path.name: torch.load(path)["step"] for path in Path(folder).iterdir()}


def test_the_last_few_the_best_and_the_keepers_are_kept():
    scores = iter([3.0, 1.0, 2.0])
    validation = dp.hooks.Validation(step=lambda model, batch: next(scores))
    engine = run("run", Checkpoint("1 step", keep=3, keep_every="5 steps"), validation)
    engine.fit(labelled(), labelled()[:1], epochs=3)
    numbered = {f"step-000000{n}.pt": n for n in (10, 11, 12)}
    keepers = {"keep-00000005.pt": 5, "keep-00000010.pt": 10}
    assert steps_in() == {"last.pt": 12, "best.pt": 8, **numbered, **keepers}


def test_training_goes_on_while_the_state_of_its_step_is_written(monkeypatch):
    went_on, save, weights = threading.Event(), checkpoint_file.write, {}

    def note(state):
        weights[state.step] = state.model[0].weight.clone()
        if state.step == 3:
            went_on.set()

    monkeypatch.setattr(checkpoint_file, "write", lambda *args: went_on.wait(30) and save(*args))
    run("run", Checkpoint("2 steps"), hook(on_step_end=note)).fit(labelled())
    assert torch.equal(
        torch.load("run/checkpoints/step-00000002.pt")["model"]["0.weight"], weights[2]
    )


def test_a_file_is_synced_before_it_is_moved_and_old_ones_go_last(monkeypatch):
    def noting(name, function):
        return lambda *args, **kwargs: events.append(name) or function(*args, **kwargs)

    engine, events = run("run", Checkpoint(keep=1), default_hooks=False), []
    engine.fit(labelled())
    monkeypatch.setattr(os, "fsync", noting("sync", os.fsync))
    monkeypatch.setattr(os, "replace", noting("move", os.replace))
    monkeypatch.setattr(store, "expired", noting("prune", store.expired))
    engine.fit(labelled())
    assert events == ["sync", "move", "sync"] * 2 + ["prune"]


@contextmanager
def files_limited_to(size):
    """The system then refuses to write past it, as on a full disk."""
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_nothing_that_was_saved(capsys):  # captured output goes to no file
    engine = run("run", Checkpoint("2 steps", keep=1))
    engine.fit(labelled())
    with (
        pytest.warns(RuntimeWarning, match="tr(y|ied) again") as caught,
        pytest.raises(OSError, match=r"step-00000012.pt could not be saved \(File too large\)"),
        files_limited_to(1000),
    ):
        engine.fit(labelled(), epochs=3)
    assert {"tfevents" in str(each.message) for each in caught} == {True, False}
    assert steps_in() == {"last.pt": 4, "step-00000004.pt": 4}
    engine.fit(labelled(), steps=13)
    assert steps_in() == {"last.pt": 13, "step-00000013.pt": 13}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_falls_back_loudly(damage):
    expected = run("run").fit(labelled(), epochs=3)
    damage(Path("run/checkpoints/last.pt"))
    with pytest.warns(RuntimeWarning, match=r"Damaged: .*last.pt.*step-00000008.pt, of step 8"):
        assert run("run").fit(labelled(), epochs=3, resume=True) == expected
    assert "Damaged" in Path("run/log.txt").read_text()
    for path in Path("run/checkpoints").glob("*.pt"):
        truncate(path)
    with pytest.raises(dp.UsageError, match="Every checkpoint is damaged"):
        run("run").fit(labelled(), epochs=4, resume=True)


def test_a_newer_format_is_refused_and_left_alone():
    run("run").fit(labelled(), epochs=2)
    path = Path("run/checkpoints/last.pt")
    torch.save(torch.load(path) | {"format_version": 99}, path)
    before = path.read_bytes()
    with pytest.raises(dp.UsageError, match=r"format 99.*Upgrade"):
        run("run").fit(labelled(), epochs=3, resume=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", range(1, checkpoint_file.FORMAT_VERSION + 1))
def test_every_format_still_resumes(version):
    """Each fixture is `resumable`'s run at step 4, with the losses that it went on to have."""
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(FIXTURES / f"format-{version}.pt", "run/checkpoints/last.pt")
    history = resumable.fit(resumable.engine("run"))
    expected = (FIXTURES / f"format-{version}-losses.txt").read_text().split()
    assert history["train/loss"] == pytest.approx(list(map(float, expected)), rel=1e-3)


def test_two_live_runs_cannot_share_a_folder():
    def intrude(state):
        with pytest.raises(dp.UsageError, match="Another run is writing"):
            run("run").fit(labelled(), resume=True)
        program = "import dpengine, torch; dpengine.Engine(torch.nn.ReLU(), run_dir='run').fit([1])"
        results.append(subprocess.run([sys.executable, "-c", program], capture_output=True))

    results = []
    run("run", hook(on_epoch_end=intrude)).fit(labelled())
    assert b"Another run is writing" in results[0].stderr


@pytest.fixture(params=["memory", "file"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path}/mirror"


def test_a_run_resumes_from_its_mirror_on_another_machine(url):
    def engine(run_dir):
        torch.manual_seed(0)
        return run(run_dir, Mirror(url), Checkpoint("1 step", keep_every="3 steps"))

    expected = run(False).fit(labelled(), labelled(), epochs=3)
    engine("first").fit(labelled(), labelled(), epochs=2)
    with pytest.raises(dp.UsageError, match="already holds another run"):
        engine("fresh").fit(labelled())
    assert engine("second").fit(labelled(), labelled(), epochs=3, resume=True) == expected

    files, path = fsspec.url_to_fs(f"{url}/checkpoints")
    names = {each.rpartition("/")[2] for each in files.glob(f"{path}/*.pt")}
    assert {name for name in names if not name.startswith("step")} == {
        "last.pt",
        "best.pt",
        *(f"keep-{step:08}.pt" for step in (3, 6, 9, 12)),
    }
    assert len(names) == 8
    engine("third").load("best")
    for source, step in [(url, 12), (f"{url}/checkpoints/keep-00000006.pt", 6), ("first", 8)]:
        assert len(run(False).fit(labelled(), steps=1, resume=source)["train/loss"]) == step


def test_a_mirror_that_fails_warns_and_catches_up(url, monkeypatch):
    mirror, failed = Mirror(url), threading.Event()
    put = mirror.store.files.put_file

    def flaky(*args):
        if not failed.is_set():
            failed.set()
            raise ConnectionError
        put(*args)

    def wait(state):
        if state.step == 1:
            assert failed.wait(30)
            mirror._uploader.wait()

    monkeypatch.setattr(mirror.store.files, "put_file", flaky)
    with pytest.warns(RuntimeWarning, match="Mirroring .* failed"):
        run("run", mirror, hook(on_step_start=wait), Checkpoint(keep_every="1 step")).fit(
            labelled()
        )
    assert {"last.pt", "keep-00000001.pt"} <= set(mirror.store.names())


def test_a_mirror_that_is_ahead_wins_and_another_runs_is_refused(url):
    run("first", Mirror(url)).fit(labelled(), labelled())
    run("second", Mirror(url)).fit(labelled(), labelled(), epochs=3, resume=True)
    back = run("first", Mirror(url))
    assert len(back.fit(labelled(), labelled(), resume=True)["train/loss"]) == 16
    run("other").fit(labelled(), epochs=9)
    with pytest.raises(dp.UsageError, match="already holds another run"):
        run("other", Mirror(url)).fit(labelled(), resume=True)


def test_a_last_upload_that_fails_is_an_error_and_can_be_repeated(url, monkeypatch):
    mirror = Mirror(url)
    with monkeypatch.context() as patch:
        patch.setattr(mirror.store.files, "put_file", lambda *_: 1 / 0)
        with pytest.raises(OSError, match="could not be mirrored"):
            run("run", mirror).fit(labelled(), labelled(), epochs=1)
    run("run", Mirror(url)).fit(labelled(), labelled(), epochs=1, resume=True)
    assert sorted(mirror.store.names()) == ["best.pt", "last.pt", "step-00000004.pt"]


def scoring(*scores):
    remaining = iter(scores)
    return dp.hooks.Validation(step=lambda model, batch: next(remaining))


def test_a_rewound_run_overwrites_neither_the_best_nor_later_checkpoints():
    run("run", Checkpoint(keep_every="1 epoch"), scoring(5.0, 3.0, 1.0)).fit(labelled(), [0], 3)
    rewound = run("run", Checkpoint(keep_every="1 epoch"), scoring(4.0))
    rewound.fit(labelled(), [0], resume="run/checkpoints/keep-00000004.pt")
    assert torch.load("run/checkpoints/best.pt")["step"] == 12
    (aside,) = Path("run/checkpoints").glob("superseded-at-4-*")
    assert sorted(steps_in(aside).values()) == [8, 8, 12, 12]


def test_a_failed_copy_holds_up_neither_the_last_nor_the_next_best(monkeypatch):
    copy, failures = shutil.copyfile, iter([False, True, False])

    def flaky(*args):
        if next(failures):
            raise OSError("full")
        copy(*args)

    engine = run("run", scoring(5.0, 1.0, 4.0), hook(on_step_start=lambda _: engine_waits()))
    engine_waits = engine._run.hooks.hooks[-1]._writer.wait
    monkeypatch.setattr(shutil, "copyfile", flaky)
    with pytest.warns(RuntimeWarning, match="best.pt could not be saved"):
        engine.fit(labelled(), [0], epochs=3)
    assert steps_in() == {
        "best.pt": 12,
        "last.pt": 12,
        "step-00000008.pt": 8,
        "step-00000012.pt": 12,
    }


def test_mistakes_are_named():
    with pytest.raises(dp.UsageError, match="one Checkpoint hook"):
        run("run", Checkpoint(), Checkpoint())
    with pytest.raises(dp.UsageError, match="nothing to copy"):
        run("run", Mirror("memory://unused"), default_hooks=False)
    with pytest.raises(dp.UsageError, match="is a URL"):
        run("run").save("memory://unused/a.pt")
    run("run", dp.hooks.WeightAverage()).fit(labelled())
    with pytest.raises(dp.UsageError, match=r"\['SGD'\], but the Engine's are \['AdamW'\]"):
        run("run", optimizer=None).fit(labelled(), resume=True)
    with pytest.warns(RuntimeWarning) as caught:
        run("run").fit(labelled()[:5], resume=True)
    assert "WeightAverage" in str(caught[0].message)
    assert "has 5 batches" in str(caught[1].message)


def test_exported_weights_are_a_plain_state_dict_with_its_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    dp.Engine(model).export("weights.pt")
    saved = torch.load("weights.pt", weights_only=True)
    torch.testing.assert_close(saved, model.state_dict(), check_device=False)
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()


def with_a_child_named_module():
    return nn.Sequential(OrderedDict(module=mlp()))


@pytest.mark.parametrize("make", [mlp, with_a_child_named_module])
@pytest.mark.parametrize("how", ["plain", "DataParallel", "checkpoint", "nested"])
def test_weights_load_however_they_were_saved(make, how):
    source, model = twins(make)[0], make().double()
    if how == "checkpoint":
        dp.Engine(source, "cpu").save("saved.pt")
    else:
        weights = (source if how == "plain" else dp.DataParallel(source, "cpu")).state_dict()
        torch.save({"state_dict": weights, "epoch": 3} if how == "nested" else weights, "saved.pt")
    report = dp.load_weights(model, "saved.pt")
    assert report.loaded == list(model.state_dict())
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_fine_tuning_with_another_head_reports_what_did_not_fit(capsys):
    source, model = mlp().append(nn.PReLU()), mlp()
    model[2], model[1] = nn.Linear(8, 7), nn.LayerNorm(8, bias=False)
    report = dp.load_weights(model, source.state_dict())
    assert (report.missing, report.unexpected) == (["1.weight"], ["3.weight"])
    assert torch.equal(model[0].weight, source[0].weight)
    assert "of another shape: 2.weight, 2.bias" in capsys.readouterr().err
    with pytest.raises(dp.UsageError, match="None of the weights fits"):
        dp.load_weights(nn.Linear(2, 2), source.state_dict())


def test_a_rewind_sets_the_mirrors_later_files_aside(url):
    def hooks():
        return Mirror(url), Checkpoint("1 step", keep_every="2 steps")

    run("first", *hooks()).fit(labelled(), steps=4)
    remote = Mirror(url).store
    later = remote.files.cat_file(f"{remote.path}/keep-00000004.pt")
    run("second", *hooks()).fit(labelled(), steps=4, resume=f"{url}/checkpoints/keep-00000002.pt")
    (aside,) = remote.files.glob(f"{remote.path}/superseded-at-2-*/keep-00000004.pt")
    assert remote.files.cat_file(aside) == later
    assert "keep-00000004.pt" in remote.names()


def test_weights_load_from_safetensors():
    from safetensors.torch import save_file

    model, saved = mlp(), mlp().state_dict()
    save_file(saved, "model.safetensors")
    dp.load_weights(model, "model.safetensors")
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    Path("model.safetensors").write_bytes(b"half a file")
    with pytest.raises(dp.UsageError, match="is damaged"):
        dp.load_weights(model, "model.safetensors")


def test_validation_without_a_loss_says_once_why_there_is_no_best():
    validation = dp.hooks.Validation(step=lambda model, batch: {"iou": 0.5, "f1": 0.5})
    with pytest.warns(RuntimeWarning, match=r'reports iou, f1.*highest="iou"') as caught:
        run("run", validation).fit(labelled(), labelled(), epochs=2)
    assert len(caught) == 1
    assert "best.pt" not in steps_in()


def test_another_try_at_the_same_step_is_noticed_by_any_training_tag():
    def engine(run_dir, value):
        torch.manual_seed(0)
        return run(run_dir, hook(on_step_end=lambda state: state.log("train/critic/loss", value)))

    engine("run", 1).fit(labelled())
    engine("other", 2).fit(labelled())
    engine("run", 1).fit(labelled(), epochs=1, resume=True)
    assert not list(Path("run/checkpoints").glob("superseded-*"))
    rewound = engine("run", 2)
    rewound.load("last")
    rewound.fit(labelled(), resume="other")
    (aside,) = Path("run/checkpoints").glob("superseded-*")
    assert steps_in(aside) == {"step-00000004.pt": 4}
