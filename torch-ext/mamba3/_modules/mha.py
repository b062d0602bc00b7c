"""`MHA`: the attention layer of a hybrid."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.caches import warn_of_lost_gradient, whole_cache
from .._core.device import Device
from .._swiglu import swiglu
from . import key_values
from .attend import attend, attend_within_documents, locate
from .block import round_up
from .convolution import convolve, convolve_token, make_convolution
from .recurrent import count_sequences
from .rotary import RotaryEmbedding

_MLP_MULTIPLE = 256


class MHA(nn.Module):
    """Self-attention: (B, S, embed_dim) in and out. It loads the official layer's state dict as it is.

    Args:
        num_heads_kv: a divisor of `num_heads`, for grouped queries.
        mlp_dim: the values and gates of an MLP beside the attention, rounded up to a multiple of 256.
        causal: false by default, as in the official layer. A language model needs true.
        d_conv: the width of a convolution over the queries, keys and values, or 0.
        rotary_emb_dim: how many channels of each head rotate with the position.
    """

    spans_ranks = False  # see set_context_group

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: Optional[int] = None,
        head_dim: Optional[int] = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: Optional[float] = None,
        causal: bool = False,
        layer_idx: Optional[int] = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or (head_dim is None and embed_dim % num_heads != 0):
            raise ValueError(f"num_heads: expected a divisor of embed_dim = {embed_dim}, or head_dim, got {num_heads}")
        self.embed_dim, self.num_heads, self.layer_idx = embed_dim, num_heads, layer_idx
        self.num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        self.head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.softmax_scale, self.causal, self.d_conv, self.rotary_emb_dim = (
            softmax_scale,
            causal,
            d_conv,
            rotary_emb_dim,
        )
        self.mlp_dim = round_up(mlp_dim, _MLP_MULTIPLE)
        if self.num_heads_kv < 1 or num_heads % self.num_heads_kv != 0:
            raise ValueError(f"num_heads_kv: expected a divisor of the {num_heads} heads, got {num_heads_kv}")
        if rotary_emb_dim % 2 != 0 or not 0 <= rotary_emb_dim <= self.head_dim:
            raise ValueError(f"rotary_emb_dim: expected an even number up to {self.head_dim}, got {rotary_emb_dim}")

        width = self.head_dim * (num_heads + 2 * self.num_heads_kv)
        if rotary_emb_dim > 0:
            self.rotary_emb = RotaryEmbedding(rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved)
        self.in_proj = nn.Linear(embed_dim, width + self.mlp_dim, qkv_proj_bias, device, dtype)
        if d_conv != 0:
            self.conv1d = make_convolution(width, d_conv, True, device=device, dtype=dtype)
        self.out_proj = nn.Linear(
            self.head_dim * num_heads + self.mlp_dim // 2, embed_dim, out_proj_bias, device, dtype
        )

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int], dtype: Optional[torch.dtype] = None
    ) -> tuple[Tensor, Optional[Tensor]]:
        """`kv_cache`, (B, max_seqlen, 2, num_heads_kv, head_dim), and the convolution's state or None."""
        if max_seqlen is None:
            raise ValueError("max_seqlen: expected the number of tokens that attention is to keep, got None")
        like = self.out_proj.weight
        if dtype is None and not like.is_floating_point():
            raise ValueError("dtype: expected that of the activations, because out_proj is quantised")
        kv_cache = like.new_zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)
        conv_state = kv_cache.new_zeros(batch_size, self.conv1d.in_channels, self.d_conv) if self.d_conv else None
        return key_values.KeyValueCache((kv_cache, conv_state))

    def forward(
        self,
        x: Tensor,
        inference_params: Any = None,
        *,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
    ) -> Tensor:
        """Map (B, S, embed_dim) to the same shape. The other arguments are those of `Mamba3.forward`."""
        sequences = count_sequences("x", x, self.embed_dim, cu_seqlens)
        if inference_params is None or inference_params.seqlen_offset == 0:
            return self._mix(x, sequences, inference_params, seq_idx, cu_seqlens, False)
        if x.requires_grad:
            warn_of_lost_gradient(self)
        with torch.no_grad():
            return self._mix(x, sequences, inference_params, seq_idx, cu_seqlens, True)

    def _mix(
        self,
        x: Tensor,
        sequences: int,
        inference_params: Any,
        seq_idx: Optional[Tensor],
        cu_seqlens: Optional[Tensor],
        is_continued: bool,
    ) -> Tensor:
        qkv, seqlen, is_packed, rows = self.in_proj(x), x.shape[1], cu_seqlens is not None, None
        if self.mlp_dim > 0:
            qkv, mlp = qkv.split([qkv.shape[2] - self.mlp_dim, self.mlp_dim], 2)
        if inference_params is not None:

            def allocate(layer: MHA, count: int) -> Any:
                return layer.allocate_inference_cache(count, inference_params.max_seqlen, qkv.dtype)

            whole_cache(self, inference_params, sequences, allocate)
            rows = key_values.open_rows(inference_params, self.layer_idx, sequences, is_packed, seq_idx is not None)

        if self.d_conv > 0:
            state = None if rows is None else rows.conv_state
            if state is not None and is_continued and seqlen == 1 and not is_packed:
                qkv = convolve_token(self.conv1d, qkv[:, 0], None, state).unsqueeze(1)
            else:
                documents = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
                qkv = convolve(self.conv1d, qkv, None, documents, state, is_continued)
        qk, v = qkv.unflatten(2, (-1, self.head_dim)).split([self.num_heads + self.num_heads_kv, self.num_heads_kv], 2)

        tokens = locate(x, seq_idx, cu_seqlens) if (is_packed or seq_idx is not None) and x.numel() > 0 else None
        if rows is not None:
            positions = rows.positions(seqlen, tokens)
        else:
            positions = torch.arange(seqlen, device=x.device)[None] if tokens is None else tokens.in_document
        if self.rotary_emb_dim > 0:
            qk = self.rotary_emb(qk, positions)
        q, k = qk.split([self.num_heads, self.num_heads_kv], 2)

        settings = bool(self.causal), self.softmax_scale
        if x.numel() == 0:
            y = q
        else:
            if rows is not None:
                key_values.append(rows, k, v, positions, tokens, is_packed)
            if rows is not None and is_continued:
                y = key_values.attend_to_cache(q, rows, positions, tokens, is_packed, *settings)
            elif tokens is not None:
                y = attend_within_documents(q, k, v, tokens, seq_idx is not None, *settings)
            else:
                y = attend(q, k, v, *settings)
        return self.out_proj(torch.cat([y.flatten(2), swiglu(mlp)], 2) if self.mlp_dim > 0 else y.flatten(2))
