"""Attention over plain text, arranged so that PyTorch's flash kernels can take it.

Its twin is `tree_attention`, in attention.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, start: int, nodiag: bool, window: int | None
) -> Tensor:
    """q [B, T, H, D] is a whole text, or its one token at `start`; k, v are [B, KV heads, S, D]."""
    length = q.shape[1]
    q = q.transpose(1, 2)
    if length == 1:
        seen = slice(max(0, start + 1 - window) if window else 0, start + 1 - nodiag)
        if seen.start >= seen.stop:
            return torch.zeros_like(q).transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k[:, :, seen], v[:, :, seen], enable_gqa=True)
        return out.transpose(1, 2)
    if nodiag:  # query i + 1 against keys up to i is plain causal attention: no mask is needed
        q = q[:, :, 1:]
        k = k[:, :, :-1]
        v = v[:, :, :-1]
    band = None
    if window and window < length:
        band = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        band = band.tril().triu(1 + nodiag - window)
    out = F.scaled_dot_product_attention(q, k, v, band, is_causal=band is None, enable_gqa=True)
    out = out.transpose(1, 2)
    return F.pad(out, (0, 0, 0, 0, 1, 0)) if nodiag else out  # the first token sees nothing
