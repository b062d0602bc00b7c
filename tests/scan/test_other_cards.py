"""The portable path as other cards would run it. MAMBA3_PLAN_FOR gives the planner their capability, from which it
takes their shared memory, and their count of SMs."""

import pytest
import torch
from support import FRAGMENTS, PANELS, check_backward, check_forward, m3, make_call, on, peak_bytes

A100, RTX_3060, RTX_4090, TINY = "8.0,108", "8.6,28", "8.9,128", "8.6,2"
# Between them, on those cards: whole sequences, summaries, a relay, and chunks of heads.
SPECS = [
    {"batch": 1, "seqlen": 3000, "nheads": 2, "state": True, "decay": 0.01},
    {"batch": 3, "seqlen": 600, "nheads": 10, "rank": 4, "state": True, "decay": 0.01},
    {"lengths": (1500, 0, 17, 400), "nheads": 6, "ngroups": 2, "rank": 2, "headdim": 128, "dtype": torch.float16},
]


@on(FRAGMENTS, PANELS)
@pytest.mark.parametrize("card", [A100, RTX_3060, RTX_4090, TINY])
@pytest.mark.parametrize("spec", SPECS, ids=["long", "crowded", "packed"])
def test_results_as_planned_for_another_card(monkeypatch, target, card, spec):
    monkeypatch.setenv("MAMBA3_PLAN_FOR", card)
    call = make_call(target, **spec)
    check_forward(target, call)
    check_backward(target, call)


@on(FRAGMENTS)
def test_the_plan_follows_the_card_that_is_named(monkeypatch, target):
    """A larger card cuts a sequence more often, and each cut takes a state's room."""
    call = make_call(target, batch=1, seqlen=16_384, nheads=2)
    peaks = []
    for card in (TINY, RTX_3060, A100):
        monkeypatch.setenv("MAMBA3_PLAN_FOR", card)
        peaks.append(peak_bytes(lambda: target.forward(**call)))
    assert peaks[0] < peaks[1] < peaks[2]


@on(FRAGMENTS)
@pytest.mark.parametrize("card", ["", "8.6", "8.6,0", "7.5,40", "8.6,28,99"])
def test_a_card_that_cannot_be_planned_for_is_refused(monkeypatch, target, card):
    call = make_call(target)
    monkeypatch.setenv("MAMBA3_PLAN_FOR", card)
    with pytest.raises(ValueError, match="MAMBA3_PLAN_FOR"):
        target.forward(**call)


def plan(capability, **changes):
    shape = {"batch": 4, "seqlen": 4096, "nheads": 64, "headdim": 64, "d_state": 128, "num_angles": 32, **changes}
    return m3.dispatch("forward", **shape, dtype=torch.bfloat16, capability=capability, path="portable")


@pytest.mark.parametrize("rank", range(1, 9))
def test_two_blocks_of_the_fragment_sweep_fit_an_a100(rank):
    assert 2 * (plan((8, 0), mimo_rank=rank).shared_bytes + 1024) <= 164 * 1024
    assert plan((8, 0), mimo_rank=rank).shared_bytes < plan((8, 0), mimo_rank=rank, d_state=130).shared_bytes


def test_a_card_with_room_for_two_blocks_gets_more_segments():
    one_long = {"batch": 1, "seqlen": 32_768, "nheads": 32}
    assert plan((8, 0), **one_long).segments > plan((8, 9), **one_long).segments > 1


@pytest.mark.parametrize("change", [{}, {"mimo_rank": 8}, {"ngroups": 64}, {"batch": 16_384, "seqlen": 1}], ids=str)
def test_the_forward_takes_little_workspace(change):
    y_bytes = 4 * 4096 * 64 * 64 * 2
    assert plan((8, 0), **change).workspace_bytes < y_bytes / 25
