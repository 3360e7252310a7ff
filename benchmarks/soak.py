"""Whether a long run, full of faults, hangs or grows."""

import faulthandler
import gc
import os
import random
import tempfile
import threading
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp


class InjectedError(Exception):
    pass


def soak(setup, steps=10_000, settled=1000):
    """Three replicas with synced BatchNorm, which skip batches and fail at random."""
    chance, injected = random.Random(0), []
    # A generator that the step holds is put back after an error, which would then come for ever.
    draws = iter(chance.random, None)

    def fail_sometimes(*_):
        if next(draws) < 0.002:
            injected.append(None)
            raise InjectedError

    def step(model, batch):
        if next(draws) < 0.1:
            return None
        hidden = model[:3](batch[0])
        fail_sometimes()
        hidden.register_hook(fail_sometimes)
        loss = dp.counted(F.cross_entropy, model[3:](hidden), batch[1])
        return None if next(draws) < 0.1 else loss

    def block(width):
        return nn.Linear(width, 128), nn.BatchNorm1d(128), nn.ReLU()

    def run_to(last):
        history = None
        while history is None:
            with suppress(InjectedError), redirect_stderr(StringIO()):
                history = engine.fit(batches, steps=last)
        return _resident_megabytes(), threading.active_count()

    sizes = [chance.randint(2, 256) for _ in range(50)]
    batches = [(torch.randn(size, 32), torch.randint(5, (size,))) for size in sizes]
    model = nn.Sequential(*block(32), *block(128), *block(128), nn.Linear(128, 5))
    folder = tempfile.TemporaryDirectory()
    hooks = [dp.hooks.Checkpoint("1000 steps")]
    options = {"step": step, "sync_bn": True, "run_dir": folder.name, "hooks": hooks}
    engine = dp.Engine(model, ["cpu"] * 3, **options)
    faulthandler.dump_traceback_later(600, exit=True)  # a hang ends with every thread's stack
    gc.disable()  # or it would hide what the engine fails to release
    try:
        early, late = run_to(settled), run_to(steps)
    finally:
        gc.enable()
        folder.cleanup()
        faulthandler.cancel_dump_traceback_later()
    yield f"{steps} steps with synced BatchNorm: errors survived", str(len(injected))
    yield f"resident MB at step {settled} and at the end", f"{early[0]:.1f}, {late[0]:.1f}"
    yield f"threads at step {settled} and at the end", f"{early[1]}, {late[1]}"


def _resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
