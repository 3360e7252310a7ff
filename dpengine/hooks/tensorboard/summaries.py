"""Histograms, pictures, clouds and text as TensorBoard's messages."""

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from tensorboardX import summary
from tensorboardX.proto.summary_pb2 import Summary
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.training.optim.norm import stored_values

_LARGEST = 1e30  # TensorBoard keeps float32
_MOST_POINTS = 50_000
_GAP = 2  # pixels between the images of a grid


def histogram(tag: str, values: Any) -> Iterator[Any]:
    """A histogram of the finite values, if any. Of a sparse tensor, only stored values count."""
    values = torch.as_tensor(values).detach()
    values = stored_values(values).cpu()
    values = (values.abs() if values.is_complex() else values).double().flatten()
    array = values[values.isfinite()].clamp(-_LARGEST, _LARGEST).numpy()
    if array.size:
        margin = max(np.abs(array).max() * 1e-6, 1e-30)  # values may all be equal
        edges = np.linspace(array.min() - margin, array.max() + margin, 65)
        yield Summary(value=[Summary.Value(tag=tag, histo=summary.make_histogram(array, edges))])


def image(tag: str, picture: Any) -> Iterator[Any]:
    """A batch of images is shown as a grid."""
    pixels = _grid(list(map(_rgb, picture))) if _is_batch(picture) else _rgb(picture)
    height, width, _ = pixels.shape
    Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    message = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
    yield Summary(value=[Summary.Value(tag=tag, image=message)])


def points(tag: str, cloud: tuple[Any, Any]) -> Iterator[Any]:
    positions, colors = (None if x is None else torch.as_tensor(x).detach().cpu() for x in cloud)
    assert positions is not None
    if positions.shape[1:] != (3,) or (colors is not None and colors.shape != positions.shape):
        raise UsageError(f"Points and their colours have shape (n, 3), not {np.shape(cloud[0])}.")
    (kept,) = positions.isfinite().all(1).nonzero(as_tuple=True)
    if len(kept):
        kept = kept[:: -(-len(kept) // _MOST_POINTS)]
        shades = None if colors is None else _as_bytes(colors[kept])[None].numpy()
        vertices = positions[kept].float().numpy()
        yield summary.mesh(tag, vertices[None], shades, None, _scene(vertices))


def text(tag: str, content: str) -> Iterator[Any]:
    """Show text as a code block, so that Markdown and HTML are not rendered."""
    lines = str(content).encode(errors="backslashreplace").decode().splitlines()
    message = summary.text(tag, "\n".join(f"    {line}" for line in lines))
    message.value[0].tag = tag
    yield message


def hyperparameters(config: Mapping[str, Any], scores: list[str]) -> Iterator[Any]:
    # Before 2.6.4, tensorboardX takes the scores' names only as the keys of a dict.
    yield from summary.hparams(dict(_flattened(config)), dict.fromkeys(scores))


def _scene(vertices: NDArray[np.float32]) -> dict[str, Any]:
    """Points of two pixels at any scale, and a raised camera for a cloud that lies flat.

    TensorBoard's own camera looks along z with y up, and so sees such a cloud edge-on.
    """
    scene = {"material": {"cls": "PointsMaterial", "size": 2, "sizeAttenuation": False}}
    low, high = np.quantile(vertices.astype(np.float64), [0.05, 0.95], axis=0)  # without strays
    width, height, depth = high - low
    if height < 0.75 * depth:
        centre, size = (low + high) / 2, max(width, depth)
        # The view is a square taller than most screens, so the cloud is put in its upper half.
        target = centre + size * np.array([0, 0, 0.4])
        position = target + size * np.array([0, 1.1, 0.9])
        scene["camera"] = {
            "cls": "PerspectiveCamera",
            "fov": 50,
            "near": size / 100,
            "position": position.tolist(),
            "lookAt": target.tolist(),
        }
    return scene


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            # A number is stored as a float64, which would round a larger integer.
            is_number = isinstance(value, float | None) or (
                isinstance(value, int) and abs(value) <= 2**53
            )
            yield f"{prefix}{name}", value if is_number else str(value)


def _is_batch(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], Image.Image) or getattr(value[0], "ndim", 0) >= 2
    return getattr(value, "ndim", 0) == 4 and len(value) > 0


def _rgb(picture: Any) -> Tensor:
    """Convert an image to bytes of shape (H, W, 3)."""
    if isinstance(picture, Image.Image):
        if picture.mode.startswith("I;16"):  # converting would clip all but the darkest values
            picture = np.array(picture) / 65535
        else:
            picture = np.array(picture if picture.mode == "F" else picture.convert("RGB"))
    pixels = torch.as_tensor(picture).detach().cpu()
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] not in (1, 3):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.numel():
        raise UsageError(
            f"An image is (H, W), (3, H, W) or (H, W, 3), not {tuple(np.shape(picture))}. A batch "
            "is a list of images, (N, 3, H, W) or (N, 1, H, W)."
        )
    return _as_bytes(pixels).expand(-1, -1, 3)


def _grid(images: list[Tensor]) -> Tensor:
    """Arrange images in a nearly square grid of equal cells, with black lines between them."""
    height, width = (max(each.shape[axis] for each in images) + _GAP for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(images)))
    grid = images[0].new_zeros(math.ceil(len(images) / columns) * height, columns * width, 3)
    for index, each in enumerate(images):
        top, left = index // columns * height, index % columns * width
        grid[top : top + each.shape[0], left : left + each.shape[1]] = each
    return grid[:-_GAP, :-_GAP]


def _as_bytes(values: Tensor) -> Tensor:
    """Integers run from 0 to 255, and other numbers from 0 to 1."""
    if values.is_floating_point() or values.dtype == torch.bool:
        values = (values.float().nan_to_num() * 255).round()
    return values.clamp(0, 255).to(torch.uint8)
