"""The loss of next-token prediction, in which no token predicts across the end of its document."""

from typing import Any, Optional, Union

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import arithmetic_dtype, is_plain_linear
from .._core.documents import sequence_of
from .._loss import linear_cross_entropy

IGNORED = -100


def next_tokens(labels: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor], group: Any) -> Tensor:
    """The label that each token predicts. With a `group`, the last token of a slice predicts the next rank's first."""
    labels, seqlen = labels.long(), labels.shape[1]
    marks = torch.stack([labels, torch.zeros_like(labels) if seq_idx is None else seq_idx.long()])
    offset, following = (
        (0, marks.new_full((*marks.shape[:2], 1), IGNORED)) if group is None else _neighbours(marks, group)
    )
    targets, documents = torch.cat([marks, following], 2)[:, :, 1:]
    continues = documents == marks[1]
    if cu_seqlens is not None:
        positions = offset + torch.arange(seqlen + 1, device=labels.device)
        sequence, is_inside = sequence_of(positions, cu_seqlens.long().clamp_min(0))
        continues = continues & (sequence[1:] == sequence[:-1]) & is_inside[1:] & is_inside[:-1]
    return torch.where(continues, targets, IGNORED)


def _neighbours(marks: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """The number of tokens on the earlier ranks, and the marks of the first token on the later ones."""
    first = marks[:, :, :1].sum(2, keepdim=True)  # zeros for an empty slice
    own = torch.cat([first, torch.full_like(first[:1], marks.shape[2])])
    everyone, rank = [torch.empty_like(own) for _ in range(dist.get_world_size(group))], dist.get_rank(group)
    dist.all_gather(everyone, own, group=group)
    following = torch.full_like(first, IGNORED)
    for later in reversed(everyone[rank + 1 :]):
        following = torch.where(later[2] > 0, later[:2], following)
    return torch.stack(everyone)[:rank, 2, :1].sum(), following


def summed_loss(head: nn.Module, hidden: Tensor, targets: Tensor, logits: Optional[Tensor]) -> Tensor:
    """Fused with the head, unless the logits exist already or only the head's own code can compute them."""
    head_weight: Any = getattr(head, "weight", None)
    if logits is None and is_plain_linear(head):
        return linear_cross_entropy(hidden, head_weight, targets, IGNORED, "sum")
    scores = head(hidden) if logits is None else logits
    rows = scores.flatten(0, 1).to(arithmetic_dtype(scores.dtype))
    return F.cross_entropy(rows, targets.flatten(), ignore_index=IGNORED, reduction="sum")


def check_count(count: Union[Tensor, int], labels: Optional[Tensor]) -> None:
    if labels is None:
        raise ValueError("num_items_in_batch: it divides the loss, so expected labels beside it")
    if isinstance(count, Tensor):
        if count.numel() != 1:
            raise ValueError(f"num_items_in_batch: expected one number, got shape {tuple(count.shape)}")
    elif count < 0:
        raise ValueError(f"num_items_in_batch: expected a number that is at least 0, got {count}")


def mean_loss(total: Tensor, targets: Tensor, count: Union[Tensor, int, None], group: Any) -> Tensor:
    """With a `group`, every rank gets the whole sequence's mean, whose gradient is the average of the ranks'."""
    sums = torch.stack([total.detach().double(), (targets != IGNORED).sum().double()])
    if group is not None:
        dist.all_reduce(sums, group=group)
        total = (total - total.detach()) * dist.get_world_size(group) + sums[0].to(total.dtype)
    if count is None or isinstance(count, Tensor):
        return total / (sums[1] if count is None else count.reshape(())).to(total).clamp_min(1)
    return total / max(count, 1)
