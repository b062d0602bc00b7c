"""The layer's decode on the step kernel, which does the norms and activations itself."""

import copy
import math

import pytest
import torch
from support import Target, assert_close, assert_equal, capture, compile_counting_graphs, m3, named_state, on
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

PORTABLE = Target("cuda", "portable", torch.bfloat16, headdim=64, d_state=128)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MIMO = {"is_mimo": True, "mimo_rank": 4}
siso_and_mimo = pytest.mark.parametrize("spec", [{}, MIMO], ids=["siso", "mimo"])


def make_mixer(target, batch=2, tokens=(), rows=None, dtype=BF16, nheads=4, headdim=64, **spec):
    """A layer without its projections, so that their rounding hides nothing, with its input and a state."""
    layer = m3.Mamba3(nheads * headdim, expand=1, headdim=headdim, device=target.device, dtype=dtype, **spec)
    layer.d_model = layer.in_proj.out_features
    layer.in_proj = layer.out_proj = nn.Identity()
    layer.C_norm.eps = 0.5
    for parameter in layer.requires_grad_(False).parameters():
        parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    state = m3.State(*(part.uniform_() for part in layer.allocate_inference_cache(rows or batch)))
    return layer, (2 * torch.randn(batch, *tokens, layer.d_model, device=target.device)).to(dtype), state


def step(layer, u, state, **indices):
    y, *state = layer.step(u, *map(torch.clone, state), **indices)
    return {"y": y, **named_state("state", state)}


def exact_step(layer, u, state, **indices):
    layer = copy.deepcopy(layer).double()
    layer.path = "torch"
    return step(layer, u.double(), [part.double() for part in state], **indices)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@on(PORTABLE)
@pytest.mark.parametrize("tokens", [(), (1,), (6,)], ids=str)
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {**MIMO, "is_outproj_norm": True},
        {"ngroups": 2, "A_activation": "softplus", "dtype": F16},
        {**MIMO, "ngroups": 4, "rope_fraction": 1.0, "A_floor": 0.7, "dtype": F32},
        {"nheads": 3, "ngroups": 3, "headdim": 5, "d_state": 18, "rope_fraction": 0},
        {**MIMO, "mimo_rank": 1, "nheads": 1, "headdim": 32, "d_state": 64},
        {**MIMO, "mimo_rank": 7, "nheads": 1, "headdim": 200, "d_state": 256, "is_outproj_norm": True, "dtype": F32},
    ],
    ids=["siso", "mimo", "softplus", "groups", "odd_width", "rank_1", "passes"],
)
def test_against_float64(target, spec, tokens):
    layer, u, state = make_mixer(target, tokens=tokens, **spec)
    assert_close(step(layer, u, state), exact_step(layer, u, state), u.dtype)


@on(PORTABLE)
@siso_and_mimo
def test_parameters_in_16_bits(target, spec):
    layer, u, state = make_mixer(target, **spec)
    layer.to(BF16)
    assert_close(step(layer, u, state), exact_step(layer, u, state), BF16)


@on(PORTABLE)
@pytest.mark.parametrize("A_activation", ["heavy_tail", "softplus"])
def test_extreme_steps_and_rates(target, A_activation):
    layer, u, state = make_mixer(target, batch=4, dtype=F32, rope_fraction=0, A_activation=A_activation)
    dt, A = u[:, -12:-8], u[:, -8:-4]
    dt[:] = torch.tensor([-200, -12, 24, 100])
    A[:] = torch.tensor([-1e30, -12, 0, 1e30])[:, None]
    got, want = step(layer, u, state), exact_step(layer, u, state)
    for head in range(4):
        assert_close({"state.ssm": got["state.ssm"][:, head]}, {"state.ssm": want["state.ssm"][:, head]}, F32)


@pytest.mark.kernels_ci
@on(PORTABLE)
@siso_and_mimo
def test_slots_and_padding(target, spec):
    layer, u, state = make_mixer(target, batch=4, tokens=(2,), rows=6, **spec)
    slots = torch.tensor([4, -1, 0, 6], device=target.device)
    out_slots = torch.tensor([[1, 4], [2, 2], [-1, 3], [5, 5]], device=target.device)
    want = exact_step(layer, u, state, slots=slots, out_slots=out_slots)
    u[1::2] = math.nan
    got = step(layer, u, state, slots=slots, out_slots=out_slots)
    assert_close(got, want, BF16)
    assert not got["y"][1::2].any()
    assert torch.equal(got["state.ssm"][[0, 2, 5]], state.ssm[[0, 2, 5]])


@on(PORTABLE)
@siso_and_mimo
def test_a_draft_with_any_strides_gives_the_bits_of_single_steps(target, spec):
    layer, u, state = make_mixer(target, tokens=(5,), **spec)
    got = step(layer, u.permute(2, 1, 0).contiguous().permute(2, 1, 0), state)
    ys = [layer.step(token, *state)[0] for token in u.unbind(1)]
    assert_equal(got, {"y": torch.stack(ys, 1), **named_state("state", state)})


@on(PORTABLE)
@siso_and_mimo
def test_packed_drafts(target, spec):
    layer, u, state = make_mixer(target, batch=1, tokens=(9,), rows=4, **spec)
    bounds, slots = torch.tensor([[0, 2, 2, 8], [3, 1, 0, 0]], device=target.device)
    indices = {"cu_seqlens": bounds, "slots": slots[:3]}
    assert_close(step(layer, u, state, **indices), exact_step(layer, u, state, **indices), BF16)


@on(PORTABLE)
@siso_and_mimo
@pytest.mark.parametrize("draft", [1, 5])
def test_a_ring(target, spec, draft):
    layer, u, state = make_mixer(target, tokens=(10,), is_outproj_norm=True, **spec)
    want, ring = exact_step(layer, u, state), m3.allocate_ring(state, 4, draft)
    ys, positions = [], torch.zeros(2, dtype=torch.int32, device=target.device)
    for tokens in u.split(draft, 1):
        ys.append(layer.step(tokens, *state, ring=ring, positions=positions)[0])
        positions += draft
    m3.flush(state, ring, positions=positions, mimo_v=getattr(layer, "mimo_x", None))
    assert_close({"y": torch.cat(ys, 1), **named_state("state", state)}, want, BF16)


@on(PORTABLE)
def test_the_seed_reaches_the_kernel(target):
    layer, u, state = make_mixer(target)
    state = state._replace(ssm=state.ssm.to(BF16))
    first, again, other = (
        step(layer, u, state, seed=torch.tensor(seed, device=target.device))["state.ssm"] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@on(PORTABLE)
@siso_and_mimo
def test_one_operator_lies_between_the_projections(target, spec):
    layer, u, state = make_mixer(target, is_outproj_norm=True, **spec)
    slots = torch.tensor([1, 0], device=target.device)
    with Recorder() as recorder:
        layer.step(u, *state, slots=slots)
    assert [op.__name__ for op, _ in recorder.calls] == ["new_empty.default", "layer_step.default"]
    torch.library.opcheck(*recorder.calls[-1])


@on(PORTABLE)
def test_compiled(target):
    layer, u, state = make_mixer(target, **MIMO)
    want = step(layer, u, state)
    y = compile_counting_graphs(layer.step)[0](u, *state)[0]
    assert_equal({"y": y, **named_state("state", state)}, want)


@on(PORTABLE)
def test_graph_replay_with_new_slots(target):
    layer, u, state = make_mixer(target, rows=5)
    slots = torch.full((2,), -1, device=target.device)
    graph, y = capture(lambda: layer.step(u, *state, slots=slots)[0])
    want = step(layer, u, state, slots=slots.copy_(torch.tensor([3, 1])))
    graph.replay()
    assert_equal({"y": y, **named_state("state", state)}, want)


@on(PORTABLE)
@pytest.mark.parametrize(("batch", "tokens"), [(0, ()), (2, (0,))], ids=["no_rows", "no_tokens"])
def test_nothing_to_do(target, batch, tokens):
    layer, u, state = make_mixer(target, batch=batch, tokens=tokens)
    assert_equal(step(layer, u, state), {"y": u[..., :256], **named_state("state", state)})


@on(PORTABLE)
def test_a_mistake_is_refused_after_a_call_that_was_accepted(target):
    layer, u, state = make_mixer(target, is_outproj_norm=True, **MIMO)
    layer.step(u, *state)
    before = named_state("state", map(torch.clone, state))
    for name, part in state._asdict().items():
        for spoilt in (part[:, :1], part.double(), None):
            with pytest.raises((TypeError, ValueError), match=rf"state\.{name}: expected"):
                layer.step(u, *state._replace(**{name: spoilt}))
    for name in ("slots", "out_slots", "seed"):
        with pytest.raises(ValueError, match=f"{name}: expected"):
            layer.step(u, *state, **{name: torch.arange(3, device=target.device)})
    for parameter in layer.parameters():
        whole = parameter.data
        parameter.data = whole[1:]
        with pytest.raises(ValueError, match="expected"):
            layer.step(u, *state)
        parameter.data = whole
    assert_equal(named_state("state", state), before)
