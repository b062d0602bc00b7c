"""q and k that are expanded from one group, as code written for one group per head passes them."""

import pytest
import torch
from support import (
    CPU,
    FRAGMENTS,
    HOPPER,
    KERNELS,
    assert_close,
    assert_equal,
    cases,
    check_backward,
    check_forward,
    exact_gradients,
    gradients,
    make_call,
    on,
    outputs,
    peak_bytes,
    random_cotangents,
    siso_and_mimo,
    tensors_of,
    without,
)


def expanded(call, names=("q", "k")):
    nheads = call["v"].shape[2]
    return {**call, **{name: call[name][..., :1, :].expand(*call[name].shape[:-2], nheads, -1) for name in names}}


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("names", [("q", "k"), ("q",), ("k",)], ids="".join)
def test_each_group_gets_its_own_gradient(target, rank, names):
    call = expanded(make_call(target, rank=rank, ngroups=4, state=True), names)
    check_forward(target, call)
    check_backward(target, call)


@on(CPU, *KERNELS)
def test_a_group_that_is_not_aligned(target):
    call = expanded(cases.strided_call(target, "odd_offset", 2, norm=False))
    check_forward(target, call)
    check_backward(target, call)


@on(CPU, *KERNELS)
def test_the_gradient_reaches_the_one_group(target):
    call = make_call(target, rank=2, dtype=torch.float16)
    cotangents = random_cotangents(target, call, return_state=False)
    got = gradients(lambda **call: target.forward(**expanded(call)), call, cotangents)
    assert_close(got, exact_gradients(call, cotangents), torch.float16)


@on(*KERNELS)
def test_without_their_gradients_it_is_the_call_of_one_group(target):
    call = make_call(target, seqlen=300, nheads=12)
    cotangents, wanted = random_cotangents(target, call), without(tensors_of(call), "q", "k")
    assert_equal(outputs(target.forward, expanded(call)), outputs(target.forward, call))
    got = gradients(target.forward, expanded(call), cotangents, wanted)
    assert_equal(got, gradients(target.forward, call, cotangents, wanted))


@on(HOPPER, FRAGMENTS)
@pytest.mark.parametrize("names", [("q", "k"), ("k",)], ids="".join)
def test_they_are_not_copied(target, names):
    whole = make_call(target, seqlen=1024, nheads=32, ngroups=32)
    call = expanded(whole, names)
    assert peak_bytes(lambda: target.forward(**call)) <= peak_bytes(lambda: target.forward(**whole))
