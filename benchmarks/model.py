"""`Mamba3LM` at the size of the released 1.5B models, with random weights: generation, and a training step.

    python benchmarks/model.py [--ops generate] [--ranks 1]

Times are by the wall clock, so they include the host. Those of `generate` are for one token.
"""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from records import Row
from report import Report, load_package, make_parser
from timing import Work, memory_bytes

SIZES = {"d_model": 2048, "d_intermediate": 4096, "n_layer": 24, "vocab_size": 128256}
PROMPT, NEW_TOKENS, LONGER_PROMPT = 16, 40, 128
TRAINING_BATCH = (2, 4096)
COLUMNS = {"op": "", "case": "", "rank": "", "ms": ".2f", "kept GiB": ".1f"}


def wall_ms(work: Work) -> float:
    """The best of three calls. The first warms up, and the second may capture a graph."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def token_ms(model: Any, batch: int, cg: bool) -> float:
    """The difference between two lengths leaves out the prompt."""
    prompts = torch.randint(SIZES["vocab_size"], (batch, PROMPT), device="cuda")
    short = wall_ms(lambda: model.generate(prompts, max_new_tokens=1, cg=cg))
    return (wall_ms(lambda: model.generate(prompts, max_new_tokens=1 + NEW_TOKENS, cg=cg)) - short) / NEW_TOKENS


def first_token_ms(model: Any) -> float:
    prompt = torch.randint(SIZES["vocab_size"], (1, LONGER_PROMPT), device="cuda")
    return wall_ms(lambda: model.generate(prompt, max_new_tokens=1))


def training_step(model: Any, checkpointed: bool) -> tuple[float, float]:
    """The time of a forward and backward, and the GiB that the blocks keep between the two."""
    model.backbone.gradient_checkpointing = checkpointed
    tokens = torch.randint(SIZES["vocab_size"], TRAINING_BATCH, device="cuda")

    def step() -> None:
        F.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten()).backward()
        model.zero_grad()

    return wall_ms(step), memory_bytes(lambda: model.backbone(tokens))[0] / 2**30


def generation(model: Any) -> Iterator[Row]:
    yield {"case": f"the first, after {LONGER_PROMPT} at batch 1", "ms": first_token_ms(model)}
    for batch, cg in ((1, True), (128, True), (1, False)):
        yield {"case": f"batch {batch}" if cg else f"batch {batch}, no graph", "ms": token_ms(model, batch, cg)}


def training(model: Any) -> Iterator[Row]:
    for case in ("plain", "checkpointed"):
        ms, kept = training_step(model, case == "checkpointed")
        yield {"case": case, "ms": ms, "kept GiB": kept}


OPS = {"generate": generation, "train": training}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    args = parser.parse_args()

    m3 = load_package()
    report = Report("model", COLUMNS, args, case_width=31)
    for rank in args.ranks:
        ssm_cfg = {"is_mimo": rank > 1, "mimo_rank": rank}
        model = m3.Mamba3LM({**SIZES, "ssm_cfg": ssm_cfg}, device="cuda", dtype=torch.bfloat16)
        for name in args.ops:
            for row in OPS[name](model):
                report.add({"op": name, "rank": rank, **row})


if __name__ == "__main__":
    main()
