"""The convolution in PyTorch, as a sum of shifted products, which neither autocast nor TF32 would round."""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    history: Optional[Tensor],
    seq_idx: Optional[Tensor],
    silu: bool,
    dilation: int,
) -> Tensor:
    real, width, seqlen = arithmetic_dtype(x.dtype), weight.shape[1], x.shape[2]
    reach = (width - 1) * dilation
    padded = (F.pad(x, (reach, 0)) if history is None else torch.cat([history, x], 2)).to(real)
    numbers = sees = None
    if seq_idx is not None:
        numbers = torch.cat([seq_idx[:, :1].repeat(1, reach), seq_idx], 1)[:, None]
        sees = live = seq_idx[:, None] >= 0

    y = padded.new_zeros(()) if bias is None else bias.to(real)[:, None]
    for tap in reversed(range(width)):
        tokens = slice(tap * dilation, tap * dilation + seqlen)
        shifted = padded[:, :, tokens]
        if numbers is not None and sees is not None:
            sees = sees & (numbers[:, :, tokens] == numbers[:, :, reach:])
            shifted = torch.where(sees, shifted, 0)
        y = y + weight[:, tap, None] * shifted
    y = F.silu(y) if silu else y
    return (y if seq_idx is None else torch.where(live, y, 0)).to(x.dtype)
