"""MinkUNet (Choy, Gwak and Savarese, CVPR 2019), with MinkowskiEngine's parameter names."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.device.current import current_device
from dpengine.sparse.kernels.indexing import select_rows
from dpengine.sparse.models.backends import Backend, get_backend
from dpengine.sparse.ops.interpolation import upsample
from dpengine.sparse.prebuilt import tensor_with_maps
from dpengine.sparse.pyramid import MapKey
from dpengine.sparse.tensor import SparseTensor, require_rows


@dataclass(frozen=True)
class Plan:
    """The depth and the width of each stage of a `MinkUNet`.

    Args:
        blocks: The number of residual blocks in each of the eight stages: first the encoder's four,
            and then the decoder's four.
        widths: The number of channels in each of those stages.
        stem_width: The number of channels of the first convolution.
        stem_size: The kernel size of the first convolution.

    Raises:
        UsageError: `blocks` or `widths` is not eight numbers above 0.
    """

    blocks: tuple[int, ...]
    widths: tuple[int, ...]
    stem_width: int = 32
    stem_size: int = 5

    def __post_init__(self) -> None:
        if len(self.blocks) != 8 or len(self.widths) != 8 or min(*self.blocks, *self.widths) < 1:
            raise UsageError(f"A Plan needs eight block counts and widths above zero: {self}.")


PLANS = {
    "narrow": Plan((1,) * 8, (16, 32, 48, 64, 48, 32, 32, 24), stem_width=16, stem_size=3),
    "14A": Plan((1,) * 8, (32, 64, 128, 256, 128, 128, 96, 96)),
    "18A": Plan((2,) * 8, (32, 64, 128, 256, 128, 128, 96, 96)),
    "34C": Plan((2, 3, 4, 6, 2, 2, 2, 2), (32, 64, 128, 256, 256, 128, 96, 96)),
}

COARSEST_STRIDE = 16
"""That of the lowest level, in voxels."""

_ENCODER = [(f"conv{n}p{2 ** (n - 1)}s2", f"bn{n}", f"block{n}") for n in range(1, 5)]
_DECODER = [(f"convtr{n}p{2 ** (8 - n)}s2", f"bntr{n}", f"block{n + 1}") for n in range(4, 8)]
_MAPS = [
    *(MapKey(stride, stride, 3, 1) for stride in (1, 2, 4, 8, 16)),
    *(MapKey(stride, 2 * stride, 2, 1) for stride in (1, 2, 4, 8)),
]
"""Those of all layers but the stem."""
_COARSE_OUTPUTS = {4: COARSEST_STRIDE, 6: 4}
"""The stages that the multi-scale head reads besides the last, with their strides."""


class MinkUNet(nn.Module):
    """A sparse residual UNet, which gives logits for each voxel.

    It is the network of Choy, Gwak and Savarese (CVPR 2019), and halves the resolution four times.
    Its parameters have MinkowskiEngine's names, so state dicts load in both directions.

    Args:
        in_channels: The number of features of each voxel.
        out_channels: The number of classes.
        plan: The depths and widths: "14A", "18A", "34C" or a `Plan`. For CPUs there is also
            "narrow", with 16 to 64 channels.
        backend: "builtin" for the layers of `dpengine.sparse`, or "minkowski" for those of the real
            MinkowskiEngine. State dicts are the same on both.
        multi_scale: Classify each voxel from the features at strides 16, 4 and 1 together, as
            mmdetection3d's "MinkUNet v2" does. The coarser ones are interpolated trilinearly. This
            can't be captured as a CUDA graph.

    Raises:
        UsageError: The plan or the back end is unknown, or MinkowskiEngine can't be imported.

    Example:
        ```python
        import torch
        from dpengine import sparse

        batch = sparse.collate([sparse.make_sample(torch.rand(99, 3), torch.rand(99, 4), 0.02)])
        model = sparse.MinkUNet(in_channels=4, out_channels=19, plan="narrow")
        logits = model(batch["features"], batch["coordinates"])
        assert sparse.to_points(logits, batch["point_voxel"]).shape == (99, 19)
        ```
    """

    multi_scale = False  # for models that were pickled without the attribute

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        plan: str | Plan = "34C",
        backend: str = "builtin",
        *,
        multi_scale: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(plan, Plan):
            if plan not in PLANS:
                raise UsageError(f"plan must be one of {list(PLANS)} or a Plan, not {plan!r}.")
            plan = PLANS[plan]
        self.plan, self.backend, self.multi_scale = plan, backend, multi_scale
        layers = get_backend(backend)
        self.relu = layers.relu(inplace=True)
        self.conv0p1s1 = layers.convolution(in_channels, plan.stem_width, plan.stem_size)
        self.bn0 = layers.norm(plan.stem_width)

        channels, skips = plan.stem_width, []
        for names, blocks, width in zip(_ENCODER + _DECODER, plan.blocks, plan.widths, strict=True):
            if names in _ENCODER:
                skips.append(channels)
                resample = layers.convolution(channels, channels, 2, stride=2)
                norm = layers.norm(channels)
            else:
                resample, norm = layers.transposed(channels, width, 2, stride=2), layers.norm(width)
                channels = width + skips.pop()
            inputs = [channels] + [width] * (blocks - 1)
            stage = nn.Sequential(*(_Block(layers, incoming, width) for incoming in inputs))
            for name, module in zip(names, (resample, norm, stage), strict=True):
                self.add_module(name, module)
            channels = width
        self.final = layers.convolution(channels, out_channels, 1, bias=True)
        if multi_scale:
            self.coarse_heads = nn.ModuleList(
                nn.Linear(plan.widths[stage - 1], out_channels, bias=False)
                for stage in _COARSE_OUTPUTS
            )

    def forward(self, features: Any, coordinates: Tensor | None = None) -> Any:
        """Compute the logits of each voxel.

        Args:
            features: A tensor of shape (voxels, in_channels), or a sparse tensor of the back end.
            coordinates: Integer rows of (cloud, x, y, z). Leave them out with a sparse tensor.

        Returns:
            A row of logits for each given row, duplicates included. For a sparse tensor, the result
                is a sparse tensor.

        Raises:
            UsageError: The coordinates are missing, or do not match the features.
        """
        if coordinates is None:
            if isinstance(features, Tensor):
                raise UsageError("MinkUNet takes (features, coordinates), or one sparse tensor.")
            return self._run(features)
        require_rows(features, coordinates)
        x = self._tensor(features, coordinates)
        output = self._run(x).F
        if len(output) == len(features):
            return output
        return select_rows(output, x.inverse_mapping.long())

    def _tensor(self, features: Tensor, coordinates: Tensor) -> Any:
        if self.backend != "builtin":
            return get_backend(self.backend).tensor(features, coordinates)
        keys = dict.fromkeys([MapKey(1, 1, self.plan.stem_size, 1), *_MAPS])
        return tensor_with_maps(features, coordinates, list(keys))

    def _run(self, x: Any, after: Callable[[int, Any], Any] = lambda stage, x: x) -> Any:
        """`after` may change the output of the stem, which is stage 0, and of stages 1 to 8."""
        layers = get_backend(self.backend)
        full_precision = torch.autocast(x.F.device.type, enabled=False)
        with (
            current_device(x.F.device),  # MinkowskiEngine launches its kernels on the current one
            nullcontext() if layers.has_half_precision else full_precision,
        ):
            x = after(0, self.relu(self.bn0(self.conv0p1s1(x))))
            skips = []
            for number, names in enumerate(_ENCODER, 1):
                down, norm, stage = map(self.get_submodule, names)
                skips.append(x)
                x = after(number, stage(self.relu(norm(down(x)))))
            outputs = {4: x}
            for number, names in enumerate(_DECODER, 5):
                up, norm, stage = map(self.get_submodule, names)
                x = after(number, stage(layers.cat(self.relu(norm(up(x))), skips.pop())))
                if number in _COARSE_OUTPUTS:
                    outputs[number] = x
            x = self.final(x)
            return self._with_coarse_logits(x, outputs) if self.multi_scale else x

    def _with_coarse_logits(self, x: Any, outputs: dict[int, Any]) -> Any:
        """The published head interpolates the features, joins them, and applies one linear layer.

        Interpolation is linear too, so classifying first gives the same with far fewer channels.
        """
        logits = x.F
        for (stage, stride), head in zip(_COARSE_OUTPUTS.items(), self.coarse_heads, strict=True):
            coarse = outputs[stage]
            if not isinstance(coarse, SparseTensor):
                coarse = SparseTensor(coarse.F, coarse.C, stride)
            logits = logits + upsample(head(coarse.F), coarse.grid, x.C)
        return get_backend(self.backend).with_features(x, logits)


class _Block(nn.Module):
    def __init__(self, layers: Backend, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv1 = layers.convolution(in_channels, channels, 3)
        self.norm1 = layers.norm(channels)
        self.conv2 = layers.convolution(channels, channels, 3)
        self.norm2 = layers.norm(channels)
        self.relu = layers.relu(inplace=True)
        self.downsample = None
        if in_channels != channels:
            self.downsample = nn.Sequential(
                layers.convolution(in_channels, channels, 1), layers.norm(channels)
            )

    def forward(self, x: Any) -> Any:
        residual = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        residual += x if self.downsample is None else self.downsample(x)
        return self.relu(residual)
