"""Every kind of launch of Mamba-1, Mamba-2's step sizes, the convolution, the norm, the stream mixing and the MLP."""

import torch
from support import m3
from support.family import BF16, CONV, F32, MIX, NORM, SSD, evaluate, normal, random_cotangents, seq_idx_of
from support.selective import WIDE, channel_last, cotangents_for, make_scan, path_on, results

from .case import Case


def selective_scan(device, dtype, **spec):
    for layout in (torch.clone, channel_last):
        call = make_scan(device, dtype, **spec)
        call.update({name: layout(call[name]) for name in WIDE if name in call})
        dy, dlast = cotangents_for(call)
        results(call, (layout(dy), dlast))


def selective_step(device, dtype, channels, d_state, one_decay=False):
    state, x, B = (normal(device, dtype, 4, *shape) for shape in ((*channels, d_state), channels, (d_state,)))
    A = (-torch.rand(*channels, 1 if one_decay else d_state, device=device)).expand(*channels, d_state)
    indices = torch.tensor([3, -1, 4, 0], device=device)
    m3.selective_state_update(state, x, x, A, B, B, x[0], x, x[0], True, indices, path=path_on(device))


def mamba1_cases():
    # The scans load B, C and A ahead of their use and drop the excess, which initcheck would report.
    tools = ("racecheck", "synccheck", "memcheck")
    for dtype in (F32, BF16):
        for spec in (
            {"dim": 33, "length": 1, "d_state": 1},
            {"dim": 40, "length": 0, "options": ("initial_state",)},
            {"dim": 38, "length": 197, "d_state": 18, "B": 2, "C": "constant"},
            {"batch": 1, "dim": 64, "length": 448, "d_state": 5, "options": ("initial_state",)},
            {"batch": 1, "dim": 8, "length": 70, "d_state": 256},
        ):
            yield Case(selective_scan, {"dtype": dtype, **spec}, tools)
        yield Case(
            selective_scan, {"dtype": dtype, "batch": 140, "dim": 96, "length": 192, "d_state": 4}, ("memcheck",)
        )
        for spec in (
            {"channels": (150,), "d_state": 16},
            {"channels": (3, 5), "d_state": 256, "one_decay": True},
            {"channels": (3, 5), "d_state": 256},
            {"channels": (2, 37), "d_state": 131},
        ):
            yield Case(selective_step, {"dtype": dtype, **spec})


def both_ways(op, call):
    evaluate(op.run, call, random_cotangents(op.run, call))


def mamba2(device, **spec):
    both_ways(SSD, SSD.make_call(device, batch=1, seqlen=37, headdim=8, d_state=16, path=path_on(device), **spec))


MAMBA2 = [Case(mamba2, {"nheads": 34}), Case(mamba2, {"nheads": 2, "dtype": F32, "dt_softplus": False})]


def convolution(device, dtype, channels, seqlen, width=4):
    for channels_last in (True, False):
        call = CONV.make_call(device, dtype, channels=channels, seqlen=seqlen, width=width, channels_last=channels_last)
        both_ways(CONV, call)
        both_ways(CONV, {**call, "seq_idx": seq_idx_of([(1, seqlen - 1), (seqlen,)], device)})
        states = normal(device, dtype, 2, channels, width - 1)
        both_ways(CONV, {**call, "initial_states": states, "return_final_states": True})


def convolution_step(device, dtype, seqlen, length):
    call, pool = CONV.make_call(device, dtype, batch=4, seqlen=seqlen), normal(device, dtype, 5, 12, length)
    call.update(conv_state=pool, conv_state_indices=torch.tensor([3, -1, 1, 5], device=device))
    m3.causal_conv1d_update(**call)
    m3.causal_conv1d_update(**call, cache_seqlens=torch.tensor([0, 1, 1003, 7], dtype=torch.int32, device=device))


CONVOLUTION = [
    Case(convolution, {"dtype": BF16, "channels": 66, "seqlen": 520}),
    Case(convolution, {"dtype": BF16, "channels": 33, "seqlen": 65, "width": 3}),
    Case(convolution, {"dtype": F32, "channels": 3, "seqlen": 2, "width": 2}),
    Case(convolution_step, {"dtype": BF16, "seqlen": 1, "length": 4}),
    Case(convolution_step, {"dtype": F32, "seqlen": 5, "length": 11}),
]


def norm(device, **spec):
    both_ways(NORM, NORM.make_call(device, **spec))


NORMS = [
    *(
        Case(norm, {"dtype": BF16, "channels": channels, **kind})
        for channels in (16, 200, 2560)
        for kind in (
            {"options": ["bias", "z"]},
            {"options": ["z"], "norm_before_gate": False, "group_size": channels // 2},
            {"options": ["residual"], "prenorm": True, "residual_in_fp32": True},
        )
    ),
    Case(norm, {"channels": 8192}),
    Case(norm, {"channels": 16, "seqlen": 600}),  # so many partial sums that they are folded
    Case(norm, {"channels": 8192, "batch": 1, "seqlen": 140, "dtype": BF16}, ("initcheck", "memcheck")),
]


def mix_streams(device, **spec):
    both_ways(MIX, MIX.make_call(device, **spec))


MIXES = [
    Case(mix_streams, {"streams": 4, "channels": 1100}),
    Case(mix_streams, {"streams": 2, "channels": 1, "dtype": F32}),
    Case(mix_streams, {"streams": 3, "channels": 33, "out_dtype": BF16}),
    Case(mix_streams, {"streams": 8, "channels": 515}),
]


def mlp(device, tokens, width, hidden, dtype=BF16, trains=True):
    """Without gradients, up to eight tokens take our own products."""
    module = m3.GatedMLP(width, hidden, multiple_of=1, device=device, dtype=dtype)
    x = normal(device, dtype, tokens, width)
    if trains:
        module(x).sum().backward()
    with torch.no_grad():
        module(m3.rms_norm(module(x), x[0]))


MLPS = [
    Case(mlp, {"tokens": 1, "width": 8, "hidden": 8}),
    Case(mlp, {"tokens": 8, "width": 136, "hidden": 19, "dtype": torch.float16}),
    Case(mlp, {"tokens": 3, "width": 2312, "hidden": 40, "trains": False}),
    # With a kernel filter, racecheck crashes in cuBLAS's product of this size, in a program of torch alone too.
    Case(mlp, {"tokens": 3, "width": 2312, "hidden": 40}, ("synccheck", "initcheck", "memcheck")),
    Case(mlp, {"tokens": 9, "width": 5, "hidden": 33, "dtype": F32}),
]
