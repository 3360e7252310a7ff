"""What TensorBoard's own reader finds in a run's folder."""

import io
import json
import time

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dpengine as dp
from tests.hooks.test_hooks import curves, hook, reader_of, run
from tests.oracle import cross_entropy, engine_for, labelled, mlp, twins


def logged(log):
    run("run", hook(on_fit_end=log)).fit(labelled())
    return reader_of("run")


def test_the_defaults():
    model, reference = twins(mlp)
    options = {
        "precision": dp.Precision(loss_scale=8),
        "scheduler": dp.warmup_and_decay("cosine", 1),
    }
    engine_for(
        model, loss=F.cross_entropy, run_dir="run", default_hooks=True, clip_norm=0.01, **options
    ).fit(labelled())
    found = {tag: [point.value for point in points] for tag, points in curves("run").items()}
    cross_entropy(reference, labelled()[:2]).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    assert found["vitals/grad_norm"][0] == pytest.approx(norm.item())
    assert found["vitals/lr"] == pytest.approx([0.05, 0.1, 0.075, 0.025])
    assert found["vitals/loss_scale"] == [8] * 4
    phases = ["data", "replicate", "forward", "backward", "reduce", "optimizer", "hooks"]
    spent = sum(found[f"wall_ms/{phase}"][-1] for phase in phases)
    assert 0 < spent <= 1100 / found["vitals/steps_per_s"][-1]
    assert 0 < found["workload/busy_1"][-1] <= 100
    assert found["workload/mb_cpu"][-1] > 50


@pytest.mark.filterwarnings("ignore:html5lib")
def test_users_text_stays_text():
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    nasty = "<script>x</script>\n\n# *a* [b](c)\r```\n| é |"
    run(
        "run",
        dp.hooks.Record({"note": "<b>*é*</b>"}),
        hook(on_fit_end=lambda s: s.log_text("mine", nasty)),
    ).fit(labelled())
    pages = {
        tag: text_array_to_html(
            np.array(reader_of("run").Tensors(tag)[0].tensor_proto.string_val[0]), True
        )
        for tag in ("configuration", "mine")
    }
    assert "&lt;b&gt;*é*&lt;/b&gt;" in pages["configuration"]
    assert torch.__version__ in pages["configuration"]
    assert pages["mine"].startswith(
        "<pre><code>&lt;script&gt;x&lt;/script&gt;\n\n# *a* [b](c)\n```\n"
    )


def test_histograms_of_anything():
    odd = {
        "nan": torch.tensor([torch.nan, 1.0]),
        "infinite": torch.tensor([-torch.inf, 2.0]),
        "huge": torch.tensor([1e308, -1e308], dtype=torch.float64),
        "equal": torch.full((3,), 1e20),
        "zeros": torch.zeros(4),
        "bfloat16": torch.ones(2, dtype=torch.bfloat16),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.ones(0),
        "nothing finite": torch.tensor([torch.nan]),
    }
    reader = logged(lambda state: [state.log_histogram(tag, x) for tag, x in odd.items()])
    counts = [sum(reader.Histograms(tag)[0].histogram_value.bucket) for tag in list(odd)[:7]]
    assert counts == [1, 1, 2, 3, 4, 2, 3]


def test_histograms_and_hyperparameters_on_request():
    from tensorboard.plugins.hparams import metadata

    board = dp.hooks.TensorBoard(histograms="2 steps", hyperparameters=True)
    run("run", board, dp.hooks.Record({"net": {"depth": 3}})).fit(labelled(), labelled())
    reader = reader_of("run")
    for tag in ("weights/0.weight", "gradients/0.weight"):
        assert [(each.step, each.histogram_value.num) for each in reader.Histograms(tag)] == [
            (2, 40),
            (4, 40),
        ]
    content = reader.PluginTagToContent("hparams")
    values = metadata.parse_session_start_info_plugin_data(
        content[metadata.SESSION_START_INFO_TAG]
    ).hparams
    assert (values["settings/net/depth"].number_value, values["optimizer/lr"].number_value) == (
        3,
        0.1,
    )
    scores = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG]).metric_infos
    assert [each.name.tag for each in scores] == ["train/loss", "val/loss"]


def test_hyperparameters_suit_the_oldest_tensorboardx(monkeypatch):
    from tensorboardX import summary

    def as_in_2_6(values, scores, newer=summary.hparams):
        return newer(values, list(scores.keys()))

    monkeypatch.setattr(summary, "hparams", as_in_2_6)
    run("run", dp.hooks.TensorBoard(hyperparameters=True)).fit(labelled())
    assert reader_of("run").PluginTagToContent("hparams")


def test_images_and_points():
    from PIL import Image

    picture = torch.randint(256, (4, 6, 3), dtype=torch.uint8)

    def log(state):
        state.log_image("bytes", picture.numpy())
        state.log_image("floats", picture.permute(2, 0, 1) / 255)
        state.log_points("cloud", torch.tensor([[1, 2, 3], [torch.nan] * 3]), torch.ones(2, 3))

    reader = logged(log)
    for tag in ("bytes", "floats"):
        decoded = Image.open(io.BytesIO(reader.Images(tag)[0].encoded_image_string))
        assert np.array_equal(decoded, picture)
    cloud = [list(reader.Tensors(f"cloud_{n}")[0].tensor_proto.float_val) for n in (1, 3)]
    assert cloud == [[1, 2, 3], [255] * 3]


def scene_of(reader, tag):
    from tensorboard.plugins.mesh import metadata

    content = reader.PluginTagToContent("mesh")[f"{tag}_1"]
    return json.loads(metadata.parse_plugin_metadata(content).json_config)


def test_a_flat_cloud_of_any_size_opens_from_above_and_in_the_upper_half():
    ground = np.random.default_rng(0).uniform(-1, 1, (2000, 3)) * [1, 0.05, 1]
    clouds = {"room": ground * 3, "tile": ground * 500 + [500, 80, -500]}
    clouds["strays"] = np.vstack([ground, [[0, 900, 0], [-900, 0, 0]]])
    others = {"ball": ground * [1, 20, 1], "wall": ground[:, [0, 2, 1]], "dot": np.ones((1, 3))}
    reader = logged(lambda state: [state.log_points(*each) for each in (clouds | others).items()])
    for tag, cloud in clouds.items():
        camera = scene_of(reader, tag)["camera"]
        ahead = np.subtract(camera["lookAt"], camera["position"])
        ahead /= np.linalg.norm(ahead)
        assert 30 < np.degrees(np.arcsin(-ahead[1])) < 60
        right = np.cross(ahead, [0, 1, 0])
        right /= np.linalg.norm(right)
        x, y, depth = (
            np.stack([right, np.cross(right, ahead), ahead]) @ (cloud[:2000] - camera["position"]).T
        )
        x, y = np.array([x, y]) / depth / np.tan(np.radians(camera["fov"] / 2))
        assert depth.min() > camera["near"]
        assert max(abs(x).max(), abs(y).max()) < 1  # the view runs from -1 to 1
        assert np.ptp(x) > 1
        assert np.median(y) > 0.3
    assert not any("camera" in scene_of(reader, tag) for tag in others)


@pytest.mark.parametrize("name", ["", "city/"])
def test_main_scores_come_first_if_detailed_ones_would_bury_them(name):
    def step(model, batch):
        loss = dp.counted(F.cross_entropy, model(batch[0]), batch[1])
        by_class = dp.Sum(batch[1].bincount(minlength=3), finish=lambda n: {"a": n[0], "b": n[1]})
        return {"loss": loss, "samples": dp.Sum(len(batch[1])), "count": by_class}

    engine = engine_for(mlp().double(), step=step, run_dir="run", default_hooks=True)
    history = engine.fit(labelled(), {"city": labelled()} if name else labelled(), epochs=2)
    found = {tag: [(x.step, x.value) for x in points] for tag, points in curves("run").items()}
    main = [f"val/{name}loss", f"val/{name}samples"]
    assert sorted(found)[:3] == [*(f"overview/{tag}" for tag in main), "train/count/a"]
    assert all(found[f"overview/{tag}"] == found[tag] for tag in main)
    assert [step for step, _ in found[f"val/{name}count/a"]] == [4, 8]
    assert not any(tag.startswith("overview") for tag in history)


def test_a_run_without_detailed_scores_has_no_overview():
    run("run").fit(labelled(), labelled())
    assert sorted(curves("run"))[:2] == ["train/loss", "val/loss"]


def test_the_configuration_is_json_with_a_line_for_each_setting():
    settings = {"colors": [[1, 2], [3, 4]], "layers": [{"name": 'a, "b"'}, {}], "ids": {7: None}}
    run("run", dp.hooks.Record(settings)).fit(labelled())
    text = reader_of("run").Tensors("configuration")[0].tensor_proto.string_val[0].decode()
    assert json.loads(text)["settings"] == json.loads(json.dumps(settings))
    assert '"colors": [[1, 2], [3, 4]],' in map(str.strip, text.splitlines())


def test_two_writers_within_a_second_are_both_kept(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "time", lambda: 1.7e9 + next(ticks) * 1e-5)
    engine = run("run")
    for _ in range(3):
        engine.fit(labelled())
    assert [point.step for point in curves("run")["train/loss"]] == list(range(1, 13))


def test_resuming_from_an_earlier_step_purges_what_followed():
    run("run", dp.hooks.Checkpoint(keep_every="3 steps")).fit(labelled(), epochs=2)
    run("run").fit(labelled(), steps=5, resume="run/checkpoints/keep-00000003.pt")
    assert [point.step for point in curves("run")["train/loss"]] == [1, 2, 3, 4, 5]
    assert len(run("run").fit(labelled(), steps=6, resume=True)["train/loss"]) == 6


def test_a_batch_becomes_a_grid_and_pil_images_are_taken():
    from PIL import Image

    batch = torch.randint(256, (3, 4, 6, 3), dtype=torch.uint8)
    pictures = [Image.fromarray(each.numpy()) for each in batch]
    grids = {"bytes": batch.numpy(), "floats": batch.permute(0, 3, 1, 2) / 255, "list": pictures}
    singles = {"alpha": pictures[0].convert("RGBA"), "grey": pictures[0].convert("L")}
    singles["deep"] = Image.fromarray(np.array(singles["grey"]).astype(np.uint16) * 257)
    reader = logged(lambda state: [state.log_image(*each) for each in (grids | singles).items()])

    def decoded(tag):
        return Image.open(io.BytesIO(reader.Images(tag)[0].encoded_image_string))

    expected = np.zeros((10, 14, 3))
    expected[:4, :6], expected[:4, 8:], expected[6:, :6] = batch.numpy()
    assert all(np.array_equal(decoded(tag), expected) for tag in grids)
    assert np.array_equal(decoded("alpha"), batch[0])
    for tag in ("grey", "deep"):
        assert np.array_equal(decoded(tag), singles["grey"].convert("RGB"))
