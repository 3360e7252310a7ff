"""The checkpoint file: a versioned dict that `torch.load(weights_only=True)` reads."""

import copy
import io
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from pickle import PicklingError
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.atomic import replacing
from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import entries, map_leaves, rebuild

FORMAT_VERSION = 1
FORMAT_WITHOUT_FROZEN = 2
"""Only files that leave weights out have it, so that older releases still read the others."""

_ADVICE = "Keep state dicts to tensors, numbers, strings, lists and dicts"
_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes})


class DamagedError(UsageError):
    """The file is truncated or corrupted, so an older one is worth trying."""


def on_host(contents: Any) -> Any:
    """A copy in host memory that later steps don't change. Tied weights stay tied."""
    return _copied(contents, {})


def _copied(value: Any, copies: dict[object, Tensor]) -> Any:
    if isinstance(value, Tensor):
        if (key := _identity(value)) not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]
    if _CONSTANTS.issuperset(map(type, value if type(value) is tuple else [value])):
        return value
    if (inner := entries(value)) is not None:
        return rebuild(value, {name: _copied(item, copies) for name, item in inner.items()})
    # A schedule written with numpy makes learning rates that a weights-only load refuses.
    if isinstance(value, np.generic):
        return value.item()
    try:
        return copy.deepcopy(value)
    except TypeError:  # such as an open file, which saving will refuse with a better message
        return value


def write(path: Path, contents: Any) -> None:
    """Write what `on_host` returned. A failure or a kill leaves an earlier file whole."""
    if is_safetensors(path):
        raise UsageError(
            f"A checkpoint holds more than tensors, so it can't be saved as {path.name}. End its "
            "name with .pt, or write the weights alone with engine.export(path)."
        )
    with replacing(path, durable=True) as partial:
        with partial.open("wb") as file:
            _save(contents, file)
        _require_safe(partial)


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def require_savable(contents: Any) -> None:
    """Raise what `write` would, apart from errors of the disk. It leaves the large tensors out."""
    file = io.BytesIO()
    _save(map_leaves(lambda leaf: None if type(leaf) is Tensor else leaf, contents), file)
    file.seek(0)
    _require_safe(file)


def savable_part(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents without any state of hooks, the loader or schedulers that can't be saved."""

    def can_save(value: Any) -> bool:
        with suppress(UsageError):
            require_savable(value)
            return True
        return False

    contents["hooks"] = {name: x for name, x in contents["hooks"].items() if can_save(x)}
    if not can_save(contents["data"]):
        contents["data"]["loader"]["state"] = None
    for update in contents.get("updates", {None: contents}).values():
        if not can_save(update["optimization"]["schedulers"]):
            update["optimization"]["schedulers"] = []
    return contents


def duplicate(source: Path, path: Path, link: bool = False) -> None:
    """Copy a file as safely as `write` writes one. A `link` takes no room, where links exist."""
    with replacing(path, durable=True) as partial:
        if link:
            with suppress(OSError):
                partial.hardlink_to(source)
        if not partial.exists():
            shutil.copyfile(source, partial)


def load(path: Path, name: str) -> Any:
    """Any file of torch's, on the CPU, so that the card that it was saved from is left alone."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"{name} can't be read: it is damaged, or holds more than tensors and plain values. "
            "Use another file."
        ) from error


def read(path: Path, name: str) -> dict[str, Any]:
    """`name` is what messages call the file."""
    with path.open("rb") as file:
        if not _is_whole(file):
            if is_safetensors(path):
                raise UsageError(f"{name} holds weights alone. Use dp.load_weights(model, path).")
            raise DamagedError(f"{name} is damaged, or not a checkpoint. Use another one.")
    contents = load(path, name)
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise UsageError(
            f"{name} is not a dpengine checkpoint. For plain weights, use "
            "dp.load_weights(model, path)."
        )
    if contents["format_version"] > FORMAT_WITHOUT_FROZEN:
        raise UsageError(
            f"{name} has format {contents['format_version']}, and this dpengine reads up to "
            f"{FORMAT_WITHOUT_FROZEN}. Upgrade dpengine."
        )
    return contents


def _require_safe(file: Path | IO[bytes]) -> None:
    if unreadable := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise UsageError(
            f"The checkpoint would hold {', '.join(unreadable)}, which can't be loaded safely. "
            f"{_ADVICE}, or allow the type with torch.serialization.add_safe_globals."
        )


def _identity(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        return id(tensor)
    place = (compat.storage_address(tensor), tensor.storage_offset())
    return *place, tensor.shape, tensor.stride(), tensor.dtype


def _is_whole(file: IO[bytes]) -> bool:
    """torch stores checksums, but doesn't look at them."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not torch.serialization.get_crc32_options() or archive.testzip() is None
    except Exception:
        return False


def _save(contents: Any, file: IO[bytes]) -> None:
    try:
        torch.save(contents, file)
    except RuntimeError as error:  # closing the archive fails too, and hides a full disk
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    except (PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"The checkpoint can't be saved ({error}). {_ADVICE}.") from error
