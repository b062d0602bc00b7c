"""The recurrent state: its layout, its dtypes and its allocation."""

from typing import NamedTuple, Optional, Union

import torch
from torch import Tensor

from ._core.checks import FLOAT_DTYPES, MAX_HEADDIM, MAX_RANK, arithmetic_dtype, check_d_state, check_dtype, check_range
from ._core.internals import allow_in_exported_programs


class State(NamedTuple):
    """Everything that n sequences carry from one token to the next, laid out as the official cache."""

    angle: Tensor  # (n, H, A): the phase, wrapped to [0, 2 pi)
    ssm: Tensor  # (n, H, P, N)
    k: Tensor  # (n, R, H, N): the last key, after bias and rotation
    v: Tensor  # (n, H, P): the last value, as it was given


allow_in_exported_programs(State, "mamba3.State")


def ssm_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes in which `State.ssm` may be stored beside inputs of `dtype`."""
    return (arithmetic_dtype(dtype), torch.float32, torch.bfloat16, torch.float16)


def allocate_state(
    n: int,
    *,
    nheads: int,
    headdim: int,
    d_state: int,
    num_angles: int,
    mimo_rank: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    ssm_dtype: Optional[torch.dtype] = None,
    device: Union[torch.device, str, int, None] = None,
) -> State:
    """Return the zero state of `n` sequences whose q, k and v have `dtype`.

    `ssm_dtype` defaults to float32, or to float64 for float64 inputs.
    """
    if n < 0:
        raise ValueError(f"n: expected at least 0 sequences, got {n}")
    if nheads < 1:
        raise ValueError(f"nheads: expected at least 1, got {nheads}")
    check_range("headdim", "a head size P", headdim, 1, MAX_HEADDIM)
    check_d_state("d_state", d_state)
    check_range("num_angles", "a number of angles A", num_angles, 0, d_state // 2)
    check_range("mimo_rank", "a rank R", mimo_rank, 1, MAX_RANK)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    if ssm_dtype is None:
        ssm_dtype = arithmetic_dtype(dtype)
    check_dtype("ssm_dtype", ssm_dtype, ssm_dtypes(dtype))
    return State(
        torch.zeros(n, nheads, num_angles, dtype=arithmetic_dtype(dtype), device=device),
        torch.zeros(n, nheads, headdim, d_state, dtype=ssm_dtype, device=device),
        torch.zeros(n, mimo_rank, nheads, d_state, dtype=dtype, device=device),
        torch.zeros(n, nheads, headdim, dtype=dtype, device=device),
    )
