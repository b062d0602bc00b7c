"""Reading and writing rows of a pool of states, without telling the host which rows they are."""

from typing import Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_tensor
from .._core.documents import put_rows, take_rows
from .._state import State
from .rounding import round_stochastically


def check_slots(slots: Optional[Tensor], pool: State, sequences: int) -> None:
    if slots is not None:
        check_tensor("slots", slots, INDEX_DTYPES, pool.ssm.device, ("n,", (sequences,)))
    elif pool.ssm.shape[0] != sequences:
        raise ValueError(f"state: expected {sequences} rows, one per sequence, or `slots`, got {pool.ssm.shape[0]}")


def prepare_slots(slots: Optional[Tensor], pool: State, sequences: int) -> Tensor:
    """Check `slots`. By default sequence i uses row i."""
    check_slots(slots, pool, sequences)
    return torch.arange(sequences, device=pool.ssm.device) if slots is None else slots


def in_pool(slots: Tensor, pool: State) -> Tensor:
    return (slots >= 0) & (slots < pool.ssm.shape[0])


def read_rows(pool: State, slots: Tensor, mask: Tensor) -> State:
    return State(*[take_rows(part, slots, mask) for part in pool])


def write_rows(pool: State, slots: Tensor, mask: Tensor, rows: State, seed: Optional[Tensor] = None) -> None:
    """Store `rows` at `slots` where `mask` holds and the slot is in the pool."""
    if seed is not None and pool.ssm.element_size() == 2:
        rows = rows._replace(ssm=round_stochastically(rows.ssm, pool.ssm.dtype, seed, slots))
    put_rows(pool, slots, mask & in_pool(slots, pool), rows)
