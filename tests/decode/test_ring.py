"""`step` with a ring, and `flush`. Small enough to run under compute-sanitizer, but for the long run."""

import math
import random

import pytest
import torch
from support import (
    CPU,
    TOKEN_AXIS,
    assert_close,
    assert_equal,
    capture,
    compile_counting_graphs,
    error,
    exact,
    m3,
    make_call,
    on,
    outputs,
    rows,
    siso_and_mimo,
    tokens,
    without,
)
from support.pools import CUDA, bits, each_shape, indices, make_pool, stored

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
UNFOLDED = ("q_bias", "k_bias", "angles", "mimo_v", "mimo_z", "z", "D")


def used_ring(pool, dtype, window=8, draft=1):
    """Every bit is set, which is NaN in every dtype: a ring needs no clearing."""
    ring = m3.allocate_ring(pool, window, draft, dtype=dtype)
    ring.entries.fill_(-1)
    return ring


def drafts_of(call, positions, kept, lengths, is_packed):
    """Each sequence's next tokens. Those that will be rejected are NaN."""

    def gathered(x, axis):
        pieces = [row.narrow(axis - 1, at, length).clone() for row, at, length in zip(x, positions, lengths)]
        for piece, count in zip(pieces, kept):
            piece.movedim(axis - 1, 0)[count:] = math.nan
        return torch.cat(pieces, axis - 1)[None] if is_packed else torch.stack(pieces)

    return {name: gathered(x, TOKEN_AXIS[name]) if name in TOKEN_AXIS else x for name, x in call.items()}


def check_decoding(target, window, draft, length=19, is_packed=False, **spec):
    """Three sequences that keep a random part of each draft, against one forward."""
    slots, choose = (4, 0, 2), random.Random(window + draft).randint
    call, initial, pool = make_pool(target, slots, size=5, seqlen=length + draft, **spec)
    dtype, before = call["v"].dtype, bits(pool, [1, 3])
    ring, positions, pieces = used_ring(pool, dtype, window, draft), [0, 0, 0], [[], [], []]
    while min(positions) < length:
        lengths = [choose(0, draft) if is_packed else draft for _ in slots]
        kept = [min(max(choose(0, count), choose(0, count)), length - at) for count, at in zip(lengths, positions)]
        bounds = indices(target, 0, *lengths).cumsum(0) if is_packed else None
        y = m3.step(
            **drafts_of(call, positions, kept, lengths, is_packed),
            state=pool,
            slots=indices(target, *slots),
            cu_seqlens=bounds,
            ring=ring,
            positions=indices(target, *positions),
        )
        for i, own in enumerate(y[0].split(lengths) if is_packed else y):
            pieces[i].append(own[: kept[i]])
            positions[i] += kept[i]
    m3.flush(pool, ring, indices(target, *slots), positions=indices(target, *positions), mimo_v=call.get("mimo_v"))
    got = {"y": torch.stack([torch.cat(own) for own in pieces]), **stored(pool, list(slots))}
    want = outputs(exact, {**tokens(call, slice(length)), "initial_state": initial})
    assert_close(got, want, min(dtype, pool.ssm.dtype, key=lambda x: (x.itemsize, x != BF16)))
    assert_equal(bits(pool, [1, 3]), before)


@pytest.mark.kernels_ci
@on(CPU, CUDA)
@siso_and_mimo
@pytest.mark.parametrize(("window", "draft"), [(8, 1), (8, 4), (1, 1), (3, 7), (16, 16)], ids=str)
def test_kept_tokens_equal_one_forward(target, rank, window, draft):
    check_decoding(target, window, draft, rank=rank, decay=3.0)


@on(CPU, CUDA)
@siso_and_mimo
def test_packed_drafts(target, rank):
    check_decoding(target, 4, 5, is_packed=True, rank=rank, norm=True)


@on(CUDA)
@pytest.mark.parametrize("ssm_dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_dtypes(target, dtype, ssm_dtype):
    common = {"dtype": dtype, "ssm_dtype": ssm_dtype, "length": 11}
    check_decoding(target, 8, 1, **common, side_dtype=dtype, parameter_dtype=dtype)
    check_decoding(target, 8, 3, **common, rank=4, state_kv_dtype=F32, per_head_angles=True)


@on(CPU)
@pytest.mark.parametrize("dtype", [torch.float64, BF16], ids=str)
def test_odd_sizes_on_the_torch_path(target, dtype):
    check_decoding(target, 2, 2, length=5, dtype=dtype, headdim=3, d_state=6, rank=3, options=("mimo_v",))


@on(CUDA)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@each_shape
def test_shapes(target, dtype, sizes):
    common = {**sizes, "dtype": dtype}
    check_decoding(target, 4, 1, length=6, **common, rotary="half", per_channel_skip=True)
    check_decoding(target, 16, 6, **common, norm=True, rotary="interleaved", options=UNFOLDED)


def run_tokens(target, call, pool, ring, start, end, **more):
    """The batch in lockstep, a token at a time."""
    at = torch.zeros(len(call["v"]), dtype=torch.int64, device=target.device)
    ys = [m3.step(**tokens(call, t), state=pool, ring=ring, positions=at + t, **more) for t in range(start, end)]
    return torch.stack(ys, 1)


@on(CPU, CUDA)
def test_the_state_is_written_once_in_a_window_and_is_then_an_ordinary_one(target):
    call, initial, pool = make_pool(target, (0, 1), size=2, seqlen=8, rank=2)
    ring, before = used_ring(pool, target.dtype, 4), bits(pool)
    run_tokens(target, call, pool, ring, 0, 4)
    assert_equal(bits(pool), before)
    first = run_tokens(target, call, pool, ring, 4, 5)
    want = outputs(exact, {**tokens(call, slice(4)), "initial_state": initial})
    assert_close(stored(pool), without(want, "y"), target.dtype)
    before = bits(pool)
    assert_equal({"y": run_tokens(target, call, pool, ring, 4, 8)[:, :1], **bits(pool)}, {"y": first, **before})


@on(CPU, CUDA)
@pytest.mark.parametrize("position", [0, 6])
def test_a_flush_to_another_row_forks_and_the_sequence_goes_on(target, position):
    call, initial, pool = make_pool(target, (1,), size=3, seqlen=9, rank=4)
    ring, slots = used_ring(pool, target.dtype, 4), indices(target, 1)
    if position:
        run_tokens(target, call, pool, ring, 0, position, slots=slots)
    at = indices(target, position)
    m3.flush(pool, ring, slots, positions=at, out_slots=indices(target, 2), mimo_v=call["mimo_v"])
    want = outputs(exact, {**call, "initial_state": initial})["y"][:, position:]
    fork = run_tokens(target, tokens(call, slice(position, None)), pool, ring, 0, 9 - position, slots=slots + 1)
    assert_close({"y": fork}, {"y": want}, target.dtype)
    assert_close({"y": run_tokens(target, call, pool, ring, position, 9, slots=slots)}, {"y": want}, target.dtype)


@on(CPU, CUDA)
@pytest.mark.parametrize("position", [-1, 3, 7, 40, 2**31 - 1, 2**32 + 5, 2**62, -(2**63)])
def test_a_position_that_the_ring_cannot_serve_gets_nan_and_touches_nothing(target, position):
    call, initial, pool = make_pool(target, (0, 1, 2), size=3, seqlen=7)
    ring = used_ring(pool, target.dtype, 4)
    run_tokens(target, call, pool, ring, 0, 6)
    before, entries = bits(pool, [0, 2]), ring.entries[[0, 2]]
    slots, positions = indices(target, 0, 1, -1), torch.tensor([position, 6, position], device=target.device)
    y = m3.step(**tokens(call, 6), state=pool, slots=slots, ring=ring, positions=positions)
    m3.flush(pool, ring, slots, positions=positions)
    assert y[0].isnan().all()
    assert not y[2].any()
    assert_close({"y": y[1]}, {"y": exact(**call, initial_state=initial)[1, 6]}, target.dtype)
    assert_equal(bits(pool, [0, 2]), before)
    assert torch.equal(ring.entries[[0, 2]], entries)


@on(CPU, CUDA)
def test_a_second_flush_changes_nothing(target):
    call, _, pool = make_pool(target, (0,), size=1, seqlen=3)
    ring = used_ring(pool, target.dtype)
    run_tokens(target, call, pool, ring, 0, 3)
    m3.flush(pool, ring, positions=indices(target, 3))
    before = bits(pool)
    m3.flush(pool, ring, positions=indices(target, 3))
    assert_equal(bits(pool), before)


@on(CPU, CUDA)
def test_extreme_decays_steps_and_mixes(target):
    call, initial, pool = make_pool(target, (0, 1), size=2, seqlen=6)
    call["adt"][:] = torch.tensor([0, -1e9, -1e-3, -math.inf, -80, 0])
    call["dt"][:] = torch.tensor([20, 1, 0, 1e-3, 2, 1])
    call["trap"][:] = torch.tensor([50, -50, 0, 50, -50, 50])
    y = run_tokens(target, call, pool, used_ring(pool, target.dtype, 4), 0, 6)
    assert_close({"y": y}, {"y": exact(**call, initial_state=initial)}, target.dtype)


@on(CPU, CUDA)
@pytest.mark.parametrize("by_flush", [False, True], ids=["step", "flush"])
def test_the_seed_applies_to_folds(target, by_flush):
    call, _, pool = make_pool(target, (0, 1, 2), size=3, seqlen=3, ssm_dtype=BF16)
    call["dt"].zero_()
    call["adt"].fill_(-5e-4)
    pool.ssm.fill_(0.75)
    ring, seed = used_ring(pool, target.dtype, 2), indices(target, [1], [2], [1])
    run_tokens(target, call, pool, ring, 0, 3 - by_flush, seed=seed)
    if by_flush:
        m3.flush(pool, ring, positions=indices(target, 2, 2, 2), seed=seed)
    assert math.log(pool.ssm.double().mean().item() / 0.75) == pytest.approx(-1e-3, rel=0.2)
    assert torch.equal(pool.ssm[0], pool.ssm[2])
    assert not torch.equal(pool.ssm[0], pool.ssm[1])


@on(CUDA)
@siso_and_mimo
def test_either_path_goes_on_from_the_other(target, rank):
    call, initial, pool = make_pool(target, (0, 1), size=2, seqlen=12, rank=rank)
    ring = used_ring(pool, target.dtype, 4)
    ys = [run_tokens(target, call, pool, ring, 3 * i, 3 * i + 3, path=("torch", None)[i % 2]) for i in range(4)]
    assert_close({"y": torch.cat(ys, 1)}, {"y": exact(**call, initial_state=initial)}, target.dtype)


@on(CUDA)
@siso_and_mimo
@pytest.mark.parametrize("ssm_dtype", [F32, BF16], ids=str)
def test_a_row_depends_on_neither_the_batch_nor_strides(target, rank, ssm_dtype):
    call = make_call(target, batch=150, seqlen=6, rank=rank, norm=True, state=True, ssm_dtype=ssm_dtype)
    call["v"][[76, 78]] = math.nan
    alone, pool = rows(call, [77]), call.pop("initial_state")
    row = m3.State(*[x.new_empty(*x.shape, 2)[..., 0].copy_(x) for x in alone.pop("initial_state")])
    ring = used_ring(row, target.dtype, 4)
    ring = ring._replace(entries=ring.entries.new_empty(1, 4, ring.entries.shape[2] + 8)[..., 4:-4])
    got = {"y": run_tokens(target, alone, row, ring, 0, 6), **stored(row)}
    y = run_tokens(target, call, pool, used_ring(pool, target.dtype, 4), 0, 6)
    assert_equal(got, {"y": y[[77]], **stored(pool, [77])})


@on(CUDA)
@pytest.mark.parametrize(("dtype", "rank"), [(BF16, None), (BF16, 4), (F32, None)], ids=str)
def test_a_hundred_thousand_steps_from_one_graph(target, dtype, rank):
    """The graph's 100 tokens are no multiple of the window. They turn the phase there and back, so that the recurrence
    comes to repeat itself, and a short run of the reference has the answer."""
    call, initial, pool = make_pool(target, (0,), size=1, seqlen=100, dtype=dtype, rank=rank, decay=10.0)
    call["dt"][..., 50:], call["angles"][:, 50:] = call["dt"][..., :50], -call["angles"][:, :50]
    ring, positions = used_ring(pool, dtype), indices(target, 0)

    def hundred_steps():
        ys = [m3.step(**tokens(call, t), state=pool, ring=ring, positions=positions + t) for t in range(100)]
        positions.add_(100)
        return torch.stack(ys, 1)

    graph, y = capture(hundred_steps)
    for _ in range(999):  # after the round that `capture` runs
        graph.replay()
    assert positions.item() == 100_000
    state = initial
    for _ in range(10):
        want, state = exact(**call, initial_state=state, return_state=True)
    assert_close({"y": y}, {"y": want}, dtype)
    m3.flush(pool, ring, positions=positions, mimo_v=call.get("mimo_v"))
    # The phase wanders as it does without a ring, and the state turns with it.
    assert error(pool.ssm, state.ssm) < (2e-4 if dtype == F32 else 5e-3)


@on(CPU, CUDA)
def test_compiled(target):
    call, initial, pool = make_pool(target, (0, 1), size=2, seqlen=3, dtype=BF16)
    ring, (step, counter) = used_ring(pool, BF16, 2), compile_counting_graphs(m3.step)
    ys = [step(**tokens(call, t), state=pool, ring=ring, positions=indices(target, t, t)) for t in range(3)]
    torch.compile(m3.flush, backend="aot_eager", fullgraph=True)(pool, ring, positions=indices(target, 3, 3))
    assert_close({"y": torch.stack(ys, 1), **stored(pool)}, outputs(exact, {**call, "initial_state": initial}), BF16)
    assert counter.frame_count == 1


@on(CPU, CUDA)
def test_mistakes_are_refused_after_a_call_that_was_accepted(target):
    call, _, pool = make_pool(target, (0, 1), size=2, seqlen=2, rank=2)
    ring, positions = used_ring(pool, target.dtype, 4, 2), indices(target, 0, 0)
    m3.step(**call, state=pool, ring=ring, positions=positions)
    before, entries = bits(pool), ring.entries.clone()
    for name, mistake in [
        ("positions", {"positions": None}),
        ("positions", {"positions": positions[:1]}),
        ("positions", {"ring": None}),
        ("out_slots", {"out_slots": positions}),
        ("seed", {"seed": positions}),
        ("ring", {"ring": tuple(ring)}),
        ("ring", {"ring": ring._replace(window=5, draft=1)}),
        ("ring", {"ring": ring._replace(dtype=F16)}),
        ("ring.window", {"ring": ring._replace(window=0)}),
        ("ring.entries", {"ring": ring._replace(window=8)}),
        ("ring.entries", {"ring": ring._replace(entries=ring.entries[:1])}),
        ("ring.entries", {"ring": ring._replace(entries=ring.entries[:1].expand_as(entries))}),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
            m3.step(**call, state=pool, **{"ring": ring, "positions": positions, **mistake})
    with pytest.raises(ValueError, match="mimo_v: expected"):
        m3.flush(pool, ring, positions=positions + 2)
    with pytest.raises(ValueError, match="window: expected"):
        m3.allocate_ring(pool, window=17)
    assert_equal(bits(pool), before)
    assert torch.equal(ring.entries, entries)
