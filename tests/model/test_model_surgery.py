"""A model whose parts the user has wrapped or replaced."""

from types import SimpleNamespace

import pytest
import torch
from support import CPU, compile_counting_graphs, m3
from support.model import make_model, random_tokens
from torch import nn


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return self.inner(*arguments, **keywords)


@pytest.mark.parametrize("part", ["backbone", "backbone.layers.0", "backbone.layers.0.mixer"])
def test_a_wrapper_changes_nothing(part):
    model, ids = make_model(CPU, n_layer=1), random_tokens(CPU, 2, 6)
    mixer, want = model.backbone.layers[0].mixer, model(ids, labels=ids).loss
    model.set_submodule(part, Wrapped(model.get_submodule(part)))
    assert torch.equal(model(ids, labels=ids).loss, want)
    if part == "backbone.layers.0":
        torch.testing.assert_close(compile_counting_graphs(model)[0](ids, labels=ids).loss, want)
    mixer.context_group = object()
    with pytest.raises(ValueError, match="across ranks"):  # so the group is found
        model(ids, attention_mask=ids)


def test_all_blocks_removed():
    model, ids = make_model(CPU, n_layer=1), random_tokens(CPU, 2, 6)
    del model.backbone.layers[0]
    want = model.lm_head(m3.rms_norm(model.backbone.embedding(ids), model.backbone.norm_f.weight, eps=1e-5))
    torch.testing.assert_close(model(ids).logits, want)


@pytest.mark.parametrize("part", ["lm_head", "backbone.embedding", "backbone"])
def test_to_empty_with_a_part_that_has_no_weight(part):
    model = make_model(CPU, n_layer=1, tie_embeddings=True)
    model.set_submodule(part, Wrapped(model.get_submodule(part)))
    assert all(x.is_meta for x in model.to_empty(device="meta").parameters())


@pytest.mark.parametrize("own", [3, {"count": 3}, (), torch.ones(2, 3)])
@torch.no_grad()
def test_positions_leave_a_cache_of_another_layout_alone(own):
    model, ids = make_model(CPU, n_layer=1), random_tokens(CPU, 2, 6)
    cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={"own": own})
    model(ids, None, cache)
    cache.seqlen_offset = 6
    torch.testing.assert_close(model(ids, torch.arange(6), cache).logits, model(ids).logits)
    assert not isinstance(own, torch.Tensor) or own.all()


def test_a_reset_keeps_a_classifier_in_the_place_of_a_tied_head():
    model = make_model(CPU, n_layer=1, tie_embeddings=True)
    model.lm_head = nn.Linear(model.config.d_model, 3, bias=False)
    before = model.lm_head.weight.clone()
    model.reset_parameters()
    assert model.lm_head.weight.shape == before.shape and not torch.equal(model.lm_head.weight, before)


def saved_activation(model, folder, *state_dict):
    model.save_pretrained(folder, *state_dict)
    return m3.Mamba3LM.from_pretrained(folder).backbone.layers[0].mixer.A_activation


def test_another_models_weights_are_saved_with_their_own_activation(tmp_path):
    model, other = make_model(CPU, n_layer=1), make_model(CPU, n_layer=1)
    other.backbone.layers[0].mixer.A_activation = "softplus"
    assert saved_activation(model, tmp_path, other.state_dict()) == "softplus"
    model.backbone.layers[0].mixer.A_activation = "heavy_tail"
    assert saved_activation(model, tmp_path, other.state_dict()) == "heavy_tail"


def test_an_activation_set_in_the_configuration_alone_draws_a_warning(tmp_path):
    model = make_model(CPU, n_layer=1)
    model.config.ssm_cfg["A_activation"] = "softplus"
    with pytest.warns(UserWarning, match="not the configuration's 'softplus'"):
        assert saved_activation(model, tmp_path) == "heavy_tail"
