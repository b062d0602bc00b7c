"""`MambaLMHeadModel`: the language model with the official defaults, norms and random draws."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.device import Device
from .._core.internals import has_hooks
from . import checkpoint, files, initialisation
from .config import MambaConfig, known_settings, read_official_config
from .lm import LanguageModel
from .mixer_model import MixerModel, create_block, init_weights
from .official_generation import GenerationMixin
from .sources import Folder, open_source

__all__ = ["MambaLMHeadModel", "MixerModel", "create_block", "init_weights"]


class MambaLMHeadModel(LanguageModel, GenerationMixin):
    """`Mamba3LM` as `mamba_ssm` has it: the layers are Mamba-1 unless `ssm_cfg` names others.

    Args:
        config: a dictionary, or a `MambaConfig` or any object with its fields, which becomes `self.config`.
    """

    # Programs for the official model, which never reads `position_ids`, may decode with any.
    _positions_restart_caches = False

    def __init__(
        self,
        config: Any,
        initializer_cfg: Optional[Mapping[str, Any]] = None,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(initializer_cfg, dtype)
        checked, settings = read_official_config(config), self._initializer_cfg
        fields = dataclasses.asdict(checked)
        is_whole = not isinstance(config, Mapping) and all(hasattr(config, name) for name in fields)
        self.config = config if is_whole else MambaConfig(**fields)
        del fields["pad_vocab_size_multiple"], fields["tie_embeddings"]
        fields.update(vocab_size=checked.padded_vocab_size, ssm_cfg=known_settings(checked))
        self.backbone = MixerModel(**fields, initializer_cfg=settings, device=device, dtype=dtype)
        self.lm_head = nn.Linear(checked.d_model, checked.padded_vocab_size, False, device, dtype)
        self.apply(partial(init_weights, n_layer=checked.n_layer, **settings))
        self.tie_weights()
        initialisation.teach_modules(self, settings)

    @property
    def _decodes_by_parts(self) -> bool:  # type: ignore[override]
        return type(self).forward is _FORWARD and "forward" not in vars(self) and not has_hooks(self)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: Folder,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        *,
        A_activation: Optional[str] = None,
        revision: Optional[str] = None,
        **kwargs: Any,
    ) -> "MambaLMHeadModel":
        """As `Mamba3LM.from_pretrained`, but `dtype` defaults to torch's. `kwargs` go to the constructor."""
        source = open_source(pretrained_model_name, revision)
        config = checkpoint.choose_activation(read_official_config(files.read_settings(source)), A_activation)
        first_device = "meta" if cls is MambaLMHeadModel else device  # a subclass may have tensors that no file holds

        def build(stored_dtype: Optional[torch.dtype]) -> MambaLMHeadModel:
            return cls(MambaConfig(**vars(config)), device=first_device, dtype=dtype, **kwargs)

        return checkpoint.load(build, config, source, device)

    def save_pretrained(self, save_directory: Folder, state_dict: Optional[Mapping[str, Tensor]] = None) -> None:
        """Write a folder that the official class loads too. A sharded model needs its full `state_dict`."""
        config, weights = read_official_config(self.config), self.state_dict() if state_dict is None else state_dict
        blank = MambaLMHeadModel(config, device="meta") if type(self) is MambaLMHeadModel else self
        checkpoint.save(self, config, blank, save_directory, weights)


_FORWARD = LanguageModel.forward
