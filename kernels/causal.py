"""Attention over plain text, arranged so that PyTorch's flash kernels can take it.

Its reference implementation is `tree_attention`, in attention.py.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanolook.hardware import is_ampere

_CUDNN_MULTIPLE = 512  # tokens
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False,
    scale: float | None = None,
) -> Tensor:  # fmt: skip
    """PyTorch's attention over [B, heads, tokens, D], kept from some bad choices on a GPU."""
    attend = partial(F.scaled_dot_product_attention, is_causal=causal, scale=scale, enable_gqa=True)
    if q.is_cpu:
        return attend(q, k, v, mask)
    group = q.shape[1] // k.shape[1]
    if group > 1 and not (mask is None and q.dtype.itemsize == 2 and is_ampere(q.device)):
        # Only flash takes grouped heads. PyTorch's last resort holds every score in memory.
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    # cuDNN is the fastest, but it plans anew for each shape, and with a mask its gradients can be
    # NaN (pytorch issue 196678). So it gets only training's round lengths, less one for `nodiag`.
    is_round = q.shape[2] % _CUDNN_MULTIPLE in (0, _CUDNN_MULTIPLE - 1)
    if q.requires_grad and mask is None and is_round:
        return attend(q, k, v, mask)
    if not torch.compiler.is_compiling() and _user_has_chosen():
        return attend(q, k, v, mask)
    with sdpa_kernel(_WITHOUT_CUDNN):
        return attend(q, k, v, mask)


def _user_has_chosen() -> bool:
    fused = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    return not (fused and cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled())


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
        return sdpa(q, k[:, :, seen], v[:, :, seen]).transpose(1, 2)
    if nodiag:  # query i + 1 against keys up to i is plain causal attention: no mask is needed
        q = q[:, :, 1:]
        k = k[:, :, :-1]
        v = v[:, :, :-1]
    band = None
    if window and window < length:
        band = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        band = band.tril().triu(1 + nodiag - window)
    out = sdpa(q, k, v, band, causal=band is None).transpose(1, 2)
    return F.pad(out, (0, 0, 0, 0, 1, 0)) if nodiag else out  # the first token sees nothing
