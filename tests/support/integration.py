"""Small transformers models. Import this after `importorskip("transformers")`."""

import functools

import pytest
import torch
import transformers

from .bounds import is_within
from .comparison import error
from .model import make_config
from .package import m3
from .targets import CPU, HOPPER, on

import mamba3_transformers as hf  # isort: skip  # after .package, which names the build to load

TOKENIZER = "openai-community/gpt2"
HYBRID = {"attn_layer_idx": [1], "attn_cfg": {"num_heads": 2, "causal": True, "d_conv": 3, "rotary_emb_dim": 4}}
TEXTS = [
    "The state is a matrix.",
    "It decays a little at every token, and it turns as well.",
    "Documents stay apart.",
    "A cache holds one state for each layer.",
]

everywhere = on(CPU, HOPPER)
pure_and_hybrid = pytest.mark.parametrize("changes", [{}, HYBRID], ids=["pure", "hybrid"])


def make_model(target=CPU, rank=None, cls=hf.Mamba3ForCausalLM, **changes):
    """In the target's dtype, with an untied head so that the next token depends on the context."""
    config = hf.Mamba3Config(**make_config(target, rank, **{"tie_embeddings": False, **changes}))
    return cls._from_config(config, dtype=target.dtype).to(target.device).eval()


def twin_of(model):
    """The package's own model, with the same weights."""
    twin = m3.Mamba3LM(model.config.official_settings(), device=model.device, dtype=model.dtype)
    twin.load_state_dict(model.state_dict())
    return twin


def assert_near(got, want, dtype=torch.float32, kind="output"):
    found = error(got, want)
    assert is_within(found, "model", dtype, kind, got.device), found


def gradient_of(loss, model):
    return torch.cat([x.flatten().float() for x in torch.autograd.grad(loss, list(model.parameters()))])


def loss_apart(model, documents):
    """The mean loss of documents that the package's model scores one at a time."""
    twin = twin_of(model)
    logits = torch.cat([twin(document[None].to(model.device)).logits[0, :-1] for document in documents])
    targets = torch.cat([document[1:] for document in documents]).to(model.device)
    return torch.nn.functional.cross_entropy(logits.float(), targets)


@functools.cache
def _tokenizer_or_error():
    try:
        return transformers.AutoTokenizer.from_pretrained(TOKENIZER, pad_token="<|endoftext|>")
    except OSError as failure:
        return failure


def public_tokenizer():
    found = _tokenizer_or_error()
    if isinstance(found, OSError):
        pytest.skip(f"the tokenizer of {TOKENIZER} cannot be fetched: {str(found).splitlines()[0]}")
    return found


def model_for(tokenizer, **changes):
    end = tokenizer.eos_token_id
    return make_model(vocab_size=len(tokenizer), eos_token_id=end, pad_token_id=end, **changes)
