"""Which path serves a call. Every answer comes from the C++ planner that the launch itself calls."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import torch

from .._core import device as devices
from .._core.device import Card
from .._core.internals import constant_when_compiled, untraced
from .._ops import ops
from .sizes import Sizes

# Assumed for a card known only by its capability: an H100 SXM's.
_ASSUMED_SM_COUNT = 132
# Long enough for a backward of 32 heads to take two rounds, which doubles its checkpoints.
_LONG_SEQLEN = 2**17


class Plan(NamedTuple):
    """How a call would run. The torch path leaves memory to PyTorch and reports 0 bytes."""

    path: str  # "hopper", "portable" or "torch"
    chunk_size: int  # tokens per tile
    segments: int  # pieces that the work is cut into along the sequence; 1 when it is not split
    shared_bytes: int  # shared memory per block
    workspace_bytes: int  # temporary device memory
    reason: str


def dispatch(
    op: str,
    *,
    batch: int,
    seqlen: int,
    nheads: int,
    headdim: int,
    d_state: int,
    num_angles: int,
    mimo_rank: int = 1,
    ngroups: int = 1,
    dtype: torch.dtype,
    sequences: int | None = None,
    path: str | None = None,
    device: torch.device | str | int | None = None,
    capability: tuple[int, int] | None = None,
) -> Plan:
    """Say how `op` ("forward", "backward" or "step") would run at this shape, without running it.

    `sequences` is the number of sequences packed along `seqlen`, and `path` forces a path as it does in `forward`.
    `device` defaults to the current CUDA device, or to the CPU if there is none. `capability`, such as (9, 0), asks
    instead what the CUDA build would do on such a card with 132 SMs.

    Raises ValueError if the shape is illegal or the forced path cannot serve it.
    """
    if not isinstance(op, str):
        raise ValueError(f"op must be a string, got {op!r}")
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, got {dtype!r}")
    if path is not None and not isinstance(path, str):
        raise ValueError(f"path must be a string or None, got {path!r}")
    if device is not None and capability is not None:
        raise ValueError("give device or capability, not both")
    with untraced():
        card = devices.card_of(device) if capability is None else _card_with(capability)
        fields = ops.plan(
            op=op,
            batch=_integer("batch", batch),
            seqlen=_integer("seqlen", seqlen),
            sequences=None if sequences is None else _integer("sequences", sequences),
            nheads=_integer("nheads", nheads),
            ngroups=_integer("ngroups", ngroups),
            headdim=_integer("headdim", headdim),
            d_state=_integer("d_state", d_state),
            num_angles=_integer("num_angles", num_angles),
            mimo_rank=_integer("mimo_rank", mimo_rank),
            dtype=str(dtype),
            path=path,
            **card._asdict(),
        )
    return Plan(*fields)


def checkpoint_room(sizes: Sizes, is_packed: bool, path: str) -> int:
    """The bytes that a traced forward sets aside for its backward. One graph serves every value of a symbolic size.

    So a symbolic batch or length counts as the value that wants the most. Too little room costs only time.
    """

    def known(size: int, otherwise: int) -> int:
        return size if isinstance(size, int) else otherwise

    batch, seqlen = known(sizes.batch, 1), known(sizes.seqlen, _LONG_SEQLEN)
    sequences = known(sizes.sequences, 1) if is_packed else None
    widths = [operator.index(size) for size in (sizes.headdim, sizes.d_state, sizes.rank)]
    with untraced():
        card = devices.card_of(sizes.device)
        return ops.plan_checkpoints(
            batch, seqlen, sequences, known(sizes.nheads, 1), *widths, str(sizes.dtype), *card, path
        )


def choose_path(op: str, sizes: Sizes, path: str | None) -> str:
    """The path that serves these sizes: cheap enough for every call, and a constant under torch.compile."""
    _, _, _, _, headdim, d_state, num_angles, rank, dtype, device = sizes
    index = operator.index  # specialises a symbolic size
    chosen, refusal = _constant_choice(
        op, index(headdim), index(d_state), index(num_angles), index(rank), dtype, device, path
    )
    if refusal:
        raise ValueError(refusal)
    return chosen


@constant_when_compiled
def _constant_choice(*call: object) -> tuple[str, str]:
    # A plain function, because the compiler traces through a cache's wrapper.
    return _cached_choice(*call)


@functools.cache
def _cached_choice(
    op: str,
    headdim: int,
    d_state: int,
    num_angles: int,
    mimo_rank: int,
    dtype: torch.dtype,
    device: torch.device,
    path: str | None,
) -> tuple[str, str]:
    """The path, or why there is none. Raised here, a refusal would reach a compiled caller as an internal error."""
    try:
        # Batch, length and heads shape the launch, but never the choice of path.
        plan = dispatch(
            op,
            batch=1,
            seqlen=1,
            nheads=1,
            headdim=headdim,
            d_state=d_state,
            num_angles=num_angles,
            mimo_rank=mimo_rank,
            dtype=dtype,
            device=device,
            path=path,
        )
    except ValueError as refusal:
        return "", str(refusal)
    return plan.path, ""


def _integer(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, got {value!r}") from None
    if number.bit_length() > 63:
        raise ValueError(f"{name} must fit in 64 bits, got {number}")
    return number


def _card_with(capability: tuple[int, int]) -> Card:
    is_pair = isinstance(capability, (tuple, list)) and len(capability) == 2
    if not (is_pair and all(isinstance(part, int) for part in capability) and capability[0] > 0 and capability[1] >= 0):
        raise ValueError(f"capability must be (major, minor), such as (9, 0), got {capability!r}")
    return Card(*capability, _ASSUMED_SM_COUNT)
