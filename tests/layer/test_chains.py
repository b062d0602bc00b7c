"""The layer, the gated MLP and the block as one node of autograd's graph each, against their modules called."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from support import HOPPER, m3
from support.comparison import error
from support.family import BF16, F16, F32, seq_idx_of
from support.layer import make_layer
from support.meta import meta_as_card
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

NODE = "ChainNodeBackward"


class WholeBlock(nn.Module):
    """With a stream that comes in and goes out."""

    def __init__(self, has_mlp, is_official, **factory):
        super().__init__()
        blocks = m3._modules.block
        norm = (
            partial(blocks.RMSNorm, **factory)
            if is_official
            else partial(blocks.AddNorm, is_rms=True, residual_in_fp32=True, **factory)
        )
        mlp = partial(blocks.GatedMLP, **factory) if has_mlp else nn.Identity
        self.block = blocks.Block(
            32, lambda _: KINDS["layer" if has_mlp else "padded"](**factory), mlp, norm, True, True
        )

    def forward(self, x, **keywords):
        branch = x.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else x
        out, stream = self.block(branch, x.float().cos() if self.block.mlp or x.dtype == F32 else None, **keywords)
        self.node = out.grad_fn.name()
        assert (stream.grad_fn is out.grad_fn) == (self.node == NODE)
        return out + stream.sin()


KINDS = {
    "block": partial(WholeBlock, True, False),
    "official block": partial(WholeBlock, False, True),
    "mlp": lambda **factory: m3._modules.block.GatedMLP(32, 100, **factory),
    "layer": lambda **factory: make_layer(HOPPER, path=None, **factory),
    "padded": lambda **factory: make_layer(HOPPER, 3, 2, path=None, is_outproj_norm=True, **factory),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, device, dtype):
    x = torch.randn(2, 70, 32, device=device, dtype=dtype, requires_grad=True)
    return KINDS[kind](device=device, dtype=dtype), x


def last_projection(module):
    return [child for child in module.modules() if isinstance(child, nn.Linear)][-1]


def last_node(module, y):
    return module.node if isinstance(module, WholeBlock) else y.grad_fn.name()


def with_modules_called(module):
    twin = copy.deepcopy(module)
    for child in twin.modules():
        child.register_forward_hook(lambda *_: None)
    return twin


def results(module, x, autocast=None, run=None):
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        y = module(x) if run is None else run(module, x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], dy)]


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (F32, None), (F32, BF16), (F32, F16)], ids=str)
def test_results_are_those_of_the_modules(kind, dtype, autocast):
    module, x = build(kind, "cuda", dtype)
    runs = [
        None,
        lambda module, x: module(x.transpose(0, 1)),
        lambda module, x: checkpoint(module, x, use_reentrant=False),
    ]
    if kind != "mlp":
        runs.append(lambda module, x: module(x, seq_idx=seq_idx_of([(3, 67), (70,)], "cuda")))
    for run in runs:
        twin = with_modules_called(module)
        got, want = results(module, x, autocast, run), results(twin, x, autocast, run)
        assert last_node(module, got[0]) == NODE != last_node(twin, want[0])
        for ours, theirs in zip(got, want):
            assert ours.dtype == theirs.dtype and error(ours, theirs) < (1e-5 if (autocast or dtype) == F32 else 5e-3)
    assert all(map(torch.equal, results(module, x, autocast), results(module, x, autocast, runs[2])))


@pytest.mark.gpu
@each_kind
def test_the_last_weights_gradient_can_be_differentiated(kind):
    """It takes no second derivative of the operator."""

    def penalty_gradient(module, x):
        (dweight,) = torch.autograd.grad(module(x).square().sum(), last_projection(module).weight, create_graph=True)
        return torch.autograd.grad(dweight.square().sum(), x)[0]

    module, x = build(kind, "cuda", F32)
    assert error(penalty_gradient(module, x), penalty_gradient(with_modules_called(module), x)) < 1e-4


@each_kind
def test_a_second_derivative_of_the_operator_is_refused(kind):
    module, x = build(kind, "meta", BF16)
    with meta_as_card(9, 0):
        (dx,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        for leaf in (x, *module.parameters()):
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(dx.sum(), leaf, retain_graph=True)


def test_a_block_calls_its_modules_if_any_has_a_hook():
    module, x = build("block", "meta", BF16)
    for name, child in module.block.named_modules():
        calls = []
        with meta_as_card(9, 0), child.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            module.block(x)
        assert bool(calls) != name.endswith(("B_norm", "C_norm")), name


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


@each_kind
@pytest.mark.parametrize("change", [None, "hook", "frozen", "dispatch mode", "function mode"])
def test_the_modules_are_called_for_whoever_could_tell(kind, change):
    module, x = build(kind, "meta", BF16)
    module = with_modules_called(module) if change == "hook" else module
    last_projection(module).requires_grad_(change != "frozen")
    modes = {"dispatch mode": Passing(), "function mode": torch.device("meta")}
    with meta_as_card(9, 0), modes.get(change, contextlib.nullcontext()):
        y = module(x)
        assert (last_node(module, y) == NODE) == (change is None)
        y.add_(1).sum().backward()
    assert all((leaf.grad is not None) == leaf.requires_grad for leaf in (x, *module.parameters()))
