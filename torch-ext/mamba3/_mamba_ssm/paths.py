"""Each official module that is offered, and what it holds. Programs also import names that a module only imports."""

from typing import Any

from .._combined import mamba_split_conv1d_scan_combined
from .._conv import causal_conv1d_fn, causal_conv1d_update
from .._core.caches import InferenceParams
from .._layer.mixer import heavy_tail_activation
from .._mamba2 import mamba_chunk_scan_combined
from .._model import official_generation as generation
from .._model.config import MambaConfig
from .._model.mixer_model import MixerModel, create_block, init_weights
from .._model.official import MambaLMHeadModel
from .._modules.block import Block, GatedMLP
from .._modules.mamba1 import Mamba
from .._modules.mamba2 import Mamba2
from .._modules.mha import MHA
from .._norm.modules import LayerNormGated, RMSNorm, RMSNormGated, layernorm_fn
from .._scan.official import mamba3_mimo
from .._selective import selective_scan_fn, selective_state_update
from . import decode, norm_references, norms, references, utilities
from .layer import Mamba3, mamba3_siso_combined


def _named(*values: Any, **renamed: Any) -> dict[str, Any]:
    return {**{value.__name__: value for value in values}, **renamed}


_CONVOLUTION = causal_conv1d_fn, causal_conv1d_update
_MAMBA1 = selective_scan_fn, utilities.mamba_inner_fn
_MAMBA2 = mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
_MIXERS = Mamba, Mamba2, Mamba3
_NORMS = RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn
_LOADERS = utilities.load_config_hf, utilities.load_state_dict_hf
_LAYER_NORM = _named(*_NORMS, norms.layer_norm_linear_fn, norm_references.layer_norm_ref, norm_references.rms_norm_ref)

MODULES: dict[str, dict[str, Any]] = {
    "causal_conv1d": _named(*_CONVOLUTION),
    "causal_conv1d.causal_conv1d_interface": _named(
        *_CONVOLUTION, references.causal_conv1d_ref, references.causal_conv1d_update_ref
    ),
    "causal_conv1d.causal_conv1d_varlen": _named(
        utilities.causal_conv1d_varlen_states, references.causal_conv1d_varlen_states_ref
    ),
    "mamba_ssm": _named(*_MAMBA1, *_MIXERS, MambaLMHeadModel),
    "mamba_ssm.models.config_mamba": _named(MambaConfig),
    "mamba_ssm.models.mixer_seq_simple": {
        **_named(MambaLMHeadModel, MixerModel, create_block, _init_weights=init_weights),
        **_named(*_MIXERS, *_NORMS, *_LOADERS, Block, GatedMLP, MHA, MambaConfig, generation.GenerationMixin),
    },
    "mamba_ssm.modules.block": _named(Block, RMSNorm, norms.layer_norm_fn),
    "mamba_ssm.modules.mamba2": _named(
        Mamba2, RMSNormGated, *_MAMBA2, *_CONVOLUTION, selective_state_update, utilities.causal_conv1d_varlen_states
    ),
    "mamba_ssm.modules.mamba3": _named(
        Mamba3,
        RMSNormGated,
        heavy_tail_activation,
        mamba3_siso_combined,
        decode.apply_rotary_qk_inference_fwd,
        decode.mamba3_step_fn,
        mamba3_mimo_combined=mamba3_mimo,
    ),
    "mamba_ssm.modules.mamba_simple": _named(Mamba, *_MAMBA1, *_CONVOLUTION, *_NORMS, selective_state_update),
    "mamba_ssm.modules.mha": _named(MHA, *_CONVOLUTION),
    "mamba_ssm.modules.mlp": _named(GatedMLP),
    "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": _named(decode.mamba3_step_fn),
    "mamba_ssm.ops.selective_scan_interface": _named(
        *_MAMBA1, causal_conv1d_fn, references.selective_scan_ref, references.mamba_inner_ref
    ),
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": _named(mamba3_mimo),
    "mamba_ssm.ops.triton.layer_norm": _LAYER_NORM,
    "mamba_ssm.ops.triton.layernorm": _LAYER_NORM,  # its name in mamba-ssm 1
    "mamba_ssm.ops.triton.layernorm_gated": _named(
        layernorm_fn,
        norms.rmsnorm_fn,
        RMSNorm=RMSNormGated,
        LayerNorm=LayerNormGated,
        rms_norm_ref=norm_references.gated_rms_norm_ref,
    ),
    "mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step": _named(decode.apply_rotary_qk_inference_fwd),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": _named(mamba3_siso_combined),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_step": _named(decode.mamba3_siso_step),
    "mamba_ssm.ops.triton.selective_state_update": _named(
        selective_state_update, references.selective_state_update_ref
    ),
    "mamba_ssm.ops.triton.ssd_combined": _named(
        *_MAMBA2, references.ssd_chunk_scan_combined_ref, utilities.mamba_chunk_scan
    ),
    "mamba_ssm.utils.determinism": _named(utilities.set_deterministic_mode, utilities.use_deterministic_mode),
    "mamba_ssm.utils.generation": _named(
        InferenceParams,
        generation.DecodingCGCache,
        generation.GenerationMixin,
        generation.capture_graph,
        generation.decode,
        generation.modify_logit_for_repetition_penalty,
        generation.modify_logits_for_min_p_filtering,
        generation.modify_logits_for_top_k_filtering,
        generation.modify_logits_for_top_p_filtering,
        generation.sample,
        generation.update_graph_cache,
    ),
    "mamba_ssm.utils.hf": _named(*_LOADERS),
    "mamba_ssm.utils.torch": _named(custom_fwd=utilities.custom_fwd, custom_bwd=utilities.custom_bwd),
}
