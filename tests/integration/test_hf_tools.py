"""`pipeline`, lm-eval and `transformers serve`, on a saved folder."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from support import PROJECT, m3
from support.integration import TEXTS, assert_near, model_for, public_tokenizer

START_SECONDS = 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), public_tokenizer()
    torch.manual_seed(0)
    model_for(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    return folder


def continuation(folder, text, count):
    tokenizer = public_tokenizer()
    tokens = m3.Mamba3LM.from_pretrained(folder).generate([tokenizer(text).input_ids], max_new_tokens=count)[0]
    return tokenizer.decode(tokens[-count:])


def command(*arguments):
    """For a process that has to stay off the network."""
    path = os.pathsep.join(filter(None, [str(PROJECT / "integrations"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    return {"args": [sys.executable, "-m", "mamba3_transformers", *map(str, arguments)], "env": environment}


def test_a_pipeline_continues_a_batch_of_texts(folder):
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    found = pipeline(TEXTS, batch_size=4, max_new_tokens=4, do_sample=False, return_full_text=False)
    assert [each[0]["generated_text"] for each in found] == [continuation(folder, text, 4) for text in TEXTS]


def test_lm_eval_scores_a_local_task(folder, tmp_path):
    pytest.importorskip("lm_eval")
    questions = [{"text": text, "choices": ["Yes it does", "No"], "answer": 0} for text in TEXTS]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    options = ["--tasks=local.yaml", "--device=cpu", "--batch_size=3", "--log_samples", "--output_path=results"]
    run = command("lm_eval", "--model", "hf", "--model_args", f"pretrained={folder}", *options)
    result = subprocess.run(**run, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    model, tokenizer, found, wanted = m3.Mamba3LM.from_pretrained(folder), public_tokenizer(), [], []
    for sample in map(json.loads, next(tmp_path.glob("results/*/samples_local*")).read_text().splitlines()):
        for choice, response in zip(sample["doc"]["choices"], sample["filtered_resps"]):
            context, answer = tokenizer(sample["doc"]["text"]).input_ids, tokenizer(f" {choice}").input_ids
            tokens, labels = torch.tensor([context + answer]), torch.tensor([[-100] * len(context) + answer])
            wanted.append(-model(tokens, labels=labels, num_items_in_batch=1).loss)
            found.append(float(response[0]))
    assert len(found) == 8
    assert_near(torch.tensor(found), torch.stack(wanted))


def test_transformers_serve_answers_on_loopback(folder, tmp_path):
    for library in ("fastapi", "openai", "uvicorn"):
        pytest.importorskip(library)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    run = command("transformers", "serve", folder, "--host", host, "--port", port, "--device", "cpu")
    question = {"model": str(folder), "messages": [{"role": "user", "content": TEXTS[0]}], "max_tokens": 5}
    body = json.dumps({**question, "temperature": 0}).encode()
    request = urllib.request.Request(f"http://{host}:{port}/v1/chat/completions", body)
    request.add_header("Content-Type", "application/json")
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(**run, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port)):
                    break
                time.sleep(0.2)
            without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answer = json.load(without_proxy.open(request, timeout=START_SECONDS))
        except urllib.error.HTTPError:
            server.terminate()  # it logs the cause after it has answered
            server.wait(START_SECONDS)
            pytest.fail(log.read_text())
        finally:
            server.kill()
    assert answer["choices"][0]["message"]["content"].strip() == continuation(folder, TEXTS[0], 5).strip()
