"""Train a Wasserstein GAN with a gradient penalty on scikit-learn's handwritten digits.

    python examples/gan.py --devices cpu,cpu

Each step updates the critic, and every third step then updates the generator. TensorBoard shows
the generated digits.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, random_split

import dpengine as dp

NOISE = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
parser.add_argument("--steps", type=int, default=6000, help="default: %(default)s")
parser.add_argument("--batch-size", type=int, default=128, help="in all (default: %(default)s)")


def main(args):
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    train, val = (digits[part.indices] for part in random_split(digits, [0.8, 0.2]))

    model = Gan()
    critic, generator = (
        torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.5, 0.9))
        for part in (model.critic, model.generator)
    )
    updates = [
        dp.Update(critic_step, critic, name="critic"),
        dp.Update(generator_step, generator, name="generator", every=3),
    ]
    engine = dp.Engine(model, args.devices, updates=updates, split=True, hooks=[Pictures()])
    with torch.no_grad():
        samples = {"Untrained": model.sample(len(val))}
    engine.fit(DataLoader(list(train), args.batch_size, shuffle=True), steps=args.steps)
    with torch.no_grad():
        samples |= {"Trained": model.sample(len(val)), "Real": train[: len(val)]}

    # A generator that repeats one good digit gets a low first number, but a high second one.
    print("Mean distance to the nearest held-out digit, and from those to the nearest sample:")
    for name, images in samples.items():
        distances = torch.cdist(images.cpu(), val)
        print(f"{name:>10}: {distances.amin(1).mean():.2f} and {distances.amin(0).mean():.2f}")


def critic_step(model, real):
    with torch.no_grad():
        fake = model.sample(len(real))
    mixed = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(mixed).sum(), mixed, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    distance = model.critic(real).mean() - model.critic(fake).mean()
    # With split=True, plain means are weighted by their shards' samples.
    return {"loss": 10 * penalty - distance, "distance": distance, "penalty": penalty}


def generator_step(model, real):
    return -model.critic(model.sample(len(real))).mean()


class Gan(nn.Module):
    """Both networks are in one model, so that each device gets both."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(*perceptron(NOISE, 64), nn.Sigmoid())
        self.critic = perceptron(64, 1)

    def sample(self, count):
        return self.generator(torch.randn(count, NOISE, device=self.critic[0].weight.device))


def perceptron(inputs, outputs, width=128):
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Pictures:
    def on_step_end(self, state):
        if state.step % 500 == 0:
            with state.evaluating():
                state.log_image("samples", state.model.sample(64).view(64, 1, 8, 8))


if __name__ == "__main__":
    torch.manual_seed(0)
    main(parser.parse_args())
