"""Looks for cliffs: shapes that take longer than a larger one, or much longer per token than a smaller one.

    python benchmarks/cliffs.py [--sweeps batch heads] [--path portable]

Each sweep raises one size at a time, and times the forward alone and with its backward. The rows at the end have
each sweep's steepest step: how much more a token costs after it.
"""

from typing import Any, NamedTuple, Optional

import torch
from records import Row
from report import Report, load_package, make_parser
from scan import Case, make_call, with_backward
from timing import graph_us

NOISE, STEEP = 1.03, 1.3
COLUMNS = {"case": "", "from": "", "to": "", "x per token": ".2f"}


class Shape(NamedTuple):
    batch: int
    seqlen: int
    nheads: int
    rank: int = 1
    d_state: int = 128
    headdim: int = 64


BATCHES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 32, 33, 48, 64]
LENGTHS = [64, 65, 255, 256, 512, 1024, 1025, 2047, 2048, 4096, 4097, 8191, 16_384, 32_769, 65_536, 131_071, 262_144]
HEADS = [2, 3, 4, 8, 12, 16, 24, 32, 33, 34, 44, 45, 48, 64, 66, 67, 68, 80, 96, 128]
# The size that grows, its values, and the shape that the others come from.
SWEEPS = {
    "batch": [("batch", BATCHES, Shape(1, 4096, 32)), ("batch", BATCHES[:13], Shape(1, 2048, 24, rank=4))],
    "length": [("seqlen", LENGTHS, Shape(1, 0, 32)), ("seqlen", LENGTHS[:13], Shape(3, 0, 48, rank=4))],
    "heads": [("nheads", HEADS, Shape(1, 16_384, 0)), ("nheads", HEADS, Shape(2, 4096, 0))],
    "tile": [
        ("rank", [1, 2, 4, 8], Shape(4, 2048, 32, d_state=d_state, headdim=headdim))
        for d_state in (64, 128)
        for headdim in (64, 128)
    ],
}


def times_us(m3: Any, shape: Shape, path: Optional[str]) -> tuple[float, float]:
    case = Case(shape.batch, shape.seqlen, shape.nheads)
    call = make_call(case, shape.rank, d_state=shape.d_state, headdim=shape.headdim)

    def forward() -> torch.Tensor:
        return m3.forward(**call, path=path)

    alone = graph_us(forward, calls=2, samples=3)
    for x in call.values():
        x.requires_grad_()
    return alone, graph_us(with_backward(forward, call), calls=2, samples=3)


def remark(us: float, smaller_us: float, growth: float) -> str:
    if us * NOISE < smaller_us:
        return "less time"
    per_token = us / smaller_us / growth
    return f"{per_token:.2f}x per token" if per_token > STEEP else ""


def sweep(m3: Any, size: str, values: list[int], base: Shape, path: Optional[str]) -> Row:
    """Print every time, and return the steepest step."""
    others = ", ".join(f"{name} {value}" for name, value in base._asdict().items() if name != size)
    print(others)
    print(f"{size:>8}{'forward us':>12}{'':17}{'with backward':>14}")
    smaller, steps = None, []
    for value in values:
        times = times_us(m3, base._replace(**{size: value}), path)
        before, growth = (smaller[1], value / smaller[0]) if smaller else (times, 1.0)
        cells = (f"{us:12,.1f}  {remark(us, other, growth):17}" for us, other in zip(times, before))
        print(f"{value:8}{''.join(cells)}".rstrip(), flush=True)
        if smaller:
            steps += [(us / other / growth, smaller[0], value) for us, other in zip(times, before)]
        smaller = value, times
    return {"case": f"{size} at {others}", "path": path, **dict(zip(("x per token", "from", "to"), max(steps)))}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--path", choices=["hopper", "portable"], help="default: the planner's choice")
    args = parser.parse_args()

    m3 = load_package()
    rows = [sweep(m3, *sizes, args.path) for name in args.sweeps for sizes in SWEEPS[name]]
    report = Report("cliffs", COLUMNS, args, case_width=72)
    for row in rows:
        report.add(row)


if __name__ == "__main__":
    main()
