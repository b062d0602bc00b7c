"""Forward mode, torch.func and torch.jit.trace: each op is right under them, or refuses in its own words."""

import io

import pytest
import torch
from support import CPU, HOPPER, PORTABLE, TOLERANCES, error, m3, make_call, on
from support.combined import INNER, SPLIT
from support.family import CONV, MIX, NORM, SSD
from support.layer import make_input, make_layer
from support.selective import make_scan
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

everywhere = on(CPU, HOPPER, PORTABLE)


def by(name, function, call):
    return lambda x: function(**{**call, name: x}), call[name]


def layer(target):
    module = make_layer(target, rank=2)
    return module, make_input(module, 2, 9)


def ssd(target):
    sizes = {"seqlen": 9, "nheads": 2, "headdim": target.headdim, "d_state": target.d_state}
    return by("dt", SSD.run, SSD.make_call(target.device, target.dtype, **sizes, path=target.path))


def loss(target):
    hidden, weight = torch.randn(2, 5, 8, device=target.device)
    labels = torch.arange(5, device=target.device)
    return lambda hidden: m3.linear_cross_entropy(hidden, weight, labels), hidden


OPS = {
    "scan": lambda target: by("k", target.forward, make_call(target, seqlen=9, state=True)),
    "packed_scan": lambda target: by("q_bias", target.forward, make_call(target, lengths=(4, 0, 5), rank=2)),
    "layer": layer,
    "mamba2": ssd,
    "mamba1": lambda target: by("delta", m3.selective_scan_fn, make_scan(target.device, length=9)),
    "mamba1_mixer": lambda target: by("x", INNER.run, {**INNER.make_call(target.device), "checkpoint_lvl": 1}),
    "mamba2_mixer": lambda target: by("x", SPLIT.run, SPLIT.make_call(target.device)),
    "conv": lambda target: by("x", CONV.run, CONV.make_call(target.device, seqlen=9)),
    "norm": lambda target: by("x", NORM.run, NORM.make_call(target.device)),
    "swiglu": lambda target: (m3.swiglu, torch.randn(3, 16, device=target.device)),
    "loss": loss,
    "mix": lambda target: by("h", MIX.run, MIX.make_call(target.device)),
}
each_op = pytest.mark.parametrize("op", OPS)


def jvp(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))[1]


def dual(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


def jvp_around_grad(function, x, tangent):
    """The op sees the inner transform first, and that one has nothing to do with it."""
    weights = torch.ones_like(function(x))
    return jvp(lambda x: torch.func.grad(lambda w: (w * function(x)).sum())(weights), x, tangent)


def gradient(function, x, dy):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, dy)[0]


def has_transforms(target, op):
    return target.path == "torch" and op not in ("mamba1", "mamba1_mixer", "loss")


@everywhere
@each_op
@pytest.mark.parametrize("transform", [jvp, dual, jvp_around_grad])
def test_forward_mode(target, op, transform):
    function, x = OPS[op](target)
    tangent, dy = torch.randn_like(x), torch.randn_like(function(x))
    if not has_transforms(target, op):
        with pytest.raises(RuntimeError, match=r"mamba3: .* no forward-mode derivative"):
            transform(function, x, tangent)
        return
    got, want = (transform(function, x, tangent) * dy).sum(), (gradient(function, x, dy) * tangent).sum()
    assert error(got, want) < 1e-3


@everywhere
@each_op
def test_func_grad(target, op):
    function, x = OPS[op](target)
    dy = torch.randn_like(function(x))
    differentiate = torch.func.grad(lambda x: (function(x) * dy).sum())
    if not has_transforms(target, op):
        with pytest.raises(RuntimeError, match=r"mamba3: .* torch\.func"):
            differentiate(x)
        return
    assert error(differentiate(x), gradient(function, x, dy)) < TOLERANCES[torch.float32].gradient


@everywhere
@each_op
def test_a_transform_that_does_not_reach_the_op(target, op):
    function, x = OPS[op](target)
    with torch.no_grad():
        y = function(x)
        got = jvp(lambda w: w * function(x), torch.zeros_like(y), torch.ones_like(y))
    assert error(got, y) < TOLERANCES[torch.float32].output


@everywhere
@each_op
def test_vmap(target, op):
    function, x = OPS[op](target)
    xs = torch.stack([x, x.roll(1, -1)], 1)
    mapped, looped = torch.vmap(function, 1), lambda xs: torch.stack([function(x) for x in xs.unbind(1)])
    dy, bounds = torch.randn_like(looped(xs)), TOLERANCES[target.dtype]
    assert error(mapped(xs), looped(xs)) < bounds.output
    assert error(gradient(mapped, xs, dy), gradient(looped, xs, dy)) < bounds.gradient


@everywhere
def test_forward_mode_through_the_explicit_backward(target):
    call = make_call(target, seqlen=9)
    with pytest.raises(RuntimeError, match=r"mamba3: .* no forward-mode derivative"):
        jvp(lambda dy: target.backward(dy, **call).q, call["v"], call["v"])


def test_a_dispatch_mode_around_the_first_call():
    function, x = loss(CPU)
    m3._core.device._cached_answer.cache_clear()
    with FlopCounterMode(display=False):
        assert function(x) > 0


@everywhere
@each_op
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_as_the_first_call(target, op):
    function, x = OPS[op](target)
    m3._scan.plan._cached_choice.cache_clear()
    m3._core.device._cached_answer.cache_clear()
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, x.requires_grad_()), file)
    traced, other = torch.jit.load(io.BytesIO(file.getvalue())), x.detach().roll(1, -1)
    dy, bounds = torch.randn_like(function(other)), TOLERANCES[target.dtype]
    assert error(traced(other), function(other)) < bounds.output
    assert error(gradient(traced, other, dy), gradient(function, other, dy)) < bounds.gradient


def test_a_vectorized_jacobian_is_refused_by_name():
    layer, u = m3.Mamba3(8, d_state=8, headdim=8), torch.randn(1, 3, 8)
    with pytest.raises(RuntimeError, match=r"mamba3: .* vectorize=True"):
        torch.autograd.functional.jacobian(layer, u, vectorize=True)
