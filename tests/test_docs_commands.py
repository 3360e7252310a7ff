"""The commands and the label maps in the manual work.

`dpengine` commands are run, with a small network on synthetic scans. The others would need a
cluster, a download or many minutes, so their arguments are checked against what they accept.
"""

import configparser
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard import program
from torch.distributed import run as torchrun

from dpengine import kitti, lidar
from dpengine.cli.main import main, make_parser
from tests.test_docs import PAGES, ROOT, blocks

TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
SCRIPTS = blocks(TEXT, "sh")
COMMANDS = [
    words
    for script in SCRIPTS
    if not script.startswith("#!")  # tests/distributed runs the SLURM script
    for line in script.replace("\\\n", " ").splitlines()
    if (words := shlex.split(re.sub(r"(^|\s)#.*", "", line)))
]
SMALLER = {
    "train": "--plan narrow --voxel-size 2 --steps 1 --batches-per-step 1 --precision fp32",
    "doctor": "--seconds 0 --batch-size 1",
}


def test_every_block_is_of_a_kind_that_is_tested():
    assert set(re.findall(r"```(\w+)", TEXT)) <= {"python", "sh", "yaml", "text"}


def test_the_scripts_are_valid_shell():
    for script in SCRIPTS:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=30)


def test_the_label_maps_load():
    for text in blocks(TEXT, "yaml"):
        Path("map.yaml").write_text(text)
        assert kitti.LabelMap.load("map.yaml").classes


def test_the_dpengine_commands_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    kitti.write_synthetic("kitti", scans=1, beams=12, columns=60)
    scan = lidar.read_cloud("kitti/sequences/11/velodyne/000000.bin")
    for path in ("scan.pcd", "tiles/a.laz"):
        lidar.write_cloud(path, scan, np.zeros(len(scan), int), lidar.LabelMap.of({"any": 1}))
    Path("about.txt").write_text("name: Example\n")
    for code in blocks(TEXT, "python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)

    commands = dict.fromkeys(tuple(words[1:]) for words in COMMANDS if words[0] == "dpengine")
    for words in sorted(commands, key=lambda words: "train" not in words):
        smaller = " ".join(flags for name, flags in SMALLER.items() if name in words[:2])
        assert main([*words, *smaller.split()]) == 0, capsys.readouterr().err
    sys.modules.pop("networks")


def check_pip(arguments):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    action, target = arguments
    extras = re.fullmatch(r"\.(?:\[(.*)\])?", target)[1]
    assert action == "install"
    assert set(extras.split(",") if extras else []) <= set(settings["options.extras_require"])


def check_make(arguments):
    subprocess.run(
        ["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True, timeout=30
    )


def check_python(arguments):
    runpy.run_path(str(ROOT / arguments[0]))["parser"].parse_args(arguments[1:])


def check_torchrun(arguments):
    parsed = torchrun.parse_args(arguments)
    if parsed.module:
        make_parser().parse_args(parsed.training_script_args)


def check_rehearsal(arguments):
    assert importlib.util.find_spec(arguments[arguments.index("-m") + 1])


def check_hf(arguments):
    cli = [sys.executable, "-m", "huggingface_hub.cli.hf", arguments[0], "--help"]
    usage = subprocess.run(cli, check=True, capture_output=True, text=True, timeout=60).stdout
    assert all(flag in usage for flag in arguments if flag.startswith("--"))


def check_export(arguments):
    assert all(re.fullmatch(r"\w+=\S+", each) for each in arguments)


CHECKS = {
    "export": check_export,
    "hf": check_hf,
    "make": check_make,
    "pip": check_pip,
    "python": check_python,
    "tensorboard": lambda arguments: program.TensorBoard().configure(["tensorboard", *arguments]),
    "tests/rehearsal/run": check_rehearsal,
    "torchrun": check_torchrun,
}


@pytest.mark.filterwarnings("ignore:html5lib")  # from TensorBoard's own import
@pytest.mark.parametrize("line", sorted({shlex.join(x) for x in COMMANDS if x[0] != "dpengine"}))
def test_another_command_takes_its_arguments(line):
    name, *arguments = shlex.split(line)
    CHECKS[name](arguments)
