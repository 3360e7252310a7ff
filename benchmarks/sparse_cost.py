"""What a training step of MinkUNet34C asks of each GPU, counted on pretend GPUs.

tests/rehearsal/run --gpus 2 --mode counts -- python -m benchmarks.sparse_cost [DATA]

Pretend GPUs can't run Triton. So each fused kernel has a stand-in that makes as many launches.
"""

import sys
import warnings
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch

import dpengine as dp
from benchmarks.host_cost import SELF_CHECKS, STEPS, WARM_UP, Meter
from dpengine import kitti, sparse
from dpengine.lidar.steps import capturable_step


def _search(keys, rows, targets, offsets):
    both = keys.new_zeros(len(offsets) + 1, len(targets), dtype=torch.int32)
    return both[1:], both[0]


def _multiply(table, rows, kernel):
    return rows.new_zeros(table.sources.shape[1], kernel.shape[2])


def _outer(table, rows, partners):
    shape = len(table.sources), rows.shape[1], partners.shape[1]
    return rows.new_zeros(1, *shape, dtype=torch.float32).sum(0)


STAND_INS = SimpleNamespace(
    is_ready=lambda device, _: device.type == "cuda",
    search=_search,
    multiply=_multiply,
    outer=_outer,
)


def counts(batch, is_fused=True, cuda_graphs=False, gpus=2):
    model, meter = sparse.MinkUNet(4, 19, "34C"), Meter()
    step = capturable_step(sparse.MapBuilder(model, 4)) if cuda_graphs else kitti.training_step
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"precision": "bf16", "clip_norm": 10, "run_dir": False, "default_hooks": False}
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=dp.InexactWarning))
        for name, result in SELF_CHECKS.items():
            stack.enter_context(patch(name, lambda *_, result=result: result))
        if is_fused:
            stack.enter_context(patch("dpengine.sparse.kernels.choice._fused", STAND_INS))
        options |= {"step": step, "optimizer": optimizer, "cuda_graphs": cuda_graphs}
        engine = dp.Engine(model, list(range(gpus)), hooks=[meter], **options)
        engine.fit([batch] * gpus * (WARM_UP + STEPS))
    medians = meter.medians()
    # The first GPU has the step's own wait, beside its share of the replicas' waits.
    medians["waits"] = 1 + (medians["waits"] - 1) / gpus
    return {name: medians[name] for name in ("launches", "copies", "graphs", "waits")}


def two_scans(data=None):
    """At 5 cm. Without `data`, they are synthetic."""
    with TemporaryDirectory() as folder:
        if data is None:
            kitti.write_synthetic(data := folder, scans=2, beams=12, columns=120)
        scans = kitti.SemanticKitti(data, "train", 0.05)
        return kitti.collate([scans[0], scans[1]])


def main(data=None):
    batch = two_scans(data)
    for name, options in {
        "plain layers": {"is_fused": False},
        "fused kernels": {},
        "fused kernels, CUDA graphs": {"cuda_graphs": True},
    }.items():
        print(f"{name:<28}", counts(batch, **options), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
