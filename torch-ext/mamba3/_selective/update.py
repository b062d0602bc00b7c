"""`selective_state_update`."""

from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_D_STATE,
    arithmetic_dtype,
    check_axes,
    check_is_tensor,
    check_range,
    check_tensor,
    check_untransformed,
    check_written,
    parameter_dtypes,
)
from .._core.documents import keep_where, put_rows, take_rows
from .._core.operators import in_place
from .._ops import add_op_namespace_prefix, ops
from .inputs import check_groups, uses_kernels


def selective_state_update(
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
    state_batch_indices: Optional[Tensor] = None,
    *,
    path: Optional[str] = None,
) -> Tensor:
    """Advance a Mamba-1 or Mamba-2 state by one token, in place. For inference: the result carries no gradient.

    Mamba-1's channels are (dim,) and Mamba-2's are (H, P). Expanded views are read in place.

    Args:
        state: (n, *channels, N), with N at most 256.
        x, dt, z: (batch, *channels).
        A: (*channels, N).
        B, C: (batch, N), or (batch, G, N) for G groups along the first axis of the channels.
        D, dt_bias: (*channels,).
        dt_softplus: pass dt + dt_bias through a softplus.
        state_batch_indices: (batch,) distinct rows of `state`. One outside it is padding: zero output, nothing touched.
        path: force "portable" or "torch".

    Returns:
        y, with the shape and dtype of x.
    """
    _check_update(state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices)
    check_untransformed("selective_state_update", state, x, dt, A, B, C, D, z, dt_bias)
    run = _kernel_update if uses_kernels(x, path) else _update_in_torch
    with torch.no_grad():
        return run(state, x, dt, A, B, C, D, z, dt_bias, bool(dt_softplus), state_batch_indices)


def _check_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    indices: Optional[Tensor],
) -> None:
    check_axes("state", state, "n, dim, N", "n, H, P, N")
    axes = "dim" if state.dim() == 3 else "H, P"
    check_axes("x", x, f"batch, {axes}")
    batch, channels, d_state, device = x.shape[0], state.shape[1:-1], state.shape[-1], x.device
    side = parameter_dtypes(x.dtype)
    wide = (f"batch, {axes}", (batch, *channels))
    check_tensor("x", x, FLOAT_DTYPES, device, wide)
    check_tensor("state", state, side, device)
    check_range("state", "a state size N", d_state, 1, MAX_D_STATE)
    check_written("state", state)
    check_tensor("dt", dt, side, device, wide)
    check_tensor("A", A, side, device, (f"{axes}, N", (*channels, d_state)))
    check_is_tensor("B", B)
    groups = B.shape[1] if B.dim() == 3 else 1
    check_tensor("B", B, side, device, ("batch, N", (batch, d_state)), ("batch, G, N", (batch, groups, d_state)))
    check_groups("B", groups, "dim" if state.dim() == 3 else "H", channels[0])
    ungrouped = [("batch, N", (batch, d_state))] if groups == 1 else []
    check_tensor("C", C, side, device, *ungrouped, ("batch, G, N", (batch, groups, d_state)))
    if z is not None:
        check_tensor("z", z, side, device, wide)
    for name, parameter in (("D", D), ("dt_bias", dt_bias)):
        if parameter is not None:
            check_tensor(name, parameter, side, device, (axes, tuple(channels)))
    if indices is not None:
        check_tensor("state_batch_indices", indices, INDEX_DTYPES, device, ("batch,", (batch,)))
    elif state.shape[0] != batch:
        raise ValueError(
            f"state: expected {batch} rows, one per sequence, or `state_batch_indices`, got {state.shape[0]}"
        )


torch.library.define(
    add_op_namespace_prefix("torch_selective_update"),
    "(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "bool dt_softplus, Tensor? state_batch_indices) -> Tensor",
)


@torch.library.impl(add_op_namespace_prefix("torch_selective_update"), "default")
def _torch_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    softplus: bool,
    indices: Optional[Tensor],
) -> Tensor:
    def per_channel(side: Tensor) -> Tensor:
        side = side[:, None] if side.dim() == 2 else side
        side = side.repeat_interleave(x.shape[1] // side.shape[1], 1)
        return side if x.dim() == 2 else side[:, :, None]

    real = arithmetic_dtype(x.dtype)
    u, dt = x.to(real), dt.to(real)
    if dt_bias is not None:
        dt = dt + dt_bias
    if softplus:
        dt = F.softplus(dt, threshold=40)
    live = None if indices is None else (indices >= 0) & (indices < state.shape[0])
    rows = state if indices is None or live is None else take_rows(state, indices, live)
    rows = (dt[..., None] * A).exp() * rows + (dt * u)[..., None] * per_channel(B)
    y = (rows * per_channel(C)).sum(-1)
    if D is not None:
        y = y + D * u
    if z is not None:
        y = y * F.silu(z.to(real))
    if indices is None or live is None:
        state.copy_(rows)
    else:
        put_rows([state], indices, live, [rows])
        y = keep_where(live, y)
    return x.new_empty(x.shape).copy_(y)


def _update_fake(state: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


torch.library.register_fake(add_op_namespace_prefix("torch_selective_update"), _update_fake)
torch.library.register_fake(add_op_namespace_prefix("selective_update"), _update_fake)
_kernel_update = in_place(ops.selective_update.default)
_update_in_torch = in_place(ops.torch_selective_update.default)
