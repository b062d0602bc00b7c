"""Whether a graph of the model may serve a later call. A replay runs no Python, so it misses what that would read."""

from collections.abc import Hashable
from numbers import Number
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.initialisation import Reset
from .._core.internals import contents_of, has_hooks
from .._layer.module import Mamba3, NormWeight
from .._modules.mamba1 import Mamba
from .._modules.mamba2 import Mamba2
from .._modules.mha import MHA
from .._modules.rotary import RotaryEmbedding
from .._norm.modules import RMSNorm, RMSNormGated
from .blocks import AddNorm, Backbone, Block, GatedMLP
from .mixer_model import MixerModel

# These read nothing but their own parameters, children and plain attributes, and draw no random numbers.
_KNOWN_FORWARDS = {
    cls: cls.forward
    for family in (
        (Backbone, MixerModel, Block, GatedMLP, Mamba, Mamba2, Mamba3, MHA, RotaryEmbedding),
        (AddNorm, NormWeight, RMSNorm, RMSNormGated),
        (nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleList, nn.SiLU),
    )
    for cls in family
}
_SCALARS, _TENSORS = {bool, int, float, str, type(None), torch.dtype}, {Tensor, nn.Parameter}


def vouch_for(cls: Any) -> None:
    """For a subclass of a known module that runs the same code."""
    _KNOWN_FORWARDS[cls] = cls.forward


def fingerprint(model: Any) -> Optional[Hashable]:
    """All of the model that a graph has built in, which the weights' values are not. None if that cannot be known."""
    # Every call of `generate` waits for this, so it does without the slower `modules()` and `parameters()`.
    facts: list[Any] = []
    modules, seen = [model.backbone, model.lm_head], set()
    for module in modules:
        if module is None or module in seen:
            continue
        seen.add(module)
        cls = type(module)
        if _KNOWN_FORWARDS.get(cls) is not cls.forward or has_hooks(module):
            return None
        attributes, parameters, children = contents_of(module)
        modules += children.values()
        facts += (cls, *children, *map(id, children.values()))
        for name, value in (*attributes, *parameters.items()):
            kind = type(value)
            if kind in _SCALARS:
                if name[0] != "_":
                    facts += (name, value)
            elif kind in _TENSORS:
                facts += (name, value.data_ptr(), value.dtype, value.shape, value.stride())
            elif kind is not Reset and (callable(value) or isinstance(value, Tensor)):
                return None  # a method that was replaced, or a quantised weight
            elif kind is not Reset and isinstance(value, (Number, str)):  # such as NumPy's
                facts += (name, value)
            elif name == "dt_limit":
                facts += (name, *map(float, value))
    return tuple(facts)
