"""Reading a checkpoint: the official format, and what `mamba3_transformers` saves."""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, Optional

import huggingface_hub
from torch import Tensor
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.config import get_hf_file_to_dict

from . import ARCHITECTURE

LOAD_FORMAT = "mamba3"
_OFFICIAL_FILES = ["config.json", "pytorch_model*", "model*.safetensors*"]

Weights = Iterable[tuple[str, Tensor]]


def knowing_mamba3(parser: Any) -> type:
    """A subclass that leaves the configuration of any other model to `parser`."""

    class Parser(parser):
        def parse(
            self, model: Any, trust_remote_code: bool, revision: Optional[str] = None, *args: Any, **kwargs: Any
        ) -> tuple[dict[str, Any], Any]:
            stored = get_hf_file_to_dict("config.json", model, revision) or {}
            overrides = kwargs.get("hf_overrides")
            model_type = {**stored, **(overrides if isinstance(overrides, dict) else {})}.get("model_type")
            if model_type == "mamba3" or (model_type is None and "ssm_cfg" in stored):
                return stored, _read_config(stored, str(model))
            return super().parse(model, trust_remote_code, revision, *args, **kwargs)

    return Parser


def _read_config(stored: dict[str, Any], name: str) -> Any:
    from mamba3_transformers import Mamba3Config

    if (architectures := stored.get("architectures") or [ARCHITECTURE]) not in ([ARCHITECTURE], ["MambaLMHeadModel"]):
        raise ValueError(f"{name} holds a {', '.join(architectures)}, and only {ARCHITECTURE} can be served")
    added = {"architectures": [ARCHITECTURE], "_name_or_path": name, "is_official": "model_type" not in stored}
    return Mamba3Config.from_dict({**stored, **added})


def blank_model(config: Any) -> Any:
    """The whole `Mamba3LM` on the meta device. Building it checks the configuration."""
    from mamba3_transformers.package import m3

    return m3.Mamba3LM(config.official_settings(), device="meta")


class Mamba3Loader(DefaultModelLoader):
    """For weights that are not stored quantised. vLLM's own loader lets a missing or oversized matrix pass."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def get_all_weights(self, model_config: ModelConfig, model: Any) -> Iterator[tuple[str, Tensor]]:
        if model_config.hf_config.is_official:
            yield from self._official_weights(model_config, model)
        else:
            yield from _checked(super().get_all_weights(model_config, model), model_config)

    def _official_weights(self, model_config: ModelConfig, model: Any) -> Weights:
        """The package knows the wrappers that training leaves in a state dict, and its record of A's activation."""
        from mamba3_transformers.package import m3

        folder, chosen = model_config.model, model_config.hf_config.A_activation
        if not os.path.isdir(folder):
            where = {"revision": model_config.revision, "cache_dir": self.load_config.download_dir}
            folder = huggingface_hub.snapshot_download(folder, allow_patterns=_OFFICIAL_FILES, **where)
        self.counter_before_loading_weights = time.perf_counter()  # vLLM logs the time since then
        activation = chosen if isinstance(chosen, str) else None
        stored = m3.Mamba3LM.from_pretrained(folder, "cpu", model_config.dtype, A_activation=activation)
        if chosen is None:
            for index in range(model.backbone.start_layer, model.backbone.end_layer):
                model.backbone.layers[index].mixer.A_activation = stored.backbone.layers[index].mixer.A_activation
        return [(name, weight.detach()) for name, weight in stored.named_parameters()]


def _checked(weights: Weights, model_config: ModelConfig) -> Weights:
    shapes = {name: weight.shape for name, weight in blank_model(model_config.hf_config).named_parameters()}
    fault = f"{model_config.model} does not match its configuration"
    for name, weight in weights:
        if (shape := shapes.pop(name, weight.shape)) != weight.shape:
            raise ValueError(f"{fault}: {name} has shape {tuple(weight.shape)}, not {tuple(shape)}")
        yield name, weight
    if shapes:
        raise ValueError(f"{fault}: it lacks {len(shapes)} weights, such as {next(iter(shapes))}")
