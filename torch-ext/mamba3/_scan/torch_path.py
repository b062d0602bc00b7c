"""The `torch` path: the interface of paths.py, on the chunked scan."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.documents import keep_where, sequence_bounds, sequence_of, take_rows
from .._core.internals import is_plain_eager, transforms_are_active
from .._state import State
from . import torch_operators, torch_step
from .call import Call, PrefillTargets, Targets, mask_of, pack, spread
from .chunks import is_free_to_read
from .pool import in_pool, read_rows, slots_or_rows, write_rows


def forward(call: Call, return_state: bool) -> tuple[Tensor, Optional[State]]:
    run: Any = torch_operators.traceable_forward if transforms_are_active() else torch_operators.forward
    y, *state = run(
        *pack(call.fields()), call.cu_seqlens, call.chunk_size, *call.options, return_state, call.batch_invariant
    )
    return y, State(*state) if return_state else None


def backward(
    call: Call, wanted: Sequence[bool], dy: Tensor, dstate: Sequence[Optional[Tensor]]
) -> list[Optional[Tensor]]:
    fields = call.fields()
    flags = [flag for flag, field in zip(wanted, fields) if field is not None]
    settings = call.cu_seqlens, call.chunk_size, *call.options
    gradients = torch_operators.backward([dy, *dstate], flags, *pack(fields), *settings)
    return spread(gradients, mask_of(wanted), len(wanted))


def prefill(call: Call, targets: PrefillTargets) -> Tensor:
    call, targets = _without_idle_sequences(call, targets)
    pool, seqlen, device = call.state, call.sizes.seqlen, call.sizes.device
    assert pool is not None
    slots, has_state, out_slots, out = targets
    rows = slots_or_rows(slots, call.sizes.sequences, device)
    is_real = in_pool(rows, pool)
    initial = read_rows(pool, rows, is_real if has_state is None else is_real & has_state)
    y, final = forward(call._replace(state=initial), True)
    assert final is not None
    write_rows(pool, rows if out_slots is None else out_slots, is_real, final)
    if slots is not None and call.cu_seqlens is None:
        y = keep_where(is_real, y)
    elif slots is not None:
        bounds = sequence_bounds(1, seqlen, call.cu_seqlens, device)
        owner, is_owned = sequence_of(torch.arange(seqlen, device=device), bounds)
        y = keep_where(take_rows(is_real.int(), owner, is_owned).bool().unsqueeze(0), y)
    return y if out is None else out.copy_(y)


def _without_idle_sequences(call: Call, targets: PrefillTargets) -> tuple[Call, PrefillTargets]:
    """Drops the empty sequences of padding slots where the host can see them, for each would cost a state's copies."""
    bounds, slots = call.cu_seqlens, targets.slots
    if bounds is None or slots is None or not (is_plain_eager() and is_free_to_read(bounds)):
        return call, targets
    assert call.state is not None
    stays = in_pool(slots, call.state) | (bounds[1:] != bounds[:-1])
    bounds = torch.cat([bounds[:1], bounds[1:][stays]])
    slots, has_state, out_slots = [None if x is None else x[stays] for x in targets[:3]]
    sizes = call.sizes._replace(sequences=len(bounds) - 1)
    return call._replace(sizes=sizes, cu_seqlens=bounds), PrefillTargets(slots, has_state, out_slots, targets.y)


def step(call: Call, given: list[Tensor], targets: Targets) -> None:
    torch_step.step(forward, call, targets)
