"""The forward inside PyTorch: compilation, autocast, streams, graphs, devices and loading."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel
from support import (
    CPU,
    CUDA_TORCH,
    HOPPER,
    PORTABLE,
    PORTABLE_FLOAT32,
    assert_close,
    assert_equal,
    capture,
    cases,
    compile_counting_graphs,
    exact,
    m3,
    make_call,
    map_tensors,
    on,
    outputs,
    tensors_of,
    with_dynamic_length,
)


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize(
    "specs",
    [
        [{"seqlen": seqlen, "state": True} for seqlen in (70, 9, 64, 2000)],
        [{"lengths": lengths, "rank": 4} for lengths in [(30, 0, 41, 2), (5, 6), cases.RAGGED]],
    ],
    ids=["dense", "packed"],
)
def test_one_compiled_graph_serves_every_length(target, specs):
    compiled, counter = compile_counting_graphs(lambda **call: m3.forward(**call, path=target.path))
    for spec in specs:
        call = with_dynamic_length(make_call(target, **spec))
        assert_equal(outputs(compiled, call), outputs(target.forward, call))
    assert counter.frame_count == 1


@on(PORTABLE_FLOAT32)
def test_compiled_code_follows_the_tf32_switch(target, monkeypatch):
    call = make_call(target)
    compiled, _ = compile_counting_graphs(lambda **call: m3.forward(**call))
    with monkeypatch.context() as patch:
        # The older spelling sets the newer too. Where Inductor reads it, torch refuses to let the two disagree.
        patch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        coarse = compiled(**call)
        assert torch.equal(coarse, target.forward(**call))
    strict = compiled(**call)
    assert torch.equal(strict, target.forward(**call)) and not torch.equal(strict, coarse)


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(target, mode):
    call = map_tensors(torch.Tensor.requires_grad_, make_call(target, state=True))
    with mode():
        got = outputs(target.forward, {**call, "v": call["v"].clone()})
    assert not any(x.requires_grad for x in got.values())
    assert_close(got, outputs(exact, call), target.dtype)


@on(CPU, HOPPER, PORTABLE, CUDA_TORCH)
def test_autocast_changes_nothing(target):
    call = make_call(target, rank=2, norm=True)
    with torch.autocast(target.device, torch.bfloat16):
        got = outputs(target.forward, call)
    assert_equal(got, outputs(target.forward, call))


@on(CPU, HOPPER, PORTABLE)
def test_the_returned_state_shares_no_memory_with_the_inputs(target):
    call = make_call(target, lengths=(0, 1), state=True)
    before = tensors_of(map_tensors(torch.clone, call))
    for result in outputs(target.forward, call).values():
        result.fill_(7)
    assert_equal(tensors_of(call), before)


@on(HOPPER, PORTABLE, CUDA_TORCH)
@pytest.mark.parametrize("scale", [1, 40], ids=["short", "split"])
def test_graph_replay_with_new_bounds(target, scale):
    call = make_call(target, lengths=[scale * n for n in (50, 100, 50)], nheads=2, state=True)
    graph, got = capture(lambda: outputs(target.forward, call))
    for bounds in ([0, 1, 1, 200], [0, 130, 195, 200], [10, 20, 90, 150]):
        call["cu_seqlens"].copy_(scale * torch.tensor(bounds))
        call["v"].normal_()
        graph.replay()
        assert_close(got, outputs(exact, call), target.dtype)


@on(HOPPER, PORTABLE, CUDA_TORCH)
def test_a_side_stream(target):
    call = make_call(target)
    want, late_v, stream = outputs(target.forward, call), torch.zeros_like(call["v"]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel launched on any other stream would run before v arrives.
        torch.cuda._sleep(50_000_000)
        got = outputs(target.forward, {**call, "v": late_v.copy_(call["v"])})
    stream.synchronize()
    assert_equal(got, want)


@on(HOPPER, PORTABLE)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one(target):
    call = make_call(target._replace(device="cuda:1"), state=True)
    with torch.cuda.device(0):
        got = outputs(target.forward, call)
    assert all(x.device == call["v"].device for x in got.values())
    assert_close(got, outputs(exact, call), target.dtype)


def load_renamed_copy(folder):
    """The loaded build under another id, as a second release would have, without the minutes of compiling one."""
    original = Path(m3.__file__).parent
    copy = shutil.copytree(original, folder / "build" / original.name, ignore=shutil.ignore_patterns("__pycache__"))
    metadata = json.loads((copy / "metadata.json").read_text())
    old = metadata["id"]
    new = old[:-1] + "x"
    # The extension keeps its file name and entry point. Only the operators' namespace changes.
    for file, keep_after in [(next(copy.glob("*.so")), b"PyInit_"), (copy / "_ops.py", b"import ")]:
        file.write_bytes(re.sub(b"(?<!" + keep_after + b")" + old.encode(), new.encode(), file.read_bytes()))
    del metadata["digest"]
    (copy / "metadata.json").write_text(json.dumps({**metadata, "id": new}))
    return get_local_kernel(copy)


@pytest.fixture(scope="module")
def second_build(tmp_path_factory):
    return load_renamed_copy(tmp_path_factory.mktemp("second_build"))


@on(CPU, HOPPER, PORTABLE)
def test_two_builds_in_one_process(target, second_build):
    assert second_build._ops.ops is not m3._ops.ops
    call = make_call(target, state=True)
    assert_equal(outputs(second_build.forward, {**call, "path": target.path}), outputs(target.forward, call))
