"""Write tests/release/fixtures with the released commit, 211f015. From the repository's root:

    mkdir -p build/release && git archive 211f015 dpengine docs | tar -x -C build/release
    PYTHONPATH=build/release python tests/release/make_fixtures.py

The fixtures stand for files that users already have. If a test of them fails, fix the library.
"""

import functools
import getpass
import inspect
import io
import lzma
import pickle
import pkgutil
import re
import shutil
import signal
import socket
import tarfile
import tempfile
import warnings
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import interface
import programs
import torch

import dpengine as dp
from dpengine import hooks, kitti, sparse
from dpengine.kitti import jobs

RELEASE = Path(dp.__file__).resolve().parents[1]
FIXTURES = Path(__file__).resolve().parent / "fixtures"


def main():
    assert (RELEASE / "dpengine/parallel/crew.py").exists(), "This dpengine is not the release."
    FIXTURES.mkdir(exist_ok=True)
    # The run folders then record relative paths, which are valid wherever they are unpacked.
    relative = mock.patch.object(Path, "absolute", lambda path: path)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), relative:
        torch.manual_seed(0)
        stopped_run()
        stopped_kitti_run()
        fault_file()
        whole_models()
        api = documented_names()
        described = {
            "names": api,
            "commands": interface.commands(),
            "presets": interface.presets(),
            "pickled": pickled_objects(api),
        }
        (FIXTURES / "interface.json").write_text(interface.as_lines(described))


class Interrupt:
    """Presses Ctrl-C during a step."""

    def __init__(self, step):
        self.step = step

    def on_step_start(self, state):
        if state.step == self.step - 1:
            signal.raise_signal(signal.SIGINT)


def stopped_run():
    with suppress(KeyboardInterrupt):
        programs.fit("run", Interrupt(10))
    torch.save(programs.fit("unbroken"), "expected.pt")
    pack("run", "run", "expected.pt")


def stopped_kitti_run():
    kitti.write_synthetic("scans", scans=4, beams=8, columns=48)
    for folder in Path("scans/sequences").iterdir():
        if folder.name not in ("00", "08"):
            shutil.rmtree(folder)
    options = [*programs.KITTI_OPTIONS.split(), "--validate-every", "4 steps"]
    with mock.patch.object(jobs._Recorder, "on_step_start", create=True) as hook:
        hook.side_effect = Interrupt(3).on_step_start
        assert programs.train_kitti("kitti-run", *options) == 130
    assert programs.train_kitti("kitti-unbroken", *options) == 0
    torch.save(programs.last_weights("kitti-unbroken"), "expected.pt")
    pack("kitti-run", "kitti-run", "scans", "expected.pt")


def clouds():
    points = torch.rand(2, 60, 3, dtype=torch.float64) * 4
    batch = sparse.collate([sparse.make_sample(x, x, 0.2, (x[:, 0] > 2).long()) for x in points])
    return {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}


def fault_file():
    model, batch = sparse.MinkUNet(3, 2, programs.TINY).double(), clouds()
    x = sparse.MapBuilder(model, 3)(sparse.SparseTensor(batch["features"], batch["coordinates"]))
    spoilt = {
        "x": x,
        "labels": batch["labels"],
        "scale": dp.Shared(torch.tensor([1, torch.nan])),
        "names": dp.Samples(["first", "second"]),
        "rows": dp.Clouds(batch["coordinates"]),
        "more": dp.Fields([batch["points"]]),
    }
    engine = dp.Engine(model, programs.DEVICES, step=programs.sparse_step, run_dir="faulty")
    with warnings.catch_warnings(action="ignore"):
        engine.fit([spoilt])
    shutil.move("faulty/faults", "faults")
    fault = torch.load("faults/step-00000001.pt", weights_only=False)
    torch.save(programs.replay(fault), "expected.pt")
    pack("fault", "faults", "expected.pt")


def whole_models():
    batch = clouds()
    voxels = [batch["features"], dp.Clouds(batch["coordinates"])]
    points = [batch[name] for name in ("features", "coordinates", "point_features", "point_voxel")]
    unet = sparse.MinkUNet(3, 2, programs.TINY)
    point_voxel = sparse.PointVoxelNet(3, 6, 2, programs.TINY)
    saved = {
        "unet": (dp.DataParallel(unet, programs.DEVICES).double(), voxels),
        "point-voxel": (dp.DataParallel(point_voxel, ["cpu"]).double(), points),
    }
    programs.call_models(saved)  # a saved model has usually been trained
    for model, _ in saved.values():
        model.eval()
    torch.save(saved, "models.pt")
    torch.save(programs.call_models(saved), "expected.pt")
    pack("models", "models.pt", "expected.pt")


def documented_names():
    """Everything that the release's docs/api.md lists, by its import path."""
    page = (RELEASE / "docs/api.md").read_text("utf-8").partition("## Commands")[0]
    names = {}
    for line in page.splitlines():
        if line.startswith("## "):
            module = line[3:]
        elif line.startswith("### "):
            value = pkgutil.resolve_name(path := f"{module}.{line[4:]}")
            names[path] = entry = {}
            if inspect.isclass(value) and issubclass(value, BaseException):
                entry["base"] = value.__base__.__name__
            elif not callable(value) and path != "dpengine.__version__":
                entry["value"] = interface.plain(value)
        elif re.match(r"`\w+\(.*\)`$", line):
            entry["arguments"] = interface.arguments(value)
        elif member := re.match(r"- `(\w+)(\(?)", line):
            if member[2]:
                method = interface.arguments(getattr(value, member[1]))
                names[f"{path}.{member[1]}"] = {"arguments": method}
            else:
                entry.setdefault("attributes", []).append(member[1])
    return names


def pickled_objects(api):
    """Pickle every public name, and instances of the classes. Returns the paths that they hold."""
    model = torch.nn.Linear(2, 2)
    engine = dp.Engine(model, programs.DEVICES, loss=torch.nn.MSELoss(), run_dir=False)
    batches = [(torch.rand(2, 2), torch.rand(2, 2))] * 2
    varied = kitti.SemanticKitti("scans", "train", 1, augment=kitti.Augmentation(mix="both"))
    dataset = kitti.SemanticKitti("scans", "val", 1)
    unet = sparse.MinkUNet(4, 19, programs.TINY)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    optional = "Bottlenecks EarlyStopping Faults LocalSGD Profiler Progress Record ReleaseCache"
    optional += " Checkpoint TensorBoard Validation WeightAverage"
    instances = {
        "history": engine.fit(batches),
        "report": engine.check(batches),
        "precision": dp.Precision("fp16", 128),
        "quantity": dp.Mean(torch.ones(()), 2) + dp.Sum(torch.ones(())),
        "whole batch": (whole := dp.WholeBatch(torch.nn.MSELoss()), whole(*batches[0])),
        "loaders": dp.Sharded(dp.Capped(batches, 1)),
        "data sets": (dataset, varied),
        "scores": kitti.scoring_step(unet.eval(), kitti.collate([dataset[0]])),
        "step": functools.partial(kitti.training_step, lovasz=1),
        "pictures": kitti.Pictures(dataset),
        "map builder": sparse.MapBuilder(unet, 4),
        "voxels": sparse.voxelize(torch.rand(4, 3), 1),
        "hooks": [hooks.Schedule(scheduler), hooks.BatchNormMomentum(abs)],
    }
    for name in [*optional.split(), "Mirror"]:
        hook = getattr(hooks, name)(*["memory://run"] * (name == "Mirror"))
        with suppress(AttributeError, TypeError):  # some hold a closure or a lock
            instances["hooks"].append(pickle.loads(pickle.dumps(hook)))
    public = {path: pkgutil.resolve_name(path) for path in api}
    public = {
        path: value
        for path, value in public.items()
        if callable(value) and "." not in value.__qualname__
    }
    torch.save({"public": public, "instances": instances}, "objects.pt")
    pack("objects", "objects.pt", "scans")
    files = ["objects.pt", "models.pt", "faults/step-00000001.pt"]
    found = {
        x for file in files for x in torch.serialization.get_unsafe_globals_in_checkpoint(file)
    }
    return {path: True for path in sorted(found) if path.startswith("dpengine")}


def pack(name, *paths):
    """Write an archive, which must say nothing about the machine that made it."""

    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for path in paths:
            archive.add(path, filter=anonymous)
    places = RELEASE, FIXTURES.parent, Path.cwd(), Path.home(), Path(torch.__file__).parent
    for private in (*map(str, places), socket.gethostname(), getpass.getuser()):
        if len(private) > 3:  # a shorter name turns up in the weights by chance
            assert private.encode() not in packed.getvalue(), f"{name} would hold {private}"
    (FIXTURES / f"{name}.tar.xz").write_bytes(lzma.compress(packed.getvalue()))


if __name__ == "__main__":
    main()
