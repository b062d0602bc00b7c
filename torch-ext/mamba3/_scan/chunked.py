"""The chunked Mamba-3 algorithm in plain PyTorch: linear in S, differentiable, free of host synchronisation.

Token s enters the state with weight now_s = sigmoid(trap_s) dt_s, and again one token later with weight
late_(s+1) = (1 - sigmoid(trap_(s+1))) dt_(s+1). So it is seen by itself with now_s, and by every later token with
now_s + late_(s+1) times the decay between them. Inside a chunk that is masked attention; across chunks, a scan.

Nothing here may write in place. The backward operator differentiates this code, and under a dispatch mode, such as
the one around a compiled graph's first run, autograd does not see a write through a view.

Axes: c chunk, h head, t and s tokens of a chunk, r and u ranks, p channel of the head, n channel of the state.
"""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.documents import keep_where, take_rows
from .._state import State
from .chunks import Chunks, cut_into_chunks, entering_chunks, scan_chunks
from .inputs import Inputs, Options, output_layout, sizes_of
from .phase import phase_advance, wrap_phase
from .sizes import zero_state

DEFAULT_CHUNK = 64
# Memory per token grows with the chunk, so a larger hint is not followed.
MAX_CHUNK = 256


def chunked_scan(
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
    chunk_size: Optional[int],
) -> tuple[Tensor, State]:
    sizes = sizes_of(inputs, cu_seqlens)
    batch, seqlen, sequences, *_, dtype, device = sizes
    real = arithmetic_dtype(dtype)
    if initial_state is None:
        initial_state = zero_state(sizes)
    state_dtypes = (real, real, dtype, dtype)
    y_shape = output_layout(sizes, options.keep_ranks)[1]
    if batch * seqlen == 0 or sequences == 0:
        kept = (part.to(part_dtype, copy=True) for part, part_dtype in zip(initial_state, state_dtypes))
        return inputs.v.new_zeros(y_shape), State(*kept)

    length = DEFAULT_CHUNK if chunk_size is None else min(chunk_size, MAX_CHUNK)
    # Every sequence is padded to whole chunks. Chunks no longer than the mean sequence keep that within twice S.
    length = min(length, -(-batch * seqlen // sequences))
    chunks = cut_into_chunks(batch, seqlen, cu_seqlens, length, device)
    y, final_state = _scan(inputs, options, initial_state, chunks, real)

    y = y.permute(0, 2, 3, 1, 4) if options.keep_ranks else y.sum(3).transpose(1, 2)
    y = take_rows(y.to(dtype).flatten(0, 1), chunks.place, chunks.is_placed).reshape(y_shape)
    parts = (
        torch.where(chunks.is_empty.view(-1, *(1,) * (new.dim() - 1)), old.to(part_dtype), new.to(part_dtype))
        for old, new, part_dtype in zip(initial_state, final_state, state_dtypes)
    )
    return y, State(*parts)


def _scan(inputs: Inputs, options: Options, initial: State, chunks: Chunks, real: torch.dtype) -> tuple[Tensor, State]:
    """Return y as (c, h, t, r, p), and the final state of every sequence that is not empty."""
    nheads, length = inputs.v.shape[2], chunks.token.shape[1]

    def chunked(x: Tensor) -> Tensor:
        """(B, S, h, ...) to (c, h, t, ...)"""
        return take_rows(x.flatten(0, 1), chunks.token, chunks.is_token).transpose(1, 2).to(real)

    def per_head(x: Tensor, bias: Optional[Tensor]) -> Tensor:
        x = chunked(x.transpose(2, 3))
        x = x.unsqueeze(2).expand(-1, -1, nheads // x.shape[1], -1, -1, -1).flatten(1, 2)
        return x if bias is None else x + bias.to(real).unsqueeze(1)

    def at_first_chunk(x: Tensor) -> Tensor:
        return take_rows(x, chunks.sequence, chunks.is_first).to(real)

    def at_last_chunk(x: Tensor) -> Tensor:
        return take_rows(x, chunks.last_place // length, ~chunks.is_empty)

    def at_last_token(x: Tensor) -> Tensor:
        return take_rows(x.transpose(1, 2).flatten(0, 1), chunks.last_place, ~chunks.is_empty)

    def spread_over_ranks(x: Tensor, projection: Optional[Tensor]) -> Tensor:
        x = x.unsqueeze(3).expand(-1, -1, -1, inputs.q.shape[2], -1)
        return x if projection is None else x * projection.to(real).unsqueeze(1)

    adt, dt, trap = (chunked(x.transpose(1, 2)) for x in (inputs.adt, inputs.dt, inputs.trap))
    now, late = trap.sigmoid() * dt, (-trap).sigmoid() * dt
    late_of_next = take_rows(late.transpose(1, 2).flatten(0, 1), _next_place(chunks), chunks.has_next).transpose(1, 2)
    weight = now + late_of_next

    q, k = per_head(inputs.q, inputs.q_bias), per_head(inputs.k, inputs.k_bias)
    final_angle = initial.angle
    if inputs.angles is not None and inputs.angles.shape[3] > 0:
        turned = phase_advance(chunked(inputs.angles), dt, options.squash_angles).cumsum(2)
        first_phase = at_first_chunk(initial.angle).double()
        leaving_phase = scan_chunks(first_phase + turned[:, :, -1], None, chunks.continues)
        phase = wrap_phase(entering_chunks(leaving_phase, first_phase, chunks.continues).unsqueeze(2) + turned, real)
        cos, sin = phase.cos().unsqueeze(3), phase.sin().unsqueeze(3)
        q, k = rotate(q, cos, sin, options.interleaved), rotate(k, cos, sin, options.interleaved)
        final_angle = wrap_phase(at_last_chunk(leaving_phase), real)
    raw_v = chunked(inputs.v)
    v = spread_over_ranks(raw_v, inputs.mimo_v)

    # Each span of log decays is summed on its own. A difference of running sums would lose it to one huge decay.
    earlier = torch.ones(length, length, dtype=torch.bool, device=adt.device).tril(-1)
    decay_between = torch.where(earlier, adt.unsqueeze(3), 0).cumsum(2).exp()
    log_decay_since_start = adt.cumsum(2)
    mask = torch.where(earlier, decay_between * weight.unsqueeze(2), 0) + torch.diag_embed(now)
    scores = torch.einsum("chtrn,chsun->chtrsu", q, k) * mask[:, :, :, None, :, None]
    y = torch.einsum("chtrsu,chsup->chtrp", scores, v)

    previous_v = spread_over_ranks(at_first_chunk(initial.v).unsqueeze(2), inputs.mimo_v).squeeze(2)
    previous_token = torch.einsum("chrp,crhn->chpn", previous_v, at_first_chunk(initial.k))
    first_ssm = at_first_chunk(initial.ssm) + keep_where(chunks.is_first, late[:, :, 0, None, None]) * previous_token
    chunk_log_decay = log_decay_since_start[:, :, -1, None, None]
    added = torch.einsum("chsup,chsun->chpn", v * (decay_between[:, :, -1] * weight)[..., None, None], k)
    leaving_ssm = scan_chunks(chunk_log_decay.exp() * first_ssm + added, chunk_log_decay, chunks.continues)
    entering_ssm = entering_chunks(leaving_ssm, first_ssm, chunks.continues)
    y = y + torch.einsum("chtrn,chpn->chtrp", q, entering_ssm) * log_decay_since_start.exp()[..., None, None]

    if inputs.D is not None:
        y = y + inputs.D.to(real)[:, None, None] * v
    if inputs.norm_weight is not None:
        # Padding is all zeros, which must not turn into NaN when norm_eps is 0.
        mean_square = torch.where(chunks.is_token[:, None, :, None, None], y.square().mean(4, keepdim=True), 1)
        y = y * (mean_square + options.norm_eps).rsqrt() * inputs.norm_weight.to(real)[:, None, None]
    if inputs.z is not None:
        y = y * F.silu(spread_over_ranks(chunked(inputs.z), inputs.mimo_z))
    if inputs.mimo_o is not None:
        y = y * inputs.mimo_o.to(real).unsqueeze(1)
    return y, State(final_angle, at_last_chunk(leaving_ssm), at_last_token(k).transpose(1, 2), at_last_token(raw_v))


def _next_place(chunks: Chunks) -> Tensor:
    return torch.arange(1, chunks.token.numel() + 1, device=chunks.token.device).view_as(chunks.token)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    num_angles = cos.shape[-1]
    pair_axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    a, b = first[..., :num_angles], second[..., :num_angles]
    first = torch.cat([a * cos - b * sin, first[..., num_angles:]], -1)
    second = torch.cat([a * sin + b * cos, second[..., num_angles:]], -1)
    return torch.stack([first, second], pair_axis).flatten(-2)
