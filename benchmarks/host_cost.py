"""What a step asks of the GPUs and of the host, counted on pretend GPUs.

tests/rehearsal/run --gpus 8 --mode counts -- python -m benchmarks.host_cost
"""

import time
import warnings

import cuda_rehearsal
import torch
from torch.nn import functional as F

import dpengine as dp
from benchmarks.resnet import resnet50
from benchmarks.timing import print_table

WARM_UP, STEPS = 4, 3  # so no periodic check falls in the steps that are counted


def model_and_batch():
    images = torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    model = resnet50().to("cuda:0", memory_format=torch.channels_last)
    return model, (images.pin_memory(), torch.randint(10, (2,)).pin_memory())


class Meter:
    """Counts for a routine step: on the busiest device, and the waits and CPU time of all."""

    def start(self):
        self._before, self._cpu = cuda_rehearsal.counters(), time.process_time()

    def stop(self):
        cpu = time.process_time() - self._cpu
        used = [now - old for now, old in zip(cuda_rehearsal.counters(), self._before, strict=True)]
        self.counts = {
            name: max(device[name] for device in used) / STEPS for name in ("launches", "copies")
        }
        self.counts["waits"] = sum(device["syncs"] for device in used) / STEPS
        cpu -= sum(device["stand_in_nanos"] for device in used) / 1e9
        self.counts["ms of CPU time"] = 1000 * cpu / STEPS

    def on_step_end(self, state):
        if state.step == WARM_UP:
            self.start()
        elif state.step == WARM_UP + STEPS:
            self.stop()


def plain_loop():
    (model, (images, labels)), meter = model_and_batch(), Meter()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            meter.start()
        optimizer.zero_grad()
        logits = model(images.cuda(non_blocking=True))
        F.cross_entropy(logits, labels.cuda(non_blocking=True)).backward()
        optimizer.step()
    meter.stop()
    return meter.counts


def engine(gpus, **options):
    (model, batch), meter = model_and_batch(), Meter()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    options |= {"optimizer": optimizer, "run_dir": False, "default_hooks": False, "hooks": [meter]}
    with warnings.catch_warnings(action="ignore", category=dp.InexactWarning):
        trainer = dp.Engine(model, list(range(gpus)), loss=F.cross_entropy, **options)
        trainer.fit([batch] * gpus * (WARM_UP + STEPS))
    return meter.counts


def main():
    gpus = torch.cuda.device_count()
    results = {"a plain loop on one GPU": plain_loop(), f"dpengine on {gpus}": engine(gpus)}
    print_table(
        [
            (f"ResNet-50, {who}: {name}", f"{value:.0f}")
            for who, counts in results.items()
            for name, value in counts.items()
        ]
    )


if __name__ == "__main__":
    main()
