"""The states that a forward keeps for its backward's replay, where a call has too few strands to fill the card."""

import functools
import os

import pytest
import torch
from support import (
    FRAGMENTS,
    HOPPER,
    KERNELS,
    PORTABLE,
    assert_close,
    assert_equal,
    capture,
    cases,
    compile_counting_graphs,
    exact_gradients,
    explicit_gradients,
    gradients,
    m3,
    make_call,
    map_tensors,
    on,
    outputs,
    poisoned_memory,
    random_cotangents,
    tensors_of,
    with_dynamic_length,
    with_tensors,
)
from support.family import ssd_call
from support.layer import assert_results, make_input, make_layer, results_of
from support.meta import OurOperators, meta_as_card, on_meta
from torch.utils.checkpoint import checkpoint

MIB = 2**20
# Decays slow enough that a wrong checkpoint shows in all of the next segment.
DENSE = {"batch": 2, "seqlen": 2500, "nheads": 32, "decay": 0.05}
PACKED = {"lengths": (1100, 0, 2500, 17, 450), "nheads": 32, "decay": 0.05}


def with_kept_bytes(run):
    """What `run` returns, and the size of the checkpoints that it saves."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = run()
    return result, sum(x.numel() for x in saved if x.dtype == torch.uint8)


def assert_some(kept):
    """These calls are sized to leave 132 SMs idle. They may fill a smaller card, which then rightly keeps nothing."""
    if kept == 0 and (
        "MAMBA3_PLAN_FOR" in os.environ or torch.cuda.get_device_properties().multi_processor_count != 132
    ):
        pytest.skip("this call fills the card without checkpoints")
    assert kept > 0


def planned_bytes(batch, seqlen, nheads, rank=1, sequences=None, path="hopper"):
    return m3._ops.ops.plan_checkpoints(
        batch, seqlen, sequences, nheads, 64, 128, rank, "torch.bfloat16", 9, 0, 132, path
    )


def test_only_calls_that_leave_the_card_idle_keep_any_and_never_many():
    assert planned_bytes(4, 4096, 64) == planned_bytes(8, 2048, 32) == planned_bytes(1, 512, 64) == 0
    assert 3 * MIB <= planned_bytes(1, 32_768, 32) < 3.1 * MIB
    assert 3 * MIB <= planned_bytes(1, 16_384, 32, sequences=10) < 3.1 * MIB
    for path in ("hopper", "portable"):
        for nheads in (1, 7, 24, 80):
            assert all(planned_bytes(1, 2**power, nheads, 4, path=path) < 9.2 * MIB for power in range(22))


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_compiled_forward_hands_them_to_its_backward(is_dynamic):
    call = map_tensors(torch.Tensor.requires_grad_, on_meta(make_call(HOPPER._replace(device="cpu"), **DENSE)))
    with meta_as_card(9, 0):
        compiled, _ = compile_counting_graphs(m3.forward)
        y = compiled(**with_dynamic_length(call) if is_dynamic else call)
        with OurOperators() as operators:
            y.backward(torch.ones_like(y))
    ((_, arguments),) = operators.calls
    assert 0 < planned_bytes(2, 2500, 32) <= arguments["checkpoints"].numel() < 9.2 * MIB


@cases.parametrize(
    *[(target, [{**DENSE, "state": True}, {**PACKED, "rank": 2, "state": True}]) for target in KERNELS],
    *[
        (target, [{**DENSE, "nheads": 8, "headdim": 128, "num_angles": 64, "rank": 4}, {**PACKED, "options": ()}])
        for target in (HOPPER, FRAGMENTS)
    ],
    (HOPPER, [{**PACKED, "d_state": 64, "dtype": torch.float16, "norm": True, "per_head_angles": True}]),
)
def test_gradients_from_checkpoints(target, spec):
    call = make_call(target, **spec)
    cotangents = random_cotangents(target, call, return_state="initial_state" in call)
    run = functools.partial(gradients, target.forward, call, cotangents)
    with poisoned_memory(target.device):
        got, kept = with_kept_bytes(run)
    assert_some(kept)
    assert_close(got, exact_gradients(call, cotangents), call["v"].dtype)
    assert_equal(run(), got)
    recorded = outputs(target.forward, map_tensors(lambda x: x.detach().requires_grad_(), call))
    assert_equal(recorded, outputs(target.forward, call))


@on(HOPPER, FRAGMENTS)
def test_each_round_of_heads_finds_its_own(target):
    call = make_call(target, batch=1, seqlen=24_000, nheads=31, rank=4, decay=0.05)
    cotangents = random_cotangents(target, call, return_state=False)
    got, kept = with_kept_bytes(lambda: gradients(target.forward, call, cotangents))
    assert_some(kept)
    assert_close(got, explicit_gradients(target.backward, call, cotangents), target.dtype)


@on(FRAGMENTS, PORTABLE)
def test_a_backward_that_widens_its_operands_takes_none(target):
    call = make_call(target, **DENSE, norm=True)
    cotangents = random_cotangents(target, call, return_state=False)
    got, kept = with_kept_bytes(lambda: gradients(target.forward, call, cotangents))
    assert kept == 0
    assert_equal(got, explicit_gradients(target.backward, call, cotangents))


@on(HOPPER)
@pytest.mark.parametrize("way", ["recomputed", "reentrant", "offloaded", "static", "dynamic"])
def test_the_same_bits_under_pytorchs_machinery(target, way):
    call = make_call(target, **PACKED)
    cotangents = random_cotangents(target, call, return_state=False)
    leaves = {name: x.detach().requires_grad_() for name, x in tensors_of(call).items()}
    call = with_tensors(call, leaves)

    def block(*tensors):
        return target.forward(**with_tensors(call, dict(zip(leaves, tensors))))

    if way == "offloaded":
        with torch.autograd.graph.save_on_cpu():
            y = block(*leaves.values())
    elif way in ("static", "dynamic"):
        compiled, _ = compile_counting_graphs(m3.forward)
        y = compiled(**with_dynamic_length(call) if way == "dynamic" else call)
    else:
        y = checkpoint(block, *leaves.values(), use_reentrant=way == "reentrant")
    y.backward(cotangents["y"])
    assert_equal({name: leaf.grad for name, leaf in leaves.items()}, gradients(target.forward, call, cotangents))


@on(HOPPER, FRAGMENTS)
def test_a_graph_replays_them_with_new_bounds(target):
    call = make_call(target, **PACKED)
    run = functools.partial(gradients, target.forward, call, random_cotangents(target, call, return_state=False))
    graph, got = capture(run)
    call["cu_seqlens"].copy_(torch.tensor([3, 3, 4, 4000, 4000, 4060]))
    graph.replay()
    assert_equal(got, run())


@on(HOPPER, FRAGMENTS)
def test_the_layer_keeps_them(target):
    layer = make_layer(target, nheads=32)
    u, dy = make_input(layer, 2, 2500), make_input(layer, 2, 2500)
    got, kept = with_kept_bytes(lambda: results_of(layer, layer, u, dy))
    assert_some(kept)
    layer.double().path = "torch"
    assert_results(got, results_of(layer, layer, u.double(), dy), target.dtype)


@pytest.mark.gpu
def test_mamba2_keeps_them():
    call = ssd_call("cuda", batch=1, seqlen=5000)
    dy = torch.randn_like(call["x"])
    got, kept = with_kept_bytes(lambda: gradients(m3.mamba_chunk_scan_combined, call, {"y": dy}))
    assert_some(kept)
    want = gradients(m3.mamba_chunk_scan_combined, map_tensors(torch.Tensor.double, call), {"y": dy})
    assert_close(got, want, torch.bfloat16)
