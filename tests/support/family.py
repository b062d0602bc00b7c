"""Random calls of Mamba-2, the convolution, the norm and the stream mixing, and one way to check them all."""

import itertools
from typing import Callable, NamedTuple

import pytest
import torch
import torch.nn.functional as F

from .bounds import TOLERANCES, is_within
from .card import poisoned_memory
from .comparison import error
from .package import m3

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_every_dtype = pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=["bfloat16", "float16", "float32"])


class Op(NamedTuple):
    run: Callable
    reference: Callable
    make_call: Callable
    token_axes: dict


def normal(device, dtype, *shape, mean=0.0, std=1.0):
    return (mean + std * torch.randn(shape, device=device)).to(dtype)


def without(call, *names):
    return {name: x for name, x in call.items() if name not in names}


def bounds_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def seq_idx_of(rows_of_lengths, device):
    rows = [torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) for lengths in rows_of_lengths]
    return torch.stack(rows).to(device, torch.int32)


def ssd_call(device, dtype=None, *, batch=2, seqlen=70, nheads=None, ngroups=2, headdim=None, d_state=None, **settings):
    """By default a card gets the dtype and sizes of the smallest released model, and the CPU small ones."""
    defaults = (BF16, 24, 64, 128) if device == "cuda" else (F32, 4, 8, 16)
    given = (dtype, nheads, headdim, d_state)
    dtype, nheads, headdim, d_state = (value or default for value, default in zip(given, defaults))
    call = {
        "x": normal(device, dtype, batch, seqlen, nheads, headdim),
        "dt": normal(device, dtype, batch, seqlen, nheads),
        "A": -F.softplus(normal(device, F32, nheads)),
        "B": normal(device, dtype, batch, seqlen, ngroups, d_state),
        "C": normal(device, dtype, batch, seqlen, ngroups, d_state),
        "chunk_size": 32,
        "D": normal(device, F32, nheads, mean=1.0, std=0.4),
        "z": normal(device, dtype, batch, seqlen, nheads, headdim),
        "dt_bias": torch.linspace(-5, -2, nheads, device=device),
        "dt_softplus": True,
    }
    return {**call, **settings}


SSD = Op(
    m3.mamba_chunk_scan_combined,
    m3.mamba_chunk_scan_reference,
    ssd_call,
    dict.fromkeys(["x", "dt", "B", "C", "z", "seq_idx"], 1),
)


def conv_call(device, dtype=F32, *, batch=2, channels=12, seqlen=70, width=4, channels_last=True, **settings):
    x = normal(device, dtype, batch, seqlen, channels).transpose(1, 2)
    call = {
        "x": x if channels_last else x.contiguous(),
        "weight": normal(device, F32, channels, width, std=0.5),
        "bias": normal(device, F32, channels),
        "activation": "silu",
    }
    return {**call, **settings}


CONV = Op(m3.causal_conv1d_fn, m3.causal_conv1d_reference, conv_call, {"x": 2, "seq_idx": 1})


def norm_call(device, dtype=F32, *, batch=2, seqlen=5, channels=200, options=(), **settings):
    call = {
        "x": normal(device, dtype, batch, seqlen, channels, std=3.0),
        "weight": normal(device, F32, channels, mean=1.0, std=0.4),
    }
    optional = {
        "bias": normal(device, F32, channels),
        "z": normal(device, dtype, batch, seqlen, channels),
        "residual": normal(device, dtype, batch, seqlen, channels),
    }
    return {**call, **{name: optional[name] for name in options}, **settings}


NORM_KINDS = {
    "plain": {},
    "bias": {"options": ["bias"], "eps": 0.5},
    "gate_after": {"options": ["bias", "z"]},
    "gate_before": {"options": ["z"], "norm_before_gate": False},
    "residual": {"options": ["residual"], "prenorm": True, "residual_in_fp32": True},
}
NORM = Op(m3.rms_norm, m3.rms_norm_reference, norm_call, dict.fromkeys(["x", "z", "residual"], 1))
LAYER_NORM = NORM._replace(run=m3.layer_norm, reference=m3.layer_norm_reference)


def mix_call(device, dtype=BF16, *, batch=2, seqlen=3, streams=4, channels=200, **settings):
    h = normal(device, F32, batch, seqlen, streams, streams)
    return {"h": h, "x": normal(device, dtype, batch, seqlen, streams, channels), **settings}


MIX = Op(m3.mix_streams, m3.mix_streams_reference, mix_call, {"h": 1, "x": 1})


def floats_of(call):
    return {name: x for name, x in call.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}


def map_floats(function, call):
    return {**call, **{name: function(x) for name, x in floats_of(call).items()}}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def misaligned(x):
    """The same values as a slice of a wider tensor of NaNs, at an odd offset and with an odd pitch."""
    wide = x.new_full((*x.shape[:-1], x.shape[-1] + 3 - x.shape[-1] % 2), torch.nan)
    return wide[..., 1 : x.shape[-1] + 1].copy_(x)


def reversed_axes(x):
    """The same values with the first axis innermost."""
    order = tuple(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def random_cotangents(function, call):
    with torch.no_grad():
        return [torch.randn_like(out) for out in as_tuple(function(**call))]


def evaluate(function, call, cotangents, wanted=None):
    """The outputs, named "out0" and so on, and the gradient of each input under its name."""
    leaves = {name: x.detach().requires_grad_() for name, x in floats_of(call).items() if not wanted or name in wanted}
    outputs = as_tuple(function(**{**call, **leaves}))
    pairs = [(out, dout.to(out.dtype)) for out, dout in zip(outputs, cotangents) if out.requires_grad]
    if pairs:
        used, seeds = zip(*pairs)
        gradients = torch.autograd.grad(used, list(leaves.values()), seeds, materialize_grads=True)
    else:
        gradients = [torch.zeros_like(leaf) for leaf in leaves.values()]
    return {**{f"out{index}": out.detach() for index, out in enumerate(outputs)}, **dict(zip(leaves, gradients))}


def assert_close(got, want, dtype):
    """Each result is held to the bound for `dtype`, or for its own dtype if that is coarser."""
    assert got.keys() == want.keys()
    failures = []
    for name, x in got.items():
        precision, found = max(dtype, x.dtype, key=TOLERANCES.get), error(x, want[name])
        if not is_within(found, "op", precision, "output" if name.startswith("out") else "gradient", x.device):
            failures.append(f"{name} {found:.1e} is past the bound for {precision}")
    assert not failures, ", ".join(failures)


def check(op, call, cotangents=None, rounding=None):
    """Hold outputs and gradients to the float64 reference, and return them.

    `rounding` is the coarsest dtype on the way. Only in the scan is that the inputs' own; the others work in float32.
    """
    dtype = call["x"].dtype
    rounding = rounding or (dtype if "chunk_size" in call else torch.promote_types(dtype, F32))
    cotangents = cotangents or random_cotangents(op.run, call)
    with poisoned_memory(call["x"].device.type):
        got = evaluate(op.run, call, cotangents)
    want = evaluate(op.reference, map_floats(torch.Tensor.double, call), cotangents)
    assert_close(got, want, rounding)
    return got
