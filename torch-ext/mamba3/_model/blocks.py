"""The language model up to its head, with the official names of modules and parameters."""

from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._layer.module import Mamba3
from .._norm import layer_norm, rms_norm
from .._swiglu import swiglu
from .config import Config


class AddNorm(nn.Module):
    """Adds a branch's output to the residual stream. Returns the sum's norm, and the sum."""

    def __init__(self, config: Config, **factory: Any) -> None:
        super().__init__()
        self.eps, self.residual_in_fp32 = 1e-5, config.residual_in_fp32
        self.weight = nn.Parameter(torch.ones(config.d_model, **factory))
        self.bias = None if config.rms_norm else nn.Parameter(torch.zeros(config.d_model, **factory))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, branch: Tensor, residual: Optional[Tensor]) -> tuple[Tensor, Tensor]:
        bias, wide = self.bias, self.residual_in_fp32
        norm = rms_norm if bias is None else layer_norm
        return norm(branch, self.weight, bias, residual=residual, eps=self.eps, prenorm=True, residual_in_fp32=wide)


class GatedMLP(nn.Module):
    def __init__(self, config: Config, **factory: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.d_model, 2 * config.mlp_width, bias=False, **factory)
        self.fc2 = nn.Linear(config.mlp_width, config.d_model, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(swiglu(self.fc1(x)))


class Block(nn.Module):
    """Returns its last branch beside the residual stream, and leaves their sum to the next norm."""

    def __init__(self, config: Config, layer_idx: int, path: Optional[str], **factory: Any) -> None:
        super().__init__()
        self.norm = AddNorm(config, **factory)
        self.mixer = Mamba3(
            config.d_model, layer_idx=layer_idx, path=path, **config.layer_settings(layer_idx), **factory
        )
        self.norm2 = AddNorm(config, **factory) if config.d_intermediate else None
        self.mlp = GatedMLP(config, **factory) if config.d_intermediate else None

    def forward(self, branch: Tensor, residual: Optional[Tensor], **mixer_kwargs: Any) -> tuple[Tensor, Tensor]:
        normed, stream = self.norm(branch, residual)
        branch = self.mixer(normed, **mixer_kwargs)
        if self.norm2 is not None and self.mlp is not None:
            normed, stream = self.norm2(branch, stream)
            branch = self.mlp(normed)
        return branch, stream


class Backbone(nn.Module):
    def __init__(self, config: Config, path: Optional[str], **factory: Any) -> None:
        super().__init__()
        self.gradient_checkpointing = False
        self.embedding = nn.Embedding(config.padded_vocab_size, config.d_model, **factory)
        self.layers = nn.ModuleList([Block(config, index, path, **factory) for index in range(config.n_layer)])
        self.norm_f = AddNorm(config, **factory)

    def forward(
        self,
        input_ids: Optional[Tensor],
        inference_params: Any = None,
        *,
        inputs_embeds: Optional[Tensor] = None,
        output_hidden_states: bool = False,
        **mixer_kwargs: Any,
    ) -> Any:
        """The last norm's output. With `output_hidden_states`, it ends a tuple of the stream that enters each block."""
        branch, residual = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds, None
        streams = []
        for block in self.layers:
            if output_hidden_states:
                streams.append(branch if residual is None else branch + residual)
            if self.gradient_checkpointing and torch.is_grad_enabled() and inference_params is None:
                branch, residual = checkpoint(block, branch, residual, use_reentrant=False, **mixer_kwargs)
            else:
                branch, residual = block(branch, residual, inference_params=inference_params, **mixer_kwargs)
        hidden = self.norm_f(branch, residual)[0]
        return (*streams, hidden) if output_hidden_states else hidden
