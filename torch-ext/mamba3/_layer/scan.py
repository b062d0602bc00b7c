"""Whole sequences, from `in_proj`'s output to `out_proj`'s input: (B, S, width) to (B, S, H * P)."""

from collections.abc import Sequence
from typing import Any, Optional

import torch.nn.functional as F
from torch import Tensor, nn

from .._core.device import kernels_serve
from .._scan.api import forward
from .._scan.plan import choose_path
from .._scan.prefill import prefill
from .._state import State
from . import kernel_path
from .mixer import ROW_ALIGNMENT, Mixer, check_mixer, projection_widths, scan_arguments


def project(layer: Any, u: Tensor) -> Tensor:
    """`layer.in_proj(u)`, if possible with rows padded to the alignment that the products and the scan want."""
    linear, sizes = layer.in_proj, (layer.nheads, layer.headdim, layer.mimo_rank, layer.num_bc_heads, layer.d_state)
    width = sum(projection_widths(*sizes, layer.num_rope_angles))
    padding = -width % ROW_ALIGNMENT
    if padding and kernels_serve(u) and _is_plain(linear) and linear.weight.shape[0] == width:
        return F.linear(u, F.pad(linear.weight, (0, 0, 0, padding)))
    return linear(u)


def _is_plain(linear: nn.Module) -> bool:
    """Whether calling the module does nothing but multiply by its weight."""
    if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter or linear.bias is not None:
        return False
    hooks = linear._forward_pre_hooks, linear._forward_hooks, linear._backward_pre_hooks, linear._backward_hooks
    return "forward" not in linear.__dict__ and not any(len(kind) for kind in hooks)


def mix(
    projected: Tensor,
    mixer: Mixer,
    starts: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    initial_state: Optional[Sequence[Tensor]],
    return_state: bool,
) -> tuple[Tensor, Optional[State]]:
    """Differentiable in the projection, the parameters and the states."""
    path = _path_for(projected, mixer)
    if path == "torch":
        arguments = scan_arguments(projected, mixer, starts)
        result = forward(**arguments, cu_seqlens=cu_seqlens, initial_state=initial_state, return_state=return_state)
        y, state = result if isinstance(result, tuple) else (result, None)
    else:
        y, state = kernel_path.forward(path, projected, mixer, starts, cu_seqlens, initial_state, return_state)
    return y.flatten(2), state


def mix_prefill(
    projected: Tensor,
    mixer: Mixer,
    starts: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    has_state: Optional[Tensor],
) -> Tensor:
    """Advances `state` in place. The caller has switched autograd off."""
    path = _path_for(projected, mixer)
    if path == "torch":
        arguments = scan_arguments(projected, mixer, starts)
        y = prefill(**arguments, state=state, slots=slots, has_state=has_state, cu_seqlens=cu_seqlens)
    else:
        y = kernel_path.prefill(path, projected, mixer, starts, cu_seqlens, state, slots, has_state)
    return y.flatten(2)


def _path_for(projected: Tensor, mixer: Mixer) -> str:
    check_mixer(projected, mixer)
    return choose_path(
        "forward",
        headdim=mixer.headdim,
        d_state=mixer.B_bias.shape[2],
        num_angles=mixer.num_angles,
        mimo_rank=mixer.B_bias.shape[1],
        dtype=projected.dtype,
        device=projected.device,
        path=mixer.path,
    )
