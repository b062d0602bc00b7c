"""The plugin's mixer, without vLLM, on the batches and pages that record_batches.py saw in the engine."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import CPU, FRAGMENTS, HOPPER, capture, error, is_within, m3

pytest.importorskip("transformers")

from mamba3_vllm import pages

RUNS = {run["name"]: run for run in json.loads(Path(__file__).with_name("batches.json").read_text())}
GRAPH_ROWS = 6


def as_metadata(batch, device):
    def tensor(name, values):
        return torch.tensor(values, dtype=torch.bool if name.startswith("has_") else torch.int32, device=device)

    fields = {name: x for name, x in batch.items() if name not in ("texts", "copies", "certain_runs")}
    tensors = {name: tensor(name, x) if isinstance(x, list) else x for name, x in fields.items()}
    return SimpleNamespace(**tensors, certain_runs=batch["certain_runs"])


def lengths_in(batch):
    decodes, prompts = batch["query_start_loc_d"] or range(batch["num_decodes"] + 1), batch["query_start_loc_p"] or []
    return [end - start for bounds in (decodes, prompts) for start, end in zip(bounds, bounds[1:])]


def padded_for_a_graph(batch, draft):
    """As vLLM pads decodes: with empty sequences in the null block."""
    missing, bounds = GRAPH_ROWS - batch["num_decodes"], batch["query_start_loc_d"]
    return {
        **batch,
        "num_decodes": GRAPH_ROWS,
        "num_decode_tokens": GRAPH_ROWS * (1 + draft),
        "state_indices_tensor_d": batch["state_indices_tensor_d"] + [[0] * (1 + draft)] * missing,
        "query_start_loc_d": bounds and bounds + bounds[-1:] * missing,
        "num_accepted_tokens": bounds and batch["num_accepted_tokens"] + [1] * missing,
    }


class Engine:
    """What vLLM does around the mixer."""

    def __init__(self, run, layer, target):
        self.draft, self.device, self.graph = run["draft"], target.device, None
        settings = {name: x for name, x in run["ssm_cfg"].items() if name != "layer"}
        self.mixer = m3.Mamba3Mixer(
            run["d_model"], device=self.device, dtype=torch.bfloat16, path=target.path, **settings
        )
        self.mixer.load_state_dict(layer.state_dict(), strict=False)
        row, layout = self.mixer.allocate_inference_cache(1, device="meta"), run["pages"]
        assert pages.page_size(row) == layout["size"][1], "the layout has changed: run record_batches.py"
        size = layout["storage_offset"] + layout["size"][0] * layout["stride"][0]
        # All bits set is NaN, as a page that another request has left might hold.
        self.pages = torch.full((size,), -1, dtype=torch.int8, device=self.device).as_strided(**layout)
        self.pool, self.reader = pages.pool_in(self.pages, row), pages.BatchReader(GRAPH_ROWS, self.draft, self.device)

    def eagerly(self, batch, projected):
        metadata = as_metadata(batch, self.device)
        # Between the pieces of a graph, a batch has rows that belong to nobody.
        padded = F.pad(projected, (0, 0, 0, 3), value=torch.nan)
        return self.mixer(padded, self.pool, self.reader.decodes(metadata), self.reader.prompts(metadata))

    def in_a_graph(self, batch, projected):
        metadata = as_metadata(padded_for_a_graph(batch, self.draft), self.device)
        if self.graph is None:
            self.projected = projected.new_zeros(metadata.num_decode_tokens, projected.shape[1])
            self.bounds = metadata.query_start_loc_d
            idle = SimpleNamespace(**vars(metadata))
            idle.state_indices_tensor_d = torch.zeros_like(metadata.state_indices_tensor_d)
            decodes = self.reader.decodes(idle)
            self.graph, self.out = capture(lambda: self.mixer(self.projected, self.pool, decodes))
        if self.draft:
            self.bounds.copy_(metadata.query_start_loc_d)
        self.reader.decodes(metadata)
        self.projected.fill_(torch.nan)[: len(projected)] = projected
        self.graph.replay()
        return self.out


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(
    ("target", "has_graph"),
    [CPU.param(False), HOPPER.param(False), HOPPER.param(True, id="graph"), FRAGMENTS.param(True, id="graph")],
)
@torch.no_grad()
def test_each_sequence_gets_what_it_would_alone(target, has_graph, name):
    run = RUNS[name]
    layer = m3.Mamba3(run["d_model"], **{key: x for key, x in run["ssm_cfg"].items() if key != "layer"})
    rows = layer.in_proj(torch.randn(16, run["d_model"])).bfloat16()  # a token's projection
    engine = Engine(run, layer, target)

    def alone(tokens):
        bounds = torch.tensor([0, len(tokens)])
        return layer.mix_projected(
            rows[tokens].float(), layer.allocate_inference_cache(1), None, m3.Prompts(bounds, bounds[:1])
        )

    for number, batch in enumerate(run["batches"]):
        for source, copy in batch["copies"]:
            engine.pages[copy] = engine.pages[source]
        texts, lengths = [[int(digit, 16) for digit in text] for text in batch["texts"]], lengths_in(batch)
        projected = torch.cat([rows[text[-length:]] for text, length in zip(texts, lengths)]).to(target.device)
        out = (engine.in_a_graph if has_graph and not batch["num_prefills"] else engine.eagerly)(batch, projected)
        assert not out[len(projected) :].any(), f"the padding of batch {number}"
        for text, got in zip(texts, out[: len(projected)].cpu().split(lengths)):
            found = error(got, alone(text)[-len(got) :])
            assert is_within(found, "layer", torch.bfloat16, "output", out.device), (number, text, found)
    assert (engine.pages[0] == -1).all(), "the null block was written"
    assert (engine.graph is not None) == has_graph


def test_the_recordings_hold_the_hard_cases():
    cached, drafts = RUNS["prefix caching"]["batches"], RUNS["drafts"]["batches"]
    assert any(batch["copies"] for batch in cached)
    for batches in (cached, drafts):
        assert any(batch["num_decodes"] and True in (batch["has_initial_states_p"] or []) for batch in batches)
    assert any(batch["certain_runs"] for batch in drafts)
    assert {1, 2} < {count for batch in drafts for count in batch["num_accepted_tokens"] or []}
    assert any(len(set(lengths_in(batch))) > 1 for batch in drafts if not batch["num_prefills"])
