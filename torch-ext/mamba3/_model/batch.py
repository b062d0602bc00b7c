"""From the arguments of the model's `forward` to what its backbone and its loss take. The host reads no tensor."""

from typing import Any, NamedTuple, Optional

from torch import Tensor

from .._core.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_tensor
from .._core.documents import with_documents_found
from . import documents
from .loss import next_tokens
from .padding import Unpadded, unpad


class Batch(NamedTuple):
    input_ids: Optional[Tensor]
    keywords: dict[str, Any]
    targets: Optional[Tensor]  # the label that each token predicts
    unpadded: Optional[Unpadded]

    def restore(self, x: Tensor) -> Tensor:
        """Put tokens back where the caller had them."""
        return x if self.unpadded is None else self.unpadded.unpack(x)


def context_group_of(backbone: Any) -> Any:
    """The first mixer tells, unless the user has wrapped or replaced it, its block or the backbone."""
    layers: Any = getattr(backbone, "layers", ())
    first: Any = getattr(layers[0], "mixer", None) if len(layers) > 0 else None
    if not getattr(first, "spans_ranks", True):
        return None
    for module in [first] if hasattr(first, "context_group") else backbone.modules():
        if hasattr(module, "context_group"):
            return module.context_group
    return None


def read_batch(
    model: Any,
    input_ids: Optional[Tensor],
    inputs_embeds: Optional[Tensor],
    position_ids: Optional[Tensor],
    labels: Optional[Tensor],
    attention_mask: Optional[Tensor],
    inference_params: Any,
    mixer_kwargs: dict[str, Any],
    group: Any,
) -> Batch:
    tokens = _checked_tokens(model, input_ids, inputs_embeds)
    shape, device = (tokens.shape[0], tokens.shape[1]), tokens.device
    keywords = documents.layer_keywords(mixer_kwargs)
    seq_idx, cu_seqlens = keywords.get("seq_idx"), keywords.get("cu_seqlens")
    for name, numbers in (("labels", labels), ("seq_idx", seq_idx)):
        if numbers is not None:
            check_tensor(name, numbers, INDEX_DTYPES, device, ("B, S", shape))
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, shape[0], device)
    positions = None if position_ids is None else documents.read_positions(position_ids, shape, device)
    is_continued = inference_params is not None and inference_params.seqlen_offset > 0

    unpadded = None
    if attention_mask is not None:
        if group is not None:
            raise ValueError("attention_mask: across ranks, mark padding with seq_idx and with labels of -100")
        unpadded = unpad(attention_mask, shape, device, cu_seqlens, is_continued)
        given = input_ids, inputs_embeds, labels, positions, seq_idx
        input_ids, inputs_embeds, labels, positions, seq_idx = [unpadded.pack(x) for x in given]
        shape, cu_seqlens = (1, shape[0] * shape[1]), unpadded.cu_seqlens
    if positions is not None:
        seq_idx = documents.number_by_positions(positions, seq_idx, group)
        if is_continued:
            documents.forget_earlier_documents(inference_params, positions, cu_seqlens)
    targets = None if labels is None else next_tokens(labels, seq_idx, cu_seqlens, group)
    if seq_idx is not None and group is None:
        seq_idx = with_documents_found(seq_idx, cu_seqlens, shape, device)
    found = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens, "inputs_embeds": inputs_embeds}
    return Batch(input_ids, {**keywords, **{name: x for name, x in found.items() if x is not None}}, targets, unpadded)


def _checked_tokens(model: Any, input_ids: Any, inputs_embeds: Any) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    device, width = model.lm_head.weight.device, model.config.d_model
    if input_ids is not None:
        check_tensor("input_ids", input_ids, INDEX_DTYPES, device)
        if input_ids.dim() != 2:
            raise ValueError(f"input_ids: expected shape (B, S), got {tuple(input_ids.shape)}")
        return input_ids
    check_tensor("inputs_embeds", inputs_embeds, FLOAT_DTYPES, device)
    if inputs_embeds.dim() != 3 or inputs_embeds.shape[2] != width:
        raise ValueError(f"inputs_embeds: expected shape (B, S, d_model = {width}), got {tuple(inputs_embeds.shape)}")
    return inputs_embeds
