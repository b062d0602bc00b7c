"""`Mamba`, `Mamba2` and `MHA` against float64: whole sequences, documents and caches."""

import copy

import pytest
import torch
from support import m3
from support.modules import (
    MIXERS,
    WIDTH,
    assert_near,
    bounds_of,
    everywhere,
    exact,
    exact_apart,
    in_float64,
    make_mixer,
    numbers_of,
    random_input,
)

every_kind = pytest.mark.parametrize("kind", MIXERS)
main_kinds = pytest.mark.parametrize("kind", ["mamba", "mamba2", "mha"])
LENGTHS = [9, 1, 0, 2, 25]


def check_with_gradients(mixer, u, run, run_exactly):
    wide, dy = in_float64(mixer), torch.randn_like(u)
    results = []
    for module, function in ((mixer, run), (wide, run_exactly)):
        x = u.detach().to(module.in_proj.weight).requires_grad_()
        y = function(module, x)
        du, *gradients = torch.autograd.grad(y, [x, *module.parameters()], dy.to(y))
        results.append((y, du, dict(zip(dict(module.named_parameters()), gradients))))
    (y, du, gradients), (wanted_y, wanted_du, wanted) = results
    assert y.dtype == u.dtype
    assert_near({"y": (y, wanted_y), "du": (du, wanted_du)}, u.dtype)
    assert_near({name: (x, wanted[name]) for name, x in gradients.items()}, u.dtype, "gradient")


@everywhere
@every_kind
def test_outputs_and_gradients(device, dtype, kind):
    mixer = make_mixer(kind, device, dtype)
    check_with_gradients(mixer, random_input(mixer, 2, 70), lambda module, u: module(u), exact)


@everywhere
@main_kinds
@pytest.mark.parametrize("marks", ["seq_idx", "cu_seqlens", "both"])
def test_documents_stay_apart(device, dtype, kind, marks):
    mixer, total = make_mixer(kind, device, dtype), sum(LENGTHS)
    rows = [LENGTHS, [30, 7]] if marks == "seq_idx" else [LENGTHS]
    documents = {
        "seq_idx": {"seq_idx": torch.stack([numbers_of([n for n in row if n], device) for row in rows])},
        "cu_seqlens": {"cu_seqlens": bounds_of(LENGTHS, device)},
        "both": {"seq_idx": numbers_of([9, 3, 25], device)[None], "cu_seqlens": bounds_of([10, 27], device)},
    }[marks]
    check_with_gradients(
        mixer,
        random_input(mixer, len(rows), total),
        lambda module, u: module(u, **documents),
        lambda module, u: torch.stack([exact_apart(module, row, lengths) for row, lengths in zip(u, rows)]),
    )


@everywhere
@main_kinds
def test_tokens_behind_the_last_bound_change_nothing(device, dtype, kind):
    mixer, bounds = make_mixer(kind, device, dtype), bounds_of([20, 11], device)
    is_inside = (torch.arange(45, device=device) < 31)[:, None]
    check_with_gradients(
        mixer,
        random_input(mixer, 1, 45),
        lambda module, u: module(u, cu_seqlens=bounds) * is_inside,
        lambda module, u: exact_apart(module, u[0], [20, 11, 14])[None] * is_inside.cpu(),
    )


def in_pieces(mixer, u, params, lengths):
    outputs = []
    for piece in u.split(lengths, 1):
        outputs.append(mixer(piece, inference_params=params))
        params.seqlen_offset += piece.shape[1]
    return torch.cat(outputs, 1)


@everywhere
@every_kind
@torch.no_grad()
def test_a_cache_continues_and_starts_again_for_a_smaller_batch(device, dtype, kind):
    mixer, params = make_mixer(kind, device, dtype), m3.InferenceParams(24, 3)
    for batch in (3, 2):
        u = random_input(mixer, batch, 24)
        params.reset(24, batch)
        assert_near({"y": (in_pieces(mixer, u, params, [2, 1, 1, 17, 2, 1]), exact(in_float64(mixer), u))}, dtype)


@everywhere
@main_kinds
@torch.no_grad()
def test_packed_sequences_fill_a_row_each(device, dtype, kind):
    """Each call's lengths. The offset says only whether the call continues."""
    calls = [[7, 0, 2], [1, 1, 1], [0, 12, 3], [1, 1, 1]]
    mixer, params = make_mixer(kind, device, dtype), m3.InferenceParams(16, 3)
    rows = [random_input(mixer, sum(lengths)) for lengths in zip(*calls)]
    outputs = []
    for lengths, pieces in zip(calls, zip(*[row.split(lengths) for row, lengths in zip(rows, zip(*calls))])):
        if lengths == [1, 1, 1]:
            outputs.append(mixer(torch.stack(pieces), inference_params=params))
        else:
            packed = torch.cat([*pieces, random_input(mixer, 2)])[None]
            y = mixer(packed, inference_params=params, cu_seqlens=bounds_of(lengths, device))
            outputs.append(y[0, :-2].split(lengths))
        params.seqlen_offset += 1
    wanted = [exact(in_float64(mixer), row[None])[0] for row in rows]
    assert_near({index: (torch.cat(pieces), wanted[index]) for index, pieces in enumerate(zip(*outputs))}, dtype)


@everywhere
@main_kinds
@torch.no_grad()
def test_a_cache_holds_the_last_document(device, dtype, kind):
    mixer, params, rows = make_mixer(kind, device, dtype), m3.InferenceParams(20, 2), [[6, 6, 8], [14, 1, 5]]
    u, seq_idx = random_input(mixer, 2, 20), torch.stack([numbers_of(row, device) for row in rows])
    outputs = []
    for begin, end in ((0, 8), (8, 9), (9, 17), (17, 18), (18, 20)):
        params.seqlen_offset, marks = begin, seq_idx[:, begin:end] if end - begin > 2 else None
        outputs.append(mixer(u[:, begin:end], inference_params=params, seq_idx=marks))
    wanted = torch.stack([exact_apart(in_float64(mixer), row, lengths) for row, lengths in zip(u, rows)])
    assert_near({"y": (torch.cat(outputs, 1), wanted)}, dtype)


@everywhere
@torch.no_grad()
def test_attention_that_is_not_causal(device, dtype):
    mixer, params = make_mixer("mha", device, dtype, causal=False), m3.InferenceParams(20, 1)
    u, wide, seq_idx = random_input(mixer, 1, 20), in_float64(mixer), numbers_of([13, 7], device)[None]
    apart = exact_apart(wide, u[0], [13, 7])[None]
    mixer(u[:, :8], params)
    params.seqlen_offset = 8
    continued = mixer(u[:, 8:], params, seq_idx=seq_idx[:, 8:])
    pairs = {"whole": (mixer(u), exact(wide, u)), "documents": (mixer(u, seq_idx=seq_idx), apart)}
    assert_near({**pairs, "continued": (continued, apart[:, 8:])}, dtype)


@torch.no_grad()
def test_attention_reads_lengths_per_sample_and_can_go_back():
    mixer, params = make_mixer("mha", d_conv=0), m3.InferenceParams(12, 2)
    u = random_input(mixer, 2, 10)
    wanted = mixer(u, params)
    params.seqlen_offset = 8
    torch.testing.assert_close(mixer(u[:, 8:9], params), wanted[:, 8:9])
    params.lengths_per_sample = torch.tensor([3, 7], dtype=torch.int32)
    torch.testing.assert_close(mixer(u[[0, 1], [3, 7], None], params), wanted[[0, 1], [3, 7], None])


@pytest.mark.parametrize("lengths", [None, torch.tensor([4])])
@torch.no_grad()
def test_a_full_cache_for_attention_is_an_error(lengths):
    mixer, params = make_mixer("mha"), m3.InferenceParams(4, 1, lengths_per_sample=lengths)
    with pytest.raises((ValueError, RuntimeError), match="holds 4 tokens"):
        in_pieces(mixer, random_input(mixer, 1, 5), params, [4, 1])


@main_kinds
@torch.no_grad()
def test_batch_size_offset_picks_the_rows(kind):
    mixer = make_mixer(kind)
    u, params = random_input(mixer, 3, 6), m3.InferenceParams(6, 3, 0, 0, {0: mixer.allocate_inference_cache(3, 6)})
    for params.batch_size_offset in range(3):
        mixer(u[params.batch_size_offset, None, :5], inference_params=params)
    with pytest.raises(ValueError, match="rows 2 to 3, got 3"):
        mixer(u[:2, :5], inference_params=params)
    params.seqlen_offset, params.batch_size_offset = 5, 0
    torch.testing.assert_close(mixer(u[:, 5:], inference_params=copy.deepcopy(params)), mixer(u)[:, 5:])


@pytest.mark.parametrize("kind, shapes", [("mamba", [(128, 4), (128, 16)]), ("mamba2", [(160, 4), (8, 16, 16)])])
def test_step_advances_the_official_states(kind, shapes):
    mixer = make_mixer(kind)
    u, cache, params = random_input(mixer, 2, 5), mixer.allocate_inference_cache(2, 5), m3.InferenceParams(5, 2)
    assert [part.shape[1:] for part in cache] == shapes
    steps = [mixer.step(token, *cache) for token in u.split(1, 1)]
    assert steps[0][1] is cache[0] and steps[0][2] is cache[1]
    torch.testing.assert_close(torch.cat([step[0] for step in steps], 1), mixer(u, inference_params=params))
    torch.testing.assert_close(mixer._get_states_from_cache(params, 2), cache)


def test_mamba2_takes_its_rows_flat():
    mixer = make_mixer("mamba2")
    u = random_input(mixer, 3, 5)
    assert torch.equal(mixer(u.flatten(0, 1), seqlen=5), mixer(u).flatten(0, 1))


@pytest.mark.parametrize(
    "kind, child", [("mamba", "x_proj"), ("mamba", "dt_proj"), ("mamba", "out_proj"), ("mamba2", "out_proj")]
)
def test_a_changed_projection_is_called(kind, child):
    mixer = make_mixer(kind)
    mixer.get_submodule(child).register_forward_hook(lambda module, inputs, y: 0.5 * y)
    check_with_gradients(mixer, random_input(mixer, 2, 6), lambda module, u: module(u), exact)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@main_kinds
def test_autocast(device, kind):
    mixer, params = make_mixer(kind, device), m3.InferenceParams(30, 2)
    u = random_input(mixer, 2, 30)
    with torch.autocast(device, torch.bfloat16):
        y = mixer(u)
        with torch.no_grad():
            cached = in_pieces(mixer, u, params, [20, 1, 9])
    y.float().square().sum().backward()
    assert y.dtype == torch.bfloat16 and all(parameter.grad.isfinite().all() for parameter in mixer.parameters())
    wanted = exact(in_float64(mixer), u)
    assert_near({"y": (y, wanted), "cached": (cached, wanted)}, torch.bfloat16)


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ("mamba", {"d_conv": 9}, "d_conv"),
        ("mamba", {"dt_init": "normal"}, "dt_init"),
        ("mamba", {"dt_rank": "half"}, "dt_rank"),
        ("mamba2", {"process_group": object()}, "process_group: Mamba2 has no tensor parallelism"),
        ("mamba2", {"d_ssm": 24}, "d_ssm"),
        ("mamba2", {"ngroups": 3}, "ngroups"),
        ("mamba2", {"A_init_range": (0, 1)}, "A_init_range"),
        ("mha", {"num_heads_kv": 3}, "num_heads_kv"),
        ("mha", {"rotary_emb_dim": 18}, "rotary_emb_dim"),
    ],
)
def test_a_bad_setting_is_named(kind, changes, message):
    with pytest.raises((ValueError, NotImplementedError), match=f"^{message}"):
        make_mixer(kind, **changes)


@main_kinds
def test_a_bad_call_is_named(kind):
    mixer = make_mixer(kind, layer_idx=None)
    with pytest.raises(ValueError, match=rf"expected shape \(B, S, {WIDTH}\)"):
        mixer(random_input(mixer, 3))
    with pytest.raises(ValueError, match="needs a layer_idx"):
        mixer(random_input(mixer, 1, 3), inference_params=m3.InferenceParams(3, 1))
