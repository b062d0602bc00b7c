"""The model's initial weights, where they are not those that the modules of torch.nn give themselves."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, Optional

import torch
from torch import nn

from .._layer.module import Mamba3

DEFAULTS: Mapping[str, Any] = {"initializer_range": 0.02, "rescale_prenorm_residual": True}


class Reset:
    """Takes the place of one module's `reset_parameters`, so that modules can be reset singly and in any order.

    A subclass would do, but quantisers pick modules by their exact type. The references are weak, or the weights would
    outlive the model until the next garbage collection.
    """

    def __init__(self, module: nn.Module, std: Optional[float], divisor: float, head: Optional[nn.Module]) -> None:
        self.module, self.std, self.divisor = weakref.ref(module), std, divisor
        self.head = None if head is None else weakref.ref(head)  # which shares an embedding's weight

    def __reduce__(self) -> tuple[Any, ...]:
        return Reset, (self.module(), self.std, self.divisor, self.head and self.head())

    @torch.no_grad()
    def __call__(self) -> None:
        module: Any = self.module()
        head: Any = self.head and self.head()
        if self.std is None:
            type(module).reset_parameters(module)
            module.weight.div_(self.divisor)
        else:
            nn.init.normal_(module.weight, std=self.std)
        if head is not None:  # `to_empty` gives each its own
            head.weight = module.weight


def read_settings(initializer_cfg: Optional[Mapping[str, Any]]) -> dict[str, Any]:
    if not isinstance(initializer_cfg or {}, Mapping):
        raise TypeError(f"initializer_cfg: expected a dictionary or None, got {type(initializer_cfg).__name__}")
    settings = {**DEFAULTS, **(initializer_cfg or {})}
    unknown = [str(key) for key in settings if key not in DEFAULTS]
    if unknown:
        raise TypeError(f"initializer_cfg: unsupported {', '.join(unknown)}; the keys are {', '.join(DEFAULTS)}")
    if not 0 <= settings["initializer_range"] < math.inf:
        raise ValueError(f"initializer_cfg: expected initializer_range to be at least 0, got {initializer_cfg}")
    return settings


@torch.no_grad()
def finish(model: Any, settings: Mapping[str, Any]) -> None:
    """Turn the weights that the modules' constructors drew into the model's."""
    _teach_modules(model, settings)
    model.backbone.embedding.reset_parameters()
    for projection in _residual_projections(model):
        projection.weight.div_(_divisor(model, settings))


@torch.no_grad()
def reset(model: Any, settings: Mapping[str, Any]) -> None:
    """Draws in the constructor's order, so that a seed gives the same weights either way."""
    _teach_modules(model, settings)  # they may have been replaced, or stored by a release that did not teach them
    order = list(model.backbone.modules())
    for index, module in enumerate(list(order)):
        if isinstance(module, Mamba3):  # it draws after `in_proj`, its first child
            order[index], order[index + 1] = order[index + 1], module
    if not model.config.tie_embeddings:
        order += model.lm_head.modules()
    for module in (*order, model.backbone.embedding):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    model.tie_weights()


def _teach_modules(model: Any, settings: Mapping[str, Any]) -> None:
    embedding, head, std = model.backbone.embedding, model.lm_head, settings["initializer_range"]
    is_tied = model.config.tie_embeddings
    if isinstance(embedding, nn.Embedding):
        vars(embedding)["reset_parameters"] = Reset(embedding, std, 1, head if is_tied else None)
    if is_tied and isinstance(head, nn.Linear):
        vars(head)["reset_parameters"] = Reset(head, std, 1, None)
    for projection in _residual_projections(model):
        vars(projection)["reset_parameters"] = Reset(projection, None, _divisor(model, settings), None)


def _residual_projections(model: Any) -> list[nn.Linear]:
    named = model.backbone.named_modules()
    return [module for name, module in named if name.endswith(("out_proj", "fc2")) and isinstance(module, nn.Linear)]


def _divisor(model: Any, settings: Mapping[str, Any]) -> float:
    return model.config.n_layer**0.5 if settings["rescale_prenorm_residual"] else 1
