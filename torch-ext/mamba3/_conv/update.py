"""`causal_conv1d_update`: new tokens against a cache that moves on in place."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_is_tensor, check_range, check_tensor, check_untransformed, check_written
from .._core.device import kernel_parameters, kernels_serve
from .._core.documents import keep_where, put_rows, take_rows
from .._core.operators import in_place
from .._ops import add_op_namespace_prefix, ops
from .inputs import MAX_TOKENS, check_filter
from .sequences import empty_signal
from .torch_path import convolve

_update = in_place(ops.causal_conv_update.default)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    activation: Optional[str] = None,
    cache_seqlens: Optional[Tensor] = None,
    conv_state_indices: Optional[Tensor] = None,
    *,
    dilation: int = 1,
) -> Tensor:
    """Continue `causal_conv1d_fn` from `conv_state`, and append x to it. Nothing is recorded for autograd.

    Args:
        x: (B, C) or (B, C, L). y has the same shape.
        conv_state: (B, C, M), the last M tokens with the newest last. M is at least (W - 1) dilation.
        cache_seqlens: (B,). If given, the state is a ring, and token t goes to place (cache_seqlens + t) % M.
        conv_state_indices: (B,). The row of `conv_state` for each sequence. One outside it marks padding.
    """
    check_is_tensor("x", x)
    if x.dim() not in (2, 3):
        raise ValueError(f"x: expected shape (B, C) or (B, C, L), got {tuple(x.shape)}")
    tokens = x.unsqueeze(2) if x.dim() == 2 else x
    reach = check_filter(tokens, weight, bias, activation, dilation)
    batch, channels = x.shape[:2]
    check_tensor("conv_state", conv_state, (x.dtype, torch.float32), x.device)
    if conv_state.dim() != 3 or conv_state.shape[1] != channels:
        raise ValueError(f"conv_state: expected shape (B, C, M) with C = {channels}, got {tuple(conv_state.shape)}")
    check_range("conv_state", "a length M", conv_state.shape[2], reach, MAX_TOKENS)
    if conv_state_indices is None and conv_state.shape[0] != batch:
        raise ValueError(f"conv_state: expected {batch} rows, or `conv_state_indices`, got {conv_state.shape[0]}")
    for name, numbers in (("cache_seqlens", cache_seqlens), ("conv_state_indices", conv_state_indices)):
        if numbers is not None:
            check_tensor(name, numbers, INDEX_DTYPES, x.device, ("B,", (batch,)))
    check_written("conv_state", conv_state)
    check_untransformed("causal_conv1d_update", x, conv_state, weight, bias)

    with torch.no_grad():
        run = _update_in_torch
        if kernels_serve(x):
            run, (weight, bias) = _update, kernel_parameters(x.dtype, weight, bias)
        y = run(tokens, conv_state, weight, bias, activation is not None, cache_seqlens, conv_state_indices, dilation)
    return y.squeeze(2) if x.dim() == 2 else y


def _update_in_torch(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    silu: bool,
    positions: Optional[Tensor],
    slots: Optional[Tensor],
    dilation: int,
) -> Tensor:
    seqlen, length = x.shape[2], state.shape[2]
    slots = torch.arange(x.shape[0], device=x.device) if slots is None else slots
    is_real = (slots >= 0) & (slots < state.shape[0])
    rows = take_rows(state, slots, is_real)

    def rolled(tensor: Tensor, first: Tensor) -> Tensor:
        places = (first.long()[:, None, None] + torch.arange(length, device=x.device)) % length
        return tensor.gather(2, places.expand(tensor.shape))

    rows = rows if positions is None else rolled(rows, positions)
    y = convolve(x, weight, bias, rows[:, :, (1 - weight.shape[1]) * dilation :], None, silu, dilation)
    rows = torch.cat([rows, x], 2)[:, :, seqlen:]
    put_rows([state], slots, is_real, [rows if positions is None else rolled(rows, -seqlen - positions.long())])
    return empty_signal(x, True).copy_(keep_where(is_real, y))


@torch.library.register_fake(add_op_namespace_prefix("causal_conv_update"))
def _update_fake(x: Tensor, *rest: Any) -> Tensor:
    return empty_signal(x, True)
