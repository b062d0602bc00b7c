"""The language model and the classifier."""

from typing import Any, ClassVar, Optional, Union

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutputWithPast
from transformers.utils import can_return_tuple

from .backbone import Mamba3Model
from .cache import Mamba3Cache
from .configuration import Mamba3Config
from .pretrained import Mamba3PreTrainedModel


class Mamba3ForCausalLM(Mamba3PreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "backbone.embedding.weight"}
    output_logits: Optional[bool] = None  # that argument's default, for a trainer that reads logits beside the loss

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.backbone = Mamba3Model(config)
        self.lm_head = nn.Linear(config.d_model, self.backbone.embedding.num_embeddings, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
        position_ids: Optional[Tensor] = None,
        past_key_values: Optional[Mamba3Cache] = None,
        inputs_embeds: Optional[Tensor] = None,
        labels: Optional[Tensor] = None,
        use_cache: Optional[bool] = None,
        logits_to_keep: Union[int, Tensor] = 0,
        *,
        cache: Optional[Mamba3Cache] = None,
        seq_idx: Optional[Tensor] = None,
        num_items_in_batch: Union[Tensor, int, None] = None,
        output_logits: Optional[bool] = None,
        drop_padded_vocabulary: bool = False,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As for any causal model, and `kwargs` go to `Mamba3Model`.

        Args:
            output_logits: whether `labels` come back with logits. By default they do not in training mode, where the
                loss is then fused with the head.
            drop_padded_vocabulary: give logits for `config.vocab_size` tokens, not for every row of the embedding.
        """
        keeps_all = isinstance(logits_to_keep, int) and logits_to_keep == 0
        if output_logits is None and labels is not None:
            output_logits = self.output_logits
        if output_logits is None:
            output_logits = labels is None or not self.training or not keeps_all
        if labels is not None:  # Trainer also passes the count when it keeps the labels for a loss of its own
            kwargs.update(head=self.lm_head, labels=labels, num_items_in_batch=num_items_in_batch)
            kwargs.update(output_logits=output_logits and keeps_all)
        inputs = input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache
        out = self.backbone(*inputs, cache=cache, seq_idx=seq_idx, return_dict=True, **kwargs)

        logits = out.logits
        if output_logits and logits is None:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(out.last_hidden_state[:, kept])
        if output_logits and drop_padded_vocabulary:
            logits = logits[..., : self.config.vocab_size]
        return CausalLMOutputWithPast(out.loss, logits, out.find_cache(), out.hidden_states)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # the first call makes a Mamba3Cache

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """None, because they only mark documents here."""

    def prepare_inputs_for_generation(
        self, *args: Any, inputs_embeds: Optional[Tensor] = None, is_first_iteration: bool = False, **kwargs: Any
    ) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(
            *args, inputs_embeds=inputs_embeds, is_first_iteration=is_first_iteration, **kwargs
        )
        inputs.pop("tokenizer", None)  # an argument of `generate`, which some releases pass on
        is_drawn = not is_first_iteration and kwargs.get("next_sequence_length") == 1
        if is_drawn:  # such a token is no padding and starts no document, and unmarked it takes the step kernel
            inputs.update(attention_mask=None, position_ids=None)
        return {**inputs, "drop_padded_vocabulary": True}


class Mamba3ForSequenceClassification(Mamba3PreTrainedModel):
    """Scores each row at its last token that is not padding."""

    accepts_loss_kwargs = False

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.backbone = Mamba3Model(config)
        self.score = nn.Linear(config.d_model, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
        position_ids: Optional[Tensor] = None,
        past_key_values: Optional[Mamba3Cache] = None,
        inputs_embeds: Optional[Tensor] = None,
        labels: Optional[Tensor] = None,
        use_cache: bool = False,
        output_hidden_states: Optional[bool] = None,
        output_attentions: Optional[bool] = None,
        cache: Optional[Mamba3Cache] = None,
    ) -> SequenceClassifierOutputWithPast:
        """Without `attention_mask`, the padding is where `input_ids` are `config.pad_token_id`."""
        if attention_mask is None and input_ids is not None and self.config.pad_token_id is not None:
            attention_mask = input_ids != self.config.pad_token_id
        inputs = input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache
        out = self.backbone(*inputs, output_hidden_states, output_attentions, cache=cache, return_dict=True)
        hidden = out.last_hidden_state
        rows, places = (torch.arange(size, device=hidden.device) for size in hidden.shape[:2])
        last = -1 if attention_mask is None else (places * (attention_mask[:, -len(places) :].to(places) != 0)).amax(1)
        logits = self.score(hidden[rows, last])
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(loss, logits, out.find_cache(), out.hidden_states)
