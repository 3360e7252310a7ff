"""Keeping processes alike in the state that forward writes."""

from collections.abc import Container, Sequence

from torch import Tensor, nn

from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.world import World
from dpengine.training.finite import size_of
from dpengine.training.step_functions import Learner


class ForwardState:
    """As within a process, the `source` of the step's first shard has the values that are kept."""

    def __init__(self, replicas: Replicas[Learner], world: World) -> None:
        self._replicas, self._world = replicas, world
        self._written: set[str] = set()

    def share_buffers(self, source: int, merged: Container[nn.Module]) -> None:
        if holders := [x for x in self._replicas.buffer_holders if x not in merged]:
            buffers = [buffer for holder in holders for buffer in holder.buffers(recurse=False)]
            self._world.broadcast(buffers, source)

    def notice(self, written: Sequence[Tensor]) -> list[str]:
        """Given the weights that an audit saw written here: the names of those that now differ."""
        weights, ids = dict(self._replicas.master.model.named_parameters()), set(map(id, written))
        own = {name for name, weight in weights.items() if id(weight) in ids}
        names = sorted(own.union(*self._world.exchange("auditing", own)))
        sizes = [float(size_of([weights[name].detach()])) for name in names]
        everyones = self._world.exchange("comparing written weights", sizes)
        self._written.update(names)
        return [name for name, *each in zip(names, *everyones, strict=True) if len(set(each)) > 1]

    def share_weights(self, source: int) -> None:
        if self._written:
            weights = self._replicas.master.model.named_parameters()
            self._world.broadcast([x for name, x in weights if name in self._written], source)
