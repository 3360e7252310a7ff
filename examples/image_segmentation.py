"""Train a segmentation network with auxiliary heads, and print each class's IoU.

    python examples/image_segmentation.py --data DIR --classes road=#6EC1E4 roof=#3C1098

DIR holds groups such as train/ and val/, or tile1/ and tile2/. Each has images/ and masks/, in
which an image and its mask share a name. Without --data it trains on synthetic shapes.
"""

import argparse
import math
import os
import random
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import dpengine as dp

IGNORED = 255
PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def legend_entry(text):
    if not (entry := re.fullmatch(r"(.+)=(#[0-9a-fA-F]{6}|\d+)", text)):
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=#RRGGBB or NAME=NUMBER")
    return entry.groups()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", type=Path, metavar="DIR", help="default: synthetic shapes")
parser.add_argument("--val", nargs="+", default=["val"], help="groups to score on (default: val)")
parser.add_argument(
    "--classes",
    nargs="+",
    type=legend_entry,
    default=[("ground", "0"), ("disc", "1"), ("box", "2")],
    metavar="NAME=VALUE",
    help="each colour or number in the masks; those named 'ignore' are left out",
)
parser.add_argument("--weights", help="a ResNet-18's, or an earlier run's, to start from")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument(
    "--precision",
    choices=["fp32", "bf16", "fp16"],
    default="bf16" if torch.accelerator.is_available() else "fp32",
    help="default: bf16 if there is a GPU, else fp32",
)
parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=8, help="per device (default: %(default)s)")
parser.add_argument("--crop", type=int, default=64, help="in pixels (default: %(default)s)")


def main(args):
    names = list(dict.fromkeys(name for name, _ in args.classes if name != "ignore"))
    legend = {value: names.index(n) if n in names else IGNORED for n, value in args.classes}
    train, val = read_groups(args.data or write_shapes(), args.val, legend)
    crops = partial(random_crops, size=args.crop)
    train_loader = DataLoader(train, args.batch_size, shuffle=True, collate_fn=crops)
    val_loader = DataLoader(val)

    model = Segmenter(len(names))
    if args.weights:
        dp.load_weights(model, args.weights)
    engine = dp.Engine(
        model,
        args.devices,
        step=step,
        optimizer=torch.optim.AdamW(parameter_groups(model, lr=3e-3, weight_decay=0.05)),
        scheduler=dp.warmup_and_decay("polynomial", warmup=0.05),
        precision=args.precision,
        sync_bn=True,
        hooks=[
            dp.hooks.Validation("500 steps", step=score),
            dp.hooks.Checkpoint("15 min", highest="miou"),
        ],
    )
    engine.fit(train_loader, val_loader, steps=args.steps)
    engine.export(engine.run_dir / "weights.pt")

    confusion = engine.evaluate(val_loader)["confusion"]
    pixels = sum(mask.flatten().bincount(minlength=IGNORED)[: len(names)] for _, mask in train)
    baseline = torch.zeros_like(confusion)
    baseline[:, pixels.argmax()] = confusion.sum(1)
    if engine.is_main:
        print_table(names, {"network": confusion, f"all {names[pixels.argmax()]}": baseline})


def parameter_groups(model, lr, weight_decay):
    """The backbone learns at a tenth of the rate. Norms and biases don't decay."""
    groups = {}
    for name, parameter in model.named_parameters():
        rate = lr if name.startswith("decoder.") else lr / 10
        groups.setdefault((rate, weight_decay if parameter.ndim > 1 else 0), []).append(parameter)
    return [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]


def step(model, batch):
    images, masks = batch
    # Which pixels are hardest depends on every device's. Only their losses travel, not the logits.
    main_loss, *auxiliary_losses = (
        dp.WholeBatch(hard_example_mean)(
            F.cross_entropy(logits, masks.long(), ignore_index=IGNORED, reduction="none")
        )
        for logits in model(images)
    )
    return main_loss + 0.4 * sum(auxiliary_losses)


def hard_example_mean(losses):
    """Over the pixels whose true class got under 70%, or the worst sixteenth if that is more."""
    sixteenth = losses.detach().flatten().kthvalue(losses.numel() * 15 // 16).values
    hard = losses > sixteenth.clamp(max=-math.log(0.7))  # an ignored pixel's loss is 0
    return (losses * hard).sum() / hard.sum().clamp(min=1)


def score(model, batch):
    images, masks = batch
    (logits,) = model(images)
    classes = logits.shape[1]
    pairs = (masks.long() * classes + logits.argmax(1))[masks != IGNORED]
    confusion = pairs.bincount(minlength=classes**2).view(classes, classes)
    mean_iou = dp.Sum(confusion, finish=lambda total: iou(total).nanmean())
    return {"confusion": dp.Sum(confusion), "miou": mean_iou}


def iou(confusion):
    """NaN for a class that is neither present nor predicted."""
    return confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def print_table(names, confusions):
    columns = [[*iou(c), iou(c).nanmean(), c.trace() / c.sum()] for c in confusions.values()]
    print(f"{'IoU':20}", *(f"{title:>16}" for title in confusions))
    for name, *scores in zip([*names, "mean", "pixel accuracy"], *columns, strict=True):
        print(f"{name:20}", *(f"{value:16.3f}" for value in scores))


def conv_norm(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = conv_norm(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_norm(outputs, outputs, 3)
        self.downsample = nn.Sequential(*conv_norm(inputs, outputs, 1, 2) if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Segmenter(nn.Module):
    """ResNet-18's first three stages, under their usual names, and a head for each."""

    def __init__(self, classes):
        super().__init__()
        self.conv1, self.bn1 = conv_norm(3, 64, 7, stride=2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.decoder = nn.ModuleList(
            nn.ModuleList([nn.Sequential(*conv_norm(n, 64, 3)), nn.Conv2d(64, classes, 1)])
            for n in (256, 128, 64)
        )

    def forward(self, images):
        """Logits at the images' size: the finest head's, then in training the auxiliary ones'."""
        x = (images.to(self.conv1.weight.dtype) - 114) / 58  # about ImageNet's mean and deviation
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        stages = [x := layer(x) for layer in (self.layer1, self.layer2, self.layer3)]
        logits = []
        for stage, (lateral, head) in zip(reversed(stages), self.decoder, strict=True):
            x = (lateral(stage) + (resized(x, stage) if logits else 0)).relu()
            logits.insert(0, head(x))
        return [resized(each, images) for each in (logits if self.training else logits[:1])]


def resized(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def random_crops(pairs, size):
    def crop(image, mask):
        top, left = (random.randint(0, max(0, length - size)) for length in mask.shape)
        both = torch.cat([x[:, top : top + size, left : left + size] for x in (image, mask[None])])
        both = F.pad(both, (0, size - both.shape[2], 0, size - both.shape[1]), value=IGNORED)
        both = both.flip(2) if random.random() < 0.5 else both
        return both[:3], both[3]

    return default_collate([crop(*pair) for pair in pairs])


def read_groups(root, val_groups, legend):
    """Training and validation pairs. Parts of one scene are alike, so a group is never split."""
    groups = sorted(folder.parent.name for folder in root.glob("[!.]*/images"))
    if not set(val_groups) < set(groups):
        sys.exit(
            f"{root} has these groups with an images/ folder: {groups}. It needs two or more, and "
            "--val must name some of them, but not all."
        )
    train, val = [], []
    for group in groups:
        masks = {path.stem: path for path in pictures_in(root / group / "masks")}
        for path in pictures_in(root / group / "images"):
            if path.stem not in masks:
                sys.exit(f"{path} has no mask. Add {root / group / 'masks' / path.stem}.png.")
            image, mask = read_image(path), read_mask(masks[path.stem], legend)
            if image.shape[1:] != mask.shape:
                sys.exit(f"{masks[path.stem]} is not the size of {path}. Export it again.")
            (val if group in val_groups else train).append((image, mask))
    print(f"{len(train)} images to train on, {len(val)} to score")
    return train, val


def pictures_in(folder):
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in PICTURES)
    return paths or sys.exit(f"{folder} holds no pictures. Put PNG, JPEG or TIFF files there.")


def open_picture(path):
    try:
        with Image.open(path) as picture:
            return ImageOps.exif_transpose(picture)
    except OSError as error:
        sys.exit(f"{path} can't be read ({error}). Replace it or remove it.")


def read_image(path):
    picture = open_picture(path)
    if picture.mode.startswith(("I", "F")):
        sys.exit(f"{path} has over 8 bits a channel, which would be clipped. Save it with 8.")
    return torch.tensor(np.array(picture.convert("RGBA"))[..., :3]).permute(2, 0, 1)


def read_mask(path, legend):
    picture = open_picture(path)
    colours = np.array(picture.convert("RGBA"))[..., :3] @ [1 << 16, 1 << 8, 1]
    if len(picture.getbands()) == 1:  # grey levels, or places in a palette
        numbers = np.array(picture).astype(int)
    else:
        numbers = np.where(colours % 0x010101 == 0, colours & 255, -1)  # greys saved as RGB
    mask = np.full(colours.shape, -1)
    for value, label in legend.items():
        mask[colours == int(value[1:], 16) if "#" in value else numbers == int(value)] = label
    if (unknown := mask < 0).any():
        number = f" (number {numbers[unknown][0]})" * int(numbers[unknown][0] >= 0)
        sys.exit(
            f"{path} has the colour #{colours[unknown][0]:06X}{number}. Name it in --classes, as "
            "a class or as 'ignore'. If it comes from JPEG or smoothing, export a plain PNG."
        )
    return torch.tensor(mask, dtype=torch.uint8)


def write_shapes():
    # Under torchrun, no process may read what another is still writing.
    root = Path("runs/synthetic-shapes" + os.getenv("RANK", ""))
    rng = np.random.default_rng(0)
    for number in range(80):
        mask = Image.new("L", (96, 96))
        for label, draw in enumerate(
            [ImageDraw.Draw(mask).ellipse, ImageDraw.Draw(mask).rectangle]
        ):
            corner = rng.integers(64, size=2)
            draw([*corner, *(corner + rng.integers(20, 40, size=2))], fill=label + 1)
        colours = rng.normal([[90, 90, 90], [150, 120, 90], [90, 120, 150]], 15)
        image = rng.normal(colours[np.array(mask)], 30).clip(0, 255).astype(np.uint8)
        for kind, picture in {"images": Image.fromarray(image), "masks": mask}.items():
            folder = root / ("train" if number % 5 else "val") / kind
            folder.mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"{number}.png")
    return root


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
