"""The Lovász-softmax loss (Berman, Triki and Blaschko, CVPR 2018): a smooth 1 - mIoU."""

import torch
from torch import Tensor


def lovasz_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the classes that occur. Rows with a negative label are left out."""
    labelled = (labels >= 0).nonzero()[:, 0]
    labels, present = labels[labelled], labels[labelled].unique()
    chances = logits.index_select(0, labelled).float().softmax(dim=1).T.index_select(0, present)
    is_member = (labels == present[:, None]).float()
    errors, order = (is_member - chances).abs().sort(dim=1, descending=True)
    is_member = is_member.gather(1, order)
    # 1 - IoU, if the rows up to each were the mistakes. An error costs what its row adds to that.
    members = is_member.sum(dim=1, keepdim=True)
    lost = 1 - (members - is_member.cumsum(dim=1)) / (members + (1 - is_member).cumsum(dim=1))
    costs = torch.cat([lost[:, :1], lost[:, 1:] - lost[:, :-1]], dim=1)
    return torch.sum(errors * costs) / max(1, len(present))
