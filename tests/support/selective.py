"""Inputs and checks for the Mamba-1 scan. A call is a dictionary of `selective_scan_fn`'s arguments."""

import pytest
import torch

from .bounds import is_within
from .card import poisoned_memory
from .comparison import error
from .package import m3

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDE = ("u", "delta", "z")

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def path_on(device):
    return "portable" if device == "cuda" else "torch"


def make_scan(
    device,
    dtype=torch.float32,
    *,
    batch=2,
    dim=40,
    length=80,
    d_state=6,
    B=None,
    C=None,
    options=("D", "z", "delta_bias"),
    softplus=True,
):
    """`B` and `C` are a number of groups, None for no axis of groups, or "constant"."""

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    def side(kind):
        if kind == "constant":
            return normal(dim, d_state, dtype=torch.float32)
        return normal(batch, *([] if kind is None else [kind]), d_state, length)

    bias = torch.linspace(-6, 0, dim, device=device)
    optional = {
        "D": normal(dim, dtype=torch.float32),
        "z": normal(batch, dim, length),
        "delta_bias": bias if softplus else bias.exp(),
        "initial_state": normal(batch, dim, d_state, dtype=torch.float32),
    }
    return {
        "u": normal(batch, dim, length),
        "delta": normal(batch, dim, length) if softplus else 0.1 * normal(batch, dim, length).abs(),
        "A": -normal(dim, d_state, dtype=torch.float32).exp(),
        "B": side(B),
        "C": side(C),
        **{name: optional[name] for name in options},
        "delta_softplus": softplus,
        "path": path_on(device),
    }


def tensors_in(call):
    return {name: x for name, x in call.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}


def channel_last(x):
    return x.transpose(-1, -2).contiguous().transpose(-1, -2)


def cotangents_for(call):
    u = call["u"]
    rows = len(call["cu_seqlens"]) - 1 if "cu_seqlens" in call else len(u)
    return torch.randn(u.shape, device=u.device).to(u.dtype), torch.randn(rows, *call["A"].shape, device=u.device)


def results(call, cotangents, scan=m3.selective_scan_fn):
    """The outputs and every gradient. A cotangent of None leaves its output out of the loss."""
    leaves = {name: x.detach().requires_grad_() for name, x in tensors_in(call).items()}
    outputs = scan(**{**call, **leaves}, return_last_state=True)
    used = [
        (out, seed.to(out.dtype)) for out, seed in zip(outputs, cotangents) if seed is not None and out.requires_grad
    ]
    found = torch.autograd.grad(
        [out for out, _ in used], list(leaves.values()), [seed for _, seed in used], materialize_grads=True
    )
    return {"y": outputs[0].detach(), "last_state": outputs[1].detach(), **dict(zip(leaves, found))}


def exact_results(call, cotangents):
    """The reference launches a dozen kernels per token, so on long inputs the torch path in float64 stands in."""
    call = {**call, **{name: x.double() for name, x in tensors_in(call).items()}, "path": "torch"}
    if call["u"].shape[2] > 200:
        return results(call, cotangents)
    del call["path"]
    return results(call, cotangents, m3.selective_scan_reference)


def assert_accurate(got, want, dtype):
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in got}
    for name, found in errors.items():
        kind = "output" if name in ("y", "last_state") else "gradient"
        assert is_within(found, "op", dtype, kind, got[name].device), errors


def check_scan(call, cotangents=None):
    cotangents = cotangents or cotangents_for(call)
    with poisoned_memory(call["u"].device.type):
        got = results(call, cotangents)
        with torch.no_grad():
            y = m3.selective_scan_fn(**call)
    assert_accurate(got, exact_results(call, cotangents), call["u"].dtype)
    assert torch.equal(y, got["y"]) and y.dtype == call["u"].dtype and got["last_state"].dtype == torch.float32
    return got
