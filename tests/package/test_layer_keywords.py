"""The keywords that transformers hands to the classes in `layers`, without transformers."""

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCES, error, m3
from support.family import F32, bounds_of, on_both, seq_idx_of, ssd_call

convolve = m3.layers.causal_conv1d_fn()


def filter_and_signal(device, seqlen=17):
    shapes = [(2, seqlen, 8), (8, 4), (8,)]
    x, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    return x.mT, weight, bias


def exact_convolution(x, weight, bias, dilation):
    padded = F.pad(x.double(), (3 * dilation, 0))
    return F.silu(F.conv1d(padded, weight.double()[:, None], bias.double(), groups=8, dilation=dilation))


@on_both
@pytest.mark.parametrize(("dilation", "seqlen"), [(1, 17), (2, 16), (3, 17), (5, 2)])
def test_dilation(device, dilation, seqlen):
    inputs = filter_and_signal(device, seqlen)
    got, want = convolve(*inputs, "silu", dilation=dilation), exact_convolution(*inputs, dilation)
    assert got.shape == want.shape and error(got, want) < TOLERANCES[F32].output
    dy = torch.randn_like(got)
    for ours, exact in zip(torch.autograd.grad(got, inputs, dy), torch.autograd.grad(want, inputs, dy.double())):
        assert error(ours, exact) < TOLERANCES[F32].gradient


@on_both
@pytest.mark.parametrize("given", ["seq_idx", "cu_seq_lens_q"])
def test_dilated_taps_stay_inside_their_document(device, given):
    x, weight, bias = filter_and_signal(device)
    lengths = [7, 1, 9]
    marks = {"seq_idx": seq_idx_of([lengths] * 2, device) % 2, "cu_seq_lens_q": bounds_of(lengths * 2, device)}
    got = convolve(x, weight, bias, "silu", dilation=3, **{given: marks[given]})
    want = torch.cat([exact_convolution(document, weight, bias, 3) for document in x.split(lengths, 2)], 2)
    assert error(got, want) < TOLERANCES[F32].output


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dilation": 0}, "dilation: expected a positive integer"),
        ({"dilation": 2, "initial_states": torch.zeros(2, 8, 3)}, r"initial_states: .* = \(2, 8, 6\)"),
        ({"cu_seq_lens_q": torch.tensor([[0, 34]])}, r"cu_seq_lens_q: expected shape \(n \+ 1,\)"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 9, 17])}, "cu_seq_lens_q: expected its last bound"),
        ({"position_ids": torch.arange(17)}, "position_ids: expected shape"),
    ],
)
def test_what_the_convolution_cannot_honour_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        convolve(*filter_and_signal("cpu"), **keywords)


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "position_ids"])
@pytest.mark.parametrize("layer", ["selective_scan_fn", "mamba_inner_fn"])
def test_mamba1_takes_packed_and_unpacked_rows(layer, name):
    shapes = {
        "selective_scan_fn": [(2, 4, 6), (2, 4, 6), (4, 2), (2, 2, 6), (2, 2, 6)],
        "mamba_inner_fn": [(2, 8, 6), (4, 1, 3), (4,), (5, 4), (4, 1), (3, 4), (3,), (4, 2)],
    }
    run, inputs = getattr(m3.layers, layer)(), [torch.rand(shape) for shape in shapes[layer]]
    unpacked = {"cu_seq_lens_q": torch.tensor([0, 6, 12]), "position_ids": torch.arange(6)[None]}
    packed = {"cu_seq_lens_q": torch.tensor([0, 6, 9, 12]), "position_ids": torch.arange(6)[None] % 3}
    assert torch.equal(run(*inputs, **{name: unpacked[name]}), run(*inputs))
    seq_idx = seq_idx_of([[6] if name == "cu_seq_lens_q" else [3, 3], [3, 3]], "cpu")
    assert torch.equal(run(*inputs, **{name: packed[name]}), getattr(m3, layer)(*inputs, seq_idx=seq_idx))


@on_both
def test_the_scan_returns_a_state_for_each_document_of_cu_seq_lens_q(device):
    call = {**ssd_call(device, batch=1, seqlen=17), "return_varlen_states": True}
    x, bounds, scan = call.pop("x"), bounds_of([5, 1, 11], device), m3.layers.mamba_chunk_scan_combined()
    for got, want in zip(scan(x, **call, cu_seq_lens_q=bounds), scan(x, **call, cu_seqlens=bounds)):
        assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_packing_and_dilation_compile_as_one_graph(device, backend):
    x, weight, bias = (tensor.detach() for tensor in filter_and_signal(device))

    def run(x, bounds, positions):
        y = convolve(x, weight, bias, dilation=2, cu_seq_lens_q=bounds)
        return convolve(y, weight, bias, position_ids=positions)

    marks = bounds_of([7, 10, 4, 13], device), torch.arange(17, device=device)[None] % 9
    compiled = torch.compile(run, backend=backend, fullgraph=True)
    assert error(compiled(x, *marks), run(x, *marks)) < TOLERANCES[F32].output
