"""bench.py edits: plain decoding under some common edits and hooks, beside the unedited model."""

import copy
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.benchmarks import race
from nanolook.benchmarks.report import Result
from nanolook.benchmarks.workload import Workload
from nanolook.decoding.decode import Decoder
from nanolook.model import MLP, Attention, Llama

CLIP = 8.0


def _multiplied(mlp: MLP, x: Tensor) -> Tensor:
    return MLP.forward(mlp, x) * 1.0


def _relu(mlp: MLP, x: Tensor) -> Tensor:
    return mlp.down_proj(F.relu(mlp.gate_proj(x)) * mlp.up_proj(x))


def _gelu(mlp: MLP, x: Tensor) -> Tensor:
    return mlp.down_proj(F.gelu(mlp.gate_proj(x)) * mlp.up_proj(x))


def _normed(mlp: MLP, x: Tensor) -> Tensor:
    return F.layer_norm(MLP.forward(mlp, x), x.shape[-1:])


def _branching(mlp: MLP, x: Tensor) -> Tensor:
    return MLP.forward(mlp, x) if x.abs().max().item() < torch.inf else x


def _clipped(attention: Attention, x: Tensor) -> Tensor:
    return Attention.heads(attention, x.clamp(-CLIP, CLIP))


def _replace(kind: type, name: str, method: Callable[..., Any], model: Llama) -> None:
    """In one model alone, since the others run beside it."""
    for module in model.modules():
        if isinstance(module, kind):
            setattr(module, name, MethodType(method, module))


def _hook_norm(model: Llama) -> None:
    model.model.norm.register_forward_hook(lambda *_: None)


def _hook_blocks(model: Llama) -> None:
    for block in model.model.layers:
        block.register_forward_hook(lambda *_: None)


EDITS: dict[str, Callable[[Llama], None]] = {
    "a multiply in every MLP": partial(_replace, MLP, "forward", _multiplied),
    "relu(gate) * up": partial(_replace, MLP, "forward", _relu),
    "gelu(gate) * up": partial(_replace, MLP, "forward", _gelu),
    "a layer_norm in every MLP": partial(_replace, MLP, "forward", _normed),
    "clip_qkv": partial(_replace, Attention, "heads", _clipped),
    "a hook on the final norm": _hook_norm,
    "a hook on every block": _hook_blocks,
    "a branch on .item() in every MLP": partial(_replace, MLP, "forward", _branching),
}


def edits(args: Namespace, device: torch.device) -> Result:
    work = Workload(args)
    models = {"plain": work.model}
    for name, edit in EDITS.items():
        models[name] = copy.deepcopy(work.model)
        edit(models[name])
    makers = {
        name: partial(Decoder, model, work.tokenizer, batch_size=args.batch_size)
        for name, model in models.items()
    }
    results = race.race(makers, work.prompts, work.settings, args.repeats, {})
    return Result({"edits": race.speed_table(results)}, ["tokens/s"])
