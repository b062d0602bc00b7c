"""The sizes of a call, and the states that fit them."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype, check_is_tensor, check_tensor
from .._state import State, allocate_state, ssm_dtypes


class Sizes(NamedTuple):
    batch: int
    seqlen: int
    sequences: int  # B, or as many as are packed
    nheads: int
    headdim: int
    d_state: int
    num_angles: int
    rank: int
    dtype: torch.dtype
    device: torch.device


def count_sequences(batch: int, cu_seqlens: Optional[Tensor]) -> int:
    return batch if cu_seqlens is None else cu_seqlens.shape[0] - 1


def zero_state(sizes: Sizes) -> State:
    return allocate_state(
        sizes.sequences,
        nheads=sizes.nheads,
        headdim=sizes.headdim,
        d_state=sizes.d_state,
        num_angles=sizes.num_angles,
        mimo_rank=sizes.rank,
        dtype=sizes.dtype,
        device=sizes.device,
    )


def check_state(name: str, state: Any, sizes: Sizes, is_pool: bool = False, may_lack_parts: bool = False) -> State:
    """Check a state or its gradient, and give k its rank axis. A pool may have any number of rows."""
    if not isinstance(state, (tuple, list)) or len(state) != 4:
        came = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        raise TypeError(f"{name}: expected a State or a tuple (angle, ssm, k, v), got {came}")
    angle, ssm, k, v = state
    _, _, rows, nheads, headdim, d_state, num_angles, rank, dtype, device = sizes
    if is_pool:
        check_is_tensor(name + ".angle", angle)
        rows = angle.shape[0] if angle.dim() > 0 else 0
    side = (torch.float32, dtype)

    if not (may_lack_parts and angle is None):
        layout = ("n, H, A", (rows, nheads, num_angles))
        check_tensor(name + ".angle", angle, (torch.float32, arithmetic_dtype(dtype)), device, layout)
    if not (may_lack_parts and ssm is None):
        check_tensor(name + ".ssm", ssm, ssm_dtypes(dtype), device, ("n, H, P, N", (rows, nheads, headdim, d_state)))
    if not (may_lack_parts and k is None):
        per_rank = ("n, R, H, N", (rows, rank, nheads, d_state))
        # The official SISO op leaves the rank axis out.
        layouts = (per_rank, ("n, H, N", (rows, nheads, d_state))) if rank == 1 else (per_rank,)
        check_tensor(name + ".k", k, side, device, *layouts)
        k = k.unsqueeze(1) if k.dim() == 3 else k
    if not (may_lack_parts and v is None):
        check_tensor(name + ".v", v, side, device, ("n, H, P", (rows, nheads, headdim)))
    return State(angle, ssm, k, v)
