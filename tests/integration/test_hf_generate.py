"""transformers' `generate` with the cache, against passes over the whole sequence."""

import copy

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

from support import CPU
from support.integration import assert_near, everywhere, hf, make_model, pure_and_hybrid, twin_of
from support.model import VOCAB, random_tokens

KEEP = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


def left_padded(target):
    mask = torch.tensor([[1] * 6, [0] * 4 + [1] * 2], device=target.device)
    return {"input_ids": random_tokens(target, 2, 6), "attention_mask": mask}


def assert_logits_are_those_of_each_row_alone(model, out, mask, dtype):
    twin, count = twin_of(model), len(out.logits)
    is_real = F.pad(mask, (0, count), value=1).bool()
    rows = [twin(row[real][None, :-1]).logits[0, -count:, :VOCAB] for row, real in zip(out.sequences, is_real)]
    assert_near(torch.stack(out.logits, 1), torch.stack(rows), dtype)


@everywhere
@pure_and_hybrid
@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampling"])
def test_a_padded_conversation_continues_from_its_cache(target, changes, do_sample):
    model, batch, lengths = make_model(target, **changes), left_padded(target), []
    first = model.generate(**batch, max_new_tokens=8, do_sample=do_sample, **KEEP)
    assert_logits_are_those_of_each_row_alone(model, first, batch["attention_mask"], target.dtype)

    reply = left_padded(target)
    tokens = torch.cat([first.sequences, reply["input_ids"]], 1)
    mask = torch.cat([F.pad(batch["attention_mask"], (0, 8), value=1), reply["attention_mask"]], 1)
    model.backbone.layers[0].register_forward_pre_hook(lambda _, given: lengths.append(tuple(given[0].shape[:2])))
    cache = copy.deepcopy(first.past_key_values)
    second = model.generate(tokens, attention_mask=mask, past_key_values=cache, max_new_tokens=3, **KEEP)
    assert lengths == [(1, 14), (2, 1), (2, 1)]  # what is new, packed; and then plain steps
    assert_logits_are_those_of_each_row_alone(model, second, mask, target.dtype)
    assert (first.past_key_values.get_seq_length(), cache.get_seq_length()) == (13, 22)


@everywhere
@pure_and_hybrid
def test_beams_carry_their_own_states(target, changes):
    model, batch = make_model(target, **changes), left_padded(target)
    out = model.generate(**batch, max_new_tokens=6, num_beams=3, num_return_sequences=3, **KEEP)
    assert (out.beam_indices != out.beam_indices[:, -1:]).any()
    chosen = copy.copy(out)
    chosen.logits = tuple(logits[beams.long()] for logits, beams in zip(out.logits, out.beam_indices.T))
    mask = batch["attention_mask"].repeat_interleave(3, 0)
    assert_logits_are_those_of_each_row_alone(model, chosen, mask, target.dtype)


@everywhere
@pure_and_hybrid
def test_float32_weights_generate_under_autocast(target, changes):
    model, tokens = make_model(target._replace(dtype=torch.float32), **changes), random_tokens(target, 2, 5)
    with torch.autocast(target.device, torch.bfloat16):
        out = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4, **KEEP)
    assert_logits_are_those_of_each_row_alone(model, out, torch.ones_like(tokens), torch.bfloat16)


def test_every_way_of_greedy_search_gives_the_packages_tokens():
    model, tokens = make_model(), random_tokens(CPU, 2, 7)
    wanted = twin_of(model).generate(tokens, max_new_tokens=5)
    chunked = {"prefill_chunk_size": 3, "past_key_values": hf.Mamba3Cache()}
    for settings in ({}, {"use_cache": False}, chunked):
        assert torch.equal(model.generate(tokens, max_new_tokens=5, **settings), wanted)
    embedded = model.get_input_embeddings()(tokens)
    assert torch.equal(model.generate(inputs_embeds=embedded, max_new_tokens=5), wanted[:, 7:])


@pure_and_hybrid
def test_rows_of_a_cache_can_be_repeated_and_chosen(changes):
    model, tokens = make_model(**changes), random_tokens(CPU, 2, 6)
    with torch.no_grad():
        cache, wanted = model(tokens[:, :4]).past_key_values, model(tokens).logits[:, 4:]
        cache.batch_repeat_interleave(2)
        with pytest.raises(ValueError, match="holds 4 sequences, and the call has 2"):
            model(tokens[:, 4:], past_key_values=cache)
        cache.batch_select_indices(torch.tensor([3, 0]))
        assert_near(model(tokens.flip(0)[:, 4:], past_key_values=cache).logits, wanted.flip(0))
        cache.reset()
        assert_near(model(tokens[:1], past_key_values=cache).logits[:, 4:], wanted[:1])


def test_what_would_take_tokens_back_is_refused():
    model, tokens = make_model(), random_tokens(CPU, 1, 6)
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)assisted"):
        model.generate(tokens, max_new_tokens=3, prompt_lookup_num_tokens=2)
    with pytest.raises(NotImplementedError, match="cannot give tokens back"):
        model(tokens).past_key_values.crop(-1)
