"""The Mamba-1 and Mamba-2 mixers from `in_proj`'s output to their own, composed of this package's ops."""

import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ._conv import causal_conv1d_fn
from ._core.checks import check_axes, check_cu_seqlens
from ._core.documents import number_documents
from ._core.recomputation import Keeping, with_recomputation
from ._mamba2.scan import scan as mamba2_scan
from ._norm import rms_norm
from ._selective import selective_scan_fn


def mamba_inner_fn(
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
    B_proj_bias: Optional[Tensor] = None,
    C_proj_bias: Optional[Tensor] = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 0,
    b_rms_weight: Optional[Tensor] = None,
    c_rms_weight: Optional[Tensor] = None,
    dt_rms_weight: Optional[Tensor] = None,
    b_c_dt_rms_eps: float = 1e-6,
    *,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
) -> Tensor:
    """Mamba-1's convolution and SiLU, projections for delta, B and C, gated scan and output projection.

    Args:
        xz: (batch, 2 dim, L). x, then the gate z.
        conv1d_weight: (dim, 1, W).
        x_proj_weight: (rank + 2 N, dim). Yields delta's low-rank form, then B and C. The rows for B or C may be
            left out if it is given, as a constant (dim, N).
        delta_proj_weight: (dim, rank).
        checkpoint_lvl: with 1, the backward computes the convolution's output and delta again instead of keeping them.
        b_rms_weight, c_rms_weight, dt_rms_weight: Falcon-Mamba's norms on the three projections.
        seq_idx, cu_seqlens: part documents in the convolution and in the scan.

    Returns:
        (batch, L, rows of `out_proj_weight`).
    """
    for name, tensor, layout in (
        ("xz", xz, "batch, 2 dim, L"),
        ("conv1d_weight", conv1d_weight, "dim, 1, W"),
        ("x_proj_weight", x_proj_weight, "rank + 2 N, dim"),
        ("delta_proj_weight", delta_proj_weight, "dim, rank"),
        ("A", A, "dim, N"),
    ):
        check_axes(name, tensor, layout)
    if A.is_complex():
        raise TypeError(f"A: expected a real dtype, got {A.dtype}")
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl: expected 0 or 1, got {checkpoint_lvl!r}")
    (dim, d_state), rank = A.shape, delta_proj_weight.shape[1]
    if xz.shape[1] != 2 * dim:
        raise ValueError(f"xz: expected 2 dim = {2 * dim} channels, as A has {dim} rows, got {xz.shape[1]}")
    rows = rank + d_state * ((B is None) + (C is None))
    if x_proj_weight.shape[0] not in (rows, rank + 2 * d_state) or x_proj_weight.shape[1] != dim:
        raise ValueError(f"x_proj_weight: expected shape {(rows, dim)}, got {tuple(x_proj_weight.shape)}")

    for name, given, extras in (("B", B, (B_proj_bias, b_rms_weight)), ("C", C, (C_proj_bias, c_rms_weight))):
        if given is not None and (extras[0] is not None or extras[1] is not None):
            raise ValueError(f"{name}: expected neither a projection bias nor a norm for it when it is given")
    documents = _documents(seq_idx, cu_seqlens, (xz.shape[0], xz.shape[2]), xz.device)
    # Everything keeps the layout of xz, its gradient included, so that nothing has to be transposed.
    channels_last = bool(xz.stride(2) != 1)

    def convolve(x: Tensor, weight: Tensor, bias: Optional[Tensor], documents: Optional[Tensor]) -> Tensor:
        return causal_conv1d_fn(x, weight, bias, documents, activation="silu")

    def finished(part: Tensor, bias: Optional[Tensor], weight: Optional[Tensor]) -> Tensor:
        part = part if bias is None else part + bias.to(part.dtype)[:, None]
        return part if weight is None else rms_norm(part.mT, weight, eps=b_c_dt_rms_eps).mT

    dtype = xz.dtype

    def widen(low_rank: Tensor, weight: Tensor) -> Tensor:
        return _project(low_rank, weight, channels_last).to(dtype)

    def run(keeping: Keeping) -> Tensor:
        keeping.shared(xz)
        x, z = [half.mT for half in xz.mT.chunk(2, 2)] if channels_last else xz.chunk(2, 1)
        x = keeping.recomputed(convolve, x, conv1d_weight.squeeze(1), conv1d_bias, documents)
        projected = keeping.shared(_project(x, x_proj_weight, channels_last))
        keys = finished(projected[:, rank : rank + d_state], B_proj_bias, b_rms_weight) if B is None else B
        queries = finished(projected[:, -d_state:], C_proj_bias, c_rms_weight) if C is None else C
        delta = keeping.recomputed(widen, finished(projected[:, :rank], None, dt_rms_weight), delta_proj_weight)
        y: Any = selective_scan_fn(
            x, delta, A, keys, queries, D, z, delta_bias, delta_softplus, seq_idx=seq_idx, cu_seqlens=cu_seqlens
        )
        return _linear(y.mT, out_proj_weight, out_proj_bias)

    if checkpoint_lvl == 0:
        return run(Keeping())
    return with_recomputation(run, (xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, D, delta_bias))


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Optional[Tensor],
    dt_bias: Optional[Tensor],
    A: Tensor,
    D: Optional[Tensor],
    chunk_size: Optional[int],
    initial_states: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: Optional[str] = "silu",
    rmsnorm_weight: Optional[Tensor] = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Optional[Tensor] = None,
    outproj_bias: Optional[Tensor] = None,
    headdim: Optional[int] = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: Optional[torch.dtype] = None,
    *,
    cu_seqlens: Optional[Tensor] = None,
) -> Any:
    """Mamba-2's convolution, scan, gate, and if their weights are given, norm and output projection.

    Args:
        zxbcdt: (B, S, 2 M + 2 H P + 2 G N + H). The gate and the values of an MLP of M channels, usually none; then
            z, x, B, C and dt, of which x, B and C go through the convolution.
        conv1d_weight: (H P + 2 G N, W).
        headdim: P, which may be left out if D is (H, P).
        rmsnorm_weight: (H P,). The norm has G groups.

    The other arguments are those of `mamba_chunk_scan_combined` and `rms_norm`. dt goes through the softplus.
    Only `zxbcdt` and the scan's output are kept for the backward, which computes the rest again.

    Returns:
        y, or (y, final states). y is (B, S, M + H P), the MLP first, or as wide as the output projection.
    """
    check_axes("zxbcdt", zxbcdt, "B, S, 2 H P + 2 G N + H")
    check_axes("conv1d_weight", conv1d_weight, "H P + 2 G N, W")
    check_axes("A", A, "H")
    if headdim is None:
        if not isinstance(D, Tensor) or D.dim() != 2:
            raise ValueError("headdim: expected a number unless D is (H, P), got None")
        headdim = D.shape[1]
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("outproj_bias: expected outproj_weight as well, got None")
    nheads, convolved = A.shape[0], conv1d_weight.shape[0]
    dim = nheads * headdim
    if ngroups < 1 or convolved <= dim or (convolved - dim) % (2 * ngroups) != 0:
        raise ValueError(f"conv1d_weight: expected H P + 2 G N rows with H P = {dim}, G = {ngroups}, got {convolved}")
    mlp = zxbcdt.shape[2] - dim - convolved - nheads
    if mlp < 0 or mlp % 2 != 0:
        raise ValueError(
            f"zxbcdt: expected {dim + convolved + nheads} channels, or an even number more, got {zxbcdt.shape[2]}"
        )
    documents = _documents(seq_idx, cu_seqlens, (zxbcdt.shape[0], zxbcdt.shape[1]), zxbcdt.device)

    def convolve(xBC: Tensor, weight: Tensor, bias: Optional[Tensor], documents: Optional[Tensor]) -> Tensor:
        return causal_conv1d_fn(xBC.mT, weight, bias, documents, activation=activation).mT

    def finish(y: Tensor, z: Tensor, weight: Optional[Tensor], mlp_input: Optional[Tensor]) -> Tensor:
        if weight is not None:
            y = rms_norm(y, weight, z=z, eps=rmsnorm_eps, group_size=dim // ngroups, norm_before_gate=norm_before_gate)
        if mlp_input is None:
            return y
        gate, values = mlp_input.chunk(2, 2)
        return torch.cat([F.silu(gate) * values, y], 2)

    def run(keeping: Keeping) -> Any:
        *mlp_input, z, xBC, dt = keeping.shared(zxbcdt).split([mlp] * (mlp > 0) + [dim, convolved, nheads], 2)
        xBC = keeping.recomputed(convolve, xBC, conv1d_weight, conv1d_bias, documents)
        x, B, C = xBC.split([dim, (convolved - dim) // 2, (convolved - dim) // 2], 2)
        x, B, C = x.unflatten(2, (nheads, headdim)), B.unflatten(2, (ngroups, -1)), C.unflatten(2, (ngroups, -1))
        gate = z.unflatten(2, (nheads, headdim)) if rmsnorm_weight is None else None
        tensors = x, dt, A, B, C, D, gate, dt_bias, initial_states, seq_idx, cu_seqlens
        results = mamba2_scan(keeping, *tensors, chunk_size, True, dt_limit, return_final_states, False, state_dtype)
        y = (results[0] if return_final_states else results).flatten(2)
        rest = z, rmsnorm_weight, mlp_input[0] if mlp > 0 else None
        if outproj_weight is None:
            y = finish(y, *rest)
        else:
            y = y if rmsnorm_weight is None and mlp == 0 else keeping.recomputed(finish, keeping.shared(y), *rest)
            y = _linear(y, outproj_weight, outproj_bias)
        return (y, results[1]) if return_final_states else y

    return with_recomputation(run, (zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, outproj_weight))


def _documents(
    seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor], shape: tuple[int, int], device: torch.device
) -> Optional[Tensor]:
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, shape[0], device)
    return number_documents(seq_idx, cu_seqlens, shape, device)


def _project(x: Tensor, weight: Tensor, channels_last: bool) -> Tensor:
    """Mix the channels of a (batch, channels, L) tensor."""
    return F.linear(x.mT, weight).mT if channels_last else torch.bmm(weight.expand(x.shape[0], -1, -1), x)


def _linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    # transformers hands over a float32 copy of a 16-bit bias.
    return F.linear(x, weight, None if bias is None else bias.to(weight.dtype))
