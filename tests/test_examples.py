"""The examples run, read data as people save it, and agree with independent oracles."""

import copy
import json
import math
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from PIL import Image
from sklearn import metrics
from torch.nn import functional as F

import dpengine as dp
from examples import classification, distillation, gan
from examples import image_segmentation as images
from examples import volume_segmentation as volumes
from tests.hooks.test_hooks import reader_of
from tests.launching import torchrun

NOTEBOOK = Path(__file__).parents[1] / "examples" / "interrupt_and_continue.ipynb"
TWO = ["cpu", "cpu"]


def run(script, flags=""):
    """Returns the run's folder, if it has one."""
    script.main(script.parser.parse_args(["--devices", "cpu,cpu", *flags.split()]))
    return next((path.parent for path in Path().glob("runs/*/checkpoints")), None)


def refused(script, flags, *mentions):
    with pytest.raises(SystemExit) as stop:
        run(script, flags)
    assert [mention for mention in mentions if mention not in stop.value.code] == []


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def litter(folder, suffix):
    for name in [".DS_Store", "Thumbs.db", f"._a{suffix}"]:
        Path(folder, name).write_bytes(b"\0\5\26\7")


def engine_gradient(model, batches, **options):
    """One step of plain descent at a rate of 1 moves the weights by their gradient."""
    trained = copy.deepcopy(model)
    optimizer = torch.optim.SGD(trained.parameters(), lr=1)
    engine = dp.Engine(trained, TWO, optimizer=optimizer, run_dir=False, **options)
    engine.fit(batches, steps=1)
    return [a - b for a, b in zip(model.parameters(), trained.parameters(), strict=True)]


def assert_gradient(found, loss, model, tolerance=1e-9):
    expected = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(found, list(expected), rtol=0, atol=tolerance)


# Image segmentation

LEGEND = "--classes land=#8429F6 water=#e2a929 ignore=#000000"
PALETTE = [0x84, 0x29, 0xF6, 0xE2, 0xA9, 0x29, 0, 0, 0]
MASK = np.repeat(np.uint8([[0] * 12 + [1] * 8 + [2] * 4]), 20, axis=0)


def palette_mask():
    mask = Image.fromarray(MASK)
    mask.putpalette(PALETTE)
    return mask


@pytest.fixture
def tiles():
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype="u1"))
    for group in ("train", "val"):
        for name, mode, mask_mode in [("a.JPG", "L", "P"), ("b.png", "RGBA", "RGB")]:
            save(photo.convert(mode), f"data/{group}/images/{name}")
            save(palette_mask().convert(mask_mode), f"data/{group}/masks/{name[0]}.PNG")
        litter(f"data/{group}/images", ".jpg")


def test_image_segmentation_runs_on_its_own_shapes():
    folder = run(images, "--steps 2 --crop 32 --batch-size 2")
    saved = torch.load(folder / "checkpoints" / "last.pt")
    assert saved["step"] == 2
    torch.testing.assert_close(torch.load(folder / "weights.pt"), saved["model"], rtol=0, atol=0)


def test_image_segmentation_fine_tunes_and_scores_as_scikit_learn_does(tiles, capsys):
    given = images.Segmenter(7).state_dict()
    torch.save(given, "given.pt")
    folder = run(images, f"--data data {LEGEND} --weights given.pt --steps 1 --crop 32")
    model = images.Segmenter(2).eval()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    # AdamW's first step moves a weight by the backbone's rate.
    moved = (model.conv1.weight - given["conv1.weight"]).abs().median().item()
    assert moved == pytest.approx(3e-4, rel=0.01)

    photos = torch.stack(
        [images.read_image(Path("data/val/images", n)) for n in ("a.JPG", "b.png")]
    )
    predicted = model(photos)[0].argmax(1).numpy()[:, MASK < 2].ravel()
    scores = metrics.jaccard_score(np.tile(MASK[MASK < 2], 2), predicted, average=None)
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-5:-1]]
    assert table == [
        ["IoU", "network", "all", "land"],
        ["land", f"{scores[0]:.3f}", "0.600"],
        ["water", f"{scores[1]:.3f}", "0.000"],
        ["mean", f"{scores.mean():.3f}", "0.300"],
    ]


def test_hard_examples_are_chosen_over_all_devices():
    model = images.Segmenter(3).double()
    photos = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    with torch.no_grad():  # so sure of class 0 that under a sixteenth of the pixels are hard
        model.decoder[-1][1].bias[0] += 8
    masks = torch.zeros(3, 32, 32, dtype=torch.uint8)
    masks[0, :2], masks[1, :9] = 1, images.IGNORED
    batches = [(photos[:1], masks[:1]), (photos[1:], masks[1:])]
    found = engine_gradient(model, batches, step=images.step, sync_bn=True)

    loss, counts = 0, []
    for weight, logits in zip([1, 0.4, 0.4], model(photos), strict=True):
        losses = F.cross_entropy(logits, masks.long(), ignore_index=255, reduction="none").flatten()
        counts.append(max(int((losses > -math.log(0.7)).sum()), len(losses) // 16))
        loss += weight * losses.topk(counts[-1]).values.mean()
    assert counts[0] == masks.numel() // 16 < counts[1]
    assert_gradient(found, loss, model)


def test_the_backbone_is_slower_and_norms_do_not_decay():
    model = images.Segmenter(2)
    groups = images.parameter_groups(model, lr=1, weight_decay=0.5)
    settings = {
        p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    convolution, norm = model.decoder[0][0]
    layers = [model.conv1, model.bn1, convolution, norm]
    assert [settings[layer.weight] for layer in layers] == [(0.1, 0.5), (0.1, 0), (1, 0.5), (1, 0)]
    assert len(settings) == len(list(model.parameters()))


def test_masks_are_read_by_colour_or_by_number():
    grey, colours = Image.fromarray(MASK), palette_mask()
    by_colour = {"#8429f6": 0, "#E2A929": 1, "#000000": 2}
    by_number = {"0": 0, "1": 1, "2": 2}
    cases = [(colours.convert(mode), by_colour) for mode in ("P", "RGB", "RGBA")]
    cases += [(grey.convert(mode), by_number) for mode in ("L", "LA", "RGB", "I;16")]
    for picture, legend in [*cases, (colours, by_number)]:
        picture.save("mask.png")
        assert images.read_mask("mask.png", legend).tolist() == MASK.tolist(), picture.mode


@pytest.mark.parametrize(
    ("path", "picture", "fix"),
    [
        ("val/masks/b.PNG", Image.new("RGB", (24, 20), "#123456"), "#123456. Name it in --classes"),
        ("val/masks/b.PNG", Image.new("RGB", (5, 5)), "not the size"),
        ("val/images/c.png", Image.new("RGB", (5, 5)), "has no mask"),
        ("val/images/b.png", Image.new("I;16", (24, 20)), "Save it with 8"),
    ],
)
def test_image_segmentation_names_a_wrong_picture(tiles, path, picture, fix):
    save(picture, Path("data", path))
    refused(images, f"--data data {LEGEND}", str(Path(path)), fix)


def test_image_segmentation_names_a_wrong_group_or_a_damaged_file(tiles):
    refused(images, "--data data --val tile9", "['train', 'val']", "--val")
    Path("data/train/images/a.JPG").write_bytes(b"")
    refused(images, "--data data", "a.JPG", "Replace it")


# Volume segmentation


def save_volume(voxels, path, spacing=2):
    Path(path).parent.mkdir(exist_ok=True)
    affine = np.diag([-spacing, 1, 3, 1.0])
    nibabel.save(nibabel.Nifti1Image(np.float32(voxels), affine), path)


@pytest.fixture
def scans():
    rng = np.random.default_rng(0)
    for scan, labels in [("a.1.NII.GZ", "a.1.nii"), ("b.nii", "b.nii.gz")]:
        save_volume(rng.normal(size=(9, 7, 5, 2)), f"scans/{scan}")
        save_volume(rng.integers(2, size=(9, 7, 5)), f"labels/{labels}")
    litter("scans", ".nii.gz")


def test_volume_segmentation_keeps_three_checkpoints():
    flags = ["--devices", "cpu,cpu", "--steps", "5", "--patch", "8", "--save-every", "1 step"]
    volumes.main(volumes.parser.parse_args(flags))
    kept = [torch.load(path)["step"] for path in Path().glob("runs/*/checkpoints/step-*.pt")]
    assert sorted(kept) == [3, 4, 5]
    predictions = sorted(path.name for path in Path().glob("runs/*/predictions/*"))
    assert predictions == ["case-0.nii.gz", "case-5.nii.gz"]


def test_predicted_labels_lie_on_the_scans_grid(scans, capsys):
    folder = run(volumes, "--data scans labels --steps 2 --patch 8")
    predicted = nibabel.load(folder / "predictions" / "a.1.nii.gz")
    true = nibabel.load("labels/a.1.nii")
    assert (predicted.shape, predicted.affine.tolist()) == (true.shape, true.affine.tolist())
    dice = metrics.f1_score(true.get_fdata().ravel(), predicted.get_fdata().ravel())
    assert dice > 0
    assert f"a.1.NII.GZ: Dice by label {dice:.3f}\n" in capsys.readouterr().out


def test_the_patches_gradients_are_summed():
    model = volumes.UNet(1, 3).double()
    scan, labels = torch.randn(3, 1, 8, 8, 8).double(), torch.randint(3, (3, 8, 8, 8))
    batches = [{"scan": scan[part], "labels": labels[part]} for part in (slice(1), slice(1, 3))]
    found = engine_gradient(model, batches, precision=dp.Precision("fp32", loss_scale=128))
    loss = sum(model(scan[[i]], labels[[i]])["loss"].value for i in range(3))
    assert_gradient(found, loss, model)


def test_a_step_that_overflows_is_dropped(scans):
    with pytest.warns(RuntimeWarning, match="not finite"):
        folder = run(volumes, "--data scans labels --steps 1 --precision fp16 --loss-scale 1e12")
    saved = torch.load(folder / "checkpoints" / "last.pt")["model"]
    torch.manual_seed(0)
    torch.testing.assert_close(saved, volumes.UNet(2, 2).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("path", "voxels", "spacing", "fix"),
    [
        ("labels/b.nii.gz", np.ones((9, 7, 4)), 2, "Resample it"),
        ("labels/b.nii.gz", np.ones((9, 7, 5)), -2, "Resample it"),
        ("labels/b.nii.gz", np.full((9, 7, 5), 0.5), 2, "whole numbers"),
        ("scans/b.nii", np.full((9, 7, 5), np.nan), 2, "without NaN"),
        ("scans/b.nii", np.ones((9, 7, 5)), 2, "number of channels"),
        ("scans/c.nii", np.ones((9, 7, 5)), 2, "has no labels"),
    ],
)
def test_volume_segmentation_names_a_wrong_volume(scans, path, voxels, spacing, fix):
    save_volume(voxels, path, spacing)
    refused(volumes, "--data scans labels", str(Path(path)), fix)


@pytest.mark.parametrize("size", [0, 1000])
def test_volume_segmentation_names_a_truncated_file(scans, size):
    path = Path("scans/a.1.NII.GZ")
    path.write_bytes(path.read_bytes()[:size])
    refused(volumes, "--data scans labels", str(path), "Replace it")


# Classification

NAMES = ["$_$", "007", "1-2", "=SUM(A1)", "crème brûlée", "{=A1}"]


@pytest.fixture
def folders():
    for shade, name in enumerate(NAMES):
        for file, mode in [("a.JPG", "RGB"), ("b.png", "RGBA"), ("c.PNG", "P"), ("d.bmp", "L")]:
            save(Image.new("L", (9, 12), 40 * shade).convert(mode), Path("data", name, file))
        litter(Path("data", name), ".jpg")
    Path("data/__MACOSX").mkdir()
    litter("data", "")


def sheet_in(path):
    return list(openpyxl.load_workbook(path).active.rows)


def test_classification_learns_the_digits_and_reports_on_the_best_weights():
    folder = run(classification, "--epochs 2 --size 8")
    counts = np.array(
        [[c.value for c in row[1:11]] for row in sheet_in(folder / "confusion.xlsx")[1:]]
    )
    assert counts.trace() / counts.sum() > 0.8

    for name in ("last", "best"):
        weights = torch.load(folder / f"{name}-weights.pt")
        saved = torch.load(folder / "checkpoints" / f"{name}.pt")["model"]
        torch.testing.assert_close(weights, saved, rtol=0, atol=0)
    model = classification.network(10).eval()
    model.load_state_dict(weights)
    for row, digits in zip(counts, classification.read_digits(8).values(), strict=True):
        predicted = model(torch.stack(digits[::5]) / 255).argmax(1)
        assert predicted.bincount(minlength=10).tolist() == row.tolist()


def test_class_names_stay_text(folders):
    folder = run(classification, "--data data --epochs 1")
    header, *rows = sheet_in(folder / "confusion.xlsx")
    for cells in (header[1:-3], [row[0] for row in rows]):
        assert [(cell.value, cell.data_type) for cell in cells] == [(name, "s") for name in NAMES]
    assert [sum(cell.value for cell in row[1:-3]) for row in rows] == [1] * len(NAMES)
    with Image.open(folder / "confusion.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)


def test_the_class_scores_are_scikit_learns():
    true, predicted = torch.randint(4, (50,)), torch.randint(3, (50,))
    logits = F.one_hot(predicted, 4)
    confusion = classification.score(lambda pictures: logits, (true, true))["confusion"].value
    classification.write_sheet("report.xlsx", list("abcd"), confusion)
    table = np.array([[cell.value for cell in row[1:]] for row in sheet_in("report.xlsx")[1:]])
    assert table[:, :4].tolist() == metrics.confusion_matrix(true, predicted).tolist()
    expected = metrics.precision_recall_fscore_support(true, predicted, zero_division=0)[:3]
    np.testing.assert_allclose(table[:, 4:].T, expected, rtol=1e-12)


def test_mixup_blends_labels_as_it_blends_images():
    pictures, labels = 255 * torch.eye(3).double(), torch.arange(3)
    logits, seen = torch.randn(3, 3).double(), []
    loss = classification.step(lambda mixed: seen.append(mixed) or logits, (pictures, labels))
    # Each image is its label's one-hot row, so their blend is the soft label.
    assert seen[0].count_nonzero() == 6
    assert loss.value.item() == pytest.approx(F.cross_entropy(logits, seen[0]).item(), rel=1e-12)


def test_a_drawing_on_a_transparent_ground_stays_visible():
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]] * 2))
    assert classification.as_tensor(drawing, 2)[0].tolist() == [[255, 0], [255, 0]]


def test_classification_names_what_is_wrong(folders):
    refused(classification, "--data data/007", "007", "two or more folders")
    Path("data/empty").mkdir()
    refused(classification, "--data data", "empty", "Add some")
    shutil.copy("data/.DS_Store", "data/007/e.jpg")
    refused(classification, "--data data", "e.jpg", "Replace it")


# The language model


@pytest.fixture
def language_model():
    from examples import language_model  # not above: the other tests run without transformers

    return language_model


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 257, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64}
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=256, eos_token_id=256))


def save_tiny_model(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer(vocab={x: n for n, x in enumerate(symbols)}, merges=[]).save_pretrained(folder)
    tiny_gpt().save_pretrained(folder)


@pytest.fixture
def tiny():
    save_tiny_model("tiny")
    return "--model tiny --steps 3"


def test_the_language_model_example_improves_and_saves_its_model(language_model, tiny, capsys):
    folder = run(language_model, tiny)
    perplexities = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out)
    assert float(perplexities[2]) < float(perplexities[1])
    model = language_model.AutoModelForCausalLM.from_pretrained(folder / "model")
    saved = torch.load(folder / "checkpoints" / "last.pt")["model"]
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_the_language_model_weighs_every_token_alike(language_model):
    model, samples = tiny_gpt().double(), [torch.randint(257, (n,)) for n in (2, 1, 30, 9)]
    batches = [language_model.padded(samples[:2]), language_model.padded(samples[2:])]
    found = engine_gradient(model, batches, step=language_model.step)
    losses = [
        F.cross_entropy(model(x[None]).logits[0, :-1], x[1:], reduction="none") for x in samples
    ]
    # transformers computes its loss in float32, whatever the model's type.
    assert_gradient(found, torch.cat(losses).mean(), model, tolerance=1e-6)


def test_the_language_model_reads_text_as_windows_saves_it(language_model, tiny):
    text = "Café\nau lait\n\nTwo\n \nThree\n"
    Path("windows.TXT").write_text(text, "utf-8-sig", newline="\r\n")
    assert language_model.read_text(Path("windows.TXT")) == text
    history = json.loads(
        (run(language_model, f"{tiny} --data windows.TXT") / "history.json").read_text()
    )
    assert "val/loss" in history


def test_the_language_model_names_a_wrong_file(language_model):
    Path("wide.txt").write_text("Café", "utf-16")
    Path("short.txt").write_text("One line")
    refused(language_model, "--data wide.txt", "wide.txt", "Save it as UTF-8")
    refused(language_model, "--data short.txt", "short.txt", "blank lines")
    refused(language_model, "--data absent.txt", "absent.txt", "can't be read")


# Distillation


def accuracies(capsys):
    return [float(x) for x in re.findall(r"accuracy ([\d.]+)", capsys.readouterr().out)]


def test_distillation_learns_the_digits(capsys):
    folder = run(distillation, "--epochs 4")
    assert torch.load(folder / "student.pt")["head.weight"].shape == (10, 16)
    teacher, student = accuracies(capsys)
    assert teacher > 0.85
    assert student > 0.6


def test_distillation_equals_a_plain_loop():
    teacher, student = distillation.Classifier(5, 12, 3), distillation.Classifier(5, 4, 3)
    student.adapter = torch.nn.Linear(4, 12)
    teacher, plain = teacher.double(), copy.deepcopy(student.double())
    batches = [(torch.randn(n, 5).double(), torch.randint(3, (n,))) for n in (7, 1, 4)]
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    distillation.distil(student, teacher, optimizer, batches, ["cpu"] * 3, epochs=2)
    assert all(parameter.grad is None for parameter in teacher.parameters())

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for inputs, labels in batches * 2:
        optimizer.zero_grad()
        error = plain.adapter(plain.features(inputs)) - teacher.features(inputs)
        (F.cross_entropy(plain(inputs), labels) + error.square().mean()).backward()
        optimizer.step()
    torch.testing.assert_close(student.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)


def test_distillation_reads_arrays_with_named_labels(capsys):
    inputs = np.uint8([0, 200] * 10).repeat(4).reshape(20, 2, 2)
    np.savez("own.npz", inputs=inputs, labels=["dark", "light"] * 10)
    run(distillation, "--data own.npz --epochs 20")
    assert accuracies(capsys) == [1, 1]
    np.savez("unnamed.npz", inputs)
    np.savez("uneven.npz", inputs=inputs, labels=[0, 1])
    refused(distillation, "--data unnamed.npz", "unnamed.npz", "inputs=")
    refused(distillation, "--data uneven.npz", "uneven.npz", "one label for each")


# Under torchrun

FOUR_EXAMPLES = """
import os, runpy, sys

for name, flags in {
    "classification": "--data ../data --epochs 1",
    "image_segmentation": "--steps 2 --crop 32 --batch-size 2",
    "volume_segmentation": "--steps 2 --patch 8 --precision fp32",
    "language_model": "--model ../tiny --steps 2",
}.items():
    os.makedirs(name, exist_ok=True)
    os.chdir(name)
    sys.argv[1:] = ["--devices", "cpu", *flags.split()]
    runpy.run_module(f"examples.{name}", run_name="__main__")
    os.chdir("..")
"""


@pytest.mark.timeout(280)
def test_under_torchrun_the_examples_report_once(folders, tiny):
    Path("script.py").write_text(FOUR_EXAMPLES)
    output, status = torchrun("script.py")
    assert status == 0, output
    for report in ["Best accuracy", "pixel accuracy", "The predicted labels", "The model is in"]:
        assert output.count(report) == 1, output
    assert len(list(Path().glob("*/runs/*/checkpoints"))) == 4
    (sheet,) = Path().glob("classification/runs/*/confusion.xlsx")
    assert [sum(cell.value for cell in row[1:-3]) for row in sheet_in(sheet)[1:]] == [1] * 6


# The notebook


def code_cells():
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def test_the_notebook_is_saved_without_outputs():
    assert {(len(cell["outputs"]), cell["execution_count"]) for cell in code_cells()} == {(0, None)}


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(dp.__file__).parents[1]))
    manager, client = start_new_kernel(100)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.timeout(300)
def test_the_notebook_is_interrupted_and_continues(kernel):
    manager, client = kernel
    printed = []

    def execute(code):
        def on_output(message):
            printed.append(message["content"].get("text", ""))
            if "Press the button" in printed[-1]:
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=on_output)["content"].get("ename")

    settings, *cells = ("".join(cell["source"]) for cell in code_cells())
    np.savez("own.npz", inputs=np.arange(800).reshape(200, 2, 2), labels=["a", "b"] * 100)
    for changes in ("EPOCHS = 2", "DATA, EPOCHS = 'own.npz', 2"):
        for code in [settings, changes, *cells]:
            assert execute(code) is None, code
    assert "".join(printed).count("Interrupted.") == 2
    assert "".join(printed).count("bit for bit: True") == 2

    # The notebook signals itself. The stop button's signal comes from outside, at any moment.
    endless = """
class Prompt:
    def on_step_end(self, state):
        if state.step == 3:
            print("Press the button", flush=True)

new_engine(run_dir="endless", hooks=[Prompt()]).fit(loader, steps=10**9)
"""
    assert execute(endless) == "KeyboardInterrupt"
    stopped_at = torch.load("endless/checkpoints/last.pt")["step"]
    resume = f"new_engine(run_dir='endless').fit(loader, steps={stopped_at + 2}, resume=True)"
    assert execute(resume) is None
    assert f"Resuming from step {stopped_at}" in "".join(printed)
    assert torch.load("endless/checkpoints/last.pt")["step"] == stopped_at + 2


def test_the_gan_moves_towards_the_digits(capsys):
    folder = run(gan, "--steps 500 --batch-size 32 --devices cpu")
    found = re.findall(r"([\d.]+) and ([\d.]+)", capsys.readouterr().out)
    untrained, trained, real = torch.tensor([list(map(float, pair)) for pair in found])
    assert (real < untrained).all()
    assert (trained < 0.8 * untrained).all()
    assert reader_of(folder).Images("samples")[0].step == 500
