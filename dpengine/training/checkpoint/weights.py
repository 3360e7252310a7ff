"""Starting from weights alone, whoever saved them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.log import logger
from dpengine.parallel.replica.divergence import listed
from dpengine.training.checkpoint import checkpoint_file

_WRAPPERS = ("module.", "_orig_mod.")  # of DataParallel and DDP, and of torch.compile
_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


@dataclass(frozen=True)
class WeightsReport:
    loaded: list[str]
    missing: list[str]
    """In the model but not in the file. These and the `mismatched` keep their values."""
    unexpected: list[str]
    mismatched: list[str]
    """In both, with different shapes."""

    def __str__(self) -> str:
        problems = {
            "not in the file": self.missing,
            "not in the model": self.unexpected,
            "of another shape": self.mismatched,
        }
        lines = [f"  {what}: {listed(names)}" for what, names in problems.items() if names]
        return "\n".join([f"Loaded {len(self.loaded)} tensors", *lines])


def load_weights(
    model: nn.Module, source: str | os.PathLike[str] | Mapping[str, Any]
) -> WeightsReport:
    """Load what fits from a state dict or a checkpoint, for fine-tuning, and print what didn't.

    Prefixes that wrappers add, such as "module.", are matched to the model's.
    """
    own, saved = model.state_dict(), _state_dict_in(source)
    renamings = [
        {prefix + name: value for name, value in stripped.items()}
        for stripped in _unwrapped(saved)
        for prefix in ("", *_WRAPPERS)
    ]
    saved = max(renamings, key=lambda renamed: len(renamed.keys() & own.keys()))
    shared = [name for name in own if name in saved]
    mismatched = [name for name in shared if not _fits(saved[name], own[name])]
    loaded = [name for name in shared if name not in mismatched]
    if not loaded:
        raise UsageError(
            f"None of the weights fits the model. They are {listed(list(saved))}; the model has "
            f"{listed(list(own))}. Load them into the part that they are for, or rename them."
        )
    model.load_state_dict({name: saved[name] for name in loaded}, strict=False)
    missing, unexpected = [n for n in own if n not in saved], [n for n in saved if n not in own]
    report = WeightsReport(loaded, missing, unexpected, mismatched)
    logger.info(str(report))
    return report


def _state_dict_in(source: Any) -> dict[str, Any]:
    contents = source
    if not isinstance(source, Mapping):
        if not (path := Path(source).expanduser()).is_file():
            raise UsageError(f"There is no file {path}. Give a state dict's or a checkpoint's.")
        is_safetensors = path.suffix.lower() == ".safetensors"
        contents = _safetensors(path) if is_safetensors else checkpoint_file.load(path, str(path))
    if not isinstance(contents, Mapping):
        raise UsageError(f"{source} holds a {type(contents).__name__}, and not a state dict.")
    inner = (contents[key] for key in _USUAL_KEYS if isinstance(contents.get(key), Mapping))
    return {str(name): value for name, value in next(inner, contents).items()}


def _safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise UsageError(f"Reading {path} needs a package: pip install safetensors") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Use another file.") from error


def _unwrapped(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """As it is, and with one wrapper after another taken off while every key has it."""
    for prefix in _WRAPPERS:
        if saved and all(name.startswith(prefix) for name in saved):
            return [saved, *_unwrapped({n.removeprefix(prefix): x for n, x in saved.items()})]
    return [saved]


def _fits(saved: Any, own: Any) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(saved, Tensor) and saved.shape == own.shape
