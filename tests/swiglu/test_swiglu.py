import pytest
import torch
from support import m3
from support.family import BF16, Op, check, in_every_dtype, misaligned, normal, on_both, reversed_axes


def reference(x):
    value, gate = x.chunk(2, -1)
    return value * gate / (1 + (-gate).exp())


SWIGLU = Op(m3.swiglu, reference, None, {})


@on_both
@in_every_dtype
@pytest.mark.parametrize("shape", [(2,), (3, 14), (2, 70, 256), (5, 4104), (0, 16)], ids=str)
def test_values_and_gradients(device, dtype, shape):
    check(SWIGLU, {"x": normal(device, dtype, *shape, std=3.0)}, rounding=dtype)


@on_both
@pytest.mark.parametrize(
    "layout", [misaligned, reversed_axes, lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape)]
)
def test_any_layout(device, layout):
    x, dy = layout(normal(device, BF16, 6, 32)), layout(normal(device, BF16, 6, 16))
    check(SWIGLU, {"x": x}, [dy], rounding=BF16)


@on_both
def test_extreme_gates_stay_finite(device):
    x = torch.tensor([2.0, 2.0, -1e30, 1e30], device=device, requires_grad=True)
    y = m3.swiglu(x)
    y.sum().backward()
    torch.testing.assert_close(y.cpu(), torch.tensor([0, 2e30]))
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([0, 1e30, 0, 2]))


@pytest.mark.gpu
def test_only_the_input_is_kept():
    x, saved = normal("cuda", BF16, 4, 32).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        m3.swiglu(x)
    assert [kept.data_ptr() for kept in saved] == [x.data_ptr()]


@pytest.mark.parametrize("shape", [(), (3, 5), (3, 0)])
def test_a_last_axis_without_two_halves(shape):
    with pytest.raises(ValueError, match=r"x: expected shape \(\.\.\., 2 C\)"):
        m3.swiglu(torch.ones(shape))
