"""Time of `step` against the roofline, and what slots, drafts, stochastic rounding and an eager call cost.

    python benchmarks/step.py [--batches 1 128] [--ranks 1] [--states float32] [--json FILE]

A graph steps through many pools in turn, as a model does through its layers, so that no state stays in L2.
"""

import itertools
import statistics
import time
from typing import Any

import torch
from records import Row
from report import Report, load_package, make_parser
from scan import D_STATE, DTYPE, HEADDIM, NUM_ANGLES, Call, Case, make_call
from timing import Ceilings, Work, graph_us, measure_ceilings

NHEADS, LAYERS, DRAFT = 64, 24, 4
TOKEN_AXIS = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}
# Those that start with `x` are multiples of `us`.
COLUMNS = {
    "batch": "",
    "state": "",
    "rank": "",
    "us": ".2f",
    "roofline": ".0%",
    "alone us": ".2f",
    "x slots": ".3f",
    "x draft": ".2f",
    "x seed": ".2f",
    "host us": ".1f",
}


def one_token(call: Call) -> Call:
    return {name: x.select(TOKEN_AXIS[name], 0) if name in TOKEN_AXIS else x for name, x in call.items()}


def host_us(work: Work, calls: int = 100, samples: int = 9) -> float:
    """The median time that the host spends in a call. So few do not fill the queue, so it never waits for the card."""
    times = []
    for _ in range(samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / calls


def measure(m3: Any, batch: int, state: str, rank: int, ceilings: Ceilings) -> Row:
    sizes = {"nheads": NHEADS, "headdim": HEADDIM, "d_state": D_STATE, "num_angles": NUM_ANGLES, "mimo_rank": rank}
    dtypes = {"dtype": DTYPE, "ssm_dtype": getattr(torch, state)}
    pools = [m3.allocate_state(batch, **sizes, **dtypes, device="cuda") for _ in range(LAYERS)]
    for pool in pools:
        pool.ssm.normal_()
    call, draft = one_token(make_call(Case(batch, 1, NHEADS), rank)), make_call(Case(batch, DRAFT, NHEADS), rank)
    slots, seed = (
        torch.randperm(batch, device="cuda", dtype=torch.int32),
        torch.ones(1, device="cuda", dtype=torch.int64),
    )

    def layer_us(work: Any) -> float:
        return graph_us(lambda: [work(pool) for pool in pools], calls=1, samples=7) / LAYERS

    def step_us(**arguments: Any) -> float:
        return layer_us(lambda pool: m3.step(**arguments, state=pool))

    us = step_us(**call)
    # Back to back, a step's launch overlaps the one before. A small kernel of PyTorch's between them prevents that.
    spacer = torch.zeros(1, device="cuda")
    spaced_us = layer_us(lambda pool: (spacer.neg_(), m3.step(**call, state=pool)))
    row = {
        "batch": batch,
        "state": state,
        "rank": rank,
        "us": us,
        "roofline": 2 * pools[0].ssm.nbytes / ceilings.bytes_per_us / us,
        "alone us": spaced_us - layer_us(lambda _: spacer.neg_()),
        "x slots": step_us(**call, slots=slots) / us,
        "x draft": step_us(**draft) / us,
        "host us": host_us(lambda: m3.step(**call, state=pools[0], slots=slots)),
    }
    if state != "float32":
        row["x seed"] = step_us(**call, seed=seed) / us
    return row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--ranks", nargs="+", type=int, choices=range(1, 9), default=[1, 4])
    parser.add_argument(
        "--states", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32", "bfloat16"]
    )
    args = parser.parse_args()

    m3 = load_package()
    ceilings = measure_ceilings()
    report = Report("step", COLUMNS, args)
    for state, batch, rank in itertools.product(args.states, args.batches, args.ranks):
        report.add(measure(m3, batch, state, rank, ceilings))


if __name__ == "__main__":
    main()
