import math

import pytest
import torch
from support import (
    CPU,
    CUDA_TORCH,
    FRAGMENTS,
    HOPPER,
    KERNELS,
    PORTABLE,
    assert_close,
    assert_equal,
    cases,
    check_forward,
    exact,
    m3,
    make_call,
    map_tensors,
    named_state,
    on,
    outputs,
    peak_bytes,
    plan_for,
    poisoned_memory,
    rows,
    siso_and_mimo,
    tensors_of,
    tokens,
    with_tensors,
    without,
)


@pytest.mark.kernels_ci
@cases.short_calls
def test_matches_the_reference(target, spec):
    check_forward(target, make_call(target, **spec))


@cases.long_calls
def test_long_sequences(target, spec):
    call = make_call(target, **spec)
    check_forward(target, call)
    if target.path != "torch":
        assert plan_for("forward", target, call).segments > 1


@cases.crowded_calls
def test_more_work_than_sms(target, spec):
    check_forward(target, make_call(target, **spec))


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_any_strides(target, rank, layout):
    call = cases.strided_call(target, layout, rank)
    before = tensors_of(map_tensors(torch.clone, call))
    check_forward(target, call)
    assert_equal(tensors_of(call), before)


@on(CPU, *KERNELS)
@siso_and_mimo
def test_extreme_decays_steps_and_trapezoids(target, rank):
    check_forward(target, cases.extreme_call(target, rank))


@on(CPU, *KERNELS)
def test_alternative_shapes(target):
    call = make_call(target, state=True, norm=True)
    state = call["initial_state"]
    reshaped = {
        "q_bias": call["q_bias"][:, None],
        "norm_weight": call["norm_weight"].flatten(),
        "initial_state": (state.angle, state.ssm, state.k[:, 0], state.v),
    }
    assert_equal(outputs(target.forward, {**call, **reshaped}), outputs(target.forward, call))


@on(CPU)
@pytest.mark.parametrize(("rank", "default", "other"), [(None, "interleaved", "half"), (1, "half", "interleaved")])
def test_default_rotary_is_that_of_the_released_checkpoints(target, rank, default, other):
    call = make_call(target, rank=rank)
    assert torch.equal(target.forward(**call), target.forward(**call, rotary=default))
    assert not torch.equal(target.forward(**call), target.forward(**call, rotary=other))


@on(CPU, *KERNELS)
@pytest.mark.parametrize("size", [{"batch": 0}, {"seqlen": 0}, {"lengths": ()}, {"lengths": (0, 0)}], ids=str)
@pytest.mark.parametrize("state", [False, True])
def test_no_tokens(target, size, state):
    check_forward(target, make_call(target, **size, state=state))


@on(CPU, *KERNELS)
@pytest.mark.parametrize("state", [False, True])
def test_empty_sequences_keep_their_state_exactly(target, state):
    call = make_call(target, lengths=(0, 5, 0, 70, 0), state=state)
    _, final = target.forward(**call, return_state=True)
    want = call["initial_state"] if state else [torch.zeros_like(part) for part in final]
    assert_equal(named_state("state", [x[::2] for x in final]), named_state("state", [x[::2] for x in want]))


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("cut", [1, 37, 64, 129])
def test_handing_the_state_over_equals_one_run(target, rank, cut):
    call = make_call(target, seqlen=130, rank=rank)
    assert_close(outputs(cases.in_two_runs(target.forward, cut), call), outputs(exact, call), target.dtype)


@on(CPU, *KERNELS)
def test_a_hundred_lengths(target):
    call = make_call(target, batch=1, seqlen=300, nheads=2)
    want = outputs(exact, call, return_state=False)
    for seqlen in range(3, 301, 3):
        got = outputs(target.forward, tokens(call, slice(seqlen)), return_state=False)
        assert_close(got, tokens(want, slice(seqlen)), target.dtype)


@on(CPU, *KERNELS, CUDA_TORCH)
@siso_and_mimo
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_poisoned_sequence_reaches_no_other(target, rank, value):
    call, span = make_call(target, lengths=(37, 50, 0, 70), rank=rank, state=True, norm=True), slice(37, 87)
    got = outputs(target.forward, with_tensors(call, cases.poison(call, span, value, sequence=1)))
    assert not got["y"][:, span].isfinite().any()
    want = outputs(exact, call)
    assert_close(cases.other_sequences(got, span, 1), cases.other_sequences(want, span, 1), target.dtype)


@on(CPU, *KERNELS)
def test_a_nan_angle_is_not_lost(target):
    call = make_call(target, batch=1, seqlen=200)
    call["angles"][0, 70, 3] = math.nan
    y, state = target.forward(**call, return_state=True)
    assert y[:, :64].isfinite().all() and y[:, 128:].isnan().any() and state.ssm.isnan().any()


@on(CPU, *KERNELS)
@siso_and_mimo
def test_tokens_outside_the_bounds_are_ignored_and_give_zero(target, rank):
    call = make_call(target, lengths=(5, 40, 70, 90), rank=rank)
    call["cu_seqlens"] = call["cu_seqlens"][1:-1]
    for padding in (slice(5), slice(115, None)):
        call = with_tensors(call, cases.poison(call, padding, math.nan))
    check_forward(target, call)
    with poisoned_memory(target.device):
        y = target.forward(**call)
    assert not y[:, :5].any() and not y[:, 115:].any()


@on(CPU, *KERNELS)
@pytest.mark.parametrize("bounds", [[-7, 30, 500, 2**40], [40], [200, 300]], ids=str)
def test_bounds_are_clamped_to_the_tokens(target, bounds):
    call = make_call(target, batch=1, seqlen=100)
    check_forward(target, {**call, "cu_seqlens": torch.tensor(bounds, device=target.device)})


@on(CPU, *KERNELS, CUDA_TORCH)
def test_bounds_out_of_order_stay_in_bounds(target):
    call = make_call(target, lengths=(200, 0, 0, 0, 0, 0), state=True)
    disorder = torch.tensor([150, 0, 200, -5, 2**31 - 1, 3, 190], dtype=torch.int32, device=target.device)
    with poisoned_memory(target.device):
        y, _ = target.forward(**{**call, "cu_seqlens": disorder}, return_state=True)
    assert y.shape == call["v"].shape
    check_forward(target, call)


@on(*KERNELS)
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "token"])
def test_inputs_past_two_to_the_31(target, axis):
    check_forward(target, cases.far_apart_call(target, axis))


@on(HOPPER, FRAGMENTS, PORTABLE)
def test_output_past_two_to_the_31(target):
    call = make_call(
        target, batch=260, seqlen=256, nheads=64, rank=8, headdim=64, d_state=64, options=("angles", "mimo_v")
    )
    y = target.forward(**call)
    assert y[:-1].numel() > 2**31
    assert_close({"y": y[-1:]}, outputs(exact, rows(call, slice(-1, None)), return_state=False), target.dtype)


@on(CPU, *KERNELS)
def test_a_million_tokens(target):
    call = cases.million_token_call(target)
    got, state = outputs(target.forward, call), None
    for piece in cases.MILLION_IN_PIECES:
        y, state = exact(**tokens(call, piece), initial_state=state, return_state=True)
        assert_close({"y": got["y"][:, piece]}, {"y": y}, target.dtype)
    assert_close(without(got, "y"), named_state("state", state), target.dtype)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_seventy_thousand_sequences(target, packed):
    call = cases.seven_short_sequences(target, packed)
    want = outputs(exact, call)
    y, state = target.forward(**cases.repeat_sequences(call, 10_000, packed), return_state=True)
    assert_close({"y": y}, cases.repeat_sequences({"y": want["y"]}, 10_000, packed), target.dtype)
    assert_close(named_state("state", [part[-7:] for part in state]), without(want, "y"), target.dtype)


@cases.parametrize(
    (CUDA_TORCH, [{"lengths": (70, 3), "ngroups": 2}]),
    *[(target, cases.REPEATED) for target in KERNELS],
)
def test_two_hundred_repeats_are_bitwise_equal(target, spec):
    call = make_call(target, **spec)
    first = outputs(target.forward, call)
    differences = [(x != first[name]).any() for _ in range(200) for name, x in outputs(target.forward, call).items()]
    assert not torch.stack(differences).any()


@on(*KERNELS)
@siso_and_mimo
def test_slices_are_read_in_place_with_little_workspace(target, rank):
    call = cases.LAYOUTS["aligned_projection"](
        make_call(target, batch=12, seqlen=512, nheads=44, rank=rank, d_state=128)
    )
    assert plan_for("forward", target, call).segments == 1
    workspace = peak_bytes(lambda: target.forward(**call)) - call["v"].nbytes
    assert workspace < sum(x.nbytes for x in tensors_of(call).values()) / 10


@on(CPU, CUDA_TORCH)
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("squash", [False, True])
def test_cumulative_angles_are_the_phase_of_the_reference(target, per_head, squash):
    call = make_call(target, per_head_angles=per_head, squash_angles=squash, dtype=torch.bfloat16)
    theta = m3.cumulative_angles(call["angles"], call["dt"], squash_angles=squash)
    assert theta.dtype == torch.float32
    for seqlen in (1, 33, 70):
        want = outputs(exact, tokens(call, slice(seqlen)))["state.angle"]
        assert_close({"state.angle": theta[:, seqlen - 1]}, {"state.angle": want}, torch.float32)


def test_cumulative_angles_do_not_drift():
    count, rate = 2**20, 2.75
    theta = m3.cumulative_angles(torch.full((1, count, 1), rate), torch.ones(1, 1, count), squash_angles=False)
    want = rate * torch.arange(1, count + 1, dtype=torch.float64)
    assert_close({"state.angle": theta.flatten()}, {"state.angle": want}, torch.float32)


def test_a_phase_just_below_zero_does_not_round_to_a_full_turn():
    theta = m3.cumulative_angles(torch.full((1, 1, 1), -1e-9), torch.ones(1, 1, 1))
    assert 0 <= theta.item() < 2 * math.pi
