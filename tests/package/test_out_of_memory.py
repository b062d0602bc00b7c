"""Libraries that shrink a batch until it fits catch torch.OutOfMemoryError, or look for its words."""

import contextlib
import functools
import gc
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import HOPPER, KERNELS, PORTABLE, PROJECT, compile_counting_graphs, m3, make_call, on
from support.family import BF16, conv_call, floats_of, mix_call, norm_call, ssd_call
from support.selective import make_scan

ABSURD = 2**58  # floats, which no address space holds


def raises_out_of_memory():
    return pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate")


@pytest.fixture(scope="module")
def allocate(tmp_path_factory):
    """The bindings' allocator as an op for CPU tensors."""
    from tools.builder.toolchain import cxx_command, output_of, target_version_flag, torch_folder

    folder = tmp_path_factory.mktemp("probe")
    includes = [PROJECT / "torch-ext", torch_folder() / "include", sysconfig.get_path("include")]
    output_of(
        *cxx_command(),
        *["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DCUDA_KERNEL", "-DPy_LIMITED_API=0x03090000"],
        target_version_flag((2, 10)),
        *(f"-I{include}" for include in includes),
        Path(__file__).with_name("allocation_probe.cpp"),
        *["-lstdc++", f"-L{torch_folder() / 'lib'}", "-ltorch_cpu", "-o", folder / "probe.so"],
    )
    torch.ops.load_library(folder / "probe.so")
    torch.library.register_fake("allocation_probe::allocate", lambda like, count: like.new_empty(count))
    return torch.ops.allocation_probe.allocate


@pytest.fixture
def cpu_fails_like_a_card(monkeypatch):
    """The CPU's allocator raises a plain RuntimeError."""
    empty = torch.empty

    def card_like_empty(*arguments, **settings):
        try:
            return empty(*arguments, **settings)
        except RuntimeError as failure:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate: {failure}") from None

    monkeypatch.setattr(torch, "empty", card_like_empty)


def test_a_failed_allocation_keeps_torchs_own_cause(allocate):
    for dtype in (torch.float32, torch.bfloat16, torch.uint8):
        found = allocate(torch.ones(1, dtype=dtype), 5)
        assert (found.shape, found.dtype) == ((5,), dtype)
    with pytest.raises(RuntimeError, match=f"tried to allocate {4 * ABSURD} bytes"):
        allocate(torch.ones(1), ABSURD)
    with pytest.raises(RuntimeError, match="negative dimension") as caught:
        allocate(torch.ones(1), -1)
    assert caught.type is RuntimeError


def test_a_window_counts_from_the_start_of_its_tensor(allocate):
    matrix = torch.arange(12.0).view(4, 3)[1:]
    assert torch.ops.allocation_probe.second_column(matrix).tolist() == [4, 7, 10]


@pytest.mark.parametrize("caller", ["eager", "thread", "backward", "compiled"])
def test_the_type_reaches_every_caller(allocate, cpu_fails_like_a_card, caller):
    def fail(x):
        return allocate(x, ABSURD)

    x = torch.ones(1)
    with raises_out_of_memory() as caught:
        if caller == "eager":
            fail(x)
        elif caller == "thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(fail, x).result()
        elif caller == "backward":
            x.requires_grad_().register_hook(fail)
            (2 * x).backward()
        else:
            compile_counting_graphs(fail)[0](x)
    assert caught.match(f"{4 * ABSURD} bytes")


def test_memory_that_is_free_a_moment_later_was_still_lacking(allocate, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *arguments, **settings: torch.ones(1))
    with raises_out_of_memory() as caught:
        allocate(torch.ones(1), ABSURD)
    assert caught.match(f"{4 * ABSURD} bytes")


def test_no_binding_allocates_by_itself():
    allocation = re.compile(
        r"\b(new_empty|new_zeros|empty_like|clone|contiguous|stable::(empty|full|to|pad|reshape))\("
    )
    sources = (PROJECT / "torch-ext" / "bindings").iterdir()
    assert [source.name for source in sources if allocation.search(source.read_text())] == ["memory.cpp"]


@contextlib.contextmanager
def no_room_for_large_tensors():
    """This process gets no more of the card, and has no free block of 8 MiB. Other processes notice nothing."""
    fraction = torch.cuda.get_per_process_memory_fraction()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    ballast = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(256):
                ballast.append(torch.empty(2**23, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction)


def check_call(function, call):
    """The result is a large tensor, and so is a gradient."""
    leaves = [x.requires_grad_() for x in floats_of(call).values()]
    run = functools.partial(function, **call)
    want = run()
    dy = torch.ones_like(want)
    torch.autograd.grad(want, leaves, dy)
    y = run()
    with no_room_for_large_tensors():
        with raises_out_of_memory():
            run()
        with raises_out_of_memory():
            torch.autograd.grad(y, leaves, dy)
    assert torch.equal(run(), want)


@on(*KERNELS)
def test_scan(target):
    check_call(target.forward, make_call(target, seqlen=2048, nheads=32))


@on(HOPPER, PORTABLE)
def test_compiled_scan(target):
    compiled, _ = compile_counting_graphs(lambda **call: m3.forward(**call, path=target.path))
    check_call(compiled, make_call(target, seqlen=2048, nheads=32))


FAMILIES = {
    "mamba1": (m3.selective_scan_fn, lambda: make_scan("cuda", dim=1024, length=2048)),
    "mamba2": (m3.mamba_chunk_scan_combined, lambda: ssd_call("cuda", seqlen=2048)),
    "conv": (m3.causal_conv1d_fn, lambda: conv_call("cuda", channels=1024, seqlen=2048)),
    "norm": (m3.rms_norm, lambda: norm_call("cuda", seqlen=2048, channels=1024)),
    "mix_streams": (m3.mix_streams, lambda: mix_call("cuda", BF16, seqlen=2048, channels=512)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(family):
    function, make = FAMILIES[family]
    check_call(function, make())


@on(HOPPER, PORTABLE)
def test_more_than_any_card_has(target):
    call = make_call(target, batch=1, seqlen=1, nheads=32, options=())
    batch, seqlen = 2**14, 2**20
    call = {
        name: x.expand(batch, -1, seqlen) if x.dim() == 3 else x.expand(batch, seqlen, -1, -1)
        for name, x in call.items()
    }
    before = torch.cuda.memory_allocated()
    with raises_out_of_memory():
        target.forward(**call)
    assert torch.cuda.memory_allocated() <= before
