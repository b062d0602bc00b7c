"""A dilated convolution, as a plain one over each of the interleaved signals that it never mixes."""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import check_filter, check_sequences
from .sequences import causal_conv1d_fn


def dilated_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    seq_idx: Optional[Tensor],
    activation: Optional[str],
    dilation: int,
) -> Tensor:
    """`causal_conv1d_fn` with its taps `dilation` tokens apart."""
    if not isinstance(dilation, int) or dilation < 1:
        raise ValueError(f"dilation: expected a positive integer, got {dilation!r}")
    check_filter(x, weight, bias, activation)
    check_sequences(x, weight.shape[1], seq_idx, None, False, None)
    batch, seqlen = x.shape[0], x.shape[2]

    def dealt(tokens: Tensor) -> Tensor:
        """(B, L, C) to (B dilation, L / dilation, C): every dilation-th token in a row of its own."""
        padded = F.pad(tokens, (0, 0, 0, -seqlen % dilation))
        return padded.unflatten(1, (padded.shape[1] // dilation, dilation)).transpose(1, 2).flatten(0, 1)

    if seq_idx is not None:
        # Numbered afresh, since a tap can step over a short document to an earlier one with the same number.
        changes = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
        seq_idx = dealt(torch.where(seq_idx >= 0, changes.cumsum(1), -1).unsqueeze(2)).squeeze(2)
    y = causal_conv1d_fn(dealt(x.mT).mT, weight, bias, seq_idx, activation=activation).mT
    return y.unflatten(0, (batch, dilation)).transpose(1, 2).flatten(1, 2)[:, :seqlen].mT
