"""What lies between the layer's two projections, and how the first one's output becomes the scan's arguments."""

import math
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype, check_tensor, is_plain_linear
from .._core.device import kernels_serve
from .._scan.sizes import Sizes, count_sequences

A_ACTIVATIONS = ("heavy_tail", "softplus")
SCAN_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
ROW_ALIGNMENT = 8  # elements
_SOFTPLUS_THRESHOLD = 20  # as in torch


class Mixer(NamedTuple):
    """A layer's parameters and settings, less its projections."""

    dt_bias: Tensor  # (H,)
    B_weight: Tensor  # (N,)
    C_weight: Tensor  # (N,)
    B_bias: Tensor  # (H, R, N)
    C_bias: Tensor  # (H, R, N)
    D: Tensor  # (H,)
    mimo_x: Optional[Tensor]  # (H, R, P); None for SISO, as are the next two
    mimo_z: Optional[Tensor]
    mimo_o: Optional[Tensor]
    norm_weight: Optional[Tensor]  # (H * P,)
    headdim: int
    ngroups: int
    num_angles: int
    B_eps: float
    C_eps: float
    norm_eps: float
    A_floor: float
    A_activation: str
    chunk_size: Optional[int]
    path: Optional[str]
    batch_invariant: bool


MIXER_TENSOR_COUNT = Mixer._fields.index("headdim")


def mixer_of(layer: Any, dtype: torch.dtype) -> Mixer:
    """Read our `Mamba3` or the official one. Each parameter comes out in float32 or in `dtype`, the projection's."""

    def usable(parameter: Tensor) -> Tensor:
        return parameter if parameter.dtype in (torch.float32, dtype) else parameter.float()

    is_mimo, B_norm, C_norm = layer.is_mimo, layer.B_norm, layer.C_norm
    norm = layer.norm if layer.is_outproj_norm else None
    group = getattr(layer, "head_group", None)
    B_weight, C_weight = (B_norm.weight, C_norm.weight) if group is None else group.norm_weights(layer)
    return Mixer(
        dt_bias=usable(layer.dt_bias),
        B_weight=usable(B_weight),
        C_weight=usable(C_weight),
        B_bias=usable(layer.B_bias),
        C_bias=usable(layer.C_bias),
        D=usable(layer.D),
        mimo_x=usable(layer.mimo_x) if is_mimo else None,
        mimo_z=usable(layer.mimo_z) if is_mimo else None,
        mimo_o=usable(layer.mimo_o) if is_mimo else None,
        norm_weight=None if norm is None else usable(norm.weight),
        headdim=layer.headdim,
        ngroups=layer.num_bc_heads,
        num_angles=layer.num_rope_angles,
        B_eps=B_norm.eps,
        C_eps=C_norm.eps,
        norm_eps=1e-5 if norm is None else norm.eps,
        A_floor=layer.A_floor,
        A_activation=getattr(layer, "A_activation", A_ACTIVATIONS[0]),
        chunk_size=layer.chunk_size,
        path=getattr(layer, "path", None),
        batch_invariant=getattr(layer, "batch_invariant", False),
    )


def projection_widths(nheads: int, headdim: int, rank: int, ngroups: int, d_state: int, num_angles: int) -> list[int]:
    """The widths of z, x, B, C, dt, A, trap and the angles, in the order of `in_proj`'s rows."""
    return [nheads * headdim] * 2 + [rank * ngroups * d_state] * 2 + [nheads] * 3 + [num_angles]


def widths_of(layer: Any) -> list[int]:
    sizes = layer.nheads, layer.headdim, layer.mimo_rank, layer.num_bc_heads, layer.d_state, layer.num_rope_angles
    return projection_widths(*sizes)


def project(layer: Any, u: Tensor) -> Tensor:
    """`layer.in_proj(u)`, if possible with rows padded to the alignment that the products and the scan want."""
    linear, width = layer.in_proj, sum(widths_of(layer))
    padding = -width % ROW_ALIGNMENT
    if padding and kernels_serve(u) and is_plain_linear(linear) and linear.weight.shape[0] == width:
        return F.linear(u, F.pad(linear.weight, (0, 0, 0, padding)))
    if padding and kernels_serve(u) and getattr(type(linear), "takes_padding", False):
        return linear(u, padding)
    return linear(u)


def in_scan_dtype(layer: Any, projected: Tensor) -> tuple[Tensor, torch.dtype]:
    """The projection as the scan takes it, and the dtype that it had, in which `out_proj` takes the result."""
    dtype, scan_dtype = projected.dtype, getattr(layer, "scan_dtype", None)
    return projected if scan_dtype is None or dtype != torch.float32 else projected.to(scan_dtype), dtype


def sizes_of(projected: Tensor, B_bias: Tensor, headdim: int, num_angles: int, cu_seqlens: Optional[Tensor]) -> Sizes:
    batch, seqlen = projected.shape[0], projected.shape[1] if projected.dim() == 3 else 1
    (nheads, rank, d_state), sequences = B_bias.shape, count_sequences(batch, cu_seqlens)
    return Sizes(
        batch, seqlen, sequences, nheads, headdim, d_state, num_angles, rank, projected.dtype, projected.device
    )


def check_mixer(projected: Tensor, mixer: Mixer) -> None:
    """Raise unless the parameters fit each other and a (B, S, width) projection, which may be padded."""
    dtypes, device = (torch.float32, projected.dtype), projected.device
    if mixer.B_bias.dim() != 3:
        raise ValueError(f"B_bias: expected shape (H, R, N), got {tuple(mixer.B_bias.shape)}")
    nheads, rank, d_state = mixer.B_bias.shape
    width = sum(projection_widths(nheads, mixer.headdim, rank, mixer.ngroups, d_state, mixer.num_angles))
    if projected.shape[-1] not in (width, width + -width % ROW_ALIGNMENT):
        raise ValueError(f"in_proj: expected {width} output features, got {projected.shape[-1]}")
    per_head, per_column = ("H,", (nheads,)), ("N,", (d_state,))
    bias, projection = ("H, R, N", (nheads, rank, d_state)), ("H, R, P", (nheads, rank, mixer.headdim))
    for name, parameter, layout in (
        ("dt_bias", mixer.dt_bias, per_head),
        ("B_norm.weight", mixer.B_weight, per_column),
        ("C_norm.weight", mixer.C_weight, per_column),
        ("B_bias", mixer.B_bias, bias),
        ("C_bias", mixer.C_bias, bias),
        ("D", mixer.D, per_head),
        ("mimo_x", mixer.mimo_x, projection),
        ("mimo_z", mixer.mimo_z, projection),
        ("mimo_o", mixer.mimo_o, projection),
        ("norm.weight", mixer.norm_weight, ("H * P,", (nheads * mixer.headdim,))),
    ):
        if parameter is not None:
            check_tensor(name, parameter, dtypes, device, layout)
    if mixer.mimo_x is None and rank != 1:
        raise ValueError(f"B_bias: expected rank 1 in a SISO layer, got shape {tuple(mixer.B_bias.shape)}")
    if mixer.A_activation not in A_ACTIVATIONS:
        raise ValueError(f"A_activation: expected one of {A_ACTIVATIONS}, got {mixer.A_activation!r}")


def heavy_tail_activation(x: Tensor) -> Tensor:
    return torch.where(x < 0, 1 / (1 + x.abs()), 1 + x)


def _softplus_anywhere(x: Tensor) -> Tensor:
    """On the CPU, `F.softplus` rounds the elements at the end of a tensor otherwise than the rest."""
    return torch.where(x > _SOFTPLUS_THRESHOLD, x, x.clamp_max(_SOFTPLUS_THRESHOLD).exp().log1p())


def _mean_in_one_order(x: Tensor) -> Tensor:
    """Over the last axis, which stays. The order of `torch.mean` depends on how many rows there are."""
    count = x.shape[-1]
    while (width := x.shape[-1]) > 1:
        first, second = F.pad(x, (0, width % 2)).chunk(2, -1)
        x = first + second
    return x / count


def scan_arguments(
    projected: Tensor, mixer: Mixer, starts: Optional[Tensor] = None
) -> tuple[list[Tensor], dict[str, Any]]:
    """The six tensors and the options of the scan, from a (B, S, width) projection, in plain PyTorch.

    `starts`, (B, S) booleans, marks tokens that forget everything before them.
    """
    nheads, rank, d_state = mixer.B_bias.shape
    widths = projection_widths(nheads, mixer.headdim, rank, mixer.ngroups, d_state, mixer.num_angles)
    z, x, B, C, dt, A, trap, angles, _ = projected.split([*widths, projected.shape[-1] - sum(widths)], -1)
    real = arithmetic_dtype(projected.dtype)
    key_shape = (mixer.ngroups, d_state) if mixer.mimo_x is None else (rank, mixer.ngroups, d_state)

    def normalised(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = torch.unflatten(rows, -1, key_shape).to(real)
        mean_square = (
            _mean_in_one_order(rows.square()) if mixer.batch_invariant else rows.square().mean(-1, keepdim=True)
        )
        return (rows * torch.rsqrt(mean_square + eps) * weight).to(projected.dtype)

    softplus: Any = _softplus_anywhere if mixer.batch_invariant else F.softplus
    dt, A = softplus(dt.to(real) + mixer.dt_bias), A.to(real)
    rate = softplus(A) if mixer.A_activation == "softplus" else heavy_tail_activation(A)
    adt = -rate.clamp_min(mixer.A_floor) * dt
    if starts is not None:
        adt = adt.masked_fill(starts.unsqueeze(-1), -math.inf)
    q, k = normalised(C, mixer.C_weight, mixer.C_eps), normalised(B, mixer.B_weight, mixer.B_eps)
    return [q, k, torch.unflatten(x, -1, (nheads, mixer.headdim)), adt.mT, dt.mT, trap.mT], {
        "q_bias": mixer.C_bias,
        "k_bias": mixer.B_bias,
        "angles": angles if mixer.num_angles else None,
        "mimo_v": mixer.mimo_x,
        "mimo_z": mixer.mimo_z,
        "mimo_o": mixer.mimo_o,
        "z": torch.unflatten(z, -1, (nheads, mixer.headdim)),
        "D": mixer.D,
        "norm_weight": mixer.norm_weight,
        "norm_eps": mixer.norm_eps,
    }
