"""The Mamba-3 layer: vLLM's projections around one custom op, which its compiler does not look into."""

from typing import Any

import torch
from mamba3_transformers.package import m3
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from . import pages
from .backend import Mamba3Backend
from .projection import InputProjection
from .settings import MIXER_OP

_Heads: Any = m3.Mamba3Mixer


class Mamba3Mixer(_Heads, MambaBase):
    """One rank's part of `whole`, a `Mamba3` on the meta device, under the same names."""

    mamba_type = MambaAttentionBackendEnum.MAMBA2
    kv_cache: tuple[Tensor, ...]  # the pages, and then the four parts of the state in them

    def __init__(self, whole: Any, vllm_config: VllmConfig, prefix: str) -> None:
        rank, dtype = get_tensor_model_parallel_rank(), vllm_config.model_config.dtype
        settings = {**vllm_config.model_config.hf_config.ssm_cfg, "A_activation": whole.A_activation}
        del settings["layer"]
        super().__init__(whole.d_model, shard=(rank, get_tensor_model_parallel_world_size()), dtype=dtype, **settings)
        for name, parameter in self.named_parameters():
            parameter.weight_loader = lambda own, stored, name=name: own.data.copy_(self.take_shard(name, stored))

        stored_rows, quant_config = whole.in_proj.out_features, vllm_config.quant_config
        rows = self.take_shard("in_proj.weight", torch.arange(stored_rows, device="cpu"))
        self.in_proj = InputProjection(whole.d_model, stored_rows, rows, quant_config, f"{prefix}.in_proj")
        self.out_proj = RowParallelLinear(
            whole.d_inner,
            whole.d_model,
            False,
            quant_config=quant_config,
            prefix=f"{prefix}.out_proj",
            return_bias=False,
        )

        chosen = vllm_config.cache_config.mamba_ssm_cache_dtype
        ssm_dtype = torch.float32 if chosen == "auto" else getattr(torch, chosen)
        self.row = self.allocate_inference_cache(1, device="meta", ssm_dtype=ssm_dtype)
        # Rounded to the nearest, a 16-bit state would miss a slow decay. Each layer and rank counts in its own range.
        seed = None if ssm_dtype == torch.float32 else torch.tensor(whole.layer_idx << 48 | rank << 40)
        self.register_buffer("seed", seed, persistent=False)

        self.prefix, self.kv_cache = prefix, ()
        vllm_config.compilation_config.static_forward_context[prefix] = self

    def get_attn_backend(self) -> type:
        return Mamba3Backend

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return ((pages.page_size(self.row),),)

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return (torch.int8,)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """vLLM copies states in the first tensor only, and frees the views along with it."""
        super().bind_kv_cache(kv_cache)
        self.kv_cache += pages.pool_in(self.kv_cache[0], self.row)

    def forward(self, u: Tensor, inference_params: None = None) -> Tensor:
        projected = self.in_proj(u)
        out = projected.new_empty(u.shape[0], self.d_inner)
        getattr(torch.ops.vllm, MIXER_OP)(projected, out, _encode_layer_name(self.prefix))
        return self.out_proj(out)

    def mix_batch(self, projected: Tensor, out: Tensor, metadata: Any) -> None:
        if metadata is None:
            # The engine has no cache yet. It may be measuring how much memory a batch takes.
            bounds = torch.arange(2, dtype=torch.int32, device=out.device)
            prompts = m3.Prompts(bounds * len(out), bounds[:1])
            super().forward(projected, self.allocate_inference_cache(1), prompts=prompts, out=out)
            return
        seed = None if self.seed is None or metadata.decodes is None else self.seed.add_(1)
        super().forward(projected, self.kv_cache[1:], metadata.decodes, metadata.prompts, out=out, seed=seed)


@eager_break_during_capture
def _mix(projected: Tensor, out: Tensor, layer_name: LayerNameType) -> None:
    name, context = _resolve_layer_name(layer_name), get_forward_context()
    context.no_compile_layers[name].mix_batch(projected, out, (context.attn_metadata or {}).get(name))


direct_register_custom_op(MIXER_OP, _mix, mutates_args=["out"])
