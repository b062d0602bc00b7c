"""Context parallelism for the layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._context.scan import context_parallel
from .._state import State
from .mixer import in_scan_dtype, mixer_of, scan_arguments


def set_context_group(module: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Make every `Mamba3` in `module` take its input as this rank's slice of a sequence that `group` shares.

    None switches that off. The layers then follow the rules of `context_parallel`.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group: expected a ProcessGroup that has this process, or None, got {type(group).__name__}")
    layers: list[Any] = [layer for layer in module.modules() if "context_group" in vars(layer)]
    if not layers:
        raise ValueError(f"module: expected a Mamba3 layer in the {type(module).__name__}, and found none")
    others = sorted({type(layer).__name__ for layer in module.modules() if not getattr(layer, "spans_ranks", True)})
    if others and group is not None:
        raise ValueError(f"module: it has layers that would see only this rank's slice: {', '.join(others)}")
    for layer in layers:
        if getattr(layer, "head_group", None) is not None:
            check_groups_cross(group, layer.head_group.ranks)
    for layer in layers:
        layer.context_group = group


def check_groups_cross(context_group: dist.ProcessGroup | None, head_group: dist.ProcessGroup) -> None:
    """Ranks that share heads must have the same tokens, and ranks that share a sequence the same heads."""
    if context_group is not None:
        common = set(dist.get_process_group_ranks(context_group)) & set(dist.get_process_group_ranks(head_group))
        if len(common) > 1:
            raise ValueError(f"group: ranks {sorted(common)} would share both the heads and the sequence")


def scan_across_ranks(
    layer: Any,
    u: Tensor,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Sequence[Tensor] | None,
    return_state: bool,
) -> tuple[Tensor, State | None]:
    if getattr(layer, "batch_invariant", False):
        raise ValueError("batch_invariant: a sequence that ranks share is cut where their slices end; switch one off")
    projected, dtype = in_scan_dtype(layer, layer.in_proj(u))
    mixer = mixer_of(layer, projected.dtype)
    tensors, options = scan_arguments(projected, mixer)
    result = context_parallel(
        *tensors,
        **options,
        chunk_size=mixer.chunk_size,
        path=mixer.path,
        group=layer.context_group,
        initial_state=initial_state,
        return_state=return_state,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
    )
    y, state = result if isinstance(result, tuple) else (result, None)
    return layer.out_proj(y.flatten(2).to(dtype)), state
