"""How long a checkpoint holds training up."""

import tempfile
import threading
import time
from contextlib import redirect_stderr
from io import StringIO

import torch
from torch import nn

import dpengine as dp
from benchmarks.timing import summary


class TimedCheckpoint(dp.hooks.Checkpoint):
    """Before each save, times a plain copy of the same tensors."""

    def __init__(self):
        super().__init__("1 step")
        self.copies, self.stalls = [], []

    def on_step_end(self, state):
        for thread in threading.enumerate():  # as if checkpoints were minutes apart
            if thread.name == "dpengine-checkpoint":
                thread.join()
        moments = [x for own in state.optimizers[0].state.values() for x in own.values()]
        tensors = [*state.model.state_dict().values(), *moments]
        self.megabytes = sum(tensor.nbytes for tensor in tensors) / 1e6

        start = time.perf_counter()
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        self.copies.append(time.perf_counter() - start)
        del copies

        start = time.perf_counter()
        super().on_step_end(state)
        self.stalls.append(time.perf_counter() - start)


def stall(repeats):
    model, hook = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40))), TimedCheckpoint()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        engine = dp.Engine(model, loss=nn.MSELoss(), run_dir=folder, hooks=[hook])
        engine.fit([(torch.randn(1, 1024),) * 2], steps=3 * repeats + 1)
    stalls, copies = hook.stalls[1:], hook.copies[1:]
    yield f"saving {hook.megabytes:.0f} MB: seconds that training waits", summary(stalls)
    yield (
        "that wait divided by the time of a plain copy to host memory",
        summary([s / c for s, c in zip(stalls, copies, strict=True)]),
    )
