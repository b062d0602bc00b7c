"""What every launch of a kernel goes through."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import HOPPER, PORTABLE_FLOAT32, TESTS, m3, make_call, on, plan_for, without

STEPS = 10_000
DEFAULT_SHARED_LIMIT = 48 * 1024


def large_steps(target):
    """Two steps that one kernel serves, with different amounts of shared memory."""
    sizes = {"batch": 1, "seqlen": 1, "nheads": 1, "headdim": 256, "d_state": 256, "state": True}
    return [make_call(target, rank=rank, **sizes) for rank in (6, 8)]


@on(PORTABLE_FLOAT32)
def test_threads_launch_one_kernel_with_different_shared_memory(target):
    calls = large_steps(target)
    fewer, more = (plan_for("step", target, call).shared_bytes for call in calls)
    assert DEFAULT_SHARED_LIMIT < fewer < more
    nowhere = torch.tensor([-1], device=target.device)
    start = threading.Barrier(len(calls))

    def step(call):
        return m3.step(**without(call, "initial_state"), state=call["initial_state"], out_slots=nowhere)

    def repeat(call):
        start.wait()
        for _ in range(STEPS):
            y = step(call)
        return y

    wanted = [step(call) for call in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        for got, want in zip(pool.map(repeat, calls), wanted):
            assert torch.equal(got, want)


# It launches none of torch's own kernels, which would lack their code too.
SCAN_OF_EMPTY_TENSORS = """
import torch
from support import m3

q, k, v = (torch.empty(1, 64, 1, 64, dtype=torch.bfloat16, device="cuda") for _ in range(3))
adt, dt, trap = (torch.empty(1, 1, 64, device="cuda") for _ in range(3))
m3.forward(q, k, v, adt, dt, trap, path="hopper")
"""


@on(HOPPER)
def test_a_build_without_code_for_the_card_says_so(target):
    # The driver is told to ignore all machine code, and the hopper kernels have no PTX.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]), "CUDA_FORCE_PTX_JIT": "1"}
    command = [sys.executable, "-c", SCAN_OF_EMPTY_TENSORS]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert f"code for {torch.cuda.get_device_name()} (compute capability 9.0)" in result.stderr, result.stderr
    assert "--card 9.0" in result.stderr


@on(PORTABLE_FLOAT32)
@pytest.mark.parametrize("written", range(5), ids=["angle", "ssm", "k", "v", "y"])
def test_a_step_is_not_repeated_unchecked_into_another_layout(target, written):
    call = make_call(target, batch=3, seqlen=1, nheads=5, options=("angles",), state=True)
    tensors = [call[name] for name in ("q", "k", "v", "adt", "dt", "trap", "angles")]
    present = 0b100111111
    targets = [*call["initial_state"], torch.empty_like(call["v"])]

    def run(op):
        return op(tensors, present, True, True, 1e-5, False, *targets, None, None, None)

    run(m3._ops.ops.portable_step)
    assert run(m3._ops.ops.repeat_step)
    targets[written] = targets[written][:1].expand_as(targets[written])
    assert not run(m3._ops.ops.repeat_step)


def test_a_card_with_fewer_sms_than_the_backward_has_rounds():
    sizes = {"batch": 64, "seqlen": 2**18, "nheads": 32, "ngroups": 1, "headdim": 64, "d_state": 128, "num_angles": 32}
    card = {"major": 8, "minor": 7, "sm_count": 4}
    plan = m3._ops.ops.plan("backward", **sizes, **card, sequences=None, mimo_rank=1, dtype="torch.bfloat16", path=None)
    assert m3.Plan(*plan).path == "portable"
