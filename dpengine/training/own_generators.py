"""The random generators that the model and the step hold, which no state dict includes."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dpengine.log import warn
from dpengine.parallel.batch.containers import map_leaves


class OwnGenerators:
    def __init__(self) -> None:
        self.generators: Sequence[Any] = ()
        self._loaded: list[Any] | None = None

    def use(self, generators: Sequence[Any]) -> None:
        """At the start of a `fit`. They take the states of any checkpoint that was loaded."""
        self.generators = [x for x in generators if not isinstance(x, random.SystemRandom)]
        loaded, self._loaded = self._loaded, None
        if loaded and [kind for kind, _ in loaded] != list(map(_kind, self.generators)):
            warn(
                "The model and the step hold other random generators than the checkpoint's did, so "
                "those are not restored, and the run may not continue exactly as it would have."
            )
        elif loaded:
            self.restore(loaded)

    def state_dict(self) -> list[Any]:
        return self._loaded or [(_kind(x), _state_of(x)) for x in self.generators]

    def load_state_dict(self, state: list[Any]) -> None:
        self._loaded = state

    def restore(self, states: list[Any]) -> None:
        for generator, (_, state) in zip(self.generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    return type(getattr(generator, "bit_generator", generator)).__name__


def _state_of(generator: Any) -> Any:
    """A generator's state, in types that a weights-only load accepts."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return map_leaves(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, state)
