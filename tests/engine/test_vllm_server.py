"""`vllm serve CHECKPOINT`, as a user starts it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

pytest.importorskip("transformers")

import tokenizers
import transformers
from checkpoints import VOCAB, check_answers, make_model, random_prompts
from engines import OPTIONS

pytestmark = pytest.mark.usefixtures("installed")

LETTERS = "abcdefghijklm"[:VOCAB]
START_SECONDS = 600
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def save_tokenizer(folder):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({x: index for index, x in enumerate(LETTERS)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)


@contextlib.contextmanager
def server(folder, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    named = {f"--{name.replace('_', '-')}": x for name, x in {**options, "host": host, "port": port}.items()}
    flags = [name if x is True else f"{name}={x}" for name, x in named.items() if x is not False]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    process, deadline = subprocess.Popen(command, start_new_session=True), time.monotonic() + START_SECONDS
    try:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            with contextlib.suppress(OSError), _open(f"http://{host}:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        yield f"http://{host}:{port}"
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_a_completion_from_an_official_checkpoint(tmp_path, monkeypatch):
    if OPTIONS["enforce_eager"]:
        monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # the sampler would still compile a function
    model, (prompt,), new = make_model(4), random_prompts(60), 12
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    text = "".join(LETTERS[token] for token in prompt)
    body = json.dumps({"prompt": text, "max_tokens": new, "temperature": 0, "logprobs": VOCAB}).encode()
    options = {**OPTIONS, "skip_tokenizer_init": False}
    with server(tmp_path, **options) as address:
        request = urllib.request.Request(f"{address}/v1/completions", body, {"Content-Type": "application/json"})
        with _open(request, timeout=120) as response:
            (choice,) = json.load(response)["choices"]
    logprobs = [[step[letter] for letter in LETTERS] for step in choice["logprobs"]["top_logprobs"]]
    tokens = [LETTERS.index(letter) for letter in choice["text"]]
    check_answers(model, [{"prompt": prompt, "tokens": tokens, "logprobs": logprobs}], new)
