"""Pools of states, for the tests of `step`, `prefill` and `flush`."""

import math

import pytest
import torch

from .calls import make_call, named_state, without
from .package import m3
from .targets import Target

# Whichever path the planner picks on this card.
CUDA = Target("cuda", None, torch.bfloat16, headdim=64, d_state=128)

_SHAPES = [
    (1, 2, None, 1, 4, 1),
    (8, 16, 1, 0, 3, 3),
    (16, 18, 2, 9, 6, 2),
    (33, 130, 3, 1, 2, 1),
    (32, 64, 5, 16, 10, 2),
    (64, 128, None, 32, 4, 1),
    (64, 128, 4, 64, 48, 1),
    (96, 128, 6, 32, 3, 1),
    (128, 256, None, 128, 2, 2),
    (200, 96, 7, 24, 1, 1),
    (256, 256, 8, 128, 2, 1),
]
each_shape = pytest.mark.parametrize(
    "sizes",
    [dict(zip(("headdim", "d_state", "rank", "num_angles", "nheads", "ngroups"), shape)) for shape in _SHAPES],
    ids=["-".join(map(str, shape)) for shape in _SHAPES],
)


def indices(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def make_pool(target, slots, size=7, **spec):
    """A call, and a pool that holds its initial state at `slots` and NaN everywhere else."""
    call = make_call(target, **{"batch": len(slots), "state": True, **spec})
    pool = m3.State(*(part.new_full((size, *part.shape[1:]), math.nan) for part in call["initial_state"]))
    for row, slot in enumerate(slots):
        if 0 <= slot < size:
            for stored, part in zip(pool, call["initial_state"]):
                stored[slot] = part[row]
    return without(call, "initial_state"), call["initial_state"], pool


def stored(pool, slots=slice(None)):
    return named_state("state", [part[slots] for part in pool])


def bits(pool, slots=slice(None)):
    return {name: x.contiguous().view(torch.uint8).clone() for name, x in stored(pool, slots).items()}
