"""Whether a graph of the model may serve a later call. A replay runs no Python, so it misses what that would read."""

from collections.abc import Hashable
from numbers import Number
from typing import Any, Optional

from torch import Tensor, nn

from .._core.internals import has_hooks
from .._layer.module import Mamba3, NormWeight
from .blocks import AddNorm, Backbone, Block, GatedMLP
from .initialisation import Reset

# These read nothing but their own parameters, children and scalar attributes, and draw no random numbers.
_KNOWN_FORWARDS = {
    cls: cls.forward
    for cls in (Backbone, Block, AddNorm, GatedMLP, Mamba3, NormWeight, nn.Embedding, nn.Linear, nn.ModuleList)
}


def fingerprint(model: Any) -> Optional[Hashable]:
    """All of the model that a graph has built in, which the weights' values are not. None if that cannot be known."""
    facts: list[Hashable] = []
    for root in (model.backbone, model.lm_head):
        for path, module in root.named_modules(remove_duplicate=False):
            if _KNOWN_FORWARDS.get(type(module)) is not type(module).forward or has_hooks(module):
                return None
            facts.append((path, type(module)))
            for name, value in (*vars(module).items(), *module.named_parameters(recurse=False, remove_duplicate=False)):
                if isinstance(value, (dict, set, Reset)):  # the bookkeeping of nn.Module, and ours
                    continue
                if value is None or isinstance(value, (Number, str)):
                    facts += [] if name.startswith("_") else [(name, value)]
                elif type(value) in (Tensor, nn.Parameter):
                    facts.append((name, value.data_ptr(), value.dtype, value.shape, value.stride()))
                elif isinstance(value, Tensor) or callable(value):  # a quantised weight, or a method that was replaced
                    return None
    return tuple(facts)
