"""Decodes and prompts in one batch, from one projected tensor to one output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_apart,
    check_axes,
    check_cu_seqlens,
    check_dtype,
    check_tensor,
    check_written,
)
from .._core.internals import allow_in_exported_programs
from .._core.matvec import call_linear
from .._scan.call import Call, PrefillTargets, check_prefill_indices
from .._scan.ring import Ring, check_ring
from .decode import mix_step
from .mixer import Mixer, in_scan_dtype, mixer_of, project
from .mixing import prepare


class Decodes(NamedTuple):
    """The sequences of a mixed batch that take a token or a draft. The tensors are those of `step`."""

    slots: Tensor  # (B,)
    out_slots: Optional[Tensor] = None  # (B,), or (B, S) for the state after each token
    cu_seqlens: Optional[Tensor] = None  # (B + 1,) for drafts of unequal length
    tokens: Optional[int] = None  # how many rows lead the batch: B by default, and B * S for drafts of one length


class Prompts(NamedTuple):
    """The sequences of a mixed batch that take any number of tokens. The tensors are those of `prefill`."""

    cu_seqlens: Tensor  # (n + 1,), counted from the first row after the decodes
    slots: Tensor  # (n,)
    has_state: Optional[Tensor] = None  # (n,)
    out_slots: Optional[Tensor] = None  # (n,)


allow_in_exported_programs(Decodes, "mamba3.Decodes")
allow_in_exported_programs(Prompts, "mamba3.Prompts")


def count_decode_tokens(decodes: Optional[Decodes], prompts: Optional[Prompts], total: int, device: Any) -> int:
    """Check how the two divide `total` rows."""
    for name, given, kind in (("decodes", decodes, Decodes), ("prompts", prompts, Prompts)):
        if given is not None and not isinstance(given, kind):
            raise TypeError(f"{name}: expected {kind.__name__} or None, got {type(given).__name__}")
    if prompts is not None:
        check_cu_seqlens(prompts.cu_seqlens, 1, device)
    if decodes is None:
        return 0
    check_axes("decodes.slots", decodes.slots, "B")
    check_tensor("decodes.slots", decodes.slots, INDEX_DTYPES, device)
    batch, tokens, is_packed = decodes.slots.shape[0], decodes.tokens, decodes.cu_seqlens is not None
    if tokens is None:
        if is_packed and prompts is not None:
            raise ValueError("decodes.tokens: expected the number of rows that the packed drafts take, before prompts")
        tokens = total if is_packed else batch
    if not isinstance(tokens, (int, torch.SymInt)):
        raise TypeError(f"decodes.tokens: expected an integer on the host, got {type(tokens).__name__}")
    if not 0 <= tokens <= total:
        raise ValueError(f"decodes: expected from 0 to {total} tokens, which is all of the batch, got {tokens}")
    if not is_packed and tokens != (tokens // batch * batch if batch else 0):
        raise ValueError(f"decodes.tokens: expected a multiple of the {batch} slots, or `cu_seqlens`, got {tokens}")
    return tokens


def mix(
    layer: Any,
    projected: Tensor,
    state: Sequence[Tensor],
    decodes: Optional[Decodes],
    prompts: Optional[Prompts],
    out: Optional[Tensor],
    seed: Optional[Tensor],
    ring: Optional[Ring],
    positions: Optional[Tensor],
) -> Tensor:
    check_axes("projected", projected, "T, width")
    check_dtype("projected", projected.dtype, FLOAT_DTYPES)
    total, width = projected.shape[0], layer.nheads * layer.headdim
    tokens = count_decode_tokens(decodes, prompts, total, projected.device)
    if decodes is None and positions is not None:
        raise ValueError("positions: they belong to decodes, and the call has none")
    if out is None:
        out = projected.new_empty(total, width)
    else:
        check_tensor("out", out, (projected.dtype,), projected.device, ("T, H * P", (total, width)))
        check_written("out", out)
        check_apart("out", out, [projected, *state] if isinstance(state, (tuple, list)) else [projected])
    with torch.no_grad():
        narrow, _ = in_scan_dtype(layer, projected)
        y = out if narrow.dtype == out.dtype else narrow.new_empty(total, width)
        mixer = mixer_of(layer, narrow.dtype)
        # Before the decodes run, so that a refusal leaves the pool as it was.
        if prompts is not None:
            path, call = prepare("prefill", narrow[None, tokens:], mixer, None, prompts.cu_seqlens, state)
            targets = PrefillTargets(*prompts[1:], y[None, tokens:].unflatten(2, (layer.nheads, layer.headdim)))
            check_prefill_indices(call, targets)
        if decodes is not None:
            _decode(narrow[:tokens], mixer, state, decodes, seed, ring, positions, y[:tokens])
        else:
            if prompts is None:
                call = prepare("prefill", narrow[None], mixer, None, None, state)[1]  # only for its checks
            _check_unused(call, seed, ring)
        if prompts is not None:
            path.prefill(call, targets)
        elif tokens < total:
            y[tokens:].zero_()
        return out if y is out else out.copy_(y)


def advance(
    layer: Any,
    u: Tensor,
    state: Sequence[Tensor],
    decodes: Optional[Decodes],
    prompts: Optional[Prompts],
    *options: Any,
) -> Tensor:
    """The whole layer on u, (T, d_model). `options` are those of `mix` after `out`."""
    projected = call_linear(layer.in_proj, u) if prompts is None else project(layer, u)
    return call_linear(layer.out_proj, mix(layer, projected, state, decodes, prompts, None, *options))


def _check_unused(call: Call, seed: Optional[Tensor], ring: Optional[Ring]) -> None:
    """A server passes both with every batch. A wrong one should not wait for the first decode to show."""
    assert call.state is not None
    if seed is not None:
        check_tensor("seed", seed, INDEX_DTYPES, call.sizes.device)
    if ring is not None:
        check_ring(ring, call.state, call.sizes)


def _decode(
    projected: Tensor,
    mixer: Mixer,
    state: Sequence[Tensor],
    decodes: Decodes,
    seed: Optional[Tensor],
    ring: Optional[Ring],
    positions: Optional[Tensor],
    y: Tensor,
) -> None:
    slots, out_slots, cu_seqlens, _ = decodes
    batch = slots.shape[0] if cu_seqlens is None else 1
    drafts = batch, projected.shape[0] // max(batch, 1)
    projected, y = projected.unflatten(0, drafts), y.unflatten(0, drafts)
    mix_step(
        projected, mixer, state, slots, out_slots, seed, cu_seqlens=cu_seqlens, ring=ring, positions=positions, out=y
    )
