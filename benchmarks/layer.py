"""Time and memory of `Mamba3` at d_model 2048, and the time of its two projections alone.

    python benchmarks/layer.py [--cases forward backward] [--ranks 1] [--json FILE]

`backward` is the forward and the backward. A step's graph goes through several layers, so that no weight stays in L2.
Matrix products alone can hold the card at its power limit, so `us` less `projections us` is not the time of the rest.
"""

import importlib.util
import itertools
from typing import Any

import torch
from report import Report, load_package, make_parser
from step import host_us
from timing import Work, graph_us, kernels_us, memory_bytes

D_MODEL, BATCH, SEQLEN, DTYPE = 2048, 4, 4096, torch.bfloat16
STEP_LAYERS, STEP_CACHES = 6, 24
CASES = ["forward", "backward", "step-1", "step-128"]
COLUMNS = {
    "case": "",
    "rank": "",
    "us": ".1f",
    "projections us": ".1f",
    "host us": ".0f",
    "kept MiB": ".0f",
    "peak MiB": ".0f",
    "official us": ".1f",
}


def build(layer_class: Any, rank: int) -> Any:
    return layer_class(D_MODEL, is_mimo=rank > 1, mimo_rank=rank, chunk_size=64 // rank, device="cuda", dtype=DTYPE)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=DTYPE)


def pass_through(module: Any, width: int, backward: bool) -> Work:
    u = normal(BATCH, SEQLEN, width).requires_grad_()
    if not backward:
        return torch.no_grad()(lambda: module(u))
    dy = torch.randn_like(module(u))
    return lambda: torch.autograd.grad(module(u), [u, *module.parameters()], dy)


def measure_sequences(m3: Any, official: Any, rank: int, backward: bool) -> dict[str, float]:
    layer = build(m3.Mamba3, rank)
    work = pass_through(layer, D_MODEL, backward)
    projections = [pass_through(part, part.in_features, backward) for part in (layer.in_proj, layer.out_proj)]
    row = {
        "us": graph_us(work),
        "projections us": graph_us(lambda: [project() for project in projections]),
        "host us": host_us(work, calls=5, samples=5),
        "peak MiB": memory_bytes(work)[1] / 2**20,
    }
    if backward:
        u = normal(BATCH, SEQLEN, D_MODEL)
        row["kept MiB"] = memory_bytes(lambda: layer(u))[0] / 2**20
    if official:
        row["official us"] = kernels_us(pass_through(build(official, rank), D_MODEL, backward))
    return row


def decoding(layers: list[Any], batch: int) -> Work:
    u = normal(batch, D_MODEL)
    pairs = [(layer, layer.allocate_inference_cache(batch, 1)) for layer in layers]
    return lambda: [layer.step(u, *cache) for layer, cache in pairs]


@torch.no_grad()
def measure_steps(m3: Any, official: Any, rank: int, batch: int) -> dict[str, float]:
    def stack(layer_class: Any) -> list[Any]:
        return [build(layer_class, rank) for _ in range(STEP_LAYERS)] * (STEP_CACHES // STEP_LAYERS)

    layers = stack(m3.Mamba3)
    work, u, y = decoding(layers, batch), normal(batch, D_MODEL), normal(batch, layers[0].d_inner)
    row = {
        "us": graph_us(work, calls=1),
        "projections us": graph_us(lambda: [(layer.in_proj(u), layer.out_proj(y)) for layer in layers], calls=1),
        "host us": host_us(work, calls=1),
    }
    if official:
        row["official us"] = graph_us(decoding(stack(official), batch), calls=1)
    return {name: total / STEP_CACHES for name, total in row.items()}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--ranks", nargs="+", type=int, choices=range(1, 9), default=[1, 4])
    args = parser.parse_args()

    m3 = load_package()
    official = importlib.import_module("mamba_ssm").Mamba3 if importlib.util.find_spec("mamba_ssm") else None
    report = Report("layer", COLUMNS, args)
    for case, rank in itertools.product(args.cases, args.ranks):
        if case.startswith("step"):
            figures = measure_steps(m3, official, rank, int(case.removeprefix("step-")))
        else:
            figures = measure_sequences(m3, official, rank, case == "backward")
        report.add({"case": case, "rank": rank, **figures})


if __name__ == "__main__":
    main()
