"""Time and memory of a training step of `Mamba` and `Mamba2` at d_model 2048, beside the official modules.

    python benchmarks/modules.py [--cases Mamba Mamba2] [--json FILE]

A step is the forward and the backward of one layer. Both times are the sums of the kernels' own.
"""

from typing import Any

from layer import BATCH, D_MODEL, DTYPE, SEQLEN, normal, pass_through
from report import Report, installed, load_package, make_parser
from timing import kernels_us, memory_bytes

CASES = ["Mamba", "Mamba2"]
COLUMNS = {
    "case": "",
    "us": ".1f",
    "kept MiB": ".0f",
    "peak MiB": ".0f",
    "official us": ".1f",
    "official kept MiB": ".0f",
    "official peak MiB": ".0f",
}


def measure(layer_class: Any) -> dict[str, float]:
    layer, u = layer_class(D_MODEL, device="cuda", dtype=DTYPE), normal(BATCH, SEQLEN, D_MODEL)
    work = pass_through(layer, D_MODEL, backward=True)
    return {
        "us": kernels_us(work),
        "kept MiB": memory_bytes(lambda: layer(u))[0] / 2**20,
        "peak MiB": memory_bytes(work)[1] / 2**20,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()

    m3 = load_package()
    report = Report("modules", COLUMNS, args)
    for case in args.cases:
        official = installed("mamba_ssm", case)
        theirs = {f"official {name}": x for name, x in measure(official).items()} if official else {}
        report.add({"case": case, **measure(getattr(m3, case)), **theirs})


if __name__ == "__main__":
    main()
