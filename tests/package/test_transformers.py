"""Models of transformers, mapped to this package, against their own PyTorch path."""

import sys

import pytest
import torch
from kernels import get_local_kernel
from support import TOLERANCES, VARIANT, error
from support.family import F32, on_both
from support.kernelized import both_ways, transformers

CONV, CONV_STEP, STEP = "causal_conv1d_fn", "causal_conv1d_update", "selective_state_update"
MAMBA1 = {"scan": "selective_scan_fn", "combined": "mamba_inner_fn"}
MAMBA2 = {"scan": "mamba_chunk_scan_combined", "combined": "mamba_split_conv1d_scan_combined"}
MODELS = {
    "Mamba": (MAMBA1, {"state_size": 8, "use_bias": True}),
    "FalconMamba": (MAMBA1, {"state_size": 8}),
    "Mamba2": (MAMBA2, {"state_size": 16, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8}),
}
each_model = pytest.mark.parametrize("kind", MODELS)


def build(kind, device):
    sizes = MODELS[kind][1]
    config = getattr(transformers, f"{kind}Config")(vocab_size=97, hidden_size=32, num_hidden_layers=2, **sizes)
    config.eos_token_id = None
    return both_ways(getattr(transformers, f"{kind}ForCausalLM")(config), device)


@pytest.fixture
def calls(monkeypatch):
    """The names of this package's functions, in the order in which the layer classes call them."""
    package, seen = get_local_kernel(VARIANT), []
    adapters = sys.modules[package.layers.selective_scan_fn.__module__]

    def record(module, name):
        function = getattr(package, name)
        assert getattr(module, name) is function
        monkeypatch.setattr(module, name, lambda *args, **kwargs: seen.append(name) or function(*args, **kwargs))

    for module in (adapters._combined, adapters._conv, adapters._mamba2, adapters._selective):
        for name in (CONV, CONV_STEP, STEP, *MAMBA1.values(), *MAMBA2.values()):
            if hasattr(module, name):
                record(module, name)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or their convolution is the inexact one
    return seen


def tokens(batch, seqlen, device):
    return torch.randint(97, (batch, seqlen), device=device)


def logits_and_gradients(model, ids, **keywords):
    result = model(ids, labels=ids, use_cache=False, **keywords)
    names, parameters = zip(*model.named_parameters())
    return result.logits, dict(zip(names, torch.autograd.grad(result.loss, parameters)))


@on_both
@each_model
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_logits_and_gradients(calls, device, kind, training):
    theirs, ours = (model.train(training) for model in build(kind, device))
    ids, names = tokens(2, 21, device), MODELS[kind][0]
    want_logits, want = logits_and_gradients(theirs, ids)
    assert not calls
    logits, got = logits_and_gradients(ours, ids)
    # Falcon-Mamba has no combined function in later releases.
    is_combined = training and (kind == "Mamba2" or hasattr(sys.modules[type(ours).__module__], names["combined"]))
    assert calls == 2 * ([names["combined"]] * is_combined + [CONV, names["scan"]])
    assert error(logits, want_logits) < TOLERANCES[F32].output
    errors = {name: error(got[name], want[name]) for name in want}
    assert max(errors.values()) < TOLERANCES[F32].gradient, errors


@on_both
@each_model
def test_greedy_generation_from_padded_prompts(calls, device, kind):
    theirs, ours = (model.eval() for model in build(kind, device))
    ids = tokens(2, 9, device)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    settings = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    want = theirs.generate(ids, attention_mask=mask, **settings)
    assert not calls
    got = ours.generate(ids, attention_mask=mask, **settings)
    assert calls == 2 * [CONV, MODELS[kind][0]["scan"]] + 2 * 11 * [CONV_STEP, STEP]
    assert torch.equal(got.sequences, want.sequences)
    assert error(torch.stack(got.logits), torch.stack(want.logits)) < TOLERANCES[F32].output


@on_both
def test_mamba2_continues_a_cache_by_several_tokens(calls, device):
    theirs, ours = (model.eval() for model in build("Mamba2", device))
    ids = tokens(2, 20, device)
    with torch.no_grad():
        cache = ours(ids[:, :13], use_cache=True).cache_params
        got, want = ours(ids[:, 13:], cache_params=cache, use_cache=True).logits, theirs(ids).logits[:, 13:]
    assert calls.count(MAMBA2["scan"]) == 4
    assert error(got, want) < TOLERANCES[F32].output


@on_both
@each_model
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
def test_bfloat16_is_about_as_close_to_float32_as_their_own_path(calls, device, kind, training, autocast):
    models = [model.train(training) for model in build(kind, device)]
    ids = tokens(4, 21, device)
    exact = models[0](ids, use_cache=False).logits
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        theirs, ours = (logits_and_gradients(model if autocast else model.bfloat16(), ids) for model in models)
    assert MODELS[kind][0]["scan"] in calls
    assert error(ours[0], exact) < 2 * error(theirs[0], exact)
    assert all(gradient.isfinite().all() for gradient in ours[1].values())
