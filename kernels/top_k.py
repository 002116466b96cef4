"""The likeliest few tokens of each row, which drafters learn from."""

from torch import Tensor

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
