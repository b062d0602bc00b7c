"""The layer's methods as functions of a module, which is our `Mamba3` or anything with the official one's fields."""

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._core.caches import states_of, warn_of_lost_gradient
from .._core.chain import Chain, linear_weight, product_dtype
from .._core.checks import check_cu_seqlens, check_is_tensor, check_written
from .._core.documents import find_documents
from .._core.matvec import call_linear
from .._ops import ops
from .._scan.call import Call, PrefillTargets, check_prefill_indices
from .._scan.paths import Path
from .._scan.ring import MAX_DRAFT, Ring
from .._state import State, allocate_state
from .decode import mix_step
from .kernel_path import recorded_arguments
from .mixer import ROW_ALIGNMENT, in_scan_dtype, mixer_of, project, widths_of
from .mixing import prepare
from .parallel import scan_across_ranks


class PoolCall(NamedTuple):
    """As `inference_params`, it takes a model's call on a pool through the blocks to each layer."""

    run: Callable[[Any, Tensor], Tensor]  # (layer, u)


def forward(
    layer: Any, u: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor], inference_params: Any
) -> Tensor:
    if inference_params is None:
        return scan(layer, u, seq_idx, cu_seqlens, None, False)[0]
    if getattr(layer, "context_group", None) is not None:
        raise ValueError("inference_params: a cache serves one rank; call set_context_group(module, None) first")
    if isinstance(inference_params, PoolCall):
        return inference_params.run(layer, u)
    is_continued = inference_params.seqlen_offset > 0
    _check_input(layer, u, allow_token=is_continued and cu_seqlens is None)
    _check_bounds(u, cu_seqlens)
    sequences = u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    cache = states_of(layer, inference_params, sequences, allocate_cache)
    if not is_continued:
        out, final = scan(layer, u, seq_idx, cu_seqlens, None, True)
        assert final is not None
        _store(cache, final)
        return out
    if u.requires_grad:
        warn_of_lost_gradient(layer, "To train across calls, use forward_with_state; to decode, use torch.no_grad()")
    if cu_seqlens is None and (u.dim() == 2 or u.shape[1] == 1):
        return step(layer, u, cache, None, None, None)
    return prefill(layer, u, seq_idx, cu_seqlens, cache, PrefillTargets())


def scan(
    layer: Any,
    u: Tensor,
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    initial_state: Optional[Sequence[Tensor]],
    return_state: bool,
) -> tuple[Tensor, Optional[State]]:
    _check_input(layer, u, allow_token=False)
    _check_bounds(u, cu_seqlens)
    if getattr(layer, "context_group", None) is not None:
        return scan_across_ranks(layer, u, seq_idx, cu_seqlens, initial_state, return_state)
    is_stateless = initial_state is None and not return_state
    if is_stateless and (dtype := product_dtype(u)) and (weights := chain_weights(layer, u, dtype)):
        chain = Chain(u, dtype)
        add_scan(chain, layer, weights[0], seq_idx, cu_seqlens)
        return chain.finish(weights[1])[0], None
    projected, dtype = in_scan_dtype(layer, project(layer, u))
    path, call = _prepare_scan(layer, u, projected, seq_idx, cu_seqlens, initial_state, is_stateless)
    y, state = path.forward(call, return_state)
    return layer.out_proj(y.reshape(*u.shape[:2], y.shape[2] * y.shape[3]).to(dtype)), state


def chain_weights(layer: Any, u: Tensor, dtype: torch.dtype) -> Optional[tuple[Tensor, Tensor]]:
    """Those of the two projections, if a `Chain` of that dtype can take the layer."""
    if getattr(layer, "path", None) == "torch" or getattr(layer, "context_group", None) is not None:
        return None
    if dtype == torch.float32 and getattr(layer, "scan_dtype", None) is not None:
        return None
    first, second = linear_weight(layer.in_proj, u, dtype), linear_weight(layer.out_proj, u, dtype)
    # Padding would hide a wrong width from the checks.
    return None if first is None or second is None or first.shape[0] != sum(widths_of(layer)) else (first, second)


def add_scan(chain: Chain, layer: Any, weight: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]) -> None:
    """The layer up to `out_proj`."""
    u = chain.x
    _check_input(layer, u, allow_token=False)
    _check_bounds(u, cu_seqlens)
    chain.linear(weight, -weight.shape[0] % ROW_ALIGNMENT)
    arguments = recorded_arguments(_prepare_scan(layer, u, chain.x, seq_idx, cu_seqlens, None, True)[1])
    chain.operate(ops.layer_forward.default, arguments, arguments[0][1:])


def _prepare_scan(
    layer: Any,
    u: Tensor,
    projected: Tensor,
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    initial_state: Optional[Sequence[Tensor]],
    is_stateless: bool,
) -> tuple[Path, Call]:
    if seq_idx is not None and cu_seqlens is None and is_stateless and u.numel() > 0:
        # No state belongs to a row, so the documents can be packed sequences of their own.
        cu_seqlens, restarts = find_documents(seq_idx, None, (u.shape[0], u.shape[1]), u.device)
        starts: Optional[Tensor] = restarts.reshape(1, -1)
        projected = projected.flatten(0, 1).unsqueeze(0)
    else:
        starts = _document_starts(u, seq_idx, cu_seqlens)
    return prepare("forward", projected, mixer_of(layer, projected.dtype), starts, cu_seqlens, initial_state)


def prefill(
    layer: Any,
    u: Tensor,
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    state: Sequence[Tensor],
    targets: PrefillTargets,
) -> Tensor:
    _check_input(layer, u, allow_token=False)
    _check_bounds(u, cu_seqlens)
    starts = _document_starts(u, seq_idx, cu_seqlens)
    with torch.no_grad():
        projected, dtype = in_scan_dtype(layer, project(layer, u))
        path, call = prepare("prefill", projected, mixer_of(layer, projected.dtype), starts, cu_seqlens, state)
        check_prefill_indices(call, targets)
        return layer.out_proj(path.prefill(call, targets).flatten(2).to(dtype))


def step(
    layer: Any,
    u: Tensor,
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    seed: Optional[Tensor],
    cu_seqlens: Optional[Tensor] = None,
    ring: Optional[Ring] = None,
    positions: Optional[Tensor] = None,
) -> Tensor:
    _check_input(layer, u, allow_token=True)
    if cu_seqlens is None and u.dim() == 3 and u.shape[1] > MAX_DRAFT:
        raise ValueError(f"u: expected at most {MAX_DRAFT} tokens, got {u.shape[1]}; `prefill` takes any number")
    with torch.no_grad():
        projected, dtype = in_scan_dtype(layer, call_linear(layer.in_proj, u))
        mixer = mixer_of(layer, projected.dtype)
        y = mix_step(
            projected, mixer, state, slots, out_slots, seed, cu_seqlens=cu_seqlens, ring=ring, positions=positions
        )
        return call_linear(layer.out_proj, y if y.dtype == dtype else y.to(dtype))


def allocate_cache(
    layer: Any,
    rows: int,
    device: Union[torch.device, str, int, None] = None,
    dtype: Optional[torch.dtype] = None,
    ssm_dtype: Optional[torch.dtype] = None,
) -> State:
    like = layer.B_norm.weight  # a projection may have been quantised
    return allocate_state(
        rows,
        nheads=layer.nheads,
        headdim=layer.headdim,
        d_state=layer.d_state,
        num_angles=layer.num_rope_angles,
        mimo_rank=layer.mimo_rank,
        dtype=like.dtype if dtype is None else dtype,
        ssm_dtype=ssm_dtype,
        device=like.device if device is None else device,
    )


def _check_input(layer: Any, u: Tensor, allow_token: bool) -> None:
    check_is_tensor("u", u)
    if not (u.dim() == 3 or (allow_token and u.dim() == 2)) or u.shape[-1] != layer.d_model:
        axes = "(B, d_model) or (B, S, d_model)" if allow_token else "(B, S, d_model)"
        raise ValueError(f"u: expected shape {axes} with d_model = {layer.d_model}, got {tuple(u.shape)}")


def _check_bounds(u: Tensor, cu_seqlens: Optional[Tensor]) -> None:
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, u.shape[0], u.device)


def _document_starts(u: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]) -> Optional[Tensor]:
    """Where `seq_idx` changes within a sequence."""
    if seq_idx is None:
        return None
    bounds = u.new_empty(0, dtype=torch.int64) if cu_seqlens is None else cu_seqlens
    return find_documents(seq_idx, bounds, (u.shape[0], u.shape[1]), u.device).restarts


def _store(cache: Sequence[Tensor], final: State) -> None:
    expected, came = [tuple(part.shape) for part in final], [tuple(part.shape) for part in cache]
    if came != expected:
        raise ValueError(f"inference_params: expected a cache of shapes {expected}, got {came}")
    for name, part in zip(State._fields, cache):
        check_written(f"inference_params: the cache's {name}", part)
    for part, new in zip(cache, final):
        part.copy_(new.detach())
