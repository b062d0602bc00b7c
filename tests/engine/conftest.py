import importlib.util

import engines
import pytest


@pytest.fixture(scope="session")
def wheel_environment(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM: `make test-vllm` runs it")
    support = importlib.import_module("support")
    return engines.install(support.PROJECT, support.VARIANT, tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def installed(wheel_environment, monkeypatch):
    """The processes that a test starts find the plugin by the wheel's entry point."""
    for name, value in wheel_environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(wheel_environment["PYTHONPATH"].partition(":")[0])
