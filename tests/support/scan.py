"""The scan's forward and backward against float64."""

import pytest
import torch

from .bounds import TOLERANCES
from .calls import without
from .card import poisoned_memory
from .comparison import assert_close, error
from .evaluation import exact, exact_gradients, gradients, outputs, random_cotangents


def check_forward(target, call):
    dtype = call["v"].dtype
    real = torch.promote_types(dtype, torch.float32)
    with poisoned_memory(target.device):
        got = outputs(target.forward, call)
        y_alone = outputs(target.forward, call, return_state=False)
    want = outputs(exact, call)
    assert [x.dtype for x in got.values()] == [dtype, real, real, dtype, dtype]
    assert_close(got, want, dtype)
    assert_close(y_alone, {"y": want["y"]}, dtype)


def ill_conditioned_gradients(target, call):
    """Those that the kernels can miss the bound on, as the accuracy section of docs/api.md says."""
    if target.path != "hopper" or call["v"].dtype != torch.bfloat16 or "norm_weight" not in call:
        return []
    return ["k_bias"] if "k_bias" in call else [] if "D" in call else ["q", "k"]


def check_backward(target, call, cotangents=None):
    """Unless told otherwise, gradients come from the returned state too when the call has an initial one."""
    cotangents = cotangents or random_cotangents(target, call, return_state="initial_state" in call)
    with poisoned_memory(target.device):
        got = gradients(target.forward, call, cotangents)
    want, dtype = exact_gradients(call, cotangents), call["v"].dtype
    doubtful = ill_conditioned_gradients(target, call)
    assert_close(without(got, *doubtful), without(want, *doubtful), dtype)
    for name in doubtful:
        found = error(got[name], want[name])
        assert found < 5e-2, f"{name} {found:.1e} is more than rounding explains"
        if found > TOLERANCES[dtype].gradient:
            pytest.xfail(f"known limit of bfloat16 operands under the norm: {name} {found:.1e}")
