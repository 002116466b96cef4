"""One producer's keys and values, as the attention and cache-write kernels take them."""

from collections.abc import Iterator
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
    consecutive: slice | None = None  # the same slots, if a view can reach them

    def __iter__(self) -> Iterator[Tensor]:
        batch = self.consecutive or self.slots[:, 0]
        for stored in (self.keys, self.values):
            yield stored[batch, :, : self.end].to(self.dtype)


# With no cache, K/V are two tensors [B, KV heads, tokens, D]. Keys are stored after RoPE.
KV = tuple[Tensor, Tensor] | CachedKV
