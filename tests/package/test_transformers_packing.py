"""Packed documents in models of transformers: each gets the results that it gets alone."""

import sys

import pytest
import torch
from support import TOLERANCES, error
from support.family import F32, bounds_of, on_both, seq_idx_of
from support.kernelized import MAMBA2_HYBRIDS, SIZES, both_ways, transformers

LENGTHS = [5, 1, 11]
in_both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def build(kind, device, training=False):
    # Without its head, since Mamba2ForCausalLM drops the keywords in some releases.
    config = getattr(transformers, f"{kind}Config")(vocab_size=97, hidden_size=32, **SIZES[kind])
    return [model.train(training) for model in both_ways(getattr(transformers, f"{kind}Model")(config), device)]


def marks_of(rows, device):
    lengths = [length for row in rows for length in row]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    bounds = bounds_of(lengths, device)
    return {
        "seq_idx": seq_idx_of(rows, device),
        "cu_seqlens": bounds,
        "cu_seq_lens_q": bounds,
        "position_ids": positions.view(len(rows), -1),
    }


def check_packed_equals_apart(theirs, ours, rows, ids, keywords):
    documents = ids.view(1, -1).split([length for row in rows for length in row], 1)
    got = ours(ids, use_cache=False, **keywords)[0]
    want = torch.cat([theirs(document, use_cache=False)[0] for document in documents], 1).view(got.shape)
    assert error(got, want) < TOLERANCES[F32].output
    dy = torch.randn_like(got)
    gradients = [
        torch.autograd.grad(y, m.get_input_embeddings().weight, dy)[0] for y, m in [(got, ours), (want, theirs)]
    ]
    assert error(*gradients) < TOLERANCES[F32].gradient


@on_both
@in_both_modes
@pytest.mark.parametrize("kind", MAMBA2_HYBRIDS)
@pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_a_hybrid_keeps_the_collators_documents_apart(device, training, kind, option):
    samples = [{"input_ids": torch.randint(3, 97, (length,)).tolist()} for length in LENGTHS]
    batch = transformers.DataCollatorWithFlattening(**{option: True})(samples)
    keywords = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    check_packed_equals_apart(*build(kind, device, training), [LENGTHS], keywords.pop("input_ids"), keywords)


@on_both
@in_both_modes
@pytest.mark.parametrize(
    ("rows", "given"),
    [
        *[(1, name) for name in ("seq_idx", "cu_seqlens", "cu_seq_lens_q", "position_ids", "seq_idx+cu_seqlens")],
        *[(2, name) for name in ("cu_seq_lens_q", "position_ids", "seq_idx+cu_seq_lens_q")],
    ],
)
def test_mamba2_keeps_documents_apart_however_they_are_marked(device, training, rows, given):
    rows = [LENGTHS, [9, 8]][:rows]
    marks, ids = marks_of(rows, device), torch.randint(97, (len(rows), 17), device=device)
    keywords = {name: marks[name] for name in given.split("+")}
    check_packed_equals_apart(*build("Mamba2", device, training), rows, ids, keywords)


@on_both
@in_both_modes
@pytest.mark.parametrize("kind", ["Mamba", "FalconMamba", "Jamba"])
@pytest.mark.parametrize("given", ["seq_idx", "cu_seq_lens_q"])
def test_mamba1_keeps_documents_apart_when_hooks_bring_their_marks(request, device, training, kind, given):
    """These models drop the keywords before their mixers. docs/transformers.md shows the hooks."""
    theirs, ours = build(kind, device, training)
    marks, ids = marks_of([LENGTHS], device), torch.randint(97, (1, 17), device=device)
    modeling, packing = sys.modules[type(ours).__module__], {}
    ours.register_forward_pre_hook(lambda *_: packing.update({given: marks[given]}))
    theirs.register_forward_pre_hook(lambda *_: packing.clear())
    for name in {"causal_conv1d_fn", "mamba_selective_scan", "mamba_inner_fn"} & vars(modeling).keys():
        hook = getattr(modeling, name).register_forward_pre_hook(
            lambda _, args, kwargs: (args, {**kwargs, **packing}), with_kwargs=True
        )
        request.addfinalizer(hook.remove)
    keywords = {"position_ids": marks["position_ids"]} if kind == "Jamba" else {}  # for its attention
    check_packed_equals_apart(theirs, ours, [LENGTHS], ids, keywords)


@on_both
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("given", ["cu_seq_lens_q", "position_ids"])
@pytest.mark.parametrize("first", [2, 13], ids=["shorter-than-the-filter", "longer"])
def test_marks_of_one_document_a_row_leave_a_cache_right(device, batch, given, first):
    theirs, ours = build("Mamba2", device)
    ids, cache, pieces = torch.randint(97, (batch, 20), device=device), None, []
    with torch.no_grad():
        for start, end in [(0, first), (first, 19), (19, 20)]:
            marks = marks_of([[end - start]] * batch, device)
            marks["position_ids"] += start
            result = ours(ids[:, start:end], cache_params=cache, use_cache=True, **{given: marks[given]})
            cache = result.cache_params
            pieces.append(result[0])
        assert error(torch.cat(pieces, 1), theirs(ids)[0]) < TOLERANCES[F32].output


@on_both
def test_bounds_that_a_cache_would_shift_are_refused(device):
    ours, ids = build("Mamba2", device)[1], torch.randint(97, (1, 17), device=device)
    with torch.no_grad():
        cache = ours(ids, use_cache=True).cache_params
        with pytest.raises(ValueError, match=r"cu_seq_lens_q: .* use_cache=False"):
            ours(ids, cache_params=cache, use_cache=True, cu_seq_lens_q=bounds_of(LENGTHS, device))
