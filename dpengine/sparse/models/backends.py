"""One interface to the layers of both back ends: the built-in one and MinkowskiEngine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.sparse import layers, minkowski, tensor

NAMES = ("builtin", "minkowski")


@dataclass(frozen=True)
class Backend:
    tensor: Callable[[Tensor, Tensor], Any]
    with_features: Callable[[Any, Tensor], Any]
    convolution: Callable[..., nn.Module]
    transposed: Callable[..., nn.Module]
    norm: Callable[..., nn.Module]
    relu: Callable[..., nn.Module]
    cat: Callable[..., Any]
    has_half_precision: bool


@cache
def get_backend(name: str) -> Backend:
    if name == "builtin":
        return Backend(
            tensor.SparseTensor,
            tensor.SparseTensor.with_features,
            layers.Convolution,
            layers.ConvolutionTranspose,
            layers.BatchNorm,
            layers.ReLU,
            tensor.cat,
            has_half_precision=True,
        )
    if name == "minkowski":
        me = minkowski.import_minkowski()
        return Backend(
            minkowski.sparse_tensor,
            lambda x, features: me.SparseTensor(
                features,
                coordinate_map_key=x.coordinate_map_key,
                coordinate_manager=x.coordinate_manager,
            ),
            partial(me.MinkowskiConvolution, dimension=3),
            partial(me.MinkowskiConvolutionTranspose, dimension=3),
            me.MinkowskiBatchNorm,
            me.MinkowskiReLU,
            me.cat,
            has_half_precision=False,
        )
    raise UsageError(f"backend must be one of {list(NAMES)}, not {name!r}.")
