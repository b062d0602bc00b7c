"""The activation of A travels with the weights, and a guess about it is never silent."""

import contextlib
import copy
import io
import json
import sys
import types
import warnings

import pytest
import torch
from support import CPU, compile_counting_graphs, m3
from support.model import make_config, make_model, random_tokens
from torch import nn

UNKNOWN = r"do not record the activation of A.*2\.3\.2\.post1"


@contextlib.contextmanager
def warns_once(message):
    with pytest.warns(UserWarning, match=message) as caught:
        yield
    assert len([each for each in caught if "mamba3:" in str(each.message)]) == 1


pytestmark = pytest.mark.filterwarnings("error:mamba3")


def mixers(model):
    return [block.mixer for block in model.backbone.layers]


def activations(model):
    return [mixer.A_activation for mixer in mixers(model)]


def model_with(*each):
    model = make_model(CPU)
    for mixer, activation in zip(mixers(model), each):
        mixer.A_activation = activation
    return model


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


each_choice = pytest.mark.parametrize("each", [(), ("softplus", "softplus"), ("heavy_tail", "softplus")], ids=str)


@each_choice
def test_a_state_dict_carries_it_without_a_key(each):
    saved, loaded, tokens = model_with(*each), make_model(CPU), random_tokens(CPU, 1, 9)
    assert list(saved.state_dict()) == [name for name, _ in saved.named_parameters()]
    loaded.load_state_dict(model_with("softplus", "heavy_tail").state_dict())  # which is no choice of the user's
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert activations(loaded) == activations(saved)
    assert torch.equal(loaded(tokens).logits, saved(tokens).logits)


@each_choice
def test_each_file_of_a_folder_carries_it(each, tmp_path):
    saved = model_with(*each)
    saved.save_pretrained(tmp_path)
    config, weights = json.loads((tmp_path / "config.json").read_text()), torch.load(tmp_path / "pytorch_model.bin")
    assert config.keys() == vars(saved.config).keys()  # the official code refuses any other

    torch.save(dict(weights), tmp_path / "pytorch_model.bin")
    assert activations(m3.Mamba3LM.from_pretrained(tmp_path)) == activations(saved)

    del config["ssm_cfg"]["A_activation"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    for state_dict in (weights, nn.ModuleDict({"module": saved}).state_dict()):
        torch.save(state_dict, tmp_path / "pytorch_model.bin")
        assert activations(m3.Mamba3LM.from_pretrained(tmp_path)) == activations(saved)
    assert activations(m3.Mamba3LM.from_pretrained(tmp_path, A_activation="softplus")) == ["softplus"] * 2


def test_weights_of_unknown_origin_warn_until_the_user_chooses(tmp_path):
    model = make_model(CPU)
    official = dict(model.state_dict())
    with warns_once(UNKNOWN):
        model.load_state_dict(official)
    assert activations(model) == ["heavy_tail"] * 2

    model.save_pretrained(tmp_path)  # a guess does not become a record
    with warns_once(UNKNOWN):
        m3.Mamba3LM.from_pretrained(tmp_path)
    with warns_once(UNKNOWN):
        make_model(CPU).load_state_dict(copy.deepcopy(model).state_dict())

    model_with("heavy_tail", "heavy_tail").load_state_dict(official)
    make_model(CPU).load_state_dict({"lm_head.weight": official["lm_head.weight"]}, strict=False)
    m3.Mamba3LM.from_pretrained(tmp_path, A_activation="heavy_tail").save_pretrained(tmp_path)
    m3.Mamba3LM.from_pretrained(tmp_path)


def test_a_choice_wins_over_a_record_with_a_warning():
    layer = m3.Mamba3(32, A_activation="heavy_tail")
    with warns_once("saved with A_activation='softplus', and the layer keeps its 'heavy_tail'"):
        layer.load_state_dict(m3.Mamba3(32, A_activation="softplus").state_dict())
    assert layer.A_activation == "heavy_tail"


@pytest.mark.parametrize("value", ["relu", ["softplus"], ["softplus", 1]], ids=str)
def test_a_bad_record_is_named(value):
    config = make_config(CPU)
    config["ssm_cfg"]["A_activation"] = value
    with pytest.raises(ValueError, match=r"ssm_cfg\.A_activation"):
        m3.Mamba3LM(config)


def kernelized(monkeypatch, has_function, has_attribute):
    """A module as an official release builds it, with our forward."""
    source = types.ModuleType("official_mamba3")
    if has_function:
        source.heavy_tail_activation = None
    monkeypatch.setitem(sys.modules, source.__name__, source)
    module = type("Mamba3", (nn.Module,), {"__module__": source.__name__, "forward": m3.layers.Mamba3.forward})()
    vars(module).update(vars(m3.Mamba3(16, d_state=16, headdim=8)))
    vars(module).pop("A_activation", None)
    if not has_attribute:
        del module.fuse_pregate_headwise_norm
    return module


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_kernelizing_the_softplus_release_warns(monkeypatch, is_compiled):
    module, u = kernelized(monkeypatch, False, False), torch.randn(1, 4, 16)
    with warns_once(r"set A_activation on each such module.*2\.3\.2\.post1"):
        for each in (module, copy.deepcopy(module)):
            (compile_counting_graphs(each)[0] if is_compiled else each)(u)


def test_kernelizing_a_later_release_or_after_a_choice_does_not_warn(monkeypatch):
    for has_function, has_attribute, choice in ((True, True, None), (True, False, None), (False, False, "softplus")):
        module = kernelized(monkeypatch, has_function, has_attribute)
        if choice is not None:
            module.A_activation = choice
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module(torch.randn(1, 4, 16))
        assert not caught
