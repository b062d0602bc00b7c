"""dq and dk where one block has all of their sum, so that the gradient kernel rounds and writes them itself."""

import pytest
import torch
from support import (
    FRAGMENTS,
    HOPPER,
    assert_close,
    assert_equal,
    check_backward,
    exact_gradients,
    gradients,
    make_call,
    on,
    plan_for,
    poisoned_memory,
    random_cotangents,
    tokens,
    with_tensors,
)


@on(HOPPER, FRAGMENTS)
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"rank": 3, "d_state": 18},
        {"rank": 4, "d_state": 80, "num_angles": 40, "state": True},
        {"rank": 7, "d_state": 128, "dtype": torch.float16},
    ],
    ids=str,
)
def test_a_group_for_each_head(target, spec):
    check_backward(target, make_call(target, nheads=3, ngroups=3, **spec))


@on(HOPPER, FRAGMENTS)
@pytest.mark.parametrize("wanted", [["q"], ["k"], ["q", "k"]], ids=str)
def test_tokens_outside_the_bounds_get_zero(target, wanted):
    call = make_call(target, lengths=(5, 40, 0, 70, 90), nheads=2, ngroups=2, rank=2)
    call["cu_seqlens"] = call["cu_seqlens"][1:-1]
    cotangents = random_cotangents(target, call, return_state=False)
    with poisoned_memory(target.device):
        got = gradients(target.forward, call, cotangents, wanted)
    assert_close(got, exact_gradients(call, cotangents, wanted), target.dtype)
    for padding in (slice(5), slice(115, None)):
        assert not any(x.any() for x in tokens(got, padding).values())


@on(HOPPER, FRAGMENTS)
@pytest.mark.parametrize("size", [{"batch": 1, "seqlen": 16_380}, {"lengths": (9000, 0, 7380)}], ids=str)
def test_one_round_of_heads_carries_its_sums_to_the_next(target, size):
    """Each half of the heads takes one round, and their gradients add up to those of all."""
    call = make_call(target, **size, nheads=40, rank=4, headdim=64, d_state=128, options=("angles", "mimo_v", "mimo_o"))
    all_records = 16_380 // 16 * 40 * 40 * 1024
    assert plan_for("backward", target, call).workspace_bytes < 0.7 * all_records
    dy = random_cotangents(target, call, return_state=False)["y"]

    def key_gradients(heads):
        head_axes = {"v": 2, "adt": 1, "dt": 1, "trap": 1, "mimo_v": 0, "mimo_o": 0}
        own = {name: call[name][(slice(None),) * axis + (heads,)] for name, axis in head_axes.items()}
        return gradients(target.forward, with_tensors(call, own), {"y": dy[:, :, heads]}, ["q", "k"])

    with poisoned_memory(target.device):
        whole = key_gradients(slice(None))
    first, second = key_gradients(slice(20)), key_gradients(slice(20, None))
    assert_close(whole, {name: first[name].double() + second[name].double() for name in "qk"}, target.dtype)
    assert_equal(key_gradients(slice(None)), whole)
