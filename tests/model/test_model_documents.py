"""Packed documents stay apart, in whichever way the caller marks them."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import CPU, HOPPER, capture, compile_counting_graphs, error, m3, on
from support.model import make_model, random_tokens
from support.ranks import Ranks

LENGTHS = [5, 1, 1, 9]


def positions_of(lengths, device="cpu", first=0):
    return torch.cat([torch.arange(length, device=device) + first for length in lengths])[None]


def apart(model, tokens, lengths):
    return torch.cat([model(document).logits for document in tokens.split(lengths, 1)], 1)


def assert_alike(found, wanted):
    assert error(found, wanted) < (2e-2 if wanted.dtype == torch.bfloat16 else 1e-4)


@on(CPU, HOPPER)
@pytest.mark.parametrize("marks", [x for x in itertools.product([True, False], repeat=3) if any(x)], ids=str)
def test_a_flattened_batch_scores_as_its_documents_do(target, marks):
    options = dict(zip(["return_position_ids", "return_flash_attn_kwargs", "return_seq_idx"], marks))
    model, tokens = make_model(target), random_tokens(target, 1, sum(LENGTHS))
    collate = pytest.importorskip("transformers").DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": document.tolist()} for document in tokens[0].split(LENGTHS)])
    batch = {name: x.to(target.device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    assert_alike(model(**batch).logits, apart(model, tokens, LENGTHS))


def test_forms_of_positions():
    model, tokens = make_model(CPU), random_tokens(CPU, 2, sum(LENGTHS))
    positions, wanted = positions_of(LENGTHS), apart(model, tokens, LENGTHS)
    for form in (positions, positions[0], positions.int().expand(2, -1), positions_of(LENGTHS, first=2)):
        assert_alike(model(tokens, form).logits, wanted)
    assert_alike(model(tokens, 3 * positions_of([16], first=7)).logits, model(tokens).logits)

    rows = model(tokens, torch.cat([positions, positions_of([12, 4])])).logits
    assert_alike(rows, torch.cat([wanted[:1], apart(model, tokens[1:], [12, 4])]))


def test_marks_add_up():
    model, tokens = make_model(CPU), random_tokens(CPU, 1, 12)
    marks = {"seq_idx": torch.tensor([[1] * 4 + [0] * 2 + [7] * 6]), "cu_seq_lens_q": torch.tensor([0, 10, 12])}
    assert_alike(model(tokens, positions_of([4, 4, 4]), **marks).logits, apart(model, tokens, [4, 2, 2, 2, 2]))


@on(CPU, HOPPER)
@pytest.mark.parametrize("is_packed", [False, True])
@torch.no_grad()
def test_a_cache_forgets_where_a_document_starts(target, is_packed):
    model, tokens = make_model(target), random_tokens(target, 2, 12)
    lengths = [[2, 2, 3, 5], [5, 4, 3]]  # inside the prompt, at a single token, and at and inside a longer piece
    positions = torch.cat([positions_of(row, target.device) for row in lengths])
    cache, pieces = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={}), []
    for piece, where in zip(tokens.split([4, 1, 6, 1], 1), positions.split([4, 1, 6, 1], 1)):
        if is_packed:
            bounds = torch.arange(3, device=target.device) * piece.shape[1]
            logits = model(piece.reshape(1, -1), where.reshape(1, -1), cache, cu_seqlens=bounds).logits
        else:
            logits = model(piece, where, cache).logits
        pieces.append(logits.view(*piece.shape, -1))
        cache.seqlen_offset += piece.shape[1]
    assert_alike(torch.cat(pieces, 1), torch.cat([apart(model, row[None], own) for row, own in zip(tokens, lengths)]))


@on(CPU, HOPPER)
@torch.no_grad()
def test_one_compiled_graph_serves_any_documents(target):
    model, tokens = make_model(target, n_layer=1), random_tokens(target, 1, 16)
    compiled, counter = compile_counting_graphs(model)
    for lengths in (LENGTHS, [8, 8]):
        assert_alike(compiled(tokens, positions_of(lengths, target.device)).logits, apart(model, tokens, lengths))
    assert counter.frame_count == 1


@on(HOPPER)
@torch.no_grad()
def test_the_host_does_not_read_the_positions(target):
    model, tokens, positions = make_model(target), random_tokens(target, 1, 16), positions_of([16], target.device)
    graph, logits = capture(lambda: model(tokens, positions).logits)
    positions.copy_(positions_of(LENGTHS))
    graph.replay()
    assert_alike(logits, apart(model, tokens, LENGTHS))


def score_slices():
    model, tokens = make_model(CPU, n_layer=1), random_tokens(CPU, 1, sum(LENGTHS))
    wanted = apart(model, tokens, LENGTHS)
    m3.set_context_group(model, dist.group.WORLD)
    for sizes, first in itertools.product(([3, 8, 5], [5, 1, 10], [9, 0, 7], [0, 6, 10], [7, 0, 9]), (0, 2)):
        whole = tokens, positions_of(LENGTHS, first=first), wanted
        own_tokens, own_positions, own_logits = (x.split(sizes, 1)[dist.get_rank()] for x in whole)
        torch.testing.assert_close(model(own_tokens, own_positions).logits, own_logits, rtol=1e-3, atol=1e-4)


def test_documents_span_the_ranks_of_a_context_group(tmp_path):
    ranks = Ranks(3, tmp_path)
    try:
        ranks.run(score_slices)
    finally:
        ranks.close()


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"position_ids": torch.arange(5)[None]}, "position_ids: expected shape"),
        ({"position_ids": torch.ones(1, 4)}, "position_ids: expected dtype"),
        ({"cu_seq_lens_q": torch.tensor([0, 4]), "cu_seqlens": torch.tensor([0, 2, 4])}, "only one"),
        ({"cu_seq_lens_k": torch.tensor([0, 4])}, "cu_seq_lens_k: expected cu_seq_lens_q"),
        ({"seq_ids": torch.ones(1, 4)}, "seq_ids"),
    ],
)
def test_what_cannot_be_followed_is_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(CPU, n_layer=1)(random_tokens(CPU, 1, 4), **keywords)
