"""FixMatch on two loaders. As a program, it is killed and resumed in new processes."""

import json
import os
import signal
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import dpengine as dp
from tests.oracle import labelled, mlp, sgd

THRESHOLD = 0.45
KILLED_AT = (2, 4, 6)
"""Once these steps are saved: after and before a loader starts again, and at an epoch's end."""


def losses(model, batch):
    """The labelled samples' losses, the unlabelled ones', and which of those are confident."""
    (x, labels), (weak, strong) = batch
    with torch.no_grad():
        confidence, guesses = model(weak).softmax(1).max(1)
    supervised = F.cross_entropy(model(x), labels, reduction="none")
    consistency = F.cross_entropy(model(strong), guesses, reduction="none")
    return supervised, consistency, confidence >= THRESHOLD


def step(model, batch):
    supervised, consistency, mask = losses(model, batch)
    loss = dp.Mean(supervised.mean(), len(supervised))
    loss += dp.Mean((consistency * mask).mean(), len(mask))
    return {"loss": loss, "confident": dp.Mean(mask.double().mean(), len(mask))}


class Augmented(Dataset):
    def __init__(self, size, has_labels):
        self.inputs, self.labels = labelled([size])[0]
        self.has_labels = has_labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        weak, strong = (self.inputs[index] + noise * torch.randn(5) for noise in (0.1, 0.5))
        return weak, self.labels[index] if self.has_labels else strong


class Killer:
    def __init__(self, step):
        self.step = step

    def on_fit_start(self, state):
        state.when_saved.append(self._kill_if_due)

    def on_step_end(self, state):
        torch.rand(state.step)  # must not change how a loader that starts again is shuffled

    def _kill_if_due(self, saved):
        if saved.step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(run_dir, devices, killed_at):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Dropout(0.2), mlp()).double()
    generator = torch.Generator().manual_seed(3)
    loader = dp.Zip(
        DataLoader(Augmented(7, True), 2, shuffle=True),
        DataLoader(Augmented(43, False), 5, shuffle=True, generator=generator),
    )
    hooks = [Killer(killed_at), dp.hooks.Checkpoint("1 step")]
    options = {"run_dir": run_dir, "hooks": hooks, "default_hooks": False}
    engine = dp.Engine(model, devices, step=step, optimizer=sgd(model), **options)
    engine.fit(loader, epochs=3, resume=True)


def leg(run_dir, killed_at=None):
    """The exit status of a process that continues the run."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        fit(run_dir, sys.argv[1].split(","), killed_at)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # the optimizer would import it in every leg

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    torch.set_num_threads(1)
    print(json.dumps([leg("unbroken"), *(leg("killed", at) for at in (*KILLED_AT, None))]))
