"""One producer's keys and values, as the attention and cache-write kernels take them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SCALE_BYTES = 2  # in an int8 cache, each head's integers are followed by their scale, a bfloat16
TINY = 1e-30  # the least scale


def cell_width(head_size: int, dtype: torch.dtype) -> int:
    return head_size + SCALE_BYTES * (dtype == torch.int8)


def to_cells(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values [..., D], as a cache of this dtype stores them."""
    if dtype != torch.int8:
        return heads.to(dtype)
    top = heads.abs().amax(-1, keepdim=True).float()
    scale = (top * (1 / 127)).clamp(min=TINY).bfloat16()
    integers = (heads.float() / scale).round().to(dtype)
    scale_bytes = scale.flatten().view(dtype).view(*heads.shape[:-1], SCALE_BYTES)
    return torch.cat([integers, scale_bytes], dim=-1)


def from_cells(cells: Tensor, dtype: torch.dtype) -> Tensor:
    """What `to_cells` has stored, in a dtype of floats."""
    if cells.dtype != torch.int8:
        return cells.to(dtype)
    scale = cells[..., -SCALE_BYTES:].view(torch.bfloat16)
    return (cells[..., :-SCALE_BYTES] * scale.float()).to(dtype)


@dataclass(slots=True, eq=False)
class CachedKV:
    """K/V that stay where they are in the cache. A kernel reads sequence b from slot `slots[b]`.

    PyTorch code writes `keys, values = kv`, and gets the batch's own [B, KV heads, cells, D].
    """

    keys: Tensor  # [slots, KV heads, cells, D], from `to_cells`
    values: Tensor
    slots: Tensor  # [B, 1]
    dtype: torch.dtype = torch.float32  # of the queries; the cache may have fewer bits
    end: int | None = None  # no cell from here on is in use, if the host knows that
    runs: Sequence[slice] = ()  # the same slots, in consecutive runs, if the host knows them

    def __iter__(self) -> Iterator[Tensor]:
        """These are views if the batch's slots are consecutive, and copies if they are not."""
        return self.at(self.runs[0] if len(self.runs) == 1 else self.slots[:, 0])

    def at(self, slots: slice | Tensor) -> Iterator[Tensor]:
        both = self.keys, self.values
        return (from_cells(stored[slots, :, : self.end], self.dtype) for stored in both)


# With no cache, K/V are two tensors [B, KV heads, tokens, D]. Keys are stored after RoPE.
KV = tuple[Tensor, Tensor] | CachedKV


def consecutive_runs(numbers: Iterable[int]) -> list[slice]:
    runs: list[slice] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(slice(start, number + 1))
    return runs
