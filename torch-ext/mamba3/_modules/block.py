"""`Block` and `GatedMLP`: what surrounds a mixer."""

from typing import Any, Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.chain import Chain, product_dtype
from .._core.checks import runs_only
from .._core.device import Device
from .._core.internals import children_of
from .._layer import calls
from .._layer.module import Mamba3
from .._norm import layer_norm, rms_norm
from .._norm.kernel_path import add_norm, fits_chain
from .._norm.modules import Norm, RMSNorm, as_residual
from .._swiglu import add_gate, chain_weights, gated_mlp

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
        if inference_params is None and (outputs := _as_chain(self, hidden_states, residual, mixer_kwargs)):
            return outputs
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


_FORWARDS = {cls: cls.forward for cls in (AddNorm, GatedMLP, Mamba3)}


def _as_chain(block: Any, x: Tensor, residual: Optional[Tensor], keywords: dict[str, Any]) -> Any:
    """A block of Mamba-3 and RMS norms as one node of autograd's graph, or None if its modules must be called."""
    dtype = product_dtype(x)
    if dtype is None or dtype != x.dtype or not keywords.keys() <= {"seq_idx", "cu_seqlens"}:
        return None
    mixer, mlp = block.mixer, block.mlp
    if not runs_only(mixer, Mamba3, _FORWARDS[Mamba3]) or not (weights := calls.chain_weights(mixer, x, dtype)):
        return None
    if not (norm := _norm_link(block, block.norm, x, residual)):
        return None
    mlp_weights: Any = None
    if mlp is not None:
        if not runs_only(mlp, GatedMLP, _FORWARDS[GatedMLP]) or mlp.activation is not F.silu:
            return None
        mlp_weights, norm2 = chain_weights(mlp.fc1, mlp.fc2, x, dtype), _norm_link(block, block.norm2, x, residual)
        if not mlp_weights or not norm2 or norm2[2] != norm[2] or weights[1].shape[0] != x.shape[-1]:
            return None

    chain = Chain(x, dtype, residual)
    add_norm(chain, *norm)
    calls.add_scan(chain, mixer, weights[0], keywords.get("seq_idx"), keywords.get("cu_seqlens"))
    if mlp is None:
        return chain.finish(weights[1])
    chain.linear(weights[1])
    add_norm(chain, *norm2)
    add_gate(chain, mlp_weights[0])
    return chain.finish(mlp_weights[1])


def _norm_link(block: Any, norm: Any, x: Tensor, residual: Optional[Tensor]) -> Any:
    """The arguments of `add_norm` that do what `add_and_norm` would, or None."""
    if block._norms_add and runs_only(norm, AddNorm, _FORWARDS[AddNorm]):
        is_wide = norm.residual_in_fp32
    elif not block._norms_add and block.fused_add_norm and isinstance(norm, RMSNorm):
        is_wide = block.residual_in_fp32
    else:
        return None
    link = norm.weight, norm.eps, torch.float32 if is_wide else x.dtype
    return link if norm.bias is None and fits_chain(x, residual, *link) else None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
