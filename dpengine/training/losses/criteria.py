"""What torch's own criteria average over."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpengine.training.losses.quantity import Mean, Number, Quantity, Sum

_BY_TARGET: dict[Any, Any] = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
_BY_ROW: dict[Any, Any] = {
    nn.MultiMarginLoss: F.multi_margin_loss,
    nn.MultiLabelMarginLoss: F.multilabel_margin_loss,
}
_BY_ELEMENT: dict[Any, Any] = {
    nn.L1Loss: F.l1_loss,
    nn.MSELoss: F.mse_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.KLDivLoss: F.kl_div,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
    nn.MultiLabelSoftMarginLoss: F.multilabel_soft_margin_loss,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
}
_FUNCTIONS = _BY_TARGET | _BY_ROW | _BY_ELEMENT


def counted(criterion: Callable[..., Any], output: Any, target: Any) -> Quantity | Tensor:
    """Call a criterion, and attach the count that it divided by. `loss=` does the same.

    For cross-entropy, for example, the count is the number of targets that are not ignored, or
    the sum of their class weights.

    Args:
        criterion: One of torch's criteria that take two arguments. It may be a module, a subclass
            of one, a function, or a `functools.partial` of such a function.
        output: The model's output, which is the criterion's first argument.
        target: The criterion's second argument.

    Returns:
        A `dp.Mean`, or a `dp.Sum` if the criterion has `reduction="sum"`. The result of any other
            criterion, such as your own function, is returned as it is and has no count.

    Example:
        ```python
        import torch
        from torch.nn import functional as F

        import dpengine as dp

        labels = torch.tensor([0, 2, -100, 1])  # cross-entropy ignores the label -100
        print(dp.counted(F.cross_entropy, torch.randn(4, 3), labels))  # a Mean with a count of 3
        ```
    """
    value: Tensor = criterion(output, target)
    function, options = _identify(criterion)
    if function is None or not isinstance(value, Tensor) or value.ndim:
        return value
    if options.get("reduction") == "sum":
        return Sum(value)
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return value
    return Mean(value, _count(function, options, output, target))


def _identify(criterion: Any) -> tuple[Any, dict[str, Any]]:
    for cls in type(criterion).__mro__:
        if cls in _FUNCTIONS:
            names = ("reduction", "ignore_index", "weight")
            options = {name: getattr(criterion, name) for name in names if hasattr(criterion, name)}
            return _FUNCTIONS[cls], options
    options = {}
    if isinstance(criterion, partial):
        criterion, options = criterion.func, criterion.keywords
    return (criterion if criterion in _FUNCTIONS.values() else None), options


def _count(function: Any, options: dict[str, Any], output: Tensor, target: Tensor) -> Number:
    if options.get("reduction") == "batchmean" or function in _BY_ROW.values():
        return len(output) if output.ndim > 1 or function is F.kl_div else 1
    if function in _BY_ELEMENT.values():
        return max(output.numel(), target.numel())
    if target.is_floating_point():  # class probabilities
        return output.numel() // output.shape[min(1, output.ndim - 1)]
    valid: Tensor = target != options.get("ignore_index", -100)
    weight: Tensor | None = options.get("weight")
    if weight is None:
        return valid.sum()
    # Masking by indexing would wait for the device.
    weights = weight[target.long() * valid] * valid
    return weights.sum(dtype=torch.promote_types(weight.dtype, torch.float32))
