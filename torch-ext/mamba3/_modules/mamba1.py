"""`Mamba`: the Mamba-1 layer."""

import math
from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._combined import mamba_inner_fn
from .._core.checks import MAX_D_STATE, arithmetic_dtype, check_range, is_unmodified_linear
from .._core.device import Device
from .._core.initialisation import check_step_sizes, exempt_from_weight_decay, random_dt_bias, teach
from .._selective import selective_scan_fn, selective_state_update
from .convolution import convolve, convolve_token, filter_of, make_convolution
from .recurrent import Documents, RecurrentMixer, store


class Mamba(RecurrentMixer):
    """A Mamba-1 layer: (B, S, d_model) in and out. It loads the official layer's state dict as it is.

    With `use_fast_path`, the backward computes the convolution and the step sizes again instead of keeping them.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: Union[int, str] = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: Optional[int] = None,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        width, factory = int(expand * d_model), {"device": device, "dtype": dtype}
        check_range("d_state", "a state size N", d_state, 1, MAX_D_STATE)
        check_step_sizes(dt_min, dt_max)
        if width < 1:
            raise ValueError(f"expand * d_model: expected at least 1, got {width}")
        if isinstance(rank, str) or rank < 1:
            raise ValueError(f"dt_rank: expected 'auto' or a positive integer, got {dt_rank!r}")
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init: expected 'random' or 'constant', got {dt_init!r}")
        self.d_model, self.d_inner, self.expand, self.d_state, self.d_conv = d_model, width, expand, d_state, d_conv
        self.dt_rank, self.use_fast_path, self.layer_idx, self.activation = rank, use_fast_path, layer_idx, "silu"

        # Random numbers are drawn in the official order, so that one seed gives both layers the same weights.
        self.in_proj = nn.Linear(d_model, 2 * width, bias, device, dtype)
        self.conv1d = make_convolution(width, d_conv, conv_bias, **factory)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(width, rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(rank, width, True, device, dtype)
        settings = dt_init == "constant", rank**-0.5 * dt_scale, dt_min, dt_max, dt_init_floor
        _draw_step_sizes(self.dt_proj, *settings)
        teach(_reset_dt_proj, [self.dt_proj], *settings)
        self.A_log = nn.Parameter(torch.empty(width, d_state, device=device, dtype=torch.float32))
        self.D = nn.Parameter(torch.empty(width, device=device))
        Mamba.reset_parameters(self)  # a subclass's may need more than there is yet
        self.out_proj = nn.Linear(width, d_model, bias, device, dtype)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. As everywhere in torch.nn, submodules have their own method."""
        self.A_log.copy_(torch.ones_like(self.A_log, dtype=torch.float32).cumsum(1).log())
        self.D.fill_(1)
        exempt_from_weight_decay(self.A_log, self.D)

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
    ) -> Tensor:
        """Map (B, S, d_model) to the same shape. The other arguments are those of `Mamba3.forward`."""
        return self._mix(
            "hidden_states", hidden_states, {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}, inference_params
        )

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None
    ) -> tuple[Tensor, Tensor]:
        """The zero `conv_state`, (B, d_inner, d_conv), and `ssm_state`, (B, d_inner, d_state)."""
        like, rows = self.conv1d.weight, (batch_size, self.d_inner)
        return like.new_zeros(*rows, self.d_conv, dtype=dtype), like.new_zeros(*rows, self.d_state, dtype=dtype)

    def _scan(self, u: Tensor, documents: Documents, cache: Optional[Sequence[Tensor]], is_continued: bool) -> Tensor:
        xz, A = self.in_proj(u), decay_rates(self.A_log)
        options: dict[str, Any] = {"D": self.D, "delta_softplus": True, **documents}
        linears = self.x_proj, self.dt_proj, self.out_proj
        is_fused = cache is None and self.use_fast_path and self.activation in ("silu", "swish")
        if is_fused and self.x_proj.bias is None and all([is_unmodified_linear(x) for x in linears]):  # noqa: C419
            conv1d = filter_of(self.conv1d).unsqueeze(1), self.conv1d.bias
            weights = *conv1d, *[linear.weight for linear in linears], self.out_proj.bias
            return mamba_inner_fn(xz.mT, *weights, A, delta_bias=self.dt_proj.bias, checkpoint_lvl=1, **options)

        conv_state, ssm_state = (None, None) if cache is None else cache
        x, z = xz.chunk(2, 2)
        x = convolve(self.conv1d, x, self.activation, documents, conv_state, is_continued)
        dt, dt_bias, B, C = self._select(x)
        options.update(z=z.mT, delta_bias=dt_bias, initial_state=ssm_state if is_continued else None)
        y, final = selective_scan_fn(x.mT, dt.mT, A, B.mT, C.mT, return_last_state=True, **options)
        if ssm_state is not None:
            store("ssm_state", ssm_state, final)
        return self.out_proj(y.mT)

    def _step(self, u: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Tensor:
        x, z = self.in_proj(u).chunk(2, 1)
        x = convolve_token(self.conv1d, x, self.activation, conv_state)
        (dt, dt_bias, B, C), A = self._select(x), decay_rates(self.A_log)
        return self.out_proj(selective_state_update(ssm_state, x, dt, A, B, C, self.D, z, dt_bias, True))

    def _select(self, x: Tensor) -> tuple[Tensor, Optional[Tensor], Tensor, Tensor]:
        """Each token's step size, a bias that is still to be added to it, and its B and C."""
        low_rank, B, C = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1)
        if is_unmodified_linear(self.dt_proj):  # the scan adds the bias in float32
            return F.linear(low_rank, self.dt_proj.weight), self.dt_proj.bias, B, C
        return self.dt_proj(low_rank), None, B, C


def decay_rates(A_log: Tensor) -> Tensor:
    return -A_log.to(arithmetic_dtype(A_log.dtype)).exp()


@torch.no_grad()
def _draw_step_sizes(dt_proj: Any, is_constant: bool, bound: float, dt_min: float, dt_max: float, floor: float) -> None:
    if is_constant:
        dt_proj.weight.fill_(bound)
    else:
        dt_proj.weight.uniform_(-bound, bound)
    dt_proj.bias.copy_(random_dt_bias(torch.rand_like(dt_proj.bias), dt_min, dt_max, floor))
    dt_proj.bias._no_reinit = True  # a model zeroes the other biases


def _reset_dt_proj(dt_proj: nn.Linear, *settings: Any) -> None:
    type(dt_proj).reset_parameters(dt_proj)
    _draw_step_sizes(dt_proj, *settings)
