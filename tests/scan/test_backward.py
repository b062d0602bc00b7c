import functools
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
    PORTABLE_FLOAT32,
    TOKEN_AXIS,
    assert_close,
    assert_equal,
    cases,
    check_backward,
    check_forward,
    exact,
    exact_gradients,
    explicit_gradients,
    gradients,
    m3,
    make_call,
    map_tensors,
    on,
    peak_bytes,
    plan_for,
    poisoned_memory,
    random_cotangents,
    siso_and_mimo,
    tensors_of,
    tf32_switch,
    tokens,
    with_tensors,
    without,
)


def has_norm(target):
    """For tests that would take every option. In bfloat16, a backward with the norm takes the panel kernels."""
    return target not in (FRAGMENTS, PORTABLE)


@pytest.mark.kernels_ci
@cases.short_calls
def test_matches_the_reference(target, spec):
    check_backward(target, make_call(target, **spec))


@cases.long_calls
def test_long_sequences(target, spec):
    call = make_call(target, **spec)
    check_backward(target, call)
    if target.path != "torch":
        assert plan_for("backward", target, call).segments > 1


@cases.crowded_calls
def test_more_work_than_sms(target, spec):
    check_backward(target, make_call(target, **spec))


@on(HOPPER, FRAGMENTS, PORTABLE)
@pytest.mark.parametrize("ngroups", [1, 7])
def test_heads_taken_in_rounds(target, ngroups):
    """Each empty sequence reserves a tile, so these make the backward take its heads in uneven rounds."""
    call = make_call(target, lengths=(200, 0, 70), nheads=7, ngroups=ngroups, rank=2, norm=True, dtype=torch.float16)
    cotangents = random_cotangents(target, call, return_state=False)
    # Its record has dY on the hopper path, and two states on the others.
    empty, record_bytes = (30_000, 2 * 64 * 64) if target.path == "hopper" else (6000, 2 * 2 * 64 * 128)
    padded = {**call, "cu_seqlens": torch.cat([call["cu_seqlens"], call["cu_seqlens"][-1].expand(empty)])}
    assert plan_for("backward", target, padded).workspace_bytes < empty * 7 * record_bytes
    assert_close(gradients(target.forward, padded, cotangents), exact_gradients(call, cotangents), torch.float16)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("seqlen", [512, 8192, 32_768])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("decay", [0.01, 10.0], ids=["slow", "fast"])
def test_the_angle_gradient_is_as_accurate_at_any_length(target, seqlen, packed, decay):
    size = {"lengths": (seqlen - 101, 1, 100)} if packed else {"batch": 1, "seqlen": seqlen}
    hint = {"chunk_size": 16} if target.device == "cpu" else {}
    check_backward(target, make_call(target, **size, nheads=2, decay=decay, **hint))


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_any_strides(target, rank, layout):
    check_backward(target, cases.strided_call(target, layout, rank, has_norm(target)))


@on(CPU, *KERNELS)
@pytest.mark.parametrize("layout", ["odd_padded_rows", "every_other_element", "reversed_axes", "expanded_first_axis"])
def test_any_strides_of_the_output_gradients(target, layout):
    call = make_call(target, state=True)
    check_backward(target, call, cases.LAYOUTS[layout](random_cotangents(target, call)))


@on(CPU, *KERNELS)
@siso_and_mimo
def test_dy_expanded_from_one_number(target, rank):
    call = make_call(target, rank=rank)
    check_backward(target, call, {"y": call["v"].new_ones(()).expand_as(call["v"])})


@on(CPU, *KERNELS)
@siso_and_mimo
def test_extreme_decays_steps_and_trapezoids(target, rank):
    check_backward(target, cases.extreme_call(target, rank))


@on(PORTABLE_FLOAT32)
@siso_and_mimo
def test_tf32_when_torch_allows_it(target, rank):
    call = make_call(target, seqlen=700, nheads=2, rank=rank, state=True)
    strict = target.forward(**call)
    with tf32_switch():
        assert not torch.equal(target.forward(**call), strict)
        check_forward(target, call)
        check_backward(target, call)
    assert torch.equal(target.forward(**call), strict)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("state", [False, True], ids=["fresh", "resumed"])
@pytest.mark.parametrize("source", ["y", "state.angle", "state.ssm", "state.k", "state.v"])
def test_gradient_of_one_output_alone(target, state, source):
    call = make_call(target, lengths=(70, 0, 3), rank=2, state=state)
    check_backward(target, call, {source: random_cotangents(target, call)[source]})


@on(CPU, *KERNELS)
def test_each_gradient_when_it_alone_is_wanted(target):
    call = make_call(target, rank=2, state=True, norm=has_norm(target))
    cotangents = random_cotangents(target, call)
    want = exact_gradients(call, cotangents)
    got = {name: gradients(target.forward, call, cotangents, wanted=[name])[name] for name in want}
    assert_close(got, want, target.dtype)


@on(HOPPER, FRAGMENTS, PORTABLE)
def test_unwanted_gradients_take_no_memory(target):
    call = make_call(target, batch=4, seqlen=1024, nheads=32)
    run = functools.partial(gradients, target.forward, call, random_cotangents(target, call, return_state=False))
    saving = peak_bytes(run) - peak_bytes(lambda: run(wanted=without(call, "v", "z")))
    assert saving >= 0.9 * (call["v"].nbytes + call["z"].nbytes)
    assert peak_bytes(lambda: run(wanted=["v"])) < 0.5 * peak_bytes(run)


@cases.parametrize(
    *[
        (
            target,
            [
                {},
                {"options": ()},
                {"rank": 4, "options": ("mimo_z", "D"), "per_channel_skip": True},
                {"rank": 2, "lengths": cases.RAGGED, "state": True, "norm": True, "per_head_angles": True},
                {"dtype": torch.bfloat16, "parameter_dtype": torch.bfloat16, "state": True, "ssm_dtype": torch.float16},
            ],
        )
        for target in (CPU, HOPPER, FRAGMENTS, PORTABLE)
    ]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_explicit_backward_equals_autograd(target, spec, mode):
    call = make_call(target, **spec)
    cotangents = random_cotangents(target, call, return_state="initial_state" in call)
    with mode():
        got = explicit_gradients(target.backward, map_tensors(torch.clone, call), cotangents)
    assert_equal(got, gradients(target.forward, call, cotangents))


@on(CPU, *KERNELS)
def test_explicit_backward_keeps_the_callers_shapes(target):
    call = make_call(target, state=True, norm=True)
    call = with_tensors(
        call, {"norm_weight": call["norm_weight"].flatten(), "initial_state.k": call["initial_state"].k[:, 0]}
    )
    cotangents = without(random_cotangents(target, call), "state.angle", "state.v")
    got = explicit_gradients(target.backward, {**call, "return_state": True}, cotangents)
    assert_close(got, exact_gradients(call, cotangents), target.dtype)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("size", [{"batch": 0}, {"seqlen": 0}, {"lengths": ()}, {"lengths": (0, 0)}], ids=str)
def test_no_tokens(target, size):
    call = make_call(target, **size, rank=2, state=True, norm=has_norm(target))
    cotangents = random_cotangents(target, call)
    want = {name: torch.zeros_like(x) for name, x in tensors_of(call).items()}
    want.update({f"initial_{name}": x for name, x in without(cotangents, "y").items()})
    with poisoned_memory(target.device):
        assert_equal(gradients(target.forward, call, cotangents), want)
        assert_equal(explicit_gradients(target.backward, call, cotangents), want)


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("cut", [1, 37, 64, 129])
def test_gradients_cross_a_handed_over_state(target, rank, cut):
    call = make_call(target, seqlen=130, rank=rank, state=True)
    cotangents = random_cotangents(target, call)
    assert_close(
        gradients(cases.in_two_runs(target.forward, cut), call, cotangents),
        exact_gradients(call, cotangents),
        target.dtype,
    )


@on(CPU, *KERNELS, CUDA_TORCH)
@siso_and_mimo
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_poisoned_sequence_reaches_no_other(target, rank, value):
    call, span = make_call(target, lengths=(37, 50, 0, 70), rank=rank, state=True, norm=has_norm(target)), slice(37, 87)
    cotangents = random_cotangents(target, call)
    poisoned = with_tensors(call, cases.poison(call, span, value, sequence=1))
    got = gradients(target.forward, poisoned, cases.poison(cotangents, span, value, sequence=1))
    want = exact_gradients(call, cotangents)
    assert_close(cases.other_sequences(got, span, 1), cases.other_sequences(want, span, 1), target.dtype)


@on(CPU, *KERNELS)
@siso_and_mimo
def test_tokens_outside_the_bounds_reach_no_gradient_and_get_zero(target, rank):
    call = make_call(target, lengths=(5, 40, 70, 90), rank=rank, norm=has_norm(target), norm_eps=0.0)
    call["cu_seqlens"] = call["cu_seqlens"][1:-1]
    cotangents = random_cotangents(target, call)
    want = exact_gradients(call, cotangents)
    paddings = (slice(5), slice(115, None))
    for padding in paddings:
        call = with_tensors(call, cases.poison(call, padding, math.nan))
        cotangents = cases.poison(cotangents, padding, math.nan)
    with poisoned_memory(target.device):
        got = gradients(target.forward, call, cotangents)
    assert_close(got, want, target.dtype)
    for padding in paddings:
        assert not any(x.any() for name, x in tokens(got, padding).items() if name in TOKEN_AXIS)


@on(CPU, *KERNELS)
def test_bounds_are_clamped_to_the_tokens(target):
    call = make_call(target, lengths=(30, 70, 0), state=True)
    check_backward(target, {**call, "cu_seqlens": torch.tensor([-7, 30, 500, 2**40], device=target.device)})


@on(CPU, *KERNELS, CUDA_TORCH)
def test_bounds_out_of_order_stay_in_bounds(target):
    call = make_call(target, lengths=(200, 0, 0, 0, 0, 0), state=True)
    disorder = torch.tensor([150, 0, 200, -5, 2**31 - 1, 3, 190], dtype=torch.int32, device=target.device)
    cotangents = random_cotangents(target, call)
    with poisoned_memory(target.device):
        gradients(target.forward, {**call, "cu_seqlens": disorder}, cotangents)
    check_backward(target, call, cotangents)


@on(*KERNELS)
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "token"])
def test_inputs_past_two_to_the_31(target, axis):
    check_backward(target, cases.far_apart_call(target, axis))


@on(*KERNELS)
def test_a_million_tokens(target):
    call = cases.million_token_call(target)
    dy = random_cotangents(target, call, return_state=False)["y"]
    got = gradients(target.forward, call, {"y": dy})

    pieces, states = cases.MILLION_IN_PIECES, [None]
    for piece in pieces[:-1]:
        states.append(exact(**tokens(call, piece), initial_state=states[-1], return_state=True)[1])
    dstate, parameters = None, dict.fromkeys(without(got, *TOKEN_AXIS), 0)
    for piece, state in zip(reversed(pieces), reversed(states)):
        part = map_tensors(torch.Tensor.double, tokens(call, piece))
        want = m3.backward(dy[:, piece].double(), **part, initial_state=state, dstate=dstate)
        per_token = without(tokens(got, piece), *parameters)
        assert_close(per_token, {name: getattr(want, name) for name in per_token}, target.dtype)
        dstate = want.initial_state
        parameters = {name: total + getattr(want, name) for name, total in parameters.items()}
    assert_close(without(got, *TOKEN_AXIS), parameters, target.dtype)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_seventy_thousand_sequences(target, packed):
    call = cases.seven_short_sequences(target, packed)
    cotangents = random_cotangents(target, call, return_state=False)
    once = exact_gradients(call, cotangents)
    want = {name: x if name in TOKEN_AXIS else 10_000 * x for name, x in once.items()}
    call, cotangents, want = (cases.repeat_sequences(named, 10_000, packed) for named in (call, cotangents, want))
    assert_close(gradients(target.forward, call, cotangents), want, target.dtype)


@cases.parametrize(*[(target, cases.REPEATED) for target in KERNELS])
def test_two_hundred_repeats_are_bitwise_equal(target, spec):
    call = make_call(target, **spec)
    run = functools.partial(gradients, target.forward, call, random_cotangents(target, call, "initial_state" in call))
    first = run()
    assert not torch.stack([(x != first[name]).any() for _ in range(200) for name, x in run().items()]).any()
