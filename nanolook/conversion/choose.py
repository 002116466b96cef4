"""What each layer's attention means to the predictions, and so which layers can share.

An error d in the residual stream costs about (g . d)^2 / 2 of KL, where g is the gradient there of
the loss on tokens that the model itself draws. One backward pass thus prices every layer.

Shapes: T tokens, C hidden size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.cli.progress import progress
from nanolook.config import ModelConfig
from nanolook.conversion.layers import Layers, outputs_of, rms
from nanolook.conversion.reader import FIRST_ROWS, borrow_queries, example, solve_output

PROBES = 8  # rows that get a backward pass


def probe_count(rows: Sequence[Tensor]) -> int:
    return min(PROBES, len(rows) // 2)


def sensitivities(layers: Layers, rows: Sequence[Tensor], seed: int) -> list[Tensor]:
    """For each layer, g after attention on the first rows, times the stream's RMS: [rows, T, C]."""
    count = layers.config.num_hidden_layers
    device = layers.device
    rows = rows[: probe_count(rows)]
    generator = torch.Generator(device).manual_seed(seed)
    found = []
    with progress("probing", 2 * count, "layers") as bar:
        levels = [[layers.embed(ids) for ids in rows]]  # the streams before each layer
        for index in range(count):
            block = layers.block(index)
            levels.append([layers.advance(block, stream, set())[0] for stream in levels[-1]])
            bar.update()
        above: list[Tensor] = []  # the gradient at what leaves the layer
        for ids, stream in zip(rows, levels.pop(), strict=True):
            x = stream.x.requires_grad_()
            logits = layers.logits(ids, x)[0]
            shares = logits.detach().softmax(1)
            drawn = torch.multinomial(shares, 1, generator=generator)[:, 0]
            above += torch.autograd.grad(F.cross_entropy(logits, drawn, reduction="sum"), x)
        for index in reversed(range(count)):
            block = layers.block(index)
            halfway = []
            for number, stream in enumerate(levels.pop()):
                x = stream.x.to(device).requires_grad_()
                with outputs_of(block.self_attn) as outputs:
                    out, _ = block(x.clone(), stream.rows, None, True)
                attended = outputs[0][0]
                above[number], g = torch.autograd.grad(out, [x, attended], above[number].to(device))
                halfway.append((g * rms(x + attended)).detach().cpu())
            found.append(torch.cat(halfway))
            bar.update()
    return found[::-1]


def with_readers(config: ModelConfig, readers: set[int]) -> ModelConfig:
    """Each reads the nearest producer below."""
    kinds = ["1" if i in readers else "2" for i in range(config.num_hidden_layers)]
    return config.with_layout(sharing="cla", layer_types="_".join(kinds))


@torch.no_grad()
def harms(layers: Layers, rows: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[int, float]:
    """For each layer but the first, about the KL if it alone read the layer below."""
    probes = probe_count(rows)
    streams = [layers.embed(ids) for ids in rows[: probes + FIRST_ROWS]]
    found = {}
    below = None
    with progress("choosing", len(gradients), "layers") as bar:
        for index, g in enumerate(gradients):
            block = layers.block(index)
            after = [layers.advance(block, stream, {index}) for stream in streams]
            if below:
                reader = layers.block(index, with_readers(layers.config, {index}))
                borrow_queries(reader, below)
                examples = [example(s, half) for s, (_, half) in zip(streams, after, strict=True)]
                solve_output(layers, reader, examples[probes:])  # judged on the other rows
                errors = [
                    (layers.attend(reader, each.stream)[1].cpu() - each.target) * each.weight
                    for each in examples[:probes]
                ]
                moved = (torch.cat(errors) * g).sum(-1)[:, 1:]  # the fit mends first tokens
                found[index] = float(moved.square().mean() / 2)
            streams = [stream for stream, _ in after]
            below = block
            bar.update()
    return found


def choose_layout(config: ModelConfig, harm: dict[int, float], producers: int) -> ModelConfig:
    readers = sorted(harm, key=lambda index: harm[index])[: config.num_hidden_layers - producers]
    return with_readers(config, set(readers))
