"""What holds of the plugin without vLLM."""

import re
import sys
from unittest import mock

import mamba3_vllm
from support import PROJECT, m3


def test_it_uses_only_public_names():
    sources = "".join(file.read_text() for file in PROJECT.glob("integrations/mamba3_vllm/*.py"))
    assert {"Mamba3Mixer"} < set(re.findall(r"\bm3\.(\w+)", sources)) <= set(m3.__all__)


def test_the_extra_installs_the_release_that_is_tested():
    extra, tested = (re.findall(r"vllm==([\d.]+)", (PROJECT / x).read_text()) for x in ("pyproject.toml", "Makefile"))
    assert extra == tested
    assert extra[0].startswith(f"{mamba3_vllm.VLLM_RELEASE}.")


def test_another_release_gets_a_warning_and_no_change(monkeypatch):
    vllm = mock.Mock(__version__="0.34.1")
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.logger", vllm.logger)
    mamba3_vllm.register()
    assert [name for name, *_ in vllm.mock_calls] == ["logger.init_logger", "logger.init_logger().warning"]
