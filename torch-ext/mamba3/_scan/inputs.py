"""From the arguments as users give them to checked views with every axis."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    MAX_HEADDIM,
    MAX_RANK,
    Layout,
    check_cu_seqlens,
    check_d_state,
    check_dtype,
    check_is_tensor,
    check_range,
    check_tensor,
)
from .sizes import Sizes, count_sequences


class Inputs(NamedTuple):
    """Views of the caller's tensors, with any strides, in which SISO is rank 1."""

    q: Tensor  # (B, S, R, G, N)
    k: Tensor  # (B, S, R, G, N)
    v: Tensor  # (B, S, H, P)
    adt: Tensor  # (B, H, S)
    dt: Tensor  # (B, H, S)
    trap: Tensor  # (B, H, S)
    q_bias: Optional[Tensor] = None  # (H, R, N)
    k_bias: Optional[Tensor] = None  # (H, R, N)
    angles: Optional[Tensor] = None  # (B, S, 1 or H, A)
    mimo_v: Optional[Tensor] = None  # (H, R, P)
    mimo_z: Optional[Tensor] = None  # (H, R, P)
    mimo_o: Optional[Tensor] = None  # (H, R, P)
    z: Optional[Tensor] = None  # (B, S, H, P)
    D: Optional[Tensor] = None  # (H, 1 or P)
    norm_weight: Optional[Tensor] = None  # (H, P)


class Options(NamedTuple):
    interleaved: bool
    squash_angles: bool
    norm_eps: float
    keep_ranks: bool  # y is (B, S, R, H, P), not (B, S, H, P)


OPTIONAL_TENSORS = Inputs._fields[6:]
_KEYWORDS = frozenset([*OPTIONAL_TENSORS, "norm_eps", "rotary", "squash_angles"])


def sizes_of(inputs: Inputs, cu_seqlens: Optional[Tensor]) -> Sizes:
    (batch, seqlen, nheads, headdim), (_, _, rank, _, d_state) = inputs.v.shape, inputs.q.shape
    sequences, num_angles = count_sequences(batch, cu_seqlens), 0 if inputs.angles is None else inputs.angles.shape[3]
    return Sizes(batch, seqlen, sequences, nheads, headdim, d_state, num_angles, rank, inputs.v.dtype, inputs.v.device)


def output_layout(sizes: Sizes, keep_ranks: bool) -> Layout:
    if keep_ranks:
        return "B, S, R, H, P", (sizes.batch, sizes.seqlen, sizes.rank, sizes.nheads, sizes.headdim)
    return "B, S, H, P", (sizes.batch, sizes.seqlen, sizes.nheads, sizes.headdim)


def check_inputs(
    function: str,
    tensors: Sequence[Tensor],
    options: Mapping[str, Any],
    cu_seqlens: Optional[Tensor] = None,
    has_token_axis: bool = True,
) -> tuple[Inputs, Options, Sizes]:
    """Check the six tensors and the options of a public function. Without a token axis, they gain one of length 1."""
    for keyword in options:
        if keyword not in _KEYWORDS:
            raise TypeError(f"{function}() got an unexpected keyword argument '{keyword}'")
    q, k, v, adt, dt, trap = tensors
    q_bias, k_bias, angles, mimo_v, mimo_z, mimo_o, z, D, norm_weight = [options.get(name) for name in OPTIONAL_TENSORS]
    norm_eps, rotary = options.get("norm_eps", 1e-5), options.get("rotary")

    check_is_tensor("q", q)
    check_dtype("q", q.dtype, FLOAT_DTYPES)
    device = q.device
    main, side = (q.dtype,), (torch.float32, q.dtype)
    lead_axes, lead_dims = ("B, S", 2) if has_token_axis else ("B", 1)

    check_tensor("v", v, main, device)
    if v.dim() != lead_dims + 2:
        raise ValueError(f"v: expected shape ({lead_axes}, H, P), got {tuple(v.shape)}")
    lead, nheads, headdim = tuple(v.shape[:lead_dims]), v.shape[-2], v.shape[-1]
    if nheads < 1:
        raise ValueError(f"v: expected at least one head, got shape {tuple(v.shape)}")
    check_range("v", "a head size P", headdim, 1, MAX_HEADDIM)

    is_mimo = q.dim() == lead_dims + 3
    if not (is_mimo or q.dim() == lead_dims + 2) or q.shape[:lead_dims] != lead:
        raise ValueError(
            f"q: expected shape ({lead_axes}, G, N) or ({lead_axes}, R, G, N) with ({lead_axes}) = {lead} as in v, "
            f"got {tuple(q.shape)}"
        )
    rank, ngroups, d_state = q.shape[-3] if is_mimo else 1, q.shape[-2], q.shape[-1]
    check_range("q", "a rank R", rank, 1, MAX_RANK)
    check_d_state("q", d_state)
    if ngroups < 1 or nheads % ngroups != 0:
        raise ValueError(f"q: expected a number of groups G that divides the {nheads} heads of v, got {ngroups}")
    check_tensor("k", k, main, device, (lead_axes + (", R, G, N" if is_mimo else ", G, N"), tuple(q.shape)))

    per_token = ("B, H, S" if has_token_axis else "B, H", (lead[0], nheads, *lead[1:]))
    check_tensor("adt", adt, side, device, per_token)
    check_tensor("dt", dt, side, device, per_token)
    check_tensor("trap", trap, side, device, per_token)
    if z is not None:
        check_tensor("z", z, main, device, (lead_axes + ", H, P", tuple(v.shape)))

    if angles is not None:
        check_is_tensor("angles", angles)
        num_angles = angles.shape[-1] if angles.dim() > 0 else 0
        shared = (lead_axes + ", A", (*lead, num_angles))
        check_tensor("angles", angles, side, device, shared, (lead_axes + ", H, A", (*lead, nheads, num_angles)))
        check_range("angles", "a number of angles A", num_angles, 0, d_state // 2)
        if angles.dim() == lead_dims + 1:
            angles = angles.unsqueeze(-2)

    per_rank = ("H, R, N", (nheads, rank, d_state))
    bias_layouts = (("H, N", (nheads, d_state)), per_rank) if rank == 1 else (per_rank,)
    if q_bias is not None:
        check_tensor("q_bias", q_bias, side, device, *bias_layouts)
        q_bias = q_bias.unsqueeze(1) if q_bias.dim() == 2 else q_bias
    if k_bias is not None:
        check_tensor("k_bias", k_bias, side, device, *bias_layouts)
        k_bias = k_bias.unsqueeze(1) if k_bias.dim() == 2 else k_bias
    for name, projection in (("mimo_v", mimo_v), ("mimo_z", mimo_z), ("mimo_o", mimo_o)):
        if projection is not None:
            check_tensor(name, projection, side, device, ("H, R, P", (nheads, rank, headdim)))
    per_channel = ("H, P", (nheads, headdim))
    if D is not None:
        check_tensor("D", D, side, device, ("H,", (nheads,)), per_channel)
        D = D.unsqueeze(1) if D.dim() == 1 else D
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, side, device, per_channel, ("H * P,", (nheads * headdim,)))
        norm_weight = norm_weight.view(nheads, headdim) if norm_weight.dim() == 1 else norm_weight

    if not isinstance(norm_eps, (int, float)) or not norm_eps >= 0:
        raise ValueError(f"norm_eps: expected a number that is at least 0, got {norm_eps!r}")
    if rotary not in (None, "interleaved", "half"):
        raise ValueError(f"rotary: expected 'interleaved', 'half' or None, got {rotary!r}")

    if not is_mimo:
        q, k = q.unsqueeze(-3), k.unsqueeze(-3)
    if not has_token_axis:
        q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
        adt, dt, trap = adt.unsqueeze(2), dt.unsqueeze(2), trap.unsqueeze(2)
        angles = None if angles is None else angles.unsqueeze(1)
        z = None if z is None else z.unsqueeze(1)
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, lead[0], device)
    inputs = Inputs(q, k, v, adt, dt, trap, q_bias, k_bias, angles, mimo_v, mimo_z, mimo_o, z, D, norm_weight)
    interleaved = not is_mimo if rotary is None else rotary == "interleaved"
    settings = Options(
        interleaved, bool(options.get("squash_angles", True)), float(norm_eps), is_mimo and mimo_o is None
    )
    return inputs, settings, sizes_of(inputs, cu_seqlens)
