"""`labels`, `attention_mask`, `inputs_embeds` and the hidden states."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import BOUNDS, CPU, HOPPER, assert_equal, compile_counting_graphs, error, m3, on
from support.model import make_model, random_tokens

both = on(CPU, HOPPER)


def results(model, loss):
    leaves = {name: x for name, x in model.named_parameters() if x.requires_grad}
    return {"loss": loss.detach(), **dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()))))}


def loss_apart(model, documents):
    """Each document on its own, through its logits."""
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
    return F.cross_entropy(logits.float(), torch.cat([ids[1:] for ids in documents]))


def assert_near(got, want, dtype):
    assert got.keys() == want.keys()
    assert {name for name in got if not error(got[name], want[name]) < BOUNDS["model"][dtype].gradient} == set()


def freeze(model):
    model.lm_head.weight.requires_grad_(False)


def hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 3 * logits.tanh())


def adapt(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)


@both
@pytest.mark.parametrize("change", [None, "tie", freeze, hook, adapt])
def test_the_loss_is_that_of_the_logits(target, change):
    model, ids = make_model(target, tie_embeddings=change == "tie"), random_tokens(target, 3, 40)
    if callable(change):
        change(model)
    out = model(ids, labels=ids)
    assert out.logits is None
    assert_near(results(model, out.loss), results(model, loss_apart(model, ids)), target.dtype)


@both
def test_autocast_and_accumulation_repeat_bitwise(target):
    model, ids = make_model(target, tie_embeddings=True).float(), random_tokens(target, 4, 40)
    labels = torch.where(torch.arange(40, device=ids.device) > 30 * torch.rand(4, 1, device=ids.device), ids, -100)
    count = (labels[:, 1:] != -100).sum()

    def accumulated():
        with torch.autocast(target.device, torch.bfloat16):
            halves = zip(ids.chunk(2), labels.chunk(2), (count, int(count)))
            return results(model, sum(model(x, labels=y, num_items_in_batch=n).loss for x, y, n in halves))

    with torch.autocast(target.device, torch.bfloat16):
        whole = F.cross_entropy(model(ids).logits.float()[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    assert_near(accumulated(), results(model, whole), torch.bfloat16)
    assert_equal(accumulated(), accumulated())


@both
@pytest.mark.parametrize("marks", ["seq_idx", "cu_seqlens", "position_ids"])
@pytest.mark.parametrize("compiled", [False, True])
def test_no_token_predicts_across_documents(target, marks, compiled):
    model, ids, lengths = make_model(target, n_layer=1), random_tokens(target, 1, 60), torch.tensor([25, 1, 34])
    given = {
        "seq_idx": torch.arange(3).repeat_interleave(lengths)[None],
        "cu_seqlens": F.pad(lengths.cumsum(0), (1, 0)),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
    }
    run = compile_counting_graphs(model)[0] if compiled else model
    loss = run(ids, labels=ids, **{marks: given[marks].to(ids.device)}).loss
    assert_near(results(model, loss), results(model, loss_apart(model, ids[0].split(lengths.tolist()))), target.dtype)


def test_documents_are_found_once_for_all_layers():
    model, ids = make_model(CPU, n_layer=3), random_tokens(CPU, 2, 8)
    with mock.patch.object(m3._core.documents, "Documents", wraps=m3._core.documents.Documents) as found:
        model(ids, seq_idx=ids // 25)
    assert found.call_count == 1


def masks(target):
    """Padding on the left, on the right, inside, nowhere and everywhere."""
    place = torch.arange(30, device=target.device)
    return torch.stack([place >= 7, place < 19, place % 4 != 1, place >= 0, place < 0])


@both
@pytest.mark.parametrize("compiled", [False, True])
def test_padding_changes_no_other_token(target, compiled):
    model, mask = make_model(target), masks(target)
    ids = torch.where(mask, random_tokens(target, *mask.shape), -1)
    documents = [row[kept] for row, kept in zip(ids[:-1], mask)]
    run = compile_counting_graphs(model)[0] if compiled else model
    out = run(ids, attention_mask=mask.long(), labels=ids, output_logits=True)
    want = torch.cat([model(row[None]).logits[0] for row in documents])
    assert error(out.logits[mask], want) < BOUNDS["model"][target.dtype].output
    assert_near(results(model, out.loss), results(model, loss_apart(model, documents)), target.dtype)


def test_padding_beside_packed_documents():
    model, ids = make_model(CPU), random_tokens(CPU, 1, 12)
    mask = torch.tensor([[0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0]])
    want = loss_apart(model, [ids[0, 1:4], ids[0, 5:10]])
    positions = torch.tensor([[1, 0, 1, 2, 1, 0, 1, 2, 3, 4, 0, 0]])
    for marks in ({"cu_seqlens": torch.tensor([0, 4, 12])}, {"position_ids": positions}):
        torch.testing.assert_close(model(ids, attention_mask=mask, labels=ids, **marks).loss, want)


@both
@torch.no_grad()
def test_padding_leaves_the_cache_alone(target):
    model, mask = make_model(target), masks(target)
    ids, cache = random_tokens(target, *mask.shape), SimpleNamespace(key_value_memory_dict={})
    logits = []
    for start, end in ((0, 10), (10, 11), (11, 30)):
        cache.seqlen_offset = start
        logits.append(model(ids[:, start:end], inference_params=cache, attention_mask=mask[:, :end]).logits)
    want = model(ids, attention_mask=mask).logits
    assert error(torch.cat(logits, 1)[mask], want[mask]) < BOUNDS["model"][target.dtype].output


@both
def test_embeddings_in_and_hidden_states_out(target):
    model, mask = make_model(target), masks(target)
    ids = random_tokens(target, *mask.shape)
    embeds = torch.where(mask[..., None], model.backbone.embedding(ids), torch.nan)
    out = model(inputs_embeds=embeds, attention_mask=mask, output_hidden_states=True)
    assert torch.equal(out.logits[mask], model(ids, attention_mask=mask).logits[mask]) and out.loss is None
    assert len(out.hidden_states) == 3 and torch.equal(out.hidden_states[0][mask], embeds[mask])
    assert torch.equal(model.lm_head(out.hidden_states[-1]), out.logits)
    branch, stream = model.backbone.layers[0](embeds[3:4], None)
    assert error(out.hidden_states[1][3:4], branch + stream) < BOUNDS["model"][target.dtype].output
    bare = model(ids, attention_mask=mask, output_logits=False)
    assert bare.logits is None and torch.equal(bare.last_hidden_state[mask], out.last_hidden_state[mask])
    assert all(x.isfinite().all() for x in results(model, out.logits.sum()).values())


def test_the_backbone_takes_either_ids_or_embeddings():
    backbone, ids = make_model(CPU, n_layer=1).backbone, random_tokens(CPU, 1, 4)
    assert torch.equal(backbone(inputs_embeds=backbone.embedding(ids)), backbone(ids))
    with pytest.raises(ValueError, match="exactly one"):
        backbone(ids, inputs_embeds=backbone.embedding(ids))


def test_torch_func_is_told_of_the_loss_that_it_can_differentiate():
    model, ids = make_model(CPU, n_layer=1), random_tokens(CPU, 1, 4)

    def gradients(**keywords):
        return torch.func.grad(
            lambda weights: torch.func.functional_call(model, weights, ids, {"labels": ids, **keywords}).loss
        )(dict(model.named_parameters()))

    with pytest.raises(RuntimeError, match=r"mamba3: .* output_logits=True"):
        gradients()
    want = results(model, model(ids, labels=ids).loss)
    assert_near({"loss": want["loss"], **gradients(output_logits=True)}, want, CPU.dtype)


def test_without_labels_the_result_has_one_field():
    (logits,) = make_model(CPU)(random_tokens(CPU, 1, 4), attention_mask=torch.ones(1, 4), num_last_tokens=1)
    assert logits.shape[:2] == (1, 1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"labels": torch.ones(1, 4)}, "labels: expected dtype"),
        ({"labels": torch.ones(1, 3).long()}, "labels: expected shape"),
        ({"labels": torch.ones(1, 4).long(), "num_last_tokens": 1}, "num_last_tokens: .* output_logits"),
        ({"num_items_in_batch": 3}, "num_items_in_batch: .* labels"),
        ({"labels": torch.ones(1, 4).long(), "num_items_in_batch": -3}, "num_items_in_batch: .* at least 0"),
        ({"labels": torch.ones(1, 4).long(), "num_items_in_batch": torch.ones(2)}, "num_items_in_batch: .* one number"),
        ({"attention_mask": torch.ones(1, 5)}, "attention_mask: expected shape"),
        ({"inputs_embeds": torch.ones(1, 4, 16)}, "exactly one"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 4, 15)}, "inputs_embeds: expected shape"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(CPU, n_layer=1)(**{"input_ids": random_tokens(CPU, 1, 4), **keywords})
