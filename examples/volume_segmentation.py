"""Train a 3D UNet on NIfTI scans, and write its labels for the scans that were held out.

    python examples/volume_segmentation.py --data imagesTr labelsTr

A scan and its labels share a name, as .nii or .nii.gz. Label 0 is the background, and a scan's
fourth axis holds channels. Every fifth scan is held out. Without --data the scans are synthetic.
"""

import argparse
import os
import random
import re
import sys
import zlib
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import dpengine as dp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", nargs=2, type=Path, metavar=("SCANS", "LABELS"), help="two folders")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument(
    "--precision",
    choices=["fp32", "bf16", "fp16"],
    default="fp16" if torch.accelerator.is_available() else "fp32",
    help="default: fp16 if there is a GPU, else fp32",
)
parser.add_argument("--loss-scale", type=float, default=128, help="default: %(default)s")
parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
parser.add_argument("--save-every", default="50 steps", help="or '15 min' (default: %(default)s)")
parser.add_argument("--batch-size", type=int, default=2, help="per device (default: %(default)s)")
parser.add_argument("--patch", type=int, default=24, help="in voxels (default: %(default)s)")


def main(args):
    cases = read_cases(*args.data or write_volumes())
    held_out = list(cases)[::5]
    train = [case for path, case in cases.items() if path not in held_out]
    classes = 1 + max(int(case["labels"].max()) for case in cases.values())
    patches = partial(random_patches, size=args.patch)

    model = UNet(len(train[0]["scan"]), classes)
    # There is no step and no criterion: the Engine calls model(**batch), which returns its loss.
    engine = dp.Engine(
        model,
        args.devices,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        scheduler=dp.warmup_and_decay("polynomial"),
        # At a fixed scale, a step whose gradient overflows is dropped with a warning.
        precision=dp.Precision(args.precision, loss_scale=args.loss_scale),
        hooks=[dp.hooks.Checkpoint(args.save_every, keep=3)],
    )
    loader = DataLoader(train, args.batch_size, shuffle=True, collate_fn=patches)
    engine.fit(loader, steps=args.steps)

    outputs = list(engine.predict([cases[path]["scan"][None] for path in held_out]))
    if not engine.is_main:
        return
    (folder := engine.run_dir / "predictions").mkdir()
    for path, (predicted,) in zip(held_out, outputs, strict=True):
        volume = nibabel.Nifti1Image(predicted.numpy(), nibabel.load(path).affine, dtype=np.int16)
        nibabel.save(volume, folder / f"{case_name(path)}.nii.gz")
        scores = [dice(predicted == n, cases[path]["labels"] == n) for n in range(1, classes)]
        print(f"{path.name}: Dice by label", *(f"{score:.3f}" for score in scores))
    print(f"The predicted labels are in {folder}")


def dice(predicted, true, smooth=0):
    axes = (-3, -2, -1)
    overlap = (predicted * true).sum(axes)
    return (2 * overlap + smooth) / (predicted.sum(axes) + true.sum(axes) + smooth)


def block(inputs, outputs, stride=1):
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self, channels, classes, width=8):
        super().__init__()
        self.stem = block(channels, width)
        self.down = nn.ModuleList(block(n, 2 * n, stride=2) for n in (width, 2 * width))
        self.up = nn.ModuleList(block(3 * n, n) for n in (2 * width, width))
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, scan, labels=None):
        """The loss if there are labels, and otherwise the predicted ones."""
        x, skips = self.stem(scan), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, skip in zip(self.up, reversed(skips), strict=True):
            x = up(torch.cat([skip, F.interpolate(x, skip.shape[2:])], 1))
        logits = self.head(x).to(scan.dtype)  # sums over voxels would overflow in fp16
        if labels is None:
            return logits.argmax(1)
        true = F.one_hot(labels.long(), logits.shape[1]).movedim(-1, 1)
        entropy = F.cross_entropy(logits, labels.long(), reduction="none").mean((1, 2, 3))
        losses = entropy + 1 - dice(logits.softmax(1), true, smooth=1)[:, 1:].mean(1)
        # A Sum adds up the gradients of all patches on all devices, where a Mean would average.
        return {"loss": dp.Sum(losses.sum())}


def random_patches(cases, size):
    def patch(case):
        starts = [random.randint(0, max(0, length - size)) for length in case["labels"].shape]
        window = (..., *(slice(start, start + size) for start in starts))
        padding = [n for x in reversed(case["labels"][window].shape) for n in (0, size - x)]
        return {name: F.pad(volume[window], padding) for name, volume in case.items()}

    return default_collate([patch(case) for case in cases])


def read_cases(scan_folder, label_folder):
    label_paths = {case_name(path): path for path in volumes_in(label_folder)}
    cases = {}
    for path in volumes_in(scan_folder):
        if not (label_path := label_paths.get(case_name(path))):
            sys.exit(f"{path} has no labels. Add {label_folder / case_name(path)}.nii.gz.")
        (scan, affine), (labels, label_affine) = read_volume(path), read_volume(label_path)
        if labels.shape != (1, *scan.shape[1:]) or not np.allclose(affine, label_affine, atol=0.01):
            sys.exit(f"{label_path} is not on the voxel grid of {path}. Resample it to the scan.")
        if not labels.equal(labels.byte().float()):
            sys.exit(f"{label_path} must hold whole numbers from 0 to 255. Export it as labels.")
        if cases and len(scan) != len(cases[first := next(iter(cases))]["scan"]):
            sys.exit(f"{path} and {first} differ in their number of channels. Use one protocol.")
        deviation, mean = torch.std_mean(scan, (1, 2, 3), keepdim=True)
        cases[path] = {"scan": (scan - mean) / (deviation + 1e-8), "labels": labels[0].byte()}
    if not any(case["labels"].any() for case in cases.values()):
        sys.exit(f"{label_folder} holds only background. Label what is to be found from 1 up.")
    return cases


def volumes_in(folder):
    paths = [p for p in folder.glob("[!.]*") if p.name.lower().endswith((".nii", ".nii.gz"))]
    if len(paths) < 2:
        sys.exit(f"{folder} needs two or more .nii or .nii.gz files, and has {len(paths)}.")
    return sorted(paths)


def case_name(path):
    return re.sub(r"(?i)\.nii(\.gz)?$", "", path.name)


def read_volume(path):
    """Its voxels with the channels first, and its affine."""
    try:
        volume = nibabel.load(path)
        voxels = torch.tensor(volume.get_fdata(dtype=np.float32))
    except (nibabel.filebasedimages.ImageFileError, OSError, EOFError, zlib.error) as error:
        sys.exit(f"{path} can't be read ({error}). Replace it or remove it.")
    if voxels.ndim < 3 or not voxels.isfinite().all():
        sys.exit(f"{path} must be a 3D volume without NaN or infinity. Export it again.")
    return voxels.reshape(*voxels.shape[:3], -1).movedim(-1, 0), volume.affine


def write_volumes():
    """Noisy scans of a ball with a brighter core."""
    # Under torchrun, no process may read what another is still writing.
    root = Path("runs/synthetic-volumes" + os.getenv("RANK", ""))
    rng, grid = np.random.default_rng(0), np.moveaxis(np.indices((32, 30, 28)), 0, -1)
    for number in range(10):
        distance = np.linalg.norm(grid - rng.uniform(10, 20, 3), axis=-1) / rng.uniform(7, 10)
        labels = (distance < 1).astype(np.int16) + (distance < 0.5)
        scan = rng.normal(100 * labels, 80).astype(np.int16)
        for kind, voxels in {"scans": scan, "labels": labels}.items():
            (root / kind).mkdir(parents=True, exist_ok=True)
            volume = nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 1.5, 1]))
            nibabel.save(volume, root / kind / f"case-{number}.nii")
    return root / "scans", root / "labels"


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
