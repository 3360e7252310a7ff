"""The user programs that the release began and that the tests continue."""

import sys
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpengine as dp
from dpengine.__main__ import main

DEVICES = ["cpu", "cpu"]
TINY = dp.sparse.Plan((1,) * 8, (2,) * 8, stem_width=2, stem_size=3)
KITTI_OPTIONS = "--data scans --steps 6 --voxel-size 1 --sector 180 --scans-per-batch 1 --mix both"


class Dropout(nn.Dropout):
    """torch's own masks differ between builds with and without MKL."""

    def forward(self, x):
        return x * (torch.rand_like(x) >= self.p) / (1 - self.p) if self.training else x


def fit(run_dir, *hooks, resume=False):
    """Train for up to 20 epochs of four steps. Returns what must not depend on interruptions."""
    torch.manual_seed(1 if resume else 0)  # a resumed run must not need the first seed
    points = torch.rand(80, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    classes = (points[:, :2].sum(dim=1) > 1).long()
    model = nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), Dropout(0.25), nn.Linear(8, 2)
    ).double()
    average = dp.hooks.WeightAverage(0.7)
    engine = dp.Engine(
        model,
        DEVICES,
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.AdamW(model.parameters(), 0.05),
        scheduler=dp.warmup_and_decay("cosine", 3),
        sync_bn=True,
        run_dir=run_dir,
        # No later score beats the first by this margin, so the hook's state decides the end.
        hooks=[*hooks, average, dp.hooks.EarlyStopping(patience=4, margin=10)],
    )
    history = engine.fit(
        DataLoader(TensorDataset(points[:64], classes[:64]), 8, shuffle=True),
        DataLoader(TensorDataset(points[64:], classes[64:]), 8),
        epochs=20,
        resume=resume,
    )
    with average.applied(model):
        averaged = {name: value.clone() for name, value in model.state_dict().items()}
    curves = {
        tag: torch.tensor([history.steps(tag), history[tag]], dtype=torch.float64)
        for tag in ("train/loss", "val/loss")
    }
    return {"weights": model.state_dict(), "averaged": averaged, "curves": curves}


def train_kitti(run_dir, *options):
    """Run `dpengine kitti train`, and return its exit status.

    The smallest named plan would make checkpoints of 10 MB, so `TINY` takes its place.
    """
    with mock.patch.dict(sys.modules[dp.sparse.MinkUNet.__module__].PLANS, narrow=TINY):
        return main(["kitti", "train", "--run-dir", run_dir, "--devices", "cpu,cpu", *options])


def last_weights(run_dir):
    return torch.load(f"{run_dir}/checkpoints/last.pt")["model"]


def sparse_step(model, batch):
    logits = model(batch["x"]).F * batch["scale"]
    return dp.counted(nn.functional.cross_entropy, logits, batch["labels"])


def replay(fault):
    """The loss of a fault file's batches, with and without the scale that spoilt it."""
    model = dp.sparse.MinkUNet(3, 2, TINY).double()
    model.load_state_dict(fault["model"])
    engine = dp.Engine(model, DEVICES, step=sparse_step, run_dir=False)
    mended = [batch | {"scale": dp.Shared(torch.ones(2))} for batch in fault["batches"]]
    return [engine.evaluate(batches)["loss"] for batches in (fault["batches"], mended)]


def call_models(saved):
    """The outputs of the models that were pickled whole, each on its own inputs."""
    with torch.no_grad():
        return {name: model(*inputs) for name, (model, inputs) in saved.items()}
