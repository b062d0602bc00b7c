"""The ring on the `torch` path. It keeps the kernels' layout, so either can go on from the other."""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.device import without_autocast
from .._core.documents import keep_where, put_rows, take_rows
from .._state import State
from .ring import HEADER_WORDS, Ring, ring_layout
from .sizes import Sizes

_LAST_POSITION = 2**31 - 64


class RingRows:
    """A copy of the rings of some rows. Token i is entry i + 1, modulo the capacity."""

    def __init__(self, ring: Ring, sizes: Sizes, slots: Tensor, is_real: Tensor, positions: Tensor) -> None:
        self._ring, self._sizes = ring, sizes
        self._layout = layout = ring_layout(sizes, ring.window, ring.draft)
        widths = [HEADER_WORDS, layout.capacity * layout.entry, layout.capacity * layout.phase]
        header, entries, phases = take_rows(ring.entries, slots, is_real).split(widths, 2)
        self._entries = torch.unflatten(entries, 2, (layout.capacity, layout.entry))
        self._phases = torch.unflatten(phases, 2, (layout.capacity, layout.phase))

        positions = positions.long()
        folded, end = torch.where(positions[:, None] == 0, 0, header[:, 0, :2]).long().unbind(1)
        due = positions // ring.window * ring.window
        is_held = (positions <= end) & (positions - folded < layout.capacity) & (positions <= _LAST_POSITION)
        self.is_served = is_real & is_held & (folded >= 0) & (folded <= due)
        self.folded, self.due, self.positions = [keep_where(self.is_served, x) for x in (folded, due, positions)]

    def fold(self, state: State, begin: Tensor, end: Tensor, mimo_v: Optional[Tensor]) -> State:
        """From the state before token `begin` to the one before token `end`."""
        sizes, layout, real = self._sizes, self._layout, arithmetic_dtype(self._sizes.dtype)
        offsets, has_tokens = torch.arange(layout.capacity, device=sizes.device), end > begin
        is_live = has_tokens[:, None] & (offsets <= (end - begin)[:, None])
        entries = torch.where(is_live[:, None, :, None], self._take(self._entries, begin[:, None] + offsets), 0)
        k, v, scalars = self._decode(entries)
        # The first entry's own half of the trapezoid is in the state already.
        adt, now, late = scalars[:, :, 1:].unbind(3)
        decays = F.pad(adt, (0, 1)).flip(2).cumsum(2).flip(2).exp()
        weights = decays * (F.pad(now, (1, 0)) + F.pad(late, (0, 1)))
        values = (weights[..., None] * v).unsqueeze(3).expand(-1, -1, -1, sizes.rank, -1)
        values = values if mimo_v is None else values * mimo_v.to(real).unsqueeze(1)
        with without_autocast(sizes.device):
            added = torch.einsum("bhsrp,bhsrn->bhpn", values, k.to(real))

        k, v, _ = self._decode(self._take(self._entries, end[:, None]))
        angle = _as(self._take(self._phases, end[:, None]), real, sizes.num_angles)
        ssm = decays[:, :, :1, None] * state.ssm + added
        parts = zip((angle[:, :, 0], ssm, k[:, :, 0].transpose(1, 2), v[:, :, 0]), state)
        return State(*[torch.where(has_tokens.view(-1, *[1] * (new.dim() - 1)), new, old) for new, old in parts])

    def record(self, token: Tensor, mask: Tensor, after: State, scalars: Tensor) -> None:
        """Keep a token, given the state after it and (n, H, 3) of its log decay and its trapezoid's two weights."""
        sizes, layout, real = self._sizes, self._layout, arithmetic_dtype(self._sizes.dtype)
        keys = _words(after.k.transpose(1, 2), sizes.dtype, layout.key).flatten(2)
        rest = layout.entry - sizes.rank * layout.key - layout.value
        entry = torch.cat([keys, _words(after.v, sizes.dtype, layout.value), _words(scalars, real, rest)], 2)
        is_place = torch.arange(layout.capacity, device=sizes.device) == ((token + 1) % layout.capacity)[:, None]
        is_place = (is_place & mask[:, None])[:, None, :, None]
        self._entries = torch.where(is_place, entry.unsqueeze(2), self._entries)
        self._phases = torch.where(is_place, _words(after.angle, real, layout.phase).unsqueeze(2), self._phases)

    def store(self, slots: Tensor, mask: Tensor, folded: Tensor, end: Tensor) -> None:
        header = F.pad(torch.stack([folded, end], 1).int(), (0, HEADER_WORDS - 2))
        parts = (
            header.unsqueeze(1).expand(-1, self._sizes.nheads, -1),
            self._entries.flatten(2),
            self._phases.flatten(2),
        )
        put_rows([self._ring.entries], slots, mask, [torch.cat(parts, 2)])

    def _take(self, x: Tensor, places: Tensor) -> Tensor:
        return x.take_along_dim((places % self._layout.capacity)[:, None, :, None], 2)

    def _decode(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes, layout = self._sizes, self._layout
        values_at = sizes.rank * layout.key
        keys = torch.unflatten(entries[..., :values_at], 3, (sizes.rank, layout.key))
        scalars = _as(entries[..., values_at + layout.value :], arithmetic_dtype(sizes.dtype), 3)
        return _as(keys, sizes.dtype, sizes.d_state), _as(entries[..., values_at:], sizes.dtype, sizes.headdim), scalars


def _as(words: Tensor, dtype: torch.dtype, length: int) -> Tensor:
    if words.numel() == 0:
        return words.new_zeros(*words.shape[:-1], length, dtype=dtype)
    return words.view(dtype)[..., :length]


def _words(x: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(*x.shape[:-1], count, dtype=torch.int32)
    return F.pad(x.to(dtype), (0, count * 4 // dtype.itemsize - x.shape[-1])).contiguous().view(torch.int32)
