"""Train an image classifier with mixup, and report its confusions as a picture and a spreadsheet.

    python examples/classification.py --data DIR --size 64

DIR holds a folder of pictures for each class, of which every fifth is held out. Without --data it
trains on scikit-learn's handwritten digits.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import xlsxwriter
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import dpengine as dp

PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SCORES = ["precision", "recall", "F1"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", type=Path, metavar="DIR", help="default: handwritten digits")
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--epochs", type=int, default=15, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=32, help="per device (default: %(default)s)")
parser.add_argument(
    "--size", type=int, default=16, help="to scale to (default: %(default)s pixels)"
)


def main(args):
    classes = read_folders(args.data, args.size) if args.data else read_digits(args.size)
    train, val = [], []
    for label, images in enumerate(classes.values()):
        for number, image in enumerate(images):
            (train if number % 5 else val).append((image, label))
    print(f"{len(classes)} classes, {len(train)} pictures to train on, {len(val)} to score")
    val_loader = DataLoader(val, args.batch_size)

    model = network(len(classes))
    engine = dp.Engine(
        model,
        args.devices,
        step=step,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.005),
        scheduler=dp.warmup_and_decay("cosine"),
        sync_bn=True,
        hooks=[dp.hooks.Validation(step=score), dp.hooks.Checkpoint(highest="accuracy")],
    )
    engine.fit(DataLoader(train, args.batch_size, shuffle=True), val_loader, epochs=args.epochs)
    engine.export(engine.run_dir / "last-weights.pt")
    engine.load("best")
    engine.export(engine.run_dir / "best-weights.pt")

    scores = engine.evaluate(val_loader)
    if engine.is_main:
        write_sheet(engine.run_dir / "confusion.xlsx", list(classes), scores["confusion"])
        draw(list(classes), scores["confusion"]).savefig(engine.run_dir / "confusion.png")
        print(f"Best accuracy {scores['accuracy']:.3f}. The reports are in {engine.run_dir}")


def step(model, batch):
    """Mixup: the batch is on its device by now, so each device blends its own."""
    images, labels = batch
    share = torch.rand((), device=images.device)
    logits = model((share * images + (1 - share) * images.roll(1, 0)) / 255)
    own, other = F.cross_entropy(logits, labels), F.cross_entropy(logits, labels.roll(1))
    return dp.Mean(share * own + (1 - share) * other, len(labels))


def score(model, batch):
    images, labels = batch
    logits = model(images / 255)
    predicted, classes = logits.argmax(1), logits.shape[1]
    confusion = (labels * classes + predicted).bincount(minlength=classes**2).view(classes, classes)
    accuracy = dp.Mean((predicted == labels).double().mean(), len(labels))
    return {"accuracy": accuracy, "confusion": dp.Sum(confusion)}


def network(classes):
    layers = []
    for inputs, outputs, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def class_scores(confusion):
    """A row of SCORES for each class. The precision of a class that is never predicted is 0."""
    predicted, true = confusion.sum(0), confusion.sum(1)
    totals = torch.stack([predicted, true, (predicted + true) / 2], 1)
    return (confusion.diag()[:, None].double() / totals).nan_to_num()


def write_sheet(path, names, confusion):
    """Not CSV, in which a spreadsheet takes 007 for a number, 1-2 for a date and =A1 for code."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet("confusion")
        text = book.add_format({"num_format": "@", "bold": True})  # stays text if edited, too
        fraction = book.add_format({"num_format": "0.000"})
        for column, title in enumerate(["true \\ predicted", *names, *SCORES]):
            sheet.write_string(0, column, title, text)
        for row, scores in enumerate(class_scores(confusion).tolist()):
            sheet.write_string(row + 1, 0, names[row], text)
            sheet.write_row(row + 1, 1, confusion[row].tolist())
            sheet.write_row(row + 1, 1 + len(names), scores, fraction)
        sheet.freeze_panes(1, 1)
        sheet.autofit()


def draw(names, confusion):
    side = 2 + 0.45 * len(names) + 0.08 * max(map(len, names))
    figure = Figure((side + 1.5, side), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[len(names), len(SCORES)])
    scores, shares = class_scores(confusion), confusion / confusion.sum(1, keepdim=True)
    panels = [(left, confusion, shares, names, "d"), (right, scores, scores, SCORES, ".2f")]
    for axes, values, shades, titles, style in panels:
        axes.imshow(shades.numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(titles)), titles, rotation=45, ha="right", parse_math=False)
        for (row, column), value in np.ndenumerate(values.numpy()):
            colour = "white" if shades[row, column] > 0.5 else "black"
            axes.text(column, row, f"{value:{style}}", ha="center", va="center", color=colour)
    left.set_yticks(range(len(names)), names, parse_math=False)
    left.set(xlabel="predicted", ylabel="true")
    return figure


def read_folders(root, size):
    """Each class's name, with its pictures."""
    classes = {}
    for folder in sorted(root.glob("[!.]*/")):
        paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in PICTURES)
        if len(paths) >= 2:
            classes[folder.name] = [read_picture(path, size) for path in paths]
        elif folder.name != "__MACOSX":
            sys.exit(f"{folder} needs two or more PNG, JPEG or TIFF files. Add some, or remove it.")
    if len(classes) < 2:
        sys.exit(f"{root} needs two or more folders, each with the pictures of one class.")
    return classes


def read_picture(path, size):
    try:
        with Image.open(path) as picture:
            if picture.mode.startswith(("I", "F")):
                sys.exit(f"{path} has over 8 bits a channel. Save it with 8.")
            return as_tensor(ImageOps.exif_transpose(picture), size)
    except OSError as error:
        sys.exit(f"{path} can't be read ({error}). Replace it or remove it.")


def read_digits(size):
    digits = load_digits()
    images = [as_tensor(Image.fromarray(np.uint8(x * 15)), size) for x in digits.images]
    return {str(n): [images[i] for i in np.flatnonzero(digits.target == n)] for n in range(10)}


def as_tensor(picture, size):
    """What is transparent becomes white, as in a viewer."""
    picture = ImageOps.fit(picture.convert("RGBA"), (size, size))
    opaque = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return torch.tensor(np.array(opaque)[..., :3]).permute(2, 0, 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
