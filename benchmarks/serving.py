"""A batch of decodes and prompts through `Mamba3` at d_model 2048: in one call, and as `step` and then `prefill`.

    python benchmarks/serving.py [--ranks 1] [--json FILE]

A case is the number of decodes, and the number and length of the prompts. Both ways include the projections.
"""

import itertools
from typing import Any

import torch
from layer import D_MODEL, STEP_LAYERS, build, normal
from report import Report, load_package, make_parser
from step import host_us
from timing import graph_us

CASES = [(16, 1, 128), (128, 2, 256), (128, 4, 512)]
COLUMNS = {"case": "", "rank": "", "us": ".1f", "apart us": ".1f", "host us": ".0f", "apart host us": ".0f"}


@torch.no_grad()
def measure(m3: Any, layers: list[Any], decodes: int, prompts: int, length: int) -> dict[str, float]:
    pools = [layer.allocate_inference_cache(decodes + prompts) for layer in layers]
    u, bounds = normal(decodes + prompts * length, D_MODEL), length * torch.arange(prompts + 1, device="cuda")
    decoding, prompting = torch.arange(decodes + prompts, device="cuda").split([decodes, prompts])
    batch = m3.Decodes(decoding), m3.Prompts(bounds, prompting)

    def together() -> None:
        for layer, pool in zip(layers, pools):
            layer.out_proj(layer.mix_projected(layer.in_proj(u), pool, *batch))

    def apart() -> None:
        for layer, pool in zip(layers, pools):
            layer.step(u[:decodes], *pool, slots=decoding)
            layer.prefill(u[None, decodes:], pool, slots=prompting, cu_seqlens=bounds)

    row = {"us": graph_us(together, calls=1), "apart us": graph_us(apart, calls=1)}
    row |= {"host us": host_us(together, calls=1), "apart host us": host_us(apart, calls=1)}
    return {name: total / len(layers) for name, total in row.items()}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, choices=range(1, 9), default=[1, 4])
    args = parser.parse_args()

    m3, report = load_package(), Report("serving", COLUMNS, args)
    for rank, case in itertools.product(args.ranks, CASES):
        layers = [build(m3.Mamba3, rank) for _ in range(STEP_LAYERS)]
        report.add({"case": "{} + {} x {}".format(*case), "rank": rank, **measure(m3, layers, *case)})


if __name__ == "__main__":
    main()
