"""The norms as modules, with the arguments and attributes of `mamba_ssm`'s."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.checks import check_is_tensor
from .._core.device import Device
from .rms_norm import layer_norm, rms_norm


class Norm(nn.Module):
    """A weight and, if the mean is subtracted, a bias."""

    def __init__(self, size: int, eps: float, has_bias: bool, device: Device, dtype: Optional[torch.dtype]) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"


class RMSNorm(Norm):
    """`rms_norm` of x + residual. In training, `dropout_p` of x is dropped first."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)
        self.drop = nn.Dropout(dropout_p) if dropout_p != 0 else None

    def forward(
        self, x: Tensor, residual: Optional[Tensor] = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        x = x if self.drop is None else self.drop(x)
        options: dict[str, Any] = {"eps": self.eps, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        return rms_norm(x, self.weight, self.bias, residual=as_residual(residual, x), **options)


def as_residual(residual: Optional[Tensor], x: Tensor) -> Optional[Tensor]:
    """The norms take a stream in the dtype of x or in float32."""
    return residual if residual is None or residual.dtype in (x.dtype, torch.float32) else residual.float()


def layernorm_fn(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    z: Optional[Tensor] = None,
    eps: float = 1e-6,
    group_size: Optional[int] = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`layer_norm`, or `rms_norm` with `is_rms_norm`, with a gate of any dtype."""
    check_is_tensor("x", x)
    dtype, norm = x.dtype, rms_norm if is_rms_norm else layer_norm
    if isinstance(z, Tensor) and z.dtype != dtype:
        common = torch.promote_types(dtype, z.dtype)
        x, z = x.to(common), z.to(common)
    return norm(x, weight, bias, z=z, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate).to(dtype)


class _Gated(Norm):
    _is_centered = False

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: Optional[int] = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(hidden_size, eps, self._is_centered, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Optional[Tensor] = None) -> Tensor:
        """norm(x) * silu(z), or norm(x * silu(z)) without `norm_before_gate`. The result has the dtype of x."""
        settings = self.eps, self.group_size, self.norm_before_gate
        return layernorm_fn(x, self.weight, self.bias, z, *settings, not self._is_centered)


class RMSNormGated(_Gated):
    """`rms_norm` over each run of `group_size` channels, with a SiLU gate."""


class LayerNormGated(_Gated):
    """`layer_norm` over each run of `group_size` channels, with a SiLU gate."""

    _is_centered = True
