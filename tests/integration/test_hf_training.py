"""Trainer, TRL and peft, on tiny models."""

import copy
import json
import os
import re
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers
from support import CPU, PROJECT, m3
from support.integration import (
    TEXTS,
    assert_near,
    everywhere,
    hf,
    loss_apart,
    make_model,
    model_for,
    public_tokenizer,
    pure_and_hybrid,
)
from support.model import random_tokens

QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1, "use_cpu": True}
SIZES = (9, 3, 12, 5)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """accelerate keeps its device and precision for the whole process, partly in the environment."""
    from accelerate.state import AcceleratorState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(True)


def make_trainer(model, folder, documents, extras=None, **settings):
    arguments = transformers.TrainingArguments(folder, **{**QUIET, "learning_rate": 1e-2, **settings})
    examples = [{"input_ids": document.tolist()} for document in documents]
    collator = transformers.DataCollatorWithFlattening()
    return transformers.Trainer(model, arguments, collator, examples, examples, **extras or {})


def losses_of(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def weights_of(model):
    return torch.cat([x.detach().flatten().float().cpu() for x in model.parameters()])


@everywhere
@pytest.mark.filterwarnings("error:mamba3")
def test_trainer_resumes_where_it_saved(target, tmp_path):
    whole = make_model(target._replace(dtype=torch.float32), tie_embeddings=True)
    resumed, documents = copy.deepcopy(whole), [random_tokens(CPU, size) for size in SIZES]
    on_card = target.device == "cuda"
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "use_cpu": not on_card, "bf16": on_card}
    settings.update(gradient_checkpointing=True, learning_rate=1e-3)
    start, trainer = weights_of(whole), make_trainer(whole, tmp_path, documents, **settings)
    trainer.train()
    assert whole.device.type == target.device and losses_of(trainer)[-1] < losses_of(trainer)[0]
    make_trainer(resumed, tmp_path / "again", documents, **settings).train(str(tmp_path / "checkpoint-2"))
    assert_near(weights_of(resumed) - start, weights_of(whole) - start, target.dtype, "gradient")
    assert torch.equal(weights_of(m3.Mamba3LM.from_pretrained(tmp_path / "checkpoint-4")), weights_of(whole))


@pytest.mark.parametrize("smoothing", [0, 1e-7], ids=["fused", "smoothed"])
def test_accumulated_batches_weigh_every_token_alike(tmp_path, smoothing):
    model, documents = make_model(), [random_tokens(CPU, size) for size in SIZES]
    wanted = loss_apart(model, documents)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "label_smoothing_factor": smoothing}
    trainer = make_trainer(model, tmp_path, documents, max_steps=1, **settings)
    assert_near(torch.tensor(trainer.train().training_loss), wanted)


def test_evaluation_hands_logits_to_the_metrics(tmp_path):
    model, documents = make_model(), [random_tokens(CPU, size) for size in SIZES]
    extras = {"compute_metrics": lambda found: {"shape": found.predictions.shape}}
    metrics = make_trainer(model, tmp_path, documents, extras).evaluate()
    assert metrics["eval_shape"] == (1, sum(SIZES), 56)
    assert_near(torch.tensor(metrics["eval_loss"]), loss_apart(model, documents))


def test_trainer_teaches_a_classifier(tmp_path):
    model = make_model(cls=hf.Mamba3ForSequenceClassification)
    examples = [{"input_ids": [first, 7, 7], "label": first % 2} for first in range(4)]
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=2e-2, max_steps=25, **QUIET)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    assert trainer.predict(examples).predictions.argmax(1).tolist() == [0, 1, 0, 1]


@everywhere
@pure_and_hybrid
def test_lora_on_all_linear_layers_merges_and_leaves_the_tied_head(target, changes, tmp_path):
    peft = pytest.importorskip("peft")
    model, tokens = make_model(target, tie_embeddings=True, **changes), random_tokens(target, 2, 12)
    model.save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(target.device)
    embedding = model.get_input_embeddings().weight.detach().clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    trained = [x for x in adapted.parameters() if x.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, 3e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(adapted(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(trained) == 16 and all(x.grad.any() for x in trained) and losses[-1] < losses[0]
    wanted = adapted.eval()(input_ids=tokens).logits
    out = adapted.generate(input_ids=tokens[:, :-1], max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    assert_near(out.logits[1], adapted(input_ids=out.sequences[:, :-1]).logits[:, -1, :50], target.dtype)

    adapted.save_pretrained(tmp_path / "adapter")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    reopened = m3.Mamba3LM.from_pretrained(tmp_path / "merged", target.device)
    assert torch.equal(reopened.backbone.embedding.weight, embedding)
    assert_near(reopened(tokens).logits, wanted, target.dtype)


def test_a_tuned_prompt_stays_in_the_cache():
    peft = pytest.importorskip("peft")
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, num_attention_heads=1)
    adapted, tokens = peft.get_peft_model(make_model(vocab_size=56), settings), random_tokens(CPU, 2, 5)
    out = adapted.generate(input_ids=tokens, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    assert_near(torch.stack(out.logits, 1), adapted(input_ids=out.sequences[:, :-1]).logits[:, -3:])


@pytest.mark.parametrize("padding_free", [False, True], ids=["rows", "flat"])
def test_packed_sft_is_training_on_the_documents_apart(tmp_path, padding_free):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = public_tokenizer()
    packed = model_for(tokenizer)
    apart, start = copy.deepcopy(packed), weights_of(packed)
    wanted = loss_apart(packed, [torch.tensor(tokenizer(text + tokenizer.eos_token).input_ids) for text in TEXTS])

    def train(model, **settings):
        step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "bf16": False, "max_length": 22}
        arguments = trl.SFTConfig(str(tmp_path), **QUIET, **step, **settings)
        texts = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer)
        assert_near(torch.tensor(trainer.train().training_loss), wanted)
        return len(trainer.train_dataset)

    assert train(packed, packing=True, padding_free=padding_free) == 2
    assert train(apart, per_device_train_batch_size=1, gradient_accumulation_steps=4) == 4
    assert_near(weights_of(packed) - start, weights_of(apart) - start, kind="gradient")


def test_the_manual_leads_from_a_checkpoint_to_a_tuned_model(tmp_path, monkeypatch):
    for library in ("datasets", "peft", "trl"):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    tokenizer = public_tokenizer()
    tokenizer.save_pretrained("meta-llama/Llama-3.1-8B")
    original = m3.Mamba3LM(model_for(tokenizer, tie_embeddings=True).config.official_settings())
    original.save_pretrained("state-spaces/mamba3-siso-187m")
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    page = (PROJECT / "docs/fine_tuning.md").read_text()
    code = "\n".join(re.findall(r"^```python sketch\n(.*?)^```", page, re.M | re.S))
    exec(code.replace("bf16=True", "bf16=False, use_cpu=True"), {})
    tuned = m3.Mamba3LM.from_pretrained("tuned")
    assert torch.equal(tuned.lm_head.weight, original.lm_head.weight)
    assert not torch.equal(weights_of(tuned), weights_of(original))
