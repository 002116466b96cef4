"""One producer's keys and values, as the attention and cache-write kernels take them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True, eq=False)
class CachedKV:
    """K/V that stay where they are in the cache. A kernel reads sequence b from slot `slots[b]`.

    PyTorch code writes `keys, values = kv`, and gets the batch's own [B, KV heads, cells, D].
    """

    keys: Tensor  # [slots, KV heads, cells, D]
    values: Tensor
    slots: Tensor  # [B, 1]
    dtype: torch.dtype = torch.float32  # of the queries; the cache may have fewer bits
    end: int | None = None  # no cell from here on is in use, if the host knows that
    runs: Sequence[slice] = ()  # the same slots, in consecutive runs, if the host knows them

    def __iter__(self) -> Iterator[Tensor]:
        """These are views if the batch's slots are consecutive, and copies if they are not."""
        return self.at(self.runs[0] if len(self.runs) == 1 else self.slots[:, 0])

    def at(self, slots: slice | Tensor) -> Iterator[Tensor]:
        return (stored[slots, :, : self.end].to(self.dtype) for stored in (self.keys, self.values))


# With no cache, K/V are two tensors [B, KV heads, tokens, D]. Keys are stored after RoPE.
KV = tuple[Tensor, Tensor] | CachedKV


def consecutive_runs(numbers: Iterable[int]) -> list[slice]:
    runs: list[slice] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(slice(start, number + 1))
    return runs
