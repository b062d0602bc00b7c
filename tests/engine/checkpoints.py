"""Small models to serve, and what `Mamba3LM` says of an engine's answers."""

import torch
from engines import DEVICE
from support import CPU, HOPPER, m3
from support.integration import assert_near, hf
from support.model import make_config

TARGET = CPU if DEVICE == "cpu" else HOPPER
VOCAB = 13  # padded to 16. With so few tokens, n-gram drafts are often right and often wrong


def make_model(rank, layer=None, target=TARGET, **changes):
    """No two heads are alike, and the state weighs enough that a wrong one shows in the logits."""
    config = make_config(target, rank, **{"vocab_size": VOCAB, "tie_embeddings": False, **changes})
    config["ssm_cfg"].update({"dt_min": 0.02, "dt_max": 0.3, **(layer or {})})
    model = m3.Mamba3LM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not name.endswith(("proj.weight", "fc1.weight", "fc2.weight", "dt_bias")):
                weight.mul_(1 + torch.randn_like(weight) / 3)
        model.lm_head.weight.normal_(std=2 / config["d_model"] ** 0.5)
        for weight in model.parameters():
            weight.copy_(weight.to(target.dtype))
    return model.requires_grad_(False)


def as_transformers(model):
    twin = hf.Mamba3ForCausalLM(hf.Mamba3Config(**vars(model.config)))
    twin.load_state_dict(model.state_dict())
    return twin


def random_prompts(*lengths):
    return [torch.randint(VOCAB, (length,)).tolist() for length in lengths]


def logprobs_after(model, prompt, tokens):
    """(tokens, VOCAB): the distribution that each token was drawn from."""
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :, :VOCAB]
    return logits.log_softmax(-1)


def check_answers(model, answers, new_tokens, dtype=TARGET.dtype):
    """The model is float32, on the CPU. In a narrower `dtype`, the engine may break a near tie the other way."""
    assert answers
    for answer in answers:
        prompt, tokens, logprobs = answer["prompt"], answer["tokens"], torch.tensor(answer["logprobs"])
        assert len(tokens) == new_tokens
        assert_near(logprobs, logprobs_after(model, prompt, tokens), dtype)
        assert torch.equal(logprobs[range(new_tokens), tokens], logprobs.amax(1))
        if dtype == torch.float32:
            assert (
                tokens == model.generate(torch.tensor([prompt]), max_new_tokens=new_tokens)[0, len(prompt) :].tolist()
            )
