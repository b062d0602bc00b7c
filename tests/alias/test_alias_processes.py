"""Whole programs under the alias: `python -m mamba3`, and the processes that a program starts."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from support import VARIANT

WORKER = """
import multiprocessing

def work(layer):
    import torch
    from mamba_ssm import Mamba3
    assert type(layer) is Mamba3 and layer(torch.ones(1, 3, 32)).shape == (1, 3, 32)
    print("worker", Mamba3(32).A_activation)
    afterwards()

def spawn():
    from mamba_ssm import Mamba3
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(Mamba3(32),))
    worker.start()
    worker.join()
"""

MODELS = """
import cProfile, pstats, torch, transformers

def run():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "state_size": 8, "num_hidden_layers": 1}
    first = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    second = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes, num_heads=4, head_dim=8, n_groups=1))
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    ids, logits = torch.arange(10).view(2, 5), []
    with cProfile.Profile() as profile:
        for model in (first, second):
            logits += [model.train()(ids, use_cache=False).logits, *model.eval().generate(ids, **options).logits]
    return logits, {name for file, _, name in pstats.Stats(profile).stats if "/site/mamba3/" in file}

if __name__ == "__main__":
    from transformers.integrations import hub_kernels

    # transformers 5.27 gives mamba_ssm no tensors on the CPU, which is where this test runs.
    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
    torch.save(run(), "results.pt")
"""


@pytest.fixture
def python(tmp_path):
    """Runs in a folder of its own, with the package as if pip had installed it."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "mamba3").symlink_to(VARIANT)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def run(*arguments, status=0):
        environment = {**os.environ, "PYTHONPATH": path}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


def test_a_script_runs_as_under_python_beside_a_module_of_our_name(python, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "mamba3.py").write_text("def afterwards(): print('their mamba3')")
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    (tmp_path / "project" / "train.py").write_text(
        "import importlib.metadata, sys\n"
        "is_early = 'torch' not in sys.modules\n"
        "version = importlib.metadata.version('mamba-ssm')\n"
        "from mamba_ssm import Mamba3\n"
        f"from mamba3 import afterwards\n{WORKER}\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv, is_early, customized, sys.flags.optimize, sys.flags.dont_write_bytecode, version)\n"
        "    spawn()\n"
        "    sys.exit(3)\n"
    )
    output = python("-Bm", "mamba3", "--A-activation", "softplus", "project/train.py", "-h", "--x", "a b", status=3)
    assert "['project/train.py', '-h', '--x', 'a b'] True True 0 1 2.3.2.post1" in output
    assert "worker softplus\ntheir mamba3" in output


def test_a_worker_of_the_hub_build_has_the_alias_and_can_load_that_build_itself(python, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import kernels\n{WORKER}\n"
        "def afterwards():\n"
        "    import mamba_ssm\n"
        "    print('same', kernels.get_kernel('org/mamba3', version=1).Mamba is mamba_ssm.Mamba)\n"
        "if __name__ == '__main__':\n"
        "    kernels.get_kernel('org/mamba3', version=1).alias_mamba_ssm('softplus')\n"
        "    spawn()\n"
    )
    assert "worker softplus\nsame True" in python("train.py")


def test_transformers_finds_the_ops_and_agrees_with_its_own(python, tmp_path):
    pytest.importorskip("transformers", minversion="5.23")
    (tmp_path / "models.py").write_text(MODELS)
    python("-m", "mamba3", "-m", "models")
    got, called = torch.load(tmp_path / "results.pt")
    want, _ = runpy.run_path(str(tmp_path / "models.py"))["run"]()
    assert called >= {"mamba_inner_fn", "mamba_split_conv1d_scan_combined", "selective_state_update"}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_without_a_program_it_says_how_to_give_one(python):
    assert "expected a script, -m module or -c command" in python("-m", "mamba3", status=2)
