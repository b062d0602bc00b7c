"""A batch under an `attention_mask`, as one row of packed sequences with the padding gathered behind them.

The layers leave tokens past the last bound alone. So padding changes no other token and no cache, wherever it stands.
"""

from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_is_tensor
from .._core.documents import keep_where, sequence_bounds


class Unpadded(NamedTuple):
    shape: tuple[int, int]
    cu_seqlens: Tensor
    places: Tensor  # (B * S,): where each token is in the packed row
    sources: Tensor  # (B * S,): which token each place holds
    is_real: Tensor  # (1, B * S), in the packed row

    def pack(self, x: Optional[Tensor]) -> Any:
        """From (B, S, ...) to (1, B * S, ...), with zeros for the padding."""
        return None if x is None else keep_where(self.is_real, x.flatten(0, 1).index_select(0, self.sources)[None])

    def unpack(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.places).unflatten(0, self.shape)


def unpad(
    mask: Tensor, shape: tuple[int, int], device: torch.device, cu_seqlens: Optional[Tensor], is_continued: bool
) -> Unpadded:
    """In a continued call the mask may begin with the cached tokens, as it does in transformers."""
    check_is_tensor("attention_mask", mask)
    batch, seqlen = shape
    fits = mask.dim() == 2 and (mask.shape[1] >= seqlen if is_continued else mask.shape[1] == seqlen)
    if not fits or mask.shape[0] != batch:
        raise ValueError(f"attention_mask: expected shape (B, S) = {shape}, got {tuple(mask.shape)}")
    is_kept = mask[:, mask.shape[1] - seqlen :].to(device).flatten() != 0
    every = torch.arange(batch * seqlen, device=device)
    kept_before = F.pad(is_kept.cumsum(0), (1, 0))
    places = torch.where(is_kept, kept_before[:-1], kept_before[-1:] + every - kept_before[:-1])
    bounds = kept_before.index_select(0, sequence_bounds(batch, seqlen, cu_seqlens, device))
    return Unpadded(shape, bounds, places, every.scatter(0, places, every), (every < kept_before[-1:])[None])
