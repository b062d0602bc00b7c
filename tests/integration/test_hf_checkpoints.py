"""Folders that go between the official format, the package and transformers."""

import json

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from support import CPU, TESTS, assert_equal, m3
from support.integration import HYBRID, assert_near, hf, make_model, pure_and_hybrid
from support.model import make_config, random_tokens

pytestmark = pytest.mark.filterwarnings("error:mamba3")


def write_official(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(dict(weights), folder / "pytorch_model.bin")
    return folder


def recorded_activation(folder):
    return json.loads((folder / "config.json").read_text())["ssm_cfg"].get("A_activation")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["siso", "mimo"])
def test_an_official_folder_gives_the_official_logits(tmp_path, name, device):
    file = TESTS / f"golden/lm_{name}.safetensors"
    with safe_open(file, "pt") as content:
        config, tensors = json.loads(content.metadata()["config"]), load_file(file)
    weights = {key.removeprefix("weights."): tensors[key] for key in sorted(tensors) if key.startswith("weights.")}
    write_official(tmp_path, config, weights)
    model = hf.Mamba3ForCausalLM.from_pretrained(tmp_path, A_activation="heavy_tail").to(device)
    assert_equal({key: x.cpu() for key, x in model.state_dict().items()}, weights)
    assert_near(model(tensors["input_ids"].to(device)).logits.cpu(), tensors["logits"], torch.bfloat16)


@pure_and_hybrid
@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
def test_a_round_trip_keeps_the_weights_and_the_activation(tmp_path, changes, is_tied):
    config, tokens = make_config(CPU, 2, tie_embeddings=is_tied, **changes), random_tokens(CPU, 2, 9)
    original = m3.Mamba3LM({**config, "ssm_cfg": {**config["ssm_cfg"], "A_activation": "softplus"}})
    official = write_official(tmp_path / "official", config, original.state_dict())
    hf.Mamba3ForCausalLM.from_pretrained(official, A_activation="softplus").save_pretrained(tmp_path / "saved")
    for cls in (transformers.AutoModelForCausalLM, m3.Mamba3LM):
        model = cls.from_pretrained(tmp_path / "saved")
        assert_equal(model.state_dict(), original.state_dict())
        assert (model.lm_head.weight is model.backbone.embedding.weight) == is_tied
        assert_near(model(tokens).logits, original(tokens).logits)
        assert model.backbone.layers[0].mixer.A_activation == "softplus"
    assert model.config == original.config
    base = transformers.AutoModel.from_pretrained(tmp_path / "saved")
    assert_near(base(tokens).last_hidden_state, original.backbone(tokens))


def test_a_guessed_activation_warns_and_is_not_recorded(tmp_path):
    official = write_official(tmp_path / "official", make_config(CPU), m3.Mamba3LM(make_config(CPU)).state_dict())
    with pytest.warns(UserWarning, match="does not record the activation"):
        model = hf.Mamba3ForCausalLM.from_pretrained(official)
    model.save_pretrained(tmp_path / "saved")
    assert recorded_activation(tmp_path / "saved") is None
    model.backbone.layers[1].mixer.A_activation = "softplus"
    model.save_pretrained(tmp_path / "saved")
    assert recorded_activation(tmp_path / "saved") == ["heavy_tail", "softplus"]
    make_model(**HYBRID).save_pretrained(tmp_path / "new")
    assert recorded_activation(tmp_path / "new") == "heavy_tail"
    with pytest.warns(UserWarning, match="pytorch_model.bin stays"):
        model.save_pretrained(official)


def test_a_hub_id_opens_from_the_cache(tmp_path):
    repository, commit, original = tmp_path / "models--org--model", "0" * 40, m3.Mamba3LM(make_config(CPU))
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    write_official(repository / "snapshots" / commit, make_config(CPU), original.state_dict())
    offline = {"cache_dir": tmp_path, "local_files_only": True, "use_safetensors": False}
    model = hf.Mamba3ForCausalLM.from_pretrained("org/model", A_activation="heavy_tail", **offline)
    assert_equal(model.state_dict(), original.state_dict())


def test_another_kind_of_model_is_refused(tmp_path):
    write_official(tmp_path, {**make_config(CPU), "ssm_cfg": {}}, {})
    with pytest.raises(ValueError, match="another kind of model"):
        hf.Mamba3ForCausalLM.from_pretrained(tmp_path)


def test_per_head_parameters_stay_in_float32(tmp_path):
    make_model(rank=2).save_pretrained(tmp_path)
    model, wanted = (cls.from_pretrained(tmp_path, dtype=torch.bfloat16) for cls in (hf.Mamba3ForCausalLM, m3.Mamba3LM))
    assert_equal(model.state_dict(), wanted.state_dict())
    assert (model.dtype, model.backbone.layers[0].mixer.dt_bias.dtype) == (torch.bfloat16, torch.float32)


def assert_drawn_alike(weights, fresh):
    for name, x in weights.items():
        if name.endswith("dt_bias"):
            assert (torch.nn.functional.softplus(x) - 0.0505).abs().max() <= 0.0496, name
        elif fresh[name].std() == 0:
            assert torch.equal(x, fresh[name]), name
        elif x.numel() > 500:
            assert 0.85 < x.std() / fresh[name].std() < 1.15, name


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("missing", [0, 1])
def test_missing_weights_get_initial_values_and_the_others_stay(tmp_path, is_tied, missing):
    config = make_config(CPU, 2, tie_embeddings=is_tied, **HYBRID)
    fresh = m3.Mamba3LM(config).state_dict()
    names = [name for name in fresh if not (is_tied and name == "lm_head.weight")]
    stored = {name: torch.randn_like(fresh[name]) for name in names[1 - missing :: 2]}
    model = hf.Mamba3ForCausalLM.from_pretrained(write_official(tmp_path, config, stored), A_activation="heavy_tail")
    weights = model.state_dict()
    assert_equal({name: weights[name] for name in stored}, stored)
    assert_drawn_alike({name: weights[name] for name in names if name not in stored}, fresh)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == is_tied


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_new_model_has_the_packages_initial_values(device):
    with torch.device(device):
        model = hf.Mamba3ForCausalLM(hf.Mamba3Config(**make_config(CPU, 2, **HYBRID)))
    if device == "meta":
        model.to_empty(device="cpu").init_weights()
    assert_drawn_alike(model.state_dict(), m3.Mamba3LM(make_config(CPU, 2, **HYBRID)).state_dict())
    assert model.lm_head.weight is model.backbone.embedding.weight


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("mean_resizing", [True, False])
def test_a_resized_embedding_is_saved_and_loaded(tmp_path, is_tied, mean_resizing):
    model, tokens = make_model(tie_embeddings=is_tied), random_tokens(CPU, 2, 5)
    before = model(tokens).logits
    model.resize_token_embeddings(61, mean_resizing=mean_resizing)
    assert_near(model(tokens).logits[..., :56], before)
    assert model.get_input_embeddings().weight[56:].abs().max() < 0.1
    model.save_pretrained(tmp_path)
    tokens[:, 2] = 60
    for cls in (transformers.AutoModelForCausalLM, m3.Mamba3LM):
        assert_near(cls.from_pretrained(tmp_path)(tokens, labels=tokens).loss, model(tokens, labels=tokens).loss)


def test_a_classifier_starts_from_a_language_model(tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    classifier, report = auto.from_pretrained(tmp_path, num_labels=20, output_loading_info=True)
    assert set(report["missing_keys"]) == {"score.weight"} and 0.015 < classifier.score.weight.std() < 0.025
    assert_equal(classifier.backbone.state_dict(), model.backbone.state_dict())


def test_configurations_differ_by_their_official_keys():
    assert hf.Mamba3Config(d_model=8) == hf.Mamba3Config(hidden_size=8) != hf.Mamba3Config()
    assert hf.Mamba3Config().official_settings() == {**vars(m3.MambaConfig()), "ssm_cfg": {"layer": "Mamba3"}}
