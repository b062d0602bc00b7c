"""Models of transformers, mapped to this package, against their own PyTorch path."""

import sys

import pytest
import torch
from kernels import get_local_kernel
from support import TOLERANCES, VARIANT, error
from support.family import F32, on_both
from support.kernelized import MAMBA2_HYBRIDS, SIZES, both_ways, transformers

CONV, CONV_STEP, STEP = "causal_conv1d_fn", "causal_conv1d_update", "selective_state_update"
MAMBA1 = {"scan": "selective_scan_fn", "combined": "mamba_inner_fn"}
MAMBA2 = {"scan": "mamba_chunk_scan_combined", "combined": "mamba_split_conv1d_scan_combined"}
MODELS = {"Mamba": MAMBA1, "FalconMamba": MAMBA1, "Mamba2": MAMBA2}
HYBRIDS = {"Jamba": MAMBA1, **dict.fromkeys(MAMBA2_HYBRIDS, MAMBA2)}
each_model = pytest.mark.parametrize("kind", MODELS)
each_hybrid = pytest.mark.parametrize("kind", HYBRIDS)


def build(kind, device):
    sizes = {**SIZES[kind], **({"layer_types": ["mamba", "attention"]} if kind == "GraniteMoeHybrid" else {})}
    config = getattr(transformers, f"{kind}Config")(vocab_size=97, hidden_size=32, **sizes)
    config.eos_token_id = None
    models = both_ways(getattr(transformers, f"{kind}ForCausalLM")(config), device)
    for model in models:
        model.generation_config.eos_token_id = None
    return models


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
    ids, names = tokens(2, 21, device), MODELS[kind]
    want_logits, want = logits_and_gradients(theirs, ids)
    assert not calls
    logits, got = logits_and_gradients(ours, ids)
    # Falcon-Mamba has no combined function in later releases.
    is_combined = training and (kind == "Mamba2" or hasattr(sys.modules[type(ours).__module__], names["combined"]))
    assert [name for name in calls if name in names.values()][:1] == [names["combined" if is_combined else "scan"]]
    assert calls.count(CONV) >= 2  # the backward of a combined function may convolve again
    assert error(logits, want_logits) < TOLERANCES[F32].output
    errors = {name: error(got[name], want[name]) for name in want}
    assert max(errors.values()) < TOLERANCES[F32].gradient, errors


@on_both
@each_hybrid
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_logits_and_gradients_of_hybrids(calls, device, kind, training):
    theirs, ours = (model.train(training) for model in build(kind, device))
    ids = tokens(2, 21, device)
    want_logits, want = logits_and_gradients(theirs, ids)
    assert not calls
    logits, got = logits_and_gradients(ours, ids)
    assert CONV in calls and set(HYBRIDS[kind].values()) & set(calls)
    assert error(logits, want_logits) < TOLERANCES[F32].output
    errors = {name: error(got[name], want[name]) for name in want}
    assert max(errors.values()) < TOLERANCES[F32].gradient, errors


@on_both
@pytest.mark.parametrize("kind", [*MODELS, *HYBRIDS])
def test_greedy_generation_from_padded_prompts(calls, device, kind):
    mixers, scan = 1 if kind in HYBRIDS and kind != "Zamba2" else 2, {**MODELS, **HYBRIDS}[kind]["scan"]
    theirs, ours = (model.eval() for model in build(kind, device))
    ids = tokens(2, 9, device)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    settings = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    want = theirs.generate(ids, attention_mask=mask, **settings)
    assert not calls
    got = ours.generate(ids, attention_mask=mask, **settings)
    assert calls == mixers * [CONV, scan] + mixers * 11 * [CONV_STEP, STEP]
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
    assert set(MODELS[kind].values()) & set(calls)
    assert error(ours[0], exact) < 2 * error(theirs[0], exact)
    assert all(gradient.isfinite().all() for gradient in ours[1].values())
