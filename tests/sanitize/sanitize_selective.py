"""Every kind of launch of the Mamba-1 scan and of the step, without the slow reference, for compute-sanitizer.

    export PYTHONPATH=tests PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 python tests/sanitize/sanitize_selective.py

The scans load B, C and A ahead of their use and drop the excess, which `--tool initcheck` would report.
"""

import torch
from support import m3
from support.selective import WIDE, channel_last, cotangents_for, make_scan, results

SCANS = [
    {"dim": 33, "length": 1, "d_state": 1},
    {"dim": 40, "length": 0, "options": ("initial_state",)},
    {"dim": 38, "length": 197, "d_state": 18, "B": 2, "C": "constant"},
    {"batch": 1, "dim": 64, "length": 448, "d_state": 5, "options": ("initial_state",)},
    {"batch": 1, "dim": 8, "length": 70, "d_state": 256},
    {"batch": 140, "dim": 96, "length": 192, "d_state": 4},
]
STEPS = [((150,), 16, False), ((3, 5), 256, True), ((3, 5), 256, False), ((2, 37), 131, False)]


def main():
    for dtype in (torch.float32, torch.bfloat16):
        for spec in SCANS:
            for layout in (torch.clone, channel_last):
                call = make_scan("cuda", dtype, **spec)
                call.update({name: layout(call[name]) for name in WIDE if name in call})
                dy, dlast = cotangents_for(call)
                results(call, (layout(dy), dlast))
        for channels, d_state, expanded in STEPS:
            state, x, B = (
                torch.randn(4, *shape, device="cuda", dtype=dtype)
                for shape in ((*channels, d_state), channels, (d_state,))
            )
            A = (-torch.rand(*channels, 1 if expanded else d_state, device="cuda")).expand(*channels, d_state)
            indices = torch.tensor([3, -1, 4, 0], device="cuda")
            m3.selective_state_update(state, x, x, A, B, B, x[0], x, x[0], True, indices)
        torch.cuda.synchronize()
        print(f"{dtype} done")


if __name__ == "__main__":
    main()
