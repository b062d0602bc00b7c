"""`MambaLMHeadModel`, and the official helpers of generation on it and on a model of the user's."""

import dataclasses
import importlib
import math
import re
from types import SimpleNamespace

import pytest
import torch
from support import assert_equal, m3
from support.model import VOCAB
from support.modules import ATTENTION, MAMBA2, WIDTH
from torch import nn

generation = importlib.import_module(f"{m3.__name__}._model.official_generation")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
no_failed_capture = pytest.mark.filterwarnings("error:.*without a CUDA graph")


def make_config(**changes):
    return m3.MambaConfig(**{"d_model": WIDTH, "n_layer": 2, "vocab_size": VOCAB, "tie_embeddings": False, **changes})


class UsersModel(nn.Module, generation.GenerationMixin):
    """With no backbone or configuration, and with positions of its own."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = (
            nn.Embedding(VOCAB, WIDTH),
            nn.Embedding(32, WIDTH),
            nn.Linear(WIDTH, VOCAB),
        )
        self.mixers = nn.ModuleList([m3.Mamba2(WIDTH, **MAMBA2, layer_idx=0), m3.MHA(WIDTH, **ATTENTION, layer_idx=1)])

    def allocate_inference_cache(self, batch_size, max_seqlen, dtype=None):
        return {mixer.layer_idx: mixer.allocate_inference_cache(batch_size, max_seqlen, dtype) for mixer in self.mixers}

    def forward(self, input_ids, position_ids=None, inference_params=None, num_last_tokens=0):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device) if position_ids is None else position_ids
        x = self.tokens(input_ids) + self.positions(positions)
        for mixer in self.mixers:
            x = x + mixer(x, inference_params=inference_params)
        return SimpleNamespace(logits=self.head(x[:, -num_last_tokens:]))


class Subclass(m3.MambaLMHeadModel):
    def __init__(self, config, sign=-1.0, **keywords):
        super().__init__(config, **keywords)
        self.register_buffer("sign", torch.tensor(sign), persistent=False)

    def forward(self, *arguments, **keywords):
        return SimpleNamespace(logits=self.sign * super().forward(*arguments, **keywords).logits)


MODELS = {
    "official": lambda: m3.MambaLMHeadModel(make_config(attn_layer_idx=[0], attn_cfg=ATTENTION)),
    "subclass": lambda: Subclass(make_config()),
    "user's": UsersModel,
}
every_model = pytest.mark.parametrize("kind", MODELS)


def test_the_defaults_are_the_official_ones():
    @dataclasses.dataclass
    class Extended(m3.MambaConfig):
        dropout: float = 0.1

    config = Extended(d_model=16, n_layer=1, vocab_size=VOCAB)
    model = m3.MambaLMHeadModel(config)
    block = model.backbone.layers[0]
    assert model.config is config and config.ssm_cfg == {}
    assert (type(block), type(block.mixer), type(block.norm), block.layer_idx) == (m3.Block, m3.Mamba, m3.RMSNorm, 0)
    assert type(m3.Mamba3LM(make_config()).backbone.layers[0].mixer) is m3.Mamba3


@pytest.mark.parametrize(
    "ssm_cfg, total",
    [({}, 9268.592), ({"layer": "Mamba2", "headdim": 16}, 6547.403), ({"layer": "Mamba3", "headdim": 16}, 8402.028)],
)
def test_a_seed_gives_the_official_weights(ssm_cfg, total):
    """The sums of the magnitudes are those of state-spaces/mamba at e9594ce."""
    torch.manual_seed(3)
    config = m3.MambaConfig(32, 64, 3, 50, ssm_cfg, [1], {"num_heads": 4, "causal": True, "d_conv": 4})
    weights = m3.MambaLMHeadModel(config).state_dict().values()
    assert sum(weight.double().abs().sum().item() for weight in weights) == pytest.approx(total, abs=2e-3)


def test_a_folder_that_names_no_layer_is_mamba_1(tmp_path):
    model = m3.MambaLMHeadModel(make_config(), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"layer": "Mamba1"', ""))
    assert_equal(m3.MambaLMHeadModel.from_pretrained(tmp_path).state_dict(), model.float().state_dict())
    subclass = Subclass.from_pretrained(tmp_path, sign=2.0)
    assert_equal(subclass.state_dict(), model.state_dict())
    assert subclass.sign == 2
    with pytest.raises(ValueError, match="MambaLMHeadModel loads it"):
        m3.Mamba3LM.from_pretrained(tmp_path)


@on_both
@every_model
@no_failed_capture
@pytest.mark.parametrize("cg", [False, True])
def test_generation_follows_its_teacher_as_far_as_that_reaches(device, kind, cg):
    model, teacher = MODELS[kind]().to(device), torch.randint(VOCAB, (2, 9), device=device)
    settings = {"return_dict_in_generate": True, "output_scores": True, "teacher_outputs": teacher, "cg": cg}
    sequences, scores = model.generate(teacher[:, :5], 12, **settings)
    wanted = model(sequences).logits[:, 4:-1]
    torch.testing.assert_close(torch.stack(scores, 1), wanted, atol=1e-4, rtol=1e-4)
    assert torch.equal(sequences, torch.cat([teacher, torch.stack(scores[4:], 1).argmax(2)], 1))


def test_a_teacher_of_ragged_prompts_and_the_time_of_a_call(capsys):
    model, teacher = m3.Mamba3LM(make_config(n_layer=1)), torch.randint(VOCAB, (2, 6))
    sequences = model.generate([teacher[0, :1], teacher[1, :4]], 6, teacher_outputs=teacher, enable_timing=True)
    assert torch.equal(torch.stack(sequences), teacher)
    assert re.fullmatch(r"Prompt processing \+ decoding time: \d+ms\n", capsys.readouterr().out)
    for wrong in (teacher[:1], teacher[0], teacher + 99):
        with pytest.raises(ValueError, match=r"^teacher_outputs: "):
            model.generate(teacher[:, :2], 6, teacher_outputs=wrong)


@on_both
@every_model
@no_failed_capture
@torch.no_grad()
def test_a_loop_of_the_callers_own_over_the_graph_cache(device, kind):
    model, cache, kept = MODELS[kind]().to(device), None, []
    for batch in (3, 2, 3):
        tokens = torch.randint(VOCAB, (batch, 8), device=device)
        cache = generation.update_graph_cache(model, cache, batch, 5, 8, decoding_seqlens=(1, 2))
        kept.append(cache.callables[3, 1])
        cache.inference_params.reset(8, batch)
        model(tokens[:, :5], inference_params=cache.inference_params)
        positions = torch.arange(8, device=device).expand(batch, 8)
        logits = [cache.run(tokens[:, a:b], positions[:, a:b], a) for a, b in ((5, 7), (7, 8))]
        torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits[:, 5:], atol=1e-4, rtol=1e-4)
    assert kept[0] is kept[2]


def test_the_filters_work_in_place():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log() + 2

    def kept_by(modify, setting):
        modified = logits.clone()
        modify(modified, setting)
        assert ((modified == logits) | (modified == -math.inf)).all()
        return modified[0].isfinite().nonzero()[:, 0].tolist()

    assert kept_by(generation.modify_logits_for_top_k_filtering, 3) == [1, 2, 3]
    assert kept_by(generation.modify_logits_for_top_p_filtering, 0.7) == [1, 3]
    assert kept_by(generation.modify_logits_for_top_p_filtering, 0.0) == [0, 1, 2, 3]
    assert kept_by(generation.modify_logits_for_min_p_filtering, 0.9) == [1]
    assert set(generation.sample(logits.expand(200, 4), top_k=0, top_p=0.7).tolist()) == {1, 3}
    wanted = logits * torch.tensor([2, 0.5, 1, 1])
    assert generation.modify_logit_for_repetition_penalty(logits, torch.tensor([[1, 0, 1]]), 2.0) is logits
    assert torch.equal(logits, wanted)
