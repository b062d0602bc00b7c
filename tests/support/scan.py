"""The scan's forward and backward against float64."""

import torch
from reporting import meet_known_limit

from .bounds import is_within
from .calls import without
from .card import poisoned_memory
from .comparison import assert_close, misses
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
    # In bfloat16 the portable path widens its operands for the norm.
    has_16_bit_operands = target.path == "hopper" or (target.path == "portable" and call["v"].dtype == torch.float16)
    if not has_16_bit_operands or "norm_weight" not in call:
        return []
    return ["k_bias"] if "k_bias" in call else [] if "D" in call else ["q", "k"]


def cancelled_gradients(target, call, missed):
    """Of the errors that miss their bound, those that this limit explains."""
    return {
        name: missed[name]
        for name in ill_conditioned_gradients(target, call)
        if name in missed and is_within(missed[name], "cancelling", call["v"].dtype, "gradient", target.device)
    }


def check_backward(target, call, cotangents=None):
    """Unless told otherwise, gradients come from the returned state too when the call has an initial one."""
    cotangents = cotangents or random_cotangents(target, call, return_state="initial_state" in call)
    with poisoned_memory(target.device):
        got = gradients(target.forward, call, cotangents)
    dtype = call["v"].dtype
    missed = misses(got, exact_gradients(call, cotangents), dtype)
    cancelled = cancelled_gradients(target, call, missed)
    assert not without(missed, *cancelled), f"past the bounds for {dtype}: {missed}"
    if cancelled:
        meet_known_limit(f"known limit of {dtype} operands under the norm: {cancelled}")
