"""The checks on the norm's arguments."""

from typing import Optional

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, check_dtype, check_is_tensor, check_tensor, parameter_dtypes


def check_arguments(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    residual: Optional[Tensor],
    z: Optional[Tensor],
    eps: float,
    group_size: Optional[int],
    prenorm: bool,
) -> None:
    check_is_tensor("x", x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() < 1 or x.shape[-1] < 1:
        raise ValueError(f"x: expected shape (..., C) with at least one channel, got {tuple(x.shape)}")
    channels, like_x = x.shape[-1], ("..., C", tuple(x.shape))
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(name, parameter, parameter_dtypes(x.dtype), x.device, ("C,", (channels,)))
    if residual is not None:
        check_tensor("residual", residual, (x.dtype, torch.float32), x.device, like_x)
    if z is not None:
        check_tensor("z", z, (x.dtype,), x.device, like_x)
        if residual is not None or prenorm:
            raise ValueError("z: expected neither residual nor prenorm beside a gate")
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise ValueError(f"eps: expected a number that is at least 0, got {eps!r}")
    if group_size is not None and (isinstance(group_size, float) or group_size < 1 or channels % group_size != 0):
        raise ValueError(f"group_size: expected a divisor of the {channels} channels of x, got {group_size!r}")
