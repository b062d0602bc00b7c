"""Looks for cliffs: shapes that take longer than a larger one, or much longer for their work than a smaller one.

    python benchmarks/cliffs.py [--sweeps batch heads] [--path portable]

Each sweep changes one size at a time, and times the forward alone and with its backward. The rows at the end have each
sweep's steepest step: how much more a unit of work costs after it, or how much longer less work takes. Where the
work stays the same, `x first` is the longest time over the first.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
from records import PASSES, Row
from report import Report, load_package, make_parser
from scan import Case, make_call, with_backward
from timing import graph_us

NOISE, STEEP = 1.03, 1.3
TOKENS = 16_384
COLUMNS = {"case": "", "from": "", "to": "", "in": "", "x per token": ".2f", "x first": ".2f"}


class Shape(NamedTuple):
    batch: int = 8
    seqlen: int = 2048
    nheads: int = 32
    rank: int = 1
    d_state: int = 128
    headdim: int = 64
    ngroups: int = 1
    empty: Optional[int] = None  # if given, the batch is packed, and this many empty sequences follow it


class Sweep(NamedTuple):
    title: str
    shapes: dict[int, Shape]  # by the value of what changes
    adds_work: bool  # in proportion to that value


def sweep_of(size: str, values: Sequence[int], adds_work: bool = True, **others: int) -> Sweep:
    title = size + " at " * bool(others) + ", ".join(f"{name} {value}" for name, value in others.items())
    return Sweep(title, {value: Shape(**others, **{size: value}) for value in values}, adds_work)


def shorter_sequences(title: str, **others: int) -> Sweep:
    lengths = [2048, 1024, 512, 256, 128, 64, 32, 16]
    return Sweep(title, {length: Shape(TOKENS // length, length, **others) for length in lengths}, False)


BATCHES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 32, 33, 48, 64]
LENGTHS = [64, 65, 255, 256, 512, 1024, 1025, 2047, 2048, 4096, 4097, 8191, 16_384, 32_769, 65_536, 131_071, 262_144]
HEADS = [2, 3, 4, 8, 12, 16, 24, 32, 33, 34, 44, 45, 48, 64, 66, 67, 68, 80, 96, 128]
WIDTHS = [16, 32, 48, 64, 96, 128]
SWEEPS = {
    "batch": [sweep_of("batch", BATCHES, seqlen=4096), sweep_of("batch", BATCHES[:13], nheads=24, rank=4)],
    "length": [sweep_of("seqlen", LENGTHS, batch=1), sweep_of("seqlen", LENGTHS[:13], batch=3, nheads=48, rank=4)],
    "heads": [sweep_of("nheads", HEADS, batch=1, seqlen=TOKENS), sweep_of("nheads", HEADS, batch=2, seqlen=4096)],
    "short": [shorter_sequences("seqlen of a batch"), shorter_sequences("seqlen of a pack", empty=0)],
    "empty": [sweep_of("empty", [0, 8, 32, 128, 512, 1024, 4096], adds_work=False)],
    "groups": [sweep_of("ngroups", [1, 2, 4, 8, 16, 32], adds_work=False)],
    "small": [
        sweep_of("headdim", WIDTHS),
        sweep_of("d_state", WIDTHS),
        sweep_of("rank", range(1, 9)),
        sweep_of("rank", [1, 2, 4, 8], batch=4, d_state=64, headdim=128),
    ],
}


def times_us(m3: Any, shape: Shape, path: Optional[str]) -> tuple[float, float]:
    case = Case(shape.batch, shape.seqlen, shape.nheads)
    if shape.empty is not None:
        case = Case(1, shape.batch * shape.seqlen, shape.nheads, (shape.seqlen,) * shape.batch + (0,) * shape.empty)
    call = make_call(case, shape.rank, d_state=shape.d_state, headdim=shape.headdim)
    for name in ("q", "k"):
        call[name] = call[name].repeat_interleave(shape.ngroups, -2)

    def forward() -> torch.Tensor:
        return m3.forward(**call, path=path)

    alone = graph_us(forward, calls=2, samples=3)
    for x in call.values():
        x.requires_grad_(x.is_floating_point())
    return alone, graph_us(with_backward(forward, call), calls=2, samples=3)


def remark(us: float, earlier_us: float, growth: float) -> str:
    if growth > 1 and us * NOISE < earlier_us:
        return "less time"
    per_token = us / earlier_us / growth
    return f"{per_token:.2f}x per token" if per_token > STEEP else ""


def steps_of(times: dict[int, float], adds_work: bool) -> Iterator[tuple[float, int, int]]:
    """Between neighbours, in both directions: how much dearer, from which value and to which."""
    for before, after in zip(times, list(times)[1:]):
        yield times[after] / times[before] / (after / before if adds_work else 1), before, after
        yield times[before] / times[after], after, before


def run(m3: Any, name: str, sweep: Sweep, path: Optional[str]) -> Row:
    """Print every time, and return the steepest step."""
    print(f"{sweep.title}\n{'':8}{'forward us':>12}{'':19}{'with backward':>12}")
    times: dict[int, tuple[float, float]] = {}
    for value, shape in sweep.shapes.items():
        earlier = next(reversed(times), value)
        times[value], growth = times_us(m3, shape, path), value / earlier if sweep.adds_work else 1
        cells = (f"{us:12,.1f}  {remark(us, other, growth):17}" for us, other in zip(times[value], times[earlier]))
        print(f"{value:8}{''.join(cells)}".rstrip(), flush=True)
    passes = {label: dict(zip(times, column)) for label, column in zip(PASSES, zip(*times.values()))}
    steepest = max((*step, label) for label, column in passes.items() for step in steps_of(column, sweep.adds_work))
    row = {"case": sweep.title, "sweep": name, "path": path, **dict(zip(("x per token", "from", "to", "in"), steepest))}
    if not sweep.adds_work:
        row["x first"] = max(max(column.values()) / next(iter(column.values())) for column in passes.values())
    return row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--path", choices=["hopper", "portable"], help="default: the planner's choice")
    args = parser.parse_args()

    m3 = load_package()
    rows = [run(m3, name, sweep, args.path) for name in args.sweeps for sweep in SWEEPS[name]]
    report = Report("cliffs", COLUMNS, args, case_width=48)
    for row in rows:
        report.add(row)


if __name__ == "__main__":
    main()
