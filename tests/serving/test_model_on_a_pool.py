"""`Mamba3LM.prefill`, `step` and `advance` against the model's forward."""

import math

import pytest
import torch
from support import (
    BOUNDS,
    CPU,
    HOPPER,
    PORTABLE,
    assert_equal,
    capture,
    compile_counting_graphs,
    error,
    m3,
    on,
    siso_and_mimo,
)
from support.model import make_model, random_tokens


def indices(target, *values):
    return torch.tensor(values, device=target.device)


def poisoned_cache(model, rows, **options):
    cache = model.allocate_inference_cache(rows, **options)
    for state in cache.values():
        for part in state:
            part.fill_(math.nan)
    return cache


def bits(cache):
    return {
        (index, name): part.view(torch.uint8).clone()
        for index, state in cache.items()
        for name, part in state._asdict().items()
    }


def assert_logits(got, want):
    assert not got.requires_grad and error(got, want) <= BOUNDS["model"][got.dtype].output


@on(CPU, HOPPER, PORTABLE)
@siso_and_mimo
def test_prefill_steps_and_drafts_on_rows_of_a_pool(target, rank):
    model, tokens = make_model(target, rank), random_tokens(target, 2, 80)
    want, cache, slots = model(tokens).logits, poisoned_cache(model, 5), indices(target, 3, 1)
    assert_logits(model.prefill(tokens[:, :70], cache, slots, slots < 0), want[:, 69])
    assert_logits(model.prefill(tokens[:, 70:72], cache, slots), want[:, 71])
    assert_logits(model.step(tokens[:, 72], cache, slots), want[:, 72])
    assert_logits(
        model.step(tokens[:, 73:76], cache, slots, out_slots=indices(target, [0, 2, -1], [-1, -1, 4])), want[:, 73:76]
    )
    packed = torch.cat([tokens[0, 75:79], tokens[1, 76:77]])
    logits = model.step(packed, cache, indices(target, 2, 4), cu_seqlens=indices(target, 0, 4, 5))
    assert_logits(logits, torch.cat([want[0, 75:79], want[1, 76:77]]))


@on(CPU, HOPPER)
@pytest.mark.parametrize("shape", [(-1,), (1, -1)], ids=str)
def test_packed_prompts_with_an_empty_one(target, shape):
    model, tokens = make_model(target), random_tokens(target, 12)
    bounds = indices(target, 0, 7, 7, 12)
    logits = model.prefill(tokens.view(shape), model.allocate_inference_cache(3), cu_seqlens=bounds)
    assert_logits(logits[[0, 2]], torch.cat([model(prompt[None]).logits[:, -1] for prompt in tokens.split(7)]))
    assert not logits[1].any()


def mixed_call(target):
    model, tokens = make_model(target), random_tokens(target, 3, 9)
    cache, want = model.allocate_inference_cache(4), model(tokens).logits
    model.prefill(tokens[:2, :7], cache, indices(target, 2, 0))
    decodes = m3.Decodes(indices(target, 2, 0), tokens=4)
    prompts = m3.Prompts(indices(target, 0, 9), indices(target, 3))
    call = torch.cat([tokens[:2, 7:].flatten(), tokens[2]]), cache, decodes, prompts
    return model, call, (want[:2, 7:].flatten(0, 1), want[2:, -1])


@on(CPU, HOPPER, PORTABLE)
def test_advance_takes_decodes_and_prompts(target):
    model, call, want = mixed_call(target)
    for got, expected in zip(model.advance(*call), want):
        assert_logits(got, expected)


@on(CPU, HOPPER)
def test_compiled(target):
    model, call, want = mixed_call(target)
    for got, expected in zip(compile_counting_graphs(model.advance)[0](*call), want):
        assert_logits(got, expected)


@on(HOPPER)
def test_a_mixed_batch_in_a_graph(target):
    model, (tokens, cache, decodes, prompts), want = mixed_call(target)
    idle = decodes._replace(slots=indices(target, -1, -1)), prompts._replace(slots=indices(target, -1))
    graph, logits = capture(lambda: model.advance(tokens, cache, *idle))
    idle[0].slots.copy_(decodes.slots)
    idle[1].slots.copy_(prompts.slots)
    graph.replay()
    for got, expected in zip(logits, want):
        assert_logits(got, expected)


@on(CPU, HOPPER)
@siso_and_mimo
def test_a_ring_rolls_back_and_is_flushed_before_a_prompt(target, rank):
    model, tokens = make_model(target, rank), random_tokens(target, 1, 20)
    want, cache = model(tokens).logits, model.allocate_inference_cache(2)
    ring, slots = model.allocate_ring(cache, window=4, draft=3), indices(target, 1)
    model.prefill(tokens[:, :5], cache, slots)
    for position in range(0, 10, 2):
        right = slice(5 + position, 7 + position)
        draft = torch.cat([tokens[:, right], random_tokens(target, 1, 1)], 1)
        assert_logits(
            model.step(draft, cache, slots, ring=ring, positions=indices(target, position))[:, :2], want[:, right]
        )
    model.flush(cache, ring, slots, positions=indices(target, 10), out_slots=indices(target, 0))
    assert_logits(model.prefill(tokens[:, 15:], cache, indices(target, 0)), want[:, -1])


@on(CPU, HOPPER)
@pytest.mark.parametrize("shape", [(), (1, 1)], ids=["one_seed", "per_sequence"])
def test_each_layer_rounds_with_noise_of_its_own(target, shape):
    model = make_model(target)
    first, second = (block.mixer for block in model.backbone.layers)
    second.load_state_dict(first.state_dict())
    u = torch.randn(1, 1, first.d_model, device=target.device, dtype=target.dtype)
    for layer in (first, second):
        layer.register_forward_pre_hook(lambda *_: u)

    def states(seed):
        cache = model.allocate_inference_cache(1, ssm_dtype=torch.bfloat16)
        model.step(indices(target, 1), cache, seed=None if seed is None else indices(target, seed).view(shape))
        return cache[0].ssm, cache[1].ssm

    assert torch.equal(*states(None))
    assert not torch.equal(*states(3))
    assert not torch.equal(states(3)[1], states(4)[0])
    assert torch.equal(states(3)[1], states(3)[1])


@on(CPU, HOPPER)
def test_mistakes_are_named_and_leave_the_cache_alone(target):
    model, tokens = make_model(target), random_tokens(target, 2, 17)
    cache, two = model.allocate_inference_cache(3), indices(target, 0, 1)
    before = bits(cache)
    for message, call in {
        "cache: expected a dictionary": lambda: model.step(tokens[:, 0], cache[0], two),
        "each of the 2 layers": lambda: model.step(tokens[:, 0], {0: cache[0]}, two),
        "each entry to be a State": lambda: model.step(tokens[:, 0], {**cache, 1: None}, two),
        "equally many rows": lambda: model.step(tokens[:, 0], {**cache, 1: [part[:2] for part in cache[1]]}, two),
        "two layers have the same": lambda: model.step(tokens[:, 0], dict.fromkeys(cache, cache[0]), two),
        "ring: expected a dictionary": lambda: model.step(tokens[:, 0], cache, two, ring=m3.allocate_ring(cache[0])),
        "for each layer, got None": lambda: model.flush(cache, None, two, positions=two),
        "expected 2 rows, one per sequence, or `slots`": lambda: model.step(tokens[:, 0], cache),
        "input_ids: expected at most 16": lambda: model.step(tokens, cache, two),
        "input_ids: expected dtype": lambda: model.step(tokens[:, 0].float(), cache, two),
        "input_ids: expected a tensor": lambda: model.prefill([[1, 2]], cache, two),
        "input_ids: expected device": lambda: model.prefill(tokens.to("meta"), cache, two),
        r"or \(T,\) with `cu_seqlens`": lambda: model.prefill(tokens[0], cache, two),
        "at least one token": lambda: model.prefill(tokens[:, :0], cache, two),
        "a batch size B of 1": lambda: model.prefill(tokens, cache, two, cu_seqlens=two),
        "seed: expected dtype": lambda: model.step(tokens[:, 0], cache, two, seed=two.float()),
        r"input_ids: expected shape \(T\)": lambda: model.advance(tokens, cache, m3.Decodes(two)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
        assert_equal(bits(cache), before)


def test_under_autocast_with_a_wrapped_layer():
    model, tokens = make_model(CPU), random_tokens(CPU, 1, 4)
    want, cache, block = model(tokens).logits, model.allocate_inference_cache(1), model.backbone.layers[0]
    block.mixer = torch.compile(block.mixer, backend="eager")
    ring = model.allocate_ring(cache, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), torch.compiler.set_stance("force_eager"):
        model.prefill(tokens[:, :3], cache)
        assert_logits(model.step(tokens[:, 3], cache, ring=ring, positions=indices(CPU, 0)), want[:, 3])


def test_other_layers_are_refused():
    model = make_model(CPU, attn_layer_idx=[1], attn_cfg={"num_heads": 2, "causal": True})
    with pytest.raises(ValueError, match="only Mamba3 layers, and the model has MHA"):
        model.prefill(random_tokens(CPU, 1, 3), model.allocate_inference_cache(1, 8))
