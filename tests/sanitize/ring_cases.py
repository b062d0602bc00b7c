"""The step with a ring, and the flush."""

import torch
from support import m3, make_call, map_tensors
from support.family import misaligned

from .case import Case
from .scan_cases import BF16, F16, F32, target_on


def ring(device, draft, window=4, is_packed=False, is_aligned=True, headdim=64, d_state=128, **spec):
    """From position 0, past two folds and a rollback, to positions that the ring cannot serve."""
    target = target_on(device, "portable")
    sizes = {"lengths": (draft, 0, 1)} if is_packed else {"batch": 3, "seqlen": draft}
    call = make_call(target, **sizes, nheads=2, headdim=headdim, d_state=d_state, state=True, **spec)
    call = call if is_aligned else map_tensors(misaligned, call)
    state, slots = call.pop("initial_state"), torch.tensor([2, -1, 0], device=device)
    ring = m3.allocate_ring(state, window, draft, dtype=call["v"].dtype)
    common = {"state": state, "ring": ring, "slots": slots, "seed": slots[:, None], "path": target.path}
    for step in range(2 * window // draft + 2):
        positions = torch.tensor([step * draft, 0, step], device=device)
        m3.step(**call, **common, positions=positions)
    for wrong in ([-1, 0, 1000], [2**31 - 1, 0, 2**40]):
        m3.step(**call, **common, positions=torch.tensor(wrong, device=device))
        m3.flush(**common, positions=torch.tensor(wrong, device=device), mimo_v=call.get("mimo_v"))
    for at in (positions, 0 * positions):
        out_slots = torch.tensor([1, -1, 0], device=device)
        m3.flush(**common, positions=at, out_slots=out_slots, mimo_v=call.get("mimo_v"))


RING = [
    Case(ring, {"draft": 1, "ssm_dtype": BF16}),
    Case(ring, {"draft": 1, "rank": 4}),
    Case(ring, {"draft": 6, "norm": True}),
    Case(ring, {"draft": 6, "rank": 4, "ssm_dtype": BF16, "is_packed": True}),
    Case(ring, {"draft": 1, "window": 1, "headdim": 1, "d_state": 2, "options": (), "dtype": F16}),
    Case(ring, {"draft": 3, "rank": 3, "headdim": 33, "d_state": 130, "norm": True, "is_aligned": False}),
    # Too large for shared memory to mirror.
    Case(ring, {"draft": 2, "window": 2, "rank": 8, "headdim": 130, "d_state": 256, "norm": True, "dtype": F32}),
]
