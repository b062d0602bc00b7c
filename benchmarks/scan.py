"""Time and memory of `forward`, alone and with its backward, against the roofline and the official kernels.

    python benchmarks/scan.py [--cases 1.5b long] [--ranks 1] [--passes forward] [--path portable] [--dtype float32]

The official kernels are timed if `mamba_ssm` can be imported. Their first call compiles for minutes. With
`--path portable` on a Hopper card, the official SISO kernels are held to mma.sync too, and the MIMO ones are left out.
Memory is beyond the inputs, and `kept` is beyond y too. `x time` and `x peak` are the growth at ten times the length.
"""

import importlib.util
import itertools
import os
import statistics
import time
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from records import PASSES, Row
from report import Report, dtype_name, load_package, make_parser
from timing import Ceilings, Work, graph_us, kernels_us, measure_ceilings, memory_bytes
from torch import Tensor

HEADDIM, D_STATE, NUM_ANGLES, DTYPE = 64, 128, 32, torch.bfloat16
TILE_ROWS = 64
MIB = 2**20

Call = dict[str, Tensor]


class Case(NamedTuple):
    batch: int
    seqlen: int
    nheads: int
    lengths: Optional[tuple[int, ...]] = None


CASES = {
    "train": Case(8, 2048, 32),  # what the official kernels were tuned for; first, because they autotune only once
    "1.5b": Case(4, 4096, 64),  # a layer of the released 1.5B models
    "long": Case(1, 32_768, 32),
    "packed": Case(1, 16_384, 32, (3001, 17, 1024, 5555, 64, 700, 1, 2049, 333, 3640)),
    "short": Case(1, 512, 64),
}
SMALL = Case(32, 256, 2)
SCALING = (Case(4, 2048, 64), Case(4, 20_480, 64))
COLUMNS = {
    "case": "",
    "rank": "",
    "pass": "",
    "path": "",
    "segments": "",
    "us": ",.1f",
    "roofline": ".0%",
    "workspace MiB": ",.1f",
    "kept MiB": ",.1f",
    "peak MiB": ",.0f",
    "official us": ",.1f",
    "speedup": ".2f",
    "official kept": ",.0f",
    "official peak": ",.0f",
    "x time": ".1f",
    "x peak": ".1f",
}


def make_call(
    case: Case, rank: int, dtype: torch.dtype = DTYPE, d_state: int = D_STATE, headdim: int = HEADDIM
) -> Call:
    """Random inputs of a layer with one group, shared angles, biases, gate and skip."""
    batch, seqlen, nheads, lengths = case
    ranks = (rank,) if rank > 1 else ()

    def activation(*shape: int) -> Tensor:
        return torch.randn(batch, seqlen, *shape, device="cuda", dtype=dtype)

    def parameter(*shape: int) -> Tensor:
        return torch.empty(nheads, *shape, device="cuda").uniform_(0.5, 1.5)

    dt = F.softplus(torch.randn(batch, nheads, seqlen, device="cuda") - 4)
    call = {
        "q": activation(*ranks, 1, d_state),
        "k": activation(*ranks, 1, d_state),
        "v": activation(nheads, headdim),
        "adt": -dt * F.softplus(torch.randn_like(dt)),
        "dt": dt,
        "trap": torch.randn_like(dt, dtype=dtype),
        "q_bias": parameter(*ranks, d_state),
        "k_bias": parameter(*ranks, d_state),
        "angles": activation(d_state * NUM_ANGLES // D_STATE),
        "z": activation(nheads, headdim),
        "D": parameter(),
    }
    if ranks:
        call["mimo_v"], call["mimo_o"] = parameter(rank, headdim) / rank, parameter(rank, headdim) / rank
        call["mimo_z"] = parameter(rank, headdim)
    if lengths:
        call["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
    return call


def floor_us(call: Call, rank: int, backward: bool, ceilings: Ceilings) -> float:
    """The longer of moving every tensor once and doing the matrix products at the card's best rate."""
    input_bytes, y_bytes = sum(x.nbytes for x in call.values()), call["v"].nbytes
    # Per row of a tile: Q K', the masked scores times V, Q times the state, and the state's update.
    flops_per_row = 2 * (TILE_ROWS * D_STATE + TILE_ROWS * HEADDIM + 2 * HEADDIM * D_STATE)
    moved, flops = input_bytes + y_bytes, call["dt"].numel() * rank * flops_per_row
    if backward:
        # It reads the inputs and dy and writes the gradients. It redoes each product and takes two gradients of it.
        moved, flops = moved + 2 * input_bytes + y_bytes, 4 * flops
    return max(moved / ceilings.bytes_per_us, flops / ceilings.flops_per_us)


def official_forward(call: Call, rank: int) -> Callable[[], Tensor]:
    """The official op on the same values. It takes angles for every head, in bfloat16 (SISO) or float32 (MIMO)."""
    angles = call["angles"].detach().unsqueeze(2).expand(-1, -1, call["v"].shape[2], -1)
    angles = angles.to(DTYPE if rank == 1 else torch.float32).contiguous()
    call["angles"] = angles.requires_grad_(call["angles"].requires_grad)
    names = ("Q", "K", "V", "ADT", "DT", "Trap", "Q_bias", "K_bias", "Angles", "Z")
    arguments = {name: call[name.lower()] for name in names}
    shared = {**arguments, "D": call["D"], "chunk_size": TILE_ROWS // rank, "cu_seqlens": call.get("cu_seqlens")}
    if rank == 1:
        from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

        return lambda: mamba3_siso_combined(**shared)
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo

    projections = {"MIMO_V": call["mimo_v"], "MIMO_Z": call["mimo_z"], "MIMO_Out": call["mimo_o"]}
    return lambda: mamba3_mimo(**shared, **projections, rotary_dim_divisor=D_STATE // NUM_ANGLES, dtype=DTYPE)


def with_backward(forward: Callable[[], Tensor], call: Call) -> Work:
    leaves, dy = [x for x in call.values() if x.requires_grad], torch.randn_like(call["v"])
    return lambda: torch.autograd.grad(forward(), leaves, dy)


def measure(
    m3: Any, case: Case, rank: int, op: str, ceilings: Ceilings, official: bool, path: Optional[str], dtype: torch.dtype
) -> Row:
    backward = op == "backward"
    call = {
        name: x.requires_grad_(backward and x.is_floating_point()) for name, x in make_call(case, rank, dtype).items()
    }
    plan = m3.dispatch(
        op,
        batch=case.batch,
        seqlen=case.seqlen,
        sequences=len(case.lengths) if case.lengths else None,
        nheads=case.nheads,
        headdim=HEADDIM,
        d_state=D_STATE,
        num_angles=NUM_ANGLES,
        mimo_rank=rank,
        dtype=dtype,
        path=path,
    )

    def forward() -> Tensor:
        return m3.forward(**call, path=path)

    work = with_backward(forward, call) if backward else forward
    us = graph_us(work)
    row = {
        "rank": rank,
        "pass": PASSES[backward],
        "path": plan.path,
        "dtype": dtype_name(dtype),
        "segments": plan.segments,
        "us": us,
        "roofline": floor_us(call, rank, backward, ceilings) / us,
        "workspace MiB": plan.workspace_bytes / MIB,
        "kept MiB": (memory_bytes(forward)[0] - call["v"].nbytes) / MIB,
        "peak MiB": memory_bytes(work)[1] / MIB,
    }
    if official:
        peer = official_forward(call, rank)
        peer_work = with_backward(peer, call) if backward else peer
        row["official us"] = kernels_us(peer_work)
        row["speedup"] = row["official us"] / us
        row["official kept"] = (memory_bytes(peer)[0] - call["v"].nbytes) / MIB
        row["official peak"] = memory_bytes(peer_work)[1] / MIB
    return row


def small_model_us(m3: Any, calls: int = 200, samples: int = 7) -> float:
    """The wall time of an eager forward under autograd, at a size where the host counts as much as the card."""
    call = {name: x.requires_grad_() for name, x in make_call(SMALL, 1, torch.float32, d_state=64).items()}
    times = []
    for _ in range(samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            m3.forward(**call)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / calls


def main() -> None:
    parser = make_parser(__doc__)
    names = [*CASES, "scaling", "small"]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 4])
    parser.add_argument("--passes", nargs="+", choices=["forward", "backward"], default=["forward", "backward"])
    parser.add_argument("--path", choices=["hopper", "portable", "torch"], help="default: the planner's choice")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--no-official", action="store_true", help="leave the official kernels out")
    args = parser.parse_args()

    m3 = load_package()
    official = not args.no_official and args.dtype == "bfloat16" and importlib.util.find_spec("mamba_ssm") is not None
    # Triton has a switch that keeps wgmma out of its kernels. TileLang does not read it.
    without_wgmma = args.path == "portable" and torch.cuda.get_device_capability()[0] == 9
    if without_wgmma and official:
        os.environ["DISABLE_MMA_V3"] = "1"
    ceilings = measure_ceilings()
    report = Report("scan", COLUMNS, args)

    def row_of(name: str, case: Case, rank: int, op: str, official: bool) -> Row:
        torch.cuda.empty_cache()
        return {"case": name, **measure(m3, case, rank, op, ceilings, official, args.path, getattr(torch, args.dtype))}

    for name, op, rank in itertools.product(args.cases, args.passes, args.ranks):
        if name == "scaling":
            short, long = (row_of(f"S={case.seqlen}", case, rank, op, official=False) for case in SCALING)
            report.add(short)
            report.add({**long, "x time": long["us"] / short["us"], "x peak": long["peak MiB"] / short["peak MiB"]})
        elif name in CASES:
            report.add(row_of(name, CASES[name], rank, op, official and not (without_wgmma and rank > 1)))
    if "small" in args.cases:
        report.add({"case": "small", "rank": 1, "pass": "forward", "dtype": "float32", "us": small_model_us(m3)})


if __name__ == "__main__":
    main()
