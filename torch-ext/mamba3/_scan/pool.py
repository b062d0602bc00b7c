"""Reading and writing rows of a pool of states, without telling the host which rows they are."""

from typing import Optional, Union

import torch
from torch import Tensor

from .._core.documents import put_rows, take_rows
from .._state import State
from .rounding import round_stochastically


def slots_or_rows(slots: Optional[Tensor], sequences: int, device: torch.device) -> Tensor:
    """By default sequence i uses row i."""
    return torch.arange(sequences, device=device) if slots is None else slots


def in_pool(slots: Tensor, pool: State) -> Tensor:
    return (slots >= 0) & (slots < pool.ssm.shape[0])


def read_rows(pool: State, slots: Tensor, mask: Tensor) -> State:
    return State(*[take_rows(part, slots, mask) for part in pool])


def write_rows(
    pool: State, slots: Tensor, mask: Tensor, rows: State, seed: Optional[Tensor] = None, token: Union[Tensor, int] = 0
) -> None:
    """Store `rows` at `slots` where `mask` holds and the slot is in the pool. `token` is their last in the call."""
    if seed is not None and pool.ssm.element_size() == 2 and slots.shape[0] > 0:
        rows = rows._replace(ssm=round_stochastically(rows.ssm, pool.ssm.dtype, seed, slots, token))
    put_rows(pool, slots, mask & in_pool(slots, pool), rows)
