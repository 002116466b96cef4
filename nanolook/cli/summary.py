"""What a layout looks like and costs, for the start-up message."""

import torch

from nanolook.checkpoint import meta_model
from nanolook.config import ModelConfig
from nanolook.hardware import format_bytes
from nanolook.kvcache import bytes_per_slot


def count_parameters(config: ModelConfig) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in meta_model(config).parameters())


def cache_bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    """Producers with only sliding readers stop growing, and do not count."""
    growing = {role.source for role in config.layout.roles if role.window is None}
    return len(growing) * bytes_per_slot(config, dtype)


def describe(config: ModelConfig, dtype: torch.dtype) -> str:
    standard = config.with_layout()
    weights = count_parameters(config)
    all_weights = count_parameters(standard)
    cache, all_cache = (cache_bytes_per_token(each, dtype) for each in (config, standard))
    slides = not all_cache  # the whole model does, so it has no cache that keeps growing
    if slides:
        cache, all_cache = (
            len(each.layout.producers) * bytes_per_slot(each, dtype) for each in (config, standard)
        )
    size = f"{weights / 1e6:,.2f}M parameters"
    memory = f"cache {format_bytes(cache)} a token in {str(dtype).removeprefix('torch.')}"
    if slides:
        memory += f", for a window of {config.sliding_window:,}"
    if config.standard and config.layout.roles == standard.layout.roles:
        return f"standard layout, {config.num_hidden_layers} layers, {size}, {memory}"
    return (
        f"{config.layout.picture()}\n{size} ({weights / all_weights:.0%} of standard), "
        f"{memory} ({cache / all_cache:.0%} of standard)"
    )
