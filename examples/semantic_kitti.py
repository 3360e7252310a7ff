"""Train a small sparse UNet on SemanticKITTI and print its official scores.

    python examples/semantic_kitti.py --data DIR --devices 0,1

Without --data it trains on synthetic scans.
"""

import argparse

import torch
from torch.utils.data import DataLoader

import dpengine as dp
from dpengine import kitti

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", help="the folder that holds sequences/ (default: synthetic scans)")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--steps", type=int, default=200)


def main(args):
    data = args.data or "runs/synthetic-scans"
    if not args.data:
        kitti.write_synthetic(data)
    slices = kitti.Augmentation(max_yaw=10, sector=8)
    train_set = kitti.SemanticKitti(data, "train", voxel_size=0.2, augment=slices)
    val_set = kitti.SemanticKitti(data, "val", voxel_size=0.2)
    train_loader = DataLoader(train_set, batch_size=10, shuffle=True, collate_fn=kitti.collate)
    val_loader = DataLoader(val_set, batch_size=1, collate_fn=kitti.collate)
    print(train_set.split)

    # On GPUs, use plan="34C" on whole scans with mix="both", 5 cm voxels and precision="bf16".
    model = dp.sparse.MinkUNet(4, len(kitti.CLASSES), plan="narrow")
    engine = dp.Engine(
        model,
        args.devices,
        step=step,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.008),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
        sync_bn=True,
        hooks=[
            dp.hooks.Validation("100 steps", step=kitti.scoring_step),
            kitti.Pictures(val_set),
            dp.hooks.Checkpoint("100 steps", highest="miou"),
        ],
    )
    engine.fit(train_loader, val_loader, steps=args.steps)

    engine.load("best")
    print(kitti.score_table(engine.evaluate(val_loader, kitti.scoring_step)))
    print(f"To see the curves: tensorboard --logdir {engine.run_dir}")


def step(model, batch):
    """Runs on each device, with that device's replica and batch."""
    logits = model(batch["features"], batch["coordinates"])
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"], ignore_index=kitti.IGNORED)
    # With its count, the loss over all devices is the one that a single device would compute.
    return dp.Mean(loss, (batch["labels"] != kitti.IGNORED).sum())


if __name__ == "__main__":
    main(parser.parse_args())
