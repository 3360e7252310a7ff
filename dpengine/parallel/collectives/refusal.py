"""A stand-in for the collectives, in a pass whose replicas can't wait for each other."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from torch import Tensor

from dpengine.parallel.collectives.tensors import Operation
from dpengine.parallel.threads.rendezvous import Member


class Refusal(NamedTuple):
    error: Callable[[str], Exception]
    """Makes the error that a call raises, from the reason."""

    def collect(self, here: Member, operation: Operation, tensor: Tensor, site: str) -> NoReturn:
        raise self.error(f"{operation} is a collective, at {site}")
