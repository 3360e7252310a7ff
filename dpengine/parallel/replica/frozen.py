"""Not sending frozen weights that the clones already have."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.parallel.device.checksum import checksum

_MIN_BYTES = 2**18  # a smaller bucket is cheaper to send than to check

_trains = attrgetter("requires_grad")


class FrozenBucket:
    """Tells whether a bucket of weights has changed since it was last sent.

    Version counters show most edits at once, but they miss those through `.data`. A checksum
    shows those too. It is read at the step's one wait, and if it differs, the step is repeated.
    """

    def __init__(self, sources: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self._sources, self._tensors = sources, [*sources, *copies]
        self._sent: Tensor | None = None
        self._present: Tensor | None = None
        self._versions: list[int] = []
        self.is_edited = False
        """Set once an edit through `.data` has been seen. The bucket is then always sent."""
        self.differs: Tensor | None = None
        """After `can_skip`, any flag on the device that says whether the checksum has changed."""
        self.was_skipped = False

    def can_skip(self, flat: Tensor | None, may_skip: bool) -> bool:
        """`flat` holds the weights' present values. Without it, nothing is compared."""
        self._present, self.differs = None, None
        if flat is not None and not self.is_edited and not any(map(_trains, self._sources)):
            self._present = checksum(flat)
            if self._sent is not None and self._versions == self._read_versions():
                self.differs = torch.ne(self._present, self._sent).any()
        self.was_skipped = may_skip and self.differs is not None
        return self.was_skipped

    def mark_as_sent(self) -> None:
        self._sent = self._present
        if self._sent is not None:
            self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        """Read the version counters, also of the copies, because forward may write those."""
        return list(map(compat.version, self._tensors))


def is_worth_watching(tensors: Sequence[Tensor]) -> bool:
    are_weights = all(isinstance(x, nn.Parameter) and not x.is_inference() for x in tensors)
    return are_weights and tensors[0].is_cuda and sum(x.nbytes for x in tensors) >= _MIN_BYTES
