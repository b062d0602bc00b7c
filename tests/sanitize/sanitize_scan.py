"""Every kind of launch of the forward and the backward, without the slow reference, for compute-sanitizer.

    export PYTHONPATH=tests PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 python tests/sanitize/sanitize_scan.py portable

Without the caching allocator, an access past a tensor is an access past its allocation. Bounds that are out of order
leave outputs unwritten, so give `--ordered` with `--tool initcheck`.
"""

import argparse

import torch
from support import HOPPER, PORTABLE, explicit_gradients, m3, make_call, random_cotangents, without
from support.cases import RAGGED, strided_call

SPECS = [
    {"seqlen": 1},
    {"seqlen": 197, "nheads": 3, "state": True, "num_angles": 5},
    {"seqlen": 65, "rank": 4, "nheads": 6, "ngroups": 2, "options": ()},
    {"seqlen": 50, "rank": 8, "headdim": 128, "norm": True, "state": True, "num_angles": 40, "per_head_angles": True},
    {"lengths": RAGGED, "rank": 2, "d_state": 64, "dtype": torch.float16, "state": True, "side_dtype": torch.float32},
    {"lengths": RAGGED, "headdim": 128, "norm": True, "per_channel_skip": True},
    {"batch": 2, "seqlen": 2001, "nheads": 1, "state": True},
    {"lengths": (901, 0, 17, 400), "nheads": 1, "rank": 4, "state": True, "headdim": 128},
]
CROWDED = {"nheads": 45, "rank": 8, "d_state": 64, "state": True}  # on an H100, a relay or two portions of heads
HOPPER_SPECS = [
    {"batch": 2, "seqlen": 1601, "nheads": 64, "d_state": 64, "num_angles": 19},
    {**CROWDED, "batch": 3, "seqlen": 160},
    {**CROWDED, "batch": 3, "seqlen": 260},
]
PORTABLE_SPECS = [
    {"seqlen": 70, "nheads": 2, "headdim": 1, "d_state": 2, "dtype": torch.float32, "state": True},
    {"seqlen": 50, "nheads": 2, "rank": 3, "headdim": 33, "d_state": 18, "state": True},
    {"lengths": (30, 0, 5), "nheads": 1, "rank": 7, "headdim": 130, "d_state": 190, "num_angles": 95, "norm": True},
    {"batch": 1, "seqlen": 700, "nheads": 1, "rank": 5, "headdim": 70, "dtype": torch.float32, "state": True},
    {**CROWDED, "batch": 6, "seqlen": 130},
]


def calls(target, ordered):
    yield from (make_call(target, **spec) for spec in SPECS + (PORTABLE_SPECS if target is PORTABLE else HOPPER_SPECS))
    yield from (strided_call(target, layout, 2) for layout in ("aligned_projection", "odd_offset"))
    for bounds in [] if ordered else ([5, 900, 100, 10**6], [-7, 1500, 1500, 0], [1500, 0, 1500, 3]):
        call = make_call(target, lengths=(500,) * 3, nheads=1, rank=4, state=True)
        yield {**call, "cu_seqlens": torch.tensor(bounds, device="cuda")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", choices=["hopper", "portable"])
    parser.add_argument("--ordered", action="store_true", help="leave out the calls with bounds out of order")
    args = parser.parse_args()
    target = HOPPER if args.path == "hopper" else PORTABLE
    for count, call in enumerate(calls(target, args.ordered), 1):
        explicit_gradients(target.backward, call, random_cotangents(target, call))
        if "initial_state" in call:
            rows = len(call["initial_state"].ssm)
            slots = torch.arange(rows, device="cuda") * 2 - 1  # from before the pool to past it
            m3.prefill(**without(call, "initial_state"), state=call["initial_state"], slots=slots, path=args.path)
        torch.cuda.synchronize()
        print(f"call {count} done")


if __name__ == "__main__":
    main()
