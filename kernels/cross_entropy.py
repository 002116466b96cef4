"""The output projection and its mean cross-entropy, without ever holding all the logits.

Rows are taken a chunk at a time. A chunk's logits turn into their own gradient, in place, and
are folded into the gradients of the hidden states and the weight before the next chunk is made.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels.jit import Kernel, power_of_two, warps_for
from nanolook.kernels.linear import times

if TYPE_CHECKING:
    import triton.language as tl

CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}
IGNORE = -100  # a target that is not scored, as in F.cross_entropy


def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """hidden [B, T, C], weight [V, C], targets [B, T]."""
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, -2).float(), targets.flatten())


def chunk_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. `logits` [rows, V] becomes softmax - one_hot."""
    index, wide = targets.clamp(min=0)[:, None], logits.float()
    wide -= wide.amax(1, keepdim=True)
    chosen = wide.gather(1, index)
    total = wide.exp_().sum(1, keepdim=True)
    wide.div_(total).scatter_add_(1, index, torch.full_like(total, -1))
    logits.copy_(wide)
    return (total.log() - chosen)[:, 0]


@Kernel
def loss_kernel(  # type: ignore[no-untyped-def]
    logits_ptr, targets_ptr, losses_ptr, V: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits = logits_ptr + row * V
    target = tl.maximum(tl.load(targets_ptr + row), 0)
    chosen = tl.load(logits + target).to(tl.float32)
    peak, total = chosen, tl.zeros([], tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < V, float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses_ptr + row, log_total - chosen)
    tl.debug_barrier()  # every thread has read the logits before any overwrites them
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < V, float("-inf")).to(tl.float32)
        gradient = tl.exp(x - log_total) - tl.where(columns == target, 1.0, 0.0)
        tl.store(logits + columns, gradient, columns < V)


def chunk_losses_triton(logits: Tensor, targets: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    losses, block = logits.new_empty(rows, dtype=torch.float32), min(power_of_two(vocabulary), 8192)
    loss_kernel[(rows,)](
        logits, targets.contiguous(), losses, V=vocabulary, BLOCK=block, num_warps=warps_for(block)
    )
    return losses


def outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool, gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dweight = weight.new_zeros(weight.shape if gradient else 0, dtype=torch.float32)
    return dweight.new_zeros(()), hidden.new_empty(hidden.shape if gradient else 0), dweight


@torch.library.custom_op("nanolook::cross_entropy", mutates_args=())
def summed_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool, gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss summed over rows, and its gradients."""
    loss, dhidden, dweight = outputs(hidden, weight, targets, triton, gradient)
    weight = weight.to(hidden.dtype)
    rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        x, scored = hidden[chunk], targets[chunk] != IGNORE
        logits = times(x, weight)
        losses = (chunk_losses_triton if triton else chunk_losses)(logits, targets[chunk])
        loss += (losses * scored).sum()
        if gradient:
            dhidden[chunk] = times(logits, weight.T) * scored[:, None]
            if logits.dtype == dweight.dtype:
                dweight.addmm_(logits.T, x * scored[:, None])
            else:
                dweight += logits.T @ (x * scored[:, None])
        del logits  # before the next chunk is made
    return loss, dhidden, dweight


def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a [V, C] tensor with zeros


def gradients(ctx: Any, dloss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    dhidden, dweight = ctx.saved_tensors
    return dhidden * dloss, dweight * dloss, None, None, None


summed_loss.register_fake(outputs)
summed_loss.register_autograd(gradients, setup_context=remember)


def mean_loss(hidden: Tensor, weight: Tensor, targets: Tensor, triton: bool) -> Tensor:
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    with torch.autocast(device, enabled=False):
        loss = summed_loss(hidden.flatten(0, -2), weight, targets.flatten(), triton, gradient)[0]
    return loss / (targets != IGNORE).sum()


def cross_entropy_chunked(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return mean_loss(hidden, weight, targets, triton=False)


def cross_entropy_triton(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return mean_loss(hidden, weight, targets, triton=True)
