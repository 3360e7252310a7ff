"""Finding a model's BatchNorm layers, and stepping into their forward for a while."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from dpengine import _torch_compat as compat


class Layer(NamedTuple):
    name: str
    copies: Sequence[Any]
    """The layer in each replica."""
    asks_for_sync: bool

    @property
    def master(self) -> Any:
        return self.copies[0]

    @property
    def uses_batch_statistics(self) -> bool:
        return bool(self.master.training or self.master.running_mean is None)

    @property
    def tracks_statistics(self) -> bool:
        master = self.master
        return master.training and master.track_running_stats and master.running_mean is not None


def layers_of(replicas: Sequence[nn.Module], others: Iterable[Sequence[Any]] = ()) -> list[Layer]:
    """In the order of their definition. The sparse back ends' layers each hold one of torch's.

    `others` lists each replica's copy of more modules, such as those kept in plain lists.
    """
    layers = {
        module: Layer(
            name, [each.get_submodule(name) for each in replicas], _asks(replicas[0], name)
        )
        for name, module in replicas[0].named_modules()
        if isinstance(module, compat.BatchNorm)
    }
    for copies in others:
        if isinstance(module := copies[0], compat.BatchNorm) and module not in layers:
            layers[module] = Layer(repr(module), copies, isinstance(module, nn.SyncBatchNorm))
    return list(layers.values())


def _asks(model: nn.Module, name: str) -> bool:
    # MinkowskiEngine's conversion leaves a plain layer inside its synced one.
    holder = type(model.get_submodule(name.rpartition(".")[0])).__name__
    return isinstance(model.get_submodule(name), nn.SyncBatchNorm) or holder.endswith(
        "SyncBatchNorm"
    )
