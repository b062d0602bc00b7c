"""Mamba-3 one token at a time in float64. It shares no arithmetic with the paths, which are all tested against it."""

import math
from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
from torch import Tensor

from .._state import State
from .inputs import Inputs, Options, check_inputs, output_layout
from .sizes import check_state


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    *,
    initial_state: Optional[Sequence[Tensor]] = None,
    return_state: bool = False,
    cu_seqlens: Optional[Tensor] = None,
    **options: Any,
) -> Union[Tensor, tuple[Tensor, State]]:
    """Compute what `forward` computes by the plain recurrence, and return it in float64.

    Slow, and differentiable by autograd. It takes the arguments of `forward` but for `chunk_size` and `path`, and
    reads `cu_seqlens` on the host.
    """
    inputs, settings, sizes = check_inputs("reference", (q, k, v, adt, dt, trap), options, cu_seqlens)
    _, seqlen, sequences, nheads, headdim, d_state, num_angles, rank, _, _ = sizes
    if initial_state is None:
        shapes = (nheads, num_angles), (nheads, headdim, d_state), (rank, nheads, d_state), (nheads, headdim)
        state = State(*[v.new_zeros(sequences, *shape, dtype=torch.float64) for shape in shapes])
    else:
        state = State(*[part.double() for part in check_state("initial_state", initial_state, sizes)])
    fields: Any = [None if x is None else x.double() for x in inputs]
    inputs = Inputs(*fields)

    y = inputs.v.new_zeros(output_layout(sizes, settings.keep_ranks)[1])
    if cu_seqlens is None:
        state = _run(inputs, settings, state, 0, seqlen, y)
    elif sequences > 0:
        bounds = cu_seqlens.clamp(0, seqlen).tolist()
        finals = [
            _run(inputs, settings, State(*[part[i : i + 1] for part in state]), bounds[i], bounds[i + 1], y)
            for i in range(sequences)
        ]
        state = State(*[torch.cat(parts) for parts in zip(*finals)])
    return (y, state) if return_state else y


def _run(x: Inputs, options: Options, state: State, start: int, end: int, y: Tensor) -> State:
    """Fill tokens `start` to `end` of y and return the state after them. Ranks come before heads throughout."""
    if end <= start:
        return state
    span = slice(start, end)
    nheads, rank = x.v.shape[2], x.q.shape[2]
    group_of_head = torch.arange(nheads, device=y.device) // (nheads // x.q.shape[3])
    adt, dt, trap = (t[:, :, span].transpose(1, 2) for t in (x.adt, x.dt, x.trap))

    phase = state.angle[:, None].expand(-1, end - start, -1, -1)
    if x.angles is not None:
        speed = math.pi * torch.tanh(x.angles[:, span]) if options.squash_angles else x.angles[:, span]
        phase = phase + torch.cumsum(speed * dt[..., None], dim=1)

    def encode(vectors: Tensor, bias: Optional[Tensor]) -> Tensor:
        vectors = vectors[:, span][:, :, :, group_of_head]
        return _turn(vectors if bias is None else vectors + bias.transpose(0, 1), phase[:, :, None], options)

    def by_rank(projection: Optional[Tensor]) -> Tensor:
        return y.new_ones(rank, 1, 1) if projection is None else projection.transpose(0, 1)

    def memory(key: Tensor, value: Tensor) -> Tensor:
        return torch.einsum("brhp,brhn->bhpn", value, key)

    queries, keys = encode(x.q, x.q_bias), encode(x.k, x.k_bias)
    values = x.v[:, span, None] * by_rank(x.mimo_v)
    factors = (torch.exp(adt), torch.sigmoid(-trap) * dt, torch.sigmoid(trap) * dt)

    ssm, old_memory = state.ssm, memory(state.k, state.v[:, None] * by_rank(x.mimo_v))
    readouts: list[Tensor] = []
    for query, key, value, decay, old_weight, new_weight in zip(
        queries.unbind(1), keys.unbind(1), values.unbind(1), *[f[..., None, None].unbind(1) for f in factors]
    ):
        new_memory = memory(key, value)
        ssm = decay * ssm + decay * old_weight * old_memory + new_weight * new_memory
        old_memory = new_memory
        readouts.append(torch.einsum("brhn,bhpn->brhp", query, ssm))

    out = torch.stack(readouts, dim=1)
    if x.D is not None:
        out = out + x.D * values
    if x.norm_weight is not None:
        out = x.norm_weight * out / torch.sqrt((out * out).mean(dim=-1, keepdim=True) + options.norm_eps)
    if x.z is not None:
        gate = x.z[:, span, None] * by_rank(x.mimo_z)
        out = out * gate * torch.sigmoid(gate)
    y[:, span] = out if options.keep_ranks else (out * by_rank(x.mimo_o)).sum(dim=2)
    return State(phase[:, -1] % math.tau, ssm, keys[:, -1], x.v[:, end - 1])


def _turn(vectors: Tensor, phase: Tensor, options: Options) -> Tensor:
    """Read coordinate pairs as complex numbers and multiply the leading ones by exp(i phase)."""
    half = vectors.shape[-1] // 2
    phase = torch.nn.functional.pad(phase, (0, half - phase.shape[-1]))
    parts = (vectors[..., 0::2], vectors[..., 1::2]) if options.interleaved else vectors.split(half, dim=-1)
    turned = torch.complex(*parts) * torch.complex(torch.cos(phase), torch.sin(phase))
    if options.interleaved:
        return torch.view_as_real(turned).flatten(-2)
    return torch.cat([turned.real, turned.imag], dim=-1)
