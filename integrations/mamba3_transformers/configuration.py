"""`Mamba3Config`: the official configuration, as transformers keeps one."""

import dataclasses
from typing import Any, ClassVar, Optional, Union

from transformers import PreTrainedConfig

from .package import m3

_OFFICIAL = m3.MambaConfig()


class Mamba3Config(PreTrainedConfig):
    """The keys and defaults of `Mamba3LM`, which checks them when a model is built."""

    model_type = "mamba3"
    keys_to_ignore_at_inference: ClassVar = ["past_key_values", "cache"]
    attribute_map: ClassVar = {
        "hidden_size": "d_model",
        "intermediate_size": "d_intermediate",
        "num_hidden_layers": "n_layer",
        "tie_word_embeddings": "tie_embeddings",
    }

    d_model: int = _OFFICIAL.d_model
    d_intermediate: int = _OFFICIAL.d_intermediate
    n_layer: int = _OFFICIAL.n_layer
    vocab_size: int = _OFFICIAL.vocab_size
    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    attn_layer_idx: list[int] = dataclasses.field(default_factory=list)
    attn_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    rms_norm: bool = _OFFICIAL.rms_norm
    residual_in_fp32: bool = _OFFICIAL.residual_in_fp32
    fused_add_norm: bool = _OFFICIAL.fused_add_norm
    pad_vocab_size_multiple: int = _OFFICIAL.pad_vocab_size_multiple
    tie_embeddings: bool = _OFFICIAL.tie_embeddings

    use_cache: bool = True
    bos_token_id: Optional[int] = None
    eos_token_id: Union[int, list[int], None] = None
    pad_token_id: Optional[int] = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.ssm_cfg = {"layer": "Mamba3", **(self.ssm_cfg or {})}
        if self.ssm_cfg.get("scan_dtype") is not None:  # by name, which JSON can hold
            self.ssm_cfg["scan_dtype"] = str(self.ssm_cfg["scan_dtype"]).removeprefix("torch.")
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # transformers would load another model's folder by giving random values to every weight that it lacks.
        if "layer" not in (config_dict.get("ssm_cfg") or {}):
            raise ValueError("the configuration does not set ssm_cfg.layer, so it describes another kind of model")
        if "tie_embeddings" in config_dict:  # transformers may have written its own name, and default, beside it
            config_dict = {key: value for key, value in config_dict.items() if key != "tie_word_embeddings"}
        return super().from_dict(config_dict, **kwargs)

    @property
    def A_activation(self) -> Union[str, list[str], None]:
        """`ssm_cfg`'s record. As an attribute, it is also a keyword of `from_pretrained`."""
        return self.ssm_cfg.get("A_activation")

    @A_activation.setter
    def A_activation(self, name: Union[str, list[str], None]) -> None:
        if name is None:
            return
        if self.ssm_cfg["layer"] != "Mamba3":
            raise ValueError(f"A_activation: it is a setting of Mamba3, and the layers are {self.ssm_cfg['layer']}")
        self.ssm_cfg = {**self.ssm_cfg, "A_activation": name}

    def official_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(_OFFICIAL)}
