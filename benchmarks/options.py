"""What three choices cost the scan: `batch_invariant`, groups that are expanded from one, and float32.

python benchmarks/options.py [--ops invariance groups precision]
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from records import PASSES, Row
from report import Report, load_package, make_parser
from scan import CASES, Call, make_call, with_backward
from timing import graph_us

COLUMNS = {"op": "", "case": "", "rank": "", "pass": "", "us": ",.1f", "x default": ".2f"}
time_us = functools.partial(graph_us, calls=2, samples=5)


def both_passes(m3: Any, call: Call, **fields: Any) -> Iterator[Row]:
    forward = functools.partial(m3.forward, **call)
    yield {**fields, "pass": PASSES[0], "us": time_us(forward)}
    for x in call.values():
        x.requires_grad_()
    yield {**fields, "pass": PASSES[1], "us": time_us(with_backward(forward, call))}


def invariance(m3: Any) -> Iterator[Row]:
    for name, case in CASES.items():
        for rank in (1, 4):
            forward = functools.partial(m3.forward, **make_call(case, rank))
            default, us = time_us(forward), time_us(functools.partial(forward, batch_invariant=True))
            yield {"case": name, "rank": rank, "us": us, "x default": us / default}


def groups(m3: Any) -> Iterator[Row]:
    case = CASES["train"]
    layouts = {
        "one group": lambda x: x,
        "expanded to every head": lambda x: x.expand(-1, -1, case.nheads, -1),
        "a group for each head": lambda x: x.repeat(1, 1, case.nheads, 1),
    }
    for name, layout in layouts.items():
        call = make_call(case, 1)
        yield from both_passes(m3, {**call, "q": layout(call["q"]), "k": layout(call["k"])}, case=name)


def precision(m3: Any) -> Iterator[Row]:
    before = torch.get_float32_matmul_precision()
    for name, dtype, setting in [
        ("float32", torch.float32, "highest"),
        ("float32 with TF32 allowed", torch.float32, "high"),
        ("bfloat16", torch.bfloat16, before),
    ]:
        torch.set_float32_matmul_precision(setting)
        yield from both_passes(m3, make_call(CASES["train"], 1, dtype), case=name)


OPS = {"invariance": invariance, "groups": groups, "precision": precision}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    args = parser.parse_args()

    m3 = load_package()
    report = Report("options", COLUMNS, args, case_width=26)
    for name in args.ops:
        for row in OPS[name](m3):
            report.add({"op": name, **row})


if __name__ == "__main__":
    main()
