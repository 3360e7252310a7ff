"""What exactness costs, and whether it lasts."""

import faulthandler
import gc
import os
import random
import threading
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from benchmarks.timing import in_turn, summary
from benchmarks.workloads import engine_epoch


def watching_generators(repeats):
    """Against the same Engine with no host generators to watch or to seed."""
    layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(20)]
    batches = [(torch.randn(16, 64), torch.randn(16, 64))] * 20
    for count in (1, 2):
        options = {"step": None, "loss": F.mse_loss}
        epoch = engine_epoch(nn.Sequential(*layers), ["cpu"] * count, batches, count, **options)
        unwatched = patch("dpengine.parallel.generators._HOST", [])(epoch)
        watched, bare = in_turn([epoch, unwatched], 30 * repeats)
        ratios = [slow / fast for slow, fast in zip(watched, bare, strict=True)]
        yield f"20 small layers on {count}: time with random streams over without", summary(ratios)


class InjectedError(Exception):
    pass


def soak(steps=2000, settled=200):
    """Three replicas with synced BatchNorm, which skip batches and fail at random."""
    chance, injected = random.Random(0), []

    def fail_sometimes(*_):
        if chance.random() < 0.01:
            injected.append(None)
            raise InjectedError

    def step(model, batch):
        if chance.random() < 0.1:
            return None
        hidden = model[:3](batch[0])
        fail_sometimes()
        hidden.register_hook(fail_sometimes)
        loss = dp.counted(F.cross_entropy, model[3:](hidden), batch[1])
        return None if chance.random() < 0.1 else loss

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
    options = {"step": step, "sync_bn": True, "run_dir": False, "default_hooks": False}
    engine = dp.Engine(model, ["cpu"] * 3, **options)
    faulthandler.dump_traceback_later(600, exit=True)  # a hang ends with every thread's stack
    gc.disable()  # or it would hide what the engine fails to release
    try:
        early, late = run_to(settled), run_to(steps)
    finally:
        gc.enable()
        faulthandler.cancel_dump_traceback_later()
    yield f"{steps} steps with synced BatchNorm: errors survived", str(len(injected))
    yield f"resident MB at step {settled} and at the end", f"{early[0]:.1f}, {late[0]:.1f}"
    yield f"threads at step {settled} and at the end", f"{early[1]}, {late[1]}"


def _resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
