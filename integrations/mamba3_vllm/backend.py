"""What vLLM calls an attention backend: it describes each batch to the mixers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends.mamba2_attn import (
    Mamba2AttentionBackend,
    Mamba2AttentionMetadata,
    Mamba2AttentionMetadataBuilder,
)

from .pages import BatchReader


@dataclass
class Mamba3Metadata(Mamba2AttentionMetadata):
    # (sequence, length) of each decode whose several tokens are no draft. vLLM's first model runner makes one of the
    # last chunk of a preempted request, counts one token as accepted, and so looks for the state in the first row.
    certain_runs: Sequence[tuple[int, int]] = ()
    decodes: Any = None
    prompts: Any = None


class Mamba3MetadataBuilder(Mamba2AttentionMetadataBuilder):
    """vLLM tells only a few classes how many drafted tokens were accepted, and Mamba-2's is one of them."""

    metadata_cls = Mamba3Metadata
    needs_causal_conv1d_metadata = supports_update_block_table = False

    def __init__(self, spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, vllm_config, device)
        self.reader = BatchReader(vllm_config.scheduler_config.max_num_seqs, self.num_spec_tokens, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **drafts: Any
    ) -> Mamba3Metadata:
        """Without Mamba-2's tables of chunks, which are made on the host."""
        metadata = self._compute_common_metadata(common_attn_metadata, **drafts)
        if (drafted := drafts.get("num_decode_draft_tokens_cpu")) is not None:
            lengths = common_attn_metadata.query_start_loc_cpu[: metadata.num_decodes + 1].diff().tolist()
            rows = enumerate(zip(lengths, drafted.tolist()))
            metadata.certain_runs = [(index, length) for index, (length, count) in rows if count < 0 and length > 1]
        metadata.decodes, metadata.prompts = self.reader.decodes(metadata), self.reader.prompts(metadata)
        return metadata


class Mamba3Backend(Mamba2AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "MAMBA3_ATTN"

    @staticmethod
    def get_builder_cls() -> type:
        return Mamba3MetadataBuilder
