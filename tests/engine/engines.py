"""Installing the plugin, and starting engines that stay on this machine.

Engines import this module, so it leaves `support` alone: they have the package from the wheel.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

# With VLLM_TARGET_DEVICE=cuda and the whole of vLLM installed, the engines use the card, the compiler and graphs.
DEVICE = os.environ.get("VLLM_TARGET_DEVICE", "cpu")

SETTINGS = {
    "VLLM_TARGET_DEVICE": DEVICE,
    # By default vLLM finds its own address through an outside host, and posts usage statistics.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "NUMBA_DISABLE_JIT": "1",  # compiling the search for n-grams takes longer than running it as Python
    "OMP_NUM_THREADS": "1",
}

OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "float32" if DEVICE == "cpu" else "bfloat16",
    "enforce_eager": DEVICE == "cpu",
    "max_model_len": 256,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 48,
    "max_logprobs": -1,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.05,
}


def install(project, variant, folder):
    """Pack the wheel and install it in `folder`, beside the stand-ins. Returns the environment for engines."""
    site = folder / "site"
    shutil.copytree(variant, folder / "build" / variant.name)
    wheel = import_module("tools.dist").pack_wheel(project, folder / "build", folder, "linux")
    options = ["--quiet", "--no-deps", "--no-index", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    record = site / "vllm_stand_ins-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: vllm_stand_ins\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nstand_ins = vllm_stand_ins:register\n")
    paths = [site, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**SETTINGS, "PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(folder / "cache")}


def in_new_process(name, *arguments):
    """Call a function of engine_process.py, under the environment from `install`."""
    context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")  # CUDA does not survive a fork
    context.set_forkserver_preload(["engine_process"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, name, *arguments).result()


def _call(*arguments):
    return import_module("engine_process").call(*arguments)
