"""Writing a model's weights alone, in torch's format or as safetensors."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpengine.atomic import replacing
from dpengine.errors import UsageError
from dpengine.parallel.replica.divergence import listed
from dpengine.training.checkpoint import checkpoint_file
from dpengine.training.checkpoint.weights import model_in, plain_key


def scored_weights(contents: dict[str, Any], averages: Iterable[str]) -> dict[str, Any]:
    """A checkpoint's weights as validation saw them. `averages` names the hooks that it applied."""
    weights = model_in(contents)
    for hook in averages:
        weights = with_averages(weights, contents["hooks"].get(hook, {}))
    return weights


def with_averages(weights: dict[str, Any], averages: Mapping[str, Tensor]) -> dict[str, Any]:
    """Replace weights by their averages, each in the dtype of its weight."""
    weights = copy.copy(weights)
    for name in weights.keys() & averages.keys():
        weights[name] = averages[name].to("cpu", weights[name].dtype)
    return weights


def write(path: Path, weights: dict[str, Any], plain_keys: bool) -> None:
    weights = checkpoint_file.on_host(_with_plain_keys(weights) if plain_keys else weights)
    if checkpoint_file.is_safetensors(path):
        _write_safetensors(path, weights)
    else:
        checkpoint_file.write(path, weights)


def _with_plain_keys(weights: dict[str, Any]) -> dict[str, Any]:
    renamed = OrderedDict((plain_key(name), value) for name, value in weights.items())
    for attribute, by_module in getattr(weights, "__dict__", {}).items():  # the modules' versions
        setattr(renamed, attribute, {plain_key(name): x for name, x in by_module.items()})
    return renamed


def _write_safetensors(path: Path, weights: dict[str, Any]) -> None:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import save_file
    except ImportError as error:
        raise UsageError(f"Writing {path} needs a package: pip install safetensors") from error
    if names := [name for name, x in weights.items() if not _is_dense(x)]:
        raise UsageError(
            f"safetensors holds only dense tensors, and not {listed(names)}. Export to a .pt file."
        )
    # The format has no ties, so each name gets its own copy, and a strict load finds them all.
    first_names = {id(x): name for name, x in reversed(weights.items())}
    tensors = {
        name: (x if first_names[id(x)] == name else x.clone()).contiguous()
        for name, x in weights.items()
    }
    with replacing(path, durable=True) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes files that only their owner can read
        try:
            save_file(tensors, partial, metadata={"format": "pt"})
        except (KeyError, SafetensorError) as error:
            if "os error" in str(error):
                raise OSError(str(error)) from error
            raise UsageError(
                f"safetensors can't hold these weights ({error}). Export to a .pt file."
            ) from error
        partial.chmod(mode)


def _is_dense(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout == torch.strided
    return is_strided and not (value.is_quantized or value.is_nested)
