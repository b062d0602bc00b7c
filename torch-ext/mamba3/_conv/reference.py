"""The convolution one token at a time in float64. It shares no arithmetic with the paths tested against it."""

from typing import Any, Optional

import torch
from torch import Tensor

from .inputs import check_filter, check_sequences


def causal_conv1d_reference(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    return_final_states: bool = False,
    *,
    activation: Optional[str] = None,
    dilation: int = 1,
    cu_seqlens: Optional[Tensor] = None,
) -> Any:
    """Compute what `causal_conv1d_fn` computes, and return it in float64. Slow, and differentiable by autograd."""
    reach = check_filter(x, weight, bias, activation, dilation)
    check_sequences(x, reach, seq_idx, cu_seqlens, initial_states, return_final_states, None)
    x, (batch, channels, seqlen) = x.double(), x.shape
    bounds = [0, seqlen] if cu_seqlens is None else cu_seqlens.clamp(0, seqlen).tolist()
    outputs, finals = [x.new_zeros(batch, channels, 1)] * seqlen, []
    for index, (begin, end) in enumerate(zip(bounds, bounds[1:])):
        history = x.new_zeros(batch, channels, reach)
        if initial_states is not None:
            history = initial_states[index * batch : (index + 1) * batch].double()
        for t in range(begin, end):
            if seq_idx is not None and t > begin:
                history = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None], history, 0)
            window = torch.cat([history, x[:, :, t, None]], 2)
            out = (window[:, :, ::dilation] * weight.double()).sum(2) + (0 if bias is None else bias.double())
            out = out if activation is None else out * torch.sigmoid(out)
            outputs[t] = (out if seq_idx is None else torch.where(seq_idx[:, t, None] >= 0, out, 0))[:, :, None]
            history = window[:, :, 1:]
        finals.append(history)
    y = torch.cat([x[:, :, :0], *outputs], 2)
    return (y, torch.cat(finals)) if return_final_states else y
