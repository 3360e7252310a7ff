"""Models that join the replicas. As a program, it kills and resumes their runs in new processes.

Each takes a batch and returns its mean loss. The same code runs on one device and on several.
"""

import copy
import json
import os
import signal
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import dpengine as dp
from tests.oracle import engine_for, labelled, mlp


def views(x):
    return x.sin(), x.roll(1, 1).cos()


class MoCo(nn.Module):
    """He et al.'s momentum contrast. The keys of other replicas reach a replica by the queue."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.query = nn.Sequential(nn.Dropout(dropout), mlp())
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(32, 3)))
        self.register_buffer("start", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        first, second = views(x)
        queries = F.normalize(self.query(first))
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                self.follow(key, query)
            keys = F.normalize(self.key(second))
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.clone().T], 1)
        keys = dp.all_gather(keys)
        places = self.start + torch.arange(len(keys), device=x.device)
        self.queue[places % len(self.queue)] = keys
        self.start += len(keys)
        return -(logits / 0.2).log_softmax(1)[:, 0].mean()

    def follow(self, key, query):
        key.lerp_(query, 0.1)


class MoCoThroughData(MoCo):
    def follow(self, key, query):
        key.data = key.data * 0.9 + query.data * 0.1


class VqVae(nn.Module):
    """Each code is a moving average of the vectors that chose it (van den Oord et al.)."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Dropout(dropout), mlp()), nn.Linear(3, 5)
        self.register_buffer("sums", torch.randn(6, 3) / 4)
        self.register_buffer("counts", torch.ones(6))

    def forward(self, x):
        vectors, codebook = self.encoder(x), self.sums / self.counts[:, None]
        nearest = (vectors[:, None] - codebook).square().sum(2).argmin(1)
        codes = codebook[nearest]
        with torch.no_grad():
            chosen = F.one_hot(nearest, len(codebook)).to(x.dtype)
            self.counts.lerp_(dp.all_sum(chosen.sum(0)), 0.1)
            self.sums.lerp_(dp.all_sum(chosen.T @ vectors), 0.1)
        decoded = self.decoder(vectors + (codes - vectors).detach())
        return F.mse_loss(decoded, x) + 0.25 * F.mse_loss(vectors, codes)


class Sinkhorn(nn.Module):
    """Spreads the batch evenly over prototypes. Here the gradient passes the iterations too."""

    def __init__(self):
        super().__init__()
        self.encoder, self.prototypes = mlp(), nn.Linear(3, 4, bias=False)

    def forward(self, x):
        first, second = (self.prototypes(F.normalize(self.encoder(view))) for view in views(x))
        shares = (first / 0.5).exp()
        for _ in range(3):
            shares = shares / dp.all_sum(shares.sum(0))
            shares = shares / shares.sum(1, keepdim=True)
        return F.cross_entropy(second / 0.1, shares)


def step(model, x):
    return dp.Mean(model(x), len(x))


class KillAt:
    """In the middle of a step, when forward has already written to the model."""

    def __init__(self, step):
        self.step = step

    def on_gradients(self, state):
        if state.step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def leg(make, devices, run_dir, kill_at=None):
    """The exit status of a process that continues the run."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        torch.manual_seed(1)
        hooks = [dp.hooks.Checkpoint("1 step"), KillAt(kill_at)]
        engine = engine_for(make(0.2), devices, step=step, run_dir=run_dir, hooks=hooks, seed=7)
        loader = DataLoader(labelled([26])[0][0].float(), batch_size=4, shuffle=True)
        engine.fit(loader, epochs=3, resume=True)
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


if __name__ == "__main__":
    # The legs are forked before anything has run, so each starts as a new process would.
    import torch._dynamo

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    torch.set_num_threads(1)
    statuses = {}
    for make in MoCo, VqVae:
        legs = [("unbroken", None), ("killed", 5), ("killed", None)]
        name = make.__name__
        statuses[name] = [leg(make, sys.argv[1], f"{name}-{run}", at) for run, at in legs]
    print(json.dumps(statuses))
