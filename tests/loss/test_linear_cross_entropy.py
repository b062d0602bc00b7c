import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCES, assert_equal, capture, compile_counting_graphs, error, m3, poisoned_memory
from support.family import BF16, F16, F32, evaluate, in_every_dtype, map_floats, normal, on_both
from support.meta import OurOperators, meta_as_card, on_meta

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(m3._loss.slices, "SLICE_BYTES", 2**15)


def make_call(device, dtype=F32, tokens=(3, 23), vocabulary=1001, width=32, **settings):
    labels = torch.randint(vocabulary, tokens, device=device)
    return {
        "hidden": normal(device, dtype, *tokens, width),
        "weight": normal(device, dtype, vocabulary, width, std=0.1),
        "labels": torch.where(torch.rand(tokens, device=device) < 0.2, settings.get("ignore_index", -100), labels),
        **settings,
    }


def plain(hidden, weight, labels, reduction="mean", **settings):
    logits = F.linear(hidden, weight).reshape(-1, len(weight))
    loss = F.cross_entropy(logits, labels.flatten().long(), reduction=reduction, **settings)
    return loss.view(labels.shape) if reduction == "none" else loss


def cotangent(call, scale=1.0):
    shape = call["labels"].shape if call.get("reduction") == "none" else ()
    return [scale * (0.5 + torch.rand(shape, device=call["labels"].device))]


def check(call, dtype, run=m3.linear_cross_entropy, scale=1.0, wanted=None):
    seeds = cotangent(call, scale)
    with poisoned_memory(call["labels"].device.type):
        got = evaluate(run, call, seeds, wanted)
    want = evaluate(plain, map_floats(torch.Tensor.double, call), seeds, wanted)
    assert got["out0"].dtype == torch.promote_types(dtype, F32)
    for name, x in got.items():
        assert error(x, want[name]) < (TOLERANCES[dtype].output if name == "out0" else TOLERANCES[dtype].gradient), name
    return got


@on_both
@pytest.mark.parametrize("dtype", [BF16, F16, F32, torch.float64], ids=str)
@each_reduction
def test_loss_and_gradients(device, dtype, reduction):
    check(make_call(device, dtype, reduction=reduction), dtype)


@on_both
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("vocabulary", [2, 7, 256, 1032, 32768, 50277, 128256])
def test_vocabularies_with_labels_at_both_ends(device, dtype, vocabulary):
    call = make_call(device, dtype, (9,), vocabulary, width=16, reduction="none")
    call["labels"][:2] = torch.tensor([0, vocabulary - 1])
    check(call, dtype)


@on_both
@each_reduction
@pytest.mark.parametrize("wanted", ["hidden", "weight"])
def test_one_frozen_input(device, reduction, wanted):
    check(make_call(device, reduction=reduction), F32, wanted=[wanted])


@on_both
def test_other_labels_and_layouts(device):
    call = make_call(device, ignore_index=5)
    call.update(labels=call["labels"].int().T.contiguous().T, weight=call["weight"].T.contiguous().T)
    check({**call, "hidden": call["hidden"].transpose(0, 1).contiguous().transpose(0, 1)}, F32)


@on_both
def test_large_logits(device):
    call = make_call(device)
    check({**call, "hidden": 100 * call["hidden"]}, F32)


@on_both
@each_reduction
@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1.0), (F16, 2.0**16), (F16, 1e-8)], ids=str)
def test_autocast_with_a_loss_scale(device, reduction, dtype, scale):
    run = torch.autocast(device, dtype)(m3.linear_cross_entropy)
    got = check(make_call(device, reduction=reduction), dtype, run, scale)
    assert got["weight"].dtype == F32


@on_both
def test_float16_keeps_the_gradient_of_unlikely_tokens(device):
    call = make_call(device, F32, (8,), 2**15, width=16, reduction="sum")
    call["labels"].fill_(0), call["hidden"][:, 0].fill_(4), call["weight"][0, 0].fill_(4)
    got = evaluate(torch.autocast(device, F16)(m3.linear_cross_entropy), call, [torch.ones((), device=device)])
    want = evaluate(plain, map_floats(torch.Tensor.double, call), [torch.ones((), device=device)])
    assert error(got["weight"][1:], want["weight"][1:]) < 2e-2  # each has a probability of 1e-7, and logits near 16


@on_both
@in_every_dtype
def test_it_repeats_bitwise_also_without_autograd_and_in_a_second_backward(device, dtype):
    call = make_call(device, dtype)
    seeds = cotangent(call)
    want = evaluate(m3.linear_cross_entropy, call, seeds)
    assert torch.equal(m3.linear_cross_entropy(**call), want.pop("out0"))
    leaves = {name: call[name].requires_grad_() for name in want}
    loss = m3.linear_cross_entropy(**call)
    for _ in range(2):
        assert_equal(dict(zip(leaves, torch.autograd.grad(loss, leaves.values(), seeds, retain_graph=True))), want)


@on_both
@each_reduction
@pytest.mark.parametrize("tokens", [0, 4])
def test_nothing_to_predict(device, reduction, tokens):
    call = make_call(device, tokens=(tokens,), reduction=reduction)
    call["labels"].fill_(-100)
    assert not any(x.any() for x in evaluate(m3.linear_cross_entropy, call, cotangent(call)).values())


@on_both
@pytest.mark.parametrize("label", [-1, 1001, 2**40])
def test_a_label_that_is_no_token(device, label):
    call = make_call(device, tokens=(4,), reduction="none")
    call["labels"][2] = label
    if device == "cpu":
        with pytest.raises(ValueError, match=f"labels: expected -100 or tokens from 0 to 1000, got {label}"):
            m3.linear_cross_entropy(**call)
    else:
        assert m3.linear_cross_entropy(**call).isnan().tolist() == [False, False, True, False]


@on_both
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_every_length(device, reduction):
    compiled, counter = compile_counting_graphs(m3.linear_cross_entropy)

    def run(**call):
        for name in ("hidden", "labels"):
            torch._dynamo.mark_dynamic(call[name], 1)
        return compiled(**call)

    for seqlen in (23, 50):
        check(make_call(device, BF16, (3, seqlen), reduction=reduction), BF16, run)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_graph_replay_with_new_labels():
    call = make_call("cuda", BF16)
    seeds = cotangent(call)
    graph, got = capture(lambda: evaluate(m3.linear_cross_entropy, call, seeds))
    call["labels"].random_(1001)
    graph.replay()
    assert_equal(got, evaluate(m3.linear_cross_entropy, call, seeds))


def test_a_card_gives_each_slice_to_the_kernel():
    call = on_meta(make_call("cpu", F32, (20,)))
    with meta_as_card(8, 0), OurOperators() as operators:
        m3._loss.slices.sweep(*call.values(), None, -100, F32, True, True)
    assert [(name, *arguments["logits"].shape) for name, arguments in operators.calls] == [
        ("cross_entropy_rows", rows, 1001) for rows in (8, 8, 4)
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(9, 31)}, r"weight: expected shape \(V, D\)"),
        ({"weight": torch.ones(9, 32).half()}, "weight: expected dtype torch.float32"),
        ({"labels": torch.ones(3, 23)}, "labels: expected dtype"),
        ({"labels": torch.ones(3, 22).long()}, r"labels: expected shape \(\.\.\.\) = \(3, 23\)"),
        ({"reduction": "batchmean"}, "reduction: expected"),
        ({"ignore_index": None}, "ignore_index: expected"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        m3.linear_cross_entropy(**{**make_call("cpu"), **change})
