"""The functions that the Mamba-1 and Mamba-2 models of transformers look for, each as a class of its name.

`kernelize` wants as many parameters as transformers' own function has, so these signatures are not `mamba_ssm`'s.
A model passes all the keywords of its `forward` along, and most of those are meant for other layers.
"""

import importlib.metadata
import inspect
import math
from collections.abc import Sequence
from typing import Any, Optional

from torch import Tensor, nn

from .. import _combined, _conv, _mamba2, _selective
from .._core.checks import check_axes
from ._packing import convolution_seq_idx, packing_of, scan_seq_idx

_FIRST_TRANSFORMERS_WITH_DILATION = (5, 26)


def _options(keywords: dict[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    return {name: keywords[name] for name in taken if name in keywords}


class causal_conv1d_fn(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Optional[Tensor] = None,
        activation: Optional[str] = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Any:
        check_axes("x", hidden_states, "B, C, L")
        seq_idx = convolution_seq_idx(kwargs, (hidden_states.shape[0], hidden_states.shape[2]), hidden_states.device)
        states = _options(kwargs, ("initial_states", "return_final_states", "final_states_out"))
        return _conv.causal_conv1d_fn(
            hidden_states, weight, bias, seq_idx, activation=activation, dilation=dilation, **states
        )


def _transformers_has_dilation() -> bool:
    try:
        major, minor = importlib.metadata.version("transformers").split(".")[:2]
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= _FIRST_TRANSFORMERS_WITH_DILATION


if not _transformers_has_dilation():
    # `kernelize` counts the parameters, so this one must seem to be among the keywords, where it works all the same.
    _signature = inspect.signature(causal_conv1d_fn.forward)
    causal_conv1d_fn.forward.__signature__ = _signature.replace(  # type: ignore[attr-defined]
        parameters=[parameter for name, parameter in _signature.parameters.items() if name != "dilation"]
    )


class causal_conv1d_update(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Optional[Tensor] = None,
        activation: Optional[str] = None,
    ) -> Tensor:
        return _conv.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


class selective_scan_fn(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Optional[Tensor] = None,
        z: Optional[Tensor] = None,
        delta_bias: Optional[Tensor] = None,
        delta_softplus: bool = False,
        return_last_state: bool = False,
        use_mambapy: bool = False,  # these two choose among transformers' own ways to the same result
        use_associative_scan: bool = False,
        **kwargs: Any,
    ) -> Any:
        check_axes("u", hidden_states, "batch, dim, L")
        seq_idx = scan_seq_idx(kwargs, (hidden_states.shape[0], hidden_states.shape[2]), hidden_states.device)
        options = _options(kwargs, ("initial_state",))
        return _selective.selective_scan_fn(
            hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state, seq_idx=seq_idx, **options
        )


class selective_state_update(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        state: Tensor,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Optional[Tensor] = None,
        dt_bias: Optional[Tensor] = None,
        dt_softplus: bool = False,
        z: Optional[Tensor] = None,
        **kwargs: Any,
    ) -> Tensor:
        options = _options(kwargs, ("state_batch_indices",))
        return _selective.selective_state_update(
            state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus, **options
        )


class mamba_inner_fn(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        xz: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Optional[Tensor],
        x_proj_weight: Tensor,
        delta_proj_weight: Tensor,
        out_proj_weight: Tensor,
        out_proj_bias: Optional[Tensor],
        A: Tensor,
        B: Optional[Tensor] = None,
        C: Optional[Tensor] = None,
        D: Optional[Tensor] = None,
        delta_bias: Optional[Tensor] = None,
        delta_softplus: bool = True,
        b_rms_weight: Optional[Tensor] = None,
        c_rms_weight: Optional[Tensor] = None,
        dt_rms_weight: Optional[Tensor] = None,
        b_c_dt_rms_eps: float = 1e-6,
        **kwargs: Any,
    ) -> Tensor:
        check_axes("xz", xz, "batch, 2 dim, L")
        if dt_rms_weight is not None:  # Falcon-Mamba's is all ones, and as wide as the mixer instead of the rank
            dt_rms_weight = dt_rms_weight[: delta_proj_weight.shape[1]]
        return _combined.mamba_inner_fn(
            xz,
            conv1d_weight,
            conv1d_bias,
            x_proj_weight,
            delta_proj_weight,
            out_proj_weight,
            out_proj_bias,
            A,
            B,
            C,
            D,
            delta_bias,
            delta_softplus=delta_softplus,
            b_rms_weight=b_rms_weight,
            c_rms_weight=c_rms_weight,
            dt_rms_weight=dt_rms_weight,
            b_c_dt_rms_eps=b_c_dt_rms_eps,
            **packing_of(kwargs, (xz.shape[0], xz.shape[2]), xz.device),
            **_options(kwargs, ("B_proj_bias", "C_proj_bias", "checkpoint_lvl")),
        )


class mamba_chunk_scan_combined(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Optional[Tensor] = None,
        dt_bias: Optional[Tensor] = None,
        initial_states: Optional[Tensor] = None,
        dt_softplus: bool = False,
        dt_limit: Sequence[float] = (0.0, math.inf),
        return_final_states: bool = False,
        **kwargs: Any,
    ) -> Any:
        check_axes("x", hidden_states, "B, S, H, P")
        return _mamba2.mamba_chunk_scan_combined(
            hidden_states,
            dt,
            A,
            B,
            C,
            chunk_size,
            D,
            dt_bias=dt_bias,
            initial_states=initial_states,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            return_final_states=return_final_states,
            **packing_of(kwargs, (hidden_states.shape[0], hidden_states.shape[1]), hidden_states.device),
            **_options(kwargs, ("z", "return_varlen_states", "state_dtype")),
        )


class mamba_split_conv1d_scan_combined(nn.Module):
    can_torch_compile = True

    def forward(
        self,
        zxbcdt: Tensor,
        conv1d_weight: Tensor,
        conv1d_bias: Optional[Tensor],
        dt_bias: Tensor,
        A: Tensor,
        D: Tensor,
        chunk_size: int,
        initial_states: Optional[Tensor] = None,
        dt_limit: Sequence[float] = (0.0, math.inf),
        return_final_states: bool = False,
        activation: str = "silu",
        rmsnorm_weight: Optional[Tensor] = None,
        rmsnorm_eps: float = 1e-6,
        outproj_weight: Optional[Tensor] = None,
        outproj_bias: Optional[Tensor] = None,
        headdim: Optional[int] = None,
        ngroups: int = 1,
        norm_before_gate: bool = True,
        **kwargs: Any,
    ) -> Any:
        check_axes("zxbcdt", zxbcdt, "B, S, 2 H P + 2 G N + H")
        return _combined.mamba_split_conv1d_scan_combined(
            zxbcdt,
            conv1d_weight,
            conv1d_bias,
            dt_bias,
            A,
            D,
            chunk_size,
            initial_states,
            dt_limit=dt_limit,
            return_final_states=return_final_states,
            activation=activation,
            rmsnorm_weight=rmsnorm_weight,
            rmsnorm_eps=rmsnorm_eps,
            outproj_weight=outproj_weight,
            outproj_bias=outproj_bias,
            headdim=headdim,
            ngroups=ngroups,
            norm_before_gate=norm_before_gate,
            **packing_of(kwargs, (zxbcdt.shape[0], zxbcdt.shape[1]), zxbcdt.device),
            **_options(kwargs, ("state_dtype",)),
        )
