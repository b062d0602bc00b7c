"""`Mamba3LM`: the language model, with the configuration, weights and methods of the official `MambaLMHeadModel`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor, nn

from .._core.checks import FLOAT_DTYPES, check_dtype, check_range
from .._core.device import Device
from .._core.internals import allow_in_exported_programs
from .._layer import mixed_batch
from .._scan.call import PrefillTargets
from .._scan.ring import Ring
from . import checkpoint, files, initialisation, pool
from .batch import context_group_of, read_batch
from .blocks import Backbone, make_backbone
from .config import read_config
from .generate import Extras, Generated, Prompts, generate
from .loss import check_count, mean_loss, summed_loss
from .sampling import Sampler
from .sources import Folder, open_source


class Scores(NamedTuple):
    logits: Tensor


class Outputs(NamedTuple):
    """Of a call that asks for more, or less, than the logits."""

    loss: Optional[Tensor]
    logits: Optional[Tensor]
    last_hidden_state: Tensor  # (B, S, d_model): what the head reads
    hidden_states: Optional[tuple[Tensor, ...]]  # the stream that enters each block, and then the last hidden state


allow_in_exported_programs(Scores, "mamba3.Scores")
allow_in_exported_programs(Outputs, "mamba3.Outputs")


class LanguageModel(nn.Module):
    """What `Mamba3LM` and `MambaLMHeadModel` share. Their constructors build these three."""

    config: Any
    backbone: Backbone
    lm_head: nn.Linear

    _initializer_cfg = initialisation.DEFAULTS
    _positions_restart_caches = _decodes_by_parts = True

    def __init__(self, initializer_cfg: Optional[Mapping[str, Any]], dtype: Optional[torch.dtype]) -> None:
        super().__init__()
        if dtype is not None:
            check_dtype("dtype", dtype, FLOAT_DTYPES)
        self._initializer_cfg = initialisation.read_settings(initializer_cfg)

    def reset_parameters(self) -> None:
        """Initialise every weight as the constructor does, the submodules' included, and tie the head."""
        initialisation.reset(self, self._initializer_cfg)

    def to_empty(self, *, device: Device, recurse: bool = True) -> Any:
        """As for any module, but a tied head stays tied."""
        head = getattr(self.lm_head, "weight", None)  # a module of the user's may have none
        was_tied = head is not None and head is getattr(getattr(self.backbone, "embedding", None), "weight", None)
        super().to_empty(device=device, recurse=recurse)
        if was_tied:
            self.tie_weights()
        return self

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Each layer's empty cache, for `inference_params.key_value_memory_dict`. Attention needs `max_seqlen`."""
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def forward(
        self,
        input_ids: Optional[Tensor] = None,
        position_ids: Optional[Tensor] = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        *,
        labels: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
        inputs_embeds: Optional[Tensor] = None,
        num_items_in_batch: Union[Tensor, int, None] = None,
        output_logits: Optional[bool] = None,
        output_hidden_states: bool = False,
        **mixer_kwargs: Any,
    ) -> Union[Scores, Outputs]:
        """Score `input_ids`, (B, S), or `inputs_embeds`, (B, S, d_model).

        Args:
            position_ids: a document starts where they start again.
            num_last_tokens: if positive, only that many tokens get logits.
            labels: (B, S), shifted here, with -100 for a token that is not to be predicted.
            attention_mask: (B, S). A token under a zero changes no other token, and is not predicted.
            num_items_in_batch: divides the summed loss in place of this call's count, for gradient accumulation.
            output_logits: by default, true without `labels`. With it the loss is not fused with the head.
            mixer_kwargs: go to every layer, as `inference_params` does. `cu_seq_lens_q` means `cu_seqlens`.

        Returns:
            `Scores`, whose logits are (B, S, V) with V the padded vocabulary; or `Outputs`, if the call has `labels`,
            `output_logits=False` or `output_hidden_states=True`.
        """
        wants_logits = labels is None if output_logits is None else output_logits
        if num_last_tokens > 0 and not wants_logits:
            raise ValueError("num_last_tokens: it chooses among the logits, so expected output_logits=True")
        if num_items_in_batch is not None:
            check_count(num_items_in_batch, labels)
        if not self._positions_restart_caches and inference_params is not None and inference_params.seqlen_offset > 0:
            position_ids = None
        group = context_group_of(self.backbone)
        batch = read_batch(
            self, input_ids, inputs_embeds, position_ids, labels, attention_mask, inference_params, mixer_kwargs, group
        )

        keywords = {**batch.keywords, "output_hidden_states": True} if output_hidden_states else batch.keywords
        result = self.backbone(batch.input_ids, inference_params, **keywords)
        states = [batch.restore(x) for x in (result if output_hidden_states else [result])]
        hidden, logits, loss = states[-1], None, None
        if wants_logits:
            logits = self.lm_head(hidden[:, -num_last_tokens:] if num_last_tokens > 0 else hidden)
            if labels is None and not output_hidden_states:
                return Scores(logits)
        if batch.targets is not None:
            targets = batch.restore(batch.targets)
            total = summed_loss(self.lm_head, hidden, targets, None if num_last_tokens > 0 else logits)
            loss = mean_loss(total, targets, num_items_in_batch, group)
        return Outputs(loss, logits, hidden, tuple(states) if output_hidden_states else None)


class Mamba3LM(LanguageModel):
    """A stack of blocks between an embedding and a head. Their mixers are Mamba-3 unless `config` names others.

    Args:
        config: the contents of a `config.json` as a dictionary, or the official `MambaConfig`.
        initializer_cfg: the official `initializer_range` (0.02) and `rescale_prenorm_residual` (true).
        path: force the Mamba-3 layers onto "hopper", "portable" or "torch".
    """

    def __init__(
        self,
        config: Any,
        initializer_cfg: Optional[Mapping[str, Any]] = None,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        *,
        path: Optional[str] = None,
    ) -> None:
        super().__init__(initializer_cfg, dtype)
        self.config = read_config(config)
        self.backbone = make_backbone(self.config, path, device=device, dtype=dtype)
        sizes = self.config.d_model, self.config.padded_vocab_size
        self.lm_head = nn.Linear(
            *sizes, bias=False, device="meta" if self.config.tie_embeddings else device, dtype=dtype
        )
        self.tie_weights()
        initialisation.finish(self, self._initializer_cfg)

    @classmethod
    def from_pretrained(
        cls,
        folder: Folder,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        *,
        A_activation: Optional[str] = None,
        path: Optional[str] = None,
        revision: Optional[str] = None,
    ) -> "Mamba3LM":
        """Load `config.json` and the weights from a folder, or by a Hub id and `revision`, running no code from them.

        `dtype` defaults to that of the stored embedding. `A_activation` overrides the checkpoint's record, which
        official ones lack.
        """
        source = open_source(folder, revision)
        settings = files.read_settings(source)
        ssm_cfg = settings.get("ssm_cfg") or {}
        if isinstance(ssm_cfg, dict) and "layer" not in ssm_cfg:
            raise ValueError(
                f"{source.name}: {files.CONFIG_FILE} does not set ssm_cfg.layer, so it describes another kind of "
                "model. MambaLMHeadModel loads it as Mamba-1"
            )
        config = checkpoint.choose_activation(read_config(settings), A_activation)
        return checkpoint.load(
            lambda stored: cls(config, None, "meta", dtype or stored, path=path), config, source, device
        )

    def save_pretrained(self, save_directory: Folder, state_dict: Optional[Mapping[str, Tensor]] = None) -> None:
        """Write a folder that this class and the official one load. A sharded model needs its full `state_dict`."""
        weights = self.state_dict() if state_dict is None else state_dict
        checkpoint.save(self, self.config, Mamba3LM(self.config, device="meta"), save_directory, weights)

    def prefill(
        self,
        input_ids: Tensor,
        cache: pool.Cache,
        slots: Optional[Tensor] = None,
        has_state: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        *,
        out_slots: Optional[Tensor] = None,
    ) -> Tensor:
        """Run prompts on rows of `cache`, a pool from `allocate_inference_cache`, as `mamba3.prefill` does.

        `input_ids` is (n, S), or (T,) or (1, T) with `cu_seqlens`. Returns the logits after each sequence, (n, V).
        """
        return pool.prefill(self, input_ids, cache, cu_seqlens, PrefillTargets(slots, has_state, out_slots))

    def step(
        self,
        input_ids: Tensor,
        cache: pool.Cache,
        slots: Optional[Tensor] = None,
        *,
        out_slots: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        ring: Optional[pool.Cache] = None,
        positions: Optional[Tensor] = None,
    ) -> Tensor:
        """Decode on rows of `cache`, as `mamba3.step` does, and return the logits after every token.

        `input_ids` is (B,), or (B, S) for drafts, or (T,) or (1, T) for packed ones. The logits add an axis of V.
        Each layer makes a seed of its own from `seed`.
        """
        return pool.step(self, input_ids, cache, slots, out_slots, cu_seqlens, seed, ring, positions)

    def advance(
        self,
        input_ids: Tensor,
        cache: pool.Cache,
        decodes: Optional[mixed_batch.Decodes] = None,
        prompts: Optional[mixed_batch.Prompts] = None,
        *,
        seed: Optional[Tensor] = None,
        ring: Optional[pool.Cache] = None,
        positions: Optional[Tensor] = None,
    ) -> tuple[Tensor, Tensor]:
        """`step` and `prefill` in one pass over the weights. `input_ids`, (T,), has the decodes and then the prompts.

        Returns the logits after each token of the decodes, and those after each prompt.
        """
        return pool.advance(self, input_ids, cache, decodes, prompts, seed, ring, positions)

    def allocate_ring(
        self, cache: pool.Cache, window: int = 8, draft: int = 1, *, dtype: Optional[torch.dtype] = None
    ) -> dict[int, Ring]:
        """`mamba3.allocate_ring` for each layer. Under autocast, give its `dtype`."""
        return pool.allocate_rings(self, cache, window, draft, dtype)

    def flush(
        self,
        cache: pool.Cache,
        ring: pool.Cache,
        slots: Optional[Tensor] = None,
        *,
        positions: Tensor,
        out_slots: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
    ) -> None:
        """`mamba3.flush` for each layer."""
        pool.flush(self, cache, ring, slots, positions, out_slots, seed)

    def generate(
        self,
        input_ids: Prompts,
        max_length: Optional[int] = None,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        *,
        max_new_tokens: Optional[int] = None,
        repetition_penalty: float = 1.0,
        eos_token_id: Union[int, Sequence[int], None] = None,
        vocab_size: Optional[int] = None,
        generator: Optional[torch.Generator] = None,
        streamer: Any = None,
        cg: bool = True,
        teacher_outputs: Optional[Tensor] = None,
        enable_timing: bool = False,
    ) -> Union[Tensor, list[Tensor], Generated]:
        """Continue prompts, and return each with its continuation.

        A (B, S) tensor gives a tensor, in which a row that ends early repeats its last token. A list of prompts of any
        lengths gives a list.

        Args:
            max_length, max_new_tokens: the limit with and without the prompt. Give one.
            top_k: 1 is greedy, whatever the other settings. 0 samples from every token.
            top_p, min_p: keep the fewest tokens that have this mass; those this likely relative to the best. 0 is off.
            eos_token_id: one or several tokens that end a sequence.
            vocab_size: draw only tokens below it. The default is the configuration's, which leaves out the padding.
            streamer: gets `put` with the prompts and then with each (B, 1) of new tokens, and at last `end`.
            cg: on a CUDA device, decode with a captured graph. It is kept for later calls, unless the model has hooks,
                adapters or other code of its user's.
            teacher_outputs: (B, T) whole sequences. A token is taken from them, not drawn, as far as they reach.
            enable_timing: print how long the call took.
        """
        padded_size = self.config.padded_vocab_size
        vocab_size = self.config.vocab_size if vocab_size is None else vocab_size
        check_range("vocab_size", "a size", vocab_size, 1, padded_size)
        limit = max_length, max_new_tokens, eos_token_id, vocab_size
        sampler = Sampler(top_k, top_p, min_p, temperature, repetition_penalty, generator)
        extras = Extras(cg, output_scores, streamer, teacher_outputs, enable_timing)
        generated = generate(self, input_ids, padded_size, limit, sampler, extras)
        return generated if return_dict_in_generate else generated.sequences
