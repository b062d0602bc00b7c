import pytest
import torch
from support import capture, compile_counting_graphs, m3
from support.family import (
    BF16,
    CONV,
    F32,
    assert_close,
    conv_call,
    in_every_dtype,
    misaligned,
    normal,
    on_both,
    reversed_axes,
    without,
)

update = m3.causal_conv1d_update


def expected(x, cache, **filter):
    """The outputs for x, and the cache afterwards, both from the whole history."""
    history = torch.cat([cache, x.to(cache.dtype)], 2)
    return CONV.reference(history, **filter)[:, :, cache.shape[2] :], history[:, :, x.shape[2] :]


def assert_output(y, want):
    assert_close({"out": y}, {"out": want}, y.dtype)


@pytest.mark.kernels_ci
@on_both
@in_every_dtype
def test_steps_continue_a_prefill(device, dtype):
    call = conv_call(device, dtype, channels=130, seqlen=9)
    filter = without(call, "x")
    first, cache = CONV.run(call["x"][:, :, :4], **filter, return_final_states=True)
    rest = [update(token, cache, **filter) for token in call["x"][:, :, 4:].unbind(2)]
    assert_output(torch.cat([first, torch.stack(rest, 2)], 2), CONV.reference(**call))
    assert torch.equal(cache, call["x"][:, :, -3:])


@on_both
@pytest.mark.parametrize(
    ("width", "dilation", "length"),
    [(2, 1, 1), (3, 1, 2), (3, 1, 3), (4, 1, 3), (4, 1, 4), (4, 1, 11), (5, 1, 4), (8, 1, 8), (4, 3, 9), (2, 2, 4)],
)
@pytest.mark.parametrize("seqlen", [0, 1, 2, 5, 13])
@pytest.mark.parametrize("ring", [False, True], ids=["shifted", "ring"])
def test_lengths(device, width, dilation, length, seqlen, ring):
    call = conv_call(device, width=width, dilation=dilation, seqlen=seqlen)
    cache = normal(device, F32, 2, 12, length)
    want, want_cache = expected(cache=cache, **call)
    if ring:
        positions = [0, 1_000_003]
        cache = torch.stack([row.roll(position, 1) for row, position in zip(cache, positions)])
        want_cache = torch.stack([row.roll(position + seqlen, 1) for row, position in zip(want_cache, positions)])
        call["cache_seqlens"] = torch.tensor(positions, dtype=torch.int32, device=device)
    assert_output(update(conv_state=cache, **call), want)
    assert torch.equal(cache, want_cache)


@on_both
@pytest.mark.parametrize("view", [torch.clone, misaligned, reversed_axes])
@pytest.mark.parametrize("cache_dtype", [BF16, F32])
def test_views_of_a_cache_in_either_dtype(device, view, cache_dtype):
    call = without(conv_call(device, BF16, seqlen=1), "bias", "activation")
    cache = view(normal(device, cache_dtype, 2, 12, 4))
    want, want_cache = expected(cache=cache, **call)
    assert_output(update(view(call["x"]), cache, view(call["weight"])), want)
    assert torch.equal(cache, want_cache)


@on_both
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("width", [4, 5])
def test_a_pool_with_padding(device, index_dtype, width):
    call = conv_call(device, batch=4, seqlen=1, width=width)
    pool = normal(device, F32, 5, 12, 4)
    pool[0], call["x"][1] = torch.nan, torch.nan
    want, rows = expected(call["x"][[0, 2]], pool[[3, 1]], **without(call, "x"))
    want_pool = pool.clone()
    want_pool[[3, 1]] = rows
    y = update(conv_state=pool, conv_state_indices=torch.tensor([3, -1, 1, 5], device=device).to(index_dtype), **call)
    assert_output(y[[0, 2]], want)
    assert not y[[1, 3]].any()
    torch.testing.assert_close(pool, want_pool, rtol=0, atol=0, equal_nan=True)


@on_both
def test_compiled_it_still_writes_the_cache(device):
    call, cache = conv_call(device, seqlen=1), normal(device, F32, 2, 12, 4)
    want, want_cache = expected(cache=cache, **call)
    assert_output(compile_counting_graphs(update)[0](conv_state=cache, **call), want)
    assert torch.equal(cache, want_cache)


@pytest.mark.gpu
def test_a_graph_replays_with_new_slots():
    call, pool = conv_call("cuda", seqlen=1), normal("cuda", F32, 5, 12, 4)
    slots = torch.full((2,), -1, device="cuda")
    graph, y = capture(lambda: update(conv_state=pool, conv_state_indices=slots, **call))
    slots.copy_(torch.tensor([4, 2]))
    want, rows = expected(cache=pool[slots], **call)
    graph.replay()
    assert_output(y, want)
    assert torch.equal(pool[slots], rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(12)}, r"x: expected shape \(B, C\) or \(B, C, L\), got \(12,\)"),
        ({"conv_state": torch.ones(2, 12, 2)}, "conv_state: expected a length M from 3"),
        ({"conv_state": torch.ones(2, 4, 12)}, r"conv_state: expected shape \(B, C, M\) with C = 12"),
        ({"conv_state": torch.ones(3, 12, 4)}, "conv_state: expected 2 rows, or `conv_state_indices`, got 3"),
        ({"conv_state": torch.ones(2, 12, 4).half()}, "conv_state: expected dtype torch.float32, got torch.float16"),
        ({"cache_seqlens": torch.zeros(2)}, "cache_seqlens: expected dtype"),
        ({"conv_state_indices": torch.arange(3)}, r"conv_state_indices: expected shape \(B,\) = \(2,\), got \(3,\)"),
        ({"activation": "relu"}, "activation: expected"),
    ],
)
def test_mistakes_leave_the_cache_alone(changes, message):
    call = {**conv_call("cpu", seqlen=1), "conv_state": torch.ones(2, 12, 4), **changes}
    with pytest.raises((TypeError, ValueError), match=message):
        update(**call)
    assert (call["conv_state"] == 1).all()
