"""Fetching the next step's batches while the devices work on this one."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.oracle import (
    assert_same_weights,
    cross_entropy,
    engine_for,
    groups,
    labelled,
    mlp,
    plain_loop,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Watched:
    """Stands for a loader with workers, whose sampler may draw as it goes."""

    def __init__(self, num_workers=1, noise=0, fails_at=None):
        self.num_workers, self.noise, self.fails_at, self.given = num_workers, noise, fails_at, 0

    def __len__(self):
        return len(labelled())

    def __iter__(self):
        for self.given, (x, y) in enumerate(labelled(), start=1):
            if self.given == self.fails_at:
                self.fails_at = None
                raise OSError("unreadable")
            yield (x + self.noise * torch.rand(()) if self.noise else x), y


@pytest.mark.parametrize(("workers", "given"), [(1, [4, 6, 7, 7]), (0, [2, 4, 6, 7])])
def test_only_a_loader_with_workers_is_read_ahead(sim, workers, given):
    loader, seen = Watched(workers), []

    class Look:
        def on_gradients(self, state):
            seen.append(loader.given)

    engine_for(mlp().double(), [0, 1], loss=F.cross_entropy, hooks=[Look()]).fit(loader)
    assert seen == given


def test_a_real_loader_gives_the_plain_loops_weights(devices):
    model, reference = twins(mlp)
    loader = DataLoader(labelled(), None, num_workers=1)
    engine_for(model, devices(2), loss=F.cross_entropy).fit(loader, epochs=2)
    plain_loop(reference, groups(labelled(), 2) * 2, cross_entropy)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("event", ["on_step_start", "on_gradients", "on_step_end"])
def test_a_checkpoint_with_batches_in_hand_resumes_exactly(sim, event):
    def save(self, state):
        if state.step == 2:
            state.save("saved.pt")

    unbroken, resumed = twins(mlp)
    hook = type("Save", (), {event: save})()
    engine_for(unbroken, [0, 1], loss=F.cross_entropy, hooks=[hook]).fit(Watched(noise=1), epochs=2)
    engine = engine_for(resumed, [0, 1], loss=F.cross_entropy)
    engine.fit(Watched(noise=1), epochs=2, resume="saved.pt")
    assert_same_weights(resumed, unbroken)


class Jitter:
    """Draws from numpy's generator, or from torch's as the loader does."""

    def __init__(self, draw):
        self.draw = draw

    def on_step_end(self, state):
        state.model[0].bias.data += float(self.draw())
        if state.step == 2:
            state.save("saved.pt")


def test_a_hooks_draws_survive_a_resume_or_get_a_warning(sim):
    unbroken, resumed = twins(mlp)
    for model, resume in [(unbroken, False), (resumed, "saved.pt")]:
        engine = engine_for(model, [0, 1], loss=F.cross_entropy, hooks=[Jitter(np.random.rand)])
        engine.fit(Watched(noise=1), epochs=2, resume=resume)
    assert_same_weights(resumed, unbroken)
    hooks = [Jitter(lambda: torch.rand(()))]
    with pytest.warns(RuntimeWarning, match="a resumed run will differ"):
        engine_for(unbroken, [0, 1], loss=F.cross_entropy, hooks=hooks).fit(Watched(noise=1))


def test_a_loaders_error_waits_for_the_step_that_needs_the_batch(sim):
    (model, reference), loader = twins(mlp), Watched(fails_at=5)
    engine = engine_for(model, [0, 1], loss=F.cross_entropy)
    with pytest.raises(OSError, match=r"(?s)unreadable.*completed 2 steps"):
        engine.fit(loader)
    engine.fit(loader)
    plain_loop(reference, groups(labelled(), 2), cross_entropy)
    assert_same_weights(model, reference)
