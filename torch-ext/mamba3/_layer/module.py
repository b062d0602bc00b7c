"""`Mamba3`: the layer, with the constructor, parameters and methods of `mamba_ssm.Mamba3`."""

import functools
from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
from torch import Tensor, nn

from .._core.caches import states_of
from .._core.checks import MAX_HEADDIM, MAX_RANK, check_chunk_size, check_d_state, check_range, warn
from .._core.device import Device
from .._core.initialisation import check_step_sizes, exempt_from_weight_decay, random_dt_bias
from .._norm.modules import RMSNormGated
from .._scan.call import PrefillTargets
from .._scan.ring import Ring
from .._state import State
from . import calls, mixed_batch
from .activation import RecordsActivation
from .heads import HeadShard
from .mixed_batch import Decodes, Prompts
from .mixer import A_ACTIVATIONS, SCAN_DTYPES, widths_of


class NormWeight(RMSNormGated):
    """The layer's kernels read its weight and eps, and do not call it."""

    bias, group_size, norm_before_gate = None, None, True  # for stored layers


class MixerModule(RecordsActivation):
    """What `Mamba3` and `Mamba3Mixer` share, which is all that does not need the projections."""

    scan_dtype: Optional[torch.dtype] = None
    batch_invariant: bool = False
    head_shard: Optional[HeadShard] = None
    head_group: Any = None  # see shard_heads

    nheads: int
    headdim: int
    mimo_rank: int
    num_bc_heads: int
    d_state: int
    num_rope_angles: int
    is_mimo: bool
    dt_min: float
    dt_max: float
    dt_init_floor: float
    dt_bias: nn.Parameter
    B_bias: nn.Parameter
    C_bias: nn.Parameter
    D: nn.Parameter
    mimo_x: nn.Parameter
    mimo_z: nn.Parameter
    mimo_o: nn.Parameter

    @property
    def projection_widths(self) -> list[int]:
        """The widths of z, x, B, C, dt, A, trap and the angles, in the order of `in_proj`'s rows."""
        return widths_of(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the layer's own parameters. As everywhere in torch.nn, submodules have their own method."""
        if self.head_shard is None:
            uniform = torch.rand_like(self.dt_bias, dtype=torch.float32)
        else:  # so that a seed gives the whole layer's numbers
            uniform = self.head_shard.take(
                "dt_bias", torch.rand(self.head_shard.nheads, device=self.dt_bias.device, dtype=torch.float32)
            )
        self.dt_bias.copy_(random_dt_bias(uniform, self.dt_min, self.dt_max, self.dt_init_floor))
        for parameter in (self.B_bias, self.C_bias, self.D):
            parameter.fill_(1)
        exempt_from_weight_decay(self.dt_bias, self.D)
        if self.is_mimo:
            self.mimo_x.fill_(1 / self.mimo_rank)
            self.mimo_z.fill_(1)
            self.mimo_o.fill_(1 / self.mimo_rank)

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: Optional[int] = None,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        inplace_state: Any = None,
        *,
        ssm_dtype: Optional[torch.dtype] = None,
        **kwargs: Any,
    ) -> State:
        """The zero state of `batch_size` sequences, or a pool of as many slots. No length makes it grow."""
        if kwargs:
            warn(_ignored("allocate_inference_cache", kwargs))
        return calls.allocate_cache(self, batch_size, device, dtype, ssm_dtype)

    def mix_projected(
        self,
        projected: Tensor,
        state: Sequence[Tensor],
        decodes: Optional[Decodes] = None,
        prompts: Optional[Prompts] = None,
        *,
        out: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        ring: Optional[Ring] = None,
        positions: Optional[Tensor] = None,
    ) -> Tensor:
        """From `in_proj`'s output, (T, width), to `out_proj`'s input, (T, H * P), advancing the pool `state` in place.

        The rows are the tokens of `decodes` and then those of `prompts`. Rows that belong to no sequence get zeros.
        `width` may be padded to a multiple of 8. `seed`, `ring` and `positions` are those of `step`, for the decodes.
        """
        return mixed_batch.mix(self, projected, state, decodes, prompts, out, seed, ring, positions)


class Mamba3(MixerModule):
    """A Mamba-3 layer: (B, S, d_model) in and out. It loads the official layer's state dict as it is.

    Beside the official arguments:
        A_activation: "heavy_tail", as in the official code since June 2026, or "softplus", as in mamba-ssm 2.3.2.post1.
            The default is what loaded weights record, and otherwise "heavy_tail".
        path: force "hopper", "portable" or "torch".
        scan_dtype: what float32 activations are cast to between the two projections, as a dtype or its name. The
            official SISO layer uses torch.bfloat16. Activations of another dtype, as under autocast, stay as they are.
        batch_invariant: between the two projections, a sequence has the same bits alone, in any batch and anywhere in a
            pack. It holds for `forward` and `prefill`.

    `rope_fraction` may be anything from 0, which is no rotation, to 1. `fuse_pregate_headwise_norm`, `dropout` and
    `n_layer` change nothing, `chunk_size` is a hint, and an unknown keyword draws a warning.
    """

    # Code that rewrites the official `forward` reads these two, and may set them.
    @functools.cached_property
    def split_tensor_size(self) -> int:
        return 2 * self.num_rope_angles

    @functools.cached_property
    def rotary_dim_divisor(self) -> int:
        return int(2 / self.rope_fraction) if self.rope_fraction > 0 else self.d_state + 1

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: Optional[int] = None,
        n_layer: Optional[int] = None,
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        *,
        A_activation: Optional[str] = None,
        path: Optional[str] = None,
        scan_dtype: Union[torch.dtype, str, None] = None,
        batch_invariant: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if kwargs:
            warn(_ignored("Mamba3", kwargs))
        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.d_inner = int(expand * d_model)
        self.num_bc_heads = ngroups
        self.is_mimo, self.mimo_rank = is_mimo, mimo_rank if is_mimo else 1
        self.is_outproj_norm = is_outproj_norm
        self.fuse_pregate_headwise_norm = bool(fuse_pregate_headwise_norm and is_mimo and is_outproj_norm)
        self.rope_fraction = rope_fraction
        self.dt_min, self.dt_max, self.dt_init_floor = dt_min, dt_max, dt_init_floor
        self.A_floor = A_floor
        if A_activation is not None:
            self.A_activation = A_activation
        self.chunk_size, self.layer_idx, self.path = chunk_size, layer_idx, path
        if scan_dtype is not None:
            self.scan_dtype = _read_scan_dtype(scan_dtype)
        self.batch_invariant = bool(batch_invariant)
        self.context_group = None  # see set_context_group
        self._check_settings()
        self.nheads = self.d_inner // headdim
        self.num_rope_angles = int(d_state * rope_fraction) // 2

        def per_head(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.nheads, *shape, device=device, dtype=torch.float32))

        # Random numbers are drawn in the official order, so that one seed gives both layers the same weights.
        self.in_proj = nn.Linear(d_model, sum(widths_of(self)), bias=False, device=device, dtype=dtype)
        self.dt_bias = per_head()
        self.B_bias = per_head(self.mimo_rank, d_state)
        self.C_bias = per_head(self.mimo_rank, d_state)
        self.B_norm = NormWeight(d_state, device=device, dtype=dtype)
        self.C_norm = NormWeight(d_state, device=device, dtype=dtype)
        if is_mimo:
            self.mimo_x = per_head(mimo_rank, headdim)
            self.mimo_z = per_head(mimo_rank, headdim)
            self.mimo_o = per_head(mimo_rank, headdim)
        self.D = per_head()
        if is_outproj_norm:
            self.norm = NormWeight(self.d_inner, group_size=headdim, device=device, dtype=dtype)
        self.reset_parameters()
        self.out_proj = nn.Linear(self.d_inner, d_model, bias=False, device=device, dtype=dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_outproj_norm:  # release 1.0.0 stored none
            vars(self.norm).setdefault("group_size", self.headdim)

    def _check_settings(self) -> None:
        check_d_state("d_state", self.d_state)
        check_range("headdim", "a head size P", self.headdim, 1, MAX_HEADDIM)
        check_range("mimo_rank", "a rank R", self.mimo_rank, 1, MAX_RANK)
        check_chunk_size(self.chunk_size)
        if self.d_model < 1 or self.d_inner < 1 or self.d_inner % self.headdim != 0:
            raise ValueError(
                f"expand * d_model: expected a positive multiple of headdim = {self.headdim}, got {self.d_inner}"
            )
        nheads = self.d_inner // self.headdim
        if self.num_bc_heads < 1 or nheads % self.num_bc_heads != 0:
            raise ValueError(f"ngroups: expected a divisor of the {nheads} heads, got {self.num_bc_heads}")
        if not 0 <= self.rope_fraction <= 1:
            raise ValueError(f"rope_fraction: expected a number from 0 to 1, got {self.rope_fraction}")
        check_step_sizes(self.dt_min, self.dt_max)
        if self.A_activation not in A_ACTIVATIONS:
            raise ValueError(f"A_activation: expected one of {A_ACTIVATIONS}, got {self.A_activation!r}")
        if self.path not in (None, "hopper", "portable", "torch"):
            raise ValueError(f"path: expected 'hopper', 'portable', 'torch' or None, got {self.path!r}")

    def forward(
        self,
        u: Tensor,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Map u, (B, S, d_model), to a tensor of the same shape.

        Args:
            seq_idx: (B, S) integers. A token whose number differs from the one before it starts a new document.
            cu_seqlens: (n + 1,) bounds of n sequences packed along S, with B = 1.
            inference_params: anything with `seqlen_offset` and `key_value_memory_dict`, which holds this layer's cache
                under `layer_idx`. At offset 0 the cache is overwritten. Later calls continue from it, by any number of
                tokens, and record nothing for autograd.
        """
        return calls.forward(self, u, seq_idx, cu_seqlens, inference_params)

    def forward_with_state(
        self,
        u: Tensor,
        initial_state: Optional[Sequence[Tensor]] = None,
        *,
        seq_idx: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
    ) -> tuple[Tensor, State]:
        """Return the output and the `State` after each sequence. Gradients flow through both states."""
        out, state = calls.scan(self, u, seq_idx, cu_seqlens, initial_state, True)
        assert state is not None
        return out, state

    def prefill(
        self,
        u: Tensor,
        state: Sequence[Tensor],
        *,
        slots: Optional[Tensor] = None,
        has_state: Optional[Tensor] = None,
        out_slots: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
    ) -> Tensor:
        """Run prompts from `state` and advance it in place, as `mamba3.prefill` does. For inference."""
        return calls.prefill(self, u, None, cu_seqlens, state, PrefillTargets(slots, has_state, out_slots))

    def step(
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        *,
        slots: Optional[Tensor] = None,
        out_slots: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        cu_seqlens: Optional[Tensor] = None,
        ring: Optional[Ring] = None,
        positions: Optional[Tensor] = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Decode u, (B, d_model) or (B, S, d_model) with S at most 16, as `mamba3.step` does. For inference.

        With `cu_seqlens`, u is (1, T, d_model) and holds packed drafts.

        Returns the output, shaped like u, and the four parts of the state, which have advanced in place.
        """
        if kwargs:
            warn(_ignored("Mamba3.step", kwargs))
        state = (angle_state, ssm_state, k_state, v_state)
        out = calls.step(self, u, state, slots, out_slots, seed, cu_seqlens, ring, positions)
        return (out, *state)

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> Sequence[Tensor]:
        """Under its official name, because subclasses that rewrite `forward` call it."""
        return states_of(self, inference_params, batch_size, calls.allocate_cache, initialize_states)


def set_batch_invariant(module: nn.Module, is_on: bool = True) -> None:
    """Set `batch_invariant` on every Mamba-3 layer in `module`. Layers of other kinds have no such setting."""
    layers = [layer for layer in module.modules() if isinstance(layer, MixerModule)]
    if not layers:
        raise ValueError(f"module: expected a Mamba3 layer in the {type(module).__name__}, and found none")
    for layer in layers:
        layer.batch_invariant = bool(is_on)


def _read_scan_dtype(given: Union[torch.dtype, str]) -> torch.dtype:
    name = str(given).removeprefix("torch.")
    if name not in SCAN_DTYPES:
        raise ValueError(f"scan_dtype: expected None or one of {', '.join(SCAN_DTYPES)}, got {given!r}")
    return SCAN_DTYPES[name]


def _ignored(function: str, keywords: dict[str, Any]) -> str:
    """Not an error, because the official layer takes any keyword."""
    hint = "; `slots` picks the rows of a pool" if "state_batch_indices" in keywords else ""
    return f"mamba3: {function} does not know, and ignores, {', '.join(list(keywords))}{hint}"
