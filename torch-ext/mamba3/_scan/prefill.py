"""`prefill`: run whole prompts against a pool of states."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.checks import check_chunk_size, check_tensor
from .._core.documents import keep_where, sequence_bounds, sequence_of, take_rows
from . import kernel_path
from .api import path_for, run_forward
from .call import count_sequences, prepare_inputs, prepare_state
from .pool import check_slots, in_pool, prepare_slots, read_rows, write_rows


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state: Sequence[Tensor],
    *,
    slots: Optional[Tensor] = None,
    has_state: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    **options: Any,
) -> Tensor:
    """Run `forward` from `state`, advance it in place and return y. For inference: nothing is recorded for autograd.

    Args:
        state: a `State` with a row per sequence, or a pool of any size if `slots` is given.
        slots: (n,) the row of each sequence. A slot outside the pool is padding: zero output, nothing touched.
        has_state: (n,) booleans. Where false, the sequence starts from zero whatever its row holds.
    """
    inputs, settings = prepare_inputs(q, k, v, adt, dt, trap, **options)
    check_chunk_size(chunk_size)
    sequences = count_sequences(inputs, cu_seqlens)
    pool = prepare_state("state", state, inputs, None)
    if has_state is not None:
        check_tensor("has_state", has_state, (torch.bool,), v.device, ("n,", (sequences,)))
    path = path_for("forward", inputs, path)
    may_have_padding = slots is not None
    check_slots(slots, pool, sequences)

    with torch.no_grad():
        if path != "torch":
            return kernel_path.prefill(path, inputs, settings, pool, slots, has_state, cu_seqlens)
        slots = prepare_slots(slots, pool, sequences)
        is_real = in_pool(slots, pool)
        initial = read_rows(pool, slots, is_real if has_state is None else is_real & has_state)
        y, final = run_forward(path, inputs, settings, initial, cu_seqlens, True, chunk_size)
        assert final is not None
        write_rows(pool, slots, is_real, final)
        if not may_have_padding:
            return y
        if cu_seqlens is None:
            return keep_where(is_real, y)
        bounds = sequence_bounds(1, v.shape[1], cu_seqlens, v.device)
        owner, is_owned = sequence_of(torch.arange(v.shape[1], device=v.device), bounds)
        return keep_where(take_rows(is_real.int(), owner, is_owned).bool().unsqueeze(0), y)
