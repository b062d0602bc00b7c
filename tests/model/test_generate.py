from unittest import mock

import pytest
import torch
from support import CPU, HOPPER, KERNELS, error, on, siso_and_mimo
from support.model import VOCAB, make_model, random_tokens

WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}


@pytest.mark.kernels_ci
@on(CPU, *KERNELS)
@siso_and_mimo
def test_each_prompt_continues_as_if_alone(target, rank):
    model = make_model(target, rank)
    prompts = [random_tokens(target, length) for length in (70, 1, 13)]
    sequences, scores = model.generate(prompts, max_new_tokens=6, **WITH_SCORES)
    for prompt, sequence, logits in zip(prompts, sequences, torch.stack(scores, 1)):
        assert torch.equal(sequence, torch.cat([prompt, logits.argmax(1)]))
        wanted = model(sequence[None]).logits[0, len(prompt) - 1 : -1, :VOCAB]
        assert error(logits, wanted) < (2e-2 if target.dtype == torch.bfloat16 else 1e-4)


def test_forms_of_prompts_and_limits():
    model, prompts = make_model(CPU), random_tokens(CPU, 2, 5)
    whole = model.generate(prompts, 9)
    assert whole.shape == (2, 9) and torch.equal(whole[:, :5], prompts)
    assert torch.equal(torch.stack(model.generate(prompts.tolist(), max_new_tokens=4)), whole)
    assert torch.equal(model.generate(prompts.int(), max_new_tokens=0), prompts)
    assert [len(row) for row in model.generate([prompts[0], prompts[1, :2]], max_length=5)] == [5, 5]
    assert model.generate(prompts, 9, return_dict_in_generate=True).scores is None


@on(CPU, HOPPER)
def test_rows_end_on_their_own(target):
    model, prompts = make_model(target), random_tokens(target, 3, 4)
    free = model.generate(prompts, max_new_tokens=12)[:, 4:].tolist()
    ends = [free[0][1], free[1][4], free[2][2]]
    cut = [row[: 1 + min(i for i, token in enumerate(row) if token in ends)] for row in free]
    longest = max(map(len, cut))
    assert min(map(len, cut)) < longest

    streamer = mock.Mock()
    padded, scores = model.generate(prompts, 1000, eos_token_id=ends, **WITH_SCORES)
    assert padded[:, 4:].tolist() == [row + row[-1:] * (longest - len(row)) for row in cut]
    assert len(scores) == longest
    listed = model.generate(list(prompts), 1000, eos_token_id=ends, streamer=streamer)
    assert [row[4:].tolist() for row in listed] == cut
    assert torch.equal(torch.cat([call.args[0] for call in streamer.put.call_args_list], 1), padded.cpu())
    streamer.end.assert_called_once()


def with_fixed_odds(target, odds):
    """A model whose next token has these odds whatever came before. The padding would win, if it could be drawn."""
    model = make_model(target, n_layer=1, vocab_size=len(odds))
    fixed = torch.tensor(odds + [100] * (8 - len(odds)), device=target.device).log()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: fixed.expand_as(logits))
    return model


@on(CPU, HOPPER)
@pytest.mark.parametrize(
    "settings, wanted",
    [
        ({}, [0, 1, 0, 0]),
        ({"top_k": 0}, [2, 4, 1, 3]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_k": 0, "temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 0, "temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 0, "temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_k": 0, "top_p": 0.5}, [0, 4, 0, 3]),
        ({"top_k": 0, "top_p": 1e-6}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"top_k": 0, "min_p": 0.4}, [2, 4, 0, 3]),
        ({"top_k": 0, "repetition_penalty": 2.0}, [2, 2, 1, 3]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(target, settings, wanted):
    prompts = torch.ones(2000, 1, dtype=torch.int64, device=target.device)
    drawn = with_fixed_odds(target, [2, 4, 1, 3]).generate(prompts, 2, cg=False, **settings)[:, 1]
    found, wanted = drawn.bincount(minlength=4).cpu() / len(drawn), torch.tensor(wanted) / sum(wanted)
    assert torch.equal(found > 0, wanted > 0)
    assert (found - wanted).abs().max() < 0.04


def test_penalty_covers_new_tokens():
    drawn = with_fixed_odds(CPU, [2, 4, 1.5, 3]).generate([[1]], max_new_tokens=3, repetition_penalty=10.0)
    assert drawn[0].tolist() == [1, 3, 0, 2]


@on(CPU, HOPPER)
def test_generator_repeats_a_sample(target):
    model, prompts = make_model(target), random_tokens(target, 2, 3)
    first, second, other = (
        model.generate(prompts, 10, top_k=0, generator=torch.Generator(target.device).manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, second) and not torch.equal(first, other)


@pytest.mark.parametrize(
    "prompts, settings, message",
    [
        ([[1], []], {}, r"input_ids\[1\]"),
        ([], {}, "at least one prompt"),
        (["text"], {}, "token ids"),
        ([[1.5]], {}, "dtype"),
        (torch.tensor([1, 2]), {}, r"\(B, S\)"),
        ([[1, 56]], {}, "from 0 to 55, got 56"),
        ([[-1]], {}, "got -1"),
        ([[1] * 6], {}, "max_length"),
        ([[1]], {"max_new_tokens": 3}, "exactly one"),
        ([[1]], {"top_k": -1}, "top_k"),
        ([[1]], {"top_p": 1.5}, "top_p"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty"),
        ([[1]], {"eos_token_id": VOCAB}, "eos_token_id"),
        ([[1]], {"vocab_size": 57}, "vocab_size"),
        ([[1], [1, 2]], {"streamer": object()}, "streamer"),
    ],
)
def test_mistake_is_named(prompts, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(CPU, n_layer=1).generate(prompts, 5, **settings)
