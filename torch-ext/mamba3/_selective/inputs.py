"""The arguments of the scan and of the update: their checks, and the path that serves them."""

import math
from typing import NamedTuple, Optional

from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_D_STATE,
    check_axes,
    check_is_tensor,
    check_range,
    check_tensor,
    count_packed,
    parameter_dtypes,
)
from .._core.device import kernels_serve


class ScanInputs(NamedTuple):
    """B and C are each (batch, G, N, L), with one G, or a constant (dim, N)."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Optional[Tensor]
    z: Optional[Tensor]
    delta_bias: Optional[Tensor]
    initial_state: Optional[Tensor]


def check_groups(name: str, groups: int, what: str, count: int) -> None:
    if groups < 1 or count % groups != 0:
        raise ValueError(f"{name}: expected a number of groups that divides {what} = {count}, got {groups}")


def prepare_scan(given: ScanInputs, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]) -> ScanInputs:
    u, delta, A, B, C, D, z, delta_bias, initial_state = given
    check_axes("u", u, "batch, dim, L")
    check_axes("A", A, "dim, N")
    (batch, dim, length), d_state, device = u.shape, A.shape[1], u.device
    side = parameter_dtypes(u.dtype)
    wide = ("batch, dim, L", (batch, dim, length))
    check_tensor("u", u, FLOAT_DTYPES, device)
    check_tensor("delta", delta, (u.dtype,), device, wide)
    check_tensor("A", A, side, device, ("dim, N", (dim, d_state)))
    check_range("A", "a state size N", d_state, 1, MAX_D_STATE)
    for name, x in (("B", B), ("C", C)):
        check_is_tensor(name, x)
        groups = x.shape[1] if x.dim() == 4 else 1
        varying = ("batch, N, L", (batch, d_state, length)), ("batch, G, N, L", (batch, groups, d_state, length))
        check_tensor(name, x, side, device, *varying, ("dim, N", (dim, d_state)))
        check_groups(name, groups, "dim", dim)
    if z is not None:
        check_tensor("z", z, (u.dtype,), device, wide)
    for name, parameter in (("D", D), ("delta_bias", delta_bias)):
        if parameter is not None:
            check_tensor(name, parameter, side, device, ("dim,", (dim,)))
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDEX_DTYPES, device, ("batch, L", (batch, length)))
    rows, count = ("batch", batch) if cu_seqlens is None else ("n", count_packed(cu_seqlens, batch, device))
    if initial_state is not None:
        check_tensor("initial_state", initial_state, side, device, (f"{rows}, dim, N", (count, dim, d_state)))

    B, C = [x.unsqueeze(1) if x.dim() == 3 else x for x in (B, C)]
    if B.dim() == C.dim() == 4 and B.shape[1] != C.shape[1]:
        groups = math.lcm(B.shape[1], C.shape[1])
        B, C = [x.repeat_interleave(groups // x.shape[1], 1) for x in (B, C)]
    return ScanInputs(u, delta, A, B, C, D, z, delta_bias, initial_state)


def uses_kernels(x: Tensor, path: Optional[str]) -> bool:
    if path not in (None, "portable", "torch"):
        raise ValueError(f'path: expected "portable", "torch" or None, got {path!r}')
    possible = kernels_serve(x)
    if path == "portable" and not possible:
        raise ValueError(
            'path: "portable" needs the CUDA build, a card of compute capability 8.0 or later, and a dtype other than '
            f"float64, got {x.dtype} on {x.device}"
        )
    return possible and path != "torch"
