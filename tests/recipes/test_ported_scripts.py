"""What a script that moves over from one GPU relies on: it works, or fit says what to change."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import dpengine as dp
from tests.hooks.test_hooks import curves, hook
from tests.oracle import (
    assert_close,
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    joined,
    labelled,
    mlp,
    plain_loop,
    sgd,
    twins,
)

LOADER = labelled([3] * 10)


def classifier(model=None, devices=("cpu", "cpu"), **options):
    return engine_for(model or mlp().double(), devices, loss=F.cross_entropy, **options)


def linear_decay(step, *, total):
    return 1 - step / total


SCHEDULES = {
    "one cycle": lambda x, n: lr_scheduler.OneCycleLR(x, 0.1, total_steps=n),
    "restarts": lambda x, n: lr_scheduler.CosineAnnealingWarmRestarts(x, n + 1),
    "milestones": lambda x, n: lr_scheduler.MultiStepLR(x, [n // 2, 3 * n // 4]),
    "linear": lambda x, n: lr_scheduler.LinearLR(x, 1, 0, total_iters=n),
    "closure": lambda x, n: lr_scheduler.LambdaLR(x, lambda step: 1 - step / n),
    "partial": lambda x, n: lr_scheduler.LambdaLR(x, partial(linear_decay, total=n)),
    "after a warm-up": dp.warmup_and_decay("cosine", 2),
}


def fit_with(schedule, length, devices=("cpu", "cpu"), **options):
    optimizer = sgd(model := mlp().double())
    scheduler = schedule(optimizer, length)
    classifier(model, devices, optimizer=optimizer, scheduler=scheduler).fit(LOADER, **options)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_that_counts_batches_is_reported(name):
    with pytest.warns(dp.InexactWarning, match="has 20.*after 10 steps.*total_steps") as caught:
        fit_with(SCHEDULES[name], 20, epochs=2)
    assert len(caught) == 1
    fit_with(SCHEDULES[name], 10, epochs=2)
    fit_with(SCHEDULES[name], 20, ["cpu"], epochs=2)
    fit_with(SCHEDULES[name], 20, steps=3)


def test_a_schedule_that_counts_epochs_is_reported():
    with pytest.warns(dp.InexactWarning, match="hooks.Schedule"):
        fit_with(lr_scheduler.CosineAnnealingLR, 3, epochs=3)
    with pytest.warns(dp.InexactWarning, match="hooks.Schedule"):
        fit_with(lr_scheduler.StepLR, 2, ["cpu"], epochs=3)


def test_looking_at_a_schedule_does_not_call_it():
    calls = []
    fit_with(lambda x, _: lr_scheduler.LambdaLR(x, lambda n: calls.append(n) or 1), 0, epochs=1)
    assert calls == [0, 1, 2, 3, 4, 5]


class TimmStyle:
    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)

    def step_update(self, num_updates):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + num_updates)

    def state_dict(self):
        return {"t_in_epochs": self.t_in_epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("how", ["updates", "epochs", "hook", "function", "function of epochs"])
def test_a_scheduler_in_timms_style(how):
    def engine():
        optimizer = sgd(model := mlp().double())
        scheduler = TimmStyle(optimizer, how in ("epochs", "hook"))
        hooks = [dp.hooks.Checkpoint(), *[dp.hooks.Schedule(scheduler)] * (how == "hook")]
        if how.startswith("function"):
            scheduler = lambda x, _: TimmStyle(x, "epochs" in how)  # noqa: E731
        scheduler = None if how == "hook" else scheduler
        return classifier(model, optimizer=optimizer, scheduler=scheduler, hooks=hooks, run_dir="r")

    engine().fit(LOADER[:4], steps=3)
    rates = engine().fit(LOADER[:4], steps=6, resume=True)["vitals/lr"]
    per = 1 if how in ("updates", "function") else 2
    assert rates == [0.1 / (1 + step // per) for step in range(6)]


def with_backbone(layer):
    backbone = nn.Sequential(nn.Linear(5, 5), layer).eval()
    return nn.Sequential(backbone, nn.Linear(5, 3)).double()


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(5)], ids=["dropout", "norm"])
def test_a_backbone_that_trains_in_eval_mode_is_reported(layer):
    with pytest.warns(
        dp.InexactWarning, match=r"0 is trained in eval mode.*model\.train"
    ) as caught:
        classifier(with_backbone(layer)).fit(LOADER)
    assert len(caught) == 1


def test_eval_mode_on_purpose_is_not_reported():
    class KeepsItsBackbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    frozen, one_layer = with_backbone(nn.Dropout()), with_backbone(nn.BatchNorm1d(5)).train()
    frozen[0].requires_grad_(False)
    one_layer[0][1].eval()
    overriding = KeepsItsBackbone(*with_backbone(nn.Dropout()))
    for model in (frozen, one_layer, overriding, with_backbone(nn.Tanh())):
        assert len(classifier(model).fit(LOADER)["train/loss"]) == 5
    probe = with_backbone(nn.Dropout())
    assert len(classifier(probe, optimizer=sgd(probe[1])).fit(LOADER)["train/loss"]) == 5


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_step_that_calls_backward_is_reported(devices, replicas):
    def step(model, batch):
        (loss := cross_entropy(model, [batch])).backward(retain_graph=True)
        return loss

    with pytest.warns(dp.InexactWarning, match="calls backward itself"):
        engine_for(mlp().double(), devices(replicas), step=step).fit(LOADER)


class LanguageModel(nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@pytest.mark.parametrize("how", ["padding", "lengths", "tuples"])
def test_a_plain_mean_over_unequal_numbers_of_tokens_is_reported(devices, how):
    def with_count(model, batch):
        return dp.Mean(model(**batch)["loss"], (batch["labels"] != -100).sum())

    tokens = torch.randint(5, (1, 6))
    short = {"input_ids": tokens, "labels": tokens.where(torch.arange(6) < 2, -100)}
    if how == "lengths":
        short = {"input_ids": tokens[:, :2], "labels": tokens[:, :2]}
    batches, step = [short, {"input_ids": tokens, "labels": tokens}], None
    engine_for(LanguageModel(5, 5), devices(2), step=with_count).fit(batches)
    engine_for(LanguageModel(5, 5), devices(2)).fit([short, short])
    if how == "tuples":
        batches, step = [tuple(x.values()) for x in batches], lambda model, batch: model(*batch)
    with pytest.warns(dp.InexactWarning, match=r"labelled tokens.*dp\.Mean"):
        engine_for(LanguageModel(5, 5), devices(2), step=step).fit(batches)
    with pytest.warns(dp.InexactWarning, match="labelled tokens"):
        engine_for(LanguageModel(5, 5), devices(2), step=step).evaluate(batches)


@pytest.mark.parametrize(
    ("how", "batches"), [("in place", 2), ("in place", 5), ("assigned", 2), ("number", 5)]
)
def test_a_metric_inside_the_model_is_reported_even_if_the_replicas_agree(devices, how, batches):
    class Counting(nn.Linear):
        def forward(self, x):
            if how == "assigned":
                self.total = self.total + len(x)
            else:
                self.total += len(x)
            return super().forward(x)

    model = Counting(5, 3).double()
    if how == "number":
        model.total = 0
    else:
        model.register_buffer("total", torch.tensor(0))
    with pytest.warns(dp.InexactWarning, match=r"total.*dp\.Sum"):
        classifier(model, devices(2)).evaluate(LOADER[:batches])
    if how != "number":
        assert "total" in classifier(model, devices(2)).check(LOADER).problems["validation"]


def test_a_cache_is_not_taken_for_a_metric():
    class Caching(nn.Linear):
        def forward(self, x):
            if len(x) > self.rows:
                self.rows, self.table = len(x), torch.arange(len(x))
            return super().forward(x)

    for batches in (2, 5):
        model = Caching(5, 3).double()
        model.rows, model.table = 0, nn.Buffer(torch.arange(0))
        assert "loss" in classifier(model).evaluate(LOADER[:batches])


# Optimizers with modes


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD. The weights are at y in training, and at the average x in evaluation."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.3, "count": 0, "is_training": False})

    def train(self):
        self._switch(True, 1 - 0.9)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    def _switch(self, is_training, share):
        (group,) = self.param_groups
        if group["is_training"] != is_training:
            group["is_training"] = is_training
            for weight in filter(self.state.__contains__, group["params"]):
                weight.data.lerp_(self.state[weight]["z"], share)

    def step(self):
        (group,) = self.param_groups
        assert group["is_training"]
        group["count"] += 1
        for y in group["params"]:
            z = self.state[y].setdefault("z", y.detach().clone())
            y.data.lerp_(z, 1 / group["count"])
            y.data.add_(y.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["count"]) - 1))
            z.sub_(y.grad, alpha=group["lr"])


def schedule_free(devices=("cpu", "cpu"), **options):
    model = twins(mlp)[0]
    return classifier(model, devices, optimizer=ScheduleFree(model), **options)


def test_evaluation_uses_an_optimizers_eval_mode_and_training_does_not_notice(devices):
    reference = twins(mlp)[0]
    (optimizer := ScheduleFree(reference)).train()
    plain_loop(reference, groups(LOADER, 2) * 2, cross_entropy, optimizer)
    trained = copy.deepcopy(reference)
    optimizer.eval()
    loss = pytest.approx(cross_entropy(reference, LOADER).item(), abs=1e-9)

    engine = schedule_free(devices(2), hooks=[dp.hooks.Checkpoint()], run_dir="run")
    assert engine.fit(LOADER, LOADER, epochs=2)["val/loss"][-1] == loss
    assert_close(next(engine.predict(LOADER)), reference(LOADER[0][0]))
    engine.export("weights.pt")
    assert_close(torch.load("weights.pt"), reference.state_dict())
    assert_same_weights(engine.model, trained)

    (unvalidated := schedule_free(devices(2))).fit(LOADER, epochs=2)
    assert all(map(torch.equal, engine.model.parameters(), unvalidated.model.parameters()))
    (loaded := schedule_free(devices(2))).load("run")
    assert loaded.evaluate(LOADER)["loss"] == loss
    for each in (loaded, unvalidated):
        each.fit(LOADER, epochs=3)
    assert all(map(torch.equal, loaded.model.parameters(), unvalidated.model.parameters()))
    dp.load_weights(model := mlp().double(), "run/checkpoints/last.pt")
    assert_same_weights(model, reference)


def test_an_optimizer_that_the_user_has_put_in_eval_mode_stays_in_it():
    optimizer = ScheduleFree(model := mlp().double())
    (engine := classifier(model, optimizer=optimizer)).fit(LOADER)
    optimizer.eval()
    loss = cross_entropy(model, LOADER).item()
    assert engine.evaluate(LOADER)["loss"] == pytest.approx(loss, abs=1e-9)
    assert not optimizer.param_groups[0]["is_training"]
    assert cross_entropy(model, LOADER).item() == loss


# Several validation sets


def shrinking(**options):
    """Its loss falls at every step, and is the larger for the larger inputs."""
    model = nn.Linear(3, 1, bias=False).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = lambda model, x: model(x).square().mean()  # noqa: E731
    return engine_for(model, step=step, optimizer=optimizer, **options)


EYES = [torch.eye(3).double()] * 2


class Worsening:
    def __init__(self):
        self.size = 1

    def __iter__(self):
        self.size *= 2
        yield self.size * EYES[0]


def test_named_validation_sets(devices, capsys):
    model, sets = mlp().double(), {"city": labelled([3, 4, 1]), "snow": labelled([6])}
    engine = classifier(model, devices(2), default_hooks=True, run_dir="run")
    history, scores = engine.fit(LOADER, sets), engine.evaluate(sets)
    for name, batches in sets.items():
        loss = pytest.approx(cross_entropy(model.cpu(), batches).item(), abs=1e-9)
        assert (history[f"val/{name}/loss"], scores[f"{name}/loss"]) == ([loss], loss)
        assert f"val/{name}/loss" in curves("run")
    assert "snow/loss" in capsys.readouterr().err
    with pytest.raises(dp.UsageError, match=r"val_loader\['x'\].*pass \[batch\]"):
        engine.fit(LOADER, {"x": torch.ones(2)})


@pytest.mark.parametrize(
    ("watched", "steps", "best"), [(None, 5, 5), ("better/loss", 5, 5), ("val/worse/loss", 3, 1)]
)
def test_only_the_watched_set_stops_the_run_and_picks_the_best(watched, steps, best):
    sets = {"better": EYES, "worse": Worsening()}
    for epochs in (2, 5):
        hooks = [dp.hooks.EarlyStopping(2, lowest=watched), dp.hooks.Checkpoint(lowest=watched)]
        history = shrinking(hooks=hooks, run_dir="run").fit(EYES, sets, epochs, resume=True)
    assert len(history["train/loss"]) == steps
    assert torch.load("run/checkpoints/best.pt")["step"] == best


@pytest.mark.parametrize(
    "how", ["before", "after", "named", "second hook", "same hook", "no val_loader"]
)
def test_scoring_other_data_does_not_steer_the_run(how):
    def hooks():
        other = [EYES[0] / 100]
        score = lambda state: state.evaluate({"other": other} if how == "named" else other)  # noqa: E731
        extra = hook(on_epoch_end=lambda state: state.epoch < 3 and score(state))
        first = dp.hooks.Validation()
        if how == "second hook":
            extra = dp.hooks.Validation(step=lambda model, x: model(x / 100).square().mean())
        if how == "same hook":
            extra = dp.hooks.Validation()
        if how == "no val_loader":
            first = hook(on_epoch_end=lambda state: state.evaluate(EYES))
        pair = [extra, first] if how == "before" else [first, extra]
        return [*pair, dp.hooks.EarlyStopping(1), dp.hooks.Checkpoint()]

    for epochs in (2, 4):
        engine = shrinking(hooks=hooks(), run_dir="run")
        history = engine.fit(EYES, None if how == "no val_loader" else EYES, epochs, resume=True)
    assert len(history["train/loss"]) == 4
    assert torch.load("run/checkpoints/best.pt")["step"] == 4
    assert ("val/other/loss" in history) == (how == "named")


def test_validation_with_gradients(devices):
    def slope_loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    def step(model, batch):
        return dp.Mean(slope_loss(model, batch[0]), len(batch[0]))

    model = mlp().double()
    with pytest.raises(RuntimeError, match=r"Validation\(gradients=True\)"):
        engine_for(model, devices(3), step=step).evaluate(labelled())
    hooks = [dp.hooks.Validation(gradients=True)]
    history = engine_for(model, devices(3), step=step, hooks=hooks).fit(labelled(), labelled())
    score = engine_for(model, devices(3), step=step).evaluate(labelled(), gradients=True)["loss"]
    loss = pytest.approx(slope_loss(model.cpu(), joined(labelled())[0]).item(), abs=1e-9)
    assert (history["val/loss"], score) == ([loss], loss)


def test_check_covers_validation(devices):
    def step(model, batch, counted=False):
        accuracy = model(batch[0]).softmax(1)[:, 0].mean()
        return {"accuracy": dp.Mean(accuracy, len(batch[0])) if counted else accuracy}

    def check(step):
        hooks = [dp.hooks.Validation(step=step)]
        return classifier(None, devices(2), hooks=hooks).check(LOADER, {"a": labelled([2, 9])})

    assert "accuracy depends on how" in check(step).problems["validation"]
    assert check(partial(step, counted=True)).ok
    assert "could not be compared" in check(lambda model, batch: 1 / 0).notes[0]


# Logs and hooks


def test_the_rate_and_the_gradient_norm_reach_the_history_and_listeners():
    model, reference = twins(mlp)
    heard = []
    listener = hook(on_fit_start=lambda state: state.listen(lambda _, x: heard.append(dict(x))))
    halving = lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.5)  # noqa: E731
    history = classifier(model, scheduler=halving, hooks=[listener]).fit(LOADER[:4])
    cross_entropy(reference, LOADER[:2]).backward()
    norm = nn.utils.get_total_norm([x.grad for x in reference.parameters()]).item()
    assert history["vitals/lr"] == [x["vitals/lr"] for x in heard] == [0.1, 0.05]
    assert history["vitals/grad_norm"][0] == heard[0]["vitals/grad_norm"] == pytest.approx(norm)


def test_a_quiet_run_prints_nothing_and_still_writes_its_log(capsys, tmp_path):
    engine = classifier(default_hooks=True, run_dir="run", quiet=True)
    engine.check(LOADER)
    engine.fit(LOADER, LOADER)
    assert capsys.readouterr() == ("", "")
    assert "Validation at step 5" in (tmp_path / "run/log.txt").read_text()
    classifier().fit(LOADER)
    assert "Training on" in capsys.readouterr().err


def test_an_epoch_starts_before_its_loader_is_read():
    class Loader:
        def __iter__(self):
            seen.append("read")
            return iter(LOADER[:4])

    seen = []
    engine = classifier(hooks=[hook(on_epoch_start=lambda state: seen.append(state.epoch))])
    loader = Loader()
    for steps in (1, 2, 5):
        engine.fit(loader, steps=steps)
    assert seen == [0, "read", 1, "read", 2, "read"]


def test_what_an_epochs_start_does_survives_a_resume_and_is_not_done_twice():
    class Curriculum:
        epochs = 0

        def on_epoch_start(self, state):
            state.model[0].requires_grad_(state.epoch == 1)
            state.optimizers[0].param_groups[0]["lr"] /= 2
            self.epochs += 1

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    def ending(run_dir, *stops):
        for steps in stops:
            hooks = [curriculum := Curriculum(), dp.hooks.Checkpoint()]
            engine = classifier(twins(mlp)[0], hooks=hooks, run_dir=run_dir)
            engine.fit(LOADER, steps=steps, resume=True)
        return engine.model.state_dict(), curriculum.epochs

    torch.testing.assert_close(ending("a", 2, 5, 7, 12), ending("b", 12), rtol=0, atol=0)
