"""Time of `step` against the roofline, and what slots, drafts, a ring, stochastic rounding and an eager call cost.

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

NHEADS, LAYERS, DRAFT, WINDOW = 64, 24, 4, 8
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
    "ring us": ".2f",
    "ring draft us": ".1f",
    "stored draft us": ".1f",
    "ring share": ".0%",
    "ring draft share": ".0%",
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


def with_ring(m3: Any, pools: list[Any], call: Call, draft: Call, length: int) -> tuple[float, float]:
    """The time of a step, and the ring's bytes as a share of the pool's. Half of a draft is kept.

    Rows start one after another, so that they do not fold together. A replay goes through a whole window, so that a
    small batch folds its share.
    """
    rings = [m3.allocate_ring(pool, WINDOW, length) for pool in pools]
    rows = torch.arange(len(pools[0].ssm), device="cuda")
    positions, kept = -(rows % WINDOW), max(length // 2, 1)

    def advance(inputs: Call, slots: torch.Tensor, tokens: int) -> None:
        for pool, ring in zip(pools, rings):
            m3.step(**inputs, state=pool, slots=slots, ring=ring, positions=positions)
        positions.add_(tokens)

    for _ in range(WINDOW):
        advance(call, rows.where(positions >= 0, -1), 1)
    us = graph_us(lambda: advance(call if length == 1 else draft, rows, kept), calls=WINDOW // kept, samples=3)
    return us / len(pools), rings[0].entries.nbytes / sum(part.nbytes for part in pools[0])


def stored_draft_us(m3: Any, pools: list[Any], draft: Call) -> float:
    """A draft that can be rolled back without a ring: each token's state is stored in a row of its own."""
    batch = len(pools[0].ssm)
    large = [m3.State(*map(torch.cat, zip(*pools[first : first + DRAFT]))) for first in range(0, LAYERS, DRAFT)]
    candidates = torch.arange(batch * DRAFT, device="cuda").view(batch, DRAFT)
    indices = {"slots": candidates[:, 0], "out_slots": candidates}
    return graph_us(lambda: [m3.step(**draft, state=pool, **indices) for pool in large], samples=3) / len(large)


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
    row["ring us"], row["ring share"] = with_ring(m3, pools, call, draft, 1)
    row["ring draft us"], row["ring draft share"] = with_ring(m3, pools, call, draft, DRAFT)
    row["stored draft us"] = stored_draft_us(m3, pools, draft)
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
