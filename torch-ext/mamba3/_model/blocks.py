"""The language model up to its head, with the official names of modules and parameters."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._modules.block import AddNorm, Block, Factory, GatedMLP, add_and_norm
from .._modules.mha import MHA
from .config import LAYERS, Config, known_settings, layer_and_settings

__all__ = [
    "AddNorm",
    "Backbone",
    "Block",
    "GatedMLP",
    "make_backbone",
    "make_block",
]  # stored pickles name the classes here


def make_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Mapping[str, Any],
    attn_layer_idx: Collection[int],
    attn_cfg: Mapping[str, Any],
    norm_cls: Factory,
    fused_add_norm: bool,
    residual_in_fp32: bool,
    layer_idx: Optional[int],
    layers: Mapping[str, Any] = LAYERS,
    **factory: Any,
) -> Block:
    is_attention = layer_idx in attn_layer_idx
    mixer, settings = (MHA, attn_cfg) if is_attention else layer_and_settings(ssm_cfg, layer_idx, layers)
    mixer_cls = partial(mixer, layer_idx=layer_idx, **copy.deepcopy(settings), **factory)
    mlp_cls: Any = partial(GatedMLP, hidden_features=d_intermediate, **factory) if d_intermediate else nn.Identity
    return Block(d_model, mixer_cls, mlp_cls, norm_cls, fused_add_norm, residual_in_fp32)


class Backbone(nn.Module):
    _norms_add = fused_add_norm = residual_in_fp32 = True  # as in `Block`

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        n_layer: int,
        block_at: Callable[[int], Block],
        norm_cls: Factory,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.gradient_checkpointing = False
        self.embedding = nn.Embedding(vocab_size, d_model, **factory)
        self.layers = nn.ModuleList([block_at(index) for index in range(n_layer)])
        self.norm_f = norm_cls(d_model)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None, **kwargs: Any
    ) -> dict[int, Any]:
        blocks: Any = self.layers
        owners = [block if hasattr(block, "allocate_inference_cache") else block.mixer for block in blocks]
        return {
            index: owner.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, owner in enumerate(owners)
        }

    def forward(
        self,
        input_ids: Optional[Tensor] = None,
        inference_params: Any = None,
        *,
        inputs_embeds: Optional[Tensor] = None,
        output_hidden_states: bool = False,
        **mixer_kwargs: Any,
    ) -> Any:
        """The last norm's output. With `output_hidden_states`, it ends a tuple of the stream that enters each block."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        branch, residual = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds, None
        streams = []
        for block in self.layers:
            if output_hidden_states:
                streams.append(branch if residual is None else branch + residual)
            if self.gradient_checkpointing and torch.is_grad_enabled() and inference_params is None:
                branch, residual = checkpoint(block, branch, residual, use_reentrant=False, **mixer_kwargs)
            else:
                branch, residual = block(branch, residual, inference_params=inference_params, **mixer_kwargs)
        hidden = add_and_norm(self, self.norm_f, branch, residual)[0]
        return (*streams, hidden) if output_hidden_states else hidden


def make_backbone(config: Config, path: Optional[str], **factory: Any) -> Backbone:
    """`Mamba3LM`'s, whose norms are `AddNorm`."""
    ssm_cfg, wide = known_settings(config), config.residual_in_fp32
    if path is not None:
        if ssm_cfg["layer"] != "Mamba3":
            raise ValueError(f"path: it is a setting of Mamba3, and the layers are {ssm_cfg['layer']}")
        ssm_cfg["path"] = path
    norm_cls = partial(AddNorm, is_rms=config.rms_norm, residual_in_fp32=wide, **factory)
    mixers = ssm_cfg, config.attn_layer_idx, config.attn_cfg
    block_at = partial(make_block, config.d_model, config.d_intermediate, *mixers, norm_cls, True, wide, **factory)
    backbone = Backbone(config.padded_vocab_size, config.d_model, config.n_layer, block_at, norm_cls, **factory)
    backbone.residual_in_fp32 = wide
    return backbone
