"""The replicas' threads."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import dpengine as dp
from tests.oracle import cross_entropy, engine_for, joined, labelled, mlp


@pytest.fixture
def cores():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_forward_and_backward_run_side_by_side_on_lasting_threads(devices):
    meeting, seen = threading.Barrier(3, timeout=20), set()

    def step(model, batch):
        def note(grad=None):
            meeting.wait()
            seen.add((id(model), threading.current_thread()))

        note()
        loss = cross_entropy(model, [batch])
        if loss.requires_grad:
            loss.register_hook(note)
        return loss

    batches = labelled()[:6]
    engine_for(mlp().double(), devices(3), step=step).fit(batches, batches, epochs=2)
    assert len(seen) == len({model for model, _ in seen}) == len({t for _, t in seen}) == 3


@pytest.mark.parametrize(("total", "shares"), [(5, [3, 2]), (2, [1, 1, 1]), (4, [4])])
def test_cpu_replicas_divide_the_cores(cores, total, shares):
    cores(total)
    assert dp.parallel_apply([torch.get_num_threads] * len(shares), [()] * len(shares)) == shares
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [torch.get_num_threads()] == [total]


def test_the_callers_modes_are_carried_per_call():
    def modes():
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        device = torch.empty(0).device.type
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, device

    def in_workers():
        return set(dp.parallel_apply([modes] * 2, [(), ()]))

    with torch.autocast("cpu", torch.float16), torch.inference_mode(), torch.device("meta"):
        assert in_workers() == {(False, True, torch.float16, "meta")}
    with torch.no_grad():
        assert in_workers() == {(False, False, False, "cpu")}
    assert in_workers() == {(True, False, False, "cpu")}


def test_dispatch_modes_are_carried():
    with FlopCounterMode(display=False) as counter, dp.one_at_a_time():
        dp.parallel_apply([torch.mm] * 3, [(torch.ones(2, 2), torch.ones(2, 2))] * 3)
    assert counter.get_total_flops() == 3 * 16


@pytest.mark.parametrize("replicas", [1, 2])
def test_autocast_held_open_does_not_freeze_the_weights(replicas):
    def losses(context, **options):
        torch.manual_seed(0)
        engine = engine_for(mlp(), ["cpu"] * replicas, loss=torch.nn.CrossEntropyLoss(), **options)
        with context:
            return engine.fit([(x.float(), y) for x, y in labelled()], epochs=2)

    assert losses(torch.autocast("cpu", torch.bfloat16)) == losses(nullcontext(), precision="bf16")


@pytest.mark.parametrize("debugging", [False, True])
def test_the_first_round_or_every_round_goes_one_at_a_time(debugging):
    events = []

    def step(model, batch):
        events.append(len(batch[0]))
        time.sleep(0.02)  # time for another replica to come in, if it could
        events.append(len(batch[0]))
        return cross_entropy(model, [batch])

    with dp.one_at_a_time() if debugging else nullcontext():
        engine_for(mlp().double(), ["cpu"] * 3, step=step).fit(labelled(range(1, 7)))
    expected = [rows for rows in range(1, 7 if debugging else 4) for _ in range(2)]
    assert events[: len(expected)] == expected


def test_saved_tensor_hooks_are_carried():
    saved, x = [], torch.ones(1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        dp.parallel_apply([torch.sin] * 2, [x, x])
    assert len(saved) == 2


class TwoArgumentsError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


@pytest.mark.parametrize("error", [StopIteration(), SystemExit(3), TwoArgumentsError(1, 2)])
def test_a_replicas_error_arrives_as_it_is_and_the_step_can_be_retried(error):
    pending = [error]

    def step(model, batch):
        if len(batch[0]) == 7 and pending:
            raise pending.pop()
        return cross_entropy(model, [batch])

    engine = engine_for(mlp().double(), step=step)
    with pytest.raises(type(error)) as caught:
        engine.fit(labelled())
    assert caught.value is error
    assert error.__notes__ == ["Raised by replica 1 on cpu.", "The run had completed 1 step."]
    torch.manual_seed(0)
    unbroken = engine_for(mlp().double(), step=step).fit(labelled())
    assert engine.fit(labelled()) == unbroken


@pytest.mark.parametrize("fail", [False, True])
def test_activations_are_released_without_the_garbage_collector(fail):
    activations = []

    def step(model, batch):
        output = model(batch[0])
        activations.append(weakref.ref(output))
        if fail and len(output) == 7:
            raise ZeroDivisionError
        return {"loss": output.square().mean(), "output": output}

    engine = engine_for(mlp().double(), step=step)
    gc.disable()
    try:
        try:
            engine.fit(labelled())
        except ZeroDivisionError:
            assert fail
        # Free-threaded Python frees an object only when the thread that made it next runs.
        if fail and sysconfig.get_config_var("Py_GIL_DISABLED"):
            engine.evaluate(labelled(), lambda model, batch: model(batch[0]).mean())
        assert {ref() for ref in activations} == {None}
    finally:
        gc.enable()


def held_by_cycles(garbage):
    """Free-threaded Python's garbage also lists what only waited for the thread that made it."""
    while True:
        held = {id(x) for x in gc.get_referents(*garbage)}
        if len(rest := [x for x in garbage if id(x) in held]) == len(garbage):
            return rest
        garbage = rest


@contextmanager
def no_tensor_in_cycles():
    """Yield a function that starts the watch, after which no new tensor may end up in a cycle."""

    def start():
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)

    # What earlier tests left behind, such as the compiler's fake tensors, may become garbage at
    # any time. Frozen objects are never collected, so they can't be taken for this test's.
    gc.freeze()
    try:
        yield start
        assert gc.get_debug() == gc.DEBUG_SAVEALL
        gc.collect()
        assert not [x for x in held_by_cycles(gc.garbage) if issubclass(type(x), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()


def test_the_watch_for_cycles_finds_one():
    def leak(start):
        start()
        cycle = [torch.ones(1)]
        cycle.append(cycle)

    with pytest.raises(AssertionError), no_tensor_in_cycles() as start:
        leak(start)


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_tensor_waits_for_the_garbage_collector(replicas):
    def step(model, batch):
        logits = model(batch[0])
        whole = dp.WholeBatch(torch.nn.functional.cross_entropy)(logits, batch[1])
        return {"loss": whole + logits.square().mean(), "sizes": dp.Sum(logits.sum(0))}

    class Probe:
        def on_epoch_end(self, state):
            start()  # the first epoch's imports have garbage of their own

    with no_tensor_in_cycles() as start:
        model = torch.nn.Sequential(*mlp(), torch.nn.BatchNorm1d(3)).double()
        hooks = [dp.hooks.Checkpoint("1 step"), dp.hooks.WeightAverage(), Probe()]
        options = {"step": step, "sync_bn": True, "run_dir": "run", "hooks": hooks}
        engine = engine_for(model, ["cpu"] * replicas, **options)
        engine.fit(labelled([5, 7, 4, 6]), labelled([3, 4]), epochs=3)


def every_hook():
    hooks = dp.hooks
    return [
        hooks.BatchNormMomentum(lambda step: 0.1),
        hooks.EarlyStopping(),
        hooks.LocalSGD(),
        hooks.Mirror(Path("mirror").absolute().as_uri()),
        hooks.ReleaseCache("1 step"),
        hooks.TensorBoard(histograms="1 step", hyperparameters=True),
        hooks.WeightAverage(),
    ]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("ending", ["finished", "failed", "interrupted", "inference", "check"])
def test_a_model_goes_with_its_engine_without_the_garbage_collector(replicas, ending):
    """Or the next trial of a sweep would find the devices' memory taken."""

    class Ender:
        def on_step_end(self, state):
            if ending == "interrupted" and state.step == 3:
                signal.raise_signal(signal.SIGINT)

    def step(model, batch):
        if ending == "failed" and len(batch[0]) == 6:
            raise ZeroDivisionError
        return cross_entropy(model, [batch])

    def trial(run_dir):
        model = torch.nn.Sequential(*mlp(), torch.nn.BatchNorm1d(3)).double()
        options = {"step": step, "sync_bn": True, "hooks": [*every_hook(), Ender()]}
        engine = dp.Engine(model, ["cpu"] * replicas, run_dir=run_dir, **options)
        batches = labelled([5, 7, 4, 6])
        if ending == "inference":
            engine.evaluate(batches)
            next(engine.predict(batches))
        elif ending == "check":
            engine.check(batches)
        else:
            errors = {"failed": ZeroDivisionError, "interrupted": KeyboardInterrupt}
            with pytest.raises(errors[ending]) if ending in errors else nullcontext():
                engine.fit(batches, labelled([3, 4]), epochs=2)
        shutil.rmtree("mirror", ignore_errors=True)

    trial("first")  # imports have garbage of their own
    with no_tensor_in_cycles() as start:
        start()
        trial("second")


def test_threads_end_with_their_engine():
    before = set(threading.enumerate())
    engine = engine_for(mlp().double(), ["cpu"] * 3, loss=torch.nn.CrossEntropyLoss())
    engine.fit(labelled())
    workers = [t for t in set(threading.enumerate()) - before if t.name.startswith("dpengine")]
    del engine
    gc.collect()
    for worker in workers:
        worker.join(timeout=20)
    assert len(workers) >= 2
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_loader_workers_fork_beside_live_threads():
    loader = DataLoader(TensorDataset(*joined(labelled())), batch_size=10, num_workers=1)
    engine = engine_for(mlp().double(), loss=torch.nn.CrossEntropyLoss())
    assert len(engine.fit(loader, epochs=20)["train/loss"]) == 40


SUSPENDS_ITSELF = """
import os, signal, time, torch
import dpengine as dp
from dpengine.parallel.threads import serial

def step(model, batch):
    if batch.isinf().any():
        time.sleep(0.1)  # for the other replica to reach the layer
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.1)
    return model(batch.nan_to_num(posinf=1)).square().mean()

batches = [torch.randn(4, 2) for _ in range(6)]
batches[-1][0] = torch.inf
watchdog = dp.hooks.Faults(stuck_after="3 s")
engine = dp.Engine(
    torch.nn.BatchNorm1d(2), "cpu,cpu", step=step, sync_bn=True, run_dir=False, hooks=[watchdog]
)
engine.fit(batches[:4])
serial.RENDEZVOUS_TIMEOUT_SECONDS = 3
engine.fit(batches[4:])
"""


def test_time_spent_suspended_is_not_time_spent_stuck():
    command, root = [sys.executable, "-c", SUSPENDS_ITSELF], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            time.sleep(3.5)
            process.send_signal(signal.SIGCONT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert "after step 2" not in errors
