"""`MixerModel` and the functions that build it, with the official arguments and random draws."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Optional

import torch
from torch import nn

from .._core.device import Device
from .._modules.block import Block, Factory
from .._norm.modules import RMSNorm
from .blocks import Backbone, make_block
from .config import LAYERS
from .initialisation import RESIDUAL_PROJECTIONS, zero_bias

BLOCK_LAYERS = dict(LAYERS)  # what `create_block` builds. The alias puts its own Mamba3 here


def create_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Optional[Mapping[str, Any]] = None,
    attn_layer_idx: Optional[Collection[int]] = None,
    attn_cfg: Optional[Mapping[str, Any]] = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: Optional[int] = None,
    device: Device = None,
    dtype: Optional[torch.dtype] = None,
) -> Block:
    """A block of attention if `layer_idx` is in `attn_layer_idx`, and otherwise of `ssm_cfg`'s layer or Mamba-1."""
    mixers = ssm_cfg or {}, attn_layer_idx or (), attn_cfg or {}
    norms = _norm_class(rms_norm, norm_epsilon, device, dtype), fused_add_norm, residual_in_fp32
    block: Any = make_block(
        d_model, d_intermediate, *mixers, *norms, layer_idx, BLOCK_LAYERS, device=device, dtype=dtype
    )
    block.layer_idx = layer_idx
    return block


def _norm_class(is_rms: bool, eps: float, device: Device, dtype: Optional[torch.dtype]) -> Factory:
    return partial(RMSNorm if is_rms else nn.LayerNorm, eps=eps, device=device, dtype=dtype)


@torch.no_grad()
def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `model.apply`. What writes to the residual stream is drawn afresh, so a second pass shrinks it no more."""
    zero_bias(module)
    if isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=initializer_range)
    for name, child in module.named_children():
        weight = dict(child.named_parameters(recurse=False)).get("weight") if name in RESIDUAL_PROJECTIONS else None
        if rescale_prenorm_residual and weight is not None:
            nn.init.kaiming_uniform_(weight, math.sqrt(5)).div_(math.sqrt(n_residuals_per_layer * n_layer))


class MixerModel(Backbone):
    """From tokens to the last norm's output. The arguments are those of the configuration and of `create_block`."""

    _norms_add = gradient_checkpointing = False  # also for a pickle of the official class

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int,
        vocab_size: int,
        ssm_cfg: Optional[Mapping[str, Any]] = None,
        attn_layer_idx: Optional[Collection[int]] = None,
        attn_cfg: Optional[Mapping[str, Any]] = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Optional[Mapping[str, Any]] = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        layers = d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg

        def block_at(index: int) -> Block:
            return create_block(*layers, norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm, index, device, dtype)

        norm_cls = _norm_class(rms_norm, norm_epsilon, device, dtype)
        super().__init__(vocab_size, d_model, n_layer, block_at, norm_cls, device=device, dtype=dtype)
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        branches = 2 if d_intermediate else 1
        self.apply(partial(init_weights, n_layer=n_layer, n_residuals_per_layer=branches, **(initializer_cfg or {})))
