"""The Lovász-softmax loss, a differentiable substitute for one minus the mean IoU.

It was published by Berman, Triki and Blaschko (CVPR 2018).
"""

import torch
from torch import Tensor


def lovasz_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the classes that occur. Rows with a negative label are left out."""
    labelled = (labels >= 0).nonzero()[:, 0]
    labels, present = labels[labelled], labels[labelled].unique()
    chances = logits.index_select(0, labelled).float().softmax(dim=1).T.index_select(0, present)
    is_member = labels == present[:, None]
    errors, order = (is_member.float() - chances).abs().sort(dim=1, descending=True)
    # Counted in integers, because torch has no deterministic cumsum of floats on a GPU.
    found = is_member.gather(1, order).cumsum(dim=1, dtype=torch.int32)
    others = torch.arange(1, len(labels) + 1, dtype=torch.int32, device=labels.device) - found
    # 1 - IoU, if the rows up to each were the mistakes. An error costs what its row adds to that.
    members = found[:, -1:]
    lost = 1 - (members - found).float() / (members + others)
    costs = torch.cat([lost[:, :1], lost[:, 1:] - lost[:, :-1]], dim=1)
    return torch.sum(errors * costs) / max(1, len(present))
