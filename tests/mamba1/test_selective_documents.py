"""Several documents in a row of the Mamba-1 scan."""

import pytest
import torch
from support import assert_equal, capture, compile_counting_graphs, m3
from support.family import bounds_of, seq_idx_of
from support.selective import WIDE, channel_last, check_scan, cotangents_for, each_dtype, make_scan, on_both, results

EVERYTHING = ("D", "z", "delta_bias", "initial_state")
# Bounds on either side of those between runs of 16 tokens and between tiles of 64, and a tile without any.
LENGTHS = [1, 0, 14, 1, 1, 30, 16, 1, 0, 1, 127, 5, 0]


def packed_scan(device, dtype=torch.float32, lengths=LENGTHS, before=0, after=0, options=EVERYTHING, **spec):
    call = make_scan(device, dtype, batch=1, length=before + sum(lengths) + after, options=options, **spec)
    if "initial_state" in call:
        call["initial_state"] = torch.randn(len(lengths), *call["A"].shape, device=device)
    return {**call, "cu_seqlens": bounds_of(lengths, device) + before}


def tokens(call, part):
    return {**call, **{name: call[name][..., part] for name in (*WIDE, "B", "C")}}


def test_the_reference_runs_documents_as_it_runs_them_alone():
    call = packed_scan("cpu", lengths=[3, 0, 4])
    del call["path"]
    bounds, states = call.pop("cu_seqlens"), call.pop("initial_state")

    def run(call, **more):
        return m3.selective_scan_reference(**call, **more, return_last_state=True)

    first, second = tokens(call, slice(3)), tokens(call, slice(3, None))
    (y0, last0), (y2, last2) = run(first, initial_state=states[:1]), run(second, initial_state=states[2:])
    want = torch.cat([y0, y2], 2), torch.cat([last0, states[1:2], last2])
    torch.testing.assert_close(run(call, initial_state=states, cu_seqlens=bounds), want)
    y1, last1 = run(second)
    got = run(call, initial_state=states[:1], seq_idx=seq_idx_of([[3, 4]], "cpu"))
    torch.testing.assert_close(got, (torch.cat([y0, y1], 2), last1))


@pytest.mark.kernels_ci
@on_both
@each_dtype
def test_seq_idx(device, dtype):
    seq_idx = seq_idx_of([LENGTHS, [197], [64, 133]], device) % 2 - 1
    check_scan({**make_scan(device, dtype, batch=3, length=197, options=EVERYTHING), "seq_idx": seq_idx})


@on_both
@each_dtype
def test_each_packed_sequence_has_its_own_states(device, dtype):
    check_scan(packed_scan(device, dtype))


@on_both
@pytest.mark.parametrize(
    "spec",
    [
        {"d_state": 21, "options": ()},
        {"B": "constant", "C": 2, "softplus": False},
        {"B": 2, "C": "constant"},
        {"lengths": [0, 0]},
        {"lengths": [0, 0], "after": 9},
        {"lengths": [64, 64]},
        {"lengths": [1] * 70},
    ],
    ids=["bare", "constant_B", "constant_C", "no_tokens", "no_sequence_in_use", "whole_tiles", "single_tokens"],
)
def test_kinds_of_call(device, spec):
    check_scan(packed_scan(device, **{"lengths": [20, 0, 50], **spec}))


@on_both
@pytest.mark.parametrize("used", [0, 1], ids=["y", "states"])
def test_both_marks_with_a_loss_on_one_output(device, used):
    call = packed_scan(device, lengths=[40, 0, 50])
    call.update(cu_seqlens=call["cu_seqlens"].long(), seq_idx=seq_idx_of([[7, 33, 24, 26]], device).long())
    check_scan(call, [seed if index == used else None for index, seed in enumerate(cotangents_for(call))])


@on_both
def test_tokens_outside_the_bounds_count_for_nothing(device):
    call = packed_scan(device, lengths=[9, 50], before=5, after=70)
    cotangents = cotangents_for(call)
    want = check_scan(call, cotangents)
    for x in (cotangents[0], *[call[name] for name in (*WIDE, "B", "C")]):
        x[..., :5], x[..., 64:] = torch.nan, torch.inf
    assert_equal(results(call, cotangents), want)


@on_both
@pytest.mark.parametrize("name", ["u", "delta", "B", "C"])
@pytest.mark.parametrize("mark", ["seq_idx", "cu_seqlens"])
def test_a_nan_stays_in_its_document(device, name, mark):
    """On a card this row is cut into pieces, so the summaries must stop it too."""
    lengths = [70, 130, 56, 200]
    marks = {"seq_idx": seq_idx_of([lengths], device), "cu_seqlens": bounds_of(lengths, device)}
    call = {**make_scan(device, batch=1, dim=8, length=456), mark: marks[mark]}
    want = m3.selective_scan_fn(**call)
    call[name][..., 66], call[name][..., 255] = torch.nan, torch.inf
    got = m3.selective_scan_fn(**call)
    assert got[..., 66].isnan().all()
    assert all(torch.equal(got[..., part], want[..., part]) for part in (slice(70, 200), slice(256, None)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("lengths", "dim"),
    [([63, 1, 200, 0, 56, 3, 5, 120], 40), ([2500, 0, 60, 3, 1, 128, 1500, 9], 40), ([100, 0, 28, 3, 133], 4300)],
    ids=["cut", "long_pieces", "uncut"],
)
@pytest.mark.parametrize("form", [{}, {"B": "constant"}, {"C": "constant", "B": 2}], ids=["varying", "B", "C"])
def test_rows_whole_and_in_pieces(dtype, lengths, dim, form):
    call = packed_scan("cuda", dtype, lengths, after=72, dim=dim, **form)
    check_scan(call)
    call.update({name: channel_last(call[name]) for name in WIDE}, initial_state=call["initial_state"][:1])
    del call["cu_seqlens"]
    check_scan({**call, "seq_idx": seq_idx_of([[*lengths, 72]], "cuda")})


@pytest.mark.gpu
def test_a_graph_replays_with_new_bounds():
    call = packed_scan("cuda", torch.bfloat16, [100, 300, 100])
    cotangents = cotangents_for(call)
    graph, got = capture(lambda: results(call, cotangents))
    call["cu_seqlens"].copy_(bounds_of([0, 7, 400], "cuda"))
    graph.replay()
    assert_equal(got, results(call, cotangents))


@on_both
def test_compiled(device):
    call = packed_scan(device, lengths=[20, 0, 50], dim=8)
    cotangents = cotangents_for(call)
    assert_equal(results(call, cotangents, compile_counting_graphs(m3.selective_scan_fn)[0]), results(call, cotangents))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_idx": torch.zeros(1, 6, dtype=torch.int32)}, r"seq_idx: expected shape \(batch, L\) = \(1, 7\)"),
        ({"cu_seqlens": torch.tensor([0.0, 7.0])}, "cu_seqlens: expected dtype"),
        ({"cu_seqlens": torch.tensor([0])}, "cu_seqlens: expected the bounds of at least one sequence"),
        ({"initial_state": torch.zeros(1, 40, 6)}, r"initial_state: expected shape \(n, dim, N\) = \(2, 40, 6\)"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        m3.selective_scan_fn(**{**packed_scan("cpu", lengths=[3, 4]), **changes})
