"""The most tokens a second that plain decoding could give, by bandwidth and by arithmetic."""

from functools import cache, partial

import torch

from nanolook.benchmarks.report import Row
from nanolook.benchmarks.timing import Call, take_turns
from nanolook.decoding.tuning import cache_dtype, weight_dtype
from nanolook.kernels.linear import matmul
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kvcache import bytes_per_cell
from nanolook.model import Linear, Llama

ROWS = {"cpu": 384, "cuda": 8192}  # enough that a matmul waits only for arithmetic
ROUNDS = 10


def _matrices(model: Llama) -> list[torch.Tensor]:
    """Those that a step multiplies by. Of an embedding, it reads only a row."""
    return [module.weight for module in model.modules() if isinstance(module, Linear)]


def weight_bytes(model: Llama) -> int:
    """That a step reads."""
    itemsize = weight_dtype(model).itemsize
    return sum(
        each.words.nbytes + each.scales.nbytes
        if isinstance(each, Quantized)
        else each.numel() * itemsize
        for each in _matrices(model)
    )


@torch.inference_mode()
def _rate(call: Call, multiplications: int, device: torch.device) -> float:
    return multiplications / min(take_turns({"": call}, ROUNDS, device)[""])


@cache
def _float_rate(dtype: torch.dtype, device: torch.device) -> float:
    x = torch.ones(2 * [2 * ROWS[device.type]], dtype=dtype, device=device)
    return _rate(partial(matmul, x, x), len(x) ** 3, device)


def _weight_rate(model: Llama) -> float:
    """Multiplications a second, by the model's own kernel on its layers' largest matrix."""
    linears = [each for each in model.model.modules() if isinstance(each, Linear)]
    linear = max(linears, key=lambda each: each.weight.numel())
    rows = ROWS[model.device.type]
    x = torch.ones(rows, linear.in_features, dtype=model.dtype, device=model.device)
    return _rate(partial(linear, x), rows * linear.weight.numel(), model.device)


def limits(model: Llama, batch: int, length: float, bytes_a_second: float) -> Row:
    """At this mean length. Each K/V is read from memory once, however many layers share it."""
    config = model.config
    seen = [min(length, role.window or length) for role in config.layout.roles]
    cells = sum(
        max(seen[role.index] for role in config.layout.roles if role.source == producer)
        for producer in config.layout.producers
    )
    read = weight_bytes(model) + batch * cells * bytes_per_cell(config, cache_dtype(model))
    attending = 2 * sum(seen) * config.num_attention_heads * config.head_size
    token_s = sum(each.numel() for each in _matrices(model)) / _weight_rate(model)
    token_s += attending / _float_rate(model.dtype, model.device)
    return {"bandwidth's limit": batch * bytes_a_second / read, "arithmetic's limit": 1 / token_s}
