"""`Mamba3Model`: the modules of a `Mamba3LM` up to its head, run by that class's own `forward`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Optional

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from .cache import Mamba3Cache
from .configuration import Mamba3Config
from .package import m3
from .pretrained import Mamba3PreTrainedModel

_Block: Any = m3.Block


class Mamba3Block(GradientCheckpointingLayer, _Block):
    """The package's block, as a class that transformers' checkpointing and wrapping policies find."""


@dataclass
class Mamba3Output(BaseModelOutputWithPast):
    """The last two are there for a call with a `head`."""

    loss: Optional[Tensor] = None
    logits: Optional[Tensor] = None

    def find_cache(self) -> Optional[Mamba3Cache]:
        """Whichever name this release of transformers gives the field."""
        return next((value for value in self.values() if isinstance(value, Mamba3Cache)), None)


class Mamba3Model(Mamba3PreTrainedModel):
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^lm_head\.weight$"]
    _is_activation_guessed = False

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        model = m3.Mamba3LM({**config.official_settings(), "tie_embeddings": True})  # a tied head takes no memory
        backbone = model.backbone
        self.embedding, self.layers, self.norm_f = backbone.embedding, backbone.layers, backbone.norm_f
        for block in self.layers:
            block.__class__ = Mamba3Block
            if isinstance(block.mixer, m3.Mamba3):
                # As a choice, or the layer would warn when Trainer resumes, since safetensors hold no record of it.
                block.mixer.A_activation = block.mixer.A_activation
        model._modules, backbone._modules = {}, {}
        self._shells = model, backbone  # in a tuple, which torch does not count among the children
        self.post_init()

    def _with_head(self, head: nn.Module) -> Any:
        """A `Mamba3LM` of the present modules. It serves one call, because adapters and replicas replace them."""
        model, backbone = self._shells
        return _with_children(model, {"backbone": _with_children(backbone, self._modules), "lm_head": head})

    @can_return_tuple
    def forward(
        self,
        input_ids: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
        position_ids: Optional[Tensor] = None,
        past_key_values: Optional[Mamba3Cache] = None,
        inputs_embeds: Optional[Tensor] = None,
        use_cache: Optional[bool] = None,
        output_hidden_states: Optional[bool] = None,
        output_attentions: Optional[bool] = None,
        *,
        cache: Optional[Mamba3Cache] = None,
        head: Optional[nn.Module] = None,
        **kwargs: Any,
    ) -> Mamba3Output:
        """`kwargs` go to `Mamba3LM.forward`: the marks of packed documents and, with a `head`, the loss's arguments.

        `cache` is the newer name of `past_key_values`.
        """
        if output_attentions:
            raise ValueError("output_attentions: the model forms no matrix of attention")
        if head is None and kwargs.get("labels") is not None:
            raise ValueError("labels: Mamba3Model has no head; Mamba3ForCausalLM computes a loss")
        if cache is not None and past_key_values is not None:
            raise ValueError("cache: it is another name for past_key_values, so give only one of them")
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, Mamba3Cache):
            raise TypeError(f"past_key_values: expected a Mamba3Cache, got {type(cache).__name__}")
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None or tokens.dim() < 2:
            raise ValueError("expected input_ids of shape (B, S), or inputs_embeds of shape (B, S, d_model)")
        rows, seqlen = tokens.shape[:2]
        if rows > 1 and kwargs.get("cu_seq_lens_q") is not None:
            kwargs = _with_bounds_as_numbers(kwargs, rows, seqlen)
        bounds = kwargs.get("cu_seqlens") if kwargs.get("cu_seq_lens_q") is None else kwargs["cu_seq_lens_q"]

        if use_cache is None:
            use_cache = self.config.use_cache and not self.training and bounds is None and head is None
        cache = Mamba3Cache() if cache is None and use_cache else cache
        if cache is not None:
            if self.training and torch.is_grad_enabled() and any(x.gradient_checkpointing for x in self.layers):
                raise ValueError("use_cache: a checkpointed block would advance the cache twice; pass use_cache=False")
            cache.make_room(self.layers, rows if bounds is None else len(bounds) - 1, seqlen, self._autocast_dtype())

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        # Without a loss or logits, the model reads only the device of its head.
        out = self._with_head(self.embedding if head is None else head)(
            input_ids,
            position_ids,
            None if cache is None else cache.inference_params,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            output_hidden_states=bool(output_hidden_states),
            **{"output_logits": False, **kwargs},
        )
        if cache is not None:
            cache.inference_params.seqlen_offset += seqlen
        return Mamba3Output(out.last_hidden_state, cache, out.hidden_states, loss=out.loss, logits=out.logits)

    def _autocast_dtype(self) -> Optional[torch.dtype]:
        device = self.norm_f.weight.device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_on else None


def _with_children(shell: nn.Module, children: dict[str, Any]) -> Any:
    """A shallow copy. torch.compile cannot trace `copy.copy` of a module."""
    module = object.__new__(type(shell))
    for name, value in {**vars(shell), "_modules": children}.items():
        object.__setattr__(module, name, value)
    return module


def _with_bounds_as_numbers(kwargs: dict[str, Any], rows: int, seqlen: int) -> dict[str, Any]:
    """TRL gives the bounds in a batch's rows laid end to end, where the package takes bounds for one row only."""
    bounds, given = kwargs["cu_seq_lens_q"], kwargs.get("seq_idx")
    numbers = torch.bucketize(torch.arange(rows * seqlen, device=bounds.device), bounds, right=True).view(rows, seqlen)
    others = {name: x for name, x in kwargs.items() if not name.startswith(("cu_seq_lens_", "max_length_"))}
    return {**others, "seq_idx": numbers if given is None else given.long() * (len(bounds) + 1) + numbers}
