import gc
import os

import pytest
import reporting
import torch

pytest.register_assert_rewrite("support")
# Inductor would start a pool of compiler processes in every parallel worker, for a handful of small kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Passes over torch's objects took a sixth of the time. On a card, garbage would hold on to its memory.
if not torch.cuda.is_available():
    gc.set_threshold(20_000)


def pytest_addoption(pluginmanager):
    pluginmanager.register(reporting)


def pytest_configure(config):
    # Here, because kernel-builder runs a copy of the tests without pyproject.toml.
    config.addinivalue_line("markers", "gpu: needs a CUDA device and the CUDA variant")
    config.addinivalue_line("markers", "kernels_ci: the subset of about a minute that the kernel Hub's CI runs")


def pytest_ignore_collect(collection_path, config):
    """That subset has only torch, kernels and pytest. A file with no test in it may import whatever it likes."""
    if config.option.markexpr == "kernels_ci" and collection_path.match("test_*.py"):
        return "kernels_ci" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def isolated():
    """Seed every test alike, and hand large caches back so that parallel workers fit on one card."""
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
