"""Time of Mamba-1's scan and step, beside mamba_ssm's if it is installed, and of a whole block.

    python benchmarks/mamba1.py [scan | update | block]

The update's graph steps through many states in turn, as a model does through its layers, so that none stays in L2.
The block is that of examples/mamba1_block.py, by the wall clock and beside plain PyTorch.
"""

import sys
from pathlib import Path
from typing import Callable, NamedTuple

import torch
from records import PASSES, Row
from report import Report, dtype_name, installed, load_package, make_parser
from timing import graph_us, kernels_us, measure_ceilings, memory_bytes
from torch import Tensor

LAYERS = 24
COLUMNS = {
    "op": "",
    "case": "",
    "batch": "",
    "pass": "",
    "us": ",.1f",
    "roofline": ".0%",
    "kept MiB": ".0f",
    "peak MiB": ".0f",
    "official us": ",.1f",
    "torch us": ",.1f",
}


class Scan(NamedTuple):
    batch: int
    dim: int
    length: int
    d_state: int
    dtype: torch.dtype
    channel_last: bool = False


class Update(NamedTuple):
    batch: int
    channels: tuple[int, ...]  # (dim,) for Mamba-1, and (H, P) for Mamba-2
    d_state: int
    state_dtype: torch.dtype


SCANS = [
    Scan(16, 512, 2048, 16, torch.float32),
    Scan(16, 512, 2048, 16, torch.float32, channel_last=True),
    Scan(16, 512, 2047, 16, torch.float32),
    Scan(8, 4096, 2048, 16, torch.bfloat16),
    Scan(8, 4096, 2048, 16, torch.bfloat16, channel_last=True),
    Scan(8, 4096, 2047, 16, torch.bfloat16),
    Scan(8, 4096, 2048, 64, torch.bfloat16),
    Scan(1, 1536, 8192, 16, torch.bfloat16),
]
UPDATES = [
    Update(batch, channels, d_state, dtype)
    for channels, d_state in [((5120,), 16), ((80, 64), 128)]
    for dtype in (torch.float32, torch.bfloat16)
    for batch in (1, 16, 128)
]


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def measure_scan(scan: Callable[..., Tensor], case: Scan, timer: Callable[..., float]) -> list[Row]:
    def sequence(rows: int) -> Tensor:
        if case.channel_last:
            return normal(case.batch, case.length, rows, dtype=case.dtype).mT
        return normal(case.batch, rows, case.length, dtype=case.dtype)

    u, delta, z, dy = (sequence(case.dim) for _ in range(4))
    A, B, C = -normal(case.dim, case.d_state).exp(), sequence(case.d_state), sequence(case.d_state)
    leaves = [x.requires_grad_() for x in (u, delta, A, B, C, normal(case.dim), z, normal(case.dim) - 4)]

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(scan(*leaves, True), leaves, dy)

    with torch.no_grad():
        forward = timer(lambda: scan(*leaves, True))
    kept = memory_bytes(lambda: scan(*leaves, True))[0] - u.nbytes
    layout = ", channel-last" if case.channel_last else ""
    name = f"{case.batch} x {case.dim:,} x {case.length:,}, N {case.d_state}, {dtype_name(case.dtype)}{layout}"
    backward = {"us": timer(train), "kept MiB": kept / 2**20, "peak MiB": memory_bytes(train)[1] / 2**20}
    return [{"op": "scan", "case": name, "pass": way, **row} for way, row in zip(PASSES, [{"us": forward}, backward])]


def measure_update(update: Callable[..., Tensor], case: Update, bytes_per_us: float) -> Row:
    batch, channels, d_state, state_dtype = case
    has_heads = len(channels) == 2
    own = (channels[0], 1) if has_heads else channels
    x, z = (normal(batch, *channels, dtype=torch.bfloat16) for _ in range(2))
    dt = normal(batch, *own, dtype=torch.bfloat16).expand_as(x)
    A = (-normal(*own, 1 if has_heads else d_state).exp()).expand(*channels, d_state)
    B, C = (normal(batch, d_state, dtype=torch.bfloat16) for _ in range(2))
    D, bias = (normal(*own).expand(channels) for _ in range(2))
    states = [normal(batch, *channels, d_state, dtype=state_dtype) for _ in range(LAYERS)]
    us = graph_us(lambda: [update(state, x, dt, A, B, C, D, z, bias, True) for state in states], calls=1) / LAYERS
    name = f"{' x '.join(f'{size:,}' for size in channels)}, N {d_state}, {dtype_name(state_dtype)}"
    return {
        "op": "update",
        "case": name,
        "batch": batch,
        "us": us,
        "roofline": 2 * states[0].nbytes / bytes_per_us / us,
    }


def measure_block() -> list[Row]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    from mamba1_block import GPU_BATCH, GPU_LENGTH, Comparison

    ours, plain = Comparison(GPU_BATCH, GPU_LENGTH, "cuda").times_ms()
    name = f"{GPU_BATCH} x {GPU_LENGTH:,} tokens"
    return [
        {"op": "block", "case": name, "pass": way, "us": 1e3 * ms, "torch us": 1e3 * plain_ms}
        for way, ms, plain_ms in zip(PASSES, ours, plain)
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("op", nargs="?", choices=["scan", "update", "block"], help="by default, all")
    args = parser.parse_args()

    m3 = load_package()
    official_scan = installed("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn")
    official_update = installed("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    bytes_per_us = measure_ceilings().bytes_per_us
    report = Report("mamba1", COLUMNS, args, case_width=48)
    for case in SCANS if args.op in (None, "scan") else []:
        rows = measure_scan(m3.selective_scan_fn, case, graph_us)
        for row, official in zip(rows, measure_scan(official_scan, case, kernels_us) if official_scan else []):
            row.update({f"official {name}": official[name] for name in ("us", "kept MiB", "peak MiB") if name in row})
        for row in rows:
            report.add(row)
    for step in UPDATES if args.op in (None, "update") else []:
        row = measure_update(m3.selective_state_update, step, bytes_per_us)
        if official_update:
            row["official us"] = measure_update(official_update, step, bytes_per_us)["us"]
        report.add(row)
    for row in measure_block() if args.op in (None, "block") else []:
        report.add(row)


if __name__ == "__main__":
    main()
