"""The language model on a pool of states: `prefill`, `step`, and `advance` for a batch that has both."""

from collections.abc import Mapping
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_axes, check_cu_seqlens, check_tensor
from .._core.documents import take_rows
from .._core.matvec import call_linear
from .._layer import calls, mixed_batch
from .._layer.calls import PoolCall
from .._layer.mixed_batch import Decodes, Prompts, count_decode_tokens
from .._layer.mixer import mixer_of
from .._layer.module import Mamba3
from .._scan.call import PrefillTargets
from .._scan.flush import flush as flush_rows
from .._scan.ring import MAX_DRAFT, Ring, allocate_ring, check_is_ring, check_pool

Cache = Mapping[int, Any]  # by layer_idx


@torch.no_grad()
def prefill(
    model: Any, input_ids: Tensor, cache: Cache, cu_seqlens: Optional[Tensor], targets: PrefillTargets
) -> Tensor:
    layers = layers_of(model, cache)
    tokens = _rows_of(layers, input_ids, cu_seqlens)
    if cu_seqlens is None and input_ids.dim() == 1:
        raise ValueError(f"input_ids: expected shape (B, S), or (T,) with `cu_seqlens`, got {tuple(input_ids.shape)}")
    if cu_seqlens is None and input_ids.shape[1] == 0:
        raise ValueError("input_ids: expected at least one token in each row")

    def run(layer: Any, u: Tensor) -> Tensor:
        return calls.prefill(layer, u, None, cu_seqlens, cache[layer.layer_idx], targets)

    hidden = model.backbone(tokens, PoolCall(run))
    return call_linear(model.lm_head, hidden[:, -1] if cu_seqlens is None else _last_tokens(hidden[0], cu_seqlens))


@torch.no_grad()
def step(
    model: Any,
    input_ids: Tensor,
    cache: Cache,
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    seed: Optional[Tensor],
    ring: Optional[Cache],
    positions: Optional[Tensor],
) -> Tensor:
    layers = layers_of(model, cache, ring)
    tokens, seeds = _rows_of(layers, input_ids, cu_seqlens), seeds_by_layer(seed, layers)
    if cu_seqlens is None and tokens.shape[1] > MAX_DRAFT:
        raise ValueError(f"input_ids: expected at most {MAX_DRAFT} tokens, got {tokens.shape[1]}; `prefill` takes more")

    def run(layer: Any, u: Tensor) -> Tensor:
        index = layer.layer_idx
        own_ring = None if ring is None else ring[index]
        return calls.step(layer, u, cache[index], slots, out_slots, seeds[index], cu_seqlens, own_ring, positions)

    logits = call_linear(model.lm_head, model.backbone(tokens, PoolCall(run)))
    return logits.view(*input_ids.shape, logits.shape[-1])


@torch.no_grad()
def advance(
    model: Any,
    input_ids: Tensor,
    cache: Cache,
    decodes: Optional[Decodes],
    prompts: Optional[Prompts],
    seed: Optional[Tensor],
    ring: Optional[Cache],
    positions: Optional[Tensor],
) -> tuple[Tensor, Tensor]:
    layers = layers_of(model, cache, ring)
    check_axes("input_ids", input_ids, "T")
    check_tensor("input_ids", input_ids, INDEX_DTYPES, layers[0].D.device)
    count, seeds = count_decode_tokens(decodes, prompts, len(input_ids), input_ids.device), seeds_by_layer(seed, layers)

    def run(layer: Any, u: Tensor) -> Tensor:
        index = layer.layer_idx
        own_ring = None if ring is None else ring[index]
        return mixed_batch.advance(layer, u[0], cache[index], decodes, prompts, seeds[index], own_ring, positions)[None]

    hidden = model.backbone(input_ids[None], PoolCall(run))[0]
    wanted = hidden[:count]
    if prompts is not None:
        wanted = torch.cat([wanted, _last_tokens(hidden[count:], prompts.cu_seqlens)])
    logits = call_linear(model.lm_head, wanted)
    return logits[:count], logits[count:]


def allocate_rings(model: Any, cache: Cache, window: int, draft: int, dtype: Optional[torch.dtype]) -> dict[int, Ring]:
    rings = {}
    for layer in layers_of(model, cache):
        own = check_pool(cache[layer.layer_idx], dtype)[1].dtype
        own = layer.scan_dtype if own == torch.float32 and layer.scan_dtype is not None else own
        rings[layer.layer_idx] = allocate_ring(cache[layer.layer_idx], window, draft, dtype=own)
    return rings


@torch.no_grad()
def flush(
    model: Any,
    cache: Cache,
    ring: Cache,
    slots: Optional[Tensor],
    positions: Tensor,
    out_slots: Optional[Tensor],
    seed: Optional[Tensor],
) -> None:
    if ring is None:
        raise TypeError("ring: expected a dictionary with an entry for each layer, got None")
    layers = layers_of(model, cache, ring)
    seeds = seeds_by_layer(seed, layers)
    for layer in layers:
        index = layer.layer_idx
        check_is_ring(ring[index])
        options: dict[str, Any] = {"mimo_v": mixer_of(layer, ring[index].dtype).mimo_x, "seed": seeds[index]}
        path = "torch" if layer.path == "torch" else None
        flush_rows(cache[index], ring[index], slots, positions=positions, out_slots=out_slots, path=path, **options)


def layers_of(model: Any, cache: Cache, ring: Optional[Cache] = None) -> list[Any]:
    """Checked before any layer runs, so that a refusal does not leave some layers a token ahead of the others."""
    layers = [_unwrapped(block.mixer) for block in model.backbone.layers]
    others = sorted({type(layer).__name__ for layer in layers if not isinstance(layer, Mamba3)})
    if others:
        raise ValueError(f"a pool serves only Mamba3 layers, and the model has {', '.join(others)}; use `generate`")
    for name, each in {"cache": cache, **({} if ring is None else {"ring": ring})}.items():
        if not isinstance(each, Mapping):
            raise TypeError(f"{name}: expected a dictionary with an entry for each layer, got {type(each).__name__}")
        if set(each) != {layer.layer_idx for layer in layers}:
            raise ValueError(f"{name}: expected an entry for each of the {len(layers)} layers, got {list(each)}")
        leading = [entry[0] if isinstance(entry, (tuple, list)) and entry else None for entry in each.values()]
        if not all([isinstance(x, Tensor) for x in leading]):  # noqa: C419
            raise TypeError(f"{name}: expected each entry to be a {'State' if each is cache else 'Ring'}")
        _check_alike_but_apart(name, leading)
    return layers


def _check_alike_but_apart(name: str, tensors: list[Any]) -> None:
    if any([x.shape[:1] != tensors[0].shape[:1] for x in tensors]):  # noqa: C419
        raise ValueError(f"{name}: expected equally many rows for each layer, got {[len(x) for x in tensors]}")
    if not torch.compiler.is_compiling() and len(set(map(id, tensors))) < len(tensors):
        raise ValueError(f"{name}: expected tensors of its own for each layer, and two layers have the same")


def _unwrapped(mixer: Any) -> Any:
    """`torch.compile`, for one, puts a module around it."""
    inner = [] if isinstance(mixer, Mamba3) else [module for module in mixer.modules() if isinstance(module, Mamba3)]
    return inner[0] if len(inner) == 1 else mixer


def seeds_by_layer(seed: Optional[Tensor], layers: list[Any]) -> dict[int, Optional[Tensor]]:
    """Layers that shared their noise would round alike."""
    indices = [layer.layer_idx for layer in layers]
    if seed is None:
        return dict.fromkeys(indices)
    check_tensor("seed", seed, INDEX_DTYPES, layers[0].D.device)
    offsets = torch.arange(len(layers), device=seed.device).view(-1, *[1] * seed.dim())
    return dict(zip(indices, offsets.add(seed, alpha=len(layers)).unbind()))


def _rows_of(layers: list[Any], input_ids: Tensor, cu_seqlens: Optional[Tensor]) -> Tensor:
    """As (B, S). One axis is that of the sequences, or that of the tokens if they are packed."""
    check_axes("input_ids", input_ids, "B", "B, S")
    check_tensor("input_ids", input_ids, INDEX_DTYPES, layers[0].D.device)
    rows = input_ids if input_ids.dim() == 2 else input_ids.unsqueeze(1 if cu_seqlens is None else 0)
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, rows.shape[0], rows.device)
    return rows


def _last_tokens(hidden: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Zeros for an empty sequence, where its neighbour's token would show."""
    bounds = cu_seqlens.clamp(0, hidden.shape[0])
    return take_rows(hidden, bounds[1:] - 1, bounds[1:] > bounds[:-1])
