"""The decode step of Mamba-1 and Mamba-2."""

import math

import pytest
import torch
from support import TOLERANCES, capture, compile_counting_graphs, error, is_within, m3, poisoned_memory
from support.selective import WIDE, each_dtype, make_scan, on_both, path_on, tensors_in

FLOAT32_BOUND = TOLERANCES[torch.float32].output
# The channels, N, G, and whether A, dt and the parameters are expanded from one value per head.
FORMS = {
    "mamba1": ((150,), 16, None, False),
    "mamba1_grouped": ((12,), 8, 3, False),
    "mamba2": ((6, 24), 128, 2, True),
    "mamba2_dense": ((4, 5), 64, 4, False),
    "mamba2_ungrouped": ((3, 8), 32, None, True),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def make_update(device, form, dtype=torch.float32, state_dtype=torch.float32, batch=3, rows=None):
    channels, d_state, groups, expanded = form

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    own = (channels[0], 1) if expanded else channels
    side = (batch, d_state) if groups is None else (batch, groups, d_state)
    return {
        "state": normal(batch if rows is None else rows, *channels, d_state, dtype=state_dtype),
        "x": normal(batch, *channels),
        "dt": normal(batch, *own).expand(batch, *channels),
        "A": (-normal(*own, 1 if expanded else d_state, dtype=torch.float32).exp()).expand(*channels, d_state),
        "B": normal(*side),
        "C": normal(*side),
        "D": normal(*own, dtype=torch.float32).expand(channels),
        "z": normal(batch, *channels),
        "dt_bias": (normal(*own, dtype=torch.float32) - 2).expand(channels),
        "dt_softplus": True,
    }


def check_update(device, call):
    state = call["state"].double()
    want = m3.selective_state_update_reference(**{**call, "state": state})
    with poisoned_memory(call["x"].device.type):
        y = m3.selective_state_update(**call, path=path_on(device))
    assert y.dtype == call["x"].dtype
    for got, exact in [(y, want), (call["state"], state)]:
        assert is_within(error(got, exact), "op", got.dtype, "output", device)


@pytest.mark.kernels_ci
@on_both
@each_form
@each_dtype
def test_forms(device, form, dtype):
    for state_dtype in {dtype, torch.float32}:
        check_update(device, make_update(device, form, dtype, state_dtype))


@on_both
@pytest.mark.parametrize("d_state", [1, 3, 4, 12, 20, 100, 130, 132, 255, 256])
@pytest.mark.parametrize("expanded", [False, True])
def test_state_sizes(device, d_state, expanded):
    check_update(device, make_update(device, ((2, 37), d_state, 1, expanded)))


@on_both
@pytest.mark.parametrize("absent", ["D", "z", "dt_bias", "dt_softplus"])
def test_options(device, absent):
    call = make_update(device, FORMS["mamba1"])
    del call[absent]
    check_update(device, {**call, "dt": call["dt"].abs() + 5 * (absent == "dt_softplus")})


@on_both
@each_form
@pytest.mark.parametrize("layout", ["odd_slice", "aligned_slice", "transposed"])
def test_views_are_updated_in_place_and_nothing_around_them(device, form, layout):
    call = make_update(device, form, torch.bfloat16)
    call["A"] = call["A"].bfloat16()
    for name, x in tensors_in(call).items():
        if layout == "transposed":
            call[name] = x.transpose(0, -1).contiguous().transpose(0, -1)
        else:
            margin = 1 if layout == "odd_slice" else 8
            wide = x.new_full((*x.shape[:-1], x.shape[-1] + 2 * margin), math.nan)
            call[name] = wide[..., margin:-margin].copy_(x)
    check_update(device, call)
    if layout != "transposed":
        assert (~call["state"]._base.isnan()).sum() == call["state"].numel()


@on_both
@each_form
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_indices_pick_rows_and_padding_touches_nothing(device, form, index_dtype):
    call = make_update(device, form, batch=5, rows=6)
    pool, live = call["state"], [0, 2]
    pool[[0, 2, 3, 5]] = call["x"][1] = math.nan
    state = pool[[4, 1]].double()
    alone = {name: call[name][live] for name in ("x", "dt", "B", "C", "z")}
    want = m3.selective_state_update_reference(**{**call, **alone, "state": state})
    before = pool.clone()
    indices = torch.tensor([4, -1, 1, 6, -7], dtype=index_dtype, device=device)
    y = m3.selective_state_update(**call, state_batch_indices=indices, path=path_on(device))
    assert error(y[live], want) < FLOAT32_BOUND and error(pool[[4, 1]], state) < FLOAT32_BOUND
    assert not y[[1, 3, 4]].any()
    assert torch.equal(pool[[0, 2, 3, 5]].view(torch.int32), before[[0, 2, 3, 5]].view(torch.int32))


@on_both
@pytest.mark.parametrize(("batch", "rows"), [(0, 0), (0, 2), (2, 0)])
def test_empty(device, batch, rows):
    call = make_update(device, FORMS["mamba2"], batch=batch, rows=rows)
    indices = torch.zeros(batch, dtype=torch.int32, device=device)
    y = m3.selective_state_update(**call, state_batch_indices=indices, path=path_on(device))
    assert y.shape == call["x"].shape and not y.any()


@on_both
def test_prefill_then_steps_equals_a_longer_scan(device):
    call = make_scan(device, length=70, d_state=16)
    want, last = m3.selective_scan_fn(**call, return_last_state=True)
    prompt = {name: call[name][..., :66] for name in (*WIDE, "B", "C")}
    _, state = m3.selective_scan_fn(**{**call, **prompt}, return_last_state=True)
    for t in range(66, 70):
        u, delta, z, B, C = (call[name][..., t] for name in (*WIDE, "B", "C"))
        y = m3.selective_state_update(state, u, delta, call["A"], B, C, call["D"], z, call["delta_bias"], True)
        assert error(y, want[..., t]) < FLOAT32_BOUND
    assert error(state, last) < FLOAT32_BOUND


@on_both
def test_compiles_and_ignores_autograd(device):
    call = make_update(device, FORMS["mamba2"], rows=4)
    call.update(x=call["x"].requires_grad_(), state_batch_indices=torch.tensor([3, -1, 0], device=device))
    state = call["state"].clone()
    want = m3.selective_state_update(**{**call, "state": state})
    compiled, _ = compile_counting_graphs(m3.selective_state_update)
    assert torch.equal(compiled(**call), want) and torch.equal(call["state"], state) and not want.requires_grad


@pytest.mark.gpu
def test_graph_replays_with_new_indices():
    call = make_update("cuda", FORMS["mamba2"], rows=5)
    indices = torch.full((3,), -1, device="cuda")
    graph, y = capture(lambda: m3.selective_state_update(**call, state_batch_indices=indices))
    for rows in ([4, 0, -1], [1, -1, 4]):
        state = call["state"].clone()
        indices.copy_(torch.tensor(rows))
        want = m3.selective_state_update(**{**call, "state": state}, state_batch_indices=indices)
        graph.replay()
        assert torch.equal(y, want) and torch.equal(call["state"], state)


@pytest.mark.gpu
def test_pool_past_2_to_the_31_and_70_000_sequences():
    call = make_update("cuda", ((8,), 16, None, False), state_dtype=torch.bfloat16, batch=70_000)
    pool = torch.empty(70_000, 256, 8, 16, dtype=torch.bfloat16, device="cuda")
    check_update("cuda", {**call, "state": pool[:, -1].copy_(call["state"])})


MISTAKES = [
    ("state", lambda x: x[0, 0], ValueError),
    ("state", lambda x: x[:2], ValueError),
    ("state", lambda x: x[:1].expand_as(x), ValueError),
    ("state", lambda x: x.repeat(1, 1, 1, 3), ValueError),
    ("state", torch.Tensor.double, TypeError),
    ("x", lambda x: x.flatten(1), ValueError),
    ("x", torch.Tensor.int, TypeError),
    ("dt", lambda x: x[..., 0], ValueError),
    ("A", lambda x: x[:, 0, 0], ValueError),
    ("A", torch.Tensor.cfloat, TypeError),
    ("B", lambda x: x.repeat(1, 2, 1), ValueError),
    ("B", lambda x: None, TypeError),
    ("C", lambda x: x[:, 0], ValueError),
    ("D", lambda x: x[:, 0], ValueError),
    ("z", lambda x: x.to("meta"), ValueError),
    ("dt_bias", lambda x: x[1:], ValueError),
    ("state_batch_indices", lambda _: torch.zeros(3), TypeError),
    ("state_batch_indices", lambda _: torch.zeros(2, dtype=torch.int32), ValueError),
    ("path", lambda _: "hopper", ValueError),
]


@pytest.mark.parametrize(("name", "spoil", "kind"), MISTAKES)
def test_mistakes_are_named_and_leave_the_state_alone(name, spoil, kind):
    call = make_update("cpu", FORMS["mamba2"])
    before = call["state"].clone()
    with pytest.raises(kind, match=f"^{name}: expected"):
        m3.selective_state_update(**{**call, name: spoil(call.get(name))})
    assert torch.equal(call["state"], before)
