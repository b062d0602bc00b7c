"""A step of transformers' Trainer, beside the same step in the plain loop of training.py.

    python benchmarks/trainer.py [--size 440m] [--rows 8]

Both have rows of 2,048 tokens, float32 weights, autocast, clipping and fused AdamW, and wait for the card after each
step. Trainer's time runs from the end of one step to the end of the next, so it includes fetching the batch. `masked`
adds an attention_mask of ones, as a tokenizer does.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from records import Row
from report import Report, load_package, make_parser
from torch import Tensor
from training import MODELS, SAMPLES, SEQLEN, VOCABULARY, WARM_UP_STEPS, config_of, ours, release_memory
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

sys.path.append(str(Path(__file__).resolve().parents[1] / "integrations"))

COLUMNS = {"op": "", "case": "", "ms": ".1f", "peak GiB": ".1f", "loop ms": ".1f", "loop GiB": ".1f"}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def with_trainer(config: dict[str, Any], ids: Tensor, is_masked: bool) -> Row:
    from mamba3_transformers import Mamba3Config, Mamba3ForCausalLM  # after `load_package` has named the build

    with ids.device:
        model = Mamba3ForCausalLM(Mamba3Config(**config))
    mask = {"attention_mask": torch.ones(ids.shape[1], dtype=torch.int64)} if is_masked else {}
    steps, clock = WARM_UP_STEPS + 1 + SAMPLES, Clock()
    examples = [{"input_ids": row, "labels": row, **mask} for row in ids.cpu()] * steps
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings = {"per_device_train_batch_size": len(ids), "max_steps": steps, "learning_rate": 1e-4, "bf16": True}
        arguments = TrainingArguments(folder, use_cpu=not ids.is_cuda, **settings, **quiet)
        trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
    times = [end - start for start, end in zip(clock.ends, clock.ends[1:])]
    return {"ms": 1e3 * statistics.median(times[-SAMPLES:]), "peak GiB": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", choices=MODELS, default="440m")
    parser.add_argument("--rows", type=int, default=8)
    args = parser.parse_args()

    m3 = load_package()
    report = Report("trainer", COLUMNS, args)
    config, ids = config_of(args.size, 1), torch.randint(VOCABULARY, (args.rows, SEQLEN), device="cuda")
    loop = ours(m3, config, "eager", ids, {})
    beside = {"loop ms": loop["ms"], "loop GiB": loop["peak GiB"]}
    for way in ("plain", "masked"):
        release_memory()
        row = with_trainer(config, ids, way == "masked")
        report.add({"op": way, "case": f"{args.size}-{args.rows}", **row, **beside})


if __name__ == "__main__":
    main()
