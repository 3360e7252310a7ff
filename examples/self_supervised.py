"""Learn features without labels, by momentum contrast (MoCo) with a queue that all devices fill.

    python examples/self_supervised.py --data FILE.npz

The file comes from numpy.savez(FILE, inputs=..., labels=...), with small grey pictures of shape
(pictures, height, width). Without --data it trains on scikit-learn's handwritten digits. Labels
only score the features: each held-out picture gets the label of the nearest labelled one.
"""

import argparse
import copy
import sys
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import dpengine as dp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", type=Path, metavar="FILE", help="default: handwritten digits")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--epochs", type=int, default=100, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=128, help="in all (default: %(default)s)")
parser.add_argument("--queue", type=int, default=512, help="keys to keep (default: %(default)s)")
parser.add_argument("--labels", type=int, default=3, help="for each class (default: %(default)s)")


def main(args):
    if min(args.queue, args.labels) < 1:
        sys.exit("--queue and --labels must be at least 1.")
    pictures, labels = read_arrays(args.data) if args.data else digits()
    pictures = torch.tensor(pictures, dtype=torch.float32)[:, None]
    pictures = (pictures - pictures.min()) / (pictures.max() - pictures.min())
    labels = torch.tensor(np.unique(labels, return_inverse=True)[1])
    held_out, train = torch.randperm(len(labels)).tensor_split([len(labels) // 5])

    model = MoCo(pictures[0].numel(), args.queue)
    features = {"Pixels": pictures.flatten(1), "Untrained": model.features(pictures)}
    optimizer = torch.optim.AdamW(model.query.parameters(), lr=0.003)
    schedule = dp.warmup_and_decay("cosine", 10)
    engine = dp.Engine(
        model, args.devices, step=step, optimizer=optimizer, scheduler=schedule, split=True
    )
    engine.fit(DataLoader(pictures[train], args.batch_size, shuffle=True), epochs=args.epochs)
    if not engine.is_main:
        return
    features["Trained"] = model.cpu().features(pictures)

    print(f"Held-out accuracy of the nearest neighbour, with {args.labels} labels a class or all")
    draws = [few_of_each(train, labels, args.labels) for _ in range(50)]
    for name, each in features.items():
        few = np.mean([accuracy(each, labels, known, held_out) for known in draws])
        print(f"{name}: {few:.3f} {accuracy(each, labels, train, held_out):.3f}")


def step(model, pictures):
    return dp.Mean(model(distorted(pictures), distorted(pictures)), len(pictures))


class MoCo(nn.Module):
    """Two views of a picture should be more alike than one view and the earlier pictures."""

    def __init__(self, pixels, queue):
        super().__init__()
        layers = nn.Linear(pixels, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        self.query = nn.Sequential(nn.Flatten(), *layers, nn.Linear(256, 64))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue, 64)))

    def forward(self, first, second):
        queries = F.normalize(self.query(first))
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.lerp_(query, 0.01)
            keys = F.normalize(self.key(second))
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.clone().T], 1)
        # Every replica adds the whole batch's keys, so all of them keep the same queue.
        self.queue.copy_(torch.cat([self.queue, dp.all_gather(keys)])[-len(self.queue) :])
        return -(logits / 0.2).log_softmax(1)[:, 0].mean()

    @torch.no_grad()
    def features(self, pictures):
        return self.query(pictures)


def distorted(pictures):
    """Each picture is turned, stretched and shifted a little, and gets noise."""
    warps = torch.eye(2, 3, device=pictures.device)
    warps = warps + 0.1 * torch.randn(len(pictures), 2, 3, device=pictures.device)
    grid = F.affine_grid(warps, pictures.shape, align_corners=False)
    return F.grid_sample(pictures, grid, align_corners=False) + 0.1 * torch.randn_like(pictures)


def few_of_each(indices, labels, count):
    shuffled = indices[torch.randperm(len(indices))]
    return torch.cat([shuffled[labels[shuffled] == label][:count] for label in labels.unique()])


def accuracy(features, labels, known, held_out):
    nearest = (features[held_out] @ F.normalize(features[known]).T).argmax(1)
    return (labels[known][nearest] == labels[held_out]).float().mean().item()


def digits():
    data = load_digits()
    return data.images, data.target


def read_arrays(path):
    try:
        with path.open("rb") as file:
            arrays = np.load(file)
            pictures, labels = arrays["inputs"].astype(np.float32), arrays["labels"]
    except (OSError, EOFError, LookupError, ValueError, BadZipFile) as error:
        sys.exit(f"{path}: {error}. Write it with numpy.savez(path, inputs=..., labels=...).")
    if pictures.ndim != 3 or labels.shape != pictures.shape[:1] or len(labels) < 5:
        sys.exit(f"{path} needs five or more grey pictures of one size, and one label for each.")
    if not 0 < np.ptp(pictures) < np.inf:
        sys.exit(f"{path} needs pictures that are not blank, without NaN.")
    return pictures, labels


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
