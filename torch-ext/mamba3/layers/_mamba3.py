"""Mamba-3's layer and operators, under the names that `mamba_ssm` gives them."""

from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
from torch import Tensor, nn

from .._layer import activation, calls
from .._scan import official


class Mamba3(nn.Module):
    """The forward of a module that has the parameters and fields of `mamba_ssm.Mamba3`."""

    can_torch_compile = True

    def forward(
        self,
        u: Tensor,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        inference_params: Any = None,
    ) -> Tensor:
        activation.warn_of_softplus_release(self)
        return calls.forward(self, u, seq_idx, cu_seqlens, inference_params)


class mamba3_siso_combined(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        Q: Tensor,
        K: Tensor,
        V: Tensor,
        ADT: Tensor,
        DT: Tensor,
        Trap: Tensor,
        Q_bias: Tensor,
        K_bias: Tensor,
        Angles: Tensor,
        D: Optional[Tensor] = None,
        Z: Optional[Tensor] = None,
        Input_States: Optional[Sequence[Tensor]] = None,
        chunk_size: int = 64,
        return_final_states: bool = False,
        cu_seqlens: Optional[Tensor] = None,
    ) -> Union[Tensor, tuple[Tensor, ...]]:
        return official.mamba3_siso_combined(
            Q,
            K,
            V,
            ADT,
            DT,
            Trap,
            Q_bias,
            K_bias,
            Angles,
            D,
            Z,
            Input_States,
            chunk_size,
            return_final_states,
            cu_seqlens,
        )


class mamba3_mimo(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        Q: Tensor,
        K: Tensor,
        V: Tensor,
        ADT: Tensor,
        DT: Tensor,
        Trap: Tensor,
        Q_bias: Tensor,
        K_bias: Tensor,
        MIMO_V: Tensor,
        MIMO_Z: Optional[Tensor],
        MIMO_Out: Optional[Tensor],
        Angles: Tensor,
        D: Optional[Tensor],
        Z: Optional[Tensor],
        chunk_size: int,
        rotary_dim_divisor: int,
        dtype: torch.dtype,
        return_state: bool = False,
        cu_seqlens: Optional[Tensor] = None,
        fuse_pregate_headwise_rms_norm: bool = False,
        outproj_norm_weight: Optional[Tensor] = None,
        outproj_norm_eps: float = 1e-5,
    ) -> Union[Tensor, tuple[Tensor, ...]]:
        return official.mamba3_mimo(
            Q,
            K,
            V,
            ADT,
            DT,
            Trap,
            Q_bias,
            K_bias,
            MIMO_V,
            MIMO_Z,
            MIMO_Out,
            Angles,
            D,
            Z,
            chunk_size,
            rotary_dim_divisor,
            dtype,
            return_state,
            cu_seqlens,
            fuse_pregate_headwise_rms_norm,
            outproj_norm_weight,
            outproj_norm_eps,
        )
