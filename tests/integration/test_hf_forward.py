"""The transformers models' forward: padding, packing, the loss, checkpointing and the classifier."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

import transformers
from support import CPU, siso_and_mimo
from support.integration import (
    assert_near,
    everywhere,
    gradient_of,
    hf,
    loss_apart,
    make_model,
    pure_and_hybrid,
    twin_of,
)
from support.model import random_tokens


def padded(documents, side):
    pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side)  # noqa: E731
    return {"input_ids": pad(documents), "attention_mask": pad([torch.ones_like(x) for x in documents])}


@everywhere
@siso_and_mimo
def test_it_is_the_packages_model(target, rank):
    model, tokens = make_model(target, rank), random_tokens(target, 2, 9)
    twin = twin_of(model)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in twin.named_parameters()]
    out, wanted = model(tokens, use_cache=False, output_hidden_states=True), twin(tokens, output_hidden_states=True)
    assert torch.equal(out.logits, wanted.logits) and len(out.hidden_states) == 3
    assert all(map(torch.equal, out.hidden_states, wanted.hidden_states))
    assert torch.equal(model.base_model(tokens, use_cache=False).last_hidden_state, wanted.last_hidden_state)
    embedded = model(inputs_embeds=model.get_input_embeddings()(tokens), use_cache=False, return_dict=False)
    assert len(embedded) == 1 and torch.equal(embedded[0], wanted.logits)
    assert_near(model(tokens, logits_to_keep=2).logits, wanted.logits[:, -2:], target.dtype)
    assert_near(model(tokens, logits_to_keep=torch.tensor([0, 4])).logits, wanted.logits[:, [0, 4]], target.dtype)


@everywhere
@pure_and_hybrid
@pytest.mark.parametrize("marks", ["left", "right", "position_ids", "every mark", "bounds over rows"])
def test_documents_stay_apart(target, changes, marks):
    model, documents = make_model(target, **changes).train(), [random_tokens(target, size) for size in (7, 3, 4, 6)]
    if marks in ("left", "right"):
        batch = padded(documents, marks)
        batch["labels"] = batch["input_ids"]
    elif marks == "bounds over rows":
        tokens, bounds = torch.cat(documents).view(2, 10), torch.tensor([0, 7, 10, 14, 20, 20], dtype=torch.int32)
        batch = {"input_ids": tokens, "labels": tokens, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    else:
        extras = dict.fromkeys(["return_flash_attn_kwargs", "return_seq_idx"], marks == "every mark")
        batch = transformers.DataCollatorWithFlattening(**extras)([{"input_ids": x.tolist()} for x in documents])
    out = model(**{name: x.to(target.device) if torch.is_tensor(x) else x for name, x in batch.items()})
    assert_near(out.loss, loss_apart(model, documents), target.dtype)


def test_the_loss_is_fused_in_training_unless_logits_are_asked_for():
    model, tokens = make_model().train(), random_tokens(CPU, 2, 9)
    fused, both = model(tokens, labels=tokens), model(tokens, labels=tokens, output_logits=True)
    assert fused.logits is None and fused.past_key_values is None
    assert_near(fused.loss, F.cross_entropy(both.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()))
    assert_near(gradient_of(fused.loss, model), gradient_of(both.loss, model), kind="gradient")
    assert_near(model(tokens, labels=tokens, num_items_in_batch=torch.tensor(64)).loss, fused.loss * 16 / 64)
    last = model(tokens, labels=tokens, logits_to_keep=1)
    assert_near(last.logits, both.logits[:, -1:])
    assert_near(last.loss, fused.loss)
    assert torch.equal(model.eval()(tokens, labels=tokens).logits, both.logits)
    assert model(tokens, labels=tokens, output_logits=False).logits is None
    model.output_logits = True
    assert torch.equal(model.train()(tokens, labels=tokens).logits, both.logits)


@everywhere
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_runs_each_block_again_for_the_same_gradients(target, use_reentrant):
    model, calls = make_model(target).train(), []
    batch = padded([random_tokens(target, 7), random_tokens(target, 4)], "left")
    wanted = gradient_of(model(**batch, labels=batch["input_ids"]).loss, model)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.backbone.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    model(**batch, labels=batch["input_ids"]).loss.backward()
    assert len(calls) == 2
    assert_near(torch.cat([x.grad.flatten().float() for x in model.parameters()]), wanted, target.dtype, "gradient")
    with pytest.raises(ValueError, match="advance the cache twice"):
        model(**batch, use_cache=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_runs_its_own_modules(duplicate):
    model, tokens = make_model(), random_tokens(CPU, 1, 5)
    wanted, other = model(tokens).logits, duplicate(model)
    model.set_input_embeddings(torch.nn.Embedding(56, 16))
    assert torch.equal(other(tokens).logits, wanted) and not torch.equal(model(tokens).logits, wanted)


def test_it_compiles_into_one_graph():
    model, tokens = make_model().train(), random_tokens(CPU, 2, 8)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_near(compiled(tokens, labels=tokens).loss, model(tokens, labels=tokens).loss)


def test_what_cannot_be_honoured_is_refused():
    model, tokens = make_model(), random_tokens(CPU, 2, 5)
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens, output_attentions=True)
    with pytest.raises(TypeError, match="token_type_ids"):
        model(tokens, token_type_ids=tokens)
    with pytest.raises(TypeError, match="expected a Mamba3Cache, got DynamicCache"):
        model(tokens, past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="has no head"):
        model.base_model(tokens, labels=tokens)
    with pytest.raises(ValueError, match="expected input_ids"):
        model(tokens[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_classifier_scores_each_rows_last_token(side):
    model = make_model(cls=hf.Mamba3ForSequenceClassification, num_labels=3, pad_token_id=0)
    documents, labels = [random_tokens(CPU, size).clamp_min(1) for size in (6, 2, 4)], torch.tensor([2, 0, 1])
    wanted = torch.cat([model.score(model.base_model(x[None]).last_hidden_state[:, -1]) for x in documents])
    batch = padded(documents, side)
    out = model(**batch, labels=labels)
    assert_near(out.logits, wanted)
    assert_near(out.loss, F.cross_entropy(wanted, labels))
    assert_near(model(batch["input_ids"]).logits, wanted)
    assert_near(model(inputs_embeds=model.get_input_embeddings()(documents[0][None])).logits, wanted[:1])
