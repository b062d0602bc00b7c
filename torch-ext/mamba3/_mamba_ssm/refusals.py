"""What the official packages have and the alias does not, with the reason that an import of it gives."""

from typing import Optional

_STAGE = (
    "is a private stage of the official kernels (Triton, TileLang, CuTe or CUDA), and mamba3's kernels are not divided "
    "in the same places. Call the public function that it is a part of"
)
_TENSOR_PARALLEL = "is the official package's tensor parallelism, whose classes mamba3 does not have"
_UNOFFERED = "is not among the names that mamba3 offers in its place"

# By reason and by parent: modules, or names in a module.
_REFUSED = {
    _STAGE: {
        "causal_conv1d": "cpp_functions",
        "causal_conv1d.causal_conv1d_interface": "CausalConv1dFn",
        "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": "Mamba3Step",
        "mamba_ssm.ops.selective_scan_interface": "MambaInnerFn SelectiveScanFn rms_norm_forward selective_scan_cuda",
        "mamba_ssm.ops.tilelang.mamba3": (
            "mamba3_mimo_bwd mamba3_mimo_bwd_varlen mamba3_mimo_fwd mamba3_mimo_fwd_varlen"
        ),
        "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": "_Mamba3Function",
        "mamba_ssm.ops.triton": "k_activations softplus ssd_bmm ssd_chunk_scan ssd_chunk_state ssd_state_passing",
        "mamba_ssm.ops.triton.layer_norm": "LayerNormFn LayerNormLinearFn _layer_norm_bwd _layer_norm_fwd",
        "mamba_ssm.ops.triton.layernorm": "LayerNormFn LayerNormLinearFn _layer_norm_bwd _layer_norm_fwd",
        "mamba_ssm.ops.triton.layernorm_gated": "LayerNormFn _layer_norm_bwd _layer_norm_fwd",
        "mamba_ssm.ops.triton.mamba3": (
            "angle_dt grouped_head_reduction mamba3_mimo_utils mamba3_siso_bwd mamba3_siso_fwd utils"
        ),
        "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": "_Mamba3Function",
        "mamba_ssm.ops.triton.ssd_combined": (
            "MambaChunkScanCombinedFn MambaSplitConv1dScanCombinedFn _chunk_scan_chunk_state_bwd_dx "
            "_mamba_chunk_scan_combined_bwd _mamba_chunk_scan_combined_fwd selective_scan_bwd"
        ),
        "mamba_ssm.utils.determinism": "alloc_tile_workspace autotune_configs finalize_tile_workspace",
    },
    _TENSOR_PARALLEL: {
        "mamba_ssm": "distributed",
        "mamba_ssm.modules.mamba2": "ColumnParallelLinear RowParallelLinear",
    },
    _UNOFFERED: {
        "mamba_ssm.modules": "mamba2_simple ssd_minimal",
        "mamba_ssm.ops.triton.ssd_combined": "mamba_conv1d_scan_ref mamba_split_conv1d_scan_ref ssd_selective_scan",
    },
}
_REASONS = {
    f"{parent}.{name}": reason
    for reason, parents in _REFUSED.items()
    for parent, names in parents.items()
    for name in names.split()
}


def reason_for(path: str) -> Optional[str]:
    return f"{path} {_REASONS[path]}" if path in _REASONS else None
