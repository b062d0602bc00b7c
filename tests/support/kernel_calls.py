"""A call of every entry point that has a kernel, at sizes that both GPU paths serve, with its tensors on the CPU."""

from typing import Callable, NamedTuple

import torch

from .calls import make_call, tokens, without
from .family import BF16, F16, F32, bounds_of, conv_call, mix_call, norm_call, normal, seq_idx_of, ssd_call
from .layer import make_input, make_layer
from .package import m3
from .selective import channel_last, make_scan
from .targets import CPU

SMALL = CPU._replace(path=None, dtype=BF16, headdim=64, d_state=64)
SEQLEN = 5


class Case(NamedTuple):
    run: Callable
    make_call: Callable
    operators: str  # those that a card runs, the backward's included
    is_differentiable: bool = True


def scan_call(**spec):
    return make_call(SMALL, **{"seqlen": SEQLEN, "nheads": 2, **spec})


def backward_call():
    call = scan_call(rank=2, state=True, norm=True)
    dstate = (None, call["initial_state"].ssm.clone(), None, None)
    return {**call, "dy": call["v"].clone(), "dstate": dstate}


def pool_call(index=slice(None), **spec):
    call = tokens(scan_call(state=True, **spec), index)
    return {**without(call, "initial_state"), "state": call["initial_state"], "slots": torch.tensor([1, 0])}


def draft_call():
    call = pool_call(rank=2, ssm_dtype=F16, options=("angles", "mimo_v"))
    out = torch.empty(2, SEQLEN, 2, 2, 64, dtype=BF16)
    return {**call, "out_slots": torch.full((2, SEQLEN), -1), "out": out, "seed": torch.tensor(1)}


def ring_call(**spec):
    call = pool_call(rank=2, **spec)
    return {**call, "ring": m3.allocate_ring(call["state"], 4, 16), "positions": torch.tensor([0, 0])}


def flush_call():
    call = ring_call()
    return {name: call[name] for name in ("state", "ring", "slots", "positions", "mimo_v")}


def flushed(**call):
    m3.flush(**call)
    return call["state"]


def layer_call(*shape, state=None, rank=None, settings=None, **call):
    # Three heads leave in_proj's rows unaligned.
    layer = make_layer(SMALL, nheads=3, rank=rank, d_model=8, **(settings or {}))
    cache = {} if state is None else {state: layer.allocate_inference_cache(2)}
    return {"layer": layer, "u": make_input(layer, *shape), **cache, **call}


def prefill_into_call():
    call = pool_call()
    return {**call, "out_slots": torch.tensor([1, -1]), "out": torch.empty_like(call["v"])}


def mixed_call():
    call = layer_call(SEQLEN, state="state")
    call["projected"] = call["layer"].in_proj(call.pop("u")).detach()
    prompts = m3.Prompts(bounds_of([4], "cpu"), torch.tensor([0]))
    return {**call, "decodes": m3.Decodes(torch.tensor([1])), "prompts": prompts}


def method(name):
    return lambda layer, **call: getattr(layer, name)(**call)


def layer_step(layer, u, state, **call):
    return layer.step(u, *state, **call)[0]


class InferenceParams(NamedTuple):
    seqlen_offset: int
    key_value_memory_dict: dict


def layer_with_cache(layer, u, state):
    return layer(u, inference_params=InferenceParams(0, {0: state}))


def selective_call(layout=torch.clone, **spec):
    call = without(make_scan("cpu", BF16, dim=6, length=SEQLEN, **spec), "path")
    return {**call, "u": layout(call["u"]), "return_last_state": True}


def selective_update_call():
    x, B = normal("cpu", BF16, 2, 6), normal("cpu", BF16, 2, 4)
    call = {"state": torch.zeros(3, 6, 4), "x": x, "dt": x.abs(), "A": -torch.rand(6, 4), "B": B, "C": B.clone()}
    return {**call, "state_batch_indices": torch.tensor([2, -1])}


def mamba2_call(**settings):
    return ssd_call("cpu", BF16, seqlen=SEQLEN, nheads=2, headdim=64, d_state=64, **settings)


def conv_with_states(**spec):
    states = normal("cpu", BF16, 2, 12, 3)
    return conv_call("cpu", BF16, seqlen=SEQLEN, initial_states=states, return_final_states=True, **spec)


def conv_update_call():
    call = conv_call("cpu", BF16, seqlen=2, weight=normal("cpu", BF16, 12, 4))
    return {**call, "conv_state": torch.zeros(3, 12, 4), "conv_state_indices": torch.tensor([2, -1])}


def loss_call(**settings):
    labels = torch.randint(9, (2, SEQLEN))
    return {
        "hidden": normal("cpu", BF16, 2, SEQLEN, 8),
        "weight": normal("cpu", BF16, 9, 8),
        "labels": labels,
        **settings,
    }


def documents():
    return seq_idx_of([[2, SEQLEN - 2], [SEQLEN]], "cpu")


SCAN, LAYER = "scan_forward scan_backward", "layer_forward layer_backward"
MAMBA1, MAMBA2 = "selective_forward selective_backward", f"discretize discretize_backward {SCAN}"
CONV, NORM, MIX = (f"{name} {name}_backward" for name in ("causal_conv", "rms_norm", "mix_streams"))

CASES = {
    "forward": Case(m3.forward, scan_call, SCAN),
    "forward_packed": Case(
        m3.forward, lambda: scan_call(lengths=(3, 0, 2), rank=2, norm=True, state=True, return_state=True), SCAN
    ),
    "forward_float32": Case(
        m3.forward, lambda: scan_call(dtype=F32, rank=3, options=("mimo_v", "D"), return_state=True), SCAN
    ),
    "backward": Case(m3.backward, backward_call, "scan_backward", False),
    "prefill": Case(
        m3.prefill, lambda: pool_call(lengths=(3, 2), has_state=torch.tensor([True, False])), "scan_prefill", False
    ),
    "prefill_into": Case(m3.prefill, prefill_into_call, "scan_prefill", False),
    "step": Case(m3.step, lambda: pool_call(0, seqlen=1), "portable_step", False),
    "step_draft": Case(m3.step, draft_call, "portable_step", False),
    "step_ring": Case(m3.step, lambda: ring_call(lengths=(3, 2)), "portable_step", False),
    "flush": Case(flushed, flush_call, "flush", False),
    "context_parallel": Case(m3.context_parallel, lambda: scan_call(rank=2, return_state=True), SCAN),
    "layer": Case(method("forward"), lambda: layer_call(2, SEQLEN, seq_idx=documents()), LAYER),
    "layer_with_state": Case(
        method("forward_with_state"),
        lambda: layer_call(2, SEQLEN, state="initial_state", rank=2, settings={"is_outproj_norm": True}),
        LAYER,
    ),
    "layer_with_cache": Case(layer_with_cache, lambda: layer_call(2, SEQLEN, state="state"), "layer_forward", False),
    "layer_prefill": Case(
        method("prefill"),
        lambda: layer_call(1, 5, state="state", cu_seqlens=bounds_of([3, 2], "cpu"), slots=torch.tensor([1, 0])),
        "layer_prefill",
        False,
    ),
    "mixed_batch": Case(method("mix_projected"), mixed_call, "layer_step layer_prefill", False),
    "layer_step": Case(layer_step, lambda: layer_call(2, state="state"), "layer_step", False),
    "layer_draft": Case(
        layer_step, lambda: layer_call(2, 3, state="state", rank=2, slots=torch.tensor([1, 0])), "layer_step", False
    ),
    "mamba1": Case(m3.selective_scan_fn, selective_call, MAMBA1),
    "mamba1_channels_last": Case(
        m3.selective_scan_fn,
        lambda: selective_call(channel_last, B=2, C="constant", options=("initial_state",)),
        MAMBA1,
    ),
    "mamba1_packed": Case(
        m3.selective_scan_fn,
        lambda: (
            selective_call(batch=1)
            | {"cu_seqlens": bounds_of([2, 0, 3], "cpu"), "initial_state": normal("cpu", BF16, 3, 6, 6)}
        ),
        MAMBA1,
    ),
    "mamba1_update": Case(m3.selective_state_update, selective_update_call, "selective_update", False),
    "mamba2": Case(m3.mamba_chunk_scan_combined, mamba2_call, MAMBA2),
    "mamba2_documents": Case(
        m3.mamba_chunk_scan_combined,
        lambda: mamba2_call(
            seq_idx=documents(), dt_bias=None, initial_states=torch.randn(2, 2, 64, 64), return_final_states=True
        ),
        MAMBA2,
    ),
    "conv": Case(m3.causal_conv1d_fn, lambda: conv_call("cpu", seqlen=SEQLEN, seq_idx=documents()), CONV),
    "conv_states": Case(m3.causal_conv1d_fn, lambda: conv_with_states(channels_last=False, bias=None), CONV),
    "conv_dilated": Case(
        m3.causal_conv1d_fn, lambda: conv_call("cpu", seqlen=SEQLEN, channels_last=False, width=5, dilation=2), CONV
    ),
    "conv_update": Case(m3.causal_conv1d_update, conv_update_call, "causal_conv_update", False),
    "norm_gate": Case(m3.rms_norm, lambda: norm_call("cpu", options=["bias", "z"], group_size=50), NORM),
    "layer_norm": Case(m3.layer_norm, lambda: norm_call("cpu", options=["bias"]), NORM),
    "norm_stream": Case(
        m3.rms_norm, lambda: norm_call("cpu", BF16, residual=torch.randn(2, 5, 200), prenorm=True), NORM
    ),
    "swiglu": Case(m3.swiglu, lambda: {"x": normal("cpu", BF16, 2, SEQLEN, 12)}, "swiglu swiglu_backward"),
    "loss": Case(m3.linear_cross_entropy, loss_call, "linear_cross_entropy"),
    "loss_per_token": Case(
        m3.linear_cross_entropy,
        lambda: loss_call(reduction="none"),
        "linear_cross_entropy linear_cross_entropy_backward",
    ),
    "mix_streams": Case(m3.mix_streams, lambda: mix_call("cpu", out_dtype=F16), MIX),
}
