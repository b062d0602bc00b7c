"""The linear layers of a decode step."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import m3
from support.family import BF16, F16, F32, normal
from support.meta import meta_as_card
from torch import nn

matvec = m3._core.matvec


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("tokens", [(), (1,), (3,), (2, 4)], ids=str)
def test_values(dtype, tokens):
    for depth, rows in [(8, 2), (136, 38), (1000, 1042), (4096, 256), (2304, 18), (64, 40002)]:
        x, weight = normal("cuda", dtype, *tokens, depth), normal("cuda", dtype, rows, depth, std=depth**-0.5)
        y, exact = matvec.matvec(x, weight, False), F.linear(x.double(), weight.double())
        torch.testing.assert_close(y.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)
        assert torch.equal(matvec.matvec(x, weight, False), y)
        torch.testing.assert_close(
            matvec.matvec(x, weight, True), m3.swiglu(y), rtol=4 * torch.finfo(dtype).eps, atol=1e-3
        )


@pytest.mark.gpu
def test_a_token_has_the_same_bits_alone_and_in_any_layout():
    x, weight = normal("cuda", BF16, 8, 520), normal("cuda", BF16, 50, 520)
    x[5] = torch.nan
    y = matvec.matvec(x, weight, False)

    def shifted(tensor):
        return torch.cat([tensor[0, :1], tensor.flatten()])[1:].view(tensor.shape)

    assert torch.equal(matvec.matvec(x[6], weight, False), y[6])
    assert torch.equal(matvec.matvec(x[::2], shifted(weight), False), y[::2])
    assert torch.equal(matvec.matvec(shifted(x[:5]), weight, False), y[:5])


@pytest.mark.gpu
def test_a_chain_of_early_starts_sees_each_result():
    """Each kernel starts before the last has ended, and the allocator hands it the memory of the one before that."""
    mlp = m3._modules.block.GatedMLP(1024, 2048, device="cuda", dtype=BF16)
    first = normal("cuda", BF16, 2, 1024)

    @torch.no_grad()
    def chain(between):
        x = first
        for _ in range(20):
            x = between(mlp(between(m3.rms_norm(x, first[0], residual=first))))
        return x

    want, graph = chain(lambda x: torch.cuda.synchronize() or x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda x: x)
    for _ in range(3):
        graph.replay()
        assert torch.equal(got, want) and got.isfinite().all()


@pytest.mark.parametrize(
    "change", [None, "tokens", "depth", "float32", "bias", "hook", "class's forward", "strides", "gradient", "mode"]
)
def test_the_module_is_called_unless_the_kernel_can_stand_in(change):
    depth, dtype = 12 if change == "depth" else 16, F32 if change == "float32" else BF16
    linear = nn.Linear(depth, 6, change == "bias", "meta", dtype)
    x = torch.empty(9 if change == "tokens" else 8, depth, device="meta", dtype=dtype)
    if change == "hook":
        linear.register_forward_hook(lambda *_: None)
    if change == "strides":
        linear.weight = nn.Parameter(linear.weight.T.contiguous().T)
    surroundings = {"class's forward": mock.patch.object(nn.Linear, "forward"), "mode": torch.device("meta")}
    with (
        meta_as_card(9, 0),
        torch.set_grad_enabled(change == "gradient"),
        surroundings.get(change, contextlib.nullcontext()),
    ):
        assert matvec.matvec_serves(linear, x) == (change is None)
