"""Models with random weights, and random tokens for them. Speed does not depend on either."""

from collections.abc import Sequence

import torch

from nanolook.config import ModelConfig
from nanolook.model import Llama
from nanolook.storage.config_file import load_config


def shape_of(config: str) -> ModelConfig:
    """The model of a config file, in the standard layout."""
    return ModelConfig(**load_config(config).model).with_layout()


def in_layouts(shape: ModelConfig, names: Sequence[str] | None) -> dict[str, ModelConfig]:
    """The standard layout, and then each of `names`. They default to CLA-2, YOCO and LCKV."""
    half = max(shape.num_hidden_layers // 2, 1)
    configs = {"standard": shape}
    for name in names or [f"lasagna-bottom-{half}", f"pizza-bottom-{half}", "sandwich-top-3"]:
        if name != "standard":
            configs[name] = shape.with_layout(sharing="index", layer_types=name)
    return configs


def random_model(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Llama:
    torch.manual_seed(0)
    with device:
        return Llama(config).to(dtype)


def random_ids(config: ModelConfig, *shape: int) -> torch.Tensor:
    return torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
