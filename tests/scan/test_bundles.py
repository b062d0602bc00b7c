"""Calls with so many short or empty sequences that a block takes several in turn."""

import math

import pytest
import torch
from support import (
    FRAGMENTS,
    HOPPER,
    assert_close,
    assert_equal,
    cases,
    check_backward,
    check_forward,
    exact,
    gradients,
    m3,
    make_call,
    on,
    outputs,
    poisoned_memory,
    random_cotangents,
    rows,
    siso_and_mimo,
    with_tensors,
    without,
)
from support.pools import bits, indices, make_pool, stored

MANY = cases.RAGGED * 6
_BUNDLED = [
    {"batch": 67, "seqlen": 16, "nheads": 16},
    {"batch": 37, "seqlen": 70, "nheads": 16, "state": True, "num_angles": 64, "per_head_angles": True},
    {"batch": 37, "seqlen": 32, "nheads": 8, "rank": 4, "headdim": 128, "norm": True, "dtype": torch.float16},
    {"lengths": MANY, "nheads": 32, "d_state": 64},
    {"lengths": MANY, "nheads": 32, "rank": 2, "state": True, "options": ("z", "D")},
    {"lengths": MANY, "nheads": 16, "rank": 8, "headdim": 128, "state": True, "options": ("angles", "mimo_v")},
    # The long one is cut, and its segments are bundled with the others.
    {"lengths": (3, 0, 40) * 12 + (4500,) + (65, 1) * 12, "nheads": 16, "d_state": 64, "decay": 0.01},
    # More than the listing's block has threads.
    {"lengths": (0, 2, 0, 0, 1, 0) * 400 + (200,), "nheads": 2, "d_state": 64},
]
bundled_calls = cases.parametrize((HOPPER, _BUNDLED), (FRAGMENTS, _BUNDLED))


@bundled_calls
def test_forward(target, spec):
    check_forward(target, make_call(target, **spec))


@bundled_calls
def test_backward(target, spec):
    check_backward(target, make_call(target, **spec))


@on(HOPPER, FRAGMENTS)
@siso_and_mimo
@pytest.mark.parametrize("sequence", [13, 16, 19])
def test_a_poisoned_sequence_changes_no_bit_of_its_bundle(target, rank, sequence):
    call = make_call(target, lengths=MANY, nheads=32, rank=rank, state=True)
    span = slice(*call["cu_seqlens"][sequence : sequence + 2].tolist())
    cotangents = random_cotangents(target, call)
    poisoned = with_tensors(call, cases.poison(call, span, math.nan, sequence))

    def results(call, cotangents):
        found = {**outputs(target.forward, call), **gradients(target.forward, call, cotangents)}
        return cases.other_sequences(found, span, sequence)

    assert_equal(results(poisoned, cases.poison(cotangents, span, math.nan, sequence)), results(call, cotangents))


@on(HOPPER, FRAGMENTS)
@pytest.mark.parametrize("headdim", [64, 128])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_prefill_of_fresh_resumed_empty_and_padding_rows(target, headdim, packed):
    count = len(MANY)
    slots = [-1 if index % 7 == 0 else count - index for index in range(count)]
    size = {"lengths": MANY} if packed else {"batch": count, "seqlen": 20}
    call, initial, pool = make_pool(target, slots, size=count + 1, **size, nheads=16, rank=2, headdim=headdim)
    resumes = torch.arange(count, device=target.device) % 3 > 0
    for part in initial:
        part[~resumes] = 0
    live = [index for index, slot in enumerate(slots) if slot >= 0]
    unused = sorted(set(range(count + 1)) - set(slots))
    before = bits(pool, unused)
    with poisoned_memory(target.device):
        y = m3.prefill(**call, state=pool, slots=indices(target, *slots), has_state=resumes, path=target.path)

    want = outputs(exact, {**call, "initial_state": initial})
    for index in range(0, count, 7):
        want["y"][(0, slice(*call["cu_seqlens"][index : index + 2].tolist())) if packed else index] = 0
    got = {"y": y, **stored(pool, [slots[index] for index in live])}
    assert_close(got, {**rows(without(want, "y"), live), "y": want["y"]}, target.dtype)
    assert_equal(bits(pool, unused), before)
