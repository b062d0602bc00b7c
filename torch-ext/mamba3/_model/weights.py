"""From a state dict as people have it to exactly the model's weights."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
# What torch.compile, activation checkpointing and FSDP put into the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MOST_NAMED = 12


def metadata_of(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(weights, "_metadata", None) or {}


def with_metadata(weights: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict. `metadata` has a dictionary per module, which `load_state_dict` hands to it."""
    state_dict: Any = OrderedDict(weights)
    state_dict._metadata = OrderedDict(metadata)
    return state_dict


def unwrapped(weights: Mapping[Any, Any], source: str) -> dict[str, Any]:
    """Under the model's own names, without the wrappers in them or a prefix, such as DDP's, that all of them have."""

    def bare(name: Any) -> str:
        return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)

    names = [bare(name) for name in weights]
    prefixes = {name.removesuffix(own) for name in names for own in (EMBEDDING, HEAD) if name.endswith(f".{own}")}
    prefix = next((prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)), "")
    if len(set(names)) < len(names):
        raise ValueError(f"{source} has {next(name for name in names if names.count(name) > 1)} twice")
    renamed = {name.removeprefix(prefix): weight for name, weight in zip(names, weights.values())}
    # Where a wrapper and its module get one name, the module comes later and wins.
    return with_metadata(renamed, {bare(name).removeprefix(prefix): own for name, own in metadata_of(weights).items()})


def matched_weights(weights: Mapping[str, Any], model: nn.Module, is_tied: bool, source: str) -> dict[str, Tensor]:
    """Exactly the model's weights, or an error that names the faults. One of two tied weights may be left out."""
    weights = dict(weights)
    if is_tied and (EMBEDDING in weights or HEAD in weights):
        weights.setdefault(HEAD, weights.get(EMBEDDING))
        weights.setdefault(EMBEDDING, weights[HEAD])
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    faults = []
    for name, shape in shapes.items():
        weight = weights.get(name)
        if weight is None:
            faults.append(f"{name} is missing")
        elif not isinstance(weight, Tensor) or not weight.is_floating_point():
            faults.append(f"{name} is {getattr(weight, 'dtype', type(weight).__name__)}, not a floating-point tensor")
        elif type(weight) not in (Tensor, nn.Parameter):
            faults.append(f"{name} is a {type(weight).__name__}, not a whole, plain tensor")
        elif tuple(weight.shape) != shape:
            faults.append(f"{name} has shape {tuple(weight.shape)}, not {shape}")
    # First, because where all names are wrong, these show why.
    faults = [f"{name} is not a weight of this model" for name in weights if name not in shapes] + faults
    if not faults and is_tied and not _are_same(weights[HEAD], weights[EMBEDDING]):
        faults.append(f"{HEAD} differs from {EMBEDDING}, although tie_embeddings is true")
    if faults:
        more = [f"and {len(faults) - _MOST_NAMED} more"] if len(faults) > _MOST_NAMED else []
        raise ValueError("\n  ".join([f"{source} does not match the configuration:", *faults[:_MOST_NAMED], *more]))
    return weights


def _are_same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() or torch.equal(a, b)
