"""What the plugin cannot serve is refused in words before a request is taken, and other models are left alone."""

import json

import pytest

pytest.importorskip("transformers")

import transformers
from checkpoints import as_transformers, make_model
from engines import OPTIONS, in_new_process
from safetensors.torch import load_file, save_file
from support.integration import HYBRID

pytestmark = pytest.mark.usefixtures("installed")

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def configure(folder, environment=(), **options):
    return in_new_process("configure", folder, {**OPTIONS, **options}, environment)


def save_with(folder, **changes):
    make_model(None).save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**settings, **changes}))
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ssm_cfg": {"layer": "Mamba2"}}, "layers are Mamba2"),
        ({"ssm_cfg": {}}, "does not set ssm_cfg.layer"),
        (HYBRID, r"layers \[1\] are attention"),
        ({"n_layer": 0}, "n_layer to be at least 1"),
        ({"model_type": "mamba3", "architectures": ["Mamba3ForSequenceClassification"]}, "only Mamba3ForCausalLM"),
    ],
)
def test_checkpoints(changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        configure(save_with(tmp_path, **changes))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel_size": 3}, "does not divide the 4 heads"),
        ({"skip_tokenizer_init": False}, "has no tokenizer"),
        ({"environment": {"VLLM_BATCH_INVARIANT": "1"}}, "VLLM_BATCH_INVARIANT"),
        ({"runner": "pooling"}, "only generates"),
        ({"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras"),
        ({"enable_dbo": True}, "microbatches"),
        ({"compilation_config": {"splitting_ops": ["vllm::mamba_mixer2"]}}, "splitting_ops without"),
        ({"mamba_cache_dtype": "bfloat16"}, "only --mamba-ssm-cache-dtype"),
        ({"mamba_backend": "flashinfer"}, "--mamba-backend"),
        ({"kv_transfer_config": CONNECTOR}, "KV connectors"),
        ({"speculative_config": {**NGRAM, "num_speculative_tokens": 16}}, "at most 15"),
        ({"speculative_config": NGRAM, "pipeline_parallel_size": 2}, "drafts with pipeline parallelism"),
    ],
)
def test_settings(options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        configure(save_with(tmp_path), **options)


def test_a_draft_model(tmp_path):
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="speculative method 'draft_model'"):
        configure(save_with(tmp_path), speculative_config=drafts)


@pytest.mark.parametrize("fault", ["lacks 1 weights", "has shape"])
def test_weights_that_do_not_match_the_configuration(fault, tmp_path):
    as_transformers(make_model(None)).save_pretrained(tmp_path)
    weights, name = load_file(tmp_path / "model.safetensors"), "backbone.layers.1.mixer.out_proj.weight"
    weight = weights.pop(name)
    save_file(
        {**weights, **({name: weight.repeat(1, 2)} if fault == "has shape" else {})}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=f"does not match its configuration: .*{fault}"):
        in_new_process("serve", tmp_path, OPTIONS, [])


def test_only_mamba3_changes_the_loader_and_the_compilers_cuts(tmp_path):
    architecture, load_format, cuts = configure(save_with(tmp_path / "ours"))
    assert (architecture, load_format, cuts[-1]) == ("Mamba3ForCausalLM", "mamba3", "vllm::mamba3_mixer")
    transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"]).save_pretrained(tmp_path / "other")
    assert configure(tmp_path / "other") == ("Mamba2ForCausalLM", "auto", cuts[:-1])
