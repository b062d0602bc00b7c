"""examples/serve.py against `generate`."""

import importlib
import sys

import pytest
import torch
from support import CPU, HOPPER, PORTABLE_FLOAT32, PROJECT, on, siso_and_mimo
from support.model import make_model

VOCAB = 7  # few tokens repeat often, so that drafts are made


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "examples")
    return importlib.import_module("serve")


@on(CPU, PORTABLE_FLOAT32, HOPPER)
@siso_and_mimo
def test_every_request_gets_the_tokens_of_generate(serve, target, rank):
    model = make_model(target, rank, vocab_size=VOCAB)
    requests = serve.random_requests(VOCAB)
    want = [model.generate([request.tokens], max_new_tokens=request.new_tokens)[0].tolist() for request in requests]
    server = serve.Server(model, slots=3, cached=3, budget=70, block=16)
    server.serve(requests)
    if target.dtype == torch.float32:
        assert [request.tokens for request in requests] == want
    assert all(serve.shortfall(model, request) <= 0.1 for request in requests)
    used = "mixed iterations", "prompt tokens from the cache", "guesses accepted", "guesses rejected"
    assert all(server.counts[name] > 0 for name in used), server.counts


def test_the_examples_check_notices_a_wrong_token(serve):
    model = make_model(CPU, vocab_size=VOCAB)
    request = serve.Request([1, 2, 3], 1)
    request.tokens.append(model(torch.tensor([request.tokens])).logits[0, -1, :VOCAB].argmin().item())
    assert serve.shortfall(model, request) > 1


def test_the_example_runs(serve, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve.py"])
    serve.main()
    assert "Served 8 requests" in capsys.readouterr().out
