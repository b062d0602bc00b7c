"""The language model, with the official names of modules and parameters."""

from functools import partial
from itertools import islice
from typing import Any, ClassVar, Optional, Union

import torch
from mamba3_transformers.package import m3
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models import interfaces
from vllm.model_executor.models.utils import AutoWeightsLoader, PPMissingLayer, make_layers, maybe_prefix
from vllm.sequence import IntermediateTensors

from .checkpoint import Weights, blank_model
from .mixer import Mamba3Mixer
from .settings import check_settings


class GatedMLP(nn.Module):
    def __init__(self, whole: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        d_model, width = whole.fc2.out_features, whole.fc2.in_features
        options = {"bias": False, "quant_config": quant_config, "return_bias": False}
        self.fc1 = MergedColumnParallelLinear(d_model, [width, width], prefix=f"{prefix}.fc1", **options)
        self.fc2 = RowParallelLinear(width, d_model, prefix=f"{prefix}.fc2", **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(m3.swiglu(self.fc1(x)))


def _with_storage(module: nn.Module, vllm_config: VllmConfig) -> nn.Module:
    return module.to(vllm_config.model_config.dtype).to_empty(device=torch.get_default_device())


def _make_block(blocks: nn.ModuleList, vllm_config: VllmConfig, prefix: str) -> nn.Module:
    """It keeps the package's norms, because vLLM's cannot hold the residual stream in float32."""
    block: Any = blocks[int(prefix.rpartition(".")[2])]
    block.mixer = Mamba3Mixer(block.mixer, vllm_config, f"{prefix}.mixer")
    _with_storage(block.norm, vllm_config)
    if block.mlp is not None:
        block.mlp = GatedMLP(block.mlp, vllm_config.quant_config, f"{prefix}.mlp")
        _with_storage(block.norm2, vllm_config)
    return block


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "intermediate_tensors": 0, "inputs_embeds": 0, "positions": 0})
class Mamba3Model(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config, stage = vllm_config.model_config.hf_config, get_pp_group()
        whole = blank_model(config).backbone
        self.padded_vocab_size = whole.embedding.num_embeddings
        self.embedding = PPMissingLayer()
        if stage.is_first_rank or (stage.is_last_rank and config.tie_embeddings):
            self.embedding = VocabParallelEmbedding(
                self.padded_vocab_size, config.d_model, prefix=f"{prefix}.embedding"
            )
        make_block = partial(_make_block, whole.layers, vllm_config)
        self.start_layer, self.end_layer, self.layers = make_layers(config.n_layer, make_block, f"{prefix}.layers")
        self.norm_f = _with_storage(whole.norm_f, vllm_config) if stage.is_last_rank else PPMissingLayer()

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embedding(input_ids)

    def forward(
        self,
        input_ids: Optional[Tensor],
        positions: Tensor,
        intermediate_tensors: Optional[IntermediateTensors] = None,
        inputs_embeds: Optional[Tensor] = None,
    ) -> Union[Tensor, IntermediateTensors]:
        if intermediate_tensors is not None:
            branch, residual = intermediate_tensors["hidden_states"], intermediate_tensors["residual"]
        else:
            branch, residual = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds, None
        for block in islice(self.layers, self.start_layer, self.end_layer):
            branch, residual = block(branch, residual)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": branch, "residual": residual})
        return self.norm_f(branch, residual)[0]


class Mamba3ForCausalLM(
    nn.Module,
    interfaces.HasInnerState,
    interfaces.IsAttentionFree,
    interfaces.IsHybrid,  # vLLM's first model runner counts accepted drafts for hybrids only
    interfaces.SupportsLoRA,
    interfaces.SupportsPP,
):
    packed_modules_mapping: ClassVar = {"fc1": ["fc1"]}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        check_settings(vllm_config)  # again, because no hook runs for a model that drafts for another
        self.config, self.quant_config = vllm_config.model_config.hf_config, vllm_config.quant_config
        self.backbone = Mamba3Model(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "backbone"))
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            sizes = self.backbone.padded_vocab_size, self.config.d_model
            self.lm_head = ParallelLMHead(
                *sizes, quant_config=self.quant_config, prefix=maybe_prefix(prefix, "lm_head")
            )
            if self.config.tie_embeddings:
                self.lm_head = self.lm_head.tie_weights(self.backbone.embedding)
        self.logits_processor = LogitsProcessor(self.config.vocab_size)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        return (get_temporal_copy_spec,)

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: torch.dtype, device: Any) -> IntermediateTensors:
        zeros = partial(torch.zeros, batch_size, self.config.d_model, device=device)
        residual = zeros(dtype=torch.float32 if self.config.residual_in_fp32 else dtype)
        return IntermediateTensors({"hidden_states": zeros(dtype=dtype), "residual": residual})

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.backbone.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: Optional[Tensor],
        positions: Tensor,
        intermediate_tensors: Optional[IntermediateTensors] = None,
        inputs_embeds: Optional[Tensor] = None,
    ) -> Union[Tensor, IntermediateTensors]:
        return self.backbone(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Optional[Tensor]:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights)
