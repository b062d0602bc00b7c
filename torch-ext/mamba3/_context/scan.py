"""Context parallelism: each rank holds a slice of the sequence, and only states cross between ranks.

Each direction is a first pass that all ranks run at once, one all-gather, and the ordinary call on the rank's slice.
The forward's first pass finds the state that the slice would end in from zero. The backward's finds the gradient that
the slice's own outputs give to the state that entered it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._core.checks import INDEX_DTYPES, check_tensor, check_untransformed
from .._core.documents import keep_where, sequence_of
from .._core.internals import never_compiled
from .._scan.call import INPUT_COUNT, STATE_COUNT, Call, make_call
from .._scan.inputs import Inputs, check_inputs, output_layout, sizes_of
from .._scan.paths import path_of
from .._scan.sizes import zero_state
from .._state import State
from .chain import Summary, leaving_states, summarise


@never_compiled
def context_parallel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    initial_state: Sequence[Tensor] | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    chunk_size: int | None = None,
    path: str | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, State]:
    """`forward` over a sequence whose consecutive slices lie on the ranks of `group`, by default the whole world.

    Every rank passes its own tokens and gets their outputs. Only S may differ between ranks, and every rank must run
    the backward if any does. A parameter's gradient is that of the rank's tokens: sum it over the group.

    Args:
        initial_state: the state before the whole sequence. Only the first rank reads it.
        return_state: also return the state after this rank's slice.
        cu_seqlens: (n + 1,) bounds of documents in the whole sequence, the same on every rank, with B = 1.
        seq_idx: (B, S) for this rank's tokens. A document starts wherever it changes.
    """
    inputs, settings, _ = check_inputs("context_parallel", (q, k, v, adt, dt, trap), options, cu_seqlens)
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDEX_DTYPES, v.device, ("B, S", tuple(v.shape[:2])))
    if (cu_seqlens is not None or seq_idx is not None) and (initial_state is not None or return_state):
        raise ValueError("initial_state, return_state: across ranks, they cannot be used with cu_seqlens or seq_idx")
    call = make_call("forward", inputs, settings, sizes_of(inputs, None), None, initial_state, chunk_size, path)
    check_untransformed("context_parallel", *call.fields())
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("context_parallel: call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group: expected a group that has this process, rank {dist.get_rank()}")

    is_start, is_owned = None, None
    if cu_seqlens is not None:
        is_start, is_owned = _starts_by_bounds(cu_seqlens, v.shape[1], group)
    if seq_idx is not None:
        changes = _starts_by_index(seq_idx, group)
        is_start = changes if is_start is None else is_start | changes
    if is_start is not None:
        # A total decay forgets the document before, so one state per row crosses however many documents there are.
        inputs = inputs._replace(adt=adt.masked_fill(is_start.unsqueeze(1), -math.inf))

    y, *state = _AcrossRanks.apply(
        call._replace(inputs=None, state=None), group, *inputs, *(call.state or [None] * STATE_COUNT)
    )
    y = y if is_owned is None else keep_where(is_owned, y)
    return (y, State(*state)) if return_state else y


def _gather(parts: Sequence[Tensor], group: dist.ProcessGroup | None) -> list[Tensor]:
    """Every rank's parts along a new leading axis, in one collective."""
    message = torch.cat([part.flatten() for part in parts])
    messages = message.new_empty(dist.get_world_size(group), message.numel())
    dist.all_gather(list(messages.unbind()), message, group=group)
    columns = messages.split([part.numel() for part in parts], 1)
    return [column.view(len(messages), *part.shape) for column, part in zip(columns, parts)]


def _starts_by_bounds(cu_seqlens: Tensor, seqlen: int, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Which of this rank's tokens open a document, and which belong to one."""
    bounds = cu_seqlens.long().contiguous()
    (lengths,) = _gather([bounds.new_full((), seqlen)], group)
    positions = lengths[: dist.get_rank(group)].sum() + torch.arange(-1, seqlen, device=bounds.device)
    document, is_owned = sequence_of(positions.unsqueeze(0), bounds)
    return torch.where(is_owned, document, -1).diff() != 0, is_owned[:, 1:]


def _starts_by_index(seq_idx: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    index = seq_idx.long()
    last, has_tokens = _gather([index[:, -1:].sum(1, keepdim=True), index.new_full((), index.shape[1] > 0)], group)
    ranks = torch.arange(len(last), device=index.device)
    previous = torch.where((has_tokens > 0) & (ranks < dist.get_rank(group)), ranks, 0).max()
    return index.diff(prepend=last.index_select(0, previous)[0]) != 0


class _AcrossRanks(torch.autograd.Function):
    """Takes a `Call` without its tensors, the group, and the fields of `Inputs` and of the initial state."""

    @staticmethod
    def forward(ctx: Any, call: Call, group: dist.ProcessGroup | None, *fields: Any) -> tuple[Tensor, ...]:
        rank, inputs = dist.get_rank(group), Inputs(*fields[:INPUT_COUNT])
        entering = State(*fields[INPUT_COUNT:]) if rank == 0 and fields[INPUT_COUNT] is not None else None

        if rank == dist.get_world_size(group) - 1:
            own: Any = zero_state(call.sizes)  # no rank reads it
        else:
            bare = inputs._replace(q_bias=None, z=None, mimo_z=None, D=None, norm_weight=None)
            _, own = path_of(call).forward(call._replace(inputs=bare, state=entering), True)
        slices = _gather(summarise(inputs, own), group)
        if rank > 0:
            earlier = Summary(*[part[:rank] for part in slices])
            leaving = leaving_states(earlier, inputs.mimo_v, call.options.interleaved)
            entering = State(*[part[-1].clone() for part in leaving])

        y, final = path_of(call).forward(call._replace(inputs=inputs, state=entering), True)
        assert final is not None
        ctx.call, ctx.group = call, group
        ctx.save_for_backward(*inputs, *(entering or [None] * STATE_COUNT), *final, *slices)
        ctx.set_materialize_grads(False)
        return y, *final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, *dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        group, saved, rank = ctx.group, ctx.saved_tensors, dist.get_rank(ctx.group)
        inputs, rest = Inputs(*saved[:INPUT_COUNT]), saved[INPUT_COUNT:]
        entering = None if rest[0] is None else State(*rest[:STATE_COUNT])
        final, slices = State(*rest[STATE_COUNT : 2 * STATE_COUNT]), Summary(*rest[2 * STATE_COUNT :])
        call = ctx.call._replace(inputs=inputs, state=entering)
        if dy is None:
            dy = inputs.v.new_zeros(output_layout(call.sizes, call.options.keep_ranks)[1])

        if rank == 0:
            own: Any = [torch.zeros_like(part[0]) for part in slices[:STATE_COUNT]]  # no rank reads it
        else:
            only_state = [False] * INPUT_COUNT + [True] * STATE_COUNT
            own = path_of(call).backward(call, only_state, dy, dfinal)[INPUT_COUNT:]
        dlater = [part[rank + 1 :] for part in _gather(own, group)]
        if len(dlater[0]) > 0:
            between = Summary(*[part[rank:-1] for part in slices])
            dleaving = _through_later_slices(final, between, dlater, inputs.mimo_v, call.options.interleaved)
            dfinal = tuple(later if mine is None else later + mine for later, mine in zip(dleaving, dfinal))

        wanted = [is_needed and (i < INPUT_COUNT or rank == 0) for i, is_needed in enumerate(ctx.needs_input_grad[2:])]
        return None, None, *(path_of(call).backward(call, wanted, dy, dfinal) if any(wanted) else [None] * len(wanted))


def _through_later_slices(
    final: State, between: Summary, dentering: Sequence[Tensor], mimo_v: Tensor | None, interleaved: bool
) -> Sequence[Tensor]:
    """The gradient of `final`, given those of the states that enter the later slices. `between` starts at its own."""
    with torch.enable_grad():
        leaves = [part.detach().to(between.ssm.dtype).unsqueeze(0).requires_grad_() for part in final]
        states = [torch.cat([leaf, part[1:]]) for leaf, part in zip(leaves, between)]
        entering = leaving_states(Summary(*states, *between[STATE_COUNT:]), mimo_v, interleaved)
        return [gradient[0] for gradient in torch.autograd.grad(entering, leaves, dentering)]
