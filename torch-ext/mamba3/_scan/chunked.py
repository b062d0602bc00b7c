"""The chunked Mamba-3 algorithm in plain PyTorch: linear in S, differentiable, free of host synchronisation.

Token s enters the state with weight now_s = sigmoid(trap_s) dt_s, and again one token later with weight
late_(s+1) = (1 - sigmoid(trap_(s+1))) dt_(s+1). So it is seen by itself with now_s, and by every later token with
now_s + late_(s+1) times the decay between them. Inside a chunk that is masked attention; across chunks, a scan.

Nothing that is differentiated may write in place. The backward operator differentiates this code, and under a dispatch
mode, such as the one around a compiled graph's first run, autograd does not see a write through a view.

Axes: c chunk, h head, t and s tokens of a chunk, r and u ranks, p channel of the head, n channel of the state.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.documents import keep_where, take_rows
from .._state import State
from .chunks import Chunks, cut_into_chunks, entering_chunks, scan_chunks, where_rows
from .inputs import Inputs, Options, output_layout, sizes_of
from .phase import phase_advance, wrap_phase
from .sizes import Sizes, zero_state

DEFAULT_CHUNK = 64
# Memory per token grows with the chunk, so a larger hint is not followed.
MAX_CHUNK = 256
# Without gradients, chunks are taken in groups whose largest tensor has this many elements. About a dozen such tensors
# live at once. A card needs larger groups than the CPU, or it would wait for the launches.
_GROUP_ELEMENTS, _GROUP_ELEMENTS_ON_CPU = 2**24, 2**21


class Results(NamedTuple):
    """Of a group of chunks."""

    y: Tensor  # (c, t, h, p), or (c, t, r, h, p)
    leaving: State  # after each chunk's last token, with the phase in float64 and not wrapped


def chunked_scan(
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
    chunk_size: Optional[int],
    return_state: bool,
    batch_invariant: bool,
    is_differentiated: bool,
) -> list[Tensor]:
    """y, and then the parts of the final state if they are asked for."""
    sizes = sizes_of(inputs, cu_seqlens)
    tokens, real = sizes.batch * sizes.seqlen, arithmetic_dtype(sizes.dtype)
    y_shape = output_layout(sizes, options.keep_ranks)[1]
    # Each has one row more, which takes whatever belongs nowhere. An empty sequence keeps the state that it came with.
    outputs = [inputs.v.new_zeros(tokens + 1, *y_shape[2:])]
    if return_state and initial_state is None:
        outputs += zero_state(sizes._replace(sequences=sizes.sequences + 1))
    elif return_state:
        spare = zero_state(sizes._replace(sequences=1))
        outputs += [torch.cat([part.to(row.dtype), row]) for part, row in zip(initial_state or (), spare)]

    longest = DEFAULT_CHUNK if chunk_size is None else min(chunk_size, MAX_CHUNK)
    chunks = cut_into_chunks(sizes, cu_seqlens, longest, may_shorten=not batch_invariant)
    groups: Iterable[Chunks] = ()
    if chunks is not None:
        # How PyTorch rounds depends on a tensor's shape and an element's place in it, so an invariant chunk goes alone.
        # Autograd would keep every group, and make a gradient of all tokens for each.
        count, length = chunks.token.shape
        groups = chunks.in_groups(1 if batch_invariant else count if is_differentiated else _group_size(sizes, length))
    by_token, earlier = _by_token(inputs), None
    put = Tensor.index_copy if is_differentiated else Tensor.index_copy_
    for group in groups:
        y, earlier = _scan(by_token, options, initial_state, earlier, group, real)
        places = torch.where(group.is_token, group.token, tokens).flatten()
        outputs[0] = put(outputs[0], 0, places, y.to(sizes.dtype).flatten(0, 1))
        if return_state:
            rows = torch.where(group.is_last, group.sequence, sizes.sequences)
            leaving = earlier._replace(angle=wrap_phase(earlier.angle, real))
            outputs[1:] = [put(old, 0, rows, new.to(old.dtype)) for old, new in zip(outputs[1:], leaving)]
    return [outputs[0][:-1].view(y_shape), *[part[:-1] for part in outputs[1:]]]


def _group_size(sizes: Sizes, length: int) -> int:
    rows = length * sizes.rank
    largest = sizes.nheads * max(rows, sizes.headdim) * max(rows, sizes.d_state)
    return max(1, (_GROUP_ELEMENTS_ON_CPU if sizes.device.type == "cpu" else _GROUP_ELEMENTS) // largest)


def _by_token(inputs: Inputs) -> Inputs:
    """With what belongs to tokens as (B * S, heads or groups, ...)."""

    def flat(x: Any, head_axis: int = 2) -> Any:
        return None if x is None else x.movedim(head_axis, 2).flatten(0, 1)

    q, k, v, adt, dt, trap = inputs[:6]
    return inputs._replace(
        q=flat(q, 3),
        k=flat(k, 3),
        v=flat(v),
        adt=flat(adt, 1),
        dt=flat(dt, 1),
        trap=flat(trap, 1),
        angles=flat(inputs.angles),
        z=flat(inputs.z),
    )


def _scan(
    inputs: Inputs,
    options: Options,
    initial: Optional[State],
    earlier: Optional[State],
    chunks: Chunks,
    real: torch.dtype,
) -> Results:
    """`inputs` are by token. `earlier` is what the chunks of the group before this one left."""
    (count, length), (_, nheads, headdim), (*_, rank, d_state) = chunks.token.shape, inputs.v.shape, inputs.q.shape
    order = torch.arange(count, device=inputs.v.device)
    resumes, continues = chunks.continues & (order == 0), chunks.continues & (order > 0)

    def chunked(x: Tensor) -> Tensor:
        """(B * S, h, ...) to (c, h, t, ...)"""
        return take_rows(x, chunks.token, chunks.is_token).transpose(1, 2).to(real)

    def of_next_token(x: Tensor) -> Tensor:
        return take_rows(x, chunks.token + 1, chunks.has_next).transpose(1, 2).to(real)

    def per_head(x: Tensor, bias: Optional[Tensor]) -> Tensor:
        x = chunked(x)
        x = x.unsqueeze(2).expand(-1, -1, nheads // x.shape[1], -1, -1, -1).flatten(1, 2)
        return x if bias is None else x + bias.to(real).unsqueeze(1)

    def at_first_chunk(x: Tensor) -> Tensor:
        return take_rows(x, chunks.sequence, chunks.is_first).to(real)

    def spread_over_ranks(x: Tensor, projection: Optional[Tensor]) -> Tensor:
        x = x.unsqueeze(3).expand(-1, -1, -1, rank, -1)
        return x if projection is None else x * projection.to(real).unsqueeze(1)

    adt, dt, trap = chunked(inputs.adt), chunked(inputs.dt), chunked(inputs.trap)
    now = trap.sigmoid() * dt
    weight = now + (-of_next_token(inputs.trap)).sigmoid() * of_next_token(inputs.dt)

    # What a chunk starts from, unless it continues one of this group.
    num_angles = 0 if inputs.angles is None else inputs.angles.shape[2]
    if initial is None:
        first_phase = dt.new_zeros(count, nheads, num_angles, dtype=torch.float64)
        first_ssm = dt.new_zeros(count, nheads, headdim, d_state)
    else:
        previous_v = spread_over_ranks(at_first_chunk(initial.v).unsqueeze(2), inputs.mimo_v).squeeze(2)
        previous_token = torch.einsum("chrp,crhn->chpn", previous_v, at_first_chunk(initial.k))
        late = keep_where(chunks.is_first, (-trap[:, :, 0]).sigmoid() * dt[:, :, 0])
        first_phase = at_first_chunk(initial.angle).double()
        first_ssm = at_first_chunk(initial.ssm) + late[..., None, None] * previous_token
    if earlier is not None:
        first_phase = where_rows(resumes, earlier.angle[-1:], first_phase)
        first_ssm = where_rows(resumes, earlier.ssm[-1:], first_ssm)

    q, k = per_head(inputs.q, inputs.q_bias), per_head(inputs.k, inputs.k_bias)
    leaving_phase = first_phase
    if inputs.angles is not None and num_angles > 0:
        turned = phase_advance(chunked(inputs.angles), dt, options.squash_angles).cumsum(2)
        leaving_phase = scan_chunks(first_phase + turned[:, :, -1], None, continues)
        phase = wrap_phase(entering_chunks(leaving_phase, first_phase, continues).unsqueeze(2) + turned, real)
        cos, sin = phase.cos().unsqueeze(3), phase.sin().unsqueeze(3)
        q, k = rotate(q, cos, sin, options.interleaved), rotate(k, cos, sin, options.interleaved)
    raw_v = chunked(inputs.v)
    v = spread_over_ranks(raw_v, inputs.mimo_v)

    # Each span of log decays is summed on its own. A difference of running sums would lose it to one huge decay.
    is_before = torch.ones(length, length, dtype=torch.bool, device=adt.device).tril(-1)
    decay_between = torch.where(is_before, adt.unsqueeze(3), 0).cumsum(2).exp()
    log_decay_since_start = adt.cumsum(2)
    mask = torch.where(is_before, decay_between * weight.unsqueeze(2), 0) + torch.diag_embed(now)
    scores = torch.einsum("chtrn,chsun->chtrsu", q, k) * mask[:, :, :, None, :, None]
    y = torch.einsum("chtrsu,chsup->chtrp", scores, v)

    chunk_log_decay = log_decay_since_start[:, :, -1, None, None]
    added = torch.einsum("chsup,chsun->chpn", v * (decay_between[:, :, -1] * weight)[..., None, None], k)
    leaving_ssm = scan_chunks(chunk_log_decay.exp() * first_ssm + added, chunk_log_decay, continues)
    entering_ssm = entering_chunks(leaving_ssm, first_ssm, continues)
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
    y = y.permute(0, 2, 3, 1, 4) if options.keep_ranks else y.sum(3).transpose(1, 2)
    last = (chunks.is_token.sum(1) - 1).clamp_min(0)
    return Results(y, State(leaving_phase, leaving_ssm, k[order, :, last].transpose(1, 2), raw_v[order, :, last]))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    num_angles = cos.shape[-1]
    pair_axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    a, b = first[..., :num_angles], second[..., :num_angles]
    first = torch.cat([a * cos - b * sin, first[..., num_angles:]], -1)
    second = torch.cat([a * sin + b * cos, second[..., num_angles:]], -1)
    return torch.stack([first, second], pair_axis).flatten(-2)
