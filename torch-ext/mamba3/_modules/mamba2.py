"""`Mamba2`: the Mamba-2 layer."""

import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._combined import mamba_split_conv1d_scan_combined
from .._core.checks import (
    MAX_D_STATE,
    MAX_HEADDIM,
    check_chunk_size,
    check_is_tensor,
    check_range,
    is_unmodified_linear,
)
from .._core.device import Device
from .._core.initialisation import check_step_sizes, exempt_from_weight_decay, random_dt_bias, teach
from .._core.internals import has_hooks
from .._mamba2 import mamba_chunk_scan_combined
from .._norm.modules import RMSNormGated
from .._selective import selective_state_update
from .convolution import convolve, convolve_token, filter_of, make_convolution
from .mamba1 import decay_rates
from .recurrent import Documents, RecurrentMixer, store


class Mamba2(RecurrentMixer):
    """A Mamba-2 layer: (B, S, d_model) in and out. It loads the official layer's state dict as it is.

    Args:
        d_ssm: how many of the `expand * d_model` channels go through the scan. The others are a gated MLP.
        chunk_size: a hint that changes the result only by rounding.
        use_mem_eff_path: the backward computes the convolution and the norm again instead of keeping them.
        process_group: must be None, which leaves `sequence_parallel` nothing to choose.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: Optional[float] = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: Optional[int] = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: Optional[int] = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        if process_group is not None:
            raise NotImplementedError("process_group: Mamba2 has no tensor parallelism here, so expected None")
        self.process_group, self.sequence_parallel, self.world_size, self.local_rank = None, sequence_parallel, 1, 0
        self.d_model, self.expand, self.d_inner = d_model, expand, int(expand * d_model)
        self.d_ssm = self.d_inner if d_ssm is None else d_ssm
        self.d_state, self.headdim, self.ngroups, self.D_has_hdim = d_state, headdim, ngroups, D_has_hdim
        self.d_conv, self.conv_init, self.activation = d_conv, conv_init, "silu"
        self.rmsnorm, self.norm_before_gate, self.dt_limit = rmsnorm, norm_before_gate, dt_limit
        self.chunk_size, self.use_mem_eff_path, self.layer_idx = chunk_size, use_mem_eff_path, layer_idx
        self._step_sizes, self._A_init_range = (dt_min, dt_max, dt_init_floor), tuple(A_init_range)
        self._check_settings()
        self.nheads = self.d_ssm // headdim

        # Random numbers are drawn in the official order, so that one seed gives both layers the same weights.
        widths = self._widths()
        self.in_proj = nn.Linear(d_model, sum(widths), bias, device, dtype)
        self.conv1d = make_convolution(widths[2], d_conv, conv_bias, device=device, dtype=dtype)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
            teach(_reset_conv1d, [self.conv1d], conv_init)
        self.act = nn.SiLU()
        self.dt_bias = nn.Parameter(torch.empty(self.nheads, device=device, dtype=dtype))
        self.A_log = nn.Parameter(torch.empty(self.nheads, device=device, dtype=dtype or torch.float32))
        self.D = nn.Parameter(torch.empty(self.d_ssm if D_has_hdim else self.nheads, device=device))
        Mamba2.reset_parameters(self)  # a subclass's may need more than there is yet
        if rmsnorm:
            self.norm = RMSNormGated(self.d_ssm, 1e-5, self.d_ssm // ngroups, norm_before_gate, device, dtype)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, device, dtype)

    def _check_settings(self) -> None:
        check_range("d_state", "a state size N", self.d_state, 1, MAX_D_STATE)
        check_range("headdim", "a head size P", self.headdim, 1, MAX_HEADDIM)
        check_chunk_size(self.chunk_size)
        check_step_sizes(*self._step_sizes[:2])
        if not 0 < self.d_ssm <= self.d_inner or self.d_ssm % self.headdim != 0:
            raise ValueError(
                f"d_ssm: expected a multiple of headdim = {self.headdim} up to expand * d_model = {self.d_inner}, "
                f"which is its default, got {self.d_ssm}"
            )
        nheads = self.d_ssm // self.headdim
        if self.ngroups < 1 or nheads % self.ngroups != 0:
            raise ValueError(f"ngroups: expected a divisor of the {nheads} heads, got {self.ngroups}")
        if len(self._A_init_range) != 2 or not 0 < self._A_init_range[0] <= self._A_init_range[1]:
            raise ValueError(f"A_init_range: expected (low, high) with 0 < low <= high, got {self._A_init_range}")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. As everywhere in torch.nn, submodules have their own method."""
        self.dt_bias.copy_(random_dt_bias(torch.rand_like(self.dt_bias), *self._step_sizes))
        self.A_log.copy_(torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*self._A_init_range).log())
        self.D.fill_(1)
        exempt_from_weight_decay(self.dt_bias, self.A_log, self.D)

    def forward(
        self,
        u: Tensor,
        seqlen: Optional[int] = None,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Map u, (B, S, d_model) or with `seqlen` (B * S, d_model), to the same shape. See `Mamba3.forward`."""
        documents = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        if seqlen is None:
            return self._mix("u", u, documents, inference_params)
        check_is_tensor("u", u)
        if u.dim() != 2 or seqlen < 1 or u.shape[0] % seqlen != 0:
            raise ValueError(f"u: expected shape (B * S, d_model) with S = seqlen = {seqlen}, got {tuple(u.shape)}")
        return self._mix("u", u.unflatten(0, (-1, seqlen)), documents, inference_params).flatten(0, 1)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None
    ) -> tuple[Tensor, Tensor]:
        """The zero `conv_state`, (B, C, d_conv) with the channels innermost, and `ssm_state`, (B, H, P, N)."""
        like = self.conv1d.weight
        conv_state = like.new_zeros(batch_size, self.d_conv, like.shape[0], dtype=dtype).mT
        return conv_state, like.new_zeros(batch_size, self.nheads, self.headdim, self.d_state, dtype=dtype)

    def _widths(self) -> list[int]:
        """Of the MLP's gate and values, of z, of x, B and C, and of dt, in the order of `in_proj`'s rows."""
        return [2 * (self.d_inner - self.d_ssm), self.d_ssm, self.d_ssm + 2 * self.ngroups * self.d_state, self.nheads]

    def _scan(self, u: Tensor, documents: Documents, cache: Optional[Sequence[Tensor]], is_continued: bool) -> Tensor:
        projected, A = self.in_proj(u), decay_rates(self.A_log)
        options: dict[str, Any] = {"dt_bias": self.dt_bias, "dt_limit": self.dt_limit, **documents}
        options.update(chunk_size=self.chunk_size, D=self.D.view(self.nheads, -1) if self.D_has_hdim else self.D)
        norm = self.norm if self.rmsnorm else None
        is_plain = norm is None or (type(norm) is RMSNormGated and not has_hooks(norm))
        if cache is None and self.use_mem_eff_path and is_plain:
            options.update(activation=self.activation, headdim=self.headdim, ngroups=self.ngroups)
            if norm is not None:
                options.update(rmsnorm_weight=norm.weight, rmsnorm_eps=norm.eps, norm_before_gate=self.norm_before_gate)
            if is_unmodified_linear(self.out_proj):
                options.update(outproj_weight=self.out_proj.weight, outproj_bias=self.out_proj.bias)
            y = mamba_split_conv1d_scan_combined(projected, filter_of(self.conv1d), self.conv1d.bias, A=A, **options)
            return y if "outproj_weight" in options else self.out_proj(y)

        conv_state, ssm_state = (None, None) if cache is None else cache
        mlp, z, xBC, dt = projected.split(self._widths(), -1)
        x, B, C = self._by_head(convolve(self.conv1d, xBC, self.activation, documents, conv_state, is_continued))
        options.update(z=self._gate(z), dt_softplus=True, initial_states=ssm_state if is_continued else None)
        if ssm_state is None:
            return self._finish(mamba_chunk_scan_combined(x, dt, A, B, C, **options), z, mlp)
        options["return_final_states" if documents["cu_seqlens"] is None else "return_varlen_states"] = True
        y, final = mamba_chunk_scan_combined(x, dt, A, B, C, **options)
        store("ssm_state", ssm_state, final)
        return self._finish(y, z, mlp)

    def _step(self, u: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Tensor:
        mlp, z, xBC, dt = self.in_proj(u).split(self._widths(), -1)
        x, B, C = self._by_head(convolve_token(self.conv1d, xBC, self.activation, conv_state))
        channels, dt_bias, (low, high) = x.shape[1:], None, self.dt_limit
        A = decay_rates(self.A_log)
        if low <= 0 and high == math.inf:
            dt_bias = self.dt_bias[:, None].expand(channels)
        else:
            dt = F.softplus(dt.to(A.dtype) + self.dt_bias, threshold=40).clamp(low, high)
        A, D = A[:, None, None].expand(*channels, self.d_state), self.D.view(self.nheads, -1).expand(channels)
        dt = dt.unsqueeze(2).expand(x.shape)
        y = selective_state_update(ssm_state, x, dt, A, B, C, D, self._gate(z), dt_bias, dt_bias is not None)
        return self._finish(y, z, mlp)

    def _by_head(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        groups = self.ngroups, self.d_state
        x, B, C = xBC.split([self.d_ssm, *[self.ngroups * self.d_state] * 2], -1)
        return x.unflatten(-1, (self.nheads, self.headdim)), B.unflatten(-1, groups), C.unflatten(-1, groups)

    def _gate(self, z: Tensor) -> Optional[Tensor]:
        """For the scan, unless the norm applies it."""
        return None if self.rmsnorm else z.unflatten(-1, (self.nheads, self.headdim))

    def _finish(self, y: Tensor, z: Tensor, mlp: Tensor) -> Tensor:
        y = self.norm(y.flatten(-2), z) if self.rmsnorm else y.flatten(-2)
        if mlp.shape[-1] > 0:
            gate, values = mlp.chunk(2, -1)
            y = torch.cat([F.silu(gate) * values, y], -1)
        return self.out_proj(y)


def _reset_conv1d(conv1d: nn.Conv1d, bound: float) -> None:
    type(conv1d).reset_parameters(conv1d)
    conv1d.weight.uniform_(-bound, bound)
