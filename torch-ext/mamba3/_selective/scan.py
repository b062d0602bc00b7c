"""`selective_scan_fn`."""

from typing import Optional, Union

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .inputs import ScanInputs, prepare_scan, uses_kernels
from .operators import scan_in_torch, scan_on_kernels


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    delta_bias: Optional[Tensor] = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    path: Optional[str] = None,
) -> Union[Tensor, tuple[Tensor, Tensor]]:
    """Run Mamba-1 over whole sequences. Differentiable in every tensor, the states included.

    With dt = delta + delta_bias, each channel has h = exp(dt A) h + dt u B and y = (C . h + D u) silu(z).

    Args:
        u, delta, z: (batch, dim, L), of one dtype and with any strides.
        A: (dim, N), real, with N at most 256.
        B, C: each (batch, N, L), (batch, G, N, L) for G groups of channels, or a constant (dim, N).
        D, delta_bias: (dim,).
        delta_softplus: pass dt through a softplus.
        return_last_state: also return h after the last token, (batch, dim, N) in float32.
        initial_state: h before the first token, (batch, dim, N). Zero by default.
        seq_idx: (batch, L) integers. A new document starts from a zero state wherever they change.
        cu_seqlens: (n + 1,) bounds of n sequences packed along L, with a batch of 1. The initial and the last state
            then have a row for each sequence. Tokens outside the bounds have no effect, and their y is zero.
        path: force "portable" or "torch".

    Returns:
        y, or (y, last_state). y has the shape and dtype of u, and is channel-last if u is.
    """
    inputs = prepare_scan(ScanInputs(u, delta, A, B, C, D, z, delta_bias, initial_state), seq_idx, cu_seqlens)
    if cu_seqlens is not None and initial_state is not None:  # the kernels read these between tokens, in one type
        inputs = inputs._replace(initial_state=initial_state.to(arithmetic_dtype(u.dtype)))
    trains = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in inputs])  # noqa: C419
    trains = trains and not torch.jit.is_tracing()  # a trace must be the same with and without autograd
    run = scan_on_kernels if uses_kernels(u, path) else scan_in_torch
    y, last_state, _ = run(*inputs, bool(delta_softplus), trains, seq_idx, cu_seqlens)
    return (y, last_state) if return_last_state else y
