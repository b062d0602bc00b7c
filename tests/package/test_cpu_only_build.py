"""A build without CUDA kernels still serves CUDA tensors, and warns that it is slow."""

import pytest
import torch
from kernels import get_local_kernel
from support import PROJECT, m3

BUILD = PROJECT / "build"
SLOW = "no CUDA kernels .* slow PyTorch path"


@pytest.fixture
def cpu_only():
    if not m3._ops.ops.has_cuda_kernels():
        return m3
    if not list(BUILD.glob("*-cpu-*")):
        pytest.skip("needs the CPU variant")
    return get_local_kernel(BUILD, backend="cpu")


@pytest.mark.filterwarnings("error")
def test_only_a_cuda_device_draws_the_warning(cpu_only, monkeypatch):
    shape = {"batch": 1, "seqlen": 8, "nheads": 2, "headdim": 64, "d_state": 64, "num_angles": 0, "dtype": torch.half}
    cpu_only.dispatch("forward", **shape, device="cpu")
    cpu_only.dispatch("forward", **shape, capability=(9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(RuntimeWarning, match=SLOW):
        assert cpu_only.dispatch("forward", **shape, device="cuda:0").path == "torch"


@pytest.mark.gpu
def test_cuda_tensors_get_the_warning_and_the_right_result(cpu_only):
    q, k, v = torch.randn(3, 1, 8, 2, 64, device="cuda")
    dt = torch.rand(1, 2, 8, device="cuda")
    with pytest.warns(RuntimeWarning, match=SLOW):
        y = cpu_only.forward(q, k, v, -dt, dt, dt)
    torch.testing.assert_close(y, cpu_only.reference(q, k, v, -dt, dt, dt).float(), rtol=1e-3, atol=1e-3)
