"""From a checkpoint to a model, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .._core.checks import FLOAT_DTYPES
from .._core.device import Device
from .._layer import activation
from .._layer.module import Mamba3
from .._layer.tensor_parallel import SHARD_KEY
from . import files
from .config import Config, read_config
from .sources import Folder, Source
from .weights import EMBEDDING, HEAD, matched_weights, metadata_of, unwrapped, with_metadata


def load(build: Callable[[Optional[torch.dtype]], Any], config: Config, source: Source, device: Device) -> Any:
    """`build` takes the stored dtype. Its model is best on the meta device, where it draws no weights."""
    stored, file = files.read_weights(source)
    stored_dtype = getattr(stored.get(EMBEDDING, stored.get(HEAD)), "dtype", None)
    model = build(stored_dtype if stored_dtype in FLOAT_DTYPES else None)
    weights = matched_weights(stored, model, config.tie_embeddings, str(file))
    metadata = metadata_of(stored) if config.ssm_cfg.get(activation.KEY) is None else {}
    if not model.lm_head.weight.is_meta:
        model.load_state_dict(with_metadata(weights, metadata))
        return model

    device, loaded = torch.get_default_device() if device is None else device, {}
    for name, empty in model.named_parameters():  # a tied head is not among them
        values = weights[name].detach().to(device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
        loaded[name] = nn.Parameter(values)
        vars(loaded[name]).update(vars(empty))  # marks such as _no_weight_decay
    loaded.setdefault(HEAD, loaded[EMBEDDING])
    model.load_state_dict(with_metadata(loaded, metadata), assign=True)
    model.tie_weights()
    return model


def choose_activation(config: Config, A_activation: Optional[str]) -> Config:
    if A_activation is None:
        return config
    if config.ssm_cfg["layer"] != "Mamba3":
        raise ValueError(f"A_activation: it is a setting of Mamba3, and the layers are {config.ssm_cfg['layer']}")
    return dataclasses.replace(config, ssm_cfg={**config.ssm_cfg, activation.KEY: A_activation})


def save(model: Any, config: Config, blank: nn.Module, folder: Folder, state_dict: Mapping[str, Tensor]) -> None:
    """`blank` is a model without wrappers, such as adapters, which change the names in `model`."""
    layers = [module for module in model.modules() if isinstance(module, Mamba3)]
    names = [name for name, module in blank.named_modules() if isinstance(module, Mamba3)]
    given = unwrapped(state_dict, "state_dict")
    if any(name.endswith(f".{SHARD_KEY}") for name in given):
        raise ValueError(
            "state_dict: it has only this rank's heads. Call `gather_heads(model)` on every rank, and give its result "
            "to `save_pretrained` on one"
        )
    weights = matched_weights(given, blank, config.tie_embeddings, "state_dict")
    metadata = {}
    if names and any(activation.is_known(layer) for layer in layers):
        # The official code refuses a new key at the top of the configuration, and ignores one in `ssm_cfg`.
        records, configured = metadata_of(given), config.ssm_cfg.get(activation.KEY)
        each = [activation.to_record(layer, records.get(name, {}), configured) for name, layer in zip(names, layers)]
        recurrent = iter(each)
        by_block = [
            each[0] if index in config.attn_layer_idx else next(recurrent, None) for index in range(config.n_layer)
        ]
        ssm_cfg = {**config.ssm_cfg, activation.KEY: each[0] if len(set(each)) == 1 else by_block}
        config = read_config(dataclasses.replace(config, ssm_cfg=ssm_cfg))  # refuses what could not be loaded again
        metadata = {name: {activation.KEY: own} for name, own in zip(names, each)}
    files.write_folder(folder, config, with_metadata(weights, metadata))
