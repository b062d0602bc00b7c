"""Language models of Mamba-1, Mamba-2 or Mamba-3 layers with attention among them, in both classes."""

import copy
import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, m3
from support.model import VOCAB
from support.modules import ATTENTION, MAMBA2, WIDTH, assert_near, everywhere, in_float64

SSM_CFGS = {"Mamba1": {}, "Mamba2": MAMBA2, "Mamba3": MAMBA2}
every_layer = pytest.mark.parametrize("layer", SSM_CFGS)
both_classes = pytest.mark.parametrize("cls", ["Mamba3LM", "MambaLMHeadModel"])


def make_hybrid(layer, device="cpu", dtype=torch.float32, cls="Mamba3LM", **changes):
    sizes = {"d_model": WIDTH, "d_intermediate": 64, "n_layer": 2, "vocab_size": VOCAB, "tie_embeddings": False}
    mixers = {"ssm_cfg": {"layer": layer, **SSM_CFGS[layer]}, "attn_layer_idx": [1], "attn_cfg": ATTENTION}
    return getattr(m3, cls)({**sizes, **mixers, **changes}, device=device, dtype=dtype)


def scores_of(model, prompts, count=4, **settings):
    generated = model.generate(
        prompts, max_new_tokens=count, return_dict_in_generate=True, output_scores=True, **settings
    )
    return generated.sequences, torch.stack(generated.scores, 1)


@everywhere
@every_layer
@pytest.mark.parametrize("marks", ["position_ids", "attention_mask"])
def test_training_on_documents_is_training_on_each(device, dtype, layer, marks):
    model = make_hybrid(layer, device, dtype)
    wide, documents = in_float64(model), [torch.randint(VOCAB, (length,)) for length in (21, 5, 12)]
    if marks == "position_ids":
        tokens = torch.cat(documents)[None]
        given = torch.cat([torch.arange(len(document)) for document in documents])
    else:
        paddings = (0, 3), (19, 0), (6, 6)
        tokens = torch.stack([F.pad(document, padding) for document, padding in zip(documents, paddings)])
        given = torch.stack([F.pad(document >= 0, padding) for document, padding in zip(documents, paddings)])
    loss = model(tokens.to(device), labels=tokens.to(device), **{marks: given.to(device)}).loss
    logits = torch.cat([wide(document[None]).logits[0, :-1] for document in documents])
    wanted = F.cross_entropy(logits, torch.cat([document[1:] for document in documents]))
    assert_near({"loss": (loss, wanted)}, dtype, subject="model")
    gradients = [torch.autograd.grad(x, list(module.parameters())) for x, module in ((loss, model), (wanted, wide))]
    assert_near({"all": [torch.cat([x.flatten() for x in each]) for each in gradients]}, dtype, "gradient", "model")


def test_attention_under_a_mask_costs_what_the_documents_cost():
    model, tokens, lengths = make_hybrid("Mamba2"), torch.randint(VOCAB, (3, 10)), torch.tensor([10, 2, 4])
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        model(tokens, attention_mask=torch.arange(10) < lengths[:, None])
    assert [call.args[1].shape[2] for call in attention.call_args_list] == lengths.tolist()


@everywhere
@every_layer
@both_classes
@pytest.mark.filterwarnings("error:.*without a CUDA graph")
def test_ragged_prompts_generate_what_each_scores_alone(device, dtype, layer, cls):
    model = make_hybrid(layer, device, dtype, cls)
    wide = in_float64(model)
    for lengths in ([9, 1, 20], [3, 3, 3]):  # on a card, the second call replays the first one's graph
        sequences, scores = scores_of(model, [torch.randint(VOCAB, (length,)) for length in lengths], cg=True)
        wanted = torch.stack([wide(sequence[None].cpu()).logits[0, -5:-1] for sequence in sequences])
        assert_near({"scores": (scores, wanted[:, :, : scores.shape[2]])}, dtype, subject="model")


@everywhere
@every_layer
@torch.no_grad()
def test_a_padded_batch_continues_from_its_cache(device, dtype, layer):
    model, tokens = make_hybrid(layer, device, dtype), torch.randint(VOCAB, (2, 10), device=device)
    mask, params = torch.ones_like(tokens), m3.InferenceParams(10, 2)
    mask[1, :4] = 0
    logits = [model(tokens[:, :7], inference_params=params, attention_mask=mask[:, :7]).logits]
    for params.seqlen_offset, known in ((7, mask[:, :8]), (8, None), (9, mask)):
        token = tokens[:, params.seqlen_offset, None]
        logits.append(model(token, inference_params=params, attention_mask=known).logits)
    wanted = in_float64(model)(tokens[1:, 4:].cpu()).logits
    assert_near({"logits": (torch.cat(logits, 1)[1:, 4:], wanted)}, dtype, subject="model")


@every_layer
@torch.no_grad()
def test_position_zero_starts_a_cached_row_afresh(layer):
    model, tokens, params = make_hybrid(layer), torch.randint(VOCAB, (2, 8)), m3.InferenceParams(8, 2)
    model(tokens[:, :5], inference_params=params)
    logits = []
    for params.seqlen_offset in range(5, 8):
        positions = torch.tensor([[params.seqlen_offset], [params.seqlen_offset - 5]])
        logits.append(model(tokens[:, params.seqlen_offset, None], positions, params).logits)
    wanted = torch.cat([model(tokens[:1]).logits[:, 5:], model(tokens[1:, 5:]).logits])
    torch.testing.assert_close(torch.cat(logits, 1), wanted)


@every_layer
@both_classes
def test_a_hybrid_is_saved_and_loaded_by_either_class(layer, cls, tmp_path):
    model, tokens = make_hybrid(layer, cls=cls, rms_norm=False, fused_add_norm=False), torch.randint(VOCAB, (2, 6))
    model.save_pretrained(tmp_path)
    for other in (m3.Mamba3LM, m3.MambaLMHeadModel):
        loaded = other.from_pretrained(tmp_path)
        assert_equal(loaded.state_dict(), model.state_dict())
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_a_hybrid_saves_the_activation_of_each_layer(tmp_path):
    model = make_hybrid("Mamba3", n_layer=3)
    model.backbone.layers[2].mixer.A_activation = "softplus"
    model.save_pretrained(tmp_path)
    blocks = m3.Mamba3LM.from_pretrained(tmp_path).backbone.layers
    assert [blocks[index].mixer.A_activation for index in (0, 2)] == ["heavy_tail", "softplus"]


@pytest.mark.parametrize("layer, settings", [("Mamba1", {"bias": True}), ("Mamba2", {**MAMBA2, "conv_init": 0.01})])
def test_a_hybrid_from_the_meta_device_has_the_constructors_weights(layer, settings):
    ssm_cfg = {"layer": layer, **settings}
    model = copy.deepcopy(make_hybrid(layer, "meta", ssm_cfg=ssm_cfg)).to_empty(device="cpu")
    torch.manual_seed(3)
    model.reset_parameters()
    torch.manual_seed(3)
    assert_equal(model.state_dict(), make_hybrid(layer, ssm_cfg=ssm_cfg).state_dict())
    assert not model.backbone.layers[1].mixer.in_proj.bias.any()


@both_classes
@pytest.mark.parametrize(
    "layer, name, setting, value",
    [
        ("Mamba1", "0.mixer", "activation", None),
        ("Mamba2", "0.mixer", "dt_limit", (0.0, 0.01)),
        ("Mamba2", "0.mixer.norm", "norm_before_gate", True),
        ("Mamba3", "1.mixer", "softmax_scale", 1.0),
        ("Mamba3", "1.mixer.rotary_emb", "base", 50.0),
        ("Mamba3", "1.mlp", "activation", F.gelu),
    ],
)
def test_a_setting_changes_a_hybrids_fingerprint(cls, layer, name, setting, value):
    model, fingerprint = make_hybrid(layer, cls=cls), importlib.import_module(f"{m3.__name__}._model.fingerprint")
    before = fingerprint.fingerprint(model)
    model.generate([[1]], 3)
    assert before is not None and fingerprint.fingerprint(model) == before
    setattr(model.backbone.layers.get_submodule(name), setting, value)
    assert fingerprint.fingerprint(model) != before


def test_a_kept_graph_serves_only_lengths_near_its_own():
    model, decoders = make_hybrid("Mamba3"), importlib.import_module(f"{m3.__name__}._model.decoder")

    def captures(length):
        with (
            mock.patch.object(decoders, "capture") as capture,
            mock.patch.object(torch.cuda, "current_stream", return_value=0),
            decoders.decoder_for(model, 1, length, True) as decoder,
        ):
            assert length <= decoder.key_value_memory_dict[1][0].shape[1] <= max(1.25 * length, length + 255)
        return capture.call_count

    assert [captures(length) for length in (9, 256, 257, 4100, 5000, 9)] == [1, 0, 1, 1, 0, 1]


def test_what_a_hybrid_cannot_do_is_named():
    with pytest.raises(ValueError, match=r"^max_seqlen: "):
        make_hybrid("Mamba3").allocate_inference_cache(2)
    with pytest.raises(ValueError, match="only this rank's slice: MHA"):
        m3.set_context_group(make_hybrid("Mamba3"), mock.Mock(torch.distributed.ProcessGroup))
    with pytest.raises(ValueError, match=r"^path: "):
        m3.Mamba3LM(make_hybrid("Mamba2").config, path="torch")
    with pytest.warns(UserWarning, match=r"attn_cfg.causal is false by default"):
        make_hybrid("Mamba3", attn_cfg={"num_heads": 2})
