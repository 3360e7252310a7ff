"""Several processes, on loopback, against one."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import dpengine as dp
from dpengine.distributed.joining import share_of
from tests import scenarios
from tests.launching import python, torchrun
from tests.oracle import (
    assert_close,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    sgd,
)
from tests.scenarios import LAYOUTS, SAMPLES

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.timeout(280),
]
in_every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    output, status = python("-m", "tests.scenarios", cwd=folder)
    assert status == 0, output[-6000:]
    return folder


@pytest.fixture
def results(folder):
    """What each process of a layout returned."""

    def load(layout, name):
        return [torch.load(path) for path in sorted(folder.glob(f"{layout}-{name}-*.pt"))]

    return load


@in_every_layout
@pytest.mark.parametrize("scenario", scenarios.ALIKE)
def test_every_process_gets_what_one_would(results, layout, scenario):
    expected = scenario(["cpu"] * sum(LAYOUTS[layout]))
    assert_close(results(layout, scenario.__name__), [expected] * len(LAYOUTS[layout]))


@in_every_layout
def test_against_a_plain_loop_with_an_uneven_last_step(results, layout):
    reference = scenarios.built()
    plain_loop(reference, groups(labelled(), sum(LAYOUTS[layout])) * 2, cross_entropy)
    for weights, _ in results(layout, "streamed"):
        assert_close(weights, reference.state_dict())


@in_every_layout
def test_each_sample_is_loaded_by_one_process_once(results, layout):
    each = results(layout, "loading")
    assert all(each)
    assert sorted(index for own in each for index in own) == list(range(SAMPLES))


@in_every_layout
def test_processes_and_epochs_never_augment_alike(results, layout):
    draws = [draw for own in results(layout, "augmenting") for draw in own]
    assert len(set(draws)) == len(draws) == 3 * 2 * 12


@in_every_layout
def test_a_distributed_sampler_is_followed_with_its_epoch_set(results, layout):
    for rank, (loaded, epoch) in enumerate(results(layout, "sharded_by_sampler")):
        sampler, expected = DistributedSampler(range(SAMPLES), len(LAYOUTS[layout]), rank), []
        for number in range(2):
            sampler.set_epoch(number)
            expected += sampler
        assert (loaded, epoch) == (expected, 1)


@in_every_layout
def test_a_sharded_loader_keeps_its_own_generator(results, layout):
    for rank, loaded in enumerate(results(layout, "sharded_with_generators")):
        own = torch.Generator().manual_seed(rank)
        assert loaded == [int(x) for x in DataLoader(range(SAMPLES), 1, True, generator=own)]


@in_every_layout
def test_weights_that_forward_writes_stay_alike(results, layout):
    first, *others = results(layout, "written_weights")
    assert_close(others, [first] * len(others))


@in_every_layout
def test_shards_of_uneven_length(results, layout):
    reference = scenarios.built()
    plain_loop(reference, [labelled()], cross_entropy)
    for weights, _ in results(layout, "uneven_ends"):
        assert_close(weights, reference.state_dict())


@in_every_layout
def test_a_mistake_ends_every_process_with_its_cause(results, layout):
    causes = {
        "step": "ZeroDivisionError",
        "backward": "ZeroDivisionError",
        "report": "rows",
        "shapes": "shapes must be equal",
        "sum": "ZeroDivisionError",
        "model": "models of processes 0 and 1 differ, in bias",
        "length": "out of sync.*dp.Sharded",
        "order": "differ in length, order",
        "subset": "manual_seed before any random_split",
        "own sampler": "differ in length, order",
        "own stream": "loaders give different batches",
        "data": "loaders give different batches",
        "checkpoint": "no checkpoint at missing.pt",
    }
    for errors in results(layout, "mistakes"):
        for name, cause in causes.items():
            assert re.search(cause, errors[name])
    kinds = Counter(errors["step"].split(":")[0] for errors in results(layout, "mistakes"))
    assert kinds == {"ZeroDivisionError": 1, "ProcessError": len(LAYOUTS[layout]) - 1}


@in_every_layout
def test_a_step_takes_two_small_messages_and_sums_beside_backward(results, layout):
    assert results(layout, "traffic") == [(2, {"dpengine-reducer"})] * len(LAYOUTS[layout])


@in_every_layout
def test_local_sgd_against_plain_loops_that_are_averaged(results, layout):
    widths, steps = LAYOUTS[layout], groups(labelled([4] * 12), sum(LAYOUTS[layout]))
    models = [scenarios.built() for _ in widths]
    optimizers = list(map(sgd, models))
    for period in groups(steps, 3):
        for rank, width in enumerate(widths):
            own = [step[sum(widths[:rank]) :][:width] for step in period]
            plain_loop(models[rank], own, cross_entropy, optimizers[rank])
        states = [model.state_dict() for model in models]
        mean = {name: sum(state[name] for state in states) / len(states) for name in states[0]}
        for model in models:
            model.load_state_dict(mean)
    assert_close(results(layout, "local_sgd"), [mean] * len(widths))


@in_every_layout
def test_a_signal_to_one_stops_all_at_the_same_step_and_one_writes(results, folder, layout):
    statuses, steps, said = zip(*results(layout, "signalled"), strict=True)
    assert (set(statuses), set(steps)) == ({143}, {5})
    assert f"of {len(steps)} processes" in said[0]
    assert set(said[1:]) == {""}
    if layout != "3x1":
        run_dir = folder / f"stopped-{layout}"
        assert torch.load(run_dir / "checkpoints/last.pt")["step"] == 5
        assert len(list(run_dir.glob("events.*"))) == 1


def test_a_run_resumes_on_another_number_of_processes(results, folder):
    unbroken = scenarios.long_run(["cpu"] * 3, "unbroken")
    assert_close(results("1+2", "resumed"), [unbroken] * 2)
    assert_close(scenarios.long_run(["cpu"] * 3, folder / "stopped-1+2"), unbroken)


@in_every_layout
def test_when_a_process_dies_or_falls_silent_the_others_say_so(results, layout):
    errors = results(layout, "deserted")
    assert len(errors) == len(LAYOUTS[layout]) - 1
    assert all(re.match(r"ProcessError: .*lost touch.*resume=True", error) for error in errors)


RESTARTED = """
import os, signal, torch
from tests.scenarios import SignalAt, long_run, rank

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
faults = [[SignalAt(6, signal.SIGKILL)], []][attempt]
runs = [long_run(["cpu"], "restarted", *faults, noise=1), long_run(["cpu"], "unbroken", noise=1)]
torch.save((attempt, runs), f"{rank()}.pt")
"""


def test_torchrun_restarts_a_killed_job_and_it_ends_as_the_unbroken_one():
    Path("script.py").write_text(RESTARTED)
    output, status = torchrun("--max-restarts", 1, "script.py")
    assert status == 0, output
    assert "Resuming from step" in output
    for rank in range(2):
        attempt, (restarted, unbroken) = torch.load(f"{rank}.pt")
        assert attempt == 1
        torch.testing.assert_close(restarted, unbroken, rtol=0, atol=0)


def test_the_kitti_command_under_torchrun(synthetic_scans):
    flags = ["--data", synthetic_scans, "--run-dir", "run", "--steps", 3]
    output, status = torchrun("-m", "dpengine", "kitti", "train", *flags)
    assert status == 0, output
    assert output.count("tensorboard --logdir") == 1
    assert json.loads(Path("run/config.json").read_text())["processes"] == 2
    assert torch.load("run/checkpoints/last.pt")["step"] == 3


def test_a_distributed_sampler_in_a_single_process_is_warned_of():
    data = scenarios.Samples()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, 4, 0))
    with pytest.warns(dp.InexactWarning, match="one of 4 parts"):
        engine_for(mlp().double(), loss=F.cross_entropy).fit(loader)


@pytest.mark.parametrize(
    ("gpus", "processes", "shares"),
    [
        (8, 2, ["0123", "4567"]),
        (4, 4, ["0", "1", "2", "3"]),
        (3, 2, ["0", "12"]),
        (1, 2, ["0", "0"]),
    ],
)
def test_processes_on_one_host_divide_its_gpus(gpus, processes, shares):
    found = list(map(str, range(gpus)))
    assert ["".join(share_of(found, place, processes)) for place in range(processes)] == shares
