"""A whole training step of the language model, beside the official model's if `mamba_ssm` is installed.

    python benchmarks/training.py [--cases 440m-8] [--ways eager compiled graph fp8]

A case is a model and its rows of 2,048 tokens. The step is the one that a user writes: float32 weights, autocast,
clipping and fused AdamW. Times are by the wall clock, so they include the host. `compiled` compiles the blocks, `graph`
also replays the step from one CUDA graph, and `fp8` adds FP8 projections to both.
"""

import gc
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable

import torch
import torch.nn.functional as F
from records import Row
from report import Report, installed, load_package, make_parser
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
from faster_steps import WARM_UP_STEPS, InOneGraph, compile_blocks, use_fp8

MODELS = {"187m": (768, 12), "440m": (1024, 24), "1.5b": (2048, 24)}
CASES = {"187m-8": [1], "440m-8": [1, 4], "440m-8-packed": [1], "440m-1": [1], "1.5b-4": [1]}  # and their ranks
WAYS = ("eager", "compiled", "graph", "fp8")
VOCABULARY, SEQLEN, MEAN_DOCUMENT = 128256, 2048, 600
SAMPLES = 5
COLUMNS = {
    "op": "",
    "case": "",
    "rank": "",
    "ms": ".1f",
    "peak GiB": ".1f",
    "eager ms": ".1f",
    "official ms": ".1f",
    "official GiB": ".1f",
}


def config_of(size: str, rank: int) -> dict[str, Any]:
    width, depth = MODELS[size]
    ssm_cfg = {"layer": "Mamba3", "is_mimo": rank > 1, "mimo_rank": rank, "chunk_size": 64 // rank}
    return {
        "d_model": width,
        "n_layer": depth,
        "d_intermediate": 2 * width,
        "vocab_size": VOCABULARY,
        "ssm_cfg": ssm_cfg,
    }


def time_step(model: Any, loss_of: Callable[[Tensor], Tensor], ids: Tensor, in_graph: bool) -> tuple[float, float]:
    """The median ms of a step, and the most GiB that were in use."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=in_graph)

    def eager_step(batch: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step: Any = InOneGraph(eager_step) if in_graph else eager_step
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UP_STEPS + 1 + SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(ids)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[-SAMPLES:]), torch.cuda.max_memory_allocated() / 2**30


def ours(m3: Any, config: dict[str, Any], way: str, ids: Tensor, documents: dict[str, Tensor]) -> Row:
    model = m3.Mamba3LM(config, device="cuda")
    if way == "fp8":
        use_fp8(model)
    if way != "eager":
        torch.compiler.reset()
        compile_blocks(model)
    ms, peak = time_step(model, lambda x: model(x, labels=x, **documents).loss, ids, way in ("graph", "fp8"))
    return {"ms": ms, "peak GiB": peak}


def official(config: dict[str, Any], ids: Tensor) -> Row:
    model_class = installed("mamba_ssm.models.mixer_seq_simple", "MambaLMHeadModel")
    config_class = installed("mamba_ssm.models.config_mamba", "MambaConfig")
    if model_class is None or config_class is None:
        return {}
    model = model_class(config_class(**config), device="cuda")

    def loss_of(x: Tensor) -> Tensor:
        return F.cross_entropy(model(x).logits.float().flatten(0, 1), F.pad(x[:, 1:], (0, 1), value=-100).flatten())

    return dict(zip(("official ms", "official GiB"), time_step(model, loss_of, ids, False)))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["eager"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    args = parser.parse_args()

    m3 = load_package()
    report = Report("training", COLUMNS, args, case_width=13)
    chosen = [(case, rank) for case in args.cases for rank in CASES[case] if rank in args.ranks]
    for way in args.ways:
        for case, rank in chosen:
            size, rows, *packed = case.split("-")
            config, ids = config_of(size, rank), torch.randint(VOCABULARY, (int(rows), SEQLEN), device="cuda")
            starts = torch.rand(ids.shape, device="cuda") < 1 / MEAN_DOCUMENT
            documents = {"seq_idx": starts.cumsum(1).int()} if packed else {}
            release_memory()
            row = ours(m3, config, way, ids, documents)
            release_memory()
            # The official model takes no seq_idx.
            peer = official(config, ids) if way == "eager" and not packed else {}
            if way != "eager":
                row["eager ms"] = ours(m3, config, "eager", ids, documents)["ms"]
            report.add({"op": way, "case": case, "rank": rank, **row, **peer})


if __name__ == "__main__":
    main()
