"""Scripts that must give the same in one process as in several. Each takes its own devices.

As a program, it runs them all in each of some layouts of processes, and saves what they return.
"""

import os
import signal
import sys
import threading
import time
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, random_split

import dpengine as dp
from dpengine.distributed import joining
from dpengine.distributed.collectives import Collectives
from dpengine.distributed.messages import Messenger
from dpengine.parallel.device import flat
from tests.launching import free_port
from tests.oracle import engine_for, labelled, mlp
from tests.pretend import cuda_rehearsal
from tests.recipes import collective_models, updates

LAYOUTS = {"2x2": (2, 2), "3x1": (1, 1, 1), "1+2": (1, 2)}
GPUS = ([0, 1], [2, 3])
"""Of each process, when the program is given the argument "gpus"."""
SAMPLES = 23


def rank():
    return int(os.environ.get("RANK", 0))


class Samples(Dataset):
    def __init__(self, noise=0):
        self.inputs, self.labels = labelled([SAMPLES])[0]
        self.noise, self.loaded = noise, []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded.append(index)
        inputs = self.inputs[index]
        return inputs + torch.rand(()) if self.noise else inputs, self.labels[index]


def built(make=mlp):
    """Only the main process starts from the weights and the seed that count."""
    torch.manual_seed(1 + rank())
    return make().double()


def trained(devices, model, loader, epochs=2, **options):
    options = options if "step" in options else {"loss": F.cross_entropy} | options
    history = engine_for(model, devices, **options).fit(loader, epochs=epochs)
    return model.state_dict(), dict(history)


def normed():
    return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh(), mlp())


class Branches(nn.Module):
    """Small batches take a detour, which is defined last and reached first."""

    def __init__(self):
        super().__init__()
        self.trunk, self.unused, self.detour = normed(), nn.Linear(5, 5), normed()[:3]

    def forward(self, x):
        return self.trunk(self.detour(x) if 1 < len(x) < 6 else x)


# Each of these gives the same, to rounding, on every process and in one.


def listed(devices):
    return trained(devices, built(), labelled(), clip_norm=0.5)


def shuffled_with_dropout(devices):
    model = built(lambda: nn.Sequential(nn.Dropout(0.3), mlp()))
    return trained(devices, model, DataLoader(Samples(), 3, shuffle=True), epochs=3)


def accumulated(devices):
    return trained(devices, built(), DataLoader(Samples(), 2, shuffle=True), batches_per_step=7)


def split(devices):
    return trained(devices, built(normed), DataLoader(Samples(), 7), split=True, sync_bn=True)


def streamed(devices):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(labelled())

    return trained(devices, built(), DataLoader(Stream(), None))


def zipped(devices):
    few, many = (DataLoader(Samples(), size, shuffle=True) for size in (5, 2))
    loader = dp.Capped(dp.Zip(few, many, labelled((3, 1))), 11)
    engine = engine_for(built(), devices, step=each_part)
    history = engine.fit(loader, dp.Zip(DataLoader(Samples(), 5), labelled()), epochs=2)
    assert len(many.dataset.loaded) < 44 or "RANK" not in os.environ  # only its own batches
    return engine.model.state_dict(), dict(history)


def zipped_and_split(devices):
    loader = dp.Zip(*(DataLoader(Samples(), size, shuffle=True) for size in (13, 5)))
    return trained(devices, built(), loader, step=each_part, split=True)


def each_part(model, batch):
    return sum(dp.counted(F.cross_entropy, model(x), labels) for x, labels in batch)


def means_sums_and_skips(devices):
    def step(model, batch):
        logits, labels = model(batch[0]), batch[1]
        if len(labels) in (11, 5, 2, 9):  # with three or four replicas, a whole step
            return None
        kept = labels == 0
        loss = dp.Mean(F.cross_entropy(logits[kept], labels[kept]), kept.sum())
        return {
            "loss": loss + 0.01 * dp.Sum(logits.square().sum()) + logits.mean(),
            "classes": dp.Sum(labels.bincount(minlength=3), finish=lambda n: {"most": n.max()}),
        }

    return trained(devices, built(), labelled(), step=step)


def synced_branches(devices):
    return trained(devices, built(Branches), labelled(), sync_bn=True)


def torchs_sync_batch_norm(devices):
    return trained(devices, nn.SyncBatchNorm.convert_sync_batchnorm(built(normed)), labelled())


class Joining(nn.Module):
    """Later rows count for more, so their order matters."""

    def forward(self, x):
        return checkpoint(self.join, x, use_reentrant=False)

    def join(self, x):
        rows = dp.all_gather(x - dp.all_sum(x.sum(0)) / 9)
        return (x @ rows.T + torch.arange(len(rows), device=x.device) / 4).softmax(1) @ rows


def with_joining():
    return built(lambda: nn.Sequential(nn.Linear(5, 5), Joining(), mlp()))


def gathers_and_sums(devices):
    """The first call comes late. Some processes then skip their batch, have no loss or are idle."""

    def step(model, batch):
        x = batch[0].requires_grad_()
        if len(x) == 4:
            return dp.counted(F.cross_entropy, model[2](x), batch[1])
        if len(x) == 3:
            return None
        logits = model(x)
        (slope,) = torch.autograd.grad(logits.sin().sum(), x, create_graph=True)
        loss = F.cross_entropy(logits, batch[1]) + slope.square().mean()
        return dp.Mean(loss, len(x) * (len(x) != 2))

    sizes = [4] * 12 + [3, 3, 5, 6, 2, 2, 7, 1, 5, 6, 3, 3, 8]
    return trained(devices, model := with_joining(), labelled(sizes), epochs=1, step=step), [
        engine_for(model, devices, loss=F.cross_entropy).evaluate(labelled()),
        list(engine_for(model, devices).predict([x for x, _ in labelled()])),
    ]


def gathers_with_accumulation(devices):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", dp.InexactWarning)
        return trained(devices, with_joining(), labelled(), batches_per_step=7), len(said)


def gathers_between_synced_layers(devices):
    model = built(lambda: nn.Sequential(normed()[:3], Joining(), Branches()))
    return trained(devices, model, labelled(), sync_bn=True)


def queue_and_codebook(devices):
    inputs, step = [x for x, _ in labelled((3, 11, 1, 7, 5))], collective_models.step
    models = map(built, [collective_models.MoCo, collective_models.VqVae])
    return [trained(devices, model, inputs, step=step) for model in models]


def unsynced_statistics(devices):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dp.InexactWarning)
        return trained(devices, built(Branches), labelled((3, 11, 7, 5, 2, 9, 8)))


def other_buffers(devices):
    model = built(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)))
    return trained(devices, model, DataLoader(Samples(), 2), batches_per_step=2)


def written_weights(devices):
    model = built(lambda: nn.Sequential(nn.Embedding(3, 5, max_norm=1), mlp()))
    batches = [(y, y) for _, y in labelled((1, 1, 2, 1, 1, 2, 1, 1, 2, 1, 1, 2))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dp.InexactWarning)
        return trained(devices, model, batches)[0]


class Buckets:
    """Shuffles each bucket as it comes to it."""

    def __iter__(self):
        for start in range(0, SAMPLES - 4, 4):
            yield from (x.tolist() for x in (start + torch.randperm(4)[:3]).chunk(2))


def sampler_that_draws_as_it_goes(devices):
    return trained(devices, built(), DataLoader(Samples(), batch_sampler=Buckets(), num_workers=1))


def exported(devices):
    engine, fresh = engine_for(built(), devices, loss=F.cross_entropy), built()
    engine.fit(labelled())
    engine.export(path := f"weights-{os.environ.get('LAYOUT')}.pt")
    dp.load_weights(fresh, path)
    if engine.is_main:
        engine.save("alone.pt")
    return fresh.state_dict()


def sparse_gradients(devices):
    model = built(lambda: nn.Sequential(nn.Embedding(3, 5, sparse=True), mlp()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    result = trained(devices, model, [(y, y) for _, y in labelled()], optimizer=optimizer)
    assert not torch._utils._sparse_tensors_to_validate  # or every step's would be kept
    return result


def whole_batch(devices):
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.warmth = nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, logits, labels):
            return (logits * self.warmth).logsumexp(0).sum() / (1 + labels.sum())

    model, loss = built(), dp.WholeBatch(Spread())
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], 0.1)
    return trained(devices, model, labelled(), loss=loss, optimizer=optimizer), loss.state_dict()


def not_finite(devices):
    blamed, batches = [], labelled()
    batches[2][0].fill_(torch.nan)

    class Note:
        def on_step_end(self, state):
            blamed.append(state.not_finite)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not finite")
        weights, _ = trained(devices, built(normed), batches, sync_bn=True, hooks=[Note()])
    return weights, blamed


def late_first_draw(devices):
    def step(model, batch):
        inputs = F.dropout(batch[0]) if len(batch[0]) == 2 else batch[0]
        return F.cross_entropy(model(inputs), batch[1])

    return trained(devices, built(), labelled(), step=step)


def evaluated(devices):
    from torchmetrics.classification import MulticlassF1Score

    metric = MulticlassF1Score(3)

    def step(model, batch):
        logits = model(batch[0])
        return {
            "loss": dp.counted(F.cross_entropy, logits, batch[1]),
            "seen": dp.Sum(len(logits)),
            "f1": dp.Metric(metric, logits, batch[1]),
        }

    engine, data = engine_for(built(), devices), Samples()
    shard = DistributedSampler(data) if torch.distributed.is_initialized() else None
    loaders = [DataLoader(data, 3), DataLoader(data, 30), DataLoader(data, 2, sampler=shard)]
    return [engine.evaluate(loader, step) for loader in loaders]


def predicted(devices):
    engines = [engine_for(built(), devices, split=is_split) for is_split in (False, True)]
    return [list(engine.predict(DataLoader(Samples(), 5))) for engine in engines]


def stopped_by_one(devices):
    class Stop:
        def on_step_end(self, state):
            if state.step == 3 and state.is_main:
                state.stop()

    return trained(devices, built(), labelled(), epochs=9, hooks=[Stop()])


def in_small_buckets(devices):
    """They are summed during backward, although each process reaches other layers."""
    with patch.object(flat, "BUCKET_BYTES", 200):
        return trained(devices, built(Branches), labelled(), sync_bn=True)


def graphed(devices):
    calls, model = [], built(lambda: nn.Sequential(nn.Dropout(0.3), mlp()))

    def step(model, batch):
        calls.append(None)
        return dp.counted(F.cross_entropy, model(batch[0]), batch[1])

    batches = labelled((3, 11, 2, 7) * 8 + (5,))
    result = trained(devices, model, batches, epochs=1, step=step, cuda_graphs=True)
    return result, devices[0] == "cpu" or len(calls) <= 5 * len(devices)


def several_updates(devices):
    """In step 1, no update is due."""
    model = built(updates.Gan)
    critic, generator = updates.gan_updates(model, updates.drawing, every=3)
    options = {"updates": [replace(critic, every=2), generator], "optimizer": None}
    hooks = [dp.hooks.Validation(step=updates.counting(updates.generator_loss))]
    batches = updates.gan_batches([3, 11, 1, 7, 5])
    engine = engine_for(model, devices, hooks=hooks, **options)
    history = engine.fit(batches, {"a": batches[:1], "b": batches}, steps=6)
    return model.state_dict(), dict(history)


def closures(devices):
    model = built()
    return trained(devices, model, labelled(), epochs=1, optimizer=updates.lbfgs(model))


ALIKE = [
    *(several_updates, closures),
    zipped,
    zipped_and_split,
    *(listed, shuffled_with_dropout, accumulated, split, streamed, means_sums_and_skips),
    *(synced_branches, unsynced_statistics, other_buffers, sparse_gradients, whole_batch),
    *(not_finite, late_first_draw, evaluated, predicted, stopped_by_one),
    *(sampler_that_draws_as_it_goes, exported, in_small_buckets, graphed),
    *(torchs_sync_batch_norm, gathers_and_sums, gathers_with_accumulation),
    *(gathers_between_synced_layers, queue_and_codebook),
]


# These are about the processes themselves.


def loading(devices):
    trained(devices, built(), DataLoader(data := Samples(), 2, shuffle=True), epochs=1)
    return data.loaded


class Draws(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(5, dtype=torch.float64), 0


def augmenting(devices):
    seen = []

    def step(model, batch):
        seen.extend(batch[0][:, 0].tolist())
        return F.cross_entropy(model(batch[0]), batch[1])

    options = [{}, {"num_workers": 1}, {"sampler": DistributedSampler(Draws())}]
    for seed, each in enumerate(options):
        trained(devices, built(), DataLoader(Draws(), 2, **each), step=step, seed=seed)
    return seen


def sharded_by_sampler(devices):
    data = Samples()
    sampler = DistributedSampler(data)
    trained(devices, built(), DataLoader(data, 2, sampler=sampler))
    return data.loaded, sampler.epoch


def sharded_with_generators(devices):
    data, own = Samples(), torch.Generator().manual_seed(rank())
    trained(devices, built(), dp.Sharded(DataLoader(data, 4, True, generator=own)), epochs=1)
    return data.loaded


def uneven_ends(devices):
    own = [labelled()[:1], labelled()[1:], []][rank()]
    return trained(devices, built(), dp.Sharded(iter(own)), epochs=1, batches_per_step=7)


def failure_of(script):
    try:
        script()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def mistakes(devices):
    def step(model, batch):
        logits = model(batch[0])
        return 1 / 0 if len(logits) == 1 else F.cross_entropy(logits, batch[1])

    def fail_in_backward(model, batch):
        hidden = model[0](batch[0])
        hidden.register_hook(lambda grad: grad + 1 / (len(grad) - 9))
        return F.cross_entropy(model[1:](hidden), batch[1])

    def late_failure():
        with patch.object(flat, "BUCKET_BYTES", 100):
            trained(devices, built(), labelled([4] * 13 + [9] + [4] * 9), step=fail_in_backward)

    def report_before_backward(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return {"loss": loss, "rows": dp.Sum(torch.ones(len(batch[0])))}

    def failure_before_backward():
        sizes, options = [4] * 37 + [9] + [4] * 10, {"batches_per_step": 12}
        trained(devices, built(), labelled(sizes), step=report_before_backward, **options)

    def other_shapes(model, batch):
        return dp.all_sum(model(batch[0])).sum()

    def failure_before_a_sum(model, batch):
        return dp.all_sum(model(batch[0]).sum() * (1 / (len(batch[0]) - 1)))

    def other_model():
        return built(lambda: nn.Linear(5, 3 + rank()))

    def evaluate(loader):
        engine_for(built(), devices, loss=F.cross_entropy).evaluate(loader)

    scripts = {
        "step": lambda: trained(devices, built(normed), labelled(), step=step, sync_bn=True),
        "backward": late_failure,
        "report": failure_before_backward,
        "shapes": lambda: trained(devices, built(), labelled(), step=other_shapes),
        "sum": lambda: trained(devices, built(), labelled(), step=failure_before_a_sum),
        "model": lambda: trained(devices, other_model(), labelled()),
        "length": lambda: trained(devices, built(), labelled()[: 3 + rank()], batches_per_step=1),
        "order": lambda: trained(devices, built(), DataLoader(Samples(), 2 + rank())),
        "data": lambda: trained(devices, built(), labelled()[rank() :][:3]),
        "subset": lambda: trained(
            devices, built(), DataLoader(random_split(Samples(), [9, 14])[0])
        ),
        "own sampler": lambda: evaluate(DataLoader(Samples(), sampler=range(rank(), 20, 4))),
        "own stream": lambda: evaluate(iter(labelled()[rank() :][:3])),
        "checkpoint": lambda: engine_for(built(), devices).load("missing.pt"),
    }
    return {name: failure_of(script) for name, script in scripts.items()}


def traffic(devices):
    """For a routine step: the small messages, and the threads that sum gradients."""
    topics, threads, send, total = [], [], Messenger._send, Collectives.sum_flat

    class Window:
        def on_step_end(self, state):
            if state.step == 6:
                del topics[:], threads[:]
            elif state.step == 7:
                self.seen = len(topics), set(threads)

    def noted_send(self, topic, value):
        topics.append(topic)
        return send(self, topic, value)

    def noted_sum(self, flat):
        threads.append(threading.current_thread().name)
        total(self, flat)

    with (
        patch.object(Messenger, "_send", noted_send),
        patch.object(Collectives, "sum_flat", noted_sum),
    ):
        trained(devices, built(), labelled([4] * 32), epochs=1, hooks=[window := Window()])
    return window.seen


def local_sgd(devices):
    return trained(devices, built(), labelled([4] * 12), epochs=1, hooks=[dp.hooks.LocalSGD(3)])[0]


def local_sgd_with_one_overlap(devices):
    with patch.dict(os.environ, DPENGINE_OVERLAP=str(rank())):
        return local_sgd(devices)


def long_run(devices, run_dir, *hooks, noise=0):
    model = built(lambda: nn.Sequential(nn.Dropout(0.3), normed()))
    hooks = [dp.hooks.Checkpoint("2 steps"), dp.hooks.Validation("3 steps"), *hooks]
    options = {"sync_bn": True, "run_dir": run_dir, "hooks": hooks, "default_hooks": True}
    engine = engine_for(model, devices, loss=F.cross_entropy, **options)
    loader = DataLoader(Samples(noise), 2, shuffle=True, drop_last=True)
    history = engine.fit(loader, DataLoader(Samples(), 4), steps=9, resume=True)
    return model.state_dict(), dict(history)


class SignalAt:
    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def on_step_start(self, state):
        self.state = state
        if state.step + 1 == self.step and rank() == 1:
            os.kill(os.getpid(), self.number)


def signalled(devices):
    """Leaves a run at step 5, which the next layout finishes."""
    hook, status = SignalAt(5), None
    with redirect_stderr(StringIO()) as said:
        try:
            long_run(devices, f"stopped-{os.environ['LAYOUT']}", hook)
        except SystemExit as stop:
            status = stop.code
    return status, hook.state.step, said.getvalue()


def resumed(devices):
    return long_run(devices, "stopped-3x1") if os.environ["LAYOUT"] == "1+2" else None


def deserted(devices):
    """The last scenario: process 1 dies, in one layout after a long silence."""
    if is_silent := os.environ["LAYOUT"] == "2x2":
        os.environ["DPENGINE_TIMEOUT_SECONDS"] = "3"
        joining._messenger.cache_clear()

    class Desert:
        def on_step_end(self, state):
            if rank() == 1:
                while is_silent and not Path("2x2-deserted-0.pt").exists():
                    time.sleep(0.05)
                os._exit(0)

    return failure_of(lambda: trained(devices, built(), labelled(), hooks=[Desert()]))


OTHERS = [loading, augmenting, sharded_by_sampler, uneven_ends, mistakes, local_sgd]
OTHERS += [traffic, written_weights, sharded_with_generators, signalled, resumed, deserted]


def backend(devices):
    """Each GPU's context and its calls of NCCL, where each process has only one GPU to sum."""
    with cuda_rehearsal.counting() as used:
        listed(devices[:1])
    return [x["contexts"] for x in cuda_rehearsal.counters()], [x["nccl_calls"] for x in used]


def run_process(layout, widths, index, port):
    place = {"RANK": index, "WORLD_SIZE": len(widths), "MASTER_PORT": port, "LAYOUT": layout}
    os.environ.update({name: str(x) for name, x in place.items()}, MASTER_ADDR="127.0.0.1")
    if layout == "3x1":  # a group that the user made
        torch.distributed.init_process_group("gloo")
    on_gpus = [backend, local_sgd, local_sgd_with_one_overlap]
    for scenario in ALIKE + (on_gpus if layout == "gpus" else OTHERS):
        result = scenario(GPUS[index] if layout == "gpus" else ["cpu"] * widths[index])
        torch.save(result, Path(f"{layout}-{scenario.__name__}-{index}.pt"))


if __name__ == "__main__":
    # Forked before anything has run, each process starts as a new one would, but at once.
    import tensorboardX  # noqa: F401
    import torch._dynamo
    import torchmetrics  # noqa: F401

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    torch.set_num_threads(1)
    statuses = []
    for layout, widths in ({"gpus": (2, 2)} if "gpus" in sys.argv else LAYOUTS).items():
        port, children = free_port(), []
        for index in range(len(widths)):
            if not (child := os.fork()):
                try:
                    run_process(layout, widths, index, port)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                    os._exit(1)
                os._exit(0)
            children.append(child)
        statuses += [os.waitpid(child, 0)[1] for child in children]
    sys.exit(any(statuses))
