"""The engine's settings: what Mamba-3 needs of them, and the ones that it refuses."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import CompilationConfig, ModelConfig, VllmConfig
from vllm.config.mamba import MambaBackendEnum
from vllm.logger import init_logger
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.config import file_or_path_exists

from .checkpoint import LOAD_FORMAT, blank_model

logger = init_logger(f"vllm.{__name__}")

MIXER_OP = "mamba3_mixer"
MAX_DRAFT = 15  # `step` takes 16 tokens, and the first is no guess
DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix")  # those that run no model
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class Mamba3Settings(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        check_settings(vllm_config)
        _check_tokenizer(vllm_config.model_config)
        config, loading = vllm_config.model_config.hf_config, vllm_config.load_config
        if loading.load_format == "auto" and getattr(config, "quantization_config", None) is None:
            loading.load_format = LOAD_FORMAT
        if config.A_activation is None and not (config.is_official and loading.load_format == LOAD_FORMAT):
            logger.warning(
                "The checkpoint does not record the activation of A, so 'heavy_tail' is used. Weights from mamba-ssm "
                """2.3.2.post1 need --hf-overrides '{"A_activation": "softplus"}', or give wrong outputs."""
            )
        # The compiler cuts its graph at these. Inside a piece, the mixer would be replayed with a stale batch.
        if f"vllm::{MIXER_OP}" not in CompilationConfig._attention_ops:
            CompilationConfig._attention_ops.append(f"vllm::{MIXER_OP}")


def check_settings(vllm_config: VllmConfig) -> None:
    if refusals := [*_of_the_model(vllm_config), *_of_the_cache(vllm_config), *_of_drafts(vllm_config)]:
        raise ValueError("\n  ".join(["Mamba-3 cannot be served this way:", *refusals]))


def _check_tokenizer(config: ModelConfig) -> None:
    if config.skip_tokenizer_init or config.tokenizer != config.model or config.tokenizer_mode != "auto":
        return
    if not any(file_or_path_exists(config.model, name, config.tokenizer_revision) for name in _TOKENIZER_FILES):
        raise ValueError(
            f"{config.model} has no tokenizer: name one with --tokenizer, or pass --skip-tokenizer-init. The released "
            "Mamba-3 models use meta-llama/Llama-3.1-8B"
        )


def _of_the_model(vllm_config: VllmConfig) -> Iterator[str]:
    config, parallel = vllm_config.model_config.hf_config, vllm_config.parallel_config
    if (kind := config.ssm_cfg["layer"]) != "Mamba3":
        yield f"the checkpoint's layers are {kind}, and the plugin has only Mamba3 layers"
    elif config.attn_layer_idx:
        yield f"the checkpoint's layers {config.attn_layer_idx} are attention, and the plugin has only Mamba3 layers"
    elif (heads := blank_model(config).backbone.layers[0].mixer.nheads) % parallel.tensor_parallel_size:
        yield f"--tensor-parallel-size {parallel.tensor_parallel_size} does not divide the {heads} heads"
    if vllm_config.model_config.runner_type == "pooling":
        yield "--runner pooling: the plugin only generates"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism: a sequence's state is not split along its tokens"
    if parallel.use_ubatching:
        yield "--enable-dbo and --ubatch-size: two microbatches could hold parts of one sequence at once"
    if (cuts := vllm_config.compilation_config.splitting_ops) and f"vllm::{MIXER_OP}" not in cuts:
        yield f"splitting_ops without 'vllm::{MIXER_OP}': a piece's graph would replay the batch that it captured"
    if vllm_config.lora_config is not None and vllm_config.lora_config.fully_sharded_loras:
        yield "--fully-sharded-loras: an adapter of in_proj is split by heads only"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT: a result's last bits depend on where the scheduler cuts a prompt"


def _of_the_cache(vllm_config: VllmConfig) -> Iterator[str]:
    cache, transfer = vllm_config.cache_config, vllm_config.kv_transfer_config
    if cache.cache_dtype != "auto" or cache.mamba_cache_dtype != "auto":
        yield "--kv-cache-dtype and --mamba-cache-dtype: only --mamba-ssm-cache-dtype applies to this state"
    if (transfer is not None and transfer.kv_connector is not None) or cache.kv_offloading_size is not None:
        yield "KV connectors and offloading: they expect the state of Mamba-2"
    if vllm_config.mamba_config.backend != MambaBackendEnum.TRITON:
        yield "--mamba-backend: it chooses among the kernels of Mamba-2"


def _of_drafts(vllm_config: VllmConfig) -> Iterator[str]:
    if (drafts := vllm_config.speculative_config) is None:
        return
    if drafts.method not in DRAFT_METHODS:
        yield f"speculative method {drafts.method!r}: expected one of {', '.join(DRAFT_METHODS)}"
    if drafts.num_speculative_tokens > MAX_DRAFT:
        yield f"num_speculative_tokens: expected at most {MAX_DRAFT}, got {drafts.num_speculative_tokens}"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        yield "drafts with pipeline parallelism: only the last stage would learn which tokens were accepted"
