"""Time Mamba-2, the convolution, the norm and the stream mixing on a GPU, each against the card's memory bandwidth.

    python benchmarks/family.py [ssd conv update norm mix] [--peers]

With --peers, the same work is also timed through PyTorch, and through mamba_ssm and causal_conv1d if they are there.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from records import PASSES, Row
from report import Report, dtype_name, installed, load_package, make_parser
from timing import graph_us, kernels_us, measure_ceilings
from torch import Tensor

BF16, F32 = torch.bfloat16, torch.float32
COLUMNS = {"op": "", "case": "", "pass": "", "us": ",.1f", "roofline": ".0%", "official us": ",.1f", "torch us": ",.1f"}
Function = Callable[..., Any]


class Case(NamedTuple):
    name: str
    ours: Function
    peers: dict[str, Optional[Function]]
    arguments: dict[str, Any]
    trains: bool = True


def rand(*shape: int, dtype: torch.dtype = F32) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def ssd_cases(m3: Any) -> Iterator[Case]:
    peers = {"official": installed("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")}
    arguments = {
        "x": rand(4, 4096, 80, 64, dtype=BF16),
        "dt": F.softplus(rand(4, 4096, 80) - 4).to(BF16),
        "A": -rand(80).exp(),
        "B": rand(4, 4096, 2, 128, dtype=BF16),
        "C": rand(4, 4096, 2, 128, dtype=BF16),
        "chunk_size": 256,
        "D": rand(80, 64),
    }
    yield Case("4 x 4,096 x 80", m3.mamba_chunk_scan_combined, peers, arguments)
    seq_idx = (torch.arange(4096, device="cuda", dtype=torch.int32) // 1000).repeat(4, 1)
    yield Case(
        "4 x 4,096 x 80, 20 documents by seq_idx",
        m3.mamba_chunk_scan_combined,
        peers,
        {**arguments, "seq_idx": seq_idx},
    )


def conv_cases(m3: Any) -> Iterator[Case]:
    def in_torch(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        return F.silu(F.conv1d(x, weight[:, None], bias, padding=3, groups=x.shape[1])[:, :, : x.shape[2]])

    peers = {"official": installed("causal_conv1d", "causal_conv1d_fn"), "torch": in_torch}
    for batch, channels, seqlen, dtype in ((4, 5376, 4096, BF16), (8, 4096, 2047, BF16), (16, 512, 2048, F32)):
        x = rand(batch, seqlen, channels, dtype=dtype).mT
        rest = {"weight": rand(channels, 4, dtype=dtype), "bias": rand(channels, dtype=dtype), "activation": "silu"}
        for layout, view in (("channels", x), ("tokens", x.contiguous())):
            name = f"{batch} x {channels:,} x {seqlen:,}, {dtype_name(dtype)}, {layout} innermost"
            yield Case(name, m3.causal_conv1d_fn, peers, {"x": view, **rest})


def update_cases(m3: Any) -> Iterator[Case]:
    for batch in (1, 128):
        arguments = {
            "x": rand(batch, 5376, dtype=BF16),
            "conv_state": rand(batch, 5376, 4, dtype=BF16),
            "weight": rand(5376, 4, dtype=BF16),
            "bias": rand(5376, dtype=BF16),
            "activation": "silu",
        }
        peers = {"official": installed("causal_conv1d", "causal_conv1d_update")}
        yield Case(f"{batch} x 5,376, bfloat16", m3.causal_conv1d_update, peers, arguments, trains=False)


def norm_cases(m3: Any) -> Iterator[Case]:
    def in_torch(x: Tensor, weight: Tensor, **options: Any) -> Any:
        total = x + options["residual"] if "residual" in options else x
        total = total * F.silu(options["z"]) if "z" in options else total
        y = F.rms_norm(total, weight.shape, weight.to(total.dtype), 1e-6).to(x.dtype)
        return (y, total) if "residual" in options else y

    def case(tokens: int, channels: int, dtype: torch.dtype, remark: str = "", **options: Any) -> Case:
        arguments = {"x": rand(tokens, channels, dtype=dtype), "weight": rand(channels, dtype=dtype), **options}
        return Case(
            f"{tokens:,} x {channels:,}, {dtype_name(dtype)}{remark}", m3.rms_norm, {"torch": in_torch}, arguments
        )

    yield case(16384, 2048, BF16)
    yield case(16384, 2560, BF16, ", float32 residual", residual=rand(16384, 2560), prenorm=True)
    yield case(16384, 5120, BF16, ", gate first", z=rand(16384, 5120, dtype=BF16), norm_before_gate=False)
    yield case(32768, 256, F32)


def mix_cases(m3: Any) -> Iterator[Case]:
    def in_torch(h: Tensor, x: Tensor) -> Tensor:
        return (h[..., None] * x[:, :, None]).sum(3)

    for streams, channels in ((4, 4096), (2, 4096), (8, 2048), (4, 4095), (4, 512)):
        arguments = {"h": rand(4, 4096, streams, streams), "x": rand(4, 4096, streams, channels, dtype=BF16)}
        peers: dict[str, Optional[Function]] = {"torch": torch.compile(in_torch, dynamic=False)}
        yield Case(f"16,384 x {streams} x {channels:,}", m3.mix_streams, peers, arguments)


SECTIONS = {"ssd": ssd_cases, "conv": conv_cases, "update": update_cases, "norm": norm_cases, "mix": mix_cases}


def outputs_of(function: Function, case: Case) -> tuple[Tensor, ...]:
    results = function(**case.arguments)
    return results if isinstance(results, tuple) else (results,)


def leaves_of(case: Case) -> list[Tensor]:
    return [x for x in case.arguments.values() if isinstance(x, Tensor) and x.is_floating_point()]


def times_us(function: Function, case: Case, timer: Function) -> list[float]:
    """Of the forward, and of the forward with the backward."""
    with torch.no_grad():
        times = [timer(lambda: function(**case.arguments))]
        cotangents = [torch.randn_like(out) for out in outputs_of(function, case)]
    if case.trains:
        leaves = [leaf.requires_grad_() for leaf in leaves_of(case)]
        times.append(timer(lambda: torch.autograd.grad(outputs_of(function, case), leaves, cotangents)))
    return times


def least_bytes(case: Case) -> list[int]:
    """The forward moves its inputs and outputs once. The backward moves a gradient for each, and the inputs again."""
    with torch.no_grad():
        outputs = sum(out.nbytes for out in outputs_of(case.ours, case))
    inputs = sum(leaf.nbytes for leaf in leaves_of(case))
    summed = case.arguments["x"].nbytes if "residual" in case.arguments else 0  # only the sum is read again
    outputs += case.arguments["conv_state"].nbytes if "conv_state" in case.arguments else 0
    return [inputs + outputs, 3 * inputs + 2 * outputs - summed]


def measure(case: Case, bytes_per_us: float, with_peers: bool) -> list[Row]:
    timer = partial(graph_us, calls=3 if case.trains else 50)  # beside a step, the start of a graph would show
    rows = [
        {"case": case.name, "pass": name, "us": us, "roofline": size / bytes_per_us / us}
        for name, us, size in zip(PASSES, times_us(case.ours, case, timer), least_bytes(case))
    ]
    for peer, function in case.peers.items():
        if with_peers and function:
            for row, us in zip(rows, times_us(function, case, kernels_us)):
                row[f"{peer} us"] = us
    return rows


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("sections", nargs="*", help="by default, all")
    parser.add_argument("--peers", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    m3 = load_package()
    bytes_per_us = measure_ceilings().bytes_per_us
    report = Report("family", COLUMNS, args, case_width=48)
    for section in args.sections or SECTIONS:
        for case in SECTIONS[section](m3):
            for row in measure(case, bytes_per_us, args.peers):
                report.add({"op": section, **row})


if __name__ == "__main__":
    main()
