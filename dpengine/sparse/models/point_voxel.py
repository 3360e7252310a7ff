"""A sparse UNet combined with a branch that processes every point.

The design follows FusionNet (Zhang et al., ECCV 2020) and SPVCNN (Tang et al., ECCV 2020).
"""

from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.sparse.kernels.indexing import select_rows
from dpengine.sparse.keys import distinct_rows
from dpengine.sparse.models.backends import get_backend
from dpengine.sparse.models.minkunet import MinkUNet, Plan
from dpengine.sparse.tensor import require_rows
from dpengine.sparse.voxels import pool, to_points

# The stages after which the branches meet, with their strides. Stage 0 is the stem.
_MEETINGS = {0: 1, 4: 16, 6: 4, 8: 1}


class PointVoxelNet(nn.Module):
    """A `MinkUNet` with a second branch for the points, which gives logits for each point.

    The points in one voxel can therefore get different classes. Train it on "point_labels". The
    design follows FusionNet (Zhang et al., ECCV 2020) and SPVCNN (Tang et al., ECCV 2020).

    The branches exchange features after the first convolution, after the encoder, halfway through
    the decoder and at the end. There, each voxel adds the mean of its points' features, and each
    point adds its voxel's features, without interpolation.

    Args:
        in_channels: The number of features of each voxel.
        point_channels: The number of features of each point. With `make_sample`, this is
            `in_channels + 3`.
        out_channels: The number of classes.
        plan: The depths and widths, as for `MinkUNet`.
        backend: "builtin" or "minkowski", as for `MinkUNet`.

    Raises:
        UsageError: The plan or the back end is unknown.

    Example:
        ```python
        import torch
        from dpengine import sparse

        batch = sparse.collate([sparse.make_sample(torch.rand(99, 3), torch.rand(99, 2), 0.02)])
        model = sparse.PointVoxelNet(2, point_channels=5, out_channels=19, plan="narrow")
        names = "features", "coordinates", "point_features", "point_voxel"
        assert model(*(batch[name] for name in names))["logits"].shape == (99, 19)
        ```
    """

    def __init__(
        self,
        in_channels: int,
        point_channels: int,
        out_channels: int,
        plan: str | Plan = "34C",
        backend: str = "builtin",
    ) -> None:
        super().__init__()
        self.point_channels = point_channels
        self.unet = MinkUNet(in_channels, out_channels, plan, backend)
        widths = [(self.unet.plan.stem_width, *self.unet.plan.widths)[n] for n in _MEETINGS]
        self.lifts = nn.ModuleDict(
            {
                str(stage): _layer(incoming, width)
                for stage, incoming, width in zip(
                    _MEETINGS, [point_channels, *widths[:-1]], widths, strict=True
                )
            }
        )
        self.head = nn.Sequential(
            _layer(widths[-1], widths[-1]), nn.Linear(widths[-1], out_channels, bias=False)
        )

    def forward(
        self, features: Tensor, coordinates: Tensor, point_features: Tensor, point_voxel: Tensor
    ) -> dict[str, Tensor]:
        """Compute the logits of each point. The arguments are fields of a batch from `collate`.

        Args:
            features: A tensor of shape (voxels, in_channels).
            coordinates: Integer rows of (cloud, x, y, z).
            point_features: A tensor of shape (points, point_channels).
            point_voxel: For each point, the row of its voxel, or -1 if the point was left out.

        Returns:
            A dict with each point's "logits", and its last "features". Both are zeros for a point
                that was left out.

        Raises:
            UsageError: The shapes do not match.
        """
        require_rows(features, coordinates)
        if point_features.shape != (len(point_voxel), self.point_channels):
            raise UsageError(
                f"{len(point_voxel)} points need point_features of shape ({len(point_voxel)}, "
                f"{self.point_channels}), not {tuple(point_features.shape)}."
            )
        layers = get_backend(self.unet.backend)
        kept = point_voxel >= 0
        points, voxel = point_features[kept], point_voxel[kept]
        rows = voxel

        def meet(stage: int, x: Any) -> Any:
            nonlocal points, rows
            if stage not in _MEETINGS:
                return x
            rows = _rows_in(x.C, coordinates, _MEETINGS[stage])[voxel]
            own = self.lifts[str(stage)](points)
            points = own + select_rows(x.F, rows)
            return layers.with_features(x, x.F + pool(own, rows, len(x.F)).to(x.F.dtype))

        voxel_logits = self.unet._run(self.unet._tensor(features, coordinates), meet).F
        logits = select_rows(voxel_logits, rows) + self.head(points)
        places = kept.cumsum(0) * kept - 1
        return {"logits": to_points(logits, places, 0), "features": to_points(points, places, 0)}


def _layer(in_channels: int, channels: int) -> nn.Module:
    linear = nn.Linear(in_channels, channels, bias=False)
    return nn.Sequential(linear, nn.BatchNorm1d(channels), nn.ReLU(inplace=True))


def _rows_in(level: Tensor, coordinates: Tensor, stride: int) -> Tensor:
    """For each of the finest `coordinates`, the row of `level` that contains it.

    By search, since the back ends order their coarser levels differently.
    """
    coordinates = coordinates.to(level)
    cells = torch.cat([coordinates[:, :1], coordinates[:, 1:] // stride * stride], dim=1)
    first, inverse = distinct_rows(torch.cat([level, cells]))
    return first[inverse[len(level) :]]
