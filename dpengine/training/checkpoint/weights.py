"""Starting from weights alone, whoever saved them."""

import copy
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.log import logger, warn
from dpengine.parallel.replica.divergence import listed
from dpengine.training.checkpoint import checkpoint_file, frozen

_WRAPPER = "module."  # of DataParallel and DDP
_COMPILED = "_orig_mod"  # the name under which torch.compile keeps a module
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
    """Load the weights that fit a model, and print which did not fit. Use it for fine-tuning.

    The keys may differ from the model's in the `module.` prefix of `DataParallel` and DDP, and in
    the `_orig_mod.` that `torch.compile` adds at any depth.

    Args:
        model: The model to load the weights into.
        source: A state dict or a checkpoint, or the path of a file with one, in torch's format or
            as `.safetensors`. In another program's checkpoint, the state dict may be under the
            key `"model"`, `"state_dict"` or `"model_state_dict"`.

    Returns:
        A report with four lists of keys. `loaded` lists the keys that were loaded. `missing` lists
            those that only the model has, and `unexpected` those that only the source has.
            `mismatched` lists those whose shapes differ. Missing and mismatched weights keep their
            values.

    Raises:
        UsageError: If the file is missing or holds no state dict, or if none of the weights fits.

    Example:
        ```python
        from torch import nn

        import dpengine as dp

        pretrained = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 10))
        model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3))  # with a new head
        report = dp.load_weights(model, pretrained.state_dict())
        assert report.mismatched == ["1.weight", "1.bias"]
        ```
    """
    own, (saved, left_out) = model.state_dict(), _weights_in(source)
    keys = _matching_keys([*saved, *left_out], own)
    saved, left_out = ({keys[name]: x for name, x in each.items()} for each in (saved, left_out))
    shared = [name for name in own if name in saved]
    mismatched = [name for name in shared if not _fits(saved[name], own[name])]
    loaded = [name for name in shared if name not in mismatched]
    if not loaded:
        raise UsageError(
            f"None of the weights fits the model. They are {listed(list(saved))}; the model has "
            f"{listed(list(own))}. Load them into the part that they are for, or rename them."
        )
    model.load_state_dict({name: saved[name] for name in loaded}, strict=False)
    if others := [name for name in frozen.differing(left_out, own) if name in own]:
        warn(
            "The checkpoint leaves out the frozen weights that it was trained with, and the model "
            f"has other values in {listed(others)}. Load the same pretrained weights too."
        )
    present = saved.keys() | (left_out.keys() - set(others))
    missing, unexpected = [n for n in own if n not in present], [n for n in saved if n not in own]
    report = WeightsReport(loaded, missing, unexpected, mismatched)
    logger.info(str(report))
    return report


def model_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights for inference: those of the optimizer's eval mode, if it has one."""
    weights: dict[str, Any] = copy.copy(checkpoint["model"])
    weights.update(checkpoint.get("evaluated_model") or {})
    return weights


def plain_key(key: str) -> str:
    """The key that a state dict would have if no module were compiled."""
    return ".".join(part for part in key.split(".") if part != _COMPILED)


def _weights_in(source: Any) -> tuple[dict[str, Any], frozen.Fingerprints]:
    """The state dict, and the fingerprints of any frozen weights that it leaves out."""
    contents = source
    if not isinstance(source, Mapping):
        if not (path := Path(source).expanduser()).is_file():
            raise UsageError(f"There is no file {path}. Give a state dict's or a checkpoint's.")
        # Earlier releases exported torch's format under any name.
        is_safetensors = checkpoint_file.is_safetensors(path) and not zipfile.is_zipfile(path)
        contents = _safetensors(path) if is_safetensors else checkpoint_file.load(path, str(path))
    if not isinstance(contents, Mapping):
        raise UsageError(f"{source} holds a {type(contents).__name__}, and not a state dict.")
    if "format_version" in contents and "identity" in contents:
        return model_in(contents), contents.get(frozen.FROZEN, {}).get("model", {})
    inner = (contents[key] for key in _USUAL_KEYS if isinstance(contents.get(key), Mapping))
    return {str(name): value for name, value in next(inner, contents).items()}, {}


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


def _matching_keys(saved: list[str], own: Mapping[str, Any]) -> dict[str, str]:
    """Map each saved key to the model's, adding or removing prefixes so that most keys match."""
    own_keys = {plain_key(name): name for name in own}
    choices = [
        [prefix + name for name in names]
        for names in _unwrapped(list(map(plain_key, saved)))
        for prefix in ("", _WRAPPER)
    ]
    best = max(choices, key=lambda names: len(own_keys.keys() & names))
    return {old: own_keys.get(new, new) for old, new in zip(saved, best, strict=True)}


def _unwrapped(names: list[str]) -> list[list[str]]:
    """The names as they are, and again after removing each wrapper prefix that all of them have."""
    if names and all(name.startswith(_WRAPPER) for name in names):
        return [names, *_unwrapped([name.removeprefix(_WRAPPER) for name in names])]
    return [names]


def _fits(saved: Any, own: Any) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(saved, Tensor) and saved.shape == own.shape
