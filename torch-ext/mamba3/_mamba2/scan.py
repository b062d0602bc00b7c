"""`mamba_chunk_scan_combined`, by the Mamba-3 scan."""

import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype, check_chunk_size
from .._core.documents import find_documents, sequence_of
from .._core.recomputation import Keeping
from .._scan.call import make_call
from .._scan.inputs import Inputs, Options
from .._scan.paths import path_of
from .._scan.plan import choose_path
from .._scan.sizes import Sizes, count_sequences
from .._state import State
from .discretize import discretize
from .inputs import check_arguments

# Its sigmoid is 1 even in float64, so a token enters the state at once and in full.
_NO_TRAPEZOID = 50.0
_OPTIONS = Options(interleaved=True, squash_angles=True, norm_eps=0.0, keep_ranks=False)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: Optional[int],
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: Optional[torch.dtype] = None,
    *,
    path: Optional[str] = None,
) -> Any:
    """Run Mamba-2 over whole sequences. Differentiable in every floating-point tensor and through the states.

    Args:
        x, z: (B, S, H, P). The values and the SiLU gate.
        dt: (B, S, H). The step size, before `dt_bias` (H,), the softplus and the clamp to `dt_limit`.
        A: (H,), at most 0.
        B, C: (B, S, G, N). Head h reads group h // (H / G).
        chunk_size: a hint that changes the result only by rounding.
        D: (H,) or (H, P). The skip connection.
        initial_states: (B, H, P, N), for the first document of each row; or with `cu_seqlens`, one per sequence.
        seq_idx: (B, S) integers. A new document starts from a zero state wherever they change.
        cu_seqlens: (n + 1,) bounds of n sequences packed along S, with B = 1.
        return_final_states: also return the state after each row's last token, (B, H, P, N).
        return_varlen_states: also return the state after each sequence of `cu_seqlens`, (n, H, P, N).
        state_dtype: of those states. From chunk to chunk the state passes in float32, whatever it says.
        path: force "hopper", "portable" or "torch", as in `forward`.

    Returns:
        y, shaped like x, alone or followed by the states that were asked for, by default in float32.
    """
    tensors = x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens
    settings = chunk_size, dt_softplus, dt_limit, return_final_states, return_varlen_states, state_dtype, path
    return scan(Keeping(), *tensors, *settings)


def scan(
    keeping: Keeping,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    initial_states: Optional[Tensor],
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    chunk_size: Optional[int],
    dt_softplus: bool,
    dt_limit: Sequence[float],
    return_final_states: bool,
    return_varlen_states: bool = False,
    state_dtype: Optional[torch.dtype] = None,
    path: Optional[str] = None,
) -> Any:
    """`mamba_chunk_scan_combined`, for a caller that may have its step sizes recomputed."""
    check_arguments(
        x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, dt_limit, return_varlen_states, state_dtype
    )
    check_chunk_size(chunk_size)
    shape, real = x.shape, arithmetic_dtype(x.dtype)
    batch, seqlen = shape[:2]
    d_state, restarts = B.shape[3], None
    if d_state % 2 == 1:  # the scan's states come in pairs. The one that is added stays zero
        B, C = F.pad(B, (0, 1)), F.pad(C, (0, 1))
        initial_states = None if initial_states is None else F.pad(initial_states, (0, 1))
    if seq_idx is not None and batch * seqlen > 0:
        cu_seqlens, restarts = find_documents(seq_idx, cu_seqlens, (batch, seqlen), x.device)
        x, dt, B, C, restarts = (_as_one_row(tensor) for tensor in (x, dt, B, C, restarts))
        z = None if z is None else _as_one_row(z)
    if D is not None:
        D = (D if D.dtype == x.dtype else D.to(real)).reshape(shape[2], -1)

    sequences = count_sequences(x.shape[0], cu_seqlens)
    sizes = Sizes(x.shape[0], x.shape[1], sequences, shape[2], shape[3], B.shape[3], 0, 1, x.dtype, x.device)
    path = choose_path("forward", sizes, path)  # a refusal comes before any launch
    limit = float(dt_limit[0]), float(dt_limit[1])

    def steps(dt: Tensor, A: Tensor, dt_bias: Optional[Tensor], restarts: Optional[Tensor]) -> tuple[Tensor, Tensor]:
        step, adt = discretize(dt, A, dt_bias, bool(dt_softplus), limit, real)
        return step, adt if restarts is None else adt.masked_fill(restarts[:, None], -math.inf)

    step, adt = keeping.recomputed(steps, dt, A, dt_bias, restarts)
    trap = step.new_full((), _NO_TRAPEZOID).expand(step.shape)
    inputs = Inputs(C.unsqueeze(2), B.unsqueeze(2), x, adt, step, trap, z=z, D=D)

    initial = None
    if initial_states is not None:
        if cu_seqlens is not None and initial_states.shape[0] != sequences:
            rows = initial_states.new_zeros(sequences, *initial_states.shape[1:])
            initial_states = rows.index_copy(0, _sequences_at(0, cu_seqlens, batch, seqlen), initial_states)
        initial = _state_around(initial_states, x)
    call = make_call("forward", inputs, _OPTIONS, sizes, cu_seqlens, initial, chunk_size, path)
    y, state = path_of(call).forward(call, bool(return_final_states or return_varlen_states))

    results = [y if restarts is None else y.view(shape)]
    if state is None:
        return results[0]
    ssm = state.ssm[..., :d_state].contiguous() if d_state % 2 == 1 else state.ssm
    if return_final_states and cu_seqlens is not None:
        results.append(ssm.index_select(0, _sequences_at(seqlen - 1, cu_seqlens, batch, seqlen)))
    elif return_final_states:
        results.append(ssm)
    return (*results, ssm.to(state_dtype or ssm.dtype)) if return_varlen_states else tuple(results)


def _as_one_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).unsqueeze(0)


def _sequences_at(token: int, cu_seqlens: Tensor, batch: int, seqlen: int) -> Tensor:
    """For each row, the sequence that holds this token, or else the nearest token that is in one."""
    bounds = cu_seqlens.long().clamp(0, batch * seqlen)
    positions = torch.arange(batch, device=bounds.device) * seqlen + token
    return sequence_of(positions.clamp(bounds[0], bounds[-1] - 1), bounds)[0]


def _state_around(ssm: Tensor, x: Tensor) -> State:
    """Without a rotation or a trapezoid, the other three parts of the state are never used."""
    rows, nheads, headdim, d_state = ssm.shape
    zero = x.new_zeros(())
    angle = x.new_empty(rows, nheads, 0, dtype=arithmetic_dtype(x.dtype))
    return State(angle, ssm, zero.expand(rows, 1, nheads, d_state), zero.expand(rows, nheads, headdim))
