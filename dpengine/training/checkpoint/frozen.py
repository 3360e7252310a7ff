"""Leaving out of a checkpoint the frozen weights that the user's script builds anyway."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.device.checksum import checksum, works_on
from dpengine.parallel.replica.divergence import listed
from dpengine.training.checkpoint import checkpoint_file

FROZEN = "frozen"
"""In a checkpoint: for "model" and "criterion", the fingerprint of each tensor that is left out."""
_COPIES = "frozen_in_hooks"
"""In a checkpoint: for each hook, the dtype of each copy of such a tensor that is left out."""

# Bytes. Smaller buffers are always saved: a counter may change only later, and a return to this
# checkpoint would then need its value.
_LARGE_BUFFER = 2**18

Fingerprints = dict[str, str]


class FrozenWeights:
    """Knows which tensors have never been trainable, and still are as they were at the start.

    Fingerprints decide that, because version counters miss edits through `.data`, such as those
    of an averaged teacher.
    """

    def __init__(self, learner: nn.Module) -> None:
        self.are_left_out = False
        self._learner = learner
        self._at_start: dict[str, Fingerprints] | None = None

    def note_start(self) -> dict[str, Fingerprints]:
        """Call it before anything trains or loads the weights. Only the first call counts."""
        if self._at_start is None and self.are_left_out:
            self._at_start = {
                part: {name: fingerprint(x) for name, x in _candidates(module).items()}
                for part, module in self._learner.named_children()
            }
        return self._at_start or {}

    def left_out_of(self, contents: dict[str, Any]) -> dict[str, Any]:
        """Remove the frozen weights from a checkpoint's contents, which are still on devices."""
        if not self.are_left_out:
            return contents
        at_start, contents = self.note_start(), dict(contents)
        for part, known in at_start.items():
            tensors = _candidates(self._learner.get_submodule(part))
            frozen = {name: x for name, x in tensors.items() if not x.requires_grad}
            at_start[part] = {n: x for n, x in known.items() if _matches(frozen.get(n), x)}
        weights = {name: contents["model"][name] for name in at_start["model"]}
        copies = {hook: _copies_in(state, weights) for hook, state in contents["hooks"].items()}
        copies = {hook: dtypes for hook, dtypes in copies.items() if dtypes}
        for part, known in at_start.items():
            contents[part] = _without(contents[part], known)
        contents["hooks"] = contents["hooks"] | {
            hook: _without(contents["hooks"][hook], dtypes) for hook, dtypes in copies.items()
        }
        version = checkpoint_file.FORMAT_WITHOUT_FROZEN
        return contents | {"format_version": version, FROZEN: at_start, _COPIES: copies}

    def require_same(self, contents: dict[str, Any]) -> None:
        """Raise unless the model has the tensors that this checkpoint leaves out."""
        for part, own in self._own(contents).items():
            if names := differing(contents[FROZEN][part], own):
                raise UsageError(
                    f"The checkpoint leaves out the frozen weights, and this {part} has other "
                    f"values in {listed(names)}. Build it anew as the run first did, from the same "
                    "pretrained weights or the same seed."
                )

    def put_back_into(self, contents: dict[str, Any]) -> dict[str, Any]:
        """The whole checkpoint, with the model's own tensors for those that it leaves out."""
        if FROZEN not in contents:
            return contents
        contents, own = dict(contents), self._own(contents)
        for part, tensors in own.items():
            contents[part] = _with(contents[part], {n: tensors[n] for n in contents[FROZEN][part]})
        contents["hooks"] = hooks = dict(contents["hooks"])
        for hook in contents[_COPIES].keys() & hooks.keys():
            dtypes = contents[_COPIES][hook].items()
            copies = {name: own["model"][name].to(dtype, copy=True) for name, dtype in dtypes}
            hooks[hook] = _with(hooks[hook], copies)
        return contents

    def note_loading(self, contents: dict[str, Any]) -> None:
        """What an earlier part of the run had to save, the rest of it saves too."""
        self.note_start()
        if self.are_left_out and FROZEN in contents:
            self._at_start = {part: dict(contents[FROZEN][part]) for part in self._own(contents)}

    def _own(self, contents: dict[str, Any]) -> dict[str, dict[str, Any]]:
        parts = self._learner.named_children()
        return {name: part.state_dict() for name, part in parts if name in contents.get(FROZEN, ())}


def fingerprint(tensor: Tensor) -> str:
    """The same on every device. Only a checksum of the tensor is copied to the host."""
    sums = checksum(tensor if works_on(tensor.device) else tensor.cpu()).cpu().numpy().tobytes()
    kind = f"{tensor.dtype} {tuple(tensor.shape)}".encode()
    return hashlib.blake2b(kind + sums, digest_size=8).hexdigest()


def differing(fingerprints: Fingerprints, state_dict: Mapping[str, Any]) -> list[str]:
    return [name for name, x in fingerprints.items() if not _matches(state_dict.get(name), x)]


def _matches(value: Any, expected: str) -> bool:
    return _is_ordinary(value) and fingerprint(value) == expected


def _is_ordinary(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    return is_dense and type(value.data) is Tensor and value.device.type in ("cpu", "cuda")


def _candidates(module: nn.Module) -> dict[str, Tensor]:
    tensors = {name: x for name, x in module.state_dict(keep_vars=True).items() if _is_ordinary(x)}
    return {
        name: x
        for name, x in tensors.items()
        if isinstance(x, nn.Parameter) or x.nbytes >= _LARGE_BUFFER
    }


def _copies_in(state: Any, weights: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    """The entries of a hook's state that repeat a weight under its name, as an average does."""

    def is_copy(value: Any, weight: Tensor) -> bool:
        return _is_ordinary(value) and torch.equal(value, weight.to(value))

    entries = state.items() if isinstance(state, dict) else ()
    return {name: x.dtype for name, x in entries if name in weights and is_copy(x, weights[name])}


def _without(state: dict[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    state = copy.copy(state)  # keeps the modules' versions, which are an attribute of it
    for name in names:
        del state[name]
    return state


def _with(state: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    state = copy.copy(state)
    state.update(tensors)
    return state
