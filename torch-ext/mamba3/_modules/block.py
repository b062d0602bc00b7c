"""`Block` and `GatedMLP`: what surrounds a mixer."""

from typing import Any, Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.device import Device
from .._core.internals import children_of
from .._norm import layer_norm, rms_norm
from .._norm.modules import Norm, RMSNorm, as_residual
from .._swiglu import gated_mlp

Factory = Callable[[int], nn.Module]
MLP_MULTIPLE = 128


class AddNorm(Norm):
    """Adds a branch's output to the residual stream. Returns the sum's norm, and the sum."""

    def __init__(self, size: int, is_rms: bool, residual_in_fp32: bool, **factory: Any) -> None:
        super().__init__(size, 1e-5, not is_rms, **factory)
        self.residual_in_fp32 = residual_in_fp32

    def forward(self, branch: Tensor, residual: Optional[Tensor]) -> tuple[Tensor, Tensor]:
        bias, wide = self.bias, self.residual_in_fp32
        norm = rms_norm if bias is None else layer_norm
        return norm(branch, self.weight, bias, residual=residual, eps=self.eps, prenorm=True, residual_in_fp32=wide)


def add_and_norm(owner: Any, norm: Any, branch: Tensor, residual: Optional[Tensor]) -> tuple[Tensor, Tensor]:
    """What `AddNorm` returns, from any norm. `owner` has the settings `fused_add_norm` and `residual_in_fp32`."""
    if owner._norms_add:
        return norm(branch, residual)
    if not owner.fused_add_norm:
        stream = branch if residual is None else branch + residual
        is_narrow = owner.residual_in_fp32 and stream.dtype != torch.float64
        return norm(stream.to(norm.weight.dtype)), stream.float() if is_narrow else stream
    fused = rms_norm if isinstance(norm, RMSNorm) else layer_norm
    options = {"eps": norm.eps, "prenorm": True, "residual_in_fp32": owner.residual_in_fp32}
    return fused(branch, norm.weight, norm.bias, residual=as_residual(residual, branch), **options)


class Block(nn.Module):
    """A norm and a mixer, and then a norm and an MLP unless `mlp_cls` is `nn.Identity`.

    It returns its last branch beside the residual stream, and leaves their sum to the next norm.

    Args:
        mixer_cls, mlp_cls, norm_cls: are called with `dim`.
        fused_add_norm: add and normalise in one kernel, which needs `RMSNorm` or `nn.LayerNorm`.
        residual_in_fp32: keep the stream in float32.
    """

    # For stored blocks. Their norms are `AddNorm`, which has the settings itself.
    _norms_add = fused_add_norm = residual_in_fp32 = True

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        mlp_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        has_mlp = mlp_cls is not nn.Identity
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        self.norm2 = norm_cls(dim) if has_mlp else None
        self.mlp = mlp_cls(dim) if has_mlp else None
        self._norms_add = isinstance(self.norm, AddNorm)
        if fused_add_norm and not isinstance(self.norm, (RMSNorm, nn.LayerNorm, AddNorm)):
            raise TypeError(f"norm_cls: fused_add_norm needs RMSNorm or nn.LayerNorm, got {type(self.norm).__name__}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "fused_add_norm" in state:  # which the official class stores too
            vars(self).setdefault("_norms_add", False)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Optional[Tensor] = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        normed, stream = add_and_norm(self, self.norm, hidden_states, residual)
        branch, mlp = self.mixer(normed, inference_params=inference_params, **mixer_kwargs), self.mlp
        if mlp is not None:
            normed, stream = add_and_norm(self, self.norm2, branch, stream)
            branch = mlp(normed)
        return branch, stream

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None, **kwargs: Any
    ) -> Any:
        mixer: Any = self.mixer
        return mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class _DefaultActivation:
    """A plain attribute of the class would hide an activation that is a module, which torch keeps in a table."""

    def __get__(self, mlp: Any, owner: Any = None) -> Any:
        return F.silu if mlp is None else children_of(mlp).get("activation", F.silu)


class GatedMLP(nn.Module):
    """fc2(value * activation(gate)), where the two are the halves of fc1's output.

    `hidden_features` is 8/3 of `in_features` by default, and is rounded up to a multiple of `multiple_of`.
    """

    activation: Any = _DefaultActivation()

    def __init__(
        self,
        in_features: int,
        hidden_features: Optional[int] = None,
        out_features: Optional[int] = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = MLP_MULTIPLE,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        width = round_up(8 * in_features // 3 if hidden_features is None else hidden_features, multiple_of)
        self.fc1 = nn.Linear(in_features, 2 * width, bias, device, dtype)
        if activation is not F.silu:
            self.activation = activation
        self.fc2 = nn.Linear(width, in_features if out_features is None else out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation is F.silu:
            return gated_mlp(x, self.fc1, self.fc2)
        value, gate = self.fc1(x).chunk(2, -1)
        return self.fc2(value * self.activation(gate))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
