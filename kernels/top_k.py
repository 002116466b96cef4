"""The likeliest few tokens of each row, which drafters learn from."""

from typing import Any

import torch
from torch import Tensor

from nanolook.kernels.launch import run_kernel, stands_in_for, suits

BLOCK = 128  # tokens
MIN_SAVING = 8  # blocks pay only where they leave this many times fewer tokens to sort


def likeliest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k tokens of logits [..., V], and their shares among themselves."""
    vocabulary = logits.shape[-1]
    k = min(k, vocabulary)
    if vocabulary % BLOCK or vocabulary < MIN_SAVING * k * BLOCK:
        values, tokens = logits.topk(k)
    else:  # the top k lie in the k blocks with the highest maxima, and amax is far cheaper
        blocks = logits.unflatten(-1, (-1, BLOCK))
        best = blocks.amax(-1).topk(k).indices
        contenders = blocks.gather(-2, best[..., None].expand(*best.shape, BLOCK)).flatten(-2)
        values, places = contenders.topk(k)
        tokens = best.gather(-1, places // BLOCK) * BLOCK + places % BLOCK
    return tokens, values.float().softmax(-1)


@stands_in_for(likeliest)
def likeliest_c(logits: Tensor, k: int) -> Any:
    if not suits(logits) or k < 1:
        return NotImplemented
    shares = logits.new_empty(*logits.shape[:-1], min(k, logits.shape[-1]))
    tokens = torch.empty_like(shares, dtype=torch.int64)
    run_kernel("top_k", [tokens, shares], [logits.contiguous()])
    return tokens, shares
