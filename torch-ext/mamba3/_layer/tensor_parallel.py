"""Tensor parallelism over heads: sharding a module, and what then takes all of its ranks to know."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.checks import warn
from .collectives import HeadGroup, ShardedInput, ShardedOutput
from .heads import INPUT_WEIGHT, PARAMETERS, HeadShard
from .module import Mamba3
from .parallel import check_groups_cross

SHARD_KEY = "head_shard"  # in a layer's state dict: (rank, size). Shards look alike, and metadata is easily lost


def shard_heads(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Leave every `Mamba3` in `module` with this rank's share of its heads. All ranks of `group` call this.

    They must hold the same weights, or load them afterwards, and from then on make the same calls on the same inputs.
    Each gets the whole output. The layers' parameters are replaced, so build the optimiser afterwards.
    """
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group: expected a ProcessGroup that has this process, got {type(group).__name__}")
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, Mamba3)}
    if not layers:
        raise ValueError(f"module: expected a Mamba3 layer in the {type(module).__name__}, and found none")
    shards, seen = [], set[int]()
    for name, layer in layers.items():
        _check_can_shard(name or "module", layer, seen)
        check_groups_cross(layer.context_group, group)
        shards.append(HeadShard.of(layer, dist.get_rank(group), dist.get_world_size(group)))
    _warn_if_ranks_differ(list(layers.values()), group)

    shared = HeadGroup(group)
    for layer, shard in zip(layers.values(), shards):
        shard.cut(layer)
        layer.head_group = shared
        projections: Any = (layer.in_proj, ShardedInput), (layer.out_proj, ShardedOutput)
        for linear, kind in projections:
            linear.__class__, linear.group, linear.shard = kind, shared, shard
            linear.out_features, linear.in_features = linear.weight.shape
        layer.register_state_dict_post_hook(_record_shard)
        layer.register_load_state_dict_pre_hook(_load_shard)


def _check_can_shard(name: str, layer: Mamba3, seen: set[int]) -> None:
    if layer.head_shard is not None:
        raise ValueError(f"{name}: its heads are sharded already")
    if type(layer.in_proj) is not nn.Linear or type(layer.out_proj) is not nn.Linear:
        raise ValueError(f"{name}: expected projections that are plain nn.Linear, without adapters or quantisation")
    for own_name, parameter in layer.named_parameters():
        if own_name not in PARAMETERS:
            raise ValueError(f"{name}: there is no rule for sharding its {own_name}")
        if type(parameter) is not nn.Parameter:
            raise ValueError(f"{name}: its {own_name} is a {type(parameter).__name__}; shard the heads first")
        if id(parameter) in seen:
            raise ValueError(f"{name}: its {own_name} is tied to another layer's; tie them after sharding")
        seen.add(id(parameter))


def _warn_if_ranks_differ(layers: list[Mamba3], group: dist.ProcessGroup) -> None:
    """A few numbers tell apart models that were drawn from different seeds."""
    weights = [layer.in_proj.weight for layer in layers]
    samples: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(samples, [None if x.is_meta else x[0, :4].tolist() for x in weights], group)
    if any(sample != samples[0] for sample in samples):
        warn("mamba3: the ranks of shard_heads hold different weights. Seed them alike, or load one checkpoint on all")


class _ShardRecord(Tensor):
    """Stops `torch.distributed.checkpoint`, which would take the ranks' shards for copies and keep only one."""

    def __create_write_items__(self, *_: Any) -> Any:
        raise ValueError("mamba3: this state dict has only one rank's heads; save `gather_heads(module)` instead")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a plain tensor, which loads with `weights_only`."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def _record_shard(layer: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    record = torch.tensor([layer.head_shard.rank, layer.head_shard.size], device="cpu")
    state_dict[prefix + SHARD_KEY] = record.as_subclass(_ShardRecord)


def _load_shard(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights are this rank's own shard if they say so, and otherwise whole."""
    shard, recorded = layer.head_shard, state_dict.pop(prefix + SHARD_KEY, None)
    if recorded is None:
        for name in PARAMETERS:
            if prefix + name in state_dict:
                state_dict[prefix + name] = shard.take(name, state_dict[prefix + name])
    elif recorded.tolist() != [shard.rank, shard.size]:
        rank, size = recorded.tolist()
        raise ValueError(
            f"state_dict: it holds the heads of rank {rank} of {size}, and this is rank {shard.rank} of {shard.size}. "
            "The weights from `gather_heads` load on any rank"
        )


def sharded_layers(module: nn.Module) -> list[Any]:
    """A layer that is used twice is listed twice, as in a state dict."""
    modules = module.named_modules(remove_duplicate=False)
    return [layer for _, layer in modules if isinstance(layer, Mamba3) and layer.head_group is not None]


def gather_heads(module: nn.Module) -> dict[str, Any]:
    """The state dict that `module` would have without `shard_heads`, on the CPU. All ranks call this, and get it."""
    weights = module.state_dict()
    for name, weight in weights.items():
        if hasattr(weight, "full_tensor"):  # FSDP has sharded it again
            weights[name] = weight.full_tensor()
    prefixes = [name.removesuffix(SHARD_KEY) for name in weights if name.rpartition(".")[2] == SHARD_KEY]
    for prefix, layer in zip(prefixes, sharded_layers(module)):
        del weights[prefix + SHARD_KEY]
        for name in [name for name in PARAMETERS if prefix + name in weights]:
            own = weights[prefix + name].contiguous()
            parts = [torch.empty_like(own) for _ in range(layer.head_shard.size)]
            dist.all_gather(parts, own, layer.head_group.ranks)
            weights[prefix + name] = layer.head_shard.join(name, parts).cpu()
    weights.update({name: weight.cpu() for name, weight in weights.items() if isinstance(weight, Tensor)})
    return weights


@torch.no_grad()
def sharded_gradient_norm(module: nn.Module) -> Tensor:
    """The 2-norm of the gradients that `module` would have without `shard_heads`. All ranks call this, and get it.

    Clip with it, through `torch.nn.utils.clip_grads_with_norm_`. `clip_grad_norm_` would scale each rank by another
    factor, and what the ranks hold in common would drift apart.
    """
    gradients = {parameter: parameter.grad for parameter in module.parameters() if parameter.grad is not None}
    if any(type(gradient) is not Tensor for gradient in gradients.values()):
        raise ValueError("module: expected gradients that are plain tensors, which they are not under FSDP")
    squares: dict[HeadGroup, list[Tensor]] = {}
    for layer in sharded_layers(module):
        for name, parameter in layer.named_parameters():
            if parameter in gradients and layer.head_shard.is_split(name):
                square = gradients.pop(parameter).float().square()
                if name == INPUT_WEIGHT:
                    square = square.sum(1) / _copies_of_rows(layer.head_shard, square.device)
                squares.setdefault(layer.head_group, []).append(square.sum())
    norms = [group.summed(torch.stack(parts).sum()).sqrt() for group, parts in squares.items()]
    norms += [gradient.float().norm() for gradient in gradients.values()]
    return torch.stack(norms).norm() if norms else torch.zeros(())


@functools.cache
def _copies_of_rows(shard: HeadShard, device: torch.device) -> Tensor:
    """How often each of this rank's rows of `in_proj` is held, over all ranks."""
    rows = [each.indices(INPUT_WEIGHT)[1] for each in shard.all_ranks()]
    return torch.cat(rows).bincount()[rows[shard.rank]].to(device)


def prepare_to_generate(model: nn.Module, generator: torch.Generator | None, device: torch.device) -> bool:
    """Make the ranks of a sharded model draw the tokens of the first. Returns whether a graph can hold its sums."""
    layers = sharded_layers(model) if dist.is_available() and dist.is_initialized() else []
    groups = [group.ranks for group in dict.fromkeys(layer.head_group for layer in layers)]
    for group in groups:
        if generator is None:
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
        state = [generator.get_state()]
        dist.broadcast_object_list(state, group=group, group_src=0)
        generator.set_state(state[0])
    return all("nccl" in dist.get_backend(group) for group in groups)
