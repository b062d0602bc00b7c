"""The recurrences token by token in float64: slow, differentiable, and the definition of correct."""

from typing import Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import ScanInputs, prepare_scan


def selective_scan_reference(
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
) -> Union[Tensor, tuple[Tensor, Tensor]]:
    """`selective_scan_fn`, computed and returned in float64."""
    x = prepare_scan(ScanInputs(u, delta, A, B, C, D, z, delta_bias, initial_state), seq_idx, cu_seqlens)
    batch, dim, length = u.shape
    u, dt, A = u.double(), delta.double(), A.double()
    if delta_bias is not None:
        dt = dt + delta_bias.double()[:, None]
    if delta_softplus:
        dt = F.softplus(dt, threshold=40)

    def at(side: Tensor, t: int) -> Tensor:
        return side if side.dim() == 2 else side[..., t].repeat_interleave(dim // side.shape[1], 1)

    B, C = x.B.double(), x.C.double()
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.clamp(0, length).tolist()
    columns, states = [u.new_zeros(batch, dim, 1)] * length, []
    for index, (begin, end) in enumerate(zip(bounds, bounds[1:])):
        state = u.new_zeros(batch, dim, A.shape[1])
        if initial_state is not None:
            state = initial_state[index * batch : (index + 1) * batch].double()
        for t in range(begin, end):
            if seq_idx is not None and t > begin:
                state = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None], state, 0)
            state = (dt[..., t, None] * A).exp() * state + (dt[..., t] * u[..., t])[..., None] * at(B, t)
            out = (state * at(C, t)).sum(-1) + (0 if D is None else D.double() * u[..., t])
            columns[t] = (out if z is None else out * F.silu(z[..., t].double()))[..., None]
        states.append(state)
    y = torch.cat([u[..., :0], *columns], -1)
    return (y, torch.cat(states)) if return_last_state else y


def selective_state_update_reference(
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
    """`selective_state_update` as a scan of one token. Updates `state` in place and returns float64."""
    y, last = selective_scan_reference(
        x.flatten(1)[..., None].double(),
        dt.flatten(1)[..., None].double(),
        A.flatten(0, -2),
        B[..., None],
        C[..., None],
        None if D is None else D.flatten(),
        None if z is None else z.flatten(1)[..., None].double(),
        None if dt_bias is None else dt_bias.flatten(),
        dt_softplus,
        return_last_state=True,
        initial_state=state.flatten(1, -2),
    )
    state.copy_(last.reshape(state.shape))
    return y.reshape(x.shape)
