"""Mamba-2 one token at a time in float64. It shares no arithmetic with the scan, which is tested against it."""

import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .inputs import check_arguments


def mamba_chunk_scan_reference(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: Optional[int],
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: Optional[torch.dtype] = None,
) -> Any:
    """Compute what `mamba_chunk_scan_combined` computes by the plain recurrence, and return it in float64.

    Slow, and differentiable by autograd. It reads `cu_seqlens` on the host.
    """
    check_arguments(
        x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, dt_limit, return_varlen_states, state_dtype
    )
    batch, seqlen, nheads, headdim = x.shape
    x, step = x.double(), dt.double() if dt_bias is None else dt.double() + dt_bias.double()
    step = (torch.logaddexp(step, torch.zeros_like(step)) if dt_softplus else step).clamp(*dt_limit)
    keys, queries = (vectors.double().repeat_interleave(nheads // B.shape[2], dim=2) for vectors in (B, C))
    decay = torch.exp(step * A.double())

    bounds = [0, seqlen] if cu_seqlens is None else cu_seqlens.clamp(0, seqlen).tolist()
    spans = [range(begin, end) for begin, end in zip(bounds, bounds[1:])]
    in_use = [index for index, span in enumerate(spans) if span] or [0]
    states = [x.new_zeros(batch, nheads, headdim, B.shape[3]) for _ in spans]
    if initial_states is not None and initial_states.shape[0] == batch:
        states[in_use[0]] = initial_states.double()
    elif initial_states is not None:
        states = list(initial_states.double().split(1))

    y = torch.zeros_like(x)
    for index, span in enumerate(spans):
        state = states[index]
        for t in span:
            if seq_idx is not None and t != span.start:
                state = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None], state, 0)
            memory = (step[:, t, :, None] * x[:, t])[..., None] * keys[:, t, :, None]
            state = decay[:, t, :, None, None] * state + memory
            out = (state * queries[:, t, :, None]).sum(-1)
            if D is not None:
                out = out + D.double().reshape(nheads, -1) * x[:, t]
            y[:, t] = out if z is None else out * z[:, t].double() * torch.sigmoid(z[:, t].double())
        states[index] = state

    results = [y]
    if return_final_states:
        results.append(states[in_use[-1]])
    if return_varlen_states:
        results.append(torch.cat(states))
    return y if len(results) == 1 else tuple(results)
