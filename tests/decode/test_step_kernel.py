"""The step kernel on every kind of shape, dtype and layout. Small enough to run under compute-sanitizer."""

import math

import pytest
import torch
from support import (
    TOKEN_AXIS,
    Target,
    assert_close,
    assert_equal,
    capture,
    error,
    exact,
    m3,
    make_call,
    map_tensors,
    named_state,
    on,
    outputs,
    peak_bytes,
    poisoned_memory,
    rows,
    siso_and_mimo,
    tokens,
    without,
)
from support.pools import each_shape
from torch.utils._python_dispatch import TorchDispatchMode

PORTABLE = Target("cuda", "portable", torch.bfloat16, headdim=64, d_state=128)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EVERY_OPTION_BUT_FOLDING = ("q_bias", "k_bias", "angles", "mimo_v", "mimo_z", "z", "D")


def step(copy=torch.clone, **call):
    """y and the state after a step on a copy of the call's initial state."""
    state = m3.State(*map(copy, call["initial_state"]))
    y = m3.step(**without(call, "initial_state"), state=state, path="portable")
    return {"y": y, **named_state("state", state)}


def check_step(call):
    got, want = step(**call), outputs(exact, call)
    assert_close(without(got, "state.ssm"), without(want, "state.ssm"), call["v"].dtype)
    coarsest = min(call["v"], got["state.ssm"], key=torch.Tensor.element_size).dtype
    assert_close({"state.ssm": got["state.ssm"]}, {"state.ssm": want["state.ssm"]}, coarsest)


@on(PORTABLE)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@each_shape
def test_shapes(target, dtype, sizes):
    common = {**sizes, "dtype": dtype, "state": True}
    check_step(make_call(target, **common, seqlen=1, rotary="half"))
    check_step(make_call(target, **common, seqlen=3, norm=True, rotary="interleaved", per_channel_skip=True))
    check_step(make_call(target, **common, seqlen=2, norm=True, options=EVERY_OPTION_BUT_FOLDING, ssm_dtype=F16))


@pytest.mark.kernels_ci
@on(PORTABLE)
@pytest.mark.parametrize("ssm_dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_dtypes(target, dtype, ssm_dtype):
    common = {"dtype": dtype, "ssm_dtype": ssm_dtype, "state": True, "rank": 4, "norm": True}
    check_step(make_call(target, **common, seqlen=16, side_dtype=dtype, parameter_dtype=dtype))
    check_step(make_call(target, **common, seqlen=2, side_dtype=F32, state_kv_dtype=F32, per_head_angles=True))


@on(PORTABLE)
@pytest.mark.parametrize("option", [*EVERY_OPTION_BUT_FOLDING, "mimo_o", "norm_weight"])
def test_each_option_alone(target, option):
    check_step(make_call(target, seqlen=2, rank=2, state=True, options=(option,), squash_angles=False))


def at_odd_offset(x):
    return x.new_full((*x.shape[:-1], x.shape[-1] + 3), math.nan)[..., 1:-2].copy_(x)


def with_axes_reversed(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


@on(PORTABLE)
@pytest.mark.parametrize("ssm_dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("layout", [at_odd_offset, with_axes_reversed])
@pytest.mark.parametrize(("seqlen", "rank"), [(1, 3), (5, 3), (5, None)])
def test_any_strides_give_the_bits_of_compact_tensors(target, ssm_dtype, layout, seqlen, rank):
    call = make_call(target, seqlen=seqlen, rank=rank, ngroups=2, norm=True, state=True, ssm_dtype=ssm_dtype)
    seed = torch.tensor([5], device=target.device)
    assert_equal(step(layout, **map_tensors(layout, call), seed=seed), step(**call, seed=seed))


@on(PORTABLE)
@siso_and_mimo
@pytest.mark.parametrize(("seqlen", "ssm_dtype"), [(1, F32), (1, BF16), (6, F32), (6, BF16)], ids=str)
def test_a_row_does_not_depend_on_the_batch(target, rank, seqlen, ssm_dtype):
    call = make_call(target, batch=150, seqlen=seqlen, rank=rank, norm=True, state=True, ssm_dtype=ssm_dtype)
    for name in ("q", "v", "dt"):
        call[name][[76, 78]] = math.nan
    assert_equal(step(**rows(call, [77])), rows(step(**call), [77]))


@on(PORTABLE)
@pytest.mark.parametrize("seqlen", [3, 4, 9])
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"norm": True},
        {"rank": 4, "norm": True},
        {"rank": 8},
        {"rank": 1, "options": EVERY_OPTION_BUT_FOLDING},
        {"headdim": 160, "d_state": 130, "nheads": 2, "norm": True},
        {"headdim": 24, "d_state": 130, "nheads": 2, "rank": 2, "dtype": F32},
    ],
    ids=["siso", "norm", "mimo", "rank_8", "keep_ranks", "passes", "panels"],
)
def test_a_draft_gives_the_bits_of_single_steps(target, spec, seqlen):
    call = make_call(target, seqlen=seqlen, state=True, **spec)
    state = m3.State(*map(torch.clone, call["initial_state"]))
    ys = [m3.step(**tokens(without(call, "initial_state"), t), state=state) for t in range(seqlen)]
    assert_equal(step(**call), {"y": torch.stack(ys, 1), **named_state("state", state)})


@on(PORTABLE)
@siso_and_mimo
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_slots_give_the_bits_of_a_dense_batch(target, rank, index_dtype):
    """With enough rows that the state of later ones is prefetched, padding among them."""
    call = make_call(target, batch=80, seqlen=1, rank=rank, state=True)
    want, order = step(**call), torch.randperm(80, device=target.device)
    slots = torch.stack([order, order], 1).to(index_dtype)[:, 0]
    slots[-2:] = torch.tensor([-1, torch.iinfo(index_dtype).max])
    got = step(**{**rows(call, order), "initial_state": call["initial_state"]}, slots=slots)
    assert_equal({**rows(without(got, "y"), order[:-2]), "y": got["y"][:-2]}, rows(want, order[:-2]))
    assert_equal(rows(without(got, "y"), order[-2:]), rows(named_state("state", call["initial_state"]), order[-2:]))


@on(PORTABLE)
@siso_and_mimo
@pytest.mark.parametrize("ssm_dtype", [F32, BF16], ids=str)
def test_nan_in_a_draft_reaches_no_earlier_token(target, rank, ssm_dtype):
    call = make_call(target, seqlen=4, rank=rank, norm=True, state=True, ssm_dtype=ssm_dtype)
    want = step(**call)["y"][:, :2]
    for name, x in tokens(call, slice(2, 4)).items():
        if name in TOKEN_AXIS:
            x.fill_(math.nan)
    y = step(**call)["y"]
    assert_equal({"y": y[:, :2]}, {"y": want})
    assert y[:, 2:].isnan().all()


@on(PORTABLE)
@pytest.mark.parametrize("seqlen", [2, 4, 7, 16])
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"rank": 1, "norm": True, "ssm_dtype": F16},
        {"headdim": 160, "d_state": 130, "nheads": 2, "norm": True},
        {"headdim": 24, "d_state": 16, "dtype": F32},
    ],
    ids=["siso", "rank_1", "passes", "float32"],
)
def test_a_draft_in_chunks(target, spec, seqlen):
    """At rank 1, with a 16-bit state that is stored only at the end. The decays are strong enough to matter."""
    check_step(make_call(target, **{"ssm_dtype": BF16, **spec}, seqlen=seqlen, decay=10.0, state=True))


@on(PORTABLE)
@pytest.mark.parametrize(("dtype", "ssm_dtype"), [(BF16, F32), (BF16, BF16), (F32, F32)], ids=str)
def test_extreme_decays_steps_and_mixes(target, dtype, ssm_dtype):
    call = make_call(target, seqlen=6, dtype=dtype, state=True, ssm_dtype=ssm_dtype)
    call["adt"][:] = torch.tensor([0, -1e9, -1e-3, -math.inf, -80, 0])
    call["dt"][:] = torch.tensor([20, 1, 0, 1e-3, 2, 1])
    call["trap"][:] = torch.tensor([50, -50, 0, 50, -50, 50])
    check_step(call)


@on(PORTABLE)
@pytest.mark.parametrize("ssm_dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1e-6], ids=["normal", "subnormal_in_float16"])
def test_stochastic_rounding_picks_a_neighbour_without_bias(target, ssm_dtype, scale):
    call = make_call(target, batch=4, seqlen=1, state=True, ssm_dtype=ssm_dtype)
    angle, ssm, k, v = call["initial_state"]
    for x in (ssm, v, call["v"]):
        x *= scale
    want = step(**{**call, "initial_state": (angle, ssm.float(), k, v)})["state.ssm"]
    draws = torch.stack([step(**call, seed=seed)["state.ssm"] for seed in torch.arange(64, device=target.device)])
    info = torch.finfo(ssm_dtype)
    spacing = info.eps * want.abs().clamp_min(info.smallest_normal).double().log2().floor().exp2()
    misses = (draws.double() - want) / spacing
    assert misses.abs().max() < 1
    assert (misses * want.sign()).mean().abs() < 1e-3
    # Independent draws average out as the square root of their number.
    assert error(draws.double().mean(0), want) < 1.1 / 8 * error(draws[0], want)


@on(PORTABLE)
@pytest.mark.parametrize("ssm_dtype", [BF16, F16], ids=str)
def test_stochastic_rounding_keeps_nan_and_zero(target, ssm_dtype):
    call = make_call(target, seqlen=1, state=True, ssm_dtype=ssm_dtype)
    call["dt"].zero_()
    call["initial_state"].ssm[0], call["initial_state"].ssm[1] = math.nan, 0
    ssm = step(**call, seed=torch.tensor(3, device=target.device))["state.ssm"]
    assert ssm[0].isnan().all()
    assert not ssm[1].any()


@on(PORTABLE)
@pytest.mark.parametrize(("headdim", "d_state"), [(8, 16), (96, 128), (33, 130)])
def test_free_memory_is_neither_read_nor_written(target, headdim, d_state):
    call = make_call(target, seqlen=2, rank=3, headdim=headdim, d_state=d_state, norm=True, state=True)
    clean = step(**call)
    with poisoned_memory(target.device):
        assert_equal(step(**map_tensors(torch.clone, call)), clean)


@on(PORTABLE)
def test_a_step_allocates_nothing_but_y(target):
    call = tokens(map_tensors(at_odd_offset, make_call(target, seqlen=1, state=True)), 0)
    state = call.pop("initial_state")
    assert peak_bytes(lambda: m3.step(**call, state=state)) == call["v"].nbytes


@on(PORTABLE)
def test_seventy_thousand_rows(target):
    call = make_call(target, batch=70_000, seqlen=1, nheads=1, headdim=8, d_state=16, state=True)
    check_step(call)


@on(PORTABLE)
def test_a_full_card_repeats_itself(target):
    call = make_call(target, batch=24, seqlen=3, nheads=64, rank=4, norm=True, state=True)
    first = step(**call)
    differences = torch.zeros((), dtype=torch.int64, device=target.device)
    for _ in range(200):
        differences += sum((x != first[name]).sum() for name, x in step(**call).items())
    assert differences == 0


@on(PORTABLE)
def test_steps_that_feed_each_other_on_a_side_stream(target):
    """Each launch starts before the one that writes its inputs has ended."""
    call = tokens(make_call(target, seqlen=1, state=True, norm=True), 0)
    initial = call.pop("initial_state")

    def chain(between):
        state, v = m3.State(*map(torch.clone, initial)), call["v"]
        for _ in range(20):
            v = m3.step(**{**call, "v": v}, state=state)
            between()
        return {"y": v, **named_state("state", state)}

    want = chain(torch.cuda.synchronize)
    graph, got = capture(lambda: chain(lambda: None))
    graph.replay()
    assert_equal(got, want)


@on(PORTABLE)
def test_the_operator_declares_what_it_changes(target):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.last = op, args
            return op(*args, **(kwargs or {}))

    call = make_call(target, seqlen=2, rank=2, state=True)
    state = call.pop("initial_state")
    with Recorder() as recorder:
        m3.step(**call, state=state, slots=torch.tensor([1, 0], device=target.device))
    assert "portable_step" in str(recorder.last[0])
    torch.library.opcheck(*recorder.last)


@on(PORTABLE)
@siso_and_mimo
def test_axes_that_may_be_left_out(target, rank):
    call = make_call(target, seqlen=1, rank=rank, ngroups=2, norm=True, per_head_angles=True, state=True)
    want, short = step(**call), tokens({**call, "norm_weight": call["norm_weight"].flatten()}, 0)
    if rank is None:
        short["initial_state"] = call["initial_state"]._replace(k=call["initial_state"].k[:, 0])
    got = step(**short)
    assert_equal({name: x.view_as(want[name]) for name, x in got.items()}, want)


@on(PORTABLE)
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[:1], torch.Tensor.double, torch.Tensor.cpu, torch.Tensor.tolist],
    ids=["shape", "dtype", "device", "type"],
)
def test_a_mistake_is_refused_after_a_call_that_was_accepted(target, spoil):
    call = make_call(target, seqlen=2, rank=2, norm=True, state=True)
    state = call.pop("initial_state")
    call |= {"slots": torch.tensor([1, 0], device=target.device), "out": torch.empty_like(call["v"])}
    m3.step(**call, state=state)
    before = named_state("state", map(torch.clone, state))
    for name, x in call.items():
        with pytest.raises((TypeError, ValueError), match="expected"):
            m3.step(**{**call, name: spoil(x)}, state=state)
    with pytest.raises((TypeError, ValueError), match=r"state\.ssm: expected"):
        m3.step(**call, state=state._replace(ssm=spoil(state.ssm)))
    assert_equal(named_state("state", state), before)
