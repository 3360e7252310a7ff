"""What a step of ResNet-50 asks of the GPUs and of the host, counted on pretend GPUs.

tests/rehearsal/run --gpus 8 --mode counts -- python -m benchmarks.host_cost
"""

import statistics
import time
import warnings
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import cuda_rehearsal
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import dpengine as dp
from benchmarks.processes import team
from benchmarks.resnet import resnet50
from dpengine.parallel.device.overlap import SumWorker

WARM_UP, STEPS = 8, 7  # so no periodic check falls in the steps that are counted

# Floats are garbage in counts mode, so the checks that compare them are replaced.
SELF_CHECKS = {
    "dpengine.training.graphs.verification.is_finite": True,
    "dpengine.training.graphs.verification.first_mismatch": None,
    "dpengine.parallel.device.overlap.OverlappedSum.mismatches": [],
    "dpengine.parallel.batchnorm.fused.kernel_fault": None,
}


def model_and_batch(device="cuda:0", frozen=False):
    images = torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    model = resnet50(classes=10 if frozen else 1000).to(device, memory_format=torch.channels_last)
    model[:-1].requires_grad_(not frozen)
    return model, (images.pin_memory(), torch.randint(10, (2,)).pin_memory())


class Meter:
    """A routine step's counts on the busiest device, and the waits and CPU time of all."""

    def __init__(self):
        self._readings, self._early = [], 0.0

    def read(self):
        self._readings.append((time.process_time(), cuda_rehearsal.counters(), self._early))

    def noting_early_sums(self, model):
        """Inside, add up the shares of the gradient whose sums are queued during backward."""
        whole, submit = (
            sum(x.nbytes for x in model.parameters() if x.requires_grad),
            SumWorker.submit,
        )

        def noted(worker, job):
            if torch._C._current_graph_task_id() != -1:
                self._early += sum(spec.nbytes for spec in job.args[0].specs) / whole
            return submit(worker, job)

        return patch.object(SumWorker, "submit", noted)

    def on_step_end(self, state):
        self.read()

    def medians(self):
        counted = self._readings[WARM_UP - 1 :]
        steps = list(map(self._between, counted, counted[1:]))
        return {name: statistics.median(step[name] for step in steps) for name in steps[0]}

    @staticmethod
    def _between(before, after):
        used = [now - then for now, then in zip(after[1], before[1], strict=True)]
        stand_in = sum(device["stand_in_nanos"] for device in used) / 1e9
        return {
            "launches": max(device["launches"] for device in used),
            "copies": max(device["copies"] for device in used),
            "graphs": max(device["graph_launches"] for device in used),
            "waits": sum(device["syncs"] for device in used),
            "MB sent": max(device["nccl_bytes"] + device["peer_bytes"] for device in used) / 1e6,
            "host ms": 1000 * (after[0] - before[0] - stand_in),
            "% early": 100 * (after[2] - before[2]),
        }


def by_hand(model, batch):
    optimizer, meter = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), Meter()
    for _ in range(WARM_UP + STEPS):
        optimizer.zero_grad()
        images, labels = (tensor.cuda(non_blocking=True) for tensor in batch)
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        meter.read()
    return {name: value for name, value in meter.medians().items() if name != "% early"}


def ddp(sync_bn=False):
    """The first of two processes. A process does the same work however many there are."""
    with team(partial(_ddp_process, sync_bn), [torch.device("cuda", i) for i in (0, 1)]) as both:
        return both.ask("measure")[0]


def _ddp_process(sync_bn, rank):
    model, batch = model_and_batch(f"cuda:{rank}")
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if sync_bn else model
    return partial(by_hand, DistributedDataParallel(model, [rank]), batch)


def engine(gpus, frozen=False, **options):
    (model, batch), meter = model_and_batch(frozen=frozen), Meter()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    options |= {"optimizer": optimizer, "run_dir": False, "default_hooks": False, "hooks": [meter]}
    with ExitStack() as stack:
        stack.enter_context(meter.noting_early_sums(model))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=dp.InexactWarning))
        for name, result in SELF_CHECKS.items():
            stack.enter_context(patch(name, lambda *_, result=result: result))
        trainer = dp.Engine(model, list(range(gpus)), loss=F.cross_entropy, **options)
        trainer.fit([batch] * gpus * (WARM_UP + STEPS))
    return meter.medians()


def main():
    gpus = torch.cuda.device_count()
    contenders = {
        "a plain loop on one GPU": lambda: by_hand(*model_and_batch()),
        "one DDP process": ddp,
        f"dpengine on {gpus} GPUs, eager": partial(engine, gpus),
        f"dpengine on {gpus} GPUs, CUDA graphs": partial(engine, gpus, cuda_graphs=True),
        f"dpengine on {gpus} GPUs, frozen backbone": partial(engine, gpus, frozen=True),
        "one DDP process, synced BatchNorm": partial(ddp, sync_bn=True),
        f"dpengine on {gpus} GPUs, synced BatchNorm": partial(engine, gpus, sync_bn=True),
    }
    columns = ["launches", "copies", "graphs", "waits", "MB sent", "host ms", "% early"]
    print(" " * 40 + "".join(f"{name:>10}" for name in columns))
    for name, measure in contenders.items():
        counts = measure()
        cells = (f"{counts[column]:10.1f}" for column in columns if column in counts)
        print(f"{name:<40}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
