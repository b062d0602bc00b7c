"""Models of transformers that are mapped to this package. Without transformers, importing this skips the file."""

import copy

import pytest
import torch
from kernels import LocalLayerRepository, Mode, kernelize, use_kernel_mapping

from .package import VARIANT, m3

transformers = pytest.importorskip("transformers", minversion="5.23")
if not transformers.utils.is_kernels_available():
    pytest.skip("this transformers does not accept this version of kernels", allow_module_level=True)

ATTENTION = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MIXER = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
TWO = {"num_hidden_layers": 2}
SIZES = {
    "Mamba": {**TWO, "state_size": 8, "use_bias": True},
    "FalconMamba": {**TWO, "state_size": 8},
    "Mamba2": {**TWO, "state_size": 16, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
    "Jamba": {
        **TWO,
        **ATTENTION,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    },
    "Bamba": {**TWO, **ATTENTION, **MIXER, "attn_layer_indices": [1]},
    "FalconH1": {**ATTENTION, **MIXER, "num_hidden_layers": 1, "mamba_d_ssm": 64, "head_dim": 16},
    "GraniteMoeHybrid": {
        **TWO,
        **ATTENTION,
        **MIXER,
        "layer_types": ["mamba", "mamba"],  # its attention keeps documents apart only with flash attention
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
    },
    "NemotronH": {
        **ATTENTION,
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 16,
        "ssm_state_size": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "Zamba2": {**TWO, **ATTENTION, "layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 16, "chunk_size": 8},
}
MAMBA2_HYBRIDS = ["Bamba", "FalconH1", "GraniteMoeHybrid", "NemotronH", "Zamba2"]


def both_ways(model, device):
    """The model as transformers runs it, and a copy that is mapped to this package."""
    theirs = model.to(device)
    with torch.no_grad():  # as initialised, biases are zero and the mixers barely move the logits
        for parameter in theirs.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    mapping = {name: {device: LocalLayerRepository(repo_path=VARIANT, layer_name=name)} for name in m3.layers.__all__}
    with use_kernel_mapping(mapping, inherit_mapping=False):
        return theirs, kernelize(copy.deepcopy(theirs), mode=Mode.TRAINING, device=device)
