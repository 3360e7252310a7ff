"""Recipes with several updates or a closure. As a program, it kills and resumes each of them."""

import json
import os
import signal
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dpengine as dp


class Gan(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 8), norm(8), nn.Tanh(), nn.Linear(8, 5))
        self.critic = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))


def critic_loss(model, real, noise, share):
    """WGAN-GP. The fakes are not detached, so the generator is in this loss's graph."""
    fake = model.generator(noise)
    mixed = torch.lerp(real, fake, share)
    (slope,) = torch.autograd.grad(model.critic(mixed).sum(), mixed, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return model.critic(fake).mean() - model.critic(real).mean() + 10 * penalty


def generator_loss(model, real, noise, share):
    return -model.critic(model.generator(noise)).mean()


def gan_batches(sizes):
    generator = torch.Generator().manual_seed(2)
    return [
        [torch.rand(size, n, dtype=torch.float64, generator=generator) for n in (5, 2, 1)]
        for size in sizes
    ]


def counting(loss_of):
    return lambda model, batch: dp.Mean(loss_of(model, *batch), len(batch[0]))


def drawing(loss_of):
    """The step draws its own noise."""

    def step(model, batch):
        real = batch[0]
        noise, share = real.new_empty(len(real), 2).normal_(), torch.rand_like(real[:, :1])
        return dp.Mean(loss_of(model, real, noise, share), len(real))

    return step


def gan_optimizers(model):
    return [torch.optim.SGD(x.parameters(), 0.05, 0.9, weight_decay=0.01) for x in model.children()]


def gan_updates(model, as_step=counting, every=2, **options):
    generator, critic = gan_optimizers(model)
    return [
        dp.Update(as_step(critic_loss), critic, name="critic", **options),
        dp.Update(as_step(generator_loss), generator, name="generator", every=every, **options),
    ]


class Sam(torch.optim.SGD):
    """Sharpness-aware minimisation. It starts from the gradient that the weights have."""

    def step(self, closure=None):
        weights = [x for group in self.param_groups for x in group["params"]]
        with torch.no_grad():
            norm = torch.nn.utils.get_total_norm([x.grad for x in weights])
            originals = [x.clone() for x in weights]
            for weight in weights:
                weight.data.add_(weight.grad * 0.05 / norm)
        self.zero_grad()
        closure()
        for weight, original in zip(weights, originals, strict=True):
            weight.data.copy_(original)
        self.descend()

    def descend(self):
        super().step()


class SamFromScratch(Sam):
    """The other usual form, which calls the closure for both gradients."""

    def step(self, closure=None):
        self.zero_grad()
        closure()
        super().step(closure)


class SamWrapper(Sam):
    """Its momentum is in the optimizer that it wraps, which its own state dict leaves out."""

    def __init__(self, weights, lr, momentum):
        super().__init__(weights, lr, momentum)
        self.base = torch.optim.SGD(self.param_groups)

    def descend(self):
        self.base.step()


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def classify(model, batch):
    return dp.counted(F.cross_entropy, model(batch[0]), batch[1])


def engine_of(recipe, devices, **options):
    torch.manual_seed(1)
    if recipe == "wgan-gp":
        model = Gan().double()
        updates = gan_updates(model, drawing, scheduler=dp.warmup_and_decay("cosine", 1))
    else:
        model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.Linear(8, 3)).double()
        optimizer = lbfgs(model) if recipe == "lbfgs" else SamWrapper(model.parameters(), 0.1, 0.9)
        updates = [dp.Update(classify, optimizer, closure=recipe == "sam")]
    return dp.Engine(model, devices, updates=updates, seed=3, default_hooks=False, **options)


def shuffled():
    data = TensorDataset(torch.arange(95).view(19, 5).double().sin(), torch.arange(19) % 3)
    return DataLoader(data, batch_size=4, shuffle=True)


class KillAt:
    """In the middle of a step: between its updates, or inside the optimizer's closure."""

    def __init__(self, step):
        self.step, self.gradients = step, 0

    def on_gradients(self, state):
        self.gradients += state.step + 1 == self.step
        if self.gradients == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def leg(recipe, run_dir, kill_at=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        hooks = [KillAt(kill_at), dp.hooks.Checkpoint("1 step")]
        engine = engine_of(recipe, sys.argv[1], run_dir=run_dir, hooks=hooks)
        engine.fit(shuffled(), epochs=3, resume=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # optimizers import it, and each leg would take a second for that

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    torch.set_num_threads(1)
    statuses = {
        recipe: [leg(recipe, recipe), *(leg(recipe, f"{recipe}-killed", x) for x in (4, None))]
        for recipe in ("wgan-gp", "lbfgs", "sam")
    }
    print(json.dumps(statuses))
