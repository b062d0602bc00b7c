"""The alias for the length of one test."""

import os
import sys
from unittest import mock

import pytest

from .package import m3

ROOTS = ("mamba_ssm", "causal_conv1d")


def forget_alias():
    for name in [name for name in sys.modules if name.partition(".")[0] in ROOTS]:
        del sys.modules[name]


@pytest.fixture
def mamba_ssm(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path)
    monkeypatch.setattr(m3._mamba_ssm.layer.Mamba3, "default_activation", None)
    monkeypatch.setitem(m3._model.mixer_model.BLOCK_LAYERS, "Mamba3", m3.Mamba3)
    with mock.patch.dict(os.environ):
        m3.alias_mamba_ssm()
        yield __import__("mamba_ssm")
    forget_alias()


@pytest.fixture
def causal_conv1d(mamba_ssm):
    return __import__("causal_conv1d")
