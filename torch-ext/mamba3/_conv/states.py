"""The tokens at the two ends of each sequence, which are all that its states have to do with."""

from typing import Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.documents import sequence_bounds, take_rows


def continue_sequences(
    convolve: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    histories: Tensor,
    documents: Tensor,
    cu_seqlens: Tensor,
) -> Tensor:
    """Correct y, in which each packed sequence started from zeros, where it should have seen its history.

    Those first tokens go through `convolve(x, history, documents)` again, with a row for each sequence.
    """
    seqlen = x.shape[2]
    bounds = sequence_bounds(1, seqlen, cu_seqlens, x.device)
    positions = bounds[:-1, None] + torch.arange(histories.shape[2], device=x.device)
    is_own = positions < bounds[1:, None]
    numbers = take_rows(documents[0] + 1, positions, is_own) - 1
    heads = convolve(take_rows(x[0].mT, positions, is_own).mT, histories, numbers)
    # A scatter cannot skip rows, so there is a spare one.
    places = torch.where(is_own, positions, seqlen).flatten()
    return F.pad(y.mT, (0, 0, 0, 1)).index_copy(1, places, heads.mT.flatten(0, 1)[None])[:, :seqlen].mT


def final_states(
    x: Tensor, history: Optional[Tensor], reach: int, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]
) -> Tensor:
    """The last `reach` tokens of each row or packed sequence, with zeros for those of an earlier document."""
    seqlen = x.shape[2]
    if cu_seqlens is None:
        history = x.new_zeros(*x.shape[:2], reach) if history is None else history
        final = torch.cat([history, x[:, :, -reach:]], 2)[:, :, -reach:]
        if seq_idx is not None and seqlen > 0:
            numbers = torch.cat([seq_idx[:, :1].expand(-1, reach), seq_idx[:, -reach:]], 1)[:, -reach:]
            final = _last_document(final, numbers)
        return final.contiguous()

    bounds = sequence_bounds(1, seqlen, cu_seqlens, x.device)
    begins, ends = bounds[:-1, None], bounds[1:, None]
    positions = ends - reach + torch.arange(reach, device=x.device)
    is_own = positions >= begins
    final = take_rows(x[0].mT, positions, is_own).mT
    if history is not None:
        places = (positions - begins + reach).clamp(0, reach - 1)
        final = torch.where(is_own[:, None], final, history.gather(2, places[:, None].expand(history.shape)))
    if seq_idx is not None:
        final = _last_document(final, take_rows(seq_idx[0], positions.maximum(begins), ends > begins))
    return final.contiguous()


def _last_document(tokens: Tensor, numbers: Tensor) -> Tensor:
    strangers_after = (numbers != numbers[:, -1:]).flip(1).cumsum(1).flip(1)
    return torch.where(strangers_after[:, None] == 0, tokens, 0)
