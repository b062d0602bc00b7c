"""Load the package, then run a forward, a backward and a few decode steps, each checked against the reference."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Callable

import torch
import torch.nn.functional as F
from kernels import get_kernel
from torch import Tensor

os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
m3 = get_kernel("org/mamba3", version=1, trust_remote_code=True)

ON_GPU = torch.cuda.is_available() and "-cpu-" not in Path(str(m3.__file__)).parent.name
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HEADDIM, D_STATE, NUM_ANGLES, DTYPE = 64, 128, 32, torch.bfloat16
PROMPT, STEPS = 128, 4
TOKEN_AXIS = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}

Call = dict[str, Tensor]


def random_call(batch: int, seqlen: int, nheads: int, rank: int) -> Call:
    ranks = (rank,) if rank > 1 else ()
    dt = 0.1 * torch.rand(batch, nheads, seqlen)
    call = {
        "q": torch.randn(batch, seqlen, *ranks, 1, D_STATE, dtype=DTYPE),
        "k": torch.randn(batch, seqlen, *ranks, 1, D_STATE, dtype=DTYPE),
        "v": torch.randn(batch, seqlen, nheads, HEADDIM, dtype=DTYPE),
        "adt": -F.softplus(torch.randn_like(dt)) * dt,
        "dt": dt,
        "trap": torch.randn_like(dt),
        "q_bias": torch.ones(nheads, rank, D_STATE),
        "k_bias": torch.ones(nheads, rank, D_STATE),
        "angles": torch.randn(batch, seqlen, NUM_ANGLES, dtype=DTYPE),
        "z": torch.randn(batch, seqlen, nheads, HEADDIM, dtype=DTYPE),
        "D": torch.ones(nheads),
    }
    if ranks:
        call.update({name: torch.rand(nheads, rank, HEADDIM) for name in ("mimo_v", "mimo_z", "mimo_o")})
    return call


def token(call: Call, t: int) -> Call:
    return {name: x.select(TOKEN_AXIS[name], t) if name in TOKEN_AXIS else x for name, x in call.items()}


def prompt(call: Call) -> Call:
    return {name: x.narrow(TOKEN_AXIS[name], 0, PROMPT) if name in TOKEN_AXIS else x for name, x in call.items()}


def sizes(nheads: int, rank: int) -> dict[str, object]:
    shape = {"nheads": nheads, "headdim": HEADDIM, "d_state": D_STATE, "num_angles": NUM_ANGLES}
    return {**shape, "mimo_rank": rank, "dtype": DTYPE, "device": DEVICE}


def relative_error(got: Tensor, want: Tensor) -> float:
    return (torch.dist(got.double(), want) / want.norm()).item()


def check(rank: int) -> bool:
    """Compare a short input with the float64 recurrence, and say whether the promised accuracy holds."""
    nheads = 4
    with DEVICE:
        call = random_call(1, PROMPT + STEPS, nheads, rank)
    y = m3.forward(**call)
    dy = torch.randn_like(y)
    gradients = m3.backward(dy, **call)
    state = m3.allocate_state(1, **sizes(nheads, rank))
    m3.prefill(**prompt(call), state=state)
    decoded = torch.stack([m3.step(**token(call, PROMPT + t), state=state) for t in range(STEPS)], dim=1)

    exact = {name: x.double().requires_grad_() for name, x in call.items()}
    want = m3.reference(**exact)
    wanted = torch.autograd.grad(want, list(exact.values()), dy.double())
    errors = {name: relative_error(getattr(gradients, name), x) for name, x in zip(exact, wanted)}
    findings = [
        ("y", relative_error(y, want), 5e-3),
        ("gradient of the angles", errors.pop("angles"), 2e-2),
        ("worst other gradient", max(errors.values()), 1e-2),
        (f"{STEPS} steps after a prefill", relative_error(decoded, want[:, PROMPT:]), 5e-3),
    ]
    print(f"  Error against the float64 reference, {PROMPT + STEPS} tokens")
    for name, found, bound in findings:
        print(f"    {name:26}{found:.1e}  {'within' if found <= bound else 'ABOVE'} {bound:.0e}")
    return all(found <= bound for _, found, bound in findings)


def wall_ms(work: Callable[[], object]) -> float:
    calls, times = 10 if ON_GPU else 1, []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:]) / calls


def show_speed(rank: int) -> None:
    batch, seqlen, nheads = (4, 4096, 64) if ON_GPU else (1, 512, 4)
    with DEVICE:
        call = random_call(batch, seqlen, nheads, rank)
    dy, one_token = torch.randn_like(call["v"]), token(call, 0)
    state = m3.allocate_state(batch, **sizes(nheads, rank))
    print(f"  Plan and time per call, host included: batch {batch}, {seqlen} tokens, {nheads} heads")
    for op, length, work in [
        ("forward", seqlen, lambda: m3.forward(**call)),
        ("backward", seqlen, lambda: m3.backward(dy, **call)),
        ("step", 1, lambda: m3.step(**one_token, state=state)),
    ]:
        plan = m3.dispatch(op, batch=batch, seqlen=length, **sizes(nheads, rank))
        print(f"    {op:9}{wall_ms(work):9.3f} ms  {plan}")


def main() -> None:
    if ON_GPU:
        print(f"Running the CUDA variant on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU, or no CUDA build: running the CPU variant on the torch path, at a small size.")
    torch.manual_seed(0)
    accurate = True
    for rank in (1, 4):
        print("\nSISO" if rank == 1 else f"\nMIMO, rank {rank}")
        accurate &= check(rank)
        show_speed(rank)
    if not accurate:
        sys.exit("An error is above its bound.")


if __name__ == "__main__":
    main()
