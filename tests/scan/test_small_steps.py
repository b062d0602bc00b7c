"""Steps that are zero, tiny or negative. The gradient kernel divides by a token's weight to find its gradient."""

import pytest
import torch
from support import CPU, FRAGMENTS, HOPPER, check_backward, check_forward, make_call, on, siso_and_mimo


def random_signs(x):
    return torch.where(torch.rand_like(x) < 0.5, -1.0, 1.0)


def cancelling(call):
    """Every token's weight is zero but the last one's: half of its own step, and half of the next."""
    signs = 1 - 2 * (torch.arange(call["dt"].shape[-1], device=call["dt"].device) % 2)
    return {"dt": 0.0625 * signs.expand_as(call["dt"]), "trap": torch.zeros_like(call["trap"])}


STEPS = {
    "zero": lambda call: {"dt": torch.zeros_like(call["dt"])},
    "mostly_zero": lambda call: {"dt": call["dt"] * (torch.rand_like(call["dt"]) < 0.3)},
    "partly_tiny": lambda call: {"dt": call["dt"] * 10 ** -torch.randint_like(call["dt"], 30)},
    "negative": lambda call: {"dt": -call["dt"]},
    "either_sign": lambda call: {"dt": call["dt"] * random_signs(call["dt"])},
    "cancelling": cancelling,
}


@on(CPU, FRAGMENTS, HOPPER)
@siso_and_mimo
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("steps", STEPS)
def test_gradients(target, rank, dtype, steps):
    # The first step scales the gradients of a state's k and v, which float16 cannot hold if it is tiny.
    has_state = steps in ("negative", "cancelling")
    call = make_call(target, batch=1, seqlen=150, nheads=2, rank=rank, dtype=dtype, state=has_state)
    call.update(STEPS[steps](call))
    check_forward(target, call)
    check_backward(target, call)
