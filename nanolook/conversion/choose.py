"""Chooses which layers become readers, by how much each would change the predictions.

An error d in the residual stream costs about (g . d)^2 / 2 of KL, where g is the gradient there of
the loss on tokens sampled from the model itself. So one backward pass gives g for every layer.

Shapes: B sequences, T tokens, C hidden size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.cli.progress import progress
from nanolook.config import ModelConfig
from nanolook.conversion.layers import Layers, outputs_of, rms
from nanolook.conversion.reader import FIRST_SEQUENCES, copy_queries, make_example, solve_output

PROBES = 8  # sequences that get a backward pass, at most


def sensitivities(layers: Layers, sequences: Sequence[Tensor], seed: int) -> list[Tensor]:
    """For each layer, g after its attention, times the residual stream's RMS there.

    Each is [B, T, C], for the first few sequences.
    """
    count = layers.config.num_hidden_layers
    device = layers.device
    probes = sequences[: min(PROBES, len(sequences) // 2)]
    generator = torch.Generator(device).manual_seed(seed)
    found = []
    with progress("probing", 2 * count, "layers") as bar:
        # The forward pass keeps the streams that enter each layer.
        inputs = [[layers.embed(ids) for ids in probes]]
        for index in range(count):
            block = layers.block(index)
            inputs.append([layers.advance(block, stream, set())[0] for stream in inputs[-1]])
            bar.update()

        above: list[Tensor] = []  # for each sequence, the gradient at the current layer's output
        for ids, stream in zip(probes, inputs.pop(), strict=True):
            x = stream.x.requires_grad_()
            logits = layers.logits(ids, x)[0]
            probabilities = logits.detach().softmax(1)
            sampled = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
            above += torch.autograd.grad(F.cross_entropy(logits, sampled, reduction="sum"), x)

        # The backward pass runs each block again, so that the device holds only one.
        for index in reversed(range(count)):
            block = layers.block(index)
            scaled = []
            for number, stream in enumerate(inputs.pop()):
                x = stream.x.to(device).requires_grad_()
                with outputs_of(block.self_attn) as outputs:
                    out, _ = block(x.clone(), stream.rows, None)
                attended = outputs[0][0]
                above[number], g = torch.autograd.grad(out, [x, attended], above[number].to(device))
                scaled.append((g * rms(x + attended)).detach().cpu())
            found.append(torch.cat(scaled))
            bar.update()
    return found[::-1]


def with_readers(config: ModelConfig, readers: set[int]) -> ModelConfig:
    """The layout in which each of these layers reads the nearest producer below it."""
    kinds = ["1" if i in readers else "2" for i in range(config.num_hidden_layers)]
    return config.with_layout(sharing="cla", layer_types="_".join(kinds))


@torch.no_grad()
def choose_layout(
    layers: Layers, sequences: Sequence[Tensor], gradients: Sequence[Tensor], producers: int
) -> ModelConfig:
    """The readers are the layers whose estimated KL is lowest, if each alone read the one below."""
    probes = len(gradients[0])
    streams = [layers.embed(ids) for ids in sequences[: probes + FIRST_SEQUENCES]]
    costs = {}
    below = None
    with progress("choosing", len(gradients), "layers") as bar:
        for index, g in enumerate(gradients):
            block = layers.block(index)
            after = [layers.advance(block, stream, {index}) for stream in streams]
            if below:
                reader = layers.block(index, with_readers(layers.config, {index}))
                copy_queries(reader, below)
                examples = list(map(make_example, streams, (x for _, x in after)))
                # The error is measured on the probes, so the regression must not see them.
                solve_output(layers, reader, examples[probes:])
                errors = [
                    (layers.attend(reader, each.stream)[1].cpu() - each.target) * each.weight
                    for each in examples[:probes]
                ]
                # First tokens are left out, because the fit gives them examples of their own.
                effect = (torch.cat(errors) * g).sum(-1)[:, 1:]  # [B, T - 1]
                costs[index] = float(effect.square().mean() / 2)
            streams = [stream for stream, _ in after]
            below = block
            bar.update()
    cheapest_first = sorted(costs, key=lambda index: costs[index])
    return with_readers(layers.config, set(cheapest_first[: len(gradients) - producers]))
