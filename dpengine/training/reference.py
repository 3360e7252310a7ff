"""The one-device side of `Engine.check`: the user's own model and plain autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel import clouds
from dpengine.parallel.containers import leaves, map_leaves
from dpengine.parallel.devices import CPU
from dpengine.parallel.gather import gather
from dpengine.parallel.generators import Generators, derive_seed, same_states
from dpengine.parallel.markers import Clouds, Shared
from dpengine.parallel.move import move
from dpengine.parallel.scatter import Shard
from dpengine.parallel.thread_state import current_device
from dpengine.training.report import report_of
from dpengine.training.steps import Learner, LearnerStep


def backward_alone(
    learner: Learner,
    step: LearnerStep,
    shards: Sequence[Shard],
    device: torch.device,
    place: Sequence[int],
) -> bool:
    """Leave the gradient of the shards' merged loss on the model. Returns whether it drew."""
    generators, losses, drew = Generators([device]), [], False
    with current_device(device), torch.enable_grad():
        for number, shard in enumerate(shards):
            generators.seed(derive_seed([*place, number]))
            before = generators.capture()
            output = step(learner, move(shard.batch, device))
            drew |= not same_states(before, generators.capture())
            if output is not None:
                losses.append(report_of(output, shard.weight)["loss"])
        loss = gather(losses, device).value if losses else None
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
    return drew


def joined(batches: Sequence[Any]) -> Any:
    """Several loader batches as one, or None where that would take padding."""
    shapes = [{x.shape[1:] for x in leaves(batch) if isinstance(x, Tensor)} for batch in batches]
    if any(own != shapes[0] for own in shapes):
        return None
    try:
        return gather([map_leaves(_marked, batch) for batch in batches], CPU)
    except UsageError:
        return None


def _marked(leaf: Any) -> Any:
    if clouds.look_like_coordinates(leaf):
        return Clouds(leaf)
    return Shared(leaf) if isinstance(leaf, Tensor) and not leaf.ndim else leaf
