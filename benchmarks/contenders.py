"""Ways to train a workload in this process. Each gives a function that returns a step's seconds.

CPU contenders get one thread for each replica.
"""

import logging
import tempfile
import warnings
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from io import StringIO

import torch

import dpengine as dp
from benchmarks.timing import now, seconds
from benchmarks.workloads import loss_of
from dpengine import hooks


def train(workload, model, optimizer, batches, device):
    """The loop that people write by hand, without any logging."""
    precision = torch.autocast(device.type, torch.bfloat16) if workload.bf16 else nullcontext()
    for batch in batches:
        optimizer.zero_grad()
        with precision:
            loss = loss_of(model, [tensor.to(device, non_blocking=True) for tensor in batch])
        loss.backward()
        optimizer.step()


def plain(workload, device):
    return _by_hand(workload, workload.model().to(device), workload.batches(1), [device])


def data_parallel(workload, devices):
    model = _InBf16(workload.model()) if workload.bf16 else workload.model()
    model = torch.nn.DataParallel(model.to(devices[0]), devices)
    each, width = workload.batches(len(devices)), len(devices)
    steps = [each[start : start + width] for start in range(0, len(each), width)]
    joined = [[torch.cat(column) for column in zip(*step, strict=True)] for step in steps]
    return _by_hand(workload, model, joined, devices)


class _InBf16(torch.nn.Sequential):
    """torch's DataParallel may tell its threads only that autocast is on, which means fp16."""

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)


def _by_hand(workload, model, batches, devices):
    optimizer, batches = workload.optimizer(model), pinned(batches, devices[0])

    def measure():
        with _threads_for(devices):
            total = seconds(lambda: train(workload, model, optimizer, batches, devices[0]))
        return total / workload.steps

    return measure


def engine(workload, devices, processes=1, **options):
    """With the default logging, but without checkpoints, which no peer writes."""
    model, clock, folder = workload.model(), _Clock(), tempfile.TemporaryDirectory()
    batches = pinned(workload.batches(len(devices) * processes), devices[0])
    passes = 2 if options.get("cuda_graphs") else 1  # each fit captures in its first steps
    trainer = dp.Engine(
        model,
        devices,
        step=loss_of,
        optimizer=workload.optimizer(model),
        precision="bf16" if workload.bf16 else "fp32",
        run_dir=folder.name,
        hooks=[clock, hooks.Record(), hooks.TensorBoard(), hooks.Progress(), hooks.Bottlenecks()],
        default_hooks=False,
        **options,
    )

    def measure(_keep=folder):
        with _threads_for(devices), _silence():
            trainer.fit(batches, epochs=clock.epochs + passes)
        return clock.seconds / workload.steps

    return measure


class _Clock:
    """Times the last epoch."""

    epochs = 0

    def on_fit_start(self, state):
        self._start = now()

    def on_epoch_end(self, state):
        end = now()
        self.seconds, self._start, self.epochs = end - self._start, end, self.epochs + 1


def lightning(workload, device):
    """With its default logging to TensorBoard: every 50th step, where the Engine logs each."""
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    clock, folder = _Clock(), tempfile.TemporaryDirectory()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = workload.model()

        def configure_optimizers(self):
            return workload.optimizer(self)

        def training_step(self, batch):
            self.log("loss", loss := loss_of(self.model, batch))
            return loss

        def on_train_epoch_start(self):
            clock.on_fit_start(None)

        def on_train_epoch_end(self):
            clock.on_epoch_end(None)

    loader = _Batches(pinned(workload.batches(1), device))

    def measure():
        with _threads_for([device]), _silence():
            pl.Trainer(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                logger=pl.pytorch.loggers.TensorBoardLogger(folder.name),
                max_epochs=1,
                enable_checkpointing=False,
                enable_progress_bar=False,
            ).fit(Module(), loader)
        return clock.seconds / workload.steps

    return measure


class _Batches:
    """Lightning takes a list for several loaders."""

    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)


def pinned(batches, device):
    if device.type != "cuda":
        return batches
    return [tuple(tensor.pin_memory() for tensor in batch) for batch in batches]


@contextmanager
def _threads_for(devices):
    before = torch.get_num_threads()
    torch.set_num_threads(len(devices) if devices[0].type == "cpu" else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _silence():
    with redirect_stderr(StringIO()), redirect_stdout(StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore", dp.InexactWarning)
        yield
