"""`Mamba3LM`: the language model, with the configuration, weights and methods of the official `MambaLMHeadModel`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor, nn

from .._core.checks import FLOAT_DTYPES, INDEX_DTYPES, check_dtype, check_range, check_tensor
from .._layer.module import Device
from .._state import State
from . import files
from .blocks import Backbone
from .config import read_config
from .generate import Generated, Prompts, continue_prompts, read_limits, read_prompts
from .sampling import Sampler


class Scores(NamedTuple):
    logits: Tensor


class Mamba3LM(nn.Module):
    """A stack of Mamba-3 blocks between an embedding and a head.

    Args:
        config: the contents of a `config.json` as a dictionary, or the official `MambaConfig`.
        initializer_cfg: the official `initializer_range` (0.02) and `rescale_prenorm_residual` (true).
        path: force the layers onto "hopper", "portable" or "torch".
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
        super().__init__()
        if dtype is not None:
            check_dtype("dtype", dtype, FLOAT_DTYPES)
        self.config = read_config(config)
        self.backbone = Backbone(self.config, path, device=device, dtype=dtype)
        sizes = self.config.d_model, self.config.padded_vocab_size
        self.lm_head = nn.Linear(
            *sizes, bias=False, device="meta" if self.config.tie_embeddings else device, dtype=dtype
        )
        self.tie_weights()
        self._initialise(**(initializer_cfg or {}))

    @torch.no_grad()
    def _initialise(self, initializer_range: float = 0.02, rescale_prenorm_residual: bool = True) -> None:
        nn.init.normal_(self.backbone.embedding.weight, std=initializer_range)
        for name, weight in self.named_parameters():
            if rescale_prenorm_residual and name.endswith(("out_proj.weight", "fc2.weight")):
                weight.div_(self.config.n_layer**0.5)

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    @classmethod
    def from_pretrained(
        cls,
        folder: files.Folder,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        *,
        A_activation: Optional[str] = None,
        path: Optional[str] = None,
    ) -> "Mamba3LM":
        """Load `config.json` and `pytorch_model.bin` from a folder, running no code from either.

        `dtype` defaults to that of the stored embedding. `A_activation` overrides the layers' setting, which official
        checkpoints do not record.
        """
        config = read_config(files.read_settings(folder))
        if A_activation is not None:
            config.ssm_cfg["A_activation"] = A_activation
        weights = files.read_weights(folder)
        stored_dtype = getattr(weights.get(files.EMBEDDING), "dtype", None)
        model = cls(config, None, "meta", dtype or (stored_dtype if stored_dtype in FLOAT_DTYPES else None), path=path)
        weights = files.matched_weights(weights, model, config.tie_embeddings, str(Path(folder) / files.WEIGHTS_FILE))

        device, loaded = torch.get_default_device() if device is None else device, {}
        for name, empty in model.named_parameters():  # a tied head is not among them
            values = weights[name].detach().to(device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
            loaded[name] = nn.Parameter(values)
            vars(loaded[name]).update(vars(empty))  # marks such as _no_weight_decay
        loaded.setdefault(files.HEAD, loaded[files.EMBEDDING])
        model.load_state_dict(loaded, assign=True)
        model.tie_weights()
        return model

    def save_pretrained(self, save_directory: files.Folder, state_dict: Optional[Mapping[str, Tensor]] = None) -> None:
        """Write a folder that this class and the official one load. A sharded model needs its full `state_dict`."""
        weights = self.state_dict() if state_dict is None else state_dict
        blank = Mamba3LM(self.config, device="meta")  # wrappers such as adapters change the names in `self`
        weights = files.matched_weights(weights, blank, self.config.tie_embeddings, "state_dict")
        files.write_folder(save_directory, self.config, weights)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: Optional[int] = None, dtype: Optional[torch.dtype] = None, **kwargs: Any
    ) -> dict[int, State]:
        """A zero state per layer, to serve as `inference_params.key_value_memory_dict`."""
        blocks: Any = self.backbone.layers
        return {
            index: block.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, block in enumerate(blocks)
        }

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Optional[Tensor] = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> Scores:
        """Score `input_ids`, (B, S). `logits` is (B, S, V), or has only the last `num_last_tokens` if that is positive.

        V is the padded vocabulary, and `position_ids` is not used. `inference_params` and the other keywords, such as
        `seq_idx` and `cu_seqlens`, go to every layer.
        """
        check_tensor("input_ids", input_ids, INDEX_DTYPES, self.lm_head.weight.device)
        if input_ids.dim() != 2:
            raise ValueError(f"input_ids: expected shape (B, S), got {tuple(input_ids.shape)}")
        hidden = self.backbone(input_ids, inference_params, **mixer_kwargs)
        return Scores(self.lm_head(hidden[:, -num_last_tokens:] if num_last_tokens > 0 else hidden))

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
            cg: on a CUDA device, decode with a captured graph, which is kept for the next call.
        """
        device, padded_size = self.lm_head.weight.device, self.config.padded_vocab_size
        vocab_size = self.config.vocab_size if vocab_size is None else vocab_size
        check_range("vocab_size", "a size", vocab_size, 1, padded_size)
        sampler = Sampler(top_k, top_p, min_p, temperature, repetition_penalty, generator)
        sampler.check()
        prompts = read_prompts(input_ids, padded_size, device)
        limits = read_limits(prompts, max_length, max_new_tokens, eos_token_id, vocab_size)
        if streamer is not None:
            if len({len(prompt) for prompt in prompts}) > 1:
                raise ValueError("streamer: expected prompts of one length")
            streamer.put(torch.stack(prompts).cpu())

        use_graph = bool(cg) and device.type == "cuda"
        new, counts, scores = continue_prompts(self, prompts, limits, sampler, use_graph, output_scores, streamer)
        if streamer is not None:
            streamer.end()
        sequences: Union[Tensor, list[Tensor]]
        if isinstance(input_ids, Tensor):
            sequences = torch.cat([torch.stack(prompts), new], 1)
        else:
            sequences = [torch.cat([prompt, row[:count]]) for prompt, row, count in zip(prompts, new, counts)]
        return Generated(sequences, tuple(scores) if output_scores else None) if return_dict_in_generate else sequences
