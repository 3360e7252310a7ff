"""A short run with all that makes resuming hard. As a program, it runs legs in new processes."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import dpengine as dp

EPOCHS, STEPS = 3, 9
MODES = {
    "cpu": {},
    "eager": {"devices": [0, 1]},
    "graphed": {"devices": [0, 1], "cuda_graphs": True, "sync_bn": False},
}
"""The program's argument names one."""


class Augmented(Dataset):
    def __len__(self):
        return 19

    def __getitem__(self, index):
        return torch.rand(5) + random.random() + np.float32(np.random.rand()) + index / 9, index % 3


class SignalAt:
    def __init__(self, step):
        self.step = step

    def on_step_start(self, state):
        if state.step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def shuffled(**options):
    return DataLoader(Augmented(), batch_size=4, shuffle=True, **options)


def engine(run_dir, *hooks, devices=("cpu", "cpu"), **options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    optimizers = [
        torch.optim.AdamW(model[:2].parameters(), 0.1),
        torch.optim.SGD(model[3].parameters(), 0.1, 0.9),
    ]
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[1], patience=0, threshold=0.2)
    hooks = [
        dp.hooks.WeightAverage(0.8),
        dp.hooks.Schedule(plateau),
        dp.hooks.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.7)),
        dp.hooks.Validation("2 steps"),
        dp.hooks.Checkpoint("1 step"),
        *hooks,
    ]
    options = {
        "scheduler": dp.warmup_and_decay("polynomial", 2),
        "sync_bn": True,
        "seed": 7,
    } | options
    return dp.Engine(
        model,
        devices,
        loss=F.cross_entropy,
        optimizer=optimizers,
        run_dir=run_dir,
        hooks=hooks,
        **options,
    )


def fit(engine, loader=None):
    return engine.fit(loader or shuffled(), shuffled(), epochs=EPOCHS, resume=True)


def leg(run_dir, stop_at=None, kill_after=None, workers=0):
    """The exit status of a process that continues the run."""
    if child := os.fork():
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        random.seed(), np.random.seed()
        fit(engine(run_dir, SignalAt(stop_at), **MODES[sys.argv[1]]), shuffled(num_workers=workers))
        status = 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        for worker in multiprocessing.active_children():  # as an ordinary exit does
            worker.kill()
        os._exit(status)


def killed_at_random(run_dir, seed):
    """Every other leg dies half way through writing a checkpoint."""
    chance, save, statuses = random.Random(seed), torch.save, []

    def dying_save(contents, file):
        if contents["step"] >= fatal_step:
            file.write(b"PK half a file")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(contents, file)

    for fatal_step in sorted(chance.sample(range(1, STEPS), 3)):  # noqa: B007
        torch.save = dying_save
        statuses.append(leg(run_dir, kill_after=chance.uniform(0, 0.15)))
        statuses.append(leg(run_dir))
    torch.save = save
    return [*statuses, leg(run_dir)]


if __name__ == "__main__":
    # The legs are forked before anything has run, so each starts as a new process would.
    import tensorboardX  # noqa: F401
    import torch._dynamo

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "BatchNorm normalises each device's batch")
    is_thorough = sys.argv[1] == "cpu"  # a process on pretend GPUs is slow to start
    statuses = {"unbroken": [leg("unbroken")]}
    for step in range(1, STEPS + 1) if is_thorough else (4, 5):
        statuses[f"stopped-{step}"] = [leg(f"stopped-{step}", step), leg(f"stopped-{step}")]
    for seed in range(3 if is_thorough else 1):
        statuses[f"killed-{seed}"] = killed_at_random(f"killed-{seed}", seed)
    if is_thorough:
        statuses["workers"] = [leg("workers", workers=2)]
        statuses["workers-stopped"] = [
            leg("workers-stopped", step, workers=2) for step in (2, 6, 7, None)
        ]
    print(json.dumps(statuses))
