"""When `generate` may keep its CUDA graph, and how it captures one beside other threads."""

import contextlib
import copy
import gc
import importlib
import multiprocessing
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import CPU, CUDA_TORCH, HOPPER, m3, on, siso_and_mimo
from support.comparison import error
from support.model import make_model, random_tokens
from torch import nn
from torch.nn.utils import parametrize

THREADS = 4


def scores_of(model, prompts, **settings):
    generated = model.generate(prompts, max_new_tokens=5, return_dict_in_generate=True, output_scores=True, **settings)
    return torch.stack(generated.scores)


@contextlib.contextmanager
def counting_captures():
    """Unlike a mock, this does not keep the graphs alive."""
    begin, counter = torch.cuda.CUDAGraph.capture_begin, SimpleNamespace(call_count=0)

    def counted(*arguments, **keywords):
        counter.call_count += 1
        begin(*arguments, **keywords)

    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", counted):
        yield counter


def private(name):
    return importlib.import_module(f"{m3.__name__}._model.{name}")


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["in_proj", "out_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config)
    adapted.add_adapter("other", config)
    return adapted


class Scaled(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


def add_user_code(kind, model, scaled, cleanup):
    """Make the first layer's output depend on `scaled.factor`."""
    mixer = model.backbone.layers[0].mixer
    linear, forward = mixer.out_proj, nn.Linear.forward
    if kind == "hook":
        linear.register_forward_hook(lambda module, inputs, y: scaled.forward(y))
    elif kind == "pre-hook":
        linear.register_forward_pre_hook(lambda module, inputs: scaled.forward(*inputs))
    elif kind == "global hook":
        hook = lambda module, inputs, y: scaled.forward(y) if module is linear else None  # noqa: E731
        cleanup.enter_context(nn.modules.module.register_module_forward_hook(hook))
    elif kind == "forward":
        linear.forward = lambda x: scaled(forward(linear, x))
    elif kind == "class's forward":
        patched = lambda self, x: scaled(forward(self, x)) if self is linear else forward(self, x)  # noqa: E731
        cleanup.enter_context(mock.patch.object(nn.Linear, "forward", patched))
    elif kind == "parametrization":
        parametrize.register_parametrization(linear, "weight", scaled)
    else:
        mixer.out_proj = nn.Sequential(linear, scaled)


user_code = pytest.mark.parametrize(
    "kind", ["hook", "pre-hook", "global hook", "forward", "class's forward", "parametrization", "module"]
)
EDITS = {
    "eps": lambda block: setattr(block.norm, "eps", 0.5),
    "B_norm.eps": lambda block: setattr(block.mixer.B_norm, "eps", 0.5),
    "A_floor": lambda block: setattr(block.mixer, "A_floor", 20.0),
    "A_activation": lambda block: setattr(block.mixer, "A_activation", "softplus"),
    "no MLP": lambda block: setattr(block, "mlp", None),
    "new weight": lambda block: setattr(block.mixer, "D", nn.Parameter(-block.mixer.D.detach())),
    "strides": lambda block: setattr(block.mlp.fc2.weight, "data", transposed_in_place(block.mlp.fc2.weight.data)),
}


def transposed_in_place(weight):
    return weight.view(weight.shape[::-1]).T


@user_code
def test_user_code_makes_a_graph_unfit_to_keep(kind):
    model, fingerprint = make_model(CPU), private("fingerprint").fingerprint
    assert fingerprint(model) is not None
    with contextlib.ExitStack() as cleanup:
        add_user_code(kind, model, Scaled(), cleanup)
        assert fingerprint(model) is None


def test_adapters_make_a_graph_unfit_to_keep_until_they_are_merged_away():
    model, fingerprint = make_model(CPU), private("fingerprint").fingerprint
    adapted = with_lora(model)
    assert fingerprint(model) is None
    assert fingerprint(adapted.merge_and_unload()) is not None


@pytest.mark.parametrize("edit", [*EDITS.values(), nn.Module.eval], ids=[*EDITS, "eval"])
def test_a_setting_changes_the_fingerprint_and_a_value_does_not(edit):
    model, fingerprint = make_model(CPU), private("fingerprint").fingerprint
    before = fingerprint(model)
    model.load_state_dict(make_model(CPU).state_dict())
    model.generate([[1]], 3)
    assert fingerprint(model) == before
    edit(model.backbone.layers[1])
    assert fingerprint(model) not in (None, before)


def test_a_model_keeps_a_decoder_for_each_caller_at_once():
    model, decoders = make_model(CPU), private("decoder")

    def captures(*batches, use_graph=True):
        """How many captures it takes to serve these batches at the same time."""
        with (
            mock.patch.object(decoders, "capture") as capture,
            mock.patch.object(torch.cuda, "current_stream", return_value=0),
            contextlib.ExitStack() as callers,
        ):
            lent = [callers.enter_context(decoders.decoder_for(model, batch, 9, use_graph)) for batch in batches]
        assert len({id(decoder) for decoder in lent}) == len(batches)
        return capture.call_count

    assert [captures(2), captures(2), captures(3), captures(2)] == [1, 0, 1, 1]
    assert [captures(2, 2, 3), captures(3, 2, 2)] == [2, 0]
    assert [captures(2, use_graph=False), captures(2)] == [0, 1]
    with model.lm_head.register_forward_hook(lambda *arguments: None):
        assert [captures(2), captures(2)] == [1, 1]


@on(HOPPER, CUDA_TORCH)
@siso_and_mimo
def test_graph_is_reused_until_it_no_longer_fits(target, rank):
    model = make_model(target, rank)

    def captures(batch, length):
        prompts = random_tokens(target, batch, length)
        with counting_captures() as begin:
            found = scores_of(model, prompts)
        assert torch.equal(found, scores_of(copy.deepcopy(model), prompts, cg=False))
        return begin.call_count

    # The second call whose prompts fill a row of the same length captures that too.
    assert [captures(2, 9), captures(2, 70), captures(2, 100), captures(2, 65), captures(2, 600)] == [1, 0, 1, 0, 0]
    assert [captures(2, 600), captures(3, 9), captures(3, 9)] == [0, 1, 1]
    for parameter in model.parameters():
        parameter.data *= 1.25
    assert captures(3, 9) == 0
    model.load_state_dict(make_model(target, rank).state_dict(), assign=True)
    assert captures(3, 9) == 1
    with torch.inference_mode():
        assert captures(3, 9) == 1
    assert captures(3, 9) == 1


@on(HOPPER)
@siso_and_mimo
def test_the_graph_of_short_prompts_serves_any_lengths(target, rank):
    model = make_model(target, rank)
    observed = copy.deepcopy(model)
    shapes = []
    observed.backbone.norm_f.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape[:2]))
    for lengths in [(40, 40, 40), (100, 1, 27), (1, 2, 1), (200, 3, 64), (1, 70, 5), (90, 90, 90)]:
        prompts = [random_tokens(target, length) for length in lengths]
        found = scores_of(model, prompts)
        assert torch.equal(found, scores_of(copy.deepcopy(model), prompts, cg=False))
        torch.testing.assert_close(found[0], scores_of(observed, prompts, cg=False)[0], atol=0.03, rtol=0.03)
    assert shapes[0] == (3, 40)  # a hook sees no padding


@on(CPU._replace(path=None, dtype=torch.bfloat16), HOPPER)
@siso_and_mimo
def test_a_large_batch_decodes_with_a_ring(target, rank, monkeypatch):
    model, decoders = make_model(target, rank), private("decoder")
    taught = random_tokens(target, 3, 30)

    @torch.no_grad()
    def scores(decoder, length):
        first = decoder.prefill(model, list(taught[:, :length])).clone()
        return torch.stack([first, *[decoder.advance(model, x).clone() for x in taught.T[length:]]]).float()

    plain = decoders.Decoder(model, 3, 30, False, True)
    monkeypatch.setattr(decoders, "_RING_BYTES", 1)
    eager, captured = (decoders.Decoder(model, 3, 30, False, True) for _ in range(2))
    assert plain.rings is None and len(eager.rings) == 2
    if target.device == "cuda":
        with torch.no_grad():
            captured.capture(model, may_draw=False)
    for length in (9, 20):  # the second starts on rings that are in use
        found = scores(eager, length)
        assert torch.equal(found, scores(captured, length))
        assert error(found, scores(plain, length)) < 2e-2


def assert_follows(model, prompts, change):
    """The call after the change has a graph from before it at hand."""
    with counting_captures() as begin:
        before = scores_of(model, prompts)
        change()
        found = scores_of(model, prompts)
    assert begin.call_count == 2
    assert torch.equal(found, scores_of(model, prompts, cg=False)) and not torch.equal(found, before)


no_failed_capture = pytest.mark.filterwarnings("error:.*without a CUDA graph")


@on(HOPPER)
@no_failed_capture
@user_code
def test_graph_follows_user_code(target, kind):
    model, scaled = make_model(target), Scaled()
    with contextlib.ExitStack() as cleanup:
        add_user_code(kind, model, scaled, cleanup)
        assert_follows(model, random_tokens(target, 2, 9), lambda: setattr(scaled, "factor", -2.0))


@on(HOPPER)
@no_failed_capture
@pytest.mark.parametrize("edit", EDITS)
def test_graph_follows_settings(target, edit):
    model = make_model(target)
    assert_follows(model, random_tokens(target, 2, 9), lambda: EDITS[edit](model.backbone.layers[1]))


@on(HOPPER)
@no_failed_capture
def test_graph_follows_adapters(target):
    model, prompts = make_model(target), random_tokens(target, 2, 9)
    adapted = with_lora(model)
    with contextlib.ExitStack() as switch:
        assert_follows(model, prompts, lambda: switch.enter_context(adapted.disable_adapter()))
    assert_follows(model, prompts, lambda: adapted.set_adapter("other"))
    assert_follows(model, prompts, adapted.merge_adapter)


@on(HOPPER)
@no_failed_capture
def test_dropout_in_a_graph_follows_the_seed(target):
    model, prompts, found = make_model(target), random_tokens(target, 2, 9), []
    with_lora(model, lora_dropout=0.5).train()
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(scores_of(model, prompts))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


@on(HOPPER)
@no_failed_capture
def test_graph_under_autocast(target):
    model, prompts = make_model(target).float(), random_tokens(target, 2, 9)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            found = model.generate(prompts, 20)
            assert torch.equal(found, copy.deepcopy(model).generate(prompts, 20, cg=False))
        model.backbone.layers[0].mixer.out_proj.weight.data.neg_()


@on(CPU, HOPPER)
def test_nothing_keeps_the_weights_of_a_deleted_model(target):
    model = make_model(target, tie_embeddings=True)
    model.generate([[1]], 3)
    references = [weakref.ref(module) for module in model.modules()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@on(CPU, HOPPER)
@no_failed_capture
def test_a_capture_leaves_the_random_numbers_as_they_were(target):
    model, prompts, found = make_model(target), random_tokens(target, 2, 3), []
    for cg in (True, True, False):  # which capture, replay and do neither
        torch.manual_seed(1)
        found.append(
            (model.generate(prompts, 12, top_k=0, cg=cg).tolist(), torch.rand(4, device=target.device).tolist())
        )
    assert found[0] == found[1] == found[2]


@on(CPU, HOPPER)
@no_failed_capture
@pytest.mark.parametrize("sampling", ["greedy", "own generators", "default generator"])
def test_threads_generate_at_once(target, sampling):
    model, start = make_model(target, n_layer=1), threading.Barrier(THREADS)
    # Each batch size is new, so that threads capture while others replay and sample.
    jobs = [[random_tokens(target, 1 + thread + THREADS * turn, 5) for turn in range(3)] for thread in range(THREADS)]

    def generate(prompts, cg):
        if sampling == "own generators":
            settings = {"top_k": 0, "generator": torch.Generator(target.device).manual_seed(len(prompts))}
        else:  # this nucleus is the best token alone, which is then drawn
            settings = {} if sampling == "greedy" else {"top_k": 0, "top_p": 1e-6}
        return model.generate(prompts, 7 if target == CPU else 20, cg=cg, **settings).tolist()

    def work(job):
        start.wait(60)
        return [generate(prompts, True) for prompts in job]

    wanted = [[generate(prompts, False) for prompts in job] for job in jobs]
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, jobs)) == wanted
    assert not torch.equal(*[torch.rand(8, device=target.device) for _ in range(2)])


@contextlib.contextmanager
def while_capturing(action):
    """Run `action` in the middle of a capture, by a way that leaves the model one whose graph is kept."""
    gated_mlp = m3._swiglu.gated_mlp

    def interrupted(x, *layers):
        if torch.cuda.is_current_stream_capturing():
            action(x)
        return gated_mlp(x, *layers)

    with mock.patch.object(m3._modules.block, "gated_mlp", interrupted):
        yield


@on(HOPPER)
@no_failed_capture
def test_another_thread_draws_and_allocates_during_a_capture(target):
    model, prompts, means = make_model(target, n_layer=1), random_tokens(target, 2, 9), []

    def draw():
        return torch.rand(2**23, device=target.device).mean().item()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw).result()
        with while_capturing(lambda x: means.append(pool.submit(draw).result(60))):
            found = scores_of(model, prompts)
    assert means and all(abs(mean - 0.5) < 0.01 for mean in means)
    assert torch.equal(found, scores_of(model, prompts, cg=False))


def generate_after_a_failed_capture(target):
    model, prompts = make_model(target, n_layer=1), random_tokens(target, 2, 9)
    wanted = scores_of(model, prompts, cg=False)
    with while_capturing(lambda x: x.sum().item()), pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        assert torch.equal(scores_of(model, prompts), wanted)
    assert not torch.equal(*[torch.rand(8, device=target.device) for _ in range(2)])

    torch.empty(2**26, device=target.device)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    with counting_captures() as begin:
        assert all(torch.equal(scores_of(model, prompts), wanted) for _ in range(3))
    assert begin.call_count == 2


@on(HOPPER)
def test_a_failed_capture_breaks_nothing(target):
    # If it did, it would break the later tests of this process too.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(generate_after_a_failed_capture, target).result()
