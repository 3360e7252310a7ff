"""`all_gather` and `all_sum`, against the same code on one device with all the rows."""

import logging
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpengine as dp
from dpengine.parallel.threads import serial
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
    twins,
)
from tests.parallel.test_threads import no_tensor_in_cycles

pytestmark = pytest.mark.timeout(120)

SIZES = (3, 11, 1, 7, 0, 2, 9, 4)
"""With three replicas, one shard is empty, and one replica is idle in the last step."""
CPUS = ["cpu"] * 3


def centred(x):
    total = dp.all_sum(x.sum(0))
    total /= dp.all_sum(torch.tensor(len(x), device=x.device))
    return (x - total).sin()


def attended(x):
    """Later rows count for more, so the order matters."""
    rows = dp.all_gather(x)
    order = torch.arange(len(rows), device=x.device)
    return (x @ rows.T + order / 4).softmax(1) @ rows


def both(x):
    return attended(centred(x))


def with_constants(x):
    """The others' rows matter to a replica whose own need no gradient."""
    large = x[x[:, 0] > 0.3]
    rows = dp.all_gather(large if len(large) else large.detach())
    return x * rows.sum(0).cos()


def without_gradients(x):
    with torch.no_grad():
        scale = dp.all_gather(x).square().mean()
    dp.all_gather(x)  # nothing uses it
    return x / scale


MIXERS = {
    "sum": centred,
    "gather": attended,
    "both": both,
    "constants": with_constants,
    "no_grad": without_gradients,
    "checkpointed": lambda x: checkpoint(both, x, use_reentrant=False),
    "nested checkpoints": lambda x: checkpoint(
        lambda x: attended(checkpoint(both, centred(x), use_reentrant=False)),
        x,
        use_reentrant=False,
    ),
}


class Mixing(nn.Module):
    def __init__(self, mix, norm=nn.Identity):
        super().__init__()
        self.mix, self.stem, self.norm, self.head = mix, nn.Linear(5, 4), norm(4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.norm(self.mix(self.stem(x))))


def check_engine(make, places, batches, **options):
    model, reference = twins(make)
    options = {"loss": F.cross_entropy} | options
    history = engine_for(model, places, **options).fit(batches)
    losses = plain_loop(reference, groups(batches, len(places)), cross_entropy)
    assert_same_weights(model, reference)
    assert history["train/loss"] == pytest.approx(losses, abs=1e-9)


def on_replicas(function, *inputs, places=CPUS):
    return dp.parallel_apply(function, [(x,) for x in inputs], devices=places[: len(inputs)])


def fit_step(step, *batches, places=CPUS, **options):
    """The step gets only its batch, and needs no loss."""

    def with_loss(model, batch):
        step(batch)
        return model.weight.sum()

    engine_for(nn.Linear(1, 1), places[: len(batches)], step=with_loss, **options).fit(batches)


either_way = pytest.mark.parametrize("run", [on_replicas, fit_step])


@pytest.mark.parametrize("name", MIXERS)
def test_the_engine_trains_as_one_device(devices, name):
    check_engine(lambda: Mixing(MIXERS[name]), devices(3), labelled(SIZES))


@pytest.mark.parametrize("name", MIXERS)
def test_data_parallel_trains_as_one_device(devices, name):
    def loss_of(model, batch):
        return F.cross_entropy(wrapped(batch[0]), batch[1].to(places[0]))

    (model, reference), places = twins(lambda: Mixing(MIXERS[name])), devices(3)
    wrapped, batches = dp.DataParallel(model.to(places[0]), places), labelled([7, 2, 11])
    plain_loop(model, batches, loss_of)
    plain_loop(reference, groups(batches, 1), cross_entropy)
    assert_same_weights(model, reference)


def test_one_replica_and_split_batches(devices):
    check_engine(lambda: Mixing(both), devices(1), labelled()[:2])
    model, reference = twins(lambda: Mixing(both))
    engine_for(model, devices(3), loss=F.cross_entropy, split=True).fit(labelled())
    plain_loop(reference, groups(labelled(), 1), cross_entropy)
    assert_same_weights(model, reference)


def test_outside_a_parallel_call_they_return_their_argument():
    for x in torch.ones(2), torch.tensor(1):
        assert dp.all_gather(x) is x
        assert dp.all_sum(x) is x


@pytest.mark.parametrize("idle", [0, 2])
@pytest.mark.parametrize("name", ["both", "checkpointed"])
@pytest.mark.parametrize("how", ["ignored", "skipped after forward"])
def test_a_shard_without_a_loss_still_gets_the_others_gradient(devices, idle, name, how):
    def step(model, batch):
        loss = dp.counted(F.cross_entropy, model(batch[0]), batch[1])
        return None if how != "ignored" and batch[1].max() < 0 else loss

    batches = labelled()[:6]
    batches[3 + idle][1].fill_(-100)
    check_engine(lambda: Mixing(MIXERS[name]), devices(3), batches, loss=None, step=step)


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_step_that_returns_before_the_calls_is_left_out(devices, skipped):
    def step(model, batch):
        return None if batch is None else dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    model, reference = twins(lambda: Mixing(both))
    batches = labelled()[:2]
    batches.insert(skipped, None)
    engine_for(model, devices(3), step=step).fit(batches)
    plain_loop(reference, [labelled()[:2]], cross_entropy)
    assert_same_weights(model, reference)


def test_a_loss_of_the_whole_batch_on_every_replica(devices):
    def step(model, batch):
        return F.cross_entropy(dp.all_gather(model(batch[0])), dp.all_gather(batch[1]))

    check_engine(mlp, devices(3), labelled(SIZES), loss=None, step=step)


def test_in_a_whole_batch_loss_they_have_nothing_to_add(devices):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels) * dp.all_sum(logits.new_ones(()))

    check_engine(lambda: Mixing(both), devices(3), labelled(), loss=dp.WholeBatch(loss))


def test_a_replica_without_gradients_is_not_waited_for(devices):
    def step(model, x):
        with torch.set_grad_enabled(len(x) > 1):
            loss = dp.all_gather(model(x)).sin().mean()
        return loss if len(x) > 1 else None

    def loss_of(model, xs):
        return torch.cat([model(x) if len(x) > 1 else model(x).detach() for x in xs]).sin().mean()

    (model, reference), inputs = twins(mlp), [x for x, _ in labelled([1, 3, 4])]
    engine_for(model, devices(3), step=step).fit(inputs)
    plain_loop(reference, [inputs], loss_of)
    assert_same_weights(model, reference)


def test_a_weight_that_reaches_only_an_unused_result_gets_no_gradient():
    def step(model, batch):
        dp.all_gather(model["unused"](batch[0]))
        return cross_entropy(model["used"], [batch])

    model = nn.ModuleDict({"used": mlp(), "unused": mlp()}).double()
    before = model["unused"][0].weight.clone()
    engine_for(model, CPUS, step=step).fit(labelled())
    assert torch.equal(model["unused"][0].weight, before)  # weight decay would have moved it


def with_penalty(model, x, y):
    x = x.clone().requires_grad_()
    logits = model(x)
    (slope,) = torch.autograd.grad(logits.sin().sum(), x, create_graph=True)
    return F.cross_entropy(logits, y) + slope.square().sum(1).mean()


@pytest.mark.parametrize("name", ["both", "checkpointed"])
def test_second_derivatives_in_the_engine(devices, name):
    def step(model, batch):
        return dp.Mean(with_penalty(model, *batch), len(batch[0]))

    model, reference = twins(lambda: Mixing(MIXERS[name]))
    engine_for(model, devices(3), step=step).fit(labelled(SIZES))
    steps = map(joined, groups(labelled(SIZES), 3))
    plain_loop(reference, steps, lambda model, batch: with_penalty(model, *batch))
    assert_same_weights(model, reference)


def test_second_derivatives_around_data_parallel(devices):
    (model, reference), places, (x, y) = twins(lambda: Mixing(both)), devices(3), labelled()[1]
    wrapped = dp.DataParallel(model.to(places[0]), places)
    with_penalty(wrapped, x.to(places[0]), y.to(places[0])).backward()
    with_penalty(reference, x, y).backward()
    assert_close(*([x.grad for x in each.parameters()] for each in (model, reference)))


def test_a_backward_inside_parallel_apply_is_refused():
    inputs = [torch.ones(2, 2, requires_grad=True) for _ in range(2)]
    with pytest.raises(dp.UsageError, match="after the parallel call"):
        on_replicas(lambda x: torch.autograd.grad(centred(x).sum(), x), *inputs)


def reentrant():
    return Mixing(lambda x: checkpoint(both, x, use_reentrant=True))


def test_reentrant_checkpointing_works_in_the_engine_if_every_replica_has_a_loss(devices):
    check_engine(reentrant, devices(3), batches := labelled())
    batches[1][1].fill_(-100)
    with pytest.raises(dp.UsageError, match="use_reentrant=False"):
        engine_for(reentrant().double(), CPUS, loss=F.cross_entropy).fit(batches)
    with pytest.raises(dp.UsageError, match="use_reentrant=False"):
        dp.DataParallel(reentrant().double(), CPUS)(batches[0][0])


def test_a_call_from_a_gradient_hook_is_refused():
    def step(model, batch):
        (loss := cross_entropy(model, [batch])).register_hook(dp.all_sum)
        return loss

    with pytest.raises(dp.UsageError, match="only during backward"):
        engine_for(mlp().double(), step=step).fit(labelled())


@pytest.mark.parametrize("first", ["layer", "call"])
def test_with_synced_batchnorm_in_a_branch(devices, first):
    class Branching(nn.Module):
        """Only the rows of large batches take the detour."""

        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)

        def forward(self, *batches):
            x = self.stem(torch.cat(batches))
            detour, trunk = (self.norm, both) if first == "layer" else (both, self.norm)
            rare = torch.tensor([len(own) > 4 for own in batches for _ in own])
            return trunk(x.index_put([rare], detour(x[rare])) if rare.any() else x)

    def loss_of(model, batches):
        return F.cross_entropy(model(*(x for x, _ in batches)), joined(batches)[1])

    (model, reference), batches = twins(Branching), labelled([3, 11, 2, 7, 2, 9])
    engine_for(model, devices(3), loss=F.cross_entropy, sync_bn=True).fit(batches)
    plain_loop(reference, groups(batches, 3), loss_of)
    assert_same_weights(model, reference)


@either_way
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex128], ids=str
)
def test_dtypes_are_kept_and_scalars_are_stacked(devices, run, dtype):
    def step(x):
        own = [dp.all_gather(x), dp.all_sum(x), dp.all_gather(x[0]), dp.all_sum(x[0])]
        assert {each.device for each in own} == {x.device}
        results.append(own)

    results, places, rows = [], devices(3), torch.tensor([[1, 0], [1, 0], [0, 2]]).to(dtype)
    run(step, *(x.to(place) for x, place in zip(rows, places, strict=True)), places=places)
    total = rows[0] + rows[1] + rows[2]
    assert_close(results, [[rows.flatten(), total, rows[:, 0], total[0]]] * 3)


@either_way
def test_other_dtypes_are_promoted_whatever_autocast_does(run):
    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            dtypes.update([dp.all_gather(x).dtype, dp.all_sum(x).dtype])

    dtypes = set()
    run(step, torch.ones(1).half(), torch.ones(1))
    assert dtypes == {torch.float32}


def test_under_autocast():
    def loss_of(model, batches):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batches)

    model, reference = (each.float() for each in twins(lambda: Mixing(both)))
    batches = [(x.float(), y) for x, y in labelled()]
    engine_for(model, CPUS, loss=F.cross_entropy, precision="bf16").fit(batches)
    plain_loop(reference, groups(batches, 3), loss_of)
    # bf16 has 8 bits.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=2**-7)


def test_evaluation_and_prediction_see_one_round(devices):
    (model, reference), batches = twins(lambda: Mixing(both)), labelled()[:5]
    engine = engine_for(model, devices(3), loss=F.cross_entropy)
    expected = torch.cat([reference(joined(each)[0]) for each in groups(batches, 3)])
    assert_close(torch.cat(list(engine.predict([x for x, _ in batches]))), expected)
    loss = F.cross_entropy(expected, joined(batches)[1]).item()
    assert engine.evaluate(batches)["loss"] == pytest.approx(loss, abs=1e-9)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any graph break
def test_a_compiled_model():
    model, reference = twins(lambda: Mixing(centred))
    compiled = torch.compile(model, backend="eager")
    engine_for(compiled, loss=F.cross_entropy).fit(batches := labelled([4] * 6))
    plain_loop(reference, groups(batches, 2), cross_entropy)
    assert_same_weights(model, reference)


@either_way
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda n: dp.all_gather(torch.ones(2, n)), r"\(2, 1\) at .*\(2, 2\) at .*pad"),
        (lambda n: dp.all_sum(torch.ones(n)), "shapes must be equal"),
        (lambda n: (dp.all_sum, dp.all_gather)[n - 1](torch.ones(2)), "the same calls"),
        (lambda n: dp.all_sum(n), "not int"),
        (lambda n: dp.all_gather(torch.eye(2).to_sparse()), "dense tensor"),
    ],
)
def test_bad_arguments(run, step, message):
    with pytest.raises(dp.UsageError, match=message):
        run(step, 1, 2)


def calls_from(lines):
    for line in lines:
        if line == "a":
            dp.all_sum(torch.ones(2))
        else:
            dp.all_sum(torch.zeros(2))


@either_way
@pytest.mark.parametrize("orders", [("ab", "ba"), ("ab", "b"), ("b", "ab", "ab")])
def test_a_skipped_call_or_another_order_is_an_error(run, orders):
    with pytest.raises(dp.UsageError, match=r"test_collectives.py:\d+ was joined with another's"):
        run(calls_from, *orders)


@either_way
def test_the_arms_of_a_branch_may_join_and_a_replica_may_end_early(run):
    run(calls_from, "a", "b")
    run(calls_from, "ab", "a", "")


@either_way
def test_unequal_numbers_of_calls_warn(run):
    with pytest.warns(dp.InexactWarning, match="different numbers of times"):
        run(calls_from, "aa", "a")


@either_way
def test_an_error_or_a_lock_ends_the_others_wait(run, monkeypatch):
    def locked(_, lock=threading.Lock()):  # noqa: B008
        with lock:
            dp.all_sum(torch.ones(1))

    with pytest.raises(ZeroDivisionError):
        run(lambda n: dp.all_sum(torch.tensor(1 / n)), 1, 0, 2)
    monkeypatch.setattr(serial, "RENDEZVOUS_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(TimeoutError, match="with lock"):
        run(locked, 1, 2)


@pytest.mark.parametrize("replicas", [1, 2])
def test_accumulation_warns(replicas):
    model = Mixing(both).double()
    engine = engine_for(model, CPUS[:replicas], loss=F.cross_entropy, batches_per_step=4)
    with pytest.warns(dp.InexactWarning, match="one round at a time"):
        engine.fit(labelled())


def test_a_step_that_is_cut_to_fit_in_memory_warns():
    def mix(x):
        if len(x) > 6:
            raise torch.OutOfMemoryError
        return both(x)

    with pytest.warns(dp.InexactWarning, match="to fit in memory"):
        engine_for(Mixing(mix).double(), loss=F.cross_entropy).fit(labelled()[:2])


def test_calls_in_evaluation_dont_make_accumulation_warn():
    model = Mixing(lambda x: x if torch.is_grad_enabled() else both(x)).double()
    engine = engine_for(model, loss=F.cross_entropy, batches_per_step=4)
    engine.evaluate(labelled())
    engine.fit(labelled())


@either_way
def test_a_hook_that_writes_outside_the_model_warns(run):
    model, seen = Mixing(both).double(), []
    model.stem.register_forward_hook(lambda *args: seen.append(None))
    x, engine = labelled()[0][0], engine_for(model, loss=F.cross_entropy)
    with pytest.warns(dp.InexactWarning, match="wait for each other"):
        engine.fit(labelled()) if run is fit_step else dp.data_parallel(model, x, CPUS)


def test_check_compares_only_as_one_batch(devices):
    model = Mixing(both, nn.BatchNorm1d).double()
    report = engine_for(model, devices(3), loss=F.cross_entropy, sync_bn=True).check(labelled())
    assert report.ok, report
    assert report.in_sequence is None
    assert report.as_one_batch < 1e-9


def test_check_finds_a_sum_of_what_was_already_whole():
    model = Mixing(lambda x: x * dp.all_sum(dp.all_gather(x).mean())).double()
    assert "sharding" in engine_for(model, CPUS, loss=F.cross_entropy).check(labelled()).problems


@pytest.mark.parametrize("name", ["both", "checkpointed"])
def test_no_tensor_waits_for_the_garbage_collector(name):
    model, (x, _) = Mixing(MIXERS[name], nn.SyncBatchNorm).double(), labelled()[1]
    engine = engine_for(model, loss=F.cross_entropy)
    engine.fit(labelled([3, 4] * 2))
    with no_tensor_in_cycles() as start:
        start()
        engine.fit(labelled([3, 4] * 2))
        dp.data_parallel(model, x, CPUS).sum().backward()
        sum(dp.parallel_apply(dp.replicate(model, CPUS), [x] * 3)).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["Engine", "DataParallel"])
def test_calls_on_a_side_stream(through):
    def mix(x):
        if not x.is_cuda:
            return both(x)
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        x.record_stream(side)
        with torch.cuda.stream(side):
            y = both(x)
        main.wait_stream(side)
        y.record_stream(main)
        return y

    places = [0, torch.cuda.device_count() - 1, 0]
    if through == "Engine":
        return check_engine(lambda: Mixing(mix), places, labelled())
    (model, reference), x = twins(lambda: Mixing(mix)), labelled()[1][0]
    dp.data_parallel(model.cuda(), x, places).sin().sum().backward()
    reference(x).sin().sum().backward()
    return assert_close(*([x.grad for x in each.parameters()] for each in (model, reference)))


@pytest.mark.gpu
def test_with_cuda_graphs_the_step_runs_eagerly_and_says_why(caplog):
    places = [0, torch.cuda.device_count() - 1]
    with caplog.at_level(logging.INFO, "dpengine"):
        check_engine(lambda: Mixing(attended), places, labelled([3, 4] * 6), cuda_graphs=True)
    (said,) = [message for message in caplog.messages if "eagerly" in message]
    assert "dp.all_gather is a collective, at" in said


@pytest.mark.gpu
def test_a_first_call_after_graphs_have_been_replayed():
    """Replays run on one thread, where the replicas could not wait for each other."""
    places, batches = [0, torch.cuda.device_count() - 1], labelled([2, 2] * 8 + [5, 6, 2, 2])

    def make():
        return Mixing(lambda x: attended(x) if len(x) > 4 else x)

    check_engine(make, places, batches, cuda_graphs=True)
