"""Classify aerial LiDAR tiles with a sparse network, and compare it with thresholds on height.

    python examples/aerial_lidar.py --data DIR

DIR holds tiles of LiDAR HD, which IGN, France's mapping agency, surveys, classifies and publishes.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import grey_opening
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader

import dpengine as dp
from dpengine import lidar

PLANTS = {"low vegetation": 3, "medium vegetation": 4, "high vegetation": 5}
RARE = (0, 9, 17, 64, 65, 66, 67)  # such as water, bridges and pylons
LABELS = lidar.LabelMap.of({"other": 1, "ground": 2, **PLANTS, "building": 6}, ignored=RARE)
VOXEL = 0.4  # metres

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, required=True, help="a folder of LAS or LAZ tiles")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--steps", type=int, default=400)


def main(args):
    paths = sorted(args.data.glob("[!.]*.[lL][aA][sSzZ]"))
    if len(paths) < 3:
        raise SystemExit(f"--data needs 3 or more LAS or LAZ tiles. {args.data} has {len(paths)}.")
    held_out = paths[2::3]
    train = [describe(lidar.read_cloud(path)) for path in paths if path not in held_out]
    crops = lidar.RandomCrops(train, VOXEL, radius=6)
    weight = crops.class_weights(len(LABELS.classes))

    torch.manual_seed(0)
    model = dp.sparse.PointVoxelNet(4, 4 + 3, len(LABELS.classes), plan="narrow")
    step = partial(lidar.training_step, weight=weight, lovasz=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.008)
    schedule = dp.warmup_and_decay("cosine", warmup=0.1)
    engine = dp.Engine(model, args.devices, step=step, optimizer=optimizer, scheduler=schedule)
    engine.fit(DataLoader(crops, batch_size=6, collate_fn=lidar.collate), steps=args.steps)

    _, features, classes = map(np.concatenate, zip(*train, strict=True))  # to fit the baseline
    baseline = DecisionTreeClassifier(max_leaf_nodes=16, class_weight=dict(enumerate(weight)))
    baseline.fit(features[classes != lidar.IGNORED, :1], classes[classes != lidar.IGNORED])

    results = []
    for cloud in map(lidar.read_cloud, held_out):
        xyz, features, truth = describe(cloud)
        predicted = lidar.predict_cloud(engine, xyz, partial(encode, xyz, features))
        lidar.write_cloud(engine.run_dir / cloud.path.name, cloud, predicted, LABELS, colors=False)
        results.append([truth, predicted, baseline.predict(features[:, :1])])
    truth, *answers = np.hstack(results)
    for name, answer in zip(["The network", "Height alone"], answers, strict=True):
        print(f"\n{name}\n{lidar.score_table(lidar.score_classes(truth, answer, LABELS.classes))}")
    print(f"\nEvery third tile was held out. They are in {engine.run_dir}, classified.")


def describe(cloud):
    """Positions, features and classes. The first feature is the height above the local ground."""
    xyz, returns = cloud.positions, cloud.field("number_of_returns")
    cells = tuple((xyz[:, :2] - xyz[:, :2].min(axis=0)).astype(int).T)  # squares of one metre
    lowest = np.full(np.max(cells, axis=1) + 1, np.inf)
    np.minimum.at(lowest, cells, xyz[:, 2])
    height = xyz[:, 2] - grey_opening(lowest, 25)[cells]  # opening removes what is under 25 m wide
    is_last = cloud.field("return_number") == returns
    features = np.column_stack([np.arcsinh(height / 0.2), cloud.intensity / 1000, returns, is_last])
    return xyz, features, LABELS.to_classes(cloud.raw_ids)


def encode(xyz, features, rows):
    return lidar.collate([lidar.make_sample(xyz[rows], features[rows], VOXEL)])


if __name__ == "__main__":
    main(parser.parse_args())
