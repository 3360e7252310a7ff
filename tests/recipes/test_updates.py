"""Several updates in a step, and closures, against plain loops."""

import copy
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpengine as dp
from tests.hooks.test_hooks import curves, hook
from tests.oracle import (
    UNEVEN,
    assert_close,
    assert_same_weights,
    cross_entropy,
    groups,
    joined,
    labelled,
    mlp,
    twins,
)
from tests.recipes import updates as recipes
from tests.recipes.updates import (
    Gan,
    Sam,
    SamFromScratch,
    classify,
    gan_batches,
    gan_updates,
    lbfgs,
)


def engine_with(model, updates, devices=("cpu", "cpu"), **options):
    defaults = {"run_dir": False, "default_hooks": False}
    return dp.Engine(model, devices, updates=updates, **defaults | options)


def plain_gan(model, steps, every=2, clip_norm=None, schedule=None):
    optimizers = recipes.gan_optimizers(model)[::-1]
    turns = (len(steps), len(steps) // every)
    schedulers = list(map(schedule, optimizers, turns)) if schedule else [None, None]
    losses = {"critic": [], "generator": []}
    parts = zip(
        losses, (recipes.critic_loss, recipes.generator_loss), optimizers, schedulers, strict=True
    )
    parts = list(parts)
    for number, batches in enumerate(steps, 1):
        for name, loss_of, optimizer, scheduler in parts[: 1 if number % every else 2]:
            model.zero_grad()
            (loss := loss_of(model, *joined(batches))).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(getattr(model, name).parameters(), clip_norm)
            optimizer.step()
            if scheduler:
                scheduler.step()
            losses[name].append(loss.item())
    return losses


@pytest.mark.parametrize(("replicas", "per_step"), [(1, 1), (1, 2), (3, 3), (3, 5)])
def test_a_wgan_with_a_gradient_penalty(devices, replicas, per_step):
    model, reference = twins(Gan)
    options = {"clip_norm": 0.5, "scheduler": dp.warmup_and_decay("cosine", 1)}
    updates, batches = gan_updates(model, **options), gan_batches(UNEVEN)
    engine = engine_with(model, updates, devices(replicas), batches_per_step=per_step)
    history = engine.fit(batches, epochs=3)
    steps = groups(batches, per_step) * 3
    for name, losses in plain_gan(reference, steps, 2, *options.values()).items():
        assert history[f"train/{name}/loss"] == pytest.approx(losses, abs=1e-9)
    assert_same_weights(model, reference)
    assert history.steps("train/generator/loss") == list(range(2, len(steps) + 1, 2))
    assert history.steps("vitals/generator/lr") == history.steps("train/generator/loss")


def test_updates_with_synced_batch_norm(devices):
    model, reference = twins(partial(Gan, nn.BatchNorm1d))
    batches = gan_batches(UNEVEN)
    engine_with(model, gan_updates(model), devices(3), sync_bn=True).fit(batches, epochs=2)
    plain_gan(reference, groups(batches, 3) * 2)
    assert_same_weights(model, reference)


@pytest.mark.gpu
def test_updates_replay_graphs_of_their_own(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(x) or replay(x))
    model, reference = twins(Gan)
    gpus, batches = [0, torch.cuda.device_count() - 1], gan_batches([3, 7] * 10)
    engine_with(model, gan_updates(model), gpus, cuda_graphs=True).fit(batches)
    plain_gan(reference, groups(batches, 2))
    assert_same_weights(model, reference)
    assert len(set(replays)) == 2 * 2 * 2  # forward and backward, for each update and replica


@pytest.mark.parametrize("replicas", [1, 3])
def test_an_update_gives_gradients_to_its_own_parameters_alone(devices, replicas):
    def on_gradients(state):
        named = state.model.named_parameters()
        seen.append((state.update, {n.split(".")[0] for n, x in named if x.grad is not None}))

    model, seen, hooked = Gan().double(), [], []
    model.critic[0].weight.register_hook(hooked.append)
    hooks = [hook(on_gradients=on_gradients)]
    engine_with(model, gan_updates(model), devices(replicas), hooks=hooks).fit(
        gan_batches([3] * 2 * replicas)
    )
    assert seen == [(name, {name}) for name in ("critic", "critic", "generator")]
    assert len(hooked) == 2


def test_each_update_has_its_own_random_stream_and_a_closure_repeats_it():
    def step(model, batch):
        draws.append((torch.rand(()).item(), torch.rand((), generator=own).item()))
        return classify(model, batch)

    model, draws, own = mlp().double(), [], torch.Generator()
    optimizers = [Sam(model.parameters(), 0.1), torch.optim.SGD(model.parameters(), 0.1)]
    updates = [dp.Update(step, x, closure=isinstance(x, Sam)) for x in optimizers]
    history = engine_with(model, updates, ["cpu"]).fit(labelled([3, 4]))
    assert (draws[0], draws[3]) == (draws[1], draws[4])
    assert len({x for pair in draws for x in pair}) == 8
    assert {"train/0/loss", "train/1/loss"} <= set(history)


def test_updates_may_share_an_optimizer_and_a_step_may_have_none_due():
    def decay(model, batch):
        return model[0].weight.square().sum()

    model, reference = twins(mlp)
    shared, plain = (torch.optim.Adam(x.parameters(), 0.01) for x in (model, reference))
    updates = [dp.Update(classify, shared, every=2), dp.Update(decay, shared, every=3)]
    skipped = []
    hooks = [hook(on_step_end=lambda state: skipped.append(state.skipped))]
    engine_with(model, updates, hooks=hooks).fit(labelled(), steps=6)
    for number, batches in enumerate((groups(labelled(), 2) * 2)[:6], 1):
        for every, loss_of in ((2, cross_entropy), (3, decay)):
            if number % every == 0:
                reference.zero_grad()
                loss_of(reference, batches).backward()
                plain.step()
    assert_same_weights(model, reference)
    assert skipped == [True, False, False, False, True, False]


def test_parameters_that_join_an_optimizer_later_are_trained(devices):
    def grow(state):
        if state.step == 1:
            optimizer.add_param_group({"params": model[0].parameters()})

    model, reference = twins(mlp)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    hooks = [hook(on_step_end=grow)]
    engine_with(model, [dp.Update(classify, optimizer)], devices(2), hooks=hooks).fit(labelled())
    for number, batches in enumerate(groups(labelled(), 2)):
        reference.zero_grad()
        cross_entropy(reference, batches).backward()
        torch.optim.SGD((reference if number else reference[2]).parameters(), 0.1).step()
    assert_same_weights(model, reference)


def test_each_update_has_a_loss_scale_of_its_own(devices):
    def huge(model, batch):
        return model(batch[0]).float().mean() * 100

    model = mlp()
    first, last = (torch.optim.SGD(model[i].parameters(), 1e-3) for i in (0, 2))
    updates = [
        dp.Update(lambda model, batch: huge(model, batch) / 1e4, first, name="calm"),
        dp.Update(huge, last, name="huge"),
    ]
    batches = [(x.float(), y) for x, y in labelled([4] * 6)]
    history = engine_with(model, updates, devices(2), precision="fp16").fit(batches)
    assert history["vitals/calm/loss_scale"] == [2**16] * 3
    assert history["vitals/huge/loss_scale"] == [2**16, 2**15, 2**14]
    assert history.steps("vitals/calm/grad_norm") == [1, 2, 3]
    assert "vitals/huge/grad_norm" not in history


def gan_run(run_dir, *hooks):
    hooks = [*hooks, dp.hooks.Checkpoint("100 steps"), dp.hooks.TensorBoard()]
    return recipes.engine_of("wgan-gp", "cpu,cpu", run_dir=run_dir, hooks=hooks)


def assert_same_run(engine, history, unbroken):
    expected = unbroken.fit(recipes.shuffled(), epochs=2)
    assert dict(history) == dict(expected)
    torch.testing.assert_close(
        engine.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("in_a_new_engine", [False, True])
def test_after_an_error_the_run_goes_on_with_the_update_that_failed(in_a_new_engine):
    def fail_once(state):
        made.append((state.step + 1, state.update))
        if made.count((4, "generator")) == 1 and made[-1] == (4, "generator"):
            raise ZeroDivisionError

    made = []
    engine = gan_run("run", hook(on_gradients=fail_once))
    with pytest.raises(ZeroDivisionError):
        engine.fit(recipes.shuffled(), epochs=2)
    saved = torch.load("run/checkpoints/last.pt")
    assert (saved["step"], saved["unfinished_step"]["next_update"]) == (3, 1)
    if in_a_new_engine:
        engine = gan_run("run", hook(on_gradients=fail_once))
    history = engine.fit(recipes.shuffled(), epochs=2, resume=in_a_new_engine)
    assert made.count((4, "critic")) == 1
    assert_same_run(engine, history, gan_run("unbroken"))
    assert [point.step for point in curves("run")["train/critic/loss"]] == [1, 2, 3, 4, 5, 6]


def test_a_signal_waits_for_the_whole_step():
    def interrupt(state):
        if (state.step, state.update) == (1, "critic"):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        gan_run("run", hook(on_gradients=interrupt)).fit(recipes.shuffled(), epochs=2)
    saved = torch.load("run/checkpoints/last.pt")
    assert (saved["step"], "unfinished_step" in saved) == (2, False)
    history = (engine := gan_run("run")).fit(recipes.shuffled(), epochs=2, resume=True)
    assert_same_run(engine, history, gan_run("unbroken"))


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "devices_", ["cpu,cpu,cpu", pytest.param("0,1,2", marks=pytest.mark.pretend)]
)
def test_killed_in_the_middle_of_a_step_and_resumed_bit_for_bit(devices_):
    command = [sys.executable, recipes.__file__, devices_]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    statuses = json.loads(result.stdout)
    assert statuses == {name: [0, -9, 0] for name in ("wgan-gp", "lbfgs", "sam")}
    for name in statuses:
        unbroken, killed = (
            torch.load(f"{x}/checkpoints/last.pt") for x in (name, f"{name}-killed")
        )
        for part in ("model", "history", "step"):
            torch.testing.assert_close(killed[part], unbroken[part], rtol=0, atol=0)


def test_a_checkpoint_of_other_updates_can_be_evaluated_but_not_continued():
    gan_run("run").fit(recipes.shuffled())
    model = Gan().double()
    engine = dp.Engine(model, "cpu", step=recipes.drawing(recipes.generator_loss), run_dir=False)
    engine.load("run")
    assert_close(model.state_dict(), torch.load("run/checkpoints/last.pt")["model"])
    assert "loss" in engine.evaluate(recipes.shuffled())
    with pytest.raises(dp.UsageError, match=r"updates \['critic', 'generator'\].*without a name"):
        engine.fit(recipes.shuffled())


def test_a_half_made_step_is_saved_even_if_the_step_before_it_was():
    failing = hook(on_gradients=lambda state: 1 / (state.update != "generator"))
    engine = recipes.engine_of(
        "wgan-gp", "cpu", run_dir="run", hooks=[failing, dp.hooks.Checkpoint("1 step")]
    )
    with pytest.raises(ZeroDivisionError):
        engine.fit(recipes.shuffled())
    assert torch.load("run/checkpoints/last.pt")["unfinished_step"]["next_update"] == 1


def test_an_update_that_is_never_finite_ends_the_run_although_others_succeed():
    critic, generator = gan_updates(model := Gan().double())
    dead = replace(generator, step=lambda *both: generator.step(*both) * torch.nan)
    engine = engine_with(model, [critic, dead], hooks=[dp.hooks.Faults(most_in_a_row=3)])
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(FloatingPointError, match="'generator' of step 6"),
    ):
        engine.fit(gan_batches([3, 4]), steps=9)


def test_a_teacher_that_one_update_averages_through_data_is_not_raced():
    def make():
        return nn.ModuleList([student := mlp(), copy.deepcopy(student).requires_grad_(False)])

    def distil(model, x, _):
        for old, new in zip(model[1].parameters(), model[0].parameters(), strict=True):
            old.data.lerp_(new.data, 0.3)
        return (model[0](x) - model[1](x) - 1).square().mean()

    def shrink(model, x, _):
        return model[0](x).square().mean()

    model, reference = twins(make)
    optimizer, plain = (torch.optim.SGD(x[0].parameters(), 0.1) for x in (model, reference))
    updates = [dp.Update(recipes.counting(x), optimizer) for x in (distil, shrink)]
    engine_with(model, updates, ["cpu"] * 3).fit(labelled([3, 4, 5]), epochs=3)
    for loss_of in (distil, shrink) * 3:
        plain.zero_grad()
        loss_of(reference, *joined(labelled([3, 4, 5]))).backward()
        plain.step()
    assert_same_weights(model, reference)


def test_check_accepts_spectral_norm_and_undoes_a_steps_toggling():
    def step(model, batch):
        model[2].bias.requires_grad_(False)
        return classify(model, batch)

    model = mlp().double()
    nn.utils.spectral_norm(model[0])
    report = dp.Engine(model, "cpu,cpu", step=step).check(labelled([3, 4]))
    assert "replication" not in report.problems
    assert model[2].bias.requires_grad


def test_evaluation_needs_a_step_of_its_own():
    model, batches = Gan().double(), gan_batches([3, 4])
    engine = engine_with(model, gan_updates(model))
    for call in (partial(engine.fit, batches), engine.evaluate):
        with pytest.raises(dp.UsageError, match="a step function of its own"):
            call(batches)
    hooks = [dp.hooks.Validation(step=recipes.counting(recipes.generator_loss))]
    history = engine_with(model, gan_updates(model), hooks=hooks).fit(batches, batches)
    expected = recipes.generator_loss(model, *joined(batches)).item()
    assert history["val/loss"] == pytest.approx([expected], abs=1e-9)


def test_check_tries_each_update(devices):
    model, batches = Gan().double(), gan_batches([3, 4, 5, 9])
    report = engine_with(model, gan_updates(model), devices(2)).check(batches)
    assert report.ok
    assert report.gradient_difference < 1e-9
    critic, generator = gan_updates(model)
    uncounted = dp.Update(lambda m, b: recipes.generator_loss(m, *b), generator.optimizer, name="g")
    report = engine_with(model, [critic, uncounted], devices(2)).check(batches)
    assert report.problems["counts"].startswith("In the update 'g'")


def test_an_update_that_reaches_none_of_its_parameters_is_reported():
    model = mlp().double()
    update = dp.Update(lambda m, b: m[0](b[0]).mean(), torch.optim.SGD(model[2].parameters(), 0.1))
    with pytest.warns(RuntimeWarning, match="trains nothing"):
        engine_with(model, [update]).fit(labelled())


def test_bad_updates():
    model = mlp()
    update = partial(dp.Update, classify, sgd := torch.optim.SGD(model.parameters(), 0.1))
    for message, make in {
        "every must be": lambda: update(every=0),
        "needs an optimizer": lambda: dp.Update(classify, None),
        "must be text": lambda: update(name=1),
        "list of dp.Update": lambda: engine_with(model, update()),
        "name of its own": lambda: engine_with(model, [update(name="a"), update(name="a")]),
        "takes the place of": lambda: engine_with(model, [update()], optimizer=sgd),
        "to itself": lambda: dp.Engine(model, "cpu", optimizer=[sgd, lbfgs(model)]),
    }.items():
        with pytest.raises(dp.UsageError, match=message):
            make()


# Closures


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


OPTIMIZERS = {
    "lbfgs": lbfgs,
    "sam": lambda model: Sam(model.parameters(), 0.1, 0.9),
    "sam from scratch": lambda model: SamFromScratch(model.parameters(), 0.1, 0.9),
}


def plain_closures(model, optimizer, steps, clip_norm=None):
    def closure(batches):
        optimizer.zero_grad()
        (loss := cross_entropy(model, batches)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        return loss

    for batches in steps:
        if type(optimizer) is Sam:
            closure(batches)
        optimizer.step(partial(closure, batches))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("make", "per_step"), [(with_batch_norm, 3), (mlp, 5)])
def test_a_closure_gives_the_whole_steps_loss_and_gradient(devices, name, make, per_step):
    """BatchNorm's counter also shows that forward runs as often as in the plain loop."""
    model, reference = twins(make)
    clip_norm = None if name == "lbfgs" else 0.4
    update = dp.Update(classify, OPTIMIZERS[name](model), closure=True, clip_norm=clip_norm)
    engine = engine_with(model, [update], devices(3), batches_per_step=per_step, sync_bn=True)
    history = engine.fit(labelled())
    steps = groups(labelled(), per_step)
    first_loss = cross_entropy(twins(make)[0], steps[0]).item()
    plain_closures(reference, OPTIMIZERS[name](reference), steps, clip_norm)
    assert_same_weights(model, reference)
    assert history["train/loss"][0] == pytest.approx(first_loss, abs=1e-9)


def test_lbfgs_gets_a_closure_without_being_asked():
    model, reference = twins(mlp)
    options = {"loss": F.cross_entropy, "optimizer": lbfgs(model), "run_dir": False}
    dp.Engine(model, ["cpu"] * 3, **options).fit(labelled())
    plain_closures(reference, lbfgs(reference), groups(labelled(), 3))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("name", ["lbfgs", "sam"])
@pytest.mark.parametrize("fault", ["error", "nan"])
def test_a_closure_that_fails_undoes_the_whole_update(devices, name, fault):
    def step(model, batch):
        loss = classify(model, batch)
        if model.training and calls[-1] == (1, 1) and not faults:
            faults.append(fault)
            return loss * (torch.nan if fault == "nan" else 1 / 0)
        return loss

    def count(state):
        calls.append((state.step, 1 + calls[-1][1] if calls[-1][0] == state.step else 1))

    model, reference = twins(with_batch_norm)
    calls, faults, steps = [(0, 0)], [], groups(batches := labelled([3, 5] * 3), 2)
    update = dp.Update(step, OPTIMIZERS[name](model), closure=True)
    hooks = [hook(on_gradients=count)]
    engine = engine_with(model, [update], devices(2), sync_bn=True, hooks=hooks)
    if fault == "nan":
        with pytest.warns(RuntimeWarning, match="Step 2 is not finite"):
            engine.fit(batches)
        del steps[1]
    else:
        with pytest.raises(ZeroDivisionError):
            engine.fit(batches)
        engine.save("sound.pt")
        engine.fit(batches, resume="sound.pt")
    plain_closures(reference, OPTIMIZERS[name](reference), steps)
    assert_same_weights(model, reference)
