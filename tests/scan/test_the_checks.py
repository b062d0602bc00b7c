"""The checks that the scan's tests rest on fail when a result is wrong, also beside a known limit."""

import pytest
import torch
from reporting import known_limits
from support import BOUNDS, Target, assert_close, check_backward, m3, make_call


def hopper_with_scaled_gradients(**factors):
    """The torch path under the name that `check_backward` makes allowances for."""

    class Faulty(Target):
        def forward(self, **call):
            for name, factor in factors.items():
                if call[name].requires_grad:
                    call[name].register_hook(lambda gradient, factor=factor: factor * gradient)
            return m3.forward(**call, path="torch")

    target = Faulty("cpu", "hopper", torch.bfloat16, headdim=8, d_state=16)
    return target, make_call(target, seqlen=9, options=(), norm=True)


@pytest.mark.parametrize("factors", [{"q": 1.03, "k": -5}, {"q": -5, "k": 1.03}, {"q": 1.03, "v": 1.03}], ids=str)
def test_a_known_limit_hides_no_wrong_gradient(factors):
    with pytest.raises(AssertionError, match="past the bounds"):
        check_backward(*hopper_with_scaled_gradients(**factors))
    assert not known_limits


def test_a_known_limit_alone_is_reported():
    check_backward(*hopper_with_scaled_gradients(q=1.03))
    assert "under the norm: {'q': 0.0" in known_limits.pop()


def test_float16_is_held_tighter_than_bfloat16():
    want = torch.randn(1000, dtype=torch.float64)
    got = (1 + 0.9 * BOUNDS["op"][torch.bfloat16].output) * want
    assert_close({"y": got}, {"y": want}, torch.bfloat16)
    with pytest.raises(AssertionError, match="past the bounds"):
        assert_close({"y": got}, {"y": want}, torch.float16)
