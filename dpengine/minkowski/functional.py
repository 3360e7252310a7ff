"""`MinkowskiFunctional`: torch's functions, on the features of a sparse tensor or a field."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from dpengine.minkowski.missing import module_getattr
from dpengine.minkowski.rows import Rows

__getattr__ = module_getattr(__name__)


def _rowwise(name: str) -> Callable[..., Any]:
    def function(input: Rows, *args: Any, **kwargs: Any) -> Rows:
        return input.with_features(getattr(F, name)(input.features, *args, **kwargs))

    function.__name__ = function.__qualname__ = name  # pickle finds a function by its name
    return function


def _loss(name: str) -> Callable[..., Tensor]:
    def function(input: Rows, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = getattr(F, name)(input.features, target, *args, **kwargs)
        return loss

    function.__name__ = function.__qualname__ = name
    return function


alpha_dropout = _rowwise("alpha_dropout")
batch_norm = _rowwise("batch_norm")
celu = _rowwise("celu")
dropout = _rowwise("dropout")
elu = _rowwise("elu")
gelu = _rowwise("gelu")
glu = _rowwise("glu")
gumbel_softmax = _rowwise("gumbel_softmax")
hardshrink = _rowwise("hardshrink")
hardsigmoid = _rowwise("hardsigmoid")
hardswish = _rowwise("hardswish")
hardtanh = _rowwise("hardtanh")
leaky_relu = _rowwise("leaky_relu")
linear = _rowwise("linear")
log_softmax = _rowwise("log_softmax")
logsigmoid = _rowwise("logsigmoid")
normalize = _rowwise("normalize")
prelu = _rowwise("prelu")
relu = _rowwise("relu")
relu6 = _rowwise("relu6")
rrelu = _rowwise("rrelu")
selu = _rowwise("selu")
sigmoid = _rowwise("sigmoid")
silu = _rowwise("silu")
softmax = _rowwise("softmax")
softmin = _rowwise("softmin")
softplus = _rowwise("softplus")
softshrink = _rowwise("softshrink")
softsign = _rowwise("softsign")
tanh = _rowwise("tanh")
tanhshrink = _rowwise("tanhshrink")
threshold = _rowwise("threshold")

binary_cross_entropy = _loss("binary_cross_entropy")
binary_cross_entropy_with_logits = _loss("binary_cross_entropy_with_logits")
cross_entropy = _loss("cross_entropy")
hinge_embedding_loss = _loss("hinge_embedding_loss")
kl_div = _loss("kl_div")
l1_loss = _loss("l1_loss")
mse_loss = _loss("mse_loss")
multi_margin_loss = _loss("multi_margin_loss")
multilabel_margin_loss = _loss("multilabel_margin_loss")
multilabel_soft_margin_loss = _loss("multilabel_soft_margin_loss")
nll_loss = _loss("nll_loss")
poisson_nll_loss = _loss("poisson_nll_loss")
smooth_l1_loss = _loss("smooth_l1_loss")
soft_margin_loss = _loss("soft_margin_loss")
