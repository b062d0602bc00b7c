"""The modules against transformers' own PyTorch code, with the same weights."""

import pytest
import torch
from support import m3
from support.modules import WIDTH, assert_near, everywhere, make_mixer, random_input

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 56, "hidden_size": WIDTH, "num_hidden_layers": 2, "tie_word_embeddings": False}
MODELS = {
    "Mamba": ({"state_size": 8}, {"d_state": 8}),
    "Mamba2": (
        {"state_size": 16, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        {"layer": "Mamba2", "d_state": 16, "headdim": 16},
    ),
}


@everywhere
@pytest.mark.parametrize("kind", MODELS)
def test_a_language_model_scores_and_learns_as_theirs(device, dtype, kind):
    their_settings, ssm_cfg = MODELS[kind]
    ours = m3.MambaLMHeadModel(m3.MambaConfig(WIDTH, 0, 2, 56, ssm_cfg, tie_embeddings=False), None, device, dtype)
    theirs = getattr(transformers, f"{kind}ForCausalLM")(
        getattr(transformers, f"{kind}Config")(**SIZES, **their_settings)
    )
    names = [name.replace("embedding.", "embeddings.") for name in ours.state_dict()]
    theirs.load_state_dict(dict(zip(names, ours.state_dict().values())))
    tokens = torch.randint(56, (2, 21))
    found = ours(tokens.to(device), labels=tokens.to(device), output_logits=True)
    wanted = theirs(tokens, labels=tokens, use_cache=False)
    assert_near({"logits": (found.logits, wanted.logits), "loss": (found.loss, wanted.loss)}, dtype, subject="model")
    gradients = (
        torch.autograd.grad(found.loss, list(ours.parameters())),
        torch.autograd.grad(wanted.loss, [theirs.get_parameter(name) for name in names]),
    )
    assert_near({"all": [torch.cat([x.flatten() for x in each]) for each in gradients]}, dtype, "gradient", "model")


@everywhere
def test_attention_is_llamas(device, dtype):
    ours = make_mixer("mha", device, dtype, d_conv=0, rotary_emb_dim=16, qkv_proj_bias=False, out_proj_bias=False)
    config = transformers.LlamaConfig(**SIZES, intermediate_size=8, num_attention_heads=4, num_key_value_heads=2)
    llama = transformers.LlamaModel._from_config(config, attn_implementation="eager")
    theirs, weights = llama.layers[0].self_attn, [*ours.in_proj.weight.split([64, 32, 32]), ours.out_proj.weight]
    theirs.load_state_dict({f"{name}_proj.weight": weight for name, weight in zip("qkvo", weights)})
    u = random_input(ours, 2, 30)
    x, mask = u.float().cpu(), torch.full((1, 1, 30, 30), -torch.inf).triu(1)
    wanted = theirs(x, position_embeddings=llama.rotary_emb(x, torch.arange(30)[None]), attention_mask=mask)[0]
    assert_near({"y": (ours(u), wanted)}, dtype)
