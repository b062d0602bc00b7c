"""The fragment kernels at sizes that they pad, and their backward through the norm, which bfloat16 leaves to others."""

import itertools
import math

import pytest
import torch
from support import (
    PORTABLE,
    assert_close,
    cases,
    check_backward,
    check_forward,
    exact,
    exact_gradients,
    gradients,
    m3,
    make_call,
    on,
    outputs,
    peak_bytes,
    poisoned_memory,
    random_cotangents,
    with_tensors,
    without,
)

HALF = PORTABLE._replace(dtype=torch.float16)
WITHOUT_MIMO_O = ("q_bias", "k_bias", "angles", "mimo_v", "mimo_z", "z", "D")  # so y keeps its ranks
# Rows and halves of whole vectors or not, an odd count of pairs, and from one slice to four.
SIZES = [(32, 16, 3), (24, 72, 5), (60, 100, 2), (72, 126, 1), (136, 112, 7), (250, 40, 6)]


def padded_specs():
    for (headdim, d_state, rank), rotary in itertools.product(SIZES, ["interleaved", "half"]):
        sizes = {"headdim": headdim, "d_state": d_state, "rank": rank, "rotary": rotary, "nheads": 2}
        yield {**sizes, "lengths": (67, 0, 1, 90), "state": True, "num_angles": d_state // 2}
        yield {**sizes, "dtype": torch.float16, "norm": True, "options": WITHOUT_MIMO_O}
    cut = {"batch": 1, "seqlen": 2500, "nheads": 1, "decay": 0.01, "state": True, "rotary": "half"}
    yield {**cut, "headdim": 20, "d_state": 74, "num_angles": 37, "rank": 3}
    yield {**cut, "headdim": 96, "d_state": 48, "dtype": torch.float16, "norm": True}
    yield {"dtype": torch.float16, "norm": True, "rank": 2, "options": ("angles", "mimo_o", "D")}
    yield {"d_state": 18, "state": True, "ssm_dtype": torch.bfloat16}


@cases.parametrize((PORTABLE, list(padded_specs())))
def test_matches_the_reference(target, spec):
    call = make_call(target, **spec)
    check_forward(target, call)
    check_backward(target, call)


@on(PORTABLE)
@pytest.mark.parametrize(("headdim", "d_state", "rank"), SIZES)
def test_prefill_writes_nothing_beside_a_state(target, headdim, d_state, rank):
    call = make_call(target, batch=1, nheads=2, headdim=headdim, d_state=d_state, rank=rank, state=True, rotary="half")
    pool = m3.State(*(torch.cat([part.new_full(part.shape, 7), part] * 2) for part in call["initial_state"]))
    before = [part.clone() for part in pool]
    slots = torch.tensor([1], device=target.device)
    y = m3.prefill(**without(call, "initial_state"), state=pool, slots=slots, path=target.path)
    got = {"y": y, **{f"state.{name}": part[1:2] for name, part in pool._asdict().items()}}
    assert_close(got, outputs(exact, call), target.dtype)
    assert all(torch.equal(part[[0, 2, 3]], old[[0, 2, 3]]) for part, old in zip(pool, before))


@on(HALF)
@pytest.mark.parametrize("headdim", [36, 96])
def test_under_the_norm_nans_stay_in_their_sequence(target, headdim):
    call = make_call(target, lengths=(37, 50, 0, 70, 9), rank=3, headdim=headdim, norm=True, norm_eps=0.0)
    call["cu_seqlens"] = call["cu_seqlens"][:-1]
    cotangents, span = random_cotangents(target, call, return_state=False), slice(37, 87)
    want = exact_gradients(call, cotangents)
    for tokens in (span, slice(157, None)):
        call = with_tensors(call, cases.poison(call, tokens, math.nan))
        cotangents = cases.poison(cotangents, tokens, math.nan)
    with poisoned_memory(target.device):
        got = gradients(target.forward, call, cotangents)
    assert_close(cases.other_sequences(got, span, 1), cases.other_sequences(want, span, 1), target.dtype)


@on(HALF)
def test_the_norm_stages_nothing_in_a_float16_backward(target):
    def peak(norm):
        call = make_call(target, batch=4, seqlen=1024, nheads=16, headdim=64, norm=norm)
        dy = torch.randn_like(call["v"])
        return peak_bytes(lambda: target.backward(dy, **call))

    assert peak(norm=True) < 1.05 * peak(norm=False)
