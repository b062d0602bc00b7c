"""The real engine gives the tokens and log-probabilities of `Mamba3LM`. A start is slow, so each shows much."""

import copy
import json

import pytest
import torch
from support import siso_and_mimo

pytest.importorskip("transformers")

from checkpoints import TARGET, as_transformers, check_answers, make_model, random_prompts
from engines import DEVICE, OPTIONS, in_new_process
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("installed")
two_ranks = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two cards")

NEW = 40
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def serve(folder, *rounds, **options):
    rounds = [{"new_tokens": NEW, **arguments} for arguments in rounds]
    return in_new_process("serve", folder, {**OPTIONS, **options}, rounds)


def save(model, rank, folder):
    """One rank in each format."""
    (model if rank is None else as_transformers(model)).save_pretrained(folder)
    return folder


@siso_and_mimo
def test_chunked_prefill_prefix_caching_and_preemption(rank, tmp_path):
    model = make_model(rank, {"is_outproj_norm": rank is not None})
    first = random_prompts(1, 100, 7, 49, 2, 70, 33)
    second = [first[1][:97] + tail for tail in random_prompts(1, 20)] + [first[1]]
    rounds = {"prompts": first}, {"prompts": first[1:2]}, {"prompts": second}
    seen = serve(save(model, rank, tmp_path), *rounds, num_gpu_blocks_override=8)

    check_answers(model, seen["answers"], NEW)
    mixed = [batch for batch in seen["batches"] if batch["num_decodes"] and batch["num_prefills"]]
    assert any(True in batch["has_initial_states_p"] for batch in mixed), "no later chunk met a decode"
    assert all(answer["cached"] for answer in seen["answers"][-3:]), "a prefix was computed again"
    assert seen["preempted"]
    assert bool(seen["replays"]) == (not OPTIONS["enforce_eager"])


@siso_and_mimo
@pytest.mark.parametrize("caching", [False, pytest.param(True, id="caching")])
def test_ngram_drafts(rank, caching, tmp_path):
    if caching and DEVICE == "cpu":
        pytest.skip("vLLM joins prefix caching and drafts in a Triton kernel")
    model = make_model(rank, d_intermediate=0)
    requests = {"prompts": random_prompts(1, 60, 9, 30, 3, 75, 12), "preempt_at": 12}
    options = {"speculative_config": NGRAM, "enable_prefix_caching": caching}
    # Computed again, this one ends in a chunk that is as short as a draft.
    short_tail = {"prompts": random_prompts(OPTIONS["max_num_batched_tokens"]), "preempt_at": 2}
    repeated = {"prompts": random_prompts(75)}  # after the others, whose preemption empties the cache
    seen = serve(save(model, rank, tmp_path), requests, short_tail, repeated, repeated, **options)

    check_answers(model, seen["answers"], NEW)
    drafts = [batch for batch in seen["batches"] if batch["num_decodes"]]
    assert {count for batch in drafts for count in batch["num_accepted_tokens"]} == {1, 2, 3, 4}
    assert any(batch["num_prefills"] for batch in drafts)
    assert seen["preempted"]
    assert bool(seen["replays"]) == (not OPTIONS["enforce_eager"])
    assert bool(seen["answers"][-1]["cached"]) == caching
    if not seen["second_runner"]:  # which gives every draft one length, and never decodes the end of a prompt
        assert any(len(set(torch.tensor(batch["query_start_loc_d"]).diff().tolist())) > 1 for batch in drafts)
        assert caching or any(batch["certain_runs"] for batch in drafts)


def save_adapter(model, folder):
    """As peft saves one, on every linear layer of the blocks. Returns the model with the adapter merged."""
    merged, weights, rank = copy.deepcopy(model), {}, 8
    for name, module in merged.backbone.named_modules(prefix="backbone"):
        if isinstance(module, torch.nn.Linear):
            down = (torch.randn(rank, module.in_features) / module.in_features**0.5).to(TARGET.dtype)
            up = (torch.randn(module.out_features, rank) / 16).to(TARGET.dtype)
            module.weight += up.float() @ down.float()
            weights.update(
                {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            )
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["in_proj", "out_proj", "fc1", "fc2"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def save_as_int8(model, folder):
    """For the stand-in method "int8_rows". The model gets the rounded weights."""
    as_transformers(model).save_pretrained(folder)
    weights = dict(model.named_parameters())
    for name, module in model.backbone.named_modules(prefix="backbone"):
        if isinstance(module, torch.nn.Linear):
            scale = (module.weight.abs().amax(1, keepdim=True) / 120).to(TARGET.dtype).float()
            values = (module.weight / scale).round()
            module.weight.copy_(values * scale)
            weights.update({f"{name}.weight": values.to(torch.int8), f"{name}.weight_scale": scale})
    save_file(weights, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**settings, "quantization_config": {"quant_method": "int8_rows"}}))


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=two_ranks), 1])
def test_tensor_parallelism_with_an_adapter(ranks, tmp_path):
    """SISO. Three heads on a rank make a width that needs padding."""
    model = make_model(None, {"expand": 3}, rms_norm=False)
    model.save_pretrained(tmp_path)
    merged, prompts = save_adapter(model, tmp_path / "adapter"), random_prompts(5, 60, 20)
    requests = {"prompts": prompts * 2, "adapters": [None] * 3 + [str(tmp_path / "adapter")] * 3}
    answers = serve(tmp_path, requests, tensor_parallel_size=ranks, enable_lora=True, max_lora_rank=8)["answers"]
    check_answers(model, answers[:3], NEW)
    check_answers(merged, answers[3:], NEW)


@two_ranks
def test_tensor_parallelism_with_quantised_weights(tmp_path):
    """Rank 4, with a group of B and C for each rank."""
    model = make_model(4, {"ngroups": 2, "is_outproj_norm": True})
    save_as_int8(model, tmp_path)
    seen = serve(tmp_path, {"prompts": random_prompts(5, 60, 20)}, tensor_parallel_size=2)
    check_answers(model, seen["answers"], NEW)


@two_ranks
def test_pipeline_parallelism_with_a_tied_head_and_the_compiler(tmp_path):
    model = make_model(4, tie_embeddings=True, n_layer=3)
    model.save_pretrained(tmp_path)
    # On the CPU, each stage is traced as one graph, and no C++ is generated from it.
    traced = {"compilation_config": {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}} if DEVICE == "cpu" else {}
    requests = {"prompts": random_prompts(5, 60, 20)}
    seen = serve(tmp_path, requests, pipeline_parallel_size=2, enforce_eager=False, **traced)
    check_answers(model, seen["answers"], NEW)


def test_a_training_loops_file_keeps_its_record_of_the_activation(tmp_path):
    """Only the state dict says softplus. The layer has no angles, so a part of the state is empty."""
    model = make_model(None, {"rope_fraction": 0})
    settings = {**vars(model.config)}
    for block in model.backbone.layers:
        block.mixer.A_activation = "softplus"
    torch.save({"model": torch.nn.ModuleDict({"module": model}).state_dict()}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    check_answers(model, serve(tmp_path, {"prompts": random_prompts(30)})["answers"], NEW)


def test_a_16_bit_state_and_a_chosen_activation(tmp_path):
    model = make_model(4)
    as_transformers(model).save_pretrained(tmp_path)
    for block in model.backbone.layers:
        block.mixer.A_activation = "softplus"
    options = {"mamba_ssm_cache_dtype": "float16", "hf_overrides": {"A_activation": "softplus"}}
    seen = serve(tmp_path, {"prompts": random_prompts(30, 70)}, **options)
    check_answers(model, seen["answers"], NEW, torch.bfloat16)
    assert seen["ssm_dtypes"] == {torch.float16}
