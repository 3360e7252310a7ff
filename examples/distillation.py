"""Distil a teacher's features into a small student, in a hand-written loop over several devices.

    python examples/distillation.py --data FILE.npz

The file comes from numpy.savez(FILE, inputs=..., labels=...), with an array of numbers and a label
for each sample. Without --data it trains on scikit-learn's handwritten digits.
"""

import argparse
import sys
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import dpengine as dp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", type=Path, metavar="FILE", help="default: handwritten digits")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--epochs", type=int, default=30, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=64, help="in all (default: %(default)s)")


def main(args):
    inputs, labels = read_arrays(args.data) if args.data else load_digits(return_X_y=True)
    inputs = torch.tensor(inputs, dtype=torch.float32).reshape(len(inputs), -1)
    inputs = (inputs - inputs.mean()) / inputs.std()
    names, labels = np.unique(labels, return_inverse=True)
    train, val = random_split(TensorDataset(inputs, torch.tensor(labels)), [0.8, 0.2])
    loader = DataLoader(train, args.batch_size, shuffle=True)

    devices = dp.resolve_devices(args.devices)
    teacher = Classifier(inputs.shape[1], 256, len(names))
    engine = dp.Engine(teacher, devices, loss=F.cross_entropy, split=True)
    engine.fit(loader, epochs=args.epochs)

    student = Classifier(inputs.shape[1], 16, len(names))
    student.adapter = nn.Linear(16, 256)  # inside the student, so that it is replicated with it
    optimizer = torch.optim.AdamW(student.to(devices[0]).parameters(), lr=0.005)
    distil(student, teacher, optimizer, loader, devices, args.epochs)
    torch.save(student.state_dict(), engine.run_dir / "student.pt")

    inputs, labels = (tensor.to(devices[0]) for tensor in val[:])
    for name, model in {"Teacher": teacher, "Student": student}.items():
        accuracy = (model.eval()(inputs).argmax(1) == labels).float().mean()
        weights = sum(p.numel() for p in [*model.features.parameters(), *model.head.parameters()])
        print(f"{name}: {weights:,} weights, held-out accuracy {accuracy:.3f}")


def distil(student, teacher, optimizer, loader, devices, epochs):
    teachers = dp.replicate(teacher.eval(), devices, detach=True)  # once: it never changes
    for epoch in range(epochs):
        for batch in loader:
            students = dp.replicate(student, devices)  # after every update
            shards = dp.scatter(batch, devices)  # fewer than devices, if the batch is very small
            jobs = list(zip(students, teachers, shards, strict=False))
            loss = dp.gather(dp.parallel_apply(shard_loss, jobs), devices[0]).value
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"Student's epoch {epoch + 1}: last loss {loss.item():.3f}")


def shard_loss(student, teacher, shard):
    inputs, labels = shard
    features = student.features(inputs)
    imitation = F.mse_loss(student.adapter(features), teacher.features(inputs))
    # With its count, `gather` gives the mean over the batch however unequal the shards are.
    return dp.Mean(F.cross_entropy(student.head(features), labels) + imitation, len(labels))


class Classifier(nn.Module):
    def __init__(self, inputs, width, classes):
        super().__init__()
        layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(width, classes)

    def forward(self, inputs):
        return self.head(self.features(inputs))


def read_arrays(path):
    try:
        with path.open("rb") as file:
            arrays = np.load(file)
            inputs, labels = arrays["inputs"].astype(np.float32), arrays["labels"]
    except (OSError, EOFError, LookupError, ValueError, BadZipFile) as error:
        sys.exit(f"{path}: {error}. Write it with numpy.savez(path, inputs=..., labels=...).")
    if labels.shape != inputs.shape[:1] or labels.size < 5 or not np.isfinite(inputs).all():
        sys.exit(f"{path} needs five or more samples, without NaN, and one label for each.")
    return inputs, labels


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
