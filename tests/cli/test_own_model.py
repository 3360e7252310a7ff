"""`--model`, and the workflow of a paper: splits, longer runs and the submission's description."""

import itertools
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import dpengine as dp
from dpengine.cli.recipe_flags import model_and_folder
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.own_model import build_model
from tests.kitti_files import error, run, scores

MODELS = """\
import MinkowskiEngine as ME
import torch
from torch import nn

from dpengine import sparse


class Voxels(nn.Module):
    def __init__(self, in_channels, out_channels, D=3):
        super().__init__()
        self.first = ME.MinkowskiConvolution(in_channels, 4, kernel_size=3, dimension=D)
        self.last = ME.MinkowskiConvolution(4, out_channels, kernel_size=1, dimension=D)

    def forward(self, x, return_features=False):
        return self.last(ME.MinkowskiFunctional.relu(self.first(x)))


class Field(Voxels):
    def forward(self, x: ME.TensorField):
        return {"logits": super().forward(x.sparse()).slice(x), "other": None}


class Coarse(nn.Sequential):
    def __init__(self, channels, classes):
        super().__init__(ME.MinkowskiConvolution(channels, classes, 2, stride=2, dimension=3))


class Plain(nn.Linear):
    def forward(self, features, coordinates):
        return super().forward(features), coordinates


def builtin(channels, classes):
    return sparse.Convolution(channels, classes, 3)


def too_few(channels, classes):
    return nn.Linear(channels, 2)


def configured(config):
    pass


def swapped(num_classes=19, in_channels=6):
    return nn.Linear(in_channels, num_classes)


def with_widths(features, hidden=32, out_channels=96, *, n_classes=19):
    assert (hidden, out_channels) == (32, 96)
    return nn.Linear(features, n_classes)


def classes_alone(num_classes, **options):
    return nn.LazyLinear(num_classes)


def no_arguments():
    return nn.Linear(4, 5)


def compiled(*numbers):
    return torch.compile(nn.Linear(*numbers), backend="eager")


class Named(nn.Linear):
    def forward(self, x):
        return {"features": x, "seg_logits": super().forward(x)}


def frozen(channels, classes):
    return nn.Identity()


instance = nn.Linear(6, 19)


def no_module(channels, classes):
    return "model"
"""
_NUMBERS = itertools.count()


@pytest.fixture
def module(monkeypatch):
    """The name of a module in the current folder that no other test has imported."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    name = f"own_networks_{next(_NUMBERS)}"
    Path(f"{name}.py").write_text(MODELS)
    yield name
    sys.modules.pop(name, None)


def train(data, *more):
    small = "--devices", "cpu,cpu", "--steps", 1, "--scans-per-batch", 1
    return "train", "--data", data, "--run-dir", "run", *small, *more


def voxels():
    cells = torch.randint(-3, 3, (60, 3)).unique(dim=0)
    cells = dp.sparse.batch_coordinates([cells[torch.randperm(len(cells))]]).int()
    return torch.randn(len(cells), 4), cells


@pytest.mark.parametrize(
    "backend", ["builtin", pytest.param("minkowski", marks=pytest.mark.minkowski)]
)
@pytest.mark.filterwarnings("ignore:torch.sparse.SparseTensor", "ignore:Sparse invariant")  # ME's
@pytest.mark.parametrize("name", ["Voxels", "Field", "Coarse"])
def test_models_in_minkowskis_style_give_each_voxel_its_row(module, name, backend, request):
    if backend == "minkowski":
        request.getfixturevalue("me")
    model = build_model(f"{module}:{name}", [str(Path.cwd())], 4, 5, backend)
    features, cells = voxels()
    x = dp.sparse.SparseTensor(features, cells)
    if name == "Coarse":
        oracle = dp.sparse.Convolution(4, 5, 2, stride=2)
        oracle.load_state_dict(model[0].state_dict())
        rows = dict(zip(map(tuple, oracle(x).C.tolist()), oracle(x).F, strict=True))
        expected = torch.stack([rows[tuple(cell)] for cell in (cells // 2 * 2).tolist()])
    else:
        layers = dp.sparse.Convolution(4, 4, 3), dp.sparse.Convolution(4, 5, 1)
        for layer, own in zip(layers, (model.first, model.last), strict=True):
            layer.load_state_dict(own.state_dict())
        expected = layers[1](dp.sparse.ReLU()(layers[0](x))).F
    torch.testing.assert_close(model(features, cells), expected)


def test_other_kinds_of_forward(module):
    features, cells = voxels()
    plain, builtin, linear = (
        build_model(name, [str(Path.cwd())], 4, 5, "builtin")
        for name in (f"{module}:Plain", f"{module}:builtin", "torch.nn:Linear")
    )
    for model in (plain, linear):
        torch.testing.assert_close(model(features, cells), features @ model.weight.T + model.bias)
    expected = builtin.forward(dp.sparse.SparseTensor(features, cells)).F
    torch.testing.assert_close(builtin(features, cells), expected)


@pytest.mark.parametrize(
    "name", ["swapped", "with_widths", "classes_alone", "no_arguments", "compiled", "Named"]
)
def test_factories_as_people_write_them(module, name):
    model = build_model(f"{module}:{name}", [str(Path.cwd())], 4, 5, "builtin")
    features, cells = voxels()
    with torch.compiler.set_stance("force_eager"):
        logits = model(features, cells)
    assert model.weight.shape == (5, 4)
    torch.testing.assert_close(logits, features @ model.weight.T + model.bias)


def test_the_named_file_is_imported_and_no_namesake(module):
    package = Path(f"project/{module}")
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "layers.py").write_text("from torch.nn import Linear")
    (package / "net.py").write_text("from .layers import Linear")
    sys.path.insert(0, str(Path.cwd()))  # which has a module of the package's name
    name, folder = model_and_folder(f"{package}/net.py:Linear")
    assert build_model(name, [folder], 4, 5, "builtin").weight.shape == (5, 4)
    Path("code.py").touch()
    with pytest.raises(dp.UsageError, match="Python has a module named code too"):
        build_model("code:build", [str(Path.cwd())], 4, 5, "builtin")


def test_a_run_with_an_own_model_works_from_another_folder(
    module, synthetic_scans, capsys, monkeypatch
):
    first = scores(capsys, *train(synthetic_scans, "--model", f"{module}:Voxels"))
    assert "one at a time" not in Path("run/log.txt").read_text()
    run_dir, home = Path("run").absolute(), str(Path.cwd())
    del sys.modules[module]
    sys.path.remove(home)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert scores(capsys, "evaluate", "--run-dir", run_dir) == first
    assert run("train", "--run-dir", run_dir, "--resume", "--steps", 2) == 0
    assert run("predict", "--run-dir", run_dir, "--zip", "s.zip") == 0
    dp.load_weights(sys.modules[module].Voxels(6, 19), run_dir / "checkpoints/last.pt")
    assert "another model" in error(
        capsys, "train", "--run-dir", run_dir, "--resume", "--model", f"{module}:Field"
    )


def test_a_model_may_be_given_as_a_file(module, synthetic_scans):
    Path("code").mkdir()
    Path(f"{module}.py").rename(f"code/{module}.py")
    assert run(*train(synthetic_scans, "--model", f"code/{module}.py:Plain")) == 0
    assert Recipe.load(Path("run")).model == f"{module}:Plain"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere.at_all:build", "can't be found"),
        ("{}:absent", "defines no absent"),
        ("{}:configured", "is given only the numbers"),
        ("{}:instance", "Name the function or the class"),
        ("{}:frozen", "no parameter to train"),
        ("{}:no_module", "must return a torch.nn.Module"),
        ("{}:too_few", "must give 19 logits"),
    ],
)
def test_a_wrong_model_gets_a_reason(module, synthetic_scans, capsys, name, message):
    assert run(*train(synthetic_scans, "--model", name.format(module))) == 1
    assert message in capsys.readouterr().err


def test_the_multi_scale_network_trains_and_is_scored_again(synthetic_scans, capsys):
    first = scores(capsys, *train(synthetic_scans, "--network", "minkunet-v2"))
    assert scores(capsys, "evaluate", "--run-dir", "run", "--devices", "cpu,cpu") == first
    dp.load_weights(
        dp.sparse.MinkUNet(6, 19, "narrow", multi_scale=True), "run/checkpoints/last.pt"
    )


def test_training_on_train_and_val(synthetic_scans, capsys):
    both = train(synthetic_scans, "--train-split", "train+val")
    with pytest.warns(UserWarning, match="2 of the 2 validation scans are also trained on"):
        assert run(*both, "--run-dir", "overlapping") == 0
    assert scores(capsys, *both, "--val-split", "none") == {}
    with pytest.warns(UserWarning, match="trained on 2 of these 2 scans"):
        assert run("evaluate", "--run-dir", "run") == 0
    assert run("predict", "--run-dir", "run", "--split", "train", "--out", "out") == 0
    from_files = ("score", "--data", synthetic_scans, "--predictions", "out", "--split", "train")
    evaluated = scores(capsys, "evaluate", "--run-dir", "run", "--split", "train")
    assert evaluated == scores(capsys, *from_files)
    assert Path("run/scores-last-train.csv").exists()


def test_the_start_and_a_rising_learning_rate_are_announced(synthetic_scans, capsys):
    assert run(*train(synthetic_scans, "--schedule", "drops", "--steps", 3)) == 0
    printed = capsys.readouterr().err
    assert printed.startswith("Preset quick: minkunet (narrow), 0.2 m voxels, 3 steps.")
    assert "learning rate" not in printed
    assert run("train", "--run-dir", "run", "--resume", "--steps", 5) == 0
    assert "learning rate rises from 8e-05 to 0.008" in capsys.readouterr().err


def test_a_submissions_description(synthetic_scans, capsys):
    data = shutil.copytree(synthetic_scans, Path("data"))
    (data / "sequences/11/velodyne/000001.bin").rename(data / "sequences/11/velodyne/1.bin")
    assert run(*train(data, "--model", "torch.nn:Linear")) == 0
    predict = ("predict", "--run-dir", "run", "--overwrite", "--zip", "s.zip")
    assert run(*predict) == 0
    assert "--description" in capsys.readouterr().err
    Path("about.txt").write_bytes("name: Réseau\r\n\r\ncode url: \r\n".encode("utf-8-sig"))
    assert run(*predict, "--description", "about.txt") == 0
    with zipfile.ZipFile("s.zip") as archive:
        assert archive.read("description.txt").decode() == "name: Réseau\ncode url:\n"
        assert "sequences/11/predictions/000001.label" in archive.namelist()
    assert "Anonymous" not in capsys.readouterr().err
    Path("about.txt").write_text("My method")
    assert run(*predict, "--description", "about.txt") == 0
    assert "Anonymous" in capsys.readouterr().err
    assert "takes a text file" in error(capsys, *predict, "--description", "My method")
