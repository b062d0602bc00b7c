"""`step` and `flush` on the `torch` path."""

import math
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.documents import keep_where, sequence_bounds, sequence_of, take_rows
from .._state import State
from .call import Call, Targets
from .inputs import Inputs
from .pool import in_pool, read_rows, slots_or_rows, write_rows
from .ring import MAX_DRAFT, Ring
from .sizes import Sizes
from .torch_ring import RingRows

Forward = Callable[[Call, bool], tuple[Tensor, Any]]

_TOKEN_AXES = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}


class _Drafts:
    """The sequences of a call, dense or packed, token by token."""

    def __init__(self, forward: Forward, call: Call, longest: int) -> None:
        self._forward, self._call, sizes = forward, call, call.sizes
        self._bounds = sequence_bounds(sizes.batch, sizes.seqlen, call.cu_seqlens, sizes.device)
        self.lengths = (self._bounds[1:] - self._bounds[:-1]).clamp_min(0)
        self.fit, self.longest = self.lengths <= longest, min(longest, sizes.seqlen)

    def token(self, t: int) -> Inputs:
        """A dense batch of each sequence's token t, or of zeros where it has none."""

        def of(x: Tensor, axis: int) -> Tensor:
            if self._call.cu_seqlens is None:
                return x.narrow(axis, t, 1)
            return take_rows(x[0].movedim(axis - 1, 0), self._bounds[:-1] + t, t < self.lengths).unsqueeze(axis)

        fields: Any = [
            of(x, _TOKEN_AXES[name]) if name in _TOKEN_AXES and x is not None else x
            for name, x in zip(Inputs._fields, self._call.inputs)
        ]
        return Inputs(*fields)

    def advance(self, token: Inputs, state: State) -> tuple[Tensor, State]:
        return self._forward(self._call._replace(inputs=token, state=state, cu_seqlens=None), True)

    def join(self, outputs: list[Tensor]) -> Tensor:
        """From an output for each token, to one laid out as the inputs are."""
        y = torch.cat(outputs, 1)
        if self._call.cu_seqlens is None:
            return y
        tokens, owners, is_owned = self._owners()
        return take_rows(y.flatten(0, 1), owners * y.shape[1] + tokens - self._bounds[owners], is_owned).unsqueeze(0)

    def marked(self, y: Tensor, is_real: Tensor, is_served: Tensor) -> Tensor:
        """With zeros for padding, and NaN for a sequence that could not be served."""
        if self._call.cu_seqlens is not None:
            _, owners, is_owned = self._owners()
            is_real, is_served = [take_rows(x.int(), owners, is_owned).bool()[None] for x in (is_real, is_served)]
        is_served = is_served.reshape(*is_served.shape, *[1] * (y.dim() - is_served.dim()))
        return keep_where(is_real, torch.where(is_served, y, math.nan))

    def _owners(self) -> tuple[Tensor, Tensor, Tensor]:
        tokens = torch.arange(self._call.sizes.seqlen, device=self._call.sizes.device)
        return tokens, *sequence_of(tokens, self._bounds)


def step(forward: Forward, call: Call, targets: Targets) -> None:
    pool, ring = call.state, targets.ring
    assert pool is not None
    slots = slots_or_rows(targets.slots, call.sizes.sequences, call.sizes.device)
    out_slots = slots if targets.out_slots is None else targets.out_slots
    longest = MAX_DRAFT if out_slots.dim() == 1 else min(out_slots.shape[1], MAX_DRAFT)
    drafts = _Drafts(forward, call, longest if ring is None else ring.draft)
    is_real = in_pool(slots, pool)
    state, is_served = read_rows(pool, slots, is_real), is_real & drafts.fit
    if ring is None and out_slots.dim() == 1:
        y, state = forward(call._replace(state=state), True)
        write_rows(pool, out_slots, is_served, state, targets.seed, (drafts.lengths - 1).clamp_min(0))
    elif drafts.longest == 0:
        return
    elif ring is None:
        outputs = []
        for t in range(drafts.longest):
            y, state = drafts.advance(drafts.token(t), state)
            write_rows(pool, out_slots[:, t], is_served & (t < drafts.lengths), state, targets.seed, t)
            outputs.append(y)
        y = drafts.join(outputs)
    else:
        y, is_served = _step_with_ring(call, targets, drafts, slots, is_served & (drafts.lengths > 0), state)
    targets.y.copy_(drafts.marked(y, is_real, is_served).reshape(targets.y.shape))


def _step_with_ring(
    call: Call, targets: Targets, drafts: _Drafts, slots: Tensor, is_active: Tensor, state: State
) -> tuple[Tensor, Tensor]:
    assert call.state is not None and targets.ring is not None and targets.positions is not None
    pool, sizes, mimo_v = call.state, call.sizes, call.inputs.mimo_v
    rings, real = RingRows(targets.ring, sizes, slots, is_active, targets.positions), arithmetic_dtype(sizes.dtype)
    write_rows(pool, slots, rings.due > rings.folded, rings.fold(state, rings.folded, rings.due, mimo_v), targets.seed)
    state = read_rows(pool, slots, is_active)
    rings.record(rings.positions - 1, rings.positions == 0, state, state.v.new_zeros(*state.v.shape[:2], 3))

    state, outputs = rings.fold(state, rings.due, rings.positions, mimo_v), []
    for t in range(drafts.longest):
        token = drafts.token(t)
        y, state = drafts.advance(token, state)
        adt, dt, trap = token.adt.to(real), token.dt.to(real), token.trap.to(real)
        scalars = torch.cat([adt, trap.sigmoid() * dt, (-trap).sigmoid() * dt], 2)
        rings.record(rings.positions + t, t < drafts.lengths, state, scalars)
        outputs.append(y)
    rings.store(slots, rings.is_served, rings.due, rings.positions + drafts.lengths)
    return drafts.join(outputs), rings.is_served


def flush(
    pool: State,
    ring: Ring,
    sizes: Sizes,
    slots: Optional[Tensor],
    positions: Tensor,
    out_slots: Optional[Tensor],
    mimo_v: Optional[Tensor],
    seed: Optional[Tensor],
) -> None:
    slots = slots_or_rows(slots, sizes.sequences, sizes.device)
    out_slots = slots if out_slots is None else out_slots
    is_real = in_pool(slots, pool)
    rings = RingRows(ring, sizes, slots, is_real, positions)
    state = rings.fold(read_rows(pool, slots, is_real), rings.folded, rings.positions, mimo_v)
    write_rows(pool, out_slots, rings.is_served, state, seed)
    nothing = torch.zeros_like(rings.positions)
    rings.store(out_slots, rings.is_served & in_pool(out_slots, pool), nothing, nothing)
