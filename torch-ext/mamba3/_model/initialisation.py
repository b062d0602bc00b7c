"""The model's initial weights, where they are not those that the modules of torch.nn give themselves."""

import math
from collections.abc import Mapping
from typing import Any, Optional

import torch
from torch import nn

from .._core.initialisation import teach
from .._layer.module import Mamba3
from .._modules.recurrent import RecurrentMixer

RESIDUAL_PROJECTIONS = ("out_proj", "fc2")
DEFAULTS: Mapping[str, Any] = {"initializer_range": 0.02, "rescale_prenorm_residual": True}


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
    teach_modules(model, settings)
    model.backbone.embedding.reset_parameters()
    model.backbone.apply(zero_bias)
    for projection in _residual_projections(model):
        projection.weight.div_(_divisor(model, settings))


@torch.no_grad()
def reset(model: Any, settings: Mapping[str, Any]) -> None:
    """Draws in the constructor's order, so that a seed gives the same weights either way."""
    teach_modules(model, settings)  # they may have been replaced, or stored by a release that did not teach them
    order = list(model.backbone.modules())
    for mixer in [module for module in order if isinstance(module, (Mamba3, RecurrentMixer))]:
        order.remove(mixer)
        order.insert(order.index(mixer.out_proj), mixer)  # it draws just before that child
    if not _is_to_be_tied(model):
        order += model.lm_head.modules()
    for module in (*order, model.backbone.embedding):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    if _is_to_be_tied(model):
        model.tie_weights()


def _is_to_be_tied(model: Any) -> bool:
    """Not a head of another width, such as a classifier that the user has put in its place."""
    rows, width = (
        getattr(model.backbone.embedding, "num_embeddings", None),
        getattr(model.lm_head, "out_features", None),
    )
    return model.config.tie_embeddings and (rows is None or width is None or rows == width)


def zero_bias(module: nn.Module) -> None:
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        nn.init.zeros_(module.bias)


def teach_modules(model: Any, settings: Mapping[str, Any]) -> None:
    embedding, head, std = model.backbone.embedding, model.lm_head, settings["initializer_range"]
    is_tied = _is_to_be_tied(model)
    if isinstance(embedding, nn.Embedding):
        teach(_draw_embedding, [embedding, head if is_tied else None], std)
    if is_tied and isinstance(head, nn.Linear):
        teach(_draw_embedding, [head, None], std)
    for name, module in model.backbone.named_modules():
        if name.endswith("in_proj") and isinstance(module, nn.Linear) and module.bias is not None:
            teach(_draw_projection, [module], 1)
    for projection in _residual_projections(model):
        teach(_draw_projection, [projection], _divisor(model, settings))


def _draw_embedding(embedding: Any, tied_head: Any, std: float) -> None:
    nn.init.normal_(embedding.weight, std=std)
    if tied_head is not None:  # `to_empty` gives each its own
        tied_head.weight = embedding.weight


def _draw_projection(projection: nn.Linear, divisor: float) -> None:
    type(projection).reset_parameters(projection)
    projection.weight.div_(divisor)
    zero_bias(projection)


def _residual_projections(model: Any) -> list[nn.Linear]:
    named = model.backbone.named_modules()
    return [module for name, module in named if name.endswith(RESIDUAL_PROJECTIONS) and isinstance(module, nn.Linear)]


def _divisor(model: Any, settings: Mapping[str, Any]) -> float:
    return model.config.n_layer**0.5 if settings["rescale_prenorm_residual"] else 1
