"""The language model's configuration: the fields of the official `config.json`, with the official defaults."""

import copy
import dataclasses
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any, Optional

from .._layer import activation
from .._layer.mixer import A_ACTIVATIONS
from .._layer.module import Mamba3
from .._modules.block import MLP_MULTIPLE, round_up
from .._modules.mamba1 import Mamba
from .._modules.mamba2 import Mamba2
from .._modules.mha import MHA

LAYERS: dict[str, Any] = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}
OFFICIAL_LAYER = "Mamba1"  # where `ssm_cfg` names none
# Arguments of the layer that the model supplies itself.
_RESERVED = ("d_model", "embed_dim", "layer_idx", "device", "dtype", "path")
_LEAST = {"d_model": 1, "d_intermediate": 0, "n_layer": 1, "vocab_size": 1, "pad_vocab_size_multiple": 1}
_ARGUMENTS = {
    name: {key: x for key, x in inspect.signature(cls).parameters.items() if x.kind != x.VAR_KEYWORD}
    for name, cls in {**LAYERS, "MHA": MHA}.items()
}
# What transformers and the Hub add to a `config.json`. None of it changes the model, as another key might.
_METADATA = re.compile(
    r"_.*|.*_(token_id|version)|model_(type|name)|name_or_path|architectures|auto_map|(torch_)?dtype|use_cache"
    r"|return_dict|output_(attentions|hidden_states)|tokenizer_(class|name)|id2label|label2id|custom_pipelines"
    r"|library_name|pipeline_tag|license|tags|language|datasets|base_model"
)


@dataclasses.dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    attn_layer_idx: list[int] = dataclasses.field(default_factory=list)
    attn_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


@dataclasses.dataclass(eq=False)
class Config(MambaConfig):
    """One that has been checked, and names its layer."""

    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=lambda: {"layer": "Mamba3"})

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, self.pad_vocab_size_multiple)

    @property
    def mlp_width(self) -> int:
        return round_up(self.d_intermediate, MLP_MULTIPLE)

    def __eq__(self, other: object) -> bool:
        """Saving spells the default activation out, which makes no other model."""
        return isinstance(other, Config) and _spelled_out(self) == _spelled_out(other)


def _spelled_out(config: Config) -> dict[str, Any]:
    return {**vars(config), "ssm_cfg": {activation.KEY: activation.DEFAULT, **config.ssm_cfg}}


def layer_and_settings(
    ssm_cfg: Mapping[str, Any], layer_idx: Optional[int], layers: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    settings = dict(ssm_cfg)
    layer = layers[_checked_name(settings.pop("layer", OFFICIAL_LAYER))]
    if isinstance(settings.get(activation.KEY), list):
        settings[activation.KEY] = settings[activation.KEY][layer_idx]
    return layer, settings


def known_settings(config: Config) -> dict[str, Any]:
    """`ssm_cfg`, less the keys that `read_config` has warned of."""
    arguments = _ARGUMENTS[config.ssm_cfg["layer"]]
    return {key: value for key, value in config.ssm_cfg.items() if key == "layer" or key in arguments}


def read_official_config(source: Any) -> Config:
    """With the official default layer. Any object with the fields serves, whatever else it has."""
    if not isinstance(source, Mapping):
        names = [field.name for field in dataclasses.fields(MambaConfig) if hasattr(source, field.name)]
        if "d_model" not in names:
            raise TypeError(f"config: expected a MambaConfig or a dictionary, got {type(source).__name__}")
        source = {name: getattr(source, name) for name in names}
    return read_config({**source, "ssm_cfg": source.get("ssm_cfg") or {}}, OFFICIAL_LAYER)


def read_config(source: Any, default_layer: str = "Mamba3") -> Config:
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
    if isinstance(given.get("attn_layer_idx"), (tuple, set, range)):
        given["attn_layer_idx"] = list(given["attn_layer_idx"])
    for key, value in given.items():
        _check_type(key, value, defaults[key])
        if key in _LEAST and value < _LEAST[key]:
            raise ValueError(f"config: expected {key} to be at least {_LEAST[key]}, got {value}")
    config = Config(**copy.deepcopy(given))
    layer = _checked_name(config.ssm_cfg.setdefault("layer", default_layer))  # a saved file must say which it is
    _check_arguments("ssm_cfg", {key: x for key, x in config.ssm_cfg.items() if key != "layer"}, layer)
    _check_attention(config)
    _check_activation(config.ssm_cfg.get(activation.KEY), config.n_layer)
    if config.ssm_cfg.get("scan_dtype") is not None:  # by name, which JSON can hold
        config.ssm_cfg["scan_dtype"] = str(config.ssm_cfg["scan_dtype"]).removeprefix("torch.")
    return config


def _checked_name(layer: Any) -> str:
    if not isinstance(layer, str) or layer not in LAYERS:
        raise ValueError(f"config: expected ssm_cfg.layer to be one of {', '.join(LAYERS)}, got {layer!r}")
    return layer


def _check_arguments(section: str, settings: dict[str, Any], layer: str) -> None:
    for key, value in settings.items():
        if key in _RESERVED:
            raise ValueError(f"config: {section}.{key} is not supported, because the model sets it")
        argument = _ARGUMENTS[layer].get(key)
        if argument is None and layer == "Mamba3":
            warnings.warn(f"config: {section}.{key} has no effect, as in the official layer", stacklevel=4)
        elif argument is None:
            raise ValueError(f"config: {section}.{key} is not an argument of {layer}")
        elif argument.annotation in (bool, int, float, str):
            _check_type(f"{section}.{key}", value, argument.annotation())


def _check_attention(config: Config) -> None:
    if not all(type(index) is int and 0 <= index < config.n_layer for index in config.attn_layer_idx):
        raise ValueError(
            f"config: expected attn_layer_idx to be from 0 to {config.n_layer - 1}, got {config.attn_layer_idx}"
        )
    if config.attn_layer_idx:
        _check_arguments("attn_cfg", config.attn_cfg, "MHA")
        if "num_heads" not in config.attn_cfg:
            raise ValueError("config: expected attn_cfg.num_heads, because attn_layer_idx is not empty")
        if "causal" not in config.attn_cfg:
            warnings.warn("config: attn_cfg.causal is false by default, so tokens see those after them", stacklevel=4)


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
