"""The language model's configuration: the fields of the official `config.json`, with the official defaults."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from .._layer.module import Mamba3

# Arguments of the layer that the model supplies itself.
_RESERVED = ("d_model", "layer_idx", "device", "dtype", "path")
_LEAST = {"d_model": 1, "d_intermediate": 0, "n_layer": 1, "vocab_size": 1, "pad_vocab_size_multiple": 1}
_MLP_MULTIPLE = 128


@dataclasses.dataclass
class Config:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=lambda: {"layer": "Mamba3"})
    attn_layer_idx: list[int] = dataclasses.field(default_factory=list)
    attn_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True

    @property
    def padded_vocab_size(self) -> int:
        return _round_up(self.vocab_size, self.pad_vocab_size_multiple)

    @property
    def mlp_width(self) -> int:
        return _round_up(self.d_intermediate, _MLP_MULTIPLE)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def read_config(source: Any) -> Config:
    """A checked copy of a mapping, or of a dataclass such as the official `MambaConfig`."""
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        source = dataclasses.asdict(source)
    if not isinstance(source, Mapping):
        raise TypeError(f"config: expected a dictionary or a dataclass, got {type(source).__name__}")
    defaults = dataclasses.asdict(Config())
    unknown = [str(key) for key in source if key not in defaults]
    if unknown:
        raise ValueError(f"config: unsupported {', '.join(unknown)}; the keys are {', '.join(defaults)}")
    # The official code reads null as an empty list or dictionary.
    given = {key: value for key, value in source.items() if value is not None or not key.startswith("attn_")}
    for key, value in given.items():
        _check_type(key, value, defaults[key])
        if key in _LEAST and value < _LEAST[key]:
            raise ValueError(f"config: expected {key} to be at least {_LEAST[key]}, got {value}")
    config = Config(**copy.deepcopy(given))
    if config.attn_layer_idx:
        raise ValueError(f"config: attention layers are not supported, and attn_layer_idx is {config.attn_layer_idx}")
    _check_layer(config.ssm_cfg)
    config.ssm_cfg.setdefault("layer", "Mamba3")  # or the official code would build Mamba-1 from the saved file
    return config


def _check_layer(ssm_cfg: dict[str, Any]) -> None:
    if ssm_cfg.get("layer", "Mamba3") != "Mamba3":
        raise ValueError(f"config: expected ssm_cfg.layer to be 'Mamba3', got {ssm_cfg['layer']!r}")
    arguments = inspect.signature(Mamba3).parameters
    for key, value in ssm_cfg.items():
        if key in _RESERVED:
            raise ValueError(f"config: ssm_cfg.{key} is not supported, because the model sets it")
        if key in arguments and arguments[key].default is not None:
            _check_type(f"ssm_cfg.{key}", value, 1.0 if arguments[key].annotation is float else arguments[key].default)
        elif key not in arguments and key != "layer":
            warnings.warn(f"config: ssm_cfg.{key} has no effect, as in the official layer", stacklevel=4)


def _check_type(key: str, value: Any, example: Any) -> None:
    allowed = (int, float) if isinstance(example, float) else type(example)
    if not isinstance(value, allowed) or isinstance(value, bool) != isinstance(example, bool):
        raise ValueError(f"config: expected {key} to be of type {type(example).__name__}, got {value!r}")
