"""Rewrite batches.json with what vLLM's scheduler, builders and allocator produce on the CPU.

PYTHONPATH=tests:integrations:. .cache/vllm/bin/python tests/engine/record_batches.py
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import engines

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
RUNS = {"prefix caching": {}, "drafts": {"speculative_config": NGRAM, "enable_prefix_caching": False}}


def main():
    import torch
    from checkpoints import make_model, random_prompts
    from support import HOPPER, PROJECT, VARIANT

    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(engines.install(PROJECT, VARIANT, Path(scratch)))
        sys.path.insert(0, f"{scratch}/site")
        for rank, (name, options) in zip([None, 4], RUNS.items()):
            torch.manual_seed(0)
            model = make_model(rank, target=HOPPER, n_layer=1, d_intermediate=0)
            model.save_pretrained(f"{scratch}/model")
            prompts = random_prompts(1, 70, 9, 28, 3)
            rounds = [{"prompts": prompts, "new_tokens": 12}, {"prompts": [prompts[1][:66]], "new_tokens": 3}]
            rounds.append({"prompts": random_prompts(48), "new_tokens": 8, "preempt_at": 2})
            options = {**engines.OPTIONS, "dtype": "bfloat16", "num_gpu_blocks_override": 24, **options}
            recorded = engines.in_new_process("record", f"{scratch}/model", options, rounds)
            runs.append({"name": name, "d_model": model.config.d_model, "ssm_cfg": model.config.ssm_cfg, **recorded})
    text = json.dumps(runs).replace('{"num_decodes"', '\n{"num_decodes"').replace('{"name"', '\n{"name"')
    Path(__file__).with_name("batches.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
