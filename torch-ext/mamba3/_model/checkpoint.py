"""From a checkpoint to a model, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.checks import FLOAT_DTYPES
from .._layer import activation
from .._layer.module import Device, Mamba3
from . import files
from .config import read_config
from .sources import Folder, Source
from .weights import EMBEDDING, HEAD, matched_weights, metadata_of, unwrapped, with_metadata


def load(
    cls: Any,
    source: Source,
    device: Device,
    dtype: Optional[torch.dtype],
    A_activation: Optional[str],
    path: Optional[str],
) -> Any:
    config = read_config(files.read_settings(source))
    if A_activation is not None:
        config.ssm_cfg[activation.KEY] = A_activation
    stored, file = files.read_weights(source)
    stored_dtype = getattr(stored.get(EMBEDDING, stored.get(HEAD)), "dtype", None)
    model = cls(config, None, "meta", dtype or (stored_dtype if stored_dtype in FLOAT_DTYPES else None), path=path)
    weights = matched_weights(stored, model, config.tie_embeddings, str(file))

    device, loaded = torch.get_default_device() if device is None else device, {}
    for name, empty in model.named_parameters():  # a tied head is not among them
        values = weights[name].detach().to(device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
        loaded[name] = nn.Parameter(values)
        vars(loaded[name]).update(vars(empty))  # marks such as _no_weight_decay
    loaded.setdefault(HEAD, loaded[EMBEDDING])
    is_chosen = config.ssm_cfg.get(activation.KEY) is not None
    model.load_state_dict(with_metadata(loaded, {} if is_chosen else metadata_of(stored)), assign=True)
    model.tie_weights()
    return model


def save(model: Any, blank: nn.Module, folder: Folder, state_dict: Mapping[str, Tensor]) -> None:
    """`blank` is a model without wrappers, such as adapters, which change the names in `model`."""
    config, layers = model.config, [module for module in model.modules() if isinstance(module, Mamba3)]
    weights = matched_weights(unwrapped(state_dict, "state_dict"), blank, config.tie_embeddings, "state_dict")
    metadata = {}
    if any(activation.is_known(layer) for layer in layers):
        # The official code refuses a new key at the top of the configuration, and ignores one in `ssm_cfg`.
        each = [layer.A_activation for layer in layers]
        ssm_cfg = {**config.ssm_cfg, activation.KEY: each[0] if len(set(each)) == 1 else each}
        config = read_config(dataclasses.replace(config, ssm_cfg=ssm_cfg))  # refuses what could not be loaded again
        names = [name for name, module in blank.named_modules() if isinstance(module, Mamba3)]
        metadata = {name: {activation.KEY: own} for name, own in zip(names, each)}
    files.write_folder(folder, config, with_metadata(weights, metadata))
