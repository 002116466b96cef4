"""The k likeliest tokens after each node, which drafters learn from."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanolook.kernels.runtime import launch
from nanolook.kernels.runtime.launch import is_supported, run_kernel, stands_in_for

BLOCK = 128  # tokens
MIN_SAVING = 8  # blocks pay only where they leave this many times fewer tokens to sort


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k tokens of logits [..., V], and the softmax of their logits alone."""
    vocabulary = logits.shape[-1]
    k = min(k, vocabulary)
    if vocabulary % BLOCK or vocabulary < MIN_SAVING * k * BLOCK:
        values, tokens = logits.topk(k)
    else:  # the top k lie in the k blocks with the highest maxima, and amax is far cheaper
        blocks = logits.unflatten(-1, (-1, BLOCK))
        best = blocks.amax(-1).topk(k).indices
        contenders = blocks.gather(-2, best[..., None].expand(*best.shape, BLOCK)).flatten(-2)
        values, indices = contenders.topk(k)
        tokens = best.gather(-1, indices // BLOCK) * BLOCK + indices % BLOCK
    return tokens, values.float().softmax(-1)


@stands_in_for(top_k)
def top_k_c(logits: Tensor, k: int) -> Any:
    if not is_supported(logits) or k < 1:
        return NotImplemented
    probs = logits.new_empty(*logits.shape[:-1], min(k, logits.shape[-1]))
    tokens = torch.empty_like(probs, dtype=torch.int64)
    run_kernel("top_k", [tokens, probs], [logits.contiguous()])
    return tokens, probs


def top_k_arrays(logits: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
    """`top_k_c` of dense logits, with no PyTorch operator. A step evicts those operators' code
    from the CPU's cache, and each of them then takes longer than this kernel does.
    """
    *rows, vocabulary = logits.shape
    k = min(k, vocabulary)
    tokens = np.empty((*rows, k), np.int64)
    probs = np.empty((*rows, k), np.float32)
    matrices = (launch.address_of(tokens), k), (launch.address_of(probs), k)
    table = [
        launch.TENSOR.pack(address, 0, 1, 1, math.prod(rows), width, 0, 0, width, 1)
        for address, width in (*matrices, (logits.data_ptr(), vocabulary))
    ]
    launch.run(launch.encode("top_k", range(3), (), waits=False), b"".join(table))
    return tokens, probs
