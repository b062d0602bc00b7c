"""`step` and `prefill`."""

import math

import pytest
import torch
from support import (
    CPU,
    KERNELS,
    assert_close,
    assert_equal,
    capture,
    compile_counting_graphs,
    exact,
    m3,
    make_call,
    map_tensors,
    on,
    outputs,
    peak_bytes,
    rows,
    siso_and_mimo,
    tokens,
    without,
)
from support.pools import CUDA, bits, indices, make_pool, stored


@on(CPU, CUDA)
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"options": ()},
        {"rank": 4, "norm": True, "ngroups": 2, "per_head_angles": True},
        {"rank": 3, "options": ("angles", "mimo_v", "z"), "rotary": "interleaved", "squash_angles": False},
        {"dtype": torch.float64},
    ],
    ids=["siso", "bare", "mimo", "keep_ranks", "float64"],
)
def test_prefill_then_steps_equals_one_forward(target, spec):
    call = make_call(target, seqlen=75, **spec)
    dtype = call["v"].dtype
    state = m3.allocate_state(
        2,
        nheads=4,
        headdim=target.headdim,
        d_state=target.d_state,
        num_angles=call["angles"].shape[-1] if "angles" in call else 0,
        mimo_rank=spec.get("rank", 1),
        dtype=dtype,
        device=target.device,
    )
    pieces = [m3.prefill(**tokens(call, slice(66)), state=state)]
    pieces.append(m3.step(**tokens(call, slice(66, 71)), state=state))
    pieces += [m3.step(**tokens(call, t), state=tuple(state))[:, None] for t in range(71, 75)]
    want = outputs(exact, call)
    assert_close({"y": torch.cat(pieces, 1), **stored(state)}, want, dtype)
    assert_close({"y": pieces[-1]}, {"y": want["y"][:, -1:]}, dtype)


@pytest.mark.kernels_ci
@on(CPU, CUDA)
@siso_and_mimo
@pytest.mark.parametrize(("op", "seqlen"), [("step", 1), ("step", 16), ("prefill", 70)])
def test_slots_pick_rows_and_padding_touches_nothing(target, rank, op, seqlen):
    slots, real, padding, unused = (-1, 5, 7, 0, -9), [1, 3], [0, 2, 4], [1, 2, 3, 4, 6]
    call, initial, pool = make_pool(target, slots, seqlen=seqlen, rank=rank)
    want, before = rows(outputs(exact, {**call, "initial_state": initial}), real), bits(pool, unused)
    call["v"][padding] = math.nan
    y = getattr(m3, op)(**call, state=pool, slots=indices(target, *slots))
    assert_close({"y": y[real], **stored(pool, [5, 0])}, want, target.dtype)
    assert not y[padding].any()
    assert_equal(bits(pool, unused), before)


@on(CUDA)
def test_a_prefill_that_is_scanned_as_a_relay(target):
    call, initial, pool = make_pool(target, (4, -1, 1), seqlen=400, nheads=48, rank=8, decay=0.01)
    want, before = rows(outputs(exact, {**call, "initial_state": initial}), [0, 2]), bits(pool, [0, 2, 3, 5, 6])
    y = m3.prefill(**call, state=pool, slots=indices(target, 4, -1, 1))
    assert_close({"y": y[[0, 2]], **stored(pool, [4, 1])}, want, target.dtype)
    assert not y[1].any()
    assert_equal(bits(pool, [0, 2, 3, 5, 6]), before)


@on(CPU, CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
@pytest.mark.parametrize(("slots", "size"), [((-1, 7), 7), ((), 7), ((0, 1), 0)], ids=["padding", "no_rows", "no_pool"])
def test_a_batch_with_nothing_to_do(target, op, slots, size):
    call, _, pool = make_pool(target, slots, size, seqlen=3)
    for part in pool:
        part.uniform_()
    before = bits(pool)
    y = op(**call, state=pool, slots=indices(target, *slots))
    assert_equal({"y": y, **bits(pool)}, {"y": torch.zeros_like(call["v"]), **before})


@on(CPU, CUDA)
def test_out_slots_receive_the_last_state(target):
    call, initial, pool = make_pool(target, (2, 4, 6), seqlen=3)
    before = bits(pool, [1, 2, 3, 5, 6])
    y = m3.step(**call, state=pool, slots=indices(target, 2, 4, 6), out_slots=indices(target, 0, 4, -1))
    want = outputs(exact, {**call, "initial_state": initial})
    assert_close({"y": y, **stored(pool, [0, 4])}, {**rows(want, [0, 1]), "y": want["y"]}, target.dtype)
    assert_equal(bits(pool, [1, 2, 3, 5, 6]), before)


@on(CPU, CUDA)
@siso_and_mimo
def test_out_slots_receive_the_state_after_each_draft_token(target, rank):
    call, initial, pool = make_pool(target, (0, 1, -1), size=9, seqlen=3, rank=rank)
    destinations = [[0, 2, 3], [4, -1, 5], [6, 7, 8]]
    before = bits(pool, [1, 6, 7, 8])
    y = m3.step(**call, state=pool, slots=indices(target, 0, 1, -1), out_slots=indices(target, *destinations))
    for row, t in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2)]:
        want = outputs(exact, {**tokens(call, slice(t + 1)), "initial_state": initial})
        assert_close({"y": y[row, : t + 1], **stored(pool, destinations[row][t])}, rows(want, row), target.dtype)
    assert_equal(bits(pool, [1, 6, 7, 8]), before)


@on(CPU, CUDA)
def test_out_receives_y_and_nothing_around_it(target):
    call, initial, pool = make_pool(target, (0, 1), size=2, seqlen=1)
    buffer = call["v"].new_full((2, 4, target.headdim + 2), 7.0)
    out = buffer[..., 1:-1]
    assert m3.step(**tokens(call, 0), state=pool, out=out) is out
    assert_close({"y": out}, {"y": exact(**call, initial_state=initial)[:, 0]}, target.dtype)
    assert (buffer[..., [0, -1]] == 7).all()


@on(CPU, *KERNELS)
@siso_and_mimo
def test_packed_prefill_of_fresh_resumed_empty_and_padding_rows(target, rank):
    slots = (3, 0, -1, 6, 2)
    call, initial, pool = make_pool(target, slots, lengths=(70, 9, 20, 0, 0), rank=rank)
    for part, rows_in_pool in zip(initial, pool):
        part[[1, 4]] = 0
        rows_in_pool[[0, 2]] = math.nan
    has_state = indices(target, 1, 0, 1, 1, 0).bool()
    y = m3.prefill(**call, state=pool, slots=indices(target, *slots), has_state=has_state, path=target.path)
    want = outputs(exact, {**call, "initial_state": initial})
    want["y"][:, 79:] = 0
    assert_close(
        {"y": y, **stored(pool, [3, 0, 6, 2])}, {**rows(without(want, "y"), [0, 1, 3, 4]), "y": want["y"]}, target.dtype
    )


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("cuts", [(1, 2), (63, 64), (65, 129)], ids=str)
def test_prefill_cut_at_any_token_equals_one_forward(target, rank, cuts):
    call, initial, pool = make_pool(target, (4, 1), seqlen=131, rank=rank)
    pieces = [
        m3.prefill(**tokens(call, slice(start, end)), state=pool, slots=indices(target, 4, 1), path=target.path)
        for start, end in zip((0, *cuts), (*cuts, None))
    ]
    want = outputs(exact, {**call, "initial_state": initial})
    assert_close({"y": torch.cat(pieces, 1), **stored(pool, [4, 1])}, want, target.dtype)


@on(CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "inductor"])
def test_no_row_of_the_pool_is_copied(target, op, is_compiled):
    call, initial, pool = make_pool(target, (5, 2, 3, 0), seqlen=2)
    torch.compiler.reset()
    run, slots = torch.compile(op, fullgraph=True) if is_compiled else op, indices(target, 5, 2, 3, 0)
    y = run(**call, state=pool, slots=slots)
    assert_close({"y": y, **stored(pool, slots)}, outputs(exact, {**call, "initial_state": initial}), target.dtype)
    assert peak_bytes(lambda: run(**call, state=pool, slots=slots)) < pool.ssm[0].nbytes


@on(CPU, CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
def test_a_pool_inside_an_engines_cache(target, op):
    """Each page of the cache holds one row of all four parts, with gaps. Pages -1 and 3 lie outside the pool."""
    slots = (2, 3, -1, 0, 2**40, -(2**63), 2**32 + 1)
    call, initial, compact = make_pool(target, slots, size=3, seqlen=2, rank=2)
    sizes = [part[0].nbytes + 16 for part in compact]
    cache = torch.full((5, sum(sizes)), 255, dtype=torch.uint8, device=target.device)
    regions = [region[:, :-16] for region in cache[1:-1].split(sizes, 1)]
    pool = [region.view(x.dtype).view(x.shape).copy_(x) for region, x in zip(regions, compact)]
    before = cache.clone()

    y = op(**call, state=pool, slots=torch.tensor(slots, device=target.device))
    want = rows(outputs(exact, {**call, "initial_state": initial}), [0, 3])
    assert_close({"y": y[[0, 3]], **stored(pool, [2, 0])}, want, target.dtype)
    assert not y[[1, 2, 4, 5, 6]].any()
    for region, original in zip(regions, before[1:-1].split(sizes, 1)):
        region[[2, 0]] = original[[2, 0], :-16]
    assert torch.equal(cache, before)


@on(CPU, CUDA)
def test_out_slots_past_the_pool_are_nowhere(target):
    call, initial, pool = make_pool(target, (1, 2), size=5, seqlen=2)
    before = bits(pool)
    out_slots = torch.tensor([[3, 2**32], [-1, -(2**32)]], device=target.device)
    y = m3.step(**call, state=[part[1:4] for part in pool], slots=indices(target, 0, 1), out_slots=out_slots)
    assert_close({"y": y}, {"y": exact(**call, initial_state=initial)}, target.dtype)
    assert_equal(bits(pool), before)


@on(CPU, CUDA)
def test_a_rejected_draft_rolls_back_by_choosing_a_slot(target):
    call, initial, pool = make_pool(target, (0,), size=4, seqlen=4, rank=4)
    draft = {**tokens(call, slice(4)), "v": call["v"].clone()}
    draft["v"][:, 2:] = math.nan
    m3.step(**draft, state=pool, slots=indices(target, 0), out_slots=indices(target, [0, 1, 2, 3]))
    y = m3.step(**tokens(call, slice(2, 4)), state=pool, slots=indices(target, 1))
    want = outputs(exact, {**call, "initial_state": initial})
    assert_close({"y": y, **stored(pool, [1])}, tokens(want, slice(2, 4)), target.dtype)


@on(CPU, CUDA)
def test_a_draft_of_no_tokens_changes_nothing(target):
    call, _, pool = make_pool(target, (0, 1), size=2, seqlen=0)
    before = bits(pool)
    assert m3.step(**call, state=pool).shape == call["v"].shape
    assert_equal(bits(pool), before)


@on(CPU, CUDA)
def test_a_draft_of_no_tokens_copies_its_state_to_out_slots(target):
    call, _, pool = make_pool(target, (0,), size=2, seqlen=0)
    m3.step(**call, state=pool, slots=indices(target, 0), out_slots=indices(target, 1))
    assert_equal(bits(pool, 1), bits(pool, 0))


@on(CUDA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_hundred_thousand_steps(target, dtype):
    call, initial, pool = make_pool(target, (0,), size=1, seqlen=200, dtype=dtype)
    out = torch.empty_like(call["v"][:, 0])
    graph, _ = capture(lambda: [m3.step(**tokens(call, t), state=pool, out=out) for t in range(200)])
    held = torch.cuda.memory_allocated()
    for _ in range(499):  # after the round that `capture` runs
        graph.replay()
    assert torch.cuda.memory_allocated() == held

    advance = math.pi * torch.einsum("bsa,bhs->bha", call["angles"].double().tanh(), call["dt"].double())
    drift = pool.angle - (initial.angle + 500 * advance)
    # The phase is stored in float32, and roundings of 1.3e-7 rms that add up at random come to 4e-5.
    # Beside 16-bit inputs the advance is float32 too, and errs the same way each time that a token comes round.
    bound = 6e-5 if dtype == torch.float32 else 1.5e-4
    assert (drift / 2).sin().square().mean().sqrt().item() * 2 < bound
    assert ((pool.angle >= 0) & (pool.angle.double() < 2 * math.pi)).all()
    assert all(part.isfinite().all() for part in (*pool, out))


@on(CPU, CUDA)
def test_the_phase_stays_wrapped_and_accurate_over_many_steps(target):
    call, initial, pool = make_pool(target, (0,), size=1, seqlen=200, dtype=torch.float32)
    call["dt"] *= 100
    for t in range(200):
        m3.step(**tokens(call, t), state=pool)
    want = outputs(exact, {**call, "initial_state": initial})["state.angle"]
    assert_close({"state.angle": pool.angle}, {"state.angle": want}, torch.float32)


def decay_only(target, ssm_dtype, adt):
    call, _, pool = make_pool(target, (0, 1), size=2, seqlen=1, ssm_dtype=ssm_dtype)
    call["dt"].zero_()
    call["adt"].fill_(adt)
    pool.ssm.fill_(0.75)
    return tokens(call, 0), pool


@on(CPU, CUDA)
@pytest.mark.parametrize(("ssm_dtype", "adt"), [(torch.bfloat16, -1e-3), (torch.float16, -1e-4)], ids=str)
def test_stochastic_rounding_decays_at_the_right_mean_rate(target, ssm_dtype, adt):
    call, pool = decay_only(target, ssm_dtype, adt)
    m3.step(**call, state=pool)
    assert (pool.ssm == 0.75).all()
    for seed in range(100):
        m3.step(**call, state=pool, seed=indices(target, seed))
    assert math.log(pool.ssm.double().mean().item() / 0.75) == pytest.approx(100 * adt, rel=0.03)


@on(CPU, CUDA)
def test_stochastic_rounding_follows_the_seed(target):
    def rounded(seed):
        call, pool = decay_only(target, torch.bfloat16, -1e-3)
        m3.step(**call, state=pool, seed=torch.tensor(seed, device=target.device))
        return pool.ssm

    assert torch.equal(rounded(1), rounded(1))
    assert not torch.equal(rounded(1), rounded(2))
    assert not torch.equal(*rounded(1))
    assert rounded(1).unique().tolist() == [0.75 - 2**-8, 0.75]


@on(CPU)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
def test_compiled(target, op):
    """On a card, `test_no_row_of_the_pool_is_copied` compiles the same calls."""
    call, initial, pool = make_pool(target, (5, 2), seqlen=2)
    compiled, _ = compile_counting_graphs(op)
    y = compiled(**call, state=pool, slots=indices(target, 5, 2))
    assert_close({"y": y, **stored(pool, [5, 2])}, outputs(exact, {**call, "initial_state": initial}), target.dtype)


@on(CPU, CUDA)
def test_a_compiled_step_fills_out_for_any_batch_size(target):
    compiled, counter = compile_counting_graphs(m3.step)
    for slots in [(5, 2), (0, 3, 1), (6, 2, 4, 0)]:
        call, initial, pool = make_pool(target, slots, seqlen=1)
        out = torch.empty_like(call["v"][:, 0])
        compiled(**tokens(call, 0), state=pool, slots=indices(target, *slots), out=out)
        want = outputs(exact, {**call, "initial_state": initial})
        assert_close({"y": out[:, None], **stored(pool, list(slots))}, want, target.dtype)
    assert counter.frame_count <= 2


@on(CPU, CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
def test_nothing_is_recorded_for_autograd(target, op):
    call, _, pool = make_pool(target, (0, 1), size=2, seqlen=2)
    y = op(**map_tensors(torch.Tensor.requires_grad_, call), state=pool)
    assert not any(x.requires_grad for x in (y, *pool))


@on(CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
def test_graph_replay_with_new_slots(target, op):
    call, initial, pool = make_pool(target, (5, 2), seqlen=1)
    slots = indices(target, -1, -1)
    graph, y = capture(lambda: op(**call, state=pool, slots=slots))
    slots.copy_(indices(target, 5, 2))
    graph.replay()
    assert_close({"y": y, **stored(pool, [5, 2])}, outputs(exact, {**call, "initial_state": initial}), target.dtype)


@on(CUDA)
@pytest.mark.parametrize("op", [m3.step, m3.prefill], ids=["step", "prefill"])
def test_a_pool_past_two_to_the_31(target, op):
    last = 2**31 // (4 * target.headdim * target.d_state) + 1
    call, initial, pool = make_pool(target, (last, 0), size=last + 1, seqlen=1, ssm_dtype=torch.float16)
    y = op(**call, state=pool, slots=indices(target, last, 0))
    assert_close({"y": y, **stored(pool, [last, 0])}, outputs(exact, {**call, "initial_state": initial}), target.dtype)
