"""The checkpoint file: a versioned dict that `torch.load(weights_only=True)` reads."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dpengine.errors import UsageError
from dpengine.parallel.containers import map_leaves

FORMAT_VERSION = 1


def path_in(run_dir: Path, name: str) -> Path:
    """Where a run keeps its checkpoint called "last" or "best"."""
    return run_dir / "checkpoints" / f"{name}.pt"


def write(path: Path, contents: dict[str, Any]) -> None:
    """Replace `path` in one move, so that a failure or a kill leaves the old file whole."""
    contents = map_leaves(_portable, {"format_version": FORMAT_VERSION, **contents})
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if unreadable := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise UsageError(
                f"The checkpoint would hold {', '.join(unreadable)}, which can't be loaded "
                "safely. Keep state dicts to tensors, numbers, strings, lists and dicts, or "
                "allow the type with torch.serialization.add_safe_globals."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f'There is no checkpoint at {path}. Give a file, "last" or "best".')
    try:
        # On the CPU, so that the card that it was saved from is left alone.
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"{path} can't be read: it is damaged, or not a checkpoint. Use another one."
        ) from error
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise UsageError(
            f"{path} is not a dpengine checkpoint. For plain weights, use "
            "model.load_state_dict(torch.load(path))."
        )
    if contents["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {contents['format_version']}, and this dpengine reads up to "
            f"{FORMAT_VERSION}. Upgrade dpengine."
        )
    return contents


def _portable(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.cpu()
    # A schedule written with numpy makes learning rates that a weights-only load refuses.
    return leaf.item() if isinstance(leaf, np.generic) else leaf
