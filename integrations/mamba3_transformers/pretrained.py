"""What the models share: initial weights, loading and saving."""

import math
import warnings
from pathlib import Path
from typing import Any, ClassVar, Optional

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import WEIGHTS_NAME

from .configuration import Mamba3Config
from .package import m3

EMBEDDING_STD = 0.02


class Mamba3PreTrainedModel(PreTrainedModel):
    config_class = Mamba3Config
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _is_stateful = True
    _input_embed_layer = "embedding"
    _no_split_modules: ClassVar = ["Mamba3Block"]
    _skip_keys_device_placement: ClassVar = ["past_key_values", "cache", "inference_params"]
    _keep_in_fp32_modules_strict: ClassVar = ["mixer.dt_bias", "mixer.B_bias", "mixer.C_bias", "mixer.D", "mixer.mimo_"]

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        """The package's modules draw the model's values themselves, but all at once: loaded ones must be put back."""
        own = list(module.parameters(recurse=False))
        loaded = [x for x in own if getattr(x, "_is_hf_initialized", False)]
        is_tied_head = self.config.tie_embeddings and module is self.get_output_embeddings()
        if len(loaded) == len(own) or is_tied_head:
            return
        values = [x.clone() for x in loaded]
        if isinstance(module, nn.Embedding) or (hasattr(self, "score") and module is self.score):
            nn.init.normal_(module.weight, std=EMBEDDING_STD)
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()
        for parameter, value in zip(loaded, values):
            parameter.copy_(value)

    def resize_token_embeddings(
        self, new_num_tokens: Optional[int] = None, pad_to_multiple_of: Optional[int] = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        # Loading would otherwise round the new size up.
        self.config.pad_vocab_size_multiple = math.gcd(self.config.pad_vocab_size_multiple, embedding.num_embeddings)
        return embedding

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As for any model. `A_activation` overrides the checkpoint's record, which official ones lack."""
        result = super().from_pretrained(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if model.config.A_activation is None and model._activations():
            model.base_model._is_activation_guessed = True
            warnings.warn(
                f"mamba3: this checkpoint does not record the activation of A, so {m3.Mamba3.A_activation!r} is used, "
                "as in the released checkpoints. Pass A_activation to choose: weights from mamba-ssm 2.3.2.post1 need "
                "'softplus', and the wrong one gives wrong outputs without an error",
                stacklevel=2,
            )
        return result

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        """As for any model. The configuration records the layers' activation of A, unless that is a guess."""
        is_sharded = any(getattr(module, "head_group", None) is not None for module in self.modules())
        if is_sharded and any(name.endswith(".head_shard") for name in kwargs.get("state_dict") or self.state_dict()):
            raise ValueError("the model has only this rank's heads: pass state_dict=mamba3.gather_heads(model)")
        each = self._activations()
        if each and not (self.base_model._is_activation_guessed and set(each) == {m3.Mamba3.A_activation}):
            self.config.A_activation = each[0] if len(set(each)) == 1 else each
        if (older := Path(save_directory, WEIGHTS_NAME)).exists():
            warnings.warn(
                f"mamba3: {older} stays, and Mamba3LM.from_pretrained reads it in place of the weights that are saved "
                "now. Remove it, or save to another folder",
                stacklevel=2,
            )
        return super().save_pretrained(save_directory, *args, **kwargs)

    def _activations(self) -> list[str]:
        """One for each block, where attention repeats the first; or none, if no layer is Mamba-3."""
        each = [getattr(block.mixer, "A_activation", None) for block in self.base_model.layers]
        first = next(filter(None, each), None)
        return [name or first for name in each] if first else []
