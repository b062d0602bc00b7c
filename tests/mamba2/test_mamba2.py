import math

import pytest
import torch
import torch.nn.functional as F
from support import capture, m3
from support.family import (
    BF16,
    F32,
    F64,
    SSD,
    assert_close,
    bounds_of,
    check,
    evaluate,
    in_every_dtype,
    map_floats,
    misaligned,
    normal,
    on_both,
    random_cotangents,
    reversed_axes,
    seq_idx_of,
    ssd_call,
    without,
)

LENGTHS = [0, 1, 40, 0, 65, 7, 0]


def random_states(call, rows):
    return normal(call["x"].device, F32, rows, *call["x"].shape[2:], call["B"].shape[3], std=0.3)


def tokens(call, span):
    return {name: x[:, span] if name in SSD.token_axes else x for name, x in call.items()}


def test_the_reference_on_a_case_worked_by_hand():
    def column(*values):
        return torch.tensor(values, dtype=F64).view(1, 2, 1, 1)

    A, D = torch.tensor([-math.log(2)], dtype=F64), torch.tensor([10.0], dtype=F64)
    y, final = SSD.reference(
        column(1, 2),
        column(1, 2)[..., 0],
        A,
        F.pad(column(3, 5), (0, 1)),
        F.pad(column(1, 7), (0, 1)),
        1,
        D,
        return_final_states=True,
    )
    second_state = 3 / 4 + 2 * 2 * 5
    assert y.flatten().tolist() == pytest.approx([3 + 10, 7 * second_state + 20])
    assert final.flatten().tolist() == pytest.approx([second_state, 0])


@pytest.mark.kernels_ci
@on_both
@in_every_dtype
def test_everything_at_once(device, dtype):
    call = ssd_call(device, dtype, return_final_states=True)
    got = check(SSD, {**call, "initial_states": random_states(call, 2)})
    assert (got["out0"].dtype, got["out1"].dtype) == (dtype, F32)


def test_float64():
    check(SSD, map_floats(torch.Tensor.double, ssd_call("cpu", seqlen=20, return_final_states=True)))


@on_both
@pytest.mark.parametrize(
    ("seqlen", "nheads", "ngroups"), [(1, 6, 1), (2, 6, 6), (63, 3, 1), (64, 10, 2), (65, 34, 2), (197, 3, 3)]
)
def test_lengths_heads_and_groups(device, seqlen, nheads, ngroups):
    # Enough rows that no gradient is a couple of numbers, which may all but cancel by chance.
    batch = max(2, 32 // seqlen)
    check(SSD, ssd_call(device, batch=batch, seqlen=seqlen, nheads=nheads, ngroups=ngroups, return_final_states=True))


@on_both
@pytest.mark.parametrize(("headdim", "d_state"), [(16, 16), (128, 64), (80, 256)])
def test_head_and_state_sizes(device, headdim, d_state):
    check(SSD, ssd_call(device, seqlen=20, headdim=headdim, d_state=d_state))


@on_both
@pytest.mark.parametrize("skip", ["absent", "per_channel"])
def test_the_bare_call(device, skip):
    call = without(ssd_call(device), "D", "z", "dt_bias", "dt_softplus")
    call["dt"] = F.softplus(call["dt"] - 3)
    if skip == "per_channel":
        call["D"] = normal(device, F32, *call["x"].shape[2:])
    check(SSD, call)


@on_both
@pytest.mark.parametrize("softplus", [False, True])
def test_dt_limit_clamps_the_step_and_stops_its_gradient(device, softplus):
    call = ssd_call(device, dt_softplus=softplus, dt_limit=(0.02, 0.1))
    if not softplus:
        call.update(dt=0.05 * call["dt"], dt_bias=torch.full_like(call["dt_bias"], 0.05))
    stopped = (check(SSD, call)["dt"] == 0).float().mean()
    assert 0.2 < stopped < 0.9


@on_both
def test_extreme_steps(device):
    call = ssd_call(device)
    call["dt"][:, ::7], call["dt"][:, 3::7] = 25, -120
    check(SSD, call)


@on_both
@pytest.mark.parametrize("dtype", [None, F32])
def test_parameters_cast_by_the_trainer(device, dtype):
    call = ssd_call(device, dtype)
    check(SSD, {**call, **{name: call[name].to(BF16) for name in ("A", "D", "dt_bias")}})


@on_both
@pytest.mark.parametrize("view", [misaligned, reversed_axes])
def test_views(device, view):
    call = ssd_call(device, seqlen=20)
    check(SSD, map_floats(view, {**call, "initial_states": random_states(call, 2)}))


@on_both
@pytest.mark.parametrize(("batch", "seqlen"), [(0, 5), (2, 0)])
def test_nothing_to_scan(device, batch, seqlen):
    call = ssd_call(device, batch=batch, seqlen=seqlen, return_final_states=True)
    call["initial_states"] = random_states(call, batch)
    check(SSD, call)
    check(SSD, {**call, "seq_idx": torch.zeros(batch, seqlen, dtype=torch.int32, device=device)})


@on_both
def test_a_split_with_the_state_handed_over(device):
    def in_two(**call):
        first, state = SSD.run(**tokens(call, slice(0, 23)), return_final_states=True)
        return torch.cat([first, SSD.run(**tokens(call, slice(23, None)), initial_states=state)], 1)

    check(SSD._replace(run=in_two), ssd_call(device))


@on_both
@pytest.mark.parametrize("rows", [None, 1, len(LENGTHS)])
def test_packed_sequences(device, rows):
    call = ssd_call(device, batch=1, seqlen=sum(LENGTHS), cu_seqlens=bounds_of(LENGTHS, device))
    if rows:
        call["initial_states"] = random_states(call, rows)
    check(SSD, {**call, "return_final_states": True, "return_varlen_states": True})


@on_both
def test_seq_idx_beside_cu_seqlens(device):
    call = ssd_call(device, batch=1, seqlen=50, cu_seqlens=bounds_of([20, 30], device), return_varlen_states=True)
    check(SSD, {**call, "seq_idx": seq_idx_of([[20, 12, 18]], device), "initial_states": random_states(call, 2)})


@on_both
@pytest.mark.parametrize("lengths", [[[1, 40, 29], [70]], [[2] * 35, [1] * 30 + [40]]], ids=["few", "many"])
def test_seq_idx(device, lengths):
    call = ssd_call(device, seq_idx=seq_idx_of(lengths, device), return_final_states=True)
    check(SSD, {**call, "initial_states": random_states(call, 2)})


@on_both
@pytest.mark.parametrize("by", ["seq_idx", "cu_seqlens"])
def test_documents_equal_separate_runs_whatever_their_neighbours_hold(device, by):
    lengths, middle = [30, 25, 15], slice(30, 55)
    call = ssd_call(device, batch=1)
    cotangents = random_cotangents(SSD.run, call)
    alone = evaluate(
        SSD.reference, map_floats(torch.Tensor.double, tokens(call, middle)), [cotangents[0][:, middle]], ["x", "dt"]
    )
    for name in ("x", "dt", "B", "C", "z"):
        call[name][:, 29], call[name][:, 55] = math.nan, math.inf
    call[by] = seq_idx_of([lengths], device) if by == "seq_idx" else bounds_of(lengths, device)
    together = evaluate(SSD.run, call, cotangents, ["x", "dt"])
    assert_close({name: x[:, middle] for name, x in together.items()}, alone, call["x"].dtype)


@pytest.mark.gpu
def test_a_graph_replays_with_new_documents():
    call = ssd_call("cuda", seq_idx=seq_idx_of([[70], [70]], "cuda"), return_final_states=True)
    cotangents = random_cotangents(SSD.run, call)
    graph, got = capture(lambda: evaluate(SSD.run, call, cotangents))
    call["seq_idx"].copy_(seq_idx_of([[3, 60, 7], [69, 1]], "cuda"))
    graph.replay()
    assert_close(got, evaluate(SSD.reference, map_floats(torch.Tensor.double, call), cotangents), BF16)


@pytest.mark.gpu
def test_a_long_batch_against_the_torch_path_in_float64():
    call = ssd_call("cuda", seqlen=4096, return_final_states=True)
    check(SSD._replace(reference=m3.mamba_chunk_scan_combined), call)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[0], r"x: expected shape \(B, S, H, P\)"),
        ("dt", lambda x: x.transpose(1, 2), r"dt: expected shape \(B, S, H\) = \(2, 70, 4\), got \(2, 4, 70\)"),
        ("A", lambda x: x.to(torch.complex64), "A: expected dtype .* got torch.complex64"),
        ("A", lambda x: x[:, None].expand(4, 16), r"A: expected shape \(H,\)"),
        ("B", lambda x: x[:, :, :1].expand(2, 70, 3, 16), "B: expected a number of groups G that divides the 4"),
        ("B", lambda x: x[..., :0], "B: expected a state size N from 1"),
        ("C", lambda x: x.half(), "C: expected dtype torch.float32, got torch.float16"),
        ("D", lambda x: x.double(), "D: expected dtype .* got torch.float64"),
        ("z", lambda x: x.to("meta"), "z: expected device cpu, got meta"),
        ("chunk_size", lambda _: 0, "chunk_size: expected a positive integer"),
        ("dt_limit", lambda _: (1.0, 0.5), "dt_limit: expected"),
        ("initial_states", lambda _: torch.zeros(3, 4, 8, 16), "initial_states: expected shape"),
        ("seq_idx", lambda _: torch.zeros(2, 70), "seq_idx: expected dtype"),
        ("cu_seqlens", lambda _: torch.tensor([0, 70]), "cu_seqlens: expected packed inputs with a batch size B of 1"),
        ("return_varlen_states", lambda _: True, "return_varlen_states: expected cu_seqlens"),
        ("path", lambda _: "hopper", "cannot serve"),
        ("state_dtype", lambda _: torch.int32, "state_dtype: expected dtype"),
    ],
)
def test_mistakes(name, change, message):
    call = ssd_call("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        SSD.run(**{**call, name: change(call.get(name))})


@on_both
@pytest.mark.parametrize("d_state", [1, 63])
def test_an_odd_state_size(device, d_state):
    call = ssd_call(device, d_state=d_state, seqlen=40, return_final_states=True)
    check(SSD, {**call, "initial_states": torch.randn(2, *call["x"].shape[2:], d_state, device=device)})


@on_both
def test_state_dtype_is_that_of_the_states_of_the_sequences(device):
    call = ssd_call(device, batch=1, cu_seqlens=bounds_of([30, 40], device))
    call.update(return_final_states=True, return_varlen_states=True)
    y, final, states = SSD.run(**call)
    torch.testing.assert_close(SSD.run(**call, state_dtype=torch.half), (y, final, states.half()), rtol=0, atol=0)
