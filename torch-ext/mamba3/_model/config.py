"""The language model's configuration: the fields of the official `config.json`, with the official defaults."""

import copy
import dataclasses
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

from .._layer import activation
from .._layer.mixer import A_ACTIVATIONS
from .._layer.module import Mamba3

# Arguments of the layer that the model supplies itself.
_RESERVED = ("d_model", "layer_idx", "device", "dtype", "path")
_LEAST = {"d_model": 1, "d_intermediate": 0, "n_layer": 1, "vocab_size": 1, "pad_vocab_size_multiple": 1}
_MLP_MULTIPLE = 128
_LAYER_ARGUMENTS = {name: x for name, x in inspect.signature(Mamba3).parameters.items() if x.kind != x.VAR_KEYWORD}
# What transformers and the Hub add to a `config.json`. None of it changes the model, as another key might.
_METADATA = re.compile(
    r"_.*|.*_(token_id|version)|model_(type|name)|name_or_path|architectures|auto_map|(torch_)?dtype|use_cache"
    r"|return_dict|output_(attentions|hidden_states)|tokenizer_(class|name)|id2label|label2id|custom_pipelines"
    r"|library_name|pipeline_tag|license|tags|language|datasets|base_model"
)


@dataclasses.dataclass(eq=False)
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

    def layer_settings(self, layer_idx: int) -> dict[str, Any]:
        settings = {key: value for key, value in self.ssm_cfg.items() if key in _LAYER_ARGUMENTS}
        if isinstance(settings.get(activation.KEY), list):
            settings[activation.KEY] = settings[activation.KEY][layer_idx]
        return settings

    def __eq__(self, other: object) -> bool:
        """Saving spells the default activation out, which makes no other model."""
        return isinstance(other, Config) and _spelled_out(self) == _spelled_out(other)


def _spelled_out(config: Config) -> dict[str, Any]:
    return {**vars(config), "ssm_cfg": {activation.KEY: activation.DEFAULT, **config.ssm_cfg}}


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def read_config(source: Any) -> Config:
    """A checked copy of a mapping, or of a dataclass such as the official `MambaConfig`."""
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        source = dataclasses.asdict(source)
    if not isinstance(source, Mapping):
        raise TypeError(f"config: expected a dictionary or a dataclass, got {type(source).__name__}")
    source = {key: value for key, value in source.items() if not _METADATA.fullmatch(str(key))}
    if "tie_word_embeddings" in source:  # transformers' name, which it also writes beside ours with its own default
        source.setdefault("tie_embeddings", source.pop("tie_word_embeddings"))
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
    _check_activation(config.ssm_cfg.get(activation.KEY), config.n_layer)
    if config.ssm_cfg.get("scan_dtype") is not None:  # by name, which JSON can hold
        config.ssm_cfg["scan_dtype"] = str(config.ssm_cfg["scan_dtype"]).removeprefix("torch.")
    config.ssm_cfg.setdefault("layer", "Mamba3")  # or the official code would build Mamba-1 from the saved file
    return config


def _check_layer(ssm_cfg: dict[str, Any]) -> None:
    if ssm_cfg.get("layer", "Mamba3") != "Mamba3":
        raise ValueError(f"config: expected ssm_cfg.layer to be 'Mamba3', got {ssm_cfg['layer']!r}")
    for key, value in ssm_cfg.items():
        if key in _RESERVED:
            raise ValueError(f"config: ssm_cfg.{key} is not supported, because the model sets it")
        argument = _LAYER_ARGUMENTS.get(key)
        if argument is not None and argument.default is not None:
            _check_type(f"ssm_cfg.{key}", value, 1.0 if argument.annotation is float else argument.default)
        elif argument is None and key != "layer":
            warnings.warn(f"config: ssm_cfg.{key} has no effect, as in the official layer", stacklevel=4)


def _check_activation(value: Any, n_layer: int) -> None:
    each = value if isinstance(value, list) and len(value) == n_layer else [value]
    if value is not None and not all(name in A_ACTIVATIONS for name in each):
        raise ValueError(
            f"config: expected ssm_cfg.A_activation to be one of {A_ACTIVATIONS}, or a list with one for each of the "
            f"{n_layer} layers, got {value!r}"
        )


def _check_type(key: str, value: Any, example: Any) -> None:
    allowed = (int, float) if isinstance(example, float) else type(example)
    if not isinstance(value, allowed) or isinstance(value, bool) != isinstance(example, bool):
        raise ValueError(f"config: expected {key} to be of type {type(example).__name__}, got {value!r}")
