"""`step` on drafts of unequal length, and with a seed for each sequence."""

import math

import pytest
import torch
from support import CPU, assert_close, assert_equal, exact, m3, on, outputs, rows, siso_and_mimo, tokens
from support.pools import CUDA, bits, indices, make_pool, stored


def alone(call, initial, sequence, start, end):
    one = {name: x for name, x in tokens(call, slice(start, end)).items() if name != "cu_seqlens"}
    return outputs(exact, {**one, "initial_state": [part[[sequence]] for part in initial]})


@on(CPU, CUDA)
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"ssm_dtype": torch.bfloat16, "dtype": torch.bfloat16},
        {"rank": 4, "norm": True, "per_head_angles": True},
        {"rank": 3, "options": ("angles", "mimo_v", "z"), "headdim": 130, "d_state": 18},
    ],
    ids=["siso", "bfloat16", "mimo", "keep_ranks"],
)
def test_each_draft_is_a_step_of_its_own(target, spec):
    lengths, slots, out_slots = (3, 1, 0, 16, 2, 5), (4, 0, 2, 6, -1, 1), (4, 0, 3, 6, 5, 1)
    call, initial, pool = make_pool(target, slots, lengths=lengths, **spec)
    before = bits(pool, [2, 5])
    y = m3.step(**call, state=pool, slots=indices(target, *slots), out_slots=indices(target, *out_slots))
    want = outputs(exact, {**call, "initial_state": initial})
    want_y = want.pop("y")
    want_y[:, 20:22] = 0
    got = {"y": y, **stored(pool, [4, 0, 3, 6, 1])}
    assert_close(got, {"y": want_y, **rows(want, [0, 1, 2, 3, 5])}, y.dtype)
    assert_equal(bits(pool, [2, 5]), before)


@on(CPU, CUDA)
@siso_and_mimo
def test_out_slots_have_a_column_for_each_token(target, rank):
    call, initial, pool = make_pool(target, (0, 1, 2), size=9, lengths=(1, 3, 0), rank=rank)
    before = bits(pool, [0, 2, 4, 6, 7, 8])
    out_slots = indices(target, [3, 4, 6], [1, -1, 5], [7, 8, 8])
    y = m3.step(**call, state=pool, slots=indices(target, 0, 1, 2), out_slots=out_slots)
    for sequence, start, end, slot in [(0, 0, 1, 3), (1, 1, 2, 1), (1, 1, 4, 5)]:
        want = alone(call, initial, sequence, start, end)
        assert_close({"y": y[:, start:end], **stored(pool, [slot])}, want, target.dtype)
    assert_equal(bits(pool, [0, 2, 4, 6, 7, 8]), before)


@on(CPU, CUDA)
@pytest.mark.parametrize("out_slots", [(0, 1, 2), ([0, 0], [-1, 1], [2, 2])], ids=["last", "each"])
def test_tokens_outside_the_bounds_and_a_draft_that_is_too_long(target, out_slots):
    call, initial, pool = make_pool(target, (0, 1, 2), size=3, lengths=(20, 4, 6))
    call["cu_seqlens"] = indices(target, 2, 19, 21, 21)
    call["v"][:, :2] = call["v"][:, 21:] = math.nan
    before, out = bits(pool, [0, 2]), torch.ones_like(call["v"])
    m3.step(**call, state=pool, out_slots=indices(target, *out_slots), out=out)
    assert_close({"y": out[:, 19:21], **stored(pool, [1])}, alone(call, initial, 1, 19, 21), target.dtype)
    assert out[:, 2:19].isnan().all()
    assert not out[:, :2].any()
    assert not out[:, 21:].any()
    assert_equal(bits(pool, [0, 2]), before)


@on(CPU, CUDA)
def test_no_sequences(target):
    call, _, pool = make_pool(target, (0,), size=1, lengths=(3,))
    call["cu_seqlens"] = indices(target, 0)
    assert not m3.step(**call, state=pool, slots=indices(target), out=torch.ones_like(call["v"])).any()


@on(CPU, CUDA)
def test_a_seed_for_each_sequence_follows_it_to_any_row_and_batch(target):
    def rounded(slots, seeds):
        call, _, pool = make_pool(target, slots, seqlen=2, ssm_dtype=torch.bfloat16)
        call["dt"].zero_()
        call["adt"].fill_(-1e-3)
        pool.ssm.fill_(0.75)
        m3.step(**call, state=pool, slots=indices(target, *slots), seed=indices(target, *seeds)[:, None])
        return pool.ssm[list(slots)]

    first, second, third = rounded((0, 5, 2), (7, 8, 7))
    assert torch.equal(first, third)
    assert not torch.equal(first, second)
    assert torch.equal(rounded((3,), (8,))[0], second)
    assert math.log(second.double().mean().item() / 0.75) == pytest.approx(-2e-3, rel=0.25)
