"""What runs beside the engine. Each engine has a process to itself, forked from one that has imported this module."""

import contextlib
import gc
import importlib
import multiprocessing
import os
from unittest import mock

import torch
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.mamba2 import Mamba2ForCausalLM
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import multiproc_executor
from vllm.v1.worker import mamba_utils

load_general_plugins()
backend = importlib.import_module("mamba3_vllm.backend")

# Importing takes longer than a test. vLLM would do it again to inspect a class known by name, and in each worker.
for cls in (importlib.import_module("mamba3_vllm.model").Mamba3ForCausalLM, Mamba2ForCausalLM):
    ModelRegistry.register_model(cls.__name__, cls)
if current_platform.is_cpu():
    importlib.import_module("vllm.v1.worker.cpu_worker")
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    for module in ("vllm.v1.worker.cpu_model_runner", "compressed_tensors"):
        importlib.import_module(module)
gc.freeze()  # an engine collects eight times, and would visit every module each time

FIELDS = (
    *("num_decodes", "num_decode_tokens", "state_indices_tensor_d", "query_start_loc_d", "num_accepted_tokens"),
    *("num_prefills", "state_indices_tensor_p", "query_start_loc_p", "has_initial_states_p"),
    "certain_runs",
)


@contextlib.contextmanager
def watching(owner, name, watcher):
    """`watcher` gets the result and the arguments of each call."""
    function = getattr(owner, name)

    def watched(*args, **kwargs):
        result = function(*args, **kwargs)
        watcher(result, *args)
        return result

    with mock.patch.object(owner, name, watched):
        yield


def plain(metadata):
    values = {name: getattr(metadata, name) for name in FIELDS}
    return {name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in values.items()}


def finish(llm, prompts, new_tokens, adapters=None, preempt_at=None):
    """Decode greedily. Each step reports the whole distribution."""
    engine, finished = llm.llm_engine, {}
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=-1, detokenize=False)
    for index, prompt in enumerate(prompts):
        adapter = LoRARequest("adapter", 1, adapters[index]) if adapters and adapters[index] else None
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling, lora_request=adapter)
    steps = 0
    while engine.has_unfinished_requests():
        finished.update({int(out.request_id): out for out in engine.step() if out.finished})
        if (steps := steps + 1) == preempt_at:
            engine.reset_prefix_cache(reset_running_requests=True)
    return [
        {
            "prompt": prompts[index],
            "tokens": list(out.outputs[0].token_ids),
            "logprobs": [[step[token].logprob for token in sorted(step)] for step in out.outputs[0].logprobs],
            "cached": out.num_cached_tokens,
        }
        for index, out in sorted(finished.items())
    ]


def serve(folder, options, rounds):
    """`rounds` holds arguments of `finish`. Batches and layers are seen only where the worker is in this process."""
    if options["enforce_eager"]:
        torch.compiler.set_stance("force_eager")  # the sampler would still compile a function
    llm, batches, preempted, replays = LLM(str(folder), **options), [], [], []
    with (
        watching(backend.Mamba3MetadataBuilder, "build", lambda metadata, *_: batches.append(plain(metadata))),
        watching(Scheduler, "_preempt_request", lambda _, __, request, *rest: preempted.append(request.num_tokens)),
        watching(torch.cuda.CUDAGraph, "replay", lambda *_: replays.append(1)),
    ):
        answers = [answer for arguments in rounds for answer in finish(llm, **arguments)]
    mixers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    dtypes = {mixer.kv_cache[2].dtype for mixer in mixers}
    llm.llm_engine.engine_core.shutdown()
    return {
        "answers": answers,
        "batches": batches,
        "preempted": preempted,
        "ssm_dtypes": dtypes,
        "replays": len(replays),
        "second_runner": llm.llm_engine.vllm_config.use_v2_model_runner,
    }


def record(folder, options, rounds):
    """For a model of one layer: its pages, and each batch with its sequences and the copies that come before it."""
    llm, batches, copies = LLM(str(folder), **options), [], []
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    (mixer,) = runner.compilation_config.static_forward_context.values()
    pages = mixer.kv_cache[0]

    def note_copies(_, sources, targets, sizes):
        pairs = torch.stack([sources.long(), targets.long()], 1)
        copies.extend(((pairs - pages.data_ptr()) // pages.stride(0)).tolist())

    def note_batch(metadata, *_):
        # A sequence's tokens so far, the new ones last, as a hexadecimal digit each.
        rows = zip(runner.input_batch.token_ids_cpu, metadata.seq_lens.tolist())
        texts = ["".join(f"{token:x}" for token in tokens[:length]) for tokens, length in rows]
        batches.append({**plain(metadata), "copies": copies.copy(), "texts": texts})
        copies.clear()

    with (
        watching(backend.Mamba3MetadataBuilder, "build", note_batch),
        watching(mamba_utils, "batch_memcpy", note_copies),
    ):
        for arguments in rounds:
            finish(llm, **arguments)
    layout = {"size": pages.shape, "stride": pages.stride(), "storage_offset": pages.storage_offset()}
    return {"draft": runner.num_spec_tokens, "pages": layout, "batches": batches}


def configure(folder, options, environment):
    """What the engine makes of its arguments, before it starts."""
    os.environ.update(environment)
    config = EngineArgs(str(folder), **options).create_engine_config()
    return config.model_config.architecture, config.load_config.load_format, config.compilation_config._attention_ops


def call(name, *arguments):
    """An error comes back as text, since pydantic's cannot be pickled."""
    try:
        return globals()[name](*arguments)
    except ValueError as error:
        raise ValueError(str(error)) from error
