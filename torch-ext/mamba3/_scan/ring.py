"""The ring: the latest tokens of each row of a pool, kept so that its `State` is written only once in a window."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, arithmetic_dtype, check_axes, check_dtype, check_tensor, check_written
from .._core.internals import allow_in_exported_programs
from .._state import State
from .sizes import Sizes, check_state

MAX_DRAFT = 16
MAX_WINDOW = 16
HEADER_WORDS = 16
_VECTOR_WORDS = 4


class Ring(NamedTuple):
    """What `allocate_ring` returns."""

    entries: Tensor  # (rows, H, words), int32; its layout is private
    window: int  # tokens from one write of the `State` to the next
    draft: int  # the most tokens in one step
    dtype: torch.dtype  # of q, k and v


allow_in_exported_programs(Ring, "mamba3.Ring")


class RingLayout(NamedTuple):
    """A head's share of a ring, in 32-bit words. The kernels have the same in step/ring_layout.h."""

    capacity: int  # entries, one of which is the last token that the `State` has taken in
    key: int  # one rank of an entry's keys
    value: int
    entry: int  # the keys, the value and three scalars
    phase: int

    @property
    def words(self) -> int:
        return HEADER_WORDS + self.capacity * (self.entry + self.phase)


def ring_layout(sizes: Sizes, window: int, draft: int) -> RingLayout:
    def rounded_up(words: int, unit: int) -> int:
        return (words + unit - 1) // unit * unit

    def vectors(length: int, dtype: torch.dtype) -> int:
        return rounded_up(length * dtype.itemsize, 4 * _VECTOR_WORDS) // 4

    real = arithmetic_dtype(sizes.dtype)
    key, value = vectors(sizes.d_state, sizes.dtype), vectors(sizes.headdim, sizes.dtype)
    entry = rounded_up(sizes.rank * key + value + vectors(3, real) + 16, 32) - 16
    return RingLayout(window + draft, key, value, entry, rounded_up(vectors(sizes.num_angles, real), 16))


def allocate_ring(
    state: Sequence[Tensor], window: int = 8, draft: int = 1, *, dtype: Optional[torch.dtype] = None
) -> Ring:
    """Return an empty ring for each row of `state`, with which `step` writes a row once in `window` tokens.

    `draft` is the most tokens that a sequence will have in one step. `dtype` is that of the steps' q, k and v, and
    defaults to that of `state.k`.
    """
    _check_lengths("", window, draft)
    pool, sizes = check_pool(state, dtype)
    shape = pool.ssm.shape[0], sizes.nheads, ring_layout(sizes, window, draft).words
    return Ring(torch.zeros(shape, dtype=torch.int32, device=sizes.device), window, draft, sizes.dtype)


def check_pool(state: Any, dtype: Optional[torch.dtype]) -> tuple[State, Sizes]:
    """For a call without inputs, whose sizes only the pool can tell."""
    if not isinstance(state, (tuple, list)) or len(state) != 4:
        raise TypeError(f"state: expected a State or a tuple (angle, ssm, k, v), got {type(state).__name__}")
    angle, ssm, k, _ = state
    check_axes("state.angle", angle, "n, H, A")
    check_axes("state.ssm", ssm, "n, H, P, N")
    check_axes("state.k", k, "n, R, H, N", "n, H, N")
    dtype = k.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    (rows, nheads, headdim, d_state), rank = ssm.shape, k.shape[1] if k.dim() == 4 else 1
    sizes = Sizes(rows, 0, rows, nheads, headdim, d_state, angle.shape[2], rank, dtype, ssm.device)
    return check_state("state", state, sizes, is_pool=True), sizes


def check_is_ring(ring: Any) -> None:
    if not isinstance(ring, Ring):
        raise TypeError(f"ring: expected a Ring from allocate_ring, got {type(ring).__name__}")


def check_ring(ring: Ring, pool: State, sizes: Sizes) -> None:
    check_is_ring(ring)
    _check_lengths("ring.", ring.window, ring.draft)
    if ring.dtype != sizes.dtype:
        raise TypeError(
            f"ring: expected one for inputs of {sizes.dtype}, got one for {ring.dtype}; "
            f"call allocate_ring with dtype={sizes.dtype}"
        )
    shape = pool.ssm.shape[0], sizes.nheads, ring_layout(sizes, ring.window, ring.draft).words
    entries = ring.entries
    check_tensor("ring.entries", entries, (torch.int32,), sizes.device, ("rows, H, words", shape))
    check_written("ring.entries", entries)
    is_aligned = [size <= 1 or stride % _VECTOR_WORDS == 0 for size, stride in zip(shape[:2], entries.stride())]
    if entries.stride(2) != 1 or not all(is_aligned):
        raise ValueError(f"ring.entries: expected dense rows, aligned to 16 bytes, got strides {entries.stride()}")


def _check_lengths(prefix: str, window: Any, draft: Any) -> None:
    for name, value, most in (("window", window, MAX_WINDOW), ("draft", draft, MAX_DRAFT)):
        if not isinstance(value, int) or not 1 <= value <= most:
            raise ValueError(f"{prefix}{name}: expected an integer from 1 to {most}, got {value!r}")
