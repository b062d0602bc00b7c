"""`prefill` with `out` and `out_slots`."""

import math

import pytest
import torch
from support import (
    CPU,
    HOPPER,
    KERNELS,
    assert_close,
    assert_equal,
    exact,
    m3,
    make_call,
    named_state,
    on,
    outputs,
    rows,
    siso_and_mimo,
    without,
)


def call_on_pool(target, size, **spec):
    """The call's initial states fill the first rows of the pool, and NaN the others."""
    call = make_call(target, state=True, **spec)
    pool = [torch.cat([x, x.new_full((size - len(x), *x.shape[1:]), math.nan)]) for x in call["initial_state"]]
    return {**without(call, "initial_state"), "state": pool, "path": target.path}, outputs(exact, call)


def stored(call, slots):
    return named_state("state", [part[slots] for part in call["state"]])


def bits(call, slots):
    return {name: x.contiguous().view(torch.uint8) for name, x in stored(call, slots).items()}


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("longest", [70, 1500], ids=["whole", "split"])
def test_out_slots_receive_the_final_states(target, rank, longest):
    if longest > 70 and target == CPU:
        pytest.skip("only the kernels split a sequence")
    call, want = call_on_pool(target, 8, lengths=(longest, 0, longest, 9, 5, 3), rank=rank, nheads=2, decay=0.01)
    slots = torch.tensor([0, 1, 2, 3, 4, -1], device=target.device)
    out_slots = torch.tensor([7, 6, -1, 3, 2**32 + 5, 5], device=target.device)
    before = bits(call, [0, 1, 2, 4, 5])
    y = m3.prefill(**call, slots=slots, out_slots=out_slots)
    want["y"][:, -3:] = 0
    states = rows(without(want, "y"), [0, 1, 3])
    assert_close({"y": y, **stored(call, [7, 6, 3])}, {**states, "y": want["y"]}, target.dtype)
    assert_equal(bits(call, [0, 1, 2, 4, 5]), before)


@on(CPU, *KERNELS)
def test_several_prompts_continue_from_one_row(target):
    call, _ = call_on_pool(target, 4, seqlen=9)
    initial = [part[[0, 0]] for part in call["state"]]
    want = outputs(exact, {**without(call, "state", "path"), "initial_state": initial})
    slots = torch.zeros(2, dtype=torch.int32, device=target.device)
    y = m3.prefill(**call, slots=slots, out_slots=slots + torch.tensor([3, 2], device=target.device))
    assert_close({"y": y, **stored(call, [3, 2])}, want, target.dtype)


@on(CPU, *KERNELS)
@pytest.mark.parametrize(
    "spec", [{}, {"rank": 2, "norm": True}, {"rank": 2, "options": ("mimo_v",)}], ids=["siso", "norm", "keep_ranks"]
)
@pytest.mark.parametrize("margin", [8, 1], ids=["aligned", "unaligned"])
def test_out_receives_y_and_nothing_around_it(target, spec, margin):
    call, want = call_on_pool(target, 2, seqlen=70, **spec)
    buffer = call["v"].new_full((*want["y"].shape[:-1], target.headdim + 2 * margin), 7)
    out = buffer[..., margin:-margin]
    assert m3.prefill(**call, out=out) is out
    assert_close({"y": out, **stored(call, slice(None))}, want, target.dtype)
    assert (buffer[..., :margin] == 7).all() and (buffer[..., -margin:] == 7).all()


@on(CPU, HOPPER)
def test_mistakes_leave_the_pool_alone(target):
    call, _ = call_on_pool(target, 2, seqlen=3)
    before, v, slots = bits(call, [0, 1]), call["v"], torch.arange(2, device=target.device)
    for message, mistake in {
        "out: expected memory apart": {"out": v},
        "out: expected memory of its own": {"out": torch.empty_like(v[:1]).expand_as(v)},
        "out: expected shape": {"out": v[:, :2].clone()},
        "out: expected dtype": {"out": v.double()},
        "out_slots: expected shape": {"out_slots": slots[:, None].expand(2, 3)},
        "out_slots: expected dtype": {"out_slots": slots.float()},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            m3.prefill(**call, **mistake)
    assert_equal(bits(call, [0, 1]), before)


@on(CPU, HOPPER)
def test_autograd_notices_that_out_is_overwritten(target):
    call, _ = call_on_pool(target, 2, seqlen=3)
    out = torch.zeros_like(call["v"])
    product = (torch.ones((), device=target.device, requires_grad=True) * out).sum()
    m3.prefill(**call, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
