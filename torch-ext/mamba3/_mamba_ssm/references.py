"""The `*_ref` functions of Mamba-1, Mamba-2 and the convolution, with the official dtypes of their results."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._combined import mamba_inner_fn
from .._conv.inputs import check_filter, check_sequences
from .._conv.states import final_states
from .._conv.torch_path import convolve
from .._core.checks import arithmetic_dtype
from .._mamba2 import mamba_chunk_scan_reference
from .._selective import selective_scan_reference, selective_state_update_reference


def _wide(*tensors: Optional[Tensor]) -> list[Any]:
    """In float64, because these functions take any mix of dtypes. What is complex stays so, to be refused."""
    return [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in tensors]


def selective_scan_ref(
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
) -> Any:
    """`selective_scan_fn`, token by token."""
    tensors = _wide(u, delta, A, B, C, D, z, delta_bias)
    y, state = selective_scan_reference(*tensors, delta_softplus=delta_softplus, return_last_state=True)  # type: ignore[misc]
    return (y.to(u.dtype), state.to(arithmetic_dtype(u.dtype))) if return_last_state else y.to(u.dtype)


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`selective_state_update` in plain PyTorch."""
    return selective_state_update_reference(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus).to(x.dtype)


def mamba_inner_ref(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Optional[Tensor],
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Optional[Tensor],
    A: Tensor,
    B: Optional[Tensor] = None,
    C: Optional[Tensor] = None,
    D: Optional[Tensor] = None,
    delta_bias: Optional[Tensor] = None,
    B_proj_bias: Optional[Tensor] = None,
    C_proj_bias: Optional[Tensor] = None,
    delta_softplus: bool = True,
) -> Tensor:
    """`mamba_inner_fn` without recomputation. Like the official one it runs on the kernels: programs train on it."""
    weights = conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias
    return mamba_inner_fn(xz, *weights, A, B, C, D, delta_bias, B_proj_bias, C_proj_bias, delta_softplus, 0)


def ssd_chunk_scan_combined_ref(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: Optional[int],
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`mamba_chunk_scan_combined`, token by token."""
    tensors: list[Any] = [*_wide(x, dt, A, B, C), chunk_size, *_wide(D, z, dt_bias)]
    return mamba_chunk_scan_reference(*tensors, dt_softplus=dt_softplus).to(x.dtype)  # type: ignore[misc]


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    return_final_states: bool = False,
    final_states_out: Optional[Tensor] = None,
    activation: Optional[str] = None,
) -> Any:
    """`causal_conv1d_fn` in plain PyTorch. Not token by token, because programs train on it."""
    reach = check_filter(x, weight, bias, activation, 1)
    history = None if initial_states is None else initial_states.to(x.dtype)
    check_sequences(x, reach, None, None, history, return_final_states, final_states_out)
    y = convolve(x, weight, bias, history, None, activation is not None, 1)
    if not return_final_states:
        return y
    final = final_states(x, history, reach, None, None)
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    activation: Optional[str] = None,
    cache_seqlens: Optional[Tensor] = None,
) -> Tensor:
    """`causal_conv1d_update` in plain PyTorch."""
    tokens, length = x.unsqueeze(2) if x.dim() == 2 else x, conv_state.shape[2]

    def oldest_first(written: int) -> Tensor:
        """The places in `conv_state`, which is a ring if there is `cache_seqlens`."""
        start = 0 if cache_seqlens is None else cache_seqlens[:, None, None].long() + written
        return ((torch.arange(length, device=x.device) + start) % length).expand(conv_state.shape)

    history = conv_state.gather(2, oldest_first(0))
    y = causal_conv1d_ref(tokens, weight, bias, history[:, :, 1 - weight.shape[1] :], activation=activation)
    latest = torch.cat([history, tokens.to(history.dtype)], 2)[:, :, -length:]
    conv_state.scatter_(2, oldest_first(tokens.shape[2]), latest)
    return y.reshape(x.shape)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d_varlen_states`, sequence by sequence."""
    bounds = cu_seqlens.tolist()
    states = x.new_zeros(len(bounds) - 1, x.shape[1], state_len)
    for index, (begin, end) in enumerate(zip(bounds, bounds[1:])):
        count = min(end - begin, state_len)
        states[index, :, state_len - count :] = x[end - count : end].T
    return states
